"""Stage 1's likelihood in PyMC: y = g + s·e, where e has the law of `bqr._likelihoods.noise`.

    t = asinh e,    t′ = t cosh k − (√(1 + t²) − 1) sinh k,    logit F(e) = h(t′).

h is a cubic in each of some intervals of t′, with coefficients that are linear in exp(γ).
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.pymc.linalg import shape_of
from bqr._engines.pymc.variables import DerivedRV
from bqr._likelihoods.noise import INTERVALS, KNOTS, PIECES, SPACING
from bqr._likelihoods.scores import MOST_LOGIT, OUTLIER_SHARE

_NEWTON_STEPS = 5


def add_observed(y: Any, curves: list[Any], gamma: Any, counts: Any, ends: list[Any]) -> Any:
    """Add y, given g, s and k. Where any `ends` (low, high) differ, the row is that interval."""
    inputs = [pm.Logistic.dist(shape=shape_of(y)), *curves, gamma, counts, *ends]
    return NoiseRV.add("y", "Noise", inputs, observed=y, dims="obs")


class NoiseRV(DerivedRV):
    """The rows of stage 1. A draw is of one exact row, and is never an outlier."""

    @staticmethod
    def draw(source: Any, *parameters: Any) -> Any:
        """Return the y whose logit F is the `source`. Newton's method inverts h."""
        g, s, k, gamma = parameters[:4]
        cubics = _cubics(gamma)
        interval = (cubics[1:, 0] <= source[:, None]).sum(axis=1)
        own = cubics[interval]
        u = (source - own[:, 0]) / own[:, 1:].sum(axis=1)
        for _ in range(_NEWTON_STEPS):
            h, slope = _cubic(own, u)
            u += (source - h) / slope
        warped = KNOTS[0] + SPACING * (interval - 1 + u)
        # With t = sinh a, the map is t′ = sinh(a − k) + sinh k.
        t = pt.sinh(k + pt.arcsinh(warped - pt.sinh(k)))
        return g + s * pt.sinh(pt.clip(t, -300, 300))


class Noise(pm.Distribution):
    """The likelihood of a `NoiseRV`. A tiny share of rows are outliers, whose t is Cauchy."""

    rv_type = NoiseRV

    def logp(y: Any, _: Any, g: Any, s: Any, k: Any, gamma: Any, counts: Any, *ends: Any) -> Any:
        """Return each row's count times its log density, or its interval's log probability."""
        cubics, points = _cubics(gamma), [y]
        if ends:
            is_interval, is_open = ends[0] < ends[1], list(map(pt.isinf, ends))
            points = [pt.switch(is_interval & ~is_open[j], ends[j], y) for j in range(2)]
        e = (points[0] - g) / s
        t = pt.arcsinh(e)
        h, slope = _logit(t, k, cubics)
        # p(t) = F(1 − F)·dh/dt, and dy/dt = s·√(1 + e²).
        odds = pt.exp(-pt.abs(h))
        likelihood = _with_outliers(odds / (1 + odds) ** 2 * slope, 1 / (1 + t * t))
        likelihood /= s * pt.sqrt(1 + e * e)
        if ends:
            upper_t = pt.arcsinh((points[1] - g) / s)
            a = pt.switch(is_open[0], -MOST_LOGIT, h)
            b = pt.switch(is_open[1], MOST_LOGIT, _logit(upper_t, k, cubics)[0])
            angle = pt.switch(is_open[1], np.pi / 2, pt.arctan(upper_t))
            angle -= pt.switch(is_open[0], -np.pi / 2, pt.arctan(t))
            # Between the logits a and b lies F(b)·(1 − F(a))·(1 − exp(a − b)), even in the tails.
            law = -pt.expm1(a - b) * pt.sigmoid(b) * pt.sigmoid(-a)
            likelihood = pt.switch(is_interval, _with_outliers(law, angle), likelihood)
        return counts * pt.log(likelihood)


def _with_outliers(law: Any, cauchy: Any) -> Any:
    return np.float64(1 - OUTLIER_SHARE) * law + np.float64(OUTLIER_SHARE / np.pi) * cauchy


def _logit(t: Any, k: Any, cubics: Any) -> tuple[Any, Any]:
    """Return logit F = h(t′), and its slope in t."""
    root, spacing = pt.sqrt(1 + t * t), np.float64(SPACING)
    position = (t * pt.cosh(k) - (root - 1) * pt.sinh(k)) / spacing + (INTERVALS / 2 + 1)
    # The second limit keeps the index in range even if a trial step has made t′ NaN.
    interval = pt.clip(pt.clip(position, 0, INTERVALS + 1).astype("int64"), 0, INTERVALS + 1)
    h, slope = _cubic(cubics[interval], position - interval)
    return h, slope / spacing * (pt.cosh(k) - t / root * pt.sinh(k))


def _cubics(gamma: Any) -> Any:
    """Return the coefficients of h, with a row for each interval."""
    pieces = np.ascontiguousarray(PIECES.transpose(1, 0, 2))
    return pt.dot(pieces.reshape(-1, pieces.shape[2]), pt.exp(gamma)).reshape(pieces.shape[:2])


def _cubic(coefficients: Any, u: Any) -> tuple[Any, Any]:
    """Return c₀ + c₁u + c₂u² + c₃u³, and its slope in u."""
    c0, c1, c2, c3 = (coefficients[:, power] for power in range(4))
    return c0 + u * (c1 + u * (c2 + u * c3)), c1 + u * (2 * c2 + 3 * u * c3)
