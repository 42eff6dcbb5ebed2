"""Projecting weights on the monotone curves (Lin and Dunson 2014).

A spline rises if its coefficients do. So the constraint holds at every input, whatever rows are
asked for.
"""

import numpy as np
from scipy.optimize import isotonic_regression, nnls

from bqr._maths.linalg import cholesky, solve_lower
from bqr._terms.design import Design

_LEAST_STEP = 1e-9
"""Between coefficients, so that rounding cannot make a flat stretch dip."""
_JITTER = 1e-4
"""Of the steps' correlations, which a smooth curve or a short chain makes singular."""


def projected(design: Design, draws: np.ndarray) -> np.ndarray:
    """Move each row of `draws` to the nearest weights at which the monotone terms are so."""
    draws = draws.copy()
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.direction:
            mixing = term.direction * term.mixing
            draws[:, columns] = _rising(draws[:, columns] @ mixing.T) @ np.linalg.inv(mixing).T
    return draws


def distances(design: Design, draws: np.ndarray) -> dict[str, float]:
    """Return how far each monotone term's mean is from any such curve, in squared sds.

    For steps between coefficients with mean d and covariance LLᵀ, it is min over t ≥ 0 of
    ‖L⁻¹(t − d)‖².
    """
    found = {}
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.direction:
            steps = term.direction * np.diff(draws[:, columns] @ term.mixing.T)
            unit = np.eye(steps.shape[1])
            whitener = solve_lower(cholesky(np.corrcoef(steps.T) + _JITTER * unit), unit)
            mean = steps.mean(axis=0) / steps.std(axis=0)
            found[term.name] = nnls(whitener, whitener @ mean, maxiter=30 * len(unit))[1] ** 2
    return found


def _rising(coefficients: np.ndarray) -> np.ndarray:
    """Do isotonic regression on each row, giving less weight where the rows differ most."""
    heights = coefficients.mean(axis=1, keepdims=True)
    shapes = coefficients - heights
    variances = shapes.var(axis=0)
    weights = 1 / (variances + 0.5 * variances.mean() + _LEAST_STEP**2)
    # With each row lifted clear of the last, one pass of the algorithm serves them all.
    lifts = 2 * np.abs(shapes).max() * np.arange(len(shapes))[:, None]
    fitted = isotonic_regression((shapes + lifts).ravel(), weights=np.tile(weights, len(shapes))).x
    return fitted.reshape(shapes.shape) - lifts + heights + _LEAST_STEP * np.arange(len(weights))
