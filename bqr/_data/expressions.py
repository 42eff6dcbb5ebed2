"""The arithmetic that a formula may do on columns. It is interpreted here, and never run."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

PLAIN_NAME = r"(?!(?:True|False|None)\b)[^\W\d][\w.]*"
"""The name of a column that needs no backticks."""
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

    def to_json(self) -> dict[str, Any]:
        """Describe it for a saved fit."""
        operands = [p if isinstance(p, float) else p.to_json() for p in self.operands]
        return self._asdict() | {"operands": operands}

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Expression":
        """Undo `to_json`."""
        operands = (cls.from_json(p) if isinstance(p, dict) else float(p) for p in node["operands"])
        return cls(node["text"], node["operation"], tuple(operands))


class Factor(NamedTuple):
    """An input of a term. `categorical` forces it to be read as labels."""

    expression: Expression
    categorical: bool = False

    @property
    def name(self) -> str:
        """The name that users see."""
        return self.expression.text


def quote(name: str) -> str:
    """Spell a column's name as a formula needs it."""
    return name if re.fullmatch(PLAIN_NAME, name) else f"`{name.replace('`', '``')}`"
