"""From draws of a graph's variables back to estimates."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bqr._engines import mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.graph import Draws, Evaluator, Graph
from bqr._maths.gaussian import Gaussian

if TYPE_CHECKING:
    from bqr._stages.first import FirstStage

MOST_DIVERGENT_SHARE = 0.005
STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}
"""From nutpie's names to ArviZ's."""
_REMEDY = "Pass a trace of this model's own to_pymc(), with the data as it was written."


def unknowns(problem: Problem, draws: Draws, k: int = 0) -> tuple[Any, Any, Any, Any]:
    """Return an `Estimate`'s weights, θ, σ and w, from draws of the outputs at the k-th τ."""
    own = {name: draws[name][:, :, k] for name in ("u", "theta", "sigma", "w") if name in draws}
    theta, sigma = own.get("theta", problem.prior.start), own.get("sigma", problem.sigma)
    return own["u"], theta, sigma, own.get("w")


def chain_estimate(problem: Problem, draws: Draws, stats: Draws, k: int = 0) -> Estimate:
    """Return the estimate from Markov chains, and judge how they mixed."""
    u, theta, sigma, w = unknowns(problem, draws, k)
    figures = mixing.assess(problem, u, theta, sigma)
    diverged = np.mean(stats.get("diverging", False)) >= MOST_DIVERGENT_SHARE
    converged = mixing.has_mixed(figures) and not diverged
    return Estimate(u, theta, sigma, bool(converged), w, stats=stats | figures)


def with_draws(first: "FirstStage", draws: Draws) -> "FirstStage":
    """Give stage 1 the mean and covariance of its draws, and the mean of its θ."""
    weights, p = draws["weights"].reshape(-1, first.model.size), first.model.gamma.stop
    mean = weights.mean(axis=0)
    centred = (weights - mean) / np.sqrt(len(weights) - 1)
    # The pooled weights are regressed on the dense, and what is left is taken as independent.
    normals = np.linalg.qr(centred[:, :p]).Q
    root = centred.T @ normals
    pooled_sd = np.linalg.norm(centred[:, p:] - normals @ root[p:].T, axis=0)
    point = first.summit.point._replace(weights=mean)
    if "theta" in draws:
        point = point._replace(theta=draws["theta"].mean(axis=(0, 1)))
    summit = first.summit._replace(point=point, converged=True)
    return first._replace(posterior=Gaussian(mean, root, pooled_sd), summit=summit)


def groups_of(trace: Any) -> dict[str, Any]:
    """Return the groups of a trace that matter here, each with its variables by name."""
    names = ("posterior", "sample_stats", "observed_data", "constant_data")
    if isinstance(trace, str) or not hasattr(trace, "__contains__") or "posterior" not in trace:
        raise TypeError(
            f"from_trace needs what pm.sample() or pm.fit().sample() returns, with a posterior "
            f"group; got {type(trace).__name__}."
        )
    return {name: dict(trace[name].data_vars) if name in trace else {} for name in names}


def read(graph: Graph, groups: dict[str, Any]) -> tuple[Draws, Draws]:
    """Return the draws of the graph's free variables and outputs, and the sampler's statistics."""
    model, posterior = graph.model, groups["posterior"]
    if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise ValueError(
            f"The trace has no draws of {', '.join(missing)}, so it is from another model, or from "
            f"part='distribution'. {_REMEDY}"
        )
    given = {variable.name: variable.get_value() for variable in model.data_vars}
    seen = groups["constant_data"] | groups["observed_data"]
    for name, value in (given | {"y": given["y_data"]}).items():
        if name in seen and not _agree(seen[name].to_numpy(), value):
            what = "formula, priors or options" if name == "fingerprint" else repr(name)
            raise ValueError(f"The trace is from another model: they differ in {what}. {_REMEDY}")

    draws = {}
    for rv in model.free_RVs:
        own = posterior[rv.name].transpose("chain", "draw", ...)
        if own.shape[2:] != rv.type.shape or (
            "tau" in own.dims and not _agree(own["tau"], model.coords["tau"])
        ):
            raise ValueError(
                f"The trace is from another model, or holds only some quantiles: its {rv.name} has "
                f"other coordinates. {_REMEDY}"
            )
        draws[rv.name] = own.to_numpy()
        if not np.isfinite(draws[rv.name]).all():
            raise ValueError(f"The trace's draws of {rv.name} are not all finite. Sample again.")
    shape = draws["z"].shape[:2]
    if shape[1] < 4:
        raise ValueError(f"A fit needs at least 4 draws in each chain; the trace has {shape[1]}.")

    free = list(draws.values())
    curves = Evaluator(model.free_RVs, {"f": model["f"]})([own[:1, :1] for own in free])["f"]
    if "f" in posterior and not _agree(posterior["f"].isel(chain=0, draw=0), curves):
        raise ValueError(f"The trace is from another model: its z does not give its f. {_REMEDY}")
    draws |= Evaluator(model.free_RVs, graph.outputs)(free)
    stats = groups["sample_stats"]
    return draws, {
        name: stats[name].to_numpy()
        for name in STATISTICS.values()
        if name in stats and stats[name].shape == shape
    }


def _agree(a: Any, b: Any) -> bool:
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    size = np.abs(b[np.isfinite(b)]).max(initial=0)
    return a.size == b.size and np.allclose(a.ravel(), b.ravel(), rtol=0, atol=1e-6 * size)
