"""Stage 1, the distribution model, as a PyMC graph.

θ ~ its priors,    z ~ Normal(0, 1),    weights = L(θ)·z,
(g, log s, k) = features·weights,    y ~ g + s·e, where e has the skew k and the shape γ.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.evidence import derivatives
from bqr._engines.naming import row_labels
from bqr._engines.pymc import noise
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.graph import Graph
from bqr._engines.pymc.prior import prior_root
from bqr._engines.pymc.variables import add_hyperparameters, add_positive
from bqr._engines.pymc.whitening import StandIn, add_weights
from bqr._likelihoods.distribution import DistributionModel
from bqr._likelihoods.noise import CENTRES, MOST_LOG_SCALE, MOST_SKEW
from bqr._likelihoods.observations import Block
from bqr._maths.features import Features
from bqr._terms.prior import GROUP_DEGREES_OF_FREEDOM, Prior

if TYPE_CHECKING:
    from bqr._stages.candidate import Candidate


def distribution_graph(candidate: "Candidate", learn: bool = True, as_data: bool = True) -> Graph:
    """Return the posterior of one design, in the units of y. Its outputs are θ and the weights."""
    stage, data, arrays = candidate.model, candidate.likelihood.data, Arrays(0, as_data)
    rows, centre, scale = data.source.contiguous, data.response.centre, data.response.scale
    block = Block.of(stage.design, data.response, rows)
    ends = centre + scale * data.response.widen_heaps(block.ends)
    is_exact = ends[0] == ends[1]
    coords = {
        "obs": row_labels(rows),
        "distribution_weight": range(stage.prior.size),
        "knot": CENTRES,
    }
    with pm.Model(coords=coords, model=None) as model:
        logs, weights = _add_weights(candidate, learn, arrays)
        g, log_s, k = _curves(stage, block.features, weights, arrays)
        curves = {
            "g": centre + scale * g,
            "s": scale * pt.exp(pt.clip(log_s, -MOST_LOG_SCALE, MOST_LOG_SCALE)),
            "k": pt.clip(k, -MOST_SKEW, MOST_SKEW),
        }
        bounds = {} if is_exact.all() else {"y_low": ends[0], "y_high": ends[1]}
        noise.add_observed(
            arrays.data("y_data", np.where(is_exact, ends[0], rows.y), "obs"),
            [pm.Deterministic(name, values, dims="obs") for name, values in curves.items()],
            pm.Deterministic("gamma", weights[stage.gamma], dims="knot"),
            # Dependent rows say less than their number, so their likelihood is raised to a power.
            arrays.data("count", candidate.power * block.counts, "obs"),
            [arrays.data(name, end, "obs") for name, end in bounds.items()],
        )
    theta = pt.stack(logs) if logs else pt.constant(np.empty(0))
    return Graph(model, {"weights": weights, "theta": theta}, arrays)


def _add_weights(candidate: "Candidate", learn: bool, arrays: Arrays) -> tuple[list[Any], Any]:
    """Add the hyperparameters and z. Return θ and the weights."""
    fitted, joint = candidate.fitted, candidate.joint
    prior = fitted.prior if learn else fitted.prior.held(fitted.theta)
    spread = derivatives(prior, fitted.theta, joint).root if prior.free.size else np.empty((0, 0))
    labels = candidate.model.hyperparameters
    theta = add_hyperparameters(labels, [prior], fitted.theta[None], [spread], arrays)
    root = prior_root([prior], theta, arrays)
    if prior.student:
        root = root.scaled(_add_inflation(prior))
    sites = StandIn.of(fitted.sites, joint.posterior, root)
    return theta, add_weights(root, [sites], arrays, "distribution_weight")


def _add_inflation(prior: Prior) -> Any:
    """Add the variance factors that make groups Student t. Return each sd's factor."""
    nu, everything = GROUP_DEGREES_OF_FREEDOM, np.arange(prior.size)
    positions = np.concatenate([everything[prior.positions(part.place)] for part in prior.student])
    start = np.ones(prior.size) if prior.inflation is None else prior.inflation
    pm.modelcontext(None).add_coord("group", range(len(positions)))
    law = pm.InverseGamma, {"alpha": nu / 2, "beta": nu / 2}
    centre = pt.constant(np.log(start[positions]))
    inflation = add_positive("group_inflation", *law, centre, np.sqrt(2 / nu), "group")
    return pt.set_subtensor(pt.constant(np.ones(prior.size))[positions], pt.sqrt(inflation))


def _curves(
    stage: DistributionModel, features: Features, weights: Any, arrays: Arrays
) -> list[Any]:
    """Return each of the model's curves at the rows, in standardised units."""
    joint, (p, groups, block), found = stage.joint_features(features), stage.shape, []
    for curve, own in zip(stage.curves, joint.curves, strict=True):
        in_groups = None
        if own.group_count:
            in_groups = weights[p:].reshape((groups, block))[joint.groups, curve.slots].ravel()
        prefix = curve.name.replace(" ", "_").replace("-", "_")
        found.append(arrays.curve(own, weights[curve.columns], in_groups, prefix))
    return found
