"""What a fit remembers of how it was made, beside its curves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._engines.problem import Estimate, Problems
from bqr._posterior.posterior import Posterior
from bqr._terms.prior import Hyperparameter, Prior


class Digest(NamedTuple):
    """Arrays of floats, all weighted by the rows' counts.

    `feature_means` has the mean of each weight's feature over the rows of its term, which for a
    ``by=`` curve are those of its level. `input_ranges` has a row (lowest, typical, highest) for
    each input. `total` is the number of rows, and `row_scale_means` has one value for each τ.
    """

    feature_means: np.ndarray
    input_ranges: np.ndarray
    total: np.ndarray
    row_scale_means: np.ndarray


class Additive(NamedTuple):
    """Curves whose terms add up, and the `feature_means` of their `Digest`."""

    posterior: Posterior
    feature_means: np.ndarray


class Deferred(Sequence):
    """A list of a known length that is made when it is first read."""

    def __init__(self, make: Callable[[], list], length: int) -> None:
        self._make, self._length = make, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    @cached_property
    def _items(self) -> list:
        return self._make()


@dataclass(frozen=True)
class Record:
    """Lists hold one entry for each τ, and `estimates` are as the engine gave them.

    `hyperparameters` names the entries of each estimate's θ, and `treatment` says what was done
    with them: "optimised", "integrated" or "held". `pilot_hyperparameters` are in the user's units.
    `rows` is None for a fit saved without its rows, and `problems` for any fit that was loaded.
    `digest` stands in for the rows in coefficients, effects and plots. A fit has one if it was
    saved or its table is large. `row_scales` may be `Deferred`.
    `sample` is an even sample of a table on Dask, for plots and checks.
    `patterned` names the terms along which the residuals hold a pattern.
    `sampling` names the column behind each of ``cluster=``, ``serial=`` and ``sampling_weights=``.
    `undeclared` has the columns in which the noise is correlated, and the argument for each.
    `weight_priors` are the problems' priors, which files of formats 1 and 2 lack.
    `on_scale_of_y` holds, if the domain hides its link, the fit from which terms are reported.
    """

    method: str
    options: dict[str, object]
    treatment: str
    seconds: float
    estimates: list[Estimate]
    hyperparameters: list[Hyperparameter]
    pilot_hyperparameters: dict[str, float]
    pilot_converged: bool
    short_bases: list[str]
    user_priors: dict[str, str]
    rows: Rows | None
    row_scales: Sequence[np.ndarray] | None
    problems: Problems | None
    digest: Digest | None = None
    patterned: Sequence[str] = ()
    sampling: dict[str, str] = field(default_factory=dict)
    undeclared: dict[str, str] = field(default_factory=dict)
    sample: Rows | None = None
    weight_priors: Sequence[Prior] = ()
    on_scale_of_y: Sequence[Additive] = ()
