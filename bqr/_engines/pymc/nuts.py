"""NUTS, by nutpie, on the PyMC graphs of both stages."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import nutpie

from bqr._engines import guided, mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import kinks, quantiles
from bqr._engines.pymc.density import Density, flat_model, taped_model, uncompiled
from bqr._engines.pymc.distribution import DistributionGraph
from bqr._engines.pymc.tape import Tape
from bqr._engines.pymc.traces import STATISTICS, chain_estimate, with_draws

if TYPE_CHECKING:
    from bqr._stages.first import FirstStage

_DRAWS, _TUNE, _CHAINS = 1000, 200, 4
_FIRST_TARGET = 0.8


def fit(
    problems: list[Problem],
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = _DRAWS,
    tune: int = _TUNE,
    chains: int = _CHAINS,
    latent: bool = False,
    target_accept: float | None = None,
    **options: Any,
) -> list[Estimate]:
    """Sample with w integrated out, or with it if `latent`. Other options go to `nutpie.sample`."""
    if target_accept is None:
        target_accept = 0.85 if latent else 0.65
    settings = _settings(draws, tune, chains, target_accept, options)
    _check_room(problems, chains * draws, latent)
    sampler, estimates = Sampler(), []
    graphs = quantiles.in_turn(problems, guides, latent)
    for problem, guide, graph in zip(problems, guides, graphs, strict=True):
        if not latent:
            # This spends about a third of the rejections that `target_accept` allows.
            graph = kinks.rounded(graph, problem, guide, 0.55 * (1 - target_accept), rng)
        text = f"τ = {problem.tau:g}"
        estimates.append(chain_estimate(problem, *sampler.run(graph, settings, rng, tick, text)))
        tick(text)
    return estimates


def fit_first(
    first: "FirstStage",
    problems: list[Problem],
    learn: bool,
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = _DRAWS,
    tune: int = _TUNE,
    chains: int = _CHAINS,
    latent: bool = False,
    target_accept: float | None = None,
    **options: Any,
) -> "tuple[FirstStage, dict[str, float]]":
    """Return stage 1 with the moments of its draws, and how well they mixed."""
    target_accept = _FIRST_TARGET if target_accept is None else target_accept
    settings = _settings(draws, tune, chains, target_accept, options)
    _check_room(problems, chains * draws, latent)
    graph = DistributionGraph(first, learn).graph()
    found, stats = Sampler().run(graph, settings, rng, tick, "distribution")
    stage, features = first.model, first.data.whole.features
    rows = np.unique(np.linspace(0, len(features) - 1, 50).astype(int))
    lifted = stage.lifted(found["weights"].reshape(-1, stage.size).T)
    curves = np.vstack([features.take(rows).dot(own) for own in lifted])
    curves = curves[curves.any(axis=1)].T.reshape(*stats["diverging"].shape, -1)
    watched = np.concatenate([curves, found["weights"][..., stage.gamma]], axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = mixing.r_hat_and_ess(watched)
    figures = {
        "first_r_hat": np.nan_to_num(r_hat.max(), nan=np.inf, posinf=np.inf),
        "first_ess_bulk": np.nan_to_num(ess.min()),
        "first_divergent": stats["diverging"].mean(),
    }
    return with_draws(first, found), {name: float(value) for name, value in figures.items()}


class Sampler:
    """Samples one graph after another, and compiles only when their layout changes."""

    def __init__(self) -> None:
        self.density = Density()
        self.compiled: Any = None

    def run(
        self,
        graph: Any,
        settings: dict[str, Any],
        rng: np.random.Generator,
        tick: Callable[..., None],
        text: str,
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return draws of the graph's outputs, and the sampler's statistics."""
        tick(text, steps=0)
        self.density.load(graph)
        if isinstance(self.density.slopes, Tape):
            compiled = _compiled_for_tapes(self.density.size).with_data(
                **self.density.slopes.arrays
            )
        else:
            if self.compiled is None or self.compiled.n_dim != self.density.size:
                self.compiled = _compile(flat_model(self.density))
            # This density holds Python's lock, so chains side by side would only queue for it.
            compiled, settings = self.compiled, {"cores": 1} | settings
        try:
            running = nutpie.sample(
                compiled,
                seed=int(rng.integers(2**63)),
                blocking=False,
                progress_bar=False,
                save_warmup=False,
                return_raw_trace=False,
                **settings,
            )
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"method='nuts' cannot use the options {settings}: {error}. It takes draws, tune, "
                f"chains, latent, target_accept, and nutpie.sample's own, such as maxdepth."
            ) from None
        trace = _wait(running, tick, text)
        stats = {new: trace["sample_stats"][old].to_numpy() for old, new in STATISTICS.items()}
        return self.density.decode(trace["posterior"]["point"].to_numpy()), stats


def _compile(model: Any) -> Any:
    with uncompiled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        return nutpie.compile_pymc_model(model)


@cache
def _compiled_for_tapes(size: int) -> Any:
    return _compile(taped_model(size))


def _settings(
    draws: int, tune: int, chains: int, target_accept: Any, options: dict[str, Any]
) -> dict[str, Any]:
    if not (isinstance(target_accept, float) and 0 < target_accept < 1):
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    if tune < 1:
        raise ValueError("NUTS finds its step size while it tunes, so tune must be at least 1.")
    own = {"draws": draws, "tune": tune, "chains": chains, "target_accept": target_accept}
    return own | options


def _check_room(problems: list[Problem], draws: int, latent: bool) -> None:
    guided.check_room(problems, draws)
    if latent:
        guided.check_room_for_latents(problems, draws)


def _wait(running: Any, tick: Callable[..., None], text: str) -> Any:
    """Keep the bar's clock going, and stop the sampler's threads if the user interrupts."""
    while True:
        try:
            return running.wait(timeout=0.5)
        except TimeoutError:
            tick(text, steps=0)
        except KeyboardInterrupt:
            running.cancel()
            raise
