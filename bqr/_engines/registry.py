"""The table of engines.

An engine is a module with a function `fit`, whose keyword-only parameters are the user's options:

- a variational engine has ``fit(problems, tick, **options)``, which returns each τ's `Estimate`;
- an engine that draws has ``fit(problems, guides, rng, tick, **options)``, where `guides` are the
  collapsed-VB estimates.

``tick(text, steps=1)`` reports work, in units of τ.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bqr._engines.problem import Estimate, Problems
from bqr._errors import unknown


class Engine(NamedTuple):
    """Where an engine lives. `chains` says that its draws are Markov chains.

    One that `samples_first` also has `sample_first`, which samples stage 1 of a calibrated model.
    """

    module: str
    description: str
    variational: bool = False
    chains: bool = False
    samples_first: bool = False


ENGINES = {
    "collapsed_vb": Engine("collapsed_vb", "collapsed variational Bayes", variational=True),
    "vb": Engine("vb", "mean-field variational Bayes", variational=True),
    "gibbs": Engine("gibbs", "Gibbs sampling", chains=True),
    "nuts": Engine("pymc.nuts", "NUTS", chains=True, samples_first=True),
    "advi": Engine("pymc.advi", "ADVI"),
    "trace": Engine("", "sampling in PyMC", chains=True),
}
METHODS = [name for name, engine in ENGINES.items() if engine.module]
"""Those that `Model.fit` runs. The other is a user's own sampler, through `Model.from_trace`."""
_COUNTS = {"max_iterations": 1, "draws": 4, "chains": 1, "tune": 0, "thin": 1, "cores": 1}
_FLAGS = ("latent", "full_rank")


def module(method: str) -> Any:
    """Import an engine."""
    return importlib.import_module(f"bqr._engines.{ENGINES[method].module}")


def load(method: str, options: dict[str, Any]) -> Callable[..., Any]:
    """Import an engine's `fit`, and check the options against it."""
    if not isinstance(method, str) or method not in METHODS:
        raise unknown("method", method, METHODS)
    fit = module(method).fit
    if options:
        parameters = inspect.signature(fit).parameters.values()
        names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name, value in options.items():
            if name not in names and not passes_on:
                common = ["random_seed", "progressbar", "hyperparameters"]
                raise unknown(f"option of method={method!r}:", name, names + common)
            check_value(name, value)
    return fit


def run(
    method: str,
    problems: Problems,
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    options: dict[str, Any],
) -> list[Estimate]:
    """Solve each τ's problem."""
    fit = load(method, options)
    if ENGINES[method].variational:
        return fit(problems, tick, **options)
    return fit(problems, guides, rng, tick, **options)


def defaults(method: str) -> dict[str, Any]:
    """Return an engine's options, with their default values."""
    return module(method).fit.__kwdefaults__


def check_value(name: str, value: Any) -> None:
    """Check an option that several engines share."""
    if name in _FLAGS and not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    if name in ("thin", "cores") and value is None:
        return
    if name in _COUNTS and not (isinstance(value, int | np.integer) and value >= _COUNTS[name]):
        raise ValueError(f"{name} must be a whole number, at least {_COUNTS[name]}; got {value!r}.")
    if name == "tolerance" and not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"tolerance must be a number that is not negative; got {value!r}.")
