"""The terms of a model, ranked by how much they matter."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bqr.plots._marks import require
from bqr.plots._style import COLOURS, MARKERS, axes, dodge, finish, highlighted, plain


def importance(
    table: pd.DataFrame, most: int, ci_prob: float, label: str, title: str, ax: Axes | None
) -> Axes:
    """Draw the rows of `bqr.Fit.importance` for the `most` important terms, at a few levels."""
    require(table, ["tau", "term", "mean", "lower", "upper"])
    ranked = table.groupby("term", sort=False)["mean"].max().sort_values(ascending=False)
    names, taus = ranked.index[:most], np.unique(table["tau"])
    ax, legend = axes(ax), {}
    taus = taus[highlighted(len(taus))]
    for k, tau in enumerate(taus):
        rows = table[table["tau"] == tau].set_index("term").loc[names]
        heights = np.arange(len(names)) + 0.7 * dodge(k, len(taus))
        ax.hlines(heights, rows["lower"], rows["upper"], color=COLOURS[k], linewidth=1.2)
        (legend[f"τ = {tau:g}"],) = ax.plot(
            rows["mean"], heights, MARKERS[k], color=COLOURS[k], markersize=3.5
        )
    ax.set_yticks(np.arange(len(names)), list(map(plain, names)), fontsize="small")
    ax.set(xlim=(0, None), ylim=(len(names) - 0.5, -0.5))
    if len(ranked) > most:
        title += f"\nthe {most} most important of {len(ranked)} terms"
    xlabel = f"sd of the effect on {label}, with its {100 * ci_prob:g}% credible interval"
    return finish(ax, xlabel, "", title, legend)
