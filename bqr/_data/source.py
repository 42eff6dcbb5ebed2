"""The source of a fit's rows. A small table is one block of rows, and a large one is many.

A fit reads all the rows only through sums over the blocks. Whatever needs single rows, such as the
choice of bases and the checks, reads those that are *at hand*: all of a small table, and a weighted
sample of a large one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.partitions import Partitions
from bqr._data.reading import warn_of_far_values
from bqr._data.rows import Rows
from bqr._data.sampler import Cells, Census, Sample, Sampler, cells_of
from bqr._data.sampling import check_clusters
from bqr._data.variables import Variable
from bqr._maths.linalg import chunks

ROWS_AT_HAND, ROWS_A_CELL = 50_000, 150
ROWS_A_BLOCK = 2**17
MOST_CELLS = 20_000
_MOST_ROWS_FOR_CELLS = 1_000_000


@dataclass(frozen=True)
class RowSource:
    """All the rows in `blocks`, and those `at_hand`.

    `contiguous` is rows that keep their neighbours, and so show any dependence: the whole table if
    it is in memory. `cells` are the combinations of levels that the formula tells apart.
    """

    blocks: Partitions[Rows]
    at_hand: Sample
    contiguous: Rows
    cells: Cells

    @classmethod
    def in_memory(cls, rows: Rows, terms: Sequence[Sequence[Factor]]) -> "RowSource":
        """Read a table, whose `terms` each have some factors."""
        whole = cls.of_whole(rows, cells_of(rows.variables, terms))
        return replace(whole, at_hand=whole.sample(ROWS_AT_HAND, ROWS_A_CELL))

    @classmethod
    def of_whole(cls, rows: Rows, cells: Cells) -> "RowSource":
        """Keep all the rows at hand."""
        parts = list(chunks(len(rows.y), 1, ROWS_A_BLOCK))
        blocks = Partitions(parts, partial(_taken, rows), len(rows.y))
        return cls(blocks, Sample.whole(rows), rows, cells)

    @classmethod
    def on_dask(
        cls, blocks: Partitions[Rows], contiguous: Rows, terms: Sequence[Sequence[Factor]]
    ) -> "RowSource | None":
        """Read it in two passes. Returns None if it has so many cells that it must be gathered."""
        cells = cells_of(contiguous.variables, terms)
        census = blocks.total(partial(Census.of, cells), Census.merge)
        if census.cell_count > MOST_CELLS and census.rows <= 2 * _MOST_ROWS_FOR_CELLS:
            return None
        check_cells(census.cell_count)
        if census.clusters is not None:
            check_clusters(int(census.clusters.sum()), contiguous.sampling.names["cluster"])
        rows_a_cell = min(ROWS_A_CELL, _MOST_ROWS_FOR_CELLS // max(census.cell_count, 1))
        sampler = Sampler(census, cells, ROWS_AT_HAND, rows_a_cell, with_tails=True)
        drawn = blocks.total(sampler.draw, sampler.merge)
        warn_of_far_values(*sampler.tails(drawn))
        return cls(blocks, sampler.sample(drawn, census.total / census.rows), contiguous, cells)

    @property
    def rows(self) -> Rows:
        """The rows at hand, whose counts add up to those of the whole table."""
        return self.at_hand.rows

    def sample(self, size: int, rows_a_cell: int) -> Sample:
        """Draw about `size` rows, and some from every cell. If that is most of them, give all."""
        rows = self.rows
        if len(rows.y) <= 2 * max(size, rows_a_cell * most_levels(rows.variables)):
            return self.at_hand
        blocks = self.blocks if self.at_hand.is_whole else RowSource.of_whole(rows, {}).blocks
        census = blocks.total(partial(Census.of, self.cells), Census.merge)
        if len(rows.y) <= 2 * rows_a_cell * census.cell_count:
            return self.at_hand
        sampler = Sampler(census, self.cells, size, rows_a_cell)
        return sampler.sample(blocks.total(sampler.draw, sampler.merge), self.at_hand.mean_count)

    def mapped(self, change: Callable[[Rows], tuple[Rows, np.ndarray]]) -> "RowSource":
        """Change every block. `change` returns the rows that it keeps, and a mask of them."""
        rows, kept = change(self.rows)
        if rows is self.rows:
            return self
        if self.at_hand.is_whole:
            sampling = rows.sampling if kept.all() else rows.sampling.renumbered()
            return RowSource.of_whole(replace(rows, sampling=sampling), self.cells)
        even = self.at_hand.even[kept]  # type: ignore[index]
        return RowSource(
            self.blocks.map(partial(_changed, change)),
            self.at_hand._replace(rows=rows, even=even),
            change(self.contiguous)[0],
            self.cells,
        )

    def of_sample(self, sample: Sample) -> "RowSource":
        """Return a sample as a table of its own, like a smaller one from the same population."""
        rows = sample.alone()
        return RowSource.of_whole(replace(rows, sampling=rows.sampling.renumbered()), self.cells)


def most_levels(variables: dict[Factor, Variable]) -> int:
    """Return the number of levels of the category that has most."""
    return max((len(variable.levels) for variable in variables.values()), default=0)


def most_gathered(variables: dict[Factor, Variable]) -> int:
    """Return the most rows of a table on Dask of which a sample would be more than half."""
    return 2 * max(ROWS_AT_HAND, min(ROWS_A_CELL * most_levels(variables), _MOST_ROWS_FOR_CELLS))


def check_cells(count: int) -> None:
    """Refuse a Dask table whose sample would not fit on the driver."""
    if count > MOST_CELLS:
        raise ValueError(
            f"The formula's categories have at least {count:,} levels, and on a Dask table of more "
            f"than {2 * _MOST_ROWS_FOR_CELLS:,} rows the limit is {MOST_CELLS:,}. Pass the groups "
            f"as cluster=, which has no limit, or fit the table in memory."
        )


def _taken(rows: Rows, part: slice) -> Iterator[Rows]:
    yield rows if part.stop - part.start == len(rows.y) else rows.take(part)


def _changed(change: Callable[[Rows], tuple[Rows, np.ndarray]], rows: Rows) -> Iterator[Rows]:
    if len((changed := change(rows)[0]).y):
        yield changed
