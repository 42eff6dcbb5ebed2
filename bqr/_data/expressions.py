"""The arithmetic that a formula may do on columns. It is interpreted here, and never run."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "I": np.positive,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


class Expression(NamedTuple):
    """A column (no operation), or a function or operator applied to expressions and numbers."""

    text: str
    operation: str | None = None
    operands: "tuple[Expression | float, ...]" = ()

    def columns(self) -> list[str]:
        """List the columns that it reads."""
        if self.operation is None:
            return [self.text]
        return [c for part in self.operands if isinstance(part, Expression) for c in part.columns()]

    def evaluate(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Compute it from a function that reads a column of numbers."""
        if self.operation is None:
            return read(self.text)
        values = [
            part.evaluate(read) if isinstance(part, Expression) else np.float64(part)
            for part in self.operands
        ]
        with np.errstate(all="ignore"):
            return (FUNCTIONS | OPERATORS)[self.operation](*values)
