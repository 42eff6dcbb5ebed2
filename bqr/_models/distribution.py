"""Stage 1, the distribution model: y = g(x) + s(x)·e, where e has the law of `noise` at skew k(x).

g, log s and k each have the formula's terms. Its weights are, in order: the dense ones of the three
curves, the law's γ, and any pooled ones of g and of log s. Units are standardised.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.linalg import chunks
from bqr._models import hyperpriors
from bqr._models.hyperpriors import LOG_SCALE, SKEW
from bqr._models.noise import CENTRES, SKEWS, Noise, log_density
from bqr._terms.design import Design
from bqr._terms.kernels import Geometry
from bqr._terms.prior import Hyperparameter, Prior, Scaled
from bqr._terms.terms import Hyperpriors

LEAST_SCALE = 1e-5
"""Noise below this share of the spread of y is not resolved."""
_NO_QUADRATURE = np.zeros((1, 1)), np.ones(1)
_QUADRATURE = np.array([[-(3**0.5)], [0], [3**0.5]]), np.array([1, 4, 1]) / 6
"""Gauss–Hermite quadrature over a standard normal."""
_MOST_LOG_SCALE, _MOST_SKEW = 30, 5
"""A trial step may go anywhere. These keep its arithmetic finite."""
_MOST_SKEW_WEIGHTS = 50
"""A term with more levels than this has too few rows in each to show a skew."""


class Block(NamedTuple):
    """Some rows, as a likelihood reads them. `bounds` are as in `Rows`."""

    features: Features
    y: np.ndarray
    counts: np.ndarray
    bounds: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Block":
        """Select rows."""
        bounds = None if self.bounds is None else self.bounds[:, rows]
        return Block(self.features.take(rows), self.y[rows], self.counts[rows], bounds)


@dataclass(frozen=True)
class Observations:
    """All the rows. In the information, each `sampled` one stands for `expansion` of them.

    `rounding` is the variance that rounding of y hides.
    """

    whole: Block
    sampled: np.ndarray | slice
    expansion: np.ndarray
    rounding: float

    @cached_property
    def sample(self) -> Block:
        """The sampled rows."""
        return self.whole.take(self.sampled)

    @cached_property
    def expanded(self) -> Block:
        """The sampled rows, each counted for those that it stands for."""
        return self.sample._replace(counts=self.sample.counts * self.expansion)

    @cached_property
    def rest(self) -> Block | None:
        """The other rows, if there are any. The sampled ones count for nothing here."""
        if isinstance(self.sampled, slice):
            return None
        counts = self.whole.counts.copy()
        counts[self.sampled] = 0
        return self.whole._replace(counts=counts)


class Curve(NamedTuple):
    """g, log s or k. `lift` turns its dense weights into those of g's design."""

    name: str
    design: Design
    lift: np.ndarray
    prior: Prior
    columns: slice
    pooled: slice | None
    entries: slice

    @property
    def positions(self) -> np.ndarray | slice:
        """The places of all its weights."""
        return np.r_[self.columns, self.pooled] if self.pooled else self.columns


@dataclass(frozen=True)
class DistributionModel:
    """The log posterior, on one design."""

    design: Design
    location_hyperpriors: Hyperpriors

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        """g, log s and k. The last two are smoother than g, so they have smaller bases."""
        design, curves, column, entry = self.design, [], 0, 0
        main, adopt = self.location_hyperpriors, hyperpriors.with_lengthscales_of
        parts = [
            ("", design, np.eye(design.dense_size), main),
            (
                "log-scale ",
                *design.coarsened(self.scale_basis_size, np.inf),
                adopt(main, LOG_SCALE),
            ),
            ("skew ", *design.coarsened(_skew_basis_size, _MOST_SKEW_WEIGHTS), adopt(main, SKEW)),
        ]
        group = sum(part[1].dense_size for part in parts) + len(CENTRES)
        for name, own, lift, defaults in parts:
            prior, groups = own.prior(defaults), own.size - own.dense_size
            columns = slice(column, column := column + own.dense_size)
            pooled = slice(group, group := group + groups) if groups else None
            entries = slice(entry, entry := entry + len(prior.hyperparameters))
            curves.append(Curve(name, own, lift, prior, columns, pooled, entries))
        return tuple(curves)

    @cached_property
    def gamma(self) -> slice:
        """The place of γ among the weights."""
        start = self.curves[-1].columns.stop
        return slice(start, start + len(CENTRES))

    @cached_property
    def prior(self) -> Prior:
        """The prior of all the weights."""
        priors = [curve.prior for curve in self.curves]
        return Prior.side_by_side([*priors, _gamma_prior()], self._groups)

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The entries of θ, each named after its curve."""
        named = [
            h._replace(kind=c.name + h.kind) for c in self.curves for h in c.prior.hyperparameters
        ]
        return named + _gamma_prior().hyperparameters

    @staticmethod
    def scale_basis_size(size: int, inputs: int) -> int:
        """Return the size of a GP's basis in log s, from its size in g."""
        return max(12, int(0.6 * size if inputs == 1 else 4 * size**0.5))

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.gamma.stop + 2 * self._groups

    def lifted(self, weights: np.ndarray) -> np.ndarray:
        """Return the three curves' weights in g's design. `weights` may have a second axis."""
        p, lifted = self.design.dense_size, np.zeros((3, self.design.size, *weights.shape[1:]))
        for own, curve in zip(lifted, self.curves, strict=True):
            own[:p] = curve.lift @ weights[curve.columns]
            if curve.pooled:
                own[p:] = weights[curve.pooled]
        return lifted

    def location(self, posterior: Gaussian) -> Gaussian:
        """Return the posterior of g's weights."""
        rows, (mean, root, pooled_sd) = self.curves[0].positions, posterior
        return Gaussian(mean[rows], root[rows], pooled_sd[: self._groups])

    def at(self, weights: np.ndarray, features: Features) -> tuple[np.ndarray, ...]:
        """Return g, s and k at some rows."""
        g, log_s, k = features.dot(self.lifted(weights).T).T
        s = np.exp(np.minimum(np.maximum(log_s, -_MOST_LOG_SCALE), _MOST_LOG_SCALE))
        return g, s, np.minimum(np.maximum(k, -_MOST_SKEW), _MOST_SKEW)

    def normal_scores(self, weights: np.ndarray, block: Block) -> np.ndarray:
        """Return Φ⁻¹(F(y)) for each row."""
        noise, scores = Noise(weights[self.gamma]), np.empty(len(block.y))
        for rows, (features, y, *_) in _pieces(block):
            g, s, k = self.at(weights, features)
            scores[rows] = noise.normal_scores((y - g) / s, k)
        return scores

    def log_likelihood(
        self, weights: np.ndarray, data: Observations, variance: np.ndarray, *, slopes: bool = True
    ) -> tuple[float, np.ndarray]:
        """Return Σ count·⟨log p(y)⟩ and its gradient, which is zero without `slopes`.

        The mean is over the rounding of y, and at the sampled rows over g's `variance` too.
        """
        noise, total, gradient = Noise(weights[self.gamma]), 0.0, np.zeros(self.size)
        floor, by_lifted = data.rounding + LEAST_SCALE**2, np.zeros((3, self.design.size))
        sd = np.sqrt(variance + floor)
        pieces = [(piece, sd[rows]) for rows, piece in _pieces(data.sample)]
        if data.rest is not None:
            pieces += [(piece, data.rounding**0.5) for _, piece in _pieces(data.rest)]
        for (features, y, counts, _), sd in pieces:
            g, s, k = self.at(weights, features)
            nodes, mass = _QUADRATURE if np.any(sd) else _NO_QUADRATURE
            e = (y - g + nodes * sd) / s
            if slopes:
                values, scores, by_gamma = noise.scores(e, k, mass[:, None] * counts)
                scores = mass @ scores * counts
                scores[0] /= s
                by_lifted += features.collect(scores)
                gradient[self.gamma] += by_gamma
            else:
                values = log_density(e, k, noise.gamma)
            total += (mass @ values - np.log(s)) @ counts
        p = self.design.dense_size
        for own, curve in zip(by_lifted, self.curves, strict=True):
            gradient[curve.columns] = own[:p] @ curve.lift
            if curve.pooled:
                gradient[curve.pooled] = own[p:]
        return float(total), gradient

    def information(self, weights: np.ndarray, block: Block) -> Gram:
        """Return the Fisher information about the weights."""
        features, _, counts, _ = block
        _, s, k = self.at(weights, features)
        table, p = Noise(weights[self.gamma]).information(), self.design.dense_size
        position = np.interp(k, SKEWS, np.arange(len(SKEWS)))
        used = np.arange(int(position.min()), int(np.ceil(position.max())) + 1)
        # Each row's count is shared between the two nearest skews of the table.
        shares = np.maximum(1 - np.abs(position - used[:, None]), 0) * counts
        per_row = (table.curves[used].reshape(-1, 9).T @ shares).reshape(3, 3, -1)
        per_row[0] /= s
        per_row[:, 0] /= s

        columns, diagonals = np.empty((self.size, self.gamma.stop)), {}
        for (i, a), (j, b) in combinations_with_replacement(enumerate(self.curves), 2):
            gram, diagonals[i, j], _ = features.gram(per_row[i, j])
            right = gram @ b.lift if j else gram
            columns[a.columns, b.columns] = dense = a.lift.T @ right[:p] if i else right[:p]
            columns[b.columns, a.columns] = dense.T
            if a.pooled:
                columns[a.pooled, b.columns] = right[p:]
            if b.pooled:
                columns[b.pooled, a.columns] = gram[p:] @ a.lift
        sums = features.collect(shares)
        for i, curve in enumerate(self.curves):
            cross = (sums if i else features.collect(shares / s)).T @ table.cross[used, i]
            columns[curve.columns, self.gamma] = dense = curve.lift.T @ cross[:p]
            columns[self.gamma, curve.columns] = dense.T
            if curve.pooled:
                columns[curve.pooled, self.gamma] = cross[p:]
        columns[self.gamma, self.gamma] = counts.sum() * table.gamma
        return Gram(columns, np.concatenate([diagonals[0, 0], diagonals[1, 1]]), diagonals[0, 1])

    @property
    def _groups(self) -> int:
        return self.design.size - self.design.dense_size


def _pieces(block: Block) -> Iterator[tuple[slice, Block]]:
    parts = list(chunks(len(block.y), 32))
    return ((rows, block.take(rows) if parts[1:] else block) for rows in parts)


def _skew_basis_size(size: int, inputs: int) -> int:
    return 3 + 2 * inputs


@cache
def _gamma_prior() -> Prior:
    """γ is a GP in t′ with a learnt amplitude, plus a ramp into each tail for its weight."""
    t = CENTRES[:, None]
    ramps = np.clip((np.hstack([-t, t]) - 0.5) / 1.5, 0, 1)
    both = ramps.sum(axis=1)
    prior = Prior(0.5**2 * np.outer(both, both) + 0.3**2 * ramps @ ramps.T)
    density = hyperpriors.NOISE_AMPLITUDE
    first = prior.declare(
        Hyperparameter("noise", "amplitude", "", 1, density, density.mode(), True)
    )
    shape = Geometry("matern32").correlation(t, t, np.array([0.8]))
    prior.components.append(Scaled(slice(0, len(t)), first, shape))
    return prior
