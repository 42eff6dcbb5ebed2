"""A map of one quantile, or of one term's effect, over two inputs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from bqr import plots
from bqr._data.variables import Variable
from bqr._errors import listing
from bqr._reports.arguments import level_to_plot
from bqr._reports.inputs import Values, find_input
from bqr._reports.pictures.context import PlotContext, beyond_note, mesh
from bqr._reports.pictures.data_points import DataPoints
from bqr._reports.pictures.held import hold
from bqr._reports.pictures.units import log_axis
from bqr._reports.ranking import curved_inputs, ranked_terms
from bqr._reports.slices import Slicer

_GRID_SIZE, _COARSE_GRID_SIZE = 80, 32
"""The coarse grid is for a y with a mass, at which each point costs far more."""
_FARTHEST = 0.15
"""A place is hatched if the nearest row is further away than this share of the map's side."""


def draw_surface(context: PlotContext, x: Any, y: Any, tau: Any, at: Any, ax: Any) -> Axes:
    """Draw one curve over two inputs, and hatch the places that are far from the data."""
    slicer = context.slicer
    taus = slicer.transform.levels(context.posterior.taus)
    k = level_to_plot(taus, tau)
    across, up = _two_inputs(context, x, y)
    # A map has no bands for a new group to widen, and averaging at all its points would be slow.
    held = hold(slicer, context.rows, [across, up], at, average=False)
    size = _COARSE_GRID_SIZE if any(context.posterior.domain.masses) else _GRID_SIZE
    grids = {variable: slicer.grid(variable, size) for variable in (up, across)}
    varied = mesh(grids)
    bands = slicer.bands(held.joined_to(varied), ci_prob=None)

    is_far = np.isnan(bands.mean[k])
    # A new group, or a held input beyond its range, flags every place and so tells none apart.
    if not bands.extrapolated[k].all():
        is_far |= bands.extrapolated[k]
    points = None
    if data := DataPoints.matching(context, held):
        observed = {variable: data.values(variable) for variable in (across, up)}
        has_both = ~np.isnan(list(observed.values())).any(axis=0)
        observed = {variable: values[has_both] for variable, values in observed.items()}
        is_far |= _distances(slicer, observed, varied) > _FARTHEST
        points = across.restore(observed[across]), up.restore(observed[up])
    ax = plots.surface(
        across.restore(grids[across]),
        up.restore(grids[up]),
        np.where(is_far, np.nan, bands.mean[k]).reshape(size, size),
        points=points,
        centred=context.is_effect,
        xlabel=across.factor.name,
        ylabel=up.factor.name,
        zlabel=f"{context.axis_label} at τ = {taus[k]:g}",
        title=context.title(held, shows_data=bool(points)) + beyond_note(bands, [k]),
        ax=ax,
    )
    context.tick_x(ax, across)
    if slicer.is_logged(up):
        log_axis(ax.yaxis)
    if context.units:
        colour_bar = ax.figure.axes[-1]
        context.units.mark(colour_bar.yaxis)
    return ax


def _two_inputs(context: PlotContext, x: Any, y: Any) -> tuple[Variable, Variable]:
    """Find the inputs along the two axes: by default those of a term that has two numbers."""
    posterior, design = context.posterior, context.posterior.design
    joint = [term for term in ranked_terms(posterior, context.rows) if len(term.smooth_inputs) > 1]
    names = [name for term in joint for f in term.factors for name in f.expression.columns()]
    names += curved_inputs(posterior, context.rows) + design.input_columns
    numbers = [
        v for name in dict.fromkeys(names) if (v := find_input(design, name)) and not v.levels
    ]
    spare = (variable for variable in numbers if variable.factor.name not in (x, y))
    across, up = (next(spare, None) if n is None else find_input(design, n) for n in (x, y))
    if not across or not up or across == up or across.levels or up.levels:
        raise ValueError(
            f"A map needs two different inputs that are numbers, and the model has "
            f"{listing([v.factor.name for v in numbers]) or 'none'}. For a number and a category, "
            f"use fit.plot(by=...)."
        )
    return across, up


def _distances(slicer: Slicer, observed: Values, grid: Values) -> np.ndarray:
    """Return each grid point's distance from the nearest row, on a map whose sides are 1."""
    data, places = [], []
    for variable, values in observed.items():
        on_axis = np.log if slicer.is_logged(variable) else np.asarray
        side = np.ptp(on_axis(grid[variable]))
        data.append(on_axis(values) / side)
        places.append(on_axis(grid[variable]) / side)
    return KDTree(np.column_stack(data)).query(np.column_stack(places))[0]
