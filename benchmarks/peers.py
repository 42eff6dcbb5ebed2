"""The methods that bqr is compared with, written from the descriptions in docs/calibration.md.

Each in `PYTHON` takes the training inputs, y, new inputs and the levels, and returns quantiles of
shape (τ, rows). They need the `bench` extra. Those in peers.R need conda-forge's r-qgam,
r-quantreg and r-survival, with Rscript on the path or named by the variable RSCRIPT.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scoring import pinball

_MOST_TREES, _PATIENCE = 2000, 50
_LEAF_SIZES = (1, 3, 5, 10, 20, 40)


class FromR(NamedTuple):
    """The estimate and the ends of its 95% band, as (3, τ, rows), and R's own CPU `seconds`."""

    curves: np.ndarray
    seconds: float


def in_r(
    peer: str, formula: str, train: pd.DataFrame, new: pd.DataFrame, taus: Sequence[float]
) -> FromR:
    """Fit by one of the functions in peers.R."""
    if not (rscript := shutil.which(os.environ.get("RSCRIPT", "Rscript"))):
        raise SystemExit("This peer needs R. Put Rscript on the path, or name it in RSCRIPT.")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in ("train", "new", "out")]
        train.to_csv(files[0], index=False)
        new.to_csv(files[1], index=False)
        arguments = [Path(__file__).with_suffix(".R"), peer, formula, *files, *taus]
        subprocess.run([rscript, *map(str, arguments)], check=True)
        found = pd.read_csv(files[2])
    curves = found[["mean", "lower", "upper"]].to_numpy().T.reshape(3, len(taus), len(new))
    return FromR(curves, found["seconds"].iloc[0])


def _as_numbers(train: pd.DataFrame, new: pd.DataFrame) -> list[np.ndarray]:
    """Standardise the inputs, with an indicator for each level of a category but the first."""
    both = pd.get_dummies(pd.concat([train, new]), drop_first=True).to_numpy(dtype=float)
    own = both[: len(train)]
    varies = own.std(axis=0) > 0
    scaled = (both - own.mean(axis=0))[:, varies] / own.std(axis=0)[varies]
    return np.split(scaled, [len(train)])


def _as_categories(train: pd.DataFrame, new: pd.DataFrame) -> list[pd.DataFrame]:
    both = pd.concat([train, new])
    both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    return [both.iloc[: len(train)], both.iloc[len(train) :]]


def lightgbm(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, taus: np.ndarray) -> np.ndarray:
    """Boost trees on the pinball loss, for as many rounds as cross-validation chooses."""
    import lightgbm as lgb

    (x, new), curves = _as_categories(x, new), []
    for tau in taus:
        options = {"objective": "quantile", "alpha": tau, "learning_rate": 0.05, "verbose": -1}
        options |= {"num_leaves": 8, "min_data_in_leaf": 10, "seed": 0}
        stop = lgb.early_stopping(_PATIENCE, verbose=False)
        losses = lgb.cv(options, lgb.Dataset(x, y), _MOST_TREES, stratified=False, callbacks=[stop])
        rounds = len(losses["valid quantile-mean"])
        curves.append(lgb.train(options, lgb.Dataset(x, y), rounds).predict(new))
    return np.array(curves)


def forest(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, taus: np.ndarray) -> np.ndarray:
    """Grow a quantile regression forest, with the leaf size of the least loss out of bag."""
    from quantile_forest import RandomForestQuantileRegressor

    (inputs, at), found = _as_numbers(x, new), {}
    for size in _LEAF_SIZES:
        model = RandomForestQuantileRegressor(
            200, min_samples_leaf=size, max_samples_leaf=None, random_state=0
        ).fit(inputs, y)
        out_of_bag = model.predict(inputs, quantiles=list(taus), oob_score=True).T
        found[pinball(y - out_of_bag, taus).sum()] = model.predict(at, quantiles=list(taus)).T
    return found[min(found)]


def gpboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, taus: np.ndarray) -> np.ndarray:
    """Fit one Matérn-5/2 GP of all the inputs, with GPBoost's quantile likelihood."""
    from gpboost import GPModel

    (inputs, at), curves = _as_numbers(x, new), []
    for tau in taus:
        model = GPModel(
            gp_coords=inputs,
            cov_function="matern",
            cov_fct_shape=2.5,
            likelihood="quantile_regression",
            likelihood_additional_param=tau,
        )
        model.fit(y=(y - y.mean()) / y.std(), X=np.ones((len(y), 1)))
        ones = np.ones((len(at), 1))
        curves.append(model.predict(gp_coords_pred=at, X_pred=ones, predict_response=False)["mu"])
    return y.mean() + y.std() * np.array(curves)


def catboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, taus: np.ndarray) -> np.ndarray:
    """Boost all the levels at once, until the loss on a fifth of the rows stops falling."""
    from catboost import CatBoostRegressor

    held = np.random.default_rng(0).permutation(len(y)) % 5 == 0
    model = CatBoostRegressor(
        loss_function="MultiQuantile:alpha=" + ",".join(map(str, taus)),
        iterations=_MOST_TREES,
        early_stopping_rounds=_PATIENCE,
        cat_features=list(x.select_dtypes(exclude="number")),
        allow_writing_files=False,
        verbose=False,
    )
    return model.fit(x[~held], y[~held], eval_set=(x[held], y[held])).predict(new).T


def line(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, taus: np.ndarray) -> np.ndarray:
    """Fit statsmodels' linear quantile regression."""
    from statsmodels.api import QuantReg

    inputs, at = (np.column_stack([np.ones(len(part)), part]) for part in _as_numbers(x, new))
    return np.array([at @ QuantReg(y, inputs).fit(tau, max_iter=5000).params for tau in taus])


PYTHON: dict[str, Callable[..., np.ndarray]] = {
    peer.__name__: peer for peer in (lightgbm, forest, gpboost, catboost, line)
}
