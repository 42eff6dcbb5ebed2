"""Draws that are joint across τ, for a sampler, which draws each level on its own.

Each level's draws give way to the Gaussian that has their moments, and those Gaussians are coupled
as the default fit's are.
"""

from dataclasses import replace

import numpy as np

from bqr._maths.gaussian import Gaussian
from bqr._maths.moments import gaussian_of_draws
from bqr._posterior.monotone import constrained
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights


def coupled(posterior: Posterior) -> Posterior:
    """Return a posterior with the same means, whose draws are joint across τ."""
    drawn = posterior.weights
    if not isinstance(drawn, DrawnWeights) or posterior.drawn_jointly or len(posterior.taus) == 1:
        return posterior
    if not (moments := drawn.moments or _moments(posterior, drawn)):
        return posterior
    joint = constrained(replace(posterior, weights=moments), np.random.default_rng(posterior.seed))
    if isinstance(joint.weights, GaussianWeights):
        return joint
    # Under ``monotone=`` these are draws again, whose means have an error of their own.
    draws = joint.weights.draws + drawn.means - joint.weights.means
    return replace(joint, weights=replace(joint.weights, draws=draws))


def _moments(posterior: Posterior, drawn: DrawnWeights) -> GaussianWeights | None:
    """Find the moments from the draws alone, for a fit from a file that does not hold them.

    Calibrated curves get none: their draws share stage 1's error, which is most of it.
    """
    if posterior.calibrated and not posterior.design.is_linear:
        return None
    by_level, inherited = np.concatenate(drawn.draws).swapaxes(0, 1), None
    if drawn.normals is not None:
        normals = np.concatenate(drawn.normals - drawn.normals.mean(axis=(0, 1)))
        slopes = np.linalg.pinv(normals) @ by_level
        by_level = by_level - normals @ slopes
        inherited = [Gaussian(np.zeros(own.shape[1]), own.T) for own in slopes]
    own = [gaussian_of_draws(draws, posterior.design.shape) for draws in by_level]
    return GaussianWeights(posterior.taus, own, inherited, inherited is not None)
