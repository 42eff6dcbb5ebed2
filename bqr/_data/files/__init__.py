"""Read tables from files as people save them."""

from bqr._data.files.reader import read_table

__all__ = ["read_table"]
