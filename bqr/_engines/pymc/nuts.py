"""NUTS on the PyMC graphs of both stages."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bqr._engines import mixing
from bqr._engines.problem import Estimate, Problems
from bqr._engines.pymc import quantiles
from bqr._engines.pymc.distribution import distribution_graph
from bqr._engines.pymc.graph import Draws
from bqr._engines.pymc.samplers import Settings
from bqr._engines.pymc.traces import chain_estimate

if TYPE_CHECKING:
    from bqr._stages.candidate import Candidate

_DRAWS, _TUNE, _CHAINS = 1000, 200, 4
_TARGET, _LATENT_TARGET, _FIRST_TARGET = 0.65, 0.85, 0.8
_WATCHED_ROWS = 50


def fit(
    problems: Problems,
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = _DRAWS,
    tune: int = _TUNE,
    chains: int = _CHAINS,
    latent: bool = False,
    target_accept: float | None = None,
    nuts_sampler: str = "nutpie",
    **options: Any,
) -> list[Estimate]:
    """Sample with w integrated out, or with it if `latent`. Other options go to the sampler."""
    if target_accept is None:
        target_accept = _LATENT_TARGET if latent else _TARGET
    settings = Settings(nuts_sampler, draws, tune, chains, target_accept, options)
    tick("compiling", steps=0)
    sampler, estimates = settings.sampler_of(quantiles.in_turn(problems.whole, guides, latent)), []
    for k, problem in enumerate(problems.whole):
        text = f"τ = {problem.tau:g}"
        found, stats = sampler(k, int(rng.integers(2**30)), partial(tick, text, steps=0))
        estimates.append(chain_estimate(problem, found, stats))
        tick(text)
    return estimates


def sample_first(
    candidate: "Candidate",
    learn: bool,
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = _DRAWS,
    tune: int = _TUNE,
    chains: int = _CHAINS,
    latent: bool = False,
    target_accept: float | None = None,
    nuts_sampler: str = "nutpie",
    **options: Any,
) -> tuple[Draws, dict[str, float]]:
    """Return draws of stage 1's `weights` and `theta` on one design, and how well they mixed."""
    target_accept = _FIRST_TARGET if target_accept is None else target_accept
    settings = Settings(nuts_sampler, draws, tune, chains, target_accept, options)
    tick("compiling", steps=0)
    sampler = settings.sampler_of(distribution_graph(candidate, learn, as_data=False))
    found, stats = sampler(0, int(rng.integers(2**30)), partial(tick, "distribution", steps=0))

    model, features, weights = (
        candidate.model,
        candidate.likelihood.sample.features,
        found["weights"],
    )
    features = features.take(
        np.unique(np.linspace(0, len(features) - 1, _WATCHED_ROWS).astype(int))
    )
    curves = np.vstack([features.dot(own) for own in model.lifted(np.concatenate(weights).T)])
    curves = curves[curves.any(axis=1)].T.reshape(*weights.shape[:2], -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = mixing.r_hat_and_ess(np.dstack([curves, weights[..., model.gamma]]))
    figures = {
        "first_r_hat": np.nan_to_num(r_hat.max(), nan=np.inf, posinf=np.inf),
        "first_ess_bulk": np.nan_to_num(ess.min()),
        "first_divergent": stats["diverging"].mean(),
    }
    return found, {name: float(value) for name, value in figures.items()}
