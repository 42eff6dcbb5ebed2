"""The distribution of y given x: stage 1's law, warped so as to pass through some quantiles.

Between two of those quantiles, y is linear in stage 1's noise e. A level is given as its logit,
which keeps both tails precise.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from bqr._likelihoods.noise import Noise, normal_score, unwarp
from bqr._posterior.tails import Tails, WeibullTail

_LEAST_GAP = 1e-100
_MOST_STRETCH = 4.0
"""A tail is within this factor of stage 1's, also where the curves that scale it cross."""
_LEAST_SHARE = 0.05
"""A level of the ladder keeps this share of its expected distance from each fitted level."""
_ENDS = (0, -1)


class Conditional(NamedTuple):
    """`s` and `k` have the shape (rows, draws), and `fitted` ascends along (τ, rows, draws).

    Past the outer quantiles, y has the slope in e that it has in the outer half of that side, or
    a Weibull tail, as `tails` says. A fit with no ladder has no `tails`, and the slope s.
    """

    fitted_logits: np.ndarray
    fitted: np.ndarray
    s: np.ndarray
    k: np.ndarray
    noises: Noise
    tails: Tails | None = None

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return (levels, rows, draws), for levels of that shape or of (levels, rows or 1)."""
        values = self._warped_quantiles(logits)
        logits = logits[..., None] if logits.ndim == 2 else logits
        for end, side in self._weibull_sides():
            if (is_past := side * (logits - self.fitted_logits[end]) > 0).any():
                values = np.where(is_past, self._weibull_tail(end, side).quantiles(logits), values)
        return values

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y) as (rows, draws), for a finite y in each row."""
        y = y[:, None]
        e_start, y_start, slope = self._segments((self.fitted <= y).sum(axis=0))
        logits = self.noises.logits(e_start + (y - y_start) / slope, self.k)
        for end, side in self._weibull_sides():
            if (is_past := side * (y - self.fitted[end]) > 0).any():
                logits = np.where(is_past, self._weibull_tail(end, side).logits(y), logits)
        return logits

    def _warped_quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Do as `quantiles` does, with stage 1's tails."""
        if logits.ndim == 2 and logits.shape[1] == 1 and self.s.shape[1] > 1:
            return self._shared_quantiles(logits[:, 0])
        logits = logits[..., None] if logits.ndim == 2 else logits
        e_start, y_start, slope = self._segments(self.fitted_logits.searchsorted(logits, "right"))
        return y_start + slope * (unwarp(self.noises.invert(logits), self.k) - e_start)

    def _shared_quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Do as `_warped_quantiles` does, several times faster, for levels that all rows share."""
        e, outer_slope = cache(self._noise), cache(self._outer_slope)
        values, knots = np.empty((len(logits), *self.s.shape)), self.fitted_logits
        for value, logit, passed in zip(
            values, logits, knots.searchsorted(logits, "right"), strict=True
        ):
            low = max(passed - 1, 0)
            value[:] = self.fitted[low]
            if logit != knots[low]:
                if 0 < passed < len(knots):
                    gap = np.maximum(e(knots[passed]) - e(knots[low]), _LEAST_GAP)
                    slope = (self.fitted[passed] - value) / gap
                else:
                    slope = outer_slope(-1 if passed else 0)
                value += slope * (e(logit) - e(knots[low]))
        return values

    def _segments(self, passed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return e and y at a fitted end of each segment of the warp, and its slope."""
        rows, draws = np.ogrid[: len(self.s), : self.s.shape[1]]
        ends = np.maximum(passed - 1, 0), np.minimum(passed, len(self.fitted) - 1)
        warped = self.noises.invert(self.fitted_logits[:, None])
        e_low, e_high = (unwarp(warped[end, draws], self.k) for end in ends)
        y_low, y_high = (self.fitted[end, rows, draws] for end in ends)
        slope = (y_high - y_low) / np.maximum(e_high - e_low, _LEAST_GAP)
        for end, is_past in zip(_ENDS, (passed == 0, passed == len(self.fitted)), strict=True):
            if is_past.any():
                slope = np.where(is_past, self._outer_slope(end), slope)
        return e_low, y_low, slope

    def _noise(self, logit: float) -> np.ndarray:
        return unwarp(self.noises.invert(logit), self.k)

    def _outer_slope(self, end: int) -> np.ndarray:
        """Return the slope of y in e past the first quantile (0) or the last (−1)."""
        knots = self.fitted_logits
        if self.tails is None or len(knots) == 1:
            return self.s
        inner = np.where(knots == knots[end], np.inf, np.abs(knots - knots[end] / 2)).argmin()
        gap = np.maximum(np.abs(self._noise(knots[end]) - self._noise(knots[inner])), _LEAST_GAP)
        chord = np.abs(self.fitted[end] - self.fitted[inner]) / gap
        return np.clip(chord, self.s / _MOST_STRETCH, self.s * _MOST_STRETCH)

    def _weibull_sides(self) -> list[tuple[int, int]]:
        """List the end and the sign of each side that has a Weibull tail."""
        sides = zip(_ENDS, (-1, 1), strict=True)
        return [(end, side) for end, side in sides if self.tails and self.tails[end] is not None]

    def _weibull_tail(self, end: int, side: int) -> WeibullTail:
        steepest = self.tails[end] if self.tails else None
        assert steepest is not None
        return WeibullTail.continuing(
            lambda logits: self._warped_quantiles(logits[:, None]),
            self.fitted_logits[end],
            side,
            steepest,
        )


def ascending(values: np.ndarray) -> np.ndarray:
    """Sort along the first axis, in place. Checking is much faster, and few curves cross."""
    crossed = (values[1:] < values[:-1]).any(axis=0)
    values[:, crossed] = np.sort(values[:, crossed], axis=0)
    return values


def around_fitted(
    values: np.ndarray, logits: np.ndarray, is_fitted: np.ndarray, s: np.ndarray | float
) -> np.ndarray:
    """Make quantiles ascend, in place, by moving the ladder's and keeping the fitted ones."""
    for part in (is_fitted, ~is_fitted):
        values[part] = ascending(values[part])
    (fitted,), z = is_fitted.nonzero(), normal_score(logits)
    for k in np.flatnonzero(~is_fitted):
        low, high = fitted[fitted < k][-1:], fitted[fitted > k][:1]
        slope = s
        if low.size and high.size:
            slope = (values[high[0]] - values[low[0]]) / (z[high[0]] - z[low[0]])
        for neighbours, keep in ((low, np.maximum), (high, np.minimum)):
            for j in neighbours:
                keep(values[k], values[j] + _LEAST_SHARE * (z[k] - z[j]) * slope, out=values[k])
    return values
