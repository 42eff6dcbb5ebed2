"""NUTS, by nutpie, on the posterior in guided coordinates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from bqr._engines import guided, mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.coordinates import Coordinates
from bqr._engines.pymc.density import Density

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
    tune: int = 200,
    chains: int = 4,
    latent: bool = False,
    target_accept: float | None = None,
    **options: Any,
) -> list[Estimate]:
    """Sample with w integrated out, or with it if `latent`. Other options go to `nutpie.sample`."""
    if target_accept is None:
        target_accept = 0.85 if latent else 0.65
    if not (isinstance(target_accept, float) and 0 < target_accept < 1):
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    if tune < 1:
        raise ValueError("NUTS finds its step size while it tunes, so tune must be at least 1.")
    guided.check_room(problems, chains * draws)
    if latent:
        guided.check_room_for_latents(problems, chains * draws)
    # The density holds Python's lock, so chains that ran side by side would only queue for it.
    settings = {"cores": 1, "target_accept": target_accept}
    settings |= {"draws": draws, "tune": tune, "chains": chains}
    if options:
        _check_options(options)

    estimates = []
    for problem, guide in zip(problems, guides, strict=True):
        coordinates = Coordinates(problem, guide, "moving" if latent else None)
        seed = int(rng.integers(2**63))
        density = Density(coordinates)
        if not latent:
            # This spends about a third of the rejections that `target_accept` allows.
            density.round_kinks(0.55 * (1 - target_accept), rng)
        running = _start(density, coordinates.size, seed, settings | options)
        trace = _wait(running, tick, f"τ = {problem.tau:g}")

        points = trace["posterior"]["point"].to_numpy()
        decoded = coordinates.decode(points)
        w = coordinates.decode_w(points, decoded) if latent else None
        stats = {new: trace["sample_stats"][old].to_numpy() for old, new in _STATISTICS.items()}
        figures = mixing.assess(problem, *decoded[:3])
        converged = mixing.has_mixed(figures) and stats["diverging"].mean() < MOST_DIVERGENT_SHARE
        estimates.append(Estimate(*decoded[:3], bool(converged), w, stats=stats | figures))
    return estimates


def _start(density: Callable[..., Any], size: int, seed: int, settings: dict[str, Any]) -> Any:
    model = from_pyfunc(
        size,
        make_logp_fn=lambda: density,
        make_expand_fn=lambda *seeds: lambda point: {"point": point},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(size,)],
        expanded_names=["point"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
    )
    return nutpie.sample(
        model,
        seed=seed,
        blocking=False,
        progress_bar=False,
        save_warmup=False,
        return_raw_trace=False,
        **settings,
    )


def _check_options(options: dict[str, Any]) -> None:
    """Let nutpie judge the options on a standard normal, where any error must be theirs."""
    settings = {"draws": 2, "tune": 10, "chains": 1} | options
    try:
        _start(lambda x: (-0.5 * x @ x, -x), 1, 0, settings).wait()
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
