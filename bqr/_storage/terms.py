"""The schema of a design: its variables, and its terms with their bases.

Terms are stored as they were bound, so a later parser or choice of basis cannot alter an old fit.
"""

import numpy as np

from bqr._data.expressions import Expression
from bqr._data.variables import Variable
from bqr._storage.container import Node
from bqr._terms.bases import Basis, InducingBasis, SplineBasis
from bqr._terms.design import Design
from bqr._terms.formula import Factor, Formula
from bqr._terms.gp_term import GPTerm
from bqr._terms.kernels import Geometry
from bqr._terms.terms import Category, GroupTerm, LinearTerm, Number, Term


def write(design: Design) -> Node:
    """Describe a design. A term names each of its variables by its position."""
    positions = {factor: position for position, factor in enumerate(design.variables)}
    return {
        "formula": design.formula.text,
        "response": _write_variable(design.response),
        "variables": [_write_variable(variable) for variable in design.variables.values()],
        "terms": [{"name": term.name} | _write_term(term, positions) for term in design.terms],
    }


def read(node: Node) -> Design:
    """Rebuild a design."""
    response = _read_variable(node["response"])
    variables = [_read_variable(entry) for entry in node["variables"]]
    return Design(
        # Only binding needs the parsed terms.
        Formula(node["formula"], response.factor, ()),
        response,
        {variable.factor: variable for variable in variables},
        tuple(_read_term(entry, variables) for entry in node["terms"]),
    )


def _write_variable(variable: Variable) -> Node:
    return {
        "expression": _write_expression(variable.factor.expression),
        "as_labels": variable.factor.categorical,
        "kind": variable.kind,
        "levels": variable.levels,
        "zone": variable.zone,
    }


def _read_variable(node: Node) -> Variable:
    factor = Factor(_read_expression(node["expression"]), node["as_labels"])
    return Variable(factor, node["kind"], tuple(node["levels"]), node["zone"])


def _write_expression(expression: Expression) -> Node:
    operands = [p if isinstance(p, float) else _write_expression(p) for p in expression.operands]
    return {"text": expression.text, "operation": expression.operation, "operands": operands}


def _read_expression(node: Node) -> Expression:
    operands = (_read_expression(p) if isinstance(p, dict) else float(p) for p in node["operands"])
    return Expression(node["text"], node["operation"], tuple(operands))


def _write_term(term: Term, positions: dict[Factor, int]) -> Node:
    if isinstance(term, GroupTerm):
        return {"type": "group", "variable": positions[term.factor]}
    assert isinstance(term, LinearTerm | GPTerm)
    numbers = [
        {"variable": positions[factor], "centre": centre, "spread": spread, "range": [low, high]}
        for factor, centre, spread, low, high in term.numbers
    ]
    if isinstance(term, LinearTerm):
        categories = [{"variable": positions[c.factor], "first": c.first} for c in term.categories]
        return {"type": "linear", "numbers": numbers, "categories": categories}
    return {
        "type": "gp",
        "family": term.family,
        "numbers": numbers,
        "by": term.by and {"variable": positions[term.by], "level": term.level},
        "period": term.period,
        "fixed_amplitude": term.amplitude,
        "fixed_lengthscale": None if term.lengthscale is None else term.lengthscale.tolist(),
        "basis": {"automatic": term.automatic} | _write_basis(term.basis),
    }


def _read_term(node: Node, variables: list[Variable]) -> Term:
    if node["type"] == "group":
        group = variables[node["variable"]]
        return GroupTerm(node["name"], group.factor, group.levels)
    numbers = tuple(
        Number(variables[n["variable"]].factor, n["centre"], n["spread"], *n["range"])
        for n in node["numbers"]
    )
    if node["type"] == "linear":
        used = [(variables[c["variable"]], c["first"]) for c in node["categories"]]
        categories = tuple(Category(v.factor, v.levels, first) for v, first in used)
        return LinearTerm(node["name"], numbers, categories)
    by, lengthscale = node["by"], node["fixed_lengthscale"]
    return GPTerm(
        name=node["name"],
        family=node["family"],
        numbers=numbers,
        basis=_read_basis(node["basis"]),
        automatic=node["basis"]["automatic"],
        period=node["period"],
        amplitude=node["fixed_amplitude"],
        lengthscale=None if lengthscale is None else np.array(lengthscale),
        by=variables[by["variable"]].factor if by else None,
        level=by["level"] if by else 0,
    )


def _write_basis(basis: Basis) -> Node:
    kernel, period, shared = basis.geometry
    node = {"kernel": kernel, "period": period, "shared": shared, "points": basis.points}
    if isinstance(basis, SplineBasis):
        return node | {"type": "spline", "filled": basis.filled}
    if isinstance(basis, InducingBasis):
        return node | {"type": "inducing", "anchor": basis.anchor}
    return node | {"type": "exact"}


def _read_basis(node: Node) -> Basis:
    geometry = Geometry(node["kernel"], node["period"], node["shared"])
    match node["type"]:
        case "spline":
            return SplineBasis(geometry, node["points"], node["filled"])
        case "inducing":
            return InducingBasis(geometry, node["points"], node["anchor"])
        case "exact":
            return Basis(geometry, node["points"])
    raise ValueError(f"no basis has the type {node['type']!r}")
