"""Grids for plots: some inputs vary, and the others are held at typical or chosen values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression, Factor
from bqr._data.tables import as_table
from bqr._data.transform import Transform
from bqr._data.variables import Variable, is_missing, take
from bqr._errors import unknown
from bqr._lazy import refuse_lazy
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._reports.prediction import AS_FITTED, Curves, curves
from bqr._reports.slopes import Slopes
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


@dataclass(frozen=True)
class Slicer:
    """Evaluates curves on grids. `ranges` holds each input's lowest, typical and highest value.

    `quantiles` and `transform` are as in `curves`. With `slopes`, it evaluates those instead.
    """

    posterior: Posterior
    ranges: Mapping[Variable, np.ndarray]
    quantiles: Any = None
    transform: Transform = AS_FITTED
    slopes: Slopes | None = None

    def within(self, posterior: Posterior) -> "Slicer":
        """Return a slicer for curves that read only some of these inputs."""
        return replace(
            self, posterior=posterior, ranges={v: self.ranges[v] for v in inputs(posterior.design)}
        )

    def is_logged(self, variable: Variable) -> bool:
        """Say whether an input is used only through its logarithm."""
        name = variable.factor.name
        uses = [f.expression for f in self.posterior.design.variables]
        logs = {f"{log}({name})" for log in ("log", "log2", "log10")}
        return all(use.text in logs for use in uses if name in use.columns())

    def grid(self, variable: Variable, size: int | None = None) -> np.ndarray:
        """Span an input, by default finely enough for every wiggle and cycle."""
        if variable.kind == "category":
            return np.arange(len(variable.levels))
        low, _, high = self.ranges[variable]
        if size is None:
            terms = self.posterior.design.terms
            details = [t.grid_size(high - low) for t in terms if variable.factor in t.factors]
            size = int(min(max([300, *details]), 5000))
        return (np.geomspace if self.is_logged(variable) else np.linspace)(low, high, size)

    def examples(self, variable: Variable, most_levels: int) -> np.ndarray:
        """Pick a category's first levels, or the values 10%, 50% and 90% along a number's range."""
        grid = self.grid(variable, 11)
        return grid[:most_levels] if variable.levels else grid[[1, 5, 9]]

    def read(self, at: Any) -> dict[Variable, np.ndarray]:
        """Read the values that a user gave for some inputs, from a dict or a table."""
        if at is None:
            return {}
        refuse_lazy("at=", at, remedy="Pass a few values, as a dict.")
        table = as_table(at)
        if isinstance(at, Mapping):
            for name in at:
                find_input(self.posterior.design, name)
        names = {*map(str, table.columns), *table.index.names}
        given = {
            variable: variable.read(
                table, new_levels=variable.factor in self.posterior.design.groupings
            )
            for variable in self.ranges
            if variable.factor.name in names
        }
        for variable, values in given.items():
            if not len(values) or is_missing(values).any():
                raise ValueError(f"at= lacks a value of {variable.factor.name!r}. Fill it in.")
        return given

    def held(self, varied: Values, at: Any = None) -> dict[Variable, Any]:
        """Choose one value for each input that does not vary. A grouping is held at a new group."""
        given = self.read(at)
        for variable, values in given.items():
            if variable in varied or len(values) > 1:
                raise ValueError(
                    f"at= takes one value for each input that the plot holds, and "
                    f"{variable.factor.name!r} varies. Leave it out, or give it one value."
                )
        typical = {
            v: len(v.levels) if v.factor in self.posterior.design.groupings else ends[1]
            for v, ends in self.ranges.items()
            if v not in varied
        }
        return typical | {variable: values[0] for variable, values in given.items()}

    def bands(self, values: Values, ci_prob: float = 0.95, simultaneous: bool = False) -> Curves:
        """Summarise the curves. Rows at which a transform is undefined give NaN."""
        rows = max(map(np.size, values.values()), default=1)
        full = {v: np.broadcast_to(value, rows) for v, value in values.items()}
        numbers = {v.factor.name: x for v, x in full.items() if v.kind != "category"}
        design = (self.slopes.own if self.slopes else self.posterior).design
        frame = {
            factor: full[variable].astype(np.int32)
            if variable.kind == "category"
            else factor.expression.evaluate(numbers.__getitem__)
            for factor, variable in design.variables.items()
        }
        defined = np.all([np.ones(rows), *map(np.isfinite, frame.values())], axis=0)
        frame, asked = take(frame, defined), (ci_prob, simultaneous, self.quantiles, self.transform)
        if self.slopes:
            kept = {name: values[defined] for name, values in numbers.items()}
            return self.slopes.at(frame, kept, *asked).restored(defined)
        return curves(self.posterior, frame, int(defined.sum()), *asked).restored(defined)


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
