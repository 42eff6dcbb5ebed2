"""Sums over the pairs of rows of one long series, at two resolutions.

The series is cut into short bins. Between bins a sum is taken from their totals. What that misses
at close range is found in evenly spread stretches of bins, whose rows are at hand:

    all rows ≈ all bins + (the stretches' rows − the stretches' bins) ÷ the stretches' share.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from bqr._data.sampling import Sampling
from bqr._data.series import BINS_A_STRETCH
from bqr._maths.linalg import chunks
from bqr._models.correlation import (
    Correlation,
    OrderedPairs,
    Pairs,
    Shape,
    Vectors,
    decays,
    score_features,
)
from bqr._models.observations import Block, Part, Table


class SeriesPairs(Pairs):
    """One pass, for the columns that `values` gives at some rows, as in `BinnedPairs`."""

    def __init__(self, table: Table, values: Callable[[Block], np.ndarray]) -> None:
        assert table.series is not None and table.stretches is not None
        self._table, (edges, times, taken, _) = table, table.series
        sums, self._own = table.parts.total(partial(_value_sums, edges, values))
        self.count, self.means = sums[:, 0].sum(), sums.sum(axis=0) / sums[:, 0].sum()
        block, sampling = table.stretches
        assert sampling.time is not None
        stretch = edges.searchsorted(sampling.time, "right") // BINS_A_STRETCH
        self._rows = _ordered(Sampling(sampling.weights, stretch, sampling.time), block.counts)
        self._bins = _ordered(Sampling(time=times), np.ones(len(times)))
        self._some = _ordered(
            Sampling(None, taken // BINS_A_STRETCH, times[taken]), np.ones(len(taken))
        )
        self._block, self._taken = block.take(self._rows.order), taken
        self._factor = self.count / block.counts.sum()
        self._values, self._sums = values(self._block), sums
        self._totals: dict[Shape, float] = {}
        self.shapes = decays(np.diff(np.unique(sampling.time)), np.ptp(times, keepdims=True))
        self._noise, self._least_total = 2 * (self._own / self.count) ** 2, 1e-6 * self._own
        self._bin_span = float(np.median(np.diff(times)))

    def total(self, shape: Shape, *, for_fitting: bool = False) -> float:
        """Return Σ shape. The rows' weights in the fit of ρ are their counts."""
        if shape not in self._totals:
            self._totals[shape] = self._seen(shape, np.eye(len(self.means), 1))
        return self._totals[shape]

    def degrees_of_freedom(self, shape: Shape) -> float:
        """Count the independent stretches from which a shape's ρ is learnt."""
        return self.count**2 / (self._own + 2 * self.total(shape)) / self._dilution(shape)

    def score_products(
        self, shapes: Correlation, scale: Callable[[Block], np.ndarray]
    ) -> list[np.ndarray]:
        """Return each Σ shape·bᵢbⱼᵀ for b = count·(x/s, x), where `scale` gives s."""
        if not shapes:
            return []
        assert self._table.series is not None
        sums = self._table.parts.total(partial(_score_sums, self._table.series.edges, scale))
        features, s = self._block.features, scale(self._block)
        return [self._products(shape, score_features(features, s), sums) for shape in shapes]

    def _dilution(self, shape: Shape) -> float:
        """A shape that dies out within a bin is learnt from the stretches alone."""
        return 1 + (self._factor - 1) * min(shape.rate * self._bin_span, 1)

    def _seen(self, shape: Shape, scores: np.ndarray) -> float:
        fine = [(slice(None), self._values @ scores)]
        return self._products(shape, fine, self._sums @ scores).trace()

    def _products(self, shape: Shape, fine: Vectors, sums: np.ndarray) -> np.ndarray:
        rows = self._rows.products(shape, self._rows.counts, fine)
        bins, some = (
            pairs.products(shape, pairs.counts, ((r, own[r]) for r in chunks(*own.shape)))
            for pairs, own in ((self._bins, sums), (self._some, sums[self._taken]))
        )
        return bins + self._factor * (rows - some)


def _ordered(sampling: Sampling, counts: np.ndarray) -> OrderedPairs:
    return OrderedPairs(sampling, counts, np.empty((len(counts), 0)))


def _binner(edges: np.ndarray, part: Part, weights: np.ndarray) -> sparse.csc_array:
    """Return the matrix that adds weighted rows into their bins."""
    assert part.sampling.time is not None
    entries = weights, edges.searchsorted(part.sampling.time, "right"), np.arange(len(weights) + 1)
    return sparse.csc_array(entries, (len(edges) + 1, len(weights)))


def _value_sums(
    edges: np.ndarray, values: Callable[[Block], np.ndarray], part: Part
) -> tuple[np.ndarray, float]:
    counts = part.block.counts
    own = counts @ (counts / part.sampling.frequencies(counts))
    return _binner(edges, part, counts) @ values(part.block), own


def _score_sums(edges: np.ndarray, scale: Callable[[Block], np.ndarray], part: Part) -> np.ndarray:
    features, _, counts, _ = part.block
    weights = counts / scale(part.block), counts
    return np.hstack([features.binned(_binner(edges, part, own)) for own in weights])
