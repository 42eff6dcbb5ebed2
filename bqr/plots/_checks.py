"""Plots that check a fit: its calibration, and its progress by iteration."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from bqr.plots._marks import Scale, require
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, finish, highlighted


def calibration(
    table: pd.DataFrame,
    *,
    ci_prob: float = 0.95,
    xlabel: str = "x",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw the share of points below each curve, by bin, against binomial limits.

    Parameters
    ----------
    table : pandas.DataFrame
        As from `bqr.Fit.calibration`.
    ci_prob : float, default 0.95
        The probability of the table's limits, for the legend.
    xlabel, title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        Points tied with a curve may count either way: a thick bar spans the shares that they allow.
    """
    require(table, ["tau", "at", "below", "tied", "lower_limit", "upper_limit"])
    ax, scale, taus = axes(ax), Scale(table["at"]), np.unique(table["tau"])
    chosen, positions = taus[highlighted(len(taus))], np.unique(scale(table["at"]))
    room = np.median(np.diff(positions)) if len(positions) > 1 else 1.0
    legend: dict[str, Any] = {}
    for k, tau in reversed(list(enumerate(chosen))):
        block, colour = table[table["tau"] == tau], COLOURS[k]
        at = scale(block["at"]) + 0.4 * room * ((k + 0.5) / len(chosen) - 0.5)
        least, most = block["below"], block["below"] + block["tied"]
        ax.axhline(tau, color=colour, linewidth=0.8, linestyle="--")
        limits = block["lower_limit"], block["upper_limit"]
        ax.vlines(at, *limits, color=colour, linewidth=7, alpha=0.25)
        ax.vlines(at, least, most, color=colour, linewidth=2)
        share = np.clip(tau, least, most)
        legend[f"τ = {tau:g}"] = ax.plot(at, share, MARKERS[k], color=colour, markersize=5)[0]
    legend["target"] = Line2D([], [], color=GREY, linewidth=0.8, linestyle="--")
    legend[f"{100 * ci_prob:g}% binomial limits"] = Line2D([], [], color=GREY, lw=7, alpha=0.25)
    if table["tied"].any():
        legend["range that ties allow"] = Line2D([], [], color=GREY, linewidth=2)
    ax.set_ylim(-0.03, 1.03)
    return finish(
        ax, scale.label(ax.xaxis, xlabel), "share below the curve", title, legend, full=True
    )


def trace(
    traces: Mapping[str, ArrayLike] | ArrayLike,
    *,
    xlabel: str = "iteration",
    ylabel: str = "lower bound",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw an objective by iteration, such as a lower bound or a network's loss by epoch.

    Parameters
    ----------
    traces : array_like, or dict of array_like
        One trace, or several by their labels. Of more than 7, five are named and the rest grey.
    xlabel, ylabel, title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
    """
    named = traces if isinstance(traces, Mapping) else {ylabel: traces}
    ax, legend = axes(ax), {}
    styles = dict(zip(highlighted(len(named)), zip(COLOURS, MARKERS, strict=True), strict=False))
    for k, (label, values) in enumerate(named.items()):
        line = np.asarray(values, dtype=float)
        if k in styles:
            colour, marker = styles[k]
            (legend[str(label)],) = ax.plot(line, color=colour, marker=marker, markevery=[-1])
        else:
            ax.plot(line, color=GREY, linewidth=0.3, zorder=1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, xlabel, ylabel, title, legend)
