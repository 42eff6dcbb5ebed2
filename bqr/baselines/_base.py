"""What the baselines share: checks on data, scaling and the score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils.validation import check_is_fitted, validate_data

from bqr._lazy import refuse_lazy
from bqr._maths.pinball import check_weights, merge_rows


@dataclass(frozen=True)
class Scaling:
    """The map v ↦ (v − centre)/scale."""

    centre: Any
    scale: Any

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.scale

    def undo(self, values: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * values


class Baseline(RegressorMixin, BaseEstimator):
    """A minimiser of the pinball loss that works on standardised data."""

    _levels: np.ndarray

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return D² = 1 − pinball loss / that of the best constant, averaged over quantiles.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs.
        y : array_like, shape (rows,)
            Observed values.
        sample_weight : array_like, shape (rows,), optional
            Frequency weights.

        Returns
        -------
        float
            1 for a perfect fit, and 0 for one that is no better than a constant.
        """
        refuse_lazy(type(self).__name__, y, sample_weight)
        curves = self.predict(X).reshape(-1, len(self._levels)).T
        scores = [
            d2_pinball_score(y, curve, alpha=tau, sample_weight=sample_weight)
            for tau, curve in zip(self._levels, curves, strict=True)
        ]
        return float(np.mean(scores))

    def _standardise(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Learn the scaling, and return scaled inputs, scaled responses and weights."""
        refuse_lazy(type(self).__name__, X, y, sample_weight)
        inputs, response = validate_data(self, X, y, dtype=float, y_numeric=True)
        rows = np.column_stack([inputs, response.astype(float)])
        counts = check_weights(
            np.ones(len(rows)) if sample_weight is None else sample_weight, len(rows)
        )
        # Merging equal rows makes a weight of 2 the same problem as a repeated row, in any order.
        rows, weights = merge_rows(rows, counts)
        inputs, response = rows[:, :-1], rows[:, -1]

        mean = np.average(inputs, axis=0, weights=weights)
        sd = np.sqrt(np.average((inputs - mean) ** 2, axis=0, weights=weights))
        # An infinite scale removes a constant input, about which the data say nothing.
        self._x_scaling = Scaling(mean, np.where(np.ptp(inputs, axis=0) > 0, sd, np.inf))
        self._y_scaling = _robust_scaling(response, weights)
        return self._x_scaling.apply(inputs), self._y_scaling.apply(response), weights

    def _check_inputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        refuse_lazy(type(self).__name__, X)
        return validate_data(self, X, dtype=float, reset=False)


def _robust_scaling(y: np.ndarray, weights: np.ndarray) -> Scaling:
    """Use medians, since a gross outlier would inflate the sd and flatten the other rows."""
    centre = np.quantile(y, 0.5, weights=weights, method="inverted_cdf")
    off = y != centre
    if not off.any():
        return Scaling(centre, 1.0)
    distance = np.abs(y - centre)[off]
    return Scaling(centre, np.quantile(distance, 0.68, weights=weights[off], method="inverted_cdf"))
