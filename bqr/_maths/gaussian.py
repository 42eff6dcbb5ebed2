"""The Gaussian update that every NumPy engine reduces to.

The curve is f = X u. Each row adds a site exp(η f − λ f²/2), so the update needs only XᵀΛX and
Xᵀη. The weights u have a dense part with prior N(0, K), followed by an optional pooled part: a
block of weights for each group, independent of the other groups'. A row belongs to one group, so
the pooled part of XᵀΛX is block-diagonal, and is eliminated at a cost linear in the groups.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bqr._maths.blocks import Blocks, Pooled, as_blocks, inverse, times, variances
from bqr._maths.linalg import (
    cholesky,
    invert_lower,
    row_norms,
    sandwiched,
    solve_lower,
    times_lower,
)

_NO_POOLED = np.empty(0)


class Ties(NamedTuple):
    """The rows that a root leaves out are `scores`·`regression`·(its last rows)."""

    scores: np.ndarray
    regression: np.ndarray


def root_rows(root: np.ndarray, places: np.ndarray, ties: Ties | None) -> np.ndarray:
    """Select rows of a root, or of a vector of covariances. Without `ties`, none is left out."""
    rows = root.take(places, axis=0, mode="clip")
    if (left_out := places >= len(root)).any():
        assert ties is not None
        given = ties.regression @ root[-ties.regression.shape[1] :]
        rows[left_out] = ties.scores[places[left_out] - len(root)] @ given
    return rows


class Gaussian(NamedTuple):
    """Weights u = mean + root·z, plus independent noise on the pooled part.

    `pooled_sd` is that noise's sd, or `Blocks` of a root of its covariance. Of very many
    groups, `root` may leave out the last, whose rows then come from `Ties`.
    """

    mean: np.ndarray
    root: np.ndarray
    pooled_sd: Any

    @property
    def dense_size(self) -> int:
        """The number of weights before the pooled part."""
        return len(self.mean) - len(self.pooled_sd)

    def variances(self) -> np.ndarray:
        """Return the variance of each weight."""
        total = np.zeros(len(self.mean))
        total[: len(self.root)] = row_norms(self.root)
        total[self.dense_size :] += variances(self.pooled_sd)
        return total

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw weights, with shape (*shape, weights)."""
        normals = rng.standard_normal((*shape, self.root.shape[1]))
        return self.at(normals, rng.standard_normal((*shape, len(self.pooled_sd))))

    def at(self, normals: np.ndarray, pooled_normals: np.ndarray) -> np.ndarray:
        """Return the weights that given standard normals stand for."""
        weights = np.tile(self.mean, (*normals.shape[:-1], 1))
        weights[..., : len(self.root)] += normals @ self.root.T
        flat = pooled_normals.reshape(weights[..., 0].size, -1)
        weights[..., self.dense_size :] += times(self.pooled_sd, flat.T).T.reshape(
            pooled_normals.shape
        )
        return weights

    def take(self, places: np.ndarray, ties: Ties | None) -> "Gaussian":
        """Select weights in ascending order, with all the dense ones among them."""
        p = self.dense_size
        own = self.pooled_sd[places[p:] - p] if self.pooled_sd.size else self.pooled_sd
        return Gaussian(self.mean[places], root_rows(self.root, places, ties), own)

    def to_dense(self) -> "Gaussian":
        """Return the same distribution with no pooled part."""
        return Gaussian(self.mean, as_blocks(self.pooled_sd).beside(self.root), _NO_POOLED)


class Gram(NamedTuple):
    """XᵀΛX: its columns for the dense weights, and its diagonal or `Blocks` for the rest."""

    columns: np.ndarray
    pooled: Any

    def scaled(self, factor: float) -> "Gram":
        """Multiply every λ by a factor."""
        return Gram(factor * self.columns, factor * self.pooled)

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector, or a matrix of column vectors."""
        p = self.columns.shape[1]
        product = self.columns @ weights[:p]
        if self.pooled.size:
            product[:p] += self.columns[p:].T @ weights[p:]
            product[p:] += times(self.pooled, weights[p:])
        return product

    def to_dense(self) -> "Gram":
        """Return the same matrix with no pooled part."""
        p, matrix = self.columns.shape[1], as_blocks(self.pooled).beside(self.columns)
        matrix[:p, p:] = self.columns[p:].T
        return Gram(matrix, _NO_POOLED)


class Sites(NamedTuple):
    """All that the update needs from the rows: XᵀΛX and Xᵀη."""

    gram: Gram
    shift: np.ndarray

    def towards(self, other: "Sites", step: float) -> "Sites":
        """Move a fraction of the way to other sites."""
        (columns, pooled), shift = self
        if pooled.size:
            pooled = pooled + step * (other.gram.pooled - pooled)
        columns = columns + step * (other.gram.columns - columns)
        return Sites(Gram(columns, pooled), shift + step * (other.shift - shift))

    def to_dense(self) -> "Sites":
        """Return the same sites with no pooled part."""
        return Sites(self.gram.to_dense(), self.shift)


class PriorRoot(NamedTuple):
    """The prior: a root L of K, and the sd ω of the pooled weights or a root for their blocks.

    If there are `blocks`, L is lower triangular and is zero outside them, which saves most of the
    work on a sum of terms.
    """

    lower: np.ndarray
    pooled_sd: Any
    blocks: Sequence[slice] = ()

    def whiten(self, weights: np.ndarray) -> np.ndarray:
        """Return the standard normals that give these weights."""
        p = len(self.lower)
        dense = solve_lower(self.lower, weights[:p])
        if len(weights) == p:
            return dense
        return np.concatenate([dense, times(inverse(self.pooled_sd), weights[p:])])

    def solve(self, weights: np.ndarray) -> np.ndarray:
        """Return K⁻¹·weights."""
        z, p = self.whiten(weights), len(self.lower)
        dense = solve_lower(self.lower, z[:p], transposed=True)
        if len(weights) == p:
            return dense
        return np.concatenate([dense, times(inverse(self.pooled_sd).T, z[p:])])

    def times(self, matrix: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Return L·matrix, or Lᵀ·matrix."""
        if not self.blocks:
            return (self.lower.T if transposed else self.lower) @ matrix
        if len(self.blocks) == 1:
            return times_lower(self.lower, matrix, transposed=transposed)
        lower, product = self.lower.T if transposed else self.lower, np.empty(matrix.shape)
        for block in self.blocks:
            np.matmul(lower[block, block], matrix[block], out=product[block])
        return product

    def around(self, gram: np.ndarray) -> np.ndarray:
        """Return Lᵀ·gram·L, of which only the lower triangle may be filled."""
        if len(self.blocks) == 1:
            return sandwiched(gram, self.lower)
        return self.times(self.times(gram, transposed=True).T, transposed=True)


class Update(NamedTuple):
    """A posterior. Its dense weights are u = L z, where z ~ N(white_mean, RᵀR), R = white_root."""

    posterior: Gaussian
    prior: PriorRoot
    white_mean: np.ndarray
    white_root: np.ndarray
    log_determinant: float
    log_evidence: float

    def degrees_of_freedom(self) -> float:
        """Return the effective number of weights, size − tr(K⁻¹Σ)."""
        q, p = self.posterior, len(self.white_mean)
        left = np.einsum("ij,ij", self.white_root, self.white_root)
        if isinstance(self.prior.pooled_sd, Blocks):
            whiten = self.prior.pooled_sd.inverse
            left += row_norms(times(whiten, q.root[p:])).sum()
            left += variances(whiten @ as_blocks(q.pooled_sd)).sum()
        elif q.pooled_sd.size:
            left += np.sum(q.variances()[p:] / self.prior.pooled_sd**2)
        return len(q.mean) - float(left)

    def divergence(self) -> float:
        """Return KL(q ‖ p) = ½(tr S + mᵀm − size − log|S|), for whitened weights N(m, S)."""
        z, q = self.white_mean, self.posterior
        total = z @ z
        if q.pooled_sd.size:
            pooled = times(inverse(self.prior.pooled_sd), q.mean[len(z) :])
            total += pooled @ pooled
        return 0.5 * float(total - self.degrees_of_freedom() + self.log_determinant)

    def to_dense(self, order: np.ndarray | slice = slice(None)) -> "Update":
        """Return the same posterior with no pooled part, and with its weights in another order.

        The order must keep that within each block of the prior, whose root then stays triangular.
        """
        (lower, own, _), p = self.prior, len(self.white_mean)
        assert isinstance(own, Blocks) and isinstance(self.posterior.pooled_sd, Blocks)
        mean, root, spread = self.posterior
        pooled = [times(own.inverse, part[p:]) for part in (mean, root)]
        white = (own.inverse @ spread).beside(np.vstack([self.white_root.T, pooled[1]]))
        lower = own.beside(np.pad(lower, [(0, own.size), (0, 0)]))
        return self._replace(
            posterior=Gaussian(mean[order], self.posterior.to_dense().root[order], _NO_POOLED),
            prior=PriorRoot(lower[order][:, order], 1.0),
            white_mean=np.concatenate([self.white_mean, pooled[0]])[order],
            white_root=white[order].T,
        )


def update(prior: PriorRoot, sites: Sites) -> Update:
    """Return N(μ, Σ) with Σ = (XᵀΛX + K⁻¹)⁻¹ and μ = Σ Xᵀη, without inverting K.

    With A = I + Lᵀ XᵀΛX L, Σ = L A⁻¹ Lᵀ. The log evidence of the sites is ½(μᵀXᵀη − log|A|).
    """
    lower, (columns, pooled) = prior.lower, sites.gram
    p = len(lower)
    gram, shift, log_determinant = columns[:p], sites.shift[:p], 0.0
    if pooled.size:
        own, log_determinant = _given_dense(pooled, prior.pooled_sd)
        cross, own_shift = times(own.T, columns[p:]), times(own.T, sites.shift[p:])
        gram, shift = gram - cross.T @ cross, shift - own_shift @ cross

    inner = prior.around(gram)
    # The excess over 1 outweighs rounding error when the data have next to no noise.
    diagonal = np.einsum("ii->i", inner)
    diagonal += 1 + 1e-15 * diagonal.sum()
    white_root = invert_lower(cholesky(inner))
    white_mean = white_root @ (shift @ lower) @ white_root
    mean, root = lower @ white_mean, prior.times(white_root.T)
    log_determinant -= 2 * np.log(white_root.diagonal()).sum()

    if pooled.size:
        mean = np.concatenate([mean, times(own, own_shift - cross @ mean)])
        posterior = Gaussian(mean, np.vstack([root, times(own, cross @ -root)]), own)
    else:
        posterior = Gaussian(mean, root, pooled)
    log_evidence = 0.5 * float(mean @ sites.shift - log_determinant)
    return Update(posterior, prior, white_mean, white_root, log_determinant, log_evidence)


def _given_dense(gram: Pooled, root: float | Pooled) -> tuple[Pooled, float]:
    """Return a root of the pooled weights' covariance given the dense ones, and their log|A|."""
    if not isinstance(gram, Blocks):
        assert not isinstance(root, Blocks)
        inner = 1 + gram * root**2
        return root / np.sqrt(inner), np.log(inner).sum()
    if not isinstance(root, Blocks):
        root = Blocks.diagonal(root, gram.rows, padding=1)
    stack = (root.T @ gram @ root).values
    diagonal = np.einsum("gii->gi", stack)
    diagonal += 1 + 1e-15 * diagonal.sum(axis=1, keepdims=True)
    factor = gram.holding(np.linalg.cholesky(stack))
    return root @ factor.inverse.T, 2 * np.log(factor.values.diagonal(0, 1, 2)).sum()


def apply_covariance(posterior: Gaussian, vectors: np.ndarray) -> np.ndarray:
    """Return Σ·vectors."""
    product = posterior.root @ (posterior.root.T @ vectors)
    if (own := posterior.pooled_sd).size:
        p = posterior.dense_size
        product[p:] += times(own, times(own.T, vectors[p:]))
    return product
