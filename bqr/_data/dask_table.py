"""Reading a formula's rows from a Dask DataFrame, whose partitions stay on the workers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.candidates import find_candidates
from bqr._data.expressions import Factor
from bqr._data.partitions import Partitions, add
from bqr._data.reading import Losses, Reader, check_enough, warn_of_repeats
from bqr._data.rows import Rows
from bqr._data.source import ROWS_A_BLOCK, RowSource, check_cells, most_gathered
from bqr._data.tables import column, stacked
from bqr._data.variables import Variable, gaps, is_category
from bqr._lazy import is_lazy
from bqr._maths.linalg import chunks

_RUN_ROWS = 20_000
_MOST_GATHERED_VALUES = 10_000_000
_MOST_LEVELS = 1_000_000
_PREVIEW_ROWS, _EXAMPLE_ROWS = 20_000, 500


class _Survey(NamedTuple):
    """The first pass. `examples` has a row for every level of every category.

    `moments` are Σf, Σfw and Σfw² for the frequencies f and the sampling weights w, and
    `weight_ends` are the least and greatest w. `kept` counts the usable rows.
    """

    losses: Losses
    kept: int
    moments: np.ndarray
    weight_ends: tuple[float, float]
    examples: pd.DataFrame | None


def read(reader: Reader, table: Any, terms: Sequence[Sequence[Factor]]) -> RowSource:
    """Read a table, whose `terms` each have some factors. A small one is gathered."""
    reader, table = _with_arguments(reader, table)
    for name in sorted(reader.used):
        column(table._meta, name)
    needed = table[[name for name in table.columns if str(name) in reader.used]]
    raw = _partitions(needed, None)
    survey = raw.total(partial(_survey, reader), partial(_merged, reader))
    if survey.examples is None:
        survey.losses.report(0)
    assert survey.examples is not None
    rows, examples = survey.losses.rows, survey.examples
    response, variables = reader.response(examples), reader.variables(examples)
    if rows <= most_gathered(variables):
        return RowSource.in_memory(_gathered(reader, table, needed, rows), terms)

    check_cells(sum(len(variable.levels) for variable in variables.values()))
    check_enough(survey.kept, survey.moments[0])
    # Sampling weights add up to Kish's effective number of rows, as in `Sampling.settled`.
    factor = survey.moments[1] / survey.moments[2] if np.ptp(survey.weight_ends) else None
    split = partial(_parts, reader, response, variables, factor)
    run = _run(reader, table, split)
    if (found := RowSource.on_dask(replace(raw, rows=rows).map(split), run, terms)) is None:
        return RowSource.in_memory(_gathered(reader, table, needed, rows), terms)
    survey.losses.report(survey.kept)
    reader.checked_bounds(found.rows.ends)
    warn_of_repeats(run, survey.kept / len(run.y))
    return found


def preview(reader: Reader, table: Any) -> pd.DataFrame:
    """Return usable rows from every partition, among which a column varies if it ever does."""
    reader, table = _with_arguments(reader, table)
    for name in sorted(reader.used):
        column(table._meta, name)
    found = _partitions(table, None).total(partial(_previewed, reader), _merged_previews)
    found = table._meta if found is None else found
    return found.drop(columns=[f"{argument}=" for argument in reader.arguments], errors="ignore")


def _previewed(reader: Reader, given: pd.DataFrame) -> pd.DataFrame | None:
    kept = reader.complete(given, is_part=True).kept if len(given) else np.empty(0, dtype=bool)
    return _thinned(given[kept]) if kept.any() else None


def _merged_previews(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    return _thinned(stacked(a, b))


def _thinned(table: pd.DataFrame) -> pd.DataFrame:
    if len(table) <= _PREVIEW_ROWS:
        return table
    wanted = np.zeros(len(table), dtype=bool)
    wanted[np.random.default_rng(0).choice(len(table), _PREVIEW_ROWS // 2, replace=False)] = True
    for _, values in table.items():
        with suppress(TypeError, NotImplementedError):  # Lists have no distinct values.
            wanted[np.flatnonzero(~values.duplicated().to_numpy())[:3]] = True
    return table[wanted]


def _gathered(reader: Reader, table: Any, needed: Any, rows: int) -> Rows:
    # The other columns may show dependence that the model does not declare.
    whole = table if rows * len(table.columns) <= _MOST_GATHERED_VALUES else needed
    gathered = _partitions(whole, rows).total(_unless_empty, stacked)
    return reader.read(gathered)


def _with_arguments(reader: Reader, table: Any) -> tuple[Reader, Any]:
    """Refuse what cannot be read from partitions, and make columns of any Dask Series."""
    if not hasattr(table, "columns") or table.ndim != 2:
        raise TypeError(
            f"Expected a Dask DataFrame; got its {type(table).__name__}. Pass the whole table, or "
            f"use .to_frame() on a column."
        )
    if reader.arguments["serial"] is not None:
        raise ValueError(
            "serial= needs all the rows in order in one place, so it cannot take a Dask DataFrame. "
            "Pass long stretches of the series, such as months, as cluster=, or fit in memory."
        )
    names = dict(reader.arguments)
    for argument, value in reader.arguments.items():
        if is_lazy(value) and hasattr(value, "npartitions") and value.ndim == 1:
            names[argument] = name = f"{argument}="
            table = table.assign(**{name: value})
        elif not (value is None or isinstance(value, str)):
            raise TypeError(
                f"With a Dask DataFrame, {argument}= must name one of its columns; got "
                f"{type(value).__name__}. Add the values as a column."
            )
    return replace(reader, arguments=names), table


def _partitions(table: Any, rows: int | None) -> Partitions[pd.DataFrame]:
    return Partitions(table.to_delayed(), _alone, rows, on_dask=True)


def _alone(table: pd.DataFrame) -> list[pd.DataFrame]:
    return [table]


def _unless_empty(table: pd.DataFrame) -> pd.DataFrame | None:
    return table if len(table) else None


def _survey(reader: Reader, given: pd.DataFrame) -> _Survey:
    nothing = np.zeros(3), (np.inf, -np.inf), None
    if not len(given):
        return _Survey(Losses(0, 0, Counter()), 0, *nothing)
    table, _, frequencies, sampling, losses = reader.complete(given, is_part=True)
    if not len(table):
        return _Survey(losses, 0, *nothing)
    w = np.ones(len(table)) if sampling.weights is None else sampling.weights
    moments = np.array([frequencies.sum(), frequencies @ w, frequencies @ w**2])
    return _Survey(losses, len(table), moments, (w.min(), w.max()), _examples(reader, table))


def _merged(reader: Reader, a: _Survey, b: _Survey) -> _Survey:
    examples = b.examples if a.examples is None else a.examples
    if a.examples is not None and b.examples is not None:
        examples = _examples(reader, stacked(a.examples, b.examples))
    ends = min(a.weight_ends[0], b.weight_ends[0]), max(a.weight_ends[1], b.weight_ends[1])
    return _Survey(add(a.losses, b.losses), a.kept + b.kept, a.moments + b.moments, ends, examples)


def _examples(reader: Reader, table: pd.DataFrame) -> pd.DataFrame:
    wanted = np.arange(len(table)) == 0
    if reader.with_gaps:
        # The first gap and the first value of each column, and enough rows for its median.
        wanted[:: 1 + len(table) // _EXAMPLE_ROWS] = True
        for _, values in table.items():
            wanted[[(empty := gaps(values)).argmax(), empty.argmin()]] = True
    for factor, numeric in reader.inputs.items():
        if is_category(factor, table, numeric=numeric):
            # This refuses text where numbers are needed, before all of it is gathered.
            if numeric:
                Variable.learn(factor, table, numeric=True, lenient=reader.lenient)
            wanted |= ~column(table, factor.name).duplicated().to_numpy()
    if (levels := int(wanted.sum())) > _MOST_LEVELS:
        check_cells(levels)
    return table[wanted]


def _parts(
    reader: Reader,
    response: Variable,
    variables: dict[Factor, Variable],
    weight_factor: float | None,
    given: pd.DataFrame,
) -> Iterator[Rows]:
    if not len(given) or not len((complete := reader.complete(given, is_part=True)).table):
        return
    rows = reader.rows(complete, response, variables)
    weights = rows.sampling.weights
    weights = None if weights is None or weight_factor is None else weights * weight_factor
    counts = rows.counts if weights is None else rows.counts * weights
    rows = replace(rows, counts=counts, sampling=replace(rows.sampling, weights=weights))
    if len(given) <= _RUN_ROWS and len(rows.y):
        yield rows
    else:
        yield from map(rows.take, chunks(len(rows.y), 1, ROWS_A_BLOCK))


def _run(reader: Reader, table: Any, split: Callable[[pd.DataFrame], Iterator[Rows]]) -> Rows:
    """Read the first usable rows, with all their columns."""
    heads: list[pd.DataFrame] = []
    for source in table.to_delayed():
        wanted = _RUN_ROWS - sum(map(len, heads))
        head = Partitions([source], _alone, None, True).total(partial(_head, reader, wanted))
        heads += [head] if len(head) else []
        if sum(map(len, heads)) > _RUN_ROWS / 2:
            break
    given = pd.concat(heads)
    (rows,) = split(given)
    if rows.sampling.is_dependent:
        return rows
    return replace(rows, candidates=find_candidates(given, rows.kept, reader.used))


def _head(reader: Reader, most: int, given: pd.DataFrame) -> pd.DataFrame:
    if not len(given):
        return given
    return given.iloc[np.flatnonzero(reader.complete(given, is_part=True).kept)[:most]]
