"""The feature matrix X, stored densely or sparsely behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bqr._maths.gaussian import Gaussian, Gram, Sites
from bqr._maths.linalg import chunks, in_threads, row_norms

_NO_POOLED = np.empty(0)
_MOST_PAIRS, _SMALL_PRODUCT = 6_000_000, 2_000_000
_WIDE = 30
"""From this many columns, a symmetric product repays the square roots that it needs."""


class Features(ABC):
    """The products with X that fitting and predicting need. `size` is its number of columns."""

    size: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: np.ndarray | slice) -> "Features":
        """Select rows."""

    @abstractmethod
    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights, for a vector or a matrix of column vectors."""

    @abstractmethod
    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return values·X, for a vector or a matrix of row vectors."""

    @abstractmethod
    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""

    @abstractmethod
    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""

    def sites(self, precision: np.ndarray, shift: np.ndarray) -> Sites:
        """Sum the rows' sites (λ, η)."""
        return Sites(self.gram(precision), self.collect(shift))


@dataclass(frozen=True)
class DenseFeatures(Features):
    """X as a plain array. It has no pooled part."""

    matrix: np.ndarray

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of columns."""
        return self.matrix.shape[1]

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray | slice) -> "DenseFeatures":
        """Select rows."""
        return DenseFeatures(self.matrix[rows])

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights."""
        return self.matrix @ weights

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return values·X, for a vector or a matrix of row vectors."""
        return values @ self.matrix

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        if self.size < _WIDE or precision.min(initial=0) < 0:
            return Gram((self.matrix.T * precision) @ self.matrix, _NO_POOLED)
        weighted = self.matrix * np.sqrt(precision)[:, None]
        return Gram(weighted.T @ weighted, _NO_POOLED)

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        return row_norms(self.matrix @ weights.root)


@dataclass(frozen=True)
class SparseFeatures(Features):
    """X = S·M, where S has the same few entries in each row and M mixes the dense weights.

    For a spline, S holds the four B-splines that are not zero at a row, and M turns values at the
    knots into B-spline coefficients. A pooled part is the last entry of each row, with value 1.
    `sparse_mixing` is M again, if it is so large and empty that this multiplies faster.
    """

    columns: np.ndarray
    values: np.ndarray
    mixing: np.ndarray
    size: int
    sparse_mixing: sparse.csr_array | None = None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray | slice) -> "SparseFeatures":
        """Select rows."""
        return replace(self, columns=self.columns[rows], values=self.values[rows])

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights."""
        return self._matrix @ self._mix(self._mixer, weights)

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return values·X."""
        return self._mix(self._mixer.T, self._transposed @ values.T).T

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        p = len(self.mixing)
        if self._small is not None:
            return self._small.gram(precision)
        if self._pairs is not None:
            half = (self._pairs[1] @ precision).reshape(p, p)
            return Gram(self._mixer.T @ (half + half.T) @ self._mixer, _NO_POOLED)

        def block(rows: slice) -> sparse.csr_array:
            part = self.take(rows)
            return part._local().T @ part._local(precision[rows])

        total = sparse.csc_array((self.size, self.size))
        for product in in_threads(block, chunks(len(self), self.values.shape[1])):
            total += product
        columns, pooled = total[:, :p].toarray(), total.diagonal()[p:]
        return Gram(self._mix(self._mixer.T, columns) @ self._mixer, pooled)

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        if self._small is not None:
            return self._small.variance(weights)
        root = np.ascontiguousarray(self._mix(self._mixer, weights.root))
        if self._pairs is not None:
            return np.maximum(2 * (self._pairs[0] @ (root @ root.T).ravel()), 0)
        variance = np.empty(len(self))

        def fill(rows: slice) -> None:
            variance[rows] = row_norms(self.take(rows)._local() @ root)

        list(in_threads(fill, chunks(len(self), root.shape[1])))
        if weights.pooled_sd.size:
            variance += (
                self.values[:, -1] * weights.pooled_sd[self.columns[:, -1] - len(self.mixing)]
            ) ** 2
        return variance

    def to_dense(self) -> np.ndarray:
        """Return X as an array."""
        cells = self.columns + self.size * np.arange(len(self))[:, None]
        sums = np.bincount(cells.ravel(), self.values.ravel(), len(self) * self.size)
        matrix = sums.reshape(-1, self.size).astype(float, copy=False)
        p = len(self.mixing)
        matrix[:, :p] = matrix[:, :p] @ self._mixer
        return matrix

    @property
    def _mixer(self) -> np.ndarray | sparse.csr_array:
        return self.mixing if self.sparse_mixing is None else self.sparse_mixing

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return self._local()

    @cached_property
    def _small(self) -> DenseFeatures | None:
        """X as an array, if it is so small that building a sparse matrix would take longer."""
        is_small = self.size == len(self.mixing) and len(self) * self.size**2 <= _SMALL_PRODUCT
        return DenseFeatures(self.to_dense()) if is_small else None

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self._matrix.T

    @cached_property
    def _pairs(self) -> tuple[sparse.csr_array, sparse.csc_array] | None:
        """Each row's products of two entries of S, with squares halved, if they are few enough.

        A Gram matrix, or the rows' variances, is then one product of this or its transpose.
        """
        (rows, width), p = self.values.shape, len(self.mixing)
        if self.size > p or rows * width**2 > _MOST_PAIRS or p * p > rows * width**2:
            return None
        a, b = np.triu_indices(width)
        values = self.values[:, a] * self.values[:, b] * np.where(a == b, 0.5, 1)
        cells = self.columns[:, a] * p + self.columns[:, b]
        starts = np.arange(0, cells.size + 1, len(a), dtype=cells.dtype)
        pairs = sparse.csr_array((values.ravel(), cells.ravel(), starts), (rows, p * p))
        return pairs, pairs.T

    def _local(self, row_factor: np.ndarray | None = None) -> sparse.csr_array:
        rows, width = self.values.shape
        values = self.values if row_factor is None else self.values * row_factor[:, None]
        starts = np.arange(0, rows * width + 1, width, dtype=self.columns.dtype)
        return sparse.csr_array((values.ravel(), self.columns.ravel(), starts), (rows, self.size))

    @staticmethod
    def _mix(mixing: np.ndarray | sparse.sparray, weights: np.ndarray) -> np.ndarray:
        p = mixing.shape[0]
        return np.concatenate([mixing @ weights[:p], weights[p:]])
