"""A neural network with one output for each quantile."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.utils import check_random_state, check_scalar

from bqr._errors import ConvergenceWarning, warn
from bqr._maths.pinball import ascending_levels
from bqr.baselines._base import Baseline
from bqr.baselines._layers import forward, initial_layers, train

# A point this close to a curve, in standardised units, counts as lying on it.
_ON_CURVE = 0.02
_SHARE_TOLERANCE = 0.05


class QuantileMLP(Baseline):
    """A network of sigmoid units, trained by Adam on the pinball loss summed over quantiles.

    It scales its own data. Training uses PyTensor; prediction uses only NumPy and SciPy.

    Parameters
    ----------
    quantiles : float or sequence of float, default (0.05, 0.5, 0.95)
        The levels τ.
    hidden_layer_sizes : sequence of int, default (32, 32)
        The number of units in each hidden layer.
    epochs : int, default 200
        The number of steps, each on all the rows.
    learning_rate : float, default 0.1
        Adam's rate. It falls linearly towards zero over the second half of the epochs.
    random_state : int or numpy.random.RandomState, optional
        Seeds the starting weights.

    Attributes
    ----------
    quantiles_ : numpy.ndarray
        The levels in ascending order, which is the order of the predicted columns.
    loss_curve_ : numpy.ndarray, shape (epochs,)
        The pinball loss at the start of each epoch, summed over quantiles and averaged over rows,
        in the units of y.
    """

    def __init__(
        self,
        quantiles: float | Sequence[float] | np.ndarray = (0.05, 0.5, 0.95),
        *,
        hidden_layer_sizes: Sequence[int] = (32, 32),
        epochs: int = 200,
        learning_rate: float = 0.1,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.quantiles = quantiles
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the network, and warn if its curves do not split the data at their levels.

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
        QuantileMLP
            This estimator, fitted.
        """
        levels = ascending_levels(self.quantiles)
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        for size in hidden:
            check_scalar(size, "hidden_layer_sizes", Integral, min_val=1)
        check_scalar(self.epochs, "epochs", Integral, min_val=1)
        if not 0 < check_scalar(self.learning_rate, "learning_rate", Real) < np.inf:
            raise ValueError(
                f"learning_rate must be positive and finite; got {self.learning_rate}."
            )
        inputs, response, weights = self._standardise(X, y, sample_weight)

        sizes = [inputs.shape[1], *hidden, len(levels)]
        start = initial_layers(sizes, check_random_state(self.random_state))
        # The loss has corners, so at a constant rate the curves would never settle.
        rates = self.learning_rate * np.minimum(1, np.linspace(2, 0, self.epochs, endpoint=False))
        self._layers, losses = train(start, inputs, response, weights, levels, rates)
        self.quantiles_ = self._levels = levels
        self.loss_curve_ = losses * self._y_scaling.scale
        self._check_shares(response[:, None] - forward(self._layers, inputs, expit), weights)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the quantiles, sorted within each row so that they never cross.

        Parameters
        ----------
        X : array_like, shape (rows, inputs)
            Inputs.

        Returns
        -------
        numpy.ndarray, shape (rows, quantiles)
            Columns in ascending τ. If `quantiles` is one bare number, the shape is (rows,).
        """
        inputs = self._check_inputs(X)
        outputs = forward(self._layers, self._x_scaling.apply(inputs), expit)
        curves = self._y_scaling.undo(np.sort(outputs, axis=1))
        return curves if np.ndim(self.quantiles) else curves[:, 0]

    def _check_shares(self, residual: np.ndarray, weights: np.ndarray) -> None:
        """At any minimum, P(y < f) ≤ τ ≤ P(y ≤ f), because each output has a free bias."""
        below = np.average(residual < -_ON_CURVE, axis=0, weights=weights)
        above = np.average(residual > _ON_CURVE, axis=0, weights=weights)
        miss = np.maximum(below - self._levels, above - (1 - self._levels))
        if miss.max() > _SHARE_TOLERANCE or not np.isfinite(residual).all():
            worst = miss.argmax()
            warn(
                f"The network has not converged: {below[worst]:.0%} of the rows lie below its "
                f"curve for τ = {self._levels[worst]:g}. Raise epochs or lower learning_rate.",
                ConvergenceWarning,
            )
