"""A large table: its parts, for sums over all rows, and a weighted sample, for all else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Factor
from bqr._data.partitions import Partitions
from bqr._data.reading import warn_of_far_values
from bqr._data.rows import Rows
from bqr._data.sampling import check_clusters
from bqr._data.series import Series
from bqr._data.strata import Strata, cell_codes, row_hashes
from bqr._data.variables import Variable
from bqr._maths.linalg import chunks

SAMPLE_ROWS, ROWS_A_CELL = 50_000, 150
MOST_CELLS = 20_000
_MOST_ROWS_FOR_CELLS = 1_000_000
ROWS_A_PART = 2**17
CLUSTER_BINS = 2**13
_ROW_BINS = 2**12
_MOST_COPIES = 1.5

Cells = dict[tuple[Factor, ...], list[Factor]]


@dataclass(frozen=True)
class LargeTable:
    """A row of the `sample` is counted for all the rows that it stands for.

    With the counts `alone`, the sample is like a small table from the same source. Its `even` rows
    were drawn with no regard to their values. `cluster_sizes` has the rows in each bin of the
    clusters' codes. `run` is rows that keep their neighbours, and so show dependence: the whole
    table if it is in memory.
    """

    parts: Partitions[Rows]
    sample: Rows
    alone: np.ndarray
    even: np.ndarray
    cluster_sizes: np.ndarray | None
    run: Rows
    series: Series | None = None

    @classmethod
    def in_memory(cls, rows: Rows, terms: Sequence[Sequence[Factor]]) -> "LargeTable | None":
        """Return it, if a sample would save work. A panel of series must stay whole."""
        if len(rows.y) <= most_whole(rows.variables):
            return None
        if (series := Series.of(rows)) is None and rows.sampling.time is not None:
            return None
        slices = list(chunks(len(rows.y), 1, ROWS_A_PART))
        parts = Partitions(slices, partial(_taken, rows), len(rows.y))
        census = parts.total(partial(Census.of, _cells(rows.variables, terms)), Census.merge)
        if census.cell_count > min(MOST_CELLS, len(rows.y) / (2 * ROWS_A_CELL)):
            return None
        return replace(cls.of(parts, census, rows, terms), series=series)

    @classmethod
    def on_dask(
        cls, parts: Partitions[Rows], run: Rows, terms: Sequence[Sequence[Factor]]
    ) -> "LargeTable | None":
        """Read it in two passes. Returns None if it has so many cells that it must be whole."""
        census = parts.total(partial(Census.of, _cells(run.variables, terms)), Census.merge)
        if census.cell_count > MOST_CELLS and census.bins.sum() <= 2 * _MOST_ROWS_FOR_CELLS:
            return None
        check_cells(census.cell_count)
        if census.cluster_sizes is not None:
            check_clusters(int((census.cluster_sizes > 0).sum()), run.sampling.names["cluster"])
        return cls.of(parts, census, run, terms)

    @classmethod
    def of(
        cls, parts: Partitions[Rows], census: "Census", run: Rows, terms: Sequence[Sequence[Factor]]
    ) -> "LargeTable":
        """Draw the sample."""
        rows = census.bins.sum()
        strata = Strata(
            rate=SAMPLE_ROWS / rows,
            mean_count=census.total / rows,
            ranges={f: ends for f, ends in census.ranges.items() if f is not None},
            response_range=census.ranges[None] if parts.on_dask else None,
            cells=_cells(run.variables, terms),
            rows_a_cell=min(ROWS_A_CELL, _MOST_ROWS_FOR_CELLS // max(census.cell_count, 1)),
            # A bin's count has a variance of its mean times the copies that a typical row has.
            repeat=census.bins.var() > _MOST_COPIES * census.bins.mean(),
        )
        drawn = parts.total(strata.draw, strata.merge)
        if parts.on_dask:
            tails = strata.sample(drawn, by_response=True)
            warn_of_far_values(tails.rows, 1 / tails.chances)
        sample, chances, even = strata.sample(drawn)
        expansion, sampling = _raked(sample, chances, census), sample.sampling
        if sampling.cluster is not None:
            sampling = replace(
                sampling, cluster=np.unique(sampling.cluster, return_inverse=True)[1]
            )
        alone = np.minimum(sample.counts * expansion, strata.mean_count)
        sample = replace(
            sample,
            counts=sample.counts * expansion,
            bounds=sample.bounds if census.censored else None,
            sampling=sampling,
        )
        return cls(parts, sample, alone, even, census.cluster_sizes, run)

    def even_rows(self) -> Rows:
        """Return a simple sample, in a random order. Rows were drawn by weight, so have none."""
        rows = self.sample.take(np.flatnonzero(self.even))
        return replace(
            rows, counts=np.ones(len(rows.y)), sampling=replace(rows.sampling, weights=None)
        )


class Census(NamedTuple):
    """What the sample's design needs of all the rows. `bins` counts them by their hashes."""

    total: float
    bins: np.ndarray
    ranges: dict[Factor | None, tuple[float, float]]
    cell_totals: dict[tuple[Factor, ...], pd.Series]
    censored: int
    cluster_sizes: np.ndarray | None

    @classmethod
    def of(cls, cells: Cells, rows: Rows) -> "Census":
        """Summarise a part."""
        numbers = {
            f: rows.frame[f] for f, variable in rows.variables.items() if not variable.levels
        }
        totals, sizes = {}, None
        for factors in cells:
            codes, names = cell_codes(rows, factors)
            totals[factors] = pd.Series(np.bincount(codes, rows.counts), names)
        if rows.sampling.cluster is not None:
            frequencies = rows.sampling.frequencies(rows.counts)
            sizes = np.bincount(rows.sampling.cluster % CLUSTER_BINS, frequencies, CLUSTER_BINS)
        return cls(
            rows.total,
            np.bincount((row_hashes(rows) % _ROW_BINS).astype(np.intp), minlength=_ROW_BINS),
            {key: _ends(values) for key, values in [*numbers.items(), (None, rows.y)]},
            totals,
            0 if rows.bounds is None else int((rows.bounds[0] < rows.bounds[1]).sum()),
            sizes,
        )

    def merge(self, other: "Census") -> "Census":
        """Merge two summaries."""
        return Census(
            self.total + other.total,
            self.bins + other.bins,
            {key: _ends(np.array([own, other.ranges[key]])) for key, own in self.ranges.items()},
            {k: own.add(other.cell_totals[k], fill_value=0) for k, own in self.cell_totals.items()},
            self.censored + other.censored,
            None if self.cluster_sizes is None else self.cluster_sizes + other.cluster_sizes,
        )

    @property
    def cell_count(self) -> int:
        """The number of levels, and of crossed levels, that the terms tell apart."""
        return sum(map(len, self.cell_totals.values()))


def most_whole(variables: dict[Factor, Variable]) -> int:
    """Return the most rows of which a sample would be more than half."""
    levels = sum(len(variable.levels) for variable in variables.values())
    return 2 * max(SAMPLE_ROWS, min(ROWS_A_CELL * levels, _MOST_ROWS_FOR_CELLS))


def check_cells(count: int) -> None:
    """Refuse a Dask table whose sample would not fit on the driver."""
    if count > MOST_CELLS:
        raise ValueError(
            f"The formula's categories have at least {count:,} levels, and on a Dask table of more "
            f"than {2 * _MOST_ROWS_FOR_CELLS:,} rows the limit is {MOST_CELLS:,}. Pass the groups "
            f"as cluster=, which has no limit, or fit the table in memory."
        )


def _taken(rows: Rows, part: slice) -> Iterator[Rows]:
    yield rows.take(part)


def _ends(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _cells(variables: dict[Factor, Variable], terms: Sequence[Sequence[Factor]]) -> Cells:
    cells: Cells = {}
    for factors in terms:
        if categories := tuple(f for f in factors if variables[f].levels):
            numbers = cells.setdefault(categories, [])
            numbers += [f for f in factors if f not in categories and f not in numbers]
    return cells


def _raked(sample: Rows, chances: np.ndarray, census: Census) -> np.ndarray:
    """Return 1/chance, scaled so that the finest cells have their known totals."""
    codes, totals = np.zeros(len(chances), np.intp), np.array([census.total])
    if census.cell_totals:
        factors = max(census.cell_totals, key=lambda key: len(census.cell_totals[key]))
        codes, names = cell_codes(sample, factors)
        totals = census.cell_totals[factors].loc[names].to_numpy()
    # Each row stands for itself, and the scale is on the others that it stands for.
    others, seen = 1 / chances - 1, np.bincount(codes, sample.counts)
    expected = np.bincount(codes, others * sample.counts)
    return 1 + others * (np.maximum(totals - seen, 0) / np.maximum(expected, 1e-300))[codes]
