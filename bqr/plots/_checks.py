"""Plots that check a fit: its calibration, and its progress by iteration."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from bqr.plots._marks import Scale, require
from bqr.plots._panels import Panels, are_several
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, dodge, finish, highlighted


def calibration(
    table: pd.DataFrame,
    *,
    ci_prob: float = 0.95,
    xlabel: str = "x",
    title: str = "",
    panels: bool = False,
    ax: Any = None,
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
    panels : bool, default False
        Whether each τ has its own panel, with a linear axis.
    ax : matplotlib.axes.Axes or array of them, optional
        By default, a new figure's. An array holds the panels.

    Returns
    -------
    matplotlib.axes.Axes
        Points tied with a curve may count either way: a thick bar spans the shares that they allow.
        The axis stretches both tails, as the logit does. Of panels, the first is returned.
    """
    require(table, ["tau", "at", "below", "tied", "lower_limit", "upper_limit"])
    scale, taus, ylabel = Scale(table["at"]), np.unique(table["tau"]), "share below the curve"
    key = {
        "target": Line2D([], [], color=GREY, linewidth=0.8, linestyle="--"),
        f"{100 * ci_prob:g}% binomial limits": Line2D([], [], color=GREY, lw=7, alpha=0.25),
    }
    if table["tied"].any():
        key["range that ties allow"] = Line2D([], [], color=GREY, linewidth=2)
    if panels or are_several(ax):
        grid = Panels(ax, len(taus), (3.2, 2.4))
        for panel, tau in zip(grid.axes, taus, strict=True):
            block = table[table["tau"] == tau]
            _shares(panel, scale(block["at"]), block, 0)
            label = scale.label(panel.xaxis, xlabel)
        return grid.finish([f"τ = {tau:g}" for tau in taus], label, ylabel, title, key)
    ax, chosen = axes(ax), taus[highlighted(len(taus))]
    positions = np.unique(scale(table["at"]))
    room = np.median(np.diff(positions)) if len(positions) > 1 else 1.0
    legend: dict[str, Any] = {}
    for k, tau in reversed(list(enumerate(chosen))):
        block = table[table["tau"] == tau]
        at = scale(block["at"]) + 0.4 * room * dodge(k, len(chosen))
        legend[f"τ = {tau:g}"] = _shares(ax, at, block, k)
    _stretch_tails(ax, chosen)
    return finish(ax, scale.label(ax.xaxis, xlabel), ylabel, title, legend | key, full=True)


def _shares(ax: Axes, at: np.ndarray, block: pd.DataFrame, k: int) -> Line2D:
    tau, colour = block["tau"].iloc[0], COLOURS[k]
    least, most = block["below"], block["below"] + block["tied"]
    ax.axhline(tau, color=colour, linewidth=0.8, linestyle="--")
    ax.vlines(at, block["lower_limit"], block["upper_limit"], color=colour, linewidth=7, alpha=0.25)
    ax.vlines(at, least, most, color=colour, linewidth=2)
    return ax.plot(at, np.clip(tau, least, most), MARKERS[k], color=colour, markersize=5)[0]


def _stretch_tails(ax: Axes, taus: np.ndarray) -> None:
    """Put the shares on a logit axis that reaches 0 and 1, with a tick at each τ."""
    pad = min(taus[0], 1 - taus[-1]) / 2
    forward, inverse = partial(_padded_logit, pad), partial(_padded_expit, pad)
    low, high = forward(np.array([min(ax.dataLim.y0, taus[0]), max(ax.dataLim.y1, taus[-1])]))
    span, ticks = max(high - low, 0.5), list(taus)
    tails = [step / 10**power for step in (1, 5, 2, 3) for power in range(1, 6)]
    for tick in (0, 1, 0.5, *(share for tail in tails for share in (tail, 1 - tail))):
        if np.abs(forward(np.array(ticks)) - forward(tick)).min() > 0.07 * span:
            ticks.append(tick)
    ax.set_yscale("function", functions=(forward, inverse))
    ax.set_yticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
    ax.set_ylim(*inverse(np.array([low - 0.04 * span, high + 0.04 * span])))


def _padded_logit(pad: float, share: Any) -> Any:
    return logit(np.clip((share + pad) / (1 + 2 * pad), 1e-15, 1 - 1e-15))


def _padded_expit(pad: float, height: Any) -> Any:
    return expit(height) * (1 + 2 * pad) - pad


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
