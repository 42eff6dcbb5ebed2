"""Predictions as labelled tables and arrays."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Factor
from bqr._data.tables import as_table, column, raw
from bqr._data.transform import Transform
from bqr._data.variables import Frame
from bqr._errors import listing
from bqr._posterior import levels as any_levels
from bqr._posterior.conditioning import Conditioning
from bqr._posterior.draws import check_drawn_values
from bqr._posterior.forecast import Sample
from bqr._posterior.ladder import for_levels
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.response_forecast import ResponseForecast
from bqr._posterior.weights import DrawnWeights
from bqr._reports.arguments import (
    AS_FITTED,
    check_count,
    check_probability,
    find_levels,
    require_law,
)

if TYPE_CHECKING:
    import xarray as xr

INTERVAL = ("mean", "sd", "lower", "upper")


class Curves(NamedTuple):
    """Summaries of some curves. Each field but `taus` has the shape (τ, rows).

    `beyond` flags a quantile that the data cannot check, because its level is too extreme or
    censoring hides it. `extrapolated` flags those, and also inputs that lie outside the data.
    """

    taus: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    extrapolated: np.ndarray
    beyond: np.ndarray

    def restored(self, complete: np.ndarray) -> "Curves":
        """Put back the rows that had a missing input."""
        fills = [np.nan] * len(INTERVAL) + [False, False]
        return Curves(self.taus, *map(restore_rows, self[1:], [complete] * len(fills), fills))


def has_column(table: pd.DataFrame, name: str) -> bool:
    """Say whether `column` would find a name."""
    return name in table.columns or name in {*map(str, table.columns), *table.index.names}


def read(posterior: Posterior, table: pd.DataFrame) -> tuple[Posterior, Frame, np.ndarray]:
    """Read new rows as `Design.read` does, and average the posterior over what they leave out."""
    design = posterior.design
    absent = {f for f in design.groupings if not has_column(table, f.name)}
    if absent:
        names = listing(sorted(factor.name for factor in absent))
        require_law(
            posterior, f"With no column {names}, the quantile is that of all groups together. That"
        )
        design = replace(
            design, variables={f: v for f, v in design.variables.items() if f not in absent}
        )
    frame, complete = design.read(table)
    return *averaged(posterior, frame, absent, int(complete.sum())), complete


def averaged(
    posterior: Posterior, frame: Frame, groupings: set[Factor], rows: int
) -> tuple[Posterior, Frame]:
    """Average the posterior over some groupings, and over the inputs that the rows lack.

    Each row is put in a new group of its own, which stands for the population. A missing input
    stands for all of its values, unless the fit has learnt an effect of its being missing.
    """
    design = posterior.design
    frame = frame | {f: len(design.variables[f].levels) + np.arange(rows) for f in groupings}
    terms = [j for j, term in enumerate(design.terms) if groupings & set(term.factors)]
    if posterior.law:
        terms += design.terms_left_open(frame)
    if terms:
        posterior = replace(posterior, averaged=tuple(dict.fromkeys([*posterior.averaged, *terms])))
    return posterior, frame


def curves(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    ci_prob: float,
    simultaneous: bool,
    quantiles: Any = None,
    transform: Transform = AS_FITTED,
    conditioning: Conditioning | None = None,
) -> Curves:
    """Summarise the curves, on the scale that is asked for."""
    probability, levels = check_probability(ci_prob), find_levels(posterior, quantiles, transform)
    *figures, flags = any_levels.bands(posterior, frame, rows, levels, probability, simultaneous)
    if conditioning is not None:
        # A simultaneous band of conditioned rows is Bonferroni's.
        each = 1 - (1 - probability) / max(len(conditioning.touched) * simultaneous, 1)
        stacked = np.array(figures)
        for own, block in conditioning.blocks(400 * len(levels) * any(posterior.domain.masses)):
            stacked[..., own] = block.bands(levels, each)
        figures = list(stacked)
    return _on_asked_scale(posterior, levels, figures, flags, transform)


def estimates(
    posterior: Posterior, frame: Frame, rows: int, quantiles: Any, transform: Transform
) -> Curves:
    """Return the means of `curves` without their bands, whose draws take most of the time."""
    if posterior.domain.discrete:
        # A count's mean is itself an average over its band.
        return curves(posterior, frame, rows, 0.95, False, quantiles, transform)
    levels = find_levels(posterior, quantiles, transform)
    mean = any_levels.means(posterior, frame, rows, levels)
    figures = [mean, *np.full((3, *mean.shape), np.nan)]
    return _on_asked_scale(
        posterior, levels, figures, posterior.extrapolated(frame, rows), transform
    )


def _on_asked_scale(
    posterior: Posterior,
    levels: np.ndarray,
    figures: list[np.ndarray],
    flags: np.ndarray,
    transform: Transform,
) -> Curves:
    """Flag the quantiles that are beyond the data, and undo any transform of the `figures`."""
    mean, sd, lower, upper = figures
    beyond = posterior.support.excludes(levels, mean)
    if transform.steps:
        with np.errstate(invalid="ignore"):
            sd = np.abs(transform.quantiles(mean + sd) - transform.quantiles(mean - sd)) / 2
        mean, lower, upper = map(transform.quantiles, (mean, lower, upper))
    if transform.falls:
        lower, upper, beyond = upper, lower, beyond[::-1]
    return Curves(transform.levels(levels), mean, sd, lower, upper, flags | beyond, beyond)


def summarise_draws(draws: np.ndarray, probability: float) -> np.ndarray:
    """Stack the `INTERVAL` figures of draws that run along the first axis."""
    # Sorting contiguous rows first is several times faster than selecting along a strided axis.
    rows = np.moveaxis(draws, 0, -1).copy()
    rows.sort()
    ends = np.quantile(rows, [0.5 - probability / 2, 0.5 + probability / 2], axis=-1)
    return np.array([rows.mean(axis=-1), rows.std(axis=-1), *ends])


def restore_rows(values: np.ndarray, complete: np.ndarray, fill: Any = np.nan) -> np.ndarray:
    """Put back, along the last axis, the rows that had a missing input."""
    if complete.all():
        return values
    whole = np.full((*values.shape[:-1], len(complete)), fill, dtype=values.dtype)
    whole[..., complete] = values
    return whole


def beside_inputs(
    posterior: Posterior, table: pd.DataFrame, results: dict[str, np.ndarray], blocks: int = 1
) -> pd.DataFrame:
    """Join results to the inputs, which are repeated for each block.

    An input with the name of a result, such as ``mean``, gets a trailing underscore.
    """
    rows = np.tile(np.arange(len(table)), blocks)
    inputs = {}
    for name in posterior.design.input_columns:
        if not has_column(table, name):
            continue
        label = name
        while label in results or label in inputs:
            label += "_"
        inputs[label] = raw(column(table, name)).take(rows)
    return pd.DataFrame(inputs | results, index=table.index.take(rows), copy=False)


def tabulate(posterior: Posterior, table: pd.DataFrame, found: Curves) -> pd.DataFrame:
    """Lay out curves beside their inputs: a block of rows for each τ."""
    results = {name: getattr(found, name).ravel() for name in (*INTERVAL, "extrapolated")}
    taus = np.repeat(found.taus, len(table))
    return beside_inputs(posterior, table, {"tau": taus} | results, len(found.taus))


def predict(
    posterior: Posterior,
    new: Any,
    ci_prob: float,
    simultaneous: bool,
    quantiles: Any = None,
    transform: Transform = AS_FITTED,
) -> pd.DataFrame:
    """Tabulate the curves."""
    table = as_table(new)
    posterior, frame, complete = read(posterior, table)
    found = curves(
        posterior, frame, int(complete.sum()), ci_prob, simultaneous, quantiles, transform
    )
    return tabulate(posterior, table, found.restored(complete))


def predict_draws(
    posterior: Posterior,
    new: Any,
    draws: int | None,
    seed: int,
    quantiles: Any = None,
    transform: Transform = AS_FITTED,
) -> "xr.DataArray":
    """Draw whole curves, labelled (chain, draw, tau, obs)."""
    if draws is not None:
        check_count(draws, "draws")
    table, rng = as_table(new), np.random.default_rng(seed)
    posterior, frame, complete = read(posterior, table)
    rows, levels = int(complete.sum()), find_levels(posterior, quantiles, transform)
    domain = posterior.domain
    is_fitted = quantiles is None and not posterior.averaged and not any(domain.masses)
    # Drawing at other levels holds several arrays of the result's size at once.
    working_values = 8 * len(levels) * (not is_fitted)
    # The limit is checked before the work of fitting further levels, and again with them.
    _check_room(posterior, draws, rows, working_values)
    posterior = for_levels(posterior, levels)
    _check_room(posterior, draws, rows, working_values)
    drawn = posterior.draw_weights(rng, draws)
    if is_fitted:
        values = np.moveaxis(posterior.draws(frame, rows, drawn, rng), 2, 0)
        values = values if domain.is_plain else domain.from_latent(values + domain.offset(frame))
    else:
        sample = Sample.around(posterior, drawn, rng.spawn(1)[0])
        values = ResponseForecast(posterior, frame, rows).quantile_draws(levels, sample, rng)
        values = values.swapaxes(1, 2).reshape(len(levels), *drawn.shape, rows)
    values = restore_rows(np.moveaxis(transform.quantiles(values), 0, 2), complete)
    last = {"tau": transform.levels(levels), "obs": labels_of(table)}
    return labelled(values, ["chain", "draw"], last, "f")


def _check_room(posterior: Posterior, draws: int | None, rows: int, working_values: int) -> None:
    """Refuse draws that would not fit in memory, at so many `working_values` for each row."""
    taus = len(posterior.taus)
    values_per_draw = max(rows * (taus + working_values), taus * posterior.design.dense_size)
    check_drawn_values(_draw_count(posterior, draws) * values_per_draw)


def _draw_count(posterior: Posterior, draws: int | None) -> int:
    """Count the draws that are asked for: by default, all that a sampler kept."""
    if draws is None and isinstance(posterior.weights, DrawnWeights):
        return posterior.weights.draws[:, :, 0, 0].size
    return int(draws or DEFAULT_DRAWS)


def labels_of(table: pd.DataFrame) -> np.ndarray:
    """Return the rows' labels, as a coordinate."""
    return table.index.to_flat_index().to_numpy()


def labelled(
    values: np.ndarray, numbered: list[str], last: dict[str, Any], name: str
) -> "xr.DataArray":
    """Label an array, whose first dimensions are only numbered."""
    import xarray as xr

    coords = dict(zip(numbered, map(np.arange, values.shape), strict=False)) | last
    return xr.DataArray(values, coords, list(coords), name=name)
