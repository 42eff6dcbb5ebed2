"""Parsing the parts of a term: columns, arithmetic on them, and the values of options."""

import ast
from typing import Any

from bqr._data.censoring import SPELLINGS
from bqr._data.expressions import FUNCTIONS, Expression, Factor
from bqr._errors import unknown
from bqr._terms.tokens import formula_error

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}


class ExpressionParser:
    """Reads nodes from the tree of the formula `text`. `names` is as from `as_python`."""

    def __init__(self, text: str, names: dict[str, str]) -> None:
        self.text, self.names = text, names

    def error(self, remedy: str) -> ValueError:
        """Make an error that quotes the formula."""
        return formula_error(self.text, remedy)

    def factor(self, node: ast.expr) -> Factor:
        """Read an expression, or ``C(column)``, which makes a column a category."""
        match node:
            case ast.Call(ast.Name(name), [ast.Name() as column], []) if self.names[name] == "C":
                return Factor(self.expression(column), True)
        return Factor(self.expression(node))

    def expression(self, node: ast.expr) -> Expression:
        """Read arithmetic that names at least one column."""
        expression = self.operand(node)
        if not isinstance(expression, Expression) or not expression.columns():
            raise self.error("Each term must name a column. Put `backticks` round odd names.")
        return expression

    def operand(self, node: ast.expr) -> Expression | float:
        """Read a column, a number, or arithmetic on those."""
        match node:
            case ast.Name(name):
                return Expression(self.names[name])
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), inner):
                value = self.operand(inner)
                if isinstance(value, float):
                    return -value
                return Expression(f"-{_bracketed(value)}", "-", (0.0, value))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                sign, parts = _OPERATORS[type(op)], (self.operand(left), self.operand(right))
                return Expression(f" {sign} ".join(map(_bracketed, parts)), sign, parts)
            case ast.Call(ast.Name(name), arguments, keywords):
                function = self.names[name]
                if function in ("gp", "auto", "C", "offset"):
                    raise self.error(f"{function}() cannot be used this way.")
                if function in SPELLINGS:
                    raise self.error(
                        f"{function}() must be the whole response. Put a transform inside it, as "
                        f"in Surv(log(time), event)."
                    )
                if function not in FUNCTIONS:
                    raise unknown("function", function, ["gp", "auto", "C", "offset", *FUNCTIONS])
                if len(arguments) != 1 or keywords:
                    raise self.error(f"{function}() takes one argument.")
                argument = self.expression(arguments[0])
                return Expression(f"{function}({argument.text})", function, (argument,))
        raise self.error("It may hold only columns, numbers, arithmetic and the listed functions.")

    def level_factor(self, node: ast.expr) -> Factor:
        """Read the category that ``by=`` names, with or without quotes."""
        match node:
            case ast.Constant(str() as column):
                return Factor(Expression(column), True)
        factor = self.factor(node)
        if factor.expression.operation:
            raise self.error("by= takes the name of a column.")
        return Factor(factor.expression, True)

    def literal(self, node: ast.expr) -> Any:
        """Read the value of an option: a word, a number, or a list of those."""
        match node:
            case ast.Name(name):
                return self.names[name]
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return tuple(self.literal(item) for item in items)
        number = self.operand(node)
        if isinstance(number, Expression) and number.columns():
            raise self.error("An option of gp() is a number, a list of numbers or a quoted word.")
        return number if isinstance(number, float) else float(number.evaluate(None))  # type: ignore[arg-type]


def _bracketed(part: Expression | float) -> str:
    """Write an operand, in brackets if it is itself a sum, a product or a power."""
    if isinstance(part, float):
        return f"{part:.12g}"
    return f"({part.text})" if len(part.operands) == 2 else part.text
