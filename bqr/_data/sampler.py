"""A weighted, stratified sample of rows, drawn in one pass over blocks that come in any order.

Each row has a key: a hash of its values on (0, 1), divided by its relative weight. It is taken if
that is under a threshold, which is the sampling rate or, if larger, the (k + 1)-th least key in any
of its strata. Given the other rows' keys, its chance is then the threshold times its relative
weight (priority sampling: Duffield, Lund and Thorup 2007). So a thin stratum is taken whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Factor
from bqr._data.plausibility import hashes
from bqr._data.rows import Rows
from bqr._data.variables import Variable

_SAMPLED_ROWS_A_RANGE_ROW = 2500
"""Each range of a number gives at least one row for so many in the sample."""
_ROWS_A_RESPONSE_RANGE = 5
_MOST_UNTHINNED = 150_000
_NEAREST_END = 2.0**-24
_RANGES_AN_OCTAVE_BITS = 2
_HASH_BINS = 2**12
_MOST_COPIES = 1.5

Cells = dict[tuple[Factor, ...], list[Factor]]
"""The categories whose levels a term crosses, and the numbers that such terms read."""


class Sample(NamedTuple):
    """Rows whose counts include all the rows that they stand for.

    The `even` ones were drawn with no regard to their values; it is None if all rows are here.
    `mean_count` is that of a row of the whole table.
    """

    rows: Rows
    even: np.ndarray | None
    mean_count: float

    @classmethod
    def whole(cls, rows: Rows) -> "Sample":
        """Take every row."""
        return cls(rows, None, rows.total / len(rows.y))

    @property
    def is_whole(self) -> bool:
        """Whether it has every row."""
        return self.even is None

    def alone(self) -> Rows:
        """Return the rows, each standing for itself. They were drawn by weight, so have none."""
        counts = np.minimum(self.rows.counts, self.mean_count)
        return replace(self.rows, counts=counts, sampling=replace(self.rows.sampling, weights=None))

    def simple(self) -> Rows:
        """Return a simple random sample, in a random order."""
        if self.even is None:
            return self.rows
        rows = self.alone().take(np.flatnonzero(self.even))
        return replace(rows, counts=np.ones(len(rows.y)))


class Census(NamedTuple):
    """What the sample's design needs to know of all the rows.

    `hashed` counts them by their hashes, and `clusters` marks the hashes of the clusters.
    """

    total: float
    hashed: np.ndarray
    ranges: dict[Factor | None, tuple[float, float]]
    cell_totals: dict[tuple[Factor, ...], pd.Series]
    censored: int
    clusters: np.ndarray | None

    @classmethod
    def of(cls, cells: Cells, rows: Rows) -> "Census":
        """Summarise a block."""
        numbers = [(f, rows.frame[f]) for f, v in rows.variables.items() if not v.levels]
        totals, cluster = {}, rows.sampling.cluster
        for factors in cells:
            codes, names = cell_codes(rows, factors)
            totals[factors] = pd.Series(np.bincount(codes, rows.counts), names)
        return cls(
            rows.total,
            np.bincount((row_hashes(rows) % _HASH_BINS).astype(np.intp), minlength=_HASH_BINS),
            {key: _ends(values) for key, values in [*numbers, (None, rows.y)]},
            totals,
            0 if rows.ends is None else int((rows.ends[0] < rows.ends[1]).sum()),
            None if cluster is None else np.bincount(cluster % _HASH_BINS, None, _HASH_BINS) > 0,
        )

    def merge(self, other: "Census") -> "Census":
        """Merge two summaries."""
        return Census(
            self.total + other.total,
            self.hashed + other.hashed,
            {key: _ends(np.array([own, other.ranges[key]])) for key, own in self.ranges.items()},
            {k: own.add(other.cell_totals[k], fill_value=0) for k, own in self.cell_totals.items()},
            self.censored + other.censored,
            None if self.clusters is None else self.clusters | other.clusters,
        )

    @property
    def rows(self) -> int:
        """The number of rows."""
        return int(self.hashed.sum())

    @property
    def cell_count(self) -> int:
        """The number of levels, and of crossed levels, that the terms tell apart."""
        return sum(map(len, self.cell_totals.values()))

    @property
    def has_copies(self) -> bool:
        """Whether rows repeat. A hash's count has a variance of its mean times a row's copies."""
        return bool(self.hashed.var() > _MOST_COPIES * self.hashed.mean())


class Drawn(NamedTuple):
    """Rows that may yet be in the sample, and their keys."""

    rows: Rows
    keys: np.ndarray


@dataclass(frozen=True)
class Sampler:
    """Draws about `size` rows of a table of which there is a `census`.

    Each of the `cells` gives at least `rows_a_cell` rows, and those at the ends of its numbers.
    `with_tails`, the draw also keeps some rows from the far tails of y.
    """

    census: Census
    cells: Cells
    size: int
    rows_a_cell: int
    with_tails: bool = False

    def draw(self, rows: Rows) -> Drawn:
        """Summarise a block."""
        # The size enters the hash, so that a sample of a sample has keys of its own.
        bits = pd.util.hash_array(row_hashes(rows) + np.uint64(self.size))
        if self.census.has_copies:
            # Copies would otherwise be taken all together or not at all.
            bits = pd.util.hash_array(bits.sum() + np.arange(len(bits), dtype=np.uint64))
        keys = (bits >> np.uint64(11)) * (2.0**-53 * self._mean_count) / rows.counts
        return self._thinned(Drawn(rows, keys.astype(np.float32)))

    def merge(self, a: Drawn, b: Drawn) -> Drawn:
        """Merge two summaries."""
        both = Drawn(a.rows.followed_by(b.rows), np.concatenate([a.keys, b.keys]))
        return self._thinned(both) if len(both.keys) > _MOST_UNTHINNED else both

    def sample(self, drawn: Drawn, mean_count: float) -> Sample:
        """Return the sample, in the order of its keys."""
        taken, chances = self._taken(drawn, self._by_inputs(drawn))
        rows = drawn.rows.take(taken)
        rows = replace(
            rows,
            counts=rows.counts * self._expansion(rows, chances),
            ends=rows.ends if self.census.censored else None,
        )
        return Sample(rows, drawn.keys[taken] < self._rate, mean_count)

    def tails(self, drawn: Drawn) -> tuple[Rows, np.ndarray]:
        """Return rows that show the tails of y too, and the number that each stands for.

        In a fit they would look like a pattern.
        """
        taken, chances = self._taken(drawn, self._thresholds(drawn))
        return drawn.rows.take(taken), 1 / chances

    @property
    def _rate(self) -> float:
        return self.size / self.census.rows

    @property
    def _mean_count(self) -> float:
        return self.census.total / self.census.rows

    def _taken(self, drawn: Drawn, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (taken,) = (drawn.keys < thresholds).nonzero()
        taken = taken[np.lexsort([drawn.rows.y[taken], drawn.keys[taken]])]
        return taken, np.minimum(thresholds[taken] * drawn.rows.counts[taken] / self._mean_count, 1)

    def _expansion(self, rows: Rows, chances: np.ndarray) -> np.ndarray:
        """Return 1/chance, scaled so that the finest cells have their known totals."""
        known = self.census.cell_totals
        codes, totals = np.zeros(len(chances), np.intp), np.array([self.census.total])
        if known:
            factors = max(known, key=lambda key: len(known[key]))
            codes, names = cell_codes(rows, factors)
            totals = known[factors].loc[names].to_numpy()
        # Each row stands for itself, and the scale is on the others that it stands for.
        others, seen = 1 / chances - 1, np.bincount(codes, rows.counts)
        expected = np.bincount(codes, others * rows.counts)
        return 1 + others * (np.maximum(totals - seen, 0) / np.maximum(expected, 1e-300))[codes]

    def _thinned(self, drawn: Drawn) -> Drawn:
        # The row that sets a threshold must stay until the end.
        (wanted,) = (drawn.keys <= self._thresholds(drawn)).nonzero()
        return Drawn(drawn.rows.take(wanted), drawn.keys[wanted])

    def _thresholds(self, drawn: Drawn) -> np.ndarray:
        if not self.with_tails:
            return self._by_inputs(drawn)
        codes = _range_codes(drawn.rows.y, *self.census.ranges[None])
        own = _next_least(codes, drawn.keys, _ROWS_A_RESPONSE_RANGE)[codes]
        return np.maximum(own, self._by_inputs(drawn))

    def _by_inputs(self, drawn: Drawn) -> np.ndarray:
        rows, keys = drawn
        thresholds = np.full(len(keys), self._rate, np.float32)
        for codes, least in self._strata(rows):
            np.maximum(thresholds, _next_least(codes, keys, least)[codes], out=thresholds)
        for factors, numbers in self.cells.items():
            for number in numbers:
                codes, values = cell_codes(rows, factors)[0], rows.frame[number]
                for sign in (1, -1):
                    ends = np.full(codes.max() + 1, -np.inf)
                    np.maximum.at(ends, codes, sign * values)
                    # The rows at a cell's end are a stratum of their own.
                    (at_end,) = (sign * values == ends[codes]).nonzero()
                    own = _next_least(codes[at_end], keys[at_end], 2)[codes[at_end]]
                    thresholds[at_end] = np.maximum(thresholds[at_end], own)
        return thresholds

    def _strata(self, rows: Rows) -> Iterator[tuple[np.ndarray, int]]:
        for factors in self.cells:
            yield cell_codes(rows, factors)[0], self.rows_a_cell
        least = max(self.size // _SAMPLED_ROWS_A_RANGE_ROW, 1)
        for factor, ends in self.census.ranges.items():
            if factor is not None:
                yield _range_codes(rows.frame[factor], *ends), least


def cells_of(variables: dict[Factor, Variable], terms: Sequence[Sequence[Factor]]) -> Cells:
    """Find the cells of some terms, each of which is given as its factors."""
    cells: Cells = {}
    for factors in terms:
        if categories := tuple(f for f in factors if variables[f].levels):
            numbers = cells.setdefault(categories, [])
            numbers += [f for f in factors if f not in categories and f not in numbers]
    return cells


def row_hashes(rows: Rows) -> np.ndarray:
    """Give equal rows equal numbers, and other rows numbers that are far apart."""
    return hashes([rows.y, *rows.frame.values()], slice(None), len(rows.y))


def cell_codes(rows: Rows, factors: tuple[Factor, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Number the cells that occur. Also returns their names, on which all parts agree."""
    columns = [rows.frame[factor] for factor in factors]
    return pd.factorize(hashes(columns, slice(None), len(rows.y)) if columns[1:] else columns[0])


def _ends(values: np.ndarray) -> tuple[float, float]:
    return float(values.min()), float(values.max())


def _range_codes(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Split a number into ranges that shrink towards both ends, where its rows may be few.

    Each end is a range of its own, so it is always in the sample.
    """
    span = high / 2 - low / 2 or 1.0
    up, down = (values / 2 - low / 2) / span, (high / 2 - values / 2) / span
    distance = np.minimum(up, down)
    # A float's leading bits are its octave, and then its place in that octave.
    bits = np.maximum(distance, _NEAREST_END).astype(np.float32).view(np.int32)
    return 2 * (bits >> 23 - _RANGES_AN_OCTAVE_BITS) * (distance > 0) + (up > down)


def _next_least(codes: np.ndarray, keys: np.ndarray, least: int) -> np.ndarray:
    """Return each stratum's key after its `least` smallest, or infinity if it has no more."""
    # Positive floats sort as their bits do, so one sort orders strata and keys.
    ordered = np.sort(codes.astype(np.int64) << 32 | keys.view(np.int32))
    starts = np.searchsorted(ordered, np.arange((ordered[-1] >> 32) + 2) << 32)
    found = ordered[np.minimum(starts[:-1] + least, len(ordered) - 1)]
    return np.where(np.diff(starts) > least, found.astype(np.int32).view(np.float32), np.inf)
