"""Undoing a monotone transform of the response, such as ``log(y)``."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bqr._data.expressions import Expression

_Step = tuple[Callable[[Any], Any], bool]
"""The inverse of one operation, and whether it falls."""


def _positive(values: Any) -> Any:
    """Map what an operation cannot give, such as a negative root, to the edge of what it can."""
    return np.maximum(values, 0.0)


_INVERSES: dict[str, Callable[[Any], Any]] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda v: 10.0**v,
    "log1p": np.expm1,
    "exp": lambda v: np.log(_positive(v)),
    "sqrt": lambda v: _positive(v) ** 2,
    "I": np.positive,
}


class Transform(NamedTuple):
    """The map from a column to the curves' scale. With no `steps`, it changes nothing."""

    expression: Expression = Expression("")
    steps: tuple[_Step, ...] = ()

    @classmethod
    def of(cls, response: Expression) -> "Transform":
        """Find the inverse of a response, or refuse one that has none."""
        return cls(response, tuple(_steps(response, response)))

    @property
    def falls(self) -> bool:
        """Whether it reverses the order of values, and so turns the level τ into 1 − τ."""
        return sum(falls for _, falls in self.steps) % 2 == 1

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Transform values of the column."""
        return self.expression.evaluate(lambda _: values)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Return values of the column."""
        with np.errstate(divide="ignore", over="ignore"):
            for inverse, _ in self.steps:
                values = inverse(values)
        return values

    def levels(self, levels: np.ndarray) -> np.ndarray:
        """Map ascending levels from either scale to the other, where they ascend too."""
        return (1 - levels[::-1]).round(15) if self.falls else levels

    def quantiles(self, values: np.ndarray) -> np.ndarray:
        """Undo quantiles whose levels ascend along the first axis."""
        return self.undo(values[::-1] if self.falls else values)


def measured_quantity(low: Expression, high: Expression) -> Expression:
    """Return what the two ends of ``between(low, high)`` bracket, as an expression of a column.

    Operations that both ends share are a transform. Arithmetic in which they differ only gives the
    interval its width, so ``log(y - 0.05)`` and ``log(y + 0.05)`` bracket ``log(y)``.
    """
    if (found := _bracketed(low, high)) is None:
        raise ValueError(
            f"scale='response' cannot undo between({low.text}, {high.text}), whose ends have "
            f"different transforms. Give both the same one, or leave scale= out."
        )
    return found


def _bracketed(low: Any, high: Any) -> Any:
    """Do as `measured_quantity` does, for expressions or numbers. Returns None for no answer."""
    if not (isinstance(low, Expression) and isinstance(high, Expression)):
        return low if low == high else None
    if low == high or low.operation is high.operation is None:
        return low
    lows, highs = ([end, *_widened(end, "+-*/")] for end in (low, high))
    if shared := [part for part in lows if part in highs]:
        return shared[0]
    if low.operation == high.operation:
        operands = tuple(map(_bracketed, low.operands, high.operands))
        if None not in operands:
            texts = [f"{p:g}" if isinstance(p, float) else p.text for p in operands]
            text = f" {low.operation} ".join(texts)
            text = f"({text})" if operands[1:] else f"{low.operation}({text})"
            return Expression(text, low.operation, operands)
    lows, highs = (_widened(end, "+-") for end in (low, high))
    return _bracketed(*(lows or [low]), *(highs or [high])) if lows or highs else None


def _widened(end: Expression, operators: str) -> list[Expression]:
    """List the operand that one of these operators moves to an end, if there is one."""
    if end.operation not in list(operators):
        return []
    first, second = end.operands
    operand = second if isinstance(first, float) and end.operation in ("+", "*") else first
    return [operand] if isinstance(operand, Expression) else []


def _steps(node: Expression, response: Expression) -> Iterator[_Step]:
    """Peel off the operations, from the outside in."""
    while node.operation is not None:
        inner = [p for p in node.operands if isinstance(p, Expression)]
        step = None
        if len(set(node.columns())) == 1 and node.operation in _INVERSES:
            step = _INVERSES[node.operation], False
        elif len(set(node.columns())) == 1 and len(node.operands) == 2:
            step = _ratio(node) if inner[1:] else _with_constant(node, node.operands[0] is inner[0])
        if step is None:
            raise ValueError(
                f"scale='response' cannot undo {response.text}: it needs a monotone transform of "
                f"one column, such as log(y). Leave scale= out, and convert the results yourself."
            )
        yield step
        if inner[1:]:
            return
        node = inner[0]


def _with_constant(node: Expression, is_first: bool) -> _Step | None:
    """Invert y ∘ c or c ∘ y. A divisor and the base of a power are taken to be positive."""
    c = next(operand for operand in node.operands if not isinstance(operand, Expression))
    match node.operation, is_first:
        case "+", _:
            return (lambda v: v - c), False
        case "-", True:
            return (lambda v: v + c), False
        case "-", False:
            return (lambda v: c - v), True
        case "*", _:
            return (lambda v: v / c), c < 0
        case "/", True:
            return (lambda v: v * c), c < 0
        case "/", False:
            return (lambda v: 1 / _positive(v / c)), c > 0
        case "**", True if c > 0 and c % 2 == 1:
            return (lambda v: np.sign(v) * np.abs(v) ** (1 / c)), False
        case "**", True if c:
            return (lambda v: _positive(v) ** (1 / c)), c < 0
        case "**", False if c > 0:
            return (lambda v: np.log(_positive(v)) / np.log(c)), c < 1
    return None


def _ratio(node: Expression) -> _Step | None:
    """Invert (ay + b)/(cy + d), as in the odds y/(1 − y)."""
    y = np.array([0.0, 1.0, -2.7, 4.3])
    sides = np.array([p.evaluate(lambda _: y) for p in node.operands if isinstance(p, Expression)])
    (a, c), (b, d) = sides[:, 1] - sides[:, 0], sides[:, 0]
    if node.operation != "/" or not np.allclose(sides, [a * y + b, c * y + d]):
        return None
    return (lambda v: (d * v - b) / (a - c * v)), a * d < b * c
