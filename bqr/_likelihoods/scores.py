"""The log likelihood of rows under the noise law, and its gradients, which are called scores.

A row is an interval of e, and has that interval's probability. As the two ends meet, this becomes
the density times the width, so an exact row has the density.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bqr._likelihoods.noise import (
    CENTRES,
    INTERVALS,
    PIECES,
    SPACING,
    Noise,
    Warp,
    cubic,
    locate,
    unwarp,
)

OUTLIER_SHARE = 1e-6
"""The chance that a row is a mistake, whose t is Cauchy. It bounds what one row can cost."""
MOST_LOGIT = 200.0
_BY_INTERVAL = np.ascontiguousarray(PIECES.reshape(-1, len(CENTRES)))
_POWER_OFFSETS = (INTERVALS + 2) * np.arange(4, dtype=np.int32)


class Scores(NamedTuple):
    """The log likelihood at some points, and its slopes in g (times s), in log s and in k.

    A point has one end or two. `by_cubic` has the slopes in the four coefficients of h in each
    end's `interval`, with the axes (power, end, points). `per_scale` is 1/s.
    """

    noise: Noise
    per_scale: np.ndarray
    log_likelihood: np.ndarray
    by_curves: np.ndarray
    interval: np.ndarray
    by_cubic: np.ndarray

    def gamma_total(self, weights: np.ndarray) -> np.ndarray:
        """Return the slope in γ of the weighted sum of the log likelihood."""
        interval = self.interval.ravel()
        sums = [np.bincount(interval, by.ravel(), INTERVALS + 2) for by in self.by_cubic * weights]
        return self.noise.slopes * (np.concatenate(sums) @ _BY_INTERVAL)

    def by_gamma(self, first: int) -> np.ndarray:
        """Return the slopes in γ, as (points, γ), at the `first` sigma points of each row."""
        ends = len(self.interval)
        values = self.by_cubic[:, :, :first].reshape(4 * ends, -1).T
        intervals = self.interval[:, :first].reshape(ends, -1).T.astype(np.int32)
        columns = intervals[:, None] + _POWER_OFFSETS[:, None]
        starts = np.arange(0, values.size + 1, 4 * ends, dtype=np.int32)
        shape = len(values), len(_BY_INTERVAL)
        slopes = sparse.csr_array((values.ravel(), columns.ravel(), starts), shape)
        return slopes @ (_BY_INTERVAL * self.noise.slopes)


def scores_at(noise: Noise, ends: np.ndarray, curves: np.ndarray) -> Scores:
    """Return the scores of rows at some values of g, log s and k, of shape (3, points, rows).

    `ends` has the shape (1, rows) if the rows are exact, and otherwise (2, rows).
    """
    g, log_s, k = curves
    per_scale = np.exp(-log_s)
    if len(ends) == 2:
        finite = np.isfinite(ends)[:, None]
        return _of_intervals(noise, np.where(finite, ends[:, None], 0) - g, finite, per_scale, k)
    return _of_values(noise, ends[0] - g, per_scale, k)


def density(noise: Noise, e: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return the density of e."""
    return np.exp(_of_values(noise, e, np.ones(1), k).log_likelihood)


def _of_values(noise: Noise, residuals: np.ndarray, per_scale: np.ndarray, k: np.ndarray) -> Scores:
    """Score log p(y), where p(t) = F(1 − F)·h′·dt′/dt but for outliers, and dy/dt = s·cosh t."""
    warp = e, t, cosh_t, root, sinh_k, cosh_k, _, stretch = Warp.of(residuals * per_scale, k)
    interval, u = locate(warp.warped)
    h, slope, second = cubic(noise.coefficients(interval), u)
    odds, per_root = np.exp(-np.abs(h)), 1 / root
    # The larger of F and 1 − F.
    larger, per_square = 1 / (1 + odds), per_root * per_root
    share = (1 - OUTLIER_SHARE) * odds * larger * larger * slope * stretch
    total = share + OUTLIER_SHARE / np.pi * per_square
    share /= total

    # log F(1 − F) has the slope 1 − 2F in h.
    by_h, per_slope = np.copysign((1 - odds) * larger, -h), share / slope
    by_h *= share
    by_warped, per_stretch, sine = by_h * slope + per_slope * second, share / stretch, t * per_root
    # An outlier's log density has the slope −2t/(1 + t²), and that of −log cosh t is −e/cosh t.
    by_t = by_warped * stretch - per_stretch * sinh_k * per_square * per_root
    by_t -= (2 - 2 * share) * t * per_square + e / cosh_t
    by_curves = np.empty((3, *by_t.shape))
    np.divide(by_t, -cosh_t, out=by_curves[0])
    np.subtract(e * by_curves[0], 1, out=by_curves[1])
    np.add(by_warped * warp.by_skew(), (sinh_k - sine * cosh_k) * per_stretch, out=by_curves[2])

    # The slope in the coefficient of uⁿ is by_h·uⁿ + n·uⁿ⁻¹/(spacing·h′).
    by_cubic, rate = np.empty((4, 1, *u.shape)), per_slope * (1 / SPACING)
    by_cubic[0] = by_h
    for power in (1, 2, 3):
        np.add(by_cubic[power - 1] * u, rate, out=by_cubic[power])
        rate *= u
    return Scores(
        noise, per_scale, np.log(total * per_scale / cosh_t), by_curves, interval[None], by_cubic
    )


def _of_intervals(
    noise: Noise, residuals: np.ndarray, finite: np.ndarray, per_scale: np.ndarray, k: np.ndarray
) -> Scores:
    """Score the log probability between two residuals. An end that is not `finite` is open."""
    e = residuals * per_scale
    warp, sides = Warp.of(e, k), np.array([-1.0, 1.0])[:, None, None]
    interval, u = locate(warp.warped)
    h, slope, _ = cubic(noise.coefficients(interval), u)
    h = np.where(finite, np.minimum(np.maximum(h, -MOST_LOGIT), MOST_LOGIT), sides * MOST_LOGIT)
    angle, odds = np.where(finite, np.arctan(warp.t), sides * np.pi / 2), np.exp(h)
    # F(b) − F(a) = F(b)·(1 − F(a))·(1 − exp(h(a) − h(b))), which is exact in both tails.
    above = 1 / (1 + odds)
    below = odds * above
    law = -np.expm1(h[0] - h[1]) * below[1] * above[0]
    total = (1 - OUTLIER_SHARE) * law + OUTLIER_SHARE / np.pi * (angle[1] - angle[0]) + 1e-100

    share = sides * finite / total
    by_h = (1 - OUTLIER_SHARE) * share * below * above
    by_warped = by_h * slope
    by_e = (
        by_warped * warp.stretch + share * (OUTLIER_SHARE / np.pi) / warp.root**2
    ) / -warp.cosh_t
    by_curves = np.array([np.add(*by) for by in (by_e, e * by_e, by_warped * warp.by_skew())])
    by_cubic = np.empty((4, *u.shape))
    by_cubic[0] = by_h
    for power in (1, 2, 3):
        np.multiply(by_cubic[power - 1], u, out=by_cubic[power])
    return Scores(noise, per_scale, np.log(total), by_curves, interval, by_cubic)


def fisher_information(noise: Noise, k: float) -> np.ndarray:
    """Return one exact row's information about g (in units of s), log s, k and γ, by quadrature."""
    logits, skew = np.linspace(-30, 30, 601), np.array([k])
    e, masses = unwarp(noise.invert(logits), skew), np.cosh(logits / 2) ** -2
    scores = _of_values(noise, e[None], np.ones(1), skew)
    both = np.hstack([scores.by_curves[:, 0].T, scores.by_gamma(1)])
    return both.T * (masses / masses.sum()) @ both


@cache
def prior_information() -> tuple[np.ndarray, np.ndarray]:
    """Return one row's Fisher information about the three curves and about γ, at γ = k = 0."""
    information = fisher_information(Noise(np.zeros(len(CENTRES))), 0.0)
    return information.diagonal()[:3], information[3:, 3:]
