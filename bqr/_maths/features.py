"""The feature matrix X, stored densely or sparsely behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from bqr._maths.blocks import Blocks, Layout, Pooled, times
from bqr._maths.gaussian import Gaussian, Gram, Sites
from bqr._maths.linalg import chunks, in_threads, row_norms

_NO_POOLED = np.empty(0)
_MOST_PAIRS, _SMALL_PRODUCT = 6_000_000, 2_000_000
_CROWDED = 14
_FEW_VECTORS = 3
"""SciPy multiplies so few more quickly one by one."""
_WIDE = 30
"""From this many columns, a symmetric product repays the square roots that it needs."""


def _times(matrix: sparse.csr_array | sparse.csc_array, vectors: np.ndarray) -> np.ndarray:
    if vectors.ndim == 2 and 0 < vectors.shape[1] <= _FEW_VECTORS:
        return np.array([matrix @ vector for vector in vectors.T]).T
    return matrix @ vectors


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
    def binned(self, binner: sparse.csc_array) -> np.ndarray:
        """Return binner·X, for a sparse matrix that adds up rows."""

    @abstractmethod
    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""

    @abstractmethod
    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""

    @property
    def named(self) -> "tuple[Features, np.ndarray | None]":
        """X without the pooled weights that no row reads, and the places of the rest if any go."""
        return self, None

    def grams(self, precisions: np.ndarray) -> list[Gram]:
        """Return XᵀΛX for each row of `precisions`."""
        return list(map(self.gram, precisions))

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

    def binned(self, binner: sparse.csc_array) -> np.ndarray:
        """Return binner·X."""
        return binner @ self.matrix

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        if self.size < _WIDE:
            return Gram((self.matrix.T * precision) @ self.matrix, _NO_POOLED)
        weighted, below = self.matrix * np.sqrt(np.abs(precision))[:, None], precision < 0
        if not below.any():
            return Gram(weighted.T @ weighted, _NO_POOLED)
        plus, minus = weighted[~below], weighted[below]
        return Gram(plus.T @ plus - minus.T @ minus, _NO_POOLED)

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        return row_norms(self.matrix @ weights.root)


@dataclass(frozen=True)
class SparseFeatures(Features):
    """X = S·M, where S has the same few entries in each row and M mixes the dense weights.

    For a spline, S holds the four B-splines that are not zero at a row, and M turns values at the
    knots into B-spline coefficients. A pooled part has the last entries of each row. It is one
    entry, or else wide blocks that have a `pooled_mixing`.
    `sparse_mixing` is M again, if it is so large and empty that this multiplies faster.
    """

    columns: np.ndarray
    values: np.ndarray
    mixing: np.ndarray
    size: int
    sparse_mixing: sparse.csr_array | None = None
    pooled_mixing: Blocks | None = None

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray | slice) -> "SparseFeatures":
        """Select rows. All of them keep the products that are cached."""
        if isinstance(rows, slice) and rows == slice(None):
            return self
        return replace(self, columns=self.columns[rows], values=self.values[rows])

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return X·weights."""
        return _times(self._matrix, self._mixed(weights))

    def collect(self, values: np.ndarray) -> np.ndarray:
        """Return values·X."""
        return self._mixed(self._transposed @ values.T, transposed=True).T

    def binned(self, binner: sparse.csc_array) -> np.ndarray:
        """Return binner·X."""
        return self._mixed((binner.tocsr() @ self._matrix).toarray().T, transposed=True).T

    def gram(self, precision: np.ndarray) -> Gram:
        """Return XᵀΛX."""
        return self.grams(precision[None])[0]

    def grams(self, precisions: np.ndarray) -> list[Gram]:
        """Return XᵀΛX for each row of `precisions`."""
        if self._small is not None:
            return self._small.grams(precisions)
        if self._has_few_pairs:
            return list(map(self._gram_of, _times(self._pairs[1], precisions.T).T))

        def block(rows: slice) -> np.ndarray:
            part = self.take(rows)
            if not self._is_crowded:
                return part._pairs[1] @ precisions[:, rows].T
            halves = [np.tril(gram.columns) for gram in part._filled().grams(precisions[:, rows])]
            for half in halves:
                np.einsum("ii->i", half)[:] /= 2
            return np.reshape(halves, (len(halves), -1)).T

        sums = reduce(np.add, in_threads(block, self._chunks()))
        return [self._gram_of(np.ascontiguousarray(own)) for own in sums.T]

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return the variance of each row of X u."""
        if self._small is not None:
            return self._small.variance(weights)
        (rows, width), p, own = self.values.shape, len(self.mixing), weights.pooled_sd
        if len(weights.root) < self.size or (not weights.root.size and not isinstance(own, Blocks)):
            tied = weights._replace(pooled_sd=_NO_POOLED)
            variance = (
                self.up_to(len(tied.root)).variance(tied) if tied.root.size else np.zeros(rows)
            )
            return variance + self._own_variance(own)
        root = np.ascontiguousarray(self._mixed(weights.root))
        if isinstance(own, Blocks) or (rows * width**2 > self.size * p and self._has_few_pairs):
            cells = self._covariance_cells(root, own)
            parts = [self] if self._has_few_pairs else map(self.take, self._chunks())
            return np.maximum(2 * np.concatenate([part._pairs[0] @ cells for part in parts]), 0)
        variance = np.empty(rows)

        def fill(rows: slice) -> None:
            part = self.take(rows)
            variance[rows] = row_norms(
                (part._filled().matrix if self._is_crowded else part._matrix) @ root
            )

        list(in_threads(fill, chunks(rows, root.shape[1])))
        return variance + self._own_variance(own)

    @cached_property
    def named(self) -> "tuple[Features, np.ndarray | None]":  # type: ignore[override]
        """X without the pooled weights that no row reads, and the places of the rest if any go."""
        p = len(self.mixing)
        if self.size == p or self.pooled_mixing is not None:
            return self, None
        groups, codes = np.unique(self.columns[:, -1], return_inverse=True)
        columns = self.columns.copy()
        columns[:, -1] = p + codes
        return replace(self, columns=columns, size=p + len(groups)), np.append(np.arange(p), groups)

    def up_to(self, size: int) -> "SparseFeatures":
        """Leave out the pooled heights from this weight on."""
        if size == len(self.mixing):
            columns, values = (np.ascontiguousarray(a[:, :-1]) for a in (self.columns, self.values))
            return replace(self, columns=columns, values=values, size=size)
        kept = self.columns < size
        return replace(
            self, columns=np.minimum(self.columns, size - 1), values=self.values * kept, size=size
        )

    def to_dense(self) -> np.ndarray:
        """Return X as an array."""
        cells = self.columns + self.size * np.arange(len(self))[:, None]
        sums = np.bincount(cells.ravel(), self.values.ravel(), len(self) * self.size)
        matrix = sums.reshape(-1, self.size).astype(float, copy=False)
        if self.size == len(self.mixing):
            return matrix @ self._mixer
        return self._mixed(matrix.T, transposed=True).T

    @property
    def _mixer(self) -> np.ndarray | sparse.csr_array:
        return self.mixing if self.sparse_mixing is None else self.sparse_mixing

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        rows, width = self.values.shape
        starts = np.arange(0, rows * width + 1, width, dtype=self.columns.dtype)
        entries = self.values.ravel(), self.columns.ravel(), starts
        return sparse.csr_array(entries, (rows, self.size))

    @cached_property
    def _small(self) -> DenseFeatures | None:
        """X as an array, if it is so small that building a sparse matrix would take longer."""
        is_small = self.size == len(self.mixing) and len(self) * self.size**2 <= _SMALL_PRODUCT
        return DenseFeatures(self.to_dense()) if is_small else None

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self._matrix.T

    @cached_property
    def _layout(self) -> Layout:
        if self.pooled_mixing is not None:
            return self.pooled_mixing.rows
        groups = self.size - len(self.mixing)
        return Layout(np.arange(groups)[:, None], groups)

    @property
    def _cell_count(self) -> int:
        """The cells of a Gram matrix or a covariance: its dense columns, and then its blocks."""
        return self.size * len(self.mixing) + self._layout.places.size * self._layout.width

    @property
    def _has_few_pairs(self) -> bool:
        return self.values.size * self.values.shape[1] <= _MOST_PAIRS

    @cached_property
    def _pairs(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        """Each row's products of two entries of S, with squares halved.

        A Gram matrix, or the rows' variances, is then one product of this or its transpose.
        """
        (rows, width), p = self.values.shape, len(self.mixing)
        i, j = np.tril_indices(width)
        values = self.values.take(i, axis=1) * self.values.take(j, axis=1)
        values *= np.where(i == j, 0.5, 1)
        first, second = self.columns.take(i, axis=1), self.columns.take(j, axis=1)
        if self.size == p:
            cells = first * p + second
        else:
            # The cell of columns i ≥ j is starts[i, whether j is pooled] + offsets[j].
            layout, starts = self._layout, np.zeros((self.size, 2), dtype=int)
            starts[:, 0] = p * np.arange(self.size)
            starts[p:, 1] = p * self.size + layout.cells * layout.width
            offsets = np.concatenate([np.arange(p), layout.cells % layout.width])
            cells = starts.take(2 * first + (second >= p)) + offsets[second]
        ends = np.arange(0, cells.size + 1, len(i), dtype=cells.dtype)
        pairs = sparse.csr_array((values.ravel(), cells.ravel(), ends), (rows, self._cell_count))
        return pairs, pairs.T

    def _own_variance(self, sd: np.ndarray) -> np.ndarray | float:
        if not sd.size:
            return 0.0
        return (self.values[:, -1] * sd[self.columns[:, -1] - len(self.mixing)]) ** 2

    def _gram_of(self, sums: np.ndarray) -> Gram:
        """Turn each cell's sum of products into a Gram matrix of the weights."""
        p = len(self.mixing)
        columns, own = sums[: self.size * p].reshape(-1, p), sums[self.size * p :]
        columns[:p] += columns[:p].T.copy()
        pooled: Pooled = 2 * own
        if (mixing := self.pooled_mixing) is not None:
            half = own.reshape(mixing.values.shape)
            pooled = mixing.T @ mixing.holding(half + half.mT) @ mixing
        return Gram(self._mixed(columns, transposed=True) @ self._mixer, pooled)

    def _covariance_cells(self, root: np.ndarray, own: Pooled) -> np.ndarray:
        """Return the covariance of the coefficients of S, given their root but for `own`."""
        p = len(self.mixing)
        columns = (root @ root[:p].T).ravel()
        if self.size == p:
            return columns
        if (mixing := self.pooled_mixing) is None:
            assert not isinstance(own, Blocks)
            return np.append(columns, row_norms(root[p:]) + (own**2 if own.size else 0))
        stack = mixing.rows.gather(root[p:])
        if isinstance(own, Blocks):
            stack = np.concatenate([stack, (mixing @ own).values], axis=2)
        return np.append(columns, stack @ stack.mT)

    @property
    def _is_crowded(self) -> bool:
        """Whether S has so many entries that dense products are the quicker."""
        width = self.values.shape[1]
        return self.size == len(self.mixing) and width > 20 and self.size < _CROWDED * width

    def _filled(self) -> DenseFeatures:
        return DenseFeatures(self._matrix.toarray())

    def _chunks(self) -> Iterator[slice]:
        if self._is_crowded:
            return chunks(len(self), self.size, _MOST_PAIRS)
        return chunks(len(self), self.values.shape[1] ** 2, _MOST_PAIRS // 4)

    def _mixed(self, weights: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Multiply by M, or its transpose."""
        p, blocks = len(self.mixing), self.pooled_mixing
        dense, pooled = (self._mixer.T if transposed else self._mixer) @ weights[:p], weights[p:]
        if blocks is not None:
            pooled = times(blocks.T if transposed else blocks, pooled)
        return np.concatenate([dense, pooled]) if self.size > p else dense
