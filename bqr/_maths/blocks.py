"""Block-diagonal matrices, with a block for each group, held as one stack.

Blocks of one weight are held more simply, as the vector of the diagonal. A `Pooled` is either.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bqr._maths.linalg import row_norms


@dataclass(frozen=True, eq=False)
class Layout:
    """The `places` of each block's weights among `size`. Short blocks are padded with `size`."""

    places: np.ndarray
    size: int

    @classmethod
    def of(cls, owners: np.ndarray) -> "Layout":
        """Lay out weights in their order, given the block of each."""
        sizes = np.bincount(owners, minlength=1)
        places = np.full((len(sizes), sizes.max()), len(owners))
        places[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(owners, kind="stable")
        return cls(places, len(owners))

    @classmethod
    def joined(cls, layouts: "list[Layout]") -> "Layout":
        """Lay out one set of weights after another, each block taking its share of every set."""
        *starts, size = np.cumsum([0, *(layout.size for layout in layouts)]).tolist()
        pairs = zip(layouts, starts, strict=True)
        places = [np.where(own.padding, size, own.places + start) for own, start in pairs]
        return cls(np.hstack(places), size)

    @property
    def width(self) -> int:
        """The number of weights in the widest block."""
        return self.places.shape[1]

    @cached_property
    def padding(self) -> np.ndarray:
        """Marks the places that hold no weight."""
        return self.places == self.size

    @cached_property
    def cells(self) -> np.ndarray:
        """Each weight's position in the flattened `places`."""
        return np.argsort(self.places, axis=None)[: self.size]

    def gather(self, matrix: np.ndarray) -> np.ndarray:
        """Stack the rows of a matrix by block."""
        if self._is_plain:
            return matrix.reshape(*self.places.shape, *matrix.shape[1:])
        stack = matrix.take(self.places, axis=0, mode="clip")
        if self.places.size > self.size:
            stack[self.padding] = 0
        return stack

    def scatter(self, stack: np.ndarray) -> np.ndarray:
        """Undo `gather`."""
        flat = stack.reshape(self.places.size, *stack.shape[2:])
        return flat if self._is_plain else flat.take(self.cells, axis=0)

    @cached_property
    def _is_plain(self) -> bool:
        return np.array_equal(self.places.ravel(), np.arange(self.size))


@dataclass(frozen=True, eq=False)
class Blocks:
    """A stack of `values`, and where its `rows` and `columns` lie in the whole matrix.

    The padding is tied to no weight. It has ones on its diagonal where a block must be inverted.
    """

    values: np.ndarray
    rows: Layout
    columns: Layout
    __array_ufunc__ = None

    @classmethod
    def of(cls, parts: list[np.ndarray], rows: Layout, columns: Layout) -> "Blocks":
        """Read the blocks of a matrix that has these parts along its diagonal."""
        values, top, left = np.zeros((*rows.places.shape, columns.width)), 0, 0
        for part in parts:
            i, j = np.nonzero(part)
            block, slot = np.divmod(rows.cells[top + i], rows.width)
            values[block, slot, columns.cells[left + j] % columns.width] = part[i, j]
            top, left = top + part.shape[0], left + part.shape[1]
        return cls(values, rows, columns)

    @classmethod
    def diagonal(cls, entries: np.ndarray | float, layout: Layout, padding: float = 0) -> "Blocks":
        """Return a diagonal matrix."""
        stack = layout.gather(np.broadcast_to(entries, layout.size)) + padding * layout.padding
        return cls(stack[:, :, None] * np.eye(layout.width), layout, layout)

    @property
    def size(self) -> int:
        """The number of rows, which is the size of a diagonal."""
        return self.rows.size

    @property
    def T(self) -> "Blocks":
        """The transpose."""
        return Blocks(self.values.mT, self.columns, self.rows)

    @cached_property
    def inverse(self) -> "Blocks":
        """The inverse."""
        return Blocks(np.linalg.inv(self.values), self.columns, self.rows)

    def holding(self, values: np.ndarray) -> "Blocks":
        """Return other values in the same places."""
        return replace(self, values=values)

    def write(self, matrix: np.ndarray) -> np.ndarray:
        """Put the blocks in their places in the whole matrix, and return it."""
        real = ~(self.rows.padding[:, :, None] | self.columns.padding[:, None])
        block, i, j = np.nonzero(real)
        matrix[self.rows.places[block, i], self.columns.places[block, j]] = self.values[real]
        return matrix

    def beside(self, columns: np.ndarray) -> np.ndarray:
        """Return some columns, and then the whole matrix under as many zeros as it takes."""
        (rows, width), above = columns.shape, len(columns) - self.size
        matrix = np.zeros((rows, width + self.columns.size))
        matrix[:, :width] = columns
        self.write(matrix[above:, width:])
        return matrix

    def __len__(self) -> int:
        return self.size

    def __add__(self, other: "Blocks") -> "Blocks":
        return self.holding(self.values + other.values)

    def __sub__(self, other: "Blocks") -> "Blocks":
        return self.holding(self.values - other.values)

    def __rmul__(self, factor: float) -> "Blocks":
        return self.holding(factor * self.values)

    def __matmul__(self, other: "Blocks") -> "Blocks":
        return Blocks(self.values @ other.values, self.rows, other.columns)


Pooled = Blocks | np.ndarray


def as_blocks(pooled: Pooled) -> Blocks:
    """Hold a diagonal as blocks of one weight."""
    if isinstance(pooled, Blocks):
        return pooled
    layout = Layout(np.arange(len(pooled))[:, None], len(pooled))
    return Blocks(pooled[:, None, None], layout, layout)


def times(pooled: Pooled | float, vectors: np.ndarray) -> np.ndarray:
    """Multiply a vector, or a matrix of column vectors."""
    if not isinstance(pooled, Blocks):
        return (pooled * vectors.T).T
    stack = pooled.columns.gather(vectors if vectors.ndim > 1 else vectors[:, None])
    is_narrow = pooled.columns.width == 1
    product = pooled.rows.scatter(pooled.values * stack if is_narrow else pooled.values @ stack)
    return product if vectors.ndim > 1 else product[:, 0]


def inverse(pooled: Pooled | float) -> Pooled:
    """Return the inverse."""
    return pooled.inverse if isinstance(pooled, Blocks) else np.reciprocal(pooled, dtype=float)


def variances(root: Pooled) -> np.ndarray:
    """Return the diagonal of root·rootᵀ."""
    return root.rows.scatter(row_norms(root.values)) if isinstance(root, Blocks) else root**2


def diagonal(pooled: Pooled) -> np.ndarray:
    """Return the diagonal."""
    if isinstance(pooled, Blocks):
        return pooled.rows.scatter(pooled.values.diagonal(0, 1, 2))
    return pooled
