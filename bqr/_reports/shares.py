"""The share of points below each curve, in bins, against what the binomial law allows.

With ties, a right curve has P(y < f) ≤ τ ≤ P(y ≤ f), so points on the curve are counted apart.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from bqr._data.sampling import Sampling
from bqr._reports.findings import at_levels

_SMALLEST_MISS = 0.1
"""In units of √(τ(1−τ)). A large table makes far smaller misses significant, but not important."""


def tie_widths(y: np.ndarray, scale: float, least: float) -> np.ndarray:
    """Return how near to each y a curve must pass for the point to be on it.

    A smooth curve stands for the value that it rounds to, so a much repeated value reaches halfway
    to its nearest neighbour. One that holds 5% of the rows also draws the curve in from nearby.
    `least` is the width that every point has, as a share of the scale of y.
    """
    values, codes, repeats = np.unique(y, return_inverse=True, return_counts=True)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    halves = np.minimum(gaps[1:], gaps[:-1]) / 2 if len(values) > 1 else np.zeros(1)
    widths = np.where(repeats >= 3, halves, 0) + least * scale
    heavy = repeats >= max(10, 0.05 * len(y))
    return np.where(heavy, np.maximum(widths, 0.05 * scale), widths)[codes]


def equal_bins(x: np.ndarray, counts: np.ndarray, bins: int) -> np.ndarray:
    """Number each row's bin, for at most `bins` bins of about equal weight."""
    edges = np.quantile(x, np.arange(1, bins) / bins, weights=counts, method="inverted_cdf")
    return np.searchsorted(np.unique(edges), x)


class Tally(NamedTuple):
    """Weights by bin: of all rows, then by τ of those clearly below the curve and those on it.

    `trials` is the number of independent rows whose share would vary as much.
    """

    rows: np.ndarray
    below: np.ndarray
    tied: np.ndarray
    trials: np.ndarray


class Marks(NamedTuple):
    """For each τ and row, the chance that y is clearly below the curve, and that it is on it."""

    taus: np.ndarray
    below: np.ndarray
    tied: np.ndarray
    counts: np.ndarray
    sampling: Sampling

    def tally(self, codes: np.ndarray) -> Tally:
        """Count the rows in each bin. No bin is empty."""
        rows = np.bincount(codes, self.counts)
        below, tied = (_sums(codes, marks, self.counts) for marks in (self.below, self.tied))
        return Tally(rows, below, tied, rows / self._design_effects(codes, rows))

    def _design_effects(self, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the variance of each count, over the binomial's.

        For marks r = [y < f] − τ and weights w it is Σ w²⟨r²⟩, plus ⟨rr′⟩ Σ ww′ over the pairs of
        rows that share a bin and a cluster. All bins share the estimates of both means.
        """
        tau, counts, weights = self.taus[:, None], self.counts, self.sampling.weights
        binomial, units = tau * (1 - tau), _units(self.sampling)
        if weights is None and units is None:
            return np.ones((len(tau), len(rows)))
        squares = counts if weights is None else counts * weights
        r = self.below - tau * (1 - self.tied)
        diagonal = (r**2 @ squares)[:, None]
        own = binomial if weights is None else np.maximum(diagonal / squares.sum(), binomial)
        variance = own * np.bincount(codes, squares)
        if units is not None:
            found, cells = np.unique(units * len(rows) + codes, return_inverse=True)
            pairs = np.maximum(np.bincount(cells, counts) ** 2 - np.bincount(cells, squares), 0)
            # A miss that all the rows share is no dependence, so the marks are centred. That takes
            # one unit's share of the sums of squares, and a miss may make the marks vary more.
            r = r - (r @ counts / counts.sum())[:, None]
            diagonal, count = (r**2 @ squares)[:, None], len(np.unique(units))
            sums = (_sums(cells, r, counts) ** 2).sum(axis=1, keepdims=True)
            products = sums * count / max(count - 1, 1) - diagonal
            products *= own / np.maximum(diagonal / squares.sum(), own)
            covariance = np.clip(products / max(pairs.sum(), 1), 0, binomial)
            variance += covariance * np.bincount(found % len(rows), pairs)
        return variance / (binomial * rows)


def _sums(codes: np.ndarray, marks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(codes, row * counts) for row in marks])


def _units(sampling: Sampling) -> np.ndarray | None:
    """Label the sets of rows that are independent of each other: clusters, or blocks of time."""
    if sampling.time is None:
        return None if sampling.cluster is None else sampling.cluster.astype(np.int64)
    ones = np.ones(len(sampling.time))
    clusters = np.zeros(len(ones), dtype=np.int64) if sampling.cluster is None else sampling.cluster
    # About 2·∛n sets in all, so that both their number and their length grow with the rows.
    blocks = max(int(2 * len(ones) ** (1 / 3) / len(np.unique(clusters))), 1)
    return clusters * blocks + (equal_bins(sampling.time, ones, blocks) if blocks > 1 else 0)


def worst_miss(taus: np.ndarray, tallies: list[Tally], budget: float) -> tuple[str, int] | None:
    """Test every bin, with a chance `budget` of a false alarm.

    Returns the least likely miss in words, and the position of its bin among them all.
    """
    rows, below, tied, trials = (np.concatenate(part, -1) for part in zip(*tallies, strict=True))
    tau = taus[:, None]
    # The share nearest to τ that the tied points allow.
    share = np.clip(tau, below / rows, (below + tied) / rows)
    count, above = share * trials, np.maximum(1 - share, 0) * trials
    # P(K ≥ k) = I_τ(k, n − k + 1), and likewise for the points above.
    tail = np.where(share > tau, betainc(count, above + 1, tau), betainc(above, count + 1, 1 - tau))
    large = np.abs(share - tau) > _SMALLEST_MISS * np.sqrt(tau * (1 - tau))
    missed = large & (2 * tail * tail.size < budget)
    if not missed.any():
        return None
    k, place = np.unravel_index(np.where(missed, tail, 1).argmin(), tail.shape)
    text = (
        f"{at_levels(taus[missed.any(axis=1)])}: {share[k, place]:.1%} of the points are below "
        f"the {taus[k]:g} curve"
    )
    return text, int(place)
