"""Checks of a fit: the quick ones that every fit gets, and the full diagnosis."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bqr._design.design import take
from bqr._design.sample import Sample
from bqr._design.variables import Frame, Variable, as_table, is_missing
from bqr._diagnostics import convergence, response, shares
from bqr._diagnostics.findings import Findings
from bqr._errors import ConvergenceWarning, listing, warn
from bqr._maths.linalg import chunks
from bqr._results.curves import Curves
from bqr._results.digest import digest_of, inputs
from bqr._results.prediction import check_count, check_probability
from bqr._results.record import Record
from bqr._results.slices import describe_value, find_input
from bqr._results.weights import GaussianWeights
from bqr._results.wording import MEAN_FIELD, is_mean_field

_MOST_CHECKED_LEVELS = 100
_NEGLIGIBLE_MISS = 2e-3
"""In sds of y. With next to no noise, all points can lie this little to one side of a curve."""


def convergence_failures(curves: Curves, record: Record) -> list[str]:
    """Say what did not converge."""
    return convergence.failures(
        record.method, curves.taus, record.estimates, record.pilot_converged
    )


def warn_if_bad(curves: Curves, record: Record) -> None:
    """Warn of what makes a fit untrustworthy. Every fit runs this, so it must stay cheap."""
    if failures := convergence_failures(curves, record):
        warn(" ".join(failures), ConvergenceWarning)
    for text in _response_problems(curves, record):
        warn(text)


def diagnose(curves: Curves, record: Record) -> Findings:
    """Run every check."""
    found = convergence_failures(curves, record)
    checked = [] if found else [convergence.success(record.method, record.estimates)]
    found += _response_problems(curves, record)
    sample = record.sample
    total = sample.total if sample else float(digest_of(curves.design, record).total)
    found += response.thin_tails(curves.taus, total)
    if sample:
        found += _misses(curves, sample)
    else:
        checked.append("The fit was saved without its rows, so it was not checked against them.")
    if record.short_bases:
        found.append(
            f"The basis of {listing(record.short_bases)} is too coarse, so fine detail is lost and "
            f"the bands are too narrow. Raise basis=, or split a gp() of many inputs into a sum."
        )
    if is_mean_field(record):
        found.append(MEAN_FIELD)
    return Findings(found, checked)


def mean_curves(curves: Curves, frame: Frame, rows: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of rows, and their curves with shape (τ, rows): `predict` without the bands."""
    means = _mean_weights(curves)
    for part in chunks(rows, curves.design.dense_size + len(means), 2**21):
        maps = curves.row_maps(take(frame, part), part.stop - part.start)
        values = np.array([row_map.apply(u) for row_map, u in zip(maps, means, strict=True)])
        if curves.noncrossing:
            values.sort(axis=0)
        yield part, curves.centre + curves.scale * values


def calibration(
    curves: Curves, sample: Sample | None, rows: Any, x: str | None, bins: int, ci_prob: float
) -> pd.DataFrame:
    """Tabulate the share of points below each curve, in bins of one column."""
    from scipy.stats import binom

    probability, design = check_probability(ci_prob), curves.design
    check_count(bins, "bins")
    table = as_table(rows)
    counts = sample.counts if sample and table is sample.table else np.ones(len(table))
    variable = find_input(design, x, table)
    frame, complete = design.read(table)
    y = design.response.read(table)
    along = variable.read(table, new_levels=True) if variable else np.zeros(len(table), dtype=int)
    usable = complete & ~np.isnan(y) & ~is_missing(along)
    if not usable.any():
        raise ValueError("No row is complete. Pass rows that hold the inputs and the response.")
    y, along, counts = y[usable], along[usable], counts[usable]
    codes, ends = _bins(variable, along, counts, bins)
    (tally,) = _tallies(curves, take(frame, usable[complete]), y, counts, [codes], 0.0)

    blocks, trials = len(curves.taus), np.maximum(np.round(tally.rows), 1)
    lower, upper = np.array(binom.interval(probability, trials, curves.taus[:, None])) / trials
    at = np.tile(ends[:, 1], blocks)
    sizes = tally.rows.astype(int) if (counts == 1).all() else tally.rows
    result = pd.DataFrame(
        {
            "tau": np.repeat(curves.taus, len(ends)),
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


def _mean_weights(curves: Curves) -> np.ndarray:
    if isinstance(curves.weights, GaussianWeights):
        return np.array([own.mean for own in curves.weights.own])
    return curves.weights.draws.mean(axis=(0, 1))


def _response_problems(curves: Curves, record: Record) -> list[str]:
    sample = record.sample
    if sample is None:
        return []
    found = response.heavy_ties(sample)
    if curves.calibrated:
        return found
    # An outlier weighs most at one of the two outer quantiles.
    outer = sorted({0, len(curves.taus) - 1})
    if record.problems:
        means, features = _mean_weights(curves), record.problems[0].features
        fitted = curves.centre + curves.scale * features.dot(means[outer].T).T
    else:
        blocks = mean_curves(curves, sample.frame, len(sample.y))
        fitted = np.hstack([values[outer] for _, values in blocks])
    for tau, curve in zip(curves.taus[outer], fitted, strict=True):
        if outliers := response.gross_outliers(sample.y - curve, tau, sample):
            return found + outliers
    return found


def _misses(curves: Curves, sample: Sample) -> list[str]:
    variables = [v for v in inputs(curves.design) if len(v.levels) <= _MOST_CHECKED_LEVELS]
    binned = [_bins(v, v.read(sample.table), sample.counts, shares.FINEST_BINS) for v in variables]
    codes = [np.zeros(len(sample.y), dtype=int), *(codes for codes, _ in binned)]
    whole, *tallies = _tallies(
        curves, sample.frame, sample.y, sample.counts, codes, _NEGLIGIBLE_MISS
    )
    cuts = {
        v.factor.name: shares.Cut(
            tally,
            [(describe_value(v, low), describe_value(v, high)) for low, _, high in ends],
            v.kind != "category",
        )
        for v, (_, ends), tally in zip(variables, binned, tallies, strict=True)
    }
    return shares.misses(curves.taus, whole, cuts)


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
    curves: Curves,
    frame: Frame,
    y: np.ndarray,
    counts: np.ndarray,
    binnings: list[np.ndarray],
    slack: float,
) -> list[shares.Tally]:
    tallies = [shares.Tally.empty(codes, counts, len(curves.taus)) for codes in binnings]
    widths = shares.tie_widths(y, curves.scale, slack)
    for part, values in mean_curves(curves, frame, len(y)):
        gaps = values - y[part]
        below, tied = gaps > widths[part], np.abs(gaps) <= widths[part]
        for tally in tallies:
            tally.add(part, below * counts[part], tied * counts[part])
    return tallies
