"""A model's input columns: finding one by name, and writing its values as a user would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression, Factor
from bqr._data.variables import Variable
from bqr._errors import unknown
from bqr._posterior.digest import inputs
from bqr._terms.design import Design

Values = Mapping[Variable, Any]
"""The values of some inputs, as `Variable.read` gives them."""
_MOST_NAMED = 6


def find_input(design: Design, name: Any, table: pd.DataFrame | None = None) -> Variable | None:
    """Find an input by name: by default the first of a GP, or else the first that is a number.

    Given a table, the name may be any of its columns, and a category takes its levels from it.
    """
    variables = sorted(inputs(design), key=lambda variable: variable.kind == "category")
    smooth = [factor for term in design.terms for factor in term.smooth_inputs]
    if name is None:
        if not variables:
            return None
        name = smooth[0].expression.columns()[0] if smooth else variables[0].factor.name
    found = next((v for v in variables if v.factor.name == str(name)), None)
    if table is not None and (found is None or found.kind == "category"):
        factor = Factor(Expression(str(name)), categorical=found is not None)
        return Variable.learn(factor, table, numeric=False)
    if found is None:
        raise unknown("input", name, [variable.factor.name for variable in variables])
    return found


def describe_value(variable: Variable, value: float) -> str:
    """Write a value as a user would."""
    if variable.kind == "category":
        return variable.levels[int(value)] if value < len(variable.levels) else "a new group"
    if variable.kind == "number":
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return str(variable.restore(np.array([value]))[0].round("s")).removesuffix(" 00:00:00")


def as_columns(values: Values) -> pd.DataFrame:
    """Write values as a user's table. A column that is both a number and a grouping is a number."""
    rows, columns = max(map(np.size, values.values())), {}
    for variable in sorted(values, key=lambda v: not v.levels):
        own, levels = np.broadcast_to(values[variable], rows), variable.levels
        if levels:
            own = own.astype(int)
            # Longer than any known label, so they name new groups.
            new = [f"{max(levels, key=len)} {k}" for k in range(own.max() + 1 - len(levels))]
            variable = replace(variable, levels=(*levels, *new))
        columns[variable.factor.name] = variable.restore(own)
    return pd.DataFrame(columns)


def describe_values(values: Values) -> str:
    """Write one value for each of some inputs, as in ``age = 30, sex = f``."""
    parts = [f"{v.factor.name} = {describe_value(v, value)}" for v, value in values.items()]
    rest = len(parts) - _MOST_NAMED
    return ", ".join(parts[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
