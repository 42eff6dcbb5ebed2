"""The prior covariance K(θ) of a design's weights: a sum of components, each on some columns.

θ holds the logarithm of every amplitude, lengthscale and correlation odds, in standardised units.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bqr._maths.blocks import Blocks, Layout
from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import PriorRoot
from bqr._maths.linalg import block_diagonal, cholesky
from bqr._terms.kernels import JITTER, KERNELS, distance

RELATIVE_JITTER = 1e-13
"""Inflates K's diagonal, against rounding when components of very different size are added."""
GROUP_DEGREES_OF_FREEDOM = 8
_SMALLEST_BLOCK = 40
"""A narrower block of K is merged with the next, since a call would cost more than it saves."""


class Hyperparameter(NamedTuple):
    """One entry of θ. `unit` turns a standardised value into the user's units."""

    term: str
    kind: str
    input: str
    unit: float
    prior: LogDensity
    start: float
    free: bool

    @property
    def label(self) -> str:
        """The name that users see, such as ``gp(a, b) lengthscale a``."""
        return " ".join(filter(None, [self.term, self.kind, self.input]))


class Scaled(NamedTuple):
    """The component a²·shape, where log a is entry `first` of θ."""

    columns: slice
    first: int
    shape: np.ndarray

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the component."""
        return np.exp(2 * theta[self.first]) * self.shape

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return the derivative in log a, with shape (1, columns, columns)."""
        return 2 * math.exp(2 * theta[self.first]) * self.shape[None]


class Stationary(NamedTuple):
    """The component a²·k(r). Entry `first` of θ is log a, and the log lengthscales follow it."""

    columns: slice
    first: int
    kernel: str
    squared_gaps: np.ndarray

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the component."""
        r = distance(self._scaled_gaps(theta).sum(axis=0))
        return self._at(r, theta)

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return ∂K/∂log a = 2K, then each ∂K/∂log ℓ = a²·(−k′(r)/r)·gap²/ℓ²."""
        gaps = self._scaled_gaps(theta)
        r = distance(gaps.sum(axis=0))
        gaps *= np.exp(2 * theta[self.first]) * KERNELS[self.kernel].decay(r)
        return np.concatenate([2 * self._at(r, theta)[None], gaps])

    def _scaled_gaps(self, theta: np.ndarray) -> np.ndarray:
        lengthscales = theta[self.first + 1 : self.first + 1 + len(self.squared_gaps)]
        return np.exp(-2 * lengthscales)[:, None, None] * self.squared_gaps

    def _at(self, r: np.ndarray, theta: np.ndarray) -> np.ndarray:
        jitter = _jitter(self.squared_gaps.shape[1])
        return np.exp(2 * theta[self.first]) * (KERNELS[self.kernel].value(r) + jitter)


class Correlated(NamedTuple):
    """The covariance of `size` numbers, from θ: their log sds, then a log odds for each pair.

    The odds are (1 + r)/(1 − r), for the correlation r of a pair given the numbers before both.
    Any such odds give a covariance.
    """

    size: int

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the covariance, by way of its Cholesky factor."""
        root = np.diag(np.exp(theta[: self.size]))
        for entry, (j, i) in enumerate(combinations(range(self.size), 2), self.size):
            root[i, j] = root[i, i] * np.tanh(theta[entry] / 2)
            root[i, i] /= np.cosh(theta[entry] / 2)
        return root @ root.T * (1 + JITTER * np.eye(self.size))

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Differentiate by complex steps, which are exact to rounding."""
        steps = 1e-30j * np.eye(self.size * (self.size + 1) // 2)
        return np.array([self.matrix(theta[: len(step)] + step).imag for step in steps]) * 1e30


class Repeated(NamedTuple):
    """The component I ⊗ part, for independent groups. The part reads θ from entry `first` on."""

    columns: slice
    first: int
    part: "Component | Correlated"
    groups: int

    def matrix(self, theta: np.ndarray) -> np.ndarray:
        """Return the component."""
        size = self.columns.stop - self.columns.start
        blocks = np.eye(self.groups)[:, None, :, None]
        return (blocks * self.part.matrix(theta[self.first :])[:, None, :]).reshape((size, size))

    def derivatives(self, theta: np.ndarray) -> np.ndarray:
        """Return the derivative in each of the part's entries."""
        own, each = self.part.derivatives(theta[self.first :]), np.arange(self.groups)
        blocks = np.zeros((len(own), self.groups, own.shape[1], self.groups, own.shape[1]))
        blocks[:, each, :, each] = own
        return blocks.reshape(len(own), self.groups * own.shape[1], -1)


Component = Scaled | Stationary | Repeated


@lru_cache(maxsize=8)
def _jitter(size: int) -> np.ndarray:
    return JITTER * np.eye(size)


def _diagonal_blocks(filled: np.ndarray) -> list[slice]:
    size = len(filled)
    last = np.maximum.accumulate(size - np.argmax(filled[:, ::-1], axis=1))
    ends = [0]
    for end in np.flatnonzero(last == np.arange(1, size + 1)).tolist():
        if end + 1 - ends[-1] >= _SMALLEST_BLOCK or end + 1 == size:
            ends.append(end + 1)
    return list(map(slice, ends, ends[1:]))


@dataclass
class Prior:
    """u ~ N(0, K(θ)). Terms add their parts; after that it is only read.

    `fixed` is the part of K that θ does not change. `pooled` is the entry of θ that holds the log
    sd of the pooled weights, if there are any, or each one's entry. `groups` lists the weights of
    each grouping with that entry. Their variances are multiplied by `inflation`.

    Wide blocks of pooled weights have a `layout` instead. Each of their components lies in one
    block or is `Repeated` in all, and `pooled_fixed` is the diagonal that θ does not change.
    """

    fixed: np.ndarray
    components: list[Component] = field(default_factory=list)
    hyperparameters: list[Hyperparameter] = field(default_factory=list)
    pooled: int | np.ndarray | None = None
    groups: list[tuple[slice, int]] = field(default_factory=list)
    inflation: np.ndarray | None = None
    layout: Layout | None = None
    pooled_fixed: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def side_by_side(cls, priors: "list[Prior]", groups: int) -> "Prior":
        """Join independent priors: all their dense weights, and then all their pooled ones.

        Only the first one's groups can be `reweighted`.
        """
        joint, start, pooled = cls(block_diagonal([prior.fixed for prior in priors])), 0, []
        for prior in priors:
            first = joint.declare(*prior.hyperparameters)
            past = len(joint.fixed) + len(joint.pooled_fixed) - len(prior.fixed)
            for part in prior.components:
                shift = start if part.columns.start < len(prior.fixed) else past
                columns = slice(shift + part.columns.start, shift + part.columns.stop)
                joint.components.append(part._replace(columns=columns, first=first + part.first))
            pooled += [] if prior.pooled is None else [first + prior.pooled]
            joint.pooled_fixed = np.append(joint.pooled_fixed, prior.pooled_fixed)
            start += len(prior.fixed)
        joint.pooled = np.repeat(pooled, groups) if pooled else None
        if layouts := [prior.layout for prior in priors if prior.layout]:
            joint.layout = Layout.joined(layouts)
        for columns, entry in priors[0].groups:
            is_pooled = columns.start >= len(priors[0].fixed)
            joint.groups.append((slice(start, start + groups) if is_pooled else columns, entry))
        return joint

    def reweighted(self, theta: np.ndarray, squares: np.ndarray) -> "Prior":
        """Make the groups' effects Student t, given the mean square of every weight.

        A t is a normal whose variance ω² is inflated by a factor with the mean-field update
        (ν + ⟨u²⟩/ω²)/(ν + 1). So one far group is not pulled in, and does not loosen the others.
        """
        if not self.groups:
            return self
        inflation, nu = np.ones(len(squares)), GROUP_DEGREES_OF_FREEDOM
        for columns, entry in self.groups:
            inflation[columns] = (nu + squares[columns] * np.exp(-2 * theta[entry])) / (nu + 1)
        return self.inflated(inflation)

    def inflated(self, inflation: np.ndarray) -> "Prior":
        """Multiply the groups' variances by their entries of `inflation`."""
        components = self.components
        for columns, entry in self.groups:
            components = [
                Scaled(columns, entry, np.diag(inflation[columns])) if part.first == entry else part
                for part in components
            ]
        return replace(self, components=components, inflation=inflation)

    def declare(self, *hyperparameters: Hyperparameter) -> int:
        """Append entries to θ, and return the position of the first."""
        self.hyperparameters.extend(hyperparameters)
        return len(self.hyperparameters) - len(hyperparameters)

    def include(self, weights: np.ndarray) -> None:
        """Add one curve, with a standard normal coefficient. Groups stay independent of it."""
        weights = weights[: len(self.fixed)].copy()
        for part in self._dense_components:
            if isinstance(part, Repeated):
                weights[part.columns] = 0
        self.fixed += np.outer(weights, weights)

    @cached_property
    def blocks(self) -> Sequence[slice]:
        """The diagonal blocks outside which K is zero."""
        if len(self.fixed) <= 2 * _SMALLEST_BLOCK:
            return (slice(None),)
        filled = self.fixed != 0
        for part in self._dense_components:
            block = filled[part.columns, part.columns]
            groups = part.groups if isinstance(part, Repeated) else 1
            owner = np.arange(len(block)) * groups // len(block)
            block |= owner[:, None] == owner
        return _diagonal_blocks(filled)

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
        """Return log p(θ), and that of the groups' inflation, up to a constant."""
        total = float(self.hyperprior.kernel(theta[self.free]).sum())
        if self.inflation is None:
            return total
        excess = np.log(self.inflation) + 1 / self.inflation - 1
        return total - GROUP_DEGREES_OF_FREEDOM / 2 * excess.sum()

    def covariance(self, theta: np.ndarray) -> np.ndarray:
        """Return K(θ) for the dense weights."""
        covariance = self.fixed.copy()
        for component in self._dense_components:
            covariance[component.columns, component.columns] += component.matrix(theta)
        covariance.reshape(-1)[:: len(covariance) + 1] *= 1 + RELATIVE_JITTER
        return covariance

    def derivatives(self, theta: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yield each component's entries of θ, its columns, and its derivative in each entry."""
        for component in self._dense_components:
            derivatives = component.derivatives(theta)
            entries = slice(component.first, component.first + len(derivatives))
            yield entries, component.columns, derivatives

    def block_covariance(self, theta: np.ndarray) -> Blocks:
        """Return K(θ) for the wide blocks."""
        assert self.layout is not None
        covariance = Blocks.diagonal(self.pooled_fixed, self.layout, padding=1)
        for part, first, blocks, slots in self._block_components:
            covariance.values[blocks, slots, slots] += part.matrix(theta[first:])
        np.einsum("gii->gi", covariance.values)[:] *= 1 + RELATIVE_JITTER
        return covariance

    def block_derivatives(
        self, theta: np.ndarray
    ) -> Iterator[tuple[slice, slice, slice, np.ndarray]]:
        """Do as `derivatives` does for the wide blocks, giving the blocks and the slots in them."""
        for part, first, blocks, slots in self._block_components:
            derivatives = part.derivatives(theta[first:])
            yield slice(first, first + len(derivatives)), blocks, slots, derivatives

    def root(self, theta: np.ndarray) -> PriorRoot:
        """Factor the prior at θ."""
        pooled_sd = 1.0 if self.pooled is None else np.exp(theta[self.pooled])
        if self.inflation is not None and self.pooled is not None:
            pooled_sd *= np.sqrt(self.inflation[len(self.fixed) :])
        lower = self.covariance(theta)
        for block in self.blocks:
            lower[block, block] = cholesky(lower[block, block])
        if self.layout is not None:
            own = self.block_covariance(theta)
            return PriorRoot(lower, own.holding(np.linalg.cholesky(own.values)), self.blocks)
        return PriorRoot(lower, pooled_sd, self.blocks)

    def to_dense(self) -> "Prior":
        """Return the same prior with its wide blocks among the dense weights."""
        fixed = block_diagonal([self.fixed, np.diag(self.pooled_fixed)])
        return replace(self, fixed=fixed, layout=None, pooled_fixed=np.empty(0))

    def held(self, theta: np.ndarray) -> "Prior":
        """Return the prior with every hyperparameter fixed at θ."""
        pairs = zip(self.hyperparameters, theta, strict=True)
        entries = [entry._replace(start=value, free=False) for entry, value in pairs]
        return Prior(self.covariance(theta), [], entries, self.pooled)

    def values(self, theta: np.ndarray, term: str, kind: str) -> list[float]:
        """Return a term's standardised amplitude, or its lengthscales."""
        return [math.exp(theta[j]) for j in self._entries.get((term, kind), ())]

    @cached_property
    def _entries(self) -> dict[tuple[str, str], list[int]]:
        entries: dict[tuple[str, str], list[int]] = {}
        for j, entry in enumerate(self.hyperparameters):
            entries.setdefault((entry.term, entry.kind), []).append(j)
        return entries

    @property
    def _dense_components(self) -> list[Component]:
        if self.layout is None:
            return self.components
        return [part for part in self.components if part.columns.start < len(self.fixed)]

    @cached_property
    def _block_components(self) -> list[tuple[Component | Correlated, int, slice, slice]]:
        """Each part, the entry of θ from which it counts, its blocks, and its slots in them."""
        assert self.layout is not None
        found: list[tuple[Component | Correlated, int, slice, slice]] = []
        for part in self.components:
            start, stop = part.columns.start - len(self.fixed), part.columns.stop - len(self.fixed)
            if start < 0:
                continue
            block, slot = divmod(int(self.layout.cells[start]), self.layout.width)
            if isinstance(part, Repeated):
                slots = slice(slot, slot + (stop - start) // part.groups)
                found.append((part.part, part.first, slice(None), slots))
            else:
                blocks, slots = slice(block, block + 1), slice(slot, slot + stop - start)
                found.append((part._replace(first=0), part.first, blocks, slots))
        return found
