"""From a fit to the arrays and tables that `bqr.plots` draws."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.spatial import KDTree

from bqr import plots
from bqr._data.rows import Rows
from bqr._data.variables import Variable
from bqr._errors import listing, unknown
from bqr._reports import effects
from bqr._reports.prediction import level_to_plot
from bqr._reports.slices import Slicer, Values, describe_values, find_input
from bqr._terms.effects import effect_names
from bqr.plots._style import COLOURS

_MAP_SIZE = 80
_FARTHEST = 0.15


@dataclass(frozen=True)
class Painter:
    """Draws some curves: a fit's own, or one term's effect. `caption` names the model.

    `tau` keeps a plot of curves to one level.
    """

    slicer: Slicer
    rows: Rows | None
    caption: str
    ylabel: str
    is_effect: bool = False
    tau: float | None = None

    def curves(self, x: Any, by: Any, at: Any, ci_prob: float, whole: bool, ax: Any) -> Axes:
        """Draw the curves along one input. `whole` asks for simultaneous bands."""
        along = find_input(self.slicer.posterior.design, x)
        split = self._split(by, along, at)
        varied = self._mesh(*((v, self.slicer.grid(v)) for v in (along, split) if v))
        held = self.slicer.held(varied, at)
        bands, taus = self.slicer.bands(varied | held, ci_prob, whole), self.slicer.posterior.taus
        rows = np.tile(np.arange(bands.mean.shape[1]), len(taus))
        table = pd.DataFrame({n: getattr(bands, n).ravel() for n in ("mean", "lower", "upper")})
        table["tau"] = np.repeat(taus, bands.mean.shape[1])
        table["x"] = along.restore(varied[along][rows]) if along else "all rows"
        points = None if self.is_effect else self._points(along, held)
        if split:
            names = np.array([f"{split.factor.name} = {k}" for k in split.levels], dtype=object)
            table["level"] = names[varied[split][rows]]
            points = points and (*points, names[self._observed(split, held)])
        if self.tau is not None:
            table = table[table["tau"] == taus[level_to_plot(taus, self.tau)]]
        ax = plots.curves(
            table,
            "x",
            by="level" if split else None,
            points=points,
            ci_prob=ci_prob,
            xlabel=_name(along),
            ylabel=self.ylabel,
            title=self._title(held) + "\nsimultaneous bands" * whole,
            ax=ax,
        )
        return self._scaled(ax, along)

    def fan(self, x: Any, at: Any, regions: Any, ax: Any) -> Axes:
        """Draw the regions between the curves along one input."""
        along = find_input(self.slicer.posterior.design, x)
        varied = {along: self.slicer.grid(along)} if along else {}
        held = self.slicer.held(varied, at)
        ax = plots.fan_chart(
            along.restore(varied[along]) if along else ["all rows"],
            self.slicer.bands(varied | held).mean.T,
            self.slicer.posterior.taus,
            regions=regions,
            points=self._points(along, held),
            xlabel=_name(along),
            ylabel=self.ylabel,
            title=self._title(held),
            ax=ax,
        )
        return self._scaled(ax, along)

    def quantile_function(self, at: Any, ci_prob: float, ax: Any) -> Axes:
        """Draw the quantile against τ at some inputs."""
        varied, first = self.slicer.read(at), find_input(self.slicer.posterior.design, None)
        if first and not varied:
            if at is not None:
                names = listing(self.slicer.posterior.design.input_columns)
                raise ValueError(f"at= holds none of the model's inputs. Give some of {names}.")
            varied = {first: self.slicer.examples(first, len(COLOURS))}
        held = self.slicer.held(varied)
        bands = self.slicer.bands(varied | held, ci_prob)
        labels = [
            describe_values({v: values[i] for v, values in varied.items()}) or "all rows"
            for i in range(bands.mean.shape[1])
        ]
        return plots.quantile_function(
            bands.mean.T,
            self.slicer.posterior.taus,
            labels=labels,
            bands=(bands.lower.T, bands.upper.T),
            ci_prob=ci_prob,
            ylabel=self.ylabel,
            title=self._title(held),
            ax=ax,
        )

    def surface(self, x: Any, y: Any, tau: Any, at: Any, ax: Any) -> Axes:
        """Draw one curve over two inputs: by default those of a two-input GP."""
        design, taus = self.slicer.posterior.design, self.slicer.posterior.taus
        k = level_to_plot(taus, tau)
        joint = [f for t in design.terms if t.smooth_inputs[1:] for f in t.factors]
        names = [name for f in joint for name in f.expression.columns()] + design.input_columns
        spare = [find_input(design, n) for n in dict.fromkeys(names) if n not in (x, y)]
        numbers = (v for v in spare if v and not v.levels)
        across, up = (next(numbers, None) if n is None else find_input(design, n) for n in (x, y))
        if not across or not up or across == up or across.levels or up.levels:
            raise ValueError("A map needs two different inputs that are numbers. Use fit.plot().")
        grids = [(v, self.slicer.grid(v, _MAP_SIZE)) for v in (up, across)]
        varied = self._mesh(*grids)
        held = self.slicer.held(varied, at)
        bands = self.slicer.bands(varied | held)
        # A new group, or a held input beyond its range, flags every place.
        far = bands.extrapolated & ~bands.extrapolated.all()
        seen = None
        if self.rows:
            observed = {v: self._observed(v, held) for v in (across, up)}
            far |= self._gaps(observed, varied) > _FARTHEST
            seen = across.restore(observed[across]), up.restore(observed[up])
        ax = plots.surface(
            across.restore(grids[1][1]),
            up.restore(grids[0][1]),
            np.where(far, np.nan, bands.mean[k]).reshape(_MAP_SIZE, _MAP_SIZE),
            points=seen,
            centred=self.is_effect,
            xlabel=_name(across),
            ylabel=_name(up),
            zlabel=f"{self.ylabel} at τ = {taus[k]:g}",
            title=self._title(held),
            ax=ax,
        )
        if self.slicer.is_logged(up):
            ax.set_yscale("log")
        return self._scaled(ax, across)

    def effect(
        self, means: np.ndarray, term: Any, x: Any, tau: Any, at: Any, ci_prob: float, ax: Any
    ) -> Axes:
        """Draw one term: curves along `x`, or by default a map if it reads several numbers."""
        posterior = self.slicer.posterior
        if term is None:
            gps = [t.effect_name for t in posterior.design.terms if t.smooth_inputs]
            names = effect_names(posterior.design)
            term = (gps or names[1:] or names)[0]
        slicer = self.slicer.within(effects.effect(posterior, means, term))
        ylabel = f"effect of {term}\non {self.ylabel}"
        painter = replace(self, slicer=slicer, ylabel=ylabel, is_effect=True, tau=tau)
        if x is None and sum(not variable.levels for variable in slicer.ranges) > 1:
            return painter.surface(None, None, tau, at, ax)
        return painter.curves(x, None, at, ci_prob, False, ax)

    def coefficients(self, table: pd.DataFrame, terms: Any, ci_prob: float, ax: Any) -> Axes:
        """Draw chosen coefficients: by default the first few, without the intercept."""
        names, title = table["term"].unique().tolist(), self.caption
        if terms is None:
            terms = names[1 : 1 + len(COLOURS)] or names
            if len(names) - 1 > len(terms):
                title += f"\nthe first {len(terms)} of {len(names) - 1} coefficients"
        terms = [terms] if isinstance(terms, str) else list(terms)
        for term in terms:
            if term not in names:
                raise unknown("coefficient", term, names)
        return plots.coefficients(
            table[table["term"].isin(terms)], ci_prob=ci_prob, title=title, ax=ax
        )

    def _split(self, by: Any, along: Variable | None, at: Any) -> Variable | None:
        """Choose the category that gets a colour for each level: by default a GP's ``by=``."""
        design, given = self.slicer.posterior.design, self.slicer.read(at)
        free = [v for v in self.slicer.ranges if v.levels and v != along and v not in given]
        if by is not None:
            by_name = {variable.factor.name: variable for variable in free}
            if by not in by_name:
                raise unknown("category for by=:", by, by_name)
            return by_name[by]
        shaping = {f for term in design.terms if term.smooth_inputs for f in term.factors}
        suited = [
            v
            for v in sorted(free, key=lambda v: v.factor not in shaping)
            if len(v.levels) <= (len(COLOURS) if v.factor in shaping or self.is_effect else 3)
            and v.factor not in design.groupings
        ]
        return suited[0] if suited else None

    def _gaps(self, observed: Values, grid: Values) -> np.ndarray:
        """Return each grid point's distance from the data, on a map whose sides are 1."""
        data, places = [], []
        for variable, values in observed.items():
            warp = np.log if self.slicer.is_logged(variable) else np.asarray
            side = np.ptp(warp(grid[variable]))
            data.append(warp(values) / side)
            places.append(warp(grid[variable]) / side)
        return KDTree(np.column_stack(data)).query(np.column_stack(places))[0]

    @staticmethod
    def _mesh(*grids: tuple[Variable, np.ndarray]) -> dict[Variable, np.ndarray]:
        mesh = np.meshgrid(*(grid for _, grid in grids), indexing="ij")
        return {v: values.ravel() for (v, _), values in zip(grids, mesh, strict=True)}

    def _matching(self, held: Values) -> np.ndarray:
        """Find the training rows that have the held levels."""
        assert self.rows is not None
        rows = np.ones(len(self.rows.y), dtype=bool)
        for variable, code in held.items():
            if variable.levels and code < len(variable.levels):
                rows &= self.rows.frame[variable.factor] == code
        return rows

    def _observed(self, variable: Variable, held: Values) -> np.ndarray:
        assert self.rows is not None
        return variable.read(self.rows.table)[self._matching(held)]

    def _points(self, along: Variable | None, held: Values) -> tuple[Any, ...] | None:
        if self.rows is None:
            return None
        y = self.rows.y[self._matching(held)]
        if along is None:
            return np.full(len(y), "all rows", dtype=object), y
        return along.restore(self._observed(along, held)), y

    def _title(self, held: Values) -> str:
        return self.caption + (f"\nheld at {describe_values(held)}" if held else "")

    def _scaled(self, ax: Axes, along: Variable | None) -> Axes:
        if along and self.slicer.is_logged(along):
            ax.set_xscale("log")
        return ax


def _name(variable: Variable | None) -> str:
    return variable.factor.name if variable else "no inputs"
