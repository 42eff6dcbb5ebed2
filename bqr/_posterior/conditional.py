"""The distribution of y given x: stage 1's law, warped so as to pass through some quantiles.

Between two of those quantiles, y is linear in stage 1's noise e. A level is given as its logit,
which keeps both tails precise.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from bqr._likelihoods.noise import Noise, normal_score, unwarp
from bqr._posterior.tails import Tails

_LEAST_GAP = 1e-100
_MOST_STRETCH = 4.0
"""A tail is within this factor of stage 1's, also where the curves that scale it cross."""
_LEAST_SHARE = 0.05
"""A level of the ladder keeps this share of its expected distance from each fitted level."""
_ENDS = (0, -1)


class Conditional(NamedTuple):
    """`s` and `k` have the shape (rows, draws), and `fitted` ascends along (τ, rows, draws).

    Past the outer quantiles, y has the slope in e that it has in the outer half of that side, or
    goes on straight as `tails` says. A fit with no ladder has no `tails`, and the slope s.
    """

    fitted_logits: np.ndarray
    fitted: np.ndarray
    s: np.ndarray
    k: np.ndarray
    noises: Noise
    tails: Tails | None = None

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return (levels, rows, draws), for levels of that shape or of (levels, rows or 1)."""
        if logits.ndim == 2 and logits.shape[1] == 1 and self.s.shape[1] > 1:
            values, logits = self._shared_quantiles(logits[:, 0]), logits[..., None]
        else:
            logits = logits[..., None] if logits.ndim == 2 else logits
            passed = self.fitted_logits.searchsorted(logits, "right")
            e_start, y_start, slope = self._segments(passed)
            values = y_start + slope * (unwarp(self.noises.invert(logits), self.k) - e_start)
        for end in self._straight_ends():
            past = logits - self.fitted_logits[end]
            if (is_past := past > 0 if end else past < 0).any():
                values = np.where(is_past, self.fitted[end] + self._straight(end) * past, values)
        return values

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y) as (rows, draws), for a finite y in each row."""
        passed = (self.fitted <= y[:, None]).sum(axis=0)
        e_start, y_start, slope = self._segments(passed)
        logits = self.noises.logits(e_start + (y[:, None] - y_start) / slope, self.k)
        for end in self._straight_ends():
            past = y[:, None] - self.fitted[end]
            if (is_past := past > 0 if end else past < 0).any():
                straight = self.fitted_logits[end] + past / self._straight(end)
                logits = np.where(is_past, straight, logits)
        return logits

    def _shared_quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Do as `quantiles` does, several times faster, for levels that all rows share."""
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

    def _straight_ends(self) -> list[int]:
        return [end for end in _ENDS if self.tails and self.tails[end] is not None]

    def _straight(self, end: int) -> np.ndarray:
        """Return a straight tail's slope in the logit, which is that of the last unit before it."""
        assert self.tails is not None
        outer = self.fitted_logits[end]
        rise = np.abs(self._noise(outer) - self._noise(outer - (1 if end else -1)))
        return np.clip(self._outer_slope(end) * rise, _LEAST_GAP, self.tails[end])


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
