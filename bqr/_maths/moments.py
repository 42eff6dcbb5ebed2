"""The Gaussian that has the moments of some draws."""

import numpy as np

from bqr._maths.gaussian import Gaussian

_RIDGE = 1e-6
"""A share of each sd. It keeps the roots invertible if weights are aliased, or draws are few."""


def gaussian_of_draws(draws: np.ndarray, shape: tuple[int, int, int]) -> Gaussian:
    """Match the rows of `draws`, whose `shape` counts the dense weights, the groups and a block.

    Each group's weights are regressed on the dense ones, and what is left is the group's own.
    """
    (p, groups, block), mean = shape, draws.mean(axis=0)
    centred = (draws - mean) / np.sqrt(len(draws) - 1)
    ridge = _RIDGE * np.linalg.norm(centred, axis=0) + 1e-100
    normals, upper = np.linalg.qr(np.vstack([centred[:, :p], np.diag(ridge[:p])]))
    if not groups * block:
        return Gaussian(mean, upper.T)
    normals = normals[: len(draws)]
    cross = centred[:, p:].T @ normals
    left = (centred[:, p:].T - cross @ normals.T).reshape(groups, block, -1)
    own = left @ left.mT + ridge[p:].reshape(groups, block, 1) ** 2 * np.eye(block)
    return Gaussian(mean, upper.T, cross.reshape(groups, block, p), np.linalg.cholesky(own))
