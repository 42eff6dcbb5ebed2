"""NUTS, by nutpie, on the posterior in guided coordinates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from bqr._engines import guided, mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import graph
from bqr._engines.pymc.coordinates import Coordinates

MOST_DIVERGENT_SHARE = 0.005
_STATISTICS = {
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


def fit(
    problems: list[Problem],
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = 1000,
    tune: int = 400,
    chains: int = 4,
    latent: bool = False,
    target_accept: float | None = None,
    **options: Any,
) -> list[Estimate]:
    """Sample with w integrated out, or with it if `latent`. Other options go to `nutpie.sample`."""
    if target_accept is None:
        target_accept = 0.9 if latent else 0.8
    if not (isinstance(target_accept, float) and 0 < target_accept < 1):
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    if tune < 1:
        raise ValueError("NUTS finds its step size while it tunes, so tune must be at least 1.")
    guided.check_room(problems, chains * draws)
    if latent:
        guided.check_room_for_latents(problems, chains * draws)
    settings = {"draws": draws, "tune": tune, "chains": chains, "target_accept": target_accept}
    if options:
        _check_options(options)

    compiled, estimates = None, []
    for problem, guide in zip(problems, guides, strict=True):
        coordinates = Coordinates(problem, guide, "moving" if latent else None)
        if compiled is None:
            tick("compiling", steps=0)
            compiled = nutpie.compile_pymc_model(graph.build(coordinates))
        running = _start(
            compiled.with_data(**graph.data(coordinates)),
            int(rng.integers(2**63)),
            settings | options,
        )
        trace = _wait(running, tick, f"τ = {problem.tau:g}")

        points = trace["posterior"][graph.POINT].to_numpy()
        decoded = coordinates.decode(points)
        w = coordinates.decode_w(points, decoded) if latent else None
        stats = {new: trace["sample_stats"][old].to_numpy() for old, new in _STATISTICS.items()}
        figures = mixing.assess(problem, *decoded[:3])
        converged = mixing.has_mixed(figures) and stats["diverging"].mean() < MOST_DIVERGENT_SHARE
        estimates.append(Estimate(*decoded[:3], bool(converged), w, stats=stats | figures))
    return estimates


def _start(compiled: Any, seed: int, settings: dict[str, Any]) -> Any:
    return nutpie.sample(
        compiled,
        seed=seed,
        blocking=False,
        progress_bar=False,
        save_warmup=False,
        return_raw_trace=False,
        **settings,
    )


def _check_options(options: dict[str, Any]) -> None:
    """Let nutpie judge the options on a standard normal, so that a typo costs no compilation."""
    normal = from_pyfunc(
        1,
        lambda: lambda x: (-0.5 * x @ x, -x),
        lambda *seeds: lambda x: {"x": x},
        [np.dtype(float)],
        [(1,)],
        ["x"],
    )
    try:
        _start(normal, 0, {"draws": 2, "tune": 10, "chains": 1} | options).wait()
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"method='nuts' cannot use the options {options}: {error}. It takes draws, tune, "
            f"chains, latent, target_accept, and nutpie.sample's own, such as cores and maxdepth."
        ) from None


def _wait(running: Any, tick: Callable[..., None], text: str) -> Any:
    """Keep the bar's clock going, and stop the sampler's threads if the user interrupts."""
    while True:
        try:
            trace = running.wait(timeout=0.5)
        except TimeoutError:
            tick(text, steps=0)
        except KeyboardInterrupt:
            running.cancel()
            raise
        else:
            tick(text)
            return trace
