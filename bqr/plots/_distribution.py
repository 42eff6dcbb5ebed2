"""Plots of a fitted distribution: its return levels, and a worm plot of its z-scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bqr.plots._marks import Scale, band, band_entry, beyond_entry, line, scatter
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, finish, zero_line


class ReturnLevels(NamedTuple):
    """One curve by return period, with its band, and a flag for the part beyond the data."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    beyond: np.ndarray


class Worm(NamedTuple):
    """At some normal `scores`, the z-scores' `deviations` from them, and the `limits` of chance."""

    scores: np.ndarray
    deviations: np.ndarray
    limits: np.ndarray


def return_levels(
    periods: np.ndarray,
    curves: Mapping[str, ReturnLevels],
    points: tuple[np.ndarray, np.ndarray] | None,
    ci_prob: float,
    *,
    xlabel: str,
    ylabel: str,
    title: str,
    ax: Axes | None,
) -> Axes:
    """Draw return levels against their periods."""
    ax, legend = axes(ax), dict[str, Any]()
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        band(ax, periods, curve.lower, curve.upper, colour)
        legend[name] = line(ax, periods, curve.mean, curve.beyond, color=colour)
    # Far out, a heavy tail's band can be a hundred times as high as its curve.
    means = np.concatenate([curve.mean for curve in curves.values()])
    if (means := means[np.isfinite(means)]).size and (height := np.ptp(means)):
        reach = means.min() - 2 * height, means.max() + 2 * height
        ax.dataLim.intervaly = np.clip(ax.dataLim.intervaly, *reach)
    if any(curve.beyond.any() for curve in curves.values()):
        legend |= beyond_entry()
    legend |= band_entry(ci_prob, "a level")
    if points is not None:
        legend |= scatter(ax, Scale(periods), *points)
        # A short line alone is hard to see.
        between = points[1][:, 0] < points[1][:, 1]
        ax.plot(points[0][between], points[1][between].mean(axis=1), ".", color=GREY, markersize=3)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:,.10g}")
    return finish(ax, xlabel, ylabel, title, legend)


def worm(worms: Mapping[str, Worm], ci_prob: float, title: str, ax: Axes | None) -> Axes:
    """Draw detrended Q–Q plots over each other."""
    ax, legend = axes(ax), dict[str, Any]()
    for (name, (z, deviations, limits)), colour, marker in zip(
        worms.items(), COLOURS, MARKERS, strict=False
    ):
        (legend[name],) = ax.plot(z, deviations, color=colour, marker=marker, markersize=3)
        ax.plot(z, np.transpose([-limits, limits]), color=colour, linestyle=":", linewidth=0.9)
    zero_line(ax)
    legend[f"{100 * ci_prob:g}% limits"] = Line2D([], [], color=GREY, linestyle=":")
    return finish(ax, "normal score", "z-score − normal score", title, legend, full=True)
