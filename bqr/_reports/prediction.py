"""Predictions as labelled tables and arrays."""

from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bqr._data.variables import as_table, column, raw
from bqr._errors import listing
from bqr._posterior.posterior import Posterior

if TYPE_CHECKING:
    import xarray as xr

INTERVAL = ("mean", "sd", "lower", "upper")


def check_probability(value: Any, name: str = "ci_prob") -> float:
    """Check the probability of an interval."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.95; got {value!r}.")
    return float(value)


def check_count(value: Any, name: str) -> None:
    """Check a number of draws or bins."""
    if not (isinstance(value, int | np.integer) and value > 0):
        raise ValueError(f"{name} must be a positive whole number; got {value!r}.")


def find_level(taus: np.ndarray, tau: Any, name: str) -> int:
    """Return the position of a fitted level."""
    if not isinstance(tau, Real) or np.abs(taus - float(tau)).min() > 1e-9:
        raise ValueError(
            f"{name}={tau!r} is not among the fitted quantiles, {listing(taus.round(9).tolist())}. "
            f"Choose one of them, or add it to the model's quantiles."
        )
    return int(np.abs(taus - float(tau)).argmin())


def level_to_plot(taus: np.ndarray, tau: Any) -> int:
    """Return the position of a fitted level: by default, the nearest to the median."""
    return int(np.abs(taus - 0.5).argmin()) if tau is None else find_level(taus, tau, "tau")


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
        label = name
        while label in results or label in inputs:
            label += "_"
        inputs[label] = raw(column(table, name)).take(rows)
    return pd.DataFrame(inputs | results, index=table.index.take(rows), copy=False)


def predict(posterior: Posterior, new: Any, ci_prob: float, simultaneous: bool) -> pd.DataFrame:
    """Tabulate the curves: a block of rows for each τ."""
    probability, table = check_probability(ci_prob), as_table(new)
    frame, complete = posterior.design.read(table)
    bands = posterior.bands(frame, int(complete.sum()), probability, simultaneous)
    results = {"tau": np.repeat(posterior.taus, len(table))}
    for name in INTERVAL:
        results[name] = restore_rows(getattr(bands, name), complete).ravel()
    flags = restore_rows(bands.extrapolated, complete, False)
    results["extrapolated"] = np.tile(flags, len(posterior.taus))
    return beside_inputs(posterior, table, results, len(posterior.taus))


def predict_draws(posterior: Posterior, new: Any, draws: int | None, seed: int) -> "xr.DataArray":
    """Draw whole curves, labelled (chain, draw, tau, obs)."""
    import xarray as xr

    if draws is not None:
        check_count(draws, "draws")
    table, rng = as_table(new), np.random.default_rng(seed)
    frame, complete = posterior.design.read(table)
    values = posterior.draws(frame, int(complete.sum()), posterior.draw_weights(rng, draws), rng)
    coords = {
        "chain": np.arange(values.shape[0]),
        "draw": np.arange(values.shape[1]),
        "tau": posterior.taus,
        "obs": table.index.to_flat_index().to_numpy(),
    }
    return xr.DataArray(restore_rows(values, complete), coords, list(coords), name="f")
