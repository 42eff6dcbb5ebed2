"""Sums over the pairs of rows that share a cluster, from parts of a table in any order.

Such a sum is Σ (a cluster's total)², less each row's own square. Clusters are added into a fixed
number of bins, each with a random sign, so that the products of different clusters have mean zero
(Alon, Matias and Szegedy 1999). With B bins the error is at most √(2/B) of the variance of a mean.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bqr._data.large import CLUSTER_BINS
from bqr._maths.linalg import row_norms
from bqr._models.correlation import HEIGHT, Correlation, Pairs, Shape, fitting_weights
from bqr._models.observations import Block, Part, Table

_MOST_VALUES, _FEWEST_BINS = 2**22, 2**10
_SURE = 4
"""A sum of pairs within this many of the bins' errors of zero may cover no pair."""


class _Sums(NamedTuple):
    """Each array of pairs is the bins' totals, and then the rows' own squares."""

    scores: list[list[np.ndarray]]
    overlaps: list[list[np.ndarray]]
    totals: list[np.ndarray]
    means: np.ndarray
    moments: np.ndarray


class BinnedPairs(Pairs):
    """One pass, for the columns that `values` gives at some rows, of which the first is 1.

    A score is a combination of these columns, and `means` has theirs. Each of the weights' `slopes`
    is a function along which a cluster may lean.
    """

    def __init__(
        self, table: Table, slopes: np.ndarray, values: Callable[[Block], np.ndarray]
    ) -> None:
        assert table.cluster_sizes is not None
        self._table, self._slopes = table, slopes
        self.shapes = [HEIGHT, *(Shape(0.0, (j,)) for j in range(slopes.shape[1]))]
        sums = table.parts.total(partial(_summarise, table.cluster_sizes, slopes, values))
        self.count, self.means = sums.means[0], sums.means / sums.means[0]
        self._products = {
            shape: bins.T @ bins - own
            for shape, (bins, own) in zip(self.shapes, sums.scores, strict=True)
        }
        plain = row_norms(sums.totals[0].T) - sums.totals[1]
        self._totals = {(s, False): t for s, t in zip(self.shapes, plain, strict=True)}
        for j, (bins, own) in enumerate(sums.overlaps):
            for other, total in zip(self.shapes[j:], row_norms(bins.T) - own, strict=True):
                self._totals[self.shapes[j].times(other), True] = total
        self._shares = sums.overlaps[0][0][:, 0] ** 2
        squares, own, sized = sums.moments
        error = 2 * squares**2 / CLUSTER_BINS
        self._least_total = _SURE * error**0.5
        pairs = max(self._totals[HEIGHT, True], self._least_total)
        self._noise = 2 * (own / sized) ** 2 + error / pairs

    def total(self, shape: Shape, *, for_fitting: bool = False) -> float:
        """Return Σ shape, with the rows' counts or with their weights in the fit of ρ."""
        return self._totals[shape, for_fitting]

    def degrees_of_freedom(self, shape: Shape) -> float:
        """Count the clusters from which a shape's ρ is learnt."""
        return self._shares.sum() ** 2 / (self._shares @ self._shares)

    def score_products(
        self, shapes: Correlation, scale: Callable[[Block], np.ndarray]
    ) -> list[np.ndarray]:
        """Return each Σ shape·bᵢbⱼᵀ for b = count·(x/s, x), where `scale` gives s."""
        if not shapes:
            return []
        bins = CLUSTER_BINS
        while bins * 2 * len(self._slopes) * len(shapes) > _MOST_VALUES and bins > _FEWEST_BINS:
            bins //= 2
        work = partial(_score_sums, list(shapes), self._slopes, scale, bins)
        return [totals.T @ totals - own for totals, own in self._table.parts.total(work)]

    def _seen(self, shape: Shape, scores: np.ndarray) -> float:
        return np.vdot(scores, self._products[shape] @ scores)


def _binner(cluster: np.ndarray, weights: np.ndarray, bins: int) -> sparse.csc_array:
    """Return the matrix that adds weighted rows into their clusters' bins."""
    signs = 1.0 - 2.0 * (pd.util.hash_array(cluster) >> np.uint64(63))
    starts = np.arange(len(cluster) + 1)
    return sparse.csc_array((signs * weights, cluster % bins, starts), (bins, len(cluster)))


def _summarise(
    sizes: np.ndarray, slopes: np.ndarray, values: Callable[[Block], np.ndarray], part: Part
) -> _Sums:
    block, cluster = part.block, part.sampling.cluster
    assert cluster is not None
    counts, frequencies = block.counts, part.sampling.frequencies(block.counts)
    sizes, columns = sizes[cluster % CLUSTER_BINS], values(block)
    weights = fitting_weights(counts, sizes)
    factors = np.column_stack([np.ones(len(counts)), block.features.dot(slopes)])
    # A row that was seen twice makes a pair with itself.
    binner, own = _binner(cluster, weights, CLUSTER_BINS), weights**2 / frequencies
    scores, overlaps = [], []
    for j, factor in enumerate(factors.T):
        leaning, products = columns * factor[:, None], factors[:, j:] * factor[:, None]
        scores.append([binner @ leaning, (leaning.T * own) @ leaning])
        overlaps.append([binner @ products, own @ products**2])
    totals = [
        _binner(cluster, counts, CLUSTER_BINS) @ factors,
        counts**2 / frequencies @ factors**2,
    ]
    moments = np.array([own.sum(), own @ sizes, weights @ sizes])
    return _Sums(scores, overlaps, totals, counts @ columns, moments)


def _score_sums(
    shapes: list[Shape],
    slopes: np.ndarray,
    scale: Callable[[Block], np.ndarray],
    bins: int,
    part: Part,
) -> list[list[np.ndarray]]:
    (features, _, counts, _), cluster, s = part.block, part.sampling.cluster, scale(part.block)
    assert cluster is not None
    leans, sums = features.dot(slopes), []
    for shape in shapes:
        w = counts * leans[:, list(shape.slopes)].prod(axis=1)
        totals = [features.binned(_binner(cluster, own, bins)) for own in (w / s, w)]
        own = w * w / part.sampling.frequencies(counts)
        a, b, c = (gram.columns for gram in features.grams(np.array([own / s**2, own / s, own])))
        sums.append([np.hstack(totals), np.block([[a, b], [b, c]])])
    return sums
