"""Scoring held-out rows, some of which may be censored, without help from any model.

A row that can be seen only between the limits L and R has the censored pinball loss
ρ(clip(y) − clip(f)), with both clipped to [L, R] (Powell, 1986). Its mean is least at the true
quantile. A limit that y did not reach is unknown, and is averaged over its Kaplan–Meier estimate G:

    (1 − τ)·∫ P(R > t | R ≥ y) dt  from y to f,  for a curve above y;  the mirror image below it.

This is weighting by the inverse probability of censoring, times G(t), so no weight exceeds 1.
"""

import numpy as np

from bqr._data.rows import Rows
from bqr._errors import warn

_POINTS_IN_INTERVAL = 16


class UpperLimits:
    """The Kaplan–Meier estimate of G(t) = P(R > t), for the rows' upper limits R.

    Each row gives its y or, if y `reached` its limit, that limit.
    """

    def __init__(self, y: np.ndarray, reached: np.ndarray, counts: np.ndarray) -> None:
        self.values, place = np.unique(y, return_inverse=True)
        censored, total = np.bincount(place, counts * reached), np.bincount(place, counts)
        # At a tie, a y that was seen comes before the limit.
        at_risk = np.append(np.cumsum(total[:0:-1])[::-1], 0) + censored
        self.survival = np.cumprod(np.append(1, 1 - censored / np.where(censored > 0, at_risk, 1)))
        self.area = np.cumsum(np.append(0, self.survival[1:-1] * np.diff(self.values)))

    def survival_to(self, y: np.ndarray, curve: np.ndarray) -> np.ndarray:
        """Return P(R > f | R ≥ y), and its integral from y to f. Both are 0 unless y < f."""
        at_y, at_curve = np.searchsorted(self.values, y), np.searchsorted(self.values, curve)
        area = self._integral(curve, at_curve) - self._integral(y, at_y)
        # With no limit between y and f the integral is a product, which avoids cancellation.
        area = np.where(
            self.survival[at_curve] == self.survival[at_y], self.survival[at_y] * (curve - y), area
        )
        joint, given = np.array([self.survival[at_curve], area]), self.survival[at_y]
        return np.divide(joint, given, out=np.zeros_like(joint), where=(y < curve) & (given > 0))

    def _integral(self, t: np.ndarray, place: np.ndarray) -> np.ndarray:
        before = np.maximum(place - 1, 0)
        return self.area[before] + self.survival[place] * (t - self.values[before])


class Scorer:
    """Scores curves at the `held`-out rows. A y between two finite ends is uniform between them."""

    def __init__(self, rows: Rows, held: np.ndarray) -> None:
        low, high = rows.intervals
        self.upper = UpperLimits(rows.y, np.isinf(high), rows.counts)
        self.lower = UpperLimits(-rows.y, np.isinf(low), rows.counts)
        width = np.where(np.isinf(high - low), 0, high - low)
        if np.average(width, weights=rows.counts) > rows.scale:
            warn(
                "The intervals of y are wider than its standard deviation, on average. The scores "
                "spread each y evenly over its interval, so they cannot rank curves that differ "
                "by less than an interval's width. Trust only larger differences."
            )
        self.y, self.width, self.ends = rows.y[held], width[held], (low[held], high[held])

    def loss(self, curve: np.ndarray, tau: float) -> np.ndarray:
        """Return each row's loss. With no censoring it is the pinball loss."""
        below, above = self._sides(curve)
        return (1 - tau) * below[1] + tau * above[1]

    def share_below(self, curve: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the chance of seeing each y below the curve, and of seeing it on either side."""
        below, above = self._sides(curve)
        return below[0], below[0] + above[0] + ((self.ends[0] == curve) & (self.width == 0))

    def share_above(self, curve: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the chance of seeing each y above the curve, and of seeing it on either side."""
        return self._sides(curve)[1, 0], self.share_below(curve)[1]

    def _sides(self, curve: np.ndarray) -> np.ndarray:
        """Return `survival_to` for a y below the curve, and its mirror image for one above."""
        sides, points = np.zeros((2, 2, len(curve))), _POINTS_IN_INTERVAL if self.width.any() else 1
        for place in (np.arange(points) + 0.5) / points - 0.5:
            y = self.y + place * self.width
            sides[0] += np.isfinite(self.ends[1]) * self.upper.survival_to(y, curve)
            sides[1] += np.isfinite(self.ends[0]) * self.lower.survival_to(-y, -curve)
        return sides / points
