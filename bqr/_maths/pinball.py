"""Quantile levels, the pinball loss and the asymmetric Laplace density."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bqr._lazy import refuse_lazy


def check_levels(quantiles: ArrayLike) -> np.ndarray:
    """Return quantile levels as a vector, in the order given."""
    try:
        levels = np.atleast_1d(np.asarray(quantiles, dtype=float))
    except (TypeError, ValueError):
        raise TypeError(
            f"Quantiles must be a number or a list of numbers, such as [0.1, 0.9]; "
            f"got {quantiles!r}."
        ) from None
    if levels.ndim != 1 or not levels.size:
        raise ValueError("Give at least one quantile, in a flat list such as [0.1, 0.5, 0.9].")
    for level in levels:
        if not 0 < level < 1:
            hint = f" For {level:g}%, write {level / 100:g}." if 1 < level < 100 else ""
            raise ValueError(f"Quantiles must lie strictly between 0 and 1; got {level:g}.{hint}")
    return levels


def ascending_levels(quantiles: ArrayLike) -> np.ndarray:
    """Return quantile levels in ascending order, refusing repeats."""
    levels = np.sort(check_levels(quantiles))
    repeated = levels[1:][np.diff(levels) < 1e-12]
    if repeated.size:
        raise ValueError(f"The quantile {repeated[0]:g} is listed twice. List each one once.")
    return levels


def pinball(residual: Any, tau: Any) -> Any:
    """ρ(r) = r(τ − [r < 0]), for NumPy and PyTensor arrays alike."""
    return residual * (tau - (residual < 0))


def laplace_log_density(residual: np.ndarray, sigma: Any, tau: Any) -> np.ndarray:
    """Return log p(y | f, σ) = log(τ(1−τ)/σ) − ρ(y − f)/σ."""
    return np.log(tau * (1 - tau) / sigma) - pinball(residual, tau) / sigma


def pinball_loss(
    y: ArrayLike, predicted: ArrayLike, quantile: ArrayLike, *, weights: ArrayLike | None = None
) -> Any:
    """Average the pinball loss ρ(r) = r(τ − [r < 0]) of the residuals r = y − predicted.

    Parameters
    ----------
    y : array_like, shape (rows,)
        Observed values.
    predicted : array_like, shape (rows,) or (rows, quantiles)
        Predicted quantiles. A single number stands for every row.
    quantile : float or sequence of float
        The level τ of each column of `predicted`.
    weights : array_like, shape (rows,), optional
        Frequency weights.

    Returns
    -------
    float or numpy.ndarray
        The mean loss, one for each level when `quantile` is a sequence. Lower is better.

    Examples
    --------
    >>> from bqr import pinball_loss
    >>> pinball_loss([1.0, 3.0], [2.0, 2.0], 0.75)
    0.5
    """
    refuse_lazy("pinball_loss", y, predicted, weights, remedy="Call .compute() on it.")
    levels = check_levels(quantile)
    observed, curves = np.asarray(y, dtype=float), np.asarray(predicted, dtype=float)
    if observed.ndim != 1 or not observed.size:
        raise ValueError(f"y must be a vector with at least one value; got shape {observed.shape}.")
    if curves.ndim == 0:
        curves = np.full(observed.shape, curves)
    columns = curves[:, None] if curves.ndim == 1 else curves
    if columns.shape != (len(observed), len(levels)):
        raise ValueError(
            f"predicted needs a row for each y and a column for each quantile, "
            f"{(len(observed), len(levels))}; got shape {curves.shape}."
        )
    counts = None if weights is None else check_weights(weights, len(observed))
    loss = np.average(pinball(observed[:, None] - columns, levels), axis=0, weights=counts)
    return loss if np.ndim(quantile) else float(loss[0])


def merge_rows(rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of positive weight, sorted, and the total weight of each."""
    distinct, merged = np.unique(rows[counts > 0], axis=0, return_inverse=True)
    return distinct, np.bincount(merged.ravel(), counts[counts > 0])


def check_weights(weights: ArrayLike, rows: int, *, is_part: bool = False) -> np.ndarray:
    """Return frequency weights as finite, non-negative numbers. A part of them may all be zero."""
    try:
        counts = np.array(weights, dtype=float)
    except (TypeError, ValueError):
        raise TypeError("Weights must be numbers, one for each row.") from None
    if counts.shape != (rows,):
        raise ValueError(f"Expected {rows} weights, one for each row; got shape {counts.shape}.")
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError(
            "Weights must be finite and not negative. Give a row the weight 0 to leave it out."
        )
    if not (is_part or counts.any()):
        raise ValueError("Every weight is zero, so no rows are left. Give some a positive weight.")
    return counts
