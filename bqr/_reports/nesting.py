"""The values at which a plot holds the other inputs for each level of a category.

A subject has one diet and one age at entry. Its curve at any others would describe nobody.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.variables import Variable
from bqr._reports.slices import Values, describe_values


class Held(NamedTuple):
    """The inputs that a plot holds: `fixed` at one value, or `nested` at each level's own.

    The points that are drawn need not have the levels of the `unmatched` inputs.
    """

    fixed: Values
    nested: dict[Variable, tuple[Variable, np.ndarray]]
    unmatched: frozenset[Variable] = frozenset()

    def beside(self, varied: Values) -> dict[Variable, np.ndarray]:
        """Return the held values at some rows of the inputs that vary."""
        own = {v: values.take(varied[by], mode="clip") for v, (by, values) in self.nested.items()}
        return {**self.fixed, **own}

    def describe(self) -> str:
        """Write the lines of a title that name the held values."""
        lines = [f"held at {describe_values(self.fixed)}"] if self.fixed else []
        followers: dict[str, list[str]] = {}
        for variable, (by, _) in self.nested.items():
            followers.setdefault(by.factor.name, []).append(variable.factor.name)
        lines += [f"each {by} at its own {', '.join(names)}" for by, names in followers.items()]
        return "".join(f"\n{line}" for line in lines)


def is_nested(rows: Rows, category: Variable, other: Variable) -> bool:
    """Say whether `other` is constant within every level of a category."""
    by_level = pd.Series(other.read(rows.table)).groupby(rows.frame[category.factor])
    return bool((by_level.min() == by_level.max()).all())


def own_values(rows: Rows, category: Variable, other: Variable, held: float) -> np.ndarray | None:
    """Return the value of `other` for each level, and last for a new one; None if all are `held`.

    A level leaves the held value if `other` is constant within every level. It also leaves a held
    level of `other` that none of its rows has, for its own commonest.
    """
    values = pd.Series(other.read(rows.table))
    by_level = values.groupby(rows.frame[category.factor])
    if is_nested(rows, category, other):
        own = by_level.first()
    elif held < len(other.levels):
        has_held = (values == held).groupby(rows.frame[category.factor]).any()
        own = by_level.value_counts().groupby(level=0).idxmax().str[1][~has_held]
    else:
        return None
    found = np.full(len(category.levels) + 1, held, dtype=values.dtype)
    found[own.index] = own
    return None if (found == held).all() else found
