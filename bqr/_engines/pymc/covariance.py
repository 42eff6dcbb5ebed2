"""The prior's K(θ), compiled. It shares no arithmetic with `Prior`, which the samplers check."""

from typing import NamedTuple

import numpy as np

from bqr._engines.pymc.calls import compiled, frozen
from bqr._terms.kernels import JITTER
from bqr._terms.prior import RELATIVE_JITTER, Correlated, Prior, Repeated, Scaled

_SCALED, _CORRELATED, _MATERN_12, _MATERN_32, _MATERN_52, _RBF = range(6)
_KERNELS = {"matern12": _MATERN_12, "matern32": _MATERN_32, "matern52": _MATERN_52, "rbf": _RBF}


class Components(NamedTuple):
    """Priors of one form, as arrays. `fixed` and `cells` have a row for each prior.

    A row of `table` has a component's kind, first column, size, number of copies, first entry of θ,
    number of entries, and the place in `cells` of its shape or its squared gaps.
    """

    table: np.ndarray
    fixed: np.ndarray
    cells: np.ndarray

    @classmethod
    def of(cls, priors: list[Prior]) -> "Components":
        """Lay out their components."""
        tables, cells = zip(*map(_laid_out, priors), strict=True)
        assert all(table == tables[0] for table in tables)
        table = frozen(np.reshape(tables[0], (-1, 7)), int)
        return cls(table, frozen([prior.fixed for prior in priors]), frozen(cells))


def _laid_out(prior: Prior) -> tuple[list[tuple[int, ...]], np.ndarray]:
    table: list[tuple[int, ...]] = []
    cells, place = [np.empty(0)], 0
    for whole in prior.components:
        part, copies = (whole.part, whole.groups) if isinstance(whole, Repeated) else (whole, 1)
        assert not isinstance(part, Repeated)
        size = (whole.columns.stop - whole.columns.start) // copies
        if isinstance(part, Correlated):
            kind, count, own = _CORRELATED, size * (size + 1) // 2, np.empty(0)
        elif isinstance(part, Scaled):
            kind, count, own = _SCALED, 1, part.shape
        else:
            kind, count, own = _KERNELS[part.kernel], 1 + len(part.squared_gaps), part.squared_gaps
        table.append((kind, whole.columns.start, size, copies, whole.first, count, place))
        cells.append(own.ravel())
        place += own.size
    return table, np.concatenate(cells)


@compiled
def covariance(
    priors: Components, k: int, theta: np.ndarray, by_matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return prior k's K(θ), and the gradient in θ of the sum of any `by_matrix` times K."""
    matrix, by_theta, table = priors.fixed[k].copy(), np.zeros(len(theta)), priors.table
    for c in range(len(table)):
        kind, start, size, copies, first, count, place = table[c]
        stack, own = np.zeros((size, size, 1 + count)), theta[first : first + count]
        if kind == _CORRELATED:
            _fill_correlated(stack, own)
        else:
            _fill_scaled(stack, own, kind, priors.cells[k][place:])
        for corner in range(start, start + size * copies, size):
            for i in range(corner, corner + size):
                for j in range(corner, i + 1):
                    matrix[i, j] = matrix[j, i] = matrix[i, j] + stack[i - corner, j - corner, 0]
            for m in range(count if len(by_matrix) else 0):
                total = 0.0
                for i in range(corner, corner + size):
                    for j in range(corner, i + 1):
                        slope = by_matrix[i, j] + by_matrix[j, i] * (j < i)
                        total += slope * stack[i - corner, j - corner, 1 + m]
                by_theta[first + m] += total
    for i in range(len(matrix)):
        matrix[i, i] *= 1 + RELATIVE_JITTER
    return matrix, by_theta


@compiled
def _fill_scaled(stack: np.ndarray, theta: np.ndarray, kind: int, cells: np.ndarray) -> None:
    """Fill the lower triangle with a²·shape or a²·k(r), and then its slope in each entry of θ."""
    size, variance, rates = len(stack), np.exp(2 * theta[0]), np.empty(len(theta) - 1)
    for m in range(len(rates)):
        rates[m] = np.exp(-2 * theta[1 + m])
    for i in range(size):
        for j in range(i + 1):
            value = cells[i * size + j]
            if kind != _SCALED:
                squared = 1e-30
                for m in range(len(rates)):
                    stack[i, j, 2 + m] = rates[m] * cells[(m * size + i) * size + j]
                    squared += stack[i, j, 2 + m]
                value, decay = _kernel(kind, np.sqrt(squared))
                value += JITTER if i == j else 0.0
                for m in range(len(rates)):
                    stack[i, j, 2 + m] *= variance * decay
            stack[i, j, 0], stack[i, j, 1] = variance * value, 2 * variance * value


@compiled
def _kernel(kind: int, r: float) -> tuple[float, float]:
    """Return k(r) and −k′(r)/r. A Matérn kernel is a polynomial in x = √(2ν)·r, times exp(−x)."""
    if kind == _RBF:
        return np.exp(-r * r / 2), np.exp(-r * r / 2)
    x = r * np.sqrt(1.0 + 2 * (kind - _MATERN_12))
    fall = np.exp(-x)
    if kind == _MATERN_12:
        return fall, fall / r
    if kind == _MATERN_32:
        return (1 + x) * fall, 3 * fall
    return (1 + x + x * x / 3) * fall, 5 / 3 * (1 + x) * fall


@compiled
def _fill_correlated(stack: np.ndarray, theta: np.ndarray) -> None:
    """Do the same for `Correlated`, from the rows of its Cholesky factor, by complex steps."""
    size = len(stack)
    root = np.zeros((size, size), np.complex128)
    for m in range(len(theta)):
        for i in range(size):
            left = np.exp(theta[i] + 1e-30j * (m == i))
            for j in range(i):
                entry = size + j * (2 * size - j - 3) // 2 + i - 1
                # A correlation of tanh(θ/2) leaves the share 1/cosh(θ/2) of the sd.
                rise = np.exp((theta[entry] + 1e-30j * (m == entry)) / 2)
                left /= rise + 1 / rise
                root[i, j], left = left * (rise - 1 / rise), 2 * left
            root[i, i] = left
            for j in range(i + 1):
                total = 0j
                for n in range(j + 1):
                    total += root[i, n] * root[j, n]
                total *= 1 + JITTER * (i == j)
                stack[i, j, 0], stack[i, j, 1 + m] = total.real, total.imag * 1e30
