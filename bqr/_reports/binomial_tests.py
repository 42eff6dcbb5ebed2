"""Testing the share of points below each curve, in bins, against the binomial distribution.

With ties, a right curve has P(y < f) ≤ τ ≤ P(y ≤ f), so points on the curve are counted apart.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from bqr._data.sampling import Sampling
from bqr._reports.findings import at_levels

_SMALLEST_MISS = 0.1
"""The least miss to report, in units of √(τ(1−τ)). A large table makes any miss significant."""


def tie_widths(y: np.ndarray, scale: float, least: float) -> np.ndarray:
    """Return how near to each y a curve must pass for the point to count as on it.

    A smooth curve stands for the value that it rounds to, so a value that repeats reaches halfway
    to its nearest neighbour. A value that holds 5% of the rows attracts nearby curves, so it
    reaches at least 5% of the `scale` of y. Every point also gets the width `least`, as a share of
    that scale.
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
    """Weighted counts by bin: of all `rows`, and by τ of those `below` or `tied` with the curve.

    `trials` is the effective number of rows: that of independent rows whose share would vary as
    much.
    """

    rows: np.ndarray
    below: np.ndarray
    tied: np.ndarray
    trials: np.ndarray


class Indicators(NamedTuple):
    """For each τ and row, the chance that y is clearly `below` the curve, and that it is `tied`.

    Each is 0 or 1, unless y is censored or the curve is averaged over its posterior.
    """

    taus: np.ndarray
    below: np.ndarray
    tied: np.ndarray
    counts: np.ndarray
    sampling: Sampling

    def tally(self, codes: np.ndarray) -> Tally:
        """Count the rows in each bin. No bin is empty."""
        rows = np.bincount(codes, self.counts)
        below, tied = (
            _sums(codes, indicators, self.counts) for indicators in (self.below, self.tied)
        )
        return Tally(rows, below, tied, rows / self._design_effects(codes, rows))

    def _design_effects(self, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the variance of each count, divided by the binomial variance.

        For r = [y < f] − τ and weights w, the variance is Σ w²⟨r²⟩, plus ⟨rr′⟩ Σ ww′ over the pairs
        of rows that share a bin and a cluster. All bins share the estimates of both means.
        """
        tau, counts, weights = self.taus[:, None], self.counts, self.sampling.weights
        binomial, sets = tau * (1 - tau), _independent_sets(self.sampling)
        if weights is None and sets is None:
            return np.ones((len(tau), len(rows)))
        squares = counts if weights is None else counts * weights
        r = self.below - tau * (1 - self.tied)
        diagonal = (r**2 @ squares)[:, None]
        row_variance = (
            binomial if weights is None else np.maximum(diagonal / squares.sum(), binomial)
        )
        variance = row_variance * np.bincount(codes, squares)
        if sets is not None:
            found, cells = np.unique(sets * len(rows) + codes, return_inverse=True)
            pairs = np.maximum(np.bincount(cells, counts) ** 2 - np.bincount(cells, squares), 0)
            # A miss that all the rows share is no dependence, so r is centred. That costs one
            # degree of freedom among the sets. A miss may also inflate ⟨r²⟩, which is divided out.
            r = r - (r @ counts / counts.sum())[:, None]
            diagonal, count = (r**2 @ squares)[:, None], len(np.unique(sets))
            sums = (_sums(cells, r, counts) ** 2).sum(axis=1, keepdims=True)
            products = sums * count / max(count - 1, 1) - diagonal
            products *= row_variance / np.maximum(diagonal / squares.sum(), row_variance)
            covariance = np.clip(products / max(pairs.sum(), 1), 0, binomial)
            variance += covariance * np.bincount(found % len(rows), pairs)
        return variance / (binomial * rows)


def _sums(codes: np.ndarray, indicators: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(codes, row * counts) for row in indicators])


def _independent_sets(sampling: Sampling) -> np.ndarray | None:
    """Label the sets of rows that are independent of each other: clusters, or blocks of time."""
    if sampling.time is None:
        return None if sampling.cluster is None else sampling.cluster.astype(np.int64)
    ones = np.ones(len(sampling.time))
    clusters = np.zeros(len(ones), dtype=np.int64) if sampling.cluster is None else sampling.cluster
    # About 2·∛n sets in all, so that both their number and their length grow with the rows.
    blocks = max(int(2 * len(ones) ** (1 / 3) / len(np.unique(clusters))), 1)
    return clusters * blocks + (equal_bins(sampling.time, ones, blocks) if blocks > 1 else 0)


class Miss(NamedTuple):
    """A significant miss in words, and the position of its bin among all that were tested."""

    description: str
    position: int


def worst_miss(taus: np.ndarray, tallies: list[Tally], false_alarm_rate: float) -> Miss | None:
    """Test every bin, with Bonferroni's correction, and return the most significant miss."""
    rows, below, tied, trials = (np.concatenate(part, -1) for part in zip(*tallies, strict=True))
    tau = taus[:, None]
    # The share nearest to τ that the tied points allow.
    share = np.clip(tau, below / rows, (below + tied) / rows)
    count, above = share * trials, np.maximum(1 - share, 0) * trials
    # P(K ≥ k) = I_τ(k, n − k + 1), and likewise for the points above.
    tail = np.where(share > tau, betainc(count, above + 1, tau), betainc(above, count + 1, 1 - tau))
    large = np.abs(share - tau) > _SMALLEST_MISS * np.sqrt(tau * (1 - tau))
    missed = large & (2 * tail * tail.size < false_alarm_rate)
    if not missed.any():
        return None
    k, place = np.unravel_index(np.where(missed, tail, 1).argmin(), tail.shape)
    text = (
        f"{at_levels(taus[missed.any(axis=1)])}: {share[k, place]:.1%} of the points are below "
        f"the {taus[k]:g} curve"
    )
    return Miss(text, int(place))
