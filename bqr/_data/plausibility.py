"""Warnings about input that can be fitted, but is probably not what the user meant.

Every `Model` runs these, so each costs about one sort. None depends on the order of the rows.
"""

import re

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression
from bqr._errors import warn

_CODE = re.compile(r"-?(99+[78]?|777+|888+|3276[78]|65535)(\.9+)?")
"""The customary codes for a missing value."""
_MOST_FAR_VALUES = 20
# A value is far at this many times the distance of all the rest from their middle.
_FAR_CODE, _FAR_REPEATED, _FAR_SINGLE = 5, 50, 1000
_TAIL_STEPS = 12
"""A power-law tail makes a jump of this many of its own mean steps once in 10,000 samples."""
_FEWEST_CONTINUOUS = 20
_ROWS_COMPARED = 5000
_LEAST_MEAN_WEIGHT, _MOST_MEAN_WEIGHT = 0.25, 2.5
_LEAST_SURVEY_WEIGHT = 10
_SURVEY = (
    "weights= counts how often a row was seen; pass a survey's or other relative weights as "
    "sampling_weights=."
)
_ODD = np.uint64(0x9E3779B97F4A7C15)
"""Keeps a row of zeros from hashing to zero."""
_FAR_THRESHOLD = 5
"""In sds of the response."""


def warn_of_far_values(name: str, values: np.ndarray, expansion: np.ndarray | None = None) -> None:
    """Warn of values too far out to be measurements. A sampled one stands for `expansion` rows."""
    if _is_compact(values):
        return
    far = _far_values(np.sort(values))
    if not far.size:
        return
    odd = np.isin(values, far)
    rest, count = values[~odd], round(odd.sum() if expansion is None else expansion[odd].sum())
    about = "about " * bool(count > odd.sum())
    shown = ", ".join(map(_as_written, far[:5]))
    warn(
        f"Column {name!r} holds {shown}{' and the like' * (len(far) > 5)} in {about}{count:,} "
        f"row{'s' * (count > 1)}, far from its other values, which run from {rest.min():.4g} to "
        f"{rest.max():.4g}. Such rows can distort the curves. If they stand for missing values, "
        f"mark them so, as with data[{name!r}].replace([{shown}], np.nan); if they are real, "
        f"transform the column."
    )


def warn_of_relative_weights(
    columns: list[np.ndarray], counts: np.ndarray, expansion: float = 1.0
) -> bool:
    """Warn if the weights cannot be counts of the distinct rows, and say whether that is so.

    A frequency table has whole counts, and lists each row once or has some rare ones. The table is
    `expansion` times as long as these rows.
    """
    least, most = counts.min(), counts.max()
    if least < _LEAST_SURVEY_WEIGHT and _is_whole(counts).all():
        return False
    totals = np.bincount(pd.factorize(hashes(columns, slice(None), len(counts)))[0], counts)
    total = expansion * counts.sum()
    if totals.mean() < _LEAST_MEAN_WEIGHT:
        finding = (
            f"The weights add up to {total:g}, so {expansion * len(totals):,.0f} different rows "
            f"count as only that many, and the curves will be too flat and their bands too wide."
        )
    elif least < most and _is_whole(counts).mean() < 0.75 and not _is_whole(totals).all():
        finding = (
            "The weights are not whole numbers. If they are a survey's, the bands will be wrong."
        )
    elif _LEAST_SURVEY_WEIGHT <= least < most and _FEWEST_CONTINUOUS <= len(totals) < 0.9 * len(
        counts
    ):
        finding = (
            f"Identical rows have different weights, from {least:g} to {most:g}, as in a survey. "
            f"The bands are as narrow as if {total:,.0f} rows had been seen."
        )
    else:
        return False
    warn(f"{finding} {_SURVEY}")
    return True


def warn_of_repeated_rows(y: np.ndarray, inputs: list[np.ndarray], counts: np.ndarray) -> None:
    """Warn if most rows are repeated or weighted up, and chance cannot explain it.

    In a table of rounded values rows repeat by chance, but then the same
    inputs also occur with the next value of y. A large table is judged by its middle values of y.
    """
    values = _distinct(np.sort(y))
    if len(values) < _FEWEST_CONTINUOUS or counts.sum() < 1.5 * len(values):
        return
    middle, half = len(values) // 2, max(2, len(values) * _ROWS_COMPARED // len(y))
    values = values[max(middle - half, 0) : middle + half]
    rows = np.flatnonzero((y >= values[0]) & (y <= values[-1]))
    # Rows with the same inputs and neighbouring values of y get consecutive keys.
    keys = hashes(inputs, rows, len(rows)) + np.searchsorted(values, y[rows]).astype(np.uint64)
    keys, codes = np.unique(keys, return_inverse=True)
    times = np.bincount(codes, counts[rows])
    if np.mean(times >= 2) <= 0.5 and times.mean() <= _MOST_MEAN_WEIGHT:
        return
    steps = np.diff(values)
    # Of the gaps between continuous values, only a ninth are this near to the next gap.
    on_grid = np.mean(np.abs(np.log(steps[1:] / steps[:-1])) < np.log(1.25)) > 0.5
    is_discrete = on_grid or len(values) < 0.9 * len(keys)
    if not (is_discrete and np.mean(np.diff(keys) == 1) > 0.2):
        warn(
            f"The weights or repeats say that each row was seen about {times.mean():,.0f} times, "
            f"exactly, though the response is continuous. Each copy counts as new evidence, so "
            f"the bands may be too narrow. If a join copied rows, drop the copies, as with "
            f"data.drop_duplicates(). {_SURVEY}"
        )


def warn_of_other_units(
    response: Expression, thresholds: np.ndarray, centre: float, scale: float
) -> None:
    """Warn if thresholds lie far from a transformed response, and make more sense transformed."""
    given = thresholds[~np.isnan(thresholds)]
    if response.operation is None or not given.size:
        return
    distance, typical = np.median(np.abs(given - centre)) / scale, np.sort(given)[len(given) // 2]
    if len(set(response.columns())) > 1:
        # No one value of several columns can be transformed, so ask for more evidence.
        suspect, example = distance > 2 * _FAR_THRESHOLD, ""
    else:
        converted = np.median(np.abs(response.evaluate(lambda _: given) - centre)) / scale
        suspect = distance > max(_FAR_THRESHOLD, 2 * converted) and np.isfinite(converted)
        example = f": pass {response.evaluate(lambda _: typical):.6g} for {typical:g}"
        example += ". Or pass scale='response'"
    if suspect:
        warn(
            f"The threshold {typical:g} is read on the scale of {response.text}, where it lies "
            f"{distance:,.0f} standard deviations from the data. If it is in the data's own "
            f"units, transform it as the formula does{example}."
        )


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.abs(values - np.round(values)) < 1e-6 * values


def _is_compact(values: np.ndarray) -> bool:
    """Prove from a few rows, where that can be done, that `_far_values` would find nothing."""
    some, low = np.unique(values[:: 1 + len(values) // _ROWS_COMPARED]), values.min()
    # Even if the outermost values were all far, the rest would span this much.
    rest = some[_MOST_FAR_VALUES:-_MOST_FAR_VALUES]
    spanned = rest.size > 0 and values.max() - low < _FAR_CODE * (rest[-1] - rest[0]) / 2
    return spanned and not _CODE.fullmatch(_as_written(low))


def _far_values(ordered: np.ndarray) -> np.ndarray:
    """Find the outermost distinct values that a jump in distance parts from all the others."""
    distinct, size = _distinct(ordered), 2 * _MOST_FAR_VALUES + 1
    middle, outer = distinct[len(distinct) // 2], np.union1d(distinct[:size], distinct[-size:])
    distances = np.abs(outer - middle)
    order = np.argsort(-distances)[: np.count_nonzero(distances > 1e-9 * abs(middle))]
    values, logs = outer[order], np.log(distances[order])
    repeats = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
    jumps = -np.diff(logs)[: min(_MOST_FAR_VALUES, len(distinct) // 3)]
    for j in np.flatnonzero(jumps > np.log(_FAR_CODE))[::-1]:
        tail = slice(j + 1, j + 1 + _MOST_FAR_VALUES)
        # Hill's estimate of the rest's tail, so that a heavy tail must jump further.
        step = np.mean(logs[tail] - logs[tail][-1])
        # A few repeated levels can be a designed series of doses.
        stands_out = repeats[j] >= 2 * repeats[tail].min() and len(distinct) >= 10
        if (
            _CODE.fullmatch(_as_written(values[j]))
            or (stands_out and jumps[j] > np.log(_FAR_REPEATED))
            or jumps[j] > max(np.log(_FAR_SINGLE), _TAIL_STEPS * step)
        ):
            return np.sort(values[: j + 1])
    # However near, a negative code has no place among values that are never negative.
    negative = len(distinct) > 2 and ordered[0] < 0 <= distinct[1]
    return ordered[:1] if negative and _CODE.fullmatch(_as_written(ordered[0])) else ordered[:0]


def _distinct(ordered: np.ndarray) -> np.ndarray:
    changes = ordered[1:] != ordered[:-1]
    return ordered if changes.all() else ordered[np.concatenate([[True], changes])]


def hashes(columns: list[np.ndarray], rows: np.ndarray | slice, count: int) -> np.ndarray:
    """Give equal rows equal numbers, and other rows numbers that are far apart."""
    mixed = np.zeros(count, np.uint64)
    for values in columns:
        # Adding zero makes floats of codes, and one number of 0 and −0.
        mixed = pd.util.hash_array(mixed + _ODD + (values[rows] + 0.0).view(np.uint64))
    return mixed


def _as_written(value: float) -> str:
    """Spell a value with the fewest digits, also if it was stored in single precision."""
    if abs(value) < 1e15 and value.is_integer():
        return str(int(value))
    return str(np.float32(value) if abs(value) < 3e38 and np.float32(value) == value else value)
