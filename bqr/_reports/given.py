"""Reading the rows of a forecast: their inputs, their clusters and times, and the given rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression, Factor
from bqr._data.sampling import Sampling
from bqr._data.tables import as_table, column
from bqr._data.variables import Frame, Variable, is_missing, level_label, take
from bqr._errors import listing, warn
from bqr._lazy import is_lazy, refuse_lazy
from bqr._posterior.conditioning import Conditioning, JoinedRows
from bqr._posterior.posterior import Posterior
from bqr._posterior.predictive import Predictive, for_forecasts, predictives
from bqr._reports.arguments import require_law
from bqr._reports.prediction import has_column, read

_NO_CORRELATION = (
    "This fit was saved by an earlier release without its rows, so it does not know how its noise "
    "is correlated. Fit the model again"
)


class Given(NamedTuple):
    """The `table` of ``given=``. `ahead` is as in `JoinedRows`.

    `sampling` may stand in for the columns of clusters and times: the new rows', then these. With
    `warns`, the user is told if the table bears on none of the new rows.
    """

    table: pd.DataFrame
    sampling: Sampling | None = None
    ahead: int | None = None
    warns: bool = False

    @classmethod
    def checked(cls, posterior: Posterior, given: Any, new: Any) -> "Given | None":
        """Read the argument, and refuse it for a fit that has nothing to learn from it."""
        if given is None:
            return None
        refuse_lazy("given=", given, remedy="Pass the recent rows, as a pandas table.")
        require_law(posterior, "given=")
        if posterior.dependent_on and posterior.correlation is None:
            raise ValueError(f"{_NO_CORRELATION} to use given=.")
        if not (posterior.has_groups or posterior.dependent_on):
            raise ValueError(
                "given= needs a model in which rows are related, and this one has no group term, "
                "cluster= or serial=. Add one, such as (1 | subject), or leave given= out."
            )
        # One partition of the new rows may well have no given row.
        return cls(as_table(given), warns=not is_lazy(new))


class ForecastRows(NamedTuple):
    """New rows as `prediction.read` gives them, and their `conditioning` on any given rows."""

    posterior: Posterior
    frame: Frame
    complete: np.ndarray
    conditioning: Conditioning | None

    @classmethod
    def read(cls, posterior: Posterior, table: pd.DataFrame, given: Given | None) -> "ForecastRows":
        """Read the new rows, and the given ones."""
        asked, frame, complete = read(posterior, table)
        if given is None:
            return cls(asked, frame, complete, None)
        joined = _joined_rows(posterior, table, frame, complete, given)
        conditioning = Conditioning(for_forecasts(asked), joined)
        if given.warns and len(given.table) and joined.new and not conditioning.touched.size:
            cause = _why_unused(posterior, table, given.table, joined)
            warn(f"given= bears on none of these rows, so they are answered without it. {cause}")
        return cls(asked, frame, complete, conditioning)

    @property
    def rows(self) -> int:
        """The number of complete rows."""
        return int(self.complete.sum())

    def blocks(self, width: int = 0) -> Iterator[tuple[np.ndarray, Predictive]]:
        """Yield the predictive distribution of all the complete rows, a block at a time."""
        plain = np.arange(self.rows)
        if self.conditioning is not None:
            plain = np.setdiff1d(plain, self.conditioning.touched)
            yield from self.conditioning.blocks(width)
        frame = take(self.frame, plain)
        posterior = for_forecasts(self.posterior.over_new_groups(frame))
        for part, block in predictives(posterior, frame, len(plain), width=width):
            yield plain[part], block

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the predictive quantiles, with shape (levels, complete rows)."""
        values = np.empty((len(levels), self.rows))
        for rows, block in self.blocks():
            values[:, rows] = block.quantiles(levels)
        return values


def sampling_of(posterior: Posterior, table: pd.DataFrame) -> Sampling:
    """Read new rows' clusters and times, to simulate. With no cluster, each row has its own."""
    names = posterior.dependent_on
    if names and posterior.correlation is None:
        warn(f"{_NO_CORRELATION}, or totals over these rows will vary too little.")
    elif lacking := [name for name in names.values() if not has_column(table, name)]:
        if "serial" in names and len(table) > 1:
            warn(
                f"These rows have no column {listing(lacking)}, so their noise is drawn "
                f"independently. Add it to draw paths."
            )
    elif names:
        return _sampling(names, [table])
    return Sampling()


def _joined_rows(
    posterior: Posterior, table: pd.DataFrame, frame: Frame, complete: np.ndarray, given: Given
) -> JoinedRows:
    design, tables = posterior.design, [table, given.table]
    needed = [] if given.sampling else list(posterior.dependent_on.values())
    labels = sorted(factor.name for factor in design.groupings)
    named = [name for name in labels if any(has_column(own, name) for own in tables)]
    needed += named if named or posterior.dependent_on else labels
    for which, own in zip(("The new rows have", "given= has"), tables, strict=True):
        if lacking := [name for name in dict.fromkeys(needed) if not has_column(own, name)]:
            raise ValueError(
                f"{which} no column {listing(lacking)}, which says how the new rows are related "
                f"to the given ones. Add it to both tables."
            )
    try:
        (_, seen, usable), ends = read(posterior, given.table), design.read_response(given.table)
    except (ValueError, TypeError) as error:
        raise type(error)(f"In given=: {error}") from None
    low, high = posterior.domain.bounds
    if (outside := (ends[1] < low) | (ends[0] > high)).any():
        raise ValueError(
            f"In given=, the row with index {given.table.index[outside][0]} has a y outside this "
            f"fit's bounds, {low:g} to {high:g}. Correct it, or fit again with wider bounds=."
        )
    known = ~np.isnan(ends).any(axis=0)
    seen, kept = take(seen, known[usable]), np.append(complete, usable & known)
    # A table with no gaps in an input may have no mask for them.
    sides = (frame, int(complete.sum())), (seen, int((usable & known).sum()))
    both = {
        key: np.concatenate([own.get(key, np.zeros(rows, dtype=bool)) for own, rows in sides])
        for key in frame | seen
    }
    for factor in design.groupings:
        # Read as one column, so that a new group has the same code in both tables.
        variable = design.variables[factor]
        if factor.name in named:
            both[factor] = _codes(variable, tables)[kept]
        else:
            both[factor] = len(variable.levels) + np.arange(kept.sum())
    sampling = given.sampling or _sampling(posterior.dependent_on, tables)
    return JoinedRows(
        both, sampling.take(kept), int(complete.sum()), ends[:, usable & known], given.ahead
    )


def _why_unused(
    posterior: Posterior, new: pd.DataFrame, given: pd.DataFrame, joined: JoinedRows
) -> str:
    """Say why no given row is related to a new one."""
    if not joined.ends.size:
        return "Each given row lacks its response or an input."
    labels = {factor.name for factor in posterior.design.groupings}
    labels |= {name for kind, name in posterior.dependent_on.items() if kind == "cluster"}
    found = []
    for name in sorted(name for name in labels if has_column(new, name)):
        asked, seen = (listing(map(level_label, column(t, name).unique())) for t in (new, given))
        found.append(f"In {name!r} the new rows have {asked}, and given= has {seen}.")
    if not found:
        return f"A given row needs a time in {posterior.dependent_on.get('serial')!r}."
    return f"{' '.join(found)} Spell the labels alike in both tables, or leave given= out."


def _codes(variable: Variable, tables: list[pd.DataFrame]) -> np.ndarray:
    """Number the labels of one column of several tables."""
    found = []
    for table in tables:
        codes = variable.read(table, new_levels=True)
        new, first = np.unique(codes, return_index=True)
        labels = column(table, variable.factor.name).iloc[first[new >= len(variable.levels)]]
        variable = replace(variable, levels=(*variable.levels, *map(level_label, labels)))
        found.append(codes)
    return np.concatenate(found)


def _sampling(names: dict[str, str], tables: list[pd.DataFrame]) -> Sampling:
    """Read clusters and times. A row that lacks either is a cluster of its own."""
    if not names:
        return Sampling()
    cluster, time = np.zeros(sum(map(len, tables)), dtype=int), None
    if "cluster" in names:
        cluster = _codes(Variable(Factor(Expression(names["cluster"]), True), "category"), tables)
    gaps = is_missing(cluster)
    if "serial" in names:
        factor = Factor(Expression(names["serial"]))
        variables = [Variable.learn(factor, table, numeric=True) for table in tables]
        times = [variable.read(table) for variable, table in zip(variables, tables, strict=True)]
        pairs = zip(variables, times, strict=True)
        if len({variable.kind for variable, own in pairs if not np.isnan(own).all()}) > 1:
            raise TypeError(
                f"{factor.name!r} holds different kinds of time in the new rows and in given=. "
                f"Give both the same type."
            )
        time = np.concatenate(times)
        gaps, time = gaps | np.isnan(time), np.nan_to_num(time)
    return Sampling(None, np.where(gaps, -1 - np.arange(len(gaps)), cluster), time, names)
