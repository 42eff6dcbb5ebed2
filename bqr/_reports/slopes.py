"""The curves' derivatives: exact for the fitted curves, and central differences for others."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.tables import as_table
from bqr._data.transform import Transform
from bqr._data.variables import Frame, Variable, take
from bqr._posterior import levels
from bqr._posterior.digest import inputs
from bqr._posterior.forecast import Sample
from bqr._posterior.ladder import for_levels
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.response_forecast import ResponseForecast, forecasts
from bqr._posterior.support import Support
from bqr._reports import prediction
from bqr._reports.averages import Averaging, shares_of, subsample, tabulate_average
from bqr._reports.prediction import Curves
from bqr._terms.slopes import differentiate

_FEWEST_STEPS, _STEPS_PER_POINT = 10_000, 30
"""A difference's step is the input's range over the first, or finer for a detailed curve."""


class Slopes(NamedTuple):
    """The slopes of some `curves` in the input `x`, for `per` of its units, which `unit` names.

    `differentiated` is the posterior of the fitted curves' slopes, for one unit and before any
    sorting across τ. Other slopes are central differences, from x − `step` to x + `step`.
    """

    curves: Posterior
    differentiated: Posterior
    x: str
    per: float
    unit: str
    step: float

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        variable: Variable | None,
        ranges: Mapping[Variable, np.ndarray],
        per: Any,
    ) -> "Slopes":
        """Differentiate in an input. `ranges` is as in `Slicer`."""
        if variable is None:
            raise ValueError("The formula has no input, so the curves have no slope. Add one.")
        name, is_time = variable.factor.name, variable.kind != "number"
        design = differentiate(posterior.design, name)
        differentiated = replace(
            posterior.latent,
            design=design,
            centre=0.0,
            noncrossing=False,
            law=None,
            support=Support(),
        )
        size = _read_per(per, is_time)
        unit = "day" if is_time else "unit"
        span = np.ptp(ranges[variable])
        points = max(
            (t.grid_size(span) for t in design.terms if variable.factor in t.factors), default=0
        )
        step = span / max(_FEWEST_STEPS, _STEPS_PER_POINT * points)
        # A count's quantile moves in steps, and its slope is that of the curve through them.
        smooth = replace(posterior, domain=replace(posterior.domain, discrete=False))
        return cls(
            smooth, differentiated, name, size, unit if size == 1 else f"{size:g} {unit}s", step
        )

    def at(
        self,
        frame: Frame,
        numbers: dict[str, np.ndarray],
        ci_prob: float,
        simultaneous: bool,
        quantiles: Any,
        transform: Transform,
    ) -> Curves:
        """Summarise the slopes at some rows. `numbers` has their columns before any transform."""
        posterior, rows = self.curves, len(numbers[self.x])
        probability = prediction.check_probability(ci_prob)
        taus = prediction.find_levels(posterior, quantiles, transform)
        is_transformed = transform.steps or not posterior.domain.is_only_cut
        if is_transformed or (found := posterior.positions(taus)) is None:
            at_levels = self._at_levels(taus)
            figures = levels.from_draws(
                at_levels.curves,
                lambda width: at_levels._differences(frame, numbers, transform, width),
                rows,
                taus,
                probability,
                simultaneous,
            )
            flags = posterior.extrapolated(frame, rows)
        else:
            *fitted, flags = self.differentiated.bands(frame, rows, probability, simultaneous)
            figures = np.array(fitted)
            if posterior.noncrossing:
                # Each level takes the slope of the curve that sorting puts there.
                heights = levels.means(
                    replace(posterior.latent, noncrossing=False), frame, rows, posterior.taus
                )
                figures = np.take_along_axis(figures, heights.argsort(0, kind="stable")[None], 1)
            figures = figures[:, found]
        heights = levels.means(posterior, frame, rows, taus)
        beyond = posterior.support.excludes(taus, heights)
        if posterior.domain.is_only_cut:
            # A curve is flat where it is cut, and its band still reaches the slope that was cut.
            is_cut = np.isin(heights, posterior.domain.bounds)
            figures[0, is_cut] = 0
            figures[2, is_cut] = np.minimum(figures[2, is_cut], 0)
            figures[3, is_cut] = np.maximum(figures[3, is_cut], 0)
        beyond = beyond[:: -1 if transform.falls else 1]
        return Curves._make([transform.levels(taus), *self.per * figures, flags | beyond, beyond])

    def average(
        self,
        frame: Frame,
        numbers: dict[str, np.ndarray],
        shares: np.ndarray,
        ci_prob: float,
        quantiles: Any,
        transform: Transform,
    ) -> pd.DataFrame:
        """Tabulate the mean of the slopes, over rows that have these `shares`."""
        probability = prediction.check_probability(ci_prob)
        taus = prediction.find_levels(self.curves, quantiles, transform)
        at_levels = self._at_levels(taus)
        posterior = at_levels.curves
        differences = partial(at_levels._differences, transform=transform)
        every = differences(frame, numbers, width=len(taus))
        mean = self.per * np.sum(
            [block.quantiles(taus) @ shares[at] for at, block in every], axis=0
        )
        flagged = posterior.extrapolated(frame, len(shares)) @ shares
        chosen, shares = subsample(shares)
        sample = Sample.of(posterior, 2 * DEFAULT_DRAWS)
        frame, numbers = take(frame, chosen), {name: x[chosen] for name, x in numbers.items()}
        blocks = (
            (self.per * shares[part], block.quantiles(taus), block.quantile_draws(taus, sample))
            for part, block in differences(
                frame, numbers, width=len(sample.weights) * len(posterior.taus)
            )
        )
        return tabulate_average(transform.levels(taus), mean, blocks, flagged, probability)

    def averaged_as(self, other: Posterior) -> "Slopes":
        """Return the slopes of the curves that average over the same terms as `other` does."""
        return self._replace(
            curves=replace(self.curves, averaged=other.averaged),
            differentiated=replace(self.differentiated, averaged=other.averaged),
        )

    def _at_levels(self, taus: np.ndarray) -> "Slopes":
        """Return the slopes of curves that have any further levels which these `taus` need."""
        curves = for_levels(self.curves, taus)
        differentiated = replace(
            self.differentiated, taus=curves.taus, covariances=curves.covariances
        )
        return self._replace(curves=curves, differentiated=differentiated)

    def _differences(
        self, frame: Frame, numbers: dict[str, np.ndarray], transform: Transform, width: int
    ) -> Iterator[tuple[slice, "_Difference"]]:
        """Yield blocks of rows with their central differences, for `width` values in each row."""
        x, variables = numbers[self.x], self.curves.design.variables
        moved = [
            f for f, v in variables.items() if self.x in f.expression.columns() and not v.levels
        ]
        steps = np.full(len(x), self.step)
        if any(factor.expression.operation for factor in moved):
            # A logarithm or a root bends sharply near zero.
            steps = np.clip(np.abs(x) / _FEWEST_STEPS, self.step * (x == 0), self.step)
        sides = [
            frame | {f: f.expression.evaluate((numbers | {self.x: at}).__getitem__) for f in moved}
            for at in (x - steps, x + steps)
        ]
        for part, block in forecasts(self.differentiated, frame, len(x), 2 * width):
            low, high = (
                ResponseForecast(self.curves, take(side, part), block.rows) for side in sides
            )
            # Beyond the basis, the draws on the two sides share their remainder. So their
            # difference has only part of a slope's variance, and the rest is drawn separately.
            shared_sd = (high.latent.remainder_sds() - low.latent.remainder_sds()) / (
                2 * steps[part]
            )
            extra_sd = np.sqrt(np.maximum(block.latent.remainder_sds() ** 2 - shared_sd**2, 0))
            if not self.curves.domain.is_only_cut:
                extra_sd *= _link_slopes(low)
            yield part, _Difference(low, high, steps[part], extra_sd, transform)


def _link_slopes(block: ResponseForecast) -> np.ndarray:
    """Return dy/du at the fitted curves, which is zero at a bound."""
    domain, y = block.posterior.domain, block.quantiles(block.posterior.taus)
    with np.errstate(divide="ignore"):
        return np.where(np.isin(y, domain.bounds), 0, np.exp(-domain.link.log_derivative(y)))


class _Difference(NamedTuple):
    """A block of rows at x − step and at x + step, which gives slopes as a forecast gives heights.

    `extra_sd` is the sd of the part of each τ's slope that the difference of two draws lacks.
    """

    low: ResponseForecast
    high: ResponseForecast
    steps: np.ndarray
    extra_sd: np.ndarray
    transform: Transform

    def quantiles(self, taus: np.ndarray) -> np.ndarray:
        low, high = (
            self.transform.quantiles(side.quantiles(taus)) for side in (self.low, self.high)
        )
        return (high - low) / (2 * self.steps)

    def quantile_draws(self, taus: np.ndarray, sample: Sample, rng: Any = None) -> np.ndarray:
        nearest = np.abs(taus[:, None] - self.low.posterior.taus).argmin(axis=1)
        rise = (self.steps * self.extra_sd[nearest])[..., None] * np.roll(sample.remainders[0], 1)
        low = self.transform.quantiles(self.low.quantile_draws(taus, sample) - rise)
        high = self.transform.quantiles(self.high.quantile_draws(taus, sample) + rise)
        return (high - low) / (2 * self.steps[:, None])


def derivative(
    slopes: Slopes,
    new: Any,
    ci_prob: float,
    simultaneous: bool,
    quantiles: Any,
    transform: Transform,
    averaging: Averaging | None = None,
) -> pd.DataFrame:
    """Tabulate the slopes, or their average. A row that lacks the input has no slope in it."""
    table, design = as_table(new), slopes.curves.design
    read, frame, complete = prediction.read(
        replace(slopes.curves, design=slopes.differentiated.design), table
    )
    slopes = slopes.averaged_as(read)
    numbers = {v.factor.name: v.read(table)[complete] for v in inputs(design) if not v.levels}
    moved = [f.expression.columns() for f in design.variables if slopes.x in f.expression.columns()]
    has_input = np.isfinite(np.sum([numbers[name] for names in moved for name in names], axis=0))
    frame, numbers = take(frame, has_input), {name: x[has_input] for name, x in numbers.items()}
    complete[complete] = has_input
    if averaging:
        shares = shares_of(averaging.weights(table)[complete])
        result = slopes.average(frame, numbers, shares, ci_prob, quantiles, transform)
    else:
        found = slopes.at(frame, numbers, ci_prob, simultaneous, quantiles, transform)
        result = prediction.tabulate(slopes.curves, table, found.restored(complete))
    result.attrs["per"] = slopes.unit
    return result


def _read_per(per: Any, is_time: bool) -> float:
    size = per
    if is_time and not isinstance(per, Real):
        try:
            size = pd.Timedelta(per) / pd.Timedelta(days=1)
        except ValueError:
            size = None
    if not isinstance(size, Real) or not 0 < float(size) < np.inf:
        raise ValueError(
            f"per= must be a positive number or, for a time, a span such as '365.25D'; got {per!r}."
        )
    return float(size)
