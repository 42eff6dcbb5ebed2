"""The feature matrix X of some rows, and the products with it that fitting and predicting need."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import chunks, row_norms, times_lower
from bqr._maths.precision import Precision, flatten

Matrix = Any
"""A NumPy array or a SciPy sparse array."""

_NO_GROUPS, _NO_VALUES = np.empty(0, dtype=np.int32), np.empty((0, 0))
_VALUES_A_CHUNK = 2**20
_DENSE_SHARE, _WIDE = 0.15, 80
"""BLAS beats a sparse product from this share of entries, and symmetry pays from this width."""


@dataclass(frozen=True)
class Features:
    """X, with its columns in the order of the weights: the dense ones, and then each group's.

    The dense columns are `matrix`·`mixing`. For a spline, the first holds the four B-splines that
    are not zero at a row, and the second turns values at the knots into B-spline coefficients.
    Row i has the values `local[i]` in the block of its group `groups[i]`, and zeros in the others.
    """

    matrix: Matrix
    mixing: Matrix | None = None
    groups: np.ndarray = field(default_factory=_NO_GROUPS.view)
    local: np.ndarray = field(default_factory=_NO_VALUES.view)
    group_count: int = 0

    def __len__(self) -> int:
        return self.matrix.shape[0]

    @property
    def dense_size(self) -> int:
        """The number of columns before the groups'."""
        return (self.matrix if self.mixing is None else self.mixing).shape[1]

    @property
    def size(self) -> int:
        """The number of columns."""
        return self.dense_size + self.group_count * self.local.shape[1]

    def take(self, rows: np.ndarray | slice) -> "Features":
        """Select rows."""
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self
        if not self.group_count:
            return Features(self.matrix[rows], self.mixing)
        return replace(
            self, matrix=self.matrix[rows], groups=self.groups[rows], local=self.local[rows]
        )

    def multiplied_out(self) -> "Features":
        """Return the same features with no `mixing`, as sums of squares need them."""
        if self.mixing is None:
            return self
        return replace(self, matrix=_product(self.matrix, self.mixing), mixing=None)

    def transformed(self, dense: Matrix, blocks: np.ndarray) -> "Features":
        """Return X·T, where T has a `dense` part and `blocks` of shape (G, b, new b)."""
        matrix = _product(self.matrix, dense if self.mixing is None else self.mixing @ dense)
        if not blocks.size:
            return Features(matrix)
        return replace(self, matrix=matrix, mixing=None, local=self.by_group @ flatten(blocks))

    def among_named_groups(self) -> "tuple[Features, np.ndarray]":
        """Leave out the blocks of the groups that have no row here. Also returns those kept."""
        if not self.group_count:
            return self, _NO_GROUPS
        named, codes = np.unique(self.groups, return_inverse=True)
        return replace(self, groups=codes, group_count=len(named)), named

    @cached_property
    def by_group(self) -> sparse.csr_array:
        """The columns of the groups' weights."""
        rows, width = self.local.shape
        columns = self.groups[:, None] * width + np.arange(width, dtype=self.groups.dtype)
        starts = np.arange(0, rows * width + 1, width, dtype=columns.dtype)
        shape = rows, self.group_count * width
        return sparse.csr_array((self.local.ravel(), columns.ravel(), starts), shape)

    def weighted_by_group(self, weights: np.ndarray) -> sparse.csr_array:
        """Return `by_group` with each row multiplied by a weight."""
        plain, values = self.by_group, (self.local * weights[:, None]).ravel()
        return sparse.csr_array((values, plain.indices, plain.indptr), plain.shape)

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights, for a vector or a matrix of column vectors."""
        dense = weights[: self.dense_size]
        values = self.matrix @ (dense if self.mixing is None else self.mixing @ dense)
        if self.group_count:
            values += self.by_group @ weights[self.dense_size :]
        return values

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return Xᵀ·values, for a vector or a matrix of column vectors."""
        dense = self._transposed @ values
        dense = dense if self.mixing is None else self.mixing.T @ dense
        return np.concatenate([dense, self.by_group.T @ values]) if self.group_count else dense

    def gram(self, weights: np.ndarray) -> Precision:
        """Return Xᵀ·diag(weights)·X."""
        total = Precision.zeros(self.dense_size, self.group_count, self.local.shape[1])
        for rows in self._chunks():
            part, (dense, cross, blocks) = self.take(rows).multiplied_out(), total
            dense += weighted_gram(part.matrix, weights[rows])
            if self.group_count:
                by_group = part.weighted_by_group(weights[rows]).T
                cross += as_array(by_group @ part.matrix).reshape(cross.shape)
                blocks += (by_group @ part.local).reshape(blocks.shape)
        return total

    def sites(self, precision: np.ndarray, shift: np.ndarray) -> Sites:
        """Sum the rows' sites exp(shift·f − precision·f²/2), where f = X u."""
        return Sites(self.gram(precision), self.collect(shift))

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        root = weights.root if self.mixing is None else self.mixing @ weights.root
        variance, moved = np.empty(len(self)), weights.cross.shape[2]
        for rows in self._chunks(root.shape[1]):
            part = self.take(rows)
            slopes, variance[rows] = _product(part.matrix, root), 0.0
            if self.group_count:
                slopes[:, :moved] += part.by_group @ flatten(weights.cross)
                variance[rows] = row_norms(part.by_group @ flatten(weights.own))
            variance[rows] += row_norms(slopes)
        return variance

    def to_dense(self) -> np.ndarray:
        """Return X as an array."""
        dense = as_array(self.multiplied_out().matrix)
        return np.hstack([dense, self.by_group.toarray()]) if self.group_count else dense

    @cached_property
    def _transposed(self) -> Matrix:
        return self.matrix.T

    def _chunks(self, width: int = 0) -> list[slice]:
        # Each chunk makes an array for all the groups, so it should have as many rows.
        width = width or self.dense_size
        return list(chunks(len(self), width, max(_VALUES_A_CHUNK, self.group_count * width)))


def as_array(matrix: Matrix) -> np.ndarray:
    """Return a dense or sparse matrix as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def row_products(a: np.ndarray, b: Matrix) -> np.ndarray:
    """Return the inner product of each row of `a` with that of `b`."""
    return np.einsum("ij,ij->i", a, b) if isinstance(b, np.ndarray) else (b * a).sum(axis=1)


def weighted_gram(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return Xᵀ·diag(weights)·X. NumPy computes only half of a product of the form AᵀA."""
    if not isinstance(matrix, np.ndarray) or matrix.shape[1] < _WIDE:
        return as_array(matrix.T @ (matrix * weights[:, None]))
    scaled = matrix * np.sqrt(np.abs(weights))[:, None]
    negative = scaled[weights < 0]
    return scaled.T @ scaled - 2 * (negative.T @ negative)


def quadratic_forms(matrix: Matrix, symmetric: np.ndarray) -> np.ndarray:
    """Return xᵀ·symmetric·x for each row x, for which one triangle is enough."""
    if not isinstance(matrix, np.ndarray) or matrix.shape[1] < _WIDE:
        return row_products(matrix @ symmetric, matrix)
    lower = np.tril(symmetric) + np.tril(symmetric, -1)
    return row_products(times_lower(lower, matrix.T).T, matrix)


def _product(matrix: Matrix, other: Matrix) -> Matrix:
    """Multiply, by way of arrays if a sparse `matrix` is too full to gain by being so."""
    is_full = sparse.issparse(matrix) and matrix.nnz > _DENSE_SHARE * np.prod(matrix.shape)
    if is_full and isinstance(other, np.ndarray) and other.shape[1] >= _WIDE:
        return matrix.toarray() @ other
    return matrix @ other
