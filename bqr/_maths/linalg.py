"""Linear algebra and blocks of rows. LAPACK is called directly, since checks cost more here."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from scipy.linalg import blas, lapack

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")
_MOST_THREADS = 4
_ALIASED = 1e-14
_TRIANGULAR = 80
"""From this many rows, it pays to skip the zeros of a triangular matrix."""


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the lower-triangular L with L Lᵀ = matrix."""
    lower, failed = lapack.dpotrf(matrix, lower=1, clean=1)
    if failed:
        raise np.linalg.LinAlgError(
            "A covariance matrix is not positive definite, so the fit cannot go on. Look for "
            "extreme values in the data, or for terms that repeat each other."
        )
    return lower


def invert_lower(lower: np.ndarray) -> np.ndarray:
    """Invert a Cholesky factor."""
    return lapack.dtrtri(lower, lower=1)[0]


def stacked_invert_lower(lower: np.ndarray) -> np.ndarray:
    """Invert each Cholesky factor in a stack, by substitution in all of them at once."""
    inverse = np.zeros(lower.shape)
    for i in range(lower.shape[1]):
        inverse[:, i, i] = 1 / lower[:, i, i]
        if i:
            earlier = np.einsum("gk,gkj->gj", lower[:, i, :i], inverse[:, :i, :i])
            inverse[:, i, :i] = earlier * -inverse[:, i, i, None]
    return inverse


def solve_lower(lower: np.ndarray, right: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    """Solve a lower-triangular system, or its transpose."""
    return lapack.dtrtrs(lower, right, lower=1, trans=transposed)[0]


def times_lower(lower: np.ndarray, right: np.ndarray, *, transposed: bool = False) -> np.ndarray:
    """Multiply by a lower-triangular matrix, or its transpose."""
    if len(lower) < _TRIANGULAR:
        return (lower.T if transposed else lower) @ right
    return blas.dtrmm(1.0, lower.T, right.T, side=1, trans_a=transposed).T


def sandwiched(symmetric: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Return Lᵀ·symmetric·L, of which only the lower triangle may be filled."""
    if len(lower) < _TRIANGULAR:
        return lower.T @ symmetric @ lower
    return lapack.dsygst(symmetric.T, lower, itype=2, lower=1)[0]


def generalised_inverse(gram: np.ndarray, below: float = np.inf) -> np.ndarray:
    """Invert XᵀX along the eigenvectors of its correlation matrix whose eigenvalues are `below`.

    A direction that no row tells from zero, within rounding, is given the eigenvalue 1. It may
    be a stack of matrices.
    """
    sd = np.sqrt(gram.diagonal(0, -2, -1))
    sd[sd == 0] = sd.max()
    values, vectors = np.linalg.eigh(gram / (sd[..., None] * sd[..., None, :]))
    values[values <= _ALIASED * values[..., -1:]] = 1
    root = vectors * np.sqrt(np.maximum(1 / values - 1 / below, 0))[..., None, :] / sd[..., None]
    return root @ root.mT


def with_eigenvalues(axes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix with these eigenvectors and eigenvalues, or a stack of them."""
    return axes * values[..., None, :] @ axes.mT


def solve_positive(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve a positive-definite system."""
    return lapack.dpotrs(cholesky(matrix), right, lower=1)[0]


def block_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    """Do what SciPy's `block_diag` does, without the checks that take ten times as long."""
    matrix, row, column = np.zeros(tuple(np.sum([block.shape for block in blocks], axis=0))), 0, 0
    for block in blocks:
        matrix[row : (row := row + len(block)), column : (column := column + block.shape[1])] = (
            block
        )
    return matrix


def row_norms(matrix: np.ndarray) -> np.ndarray:
    """Return the squared length of each row."""
    return np.einsum("...j,...j->...", matrix, matrix)


def chunks(rows: int, width: int, cells: int = 2**18) -> Iterator[slice]:
    """Split rows so that a rows × width temporary stays in the processor's cache."""
    step = max(cells // max(width, 1), 64)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def in_threads(work: Callable[[_Part], _Result], parts: Iterable[_Part]) -> Iterator[_Result]:
    """Map over blocks of rows, in order. SciPy's sparse products release the GIL."""
    parts = list(parts)
    if len(parts) < 2 * _MOST_THREADS:
        yield from map(work, parts)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        yield from pool.map(work, parts)


def thin(values: np.ndarray, most: int) -> np.ndarray:
    """Keep at most `most` evenly spaced rows."""
    return values[:: -(-len(values) // most)]


def pivoted_cholesky(
    diagonal: np.ndarray, column: Callable[[int], np.ndarray], rank: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Factor a covariance C ≈ R Rᵀ greedily, reading only the columns that it picks.

    Unlike a plain Cholesky factorisation, this cannot fail on a singular matrix. Returns the
    picked columns and R.
    """
    left = diagonal.copy()
    factor = np.empty((min(rank, len(left)), len(left)))
    pivots: list[int] = []
    for k in range(len(factor)):
        # Single precision, so that rounding noise does not break the ties of a regular grid.
        pivot = int(np.argmax(left.astype(np.float32)))
        if left[pivot] <= tolerance:
            break
        factor[k] = (column(pivot) - factor[:k, pivot] @ factor[:k]) / np.sqrt(left[pivot])
        left -= factor[k] ** 2
        pivots.append(pivot)
    return np.array(pivots, dtype=int), factor[: len(pivots)].T
