"""Linear algebra on tensors whose shapes are known: on one matrix, or on a stack of them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph


def times(matrix: Any, vector: Any) -> Any:
    """Multiply a matrix and a vector."""
    if matrix.ndim == 2 and vector.ndim == 1:
        return pt.dot(matrix, vector)
    return (matrix * vector[..., None, :]).sum(axis=-1)


def around(symmetric: Any, root: Any) -> Any:
    """Return rootᵀ·symmetric·root."""
    if root.type.shape[-1] == 1:
        return root * symmetric * root
    product = pt.dot if root.ndim == 2 else pt.matmul
    return product(root.mT, product(symmetric, root))


def cholesky(matrix: Any) -> Any:
    """Return the lower factor. It is NaN if there is none, which a sampler rejects."""
    if matrix.type.shape[-1] == 1:
        return pt.sqrt(matrix)
    return pt.specify_shape(_subgraph(pt.linalg.cholesky, matrix.type)(matrix), matrix.type.shape)


def solve(triangle: Any, vector: Any, lower: bool) -> Any:
    """Return triangle⁻¹·vector."""
    if triangle.type.shape[-1] == 1:
        return vector / triangle[..., 0]
    solver = _subgraph(_solve_lower if lower else _solve_upper, triangle.type, vector.type)
    return pt.specify_shape(solver(triangle, vector), triangle.type.shape[:-1])


def _solve_lower(triangle: Any, vector: Any) -> Any:
    return pt.linalg.solve_triangular(triangle, vector, lower=True, b_ndim=1)


def _solve_upper(triangle: Any, vector: Any) -> Any:
    return pt.linalg.solve_triangular(triangle, vector, lower=False, b_ndim=1)


@lru_cache(maxsize=32)
def _subgraph(function: Callable[..., Any], *types: Any) -> OpFromGraph:
    """Make a subgraph of a function.

    To differentiate a factorisation, PyTensor infers the shapes of the whole graph around it, and
    `pm.sample` does that once for each hyperparameter. In a subgraph it takes no time. Equal calls
    share one subgraph, so that PyTensor can merge them.
    """
    inputs = [kind() for kind in types]
    return OpFromGraph(inputs, [function(*inputs)])


def split_last(x: Any, *shape: int) -> Any:
    """Reshape the last axis."""
    return x.reshape((*shape_of(x)[:-1], *shape))


def join_last(x: Any) -> Any:
    """Make one axis of the last two."""
    *others, rows, columns = shape_of(x)
    return x.reshape((*others, rows * columns))


def shape_of(x: Any) -> tuple[Any, ...]:
    """Return a tensor's shape, as numbers where they are known."""
    return tuple(x.shape[axis] if n is None else n for axis, n in enumerate(x.type.shape))
