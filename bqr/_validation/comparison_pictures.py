"""From the fits of a comparison to the arrays that its plots draw."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from bqr._data.variables import Variable
from bqr._fit import Fit
from bqr._maths.distributions import Known
from bqr._posterior.weights import DrawnWeights
from bqr._reports.arguments import level_to_plot
from bqr._reports.inputs import as_columns, describe_values
from bqr._reports.prediction import Curves, predict_draws
from bqr._reports.ranking import axis_input
from bqr._reports.slices import Slicer
from bqr.plots import _comparison as plots

_DRAWS = 4000


class ComparisonPlots:
    """Draws fits at one τ along one input. The reference comes first, and sets the held inputs."""

    def __init__(
        self, fits: dict[str, Fit], reference: str, ci_prob: float, tau: Any, x: Any, at: Any
    ) -> None:
        self.fits, self.ci_prob = {reference: fits[reference]} | fits, ci_prob
        self.posteriors = {
            n: replace(fit._posterior, noncrossing=False) for n, fit in self.fits.items()
        }
        self.colours = plots.colours_of({name: fit.method for name, fit in self.fits.items()})
        base = self.posteriors[reference]
        ranges: dict[Variable, np.ndarray] = {}
        for fit in self.fits.values():
            ranges |= fit._ranges
        self.slicer, self.along = (
            Slicer(base, ranges),
            axis_input(base, fits[reference]._rows_or_sample, x),
        )
        self.held = self.slicer.held([self.along] if self.along else [], at)
        self.k = level_to_plot(base.taus, tau)
        self.response = base.design.response.factor.name
        self.title = f"τ = {base.taus[self.k]:g}"
        if self.held:
            self.title += f", at {describe_values(self.held)}"

    def bands(self, ax: Axes | None) -> Axes:
        """Overlay the curves and their bands."""
        x, xlabel, bands = self._along()
        rows = {n: (b.mean[self.k], b.lower[self.k], b.upper[self.k]) for n, b in bands.items()}
        title = f"Means and {100 * self.ci_prob:g}% bands, {self.title}"
        return plots.bands(x, rows, self.colours, xlabel, self.response, title, ax)

    def sd_ratio(self, ax: Axes | None) -> Axes:
        """Draw each sd ÷ the reference's."""
        x, xlabel, bands = self._along()
        sds = {name: band.sd[self.k] for name, band in bands.items()}
        return plots.sd_ratio(x, sds, self.colours, xlabel, f"Width of the bands, {self.title}", ax)

    def forest(self) -> np.ndarray:
        """Draw ArviZ's forest plot."""
        title = f"Medians and {100 * self.ci_prob:g}% intervals, {self.title}"
        return plots.forest(self._draws(), self.colours, self.ci_prob, self.response, title)

    def density(self) -> np.ndarray:
        """Draw ArviZ's density plot."""
        return plots.density(self._draws(), self.colours, self.response, self.title)

    def _along(self) -> tuple[Any, str, dict[str, Curves]]:
        """Return the values along the x axis, its label, and each fit's curves there."""
        varied = {self.along: self.slicer.grid(self.along)} if self.along else {}
        bands = {
            name: replace(self.slicer, posterior=posterior).bands(varied | self.held, self.ci_prob)
            for name, posterior in self.posteriors.items()
        }
        if self.along is None:
            return np.array(["all rows"]), "input", bands
        return self.along.restore(varied[self.along]), self.along.factor.name, bands

    def _draws(self) -> dict[str, xr.Dataset]:
        """Return, for each fit, as many draws of σ and of the curve at three places."""
        labels, columns = ["f"], dict(self.held)
        if self.along:
            grid = self.slicer.examples(self.along, 3)
            labels = [f"f{i}: {describe_values({self.along: x})}" for i, x in enumerate(grid, 1)]
            columns[self.along] = grid
        table = as_columns(columns) if columns else pd.DataFrame(index=[0])
        sigmas = {name: fit._record.estimates[self.k].sigma for name, fit in self.fits.items()}
        learnt, posteriors = not any(isinstance(s, Known) for s in sigmas.values()), {}
        for name, posterior in self.posteriors.items():
            count = None if isinstance(posterior.weights, DrawnWeights) else _DRAWS
            f = predict_draws(posterior, table, count, posterior.seed).to_numpy()[:, :, self.k]
            values = dict(zip(labels, f.reshape(-1, len(labels)).T, strict=True))
            if learnt:
                sigma = sigmas[name]
                if not isinstance(sigma, np.ndarray):
                    sigma = sigma.draw(np.random.default_rng(posterior.seed), (_DRAWS,))
                values["σ"] = posterior.scale * sigma.ravel()
            posteriors[name] = values
        return plots.equal_datasets(posteriors)
