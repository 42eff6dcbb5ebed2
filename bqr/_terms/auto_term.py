"""The ``auto()`` term: a GP of one or two inputs of any kind, on a small basis that can grow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._maths.distributions import LogDensity
from bqr._terms.components import Scaled
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.margins import Levels, Margin, margin_from_json, spelling
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Extrapolation, Term

AMPLITUDE = LogDensity.log_normal(0.1, 1.5)
_IDLE_AMPLITUDE = LogDensity.log_normal(0.01, 1.5)
_IDLE_SHARE = 0.1
"""An idle term's share of the others' variance, in a curve whose terms have one amplitude."""
_DECAY, _DETAIL_DECAY = 4.0, 1.5
"""A function of degree d has a prior variance in proportion to d^−decay.

The decay is that of a cubic spline in the first tiers, and slower in those for finer detail.
"""


class Tier(NamedTuple):
    """A set of basis functions with one amplitude, which is learnt from the start `sd`.

    A tier has the functions up to its `degree` that are in no earlier tier.
    """

    degree: int
    sd: float


@dataclass(frozen=True)
class AutoTerm(Term):
    """The basis functions of one input, or the products of those of two.

    Each input is a `Margin`, whose functions have degrees that grow with their roughness. The
    product of the degrees i and j has the degree i + j − 1. A term grows by a `Tier` of functions
    at a time.

    `tiers` lists those of each curve in turn: the location g (curve 0), log s (1) and the skew (2).
    An *idle* term has no tier. It is then only a line or some levels in g, and all idle terms share
    one amplitude, so that they shrink together. `is_found` says that the user did not write the
    term.
    """

    margins: tuple[Margin, ...]
    tiers: tuple[tuple[Tier, ...], ...] = ((), (), ())
    is_found: bool = True
    kind = "auto"

    @classmethod
    def of(cls, *margins: Margin, is_found: bool = True) -> "AutoTerm":
        """Make an idle term."""
        return cls(spelling(margins, quoted=False), margins, is_found=is_found)

    @property
    def is_idle(self) -> bool:
        """Whether the term has no amplitude of its own, since no evidence for it has been found."""
        return not self.tiers[0]

    @property
    def changes_spread(self) -> bool:
        """Whether the term has a tier in log s."""
        return bool(self.tiers[1])

    def degree(self, curve: int = 0) -> int:
        """Return the term's highest degree in a curve, or 0 if it has no tier there."""
        return self.tiers[curve][-1].degree if self.tiers[curve] else 0

    @property
    def most_degree(self) -> int:
        """The highest degree that the distinct values of the inputs can determine."""
        return sum(margin.most_degree - 1 for margin in self.margins) + 1

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        """One weight for each product."""
        return self.count(max(self.degree(), 1))

    @property
    def width(self) -> int:
        """The number of weights, since every row reads them all."""
        return self.size

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The inputs."""
        return tuple(dict.fromkeys(margin.factor for margin in self.margins))

    @property
    def smooth_inputs(self) -> tuple[Factor, ...]:
        """The inputs that are numbers, unless the term is idle."""
        numbers = (m.factor for m in self.margins if not isinstance(m, Levels) and not self.is_idle)
        return tuple(dict.fromkeys(numbers))

    def grid_size(self, span: float) -> float:
        """Ask for a few points for each wiggle or cycle."""
        periods = [margin.period for margin in self.margins if margin.period]
        return max([8 * self.degree(), *(24 * span / period for period in periods)])

    def count(self, highest: int) -> int:
        """Count the products up to a degree."""
        return len(self._products(highest)[0]) if highest else 0

    def variances(self, low: int, highest: int) -> np.ndarray:
        """Return the prior variances, at amplitude 1, of the tier above `low` up to `highest`."""
        decay = _DECAY if low <= 1 else _DETAIL_DECAY
        variances = self._products(highest)[1][self.count(low) :] ** -decay
        # A row has one level of a category, so its levels' variances do not add up.
        levels = [len(m.degrees(1)) for m in self.margins if isinstance(m, Levels)]
        return variances * np.prod(levels) / variances.sum()

    def functions(self, frame: Frame, low: int, highest: int) -> np.ndarray:
        """Evaluate the functions above the degree `low` and up to `highest`, as (function, row)."""
        skipped = self.count(low)
        if len(self.margins) == 1:
            return self.margins[0].functions(frame, highest, self.rates)[skipped:]
        i, j = self._products(highest)[0][skipped:].T
        a, b = (margin.functions(frame, highest) for margin in self.margins)
        if self.rates is None:
            return a[i] * b[j]
        slope_a, slope_b = (margin.functions(frame, highest, self.rates) for margin in self.margins)
        return slope_a[i] * b[j] + a[i] * slope_b[j]

    def dense(self, frame: Frame, rows: int, *, training: bool) -> np.ndarray:
        """Evaluate all its products."""
        return self.functions(frame, 0, max(self.degree(), 1))

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Give each row every column."""
        values = self.dense(frame, rows, training=training).T
        return np.broadcast_to(np.arange(self.size), values.shape), values

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> tuple[Term | None, np.ndarray | None]:
        """Keep the tiers of log s or of the skew. Their functions are the first few of g's."""
        if not self.tiers[curve]:
            return None, None
        own = replace(self, tiers=(self.tiers[curve], (), ()))
        return own, np.eye(self.size, own.size)

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Give each tier an amplitude. Where no lengthscale is learnt, all the terms share one."""
        default = hyperpriors.coefficient or AMPLITUDE
        degrees = [tier.degree for tier in self.tiers[0]]
        ranges = list(zip([0, *degrees], degrees or [1], strict=False))
        if self.is_idle or not hyperpriors.learn_lengthscales:
            name = "idle columns" if hyperpriors.main else "auto terms"
            default = _IDLE_AMPLITUDE if hyperpriors.main else default
            shared = (j for j, entry in enumerate(prior.hyperparameters) if entry.term == name)
            if (first := next(shared, None)) is None:
                entry = hyperpriors.hyperparameter(name, "amplitude", default)
                first = prior.declare(entry._replace(is_estimated=True))
            variances = np.concatenate([self.variances(*ends) for ends in ranges])
            share = _IDLE_SHARE if self.is_idle and not hyperpriors.main else 1.0
            prior.add(place, first, Scaled(np.diag(share * variances)))
            return
        for j, ((low, highest), tier) in enumerate(zip(ranges, self.tiers[0], strict=True)):
            label = ("", "of the curve")[j] if j < 2 else f"of detail {j - 1}"
            entry = hyperpriors.hyperparameter(self.name, "amplitude", default, label)
            first = prior.declare(entry._replace(start=np.log(tier.sd), is_estimated=True))
            own = slice(*(place.columns.start + self.count(degree) for degree in (low, highest)))
            prior.add(Place(own), first, Scaled(np.diag(self.variances(low, highest))))

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say where a number is outside its range."""
        return self.margins[0].outside(frame) | self.margins[-1].outside(frame)

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Leave some variance unexplained past the data, and at levels that have no weight."""
        share = np.sum(
            [margin.remainder(frame, self.rates) ** 2 for margin in self.margins], axis=0
        )
        (rows,) = share.nonzero()
        return (
            Extrapolation(rows, None, share[rows], np.zeros(len(rows), bool)) if rows.size else None
        )

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw one value for each side of the data, and for each level that has no weight."""
        labels = np.column_stack([margin.remainder_labels(frame) for margin in self.margins])
        places, codes = np.unique(labels, axis=0, return_inverse=True)
        return normals(len(places))[..., codes.ravel()]

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its margins and its tiers."""
        return {
            "margins": [margin.to_json(positions) for margin in self.margins],
            "tiers": [[list(tier) for tier in own] for own in self.tiers],
            "is_found": self.is_found,
        }

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "AutoTerm":
        """Undo `to_json`."""
        margins = tuple(margin_from_json(entry, variables) for entry in node["margins"])
        tiers = tuple(tuple(Tier(*tier) for tier in own) for own in node["tiers"])
        return cls(node["name"], margins, tiers, node["is_found"])

    def _products(self, highest: int) -> tuple[np.ndarray, np.ndarray]:
        """List the products up to a degree, in the order of their degrees.

        Returns, for each, the position of its factor in each margin, and the product of their
        degrees.
        """
        if highest not in self._known_products:
            each = [margin.degrees(highest) for margin in self.margins]
            places = np.indices([len(own) for own in each]).reshape(len(each), -1)
            degrees = np.array([own[at] for own, at in zip(each, places, strict=True)])
            total = (degrees - 1).sum(axis=0) + 1
            kept = np.argsort(total, kind="stable")[: np.count_nonzero(total <= highest)]
            self._known_products[highest] = places.T[kept], degrees.prod(axis=0, dtype=float)[kept]
        return self._known_products[highest]

    @cached_property
    def _known_products(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The results of `_products`, by degree."""
        return {}
