"""Linear terms: the intercept, numbers, categories and their products."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._terms.components import Scaled
from bqr._terms.factors import Number, check_levels_are_groups, product
from bqr._terms.formula import LinearSpec
from bqr._terms.hyperpriors import WIDE_SD, Hyperpriors
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Term

MOST_LEVELS = 1000


class Category(NamedTuple):
    """A categorical input. The levels from position `first` on each get a weight.

    So `first` is 1 if the first level is the reference, and otherwise 0.
    """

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
        """The term's category, if it has exactly one."""
        return (self.categories[0].factor,) if len(self.categories) == 1 else ()

    @property
    def block_range(self) -> range:
        """The levels that have a weight."""
        return range(self.categories[0].first, len(self.categories[0].levels))

    def in_blocks(self) -> "LinearTerm":
        """Give the first level a weight too, since the differences from it are correlated."""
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
        """Give the weights a wide prior, or learn their sd if `hyperpriors` has a prior for it."""
        shape = self._contrast_covariance() if place.groups is None else np.ones((1, 1))
        if self.factors and hyperpriors.coefficient is not None:
            # A steep line in log s or the skew could give a row at a far input any density at all.
            default = hyperpriors.coefficient.times(
                1 / math.prod(n.relative_range for n in self.numbers)
            )
            amplitude = hyperpriors.hyperparameter(self.name, "amplitude", default)
            prior.add(place, prior.declare(amplitude), Scaled(shape))
        elif place.groups is None:
            sd = WIDE_SD if self.factors else hyperpriors.intercept_sd
            prior.fixed[place.columns, place.columns] += sd**2 * shape
        else:
            prior.fixed_in_groups[:, place.columns] = WIDE_SD**2

    def _contrast_covariance(self) -> np.ndarray:
        """Return the covariance of the weights, if all the levels' effects have unit variance.

        Differences from a reference level then have the covariance I + 11ᵀ, so that the prior does
        not depend on which level that is.
        """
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
