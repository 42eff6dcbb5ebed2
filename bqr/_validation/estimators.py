"""scikit-learn estimators in cross-validation: their levels, seeds and weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bqr._maths.pinball import check_levels

_QUANTILE_LOSSES = ("quantile", "pinball", "check")


def levels_of(name: str, estimator: Any) -> np.ndarray:
    """Return an estimator's levels, which once it is fitted are in the order of its columns."""
    while isinstance(estimator, Pipeline):
        estimator = estimator[-1]
    settings = estimator.get_params(deep=False) if isinstance(estimator, BaseEstimator) else {}
    choices = ["strategy"] if isinstance(estimator, DummyRegressor) else ["loss", "objective"]
    losses = {key: settings[key] for key in choices if isinstance(settings.get(key), str)}
    # Boosters call the level alpha, which without a choice of loss is a penalty.
    keys = ["quantiles", "quantile", *(["quantile_alpha", "alpha"] if losses else [])]
    key = next((key for key in keys if key in settings), None)
    for choice, loss in losses.items():
        if not any(word in loss for word in _QUANTILE_LOSSES):
            raise ValueError(
                f"{name!r} has {choice}={loss!r}, so it does not minimise the pinball loss and "
                f"fits no quantile, whatever level it is given. Set {choice}='quantile'."
            )
    if key is None or settings[key] is None:
        raise TypeError(
            f"{name!r} must be a bqr.Model, or a scikit-learn estimator with a quantile or "
            f"quantiles setting or a quantile loss, or a Pipeline that ends in one, or a list of "
            f"these; got {type(estimator).__name__}."
        )
    return check_levels(getattr(estimator, "quantiles_", settings[key]))


def estimator_curves(
    name: str,
    estimators: list[BaseEstimator],
    inputs: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Fit copies of the estimators, and predict an array (τ ascending, test rows)."""
    columns, taus = [], []
    for estimator in map(clone, estimators):
        for key, value in estimator.get_params().items():
            if key.rpartition("__")[2] == "random_state" and value is None:
                estimator.set_params(**{key: seed})
        weights = dict.fromkeys(
            _weight_keys(estimator) if (counts != 1).any() else (), counts[train]
        )
        columns.append(estimator.fit(inputs[train], y[train], **weights).predict(inputs[test]))
        taus += levels_of(name, estimator).tolist()
    curves = np.column_stack(columns).T
    if curves.shape != (len(taus), len(test)) or not np.isfinite(curves).all():
        raise ValueError("The estimator must predict a finite number for each row and quantile.")
    return curves[np.argsort(taus)]


def _weight_keys(estimator: BaseEstimator) -> Iterator[str]:
    """Name the keywords that take weights to the last step, and to each other that has them."""
    if not isinstance(estimator, Pipeline) or get_config()["enable_metadata_routing"]:
        yield "sample_weight"
        return
    for name, step in estimator.steps:
        if step is estimator[-1] or has_fit_parameter(step, "sample_weight"):
            yield from (f"{name}__{key}" for key in _weight_keys(step))
