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
from bqr._reports.averages import Averaging, representatives, shares_of, tabulate_average
from bqr._reports.prediction import Curves
from bqr._terms.slopes import differentiate

_FEWEST_STEPS, _STEPS_PER_POINT = 10_000, 30
"""A difference spans this share of an input's range, or less where the curve has finer detail."""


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
        """Differentiate in an input. `ranges` are those of the `Digest`."""
        if variable is None:
            raise ValueError("The formula has no input, so the curves have no slope. Add one.")
        name, is_time = variable.factor.name, variable.kind != "number"
        design = differentiate(posterior.design, name)
        own = replace(
            posterior.latent,
            design=design,
            centre=0.0,
            noncrossing=False,
            law=None,
            support=Support(),
        )
        size, unit, span = (
            _read_per(per, is_time),
            "day" if is_time else "unit",
            np.ptp(ranges[variable]),
        )
        points = max(t.grid_size(span) * (variable.factor in t.factors) for t in design.terms)
        step = span / max(_FEWEST_STEPS, _STEPS_PER_POINT * points)
        # A count's quantile moves in steps, and its slope is that of the curve through them.
        posterior = replace(posterior, domain=replace(posterior.domain, discrete=False))
        return cls(posterior, own, name, size, unit if size == 1 else f"{size:g} {unit}s", step)

    def at(
        self,
        frame: Frame,
        numbers: dict[str, np.ndarray],
        ci_prob: float,
        simultaneous: bool,
        quantiles: Any,
        transform: Transform,
    ) -> Curves:
        """Summarise the slopes, at rows that have these raw `numbers`."""
        posterior, rows = self.curves, len(numbers[self.x])
        probability = prediction.check_probability(ci_prob)
        taus = prediction.find_levels(posterior, quantiles, transform)
        is_mapped = transform.steps or not posterior.domain.is_only_cut
        if is_mapped or (found := posterior.positions(taus)) is None:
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
            figures[2:, is_cut] = (
                np.minimum(figures[2, is_cut], 0),
                np.maximum(figures[3, is_cut], 0),
            )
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
        posterior, differences = (
            at_levels.curves,
            partial(at_levels._differences, transform=transform),
        )
        every = differences(frame, numbers, width=len(taus))
        mean = self.per * np.sum([own.quantiles(taus) @ shares[at] for at, own in every], axis=0)
        flagged = posterior.extrapolated(frame, len(shares)) @ shares
        (chosen, shares), sample = representatives(shares), Sample.of(posterior, 2 * DEFAULT_DRAWS)
        frame, numbers = take(frame, chosen), {name: x[chosen] for name, x in numbers.items()}
        blocks = (
            (self.per * shares[part], own.quantiles(taus), own.quantile_draws(taus, sample))
            for part, own in differences(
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
        """Add the curves that these levels need."""
        curves = for_levels(self.curves, taus)
        differentiated = replace(
            self.differentiated, taus=curves.taus, covariances=curves.covariances
        )
        return self._replace(curves=curves, differentiated=differentiated)

    def _differences(
        self, frame: Frame, numbers: dict[str, np.ndarray], transform: Transform, width: int
    ) -> Iterator[tuple[slice, "_Difference"]]:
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
        for part, own in forecasts(self.differentiated, frame, len(x), 2 * width):
            low, high = (
                ResponseForecast(self.curves, take(side, part), own.rows) for side in sides
            )
            # A difference holds only the part of a slope's remainder that moves with the height's.
            held = (high.latent.remainder_sds() - low.latent.remainder_sds()) / (2 * steps[part])
            rest = np.sqrt(np.maximum(own.latent.remainder_sds() ** 2 - held**2, 0))
            if not self.curves.domain.is_only_cut:
                rest *= _link_slopes(low)
            yield part, _Difference(low, high, steps[part], rest, transform)


def _link_slopes(block: ResponseForecast) -> np.ndarray:
    """Return dy/du at the fitted curves, which is zero at a bound."""
    domain, y = block.posterior.domain, block.quantiles(block.posterior.taus)
    with np.errstate(divide="ignore"):
        return np.where(np.isin(y, domain.bounds), 0, np.exp(-domain.link.log_derivative(y)))


class _Difference(NamedTuple):
    """A block of rows at x ∓ step. `rest` is the sd of each τ's slope that their draws lack."""

    low: ResponseForecast
    high: ResponseForecast
    steps: np.ndarray
    rest: np.ndarray
    transform: Transform

    def quantiles(self, taus: np.ndarray) -> np.ndarray:
        low, high = (
            self.transform.quantiles(side.quantiles(taus)) for side in (self.low, self.high)
        )
        return (high - low) / (2 * self.steps)

    def quantile_draws(self, taus: np.ndarray, sample: Sample, rng: Any = None) -> np.ndarray:
        nearest = np.abs(taus[:, None] - self.low.posterior.taus).argmin(axis=1)
        rise = (self.steps * self.rest[nearest])[..., None] * np.roll(sample.remainders[0], 1)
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
