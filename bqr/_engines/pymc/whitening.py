"""Weights u = L(θ)z, and the map to their standard normals z from what a sampler moves, ε.

Gaussian sites (H, η) from the default fit stand in for the rows, and give z a Gaussian at every θ.
With M = L's columns reversed and I + MᵀHM = CCᵀ, the reversed z is C⁻ᵀ(C⁻¹Mᵀη + ε). MC⁻ᵀ is then a
triangular root of the weights' own covariance, so at a fixed ε a change of θ leaves in place what
the data decide. That is centred where the data decide, non-centred where the prior does, and has no
funnel between.
"""

from typing import NamedTuple

import numpy as np

from bqr._engines.pymc.calls import compiled, frozen
from bqr._engines.pymc.covariance import Components, covariance
from bqr._maths.blocks import variances
from bqr._maths.gaussian import Gram, Update
from bqr._maths.linalg import solve_lower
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


class Whitening(NamedTuple):
    """The maps of some posteriors, each with a row of `theta`, `entries` and all the `sites`.

    The functions below take a posterior k, and `logs`: the values of θ's `entries`, then the log of
    the factor on the prior variance of each `inflated` weight. An entry of −1 is held, at its value
    in `theta`. `pooled` has the entry of θ that holds each pooled weight's log sd.
    """

    priors: Components
    sites: StandIn
    theta: np.ndarray
    entries: np.ndarray
    pooled: np.ndarray
    inflated: np.ndarray

    @classmethod
    def of(
        cls,
        priors: list[Prior],
        sites: list[StandIn],
        theta: np.ndarray,
        entries: list[int],
        inflated: np.ndarray | tuple[()] = (),
    ) -> "Whitening":
        """Stack the posteriors' arrays."""
        pooled = -1 if priors[0].pooled is None else priors[0].pooled
        return cls(
            Components.of(priors),
            StandIn(*map(frozen, zip(*sites, strict=True))),
            frozen(theta),
            frozen([[j if j in prior.free else -1 for j in entries] for prior in priors], int),
            frozen(np.broadcast_to(pooled, sites[0].diagonal.shape), int),
            frozen(inflated, int),
        )

    def without_sites(self) -> "Whitening":
        """Return the maps under which z is ε."""
        return self._replace(sites=StandIn(*(frozen(0 * part) for part in self.sites)))


class _Factors(NamedTuple):
    """All that depends on θ alone: K and L before inflation, ω, M, MᵀHM, Mᵀη, C and C⁻¹."""

    theta: np.ndarray
    covariance: np.ndarray
    lower: np.ndarray
    pooled_sd: np.ndarray
    root: np.ndarray
    curvature: np.ndarray
    shift: np.ndarray
    factor: np.ndarray
    inverse: np.ndarray


@compiled
def place(maps: Whitening, k: int, logs: np.ndarray, epsilon: np.ndarray) -> tuple:
    """Return z, u and log|∂z/∂ε|."""
    at, z, u, total = _factors(maps, k, logs), epsilon.copy(), epsilon.copy(), 0.0
    p, shifted = len(at.root), at.inverse @ at.shift
    for i in range(p):
        shifted[i] += epsilon[p - 1 - i]
    backwards = shifted @ at.inverse
    dense = at.root @ backwards
    for i in range(p):
        z[i], u[i] = backwards[p - 1 - i], dense[i]
        total += np.log(at.inverse[i, i])
    for i, sd in enumerate(at.pooled_sd):
        mean, variance = _pooled(maps.sites, k, i, sd, dense)
        z[p + i] = mean + np.sqrt(variance) * epsilon[p + i]
        u[p + i] = sd * z[p + i]
        total += np.log(variance) / 2
    return z, u, total


@compiled
def coordinates(maps: Whitening, k: int, logs: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the ε that `place` turns into z."""
    at, epsilon = _factors(maps, k, logs), z.copy()
    p, centre = len(at.root), at.inverse @ at.shift
    backwards = z[:p][::-1].copy()
    shifted, dense = backwards @ at.factor, at.root @ backwards
    for i in range(p):
        epsilon[p - 1 - i] = shifted[i] - centre[i]
    for i, sd in enumerate(at.pooled_sd):
        mean, variance = _pooled(maps.sites, k, i, sd, dense)
        epsilon[p + i] = (z[p + i] - mean) / np.sqrt(variance)
    return epsilon


@compiled
def slopes(
    maps: Whitening,
    k: int,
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
    at, by_logs, by_epsilon = _factors(maps, k, logs), np.zeros(len(logs)), epsilon.copy()
    p, centre, by_log_sd = len(at.root), at.inverse @ at.shift, np.zeros(len(epsilon))
    shifted, by_dense = centre.copy(), by_u[:p].copy()
    for i in range(p):
        shifted[i] += epsilon[p - 1 - i]
    backwards = shifted @ at.inverse
    dense = at.root @ backwards
    for i, sd in enumerate(at.pooled_sd):
        mean, variance = _pooled(maps.sites, k, i, sd, dense)
        own, by_own = mean + np.sqrt(variance) * epsilon[p + i], by_z[p + i] + sd * by_u[p + i]
        by_epsilon[p + i] = np.sqrt(variance) * by_own
        by_log_sd[p + i] = by_u[p + i] * sd * own + by_own * variance * mean
        by_log_sd[p + i] += (variance - 1) * (by_own * own + by_jacobian)
        for j in range(p):
            by_dense[j] -= variance * sd * by_own * maps.sites.cross[k, i, j]
    pulled = by_dense @ at.root
    by_backwards = pulled.copy()
    for i in range(p):
        by_backwards[i] += by_z[p - 1 - i]
    b = at.inverse @ by_backwards
    for i in range(p):
        by_epsilon[p - 1 - i] = b[i]
    if not len(logs):
        return by_logs, by_epsilon

    # Φ(−CᵀC̄) with its transpose, and then Φ(LᵀL̄).
    inner, by_shift = np.zeros((p, p)), b @ at.inverse
    for i in range(p):
        for j in range(i + 1):
            inner[i, j] = inner[j, i] = shifted[i] * b[j] + b[i] * centre[j]
        inner[i, i] += by_jacobian
    bent = at.curvature @ _around(inner, at.inverse)
    for i in range(p):
        for j in range(p):
            whole = pulled[i] * backwards[j] + at.shift[i] * by_shift[j] - bent[i, j]
            inner[p - 1 - i, p - 1 - j] = whole * ((i < j) + 0.5 * (i == j))
    by_covariance = _around(inner, _invert_lower(at.lower))

    by_theta, count = covariance(maps.priors, k, at.theta, by_covariance)[1], len(maps.entries[k])
    for i, entry in enumerate(maps.pooled):
        by_theta[entry] += by_log_sd[p + i]
    for j, entry in enumerate(maps.entries[k]):
        by_logs[j] = by_theta[entry] if entry >= 0 else 0.0
    for n, i in enumerate(maps.inflated):
        for j in range(p if i < p else 0):
            by_log_sd[i] += (by_covariance[i, j] + by_covariance[j, i]) * at.covariance[i, j]
        by_logs[count + n] = by_log_sd[i] / 2
    return by_logs, by_epsilon


@compiled
def _pooled(sites: StandIn, k: int, i: int, sd: float, dense: np.ndarray) -> tuple[float, float]:
    """Return the mean and the variance of one pooled z, given the dense weights."""
    variance, shift = 1 / (1 + sites.diagonal[k, i] * sd * sd), sites.pooled_shift[k, i]
    for j in range(len(dense)):
        shift -= sites.cross[k, i, j] * dense[j]
    return variance * sd * shift, variance


@compiled
def _factors(maps: Whitening, k: int, logs: np.ndarray) -> _Factors:
    theta, p, count = maps.theta[k].copy(), len(maps.sites.shift[k]), len(maps.entries[k])
    for j, entry in enumerate(maps.entries[k]):
        if entry >= 0:
            theta[entry] = logs[j]
    root, log_scales = np.zeros((p, p)), np.zeros(p + len(maps.pooled))
    matrix = covariance(maps.priors, k, theta, np.zeros((0, 0)))[0]
    lower, pooled_sd = _cholesky(matrix), np.zeros(len(maps.pooled))
    for n, i in enumerate(maps.inflated):
        log_scales[i] = logs[count + n] / 2
    for i, entry in enumerate(maps.pooled):
        pooled_sd[i] = np.exp(theta[entry] + log_scales[p + i])
    for i in range(p):
        scale = np.exp(log_scales[i])
        for j in range(i + 1):
            root[i, p - 1 - j] = scale * lower[i, j]
    curvature, trace = _around(maps.sites.gram[k].copy(), root), 0.0
    precision = curvature.copy()
    for i in range(p):
        trace += curvature[i, i]
    for i in range(p):
        # The excess over 1 outweighs rounding error when the data have next to no noise.
        precision[i, i] += 1 + 1e-15 * trace
    shift, factor = maps.sites.shift[k].copy() @ root, _cholesky(precision)
    inverse = _invert_lower(factor)
    return _Factors(theta, matrix, lower, pooled_sd, root, curvature, shift, factor, inverse)


@compiled
def _cholesky(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(matrix).copy()
    except Exception:  # Numba can catch nothing narrower.
        return np.full(matrix.shape, np.nan)


@compiled
def _invert_lower(lower: np.ndarray) -> np.ndarray:
    """Substitute forwards. Numba has no triangular solver."""
    inverse = np.zeros(lower.shape)
    for i in range(len(lower)):
        row = inverse[i]
        for k in range(i):
            earlier, share = inverse[k], lower[i, k] / lower[i, i]
            for j in range(k + 1):
                row[j] -= share * earlier[j]
        row[i] = 1 / lower[i, i]
    return inverse


@compiled
def _around(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    return outer.T.copy() @ (inner @ outer)
