"""The model as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bqr._data.columns import MOST_COLUMNS
from bqr._data.expressions import quote
from bqr._data.reading import FEWEST_ROWS
from bqr._data.tables import as_table
from bqr._errors import unknown, warn
from bqr._lazy import refuse_lazy
from bqr._maths.pinball import check_levels, check_weights, merge_rows
from bqr._model import Model
from bqr._terms.factors import is_constant
from bqr._terms.gp_binding import MOST_LENGTHSCALES
from bqr._terms.kernels import KERNELS

_ON_DASK = "Use bqr.Model, which takes a Dask DataFrame, or call .compute() first."
_NUMBERS: dict[str, Any] = {"dtype": float, "ensure_all_finite": "allow-nan"}


class GPQuantileRegressor(RegressorMixin, BaseEstimator):
    """Gaussian-process regression on the columns of X, for a quantile of y.

    X needs no scaling or encoding. It may have gaps, and a DataFrame may have categories, text and
    dates. A constant column is left out. Rows are taken as independent and y as exact: for
    clusters, series, survey weights or censoring, use `bqr.Model`.

    Parameters
    ----------
    quantile : float or sequence of float, default 0.5
        The level τ. With a sequence, `predict` gives a column for each, in the order given.
    search : bool or "auto", default "auto"
        True finds a curve for each column and their interactions, as the formula ``y ~ .`` does.
        False fits one GP over all the columns, which must be numbers. ``"auto"`` searches, unless
        `kernel` or `shared` is set, or X is one column of numbers or has over 1,000.
    kernel : {"matern52", "matern32", "matern12", "rbf"}, default "matern52"
        The kernel of the one GP.
    shared : bool or "auto", default "auto"
        Whether the standardised columns share one lengthscale. ``"auto"`` gives each its own,
        up to 20 columns.
    bounds, discrete, link
        As in `bqr.Model`. A y with two values is taken as a rounded measurement.
    calibrate : bool, default True
        As in `bqr.Model`.
    method : str, default "collapsed_vb"
        As in `bqr.Model.fit`.
    random_state : int or numpy.random.RandomState, optional
        Makes a sampler repeatable. The predictions of VB do not depend on it.

    Attributes
    ----------
    fit_ : bqr.Fit
        The posterior, with its bands, summary and plots. Its inputs have the names of X's
        columns, or ``x0``, ``x1``, … if X has none. Rows of numbers are sorted and merged.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : numpy.ndarray
        The names of X's columns, if they are strings.

    Examples
    --------
    >>> import bqr
    >>> data = bqr.datasets.load("mcycle")
    >>> upper = bqr.GPQuantileRegressor(quantile=0.9).fit(data[["times"]], data["accel"])
    >>> upper.predict(data[["times"]]).shape
    (133,)
    """

    def __init__(
        self,
        quantile: ArrayLike = 0.5,
        *,
        search: bool | str = "auto",
        kernel: str = "matern52",
        shared: bool | str = "auto",
        bounds: str | tuple[float, float] = "auto",
        discrete: str | bool = "auto",
        link: str | None = None,
        calibrate: bool = True,
        method: str = "collapsed_vb",
        random_state: Any = None,
    ) -> None:
        self.quantile = quantile
        self.search = search
        self.kernel = kernel
        self.shared = shared
        self.bounds = bounds
        self.discrete = discrete
        self.link = link
        self.calibrate = calibrate
        self.method = method
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the posterior.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs, with NaN or None for a gap.
        y : array_like, shape (rows,)
            Observed values.
        sample_weight : array_like, shape (rows,), optional
            Frequency weights: 2 is a row seen twice, and 0 leaves it out. Weights that add up to
            less than 5 cannot be frequencies, and are scaled to a mean of 1, with a warning.

        Returns
        -------
        GPQuantileRegressor
            This estimator, fitted.
        """
        refuse_lazy(type(self).__name__, X, y, sample_weight, remedy=_ON_DASK)
        levels = check_levels(self.quantile)
        table, response, counts = self._training_rows(X, y, sample_weight)
        names = list(getattr(self, "feature_names_in_", []))
        if not all(names) or len(set(names)) < table.shape[1]:
            names = [f"x{j}" for j in range(table.shape[1])]
        positions = {name: j for j, name in enumerate(names) if _varies(table.iloc[:, j])}
        given = getattr(y, "name", None)
        label = given if isinstance(given, str) and given else "y"
        while label in names:
            label += "_"

        columns = {name: table.iloc[:, j] for name, j in positions.items()}
        is_binary = self.discrete == "auto" and len(np.unique(response[counts > 0])) == 2
        model = Model(
            f"{quote(label)} ~ {self._terms(columns)}",
            pd.DataFrame(columns | {label: response}),
            levels,
            calibrate=self.calibrate,
            weights=counts,
            bounds=self.bounds,
            discrete=False if is_binary else self.discrete,
            link=self.link,
            missing="keep",
        )
        seed = int(check_random_state(self.random_state).randint(2**31))
        self.fit_ = model.fit(self.method, random_seed=seed, progressbar=False)
        self._is_numeric = not _has_other_kinds(X)
        self._positions, self._levels = positions, levels.reshape(np.shape(self.quantile))
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the quantile, by the posterior mean of its curve.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs.
        return_std : bool, default False
            Whether also to return the posterior sd of the curve. It is not the spread of y.

        Returns
        -------
        numpy.ndarray, or a pair of them
            Of shape (rows,), or (rows, quantiles) if `quantile` is a sequence.
        """
        check_is_fitted(self, "fit_")
        refuse_lazy(type(self).__name__, X, remedy=_ON_DASK)
        if self._is_numeric:
            inputs = pd.DataFrame(validate_data(self, X, reset=False, **_NUMBERS))
        else:
            validate_data(self, X, reset=False, skip_check_array=True)
            inputs = as_table(X) if hasattr(X, "columns") else pd.DataFrame(X).infer_objects()
        # With no input left, a column that the formula ignores still gives the number of rows.
        positions = self._positions or {"row": 0}
        table = self.fit_.predict({name: inputs.iloc[:, j].array for name, j in positions.items()})
        blocks = np.searchsorted(np.sort(self._levels, axis=None), self._levels)
        mean, sd = (
            table[name].to_numpy().reshape(-1, len(inputs)).take(blocks, axis=0).T
            for name in ("mean", "sd")
        )
        return (mean, sd) if return_std else mean

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions by the D² of the pinball loss.

        Parameters
        ----------
        X, y, sample_weight : array_like
            As in `fit`.

        Returns
        -------
        float
            The share of the best constant's loss that the fit removes, averaged over quantiles.
        """
        refuse_lazy(type(self).__name__, y, sample_weight, remedy=_ON_DASK)
        pairs = zip(np.atleast_2d(self.predict(X).T), self._levels.flat, strict=True)
        each = [d2_pinball_score(y, f, sample_weight=sample_weight, alpha=tau) for f, tau in pairs]
        return float(np.mean(each))

    def _training_rows(
        self, X: Any, y: Any, sample_weight: ArrayLike | None
    ) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """Check the data, and return the inputs, the response and the weights."""
        if _has_other_kinds(X):
            validate_data(self, X, y, skip_check_array=True)
            response = column_or_1d(check_array(y, dtype=float, ensure_2d=False), warn=True)
            check_consistent_length(X, response)
            counts = _frequencies(sample_weight, len(response))
            table = as_table(X)[counts > 0].reset_index(drop=True)
            return table, response[counts > 0], counts[counts > 0]
        inputs, response = validate_data(
            self, X, y, y_numeric=True, ensure_min_samples=2, **_NUMBERS
        )
        counts = _frequencies(sample_weight, len(inputs))
        # In one canonical order, weighted and repeated rows agree even in their rounding. Gaps are
        # merged as infinities, since no NaN equals another.
        rows = np.column_stack([np.where(np.isnan(inputs), np.inf, inputs), response.astype(float)])
        rows, counts = merge_rows(rows, counts)
        return pd.DataFrame(np.where(np.isinf(rows), np.nan, rows)[:, :-1]), rows[:, -1], counts

    def _terms(self, columns: dict[str, pd.Series]) -> str:
        if self.kernel not in list(KERNELS):
            raise unknown("kernel", self.kernel, KERNELS)
        for name in ("shared", "search"):
            if getattr(self, name) not in (True, False, "auto"):
                raise unknown(f"value of {name}", getattr(self, name), [True, False, "auto"])
        names, is_set = list(columns), (self.kernel, self.shared) != ("matern52", "auto")
        if is_set and self.search is True:
            raise ValueError(
                "kernel= and shared= describe the single GP that search=False fits. Leave them "
                "out, or pass search=False."
            )
        if not names:
            return "1"
        is_one_number = len(names) == 1 and not _has_other_kinds(columns[names[0]].to_frame())
        suits_search = not (is_set or is_one_number or len(names) > MOST_COLUMNS)
        if suits_search if self.search == "auto" else self.search:
            return "."
        parts = [quote(name) for name in names]
        if self.kernel != "matern52":
            parts.append(f"kernel='{self.kernel}'")
        if len(names) > MOST_LENGTHSCALES if self.shared == "auto" else self.shared:
            parts.append("shared=True")
        return f"gp({', '.join(parts)})"


def _has_other_kinds(X: Any) -> bool:
    """Say whether X is a table with a column of categories, text or times."""
    if not hasattr(X, "columns"):
        return False
    return any(dtype.kind not in "biufc" for dtype in as_table(X).infer_objects().dtypes)


def _varies(values: pd.Series) -> bool:
    if values.dtype.kind != "f":
        return values.nunique(dropna=False) > 1
    seen = values.dropna()
    return not seen.empty and not is_constant(seen.min(), seen.max())


def _frequencies(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    counts = np.ones(rows) if sample_weight is None else check_weights(sample_weight, rows)
    total, used = float(counts.sum()), int(np.count_nonzero(counts))
    if total >= min(FEWEST_ROWS - 1e-9, used):
        return counts
    warn(
        f"sample_weight adds up to {total:g}, too little for counts of rows, so it is read as "
        f"relative and scaled to a mean of 1. Scale it yourself to silence this warning."
    )
    return counts / total * used
