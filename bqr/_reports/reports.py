"""What analysts report: intervals for y, centiles, exceedances, contrasts and spreads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from bqr._data.plausibility import warn_of_other_units
from bqr._data.variables import Frame, as_table
from bqr._errors import warn
from bqr._maths.linalg import chunks
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.weights import DrawnWeights, bridge_normals
from bqr._reports.prediction import (
    INTERVAL,
    beside_inputs,
    check_probability,
    find_level,
    restore_rows,
    summarise_draws,
)
from bqr._terms.design import take

_CELLS = 2**22
_MOST_PAIRS = 200
"""So few pairs are drawn together that the covariance of their remainder is factored exactly."""
_TAIL_CHORD = 0.5
"""The least span of normal scores from which the slope beyond the outer quantiles is taken."""


def prediction_interval(posterior: Posterior, new: Any, lower: Any, upper: Any) -> pd.DataFrame:
    """Tabulate a pair of curves, between which y falls with the probability upper − lower."""
    (low, high), table = _pair(posterior, lower, upper, "A prediction interval"), as_table(new)
    frame, complete = posterior.design.read(table)
    means, flags = _means(posterior, frame, int(complete.sum()), [low, high])
    ends = restore_rows(np.sort(means, axis=0), complete)
    results = {
        "lower": ends[0],
        "upper": ends[1],
        "probability": np.full(len(table), round(posterior.taus[high] - posterior.taus[low], 12)),
        "extrapolated": restore_rows(flags, complete, False),
    }
    return beside_inputs(posterior, table, results)


def spread(posterior: Posterior, new: Any, lower: Any, upper: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate the distance between two quantile curves."""
    (low, high), table = _pair(posterior, lower, upper, "A spread"), as_table(new)
    probability = check_probability(ci_prob)
    frame, complete = posterior.design.read(table)
    _warn_if_not_joint(posterior, "The interval of a spread is too wide")
    means, flags = _means(posterior, frame, int(complete.sum()), [low, high])
    figures = np.empty((4, len(flags)))
    for part, draws in _row_draws(posterior, frame, len(flags), 4 * DEFAULT_DRAWS):
        if posterior.noncrossing:
            draws.sort(axis=2)
        figures[:, part] = summarise_draws(draws[..., high] - draws[..., low], probability)
    _centre_on(means[1] - means[0], figures)
    results = dict(zip(INTERVAL, restore_rows(figures, complete), strict=True))
    results["extrapolated"] = restore_rows(flags, complete, False)
    return beside_inputs(posterior, table, results)


def centile(posterior: Posterior, rows: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate P(Y ≤ y | x) for each row's own y."""
    table = as_table(rows)
    y = posterior.design.response.read(table)
    results = _probabilities(posterior, table, y, ci_prob, above=False)
    label = posterior.design.response.factor.name
    return beside_inputs(posterior, table, {label + "_" * (label in results): y} | results)


def exceedance(posterior: Posterior, new: Any, threshold: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate P(Y > threshold | x)."""
    table = as_table(new)
    if isinstance(threshold, pd.Series) and not threshold.index.equals(table.index):
        raise ValueError("The threshold's index differs from the rows'. Align them first.")
    try:
        y = np.broadcast_to(np.asarray(threshold, dtype=float), len(table)).copy()
    except (TypeError, ValueError):
        y = np.array([np.inf])
    if threshold is None or np.isinf(y).any():
        raise ValueError(
            f"threshold must be a finite number, or one for each of the {len(table)} rows."
        )
    results = _probabilities(posterior, table, y, ci_prob, above=True)
    warn_of_other_units(
        posterior.design.response.factor.expression, y, posterior.centre, posterior.scale
    )
    return beside_inputs(posterior, table, {"threshold": y} | results)


def contrast(posterior: Posterior, a: Any, b: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate f(a) − f(b), in a block of pairs for each τ."""
    probability, (first, second) = check_probability(ci_prob), _paired(as_table(a), as_table(b))
    pairs, blocks = len(first), len(posterior.taus)
    # Read as one table, so that a new group has the same code on both sides, and only then.
    sides = [beside_inputs(posterior, table, {}) for table in (first, second)]
    frame, found = posterior.design.read(pd.concat(sides, ignore_index=True))
    complete = found[:pairs] & found[pairs:]
    positions = (np.cumsum(found) - 1).reshape(2, pairs)[:, complete]

    rng = np.random.default_rng(posterior.seed)
    weights = _draw_weights(posterior, rng, 4 * DEFAULT_DRAWS)
    figures, flags = np.empty((4, blocks, complete.sum())), np.empty(complete.sum(), dtype=bool)
    cost = 2 * weights[..., 0].size
    for part in chunks(len(flags), cost, min(_CELLS, _MOST_PAIRS * cost)):
        piece, count = take(frame, positions[:, part].ravel()), part.stop - part.start
        draws = posterior.draws(piece, 2 * count, weights, rng).reshape(-1, blocks, 2, count)
        figures[..., part] = summarise_draws(draws[:, :, 0] - draws[:, :, 1], probability)
        means, far = _means(posterior, piece, 2 * count, list(range(blocks)))
        _centre_on(means[:, :count] - means[:, count:], figures[..., part])
        flags[part] = far[:count] | far[count:]

    rows = np.tile(np.arange(pairs), blocks)
    results = {
        f"{name}_{side}": table[name].array.take(rows)
        for name in sides[0]
        for side, table in zip("ab", sides, strict=True)
    }
    results["tau"] = np.repeat(posterior.taus, pairs)
    results |= dict(zip(INTERVAL, restore_rows(figures, complete).reshape(4, -1), strict=True))
    results["extrapolated"] = np.tile(restore_rows(flags, complete, False), blocks)
    return pd.DataFrame(results, index=first.index.take(rows))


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
    posterior: Posterior, table: pd.DataFrame, y: np.ndarray, ci_prob: float, *, above: bool
) -> dict[str, np.ndarray]:
    probability = check_probability(ci_prob)
    _pair(posterior, None, None, "A centile or an exceedance")
    frame, found = posterior.design.read(table)
    complete = found & ~np.isnan(y)
    frame, y = take(frame, complete[found]), y[complete]
    _warn_if_not_joint(posterior, "The interval of this probability is only approximate")
    figures = np.empty((4, len(y)))
    for part, draws in _row_draws(posterior, frame, len(y), DEFAULT_DRAWS):
        draws.sort(axis=2)
        scores = normal_scores(draws, posterior.taus, y[part])
        figures[:, part] = summarise_draws(ndtr(-scores if above else scores), probability)
    # Far in a tail, a few draws can carry the mean past the interval.
    _centre_on(figures[0], figures)
    outer, flags = _means(posterior, frame, len(y), [0, -1])
    beyond = (y < outer.min(axis=0)) | (y > outer.max(axis=0))
    return dict(zip(INTERVAL, restore_rows(figures, complete), strict=True)) | {
        "beyond": restore_rows(beyond, complete, False),
        "extrapolated": restore_rows(flags, complete, False),
    }


def _pair(posterior: Posterior, lower: Any, upper: Any, what: str) -> tuple[int, int]:
    if len(posterior.taus) < 2:
        raise ValueError(
            f"{what} needs at least two quantiles, and this fit has one. Fit several, such as "
            f"quantiles=[0.05, 0.25, 0.5, 0.75, 0.95]."
        )
    low = 0 if lower is None else find_level(posterior.taus, lower, "lower")
    high = len(posterior.taus) - 1 if upper is None else find_level(posterior.taus, upper, "upper")
    if low >= high:
        raise ValueError(
            f"lower must be below upper; got {posterior.taus[low]:g} and {posterior.taus[high]:g}."
        )
    return low, high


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


def _warn_if_not_joint(posterior: Posterior, consequence: str) -> None:
    if isinstance(posterior.weights, DrawnWeights):
        warn(
            f"{consequence}: this method draws each quantile independently, not jointly across τ. "
            f"Use method='collapsed_vb', whose draws are joint."
        )


def _centre_on(mean: np.ndarray, figures: np.ndarray) -> None:
    """Put in a mean that agrees exactly with `predict`, and keep it inside the interval."""
    figures[0] = mean
    figures[2], figures[3] = np.minimum(figures[2], mean), np.maximum(figures[3], mean)


def _means(
    posterior: Posterior, frame: Frame, rows: int, levels: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return some curves as `predict` gives them, and its flag for extrapolation."""
    means, flags = np.empty((len(levels), rows)), np.empty(rows, dtype=bool)
    for part in chunks(rows, 4 * len(posterior.taus), _CELLS):
        bands = posterior.bands(take(frame, part), part.stop - part.start, 0.5, False)
        means[:, part], flags[part] = bands.mean[levels], bands.extrapolated
    return means, flags


def _draw_weights(posterior: Posterior, rng: np.random.Generator, most: int) -> np.ndarray:
    """Draw `most` weights, or fewer of a very large model. A sampler gives all that it has."""
    if isinstance(posterior.weights, DrawnWeights):
        return posterior.draw_weights(rng)
    room = 4 * _CELLS // (len(posterior.taus) * posterior.design.size)
    return posterior.draw_weights(rng, min(most, max(room, DEFAULT_DRAWS // 2)))


def _row_draws(
    posterior: Posterior, frame: Frame, rows: int, most: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of rows, and their unsorted draws with shape (draw, rows, τ).

    The draws are joint across τ only. All rows share their normals, so that a row alone gives the
    same as in a batch.
    """
    rng, taus = np.random.default_rng(posterior.seed), posterior.taus
    weights = _draw_weights(posterior, rng, most).reshape(-1, len(taus), posterior.design.size)
    normals = bridge_normals(posterior.remainder_taus, rng, (len(weights),))
    for part in chunks(rows, len(weights) * len(taus), _CELLS):
        draws = np.empty((len(weights), part.stop - part.start, len(taus)))
        for k, row_map in enumerate(posterior.row_maps(take(frame, part), draws.shape[1])):
            remainder = np.outer(normals[k % len(normals)], np.sqrt(row_map.remainder()))
            draws[..., k] = row_map.apply(weights[:, k].T).T + remainder
        yield part, posterior.centre + posterior.scale * draws
