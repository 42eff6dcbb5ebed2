"""The prior N(0, K(θ)) of a design's weights: a sum of components, each in its own place.

θ holds the logarithm of every amplitude, lengthscale and correlation odds, in standardised units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import Gaussian, PriorRoot
from bqr._maths.linalg import block_diagonal, cholesky
from bqr._terms.components import Component, Repeated

RELATIVE_JITTER = 1e-13
"""Inflates K's diagonal, against rounding when components of very different size are added."""
GROUP_DEGREES_OF_FREEDOM = 8
_NARROWEST_SPAN = 40
"""A narrower block of K is merged with the next, since a call would cost more than it saves."""


class Hyperparameter(NamedTuple):
    """One entry of θ. `unit` turns a standardised value into the user's units.

    `is_estimated` says that the `start` suits the rows already.
    """

    term: str
    kind: str
    input: str
    unit: float
    prior: LogDensity
    start: float
    free: bool
    is_estimated: bool = False

    @property
    def label(self) -> str:
        """The name that users see, such as ``gp(a, b) lengthscale a``."""
        return " ".join(filter(None, [self.term, self.kind, self.input]))

    @property
    def is_sd(self) -> bool:
        """Whether it is the prior sd of some weights."""
        return self.kind.endswith(("amplitude", "trend", "height"))


class Place(NamedTuple):
    """Where a term's weights lie: at `columns` of the dense ones, or of some `groups`' blocks."""

    columns: slice
    groups: slice | None = None

    def positions(self, dense_size: int, groups: int, block_size: int) -> slice | np.ndarray:
        """Find them among all the weights."""
        if self.groups is None:
            return self.columns
        starts = dense_size + block_size * np.arange(groups)[self.groups]
        return (starts[:, None] + np.arange(self.columns.start, self.columns.stop)).ravel()

    def moved(self, dense: int, block: int) -> "Place":
        """Return the place after so many other dense weights, or weights of a block."""
        by = dense if self.groups is None else block
        return self._replace(columns=slice(self.columns.start + by, self.columns.stop + by))


class Part(NamedTuple):
    """A component at its place, which reads θ from the entry `first` on."""

    place: Place
    first: int
    component: Component


@dataclass
class Prior:
    """Terms add their `parts`; after that the prior is only read.

    `fixed` is the dense covariance that θ does not change, and `fixed_in_groups` the same for the
    variances in each block, with shape (G, b). The weights of the `student` parts are Student t,
    which is a normal whose variance is multiplied by a factor. `inflation` has each weight's.
    """

    fixed: np.ndarray
    fixed_in_groups: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    parts: list[Part] = field(default_factory=list)
    hyperparameters: list[Hyperparameter] = field(default_factory=list)
    student: list[Part] = field(default_factory=list)
    inflation: np.ndarray | None = None

    @classmethod
    def side_by_side(cls, priors: "list[Prior]") -> "Prior":
        """Join independent priors. Each group's block has the weights of every one in turn."""
        in_groups = [prior.fixed_in_groups for prior in priors if prior.fixed_in_groups.size]
        joint = cls(
            block_diagonal([prior.fixed for prior in priors]),
            np.hstack(in_groups or [np.empty((0, 0))]),
        )
        dense = block = 0
        for prior in priors:
            first = joint.declare(*prior.hyperparameters)
            for own, joined in ((prior.parts, joint.parts), (prior.student, joint.student)):
                joined += [Part(p.place.moved(dense, block), first + p.first, p[2]) for p in own]
            dense, block = dense + len(prior.fixed), block + prior.fixed_in_groups.shape[1]
        return joint

    def declare(self, *hyperparameters: Hyperparameter) -> int:
        """Append entries to θ, and return the position of the first."""
        self.hyperparameters.extend(hyperparameters)
        return len(self.hyperparameters) - len(hyperparameters)

    def add(self, place: Place, first: int, component: Component, groups: int = 1) -> Part:
        """Add a component, which is the covariance within each of so many independent `groups`."""
        if place.groups is None and groups > 1:
            component = Repeated(component, groups)
        self.parts.append(Part(place, first, component))
        return self.parts[-1]

    def include(self, weights: np.ndarray) -> None:
        """Add one curve, with a standard normal coefficient. Groups stay independent of it."""
        weights = weights[: len(self.fixed)].copy()
        for place, _, component in self.parts:
            if isinstance(component, Repeated):
                weights[place.columns] = 0
        self.fixed += np.outer(weights, weights)

    def held(self, theta: np.ndarray, entries: np.ndarray | slice = slice(None)) -> "Prior":
        """Return the prior with some hyperparameters, or all, fixed at their values in θ."""
        hyperparameters = list(self.hyperparameters)
        for j in np.arange(len(theta))[entries].tolist():
            hyperparameters[j] = hyperparameters[j]._replace(start=theta[j], free=False)
        return replace(self, hyperparameters=hyperparameters)

    @property
    def size(self) -> int:
        """The number of weights."""
        return len(self.fixed) + self.fixed_in_groups.size

    def positions(self, place: Place) -> slice | np.ndarray:
        """Find the weights at a place."""
        return place.positions(len(self.fixed), *self.fixed_in_groups.shape)

    @cached_property
    def start(self) -> np.ndarray:
        """The θ at which learning starts, with the fixed entries at their values."""
        return np.array([h.start for h in self.hyperparameters])

    @cached_property
    def free(self) -> np.ndarray:
        """The positions of the entries of θ that are learnt."""
        return np.flatnonzero([h.free for h in self.hyperparameters])

    @cached_property
    def hyperprior(self) -> LogDensity:
        """The prior of θ[free]."""
        return LogDensity.stack([h.prior for h in self.hyperparameters if h.free])

    def log_hyperprior(self, theta: np.ndarray) -> float:
        """Return log p(θ), and the ELBO's term for the inflation factors, up to a constant."""
        total = float(self.hyperprior.kernel(theta[self.free]).sum())
        if self.inflation is None:
            return total
        excess = np.log(self.inflation) + 1 / self.inflation - 1
        return total - GROUP_DEGREES_OF_FREEDOM / 2 * excess.sum()

    def reweighted(self, theta: np.ndarray, q: Gaussian, step: float = 1.0) -> "Prior":
        """Move the inflation factors a `step` towards their mean-field update under q.

        With the scale ω, that update is (ν + ⟨u²⟩/ω²)/(ν + 1). So one far group is not pulled in,
        and does not loosen the others.
        """
        if not self.student:
            return self
        nu, squares = GROUP_DEGREES_OF_FREEDOM, q.mean**2 + q.variances()
        inflation = np.ones(self.size) if self.inflation is None else self.inflation.copy()
        for place, first, _ in self.student:
            own = self.positions(place)
            best = (nu + squares[own] * np.exp(-2 * theta[first])) / (nu + 1)
            inflation[own] += step * (best - inflation[own])
        return replace(self, inflation=inflation)

    def covariance(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return K(θ) before any inflation: its dense part, and its blocks of shape (G, b, b)."""
        dense = self.fixed.copy()
        blocks = self.fixed_in_groups[:, :, None] * np.eye(self.fixed_in_groups.shape[1])
        for (columns, groups), first, component in self.parts:
            if groups is None:
                dense[columns, columns] += component.matrix(theta[first:])
            else:
                blocks[groups, columns, columns] += component.matrix(theta[first:])
        dense.reshape(-1)[:: len(dense) + 1] *= 1 + RELATIVE_JITTER
        if blocks.size:
            np.einsum("gii->gi", blocks)[:] *= 1 + RELATIVE_JITTER
        return dense, blocks

    def root(self, theta: np.ndarray) -> PriorRoot:
        """Factor the prior at θ."""
        lower, blocks = self.covariance(theta)
        for span in self.spans:
            lower[span, span] = cholesky(lower[span, span])
        blocks = np.linalg.cholesky(blocks) if blocks.size else blocks
        if self.inflation is not None:
            dense, in_groups = self.inflated_sds()
            lower *= dense[:, None]
            blocks *= in_groups[..., None]
        return PriorRoot(lower, blocks, self.spans)

    def inflated_sds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor on the sd of each dense weight, and of each weight in each group."""
        sds = np.ones(self.size) if self.inflation is None else np.sqrt(self.inflation)
        return sds[: len(self.fixed)], sds[len(self.fixed) :].reshape(self.fixed_in_groups.shape)

    @cached_property
    def spans(self) -> Sequence[slice]:
        """The blocks along the diagonal of the dense part, outside which it is zero."""
        if (size := len(self.fixed)) <= 2 * _NARROWEST_SPAN:
            return (slice(0, size),)
        # The last column that each row, or any row before it, reaches.
        reach = size - 1 - np.argmax((self.fixed[:, ::-1] != 0) | np.eye(size, dtype=bool)[::-1], 1)
        for (columns, groups), _, _ in self.parts:
            if groups is None:
                reach[columns] = np.maximum(reach[columns], columns.stop - 1)
        ends = [0]
        for last in np.flatnonzero(np.maximum.accumulate(reach) == np.arange(size)).tolist():
            if last + 1 - ends[-1] >= _NARROWEST_SPAN or last + 1 == size:
                ends.append(last + 1)
        return list(map(slice, ends, ends[1:]))

    def values(self, theta: np.ndarray, term: str, kind: str) -> list[float]:
        """Return a term's standardised amplitude, or its lengthscales."""
        return [math.exp(theta[j]) for j in self.entries.get((term, kind), ())]

    @cached_property
    def entries(self) -> dict[tuple[str, str], list[int]]:
        """The positions in θ of each term's hyperparameters of each kind."""
        entries: dict[tuple[str, str], list[int]] = {}
        for j, entry in enumerate(self.hyperparameters):
            entries.setdefault((entry.term, entry.kind), []).append(j)
        return entries
