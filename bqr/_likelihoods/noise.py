"""The law of the standardised noise e = (y − g)/s, given its skew k:

    t = asinh e,    t′ = t cosh k − (√(1 + t²) − 1) sinh k,    logit F(e) = h(t′).

h rises through h(0) = 0, so g is the median. Its slope is a quadratic spline: that of a Student t,
times exp(γ) interpolated between `CENTRES`. It is constant past the knots, so each tail is Pareto.
"""  # noqa: D400

from typing import Any, NamedTuple

import numpy as np
from scipy import special

SPACING, INTERVALS = 0.3, 34
KNOTS = SPACING * (np.arange(INTERVALS + 1) - INTERVALS / 2)
"""They reach e = ±82. Each coefficient of the slope belongs to the middle of an interval."""
_HALF = np.array([0.15, 0.45, 0.75, 1.05, 1.35, 1.65, 1.95, 2.55, 3.45, 4.95])
CENTRES = np.concatenate([-_HALF[::-1], _HALF])
"""The t′ of each entry of γ. They are sparse where rows are."""
_PRIOR_DEGREES_OF_FREEDOM = 12
MOST_LOG_SCALE, MOST_SKEW = 30, 5
"""These limits keep the arithmetic finite, in a trial step or far outside the data."""
_FARTHEST = 1e150
"""The square of a larger e would overflow."""
_NEWTON_STEPS = 6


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
    padded = (shares * _student_slopes()).T[np.clip(np.arange(-2, INTERVALS + 2), 0, INTERVALS - 1)]
    a, b, c = padded[:-2], padded[1:-1], padded[2:]
    rising = SPACING * np.array([(a + b) / 2, (b - a) / 2, (a - 2 * b + c) / 6])
    starts = np.cumsum(rising.sum(axis=0), axis=0) - rising.sum(axis=0)
    return np.array([starts - starts[1 + INTERVALS // 2], *rising])


PIECES = _pieces()


def locate(t: np.ndarray) -> tuple[Any, Any]:
    """Return the interval of each t′, and the position u in it."""
    position = t * (1 / SPACING) + (INTERVALS / 2 + 1)
    interval = np.minimum(np.maximum(position, 0), INTERVALS + 1).astype("int64")
    return interval, position - interval


def cubic(coefficients: Any, u: np.ndarray) -> tuple[Any, Any, Any]:
    """Return c₀ + c₁u + c₂u² + c₃u³, and its first two derivatives in t′."""
    c0, c1, c2, c3 = coefficients
    top = c3 * u
    half_second = c2 + 3 * top
    value, slope = c0 + u * (c1 + u * (c2 + top)), c1 + u * (c2 + half_second)
    return value, slope * (1 / SPACING), half_second * (2 / SPACING**2)


class Warp(NamedTuple):
    """The map from e to t′, which is `warped`. `root` is √(1 + t²), and `stretch` is dt′/dt."""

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
        """Apply the map. NumPy's asinh and sinh take twice as long as a log and an exp."""
        cosh_t, exp_k = np.sqrt(1 + e * e), np.exp(k)
        t, cosh_k = np.copysign(np.log(np.abs(e) + cosh_t), e), 0.5 * (exp_k + 1 / exp_k)
        root, sinh_k = np.sqrt(1 + t * t), exp_k - cosh_k
        warped, stretch = t * cosh_k - (root - 1) * sinh_k, cosh_k - t / root * sinh_k
        return cls(e, t, cosh_t, root, sinh_k, cosh_k, warped, stretch)

    def by_skew(self) -> np.ndarray:
        """Return ∂t′/∂k."""
        return self.t * self.sinh_k - (self.root - 1) * self.cosh_k


def unwarp(warped: np.ndarray, k: np.ndarray) -> np.ndarray:
    """Return e. With t = sinh a, the map is t′ = sinh(a − k) + sinh k."""
    t = np.sinh(k + np.arcsinh(warped - np.sinh(k)))
    return np.sinh(np.minimum(np.maximum(t, -300), 300))


class Quantile(NamedTuple):
    """A quantile of e, the density there, and the quantile's slopes in k and in h.

    Its slope in γ is −`by_logit`·`logit_by_gamma`, where the last is the same for every k.
    """

    value: np.ndarray
    density: np.ndarray
    by_skew: np.ndarray
    by_logit: np.ndarray
    logit_by_gamma: np.ndarray


class Noise:
    """The law at one γ. A level is given as its logit.

    For `logits` and `invert`, γ may have a second axis of draws, which then run along the last axis
    of every array.
    """

    def __init__(self, gamma: np.ndarray) -> None:
        self.gamma, self.slopes = gamma, np.exp(gamma)
        self._cubics = PIECES @ self.slopes

    def coefficients(self, interval: Any) -> np.ndarray:
        """Return the four coefficients of h in some intervals."""
        if self._cubics.ndim == 2:
            return self._cubics.take(interval, axis=1)
        return self._cubics[:, interval, np.arange(self._cubics.shape[2])]

    def logits(self, e: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return logit F(e). An infinite e stays so."""
        t = np.arcsinh(np.fmin(np.fmax(e, -_FARTHEST), _FARTHEST))
        interval, u = locate(t * np.cosh(k) - (np.sqrt(1 + t * t) - 1) * np.sinh(k))
        c0, c1, c2, c3 = self.coefficients(interval)
        return np.where(np.isfinite(e), c0 + u * (c1 + u * (c2 + u * c3)), e)

    def invert(self, logits: Any) -> np.ndarray:
        """Return the t′ of some levels, by Newton's method in the interval of each."""
        starts = self._cubics[0, 1:]
        if starts.ndim == 1:
            interval = starts.searchsorted(logits, "right")
        else:
            interval = sum(start <= logits for start in starts)
        cubics = tuple(self.coefficients(interval))
        u = (logits - cubics[0]) / sum(cubics[1:])
        for _ in range(_NEWTON_STEPS):
            h, slope, _ = cubic(cubics, u)
            u += (logits - h) / (slope * SPACING)
        return KNOTS[0] + SPACING * (interval - 1 + u)

    def quantile(self, tau: float, k: np.ndarray) -> Quantile:
        """Return the τ-quantile at each k."""
        t = self.invert(special.logit(tau))
        interval, u = locate(t)
        h, slope, _ = (part * self.slopes for part in cubic(PIECES[:, interval], u))
        warp = Warp.of(unwarp(t, k), k)
        by_warped = warp.cosh_t / warp.stretch
        by_logit = by_warped / slope.sum()
        density = tau * (1 - tau) / by_logit
        return Quantile(warp.e, density, -by_warped * warp.by_skew(), by_logit, h)


def normal_score(logit: np.ndarray) -> np.ndarray:
    """Return Φ⁻¹ of a level. Working from the nearer tail keeps it finite."""
    odds = np.exp(-np.abs(logit))
    score = np.asarray(special.ndtri(odds / (1 + odds)))
    if (far := odds < 1e-300).any():
        score[far] = special.ndtri_exp(-np.abs(np.asarray(logit)[far]))
    return np.copysign(score, logit)


def logit_of_score(z: np.ndarray) -> np.ndarray:
    """Return logit Φ(z), which undoes `normal_score`."""
    return special.log_ndtr(z) - special.log_ndtr(-z)
