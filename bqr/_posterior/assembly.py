"""Putting the two stages together as one posterior."""

from dataclasses import replace
from typing import Any

import numpy as np

from bqr._data.rows import Rows
from bqr._engines.problem import Estimate
from bqr._likelihoods.distribution import LOCATION
from bqr._maths.gaussian import Gaussian
from bqr._maths.moments import gaussian_of_draws
from bqr._posterior.monotone import constrained
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights, draw_inherited
from bqr._stages.first import FirstStage
from bqr._stages.preparation import Preparation
from bqr._terms.gap_variances import with_gap_variances


def assemble(
    prepared: Preparation,
    estimates: list[Estimate],
    noncrossing: bool,
    seed: int,
    rng: np.random.Generator,
    joined: DrawnWeights | None = None,
) -> Posterior:
    """Join an engine's estimates, one for each τ, to stage 1.

    A trace from PyMC has its own `joined` draws.
    """
    problems, data = prepared.problems.on_sample, prepared.first.data
    taus, covariances = np.array([problem.tau for problem in problems]), []
    own: list[Any] = []
    for k, (problem, estimate) in enumerate(zip(problems, estimates, strict=True)):
        u, theta, prior_mean = estimate.weights, estimate.theta, problem.rows.prior_mean
        u = prepared.joins[k].own_part(u) if prepared.joins else u
        own.append(
            replace(u, mean=u.mean + prior_mean) if isinstance(u, Gaussian) else u + prior_mean
        )
        covariances.append(
            prepared.covariances(k, theta.mean(axis=(0, 1)) if theta.ndim > 1 else theta)
        )
    errors = [join.error for join in prepared.joins] if prepared.joins else None
    bridged = bool(errors) and prepared.design.is_linear
    weights: Weights
    if isinstance(own[0], Gaussian):
        weights = GaussianWeights(taus, own, errors, bridged)
    else:
        if joined is None:
            draws = np.stack(own, axis=2)
            shifts, normals = draw_inherited(errors, rng, draws.shape[:2]) if errors else (0, None)
            joined = DrawnWeights(draws + shifts, normals)
        weights = joined
        if len(taus) > 1:
            moments = [
                replace(gaussian_of_draws(np.concatenate(u), prepared.design.shape), mean=mean)
                for u, mean in zip(own, joined.means, strict=True)
            ]
            weights = replace(joined, moments=GaussianWeights(taus, moments, errors, bridged))
    posterior = Posterior(
        prepared.design,
        taus,
        data.response.centre,
        data.response.scale,
        weights,
        covariances,
        noncrossing,
        prepared.second is not None,
        seed,
        prepared.second.law if prepared.second else None,
    )
    return constrained(_with_gap_variances(posterior, data.source.rows), rng)


def assemble_mass(first: FirstStage, seed: int, rng: np.random.Generator) -> Posterior:
    """Return the curve behind a mass, which is the median of its latent value."""
    law, taus = first.law, np.array([0.5])
    weights = GaussianWeights(taus, [law.curves[LOCATION]], None)
    covariances = [law.covariances[LOCATION]]
    posterior = Posterior(
        first.model.design, taus, 0.0, 1.0, weights, covariances, False, True, seed
    )
    posterior = _with_gap_variances(posterior, first.data.source.rows)
    return replace(constrained(posterior, rng), contradictions=())


def _with_gap_variances(posterior: Posterior, rows: Rows) -> Posterior:
    """Measure what each curve loses with an input, where missing inputs are kept."""
    taus, law, means = len(posterior.taus), posterior.law, posterior.weights.means
    means = means if law is None else np.vstack([means, law.means.T])
    covariances = posterior.covariances + (law.covariances if law else [])
    found = with_gap_variances(posterior.design, rows, means, covariances)
    if found is covariances:
        return posterior
    law = law and replace(law, covariances=found[taus:])
    return replace(posterior, covariances=found[:taus], law=law)
