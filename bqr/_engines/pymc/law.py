"""Stage 1's likelihood of each row, compiled. It shares only the spline with `noise`."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from bqr._engines.pymc.calls import compiled
from bqr._likelihoods.noise import MOST_LOGIT, PIECES, SPACING, WILD_SHARE


class Seen(NamedTuple):
    """The rows' `bounds`, equal where one is exact, and the `shifts` of g to average over."""

    bounds: np.ndarray
    shifts: np.ndarray


@register_jitable
def log_density(seen: Seen, curves: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    """Return log p(y), or a censored row's log P. `curves` has the rows y, g, s and k."""
    return _rows(seen, curves.copy(), gamma.copy(), np.zeros(curves.shape[1]))[0]


@register_jitable
def slopes(seen: Seen, curves: np.ndarray, gamma: np.ndarray, weights: np.ndarray) -> tuple:
    """Return the gradient of the rows' weighted sum, in `curves` and γ."""
    return _rows(seen, curves.copy(), gamma.copy(), weights.copy())[1:]


@compiled
def _rows(seen: Seen, curves: np.ndarray, gamma: np.ndarray, weights: np.ndarray) -> tuple:
    values, by_curves = np.zeros(len(weights)), np.zeros(curves.shape)
    cubics, by_cubics = np.zeros(PIECES.shape[:2]), np.zeros(PIECES.shape[:2])
    rates, by_gamma = np.exp(gamma), np.zeros(len(gamma))
    for n, interval, j in np.ndindex(PIECES.shape):
        cubics[n, interval] += PIECES[n, interval, j] * rates[j]
    for i in range(len(weights)):
        y, g, s, k = curves[0, i], curves[1, i], curves[2, i], curves[3, i]
        low, high, share = seen.bounds[0, i], seen.bounds[1, i], 1 / len(seen.shifts)
        skew, mass = (np.sinh(k), np.cosh(k)), share * weights[i]
        for node in range(len(seen.shifts)):
            centre = g + seen.shifts[node, i]
            if low < high:
                ends = (low - centre) / s, (high - centre) / s
                value, by_e, by_log_e, by_k = _censored(ends, skew, cubics, mass, by_cubics)
            else:
                e = (y - centre) / s
                value, by_e, by_k = _exact(e, skew, cubics, mass, by_cubics)
                value, by_log_e = value - np.log(s), e * by_e + 1
                by_curves[0, i] += mass * by_e / s
            values[i] += share * value
            by_curves[1, i] -= mass * by_e / s
            by_curves[2, i] -= mass * by_log_e / s
            by_curves[3, i] += mass * by_k
    for n, interval, j in np.ndindex(PIECES.shape):
        by_gamma[j] += by_cubics[n, interval] * PIECES[n, interval, j] * rates[j]
    return values, by_curves, by_gamma


class _Point(NamedTuple):
    """One e's t, √(1 + t²), ∂t′/∂t and ∂t′/∂k; its `interval` and place `u` there; h, h′ and h″."""

    t: float
    root: float
    stretch: float
    by_skew: float
    interval: int
    u: float
    h: float
    slope: float
    bend: float


@compiled
def _at(e: float, skew: tuple[float, float], cubics: np.ndarray) -> _Point:
    (sinh_k, cosh_k), t, last = skew, np.arcsinh(e), cubics.shape[1] - 1
    root = np.sqrt(1 + t * t)
    position = (t * cosh_k - (root - 1) * sinh_k) / SPACING + (last + 1) / 2
    # Written so that a NaN lands in the first interval.
    interval = int(min(position, last)) if position > 0 else 0
    c, u = cubics[:, interval], position - interval
    return _Point(
        t,
        root,
        cosh_k - t / root * sinh_k,
        t * sinh_k - (root - 1) * cosh_k,
        interval,
        u,
        c[0] + u * (c[1] + u * (c[2] + u * c[3])),
        (c[1] + u * (2 * c[2] + 3 * u * c[3])) / SPACING,
        (2 * c[2] + 6 * u * c[3]) / SPACING**2,
    )


@compiled
def _add_slopes(by_cubics: np.ndarray, at: _Point, by_h: float, by_slope: float) -> None:
    power, derivative = 1.0, 0.0
    for n in range(4):
        by_cubics[n, at.interval] += by_h * power + by_slope * derivative / SPACING
        power, derivative = power * at.u, (n + 1) * power


@compiled
def _logistic_density(h: float) -> float:
    odds = np.exp(-abs(h))
    return (1 - WILD_SHARE) * odds / (1 + odds) ** 2


@compiled
def _exact(
    e: float, skew: tuple[float, float], cubics: np.ndarray, mass: float, by_cubics: np.ndarray
) -> tuple[float, float, float]:
    """Return log p(e) and its slopes in e and k, and add `mass` times those in the cubics.

    t has the density F(1 − F)·h′·∂t′/∂t, plus the wild rows' Cauchy, and ∂t/∂e is 1/√(1 + e²).
    """
    at, (sinh_k, cosh_k), cosh_t = _at(e, skew, cubics), skew, np.sqrt(1 + e * e)
    law = _logistic_density(at.h) * at.slope * at.stretch
    total, by_h = law + WILD_SHARE / np.pi / at.root**2, -np.tanh(at.h / 2)
    share, pull = law / total, by_h * at.slope + at.bend / at.slope
    by_t = share * (pull * at.stretch - sinh_k / (at.root**3 * at.stretch))
    by_t -= (1 - share) * 2 * at.t / at.root**2
    by_k = share * (pull * at.by_skew + (sinh_k - at.t / at.root * cosh_k) / at.stretch)
    _add_slopes(by_cubics, at, mass * share * by_h, mass * share / at.slope)
    return np.log(total / cosh_t), (by_t - e / cosh_t) / cosh_t, by_k


@compiled
def _censored(
    ends: tuple[float, float],
    skew: tuple[float, float],
    cubics: np.ndarray,
    mass: float,
    by_cubics: np.ndarray,
) -> tuple[float, float, float, float]:
    """Do the same for log P, with slopes in a shift of both ends, in their log scale, and in k."""
    low, high = _at(ends[0], skew, cubics), _at(ends[1], skew, cubics)
    a = min(max(low.h, -MOST_LOGIT), MOST_LOGIT) if ends[0] > -np.inf else -MOST_LOGIT
    b = min(max(high.h, -MOST_LOGIT), MOST_LOGIT) if ends[1] < np.inf else MOST_LOGIT
    # F(b) − F(a) = F(b)·(1 − F(a))·(1 − exp(h(a) − h(b))), which is exact in both tails.
    total = (WILD_SHARE - 1) * np.expm1(a - b) / ((1 + np.exp(-b)) * (1 + np.exp(a))) + 1e-100
    total += WILD_SHARE / np.pi * (np.arctan(high.t) - np.arctan(low.t))
    by_shift = by_scale = by_k = 0.0
    for share in (-1 / total, 1 / total):
        e, at = (ends[0], low) if share < 0 else (ends[1], high)
        if np.isfinite(e):
            by_h = share * _logistic_density(at.h)
            by_t = by_h * at.slope * at.stretch + share * WILD_SHARE / np.pi / at.root**2
            by_shift += by_t / np.sqrt(1 + e * e)
            by_scale += by_t * e / np.sqrt(1 + e * e)
            by_k += by_h * at.slope * at.by_skew
            _add_slopes(by_cubics, at, mass * by_h, 0.0)
    return np.log(total), by_shift, by_scale, by_k
