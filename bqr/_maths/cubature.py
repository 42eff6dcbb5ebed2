"""The mean of a function of each row's curves, which are jointly normal, by sigma points.

A rule is a set of equally weighted points z with mean zero and covariance I. With a row's
covariance V = LLᵀ, the mean of ℓ is taken over the points m + Lz. Arrays have the rows last.
"""

import numpy as np

_SIGNS = np.array([[1, 1, 1], [-1, 1, -1], [1, -1, -1], [-1, -1, 1]])
_SIZES = np.sqrt([[49 / 21, 5 / 3, 0], [25 / 21, 0, 3], [9 / 21, 0, 1], [1 / 21, 7 / 3, 0]])

GRID = (_SIZES[:, None] * _SIGNS).reshape(-1, 3).T
"""Sixteen points for the median, the log scale and the skew.

The median has eight evenly spaced values. Where rows are few for each weight, a noise law could
grow a ripple that lines up with fewer or less evenly spaced ones. Each value is paired with both
signs of one other curve, at sizes that give z₁²z₂² and z₁²z₃² the mean 1. A rule whose odd mixed
moments are not zero would make the mean depend on a small sd, and not on its square.
"""
AXES = np.stack([np.eye(3), -np.eye(3)], axis=2).reshape(3, -1) * 3**0.5
"""Six points on the axes. Both rules are exact for cubics, and list opposite points in pairs."""


def row_cholesky(covariance: np.ndarray) -> np.ndarray:
    """Return each row's L, for covariances of shape (curves, curves, rows)."""
    lower = np.zeros(covariance.shape)
    for j in range(len(covariance)):
        column = covariance[j:, j] - (lower[j:, :j] * lower[j, :j]).sum(axis=1)
        # Rounding can take a little more than all of a variance.
        column[0] = np.maximum(column[0], 1e-12 * covariance[j, j])
        lower[j:, j] = column / np.sqrt(column[0])
    return lower


def sigma_points(mean: np.ndarray, lower: np.ndarray, rule: np.ndarray) -> np.ndarray:
    """Return m + Lz, with shape (curves, points, rows)."""
    return mean[:, None] + rule.T @ lower


def curvature(scores: np.ndarray, lower: np.ndarray, rule: np.ndarray) -> np.ndarray:
    """Return −2·∂⟨ℓ⟩/∂V for each row, from the gradients of ℓ at the `sigma_points`.

    For an exact mean this is ⟨−∇²ℓ⟩, by Price's theorem. Here it is the exact slope of the rule's
    own mean, so that the optimiser's gradient is that of its objective. With G = ∂⟨ℓ⟩/∂L = ⟨∇ℓ zᵀ⟩,
    it is −L⁻ᵀ S L⁻¹, where the symmetric S has the lower triangle of LᵀG (Murray 2016).
    """
    by_root = rule / -rule.shape[1] @ scores
    inner, inverse = np.einsum("kin,kjn->ijn", lower, by_root), np.zeros(lower.shape)
    for i in range(len(lower)):
        inner[:i, i] = inner[i, :i]
        inverse[i, i] = 1 / lower[i, i]
        inverse[i, :i] = (lower[i, :i, None] * inverse[:i, :i]).sum(axis=0) * -inverse[i, i]
    return np.einsum("kin,kjn->ijn", inverse, np.einsum("ikn,kjn->ijn", inner, inverse))
