"""How far into the tails the training rows reach."""

from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows


class Support(NamedTuple):
    """A quantile rests on the model alone if it has less than `least_tail` beyond it.

    So it does below `low` or above `high`, past which censoring hides every y.
    """

    least_tail: float = 0.0
    low: float = -np.inf
    high: float = np.inf

    @classmethod
    def of(cls, rows: Rows) -> "Support":
        """Ask for one row beyond a level, and find the last limits of the censored rows."""
        if rows.ends is None:
            return cls(1 / rows.total)
        finite = np.isfinite(rows.ends)
        ends = rows.ends[finite]
        return cls(
            1 / rows.total,
            -np.inf if finite[0].all() else float(ends.min()),
            np.inf if finite[1].all() else float(ends.max()),
        )

    def excludes(self, taus: np.ndarray, curves: np.ndarray) -> np.ndarray:
        """Flag curves of shape (τ, rows), which are in the user's units."""
        far = np.minimum(taus, 1 - taus) < self.least_tail * (1 - 1e-9)
        return far[:, None] | (curves < self.low) | (curves > self.high)
