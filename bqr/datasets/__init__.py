"""Public data sets for examples and benchmarks."""

from bqr.datasets._catalogue import load, names

__all__ = ["load", "names"]
