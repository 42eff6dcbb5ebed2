"""The terms that give each group a height, a line or a curve, drawn from one population.

A new group has no weights, and keeps its prior variance.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable, take
from bqr._maths.distributions import LogDensity
from bqr._maths.linalg import row_norms
from bqr._terms.components import Correlated, Scaled
from bqr._terms.factors import Number, Rates
from bqr._terms.gp_term import FAR_SHARE, GPTerm
from bqr._terms.grouping import Grouping
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Extrapolation, Term

_TOTAL_CURVE_WEIGHTS = 1200
"""The number of weights that the curves of all the groups share out."""
FEWEST_CURVE_POINTS = 4
"""Each group's curve gets this many basis points, however many groups there are."""
_ODDS = "correlation odds"
_CORRELATION_ODDS = LogDensity.log_normal(1.0, 2.0)
"""Close to a uniform prior on a correlation."""


@dataclass(frozen=True)
class GroupedTerm(Term):
    """A term in which each group has the same features, and a run of weights of its own."""

    grouping: Grouping
    takes_new_levels = True

    @property
    def groups(self) -> int:
        """The number of known groups."""
        return len(self.grouping.cells)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """The grouping."""
        return self.grouping.factors

    @property
    def block_range(self) -> range:
        """The known groups."""
        return range(self.groups)

    def in_own_group(
        self, frame: Frame, columns: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shift the `local` features of one run of weights to the run of each row's group."""
        codes = self.grouping.codes(frame)[:, None]
        starts = np.minimum(codes, self.groups - 1) * (self.size // self.groups)
        return starts + columns, values * (codes < self.groups)

    def new_rows(self, frame: Frame) -> np.ndarray:
        """Find the rows of new groups."""
        return np.flatnonzero(self.grouping.codes(frame) >= self.groups)


@dataclass(frozen=True)
class GroupTerm(GroupedTerm):
    """``(1 | g)``: a height for each group."""

    kind = "group"

    @property
    def size(self) -> int:
        """One weight for each group."""
        return self.groups

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The grouping."""
        return self.grouping.factors

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put a 1 in the column of the row's group."""
        return self.in_own_group(
            frame, np.zeros(1, np.int32), np.full(1, float(self.rates is None))
        )

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Make the weights independent, with a learnt sd."""
        default = hyperpriors.coefficient or hyperpriors.amplitude
        first = prior.declare(hyperpriors.hyperparameter(self.name, "amplitude", default))
        part = prior.add(place, first, Scaled(np.ones((1, 1))), self.groups)
        if hyperpriors.student_groups:
            prior.student.append(part)

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Leave all of a new group's variance unexplained."""
        rows = self.new_rows(frame)
        share = np.full(len(rows), float(self.rates is None))
        return Extrapolation(rows, None, share, share > 0) if rows.size else None

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw one value for each new group."""
        groups, codes = np.unique(self.grouping.codes(frame), return_inverse=True)
        return normals(len(groups))[..., codes]

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its grouping."""
        return self.grouping.to_json(positions)

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "GroupTerm":
        """Undo `to_json`."""
        return cls(node["name"], Grouping.from_json(node, variables))


@dataclass(frozen=True)
class GroupLines(GroupedTerm):
    """``(x | g)``: a height and some slopes, jointly normal with a learnt covariance.

    `family` is the whole group term as it was written, which may also have a curve.
    """

    family: str
    numbers: tuple[Number, ...]
    kind = "group lines"

    @property
    def size(self) -> int:
        """A height and the slopes, for each group in turn."""
        return self.groups * self.width

    @property
    def width(self) -> int:
        """The height and the slopes."""
        return 1 + len(self.numbers)

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The numbers, then the grouping."""
        return tuple(number.factor for number in self.numbers) + self.grouping.factors

    @property
    def effect_name(self) -> str:
        """The name that the lines share with any curves of their groups."""
        return self.family

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put 1 and the numbers in the columns of the row's group."""
        return self.in_own_group(frame, np.arange(self.width), self._features(frame))

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Give all groups one covariance. Its correlations are learnt only if lengthscales are."""
        default = hyperpriors.coefficient or hyperpriors.amplitude
        scale, names = hyperpriors.response_scale, ["1", *(n.factor.name for n in self.numbers)]
        entries = [hyperpriors.hyperparameter(self.name, "amplitude", default)] + [
            hyperpriors.hyperparameter(self.name, "amplitude", default, name, scale / n.spread)
            for name, n in zip(names[1:], self.numbers, strict=True)
        ]
        for pair in combinations(names, 2):
            label = ", ".join(pair) if len(names) > 2 else ""
            odds = hyperpriors.hyperparameter(self.name, _ODDS, _CORRELATION_ODDS, label, 1.0)
            entries.append(odds._replace(free=hyperpriors.learn_lengthscales))
        prior.add(place, prior.declare(*entries), Correlated(self.width), self.groups)

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return the covariance of one group's weights, summed over the curves."""
        total = np.zeros((self.width, self.width))
        for prior, theta, factor in curves:
            if sds := prior.values(theta, self.name, "amplitude"):
                # In log s and the skew, a group has only its height.
                size = len(sds)
                entries = np.log([*sds, *prior.values(theta, self.name, _ODDS)])
                total[:size, :size] += factor**2 * Correlated(size).matrix(entries)
        values, vectors = np.linalg.eigh(total)
        return TermCovariance(np.sqrt(np.abs(values)), np.empty((self.width, 0)), vectors)

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> tuple[Term, np.ndarray]:
        """Keep the heights. A group has too few rows to show a slope in its spread."""
        return replace(self, numbers=()), np.eye(self.width, 1)

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say where a number is outside its range."""
        return np.any([number.outside(frame) for number in self.numbers], axis=0)

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Leave all of a new group's variance unexplained."""
        rows = self.new_rows(frame)
        if not rows.size:
            return None
        share = row_norms(self._root(take(frame, rows), covariance)) / covariance.variance
        return Extrapolation(rows, None, share, np.ones(len(rows), dtype=bool))

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw one line for each new group."""
        groups, codes = np.unique(self.grouping.codes(frame), return_inverse=True)
        root = self._root(frame, covariance)
        root /= np.sqrt(row_norms(root) + 1e-300)[:, None]
        return np.sum([normals(len(groups))[..., codes] * column for column in root.T], axis=0)

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its grouping and its numbers."""
        numbers = [number.to_json(positions) for number in self.numbers]
        return self.grouping.to_json(positions) | {"family": self.family, "numbers": numbers}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "GroupLines":
        """Undo `to_json`."""
        numbers = tuple(Number.from_json(entry, variables) for entry in node["numbers"])
        return cls(node["name"], Grouping.from_json(node, variables), node["family"], numbers)

    def _features(self, frame: Frame) -> np.ndarray:
        """Return 1 and the standardised numbers or, with `rates`, their slopes."""
        ones = np.ones(len(frame[self.grouping.factors[0]]))
        if self.rates is None:
            return np.column_stack([ones, *(n.standardise(frame) for n in self.numbers)])
        return np.column_stack([0 * ones, *(n.slope(frame, self.rates) for n in self.numbers)])

    def _root(self, frame: Frame, covariance: TermCovariance) -> np.ndarray:
        """Return a square root of the rows' covariance, if they were all in one new group."""
        return self._features(frame) @ covariance.axes * covariance.amplitudes


@dataclass(frozen=True)
class GroupCurves(GroupedTerm):
    """What ``(gp(x) | g)`` adds to the groups' lines: for each, a draw of one GP, the `curve`."""

    curve: GPTerm
    kind = "group curves"

    @property
    def size(self) -> int:
        """The weights of the curve, for each group in turn."""
        return self.groups * self.curve.size

    @property
    def width(self) -> int:
        """The width of the curve."""
        return self.curve.width

    @property
    def mixing(self) -> np.ndarray:
        """The mixing of the curve."""
        return self.curve.mixing

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The input, then the grouping."""
        return self.curve.factors + self.grouping.factors

    @property
    def effect_name(self) -> str:
        """The name that the curves share with the lines of their groups."""
        return self.curve.family

    @property
    def fixed_hyperparameters(self) -> list[str]:
        """The hyperparameters that the formula fixes for the groups' curves."""
        return self.curve.fixed_hyperparameters

    @property
    def basis_description(self) -> str:
        """The basis of one group."""
        return f"{self.curve.basis_description} for each group"

    @property
    def largest_basis(self) -> int:
        """The most points that an automatic basis may have."""
        return max(_TOTAL_CURVE_WEIGHTS // self.groups, FEWEST_CURVE_POINTS)

    def differentiated(self, rates: Rates) -> Term:
        """Return the slope of each group's curve."""
        return replace(self, curve=self.curve.differentiated(rates))

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put the curve's features in the columns of the row's group."""
        return self.in_own_group(frame, *self.curve.local(frame, rows, training=training))

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Give all groups the curve's prior."""
        of_one_group = Prior(np.empty((0, 0)))
        whole = Place(slice(0, self.curve.size))
        self.curve.add_prior(of_one_group, whole, replace(hyperpriors, trend=None))
        (part,) = of_one_group.parts
        prior.add(place, prior.declare(*of_one_group.hyperparameters), part.component, self.groups)

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return the covariance of one group's curve."""
        return self.curve.covariance(curves)

    def interpolation(self, other: Term) -> np.ndarray | None:
        """Return the map between two bases of one group's curve."""
        assert isinstance(other, GroupCurves)
        return self.curve.interpolation(other.curve)

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> tuple[None, np.ndarray]:
        """Leave the term out. A group has too few rows to show a curve in its spread."""
        return None, np.empty((self.curve.size, 0))

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say where the input is outside its range."""
        return np.any([n.outside(frame) for n in self.curve.numbers if not self.curve.period], 0)

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Krige a known group where the basis ends, and leave a new group's curve unexplained."""
        codes, stencil = self.grouping.codes(frame), self.curve.stencil(frame)
        rows = np.flatnonzero((codes >= self.groups) | ~self.curve.covers(stencil))
        if not rows.size:
            return None
        codes, stencil = codes[rows], stencil.take(rows)
        known = np.flatnonzero(codes < self.groups)
        kriging, features = self.curve.basis.kriging(covariance), None
        share, far = np.maximum(kriging.prior_share(stencil), 0), codes >= self.groups
        if known.size:
            features = np.zeros((len(rows), self.curve.size))
            features[known], left = kriging(stencil.take(known))
            far[known], share[known] = left > FAR_SHARE * share[known], left
        return Extrapolation(rows, features, share, far, np.minimum(codes, self.groups - 1))

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw each group's GP on its own, given its weights if it has any."""
        codes, stencil = self.grouping.codes(frame), self.curve.stencil(frame)
        noise = normals(len(codes))
        kriging = self.curve.basis.kriging(covariance)
        for code in np.flatnonzero(np.bincount(codes) > 1).tolist():
            rows = np.flatnonzero(codes == code)
            root, own_sd = kriging.remainder_root(stencil.take(rows), given=code < self.groups)
            noise[..., rows] = normals(root.shape[1]) @ root.T + own_sd * noise[..., rows]
        return noise

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its grouping and its curve."""
        return self.grouping.to_json(positions) | self.curve.to_json(positions)

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "GroupCurves":
        """Undo `to_json`."""
        curve = GPTerm.from_json(node, variables)
        return cls(node["name"], Grouping.from_json(node, variables), curve)
