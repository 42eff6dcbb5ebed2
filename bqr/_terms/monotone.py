"""Projecting weights on the monotone curves (Lin and Dunson 2014).

A spline rises if its coefficients do. So the constraint holds at every input, whatever rows are
asked for.
"""

import numpy as np
from scipy.optimize import isotonic_regression, nnls

from bqr._maths.linalg import cholesky, solve_lower
from bqr._terms.design import Design

_LEAST_STEP = 1e-9
"""The least rise between two coefficients, so that rounding cannot make a flat stretch dip."""
_JITTER = 1e-4
"""Added to the correlations of the steps, which a smooth curve or a short chain makes singular."""
_OVERSHOOT = 2 * 0.09
"""A smooth fit swings by about 9% of a jump to each side of the truth: Gibbs's phenomenon."""


def projected(design: Design, draws: np.ndarray) -> np.ndarray:
    """Move each row of `draws` to the nearest weights at which every monotone term is monotone."""
    draws = draws.copy()
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.direction and term.mixing is not None:
            mixing = term.direction * term.mixing
            draws[:, columns] = _rising(draws[:, columns] @ mixing.T) @ np.linalg.inv(mixing).T
    return draws


def mode(design: Design, draws: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Return the likeliest monotone weights under the draws' Gaussian, and each term's distance.

    If a term's steps between coefficients have mean d and covariance LLᵀ, its distance in squared
    sds is the least ‖L⁻¹(t − d)‖² for t ≥ 0. The weights follow t by their regression on the steps.
    A term that falls only as a spline does beside a jump is given the distance 0.
    """
    weights, distances = draws.mean(axis=0), {}
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.direction and term.mixing is not None:
            steps = term.direction * np.diff(draws[:, columns] @ term.mixing.T)
            is_overshoot = _is_overshoot(term.direction * draws[:, columns].mean(axis=0))
            steps /= steps.std(axis=0)
            mean, unit = steps.mean(axis=0), np.eye(steps.shape[1])
            whitener = solve_lower(cholesky(np.corrcoef(steps.T) + _JITTER * unit), unit)
            nearest, distance = nnls(whitener, whitener @ mean, maxiter=30 * len(unit))
            shift = whitener @ (nearest - mean) @ whitener
            weights += (steps - mean) @ shift @ draws / len(draws)
            distances[term.name] = 0.0 if is_overshoot else distance**2
    return weights, distances


def _is_overshoot(heights: np.ndarray) -> bool:
    """Say whether a spline's deepest fall is no more than its overshoot at its largest jump.

    `heights` are its values at the knots, and it makes a jump within three intervals. It overshoots
    by a share of the jump however many rows there are, so enough rows make that fall significant.
    """
    fall = (np.maximum.accumulate(heights) - heights).max()
    return bool(fall <= _OVERSHOOT * np.convolve(np.diff(heights), np.ones(3)).max())


def _rising(coefficients: np.ndarray) -> np.ndarray:
    """Do isotonic regression on each row, giving less weight where the rows differ most."""
    heights = coefficients.mean(axis=1, keepdims=True)
    shapes = coefficients - heights
    variances = shapes.var(axis=0)
    weights = 1 / (variances + 0.5 * variances.mean() + _LEAST_STEP**2)
    # With each row lifted clear of the last, one pass of the algorithm serves them all.
    offsets = 2 * np.abs(shapes).max() * np.arange(len(shapes))[:, None]
    fitted = isotonic_regression(
        (shapes + offsets).ravel(), weights=np.tile(weights, len(shapes))
    ).x
    return fitted.reshape(shapes.shape) - offsets + heights + _LEAST_STEP * np.arange(len(weights))
