"""Read tables from files as people save them."""

from bqr._tables.reader import read_table

__all__ = ["read_table"]
