"""The posterior of the weights at every τ, as Gaussians or as draws. Units are standardised."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqr._maths.gaussian import Gaussian


def bridge_normals(
    taus: np.ndarray, rng: np.random.Generator, shape: tuple[int, ...]
) -> np.ndarray:
    """Draw standard normals, of shape (τ, *shape), correlated as quantile estimates are.

    For τ₁ < τ₂ the correlation is √(τ₁(1−τ₂)/(τ₂(1−τ₁))), a Markov chain in τ.
    """
    normals = rng.standard_normal((len(taus), *shape))
    odds = taus / (1 - taus)
    for k, ratio in enumerate(odds[:-1] / odds[1:]):
        normals[k + 1] = np.sqrt(ratio) * normals[k] + np.sqrt(1 - ratio) * normals[k + 1]
    return normals


def draw_inherited(
    inherited: list[Gaussian], rng: np.random.Generator, shape: tuple[int, ...]
) -> np.ndarray:
    """Draw the pilot's uncertainty as (*shape, τ, weights), from normals that all τ share."""
    first = inherited[0]
    normals = rng.standard_normal((*shape, first.root.shape[1]))
    pooled = rng.standard_normal((*shape, len(first.pooled_sd)))
    return np.stack([part.at(normals, pooled) for part in inherited], axis=-2)


@dataclass(frozen=True)
class GaussianWeights:
    """Each τ's own Gaussian, plus any uncertainty that all τ inherit from the pilot."""

    taus: np.ndarray
    own: list[Gaussian]
    inherited: list[Gaussian] | None

    @property
    def means(self) -> np.ndarray:
        """The posterior means, with shape (τ, weights)."""
        return np.array([own.mean for own in self.own])

    @cached_property
    def marginals(self) -> list[Gaussian]:
        """The whole posterior at each τ."""
        if self.inherited is None:
            return self.own
        return [
            Gaussian(
                own.mean,
                np.transpose(np.linalg.qr(np.hstack([own.root, more.root]).T, mode="r")),
                np.hypot(own.pooled_sd, more.pooled_sd),
            )
            for own, more in zip(self.own, self.inherited, strict=True)
        ]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw weights jointly across τ, with shape (1, count, τ, weights)."""
        p, size = self.own[0].dense_size, len(self.own[0].mean)
        normals = bridge_normals(self.taus, rng, (count, size))
        draws = np.empty((count, len(self.taus), size))
        for k, (own, root) in enumerate(zip(self.own, self._aligned_roots, strict=True)):
            draws[:, k] = own.mean + normals[k, :, :p] @ root.T
            draws[:, k, p:] += own.pooled_sd * normals[k, :, p:]
        if self.inherited is not None:
            draws += draw_inherited(self.inherited, rng, (count,))
        return draws[None]

    @cached_property
    def _aligned_roots(self) -> list[np.ndarray]:
        """Rotate each root so that one normal vector moves every τ's curve the same way.

        In coordinates that whiten the mean covariance, each root is made symmetric.
        """
        if len(self.own) == 1:
            return [self.own[0].root]
        p = self.own[0].dense_size
        common = np.transpose(
            np.linalg.qr(np.hstack([own.root[:p] for own in self.own]).T, mode="r")
        )
        common *= np.sign(common.diagonal())
        roots = []
        for own in self.own:
            left, _, right = np.linalg.svd(np.linalg.solve(common, own.root[:p]))
            roots.append(own.root @ (left @ right).T)
        return roots


@dataclass(frozen=True)
class DrawnWeights:
    """Draws with shape (chain, draw, τ, weights)."""

    draws: np.ndarray

    @property
    def means(self) -> np.ndarray:
        """The posterior means, with shape (τ, weights)."""
        return self.draws.mean(axis=(0, 1))

    def draw(self, rng: np.random.Generator, count: int | None) -> np.ndarray:
        """Return the draws, thinned evenly to about `count` in all if that is given."""
        chains, length = self.draws.shape[:2]
        if count is None:
            return self.draws
        if count > chains * length:
            raise ValueError(
                f"The fit holds {chains * length} draws, and {count} were asked for. "
                f"Fit again with a larger draws=."
            )
        return self.draws[:, np.linspace(0, length - 1, -(-count // chains)).astype(int)]


Weights = GaussianWeights | DrawnWeights
