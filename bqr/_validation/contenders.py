"""What cross-validation compares: models and estimators, on one set of rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._errors import warn
from bqr._maths.pinball import ascending_levels
from bqr._model import Model
from bqr._reports.given import ForecastRows, Given
from bqr._runtime import blas_threads
from bqr._terms.design import MOST_FEATURE_ENTRIES, Design
from bqr._validation.estimators import estimator_curves, levels_of


class Contender(NamedTuple):
    """A model or an estimator that is to be scored, at its levels `taus`.

    `predict(train, test, seed)` fits it to some rows, and gives an array of shape (τ + 2, test
    rows): the curves, and then the ends of the prediction interval between the outer levels.
    `levels` has the codes of each category that cannot be predicted at a level which the training
    rows lack.
    """

    taus: np.ndarray
    predict: Callable[[np.ndarray, np.ndarray, int], np.ndarray]
    levels: dict[str, np.ndarray]


def read_contenders(
    model: Any, options: dict[str, Any], ahead: int | None
) -> tuple[Rows, dict[str, Contender], dict[str, Sampling]]:
    """Read the first argument of `cross_validate`. `options` are those of `Model.fit`.

    Returns the rows that all can use, the contenders, and how each Model says that they were
    sampled.
    """
    if isinstance(model, Model):
        model = {model.formula: model}
    named = {str(name): item for name, item in model.items()} if isinstance(model, Mapping) else {}
    models = {name: item for name, item in named.items() if isinstance(item, Model)}
    if not models:
        raise TypeError(
            f"Expected a bqr.Model, or a dict of models and estimators by name with at least one "
            f"Model, which supplies the data; got {type(model).__name__} without one."
        )
    for item in models.values():
        item._fitter.refuse_dask("cross_validate")
    read = {name: item._fitter.given.contiguous for name, item in models.items()}
    kept = _shared_rows(read)
    first = next(iter(models.values()))
    own = {name: each.among(kept) for name, each in read.items()}
    rows = next(iter(own.values()))
    inputs = _numeric_inputs(rows, first._design) if len(models) < len(named) else np.empty(0)
    contenders = {
        name: _from_model(item, own[name], options, ahead)
        if name in models
        else _from_estimators(name, item, inputs, rows)
        for name, item in named.items()
    }
    return rows, contenders, {name: each.sampling for name, each in own.items()}


def _shared_rows(by_model: Mapping[str, Rows]) -> np.ndarray:
    """Mark the rows that every model can use, and check that the models agree on them."""
    first_name, first = next(iter(by_model.items()))
    alike = [rows.kept for rows in by_model.values() if len(rows.kept) == len(first.kept)]
    kept = np.all(alike, axis=0)
    for name, rows in by_model.items():
        if len(rows.kept) != len(kept) or not _alike(rows.among(kept), first.among(kept)):
            raise ValueError(
                f"{name!r} and {first_name!r} differ in their rows, response or weights, so their "
                f"losses cannot be compared. Build them on one table, with one response."
            )
    if lost := np.any(alike, axis=0).sum() - kept.sum():
        warn(f"Left out {lost} rows from every model, since some of the models drop them.")
    return kept


def _alike(a: Rows, b: Rows) -> bool:
    """Compare responses and weights. Sampling weights count only up to a factor."""
    ends = [rows.intervals for rows in (a, b)]
    weights = [[r.sampling.frequencies(r.counts), r.counts / r.counts.sum()] for r in (a, b)]
    return np.array_equal(ends[0], ends[1]) and np.allclose(weights[0], weights[1], 1e-12, 0)


def _from_model(model: Model, rows: Rows, options: dict[str, Any], ahead: int | None) -> Contender:
    bounds, discrete, link = model._asked
    rebuild = partial(
        Model,
        model.formula,
        quantiles=model.quantiles,
        calibrate=model.calibrate,
        noncrossing=model.noncrossing,
        priors=model._priors,
        bounds=bounds or "auto",
        discrete="auto" if discrete is None else discrete,
        link=link,
        missing=model._missing,
    )
    levels = {
        factor.name: rows.frame[factor]
        for factor, variable in rows.variables.items()
        if variable.kind == "category" and factor not in model._design.groupings
        if not (variable.takes_unseen and variable.fill is not None)
    }
    # The rows keep only the columns that are read, and a formula may subtract others from its dot.
    removed = dot.removed if (dot := model._design.formula.dot) else ()
    table = rows.table.assign(**{name: 0 for name in removed if name not in rows.table})
    predict = partial(_model_curves, rebuild, options, ahead, table, rows.counts, rows.sampling)
    return Contender(np.array(model.quantiles), predict, levels)


def _model_curves(
    rebuild: Callable[..., Model],
    options: dict[str, Any],
    ahead: int | None,
    table: pd.DataFrame,
    counts: np.ndarray,
    sampling: Sampling,
    train: np.ndarray,
    test: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Do `Contender.predict` for a Model, which `rebuild` makes again from other rows."""
    model = rebuild(table.iloc[train], **sampling.take(train).arguments(counts[train]))
    fit = model.fit(random_seed=seed, progressbar=False, **options)
    posterior, new = fit._posterior, table.iloc[test]
    if ahead and sampling.time is not None and posterior.correlation is not None:
        # A group's training rows are in the fit already.
        seen = test if posterior.has_groups else np.append(train, test)
        given = Given(table.iloc[seen], sampling.take(np.append(test, seen)), ahead)
        with blas_threads(posterior.design.dense_size):
            return _with_outer_interval(
                ForecastRows.read(posterior, new, given).quantiles(posterior.taus)
            )
    curves = fit.predict(new)["mean"].to_numpy().reshape(-1, len(test))
    if len(curves) == 1:
        return _with_outer_interval(curves)
    return np.vstack([curves, fit.prediction_interval(new)[["lower", "upper"]].to_numpy().T])


def _with_outer_interval(curves: np.ndarray) -> np.ndarray:
    """Append the outer two curves, as the ends of a prediction interval."""
    return np.vstack([curves, curves[[0, -1]]])


def _estimator_curves(*arguments: Any) -> np.ndarray:
    return _with_outer_interval(estimator_curves(*arguments))


def _from_estimators(name: str, item: Any, inputs: np.ndarray, rows: Rows) -> Contender:
    if rows.ends is not None:
        raise ValueError(
            f"{name!r} is a scikit-learn estimator, which would take each censored y for an exact "
            f"one. Compare only bqr Models on a censored response."
        )
    estimators = list(item) if isinstance(item, list | tuple) else [item]
    taus = [tau for estimator in estimators for tau in levels_of(name, estimator)]
    predict = partial(_estimator_curves, name, estimators, inputs, rows.y, rows.counts)
    return Contender(ascending_levels(taus), predict, {})


def _numeric_inputs(rows: Rows, design: Design) -> np.ndarray:
    """Return a formula's input columns, with dates as days and categories as indicators."""
    blocks = []
    width = sum(len(variable.levels) or 1 for variable in rows.variables.values())
    if width * len(rows.y) > MOST_FEATURE_ENTRIES:
        raise ValueError(
            f"The estimators would get {len(rows.y):,} rows of {width:,} inputs, and the limit is "
            f"{MOST_FEATURE_ENTRIES:,} values. They take their inputs from the first Model, so "
            f"list first one whose categories have fewer levels."
        )
    as_read = {f.name: f for f in rows.variables if not f.expression.operation}
    for name in design.input_columns:
        if name not in as_read:
            blocks.append(rows.table[name].to_numpy(dtype=float))
            continue
        values, levels = rows.frame[as_read[name]], rows.variables[as_read[name]].levels
        blocks.append(values[:, None] == np.arange(1, len(levels)) if levels else values)
    # A formula with no inputs still needs a column, since scikit-learn refuses none.
    return np.column_stack(blocks or [np.zeros(len(rows.y))]).astype(float)
