"""Differences between quantiles: at two inputs, or at two levels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.tables import as_table
from bqr._data.transform import Transform
from bqr._data.variables import Frame, take
from bqr._errors import listing
from bqr._maths.linalg import chunks
from bqr._posterior import levels
from bqr._posterior.coupling import coupled
from bqr._posterior.forecast import Sample, affordable
from bqr._posterior.ladder import for_levels
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.response_forecast import ResponseForecast, forecasts
from bqr._reports.arguments import check_probability, find_levels, find_pair
from bqr._reports.averages import Averaging, shares_of, subsample, tabulate_average
from bqr._reports.prediction import INTERVAL, beside_inputs, read, restore_rows, summarise_draws

_MOST_VALUES = 2**22
_MOST_PAIRS = 200
"""The most pairs to draw together, so that their covariance beyond the basis is exact."""


def spread(
    posterior: Posterior, new: Any, lower: Any, upper: Any, ci_prob: float, transform: Transform
) -> pd.DataFrame:
    """Tabulate the distance between two quantile curves."""
    pair, table = find_pair(posterior, lower, upper, transform, "A spread"), as_table(new)
    probability = check_probability(ci_prob)
    posterior, frame, complete = read(posterior, table)
    flags = posterior.extrapolated(frame, int(complete.sum()))
    posterior = for_levels(coupled(posterior), pair)
    sample, figures = Sample.of(posterior, 4 * DEFAULT_DRAWS), np.empty((4, len(flags)))
    values_per_row = len(sample.weights) * len(posterior.taus)
    for part, block in forecasts(posterior, frame, len(flags), values_per_row):
        low, high = transform.quantiles(block.quantile_draws(pair, sample))
        figures[:, part] = summarise_draws((high - low).T, probability)
        means = block.quantiles(pair)
        if not posterior.domain.discrete:  # A count's mean is that of its draws, as in `predict`.
            centre_on(np.diff(transform.quantiles(means), axis=0)[0], figures[:, part])
        flags[part] |= posterior.support.excludes(pair, means).any(axis=0)
    results = dict(zip(INTERVAL, restore_rows(figures, complete), strict=True))
    results["extrapolated"] = restore_rows(flags, complete, False)
    return beside_inputs(posterior, table, results)


def contrast(
    posterior: Posterior,
    a: Any,
    b: Any,
    ci_prob: float,
    quantiles: Any,
    transform: Transform,
    averaging: Averaging | None = None,
) -> pd.DataFrame:
    """Tabulate f(a) − f(b), in a block of pairs for each τ, or its average over the pairs."""
    a, b = as_table(a), as_table(b)
    probability = check_probability(ci_prob)
    first, second = _paired(a, b)
    pairs, taus = len(first), find_levels(posterior, quantiles, transform)
    # Read as one table, so that a new group has the same code on both sides, and only then.
    sides = [beside_inputs(posterior, table, {}) for table in (first, second)]
    if lacking := sorted(set(sides[0]) ^ set(sides[1])):
        raise ValueError(f"Only one of a and b has the column {listing(lacking)}. Give it to both.")
    posterior, frame, is_read = read(posterior, pd.concat(sides, ignore_index=True))
    posterior, complete = for_levels(posterior, taus), is_read[:pairs] & is_read[pairs:]
    # The positions in the frame of each complete pair's two rows.
    positions = (np.cumsum(is_read) - 1).reshape(2, pairs)[:, complete]

    if averaging:
        shares = shares_of(averaging.weights(max(a, b, key=len))[complete])
        heights = transform.quantiles(levels.means(posterior, frame, int(is_read.sum()), taus))
        mean = (heights[:, positions[0]] - heights[:, positions[1]]) @ shares
        flagged = posterior.extrapolated(frame, int(is_read.sum()))[positions].any(axis=0) @ shares
        chosen, shares = subsample(shares)
        pieces = _paired_differences(posterior, frame, positions[:, chosen], taus, transform)
        blocks = ((shares[part], means, draws) for part, means, draws, _ in pieces)
        return tabulate_average(transform.levels(taus), mean, blocks, flagged, probability)

    figures = np.empty((4, len(taus), complete.sum()))
    flags = np.empty(figures.shape[1:], dtype=bool)
    for part, means, draws, far in _paired_differences(
        posterior, frame, positions, taus, transform
    ):
        figures[..., part] = summarise_draws(np.moveaxis(draws, 2, 0), probability)
        if not posterior.domain.discrete:
            centre_on(means, figures[..., part])
        flags[:, part] = far

    rows = np.tile(np.arange(pairs), len(taus))
    results = {
        f"{name}_{side}": table[name].array.take(rows)
        for name in sides[0]
        for side, table in zip("ab", sides, strict=True)
    }
    results["tau"] = np.repeat(transform.levels(taus), pairs)
    results |= dict(zip(INTERVAL, restore_rows(figures, complete).reshape(4, -1), strict=True))
    results["extrapolated"] = restore_rows(flags, complete, False).ravel()
    return pd.DataFrame(results, index=first.index.take(rows))


def _paired_differences(
    posterior: Posterior,
    frame: Frame,
    positions: np.ndarray,
    taus: np.ndarray,
    transform: Transform,
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of the pairs: their slice, and their differences' estimates, draws and flags."""
    rng = np.random.default_rng(posterior.seed)
    drawn = posterior.draw_weights(rng, affordable(posterior, 4 * DEFAULT_DRAWS))
    sample = Sample.around(posterior, drawn, rng.spawn(1)[0])
    values_per_pair = (
        2 * len(sample.weights) * len(posterior.taus) * math.ceil(len(taus) / len(posterior.taus))
    )
    for part in chunks(
        positions.shape[1], values_per_pair, min(_MOST_VALUES, _MOST_PAIRS * values_per_pair)
    ):
        piece, count = take(frame, positions[:, part].ravel()), part.stop - part.start
        block = ResponseForecast(posterior, piece, 2 * count)
        draws = transform.quantiles(block.quantile_draws(taus, sample, rng))
        means = block.quantiles(taus)
        far = posterior.extrapolated(piece, 2 * count) | posterior.support.excludes(taus, means)
        yield (
            part,
            np.subtract(*np.hsplit(transform.quantiles(means), 2)),
            draws[:, :count] - draws[:, count:],
            (far[:, :count] | far[:, count:])[:: -1 if transform.falls else 1],
        )


def centre_on(mean: np.ndarray, figures: np.ndarray) -> None:
    """Replace the mean of the draws in some `figures` by one that agrees exactly with `predict`.

    The interval is widened if it would not hold that mean.
    """
    figures[0] = mean
    figures[2], figures[3] = np.minimum(figures[2], mean), np.maximum(figures[3], mean)


def _paired(a: pd.DataFrame, b: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Repeat a single row to match the other side. The pairs take the index of the first."""
    if len(a) == len(b):
        return a, b
    if len(b) == 1:
        return a, b.iloc[np.zeros(len(a), dtype=int)]
    if len(a) == 1:
        return a.iloc[np.zeros(len(b), dtype=int)], b
    raise ValueError(
        f"a has {len(a)} rows and b has {len(b)}. Give them the same number, or one a single row."
    )
