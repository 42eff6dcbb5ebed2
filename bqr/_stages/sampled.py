"""Stage 1 from a sampler's draws of its best design."""

from dataclasses import replace

import numpy as np

from bqr._maths.gaussian import Gaussian
from bqr._maths.moments import gaussian_of_draws
from bqr._stages.candidate import Candidate
from bqr._stages.first import FirstStage, combined, with_other_uncertainty
from bqr._stages.tempering import adjust_for_sampling
from bqr._terms.refinement import Refiner


def with_draws(first: FirstStage, weights: np.ndarray, theta: np.ndarray) -> FirstStage:
    """Give the best candidate the moments of draws, whose first axes are (chain, draw).

    The draws hold the uncertainty of θ and of s, which a variational fit must add. The other
    candidates keep their variational fits, and all keep their shares of the average.
    """
    best, *others = first.candidates
    sandwich, dependence = adjust_for_sampling(best)
    q = gaussian_of_draws(_with_sandwich(np.concatenate(weights), best, sandwich), best.model.shape)
    mean = theta.mean(axis=(0, 1))
    fitted = best.fitted._replace(theta=mean, prior=best.fitted.prior.reweighted(mean, q))
    sampled = replace(best, fitted=fitted)
    laws = [c.law(with_other_uncertainty(c, adjust_for_sampling(c)[0])) for c in others]
    refiner = Refiner(first.data.source.rows)
    found = combined(first.candidates, [sampled.law(q.compressed()), *laws], dependence, refiner)
    return replace(found, theta=found.theta | sampled.theta)


def _with_sandwich(draws: np.ndarray, candidate: Candidate, sandwich: Gaussian) -> np.ndarray:
    """Apply to the draws the linear map that takes the variational posterior to its `sandwich`."""
    plain, mean = candidate.joint.posterior, draws.mean(axis=0)
    if sandwich is plain:
        return draws
    return mean + sandwich.centred().at(*plain.centred().normals(draws - mean))
