"""The distribution of y given x: stage 1's law, warped so as to pass through the fitted quantiles.

Between two fitted quantiles, y is linear in stage 1's noise e. Past the outer ones its slope is
s(x), so the tails are stage 1's. A level is given as its logit, which keeps both tails precise.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from bqr._likelihoods.noise import Noise, unwarp

_LEAST_GAP = 1e-100


class Conditional(NamedTuple):
    """`s` and `k` have the shape (rows, draws), and `fitted` ascends along (τ, rows, draws)."""

    fitted_logits: np.ndarray
    fitted: np.ndarray
    s: np.ndarray
    k: np.ndarray
    noises: Noise

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return (levels, rows, draws), for levels of that shape or of (levels, rows or 1)."""
        if logits.ndim == 2:
            if logits.shape[1] == 1 and self.s.shape[1] > 1:
                return self._shared_quantiles(logits[:, 0])
            logits = logits[..., None]
        e_start, y_start, slope = self._segments(self.fitted_logits.searchsorted(logits, "right"))
        e = unwarp(self.noises.invert(logits), self.k)
        return y_start + slope * (e - e_start)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y) as (rows, draws), for a finite y in each row."""
        passed = (self.fitted <= y[:, None]).sum(axis=0)
        e_start, y_start, slope = self._segments(passed)
        return self.noises.logits(e_start + (y[:, None] - y_start) / slope, self.k)

    def _shared_quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Do as `quantiles` does, several times faster, for levels that all rows share."""
        e = cache(lambda logit: unwarp(self.noises.invert(logit), self.k))
        values, knots = np.empty((len(logits), *self.s.shape)), self.fitted_logits
        for value, logit, passed in zip(
            values, logits, knots.searchsorted(logits, "right"), strict=True
        ):
            low = max(passed - 1, 0)
            value[:] = self.fitted[low]
            if logit != knots[low]:
                slope = self.s
                if 0 < passed < len(knots):
                    gap = np.maximum(e(knots[passed]) - e(knots[low]), _LEAST_GAP)
                    slope = (self.fitted[passed] - value) / gap
                value += slope * (e(logit) - e(knots[low]))
        return values

    def _segments(self, passed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return e and y at a fitted end of each segment of the warp, and its slope."""
        rows, draws = np.ogrid[: len(self.s), : self.s.shape[1]]
        ends = np.maximum(passed - 1, 0), np.minimum(passed, len(self.fitted) - 1)
        warped = self.noises.invert(self.fitted_logits[:, None])
        e_low, e_high = (unwarp(warped[end, draws], self.k) for end in ends)
        y_low, y_high = (self.fitted[end, rows, draws] for end in ends)
        inner = (y_high - y_low) / np.maximum(e_high - e_low, _LEAST_GAP)
        return e_low, y_low, np.where(ends[0] == ends[1], self.s, inner)
