"""Statements about y itself: intervals, centiles, exceedances and simulations."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logit, ndtr, ndtri

from bqr._data.censoring import stand_in
from bqr._data.plausibility import warn_of_other_units
from bqr._data.sampling import Sampling
from bqr._data.tables import as_table
from bqr._data.transform import Transform
from bqr._data.variables import Frame, take
from bqr._errors import warn
from bqr._likelihoods.noise import normal_score
from bqr._posterior import levels, paths
from bqr._posterior.coupling import coupled
from bqr._posterior.draws import check_drawn_values
from bqr._posterior.forecast import Sample
from bqr._posterior.ladder import with_ladder
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.response_forecast import ResponseForecast, forecasts, logits_between
from bqr._reports.arguments import AS_FITTED, check_count, check_probability, find_pair, require_law
from bqr._reports.differences import centre_on
from bqr._reports.given import ForecastRows, Given, sampling_of
from bqr._reports.prediction import (
    INTERVAL,
    beside_inputs,
    curves,
    labelled,
    labels_of,
    restore_rows,
    summarise_draws,
    tabulate,
)

if TYPE_CHECKING:
    import xarray as xr

_TAIL_CHORD = 0.5
"""The least span of normal scores from which the slope beyond the outer quantiles is taken."""


def predict_given(
    posterior: Posterior,
    new: Any,
    given: Given,
    ci_prob: float,
    simultaneous: bool,
    quantiles: Any,
    transform: Transform,
) -> pd.DataFrame:
    """Tabulate the curves, given some rows."""
    table = as_table(new)
    posterior, frame, complete, conditioning = ForecastRows.read(posterior, table, given)
    asked = ci_prob, simultaneous, quantiles, transform, conditioning
    found = curves(posterior, frame, int(complete.sum()), *asked)
    return tabulate(posterior, table, found.restored(complete))


def prediction_interval(
    posterior: Posterior,
    new: Any,
    lower: Any,
    upper: Any,
    transform: Transform,
    given: Given | None = None,
) -> pd.DataFrame:
    """Tabulate two predictive quantiles. A fit with no law has only its fitted curves."""
    pair = find_pair(posterior, lower, upper, transform, "A prediction interval")
    table = as_table(new)
    new_rows = ForecastRows.read(posterior, table, given)
    (posterior, frame, complete, _), rows = new_rows, new_rows.rows
    if posterior.law is None:
        ends = np.sort(levels.means(of_y(posterior, frame), frame, rows, pair), axis=0)
    else:
        ends = new_rows.quantiles(pair)
    flags = posterior.extrapolated(frame, rows) | posterior.support.excludes(pair, ends).any(axis=0)
    ends = restore_rows(transform.quantiles(ends), complete)
    results = {
        "lower": ends[0],
        "upper": ends[1],
        "probability": np.full(len(table), round(pair[1] - pair[0], 12)),
        "extrapolated": restore_rows(flags, complete, False),
    }
    return beside_inputs(posterior, table, results)


def centile(
    posterior: Posterior, rows: Any, ci_prob: float, given: Given | None = None
) -> pd.DataFrame:
    """Tabulate P(Y ≤ y | x) for each row's own y."""
    table, design = as_table(rows), posterior.design
    bounds = design.read_response(table)
    results = _probabilities(posterior, table, bounds, ci_prob, given, above=False)
    if design.formula.censoring:
        results["censored"] = bounds[0] < bounds[1]
    label = design.response.factor.name
    y = {label + "_" * (label in results): stand_in(bounds)}
    return beside_inputs(posterior, table, y | results)


def exceedance(
    posterior: Posterior,
    new: Any,
    threshold: Any,
    ci_prob: float,
    transform: Transform,
    given: Given | None = None,
) -> pd.DataFrame:
    """Tabulate P(Y > threshold | x)."""
    table = as_table(new)
    if isinstance(threshold, pd.Series) and not threshold.index.equals(table.index):
        raise ValueError("The threshold's index differs from the rows'. Align them first.")
    try:
        limit = np.broadcast_to(np.asarray(threshold, dtype=float), len(table)).copy()
    except (TypeError, ValueError):
        limit = np.array([np.inf])
    if threshold is None or np.isinf(limit).any():
        raise ValueError(
            f"threshold must be a finite number, or one for each of the {len(table)} rows."
        )
    y = transform.apply(limit)
    if (outside := ~np.isclose(transform.undo(y), limit, equal_nan=True) | np.isinf(y)).any():
        raise ValueError(
            f"The threshold {limit[outside][0]:g} is outside the range in which "
            f"{transform.expression.text} can be undone. Give a value that y can take."
        )
    results = _probabilities(
        posterior, table, np.array([y, y]), ci_prob, given, above=not transform.falls
    )
    del results["z"]
    if not transform.steps and posterior.domain.is_only_cut:
        response = posterior.design.response.factor.expression
        warn_of_other_units(response, y, posterior.centre, posterior.scale)
    return beside_inputs(posterior, table, {"threshold": limit} | results)


def simulate(
    posterior: Posterior,
    new: Any,
    draws: int,
    seed: int,
    transform: Transform = AS_FITTED,
    given: Given | None = None,
    sampling: Sampling | None = None,
) -> "xr.DataArray":
    """Draw paths of y, labelled (draw, obs). The training rows come with their `sampling`."""
    require_law(posterior, "Simulating y")
    check_count(draws, "draws")
    table = as_table(new)
    check_drawn_values(draws * len(table))
    posterior, frame, complete, conditioning = ForecastRows.read(posterior, table, given)
    check_drawn_values(draws * (conditioning.rows if conditioning else 0))
    sampling = (sampling or sampling_of(posterior, table)).take(complete)
    # A stream of its own, or y would echo data that were simulated under the same seed.
    rng = np.random.default_rng([seed, 2])
    values = paths.simulate(
        posterior, frame, int(complete.sum()), sampling, draws, rng, conditioning
    )
    values = restore_rows(transform.undo(values), complete)
    return labelled(values, ["draw"], {"obs": labels_of(table)}, "y")


def of_y(posterior: Posterior, frame: Frame) -> Posterior:
    """Take each new group as one that is drawn from the population."""
    design = posterior.design
    if posterior.law is not None:
        return posterior.over_new_groups(frame)
    if any((frame[f] >= len(design.variables[f].levels)).any() for f in design.groupings):
        warn(
            "This fit has no distribution of y to mix over groups, so a new group is taken to be "
            "the central one, and y will vary more than is stated. Fit again with calibrate=True."
        )
    return posterior


def part_way(ends: np.ndarray, share: Any) -> np.ndarray:
    """Return the logit of the probability that lies a share of the way between two logits."""
    low, high = np.log1p(-share), np.log(share)
    below, above = (
        np.logaddexp(low + log_expit(sign * ends[0]), high + log_expit(sign * ends[1]))
        for sign in (1, -1)
    )
    return below - above


def normal_scores(quantiles: np.ndarray, taus: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return Φ⁻¹(P(Y ≤ y)), from ascending quantiles of shape (..., rows, τ).

    The score is linear in y between quantiles, which is exact for normal noise. Beyond the outer
    quantiles it follows a chord to an inner one, since close neighbours give a noisy slope.
    """
    z, last = ndtri(taus), len(taus) - 1
    inner_low = min(int(np.searchsorted(z, z[0] + _TAIL_CHORD)), last)
    inner_high = max(int(np.searchsorted(z, z[-1] - _TAIL_CHORD)) - 1, 0)
    passed = (quantiles <= y[:, None]).sum(axis=-1)
    start = np.array([0, *range(last), inner_high])[passed]
    stop = np.array([inner_low, *range(1, last + 1), last])[passed]
    low, high = (np.take_along_axis(quantiles, k[..., None], -1)[..., 0] for k in (start, stop))
    return z[start] + (z[stop] - z[start]) * (y - low) / np.maximum(high - low, 1e-100)


def _probabilities(
    posterior: Posterior,
    table: pd.DataFrame,
    bounds: np.ndarray,
    ci_prob: float,
    given: Given | None,
    *,
    above: bool,
) -> dict[str, np.ndarray]:
    """Tabulate the level of each y in (low, high]. In an interval that level is uniform."""
    probability, sign = check_probability(ci_prob), -1 if above else 1
    if posterior.law is None:
        find_pair(posterior, None, None, AS_FITTED, "A centile or an exceedance")
    new_rows = ForecastRows.read(posterior, table, given)
    posterior, frame, found, _ = new_rows
    complete = found & ~np.isnan(bounds).any(axis=0)
    known, every = complete[found], np.where(complete, bounds, 0)[:, found]
    frame, bounds = take(frame, known), bounds[:, complete]
    if given is None:
        figures, ends, beyond = _fitted_levels(posterior, frame, bounds, probability, sign)
    else:
        parts = _predictive_levels(new_rows, every, probability, sign)
        figures, ends, beyond = (part[..., known] for part in parts)
    if posterior.law is None:
        z = ndtri(np.clip(figures[0], np.finfo(float).tiny, 1 - np.finfo(float).epsneg))
        centre_on(figures[0], figures)
    else:
        # The z-score of a tied value is at the middle of that value's share.
        middle = sign * part_way(ends, 0.5)
        z = normal_score(middle)
        centre_on(expit(np.where(bounds[0] < bounds[1], middle, sign * ends[1])), figures)
    flags = posterior.extrapolated(frame, bounds.shape[1])
    flags |= (bounds[1] < posterior.support.low) | (bounds[0] > posterior.support.high)
    return dict(zip(INTERVAL, restore_rows(figures, complete), strict=True)) | {
        "beyond": restore_rows(beyond, complete, False),
        "extrapolated": restore_rows(flags, complete, False),
        "z": restore_rows(z, complete),
    }


def _fitted_levels(
    posterior: Posterior, frame: Frame, bounds: np.ndarray, probability: float, sign: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the levels' figures, the logits of the ends, and flags for y beyond the curves."""
    mixed, rows = of_y(coupled(posterior), frame), bounds.shape[1]
    laddered = with_ladder(mixed)
    sample, figures = Sample.of(laddered, DEFAULT_DRAWS), np.empty((4, rows))
    for part, block in forecasts(
        laddered, frame, rows, len(sample.weights) * (4 + len(laddered.taus))
    ):
        level_draws = partial(_probability_draws, block, sample=sample, sign=sign)
        figures[:, part] = _summarised(level_draws, bounds[:, part], probability)
    ends = np.empty(0) if posterior.law is None else logits_between(mixed, frame, bounds)
    outer = levels.means(mixed, frame, rows, np.unique(posterior.taus[[0, -1]]))
    return figures, ends, (bounds[1] < outer.min(axis=0)) | (bounds[0] > outer.max(axis=0))


def _predictive_levels(
    new_rows: ForecastRows, bounds: np.ndarray, probability: float, sign: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do as `_fitted_levels` does, with the logits of the posterior predictive distribution."""
    posterior, figures, ends = (
        new_rows.posterior,
        np.empty((4, new_rows.rows)),
        np.empty(bounds.shape),
    )
    cells, outer = posterior.domain.cells(bounds), logit(posterior.taus[[0, -1]])
    for rows, block in new_rows.blocks(1000):
        figures[:, rows] = _summarised(
            lambda y, block=block: expit(sign * block.logit_draws(y)).T,
            bounds[:, rows],
            probability,
        )
        ends[:, rows] = [block.logits(end) for end in cells[:, rows]]
    return figures, ends, (ends[1] < outer[0]) | (ends[0] > outer[1])


def _summarised(
    level_draws: Callable[..., np.ndarray], bounds: np.ndarray, probability: float
) -> np.ndarray:
    """Summarise draws of each row's level, which a function of y gives as (rows, draws)."""
    draws = level_draws(bounds[0])
    if (bounds[0] < bounds[1]).any():
        draws += (
            (np.arange(draws.shape[1]) + 0.5) / draws.shape[1] * (level_draws(bounds[1]) - draws)
        )
    return summarise_draws(draws.T, probability)


def _probability_draws(
    block: ResponseForecast, y: np.ndarray, sample: Sample, sign: int
) -> np.ndarray:
    if block.posterior.law is not None:
        return expit(sign * block.logit_draws(y, sample))
    taus = block.posterior.taus
    quantiles = np.sort(block.quantile_draws(taus, sample).T)
    return ndtr(sign * normal_scores(quantiles, taus, y)).T
