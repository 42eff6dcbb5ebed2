"""Bayesian quantile regression with Gaussian processes."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from bqr import datasets, priors
from bqr._errors import BqrWarning, ConvergenceWarning
from bqr._fit import Fit, load
from bqr._maths.pinball import pinball_loss
from bqr._model import Model
from bqr._version import __version__

if TYPE_CHECKING:
    from bqr import baselines, plots, pymc
    from bqr._data.files import read_table
    from bqr._estimator import GPQuantileRegressor
    from bqr._validation.comparison import PosteriorComparison, compare_posteriors
    from bqr._validation.cross_validation import CrossValidation, cross_validate
    from bqr._validation.study import SimulationStudy, simulation_study

del TYPE_CHECKING

# These are imported on first use, so that a plain fit does not wait for their libraries.
_LAZY = {
    "PosteriorComparison": "bqr._validation.comparison",
    "compare_posteriors": "bqr._validation.comparison",
    "CrossValidation": "bqr._validation.cross_validation",
    "cross_validate": "bqr._validation.cross_validation",
    "SimulationStudy": "bqr._validation.study",
    "simulation_study": "bqr._validation.study",
    "GPQuantileRegressor": "bqr._estimator",
    "baselines": "bqr.baselines",
    "plots": "bqr.plots",
    "pymc": "bqr.pymc",
    "read_table": "bqr._data.files",
}

__all__ = [
    "BqrWarning",
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "GPQuantileRegressor",
    "Model",
    "PosteriorComparison",
    "SimulationStudy",
    "__version__",
    "baselines",
    "compare_posteriors",
    "cross_validate",
    "datasets",
    "load",
    "pinball_loss",
    "plots",
    "priors",
    "pymc",
    "read_table",
    "simulation_study",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'bqr' has no attribute {name!r}")
    module = _import_module(_LAZY[name])
    return module if module.__name__ == f"bqr.{name}" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
