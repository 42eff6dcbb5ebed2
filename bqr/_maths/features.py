"""The feature matrix X, stored densely or sparsely behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bqr._maths.gaussian import Gaussian, Gram, Sites
from bqr._maths.linalg import chunks, in_threads, row_norms

_NO_POOLED = np.empty(0)
_FEWEST_ROWS_A_FEATURE = 10


class Features(ABC):
    """The products with X that fitting and predicting need."""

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
        """Return Xᵀ·values."""

    @abstractmethod
    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""

    @abstractmethod
    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""

    def covering_rows(self, count: int) -> np.ndarray:
        """Pick about `count` rows at random, the same ones every time."""
        return np.unique(np.random.default_rng(0).integers(len(self), size=count))

    def sites(self, precision: np.ndarray, shift: np.ndarray) -> Sites:
        """Sum the rows' sites (λ, η)."""
        return Sites(self.gram(precision), self.collect(shift))


@dataclass(frozen=True)
class DenseFeatures(Features):
    """X as a plain array. It has no pooled part."""

    matrix: np.ndarray

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray | slice) -> "DenseFeatures":
        """Select rows."""
        return DenseFeatures(self.matrix[rows])

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights."""
        return self.matrix @ weights

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return Xᵀ·values."""
        return values @ self.matrix

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        weighted = self.matrix * np.sqrt(precision)[:, None]
        return Gram(weighted.T @ weighted, _NO_POOLED)

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        return row_norms(self.matrix @ weights.root)

    def covering_rows(self, count: int) -> np.ndarray:
        """Also pick the rows of columns that are nearly all zero, such as a small level's."""
        rows = super().covering_rows(count)
        rare = np.count_nonzero(self.matrix[rows], axis=0) < _FEWEST_ROWS_A_FEATURE
        return np.union1d(rows, np.flatnonzero(self.matrix[:, rare].any(axis=1)))


@dataclass(frozen=True)
class SparseFeatures(Features):
    """X = S·M, where S has the same few entries in each row and M mixes the dense weights.

    For a spline, S holds the four B-splines that are not zero at a row, and M turns values at the
    knots into B-spline coefficients. A pooled part is the last entry of each row, with value 1.
    """

    columns: np.ndarray
    values: np.ndarray
    mixing: np.ndarray
    size: int

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray | slice) -> "SparseFeatures":
        """Select rows."""
        return SparseFeatures(self.columns[rows], self.values[rows], self.mixing, self.size)

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights."""
        return self._matrix @ self._mix(self.mixing, weights)

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return Xᵀ·values."""
        return self._mix(self.mixing.T, self._matrix.T @ values)

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        p = len(self.mixing)

        def block(rows: slice) -> sparse.csr_array:
            part = self.take(rows)._local(np.sqrt(precision[rows]))
            return part.T @ part

        total = sparse.csc_array((self.size, self.size))
        for product in in_threads(block, chunks(len(self), self.values.shape[1])):
            total += product
        columns, pooled = total[:, :p].toarray(), total.diagonal()[p:]
        return Gram(self._mix(self.mixing.T, columns) @ self.mixing, pooled)

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        root = np.ascontiguousarray(self._mix(self.mixing, weights.root))
        variance = np.empty(len(self))

        def fill(rows: slice) -> None:
            variance[rows] = row_norms(self.take(rows)._local() @ root)

        list(in_threads(fill, chunks(len(self), root.shape[1])))
        if weights.pooled_sd.size:
            variance += (
                self.values[:, -1] * weights.pooled_sd[self.columns[:, -1] - len(self.mixing)]
            ) ** 2
        return variance

    def covering_rows(self, count: int) -> np.ndarray:
        """Also pick the rows of rare features, such as a small level, that chance would miss."""
        rows = super().covering_rows(count)
        seen = np.bincount(self.columns[rows].ravel(), minlength=self.size)
        rare = seen < _FEWEST_ROWS_A_FEATURE
        if not rare.any():
            return rows
        return np.union1d(rows, np.flatnonzero(rare[self.columns].any(axis=1)))

    def to_dense(self) -> np.ndarray:
        """Return X as an array."""
        matrix = np.zeros((len(self), self.size))
        matrix[np.arange(len(self))[:, None], self.columns] = self.values
        p = len(self.mixing)
        matrix[:, :p] = matrix[:, :p] @ self.mixing
        return matrix

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return self._local()

    def _local(self, row_factor: np.ndarray | None = None) -> sparse.csr_array:
        rows, width = self.values.shape
        values = self.values if row_factor is None else self.values * row_factor[:, None]
        starts = np.arange(0, rows * width + 1, width, dtype=self.columns.dtype)
        return sparse.csr_array((values.ravel(), self.columns.ravel(), starts), (rows, self.size))

    @staticmethod
    def _mix(mixing: np.ndarray, weights: np.ndarray) -> np.ndarray:
        p = len(mixing)
        return np.concatenate([mixing @ weights[:p], weights[p:]])
