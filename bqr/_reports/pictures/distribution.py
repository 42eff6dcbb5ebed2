"""Plots of the distribution of y at a few rows of inputs: quantiles by τ, and return levels."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bqr import plots
from bqr._data.variables import Variable
from bqr._errors import listing, unknown
from bqr._reports.arguments import require_law
from bqr._reports.inputs import Values, describe_values
from bqr._reports.pictures.context import PlotContext, beyond_note
from bqr._reports.pictures.data_points import DataPoints
from bqr._reports.pictures.held import hold
from bqr._reports.ranking import axis_input
from bqr.plots._distribution import ReturnLevels, return_levels
from bqr.plots._style import COLOURS

_RECORD_LENGTHS = 10
"""Return levels are drawn out to periods of this many times the length of the record."""


def draw_quantile_function(context: PlotContext, at: Any, ci_prob: float, ax: Any) -> Axes:
    """Draw the quantile against τ at some inputs."""
    varied = _chosen_rows(context, at)
    held = hold(context.slicer, context.rows, varied, None)
    bands = context.slicer.bands(held.joined_to(varied), ci_prob)
    ax = plots.quantile_function(
        bands.mean.T,
        bands.taus,
        labels=_row_labels(varied),
        bands=(bands.lower.T, bands.upper.T),
        ci_prob=ci_prob,
        ylabel=context.axis_label,
        title=context.title(held) + beyond_note(bands),
        ax=ax,
    )
    context.tick_y(ax)
    return ax


def draw_return_levels(
    context: PlotContext, at: Any, per_year: Any, tail: str, ci_prob: float, ax: Any
) -> Axes:
    """Draw the quantile that y passes once in a period, against that period."""
    varied = _chosen_rows(context, at)
    require_law(context.posterior, "A return level")
    if tail not in ("upper", "lower"):
        raise unknown("tail", tail, ["upper", "lower"])
    if per_year is not None and not (isinstance(per_year, Real) and 0 < float(per_year) < np.inf):
        raise ValueError(f"per_year must be a positive number of rows; got {per_year!r}.")
    if len(labels := _row_labels(varied)) > len(COLOURS):
        raise ValueError(
            f"at= has {len(labels)} rows, and the limit is {len(COLOURS)}. Choose a few."
        )

    longest = max(_RECORD_LENGTHS / context.posterior.support.least_tail, 1000)
    periods, rows_in_unit = np.geomspace(2, longest, 60), float(per_year or 1)
    levels = 1 - 1 / periods if tail == "upper" else 1 / periods
    held = hold(context.slicer, context.rows, varied, None)
    bands = replace(context.slicer, quantiles=levels).bands(held.joined_to(varied), ci_prob)
    # The levels come back ascending, so those of the lower tail are in the reverse of this order.
    order = slice(None, None, 1 if tail == "upper" else -1)
    fields = [field[order].T for field in (bands.mean, bands.lower, bands.upper, bands.beyond)]
    curves = dict(zip(labels, map(ReturnLevels, *fields), strict=True))

    points = None
    # If the model has inputs, its rows are not one sample from the distribution that is drawn.
    if not context.slicer.ranges and (data := DataPoints.matching(context, held)):
        observed_periods, y = _observed_levels(data.responses(), data.rows.counts, tail)
        points = observed_periods / rows_in_unit, y
    ax = return_levels(
        periods / rows_in_unit,
        curves,
        points,
        ci_prob,
        xlabel=f"return period ({'rows' if per_year is None else 'years'})",
        ylabel=f"{tail} return level of {context.axis_label}",
        title=context.title(held, shows_data=bool(points)),
        ax=ax,
    )
    context.tick_y(ax)
    return ax


def _chosen_rows(context: PlotContext, at: Any) -> dict[Variable, np.ndarray]:
    """Read a few rows of inputs: by default, three values of the input that `Fit.plot` uses."""
    varied = context.slicer.read(at)
    if varied or not (along := axis_input(context.posterior, context.rows, None)):
        return varied
    if at is not None:
        names = listing(context.posterior.design.input_columns)
        raise ValueError(f"at= holds none of the model's inputs. Give some of {names}.")
    return {along: context.slicer.examples(along, len(COLOURS))}


def _row_labels(varied: Values) -> list[str]:
    """Name each row by its values, and add its number if an earlier row has the same name."""
    rows = zip(*varied.values(), strict=True)
    names = [describe_values(dict(zip(varied, row, strict=True))) for row in rows]
    return [f"{n} (row {i})" if n in names[:i] else n for i, n in enumerate(names)] or ["all rows"]


def _observed_levels(y: np.ndarray, counts: np.ndarray, tail: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the empirical return periods, and the lower and upper end of the level at each.

    The k-th largest of n values has the period n/(k − ½). Whatever the censoring, it lies between
    the k-th largest lower end and the k-th largest upper end.
    """
    ends = y.reshape(len(y), -1).T[[0, -1]]
    orders = np.argsort(-ends if tail == "upper" else ends)
    passed = np.cumsum(counts[orders], axis=1)
    ranks = passed[0] - counts[orders[0]] / 2
    ranks = ranks[2 * ranks <= counts.sum()]
    # The 500 most extreme are all drawn, and about 500 of the rest.
    ranks = np.union1d(ranks[:500], ranks[:: 1 + len(ranks) // 500])
    places = np.array([np.searchsorted(cumulative, ranks) for cumulative in passed])
    levels = np.take_along_axis(ends, np.take_along_axis(orders, places, 1), 1)
    return counts.sum() / ranks, levels.T
