"""Quantile curves with their credible bands."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bqr.plots._marks import Scale, band, band_entry, line, require, scatter, unsupported_entry
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, finish, highlighted

_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (5, 1, 1, 1, 1, 1)), (0, (1, 4)))


def curves(
    table: pd.DataFrame,
    x: str,
    *,
    by: str | None = None,
    points: tuple[Any, ...] | None = None,
    ci_prob: float = 0.95,
    xlabel: str | None = None,
    ylabel: str = "y",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw quantile curves with their credible bands.

    Parameters
    ----------
    table : pandas.DataFrame
        As from `bqr.Fit.predict`, with ``tau``, ``mean``, ``lower`` and ``upper``. Rows that
        are flagged as ``extrapolated`` are drawn faint.
    x : str
        The column to plot along. A category gets points and bars in place of lines and bands.
    by : str, optional
        A column of at most 7 levels. The levels then differ in colour, and the τ in dashes.
    points : tuple of array_like, optional
        The data as ``(x, y)``, or with `by` as ``(x, y, levels)``. At most 5,000 are drawn.
        For censored rows, y has two columns: the ends of each interval.
    ci_prob : float, default 0.95
        The probability of the table's bands, for the legend.
    xlabel, ylabel, title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        Of more than 7 quantiles, five get a band and the rest are thin grey lines.
    """
    require(table, [x, "tau", "mean", "lower", "upper", *([by] if by else [])])
    groups = table[by].to_numpy() if by else np.zeros(len(table))
    levels, taus = pd.Index(groups).dropna().unique(), np.unique(table["tau"])
    if len(levels) > len(COLOURS):
        raise ValueError(
            f"by= has {len(levels)} levels, and the limit is {len(COLOURS)}. Plot a few at a time."
        )
    ax, scale = axes(ax), Scale(table[x])
    chosen = taus[highlighted(len(taus))].tolist()
    legend: dict[str, Any] = {}
    is_flagged = "extrapolated" in table and table["extrapolated"].any()
    for (level, tau), block in table.groupby([levels.get_indexer(groups), table["tau"].to_numpy()]):
        at = scale(block[x])
        order = np.argsort(at)
        at, (mean, lower, upper) = at[order], block[["mean", "lower", "upper"]].to_numpy()[order].T
        if level < 0 or tau not in chosen:
            if level >= 0 and not by:
                ax.plot(at, mean, "_" if scale.is_category else "-", color=GREY, linewidth=0.3)
            continue
        k = chosen.index(tau)
        style: dict[str, Any] = {"color": COLOURS[level if by else k]}
        if scale.is_category:
            slot = level * len(chosen) + k
            at = at + 0.6 * ((slot + 0.5) / (len(levels) * len(chosen)) - 0.5)
            few = len(scale.levels) < 50
            ax.vlines(at, lower, upper, linewidth=1.5 if few else 0.3, **style)
            style |= {"marker": MARKERS[k], "linestyle": "", "markersize": 6 if few else 2}
        else:
            band(ax, at, lower, upper, style["color"])
            style["linestyle"] = _DASHES[_dash(k, len(chosen))] if by else "-"
        flags = block["extrapolated"].to_numpy(dtype=bool)[order] if is_flagged else False
        line(ax, at, mean, flags, **style)
        legend[f"τ = {tau:g}"] = Line2D([], [], **(style | {"color": "black"} if by else style))
    # From the top down, as the curves lie.
    legend = dict(reversed(legend.items()))
    if by:
        legend |= {str(v): Line2D([], [], color=c) for v, c in zip(levels, COLOURS, strict=False)}
    elif len(chosen) < len(taus):
        legend["the other quantiles"] = Line2D([], [], color=GREY, linewidth=0.5)
    if is_flagged:
        legend |= unsupported_entry("beyond the data", is_point=scale.is_category)
    if scale.is_category:
        bar = Line2D([], [], color=GREY, marker="|", markersize=12, linestyle="")
        legend[f"{100 * ci_prob:g}% credible interval"] = bar
    else:
        legend |= band_entry(ci_prob, "a curve")
    if points is not None:
        palette = np.array([*COLOURS, GREY])
        colours = palette[levels.get_indexer(points[2])] if by and points[2:] else GREY
        legend |= scatter(ax, scale, points[0], points[1], colours)
    return finish(ax, scale.label(ax.xaxis, xlabel or x), ylabel, title, legend)


def _dash(k: int, count: int) -> int:
    """Give the middle quantile the solid line."""
    return (k - count // 2) % count
