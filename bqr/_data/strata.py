"""A stratified sample of rows, drawn in one pass over parts that come in any order.

Each row has a key: a hash of its values on (0, 1), divided by its relative weight. It is taken if
that is under a threshold, which is `rate` or, if larger, the (k + 1)-th least key in any of its
strata. Given the other rows' keys, its chance is then the threshold times its relative weight
(priority sampling: Duffield, Lund and Thorup 2007). So a thin stratum is taken whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Factor
from bqr._data.plausibility import hashes
from bqr._data.rows import Rows

_ROWS_A_RANGE, _ROWS_A_RESPONSE_RANGE = 20, 5
_MOST_UNTHINNED = 150_000
_NEAREST_END = 2.0**-24
_RANGES_AN_OCTAVE_BITS = 2


class Drawn(NamedTuple):
    """Rows that may yet be in the sample, and their keys."""

    rows: Rows
    keys: np.ndarray


class Sample(NamedTuple):
    """Rows with their `chances`. The `even` ones would have been taken without strata."""

    rows: Rows
    chances: np.ndarray
    even: np.ndarray


@dataclass(frozen=True)
class Strata:
    """How to draw. `ranges` has the ends of each number. Those of y are optional.

    `cells` has the categories whose levels a term crosses, with that term's numbers. Each cell
    gives at least `rows_a_cell` rows, and those at the ends of its numbers. If rows `repeat`, their
    places enter their keys, since copies would else be taken all together or not at all.
    """

    rate: float
    mean_count: float
    ranges: dict[Factor, tuple[float, float]]
    response_range: tuple[float, float] | None
    cells: dict[tuple[Factor, ...], list[Factor]]
    rows_a_cell: int
    repeat: bool

    def draw(self, rows: Rows) -> Drawn:
        """Summarise a part."""
        bits = row_hashes(rows)
        if self.repeat:
            bits = pd.util.hash_array(bits.sum() + np.arange(len(bits), dtype=np.uint64))
        keys = (bits >> np.uint64(11)) * (2.0**-53 * self.mean_count) / rows.counts
        return self._thinned(Drawn(rows, keys.astype(np.float32)))

    def merge(self, a: Drawn, b: Drawn) -> Drawn:
        """Merge two summaries."""
        both = Drawn(a.rows.followed_by(b.rows), np.concatenate([a.keys, b.keys]))
        return self._thinned(both) if len(both.keys) > _MOST_UNTHINNED else both

    def sample(self, drawn: Drawn, *, by_response: bool = False) -> Sample:
        """Return the sample, in the order of its keys.

        Rows taken `by_response` show the tails of y. In a fit they would look like a pattern.
        """
        thresholds = self._thresholds(drawn) if by_response else self._by_inputs(drawn)
        (taken,) = (drawn.keys < thresholds).nonzero()
        taken = taken[np.lexsort([drawn.rows.y[taken], drawn.keys[taken]])]
        rows = drawn.rows.take(taken)
        chances = np.minimum(thresholds[taken] * rows.counts / self.mean_count, 1)
        return Sample(rows, chances, drawn.keys[taken] < self.rate)

    def _thinned(self, drawn: Drawn) -> Drawn:
        # The row that sets a threshold must stay until the end.
        (wanted,) = (drawn.keys <= self._thresholds(drawn)).nonzero()
        return Drawn(drawn.rows.take(wanted), drawn.keys[wanted])

    def _thresholds(self, drawn: Drawn) -> np.ndarray:
        if self.response_range is None:
            return self._by_inputs(drawn)
        codes = _range_codes(drawn.rows.y, *self.response_range)
        own = _next_least(codes, drawn.keys, _ROWS_A_RESPONSE_RANGE)[codes]
        return np.maximum(own, self._by_inputs(drawn))

    def _by_inputs(self, drawn: Drawn) -> np.ndarray:
        rows, keys = drawn
        thresholds = np.full(len(keys), self.rate, np.float32)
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
        for factor, ends in self.ranges.items():
            yield _range_codes(rows.frame[factor], *ends), _ROWS_A_RANGE


def row_hashes(rows: Rows) -> np.ndarray:
    """Give equal rows equal numbers, and other rows numbers that are far apart."""
    return hashes([rows.y, *rows.frame.values()], slice(None), len(rows.y))


def cell_codes(rows: Rows, factors: tuple[Factor, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Number the cells that occur. Also returns their names, on which all parts agree."""
    columns = [rows.frame[factor] for factor in factors]
    return pd.factorize(hashes(columns, slice(None), len(rows.y)) if columns[1:] else columns[0])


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
