"""From a fit to the arrays and tables that `bqr.plots` draws."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.spatial import KDTree

from bqr import plots
from bqr._data.expressions import Factor
from bqr._data.rows import Rows
from bqr._data.variables import Variable
from bqr._errors import listing, unknown
from bqr._posterior.posterior import Posterior
from bqr._reports import differences, effects
from bqr._reports.findings import at_levels
from bqr._reports.nesting import Held, is_nested, own_values
from bqr._reports.prediction import Curves, level_to_plot, require_law
from bqr._reports.slices import Slicer, Values, as_columns, describe_values, find_input
from bqr._reports.slopes import Slopes
from bqr._reports.units import Units, log_axis, response_label, response_units, term_units
from bqr._terms.effects import effect_names, per_unit
from bqr.plots._curves import check_levels_of_by
from bqr.plots._distribution import ReturnLevels, return_levels
from bqr.plots._panels import are_several
from bqr.plots._style import COLOURS, GREY, plain
from bqr.plots._terms import against_levels

_MAP_SIZE = 80
_MAP_SIZE_WITH_MASSES = 32
"""Beside a mass, every place on a map needs draws of the whole distribution."""
_FARTHEST = 0.15
_RECORDS = 10


@dataclass(frozen=True)
class Painter:
    """Draws some curves: a fit's own, or one term's effect. `caption` starts every title.

    `is_sample` says that `rows` are only some of the training rows.
    `tau` keeps a plot of curves to one level. `ylabel` names what is drawn, and `units` are those
    in which its axis is ticked, if they differ.
    """

    slicer: Slicer
    rows: Rows | None
    caption: str
    ylabel: str
    is_sample: bool = False
    is_effect: bool = False
    tau: float | None = None
    units: Units | None = None

    @classmethod
    def of(cls, slicer: Slicer, rows: Rows | None, caption: str, *, is_sample: bool) -> "Painter":
        """Make the painter of a fit's own curves."""
        design, undone = slicer.posterior.design, slicer.transform
        units = None if undone.steps else response_units(design, rows)
        return cls(slicer, rows, caption, response_label(design, undone), is_sample, units=units)

    def of_terms(self, additive: Posterior) -> "Painter":
        """Make the painter of the `additive` curves' effects and coefficients."""
        domain, label, caption = self.slicer.posterior.domain, self.ylabel, self.caption
        units = term_units(domain, label, self.units)
        if not domain.hides_link:
            caption += f"\namong the rows where {label} is not at a bound" * any(domain.masses)
            label = domain.link.describe(label)
        slicer = replace(self.slicer, posterior=additive)
        return replace(self, slicer=slicer, ylabel=label, caption=caption, units=units)

    def curves(
        self,
        x: Any,
        by: Any,
        at: Any,
        ci_prob: float | None,
        whole: bool,
        ax: Any,
        panels: bool = False,
    ) -> Axes:
        """Draw the curves along one input. `whole` asks for simultaneous bands."""
        along = find_input(self.slicer.posterior.design, x)
        split = self._split(by, along, at, panels or are_several(ax))
        if whole and ci_prob is None:
            raise ValueError(
                "simultaneous=True asks for bands, and ci_prob=None for none. Leave out one of "
                "them."
            )
        if split:
            check_levels_of_by(len(split.levels), panels or are_several(ax))
        varied = self._mesh(*((v, self.slicer.grid(v)) for v in (along, split) if v))
        held = self._held(varied, at)
        bands = self.slicer.bands(
            varied | held.beside(varied), 0.95 if ci_prob is None else ci_prob, whole
        )
        taus = bands.taus
        rows = np.tile(np.arange(bands.mean.shape[1]), len(taus))
        table = pd.DataFrame({n: getattr(bands, n).ravel() for n in ("mean", "lower", "upper")})
        table["tau"] = np.repeat(taus, bands.mean.shape[1])
        table["extrapolated"] = bands.beyond.ravel()
        table["x"] = along.restore(varied[along][rows]) if along else "all rows"
        has_points = not (self.is_effect or self.slicer.slopes)
        points = self._points(along, held) if has_points else None
        rug = None if has_points else self._rug(along, held)
        if split:
            names = np.array([f"{split.factor.name} = {k}" for k in split.levels], dtype=object)
            table["level"] = names[varied[split][rows]]
            points = points and (*points, names[self._observed(split, held)])
            rug = rug and (*rug, names[self._observed(split, held)])
        if self.tau is not None:
            table = table[table["tau"] == taus[level_to_plot(taus, self.tau)]]
        first = plots.curves(
            table,
            "x",
            by="level" if split else None,
            points=points,
            rug=rug,
            ci_prob=ci_prob,
            xlabel=_name(along),
            ylabel=self._y_name,
            title=self._title(held, points or rug) + "\nsimultaneous bands" * whole,
            panels=panels,
            ax=ax,
        )
        for panel in _drawn_on(first, ax):
            self._scaled(panel, along)
            self._ticked(panel)
            if not has_points:
                _mark_zero(panel)
        return first

    def fan(self, x: Any, at: Any, regions: Any, ax: Any) -> Axes:
        """Draw the regions between the curves along one input."""
        along = find_input(self.slicer.posterior.design, x)
        varied = {along: self.slicer.grid(along)} if along else {}
        held = self._held(varied, at)
        bands = self.slicer.bands(varied | held.beside(varied))
        points = self._points(along, held)
        ax = plots.fan_chart(
            along.restore(varied[along]) if along else ["all rows"],
            bands.mean.T,
            bands.taus,
            regions=regions,
            points=points,
            xlabel=_name(along),
            ylabel=self._y_name,
            title=self._title(held, points) + _beyond_note(bands),
            ax=ax,
        )
        return self._ticked(self._scaled(ax, along))

    def quantile_function(self, at: Any, ci_prob: float, ax: Any) -> Axes:
        """Draw the quantile against τ at some inputs."""
        varied = self._examples(at)
        held = self._held(varied, None)
        bands = self.slicer.bands(varied | held.beside(varied), ci_prob)
        ax = plots.quantile_function(
            bands.mean.T,
            bands.taus,
            labels=_labels(varied),
            bands=(bands.lower.T, bands.upper.T),
            ci_prob=ci_prob,
            ylabel=self._y_name,
            title=self._title(held) + _beyond_note(bands),
            ax=ax,
        )
        return self._ticked(ax)

    def return_levels(self, at: Any, per_year: Any, tail: str, ci_prob: float, ax: Any) -> Axes:
        """Draw the quantile that one row in so many exceeds, out to ten times the record."""
        posterior, varied = self.slicer.posterior, self._examples(at)
        require_law(posterior, "A return level")
        if tail not in ("upper", "lower"):
            raise unknown("tail", tail, ["upper", "lower"])
        if per_year is not None and not (
            isinstance(per_year, Real) and 0 < float(per_year) < np.inf
        ):
            raise ValueError(f"per_year must be a positive number of rows; got {per_year!r}.")
        if len(labels := _labels(varied)) > len(COLOURS):
            raise ValueError(
                f"at= has {len(labels)} rows, and the limit is {len(COLOURS)}. Choose a few."
            )
        longest = max(_RECORDS / posterior.support.least_tail, 1000)
        periods, held = np.geomspace(2, longest, 60), self._held(varied, None)
        levels = 1 - 1 / periods if tail == "upper" else 1 / periods
        bands = replace(self.slicer, quantiles=levels).bands(varied | held.beside(varied), ci_prob)
        fields = [
            f[:: 1 if tail == "upper" else -1].T
            for f in (bands.mean, bands.lower, bands.upper, bands.beyond)
        ]
        curves = dict(zip(labels, map(ReturnLevels, *fields), strict=True))
        points, rate = None, float(per_year or 1)
        # Rows with inputs are not one sample of the curve that is drawn.
        if self.rows and not self.slicer.ranges:
            seen, y = _record(self._responses(), self.rows.counts, tail)
            points = seen / rate, y
        xlabel = f"return period ({'rows' if per_year is None else 'years'})"
        texts = xlabel, f"{tail} return level of {self._y_name}", self._title(held, points)
        return self._ticked(return_levels(periods / rate, curves, points, ci_prob, texts, ax))

    def surface(self, x: Any, y: Any, tau: Any, at: Any, ax: Any) -> Axes:
        """Draw one curve over two inputs: by default those of a two-input GP."""
        design = self.slicer.posterior.design
        taus = self.slicer.transform.levels(self.slicer.posterior.taus)
        k = level_to_plot(taus, tau)
        joint = [f for t in design.terms if t.smooth_inputs[1:] for f in t.factors]
        names = [name for f in joint for name in f.expression.columns()] + design.input_columns
        spare = [find_input(design, n) for n in dict.fromkeys(names) if n not in (x, y)]
        numbers = (v for v in spare if v and not v.levels)
        across, up = (next(numbers, None) if n is None else find_input(design, n) for n in (x, y))
        if not across or not up or across == up or across.levels or up.levels:
            raise ValueError("A map needs two different inputs that are numbers. Use fit.plot().")
        size = _MAP_SIZE_WITH_MASSES if any(self.slicer.posterior.domain.masses) else _MAP_SIZE
        grids = [(v, self.slicer.grid(v, size)) for v in (up, across)]
        varied = self._mesh(*grids)
        held = self._held(varied, at)
        bands = self.slicer.bands(varied | held.beside(varied))
        # A new group, or a held input beyond its range, flags every place.
        far = bands.extrapolated[k] & ~bands.extrapolated[k].all() | np.isnan(bands.mean[k])
        seen = None
        if self.rows:
            observed = {v: self._observed(v, held) for v in (across, up)}
            has_both = ~np.isnan(list(observed.values())).any(axis=0)
            observed = {v: values[has_both] for v, values in observed.items()}
            far |= self._gaps(observed, varied) > _FARTHEST
            seen = across.restore(observed[across]), up.restore(observed[up])
        ax = plots.surface(
            across.restore(grids[1][1]),
            up.restore(grids[0][1]),
            np.where(far, np.nan, bands.mean[k]).reshape(size, size),
            points=seen,
            centred=self.is_effect,
            xlabel=_name(across),
            ylabel=_name(up),
            zlabel=f"{self._y_name} at τ = {taus[k]:g}",
            title=self._title(held, seen) + _beyond_note(bands, [k]),
            ax=ax,
        )
        if self.slicer.is_logged(up):
            log_axis(ax.yaxis)
        if self.units:
            self.units.mark(ax.figure.axes[-1].yaxis)  # The colour bar's.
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
        part = effects.effect(posterior, means, term)
        design, factor, per = per_unit(part.design)
        slicer = self.slicer.within(replace(part, design=design, scale=part.scale * factor))
        # The intercept is a value of y, and any other effect is a difference.
        units = self.units
        if units and term != effect_names(posterior.design)[0]:
            units = units.of_differences()
        name = units.name if units else self.ylabel
        ylabel = f"{f'coefficient of {per}' if per else f'effect of {term}'}\non {name}"
        painter = replace(self, slicer=slicer, ylabel=ylabel, is_effect=True, tau=tau, units=units)
        if x is None and sum(not variable.levels for variable in slicer.ranges) > 1:
            return painter.surface(None, None, tau, at, ax)
        return painter.curves(x, None, at, ci_prob, False, ax)

    def derivative(
        self, slopes: Slopes, by: Any, at: Any, ci_prob: float, whole: bool, ax: Any, panels: bool
    ) -> Axes:
        """Draw the slopes along their own input."""
        ylabel = f"change in {self.ylabel}\nper {slopes.unit} of {slopes.x}"
        slicer = replace(self.slicer, slopes=slopes)
        painter = replace(self, slicer=slicer, ylabel=ylabel, units=None)
        return painter.curves(slopes.x, by, at, ci_prob, whole, ax, panels)

    def contrast(self, a: Any, b: Any, x: Any, at: Any, ci_prob: float, ax: Any) -> Axes:
        """Draw the quantiles at `a` less those at `b`, along an input or else against τ."""
        slicer = self.slicer
        along, grid, sides = self._compared(a, b, x)
        held = slicer.held(grid | sides[0], at)
        first, second = (as_columns(held | grid | side) for side in sides)
        table = differences.contrast(
            slicer.posterior, first, second, ci_prob, slicer.quantiles, slicer.transform
        )
        # A new group flags every row, though it is the same on both sides.
        table["extrapolated"] &= not any(v.levels and k == len(v.levels) for v, k in held.items())
        units = self.units and self.units.of_differences()
        name = (" over " if units else " minus ").join(f"({describe_values(s)})" for s in sides)
        title = self._title(Held(held, {}))
        if along:
            table["x"] = table[f"{along.factor.name}_a"]
            labels: dict[str, Any] = {"xlabel": _name(along), "title": f"{title}\n{name}"}
            rugs = [self._rug(along, Held(held | side, {})) for side in sides]
            rug = (pd.concat([pd.Series(x[0]) for x in rugs if x]).unique(),) if rugs[0] else None
            ax = plots.curves(table, "x", rug=rug, ci_prob=ci_prob, ax=ax, **labels)
        else:
            far = table["tau"][table["extrapolated"]].to_numpy()
            title += f"\nbeyond the data at {at_levels(far)}" if far.size else ""
            ax = against_levels(table, ci_prob, f"{title}\n{name}", ax)
        if units:
            ax.set_ylabel(plain(f"ratio of {units.name}"))
            units.mark(ax.yaxis)
        else:
            ax.set_ylabel(plain(f"difference in {self.ylabel}"))
        ax.axhline(0, color=GREY, linewidth=0.8)
        return self._scaled(ax, along)

    def coefficients(
        self, table: pd.DataFrame, terms: Any, ci_prob: float, panels: bool | None, ax: Any
    ) -> Axes:
        """Draw chosen coefficients, in their order: by default all but the intercept."""
        names = table["term"].unique().tolist()
        if terms is None:
            terms = names[1:] or names
        terms = [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
        for term in terms:
            if term not in names:
                raise unknown("coefficient", term, names)
        chosen = table.set_index("term").loc[terms].reset_index()
        first = plots.coefficients(
            chosen, ci_prob=ci_prob, title=self.caption, panels=panels, ax=ax
        )
        for panel in _drawn_on(first, ax):
            if panel.get_ylabel():
                panel.set_ylabel(plain(f"coefficient for {self.ylabel}"))
        return first

    def _compared(
        self, a: Any, b: Any, x: Any
    ) -> tuple[Variable | None, dict[Variable, Any], list[dict[Variable, Any]]]:
        """Return a contrast's axis, the values along it, and one value of each compared input."""
        slicer, design = self.slicer, self.slicer.posterior.design
        along = None if x is None else find_input(design, x)
        given = [slicer.read(a), slicer.read(b)]
        free = [v for v in slicer.ranges if v != along and v.factor not in design.groupings]
        if a is None and b is None and free:
            v = min(free, key=lambda v: len(v.levels) < 2)
            values = slicer.examples(v, 2)
            given = [{v: values[-1:]}, {v: values[:1]}]
        if not given[0] or given[0].keys() != given[1].keys():
            raise ValueError(
                f"a and b must give values of the same inputs, such as {{'sex': 'f'}} and "
                f"{{'sex': 'm'}}. The model's inputs are: "
                f"{listing(design.input_columns) or 'none'}."
            )
        grid = {v: k for v, k in given[0].items() if any(np.ptp(side[v]) for side in given)}
        sides = [{v: k[0] for v, k in side.items() if v not in grid} for side in given]
        if grid:
            v = next(iter(grid))
            is_shared = np.array_equal(given[0][v], given[1][v])
            if len(grid) > 1 or along not in (None, v) or not is_shared or not sides[0]:
                raise ValueError(
                    "Only the input along the axis may vary in a and b, and it must be alike in "
                    "both. Give one value of each input to compare, or tabulate with fit.contrast."
                )
            return v, grid, sides
        if along in sides[0]:
            raise ValueError(f"a and b hold {x!r}, so it cannot vary. Choose another x.")
        smooth = [f.expression.columns()[0] for t in design.terms for f in t.smooth_inputs]
        inputs = (find_input(design, name) for name in smooth)
        along = along or next((each for each in inputs if each not in sides[0]), None)
        return along, {along: slicer.grid(along)} if along else {}, sides

    def _examples(self, at: Any) -> dict[Variable, np.ndarray]:
        """Read a few rows of inputs: by default three values of the first."""
        varied, first = self.slicer.read(at), find_input(self.slicer.posterior.design, None)
        if first and not varied:
            if at is not None:
                names = listing(self.slicer.posterior.design.input_columns)
                raise ValueError(f"at= holds none of the model's inputs. Give some of {names}.")
            return {first: self.slicer.examples(first, len(COLOURS))}
        return varied

    def _split(self, by: Any, along: Variable | None, at: Any, panels: bool) -> Variable | None:
        """Choose the category whose levels get colours or panels: by default a GP's ``by=``."""
        design, given = self.slicer.posterior.design, self.slicer.read(at)
        free = [v for v in self.slicer.ranges if v.levels and v != along and v not in given]
        if by is not None:
            by_name = {variable.factor.name: variable for variable in free}
            if by not in by_name:
                raise unknown("category for by=:", by, by_name)
            return by_name[by]
        if self.slicer.slopes and along and not panels and self._adds_up:
            # A category that only shifts the curves leaves their slopes alike.
            terms = (t for t in design.terms if any(_reads(f, along) for f in t.factors))
            interacting = {f for term in terms for f in term.factors}
            free = [v for v in free if v.factor in interacting]
        shaping = {f for term in design.terms if term.smooth_inputs for f in term.factors}
        suited = [
            v
            for v in sorted(free, key=lambda v: v.factor not in shaping)
            if (
                panels
                or len(v.levels) <= (len(COLOURS) if v.factor in shaping or self.is_effect else 3)
            )
            and v.factor not in design.groupings
            and not (self.rows and any(g.levels and is_nested(self.rows, g, v) for g in given))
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

    def _held(self, varied: Values, at: Any) -> Held:
        """Hold the inputs that do not vary, at values that the drawn levels really have."""
        fixed, given = self.slicer.held(varied, at), self.slicer.read(at)
        nested = {}
        for category in (v for v in (*varied, *given) if v.levels and self.rows):
            assert self.rows is not None
            for other in [v for v in fixed if v not in given and v.factor != category.factor]:
                if (own := own_values(self.rows, category, other, fixed[other])) is None:
                    continue
                if category in given:
                    fixed[other] = own.take(fixed[category], mode="clip")
                else:
                    nested[other] = category, own
                    del fixed[other]
        # Few rows, or none, have the commonest level of every category of a whole table.
        is_automatic = bool(self.slicer.posterior.design.auto_terms)
        unmatched = {v for v in (*fixed, *nested) if is_automatic and v not in given}
        return Held(fixed, nested, frozenset(unmatched))

    def _matching(self, held: Held) -> np.ndarray:
        """Find the training rows that have the held levels."""
        assert self.rows is not None
        rows = np.ones(len(self.rows.y), dtype=bool)
        codes = {v: self.rows.frame[v.factor] for v in self.slicer.ranges if v.levels}
        for variable, code in held.beside(codes).items():
            if variable.levels and variable not in held.unmatched:
                rows &= (codes[variable] == code) | (code >= len(variable.levels))
        return rows

    def _observed(self, variable: Variable, held: Held) -> np.ndarray:
        assert self.rows is not None
        return variable.read(self.rows.table)[self._matching(held)]

    def _responses(self) -> np.ndarray:
        """Return y on the scale that is drawn. If any is censored, each has its two ends."""
        assert self.rows is not None
        transform = self.slicer.transform
        if self.rows.ends is None:
            return transform.undo(self.rows.y)
        # An open end stays open, though the column has a least value.
        ends, sign = self.rows.ends.T, -1 if transform.falls else 1
        return np.where(np.isinf(ends), sign * ends, transform.undo(ends))[:, ::sign]

    def _points(self, along: Variable | None, held: Held) -> tuple[Any, ...] | None:
        if self.rows is None:
            return None
        y = self._responses()[self._matching(held)]
        if along is None:
            return np.full(len(y), "all rows", dtype=object), y
        return along.restore(self._observed(along, held)), y

    def _rug(self, along: Variable | None, held: Held) -> tuple[Any, ...] | None:
        if self.rows is None or along is None or along.levels:
            return None
        return (along.restore(self._observed(along, held)),)

    @property
    def _adds_up(self) -> bool:
        return self.slicer.posterior.domain.is_only_cut and not self.slicer.transform.steps

    @property
    def _y_name(self) -> str:
        return self.units.name if self.units and not self.is_effect else self.ylabel

    def _ticked(self, ax: Axes) -> Axes:
        """Tick the y axis in the data's units, and at whole numbers for a count."""
        if self.units:
            self.units.mark(ax.yaxis)
        elif self.slicer.posterior.domain.discrete and not self.slicer.slopes:
            ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        return ax

    def _title(self, held: Held, points: Any = None) -> str:
        sample = "\nthe data shown are a sample of the rows" * bool(points and self.is_sample)
        return self.caption + held.describe() + sample

    def _scaled(self, ax: Axes, along: Variable | None) -> Axes:
        if along and self.slicer.is_logged(along):
            log_axis(ax.xaxis)
        return ax


def _record(y: np.ndarray, counts: np.ndarray, tail: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the return periods that the rows show, with the levels' two ends as columns.

    Whatever the censoring, the k-th largest y lies between the k-th largest low end and the k-th
    largest high end.
    """
    sign, ends = -1 if tail == "upper" else 1, y.reshape(len(y), -1).T[[0, -1]]
    orders = np.argsort(sign * ends)
    passed = np.cumsum(counts[orders], axis=1)
    ranks = passed[0] - counts[orders[0]] / 2
    ranks = ranks[2 * ranks <= counts.sum()]
    ranks = np.union1d(ranks[:500], ranks[:: 1 + len(ranks) // 500])
    places = np.array([np.searchsorted(own, ranks) for own in passed])
    levels = np.take_along_axis(ends, np.take_along_axis(orders, places, 1), 1)
    return counts.sum() / ranks, levels.T


def _drawn_on(first: Axes, given: Any) -> list[Axes]:
    """Find all the axes of a plot, from the one that it returned and its ``ax=``."""
    return first.figure.axes if given is None else [a for a in np.ravel(given) if a.has_data()]


def _mark_zero(ax: Axes) -> None:
    if np.prod(ax.get_ylim()) < 0:
        ax.axhline(0, color=GREY, linewidth=0.8)


def _labels(varied: Values) -> list[str]:
    """Name each row, telling apart those that read alike."""
    rows = zip(*varied.values(), strict=True)
    names = [describe_values(dict(zip(varied, row, strict=True))) for row in rows]
    return [f"{n} (row {i})" if n in names[:i] else n for i, n in enumerate(names)] or ["all rows"]


def _beyond_note(bands: Curves, shown: Any = slice(None)) -> str:
    """Name the levels that are beyond the data, for a plot that cannot draw them differently."""
    taus = bands.taus[shown][bands.beyond[shown].any(axis=1)]
    return f"\nbeyond the data at {at_levels(taus)}" if taus.size else ""


def _reads(factor: Factor, variable: Variable) -> bool:
    return variable.factor.name in factor.expression.columns()


def _name(variable: Variable | None) -> str:
    return variable.factor.name if variable else "no inputs"
