"""Rows whose y is known only to lie in an interval."""

from typing import NamedTuple

import numpy as np


class Intervals(NamedTuple):
    """Row `rows[i]` has its y in (`low[i]`, `high[i]`]. One end may be infinite."""

    rows: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def among(cls, bounds: np.ndarray | None) -> "Intervals | None":
        """Pick the censored rows from every row's two ends."""
        if bounds is None:
            return None
        rows = np.flatnonzero(bounds[0] < bounds[1])
        return cls(rows, *bounds[:, rows]) if rows.size else None
