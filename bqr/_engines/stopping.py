"""Telling whether a bound that has stopped rising is at its top, or its updates have failed."""

import numpy as np

from bqr._engines.problem import Problem
from bqr._maths.blocks import as_blocks, times
from bqr._maths.gaussian import Gaussian, Gram, Sites, apply_covariance
from bqr._maths.linalg import thin

SHORTEST_STEP = 1e-4
_UNSEEN_GAIN = 1e-4
"""Rounding and quadrature can hide this gain. It would move the curve by about 0.01 of its sd."""
_UNSEEN_MOVE = 1e-4
"""In sds of y. With next to no noise, rounding stops the bound while the curve has this to go."""
_PROBES = 200


def promised_gain(f: Gaussian, sites: Sites, target: Sites) -> float:
    """Return half the bound's slope on the way from q(f)'s sites to their target.

    That way is the natural gradient, so the slope is δᵀΣδ + ½ tr (ΣΔ)², where Δ is the change in
    XᵀΛX and δ = (the change in Xᵀη) − Δμ. Here Σ = RRᵀ + D, with D in the pooled blocks.
    """
    change = Gram(target.gram.columns - sites.gram.columns, target.gram.pooled - sites.gram.pooled)
    pull, moved = target.shift - sites.shift - change.dot(f.mean), change.dot(f.root)
    own = as_blocks(f.pooled_sd)
    squares = np.sum((f.root.T @ moved) ** 2)
    squares += np.sum((own.T @ as_blocks(change.pooled) @ own).values ** 2)
    squares += 2 * np.sum(times(own.T, moved[f.dense_size :]) ** 2)
    return 0.5 * float(pull @ apply_covariance(f, pull) + squares / 2)


def is_top(problem: Problem, f: Gaussian, promised: float, tolerance: float) -> bool:
    """Say whether a promised gain is too small to matter. It moves q(f) by up to √(2·gain) sds."""
    if promised < max(tolerance, _UNSEEN_GAIN):
        return True
    variance = problem.features.take(thin(np.arange(len(problem.y)), _PROBES)).variance(f).mean()
    return bool(2 * promised * variance < _UNSEEN_MOVE**2)
