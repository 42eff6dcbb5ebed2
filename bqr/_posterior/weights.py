"""The posterior of the weights at every τ, as Gaussians or as draws. Units are standardised."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from bqr._maths.gaussian import Gaussian, Ties, root_rows
from bqr._posterior.lazy_draws import LazyDraws, group_normals

_MOST_TRIANGULAR = 500
"""A triangular root is narrower, but with more weights it costs more to find than it saves."""
_MOST_EAGER_GROUPS = 1000


class Draws(NamedTuple):
    """Weights with shape (chain, draw, τ, weights), and stage 1's normals z for each draw.

    The weights of very many groups are `LazyDraws`.
    """

    weights: Any
    normals: np.ndarray | None = None


def bridge_normals(
    taus: np.ndarray, rng: np.random.Generator, shape: tuple[int, ...]
) -> np.ndarray:
    """Draw standard normals, of shape (τ, *shape), correlated as quantile estimates are.

    For τ₁ < τ₂ the correlation is √(τ₁(1−τ₂)/(τ₂(1−τ₁))), a Markov chain in τ.
    """
    return _chained(taus, rng.standard_normal((len(taus), *shape)))


def _neighbour_correlations(taus: np.ndarray) -> np.ndarray:
    odds = taus / (1 - taus)
    return np.sqrt(odds[:-1] / odds[1:])


def _chained(taus: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Turn the chain's independent steps, along the first axis, into its values, in place."""
    for k, rho in enumerate(_neighbour_correlations(taus)):
        steps[k + 1] = rho * steps[k] + np.sqrt(1 - rho**2) * steps[k + 1]
    return steps


def draw_inherited(
    inherited: list[Gaussian], rng: np.random.Generator, shape: tuple[int, ...]
) -> Draws:
    """Draw stage 1's error at each τ, from normals that all τ share."""
    first = inherited[0]
    normals = rng.standard_normal((*shape, first.root.shape[1]))
    pooled = rng.standard_normal((*shape, len(first.pooled_sd)))
    return Draws(np.stack([part.at(normals, pooled) for part in inherited], axis=-2), normals)


@dataclass(frozen=True)
class GaussianWeights:
    """Each τ's own Gaussian, plus any error that all τ inherit from stage 1.

    The own parts are correlated as in `bridge_normals`. If the curves are those of the pinball
    loss alone, `bridged` says that this holds of the whole errors instead.
    """

    taus: np.ndarray
    own: list[Gaussian]
    inherited: list[Gaussian] | None
    bridged: bool = False

    @cached_property
    def means(self) -> np.ndarray:
        """The posterior means, with shape (τ, weights)."""
        return np.array([own.mean for own in self.own])

    @property
    def is_lazy(self) -> bool:
        """Whether it has so many groups that it draws only those that are read."""
        own = self.own[0]
        return own.pooled_sd.size > _MOST_EAGER_GROUPS or len(own.root) < len(own.mean)

    @cached_property
    def marginals(self) -> list[Gaussian]:
        """The whole posterior at each τ."""
        if self.inherited is None:
            return self.own
        found = []
        for own, more in zip(self.own, self.inherited, strict=True):
            root = np.hstack([own.root, more.root])
            if self.bridged or len(root) <= _MOST_TRIANGULAR:
                root = np.transpose(np.linalg.qr(root.T, mode="r"))
            found.append(Gaussian(own.mean, root, np.hypot(own.pooled_sd, more.pooled_sd)))
        return found

    def draw(self, rng: np.random.Generator, count: int, ties: Ties | None = None) -> Draws:
        """Draw weights jointly across τ, as one chain."""
        if self.is_lazy:
            return self._draw_lazily(rng, count, ties)
        p, size = self.own[0].dense_size, len(self.own[0].mean)
        steps, shared = rng.standard_normal((len(self.taus), count, size)), None
        if self.bridged:
            loadings, kept = self._loadings
            shared = rng.standard_normal((1, count, len(kept)))
            steps += (shared[0] - (steps @ loadings).sum(axis=0) @ kept) @ loadings.swapaxes(1, 2)
        normals, draws = _chained(self.taus, steps), np.empty((1, count, len(self.taus), size))
        for k, (own, root) in enumerate(zip(self.own, self._aligned_roots, strict=True)):
            draws[0, :, k] = own.mean + normals[k, :, :p] @ root.T
            draws[0, :, k, p:] += own.pooled_sd * normals[k, :, p:]
        if self.inherited is not None and not self.bridged:
            errors, shared = draw_inherited(self.inherited, rng, (1, count))
            draws += errors
        return Draws(draws, shared)

    def _draw_lazily(self, rng: np.random.Generator, count: int, ties: Ties | None) -> Draws:
        levels, p, seed = len(self.taus), self.own[0].dense_size, int(rng.integers(2**63))
        normals, shared = bridge_normals(self.taus, rng, (count, p)), None
        if self.inherited is not None:
            shared = rng.standard_normal((1, count, self.inherited[0].root.shape[1]))

        # Each τ asks for the same places in turn.
        @lru_cache(maxsize=1)
        def draw_at(key: bytes) -> np.ndarray:
            places = np.frombuffer(key, dtype=np.int64)
            pooled, draws = places >= p, np.empty((count, levels, len(places)))
            groups = places[pooled] - p
            noise = group_normals(seed, groups, (levels + 1) * count).reshape(levels + 1, count, -1)
            _chained(self.taus, noise[:levels])
            for k, (own, root) in enumerate(zip(self.own, self._aligned_roots, strict=True)):
                draws[:, k] = own.mean[places] + normals[k] @ root_rows(root, places, ties).T
                draws[:, k, pooled] += own.pooled_sd[groups] * noise[k]
                if self.inherited is not None and shared is not None:
                    error = self.inherited[k]
                    draws[:, k] += shared[0] @ root_rows(error.root, places, ties).T
                    draws[:, k, pooled] += error.pooled_sd[groups] * noise[-1]
            return draws.reshape(-1, len(places))

        rows = np.arange(count * levels).reshape(1, count, levels)
        lazy = LazyDraws(
            lambda places: draw_at(places.astype(np.int64).tobytes()), rows, self.means.shape[1]
        )
        return Draws(lazy, shared)

    def covariance_with(self, k: int, direction: np.ndarray) -> np.ndarray:
        """Return the covariance of one τ's weights with direction·z."""
        assert self.inherited is not None
        return self.inherited[k].root @ direction

    def covariance(self) -> np.ndarray:
        """Return the covariance of dense weights, with shape (τ, weights, τ, weights)."""
        chain, roots = _chained(self.taus, np.eye(len(self.taus))), np.array(self._aligned_roots)
        total = np.tensordot(roots, roots, (2, 2)) * (chain @ chain.T)[:, None, :, None]
        if self.inherited is not None and not self.bridged:
            roots = np.array([part.root for part in self.inherited])
            total += np.tensordot(roots, roots, (2, 2))
        return total

    @cached_property
    def _aligned_roots(self) -> list[np.ndarray]:
        """Rotate each root so that one normal vector moves every τ's curve the same way.

        In coordinates that whiten the mean covariance, each root is made symmetric.
        """
        parts = self.marginals if self.bridged else self.own
        if len(parts) == 1:
            return [parts[0].root]
        p = parts[0].dense_size
        common = np.transpose(np.linalg.qr(np.hstack([q.root[:p] for q in parts]).T, mode="r"))
        common *= np.sign(common.diagonal())
        roots = []
        for q in parts:
            left, _, right = np.linalg.svd(np.linalg.solve(common, q.root[:p]))
            roots.append(q.root @ (left @ right).T)
        return roots

    @cached_property
    def _loadings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return C, the covariance of the chain's steps with z, and M = (I + √(I − CᵀC))⁻¹.

        For independent normals ξ, the steps Cz + (I − CMCᵀ)ξ are again standard normal.
        """
        assert self.inherited is not None
        pairs = zip(self._aligned_roots, self.inherited, strict=True)
        white = np.array([np.linalg.solve(root, part.root) for root, part in pairs])
        rho = _neighbour_correlations(self.taus)[:, None, None]
        white[1:] = (white[1:] - rho * white[:-1]) / np.sqrt(1 - rho**2)
        shares, axes = np.linalg.eigh(np.tensordot(white, white, ((0, 1), (0, 1))))
        # Under a wrong formula, z can claim to explain more of the steps than there is.
        white = white @ (axes / np.sqrt(np.maximum(shares, 1))) @ axes.T
        return white, axes / (1 + np.sqrt(np.maximum(1 - shares, 0))) @ axes.T


@dataclass(frozen=True)
class DrawnWeights:
    """The two fields of `Draws`, from a sampler."""

    draws: np.ndarray
    normals: np.ndarray | None = None

    @property
    def means(self) -> np.ndarray:
        """The posterior means, with shape (τ, weights)."""
        return self.draws.mean(axis=(0, 1))

    def covariance_with(self, k: int, direction: np.ndarray) -> np.ndarray:
        """Return the covariance of one τ's weights with direction·z."""
        scores = self.normals @ direction
        return np.tensordot(scores - scores.mean(), self.draws[:, :, k], 2) / scores.size

    def draw(self, rng: np.random.Generator, count: int | None) -> Draws:
        """Return the draws, thinned evenly to about `count` in all if that is given."""
        chains, length = self.draws.shape[:2]
        if count is None:
            return Draws(self.draws, self.normals)
        if count > chains * length:
            raise ValueError(
                f"The fit holds {chains * length} draws, and {count} were asked for. "
                f"Fit again with a larger draws=."
            )
        kept = np.linspace(0, length - 1, -(-count // chains)).astype(int)
        return Draws(self.draws[:, kept], None if self.normals is None else self.normals[:, kept])


Weights = GaussianWeights | DrawnWeights
