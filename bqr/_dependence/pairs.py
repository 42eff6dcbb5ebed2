"""Sums over the pairs of rows that share a cluster, or lie near each other in time.

Rows are first added up in *cells*, in one pass over blocks that come in any order. A sum over pairs
of rows is then a sum over pairs of cells, less each row's product with itself.

A cell is a cluster, or a time within one. If there are very many clusters, several share a cell,
each with a random sign so that their products have mean zero (Alon, Matias and Szegedy 1999). That
puts an error of √(2/cells) on a variance. The cells of a very long series are short bins of time.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from bqr._data.sampling import Sampling
from bqr._data.source import RowSource

_MOST_CLUSTER_CELLS, _MOST_TIMES = 2**14, 2**16
_RANGE_RATIO, _MOST_RANGES = 1.5, 20
_LONGEST_RANGE = 0.1
"""As a share of a lone series. Slower waves cannot be told from the curve."""


class Cells(NamedTuple):
    """The cells, in the order of their clusters and then of their times.

    `clusters` numbers each cell's cluster, and `gaps` has the time since the cell before it in that
    cluster. With times, a cell's key is its cluster's code times the bins, plus its time's bin.
    """

    clusters: np.ndarray
    gaps: np.ndarray
    is_hashed: bool = False
    bin_starts: np.ndarray | None = None
    keys: np.ndarray | None = None

    @classmethod
    def of(cls, source: RowSource) -> "Cells":
        """Find the cells. A table with times is in memory."""
        cluster, time = source.contiguous.sampling.cluster, source.contiguous.sampling.time
        if time is None:
            assert cluster is not None
            is_hashed = source.blocks.on_dask or cluster.max() >= _MOST_CLUSTER_CELLS
            count = _MOST_CLUSTER_CELLS if is_hashed else int(cluster.max()) + 1
            return cls(np.arange(count), np.zeros(count), bool(is_hashed))
        starts = np.unique(time)
        starts = starts[:: -(-len(starts) // _MOST_TIMES)] if cluster is None else starts
        keys = np.arange(len(starts))
        if cluster is not None:
            keys = np.unique(cluster * len(starts) + np.searchsorted(starts, time))
        clusters, bins = np.divmod(keys, len(starts))
        is_first = np.diff(clusters, prepend=-1) > 0
        gaps = np.diff(starts[bins], prepend=0) * ~is_first
        return cls(np.cumsum(is_first) - 1, gaps, False, starts, keys)

    def of_rows(self, sampling: Sampling) -> np.ndarray:
        """Return each row's cell."""
        if self.bin_starts is None or self.keys is None:
            assert sampling.cluster is not None
            return sampling.cluster % len(self.clusters)
        assert sampling.time is not None
        bins = np.searchsorted(self.bin_starts, sampling.time, "right") - 1
        if sampling.cluster is None:
            return bins
        return np.searchsorted(self.keys, sampling.cluster * len(self.bin_starts) + bins)

    def adder(self, sampling: Sampling, weights: np.ndarray) -> sparse.csc_array:
        """Return the matrix that adds weighted rows into their cells."""
        if self.is_hashed:
            weights = weights * (
                1.0 - 2.0 * (pd.util.hash_array(sampling.cluster) >> np.uint64(63))
            )
        entries = weights, self.of_rows(sampling), np.arange(len(weights) + 1)
        return sparse.csc_array(entries, (len(self.clusters), len(weights)))

    def products(self, rate: float, totals: np.ndarray, *, diagonal: bool = False) -> np.ndarray:
        """Return Σ exp(−rate·gap)·TᵢTⱼᵀ over pairs of cells in a cluster, each with itself too.

        The sum over a cell and those before it obeys Sᵢ = decayᵢ·Sᵢ₋₁ + Tᵢ, a bidiagonal system.
        """
        other = totals
        # SciPy's dtbtrs writes out of bounds if it is given no columns.
        if self.keys is not None and totals.size:
            band = np.empty((2, len(totals)), order="F")
            band[1, :-1] = np.where(
                self.gaps[1:] > 0, -np.exp(np.maximum(-rate * self.gaps[1:], -50)), 0
            )
            other = 2 * lapack.dtbtrs(band, totals, uplo="L", diag="U")[0] - totals
        if diagonal:
            return np.einsum("ij,ij->j", totals, other)
        product = totals.T @ other
        return (product + product.T) / 2

    def rates(self) -> list[float]:
        """Return the rates of decay in time that the rows can tell apart."""
        if not self.gaps.any():
            return []
        spans = np.bincount(self.clusters, self.gaps)
        shortest = np.median(self.gaps[self.gaps > 0]) / 2
        longest = max(min(_LONGEST_RANGE * spans.sum(), spans.max()), shortest)
        count = 1 + int(np.log(longest / shortest) / np.log(_RANGE_RATIO))
        rates = (1 / np.geomspace(shortest, longest, min(count, _MOST_RANGES))).tolist()
        # Rows of one bin may be correlated with each other alone.
        return [10 * rates[0]] * (len(self.gaps) > _MOST_TIMES / 2) + rates
