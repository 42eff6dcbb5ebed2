"""The plot of the difference between the quantiles at two settings of the inputs."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bqr import plots
from bqr._data.variables import Variable
from bqr._errors import listing
from bqr._reports import differences
from bqr._reports.findings import at_levels
from bqr._reports.inputs import as_columns, describe_values, find_input
from bqr._reports.pictures.context import PlotContext
from bqr._reports.pictures.data_points import DataPoints
from bqr._reports.pictures.held import Held
from bqr._reports.ranking import curved_inputs
from bqr.plots._style import plain, zero_line
from bqr.plots._terms import against_levels


class _Contrast(NamedTuple):
    """The input `along` the axis, its `grid`, and the compared values of the two `sides`."""

    along: Variable | None
    grid: dict[Variable, Any]
    sides: list[dict[Variable, Any]]


def draw_contrast(
    context: PlotContext, a: Any, b: Any, x: Any, at: Any, ci_prob: float, ax: Any
) -> Axes:
    """Draw the quantiles at `a` less those at `b`, along an input or else against τ."""
    slicer = context.slicer
    along, grid, sides = _read_contrast(context, a, b, x)
    fixed = slicer.held([*grid, *sides[0]], at)
    first, second = (as_columns(fixed | grid | side) for side in sides)
    table = differences.contrast(
        context.posterior, first, second, ci_prob, slicer.quantiles, slicer.transform
    )
    # A new group would flag every row, though it is the same on both sides.
    if any(v.levels and code == len(v.levels) for v, code in fixed.items()):
        table["extrapolated"] = False

    ratios = context.units and context.units.of_differences()
    name = (" over " if ratios else " minus ").join(f"({describe_values(s)})" for s in sides)
    title = context.title(Held(fixed, {}))
    if along:
        table["x"] = table[f"{along.factor.name}_a"]
        data = [DataPoints.matching(context, Held(fixed | side, {})) for side in sides]
        rugs = [pd.Series(rug[0]) for points in data if points and (rug := points.rug(along))]
        ax = plots.curves(
            table,
            "x",
            rug=(pd.concat(rugs).unique(),) if rugs else None,
            ci_prob=ci_prob,
            xlabel=along.factor.name,
            title=f"{title}\n{name}",
            ax=ax,
        )
    else:
        if table["extrapolated"].any():
            title += f"\nbeyond the data at {at_levels(table['tau'][table['extrapolated']])}"
        ax = against_levels(table, ci_prob, f"{title}\n{name}", ax)
    if ratios:
        ax.set_ylabel(plain(f"ratio of {ratios.name}"))
        ratios.mark(ax.yaxis)
    else:
        ax.set_ylabel(plain(f"difference in {context.ylabel}"))
    zero_line(ax)
    context.tick_x(ax, along)
    return ax


def _read_contrast(context: PlotContext, a: Any, b: Any, x: Any) -> _Contrast:
    """Read the arguments of `Fit.plot_contrast`, and fill in their defaults."""
    slicer, design = context.slicer, context.posterior.design
    along = None if x is None else find_input(design, x)
    given = [slicer.read(a), slicer.read(b)]
    comparable = [v for v in slicer.ranges if v != along and v.factor not in design.groupings]
    if a is None and b is None and comparable:
        compared = next((v for v in comparable if len(v.levels) > 1), comparable[0])
        values = slicer.examples(compared, 2)
        given = [{compared: values[-1:]}, {compared: values[:1]}]
    if not given[0] or given[0].keys() != given[1].keys():
        raise ValueError(
            f"a and b must give values of the same inputs, such as {{'sex': 'f'}} and "
            f"{{'sex': 'm'}}. The model's inputs are: {listing(design.input_columns) or 'none'}."
        )

    # An input that takes several values in a and b is the axis.
    grid = {v: values for v, values in given[0].items() if any(np.ptp(side[v]) for side in given)}
    sides = [{v: values[0] for v, values in side.items() if v not in grid} for side in given]
    if grid:
        varying = next(iter(grid))
        is_shared = np.array_equal(given[0][varying], given[1][varying])
        if len(grid) > 1 or along not in (None, varying) or not is_shared or not sides[0]:
            raise ValueError(
                "Only the input along the axis may vary in a and b, and it must be alike in "
                "both. Give one value of each input to compare, or tabulate with fit.contrast."
            )
        return _Contrast(varying, grid, sides)
    if along in sides[0]:
        raise ValueError(f"a and b hold {x!r}, so it cannot vary. Choose another x.")
    if along is None:
        curved = (find_input(design, n) for n in curved_inputs(context.posterior, context.rows))
        along = next((variable for variable in curved if variable not in sides[0]), None)
    return _Contrast(along, {along: slicer.grid(along)} if along else {}, sides)
