"""Linear quantile regression, solved exactly as a linear program."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linprog

from bqr._maths.pinball import check_levels
from bqr.baselines._base import Baseline


class LinearQuantileRegressor(Baseline):
    """The line or plane with the least pinball loss, with no penalty.

    Parameters
    ----------
    quantile : float, default 0.5
        The level τ. At 0.5 the fit is least absolute deviations.

    Attributes
    ----------
    coef_ : numpy.ndarray, shape (inputs,)
        The slopes, in the data's units.
    intercept_ : float
        The quantile where every input is 0.

    Examples
    --------
    >>> from bqr.baselines import LinearQuantileRegressor
    >>> line = LinearQuantileRegressor().fit([[0], [1], [2], [3], [4]], [1, 3, 50, 7, 9])
    >>> line.coef_.round(6)
    array([2.])
    """

    def __init__(self, quantile: float = 0.5) -> None:
        self.quantile = quantile

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Minimise Σ wᵢ ρ(yᵢ − β₀ − xᵢᵀβ).

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs.
        y : array_like, shape (rows,)
            Observed values.
        sample_weight : array_like, shape (rows,), optional
            The frequency weights w.

        Returns
        -------
        LinearQuantileRegressor
            This estimator, fitted.
        """
        self._levels = check_levels(self.quantile)
        if np.ndim(self.quantile):
            raise TypeError(
                f"quantile is one number; got {self.quantile!r}. Fit one line for each."
            )
        inputs, response, weights = self._standardise(X, y, sample_weight)
        design = np.column_stack([np.ones(len(inputs)), inputs])
        # The dual has one constraint for each coefficient, where the primal has one for each row:
        # maximise yᵀa subject to Xᵀa = 0 and (τ − 1)wᵢ ≤ aᵢ ≤ τwᵢ. Its multipliers are β.
        dual = linprog(
            -response,
            A_eq=design.T,
            b_eq=np.zeros(design.shape[1]),
            bounds=np.outer(weights / weights.mean(), self._levels + np.array([-1, 0])),
            method="highs-ipm",
            options={"presolve": False},  # It takes quadratic time on rows with tied inputs.
        )
        if not dual.success:
            raise ValueError(f"The linear program failed: {dual.message} Look for extreme values.")
        beta = -dual.eqlin.marginals
        self.coef_ = self._y_scaling.scale * beta[1:] / self._x_scaling.scale
        self.intercept_ = float(self._y_scaling.undo(beta[0]) - self._x_scaling.centre @ self.coef_)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the quantile.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs.

        Returns
        -------
        numpy.ndarray, shape (rows,)
            The quantile of y at each row.
        """
        return self._check_inputs(X) @ self.coef_ + self.intercept_
