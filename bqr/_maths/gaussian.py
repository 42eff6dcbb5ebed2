"""The Gaussian update that every NumPy engine reduces to.

The curve is f = X u. Each row adds a site exp(η f − λ f²/2), so the update needs only XᵀΛX and
Xᵀη. The weights u have a dense part with prior N(0, K), followed by an optional pooled part:
the intercepts of a grouping, independent N(0, ω²). A row belongs to one group, so the pooled
block of XᵀΛX is diagonal and is eliminated at a cost linear in the number of groups.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bqr._maths.linalg import cholesky, invert_lower, row_norms, solve_lower


class Gaussian(NamedTuple):
    """Weights u = mean + root·z, plus independent noise of sd `pooled_sd` on the pooled part."""

    mean: np.ndarray
    root: np.ndarray
    pooled_sd: np.ndarray

    @property
    def dense_size(self) -> int:
        """The number of weights before the pooled part."""
        return len(self.mean) - len(self.pooled_sd)

    def variances(self) -> np.ndarray:
        """Return the variance of each weight."""
        variances = row_norms(self.root)
        variances[self.dense_size :] += self.pooled_sd**2
        return variances

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw weights, with shape (*shape, weights)."""
        normals = rng.standard_normal((*shape, self.root.shape[1]))
        return self.at(normals, rng.standard_normal((*shape, len(self.pooled_sd))))

    def at(self, normals: np.ndarray, pooled_normals: np.ndarray) -> np.ndarray:
        """Return the weights that given standard normals stand for."""
        weights = self.mean + normals @ self.root.T
        weights[..., self.dense_size :] += self.pooled_sd * pooled_normals
        return weights


class Gram(NamedTuple):
    """XᵀΛX: its columns for the dense weights, and its diagonal for the pooled ones.

    If each group has a weight in two curves, `coupling` is the entry between the two.
    """

    columns: np.ndarray
    pooled: np.ndarray
    coupling: np.ndarray | None = None

    def scaled(self, factor: float) -> "Gram":
        """Multiply every λ by a factor."""
        coupling = None if self.coupling is None else factor * self.coupling
        return Gram(factor * self.columns, factor * self.pooled, coupling)

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector, or a matrix of column vectors."""
        p = self.columns.shape[1]
        product = self.columns @ weights[:p]
        if self.pooled.size:
            product[:p] += self.columns[p:].T @ weights[p:]
            product[p:] += (self.pooled * weights[p:].T).T
            if self.coupling is not None:
                swapped = np.roll(weights[p:], len(self.coupling), axis=0)
                product[p:] += (np.tile(self.coupling, 2) * swapped.T).T
        return product


class Sites(NamedTuple):
    """All that the update needs from the rows: XᵀΛX and Xᵀη."""

    gram: Gram
    shift: np.ndarray

    def towards(self, other: "Sites", step: float) -> "Sites":
        """Move a fraction of the way to other sites."""
        (columns, pooled, _), shift = self
        if pooled.size:
            pooled = pooled + step * (other.gram.pooled - pooled)
        columns = columns + step * (other.gram.columns - columns)
        return Sites(Gram(columns, pooled), shift + step * (other.shift - shift))


class PriorRoot(NamedTuple):
    """The prior: the Cholesky factor L of K, and the sd ω of the pooled weights.

    L is zero outside its diagonal `blocks`, which saves most of the work on a sum of terms.
    """

    lower: np.ndarray
    pooled_sd: float | np.ndarray
    blocks: Sequence[slice] = (slice(None),)

    def whiten(self, weights: np.ndarray) -> np.ndarray:
        """Return the standard normals that give these weights."""
        p = len(self.lower)
        return np.concatenate([solve_lower(self.lower, weights[:p]), weights[p:] / self.pooled_sd])

    def solve(self, weights: np.ndarray) -> np.ndarray:
        """Return K⁻¹·weights."""
        z, p = self.whiten(weights), len(self.lower)
        return np.concatenate(
            [solve_lower(self.lower, z[:p], transposed=True), z[p:] / self.pooled_sd]
        )

    def after(self, matrix: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Return matrix·L, or matrix·Lᵀ."""
        lower = self.lower.T if transposed else self.lower
        if len(self.blocks) == 1:
            return matrix @ lower
        return np.hstack([matrix[:, block] @ lower[block, block] for block in self.blocks])


class Update(NamedTuple):
    """A posterior. Its dense weights are u = L z, where z ~ N(white_mean, RᵀR), R = white_root."""

    posterior: Gaussian
    prior: PriorRoot
    white_mean: np.ndarray
    white_root: np.ndarray
    log_determinant: float
    log_evidence: float

    def pooled_variance(self) -> np.ndarray:
        """Return the posterior variance of each pooled weight, divided by ω²."""
        return self.posterior.variances()[len(self.white_mean) :] / self.prior.pooled_sd**2

    def degrees_of_freedom(self) -> float:
        """Return the effective number of weights, size − tr(K⁻¹Σ)."""
        left = np.vdot(self.white_root, self.white_root)
        if self.posterior.pooled_sd.size:
            left += self.pooled_variance().sum()
        return len(self.posterior.mean) - float(left)

    def divergence(self) -> float:
        """Return KL(q ‖ p) = ½(tr S + mᵀm − size − log|S|), for whitened weights N(m, S)."""
        z, q = self.white_mean, self.posterior
        total = z @ z
        if q.pooled_sd.size:
            pooled = q.mean[len(z) :] / self.prior.pooled_sd
            total += pooled @ pooled
        return 0.5 * float(total - self.degrees_of_freedom() + self.log_determinant)


def update(prior: PriorRoot, sites: Sites) -> Update:
    """Return N(μ, Σ) with Σ = (XᵀΛX + K⁻¹)⁻¹ and μ = Σ Xᵀη, without inverting K.

    With A = I + Lᵀ XᵀΛX L, Σ = L A⁻¹ Lᵀ. The log evidence of the sites is ½(μᵀXᵀη − log|A|).
    """
    lower, (columns, pooled, _) = prior.lower, sites.gram
    p = len(lower)
    gram, shift, log_determinant = columns[:p], sites.shift[:p], 0.0
    if pooled.size:
        solve, pooled_variance, log_determinant = _eliminate(sites.gram, prior.pooled_sd)
        pull = solve(columns[p:].T).T
        gram, shift = gram - columns[p:].T @ pull, shift - sites.shift[p:] @ pull

    inner = np.ascontiguousarray(prior.after(prior.after(gram).T))
    # The excess over 1 outweighs rounding error when the data have next to no noise.
    diagonal = inner.reshape(-1)[:: p + 1]
    diagonal += 1 + 1e-15 * diagonal.sum()
    white_root = invert_lower(cholesky(inner))
    white_mean = white_root @ (shift @ lower) @ white_root
    mean, root = lower @ white_mean, prior.after(white_root, transposed=True).T
    log_determinant -= 2 * np.log(white_root.diagonal()).sum()

    if pooled.size:
        mean = np.concatenate([mean, solve(sites.shift[p:]) - pull @ mean])
        posterior = Gaussian(mean, np.vstack([root, -pull @ root]), pooled_variance**0.5)
    else:
        posterior = Gaussian(mean, root, pooled)
    log_evidence = 0.5 * float(mean @ sites.shift - log_determinant)
    return Update(posterior, prior, white_mean, white_root, log_determinant, log_evidence)


def _eliminate(gram: Gram, sd: float | np.ndarray) -> tuple[Callable, np.ndarray, float]:
    """Invert the pooled block P. Returns v ↦ vP⁻¹, the diagonal of P⁻¹, and log|ω²P|."""
    precision = gram.pooled + sd**-2
    if gram.coupling is None:
        return lambda v: v / precision, 1 / precision, np.log(precision * sd**2).sum()
    # Each group has a 2 × 2 block, and rolling by the number of groups swaps its two weights.
    groups, coupling = len(gram.coupling), np.tile(gram.coupling, 2)
    other = np.roll(precision, groups)
    determinant = precision * other - coupling**2
    return (
        lambda v: (other * v - coupling * np.roll(v, groups, axis=-1)) / determinant,
        other / determinant,
        np.log(np.sqrt(determinant) * sd**2).sum(),
    )


def apply_covariance(posterior: Gaussian, vectors: np.ndarray) -> np.ndarray:
    """Return Σ·vectors."""
    product = posterior.root @ (posterior.root.T @ vectors)
    if posterior.pooled_sd.size:
        p = posterior.dense_size
        product[p:] += (posterior.pooled_sd**2 * vectors[p:].T).T
    return product
