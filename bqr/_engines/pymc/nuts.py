"""NUTS, by nutpie, on the PyMC graphs of both stages."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import nutpie
import pytensor

from bqr._engines import guided, mixing
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import kinks, quantiles
from bqr._engines.pymc.arrays import InTurn
from bqr._engines.pymc.distribution import DistributionGraph
from bqr._engines.pymc.graph import Draws, Evaluator, Graph, unravel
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
    tick("compiling", steps=0)
    graph, turn = quantiles.in_turn(problems, guides, latent)
    if not latent:
        # This spends about a third of the rejections that `target_accept` allows.
        kinks.round_kinks(graph, problems, guides, 0.55 * (1 - target_accept), rng)
    compiled, evaluator, estimates = _compile(graph), Evaluator.of_sampler(graph), []
    for k, problem in enumerate(problems):
        # nutpie has its own copy of the data, which a single τ does not need.
        turn.set_value(np.array(k))
        own, text = compiled.with_data(turn=k) if k else compiled, f"τ = {problem.tau:g}"
        points, stats = _sample(own, settings, rng, tick, text)
        found = evaluator(unravel(points, graph.model.value_vars))
        estimates.append(chain_estimate(problem, found, stats))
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
    tick("compiling", steps=0)
    graph = DistributionGraph(first, learn, InTurn()).graph()
    points, stats = _sample(_compile(graph), settings, rng, tick, "distribution")
    found = Evaluator.of_sampler(graph)(unravel(points, graph.model.value_vars))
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


def _compile(graph: Graph) -> Any:
    """Compile the density alone. No parameter can leave its range, so none is checked."""
    graph.model.check_bounds = False
    # PyMC makes small functions in passing, which are not worth compiling.
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        return nutpie.compile_pymc_model(graph.model, var_names=[])


def _sample(
    compiled: Any,
    settings: dict[str, Any],
    rng: np.random.Generator,
    tick: Callable[..., None],
    text: str,
) -> tuple[np.ndarray, Draws]:
    """Return the sampler's points, and its statistics."""
    running = _start(compiled, settings, int(rng.integers(2**63)))
    found = _wait(running, tick, text)["sample_stats"]
    stats = {new: found[old].to_numpy() for old, new in STATISTICS.items()}
    return found["unconstrained_draw"].to_numpy(), stats


def _start(compiled: Any, settings: dict[str, Any], seed: int) -> Any:
    try:
        return nutpie.sample(
            compiled,
            seed=seed,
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


class _NoModel:
    """Stops nutpie once it has read its options, so that a wrong one costs no compile."""

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError


def _settings(
    draws: int, tune: int, chains: int, target_accept: Any, options: dict[str, Any]
) -> dict[str, Any]:
    if not (isinstance(target_accept, float) and 0 < target_accept < 1):
        raise ValueError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    if tune < 1:
        raise ValueError("NUTS finds its step size while it tunes, so tune must be at least 1.")
    own = {"draws": draws, "tune": tune, "chains": chains, "target_accept": target_accept}
    settings = own | options | {"store_unconstrained": True}
    with suppress(NotImplementedError):
        _start(_NoModel(), settings, 0)
    return settings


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
