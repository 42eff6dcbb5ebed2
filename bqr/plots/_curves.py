"""Quantile curves with their credible bands."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bqr.plots._frame import framed_scatter
from bqr.plots._labels import MOST_LABELS, End, label_ends
from bqr.plots._marks import Scale, band, band_entry, beyond_entry, line, require, rug_marks
from bqr.plots._panels import Panels, are_several, check_panels
from bqr.plots._style import COLOURS, GREY, MARKERS, axes, dodge, finish, highlighted

_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (5, 1, 1, 1, 1, 1)), (0, (1, 4)))
"""The first is for the middle quantile."""


def curves(
    table: pd.DataFrame,
    x: str,
    *,
    by: str | None = None,
    points: tuple[Any, ...] | None = None,
    rug: tuple[Any, ...] | None = None,
    ci_prob: float | None = 0.95,
    xlabel: str | None = None,
    ylabel: str = "y",
    title: str = "",
    panels: bool = False,
    ax: Any = None,
) -> Axes:
    """Draw quantile curves with their credible bands, and name each at its end.

    Parameters
    ----------
    table : pandas.DataFrame
        As from `bqr.Fit.predict`, with ``tau``, ``mean``, ``lower`` and ``upper``. Rows that
        are flagged as ``extrapolated`` are drawn faint.
    x : str
        The column to plot along. A category gets points and bars in place of lines and bands.
    by : str, optional
        A column whose levels differ in colour, and the τ in dashes. More than 7 need `panels`.
    points : tuple of array_like, optional
        The data as ``(x, y)``, or with `by` as ``(x, y, levels)``. At most 5,000 are drawn.
        For censored rows, y has two columns: the ends of each interval. Points that lie far outside
        the curves are marked at the edge of the axes.
    rug : tuple of array_like, optional
        Inputs to mark along the x axis, as ``(x,)``, or with `by` as ``(x, levels)``.
    ci_prob : float or None, default 0.95
        The probability of the table's bands, for the legend. None draws a centile chart: no
        bands, and all the curves in one colour.
    xlabel, ylabel, title : str, optional
        Plain text.
    panels : bool, default False
        Whether each level of `by` has its own panel. All have the same limits.
    ax : matplotlib.axes.Axes or array of them, optional
        By default, a new figure's. An array holds the panels.

    Returns
    -------
    matplotlib.axes.Axes
        Of more than 7 quantiles, five get a band and the rest are thin grey lines. Of panels, the
        first is returned.
    """
    limits = ["lower", "upper"] if ci_prob else []
    require(table, [x, "tau", "mean", *limits, *([by] if by else [])])
    scale = Scale(table[x])
    groups = table[by].to_numpy() if by else np.zeros(len(table))
    levels = pd.Index(groups).dropna().unique()
    codes = levels.get_indexer(groups)
    check_levels_of_by(len(levels), panels or are_several(ax))
    if not (panels or are_several(ax)):
        ax = axes(ax)
        legend = _draw(ax, table, x, scale, codes, levels if by else None, points, ci_prob)
        if rug is not None:
            colours = _colours(levels, rug[1]) if by and rug[1:] else "black"
            legend |= rug_marks(ax, scale, rug[0], colours)
        return finish(ax, scale.label(ax.xaxis, xlabel or x), ylabel, title, legend)
    if not by:
        raise ValueError("Panels need a category to split the curves. Name one with by=.")
    grid = Panels(ax, len(levels), (4.6, 4.2) if len(levels) < 3 else (3.4, 3.0))
    legend = {}
    for k, panel in enumerate(grid.axes):
        own, block = points, table[codes == k]
        if points is not None and points[2:]:
            rows = levels.get_indexer(points[2]) == k
            own = pd.Series(points[0])[rows], np.asarray(points[1])[rows]
        legend |= _draw(panel, block, x, scale, np.zeros(len(block), int), None, own, ci_prob)
        if rug is not None:
            shown = levels.get_indexer(rug[1]) == k if rug[1:] else slice(None)
            legend |= rug_marks(panel, scale, pd.Series(rug[0])[shown], "black")
        label = scale.label(panel.xaxis, xlabel or x)
    grid.share_limits()
    return grid.finish(list(map(str, levels)), label, ylabel, title, legend)


def check_levels_of_by(count: int, in_panels: bool) -> None:
    """Refuse more levels than there are panels or colours."""
    if in_panels:
        check_panels(count)
    elif count > len(COLOURS):
        raise ValueError(
            f"by= has {count} levels, and the limit is {len(COLOURS)}. Plot a few at a time, or "
            f"pass panels=True."
        )


def _draw(
    ax: Axes,
    table: pd.DataFrame,
    x: str,
    scale: Scale,
    codes: np.ndarray,
    levels: pd.Index | None,
    points: tuple[Any, ...] | None,
    ci_prob: float | None,
) -> dict[str, Any]:
    """Draw on one axes, and return its legend. `codes` gives each row's place in `levels`.

    With `levels`, colour shows the level and dashes show τ. Without, colour shows τ, except on a
    centile chart, whose curves are told apart by the labels at their ends.
    """
    taus = np.unique(table["tau"])
    by, count = levels is not None, codes.max() + 1
    has_end_labels = not scale.is_category and count * len(taus) <= MOST_LABELS
    is_centile_chart = has_end_labels and ci_prob is None
    chosen = (taus if is_centile_chart else taus[highlighted(len(taus))]).tolist()
    step = "mid" if _is_count(table) else None
    legend: dict[str, Any] = {}
    ends: list[End] = []
    is_flagged = "extrapolated" in table and table["extrapolated"].any()
    for (level, tau), block in table[codes >= 0].groupby([codes[codes >= 0], "tau"]):
        block = block.iloc[np.argsort(scale(block[x]))]
        at, mean = scale(block[x]), block["mean"].to_numpy(dtype=float)
        last = np.flatnonzero(np.isfinite(at + mean))[-1:]
        if tau not in chosen:
            if not by:
                ax.plot(at, mean, "_" if scale.is_category else "-", color=GREY, linewidth=0.3)
                ends += [End(at[i], mean[i], tau, GREY) for i in last if has_end_labels]
            continue
        k = chosen.index(tau)
        style: dict[str, Any] = {"color": COLOURS[level if by or is_centile_chart else k]}
        limits = block[["lower", "upper"]].to_numpy(dtype=float).T if ci_prob else None
        if scale.is_category:
            at = at + 0.6 * dodge(level * len(chosen) + k, count * len(chosen))
            is_crowded = len(scale.levels) >= 50
            if limits is not None:
                ax.vlines(at, *limits, linewidth=0.3 if is_crowded else 1.5, **style)
            style |= {"marker": MARKERS[k], "linestyle": "", "markersize": 2 if is_crowded else 6}
        else:
            if limits is not None:
                band(ax, at, limits[0], limits[1], style["color"], step)
            if step:
                style["drawstyle"] = "steps-mid"
            if is_centile_chart:
                style["linewidth"] = 2.2 if tau == 0.5 else 1.1
            elif by:
                style["linestyle"] = _DASHES[(k - len(chosen) // 2) % len(chosen)]
            ends += [End(at[i], mean[i], tau, style["color"]) for i in last]
        flags = block["extrapolated"].to_numpy(dtype=bool) if is_flagged else False
        line(ax, at, mean, flags, **style)
        if not is_centile_chart:
            legend[f"τ = {tau:g}"] = Line2D([], [], **(style | {"color": "black"} if by else style))
    # From the top down, as the curves lie.
    legend = dict(reversed(legend.items()))
    if levels is not None:
        legend |= {str(v): Line2D([], [], color=c) for v, c in zip(levels, COLOURS, strict=False)}
    elif len(chosen) < len(taus):
        legend["the other quantiles"] = Line2D([], [], color=GREY, linewidth=0.5)
    elif is_centile_chart:
        legend["centiles"] = Line2D([], [], color=COLOURS[0], linewidth=1.1)
    legend |= _uncertainty_entries(scale, ci_prob, is_flagged)
    if points is not None:
        colours: Any = "#AAAAAA" if is_centile_chart else GREY
        if levels is not None and points[2:]:
            colours = _colours(levels, points[2])
        legend |= framed_scatter(ax, scale, points[0], points[1], colours)
    if 0 < len(ends) <= MOST_LABELS:
        label_ends(ax, ends)
    return legend


def _is_count(table: pd.DataFrame) -> bool:
    """Say whether all the bands end on whole numbers, as those of a count's stepped curves do."""
    edges = table.filter(["lower", "upper"]).dropna().to_numpy(dtype=float)
    return bool(edges.size and (edges == edges.round()).all())


def _uncertainty_entries(scale: Scale, ci_prob: float | None, is_flagged: bool) -> dict[str, Any]:
    """Make the legend's entries for the parts beyond the data, and for the bands or bars."""
    entries = beyond_entry(is_point=scale.is_category) if is_flagged else {}
    if not ci_prob:
        return entries
    if not scale.is_category:
        return entries | band_entry(ci_prob, "a curve")
    bar = Line2D([], [], color=GREY, marker="|", markersize=12, linestyle="")
    return entries | {f"{100 * ci_prob:g}% credible interval": bar}


def _colours(levels: pd.Index, of_rows: Any) -> np.ndarray:
    """Give each row the colour of its level, or grey if that is not drawn."""
    return np.array([*COLOURS, GREY])[levels.get_indexer(of_rows)]
