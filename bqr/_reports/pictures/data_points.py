"""The training rows that a plot shows beside its curves, as points or as a rug."""

from typing import Any, NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._data.transform import Transform
from bqr._data.variables import Variable
from bqr._reports.pictures.context import PlotContext
from bqr._reports.pictures.held import Held


class DataPoints(NamedTuple):
    """The training `rows`, a mask of those that are `shown`, and the `transform` to undo in y."""

    rows: Rows
    shown: np.ndarray
    transform: Transform

    @classmethod
    def matching(cls, context: PlotContext, held: Held) -> "DataPoints | None":
        """Select the rows that have the held levels. Returns None if the fit has no rows."""
        if (rows := context.rows) is None:
            return None
        shown = np.ones(len(rows.y), dtype=bool)
        codes = {v: rows.frame[v.factor] for v in context.slicer.ranges if v.levels}
        for variable, code in held.joined_to(codes).items():
            if variable.levels and variable not in held.unmatched:
                is_new_group = code >= len(variable.levels)
                shown &= (codes[variable] == code) | is_new_group
        return cls(rows, shown, context.slicer.transform)

    def values(self, variable: Variable) -> np.ndarray:
        """Return an input as numbers, or as the codes of its levels."""
        return variable.read(self.rows.table)[self.shown]

    def responses(self) -> np.ndarray:
        """Return y on the scale that is drawn. If any y is censored, each has its two ends."""
        if self.rows.ends is None:
            return self.transform.undo(self.rows.y[self.shown])
        # An open end stays open, even if undoing the transform would make it finite.
        ends, sign = self.rows.ends.T[self.shown], -1 if self.transform.falls else 1
        return np.where(np.isinf(ends), sign * ends, self.transform.undo(ends))[:, ::sign]

    def scatter(self, along: Variable | None) -> tuple[Any, np.ndarray]:
        """Return the ``points=`` of a plot along an input."""
        y = self.responses()
        if along is None:
            return np.full(len(y), "all rows", dtype=object), y
        return along.restore(self.values(along)), y

    def rug(self, along: Variable | None) -> tuple[Any] | None:
        """Return the ``rug=`` of a plot along an input. A category has none."""
        if along is None or along.levels:
            return None
        return (along.restore(self.values(along)),)
