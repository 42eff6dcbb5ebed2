"""Plots along one input: the quantile curves, the regions between them, and their slopes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bqr import plots
from bqr._data.variables import Variable
from bqr._errors import unknown
from bqr._reports.arguments import level_to_plot
from bqr._reports.pictures.context import PlotContext, beyond_note, mesh
from bqr._reports.pictures.data_points import DataPoints
from bqr._reports.pictures.held import Held, hold, is_nested
from bqr._reports.pictures.units import LOG_LINK, log_axis
from bqr._reports.prediction import Curves
from bqr._reports.ranking import axis_input
from bqr._reports.slopes import Slopes
from bqr.plots._curves import check_levels_of_by
from bqr.plots._panels import are_several, drawn_on
from bqr.plots._style import COLOURS, zero_line

_MOST_SHIFTED_LEVELS = 3
"""A category that only shifts the curves gets colours by default, if it has no more levels."""
_WIDE_RATIO = 20
"""Under a log link, a curve that grows by this factor is drawn on a logarithmic axis."""


def draw_curves(
    context: PlotContext,
    x: Any,
    *,
    at: Any,
    ci_prob: float | None,
    ax: Any,
    by: Any = None,
    simultaneous: bool = False,
    panels: bool = False,
    tau: float | None = None,
) -> Axes:
    """Draw the curves along one input, as `Fit.plot` describes. `tau` keeps only that level."""
    if simultaneous and ci_prob is None:
        raise ValueError(
            "simultaneous=True asks for bands, and ci_prob=None for none. Leave out one of them."
        )
    slicer, in_panels = context.slicer, panels or are_several(ax)
    along = axis_input(context.posterior, context.rows, x)
    category = _splitting_category(context, by, along, at, in_panels)
    if category:
        check_levels_of_by(len(category.levels), in_panels)
    varied, held = _grid(context, [v for v in (along, category) if v], at)
    bands = slicer.bands(held.joined_to(varied), ci_prob, simultaneous)

    table = pd.DataFrame({n: getattr(bands, n).ravel() for n in ("mean", "lower", "upper")})
    table["tau"] = np.repeat(bands.taus, bands.mean.shape[1])
    table["extrapolated"] = bands.beyond.ravel()
    table["x"] = along.restore(np.tile(varied[along], len(bands.taus))) if along else "all rows"
    if category:
        table["level"] = _level_names(category, np.tile(varied[category], len(bands.taus)))
    if tau is not None:
        table = table[table["tau"] == bands.taus[level_to_plot(bands.taus, tau)]]

    # An effect or a slope is not in the units of y, so it gets a rug in place of the points.
    draws_y = not (context.is_effect or slicer.slopes)
    marks: tuple[Any, ...] | None = None
    if data := DataPoints.matching(context, held):
        marks = data.scatter(along) if draws_y else data.rug(along)
        if marks and category:
            marks = (*marks, _level_names(category, data.values(category)))
    title = context.title(held, shows_data=bool(marks))
    first = plots.curves(
        table,
        "x",
        by="level" if category else None,
        points=marks if draws_y else None,
        rug=None if draws_y else marks,
        ci_prob=ci_prob,
        xlabel=_xlabel(along),
        ylabel=context.axis_label,
        title=f"{title}\nsimultaneous bands" if simultaneous else title,
        panels=panels,
        ax=ax,
    )
    for panel in drawn_on(first, ax):
        context.tick_x(panel, along)
        context.tick_y(panel)
        if draws_y:
            _log_axis_for_wide_curves(context, panel, bands)
        elif np.prod(panel.get_ylim()) < 0:
            zero_line(panel)
    return first


def draw_derivative(context: PlotContext, slopes: Slopes, **options: Any) -> Axes:
    """Draw the slopes along their own input. `options` are those of `draw_curves`."""
    ylabel = f"change in {context.ylabel}\nper {slopes.unit} of {slopes.x}"
    slicer = replace(context.slicer, slopes=slopes)
    context = replace(context, slicer=slicer, ylabel=ylabel, units=None)
    return draw_curves(context, slopes.x, **options)


def draw_fan(context: PlotContext, x: Any, at: Any, regions: Any, ax: Any) -> Axes:
    """Draw the regions between the curves along one input."""
    slicer, along = context.slicer, axis_input(context.posterior, context.rows, x)
    varied, held = _grid(context, [along] if along else [], at)
    bands = slicer.bands(held.joined_to(varied), ci_prob=None)
    data = DataPoints.matching(context, held)
    ax = plots.fan_chart(
        along.restore(varied[along]) if along else ["all rows"],
        bands.mean.T,
        bands.taus,
        regions=regions,
        points=data.scatter(along) if data else None,
        xlabel=_xlabel(along),
        ylabel=context.axis_label,
        title=context.title(held, shows_data=bool(data)) + beyond_note(bands),
        ax=ax,
    )
    context.tick_x(ax, along)
    context.tick_y(ax)
    _log_axis_for_wide_curves(context, ax, bands)
    return ax


def _grid(
    context: PlotContext, inputs: list[Variable], at: Any
) -> tuple[dict[Variable, np.ndarray], Held]:
    """Make a grid of the inputs that vary, and hold the others."""
    held = hold(context.slicer, context.rows, inputs, at)
    # Averaging needs draws at every point, so its grid is no finer than the curves need.
    return mesh({v: context.slicer.grid(v, coarse=bool(held.averaged)) for v in inputs}), held


def _splitting_category(
    context: PlotContext, by: Any, along: Variable | None, at: Any, in_panels: bool
) -> Variable | None:
    """Choose the category whose levels get colours or panels: by default a GP's ``by=``."""
    slicer, design, rows = context.slicer, context.posterior.design, context.rows
    given = slicer.read(at)
    others = [v for v in slicer.ranges if v != along and v not in given]
    categories = [v for v in others if v.levels]
    if by is not None:
        by_name = {variable.factor.name: variable for variable in categories}
        if by not in by_name:
            raise unknown("category for by=:", by, by_name)
        return by_name[by]

    categories = [
        v
        for v in categories
        if v.factor not in design.groupings
        and not (rows and any(g.levels and is_nested(rows, g, v) for g in given))
    ]
    shaping = {f for term in design.terms if term.smooth_inputs for f in term.factors}
    categories.sort(key=lambda v: v.factor not in shaping)
    if in_panels:
        return next(iter(categories), None)

    if len(others) > 1 and not context.is_effect:
        # Of the many columns that a "." reads, none is more likely to be wanted than the rest.
        found = {f for term in design.auto_terms if term.is_found for f in term.factors}
        written = {f for term in design.gp_terms for f in term.factors}
        categories = [v for v in categories if v.factor not in found - written]
    is_additive = context.posterior.domain.is_only_cut and not slicer.transform.steps
    if slicer.slopes and along and is_additive:
        # A category that only shifts the curves leaves their slopes alike.
        interacting = {
            factor
            for term in design.terms
            if any(along.factor.name in f.expression.columns() for f in term.factors)
            for factor in term.factors
        }
        categories = [v for v in categories if v.factor in interacting]
    for variable in categories:
        changes_shape = variable.factor in shaping or context.is_effect
        if len(variable.levels) <= (len(COLOURS) if changes_shape else _MOST_SHIFTED_LEVELS):
            return variable
    return None


def _log_axis_for_wide_curves(context: PlotContext, ax: Axes, bands: Curves) -> None:
    """Under a log link, keep the low end of a steeply growing curve from being squashed flat."""
    domain = context.posterior.domain
    is_positive = not domain.has_ties and ax.dataLim.y0 > 0
    if context.units or not (is_positive and domain.link == LOG_LINK):
        return
    middle = bands.mean[len(bands.taus) // 2]
    if np.nanmax(middle) > _WIDE_RATIO * np.nanmin(middle):
        log_axis(ax.yaxis)
        if label := ax.get_ylabel():
            ax.set_ylabel(f"{label} (log scale)")


def _level_names(category: Variable, codes: np.ndarray) -> np.ndarray:
    names = [f"{category.factor.name} = {level}" for level in category.levels]
    return np.array(names, dtype=object)[codes]


def _xlabel(along: Variable | None) -> str:
    return along.factor.name if along else "no inputs"
