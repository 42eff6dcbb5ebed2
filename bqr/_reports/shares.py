"""The share of points below each curve, in bins, against what the binomial law allows.

With ties, a right curve has P(y < f) ≤ τ ≤ P(y ≤ f), so points on the curve are counted apart.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from bqr._reports.findings import at_levels

FINEST_BINS = 24
_MERGES = (8, 4, 2, 1)
_FALSE_ALARM_RATE = 0.01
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
    """Weights by bin: of all rows, then by τ of those clearly below the curve and those on it."""

    rows: np.ndarray
    below: np.ndarray
    tied: np.ndarray


class Cut(NamedTuple):
    """A tally along one input. `ends` names each bin's lowest and highest value."""

    tally: Tally
    ends: list[tuple[str, str]]
    ordered: bool


def misses(taus: np.ndarray, whole: Tally, cuts: Mapping[str, Cut]) -> list[str]:
    """Say where the curves miss the data: overall, then along each input at several scales."""
    budget = _FALSE_ALARM_RATE / (1 + len(cuts))
    found = []
    if miss := _worst_miss(taus, whole, (1,), budget):
        found.append(
            f"The curve misses the data at {miss[0]} overall. Check for outliers and ties, and "
            f"loosen any fixed amplitude, fixed lengthscale or tight prior."
        )
    for name, cut in cuts.items():
        if miss := _worst_miss(taus, cut.tally, _MERGES if cut.ordered else (1,), budget):
            low, high = cut.ends[miss[1]][0], cut.ends[miss[2]][1]
            where = low if low == high else f"between {low} and {high}"
            remedy = f"a gp() of {name}" if cut.ordered else f"gp(..., by={name})"
            found.append(
                f"The curve misses the data at {miss[0]} where {name} is {where}. See "
                f"fit.plot_calibration(), and make the formula more flexible there: {remedy}, an "
                f"interaction, or a rougher kernel such as 'matern32'."
            )
    return found


def _worst_miss(
    taus: np.ndarray, tally: Tally, merges: tuple[int, ...], budget: float
) -> tuple[str, int, int] | None:
    """Test runs of adjacent bins. Returns the least likely miss in words, and its end bins."""
    bins, tau = len(tally.rows), taus[:, None]
    runs = {(i, min(i + step, bins)) for step in merges for i in range(0, bins, step)}
    starts, stops = np.array(sorted(runs)).T
    member = (starts[:, None] <= np.arange(bins)) & (np.arange(bins) < stops[:, None])
    rows, below, tied = (values @ member.T for values in tally)
    # The count nearest to τn that the tied points allow.
    count = np.clip(tau * rows, below, below + tied)
    above = np.maximum(rows - count, 0)
    # P(K ≥ k) = I_τ(k, n − k + 1), and likewise for the points above.
    tail = np.where(
        count > tau * rows, betainc(count, above + 1, tau), betainc(above, count + 1, 1 - tau)
    )
    large = np.abs(count - tau * rows) > _SMALLEST_MISS * np.sqrt(tau * (1 - tau)) * rows
    missed = large & (2 * tail * tail.size < budget)
    if not missed.any():
        return None
    k, run = np.unravel_index(np.where(missed, tail, 1).argmin(), tail.shape)
    text = (
        f"{at_levels(taus[missed.any(axis=1)])}: {count[k, run] / rows[run]:.1%} of the points "
        f"are below the {taus[k]:g} curve"
    )
    return text, starts[run], stops[run] - 1
