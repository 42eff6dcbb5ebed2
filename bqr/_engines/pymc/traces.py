"""From draws of a graph's variables back to estimates."""

from typing import Any

import numpy as np

from bqr._engines import mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.graph import Draws, Evaluator, Graph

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


def unknowns(problem: Problem, draws: Draws) -> tuple[Any, Any, Any, Any]:
    """Return an `Estimate`'s weights, θ, σ and w, from draws of the outputs at one τ."""
    theta, sigma = draws.get("theta", problem.prior.start), draws.get("sigma", problem.sigma)
    return draws["u"], theta, sigma, draws.get("w")


def chain_estimate(problem: Problem, draws: Draws, stats: Draws) -> Estimate:
    """Return the estimate from Markov chains, and judge how they mixed."""
    u, theta, sigma, w = unknowns(problem, draws)
    figures = mixing.assess(problem, u, theta, sigma)
    diverged = np.mean(stats.get("diverging", False)) >= MOST_DIVERGENT_SHARE
    converged = mixing.has_mixed(figures) and not diverged
    return Estimate(u, theta, sigma, bool(converged), w, stats=stats | figures)


def statistics(recorded: dict[str, Any], shape: tuple[int, ...]) -> Draws:
    """Pick the sampler's statistics that have the `shape` (chain, draw), by ArviZ's names."""
    named = {STATISTICS.get(name, name): values for name, values in recorded.items()}
    return {
        name: named[name].to_numpy()
        for name in STATISTICS.values()
        if name in named and named[name].shape == shape
    }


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
    return draws, statistics(groups["sample_stats"], shape)


def _agree(a: Any, b: Any) -> bool:
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    size = np.abs(b[np.isfinite(b)]).max(initial=0)
    return a.size == b.size and np.allclose(a.ravel(), b.ravel(), rtol=0, atol=1e-6 * size)
