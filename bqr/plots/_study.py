"""A simulation study's measures against τ."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bqr._errors import unknown
from bqr.plots._style import GREY, axes, colour_and_marker, finish

_MEASURES = {
    "coverage": "coverage of the truth",
    "rmse": "root mean squared error (units of y)",
    "bias": "estimate − truth (units of y)",
    "width": "width of the interval (units of y)",
    "interval_score": "interval score (units of y)",
    "seconds": "seconds to fit and predict all quantiles",
}
_MOST_TICKS = 12


def plot_study(table: pd.DataFrame, measure: str, ci_prob: float, ax: Axes | None) -> Axes:
    """Draw the rows of a study's summary that belong to one kind of interval."""
    if measure not in _MEASURES:
        raise unknown("measure", measure, _MEASURES)
    ax = axes(ax)
    legend: dict[str, object] = {}
    models = table.groupby("model", sort=False)
    # The levels are evenly spaced, since 0.01 and 0.05 would otherwise overlap.
    offsets = np.linspace(-0.25, 0.25, len(models) + 2)[1:-1]
    for k, (name, rows) in enumerate(models):
        colour, marker = colour_and_marker(k)
        legend[str(name)] = ax.errorbar(
            np.arange(len(rows)) + offsets[k],
            rows[measure].to_numpy(),
            2 * rows[f"{measure}_se"].to_numpy(),
            color=colour,
            marker=marker,
            linestyle="none",
            capsize=3,
        )
    if measure == "coverage":
        legend[f"nominal, {ci_prob:g}"] = ax.axhline(ci_prob, color=GREY, linestyle="--", zorder=0)
    elif measure != "bias":
        ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    levels = table[["tau", "upper_tau"]].drop_duplicates().to_numpy()
    labels = [" to ".join(f"{tau:g}" for tau in pair[~np.isnan(pair)]) for pair in levels]
    step = 1 + len(labels) // _MOST_TICKS
    ax.set_xticks(range(0, len(labels), step), labels[::step])
    ax.set_xlim(-0.5, len(labels) - 0.5)
    title = (
        f"{table['interval'].iloc[0].capitalize()} {100 * ci_prob:g}% intervals in "
        f"{table['replicates'].max()} replicates, ± 2 Monte Carlo errors"
    )
    return finish(ax, "quantile level τ", _MEASURES[measure], title, legend)
