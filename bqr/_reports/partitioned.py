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

_EXTRA = "bqr argument "
"""Starts the name of a column that carries an argument to the partitions."""


def row_by_row(
    answer: Callable[..., pd.DataFrame],
    design: Design,
    table: Any,
    also: Iterable[str] = (),
    **each: Any,
) -> Any:
    """Return ``answer(table, **each)``, which is blocks of one row for each of the table's.

    A Dask DataFrame gives one with the same rows in the same order: each block has a partition for
    each of the table's. Beside it, a value in `each` is one number or a Dask Series. The answer
    reads the columns of the design, and `also` some others.
    """
    if not is_lazy(table):
        for name, value in each.items():
            if is_lazy(value):
                raise TypeError(f"{name} is on Dask, and the rows are not. Call .compute() on it.")
        with blas_threads(design.dense_size):
            return answer(table, **each)
    import dask
    import dask.dataframe as dd

    if not isinstance(table, dd.DataFrame):
        raise TypeError(
            f"Expected a Dask DataFrame; got its {type(table).__name__}. Pass the whole table, or "
            f"use .to_frame() on a column."
        )
    columns = {name: value for name, value in each.items() if isinstance(value, dd.Series)}
    single = {name: value for name, value in each.items() if name not in columns}
    for name, value in single.items():
        if is_lazy(value) or np.ndim(value):
            raise TypeError(f"With Dask, {name} must be one number or a column of the same table.")

    # One blank row shows the mistakes and warnings that need no data, and the number of blocks.
    names = [*table.columns, *filter(None, table._meta.index.names)]
    blank = pd.DataFrame(dict.fromkeys(names, np.nan), index=[0])
    with collected() as said:
        blocks = len(answer(blank, **single, **dict.fromkeys(columns, np.nan)))
    for message, category in said:
        warn(message, category)

    task = _Task(answer, single, list(columns), design.dense_size, said)
    table = table.assign(**{_EXTRA + name: value for name, value in columns.items()})
    # Parquet is then read for these columns alone.
    used = {
        *also,
        *design.input_columns,
        *response_columns(design),
        *(_EXTRA + n for n in columns),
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
    """What a partition needs. `said` has the warnings that the user has already seen."""

    answer: Callable[..., pd.DataFrame]
    single: dict[str, Any]
    columns: list[str]
    matrix_size: int
    said: list[tuple[str, type[Warning]]]


def _run(part: pd.DataFrame, task: _Task) -> pd.DataFrame:
    own = {name: part[_EXTRA + name] for name in task.columns}
    with collected() as said, blas_threads(task.matrix_size):
        result = task.answer(part, **task.single, **own)
    for warning in said:
        if warning not in task.said:
            # A worker's own warnings go only to its log, and distributed's reach the client.
            sys.modules.get("distributed", warnings).warn(*warning)
    return result


def _block(part: pd.DataFrame, k: int, blocks: int) -> pd.DataFrame:
    rows = len(part) // blocks
    return part.iloc[k * rows : (k + 1) * rows]


def response_columns(design: Design) -> list[str]:
    """Name the columns that the left side of the formula reads."""
    censoring = design.formula.censoring
    return design.response.factor.expression.columns() + (
        censoring.second.columns() if censoring else []
    )
