"""The schema of the posterior, and of the record of its making."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bqr._data.domain import Domain
from bqr._data.rows import Rows
from bqr._engines.problem import Estimate
from bqr._likelihoods.law import Law
from bqr._maths.distributions import HalfGIG, InverseGamma, Known, LogDensity
from bqr._maths.gaussian import Gaussian
from bqr._posterior.correlation import NoiseCorrelation
from bqr._posterior.ladder import Ladder, LadderLevels
from bqr._posterior.lazy import Lazy
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Additive, Digest, Record
from bqr._posterior.support import Support
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights
from bqr._storage.container import Node
from bqr._storage.priors import read_prior, write_prior
from bqr._terms.design import Design
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Hyperparameter

# A distribution's name in the file, its class, and its parameters in order.
_DISTRIBUTIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "gaussian": (Gaussian, ("mean", "root", "cross", "own")),
    "inverse_gamma": (InverseGamma, ("shape", "scale")),
    "known": (Known, ("value",)),
    "half_gig": (HalfGIG, ("a", "b")),
}
# Fields that the file holds as they are, under their own names.
_POSTERIOR = (
    "centre",
    "scale",
    "calibrated",
    "noncrossing",
    "seed",
    "drawn_jointly",
    "contradictions",
    "dependent_on",
    "normal_population",
)
_RECORD = (
    "method",
    "treatment",
    "seconds",
    "pilot_hyperparameters",
    "pilot_converged",
    "short_bases",
    "patterned",
    "sampling",
)


def write_posterior(posterior: Posterior) -> Node:
    """Describe all that prediction needs, but for the design."""
    positions = {factor: j for j, factor in enumerate(posterior.design.variables)}
    return {name: getattr(posterior, name) for name in _POSTERIOR} | {
        "quantiles": posterior.taus.tolist(),
        **_write_weights(posterior.weights),
        "reach": _write_covariances(posterior.covariances),
        "law": posterior.law and _write_law(posterior.law),
        "support": posterior.support._asdict(),
        "domain": posterior.domain.to_json(positions),
        "masses": [mass and _write_with_design(mass) for mass in posterior.masses],
        "ladder": posterior.ladder and _write_ladder(posterior.ladder.get()),
        "correlation": posterior.correlation and posterior.correlation.get()._asdict(),
        "population_scale": posterior.population_scale and posterior.population_scale.get(),
    }


def _write_ladder(further: LadderLevels) -> Node:
    return {
        "quantiles": further.taus.tolist(),
        "weights": further.own and _write_each(further.own),
        "inherited": further.inherited and _write_each(further.inherited),
        "reach": _write_covariances(further.covariances),
    }


def _read_ladder(node: Node) -> LadderLevels:
    own, inherited = (
        _read_each(node[key]) if node[key] else [] for key in ("weights", "inherited")
    )
    return LadderLevels(
        np.array(node["quantiles"]), own, inherited, _read_covariances(node["reach"])
    )


def _write_with_design(posterior: Posterior) -> Node:
    return {"design": posterior.design.to_json(), "curves": write_posterior(posterior)}


def _read_with_design(node: Node) -> Posterior:
    return read_posterior(node["curves"], Design.from_json(node["design"]))


def read_posterior(node: Node, design: Design) -> Posterior:
    """Rebuild the curves."""
    taus = np.array(node["quantiles"])
    lower, upper = (mass and _read_with_design(mass) for mass in node["masses"])
    return Posterior(
        design=design,
        taus=taus,
        weights=_read_weights(node, taus),
        covariances=_read_covariances(node["reach"]),
        law=node["law"] and _read_law(node["law"]),
        support=Support(**node["support"]),
        domain=Domain.from_json(node["domain"], list(design.variables)),
        masses=(lower, upper),
        population_scale=None if (scale := node["population_scale"]) is None else Lazy(None, scale),
        ladder=node["ladder"] and Ladder(None, _read_ladder(node["ladder"])),
        correlation=node["correlation"] and Lazy(None, NoiseCorrelation(**node["correlation"])),
        **{name: node[name] for name in _POSTERIOR},
    )


def _write_weights(weights: Weights) -> Node:
    moments = None
    if isinstance(weights, GaussianWeights):
        own, inherited, bridged, normals = weights.own, weights.inherited, weights.bridged, None
    else:
        own, normals = list(np.moveaxis(weights.draws, 2, 0)), weights.normals
        inherited, bridged, moments = None, False, weights.moments
    return {
        "weights": _write_each(own),
        "inherited": inherited and _write_each(inherited),
        "bridged": bridged,
        "normals": normals,
        "moments": moments and _write_weights(moments),
    }


def _read_weights(node: Node, taus: np.ndarray) -> Any:
    own = _read_each(node["weights"])
    if isinstance(own[0], Gaussian):
        inherited = node["inherited"] and _read_each(node["inherited"])
        return GaussianWeights(taus, own, inherited, node["bridged"])
    moments = node["moments"] and _read_weights(node["moments"], taus)
    return DrawnWeights(np.stack(own, axis=2), node["normals"], moments)


def _write_law(law: Law) -> Node:
    return {
        "curves": _write_each(law.curves),
        "gamma": _write_each([law.gamma]),
        "reach": _write_covariances(law.covariances),
        "typical": law.typical,
    }


def _read_law(node: Node) -> Law:
    curves, (gamma,) = _read_each(node["curves"]), _read_each(node["gamma"])
    return Law(curves, gamma, _read_covariances(node["reach"]), node["typical"])


def _write_covariances(curves: list[list[TermCovariance]]) -> list[list[Node]]:
    return [[covariance.to_json() for covariance in terms] for terms in curves]


def _read_covariances(curves: list[list[Node]]) -> list[list[TermCovariance]]:
    return [list(map(TermCovariance.from_json, terms)) for terms in curves]


def write_record(record: Record) -> Node:
    """Describe a record that has its digest, but for its rows."""
    assert record.digest is not None
    return {name: getattr(record, name) for name in _RECORD} | {
        "options": {name: _plain(value) for name, value in record.options.items()},
        "priors": record.user_priors,
        "undeclared": record.undeclared,
        "hyperparameters": [
            h._asdict() | {"prior": asdict(h.prior)} for h in record.hyperparameters
        ],
        "digest": record.digest._asdict(),
        "weight_priors": list(map(write_prior, record.weight_priors)),
        "estimates": _write_estimates(record.estimates),
        "on_scale_of_y": [
            _write_with_design(own.posterior) | {"feature_means": own.feature_means}
            for own in record.on_scale_of_y
        ],
    }


def read_record(node: Node, rows: Rows | None, row_scales: list[np.ndarray] | None) -> Record:
    """Rebuild the record."""
    entries = [h | {"prior": LogDensity(**h["prior"])} for h in node["hyperparameters"]]
    return Record(
        **{name: node[name] for name in _RECORD},
        options=node["options"],
        estimates=_read_estimates(node["estimates"]),
        hyperparameters=[Hyperparameter(**entry) for entry in entries],
        user_priors=node["priors"],
        undeclared=node["undeclared"],
        rows=rows,
        row_scales=row_scales,
        problems=None,
        weight_priors=list(map(read_prior, node["weight_priors"])),
        digest=Digest(**node["digest"]),
        on_scale_of_y=[
            Additive(_read_with_design(own), own["feature_means"]) for own in node["on_scale_of_y"]
        ],
    )


def _plain(option: object) -> object:
    """Keep an option that is one JSON value. A sampler's own can be any object."""
    return option if option is None or np.isscalar(option) else repr(option)


def _write_estimates(estimates: list[Estimate]) -> Node:
    traces = [e.trace for e in estimates if e.trace is not None]
    return {
        "converged": [e.converged for e in estimates],
        "weights": _write_each([e.weights for e in estimates]),
        "theta": np.stack([e.theta for e in estimates]),
        "sigma": _write_each([e.sigma for e in estimates]),
        "w": None if estimates[0].w is None else _write_each([e.w for e in estimates]),
        "trace": np.concatenate(traces) if traces else None,
        "trace_lengths": [len(trace) for trace in traces],
        "stats": {key: np.stack([e.stats[key] for e in estimates]) for key in estimates[0].stats},
    }


def _read_estimates(node: Node) -> list[Estimate]:
    absent: list[Any] = [None] * len(node["converged"])
    ends = np.cumsum(node["trace_lengths"])[:-1]
    traces = absent if node["trace"] is None else np.split(node["trace"], ends)
    latents = absent if node["w"] is None else _read_each(node["w"])
    weights, sigmas = _read_each(node["weights"]), _read_each(node["sigma"])
    return [
        Estimate(
            weights=weights[k],
            theta=node["theta"][k],
            sigma=sigmas[k],
            converged=converged,
            w=latents[k],
            trace=traces[k],
            stats={key: values[k] for key, values in node["stats"].items()},
        )
        for k, converged in enumerate(node["converged"])
    ]


def _write_each(posteriors: list[Any]) -> Node:
    """Stack one unknown's posterior at each τ: a distribution's parameters, or draws."""
    for name, (kind, parameters) in _DISTRIBUTIONS.items():
        if isinstance(posteriors[0], kind):
            return {"type": name} | {
                key: np.stack([getattr(q, key) for q in posteriors]) for key in parameters
            }
    return {"type": "draws", "values": np.stack(posteriors)}


def _read_each(node: Node) -> list[Any]:
    if node["type"] == "draws":
        return list(node["values"])
    kind, parameters = _DISTRIBUTIONS[node["type"]]
    return [kind(*values) for values in zip(*(node[name] for name in parameters), strict=True)]
