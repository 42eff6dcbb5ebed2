"""Reading from the rows what y can be, where the user has not said: its grid, bounds and link."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bqr._data.domain import LOWER, UPPER, Domain
from bqr._data.link import Link
from bqr._data.rows import Rows
from bqr._data.source import RowSource
from bqr._errors import unknown
from bqr._stages.trial_fit import TrialFit
from bqr._terms.design import Design

LINKS = ("identity", "log", "logit", "auto")
_SEVERAL = 5
"""So many rows, seen at a value or expected beyond it, are more than chance."""
_EXCESS, _NEIGHBOURS = 3, 5
"""A mass has so many times the rows that the values next to it would explain."""
_NEAR_ZERO, _SHORT_SCALE = 3, 12
_FEWEST_INNER_ROWS, _FEWEST_INNER_VALUES = 10, 3
_TRIAL_ROWS = 750
_OPEN = (-np.inf, np.inf)


class Asked(NamedTuple):
    """The arguments of `Model` that say what y can be. None stands for "auto"."""

    bounds: tuple[float, float] | None
    discrete: bool | None
    link: str

    @classmethod
    def checked(cls, bounds: Any, discrete: Any, link: Any) -> "Asked":
        """Check the arguments."""
        if not isinstance(link, str) or link not in LINKS:
            raise unknown("link", link, LINKS)
        if not (_is_auto(discrete) or isinstance(discrete, bool | np.bool_)):
            raise TypeError(f"discrete must be True, False or 'auto'; got {discrete!r}.")
        discrete = None if _is_auto(discrete) else bool(discrete)
        if _is_auto(bounds):
            return cls(None, discrete, link)
        pair = tuple(bounds) if isinstance(bounds, tuple | list | np.ndarray) else ()
        if (
            len(pair) != 2
            or not all(isinstance(end, Real) for end in pair)
            or not pair[0] < pair[1]
        ):
            raise ValueError(
                f"bounds must be 'auto' or a pair that rises, such as (0, 1) or (0, np.inf); got "
                f"{bounds!r}."
            )
        return cls((float(pair[0]), float(pair[1])), discrete, link)

    def refuse_in_the_papers_model(self, design: Design) -> None:
        """Refuse all but a continuous y with no bounds."""
        asked = {
            "bounds=": self.bounds not in (None, _OPEN),
            "discrete=True": self.discrete,
            "link=": self.link != "identity",
            "offset()": design.formula.offsets,
        }
        for name in (name for name, is_asked in asked.items() if is_asked):
            raise ValueError(
                f"calibrate=False is the paper's model, which cannot take {name}. Leave out "
                f"either calibrate=False or {name}."
            )


class Extremes(NamedTuple):
    """The least and the greatest y, and one that is not whole, each with its row's label.

    If all are whole, `step` is their greatest common divisor.
    """

    least: tuple[float, Any]
    greatest: tuple[float, Any]
    fraction: tuple[float, Any] | None
    step: int

    @classmethod
    def of(cls, rows: Rows) -> "Extremes":
        """Summarise a block. A censored row counts by the end that it must reach."""
        (low, high), labels = rows.intervals, rows.table.index
        first, last = int(high.argmin()), int(low.argmax())
        (odd,) = np.nonzero((low == high) & (low != np.floor(low)))
        fraction = (float(low[odd[0]]), labels[odd[0]]) if odd.size else None
        step = (
            1
            if fraction
            else int(np.gcd.reduce(np.clip(low[low == high], -1e15, 1e15).astype(int)))
        )
        least, greatest = (float(high[first]), labels[first]), (float(low[last]), labels[last])
        return cls(least, greatest, fraction, step)

    def merge(self, other: "Extremes") -> "Extremes":
        """Summarise two blocks."""
        return Extremes(
            min(self.least, other.least, key=lambda pair: pair[0]),
            max(self.greatest, other.greatest, key=lambda pair: pair[0]),
            self.fraction or other.fraction,
            math.gcd(self.step, other.step),
        )


def read_domain(asked: Asked, design: Design, source: RowSource, keeps_scale: bool) -> Domain:
    """Return the domain of y. With `keeps_scale`, no link is chosen that the user did not ask for.

    A long table is read from its sample. If that finds anything, one pass checks all the rows.
    """
    reader = _Reader(asked, design, source, keeps_scale, Extremes.of(source.rows))
    domain = reader.domain()
    if source.at_hand.is_whole or (domain.is_plain and asked.discrete is not True):
        return domain
    extremes = source.blocks.total(Extremes.of, Extremes.merge)
    is_inside = (
        domain.bounds[LOWER] <= extremes.least[0] <= extremes.greatest[0] <= domain.bounds[1]
    )
    reaches_link = np.isinf(domain.link(np.array([extremes.least[0], extremes.greatest[0]]))).any()
    is_off_grid = domain.discrete and (extremes.fraction or extremes.step != domain.step)
    if is_inside and not reaches_link and not is_off_grid:
        return domain
    return replace(reader, extremes=extremes).domain()


@dataclass(frozen=True)
class _Reader:
    asked: Asked
    design: Design
    source: RowSource
    keeps_scale: bool
    extremes: Extremes

    def domain(self) -> Domain:
        discrete, link = self._is_discrete(), self._link_name
        bounds = self._bounds(discrete)
        masses = self._has_mass(LOWER, bounds, discrete), self._has_mass(UPPER, bounds, discrete)
        offsets = self.design.formula.offsets
        domain = Domain(
            bounds, discrete, masses, link, offsets=offsets, step=self._step if discrete else 1.0
        )
        if offsets and domain.hides_link:
            raise ValueError(
                f"An offset cannot be added to {self._name!r} itself, since it is a count or has "
                f"many rows at a bound. Pass link='log', and write offset(log(exposure))."
            )
        domain = replace(domain, link=self._link(domain))
        low, high = max(bounds[LOWER], domain.link.low), min(bounds[UPPER], domain.link.high)
        domain = replace(domain, bounds=(low, high))
        return replace(domain, limits=(self._limit(LOWER, domain), self._limit(UPPER, domain)))

    @property
    def _name(self) -> str:
        return self.design.response.factor.name

    @property
    def _range(self) -> tuple[float, float]:
        return self.extremes.least[0], self.extremes.greatest[0]

    @property
    def _step(self) -> float:
        return float(self.extremes.step or 1)

    @property
    def _link_name(self) -> str:
        """An offset is on the link's scale, so it settles a link that was left open."""
        offsets = self.design.formula.offsets
        if self.asked.link != "auto" or not offsets:
            return self.asked.link
        return "log" if offsets[0].expression.operation == "log" else "identity"

    @cached_property
    def _tally(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values of the rows that are not censored, and the count of each."""
        if (exact := self.source.rows.exact) is None:
            return np.empty(0), np.empty(0)
        return exact.y_quantiles.tally()

    def _refuse(self, value: tuple[float, Any], why: str) -> ValueError:
        return ValueError(f"{self._name!r} is {value[0]:g} in the row with index {value[1]}, {why}")

    def _is_discrete(self) -> bool:
        """Whole numbers are discrete if they start at about zero, or make a short scale."""
        values, (least, greatest), asked = self._tally[0], self._range, self.asked.discrete
        is_censored = self.source.rows.ends is not None
        if asked and self.extremes.fraction:
            remedy = "but discrete=True needs whole numbers. Round it, or leave discrete= out."
            raise self._refuse(self.extremes.fraction, remedy)
        if len(values) == 2 and not is_censored and asked is not False:
            raise ValueError(
                f"{self._name!r} has only the two values {values[0]:g} and {values[1]:g}, so its "
                f"quantiles say no more than the chance of each. Use logistic regression. If it is "
                f"a rounded measurement, pass discrete=False."
            )
        if asked is not None or self.extremes.fraction or is_censored or len(values) < 2:
            return bool(asked)
        return 0 <= least <= _NEAR_ZERO or greatest - least < _SHORT_SCALE

    def _bounds(self, discrete: bool) -> tuple[float, float]:
        least, greatest = self._range
        if self.asked.bounds:
            low, high = self.asked.bounds
            remedy = (
                f"which is outside bounds=({low:g}, {high:g}). Correct it, or widen the bounds."
            )
        else:
            low, high = (self._found_bound(side, discrete) for side in (LOWER, UPPER))
            remedy = ""
        if self._link_name == "log" and least < 0:
            why = "but link='log' needs values of at least 0. Correct it, or use another link."
            raise self._refuse(self.extremes.least, why)
        if self._link_name == "logit" and not np.isfinite(high - low):
            low, high = (0.0, 1.0 if greatest <= 1 else 100.0) if not remedy else (np.inf, np.inf)
            if not low <= least <= greatest <= high:
                raise ValueError(
                    f"link='logit' needs two finite bounds, and {self._name!r} runs from {least:g} "
                    f"to {greatest:g}. State them, as in bounds=(0, 10)."
                )
        if least < low or greatest > high:
            raise self._refuse(
                self.extremes.least if least < low else self.extremes.greatest, remedy
            )
        if self._link_name == "log":
            low = max(low, 0.0)
        if not discrete:
            return low, high
        return self._step * float(np.ceil(low / self._step)), self._step * float(
            np.floor(high / self._step)
        )

    def _found_bound(self, side: int, discrete: bool) -> float:
        """Return an extreme that many rows sit on, or a natural bound that rows come up to."""
        (values, counts), (least, greatest) = self._inwards(side), self._range
        if len(values) > 1 and values[0] == self._range[side]:
            if self._is_heaped(side, discrete):
                return float(values[0])
            # A scale ends where the decay of its last two counts would leave several rows beyond.
            if discrete and counts[0] * min(counts[0] / counts[1], 1) >= _SEVERAL:
                return float(values[0])
        operation = self.design.response.factor.expression.operation
        if least < 0 or least == greatest or operation in ("log", "log2", "log10"):
            return _OPEN[side]
        if side == LOWER and discrete:
            return 0.0
        bound = 0.0 if side == LOWER else 1.0 if greatest <= 1 else 100.0
        is_kept = side == LOWER or greatest <= bound
        return bound if is_kept and self._presses(bound) else _OPEN[side]

    def _presses(self, bound: float) -> bool:
        """Say whether a fit with no bounds expects several rows past one that no row passes.

        Censored rows that may lie past it are set against those that are expected.
        """
        rows = self.source.rows
        # No curve is much nearer than the nearest row, and the noise is no wider than y itself.
        if np.abs(np.array(self._range) - bound).min() > 2 * rows.scale:
            return False
        low, high = rows.intervals
        may_pass = rows.counts @ (low < bound if bound <= self._range[LOWER] else high > bound)
        expected = self._trial.expected_beyond(bound) * rows.total / self._sample.total
        return bool(expected - may_pass >= _SEVERAL)

    def _inwards(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        values, counts = self._tally
        return (values, counts) if side == LOWER else (values[::-1], counts[::-1])

    def _is_heaped(self, side: int, discrete: bool) -> bool:
        """Say whether an extreme has many more rows than its neighbours explain."""
        counts = self._inwards(side)[1]
        explained = counts[1 : 1 + _NEIGHBOURS].max()
        if discrete and len(counts) > 2:
            explained *= np.clip(counts[1] / counts[2], 1, _EXCESS)
        return bool(counts[0] >= _SEVERAL - 1e-9 and counts[0] > _EXCESS * explained)

    def _has_mass(self, side: int, bounds: tuple[float, float], discrete: bool) -> bool:
        """A mass needs other rows to model, and no censored row that may or may not be in it."""
        (values, counts), ends, bound = self._inwards(side), self.source.rows.ends, bounds[side]
        inner = (values > bounds[LOWER]) & (values < bounds[UPPER])
        if inner.sum() < _FEWEST_INNER_VALUES or counts[inner].sum() < _FEWEST_INNER_ROWS:
            return False
        if ends is not None and ((ends[0] < bound) & (bound <= ends[1])).any():
            return False
        return bool(values[0] == bound) and self._is_heaped(side, discrete)

    def _link(self, domain: Domain) -> Link:
        (low, high), name = domain.bounds, domain.asked_link
        # A count y stands for the interval from y to the next count.
        high += domain.discrete * domain.step
        if name in ("log", "logit"):
            return Link(0.0) if name == "log" else Link(low, high)
        is_share = high in (1, 100) and self._range[LOWER] > 0 and not domain.has_ties
        if is_share and not self.asked.bounds:
            low = max(low, 0.0)
        # A single curve has no other to add up with, so a share may take it on any scale.
        terms = self.design.terms[1:]
        is_free = np.isfinite(high - low) and len(terms) == len(self.design.gp_terms) == 1
        if name == "identity" and (
            self.keeps_scale or domain.offsets or not (domain.has_ties or is_free)
        ):
            return Link()
        if name == "auto" and not np.isfinite(domain.bounds).any() and self._range[LOWER] > 0:
            low = 0.0
        exact = self._sample.exact or self._sample
        inner = (exact.y > low) & (exact.y < high)
        if domain.discrete:
            inner = ~(domain.in_mass(exact, LOWER) | domain.in_mass(exact, UPPER))
        if not np.isfinite([low, high]).any() or len(np.unique(exact.y[inner])) < 2:
            return Link()
        trial = TrialFit(self.design, exact.where(inner), domain.discrete * domain.step)
        if np.isfinite(high - low) and domain.discrete:
            # On the logit scale, a short scale's ends would say only that u is beyond them.
            return Link()
        if np.isfinite(high - low):
            return max(Link(), Link(low, high), key=trial.elbo)
        return trial.best_power(low, high)

    def _limit(self, side: int, domain: Domain) -> float:
        """Return where rows on a bound are censored, if they have no mass and the link fails there.

        That is halfway to the nearest other value. Many rows on a bound are censored at it.
        """
        (values, _), bound = self._inwards(side), domain.bounds[side]
        if domain.discrete or domain.masses[side] or self._range[side] != bound or len(values) < 2:
            return _OPEN[side]
        if bound == domain.link[side]:
            return float((bound + values[values != bound][0]) / 2)
        return bound if self._is_heaped(side, False) else _OPEN[side]

    @cached_property
    def _sample(self) -> Rows:
        sample = self.source.sample(_TRIAL_ROWS + 2 * self.design.dense_size, 2)
        return sample.rows if sample.is_whole else sample.alone()

    @cached_property
    def _trial(self) -> TrialFit:
        return TrialFit(self.design, self._sample)


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
