"""Stage 1's likelihood in PyMC: y = g + s·e, where e has the law of `bqr._likelihoods.noise`.

    t = asinh e,    t′ = t cosh k − (√(1 + t²) − 1) sinh k,    logit F(e) = h(t′).

h is a cubic in each of some intervals of t′, with coefficients that are linear in exp(γ).
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.pymc.arrays import shape_of
from bqr._engines.pymc.variables import DerivedRV
from bqr._likelihoods.noise import INTERVALS, KNOTS, PIECES, SPACING
from bqr._likelihoods.scores import MOST_LOGIT, OUTLIER_SHARE

_NEWTON_STEPS = 5
_SIDES = np.array([[-1.0], [1.0]])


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
        points = y[None]
        if ends:
            is_interval, is_open = ends[0] < ends[1], pt.isinf(pt.stack(ends))
            points = pt.switch(is_interval & ~is_open, pt.stack(ends), points)
        e = (points - g) / s
        t = pt.arcsinh(e)
        root = pt.sqrt(1 + t * t)
        h, slope = _logit(t * pt.cosh(k) - (root - 1) * pt.sinh(k), gamma)

        # p(t) = F(1 − F)·h′·dt′/dt, and dy/dt = s·√(1 + e²).
        stretch = pt.cosh(k) - t[0] / root[0] * pt.sinh(k)
        odds = pt.exp(-pt.abs(h[0]))
        law = odds / (1 + odds) ** 2 * slope[0] * stretch
        likelihood = _with_outliers(law, 1 / (1 + t[0] * t[0])) / (s * pt.sqrt(1 + e[0] * e[0]))
        if ends:
            h = pt.switch(is_open, _SIDES * MOST_LOGIT, h)
            angle = pt.switch(is_open, _SIDES * np.pi / 2, pt.arctan(t))
            # F(b) − F(a) = F(b)·(1 − F(a))·(1 − exp(h(a) − h(b))), which is exact in both tails.
            law = -pt.expm1(h[0] - h[1]) * pt.sigmoid(h[1]) * pt.sigmoid(-h[0])
            chance = _with_outliers(law, angle[1] - angle[0])
            likelihood = pt.switch(is_interval, chance, likelihood)
        return counts * pt.log(likelihood)


def _with_outliers(law: Any, cauchy: Any) -> Any:
    return np.float64(1 - OUTLIER_SHARE) * law + np.float64(OUTLIER_SHARE / np.pi) * cauchy


def _logit(warped: Any, gamma: Any) -> tuple[Any, Any]:
    """Return h(t′) and its slope."""
    position = warped.ravel() / np.float64(SPACING) + (INTERVALS / 2 + 1)
    # The second limit keeps the index in range even if a trial step has made t′ NaN.
    interval = pt.clip(pt.clip(position, 0, INTERVALS + 1).astype("int64"), 0, INTERVALS + 1)
    h, slope = _cubic(_cubics(gamma)[interval], position - interval)
    return h.reshape(shape_of(warped)), slope.reshape(shape_of(warped)) / np.float64(SPACING)


def _cubics(gamma: Any) -> Any:
    """Return the coefficients of h, with a row for each interval."""
    pieces = np.ascontiguousarray(PIECES.transpose(1, 0, 2))
    return pt.dot(pieces.reshape(-1, pieces.shape[2]), pt.exp(gamma)).reshape(pieces.shape[:2])


def _cubic(coefficients: Any, u: Any) -> tuple[Any, Any]:
    """Return c₀ + c₁u + c₂u² + c₃u³, and its slope in u."""
    c0, c1, c2, c3 = (coefficients[:, power] for power in range(4))
    return c0 + u * (c1 + u * (c2 + u * c3)), c1 + u * (2 * c2 + 3 * u * c3)
