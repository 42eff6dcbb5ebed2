"""What all the plots of a fit share: its curves, its rows, and how its axes are labelled."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bqr._data.rows import Rows
from bqr._data.variables import Variable
from bqr._posterior.posterior import Posterior
from bqr._reports.findings import at_levels
from bqr._reports.pictures.held import Held
from bqr._reports.pictures.units import Units, log_axis, response_label, response_units, term_units
from bqr._reports.prediction import Curves
from bqr._reports.slices import Slicer


@dataclass(frozen=True)
class PlotContext:
    """The curves that a plot draws, and what it says about them.

    Attributes
    ----------
    slicer
        Evaluates the curves: a fit's own, their slopes, or one term's effect.
    rows
        The training rows, if the fit has kept any.
    is_sample
        Whether those are only a sample of the training rows.
    caption
        The start of every title.
    ylabel
        The name of what is drawn.
    units
        The units in which that is ticked, if they differ from its coordinates.
    is_effect
        Whether the curves are one term's effect.
    """

    slicer: Slicer
    rows: Rows | None
    is_sample: bool
    caption: str
    ylabel: str
    units: Units | None
    is_effect: bool = False

    @classmethod
    def of(
        cls, slicer: Slicer, rows: Rows | None, caption: str, *, is_sample: bool
    ) -> "PlotContext":
        """Make the context for a fit's own curves."""
        design, transform = slicer.posterior.design, slicer.transform
        units = None if transform.steps else response_units(design, rows)
        return cls(slicer, rows, is_sample, caption, response_label(design, transform), units)

    def for_terms(self, additive: Posterior) -> "PlotContext":
        """Make the context for effects and coefficients, which add up to the `additive` curves."""
        domain, label, caption = self.posterior.domain, self.ylabel, self.caption
        units = term_units(domain, label, self.units)
        if not domain.hides_link:
            if any(domain.masses):
                caption += f"\namong the rows where {label} is not at a bound"
            label = domain.link.describe(label)
        slicer = replace(self.slicer, posterior=additive)
        return replace(self, slicer=slicer, ylabel=label, caption=caption, units=units)

    @property
    def posterior(self) -> Posterior:
        """The posterior of the curves."""
        return self.slicer.posterior

    @property
    def axis_label(self) -> str:
        """The label of the y axis, which names the units of its ticks."""
        return self.units.name if self.units and not self.is_effect else self.ylabel

    def title(self, held: Held, *, shows_data: bool = False) -> str:
        """Write a title that names the held inputs."""
        title = self.caption + held.describe()
        if shows_data and self.is_sample:
            title += "\nthe data shown are a sample of the rows"
        return title

    def tick_x(self, ax: Axes, along: Variable | None) -> None:
        """Make the x axis logarithmic, if the formula uses only the logarithm of its input."""
        if along and self.slicer.is_logged(along):
            log_axis(ax.xaxis)

    def tick_y(self, ax: Axes) -> None:
        """Tick the y axis in the data's units, and at whole numbers for a count."""
        if self.units:
            self.units.mark(ax.yaxis)
        elif self.posterior.domain.discrete and not self.slicer.slopes:
            ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def beyond_note(bands: Curves, shown: list[int] | slice = slice(None)) -> str:
    """Name the `shown` levels that are beyond the data, for a plot that cannot mark them."""
    taus = bands.taus[shown][bands.beyond[shown].any(axis=1)]
    return f"\nbeyond the data at {at_levels(taus)}" if taus.size else ""


def mesh(grids: dict[Variable, np.ndarray]) -> dict[Variable, np.ndarray]:
    """Make a row for each combination of some inputs' values. The last input varies fastest."""
    arrays = np.meshgrid(*grids.values(), indexing="ij")
    return {variable: array.ravel() for variable, array in zip(grids, arrays, strict=True)}
