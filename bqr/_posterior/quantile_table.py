"""Each row's distribution as a table of its quantiles, and what a normal error does to it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._likelihoods.noise import logit_of_score, normal_score
from bqr._posterior.conditional import Conditional

SCORES = 2 * np.sinh(np.linspace(-2.1, 2.1, 49))
"""The normal scores that are tabulated, from −8 to 8."""
_FARTHEST_SCORE = 7.5
_TOLERANCE, _MOST_STEPS = 1e-8, 60
_MANY_POINTS = 32


@dataclass(frozen=True)
class QuantileTable:
    """The `values`, of shape (scores, rows), have these normal `scores`. It is straight between.

    Arguments and results have the shape (points, rows). A score may be shared by the rows.
    """

    scores: np.ndarray
    values: np.ndarray

    @classmethod
    def rising(cls, scores: np.ndarray, values: np.ndarray) -> "QuantileTable":
        """Part any values that coincide, by a slight ramp."""
        ramp = 1e-11 * (1 + np.abs(values[len(values) // 2])) * scores[:, None]
        return cls(scores, np.maximum.accumulate(values) + ramp)

    @classmethod
    def of(cls, central: Conditional) -> "QuantileTable":
        """Tabulate a distribution that has one draw, also at the levels where it bends."""
        knots = normal_score(central.fitted_logits)
        scores = np.union1d(knots, SCORES[np.abs(SCORES[:, None] - knots).min(axis=1) > 0.02])
        return cls.rising(scores, central.quantiles(logit_of_score(scores)[:, None])[..., 0])

    @cached_property
    def median(self) -> np.ndarray:
        """Each row's median."""
        return self.at(np.zeros((1, 1)))[0]

    @cached_property
    def spread(self) -> np.ndarray:
        """Half the width of the central 68%, which for a normal distribution is the sd."""
        return np.diff(self.at(np.array([[-1.0], [1.0]])), axis=0)[0] / 2

    def take(self, rows: np.ndarray) -> "QuantileTable":
        """Select rows."""
        return QuantileTable(self.scores, self.values[:, rows])

    def at(self, z: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Return the quantiles at some normal scores, or read other tabulated `values` there."""
        values, scores = self.values if values is None else values, self.scores
        start, rows = scores[1:-1].searchsorted(z), np.arange(values.shape[1])
        share = (z - scores[start]) / np.diff(scores)[start]
        low = values[start, rows]
        return low + share * (values[start + 1, rows] - low)

    def slopes_at(self, z: np.ndarray) -> np.ndarray:
        """Return the slopes of the quantiles in the normal score."""
        return self._slopes[self.scores[1:-1].searchsorted(z), np.arange(self.values.shape[1])]

    def straightened(self, share: float) -> "QuantileTable":
        """Move the log of each slope a share of the way to that of `spread`, about the median."""
        if not share:
            return self
        rises = self._slopes ** (1 - share) * self.spread**share * np.diff(self.scores)[:, None]
        values = np.cumsum(np.vstack([0 * self.spread, rises]), axis=0)
        return QuantileTable(self.scores, values - self.at(np.zeros((1, 1)), values) + self.median)

    def scores_of(self, y: np.ndarray) -> np.ndarray:
        """Undo `at`."""
        return interpolate(y, self.values, np.broadcast_to(self.scores[:, None], self.values.shape))

    def widened(self, z: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return the quantiles with a normal error added, as they would be for a normal y."""
        return self.median + np.sign(z) * np.hypot(self.at(z) - self.median, z * sd)

    def scores_with_error(self, y: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Return Φ⁻¹ F(y), if each tabulated quantile Q(τ) has a normal error with its own `sd`.

        F(y) = ∫ P(Q(τ) ≤ y) dτ, however the errors at different levels are related. Between two
        levels x = (y − Q)/sd is taken as uniform, and Φ has the integral xΦ(x) + φ(x).
        """
        # Each y takes its nearer tail.
        side = np.where(y > self.median, 1.0, -1.0)
        x = side * (self.values[:, None] - y) / np.maximum(sd, 1e-100)[:, None]
        chances = ndtr(np.clip(x, -1e15, 1e15, out=x))
        integral, widths = x * chances + np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi), x[1:] - x[:-1]
        shares = (chances[1:] + chances[:-1]) / 2
        np.divide(integral[1:] - integral[:-1], widths, out=shares, where=np.abs(widths) > 1e-5)
        low, high = self.scores[:-1], self.scores[1:]
        masses = np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))
        return -side * ndtri(np.clip(np.tensordot(masses, shares, 1), 1e-300, 1 - 1e-16))

    def at_with_error(self, z: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Undo `scores_with_error`."""
        z = np.clip(z, -_FARTHEST_SCORE, _FARTHEST_SCORE) + np.zeros(self.values.shape[1])
        return np.array([self._solve(own, sd) for own in z]).reshape(z.shape)

    def with_error(self, sd: np.ndarray) -> "QuantileTable":
        """Tabulate the distribution of `scores_with_error`."""
        y = self.widened(self.scores[:, None], self.at(np.zeros((1, 1)), sd)[0])
        return self.through(y, self.scores_with_error(y, sd))

    def through(self, y: np.ndarray, scores: np.ndarray) -> "QuantileTable":
        """Tabulate, at the same levels as here, a distribution in which y has these scores."""
        scores = np.maximum.accumulate(scores) + 1e-9 * self.scores[:, None]
        wanted = np.broadcast_to(self.scores[:, None], self.values.shape)
        return self.rising(self.scores, interpolate(wanted, scores, y))

    @cached_property
    def _slopes(self) -> np.ndarray:
        return np.maximum(np.diff(self.values, axis=0), 1e-200) / np.diff(self.scores)[:, None]

    def _solve(self, z: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """Find each row's t at which `widened` has the score z, by a bracketed secant method."""
        middle_sd, found, active = self.at(np.zeros((1, 1)), sd)[0], 0 * z, np.arange(len(z))
        t, low, high, last_t, last_miss = z, z - np.inf, z + np.inf, None, None
        for _ in range(_MOST_STEPS):
            own = self.take(active)
            y = own.widened(t[None], middle_sd[active])
            found[active], miss = y[0], own.scores_with_error(y, sd[:, active])[0] - z[active]
            low, high = np.where(miss < 0, t, low), np.where(miss > 0, t, high)
            slope = 1.0 if last_t is None else np.clip((miss - last_miss) / (t - last_t), 0.05, 1e6)
            step = t - np.clip(miss / slope, -2, 2)
            going = (np.abs(miss) > _TOLERANCE) & (high - low > _TOLERANCE)
            if not going.any():
                break
            active, last_t, last_miss, low, high, step = (
                part[going] for part in (active, t, miss, low, high, step)
            )
            t = np.where(
                (low < step) & (step < high) | np.isinf(high - low), step, (low + high) / 2
            )
        return found


def between_levels(knots: np.ndarray, errors: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Blend the `errors` (knots, rows, draws) on each side of the scores z (rows, draws)."""
    position = np.interp(z, knots, np.arange(len(knots)))
    below, cells = position.astype(int), np.arange(errors[0].size).reshape(errors.shape[1:])
    low, high = (
        errors.take(k * cells.size + cells) for k in (below, np.minimum(below + 1, len(knots) - 1))
    )
    return low + (position - below) * (high - low)


def interpolate(x: np.ndarray, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate within each column, and go on straight past its ends."""
    if len(x) < _MANY_POINTS:
        start = (knots[1:-1, None] <= x).sum(axis=0)
    else:
        start = np.empty(x.shape[::-1], dtype=int).T
        for j, (own, points) in enumerate(zip(knots[1:-1].T, x.T, strict=True)):
            start[:, j] = own.searchsorted(points, "right")
    columns = np.arange(knots.shape[1])
    slopes = np.diff(values, axis=0) / np.maximum(np.diff(knots, axis=0), 1e-200)
    return values[start, columns] + slopes[start, columns] * (x - knots[start, columns])
