"""Putting the two stages together as one posterior."""

import numpy as np

from bqr._data.rows import Rows
from bqr._engines.problem import Estimate
from bqr._maths.gaussian import Gaussian
from bqr._posterior.law import Law
from bqr._posterior.monotone import constrained
from bqr._posterior.posterior import Posterior
from bqr._posterior.support import Support
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights, draw_inherited
from bqr._stages.preparation import Preparation


def assemble(
    prepared: Preparation,
    estimates: list[Estimate],
    rows: Rows,
    noncrossing: bool,
    seed: int,
    rng: np.random.Generator,
) -> Posterior:
    """Join an engine's estimates, one for each τ, to stage 1."""
    taus = np.array([problem.tau for problem in prepared.problems])
    own, covariances = [], []
    for k, (problem, estimate) in enumerate(zip(prepared.problems, estimates, strict=True)):
        u, theta = estimate.weights, estimate.theta
        if prepared.joins:
            u = prepared.joins[k].own_part(u)
        if isinstance(u, Gaussian):
            own.append(u._replace(mean=u.mean + problem.prior_mean))
        else:
            own.append(u + problem.prior_mean)
        covariances.append(
            prepared.covariances(k, theta.mean(axis=(0, 1)) if theta.ndim > 1 else theta)
        )
    errors = [join.error for join in prepared.joins] if prepared.joins else None
    if prepared.design.eliminates:
        own, errors = [u.to_dense() for u in own], errors and [e.to_dense() for e in errors]
    weights: Weights
    if isinstance(own[0], Gaussian):
        weights = GaussianWeights(taus, own, errors, bool(errors) and prepared.design.is_linear)
    else:
        draws = np.stack(own, axis=2)
        shifts, normals = draw_inherited(errors, rng, draws.shape[:2]) if errors else (0, None)
        weights = DrawnWeights(draws + shifts, normals)
    posterior = Posterior(
        prepared.design.to_dense(),
        taus,
        rows.centre,
        rows.scale,
        weights,
        covariances,
        noncrossing,
        prepared.first is not None,
        seed,
        prepared.first and Law.of(prepared.first),
        Support.of(rows),
    )
    return constrained(posterior, rng)
