"""Rows in parts, which are read only through summaries that can be merged in any order."""

import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Generic, TypeVar

from bqr._maths.linalg import in_threads

Part = TypeVar("Part")
Other = TypeVar("Other")
Summary = TypeVar("Summary")

MOST_KEPT_VALUES = 40_000_000
"""What is made from the rows of a table in memory is kept between passes, up to this: 320 MB."""
_FAN_IN = 8


def add(a: Any, b: Any) -> Any:
    """Add two summaries: numbers, arrays, None, or tuples and lists of these."""
    if isinstance(a, tuple | list):
        sums = list(map(add, a, b))
        return a._make(sums) if hasattr(a, "_make") else sums
    return None if a is None else operator.add(a, b)


@dataclass(frozen=True)
class Partitions(Generic[Part]):
    """`read` turns each of the `sources` into parts. They have so many `rows` in all.

    On Dask the sources are delayed tables, and the functions that are passed here run on workers.
    """

    sources: Sequence[Any]
    read: Callable[[Any], Iterable[Part]]
    rows: int | None
    on_dask: bool = False

    @classmethod
    def of(cls, part: Part, rows: int) -> "Partitions[Part]":
        """Hold one part, which has all the rows."""
        return cls([[part]], iter, rows)

    def map(self, make: Callable[[Part], Iterable[Other]]) -> "Partitions[Other]":
        """Turn each part into any number of others, afresh in every pass."""
        read = partial(_chained, self.read, make)
        return Partitions(self.sources, read, self.rows, self.on_dask)

    def has_room(self, values_a_row: float) -> bool:
        """Say whether so much can be kept between passes."""
        return not self.on_dask and (self.rows or 0) * values_a_row <= MOST_KEPT_VALUES

    def kept(self, values_a_row: float) -> "Partitions[Part]":
        """Make the parts once for all passes, if there is room."""
        if not self.has_room(values_a_row):
            return self
        made = in_threads(lambda source: list(self.read(source)), self.sources)
        return replace(self, sources=list(made), read=iter)

    def __iter__(self) -> Iterator[Part]:
        """Read the parts one by one, in this process."""
        for source in self.sources:
            yield from self.read(source)

    def total(
        self,
        summarise: Callable[[Part], Summary],
        merge: Callable[[Summary, Summary], Summary] = add,
    ) -> Summary:
        """Make one pass. The order of merging is fixed, so no schedule can change the rounding."""
        task = partial(_summary, self.read, summarise, merge)
        if not self.on_dask:
            return _merged(merge, in_threads(task, self.sources))
        import dask

        # As a node of the graph the task is sent once, and under its own name it is not hashed.
        shared = dask.delayed(task, name=f"bqr-pass-{uuid.uuid4().hex}", traverse=False)
        level = [dask.delayed(_counted)(shared, source) for source in self.sources]
        while len(level) > 1:
            groups = (level[j : j + _FAN_IN] for j in range(0, len(level), _FAN_IN))
            level = [dask.delayed(partial(_merged_counts, merge))(*group) for group in groups]
        rows, summary = level[0].compute()
        if self.rows is not None and rows != self.rows:
            raise ValueError(
                f"The Dask table changed between two readings, from {self.rows:,} rows to "
                f"{rows:,}. Fit files that nobody is writing, and give any sampling a seed."
            )
        return summary


def _chained(read: Callable, make: Callable, source: Any) -> Iterator[Any]:
    for part in read(source):
        yield from make(part)


def _summary(read: Callable, summarise: Callable, merge: Callable, source: Any) -> Any:
    return _merged(merge, map(summarise, read(source)))


def _merged(merge: Callable, summaries: Iterable[Any]) -> Any:
    """Merge those that are not None, which stands for no rows."""
    found = (summary for summary in summaries if summary is not None)
    return reduce(merge, found, next(found, None))


def _counted(task: Callable, table: Any) -> tuple[int, Any]:
    return len(table), task(table)


def _merged_counts(merge: Callable, *counted: tuple[int, Any]) -> tuple[int, Any]:
    rows, summaries = zip(*counted, strict=True)
    return sum(rows), _merged(merge, summaries)
