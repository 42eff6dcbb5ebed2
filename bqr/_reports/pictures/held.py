"""What a plot does with the inputs that it does not vary.

Most are held at one typical value. There are two exceptions, where that would describe nobody:

- An input that is constant within each level of a plotted category, such as a subject's diet, takes
  each level's own value.
- A grouping, or a category of many levels, has no typical level. The curves are then the quantiles
  of y over all its levels, as they are in `Fit.predict` if the rows do not give it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.variables import Variable
from bqr._reports.inputs import Values, describe_values
from bqr._reports.slices import Slicer

_FEW_LEVELS = 7


class Nested(NamedTuple):
    """The `values` of an input for each level of a `category`, and last for a new level."""

    category: Variable
    values: np.ndarray


class Held(NamedTuple):
    """The inputs that a plot does not vary.

    Each is `fixed` at one value, `nested` in a category, or `averaged` over. The data points that
    are drawn have the held levels of all categories but the `unmatched` ones.
    """

    fixed: Values
    nested: dict[Variable, Nested]
    averaged: tuple[Variable, ...] = ()
    unmatched: frozenset[Variable] = frozenset()

    def joined_to(self, varied: Values) -> dict[Variable, Any]:
        """Add the fixed and the nested inputs to some rows of the inputs that vary."""
        nested = {
            variable: values.take(varied[category], mode="clip")
            for variable, (category, values) in self.nested.items()
        }
        return {**varied, **self.fixed, **nested}

    def describe(self) -> str:
        """Write the lines of a title that name these inputs."""
        lines = [f"held at {describe_values(self.fixed)}"] if self.fixed else []
        within: dict[str, list[str]] = {}
        for variable, (category, _) in self.nested.items():
            within.setdefault(category.factor.name, []).append(variable.factor.name)
        lines += [f"each {name} at its own {', '.join(inner)}" for name, inner in within.items()]
        if self.averaged:
            lines.append(f"over all levels of {', '.join(v.factor.name for v in self.averaged)}")
        return "".join(f"\n{line}" for line in lines)


def hold(
    slicer: Slicer,
    rows: Rows | None,
    varied: Collection[Variable],
    at: Any,
    *,
    average: bool = True,
) -> Held:
    """Decide what to do with each input that is not `varied`. Those in `at` take its values.

    Without `average`, a grouping is held at a new group, and any other category at its commonest
    level.
    """
    fixed, given = slicer.held(varied, at), slicer.read(at)
    averaged = [v for v in fixed if average and v not in given and _has_no_typical_level(slicer, v)]
    nested = {}
    categories = [variable for variable in (*varied, *given) if variable.levels]
    for category in categories:
        for other in [v for v in fixed if v not in given and v.factor != category.factor]:
            if rows is None or (other in averaged and not is_nested(rows, category, other)):
                continue
            if (values := _values_by_level(rows, category, other, fixed[other])) is None:
                continue
            if other in averaged:
                averaged.remove(other)
            if category in given:
                fixed[other] = values.take(fixed[category], mode="clip")
            else:
                nested[other] = Nested(category, values)
                del fixed[other]
    fixed = {variable: value for variable, value in fixed.items() if variable not in averaged}
    # With all the columns of a table, few rows or none have the commonest level of every category.
    unmatched = {*fixed, *nested} - set(given) if slicer.posterior.design.auto_terms else ()
    return Held(fixed, nested, tuple(averaged), frozenset(unmatched))


def is_nested(rows: Rows, category: Variable, other: Variable) -> bool:
    """Say whether `other` is constant within every level of a category."""
    by_level = pd.Series(other.read(rows.table)).groupby(rows.frame[category.factor])
    return bool((by_level.min() == by_level.max()).all())


def _has_no_typical_level(slicer: Slicer, variable: Variable) -> bool:
    """Say whether to average over an input, which needs a fitted distribution of y."""
    posterior = slicer.posterior
    if posterior.law is None:
        return False
    if variable.factor in posterior.design.groupings:
        return True
    # If the training rows had no gap in it, a missing level stands for all the levels.
    can_be_left_out = variable.fill is not None and not variable.has_gaps
    return can_be_left_out and len(variable.levels) > _FEW_LEVELS


def _values_by_level(
    rows: Rows, category: Variable, other: Variable, held: float
) -> np.ndarray | None:
    """Return the value of `other` for each level of a category, or None if all are the `held` one.

    If `other` is nested in the category, each level takes its own value. Otherwise a level keeps
    the held value, unless that is a level which none of its rows has. It then takes its commonest.
    """
    values, codes = pd.Series(other.read(rows.table)), rows.frame[category.factor]
    if is_nested(rows, category, other):
        replacements = values.groupby(codes).first()
    elif held < len(other.levels):
        has_held = (values == held).groupby(codes).any()
        commonest = values.groupby(codes).value_counts().groupby(level=0).idxmax().str[1]
        replacements = commonest[~has_held]
    else:
        return None
    by_level = np.full(len(category.levels) + 1, held, dtype=values.dtype)
    by_level[replacements.index] = replacements
    return None if (by_level == held).all() else by_level
