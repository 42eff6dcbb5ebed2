"""The model as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from bqr._data.expressions import quote
from bqr._data.reading import FEWEST_ROWS
from bqr._errors import unknown, warn
from bqr._lazy import refuse_lazy
from bqr._maths.pinball import check_levels, check_weights, merge_rows
from bqr._model import Model
from bqr._terms.gp_binding import MOST_LENGTHSCALES
from bqr._terms.kernels import KERNELS
from bqr._terms.terms import is_constant

_ON_DASK = "Use bqr.Model, which takes a Dask DataFrame, or call .compute() first."


class GPQuantileRegressor(RegressorMixin, BaseEstimator):
    """One Gaussian process over all the columns of X, for a quantile of y.

    X needs no scaling, and a constant column is left out. Rows are taken as independent and y as
    exact: for clusters, series, survey weights or censoring, use `bqr.Model`.

    Parameters
    ----------
    quantile : float or sequence of float, default 0.5
        The level τ. With a sequence, `predict` gives a column for each, in the order given.
    kernel : {"matern52", "matern32", "matern12", "rbf"}, default "matern52"
        The kernel.
    shared : bool or "auto", default "auto"
        Whether the standardised columns share one lengthscale. ``"auto"`` gives each its own,
        up to 20 columns.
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
        columns, or ``x0``, ``x1``, … if X has none. Its rows are sorted, with repeats merged.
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
        kernel: str = "matern52",
        shared: bool | str = "auto",
        calibrate: bool = True,
        method: str = "collapsed_vb",
        random_state: Any = None,
    ) -> None:
        self.quantile = quantile
        self.kernel = kernel
        self.shared = shared
        self.calibrate = calibrate
        self.method = method
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the posterior.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Numbers, with none missing.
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
        inputs, response = validate_data(
            self, X, y, dtype=float, y_numeric=True, ensure_min_samples=2
        )
        counts = _frequencies(sample_weight, len(inputs))
        # In one canonical order, weighted and repeated rows agree even in their rounding.
        rows, counts = merge_rows(np.column_stack([inputs, response.astype(float)]), counts)
        names = list(getattr(self, "feature_names_in_", []))
        if not all(names) or len(set(names)) < inputs.shape[1]:
            names = [f"x{j}" for j in range(inputs.shape[1])]
        ranges = zip(names, rows.min(axis=0), rows.max(axis=0), strict=False)
        positions = {name: j for j, (name, *ends) in enumerate(ranges) if not is_constant(*ends)}
        given = getattr(y, "name", None)
        label = given if isinstance(given, str) and given else "y"
        while label in names:
            label += "_"

        model = Model(
            f"{quote(label)} ~ {self._term(list(positions))}",
            {name: rows[:, j] for name, j in (positions | {label: -1}).items()},
            levels,
            calibrate=self.calibrate,
            weights=counts,
        )
        seed = int(check_random_state(self.random_state).randint(2**31))
        self.fit_ = model.fit(self.method, random_seed=seed, progressbar=False)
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
        inputs = validate_data(self, X, dtype=float, reset=False)
        # With no input left, a column that the formula ignores still gives the number of rows.
        positions = self._positions or {"row": 0}
        table = self.fit_.predict({name: inputs[:, j] for name, j in positions.items()})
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

    def _term(self, names: list[str]) -> str:
        if self.kernel not in list(KERNELS):
            raise unknown("kernel", self.kernel, KERNELS)
        if self.shared not in (True, False, "auto"):
            raise unknown("value of shared", self.shared, [True, False, "auto"])
        if not names:
            return "1"
        parts = [quote(name) for name in names]
        if self.kernel != "matern52":
            parts.append(f"kernel='{self.kernel}'")
        if len(names) > MOST_LENGTHSCALES if self.shared == "auto" else self.shared:
            parts.append("shared=True")
        return f"gp({', '.join(parts)})"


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
