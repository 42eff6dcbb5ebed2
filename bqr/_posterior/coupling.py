"""Draws that are joint across τ, for a sampler, which draws each level on its own.

Each level's draws give way to the Gaussian that has their moments, and those Gaussians are coupled
as the default fit's are.
"""

from dataclasses import replace

import numpy as np

from bqr._errors import warn
from bqr._posterior.monotone import constrained
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights


def coupled(posterior: Posterior) -> Posterior:
    """Return a posterior with the same means, whose draws are joint across τ."""
    drawn = posterior.weights
    if not isinstance(drawn, DrawnWeights) or posterior.drawn_jointly or len(posterior.taus) == 1:
        return posterior
    if not (moments := drawn.moments):
        # A fit of file format 1 or 2 has no moments, and must give the answers that it gave.
        warn(
            "Intervals that compare levels are only approximate: this saved fit drew each quantile "
            "independently, not jointly across τ. Fit the model again."
        )
        return posterior
    joint = constrained(replace(posterior, weights=moments), np.random.default_rng(posterior.seed))
    if isinstance(joint.weights, GaussianWeights):
        return joint
    # Under ``monotone=`` these are draws again, whose means have an error of their own.
    draws = joint.weights.draws + drawn.means - joint.weights.means
    return replace(joint, weights=replace(joint.weights, draws=draws))
