"""The three implementations of NUTS, each of which gives draws of a graph's outputs."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import nutpie
import pymc as pm

from bqr._engines.pymc.graph import Draws, Evaluator, Graph, in_passing, unravel
from bqr._engines.pymc.traces import STATISTICS, statistics
from bqr._errors import unknown

_OWN_OPTIONS = ("draws", "tune", "chains", "latent", "target_accept", "nuts_sampler")


@dataclass(frozen=True)
class Settings:
    """A sampler's name, and its options. The `others` are passed on to it."""

    sampler: str
    draws: int
    tune: int
    chains: int
    target_accept: float
    others: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, str) or self.sampler not in _SAMPLERS:
            raise unknown("nuts_sampler", self.sampler, list(_SAMPLERS))
        if self.sampler == "numpyro" and not all(map(importlib.util.find_spec, ("jax", "numpyro"))):
            raise ImportError(
                "nuts_sampler='numpyro' needs JAX and NumPyro. Run: pip install 'bqr[jax]'"
            )
        if not (isinstance(self.target_accept, float) and 0 < self.target_accept < 1):
            raise ValueError(f"target_accept must lie between 0 and 1; got {self.target_accept!r}.")
        if self.tune < 1:
            raise ValueError("NUTS finds its step size while it tunes, so tune must be at least 1.")
        # The sampler reads its options only after the compile, which a misspelling should not cost.
        for name in self.others:
            if get_close_matches(name, _OWN_OPTIONS, cutoff=0.8):
                raise unknown("option of method='nuts':", name, _OWN_OPTIONS)

    @property
    def lengths(self) -> dict[str, int]:
        """The options that every sampler names alike."""
        return {"draws": self.draws, "tune": self.tune, "chains": self.chains}

    def sampler_of(self, graph: Graph) -> "Sampler":
        """Prepare to sample a graph. No parameter can leave its range, so none is checked."""
        graph.model.check_bounds = False
        return _SAMPLERS[self.sampler](graph, self)

    def refusal(self, error: Exception, function: str) -> ValueError:
        """Explain that the sampler's `function` did not take the other options."""
        return ValueError(
            f"method='nuts' cannot use the options {self.others}: {error}. It takes "
            f"{', '.join(_OWN_OPTIONS)}, and the options of {function}."
        )


@dataclass
class Sampler:
    """Samples a graph by `pm.sample`, which serves PyMC's own NUTS and NumPyro's."""

    graph: Graph
    settings: Settings

    def __call__(self, level: int, seed: int, tick: Callable[[], None]) -> tuple[Draws, Draws]:
        """Return the draws of the outputs at one level, and the sampler's statistics."""
        self.graph.show(level)
        model, settings = self.graph.model, self.settings
        names = [rv.name for rv in model.free_RVs]
        with in_passing(), model:
            options = {"cores": 1, **settings.lengths, **self._options, **settings.others}
            try:
                trace = pm.sample(
                    var_names=names,
                    random_seed=seed,
                    progressbar=False,
                    compute_convergence_checks=False,
                    **options,
                )
            except (TypeError, ValueError) as error:
                if not settings.others:
                    raise
                raise settings.refusal(error, "pm.sample") from None
        if trace["posterior"].sizes["draw"] < settings.draws:
            # PyMC swallows an interrupt, and returns early.
            raise KeyboardInterrupt
        draws = [trace["posterior"][name].to_numpy() for name in names]
        stats = statistics(dict(trace["sample_stats"].data_vars), draws[0].shape[:2])
        return self._evaluator(draws), stats

    @cached_property
    def _options(self) -> dict[str, Any]:
        name, target = self.settings.sampler, self.settings.target_accept
        if name != "pymc":
            return {"nuts_sampler": name, "target_accept": target}
        # One step method serves every level. On a first fit Numba is quicker than the C compiler.
        step = pm.NUTS(target_accept=target, compile_kwargs={"mode": "NUMBA"})
        return {"nuts_sampler": name, "step": step}

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.graph.model.free_RVs, self.graph.outputs)


class Nutpie(Sampler):
    """Samples by nutpie, which `pm.sample` would compile again for each level."""

    def __call__(self, level: int, seed: int, tick: Callable[[], None]) -> tuple[Draws, Draws]:
        """Return the draws of the outputs at one level, and the sampler's statistics."""
        self.graph.show(level)
        settings, compiled = self.settings, self._compiled
        options = settings.lengths | {"target_accept": settings.target_accept} | settings.others
        try:
            running = nutpie.sample(
                compiled.with_data(level=level) if level else compiled,
                seed=seed,
                blocking=False,
                progress_bar=False,
                save_warmup=False,
                store_unconstrained=True,
                **options,
            )
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise settings.refusal(error, "nutpie.sample") from None
        found = _wait(running, tick)["sample_stats"]
        points = unravel(found["unconstrained_draw"].to_numpy(), self.graph.model.value_vars)
        stats = {new: found[old].to_numpy() for old, new in STATISTICS.items()}
        return self._evaluator(points), stats

    @cached_property
    def _compiled(self) -> Any:
        with in_passing():
            return nutpie.compile_pymc_model(self.graph.model, var_names=[])

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator.of_sampler(self.graph)


def _wait(running: Any, tick: Callable[[], None]) -> Any:
    """Keep the bar's clock going, and stop the sampler's threads if the user interrupts."""
    while True:
        try:
            return running.wait(timeout=0.5)
        except TimeoutError:
            tick()
        except KeyboardInterrupt:
            running.cancel()
            raise


_SAMPLERS = {"nutpie": Nutpie, "pymc": Sampler, "numpyro": Sampler}
