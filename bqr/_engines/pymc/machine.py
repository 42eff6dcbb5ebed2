"""Carries out a list of instructions on one array of numbers. Numba compiles it once, for all."""

from functools import cache
from typing import Any

import numba
import numpy as np

GATHER, SUM, TAKE, PUT, DOT, CHOLESKY, SOLVE, WHERE, ADD, MULTIPLY = range(10)
FUNCTIONS = (  # noqa: SIM905
    "subtract divide negative square exp sqrt power log log1p expm1 absolute sign maximum minimum "
    "less less_equal equal bitwise_and bitwise_or trunc sinh cosh tanh arcsinh arctan"
).split()
"""NumPy's names for `_function`'s cases, whose codes follow `MULTIPLY`."""


@numba.njit(inline="always")
def _function(case: int, x: float, y: float) -> float:
    if case == 0:
        return x - y
    if case == 1:
        return x / y
    if case == 2:
        return -x
    if case == 3:
        return x * x
    if case == 4:
        return np.exp(x)
    if case == 5:
        return np.sqrt(x)
    if case == 6:
        return x * x if y == 2 else x**y
    if case == 7:
        return np.log(x)
    if case == 8:
        return np.log1p(x)
    if case == 9:
        return np.expm1(x)
    if case == 10:
        return abs(x)
    if case == 11:
        return np.sign(x)
    if case == 12:
        return np.maximum(x, y)
    if case == 13:
        return np.minimum(x, y)
    if case == 14:
        return 1.0 * (x < y)
    if case == 15:
        return 1.0 * (x <= y)
    if case == 16:
        return 1.0 * (x == y)
    if case == 17:
        return x * y
    if case == 18:
        return max(x, y)
    if case == 19:
        return np.trunc(x)
    if case == 20:
        return np.sinh(x)
    if case == 21:
        return np.cosh(x)
    if case == 22:
        return np.tanh(x)
    return np.arcsinh(x) if case == 23 else np.arctan(x)


@cache
def runner() -> Any:
    """Return the compiled function of x and a tape's arrays.

    It calls `_execute` by address, or Numba would optimise that again inside each of its callers.
    """
    signature = "void(CPointer(f8), i8, CPointer(u8), i8, CPointer(u4))"
    execute = numba.cfunc(signature, cache=True, error_model="numpy")(_execute).ctypes

    def run(x: Any, instructions: Any, places: Any, constants: Any) -> np.ndarray:
        # The memory starts with x, and ends with the result. The constants' addresses end `places`.
        out, n = np.int64(instructions[-1, 1]), np.int64(instructions[-1, 2])
        m = np.empty(out + n)
        for i in range(len(x)):
            m[i] = x[i]
        for i in range(len(constants)):
            m[places[len(places) - len(constants) + i]] = constants[i]
        execute(m.ctypes, len(m), instructions.ctypes, len(instructions), places.ctypes)
        result = np.empty(n)
        for i in range(n):
            result[i] = m[out + i]
        return result

    return numba.njit(run)


def _execute(memory: Any, size: int, rows: Any, count: int, places: Any) -> None:
    """Carry out each instruction, which writes n numbers from `out` on.

    It reads from the addresses a, b and c, or from those that `places` lists there. j and k are
    strides, or a matrix's sizes. All are unsigned, which spares a test for negative indices.
    """
    m, instructions = numba.carray(memory, size), numba.carray(rows, (count, 8))
    for row in range(len(instructions)):
        code, out, n = np.int64(instructions[row, 0]), instructions[row, 1], instructions[row, 2]
        a, b, c = instructions[row, 3], instructions[row, 4], instructions[row, 5]
        j, k = instructions[row, 6], instructions[row, 7]
        if code == MULTIPLY:
            for i in range(n):
                m[out + i] = m[a + i * j] * m[b + i * k]
        elif code == ADD:
            for i in range(n):
                m[out + i] = m[a + i * j] + m[b + i * k]
        elif code > MULTIPLY:
            for i in range(n):
                m[out + i] = _function(code - MULTIPLY - 1, m[a + i * j], m[b + i * k])
        elif code == GATHER:
            for i in range(n):
                m[out + i] = m[places[a + i]]
        elif code == WHERE:
            for i in range(n):
                m[out + i] = m[a + i] if m[c + i] else m[b + i]
        elif code == SUM:
            for i in range(n):
                m[out + i] = 0
            for i in range(j):
                m[out + places[b + i]] += m[places[a + i]]
        elif code == TAKE:
            for i in range(n):
                m[out + i] = m[a + np.uint64(m[b + i])] if 0 <= m[b + i] < j else np.nan
        elif code == PUT:
            for i in range(n):
                m[out + i] = 0
            for i in range(j):
                if 0 <= m[b + i] < n:
                    m[out + np.uint64(m[b + i])] += m[a + i]
        elif code == DOT:
            rows, inner, columns = np.int64(c), np.int64(j), np.int64(k)
            left = m[a : a + c * j].reshape(rows, inner)
            right = m[b : b + j * k].reshape(inner, columns)
            np.dot(left, right, m[out : out + n].reshape(rows, columns))
        elif code == CHOLESKY:
            # A matrix that is not positive definite gives NaN.
            for i in range(j):
                for p in range(i + np.uint64(1)):
                    total = m[a + i * j + p]
                    for q in range(p):
                        total -= m[out + i * j + q] * m[out + p * j + q]
                    m[out + i * j + p] = total / m[out + p * j + p] if p < i else np.sqrt(total)
                for p in range(i + np.uint64(1), j):
                    m[out + i * j + p] = 0
        else:
            # SOLVE, with a lower triangle of size j, for k columns.
            for i in range(j):
                for q in range(k):
                    m[out + i * k + q] = m[b + i * k + q]
                for p in range(i):
                    factor = m[a + i * j + p]
                    for q in range(k):
                        m[out + i * k + q] -= factor * m[out + p * k + q]
                factor = 1 / m[a + i * j + i]
                for q in range(k):
                    m[out + i * k + q] *= factor
