"""Where the ascent of stage 1 starts: g by reweighted least squares, with one scale and no skew."""

from collections.abc import Mapping

import numpy as np

from bqr._engines.evidence import improve
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.expected_distribution import LEAST_SD, DistributionLikelihood
from bqr._maths.gaussian import update
from bqr._maths.quantiles import SampleQuantiles
from bqr._terms.prior import Prior

_FIRST_NOISE = 0.05
"""The first curve takes the noise to have this share of y's variance, so it is a flexible one."""
_ABSOLUTE_STEPS, _STUDENT_STEPS = 4, 2


def least_squares_start(
    likelihood: DistributionLikelihood, known: Mapping[str, float], *, keep_outliers: bool
) -> tuple[np.ndarray, dict[str, float]]:
    """Return g, log s and k at the sampled rows, and g's entries of θ, of which some are `known`.

    The first fit is to a winsorised y, unless far rows are to be kept because they may be a narrow
    peak. Later ones are under a Student-t loss. Far rows may be a small group of their own, which
    that loss would give up on, so if there are any, steps under an absolute loss come first.
    """
    (features, ends, counts, _), rows = likelihood.sample, likelihood.data.drawn.rows
    y, total = likelihood.data.response.standardise(rows.y), counts.sum()
    winsorised = (
        y
        if keep_outliers
        else np.clip(y, *likelihood.data.response.standardise(np.array(rows.fences)))
    )
    # A row that is known only to within an interval does not show that the noise is smaller.
    variances = np.minimum((ends[1] - ends[0]) ** 2 / 12, 1)
    least_noise = counts @ variances / total + LEAST_SD**2

    prior, features = likelihood.model.curves[LOCATION].prior, features.multiplied_out()
    theta = np.array(
        [
            known.get(h.label, t)
            for h, t in zip(prior.hyperparameters, flexible_theta(prior), strict=True)
        ]
    )
    precision = counts / _FIRST_NOISE
    fitted = update(prior.root(theta), features.sites(precision, precision * winsorised))
    for step in range(-_ABSOLUTE_STEPS * bool((y != winsorised).any()), _STUDENT_STEPS):
        squares = (y - features.dot(fitted.posterior.mean)) ** 2
        noise = float(SampleQuantiles(squares, counts)(np.array([0.68]))[0]) + least_noise
        noise /= max(1 - fitted.degrees_of_freedom() / total, 0.2)
        if step < 0:
            precision = counts / np.sqrt(noise * np.maximum(squares, noise))
        else:
            precision = 5 * counts / (4 * noise + squares)
        sites, prior = (
            features.sites(precision, precision * y),
            prior.reweighted(theta, fitted.posterior),
        )
        fitted = update(prior.root(theta) if prior.student else fitted.prior, sites)
        if step >= 0:
            theta, fitted, _ = improve(prior, theta, fitted, sites, 0.1)
    curves = np.zeros((3, len(y)))
    curves[LOCATION], curves[LOG_SCALE] = features.dot(fitted.posterior.mean), 0.5 * np.log(noise)
    return curves, {h.label: t for h, t in zip(prior.hyperparameters, theta, strict=True)}


def flexible_theta(prior: Prior) -> np.ndarray:
    """Return a θ with ample amplitudes and short lengthscales.

    From any other start the fit can settle on a flat curve that calls the signal noise.
    """
    theta = prior.start.copy()
    for position, entry in enumerate(prior.hyperparameters):
        if entry.kind == "amplitude" and entry.free and not entry.is_estimated:
            theta[position] = max(theta[position], -0.5)
        if entry.kind == "lengthscale" and entry.free:
            theta[position] -= 1.2
    return theta
