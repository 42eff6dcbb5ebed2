"""The law of the standardised noise e = (y − g)/s, given its skew k:

    t = asinh e,    t′ = t cosh k − (√(1 + t²) − 1) sinh k,    logit F(e) = h(t′).

h rises through h(0) = 0, so g is the median. Its slope is a quadratic spline whose coefficients are
those of a Student t times exp(γ), and is constant past the knots, which makes each tail Pareto.
"""  # noqa: D400

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_SPACING, _INTERVALS = 0.3, 20
KNOTS = _SPACING * (np.arange(_INTERVALS + 1) - _INTERVALS / 2)
"""They reach e = ±10. Each coefficient belongs to the middle of an interval."""
CENTRES = (KNOTS[1:] + KNOTS[:-1]) / 2
_PRIOR_DEGREES_OF_FREEDOM = 12
WILD_SHARE = 1e-6
"""The chance that a row is a mistake, whose t is Cauchy. It bounds what one row can cost."""
SKEWS = np.linspace(-2, 2, 11)
"""The values of k between which the information and the quantiles' slopes are interpolated."""


def _student_slopes() -> np.ndarray:
    """Return the mean slope of a Student t's logit F over each interval."""
    e, nu = np.sinh(KNOTS), _PRIOR_DEGREES_OF_FREEDOM
    return np.diff(np.log(special.stdtr(nu, e) / special.stdtr(nu, -e))) / _SPACING


def _pieces() -> np.ndarray:
    """Map the slope's coefficients to h's cubic in each interval: (power, interval, coefficient).

    The two outer intervals are unbounded, and h is straight in them.
    """
    padded = np.eye(_INTERVALS)[np.clip(np.arange(-2, _INTERVALS + 2), 0, _INTERVALS - 1)]
    a, b, c = padded[:-2], padded[1:-1], padded[2:]
    rising = _SPACING * np.array([(a + b) / 2, (b - a) / 2, (a - 2 * b + c) / 6])
    starts = np.cumsum(rising.sum(axis=0), axis=0) - rising.sum(axis=0)
    return np.array([starts - starts[1 + _INTERVALS // 2], *rising])


_STUDENT_SLOPES, _PIECES = _student_slopes(), _pieces()


def _locate(t: Any, xp: Any = np) -> tuple[Any, Any]:
    """Return the interval of each t′, and the position in it."""
    position = t / _SPACING + (_INTERVALS / 2 + 1)
    interval = xp.clip(position, 0, _INTERVALS + 1).astype("int64")
    return interval, position - interval


def _spline(gamma: Any, t: Any, xp: Any = np) -> tuple[Any, Any, Any, Any, Any]:
    """Return h, h′ and h″ at t′, then what `_locate` gives."""
    interval, u = _locate(t, xp)
    slopes = _STUDENT_SLOPES * xp.exp(gamma)
    coefficients = [xp.dot(piece, slopes)[interval] for piece in _PIECES]
    return *_cubic(coefficients, u), interval, u


def _cubic(coefficients: Any, u: Any) -> tuple[Any, Any, Any]:
    """Return c₀ + c₁u + c₂u² + c₃u³, and its first two derivatives in t′."""
    c0, c1, c2, c3 = coefficients
    top = c3 * u
    half_bend = c2 + 3 * top
    value, slope = c0 + u * (c1 + u * (c2 + top)), c1 + u * (c2 + half_bend)
    return value, slope / _SPACING, half_bend * (2 / _SPACING**2)


def _basis(t: np.ndarray) -> np.ndarray:
    """Return the maps from the slope's coefficients to h, h′ and h″: (3, points, coefficient)."""
    interval, u = _locate(t)
    return np.array(_cubic(_PIECES[:, interval], u[:, None]))


class Warp(NamedTuple):
    """The map from e to t′, with `stretch` = dt′/dt."""

    e: Any
    t: Any
    cosh_t: Any
    root: Any
    sinh_k: Any
    cosh_k: Any
    warped: Any
    stretch: Any

    @classmethod
    def of(cls, e: Any, k: Any, xp: Any = np) -> "Warp":
        """Apply the map, in NumPy or PyTensor."""
        t, sinh_k, cosh_k = xp.arcsinh(e), xp.sinh(k), xp.cosh(k)
        root = xp.sqrt(1 + t * t)
        warped, stretch = t * cosh_k - (root - 1) * sinh_k, cosh_k - t / root * sinh_k
        return cls(e, t, xp.sqrt(1 + e * e), root, sinh_k, cosh_k, warped, stretch)

    def scores(self, pull: Any, share: Any = 1.0) -> np.ndarray:
        """Return the slopes of log p(y) in g (times s), log s and k.

        `pull` is the slope in t′ of its log density, and `share` the chance that a row is not wild.
        """
        e, t, cosh_t, root, sinh_k, cosh_k, _, stretch = self
        squared = root * root
        by_t = pull * stretch - sinh_k / (squared * root * stretch)
        by_e = (share * by_t + (share - 1) * 2 * t / squared - e / cosh_t) / cosh_t
        by_k = pull * (t * sinh_k - (root - 1) * cosh_k) + (sinh_k - t / root * cosh_k) / stretch
        return np.array([-by_e, -1 - e * by_e, share * by_k])


def _unwarp(warped: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return e. With t = sinh a, the map is t′ = sinh(a − k) + sinh k."""
    return np.sinh(np.clip(np.sinh(k + np.arcsinh(warped - np.sinh(k))), -300, 300))


def _densities(warp: Warp, h: Any, slope: Any, xp: Any) -> tuple[Any, Any]:
    """Return the two parts of t's density: the law's, F(1 − F)·h′·dt′/dt, and the wild rows'."""
    odds = xp.exp(-xp.abs(h))
    law = (1 - WILD_SHARE) * odds / (1 + odds) ** 2 * slope * warp.stretch
    return law, WILD_SHARE / np.pi / (warp.root * warp.root)


def log_density(e: Any, k: Any, gamma: Any, xp: Any = np) -> Any:
    """Return log p(e), wild rows included, in NumPy or PyTensor. For y, subtract log s."""
    warp = Warp.of(e, k, xp)
    law, wild = _densities(warp, *_spline(gamma, warp.warped, xp)[:2], xp)
    return xp.log((law + wild) / warp.cosh_t)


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
    """The law at one γ."""

    def __init__(self, gamma: np.ndarray) -> None:
        self.gamma, self._slopes = gamma, _STUDENT_SLOPES * np.exp(gamma)

    def normal_scores(self, e: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return Φ⁻¹(F(e)), from the nearer tail so that it stays finite."""
        h = _spline(self.gamma, Warp.of(e, k).warped)[0]
        return -np.sign(h) * special.ndtri_exp(special.log_expit(-np.abs(h)))

    def scores(
        self, e: np.ndarray, k: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each log p(e), each of `Warp.scores`, and the slope of their total in γ."""
        warp = Warp.of(e, k)
        h, slope, bend, interval, u = _spline(self.gamma, warp.warped)
        law, wild = _densities(warp, h, slope, np)
        total = law + wild
        share, by_h = law / total, -np.tanh(h / 2)
        # ∂/∂(coefficient of uⁿ) = by_h·uⁿ + n·uⁿ⁻¹/(spacing·h′)
        weight = counts * share
        value, rate = weight * by_h, weight / (_SPACING * slope)
        moments, interval = [], interval.ravel()
        for power in range(4):
            moments.append(np.bincount(interval, value.ravel(), _INTERVALS + 2))
            if power < 3:
                value, rate = value * u + rate, rate * u
        by_gamma = self._slopes * (np.concatenate(moments) @ _PIECES.reshape(-1, _INTERVALS))
        by_curves = warp.scores(by_h * slope + bend / slope, share)
        return np.log(total / warp.cosh_t), by_curves, by_gamma

    def information(self) -> Information:
        """Return the variance of the scores, by quadrature over t′."""
        _, widths, basis, at_zero, per_pull = _grid()
        h, slope, bend = self._on_grid
        by_h = -np.tanh(h / 2)
        odds = np.exp(-np.abs(h))
        mass = widths * slope * odds / (1 + odds) ** 2
        mass /= mass.sum()
        curves = at_zero + per_pull * (by_h * slope + bend / slope)
        gamma = self._slopes * (by_h[:, None] * basis[0] + basis[1] / slope[:, None])
        weighted = curves * mass
        return Information(
            weighted @ curves.transpose(0, 2, 1), weighted @ gamma, (gamma.T * mass) @ gamma
        )

    def invert(self, logits: np.ndarray) -> np.ndarray:
        """Return the t′ at which h takes some values: interpolation, then Newton's method."""
        t = np.interp(logits, self._on_grid[0], _grid()[0])
        for _ in range(3):
            h, slope, *_ = _spline(self.gamma, t)
            t = t + (logits - h) / slope
        return t

    def quantile(self, tau: float, k: np.ndarray) -> tuple[Quantile, np.ndarray]:
        """Return the τ-quantile at each k, and the slope of h in γ at that level."""
        t = self.invert(special.logit([tau]))
        basis = _basis(t)[:, 0] * self._slopes
        warp = Warp.of(_unwarp(t, k), k)
        by_warped = warp.cosh_t / warp.stretch
        by_logit = by_warped / basis[1].sum()
        by_skew = by_warped * ((warp.root - 1) * warp.cosh_k - warp.t * warp.sinh_k)
        return Quantile(warp.e, tau * (1 - tau) / by_logit, by_skew, by_logit), basis[0]

    def draw(self, rng: np.random.Generator, k: np.ndarray) -> np.ndarray:
        """Draw an e for each k. None is wild."""
        return _unwarp(self.invert(rng.logistic(size=k.shape)), k)

    @cached_property
    def _on_grid(self) -> np.ndarray:
        return _grid()[2] @ self._slopes


@cache
def _grid() -> tuple[np.ndarray, ...]:
    """Return points of t′, their widths, h's basis, and the scores as lines in `pull`."""
    half = np.concatenate([np.linspace(0, KNOTS[-1], 81), KNOTS[-1] + np.geomspace(0.1, 12, 16)])
    edges = np.concatenate([-half[:0:-1], half])
    t, k = (edges[1:] + edges[:-1]) / 2, SKEWS[:, None]
    warp = Warp.of(_unwarp(t, k), k)
    at_zero, at_one = (warp.scores(pull).transpose(1, 0, 2) for pull in (0.0, 1.0))
    return t, np.diff(edges), _basis(t), at_zero, at_one - at_zero
