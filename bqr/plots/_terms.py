"""Coefficients against τ, and a map over two inputs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from bqr.plots._marks import Scale, band, band_entry, require, scatter
from bqr.plots._panels import Panels, are_several
from bqr.plots._style import (
    COLOURS,
    GREY,
    add_legend,
    axes,
    colour_and_marker,
    finish,
    plain,
    swatch,
    zero_line,
)

_LEAST_SQUARES: dict[str, Any] = {"linestyle": "--", "linewidth": 1.2}
_LEAST_SQUARES_LIMITS: dict[str, Any] = {"linestyle": ":", "linewidth": 1.0}


def coefficients(
    table: pd.DataFrame,
    *,
    ci_prob: float = 0.95,
    title: str = "",
    panels: bool | None = None,
    ax: Any = None,
) -> Axes:
    """Draw coefficients against τ, with their credible bands.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `bqr.Fit.coefficients`. Those with no ``tau`` are drawn as least squares.
    ci_prob : float, default 0.95
        The probability of the table's intervals, for the legend.
    title : str, optional
        Plain text.
    panels : bool, optional
        Whether each coefficient has its own panel. A new figure has panels by default for more
        than 7 coefficients, or for several with least squares.
    ax : matplotlib.axes.Axes or array of them, optional
        By default, a new figure's. An array holds the panels.

    Returns
    -------
    matplotlib.axes.Axes
        Of panels, the first.
    """
    require(table, ["term", "tau", "mean", "lower", "upper"])
    blocks = {str(term): rows for term, rows in table.groupby("term", sort=False, observed=True)}
    has_least_squares = table["tau"].isna().any()
    if panels is None:
        panels = ax is None and len(blocks) > (1 if has_least_squares else len(COLOURS))
    is_split = panels or are_several(ax)
    least_squares_colour = COLOURS[1] if is_split or len(blocks) == 1 else GREY
    shared = band_entry(ci_prob, "a coefficient")
    if has_least_squares:
        shared["least squares"] = Line2D([], [], color=least_squares_colour, **_LEAST_SQUARES)
        limits = Line2D([], [], color=least_squares_colour, **_LEAST_SQUARES_LIMITS)
        shared[f"its {100 * ci_prob:g}% confidence interval"] = limits
    if is_split:
        grid = Panels(ax, len(blocks), (2.5, 2.0))
        for panel, rows in zip(grid.axes, blocks.values(), strict=True):
            drawn = _coefficient(panel, rows, 0, least_squares_colour)
            _set_limits(panel, rows)
        legend = {"quantile regression": drawn} | shared
        return grid.finish(list(blocks), "quantile level τ", "coefficient", title, legend)
    ax = axes(ax)
    legend = {
        term: _coefficient(ax, rows, k, least_squares_colour if len(blocks) == 1 else None)
        for k, (term, rows) in enumerate(blocks.items())
    }
    _set_limits(ax, table)
    return finish(ax, "quantile level τ", "coefficient", title, legend | shared)


def against_levels(table: pd.DataFrame, ci_prob: float, title: str, ax: Axes | None) -> Axes:
    """Draw one difference against τ."""
    ax = axes(ax)
    legend = {"difference": _coefficient(ax, table, 0, None)} | band_entry(ci_prob, "it")
    ax.set_xlim(0, 1)
    return finish(ax, "quantile level τ", "", title, legend)


def _coefficient(ax: Axes, rows: pd.DataFrame, k: int, least_squares_colour: str | None) -> Line2D:
    """Draw the k-th coefficient against τ, and any least-squares estimate as level lines."""
    colour, marker = colour_and_marker(k)
    figures = rows.sort_values("tau")[["tau", "mean", "lower", "upper"]].to_numpy(dtype=float)
    is_least_squares = np.isnan(figures[:, 0])
    taus, mean, lower, upper = figures[~is_least_squares].T
    if len(taus) > 1:
        band(ax, taus, lower, upper, colour)
    else:
        ax.vlines(taus, lower, upper, color=colour, linewidth=8, alpha=0.25)
    every = 1 + len(taus) // 26
    (drawn,) = ax.plot(taus, mean, color=colour, marker=marker, markersize=3.5, markevery=every)
    for row in figures[is_least_squares, 1:]:
        for height, style in zip(
            row, (_LEAST_SQUARES, _LEAST_SQUARES_LIMITS, _LEAST_SQUARES_LIMITS), strict=True
        ):
            ax.plot([0, 1], [height, height], color=least_squares_colour or colour, **style)
    return drawn


def _set_limits(ax: Axes, rows: pd.DataFrame) -> None:
    if rows["lower"].min() < 0 < rows["upper"].max():
        zero_line(ax)
    ax.set_xlim(0, 1)


def surface(
    x: ArrayLike,
    y: ArrayLike,
    values: ArrayLike,
    *,
    points: tuple[Any, Any] | None = None,
    centred: bool = False,
    xlabel: str = "x",
    ylabel: str = "y",
    zlabel: str = "value",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw a map of values on a grid of two inputs.

    Parameters
    ----------
    x, y : array_like
        The grid along each axis: numbers or dates.
    values : array_like, shape (len(y), len(x))
        NaN marks a place far from the data, which is hatched.
    points : tuple of array_like, optional
        The inputs of the data, as ``(x, y)``. At most 5,000 are drawn.
    centred : bool, default False
        Whether the colours diverge from zero, as suits an effect.
    xlabel, ylabel, zlabel, title : str, optional
        Plain text. `zlabel` names the colour bar.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
    """
    across, up, heights = Scale(x), Scale(y), np.asarray(values, dtype=float)
    grid = across(x), up(y)
    if heights.shape != (shape := (len(grid[1]), len(grid[0]))):
        raise ValueError(f"values needs the shape (len(y), len(x)), {shape}; got {heights.shape}.")
    ax = axes(ax)
    colours: dict[str, Any] = {"cmap": "RdBu_r", "norm": CenteredNorm()} if centred else {}
    mesh = ax.pcolormesh(*grid, heights, shading="nearest", rasterized=True, **colours)
    ax.figure.colorbar(mesh, ax=ax, label=plain(zlabel))
    legend = scatter(ax, across, points[0], up(points[1]), "#111111") if points else {}
    if np.isnan(heights).any():
        ax.patch.set(hatch="///", edgecolor="#BBBBBB")
        legend["far from the data"] = swatch(facecolor="white", edgecolor="#BBBBBB", hatch="///")
    finish(ax, across.label(ax.xaxis, xlabel), up.label(ax.yaxis, ylabel), title, {})
    if legend:
        add_legend(ax, legend, loc="upper right")
    return ax
