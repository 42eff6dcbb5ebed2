"""Coefficients against τ, and a map over two inputs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from numpy.typing import ArrayLike

from bqr.plots._marks import Scale, band, band_entry, require, scatter
from bqr.plots._style import COLOURS, GREY, MARKERS, add_legend, axes, finish, plain, swatch


def coefficients(
    table: pd.DataFrame, *, ci_prob: float = 0.95, title: str = "", ax: Axes | None = None
) -> Axes:
    """Draw coefficients against τ, with their credible bands.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `bqr.Fit.coefficients`, for at most 7 coefficients.
    ci_prob : float, default 0.95
        The probability of the table's intervals, for the legend.
    title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
    """
    require(table, ["term", "tau", "mean", "lower", "upper"])
    if (count := table["term"].nunique()) > len(COLOURS):
        raise ValueError(
            f"Got {count} coefficients, and the limit is {len(COLOURS)}. Choose a few."
        )
    ax, legend = axes(ax), dict[str, Any]()
    for k, (term, rows) in enumerate(table.groupby("term", sort=False, observed=True)):
        taus, mean, lower, upper = rows.sort_values("tau")[
            ["tau", "mean", "lower", "upper"]
        ].T.values
        if len(taus) > 1:
            band(ax, taus, lower, upper, COLOURS[k])
        else:
            ax.vlines(taus, lower, upper, color=COLOURS[k], linewidth=8, alpha=0.25)
        marker = MARKERS[k] if len(taus) <= 25 else ""
        legend[str(term)] = ax.plot(taus, mean, color=COLOURS[k], marker=marker, markersize=4)[0]
    if table["lower"].min() < 0 < table["upper"].max():
        ax.axhline(0, color=GREY, linewidth=0.8)
    ax.set_xlim(0, 1)
    legend |= band_entry(ci_prob, "a coefficient")
    return finish(ax, "quantile level τ", "coefficient", title, legend)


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
