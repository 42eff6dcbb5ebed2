"""Reading a formula's rows from a table: checked, and rid of the rows that cannot be used."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data import plausibility
from bqr._data.candidates import find_candidates
from bqr._data.censoring import Censoring, stand_in
from bqr._data.expressions import Expression, Factor
from bqr._data.rows import Rows
from bqr._data.sampling import Sampling, read_sampling
from bqr._data.tables import column, plain_index, raw
from bqr._data.variables import Frame, Variable, gaps
from bqr._errors import listing, warn

FEWEST_ROWS = 5


class Losses(NamedTuple):
    """Of so many `rows`, how many were `dropped` for missing values, and how many `by_column`."""

    rows: int
    dropped: int
    by_column: Counter[str]

    def report(self, kept: int) -> None:
        """Warn of them, or refuse a table that has nothing left."""
        if not self.rows:
            raise ValueError("The data is empty. Pass a table with at least a few rows.")
        where = listing(+self.by_column)
        if not kept and self.dropped:
            raise ValueError(f"Every row has a missing value, in {where}. Fill or leave these out.")
        if not kept:
            raise ValueError(
                "Every weight is zero, so no rows are left. Give some a positive weight."
            )
        if self.dropped:
            warn(f"Dropped {self.dropped} of {self.rows} rows for missing values in {where}.")


class Complete(NamedTuple):
    """The rows of positive weight that have no missing value. `kept` marks them among all."""

    table: pd.DataFrame
    kept: np.ndarray
    frequencies: np.ndarray
    sampling: Sampling
    losses: Losses


@dataclass(frozen=True)
class Reader:
    """What to read. `inputs` marks those that must be numbers.

    `arguments` are `Model`'s ``weights``, ``sampling_weights``, ``cluster`` and ``serial``.
    The inputs `with_gaps` may be missing, and all are read as `Variable.learn` says if `lenient`.
    """

    outcome: Factor
    censoring: Censoring | None
    inputs: dict[Factor, bool]
    arguments: dict[str, Any]
    with_gaps: frozenset[Factor] = frozenset()
    lenient: bool = False

    @cached_property
    def used(self) -> set[str]:
        """The names of all the columns that it reads."""
        named = (name for name in self.arguments.values() if isinstance(name, str))
        return {*self._responses, *self._needed, *named}

    def read(self, given: pd.DataFrame) -> Rows:
        """Read a whole table."""
        if not len(given):
            Losses(0, 0, Counter()).report(0)
        complete = self.complete(given)
        complete.losses.report(len(complete.table))
        rows = self.rows(complete, self.response(complete.table), None)
        if not rows.kept.all():
            dropped = given[~rows.kept]
            variables = {f: v.with_unfitted(dropped) for f, v in rows.variables.items()}
            rows = replace(rows, variables=variables)
        bounds = self.checked_bounds(rows.ends)
        check_enough(len(rows.y), rows.counts.sum())
        counts, sampling = rows.sampling.settled(rows.counts)
        others = [] if sampling.is_dependent else find_candidates(given, rows.kept, self.used)
        rows = replace(rows, counts=counts, ends=bounds, sampling=sampling, candidates=others)
        warn_of_far_values(rows)
        warn_of_repeats(rows)
        return rows

    def complete(self, given: pd.DataFrame, *, is_part: bool = False) -> Complete:
        """Drop rows. Codes of the clusters agree between the parts of a table, if `is_part`."""
        counts, sampling = read_sampling(given, **self.arguments, is_part=is_part)
        responses, needed = self._responses, self._needed
        # A copy, so that later edits to the user's table cannot change the model.
        columns = {name: raw(column(given, name)).copy() for name in responses + needed}
        table = pd.DataFrame(columns, index=plain_index(given.index), copy=False)
        needed = [c for f in self.inputs if f not in self.with_gaps for c in f.expression.columns()]
        alone = needed if self._is_interval else responses + needed
        empty = {name: gaps(table[name]) for name in alone}
        if self._is_interval:
            empty[" and ".join(responses)] = np.all([gaps(table[n]) for n in responses], axis=0)
        kept = counts > 0
        empty = {name: gap & kept for name, gap in (empty | sampling.gaps()).items()}
        missing = np.any(list(empty.values()), axis=0)
        by_column = Counter({name: np.count_nonzero(gap) for name, gap in empty.items()})
        losses = Losses(len(given), int(missing.sum()), by_column)
        if (kept := kept & ~missing).all():
            return Complete(table, kept, counts, sampling, losses)
        return Complete(table[kept], kept, counts[kept], sampling.take(kept), losses)

    def response(self, table: pd.DataFrame) -> Variable:
        """Learn the response."""
        response = Variable.learn(self.outcome, table, numeric=True)
        if response.kind != "number":
            raise TypeError(
                f"The response {self.outcome.name!r} holds times, and must hold numbers. "
                f"Convert it, as with data[...] / pd.Timedelta(hours=1)."
            )
        return response

    def variables(self, table: pd.DataFrame) -> dict[Factor, Variable]:
        """Learn the inputs."""
        found = {
            factor: Variable.learn(factor, table, numeric=must, lenient=self.lenient)
            for factor, must in self.inputs.items()
        }
        return {f: v.keeping_gaps(table) if f in self.with_gaps else v for f, v in found.items()}

    def rows(
        self, complete: Complete, response: Variable, variables: dict[Factor, Variable] | None
    ) -> Rows:
        """Read the values, learning the `variables` if they are None. Counts are not settled."""
        (table, kept, counts, sampling, _), bounds = complete, None
        if self.censoring:
            bounds = self.censoring.read(response, table)
            # A row that may lie anywhere says nothing.
            kept[kept] = known = np.isfinite(bounds).any(axis=0)
            table, bounds = table[known], bounds[:, known]
            counts, sampling = counts[known], sampling.take(known)
        y = response.read(table) if bounds is None else stand_in(bounds)
        variables = self.variables(table) if variables is None else variables
        frame = Frame()
        for variable in variables.values():
            frame |= variable.entries(table, training=True)
        return Rows(table, kept, response, variables, frame, y, counts, bounds, sampling)

    def checked_bounds(self, bounds: np.ndarray | None) -> np.ndarray | None:
        """Refuse rows that are all open, unless they were inspected once each, at varied limits.

        Returns None if no row is censored.
        """
        if bounds is None:
            return None
        finite = np.isfinite(bounds)
        if finite.all(axis=0).any():
            return None if (bounds[0] == bounds[1]).all() else bounds
        is_current_status = (
            bool(finite.any(axis=1).all()) and len(np.unique(bounds[finite])) >= FEWEST_ROWS
        )
        if not (is_current_status and self._is_interval):
            raise ValueError(
                "All rows are censored, so the spread of y cannot be learnt. Check the coding of "
                "the event or status: a fit needs some rows that were seen exactly, or between two "
                "limits."
                + " If each row was inspected once, write between(low, high)."
                * is_current_status
            )
        return bounds

    @property
    def _responses(self) -> list[str]:
        second = self.censoring.second.columns() if self.censoring else []
        return self.outcome.expression.columns() + second

    @property
    def _needed(self) -> list[str]:
        return [name for factor in self.inputs for name in factor.expression.columns()]

    @property
    def _is_interval(self) -> bool:
        return self.censoring is not None and self.censoring.kind == "between"


def check_enough(rows: int, total: float) -> None:
    """Refuse too few rows, whose weights add up to `total`."""
    if rows < FEWEST_ROWS and total < FEWEST_ROWS:
        raise ValueError(
            f"Too few rows: got {rows}, and a fit needs at least {FEWEST_ROWS}. Add data."
        )
    if total < FEWEST_ROWS - 1e-9:
        raise ValueError(
            f"Too few rows: the weights add up to {total:g}, and a fit needs {FEWEST_ROWS}. A "
            f"weight counts how often its row was seen; pass relative weights as sampling_weights=."
        )


def warn_of_far_values(rows: Rows, expansion: np.ndarray | None = None) -> None:
    """Check each column of numbers. A sample's rows each stand for `expansion` rows."""
    responses = [rows.response] if rows.ends is None else []
    numbers = [v.factor for v in (*responses, *rows.variables.values()) if v.kind == "number"]
    # Each column as the user gave it, since a transform would disguise a code.
    for name in dict.fromkeys(name for factor in numbers for name in factor.expression.columns()):
        values = Variable(Factor(Expression(name)), "number").read(rows.table)
        if (seen := ~np.isnan(values)).any():
            own = None if expansion is None else expansion[seen]
            plausibility.warn_of_far_values(name, values[seen], own)
    if rows.ends is not None:
        plausibility.warn_of_far_values(rows.response.factor.name, rows.y, expansion)


def warn_of_repeats(rows: Rows, expansion: float = 1.0) -> None:
    """Check the weights and the copied rows, in a table or in one of `expansion` runs of it."""
    columns, frequencies = [rows.y, *rows.frame.values()], rows.sampling.frequencies(rows.counts)
    if plausibility.warn_of_relative_weights(columns, frequencies, expansion):
        return
    if (exact := rows.exact) and exact.sampling.cluster is None:
        inputs, counts = list(exact.frame.values()), exact.sampling.frequencies(exact.counts)
        plausibility.warn_of_repeated_rows(exact.y, inputs, counts)
