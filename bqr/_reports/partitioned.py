"""Answering row by row: at once for a table in memory, and lazily for one on Dask."""

import sys
import uuid
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bqr._errors import collected, warn
from bqr._lazy import is_lazy
from bqr._runtime import blas_threads
from bqr._terms.design import Design

_ARGUMENT_PREFIX = "bqr argument "
"""The start of the name of a column that carries an argument to the partitions."""


def row_by_row(
    answer: Callable[..., pd.DataFrame],
    design: Design,
    table: Any,
    extra_columns: Iterable[str] = (),
    **row_values: Any,
) -> Any:
    """Return ``answer(table, **row_values)``, at once in memory, or lazily for a Dask table.

    The answer must consist of blocks, such as one for each τ, that each have a row for every row of
    the table. On Dask it has the same rows in the same order, and a value in `row_values` is one
    number or a Dask Series. Only the design's columns and the `extra_columns` are read.
    """
    if not is_lazy(table):
        for name, value in row_values.items():
            if is_lazy(value):
                raise TypeError(f"{name} is on Dask, and the rows are not. Call .compute() on it.")
        with blas_threads(design.dense_size):
            return answer(table, **row_values)
    import dask
    import dask.dataframe as dd

    if not isinstance(table, dd.DataFrame):
        raise TypeError(
            f"Expected a Dask DataFrame; got its {type(table).__name__}. Pass the whole table, or "
            f"use .to_frame() on a column."
        )
    columns = {name: value for name, value in row_values.items() if isinstance(value, dd.Series)}
    constants = {name: value for name, value in row_values.items() if name not in columns}
    for name, value in constants.items():
        if is_lazy(value) or np.ndim(value):
            raise TypeError(f"With Dask, {name} must be one number or a column of the same table.")

    # One blank row shows the mistakes and warnings that need no data, and the number of blocks.
    names = [*table.columns, *filter(None, table._meta.index.names)]
    blank = pd.DataFrame(dict.fromkeys(names, np.nan), index=[0])
    with collected() as given_warnings:
        blocks = len(answer(blank, **constants, **dict.fromkeys(columns, np.nan)))
    for message, category in given_warnings:
        warn(message, category)

    task = _Task(answer, constants, list(columns), design.dense_size, given_warnings)
    table = table.assign(**{_ARGUMENT_PREFIX + name: value for name, value in columns.items()})
    # Parquet is then read for these columns alone.
    used = {
        *extra_columns,
        *design.input_columns,
        *response_columns(design),
        *(_ARGUMENT_PREFIX + n for n in columns),
    }
    table = table[[name for name in table.columns if str(name) in used]]
    # As a node of the graph the fit is sent once, and under a name of its own it is not hashed.
    shared = dask.delayed(task, name=f"bqr-fit-{uuid.uuid4().hex}", traverse=False)
    whole = table.map_partitions(_run, shared, meta=_run(table._meta, task))
    if blocks == 1:
        return whole
    whole = whole.clear_divisions()
    parts = [whole.map_partitions(_block, k, blocks, meta=whole._meta) for k in range(blocks)]
    return dd.concat(parts, ignore_unknown_divisions=True)


@dataclass(frozen=True)
class _Task:
    """What a partition needs. The user has already seen the `given_warnings`."""

    answer: Callable[..., pd.DataFrame]
    constants: dict[str, Any]
    columns: list[str]
    matrix_size: int
    given_warnings: list[tuple[str, type[Warning]]]


def _run(part: pd.DataFrame, task: _Task) -> pd.DataFrame:
    own = {name: part[_ARGUMENT_PREFIX + name] for name in task.columns}
    with collected() as given_warnings, blas_threads(task.matrix_size):
        result = task.answer(part, **task.constants, **own)
    for warning in given_warnings:
        if warning not in task.given_warnings:
            # A worker's own warnings go only to its log, and distributed's reach the client.
            sys.modules.get("distributed", warnings).warn(*warning)
    return result


def _block(part: pd.DataFrame, k: int, blocks: int) -> pd.DataFrame:
    """Select the k-th of a partition's blocks."""
    rows = len(part) // blocks
    return part.iloc[k * rows : (k + 1) * rows]


def response_columns(design: Design) -> list[str]:
    """Name the columns that the left side of the formula reads."""
    censoring = design.formula.censoring
    return design.response.factor.expression.columns() + (
        censoring.second.columns() if censoring else []
    )
