"""The posterior of the weights at every τ, as Gaussians or as draws. Units are standardised."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqr._maths.gaussian import Gaussian
from bqr._maths.precision import flatten
from bqr._posterior.draws import Draws, group_normals

_MOST_TRIANGULAR = 500
"""A triangular root is narrower, but with more weights it costs more to find than it saves."""
_MOST_DRAWN_AT_ONCE = 1000
"""With more weights than this in the groups, a group's are drawn only when they are asked for."""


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
) -> tuple[np.ndarray, np.ndarray]:
    """Draw stage 1's error at each τ, and return it with the normals that all τ share."""
    normals = rng.standard_normal((*shape, inherited[0].root.shape[1]))
    in_groups = rng.standard_normal((*shape, *inherited[0].own.shape[::2]))
    return np.stack([part.at(normals, in_groups) for part in inherited], axis=-2), normals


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

    @cached_property
    def marginals(self) -> list[Gaussian]:
        """The whole posterior at each τ."""
        if self.inherited is None:
            return self.own
        sums = list(map(Gaussian.plus, self.own, self.inherited))
        if self.bridged or (len(sums[0].root) <= _MOST_TRIANGULAR and not sums[0].own.size):
            return [q.triangular() for q in sums]
        return sums

    @property
    def drawn_at_once(self) -> int:
        """The number of weights at each τ that `draw` holds in memory."""
        return len(self.own[0].root if self._draws_groups_on_demand else self.own[0].mean)

    @property
    def _draws_groups_on_demand(self) -> bool:
        return self.own[0].group_means.size > _MOST_DRAWN_AT_ONCE

    def draw(self, rng: np.random.Generator, count: int) -> Draws:
        """Draw weights jointly across τ, as one chain."""
        parts, errors = self._aligned, None if self.bridged else self.inherited
        levels, (p, rank), (total, _, width) = len(parts), parts[0].root.shape, parts[0].own.shape
        more = errors[0].own.shape[2] if errors else 0
        # The order in which normals are drawn decides the bands that a saved fit's seed gives.
        on_demand = self._draws_groups_on_demand
        seed, at_once = (int(rng.integers(2**63)), 0) if on_demand else (0, total)
        steps, shared = rng.standard_normal((levels, count, rank + at_once * width)), None
        if self.bridged:
            loadings, kept = self._loadings
            shared = rng.standard_normal((count, len(kept)))
            dense_steps = steps[..., :rank]
            dense_steps += (shared - (dense_steps @ loadings).sum(axis=0) @ kept) @ loadings.mT
        elif errors:
            shared = rng.standard_normal((count, errors[0].root.shape[1]))
        normals, own_normals = np.split(_chained(self.taus, steps), [rank], axis=2)
        own_normals = own_normals.reshape(levels, count, at_once, width).transpose(0, 2, 3, 1)
        error_normals = rng.standard_normal((count, at_once, more)).transpose(1, 2, 0)
        dense = np.empty((1, count, levels, p))
        for k, q in enumerate(parts):
            dense[0, :, k] = q.mean[:p] + normals[k] @ q.root.T
            if errors and shared is not None:
                dense[0, :, k] += shared @ errors[k].root.T

        def normals_of(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if not on_demand:
                return own_normals[:, groups], error_normals[groups]
            each = levels * width + max(more, 1)
            noise = group_normals(seed, groups, each * count).reshape(len(groups), each, count)
            own = np.array(np.split(noise[:, : levels * width], levels, axis=1))
            return _chained(self.taus, own), noise[:, levels * width :]

        def in_groups(groups: np.ndarray) -> np.ndarray:
            (own, inherited), found = normals_of(groups), []
            for k, q in enumerate(parts):
                values = _in_groups(q, groups, normals[k], own[k])
                if errors and shared is not None:
                    values += _in_groups(errors[k], groups, shared, inherited)
                found.append(values)
            return np.array(found).transpose(2, 0, 1)[None]

        return Draws(dense, in_groups, None if shared is None else shared[None])

    def covariance_with(self, k: int, direction: np.ndarray) -> np.ndarray:
        """Return the covariance of one τ's weights with direction·z."""
        assert self.inherited is not None
        error = self.inherited[k]
        return error.at(direction, np.zeros(error.own.shape[::2]))

    def covariance(self) -> np.ndarray:
        """Return the covariance of dense weights, with shape (τ, weights, τ, weights)."""
        chain, roots = (
            _chained(self.taus, np.eye(len(self.taus))),
            np.array([q.root for q in self._aligned]),
        )
        total = np.tensordot(roots, roots, (2, 2)) * (chain @ chain.T)[:, None, :, None]
        if self.inherited is not None and not self.bridged:
            roots = np.array([part.root for part in self.inherited])
            total += np.tensordot(roots, roots, (2, 2))
        return total

    @cached_property
    def _aligned(self) -> list[Gaussian]:
        """Rotate each τ's normals so that one vector of them moves every curve the same way.

        In coordinates that whiten the mean covariance, each root is made symmetric.
        """
        parts = self.marginals if self.bridged else self.own
        if len(parts) == 1:
            return parts
        shared = _rotations([q.root for q in parts])
        own = (
            _rotations([q.own for q in parts]) if parts[0].own.shape[1] > 1 else [None] * len(parts)
        )
        return list(map(Gaussian.mixed, parts, shared, own))

    @cached_property
    def _loadings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return C, the covariance of the chain's steps with z, and M = (I + √(I − CᵀC))⁻¹.

        For independent normals ξ, the steps Cz + (I − CMCᵀ)ξ are again standard normal.
        """
        assert self.inherited is not None
        pairs = zip(self._aligned, self.inherited, strict=True)
        white = np.array([np.linalg.solve(q.root, error.root) for q, error in pairs])
        rho = _neighbour_correlations(self.taus)[:, None, None]
        white[1:] = (white[1:] - rho * white[:-1]) / np.sqrt(1 - rho**2)
        shares, axes = np.linalg.eigh(np.tensordot(white, white, ((0, 1), (0, 1))))
        # Under a wrong formula, z can claim to explain more of the steps than there is.
        white = white @ (axes / np.sqrt(np.maximum(shares, 1))) @ axes.T
        return white, axes / (1 + np.sqrt(np.maximum(1 - shares, 0))) @ axes.T


def _rotations(roots: list[np.ndarray]) -> list[np.ndarray]:
    """Return the rotation of each root, or each stack of roots, that aligns it with the others."""
    common = np.matrix_transpose(np.linalg.qr(np.concatenate(roots, axis=-1).mT, mode="r"))
    common *= np.sign(common.diagonal(0, -2, -1))[..., None, :]
    turns = []
    for root in roots:
        left, _, right = np.linalg.svd(np.linalg.solve(common, root), full_matrices=False)
        turns.append((left @ right).mT)
    return turns


def _in_groups(q: Gaussian, groups: np.ndarray, shared: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return some groups' (weights, draws), at normals (draws, rank) and (groups, rank, draws)."""
    values = flatten(q.group_means[groups, :, None] + q.own[groups] @ own)
    return values + flatten(q.cross[groups]) @ shared[:, : q.cross.shape[2]].T


@dataclass(frozen=True)
class DrawnWeights:
    """A sampler's draws, with shape (chain, draw, τ, weights), and stage 1's normals for each.

    A sampler draws each τ on its own. Its `moments` are the Gaussians that couple them.
    """

    draws: np.ndarray
    normals: np.ndarray | None = None
    moments: GaussianWeights | None = None

    @cached_property
    def means(self) -> np.ndarray:
        """The posterior means, with shape (τ, weights)."""
        return self.draws.mean(axis=(0, 1))

    def covariance_with(self, k: int, direction: np.ndarray) -> np.ndarray:
        """Return the covariance of one τ's weights with direction·z."""
        scores = self.normals @ direction
        return np.tensordot(scores - scores.mean(), self.draws[:, :, k], 2) / scores.size

    def thinned(self, count: int | None) -> "DrawnWeights":
        """Thin the draws evenly to about `count` in all, if that is given."""
        chains, length = self.draws.shape[:2]
        if count is None:
            return self
        if count > chains * length:
            raise ValueError(
                f"The fit holds {chains * length} draws, and {count} were asked for. "
                f"Fit again with a larger draws=."
            )
        kept = np.linspace(0, length - 1, -(-count // chains)).astype(int)
        return DrawnWeights(
            self.draws[:, kept], None if self.normals is None else self.normals[:, kept]
        )


Weights = GaussianWeights | DrawnWeights
