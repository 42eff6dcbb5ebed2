"""Weights u = L(θ)z, and the map to their standard normals z from what a sampler moves, ε.

Gaussian sites (H, η) from the default fit stand in for the rows, and give z a Gaussian at every θ.
With M = L's columns reversed and I + MᵀHM = CCᵀ, the reversed z is C⁻ᵀ(C⁻¹Mᵀη + ε). MC⁻ᵀ is then a
triangular root of the weights' own covariance, so at a fixed ε a change of θ leaves in place what
the data decide. That is centred where the data decide, non-centred where the prior does, and has no
funnel between.
"""

import threading
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from bqr._maths.blocks import variances
from bqr._maths.gaussian import Gram, Update
from bqr._maths.linalg import cholesky, invert_lower, solve_lower
from bqr._terms.prior import Prior


class StandIn(NamedTuple):
    """Sites on the dense weights alone, and sites on the pooled ones given the dense.

    The latter have the precision `diagonal`, and the shift `pooled_shift` − `cross`·u.
    """

    gram: np.ndarray
    shift: np.ndarray
    diagonal: np.ndarray
    cross: np.ndarray
    pooled_shift: np.ndarray

    @classmethod
    def of(cls, fitted: Update, gram: Gram) -> "StandIn":
        """Return the sites that give this posterior, in which the rows had the curvature `gram`."""
        (mean, root, own), p = fitted.posterior, len(fitted.white_mean)
        precision = 1 / variances(own)
        pull = np.linalg.solve(root[:p].T, root[p:].T).T
        dense = gram.columns[:p] + gram.columns[p:].T @ pull
        prior_shift = solve_lower(fitted.prior.lower, fitted.white_mean, transposed=True)
        return cls(
            (dense + dense.T) / 2,
            dense @ mean[:p] + prior_shift,
            np.maximum(precision - fitted.prior.pooled_sd**-2.0, 0),
            -precision[:, None] * pull,
            precision * (mean[p:] - pull @ mean[:p]),
        )


class _Factors(NamedTuple):
    """All that depends on θ alone: L before inflation, ω, M, MᵀHM, C⁻¹, C⁻¹Mᵀη, and log|∂z/∂ε|."""

    theta: np.ndarray
    lower: np.ndarray
    pooled_sd: np.ndarray
    root: np.ndarray
    curvature: np.ndarray
    inverse: np.ndarray
    centre: np.ndarray
    log_jacobian: float


@dataclass(frozen=True, eq=False)
class Whitening:
    """One posterior's map.

    Its methods take `logs`: the values of θ's `entries`, then the log of the factor on the prior
    variance of each `inflated` weight. An entry that the prior holds keeps its value in `theta`.
    """

    prior: Prior
    theta: np.ndarray
    entries: np.ndarray
    sites: StandIn
    inflated: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    _last: dict[int, tuple[bytes, _Factors]] = field(default_factory=dict, init=False)

    def without_sites(self) -> "Whitening":
        """Return the map under which z is ε."""
        return replace(self, sites=StandIn(*map(np.zeros_like, self.sites)))

    def place(self, logs: np.ndarray, epsilon: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return z, u and log|∂z/∂ε|."""
        at, p = self._factors(logs), len(self.prior.fixed)
        backwards = (at.centre + epsilon[:p][::-1]) @ at.inverse
        z, u = backwards[::-1], at.root @ backwards
        if at.pooled_sd.size:
            mean, variance = self._pooled(at, u)
            own = mean + np.sqrt(variance) * epsilon[p:]
            z, u = np.concatenate([z, own]), np.concatenate([u, at.pooled_sd * own])
        return z, u, at.log_jacobian

    def coordinates(self, logs: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the ε that `place` turns into z."""
        at, p = self._factors(logs), len(self.prior.fixed)
        backwards = z[:p][::-1]
        mean, variance = self._pooled(at, at.root @ backwards)
        dense = solve_lower(at.inverse, backwards, transposed=True) - at.centre
        return np.concatenate([dense[::-1], (z[p:] - mean) / np.sqrt(variance)])

    def slopes(
        self,
        logs: np.ndarray,
        epsilon: np.ndarray,
        by_z: np.ndarray,
        by_u: np.ndarray,
        by_jacobian: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn a gradient in the results of `place` into one in `logs` and ε.

        If A = LLᵀ, the gradient in A is L⁻ᵀΦ(LᵀL̄)L⁻¹, where L̄ is that in L, and Φ keeps the lower
        triangle and half of the diagonal (Murray 2016). This is applied to C, and then to L.
        """
        at, p = self._factors(logs), len(self.prior.fixed)
        shifted = at.centre + epsilon[:p][::-1]
        backwards, by_dense = shifted @ at.inverse, by_u[:p]
        by_pooled = by_log_sd = np.empty(0)
        if at.pooled_sd.size:
            mean, variance = self._pooled(at, at.root @ backwards)
            noise, by_own = np.sqrt(variance) * epsilon[p:], by_z[p:] + at.pooled_sd * by_u[p:]
            by_pooled = np.sqrt(variance) * by_own
            by_dense = by_dense - (variance * at.pooled_sd * by_own) @ self.sites.cross
            by_log_sd = by_u[p:] * at.pooled_sd * (mean + noise) + by_own * variance * mean
            by_log_sd += (variance - 1) * (by_own * (mean + noise) + by_jacobian)
        pulled = by_dense @ at.root
        b = at.inverse @ (by_z[:p][::-1] + pulled)
        by_epsilon = np.concatenate([b[::-1], by_pooled])
        if not logs.size:
            return logs, by_epsilon

        # −CᵀC̄, then the gradient in CCᵀ, and MᵀM̄.
        inner = np.array([shifted, b]).T @ np.array([b, at.centre])
        inner.reshape(-1)[:: p + 1] += by_jacobian
        inner *= _half_triangle(p)
        by_precision = at.inverse.T @ (inner + inner.T) @ at.inverse
        left, right = [pulled, self.sites.shift @ at.root], [backwards, b @ at.inverse]
        outer = np.array(left).T @ np.array(right) - at.curvature @ by_precision
        whiten = invert_lower(at.lower)
        by_covariance = whiten.T @ (outer[::-1, ::-1] * _half_triangle(p)) @ whiten

        by_theta = np.zeros(len(self.theta))
        for entries, columns, derivatives in self.prior.derivatives(at.theta):
            flat = derivatives.reshape(len(derivatives), -1)
            by_theta[entries] += flat @ by_covariance[columns, columns].ravel()
        if self.prior.pooled is not None:
            np.add.at(by_theta, np.broadcast_to(self.prior.pooled, by_log_sd.shape), by_log_sd)
        by_logs = by_theta[self.entries] * self._learnt
        if self.inflated.size:
            by_scale = ((by_covariance + by_covariance.T) @ at.lower * at.lower).sum(axis=1)
            by_logs = np.append(by_logs, np.append(by_scale, by_log_sd)[self.inflated] / 2)
        return by_logs, by_epsilon

    @cached_property
    def _learnt(self) -> np.ndarray:
        return np.isin(self.entries, self.prior.free)

    def _pooled(self, at: _Factors, dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of the pooled z, given the dense weights."""
        variance = 1 / (1 + self.sites.diagonal * at.pooled_sd**2)
        shift = self.sites.pooled_shift - self.sites.cross @ dense
        return variance * at.pooled_sd * shift, variance

    def _factors(self, logs: np.ndarray) -> _Factors:
        """Factor, unless this thread's chain has just done so: a gradient follows each value."""
        thread, key = threading.get_ident(), logs.tobytes()
        if (last := self._last.get(thread)) is None or last[0] != key:
            last = self._last[thread] = key, self._factor(logs)
        return last[1]

    def _factor(self, logs: np.ndarray) -> _Factors:
        theta, (gram, shift, diagonal, *_), count = self.theta.copy(), self.sites, len(self.entries)
        theta[self.entries[self._learnt]] = logs[:count][self._learnt]
        lower, pooled_sd, log_jacobian = cholesky(self.prior.covariance(theta)), diagonal, 0.0
        root, p = np.ascontiguousarray(lower[:, ::-1]), len(lower)
        if diagonal.size:
            pooled_sd = np.exp(theta[self.prior.pooled]) * np.ones(diagonal.size)
        if self.inflated.size:
            scales = np.ones(p + diagonal.size)
            scales[self.inflated] = np.exp(logs[count:] / 2)
            root, pooled_sd = scales[:p, None] * root, scales[p:] * pooled_sd
        if diagonal.size:
            log_jacobian = -0.5 * np.log1p(diagonal * pooled_sd**2).sum()
        curvature = root.T @ (gram @ root)
        precision = curvature.copy()
        # The excess over 1 outweighs rounding error when the data have next to no noise.
        precision.reshape(-1)[:: p + 1] += 1 + 1e-15 * curvature.trace()
        inverse = invert_lower(cholesky(precision))
        log_jacobian += np.log(inverse.diagonal()).sum()
        centre = inverse @ (shift @ root)
        return _Factors(theta, lower, pooled_sd, root, curvature, inverse, centre, log_jacobian)


@lru_cache(maxsize=4)
def _half_triangle(size: int) -> np.ndarray:
    return np.tri(size) - np.eye(size) / 2
