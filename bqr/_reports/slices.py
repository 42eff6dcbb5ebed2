"""Slices through the fitted curves: some inputs vary on a grid, and the others are held."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.tables import as_table
from bqr._data.transform import Transform
from bqr._data.variables import Frame, Variable, is_missing, take
from bqr._lazy import refuse_lazy
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._reports.arguments import AS_FITTED
from bqr._reports.inputs import (
    Values,
    find_input,
)
from bqr._reports.prediction import Curves, averaged, curves, estimates
from bqr._reports.slopes import Slopes


@dataclass(frozen=True)
class Slicer:
    """Evaluates the curves of a `posterior` at values of its input columns.

    `ranges` has each input's lowest, typical and highest value. `quantiles` and `transform` are as
    in `prediction.curves`. With `slopes`, it evaluates the curves' slopes.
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

    def grid(
        self, variable: Variable, size: int | None = None, *, coarse: bool = False
    ) -> np.ndarray:
        """Return values that span an input: by default, enough to show every wiggle and cycle."""
        if variable.kind == "category":
            return np.arange(len(variable.levels))
        low, _, high = self.ranges[variable]
        if size is None:
            terms = self.posterior.design.terms
            details = [t.grid_size(high - low) for t in terms if variable.factor in t.factors]
            size = int(np.clip(max(details, default=0), 30 if coarse else 300, 5000))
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

    def held(self, varied: Collection[Variable], at: Any = None) -> dict[Variable, Any]:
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

    def bands(self, values: Values, ci_prob: float | None, simultaneous: bool = False) -> Curves:
        """Summarise the curves at some rows. A row at which a transform is undefined gives NaN.

        A category that `values` leaves out is averaged over, as in `prediction.read`. With no
        `ci_prob`, only the means are sure to be computed.
        """
        rows = max(map(np.size, values.values()), default=1)
        columns = {v: np.broadcast_to(value, rows) for v, value in values.items()}
        numbers = {v.factor.name: x for v, x in columns.items() if v.kind != "category"}
        design = (self.slopes.differentiated if self.slopes else self.posterior).design
        frame, absent_groupings = Frame(), set()
        for factor, variable in design.variables.items():
            if variable.kind != "category":
                frame[factor] = factor.expression.evaluate(numbers.__getitem__)
            elif variable in columns:
                frame[factor] = columns[variable].astype(np.int32)
            elif factor in design.groupings:
                absent_groupings.add(factor)
            else:
                frame |= variable.entries(pd.DataFrame({factor.name: [None] * rows}))
        defined = np.all([np.ones(rows), *map(np.isfinite, frame.values())], axis=0)
        count = int(defined.sum())
        posterior, frame = averaged(self.posterior, take(frame, defined), absent_groupings, count)

        if ci_prob is None and not self.slopes:
            return estimates(posterior, frame, count, self.quantiles, self.transform).restored(
                defined
            )
        options = 0.95 if ci_prob is None else ci_prob, simultaneous, self.quantiles, self.transform
        if self.slopes:
            numbers = {name: x[defined] for name, x in numbers.items()}
            slopes = self.slopes.averaged_as(posterior)
            return slopes.at(frame, numbers, *options).restored(defined)
        return curves(posterior, frame, count, *options).restored(defined)
