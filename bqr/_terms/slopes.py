"""The derivative of a design's curve in one column of the data."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from bqr._data.expressions import Expression, Factor
from bqr._data.variables import Variable
from bqr._errors import unknown
from bqr._terms.design import Design

_Node = Expression | float


def differentiate(design: Design, column: str) -> Design:
    """Return the design whose curve, at the same weights, is this one's slope in a column.

    The slope is for a unit of the column as it was given, which for a time is a day.
    """
    if column not in design.input_columns:
        raise unknown("input", column, design.input_columns)
    rates: dict[Factor, Factor | float] = {}
    variables = dict(design.variables)
    for factor, variable in design.variables.items():
        if variable.kind == "category" or column not in factor.expression.columns():
            continue
        rate = _derivative(factor.expression, column)
        if isinstance(rate, Expression):
            named = Factor(Expression(f"The slope of {factor.name} in {column}", "I", (rate,)))
            variables[named], rates[factor] = Variable(named, "number"), named
        else:
            rates[factor] = rate
    if not rates:
        raise ValueError(
            f"{column!r} is a category, so the curves have no slope in it. Compare its levels "
            f"with fit.contrast."
        )
    terms = tuple(term.differentiated(rates) for term in design.terms)
    return replace(design, terms=terms, variables=variables)


def _derivative(node: _Node, column: str) -> _Node:
    """Apply the chain rule."""
    if not isinstance(node, Expression) or column not in node.columns():
        return 0.0
    if node.operation is None:
        return 1.0
    parts = [
        _apply("*", _partial(node, position), _derivative(operand, column))
        for position, operand in enumerate(node.operands)
        if isinstance(operand, Expression) and column in operand.columns()
    ]
    return reduce(lambda a, b: _apply("+", a, b), parts)


def _partial(node: Expression, position: int) -> _Node:
    """Differentiate an operation in one of its operands, a or b."""
    a, b = node.operands[0], node.operands[-1]
    match node.operation, position:
        case ("I" | "+", _) | ("-", 0):
            return 1.0
        case "-", 1:
            return -1.0
        case "*", _:
            return node.operands[1 - position]
        case "/", 0:
            return _apply("/", 1.0, b)
        case "/", 1:
            return _apply("/", _apply("*", -1.0, node), b)
        case "**", 0:
            return _apply("*", b, _apply("**", a, _apply("-", b, 1.0)))
        case "**", 1:
            return _apply("*", node, Expression("", "log", (a,)))
    return {
        "log": _apply("/", 1.0, a),
        "log2": _apply("/", 1 / math.log(2), a),
        "log10": _apply("/", 1 / math.log(10), a),
        "log1p": _apply("/", 1.0, _apply("+", a, 1.0)),
        "exp": node,
        "sqrt": _apply("/", 0.5, node),
        "abs": _apply("/", a, node),
        "sin": Expression("", "cos", (a,)),
        "cos": _apply("*", -1.0, Expression("", "sin", (a,))),
    }[str(node.operation)]


def _apply(operation: str, a: _Node, b: _Node) -> _Node:
    """Join two operands, working out at once a result that reads no column."""
    joined = Expression("", operation, (a, b))
    return joined if joined.columns() else float(joined.evaluate(np.asarray))
