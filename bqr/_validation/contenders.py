"""What cross-validation compares: models and estimators, on one set of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from bqr._errors import warn
from bqr._maths.pinball import ascending_levels, check_levels
from bqr._model import Model
from bqr._terms.design import MOST_FEATURE_ENTRIES
from bqr._terms.terms import GroupTerm


@dataclass(frozen=True)
class SharedRows:
    """The rows that every model can use.

    `kept` marks them in the table as it was given, and `table` has the first model's columns.
    """

    kept: np.ndarray
    table: pd.DataFrame
    y: np.ndarray
    counts: np.ndarray

    @classmethod
    def shared(cls, models: Mapping[str, Model]) -> "SharedRows":
        """Find the rows, and check that the models agree on them."""
        samples = {name: model._rows for name, model in models.items()}
        lead, first = next(iter(samples.items()))
        alike = [s.kept for s in samples.values() if len(s.kept) == len(first.kept)]
        kept = np.all(alike, axis=0)
        own = kept[first.kept]
        rows = cls(kept, first.table[own], first.y[own], first.counts[own])
        for name, sample in samples.items():
            if not (
                len(sample.kept) == len(kept)
                and np.array_equal(sample.y[kept[sample.kept]], rows.y)
                and np.array_equal(sample.counts[kept[sample.kept]], rows.counts)
            ):
                raise ValueError(
                    f"{name!r} and {lead!r} differ in their rows, response or weights, so their "
                    f"losses cannot be compared. Build them on one table, with one response."
                )
        if lost := np.any(alike, axis=0).sum() - kept.sum():
            warn(f"Left out {lost} rows from every model, since some of the models drop them.")
        return rows


class Contender(NamedTuple):
    """`predict(train, test, seed)` gives an array (τ, test rows).

    `levels` has the codes of each category whose levels must be in the training rows.
    """

    taus: np.ndarray
    predict: Callable[[np.ndarray, np.ndarray, int], np.ndarray]
    levels: dict[str, np.ndarray]


def line_up(model: Any, options: dict[str, Any]) -> tuple[SharedRows, dict[str, Contender]]:
    """Read the first argument of `cross_validate`. `options` are those of `Model.fit`."""
    if isinstance(model, Model):
        model = {model.formula: model}
    named = {str(name): item for name, item in model.items()} if isinstance(model, Mapping) else {}
    models = {name: item for name, item in named.items() if isinstance(item, Model)}
    if not models:
        raise TypeError(
            f"Expected a bqr.Model, or a dict of models and estimators by name with at least one "
            f"Model, which supplies the data; got {type(model).__name__} without one."
        )
    rows, first = SharedRows.shared(models), next(iter(models.values()))
    inputs = _numeric_inputs(first, rows) if len(models) < len(named) else np.empty(0)
    return rows, {
        name: _from_model(item, rows, options)
        if name in models
        else _from_estimators(name, item, inputs, rows)
        for name, item in named.items()
    }


def _from_model(model: Model, rows: SharedRows, options: dict[str, Any]) -> Contender:
    sample = model._rows
    own = rows.kept[sample.kept]
    rebuild = partial(
        Model,
        model.formula,
        quantiles=model.quantiles,
        calibrate=model.calibrate,
        noncrossing=model.noncrossing,
        priors=model._priors,
    )
    levels = {
        factor.name: sample.frame[factor][own]
        for term in model._design.terms
        for factor in term.factors
        if not isinstance(term, GroupTerm) and sample.variables[factor].kind == "category"
    }
    predict = partial(_model_curves, rebuild, options, sample.table[own], rows.counts)
    return Contender(np.array(model.quantiles), predict, levels)


def _model_curves(
    rebuild: Callable[..., Model],
    options: dict[str, Any],
    table: pd.DataFrame,
    counts: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    seed: int,
) -> np.ndarray:
    model = rebuild(table.iloc[train], weights=counts[train])
    fit = model.fit(random_seed=seed, progressbar=False, **options)
    return fit.predict(table.iloc[test])["mean"].to_numpy().reshape(-1, len(test))


def _from_estimators(name: str, item: Any, inputs: np.ndarray, rows: SharedRows) -> Contender:
    estimators = list(item) if isinstance(item, list | tuple) else [item]
    taus: list[float] = []
    for estimator in estimators:
        levels = _levels(estimator) if isinstance(estimator, BaseEstimator) else None
        if levels is None:
            raise TypeError(
                f"{name!r} must be a bqr.Model, or a scikit-learn estimator with a quantile or "
                f"quantiles setting, or a list of such estimators; got {type(estimator).__name__}."
            )
        taus.extend(check_levels(levels))
    predict = partial(_estimator_curves, estimators, inputs, rows.y, rows.counts)
    return Contender(ascending_levels(taus), predict, {})


def _estimator_curves(
    estimators: list[BaseEstimator],
    inputs: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    seed: int,
) -> np.ndarray:
    weights = {} if (counts == 1).all() else {"sample_weight": counts[train]}
    columns = []
    taus: list[float] = []
    for estimator in map(clone, estimators):
        if estimator.get_params().get("random_state", 0) is None:
            estimator.set_params(random_state=seed)
        columns.append(estimator.fit(inputs[train], y[train], **weights).predict(inputs[test]))
        taus.extend(check_levels(_levels(estimator)))
    curves = np.column_stack(columns).T
    if curves.shape != (len(taus), len(test)) or not np.isfinite(curves).all():
        raise ValueError("The estimator must predict a finite number for each row and quantile.")
    return curves[np.argsort(taus)]


def _levels(estimator: BaseEstimator) -> Any:
    """Return an estimator's levels, which once it is fitted are in the order of its columns."""
    settings = estimator.get_params()
    return getattr(estimator, "quantiles_", settings.get("quantiles", settings.get("quantile")))


def _numeric_inputs(model: Model, rows: SharedRows) -> np.ndarray:
    """Return a formula's input columns, with dates as days and categories as indicators."""
    sample, blocks = model._rows, []
    own = rows.kept[sample.kept]
    width = sum(len(variable.levels) or 1 for variable in sample.variables.values())
    if width * len(rows.y) > MOST_FEATURE_ENTRIES:
        raise ValueError(
            f"The estimators would get {len(rows.y):,} rows of {width:,} inputs, and the limit is "
            f"{MOST_FEATURE_ENTRIES:,} values. Put first a Model with fewer levels."
        )
    as_read = {f.name: f for f in sample.variables if not f.expression.operation}
    for name in model._design.input_columns:
        if name not in as_read:
            blocks.append(sample.table[name].to_numpy(dtype=float)[own])
            continue
        values, levels = sample.frame[as_read[name]][own], sample.variables[as_read[name]].levels
        blocks.append(values[:, None] == np.arange(1, len(levels)) if levels else values)
    # A formula with no inputs still needs a column, since scikit-learn refuses none.
    return np.column_stack(blocks or [np.zeros(len(rows.y))]).astype(float)
