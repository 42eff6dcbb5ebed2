"""What several plots draw: an axis of any kind of input, the data's points, and a credible band."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from pandas.api import types

from bqr._data.censoring import stand_in
from bqr._errors import unknown
from bqr.plots._style import GREY, plain, swatch

MOST_POINTS = 5000
_MOST_TICKS = 25
_SLANTED: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
_BAND_OPACITY = 0.2
_RUG_HEIGHT = 0.025
_FAINT: dict[str, Any] = {"alpha": 0.5, "linestyle": (0, (2, 1.5))}
_SEED = 5_407_919
"""An unusual seed, so that the jitter is not correlated with a user's simulated inputs."""


class Scale:
    """Places numbers, dates, durations or categories along an axis."""

    def __init__(self, values: Any) -> None:
        column = _column(values)
        self.is_date = types.is_datetime64_any_dtype(column)
        self.is_duration = types.is_timedelta64_dtype(column)
        self.is_category = not (self.is_date or self.is_duration or column.dtype.kind in "iuf")
        self.levels = pd.Index(column.dropna().astype(object).unique() if self.is_category else [])
        self._zone = column.dt.tz if self.is_date else None

    def __call__(self, values: Any) -> np.ndarray:
        """Return positions. A missing value or an unknown level gives NaN."""
        column = _column(values)
        if self.is_category:
            codes = self.levels.get_indexer(column.astype(object))
            return np.where(codes < 0, np.nan, codes)
        if self.is_date:
            return dates.date2num(pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy())
        if self.is_duration:
            column = column / pd.Timedelta(days=1)
        return column.to_numpy(dtype=float, na_value=np.nan)

    def label(self, axis: Any, name: str) -> str:
        """Set the ticks of an axis, and return its label."""
        if self.is_date:
            locator = dates.AutoDateLocator(tz=self._zone)
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=self._zone))
        elif self.is_category:
            ticks = np.arange(0, len(self.levels), math.ceil(len(self.levels) / _MOST_TICKS))
            labels = [plain(level) for level in self.levels[ticks]]
            axis.set_ticks(ticks, labels, **_SLANTED if sum(map(len, labels)) > 50 else {})
        return f"{name} (days)" if self.is_duration else name


def require(table: Any, names: Sequence[str]) -> None:
    """Check that a table has some columns, and at least one row."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected a pandas DataFrame; got {type(table).__name__}.")
    for name in names:
        if name not in table.columns:
            raise unknown("column", name, table.columns)
    if table.empty:
        raise ValueError("The table is empty, so there is nothing to plot. Pass some rows.")


def shown_rows(count: int) -> np.ndarray:
    """Pick the rows to draw: all, or a fixed random sample of many."""
    if count <= MOST_POINTS:
        return np.arange(count)
    return np.random.default_rng(_SEED).choice(count, MOST_POINTS, replace=False)


def scatter(ax: Axes, scale: Scale, x: Any, y: Any, colours: Any = GREY) -> dict[str, Any]:
    """Draw the data, and return its legend entries. `colours` is one colour, or one for each row.

    A `y` with two columns has the ends of each row's interval.
    """
    low, high = np.asarray(y, dtype=float).T if np.shape(y)[1:] == (2,) else (None, None)
    x, y = _column(x), _column(y if low is None else stand_in(np.array([low, high])))
    if len(x) != len(y):
        raise ValueError(f"The points need as many x as y; got {len(x)} and {len(y)}.")
    rows = shown_rows(len(y))
    if not rows.size:
        return {}
    at = scale(x.iloc[rows])
    if scale.is_category:
        at = at + np.random.default_rng(_SEED).uniform(-0.3, 0.3, len(at))
    size, opacity = (10, 0.6) if len(rows) < 1000 else (4, 0.3)
    colours = np.broadcast_to(colours, len(y))[rows]
    exact, legend = np.ones(len(rows), dtype=bool), {}
    if low is not None and high is not None:
        exact, legend = low[rows] == high[rows], _censored(ax, at, low[rows], high[rows], colours)
    style: dict[str, Any] = {"s": size, "alpha": opacity, "linewidths": 0, "zorder": 1.5}
    ax.scatter(at[exact], y.iloc[rows[exact]], c=_colour(colours[exact]), **style)
    label = "data" if len(rows) == len(y) else f"data ({len(rows):,} of {len(y):,} rows)"
    return {label: ax.plot([], [], ".", color=GREY)[0]} | legend


def rug_marks(ax: Axes, scale: Scale, x: Any, colours: Any) -> dict[str, Any]:
    """Mark the data's inputs along the bottom of the axes, and return the legend entry."""
    at = scale(x)
    rows = shown_rows(len(at))
    if not rows.size:
        return {}
    marks = LineCollection(
        [[(place, 0), (place, _RUG_HEIGHT)] for place in at[rows]],
        colors=_colour(np.broadcast_to(colours, len(at))[rows]),
        linewidths=0.6,
        alpha=0.6 if len(rows) < 1000 else 0.25,
        transform=ax.get_xaxis_transform(),
    )
    ax.add_collection(marks, autolim=False)
    return {"inputs of the data": Line2D([], [], color="black", marker="|", linestyle="")}


def _colour(colours: np.ndarray) -> Any:
    """Return one colour if all rows have the same, since an array of colours is slow to draw."""
    return colours if len(set(colours)) > 1 else next(iter(colours), GREY)


def _censored(
    ax: Axes, at: np.ndarray, low: np.ndarray, high: np.ndarray, colours: np.ndarray
) -> dict[str, Any]:
    """Draw a hollow triangle that points to where y lies, or a line between two ends."""
    legend = {}
    size, opacity = (18, 0.7) if len(at) < 1000 else (7, 0.35)
    for side, marker, end, other in (("above", "^", low, high), ("below", "v", high, low)):
        if (rows := np.isinf(other) & np.isfinite(end)).any():
            style: dict[str, Any] = {"marker": marker, "facecolors": "none", "linewidths": 0.6}
            edges = _colour(colours[rows])
            ax.scatter(at[rows], end[rows], size, edgecolors=edges, alpha=opacity, **style)
            handle = Line2D([], [], marker=marker, color=GREY, markerfacecolor="none", linestyle="")
            legend[f"censored: {side} the mark"] = handle
    if (rows := (low < high) & np.isfinite(high - low)).any():
        ax.vlines(
            at[rows], low[rows], high[rows], colours[rows], lw=0.6, alpha=opacity / 2, zorder=1
        )
        legend["censored: in the interval"] = Line2D([], [], marker="|", color=GREY, linestyle="")
    return legend


def line(ax: Axes, x: Any, y: np.ndarray, is_beyond: Any, **style: Any) -> Line2D:
    """Draw a curve, faint or hollow at the points where it is beyond the data."""
    if not np.any(is_beyond):
        return ax.plot(x, y, **style)[0]
    (drawn,) = ax.plot(x, np.where(is_beyond, np.nan, y), **style)
    # With the neighbours, so that the two parts meet.
    joined = is_beyond | np.r_[is_beyond[1:], False] | np.r_[False, is_beyond[:-1]]
    if style.get("linestyle") == "":
        ax.plot(x, np.where(is_beyond, y, np.nan), **style, markerfacecolor="none")
    else:
        ax.plot(x, np.where(joined, y, np.nan), **style | _FAINT, markerfacecolor="none")
    return drawn


def beyond_entry(*, is_point: bool = False) -> dict[str, Any]:
    """Make the legend entry for the faint part of a `line`."""
    hollow: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "linestyle": ""}
    return {"beyond the data": Line2D([], [], color="black", **(hollow if is_point else _FAINT))}


def band(ax: Axes, x: Any, lower: Any, upper: Any, colour: str, step: Any = None) -> None:
    """Draw a credible band: pale, in its line's colour, with dotted edges."""
    ax.fill_between(x, lower, upper, step=step, **_band_style(colour))


def band_entry(ci_prob: float, of: str) -> dict[str, Any]:
    """Make the legend entry for credible bands."""
    return {f"{100 * ci_prob:g}% credible band for {of}": swatch(**_band_style(GREY))}


def _band_style(colour: str) -> dict[str, Any]:
    face = to_rgba(colour, _BAND_OPACITY)
    return {"facecolor": face, "edgecolor": colour, "linestyle": ":", "linewidth": 0.8}


def _column(values: Any) -> pd.Series:
    if isinstance(values, pd.Series):
        return values
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:
        values = pd.DataFrame(values).iloc[:, 0]
    if np.ndim(values) != 1:
        raise ValueError(f"Expected one column of values; got the shape {np.shape(values)}.")
    return pd.Series(values)
