"""Where stage 1's climb starts: g by reweighted least squares, with one scale and no skew."""

import numpy as np

from bqr._data.rows import Rows
from bqr._engines.evidence import improve
from bqr._engines.laplace import Point
from bqr._maths.gaussian import update
from bqr._maths.quantiles import SampleQuantiles
from bqr._models.distribution import LEAST_SCALE, DistributionModel
from bqr._models.observations import Block
from bqr._terms.refinement import Pattern, short_start

_FIRST_NOISE = 0.05
"""The first curve takes the noise to have this share of y's variance, so it is a flexible one."""
_ATOM_BLUR = 0.3
"""An atom has no density. It is spread over this share of the noise, times its share squared."""
_REPEATED, _FEW_A_WEIGHT, _REPEAT_BLUR = 1.2, 4, 0.1
_SAME = 1e-7
"""Squared residuals that differ by a smaller share are those of copies."""
_NEARLY_EXACT = (100 * LEAST_SCALE) ** 2
_ABSOLUTE_STEPS, _STUDENT_STEPS = 4, 2


def start(
    model: DistributionModel,
    block: Block,
    tamed: np.ndarray,
    patterns: dict[str, Pattern],
    rows: Rows,
) -> tuple[Point, float]:
    """Fit `tamed`, which has no far outliers, and then y under a Student-t loss.

    Far rows may be a small group of their own, which that loss would give up on. So if there are
    any, steps under an absolute loss come first. Also returns the variance that rounding of y
    hides, which is no more than the noise.
    """
    (features, y, counts, _), (location, scale, _) = block, model.curves
    prior, total = location.prior, counts.sum()
    theta, precision = short_start(prior, patterns), counts / _FIRST_NOISE
    fitted = update(prior.root(theta), features.sites(precision, precision * tamed))
    step_variance, tied = (rows.resolution / rows.scale) ** 2 / 12, rows.atoms[1].max(initial=0)
    for step in range(-_ABSOLUTE_STEPS * bool((y != tamed).any()), _STUDENT_STEPS):
        squares = (y - features.dot(fitted.posterior.mean)) ** 2
        misfit = counts @ np.minimum(squares, 1) / total
        rounding = min(max(step_variance, _ATOM_BLUR * tied**2 * misfit), misfit)
        rounding += LEAST_SCALE**2 * (misfit < _NEARLY_EXACT)
        ordered = np.sort(squares)
        distinct = 1 + np.count_nonzero(ordered[1:] > (1 + _SAME) * ordered[:-1])
        if total > _REPEATED * distinct and distinct < _FEW_A_WEIGHT * features.size:
            # Copies of a row would reward a g that passes through it without end.
            rounding = max(rounding, _REPEAT_BLUR * misfit)
        noise = float(SampleQuantiles(squares, counts)(np.array([0.68]))[0])
        # The rows of an atom would hide the others' spread.
        noise = max(noise, tied * misfit) + rounding + LEAST_SCALE**2
        noise /= max(1 - fitted.degrees_of_freedom() / total, 0.2)
        if step < 0:
            precision = counts / np.sqrt(noise * np.maximum(squares, noise))
        else:
            precision = 5 * counts / (4 * noise + squares)
        sites, root = features.sites(precision, precision * y), fitted.prior
        if prior.groups:
            prior = prior.reweighted(theta, fitted.posterior.mean**2 + fitted.posterior.variances())
            root = prior.root(theta)
        fitted = update(root, sites)
        if step >= 0:
            theta, fitted, _ = improve(prior, theta, fitted, sites, 0.1)
    weights, every_theta = np.zeros(model.size), model.prior.start.copy()
    weights[location.positions], every_theta[location.entries] = fitted.posterior.mean, theta
    weights[scale.columns.start] = 0.5 * np.log(noise)
    variance = np.minimum(features.variance(fitted.posterior), noise)
    return Point(weights, every_theta, variance), rounding
