"""Counts of the points below each curve, by bin: as a table, and as findings."""

from typing import Any

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.variables import Frame, Variable, as_table, is_missing
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._reports import shares
from bqr._reports.prediction import check_count, check_probability
from bqr._reports.slices import describe_value, find_input
from bqr._terms.design import take

_MOST_CHECKED_LEVELS = 100
_NEGLIGIBLE_MISS = 2e-3
"""In sds of y. With next to no noise, all points can lie this little to one side of a curve."""


def calibration(
    posterior: Posterior, rows: Rows | None, new: Any, x: str | None, bins: int, ci_prob: float
) -> pd.DataFrame:
    """Tabulate the share of points below each curve, in bins of one column."""
    from scipy.stats import binom

    probability, design = check_probability(ci_prob), posterior.design
    check_count(bins, "bins")
    table = as_table(new)
    counts = rows.counts if rows and table is rows.table else np.ones(len(table))
    variable = find_input(design, x, table)
    frame, complete = design.read(table)
    y = design.response.read(table)
    along = variable.read(table, new_levels=True) if variable else np.zeros(len(table), dtype=int)
    usable = complete & ~np.isnan(y) & ~is_missing(along)
    if not usable.any():
        raise ValueError("No row is complete. Pass rows that hold the inputs and the response.")
    y, along, counts = y[usable], along[usable], counts[usable]
    codes, ends = _bins(variable, along, counts, bins)
    (tally,) = _tallies(posterior, take(frame, usable[complete]), y, counts, [codes], 0.0)

    blocks, trials = len(posterior.taus), np.maximum(np.round(tally.rows), 1)
    lower, upper = np.array(binom.interval(probability, trials, posterior.taus[:, None])) / trials
    at = np.tile(ends[:, 1], blocks)
    sizes = tally.rows.astype(int) if (counts == 1).all() else tally.rows
    result = pd.DataFrame(
        {
            "tau": np.repeat(posterior.taus, len(ends)),
            "at": variable.restore(at) if variable else "all",
            "rows": np.tile(sizes, blocks),
            "below": (tally.below / tally.rows).ravel(),
            "tied": (tally.tied / tally.rows).ravel(),
            "lower_limit": lower.ravel(),
            "upper_limit": upper.ravel(),
        }
    )
    result.attrs["x"] = variable.factor.name if variable else "rows"
    return result


def misses(posterior: Posterior, rows: Rows) -> list[str]:
    """Say where the curves miss the training rows: overall, and along each input."""
    variables = [v for v in inputs(posterior.design) if len(v.levels) <= _MOST_CHECKED_LEVELS]
    binned = [_bins(v, v.read(rows.table), rows.counts, shares.FINEST_BINS) for v in variables]
    codes = [np.zeros(len(rows.y), dtype=int), *(codes for codes, _ in binned)]
    whole, *tallies = _tallies(posterior, rows.frame, rows.y, rows.counts, codes, _NEGLIGIBLE_MISS)
    cuts = {
        v.factor.name: shares.Cut(
            tally,
            [(describe_value(v, low), describe_value(v, high)) for low, _, high in ends],
            v.kind != "category",
        )
        for v, (_, ends), tally in zip(variables, binned, tallies, strict=True)
    }
    return shares.misses(posterior.taus, whole, cuts)


def _bins(
    variable: Variable | None, values: np.ndarray, counts: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's bin, and each bin's lowest, middle and highest value."""
    if variable is None or variable.kind == "category":
        levels, codes = np.unique(values, return_inverse=True)
        return codes, np.repeat(levels[:, None], 3, axis=1)
    codes = shares.equal_bins(values, counts, min(bins, len(values)))
    return codes, pd.Series(values).groupby(codes).agg(["min", "median", "max"]).to_numpy()


def _tallies(
    posterior: Posterior,
    frame: Frame,
    y: np.ndarray,
    counts: np.ndarray,
    binnings: list[np.ndarray],
    slack: float,
) -> list[shares.Tally]:
    sizes = [np.bincount(codes, counts) for codes in binnings]
    tallies = [shares.Tally(n, *np.zeros((2, len(posterior.taus), len(n)))) for n in sizes]
    widths = shares.tie_widths(y, posterior.scale, slack)
    for part, values in posterior.means(frame, len(y)):
        gaps = values - y[part]
        below, tied = gaps > widths[part], np.abs(gaps) <= widths[part]
        for codes, tally in zip(binnings, tallies, strict=True):
            for total, marked in ((tally.below, below), (tally.tied, tied)):
                total += [
                    np.bincount(codes[part], m * counts[part], len(tally.rows)) for m in marked
                ]
    return tallies
