"""What every term does, and the linear terms."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._maths.distributions import LogDensity
from bqr._terms.bases import TermCovariance
from bqr._terms.components import Scaled
from bqr._terms.formula import LinearSpec
from bqr._terms.prior import Hyperparameter, Place, Prior

MOST_LEVELS = 1000
WIDE_SD = 10.0
"""The prior sd of the intercept and of linear coefficients, in sds of y for each sd of input."""


@dataclass(frozen=True)
class Hyperpriors:
    """The priors of a curve's amplitudes and lengthscales.

    They are in standardised units. `main` marks the curve that the formula describes:
    fixed amplitudes and the user's priors (in the user's units) apply to it alone.
    `adaptive` says that its GPs may be given foci, and `student_groups` that the heights of groups
    are Student t. `least_at_foci` has, by term, the least lengthscale at each focus.
    `only_location` says that the scale, the skew and the shape of the noise are held.
    """

    amplitude: LogDensity
    lengthscale: LogDensity
    trend: LogDensity | None = None
    coefficient: LogDensity | None = None
    intercept_sd: float = WIDE_SD
    learn_lengthscales: bool = True
    main: bool = False
    adaptive: bool = False
    student_groups: bool = False
    only_location: bool = False
    response_scale: float = 1.0
    user_priors: Mapping[str, LogDensity] = field(default_factory=dict)
    least_at_foci: Mapping[str, np.ndarray] = field(default_factory=dict)

    def hyperparameter(
        self, term: str, kind: str, default: LogDensity, input: str = "", unit: float | None = None
    ) -> Hyperparameter:
        """Make an entry of θ, under the most specific of the user's priors that names it."""
        unit = self.response_scale if unit is None else unit
        entry = Hyperparameter(term, kind, input, unit, default, default.mode(), True)
        for key in (entry.label, f"{term} {kind}", kind):
            if key in self.user_priors:
                prior = self.user_priors[key].times(1 / unit)
                return entry._replace(prior=prior, start=prior.mode())
        return entry

    def amplitude_limits(self, prior: Prior) -> dict[str, float]:
        """Return the most that the user allows each term's amplitude to be, where there is a limit.

        That is a fixed value, or two sds of the logarithm above the mode of the user's prior.
        """
        limits = {}
        for entry in prior.hyperparameters:
            if entry.kind == "amplitude" and not entry.free:
                limits[entry.term] = math.exp(entry.start)
            elif entry.kind == "amplitude" and {entry.label, entry.kind} & set(self.user_priors):
                curvature = entry.prior.slope_and_curvature(np.array(entry.start))[1]
                limits[entry.term] = math.exp(min(entry.start + 2 / curvature**0.5, 100))
        return limits


@dataclass(frozen=True)
class Beyond:
    """New rows that a term's `local` features do not serve, and what stands in for them.

    `share` is the variance that its weights leave unexplained, as a multiple of its
    `TermCovariance.variance`. `far` marks the rows of which the data say little. If the term has a
    run of weights for each group, `features` are for the run of each row's entry in `groups`.
    """

    rows: np.ndarray
    features: np.ndarray | None
    share: np.ndarray
    far: np.ndarray
    groups: np.ndarray | int = 0


Rates = Mapping[Factor, Factor | float]
"""The slope in one column of each factor that reads it: a constant, or another factor."""


@dataclass(frozen=True)
class Term(ABC):
    """A term bound to its training data: features times weights.

    `kind` names its type in a saved fit. With `rates`, it is the slope of that term in a column.
    """

    name: str
    rates: Rates | None = field(default=None, kw_only=True)
    kind: ClassVar[str]
    takes_new_levels: ClassVar[bool] = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of weights."""

    @property
    @abstractmethod
    def factors(self) -> tuple[Factor, ...]:
        """The factors that it reads."""

    @abstractmethod
    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and values of its features, each of shape (rows, width)."""

    @abstractmethod
    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Add the prior of its weights."""

    @abstractmethod
    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe all but its name and kind, giving each variable by its position."""

    @classmethod
    @abstractmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Term":
        """Undo `to_json`."""

    @property
    def effect_name(self) -> str:
        """The name of its effect, which the curves of a ``by=`` share."""
        return self.name

    @property
    def is_shown(self) -> bool:
        """Whether it has an effect to report."""
        return True

    def dense(self, frame: Frame, rows: int, *, training: bool) -> np.ndarray:
        """Return the features of all its weights, with shape (weights, rows)."""
        columns, values = self.local(frame, rows, training=training)
        cells = columns.astype(np.intp) * rows + np.arange(rows)[:, None]
        found = np.bincount(cells.ravel(), values.ravel(), self.size * rows)
        if (mixing := self.mixing) is not None:
            found = mixing.T @ found.reshape(self.size // len(mixing), len(mixing), rows)
        return found.reshape(self.size, rows)

    @property
    def smooth_inputs(self) -> tuple[Factor, ...]:
        """The factors along which it is a curve. Any other factor then selects that curve."""
        return ()

    @property
    def fixed_hyperparameters(self) -> list[str]:
        """The labels of the hyperparameters that the formula fixes."""
        return []

    @property
    def basis_description(self) -> str | None:
        """Its basis in a few words, if it has one."""
        return None

    def differentiated(self, rates: Rates) -> "Term":
        """Return its slope in a column, which has the same weights."""
        return replace(self, rates=rates)

    @property
    def foci(self) -> list[tuple[float, float]]:
        """The ranges of its smooth input in which it has learnt to be most flexible."""
        return []

    @property
    def direction(self) -> int:
        """1 if its `local` coefficients must rise, −1 if they must fall, and otherwise 0."""
        return 0

    def grid_size(self, span: float) -> float:
        """Say how many points a plot needs to show its shape over a span of an input."""
        return 0

    def rows(self, frame: Frame) -> np.ndarray | slice:
        """Select the rows that it applies to."""
        return slice(None)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """The categories whose cells part its weights into blocks, of which a row reads one."""
        return ()

    @property
    def owners(self) -> range:
        """The cells of `split_by` in which it has weights. Each has a run of the same length."""
        return range(1)

    def in_blocks(self) -> "Term":
        """Return it with blocks that are independent under the prior."""
        return self

    @property
    def width(self) -> int:
        """The number of entries in a row of `local`."""
        return 1

    @property
    def mixing(self) -> np.ndarray | None:
        """The matrix that turns one run of weights into coefficients of the `local` features.

        None stands for the identity.
        """
        return None

    def coarsened(
        self, basis_size: Callable[[int, int], int]
    ) -> "tuple[Term | None, np.ndarray | None]":
        """Return what a smoother curve keeps of it, and the map from one run of those weights.

        None stands for the identity.
        """
        return self, None

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> "tuple[Term | None, np.ndarray | None]":
        """Do as `coarsened` does, for log s (the `curve` 1) or for the skew (2)."""
        return self.coarsened(basis_size)

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return its covariance in a sum of curves, each a prior, its θ and a factor."""
        amplitudes = [
            factor * amplitude
            for prior, theta, factor in curves
            for amplitude in prior.values(theta, self.name, "amplitude")
        ]
        return TermCovariance(np.array(amplitudes), np.empty((len(amplitudes), 0)))

    def interpolation(self, other: "Term") -> np.ndarray | None:
        """Return the map to one run of its weights, from those of the same term on another basis.

        None stands for the identity.
        """
        return None

    def mixed_covariance(self, parts: list[TermCovariance], shares: np.ndarray) -> TermCovariance:
        """Return its covariance in a mixture of fits, of which the first has the largest share."""
        return parts[0]

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say which rows lie outside the range of the training data."""
        return False

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Beyond | None:
        """Describe the rows that `local` does not serve, if there are any."""
        return None

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw, at unit variance, what the weights leave open at the rows that `beyond` found.

        `normals(k)` gives standard normals of shape (..., k), and the result is (..., rows).
        """
        raise NotImplementedError


def is_constant(low: float, high: float) -> bool:
    """Say whether a range is no wider than rounding."""
    return high - low <= 1e-15 * max(abs(low), abs(high))


class Number(NamedTuple):
    """A numeric factor, read as (x − centre)/spread, and its range in the training data."""

    factor: Factor
    centre: float
    spread: float
    low: float
    high: float

    @classmethod
    def learn(cls, factor: Factor, values: np.ndarray, counts: np.ndarray) -> "Number":
        """Measure a factor, refusing a constant one."""
        low, high = float(values.min()), float(values.max())
        if is_constant(low, high):
            raise ValueError(
                f"{factor.name!r} is constant (always {low:g}), so it cannot explain anything. "
                f"Leave it out of the formula."
            )
        total = counts.sum()
        unit = (values - low) / (high - low)
        mean = float(unit @ counts / total)
        sd = math.sqrt((unit - mean) ** 2 @ counts / total)
        return cls(factor, low + mean * (high - low), sd * (high - low), low, high)

    @property
    def reach(self) -> float:
        """Its range as a multiple of eight sds, and at least 1."""
        return max((self.high - self.low) / (8 * self.spread), 1.0)

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe it for a saved fit."""
        factor, centre, spread, *ends = self
        return {"variable": positions[factor], "centre": centre, "spread": spread, "range": ends}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Number":
        """Undo `to_json`."""
        factor = variables[node["variable"]].factor
        return cls(factor, node["centre"], node["spread"], *node["range"])

    def standardise(self, frame: Frame) -> np.ndarray:
        """Return (x − centre)/spread."""
        return (frame[self.factor] - self.centre) / self.spread

    def slope(self, frame: Frame, rates: Rates) -> np.ndarray:
        """Return the slope of `standardise` in a column."""
        rate = rates.get(self.factor, 0.0)
        if isinstance(rate, Factor):
            return frame[rate] / self.spread
        return np.full(len(frame[self.factor]), rate / self.spread)

    def outside(self, frame: Frame) -> np.ndarray:
        """Say which rows lie outside the range, by more than rounding."""
        slack = 1e-9 * (self.high - self.low)
        return (frame[self.factor] < self.low - slack) | (frame[self.factor] > self.high + slack)


def product(
    numbers: tuple[Number, ...], frame: Frame, rows: int, rates: Rates | None
) -> np.ndarray:
    """Multiply standardised numbers. With `rates`, return the slope of that product."""
    value, slope = np.ones(rows), np.zeros(rows)
    for number in numbers:
        x = number.standardise(frame)
        if rates is not None:
            slope = slope * x + value * number.slope(frame, rates)
        value *= x
    return value if rates is None else slope


class Category(NamedTuple):
    """A categorical factor. The levels from position `first` on each get a weight."""

    factor: Factor
    levels: tuple[str, ...]
    first: int


@dataclass(frozen=True)
class LinearTerm(Term):
    """A product of numbers, with one weight for each cell of its categories."""

    numbers: tuple[Number, ...]
    categories: tuple[Category, ...]
    kind = "linear"

    @classmethod
    def bind(
        cls,
        spec: LinearSpec,
        variables: Mapping[Factor, Variable],
        frame: Frame,
        counts: np.ndarray,
        present: set[frozenset[str]],
    ) -> "LinearTerm":
        """Bind the term. `present` holds the factor names of each linear term in the formula.

        A factor is centred, or loses its first level, only if the term without it is present to
        make up for that.
        """
        numbers, categories = [], []
        names = [factor.name for factor in spec.factors]
        for factor in spec.factors:
            has_margin = frozenset(names) - {factor.name} in present
            if variables[factor].kind == "category":
                levels = variables[factor].levels
                check_levels_are_groups(factor.name, levels, counts, MOST_LEVELS)
                categories.append(Category(factor, levels, int(has_margin)))
            else:
                number = Number.learn(factor, frame[factor], counts)
                numbers.append(number if has_margin else number._replace(centre=0.0))
        return cls(":".join(names) or "Intercept", tuple(numbers), tuple(categories))

    @property
    def size(self) -> int:
        """One weight for each cell."""
        return math.prod(len(category.levels) - category.first for category in self.categories)

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The numbers, then the categories."""
        return tuple(part.factor for part in self.numbers + self.categories)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """Its category, if it has only one."""
        return (self.categories[0].factor,) if len(self.categories) == 1 else ()

    @property
    def owners(self) -> range:
        """The levels that have a weight."""
        return range(self.categories[0].first, len(self.categories[0].levels))

    def in_blocks(self) -> "LinearTerm":
        """Give the first level a weight too, since differences from it would all share its part."""
        return replace(self, categories=(self.categories[0]._replace(first=0),))

    def labels(self) -> list[str]:
        """Name each weight, as in ``x:g[b]``."""
        choices = [[number.factor.name] for number in self.numbers] + [
            [f"{factor.name}[{level}]" for level in levels[first:]]
            for factor, levels, first in self.categories
        ]
        return [":".join(parts) or self.name for parts in itertools.product(*choices)]

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put the product of the numbers in the column of the row's cell."""
        cell, value = np.zeros(rows, dtype=np.int32), product(self.numbers, frame, rows, self.rates)
        for factor, levels, first in self.categories:
            value *= frame[factor] >= first
            cell = cell * (len(levels) - first) + np.maximum(frame[factor] - first, 0)
        return cell[:, None], value[:, None]

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Give the weights a wide prior, or one whose sd is learnt if there is a prior for it."""
        shape = self._even_shape() if place.groups is None else np.ones((1, 1))
        if self.factors and hyperpriors.coefficient is not None:
            # A line in log s or k that reached a far input could give its row any density at all.
            default = hyperpriors.coefficient.times(1 / math.prod(n.reach for n in self.numbers))
            amplitude = hyperpriors.hyperparameter(self.name, "amplitude", default)
            prior.add(place, prior.declare(amplitude), Scaled(shape))
        elif place.groups is None:
            sd = WIDE_SD if self.factors else hyperpriors.intercept_sd
            prior.fixed[place.columns, place.columns] += sd**2 * shape
        else:
            prior.fixed_in_groups[:, place.columns] = WIDE_SD**2

    def _even_shape(self) -> np.ndarray:
        """Return the covariance of differences from a first level that is as free as the rest."""
        shape: np.ndarray = np.ones((1, 1))
        for _, levels, first in self.categories:
            shape = np.kron(shape, np.eye(len(levels) - first) + first)
        return shape

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say where a number is outside its range."""
        return np.any([number.outside(frame) for number in self.numbers], axis=0)

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its numbers and categories."""
        categories = [{"variable": positions[c.factor], "first": c.first} for c in self.categories]
        return {"numbers": [n.to_json(positions) for n in self.numbers], "categories": categories}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "LinearTerm":
        """Undo `to_json`."""
        numbers = tuple(Number.from_json(entry, variables) for entry in node["numbers"])
        used = [(variables[c["variable"]], c["first"]) for c in node["categories"]]
        return cls(node["name"], numbers, tuple(Category(v.factor, v.levels, k) for v, k in used))


def take(frame: Frame, rows: np.ndarray | slice) -> Frame:
    """Select rows of a frame."""
    return {factor: values[rows] for factor, values in frame.items()}


def check_levels_are_groups(
    name: str, levels: tuple[str, ...], counts: np.ndarray, most: float
) -> None:
    """Refuse a category with one level, with more than `most`, or that names single rows."""
    rows = max(counts.sum(), len(counts))
    if len(levels) < 2:
        raise ValueError(
            f"{name!r} is constant (always {levels[0]!r}), so it cannot explain anything. "
            f"Leave it out of the formula."
        )
    # Pooling copes with many groups of one row, so long as some groups have more.
    share = 1.0 if most == math.inf else 0.75
    if len(levels) >= max(share * rows, 10):
        raise ValueError(
            f"{name!r} has {len(levels):,} levels in {rows:,.0f} rows, so it looks like an "
            f"identifier: the limit is fewer levels than {share:.0%} of the rows. Leave it out of "
            f"the formula, or group its levels more coarsely."
        )
    if len(levels) > most:
        raise ValueError(
            f"{name!r} has {len(levels):,} levels, and the limit here is {most:,}. "
            f"Use (1 | {name}), which pools any number, or leave it out."
        )
