"""The covariance matrices from which a prior is built.

Each reads its hyperparameters from the start of a vector θ of logarithms, in standardised units.
`derivatives` has one matrix for each of them.
"""

import math
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bqr._maths.precision import unstack
from bqr._terms.kernels import JITTER, KERNELS, distance


class Scaled(NamedTuple):
    """a²·shape, where θ has log a."""

    shape: np.ndarray

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the covariance."""
        return np.exp(2 * theta[0]) * self.shape

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return ∂K/∂log a = 2K."""
        return 2 * math.exp(2 * theta[0]) * self.shape[None]


class Stationary(NamedTuple):
    """a²·k(r), where θ has log a and then the log lengthscales."""

    kernel: str
    squared_gaps: np.ndarray

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the covariance."""
        return self._at(self._distances(theta), theta)

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return ∂K/∂log a = 2K, then each ∂K/∂log ℓ = a²·(−k′(r)/r)·gap²/ℓ²."""
        r = self._distances(theta)
        slopes = np.empty((1 + len(self.squared_gaps), *r.shape))
        slopes[0] = 2 * self._at(r, theta)
        np.multiply(self.squared_gaps, KERNELS[self.kernel].decay(r), out=slopes[1:])
        slopes[1:] *= np.exp(2 * (theta[0] - theta[1 : len(slopes), None, None]))
        return slopes

    def _distances(self, theta: np.ndarray) -> np.ndarray:
        rates = np.exp(-2 * theta[1 : 1 + len(self.squared_gaps)])
        return distance(np.einsum("d,dij->ij", rates, self.squared_gaps))

    def _at(self, r: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return np.exp(2 * theta[0]) * (KERNELS[self.kernel].value(r) + _jitter(len(r)))


class Correlated(NamedTuple):
    """The covariance of `size` numbers, where θ has their log sds, then a log odds for each pair.

    The odds are (1 + r)/(1 − r), for the correlation r of a pair given the numbers before both.
    Any such odds give a covariance.
    """

    size: int

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the covariance, by way of its Cholesky factor."""
        root = np.diag(np.exp(theta[: self.size]))
        for entry, (j, i) in enumerate(combinations(range(self.size), 2), self.size):
            root[i, j] = root[i, i] * np.tanh(theta[entry] / 2)
            root[i, i] /= np.cosh(theta[entry] / 2)
        return root @ root.T * (1 + JITTER * np.eye(self.size))

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return the derivative in each entry of θ, by complex steps, which lose no precision."""
        steps = 1e-30j * np.eye(self.size * (self.size + 1) // 2)
        return np.array([self.matrix(theta[: len(step)] + step).imag for step in steps]) * 1e30


class Repeated(NamedTuple):
    """I ⊗ part, for independent groups whose weights lie among the dense ones."""

    part: "Component"
    groups: int

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the covariance."""
        return self._repeat(self.part.matrix(theta))

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return the derivative in each of the part's hyperparameters."""
        return np.array([self._repeat(one) for one in self.part.derivatives(theta)])

    def _repeat(self, matrix: np.ndarray) -> np.ndarray:
        return unstack(np.broadcast_to(matrix, (self.groups, *matrix.shape)))


Component = Scaled | Stationary | Correlated | Repeated


@lru_cache(maxsize=8)
def _jitter(size: int) -> np.ndarray:
    return JITTER * np.eye(size)
