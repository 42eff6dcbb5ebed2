"""The law of the standardised noise e = (y − g)/s, given its skew k:

    t = asinh e,    t′ = t cosh k − (√(1 + t²) − 1) sinh k,    logit F(e) = h(t′).

h rises through h(0) = 0, so g is the median. Its slope is a quadratic spline: that of a Student t,
times exp(γ) interpolated between `CENTRES`. It is constant past the knots, so each tail is Pareto.
"""  # noqa: D400

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

SPACING, _INTERVALS = 0.3, 34
KNOTS = SPACING * (np.arange(_INTERVALS + 1) - _INTERVALS / 2)
"""They reach e = ±82. Each coefficient of the slope belongs to the middle of an interval."""
_HALF = np.array([0.15, 0.45, 0.75, 1.05, 1.35, 1.65, 1.95, 2.55, 3.45, 4.95])
CENTRES = np.concatenate([-_HALF[::-1], _HALF])
"""The t′ of each entry of γ. They are sparse where rows are."""
_PRIOR_DEGREES_OF_FREEDOM = 12
WILD_SHARE = 1e-6
"""The chance that a row is a mistake, whose t is Cauchy. It bounds what one row can cost."""
MOST_LOGIT = 200.0
_FARTHEST = 1e150
"""The square of a larger e would overflow."""
_NEWTON_STEPS = 6
_QUARTILES = np.log([1 / 3, 3])
SKEWS = np.linspace(-2, 2, 11)
"""The values of k between which the information and the quantiles' slopes are interpolated."""


def _student_slopes() -> np.ndarray:
    """Return the mean slope of a Student t's logit F over each interval."""
    e, nu = np.sinh(KNOTS), _PRIOR_DEGREES_OF_FREEDOM
    return np.diff(np.log(special.stdtr(nu, e) / special.stdtr(nu, -e))) / SPACING


def _pieces() -> np.ndarray:
    """Map exp(γ) to h's cubic in each interval, with the axes (power, interval, entry of γ).

    The two outer intervals are unbounded, and h is straight in them.
    """
    middles = (KNOTS[1:] + KNOTS[:-1]) / 2
    shares = np.array([np.interp(middles, CENTRES, one) for one in np.eye(len(CENTRES))])
    padded = (shares * _student_slopes()).T[
        np.clip(np.arange(-2, _INTERVALS + 2), 0, _INTERVALS - 1)
    ]
    a, b, c = padded[:-2], padded[1:-1], padded[2:]
    rising = SPACING * np.array([(a + b) / 2, (b - a) / 2, (a - 2 * b + c) / 6])
    starts = np.cumsum(rising.sum(axis=0), axis=0) - rising.sum(axis=0)
    return np.array([starts - starts[1 + _INTERVALS // 2], *rising])


PIECES = _pieces()


def _locate(t: np.ndarray) -> tuple[Any, Any]:
    """Return the interval of each t′, and the position in it."""
    position = t * (1 / SPACING) + (_INTERVALS / 2 + 1)
    interval = np.minimum(np.maximum(position, 0), _INTERVALS + 1).astype("int64")
    return interval, position - interval


def _spline(gamma: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return h, h′ and h″ at t′, then what `_locate` gives."""
    interval, u = _locate(t)
    slopes = np.exp(gamma)
    coefficients = [np.dot(piece, slopes)[interval] for piece in PIECES]
    return *_cubic(coefficients, u), interval, u


def _cubic(coefficients: Any, u: np.ndarray) -> tuple[Any, Any, Any]:
    """Return c₀ + c₁u + c₂u² + c₃u³, and its first two derivatives in t′."""
    c0, c1, c2, c3 = coefficients
    top = c3 * u
    half_bend = c2 + 3 * top
    value, slope = c0 + u * (c1 + u * (c2 + top)), c1 + u * (c2 + half_bend)
    return value, slope * (1 / SPACING), half_bend * (2 / SPACING**2)


def _basis(t: np.ndarray) -> np.ndarray:
    """Return the maps from exp(γ) to h, h′ and h″, with the axes (3, points, entry of γ)."""
    interval, u = _locate(t)
    return np.array(_cubic(PIECES[:, interval], u[..., None]))


class Warp(NamedTuple):
    """The map from e to t′, with `stretch` = dt′/dt."""

    e: np.ndarray
    t: np.ndarray
    cosh_t: np.ndarray
    root: np.ndarray
    sinh_k: np.ndarray
    cosh_k: np.ndarray
    warped: np.ndarray
    stretch: np.ndarray

    @classmethod
    def of(cls, e: np.ndarray, k: np.ndarray) -> "Warp":
        """Apply the map."""
        t, sinh_k, cosh_k = np.arcsinh(e), np.sinh(k), np.cosh(k)
        root = np.sqrt(1 + t * t)
        warped, stretch = t * cosh_k - (root - 1) * sinh_k, cosh_k - t / root * sinh_k
        return cls(e, t, np.sqrt(1 + e * e), root, sinh_k, cosh_k, warped, stretch)

    def scores(self, pull: np.ndarray, share: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the slopes of log p(y) in g (times s), log s and k.

        `pull` is the slope in t′ of its log density, and `share` the chance that a row is not wild.
        """
        e, t, cosh_t, root, sinh_k, cosh_k, _, stretch = self
        scores = np.empty((3, *stretch.shape))
        by_g, by_log_s, by_k = scores
        inverse, per_stretch = 1 / root, 1 / stretch
        lean = t * inverse
        # The law's slope in t is pull·stretch − sinh k/(root³·stretch), and a wild row's −2t/root².
        by_t = inverse * inverse * per_stretch * sinh_k
        by_t *= inverse
        by_t -= pull * stretch
        wild = 2 * lean * inverse
        by_t -= wild
        by_t *= share
        by_t += wild
        by_t += e / cosh_t
        np.divide(by_t, cosh_t, out=by_g)
        np.multiply(e, by_g, out=by_log_s)
        by_log_s -= 1
        np.multiply(t * sinh_k - (root - 1) * cosh_k, pull, out=by_k)
        by_k += (sinh_k - lean * cosh_k) * per_stretch
        by_k *= share
        return scores


def _unwarp(warped: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return e. With t = sinh a, the map is t′ = sinh(a − k) + sinh k."""
    t = np.sinh(k + np.arcsinh(warped - np.sinh(k)))
    return np.sinh(np.minimum(np.maximum(t, -300), 300))


def _densities(warp: Warp, h: np.ndarray, slope: np.ndarray) -> tuple[Any, Any]:
    """Return the two parts of t's density: the law's, F(1 − F)·h′·dt′/dt, and the wild rows'."""
    odds = np.exp(-np.abs(h))
    law = (1 - WILD_SHARE) * odds / (1 + odds) ** 2 * slope * warp.stretch
    return law, WILD_SHARE / np.pi / (warp.root * warp.root)


def log_density(e: np.ndarray, k: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    """Return log p(e), wild rows included. For y, subtract log s."""
    warp = Warp.of(e, k)
    law, wild = _densities(warp, *_spline(gamma, warp.warped)[:2])
    return np.log((law + wild) / warp.cosh_t)


def _probability(
    ends: np.ndarray, finite: np.ndarray, k: np.ndarray, gamma: np.ndarray
) -> tuple[Any, ...]:
    """Return P(low < e ≤ high), with wild rows. Then each end's `Warp` and `_spline`."""
    warp, sides = Warp.of(ends, k), np.reshape([-1.0, 1.0], (2, *[1] * (finite.ndim - 1)))
    h, *spline = _spline(gamma, warp.warped)
    h = np.where(finite, np.clip(h, -MOST_LOGIT, MOST_LOGIT), sides * MOST_LOGIT)
    angle = np.where(finite, np.arctan(warp.t), sides * np.pi / 2)
    # F(b) − F(a) = F(b)·(1 − F(a))·(1 − exp(h(a) − h(b))), which is exact in both tails.
    law = -np.expm1(h[0] - h[1]) / ((1 + np.exp(-h[1])) * (1 + np.exp(h[0])))
    total = (1 - WILD_SHARE) * law + WILD_SHARE / np.pi * (angle[1] - angle[0]) + 1e-100
    return total, warp, h, *spline


def log_probability(
    bounds: np.ndarray, g: np.ndarray, s: np.ndarray, k: np.ndarray, gamma: np.ndarray
) -> np.ndarray:
    """Return log P(low < y ≤ high). `bounds` has a first axis of two."""
    finite = np.isfinite(bounds)
    return np.log(_probability((np.where(finite, bounds, 0) - g) / s, finite, k, gamma)[0])


class Information(NamedTuple):
    """One row's Fisher information at each of `SKEWS`, for the curves (g/s, log s, k) and γ."""

    curves: np.ndarray
    cross: np.ndarray
    gamma: np.ndarray


class Quantile(NamedTuple):
    """A quantile of e, the density there, and the quantile's slopes in k and in h."""

    value: np.ndarray
    density: np.ndarray
    by_skew: np.ndarray
    by_logit: np.ndarray


class Noise:
    """The law at one γ. A level is given as its logit.

    For `logits`, `invert` and `unwarp`, γ may have a second axis of draws, which then run along the
    last axis of every array.
    """

    unwarp = staticmethod(_unwarp)

    def __init__(self, gamma: np.ndarray) -> None:
        self.gamma, self._slopes = gamma, np.exp(gamma)
        self._cubics = PIECES @ self._slopes
        self._levels: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    def logits(self, e: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return logit F(e). An infinite e stays so."""
        t = np.arcsinh(np.fmin(np.fmax(e, -_FARTHEST), _FARTHEST))
        interval, u = _locate(t * np.cosh(k) - (np.sqrt(1 + t * t) - 1) * np.sinh(k))
        c0, c1, c2, c3 = self._in(interval)
        return np.where(np.isfinite(e), c0 + u * (c1 + u * (c2 + u * c3)), e)

    def invert(self, logits: Any) -> np.ndarray:
        """Return the t′ of some levels, by Newton's method in the interval of each."""
        starts = self._cubics[0, 1:]
        if starts.ndim == 1:
            interval = starts.searchsorted(logits, "right")
        else:
            interval = sum(start <= logits for start in starts)
        cubics = tuple(self._in(interval))
        u = (logits - cubics[0]) / sum(cubics[1:])
        for _ in range(_NEWTON_STEPS):
            h, slope, _ = _cubic(cubics, u)
            u += (logits - h) / (slope * SPACING)
        return KNOTS[0] + SPACING * (interval - 1 + u)

    def normal_scores(self, e: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return Φ⁻¹(F(e))."""
        return _normal_score(self.logits(e, k))

    def scores(
        self, e: np.ndarray, k: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each log p(e), each of `Warp.scores`, and the slope of their total in γ."""
        warp = Warp.of(e, k)
        interval, u = _locate(warp.warped)
        h, slope, bend = _cubic(self._in(interval), u)
        share, total = _densities(warp, h, slope)
        total += share
        share /= total
        total /= warp.cosh_t
        h *= -0.5
        by_h = np.tanh(h, out=h)
        bend /= slope
        bend += by_h * slope
        # ∂/∂(coefficient of uⁿ) = by_h·uⁿ + n·uⁿ⁻¹/(spacing·h′)
        rate = counts * share
        by_h *= rate
        slope *= SPACING
        rate /= slope
        by_gamma = self._gather(interval, u, by_h, rate)
        return np.log(total, out=total), warp.scores(bend, share), by_gamma

    def interval_scores(
        self, ends: np.ndarray, k: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Do what `scores` does, for log P(low < e ≤ high). `ends` has a first axis of two."""
        total, by_curves, by_h, interval, u = self._interval_slopes(ends, k)
        return np.log(total), by_curves, self._gather(interval, u, counts * by_h, 0.0)

    def row_scores(self, ends: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return each interval's scores for the curves and then for γ, with shape (23, rows)."""
        _, by_curves, by_h, interval, u = self._interval_slopes(ends, k)
        by_gamma = np.einsum(
            "er,per,perc->cr", by_h, u ** np.arange(4)[:, None, None], PIECES[:, interval]
        )
        return np.vstack([by_curves, by_gamma * self._slopes[:, None]])

    def information(self, tilt: Callable[[np.ndarray], np.ndarray] | None = None) -> Information:
        """Return the variance of the scores, with the law times a function `tilt` of z."""
        mass, curves, gamma = self._quadrature
        if tilt is not None:
            mass = mass * tilt(_normal_score(self._on_grid[0]))
            mass /= mass.sum()
        weighted = curves * mass
        cross = (weighted.reshape(-1, len(mass)) @ gamma).reshape(len(SKEWS), 3, -1)
        return Information(weighted @ curves.mT, cross, (gamma.T * mass) @ gamma)

    def information_by_kind(self, k: float) -> np.ndarray:
        """Split the variance of the scores, those of the curves and then of γ, into four parts.

        They are along z, along z² − 1, and the rest of what is odd and what is even in z.
        """
        mass, curves, gamma = self._quadrature
        scores, h = np.hstack([curves[np.abs(SKEWS - k).argmin()].T, gamma]), self._on_grid[0]
        mirrored, z = scores[np.minimum(np.searchsorted(h, -h), len(h) - 1)], _normal_score(h)
        series = np.array([z, (z * z - 1) / 2**0.5]) * mass @ scores
        leading = series[:, :, None] * series[:, None]
        halves = np.array([scores - mirrored, scores + mirrored]) / 2
        halves -= np.array([z, (z * z - 1) / 2**0.5])[:, :, None] * series[:, None]
        return np.concatenate([leading, halves.transpose(0, 2, 1) * mass @ halves])

    def spread(self) -> float:
        """Return the sd of a normal with the quartiles of e, at no skew."""
        quartiles = np.sinh(np.interp(_QUARTILES, self._on_grid[0], _grid()[0]))
        return float(quartiles[1] - quartiles[0]) / 1.349

    def quantile(self, tau: float, k: np.ndarray) -> tuple[Quantile, np.ndarray]:
        """Return the τ-quantile at each k, and the slope of h in γ at that level."""
        if tau not in self._levels:
            t = self.invert(special.logit(tau))
            self._levels[tau] = t, _basis(t) * self._slopes
        t, basis = self._levels[tau]
        warp = Warp.of(_unwarp(t, k), k)
        by_warped = warp.cosh_t / warp.stretch
        by_logit = by_warped / basis[1].sum()
        by_skew = by_warped * ((warp.root - 1) * warp.cosh_k - warp.t * warp.sinh_k)
        return Quantile(warp.e, tau * (1 - tau) / by_logit, by_skew, by_logit), basis[0]

    def draw(self, rng: np.random.Generator, k: np.ndarray) -> np.ndarray:
        """Draw an e for each k. None is wild."""
        return _unwarp(self.invert(rng.logistic(size=k.shape)), k)

    def _in(self, interval: Any) -> np.ndarray:
        """Return the four coefficients of h in some intervals."""
        if self._cubics.ndim == 2:
            return self._cubics.take(interval, axis=1)
        return self._cubics[:, interval, np.arange(self._cubics.shape[2])]

    def _gather(
        self, interval: np.ndarray, u: np.ndarray, value: np.ndarray, rate: Any
    ) -> np.ndarray:
        """Sum the slopes in γ of `value`·h + `rate`·dh/du. Both are overwritten."""
        moments, interval = [], interval.ravel()
        for power in range(4):
            moments.append(np.bincount(interval, value.ravel(), _INTERVALS + 2))
            if power < 3:
                value *= u
                value += rate
            if power < 2:
                rate *= u
        return self._slopes * (np.concatenate(moments) @ PIECES.reshape(-1, len(CENTRES)))

    def _interval_slopes(self, ends: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return P, the slopes of log P in the curves and in each end's h, and `_locate`'s."""
        finite = np.isfinite(ends)
        total, warp, h, slope, _, interval, u = _probability(
            np.where(finite, ends, 0), finite, k, self.gamma
        )
        share, odds = finite / total, np.exp(-np.abs(h))
        share[0] *= -1
        by_h = share * ((1 - WILD_SHARE) * odds / (1 + odds) ** 2)
        by_e = (
            by_h * slope * warp.stretch + share * (WILD_SHARE / np.pi) / warp.root**2
        ) / warp.cosh_t
        by_k = by_h * slope * (warp.t * warp.sinh_k - (warp.root - 1) * warp.cosh_k)
        return total, np.sum([-by_e, -warp.e * by_e, by_k], axis=1), by_h, interval, u

    @cached_property
    def _quadrature(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mass at each point of `_grid`, and the scores there of the curves and of γ."""
        _, widths, basis, at_zero, per_pull = _grid()
        h, slope, bend = self._on_grid
        by_h = -np.tanh(h / 2)
        odds = np.exp(-np.abs(h))
        mass = widths * slope * odds / (1 + odds) ** 2
        curves = at_zero + per_pull * (by_h * slope + bend / slope)
        gamma = self._slopes * (by_h[:, None] * basis[0] + (1 / slope)[:, None] * basis[1])
        return mass / mass.sum(), curves, gamma

    @cached_property
    def _on_grid(self) -> np.ndarray:
        return (_grid()[2].reshape(-1, len(CENTRES)) @ self._slopes).reshape(3, -1)


def _normal_score(logit: np.ndarray) -> np.ndarray:
    """Work from the nearer tail, so that the score stays finite."""
    odds = np.exp(-np.abs(logit))
    score = np.asarray(special.ndtri(odds / (1 + odds)))
    if (far := odds < 1e-300).any():
        score[far] = special.ndtri_exp(-np.abs(np.asarray(logit)[far]))
    return np.copysign(score, logit)


@cache
def _grid() -> tuple[np.ndarray, ...]:
    """Return points of t′, their widths, h's basis, and the scores as lines in `pull`."""
    half = np.concatenate([np.linspace(0, 2.4, 65), 2.4 + np.geomspace(0.06, 13, 32)])
    edges = np.concatenate([-half[:0:-1], half])
    t, k = (edges[1:] + edges[:-1]) / 2, SKEWS[:, None]
    warp = Warp.of(_unwarp(t, k), k)
    at_zero, at_one = (warp.scores(pull + 0 * t).transpose(1, 0, 2).copy() for pull in (0, 1))
    return t, np.diff(edges), _basis(t), at_zero, at_one - at_zero
