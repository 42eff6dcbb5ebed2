"""The Gaussian update, to which every engine that is written in NumPy reduces.

The weights u have the prior N(0, K). The rows stand in as *sites* exp(ηᵀu − ½uᵀHu), as in
expectation propagation, where H is a `Precision`. The groups' blocks are eliminated first, which
leaves a dense system for the other weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bqr._maths.linalg import (
    cholesky,
    invert_lower,
    row_norms,
    sandwiched,
    solve_lower,
    stacked_invert_lower,
    times_lower,
)
from bqr._maths.precision import Precision, flatten

_NO_GROUPS = np.empty((0, 0, 0))
_FEW_VALUES, _NEGLIGIBLE_SHARE = 200_000, 2.5e-5
_NO_INFORMATION = np.empty((0, 0))


@dataclass(frozen=True)
class Gaussian:
    """Normal weights, written in terms of standard normals z, shared by all, and z_g for a group:

        dense weights = mean + root·z,      group g's weights = mean + cross[g]·z + own[g]·z_g.

    `cross` may have fewer columns than `root`. The last normals then do not move the groups.
    """  # noqa: D400

    mean: np.ndarray
    root: np.ndarray
    cross: np.ndarray = field(default_factory=_NO_GROUPS.view)
    own: np.ndarray = field(default_factory=_NO_GROUPS.view)

    @property
    def group_means(self) -> np.ndarray:
        """The means of the groups' weights, with shape (G, b)."""
        return self.mean[len(self.root) :].reshape(self.own.shape[:2])

    @cached_property
    def covariance(self) -> Precision:
        """The parts of the covariance at the places where a `Precision` is not zero."""
        dense = self.root @ self.root.T
        if not self.own.size:
            return Precision(dense, np.empty((0, 0, len(dense))), _NO_GROUPS)
        cross = flatten(self.cross) @ self.root[:, : self.cross.shape[2]].T
        return Precision(dense, cross.reshape(*self.own.shape[:2], -1), self.group_covariances)

    @cached_property
    def group_covariances(self) -> np.ndarray:
        """The covariance of each group's weights, with shape (G, b, b)."""
        return np.einsum("gir,gjr->gij", self.cross, self.cross) + self.own @ self.own.mT

    def variances(self) -> np.ndarray:
        """Return the variance of each weight."""
        return np.append(row_norms(self.root), self.group_covariances.diagonal(0, 1, 2))

    def shared_root(self) -> np.ndarray:
        """Return the slopes of all the weights in the shared normals z."""
        missing = self.root.shape[1] - self.cross.shape[2]
        return np.vstack([self.root, np.pad(flatten(self.cross), [(0, 0), (0, missing)])])

    def slopes(self, combination: np.ndarray) -> np.ndarray:
        """Return the slopes of a linear combination of the weights in the shared normals."""
        p = len(self.root)
        slopes = combination[:p] @ self.root
        slopes[: self.cross.shape[2]] += combination[p:] @ flatten(self.cross)
        return slopes

    def with_shared_root(self, root: np.ndarray) -> "Gaussian":
        """Replace what `shared_root` returns."""
        p, (groups, block_size, _) = len(self.root), self.own.shape
        cross = root[p:].reshape(groups, block_size, root.shape[1])
        return replace(self, root=root[:p], cross=cross)

    def dot(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply the covariance by a vector, or by a matrix of column vectors."""
        if not self.own.size:
            return self.root @ (self.root.T @ vectors)
        p, cross = len(self.root), flatten(self.cross)
        normals = self.root.T @ vectors[:p]
        normals[: cross.shape[1]] += cross.T @ vectors[p:]
        within = self.own @ (self.own.mT @ vectors[p:].reshape(*self.own.shape[:2], -1))
        in_groups = cross @ normals[: cross.shape[1]] + within.reshape(vectors[p:].shape)
        return np.concatenate([self.root @ normals, in_groups])

    def at(self, normals: np.ndarray, group_normals: np.ndarray) -> np.ndarray:
        """Return the weights at z of shape (..., rank) and z_g of shape (..., G, own rank)."""
        dense = normals @ self.root.T
        if not self.own.size:
            return self.mean + dense
        in_groups = normals[..., : self.cross.shape[2]] @ flatten(self.cross).T
        in_groups += np.einsum("gij,...gj->...gi", self.own, group_normals).reshape(in_groups.shape)
        return self.mean + np.concatenate([dense, in_groups], axis=-1)

    def normals(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Undo `at`, for a Gaussian whose `root` and `own` are square."""
        p, gaps = len(self.root), weights - self.mean
        normals = np.linalg.solve(self.root, gaps[..., :p].reshape(-1, p).T).T.reshape(
            gaps[..., :p].shape
        )
        rest = gaps[..., p:] - normals[..., : self.cross.shape[2]] @ flatten(self.cross).T
        rest = rest.reshape(*gaps.shape[:-1], *self.own.shape[:2])
        return normals, np.einsum("gij,...gj->...gi", np.linalg.inv(self.own), rest)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw weights, with shape (*shape, weights)."""
        normals = rng.standard_normal((*shape, self.root.shape[1]))
        return self.at(normals, rng.standard_normal((*shape, *self.own.shape[::2])))

    def of_groups(self, groups: np.ndarray | slice) -> "Gaussian":
        """Keep the dense weights, and those of some groups."""
        if not self.own.size:
            return self
        mean = np.append(self.mean[: len(self.root)], self.group_means[groups])
        return Gaussian(mean, self.root, self.cross[groups], self.own[groups])

    def centred(self) -> "Gaussian":
        """Set the mean to zero."""
        return replace(self, mean=np.zeros(len(self.mean)))

    def given_shared(self) -> "Gaussian":
        """Hold the shared normals at zero."""
        return replace(self, root=self.root[:, :0], cross=self.cross[..., :0])

    def scaled(self, factor: float) -> "Gaussian":
        """Multiply every sd by a factor."""
        return Gaussian(self.mean, factor * self.root, factor * self.cross, factor * self.own)

    def mixed(self, shared: np.ndarray, own: np.ndarray | None = None) -> "Gaussian":
        """Put `shared`·z in the place of z, and each group's `own`·z_g in the place of z_g."""
        cross = flatten(self.cross) @ shared[: self.cross.shape[2]]
        cross = cross.reshape(*self.own.shape[:2], shared.shape[1])
        return Gaussian(
            self.mean, self.root @ shared, cross, self.own if own is None else self.own @ own
        )

    def plus(self, other: "Gaussian") -> "Gaussian":
        """Return the sum with independent weights. The normals that move the groups come first."""
        a, b = self.cross.shape[2], other.cross.shape[2]
        root = np.hstack([self.root[:, :a], other.root[:, :b], self.root[:, a:], other.root[:, b:]])
        cross, own = np.dstack([self.cross, other.cross]), np.dstack([self.own, other.own])
        return Gaussian(self.mean + other.mean, root, cross, own)

    def compressed(self, from_size: int | None = None) -> "Gaussian":
        """Turn the shared normals so that few of them move the groups, and drop the rest's `cross`.

        Of G groups, each owes about 1/G of its variance to any one shared normal. So this keeps the
        memory in proportion to G alone, and changes no group's sd by more than about 0.5%.
        """
        if self.cross.size < (from_size or _FEW_VALUES):
            return self
        white = flatten(self.cross / np.sqrt(row_norms(self.own))[..., None])
        shares, axes = np.linalg.eigh(white.T @ white / len(white))
        kept, moved = int((shares > _NEGLIGIBLE_SHARE).sum()), self.cross.shape[2]
        root = np.hstack([self.root[:, :moved] @ axes[:, ::-1], self.root[:, moved:]])
        return Gaussian(self.mean, root, self.cross @ axes[:, ::-1][:, :kept], self.own)

    def triangular(self) -> "Gaussian":
        """Use one normal for each weight: a shared one if it is dense, or else its group's own.

        Two groups then covary only through the dense weights. Every other covariance is kept.
        """
        if not self.own.size:
            return Gaussian(self.mean, np.transpose(np.linalg.qr(self.root.T, mode="r")))
        axes, upper = np.linalg.qr(self.root.T)
        axes = axes[: self.cross.shape[2]]
        rest = (
            self.cross @ (np.eye(len(axes)) - axes @ axes.T) @ self.cross.mT
            + self.own @ self.own.mT
        )
        rest *= 1 + 1e-10 * np.eye(rest.shape[1])
        return Gaussian(self.mean, upper.T, self.cross @ axes, np.linalg.cholesky(rest))

    def mapped(self, matrix: sparse.csr_array, block_size: int = 0) -> "Gaussian":
        """Return the distribution of matrix·u.

        With a `block_size`, the last rows make a block of each group from that group's weights.
        Otherwise every result is a dense weight, and the groups' own normals become shared ones.
        """
        p, (groups, _, rank) = len(self.root), self.own.shape
        if not matrix[:, p:].nnz:
            return Gaussian(matrix @ self.mean, matrix[:, :p] @ self.root)
        blocks = sparse.bsr_array((self.own, np.arange(groups), np.arange(groups + 1)))
        root, own = matrix @ self.shared_root(), sparse.coo_array(matrix[:, p:] @ blocks)
        if not block_size:
            used = own.tocsc()[:, np.unique(own.col)]
            return Gaussian(matrix @ self.mean, np.hstack([root, used.toarray()]))
        first, stack = len(root) - groups * block_size, np.zeros((groups, block_size, rank))
        flatten(stack)[own.row - first, own.col % rank] = own.data
        cross = root[first:, : self.cross.shape[2]].reshape(groups, block_size, -1)
        return Gaussian(matrix @ self.mean, root[:first], cross, stack)


def quadratic_form(a: Gaussian, matrix: Precision, b: Gaussian) -> np.ndarray:
    """Return Aᵀ·matrix·B, where A and B are the slopes of two sets of weights in their z."""
    dense, in_groups = times_root(matrix, b)
    product = a.root.T @ dense
    product[: a.cross.shape[2]] += flatten(a.cross).T @ flatten(in_groups)
    return product


def times_root(matrix: Precision, q: Gaussian) -> tuple[np.ndarray, ...]:
    """Multiply the weights' slopes in z. Returns the dense rows, and each group's."""
    dense, moved = matrix.dense @ q.root, q.cross.shape[2]
    in_groups = flatten(matrix.cross) @ q.root
    in_groups = in_groups.reshape(*matrix.blocks.shape[:2], in_groups.shape[1])
    if q.cross.size:
        dense[:, :moved] += flatten(matrix.cross).T @ flatten(q.cross)
        in_groups[..., :moved] += matrix.blocks @ q.cross
    return dense, in_groups


class Sites(NamedTuple):
    """All that the update needs from the rows: H and η.

    The last dense weights may be *nuisance* parameters of the likelihood, over which the expected
    log likelihood is not integrated. They then have a fixed `nuisance_information`: see `update`.
    """

    precision: Precision
    shift: np.ndarray
    nuisance_information: np.ndarray = _NO_INFORMATION

    def towards(self, other: "Sites", step: float) -> "Sites":
        """Move a fraction of the way to other sites."""
        return self._replace(
            precision=self.precision.towards(other.precision, step),
            shift=self.shift + step * (other.shift - self.shift),
        )


class PriorRoot(NamedTuple):
    """Cholesky factors of K: `lower` for the dense weights, and `blocks` for the groups.

    `lower` is zero outside the `spans` along its diagonal, which saves most of the work on a sum of
    terms. With no spans it may be any square root.
    """

    lower: np.ndarray
    blocks: np.ndarray = _NO_GROUPS
    spans: Sequence[slice] = ()

    def times(self, matrix: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Multiply a matrix by `lower`, or by its transpose."""
        lower = self.lower.T if transposed else self.lower
        if not self.spans:
            return lower @ matrix
        if len(self.spans) == 1:
            return times_lower(self.lower, matrix, transposed=transposed)
        product = np.empty(matrix.shape)
        for span in self.spans:
            np.matmul(lower[span, span], matrix[span], out=product[span])
        return product

    def around(self, symmetric: np.ndarray) -> np.ndarray:
        """Return Lᵀ·symmetric·L, of which only the lower triangle may be filled."""
        if len(self.spans) == 1:
            return sandwiched(symmetric, self.lower)
        return self.times(self.times(symmetric, transposed=True).T, transposed=True)

    def whiten(self, weights: np.ndarray) -> np.ndarray:
        """Return the standard normals that give a vector of weights."""
        p = len(self.lower)
        by_group = weights[p:].reshape(*self.blocks.shape[:2], 1)
        in_groups = stacked_invert_lower(self.blocks) @ by_group
        return np.append(solve_lower(self.lower, weights[:p]), in_groups)

    def solve_root(self, normals: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ·normals, for a matrix of column vectors. Its covariance is K⁻¹."""
        p = len(self.lower)
        by_group = normals[p:].reshape(*self.blocks.shape[:2], normals.shape[1])
        in_groups = flatten(stacked_invert_lower(self.blocks).mT @ by_group)
        return np.vstack([solve_lower(self.lower, normals[:p], transposed=True), in_groups])

    def as_gaussian(self) -> Gaussian:
        """Return the prior."""
        p, (groups, block_size, _) = len(self.lower), self.blocks.shape
        mean, cross = np.zeros(p + groups * block_size), np.empty((groups, block_size, 0))
        return Gaussian(mean, self.lower, cross, self.blocks)


@dataclass(frozen=True)
class Update:
    """A `posterior`, with what its evidence and its divergence from the `prior` need.

    Whitened by the prior, the dense weights are N(white_mean, WᵀW), where W is `white_root`.
    `log_determinant` is log|K Σ⁻¹|. `nuisance_variance` is the largest whitened variance that the
    sites themselves give a nuisance parameter.
    """

    posterior: Gaussian
    prior: PriorRoot
    white_mean: np.ndarray
    white_root: np.ndarray
    log_determinant: float
    log_evidence: float
    nuisance_variance: float = 0.0

    @cached_property
    def group_whitener(self) -> np.ndarray:
        """The inverse of the prior's factor in each group."""
        return stacked_invert_lower(self.prior.blocks)

    @cached_property
    def white_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean (G, b, 1) and covariance (G, b, b) of each group's whitened weights."""
        q, whitener = self.posterior, self.group_whitener
        return whitener @ q.group_means[..., None], whitener @ q.group_covariances @ whitener.mT

    @cached_property
    def white_variances(self) -> np.ndarray:
        """The posterior variance of each whitened weight, whose prior variance is 1."""
        dense = np.einsum("ij,ij->j", self.white_root, self.white_root)
        if not self.posterior.own.size:
            return dense
        return np.append(dense, self.white_groups[1].diagonal(0, 1, 2))

    def degrees_of_freedom(self) -> float:
        """Return the effective number of weights, size − tr(K⁻¹Σ)."""
        return len(self.white_variances) - float(self.white_variances.sum())

    def divergence(self) -> float:
        """Return KL(q ‖ prior) = ½(mᵀK⁻¹m + tr(K⁻¹Σ) − size + log|K Σ⁻¹|)."""
        squares = self.white_mean @ self.white_mean
        if self.posterior.own.size:
            squares += np.sum(self.white_groups[0] ** 2)
        return 0.5 * float(squares - self.degrees_of_freedom() + self.log_determinant)


def update(prior: PriorRoot, sites: Sites) -> Update:
    """Return N(m, Σ) with Σ = (H + K⁻¹)⁻¹ and m = Ση, without inverting K.

    With K = LLᵀ and A = I + LᵀHL, Σ = L A⁻¹ Lᵀ. The log evidence of the sites is ½(mᵀη − log|A|).

    If there are nuisance parameters, m is still the joint maximum. But Σ makes them independent of
    the other weights, which get their covariance given the nuisance parameters. Those in turn get
    the covariance that their fixed information implies.

    Raises `LinAlgError` if H has a negative direction that outweighs the prior.
    """
    (dense, cross, blocks), p = sites.precision, len(prior.lower)
    shift, log_determinant = sites.shift[:p], 0.0
    if blocks.size:
        factor = np.linalg.cholesky(_plus_identity(prior.blocks.mT @ blocks @ prior.blocks))
        own = prior.blocks @ stacked_invert_lower(factor).mT
        log_determinant = 2 * np.log(factor.diagonal(0, 1, 2)).sum()
        cross = flatten(own.mT @ cross)
        own_shift = (own.mT @ sites.shift[p:].reshape(*blocks.shape[:2], 1)).ravel()
        dense, shift = dense - cross.T @ cross, shift - own_shift @ cross
    white_root = invert_lower(cholesky(_plus_identity(prior.around(dense))))
    white_mean = white_root @ (shift @ prior.lower) @ white_root
    others = p - len(sites.nuisance_information)
    widest = row_norms(white_root[others:, others:].T).max(initial=0)
    if others < p:
        # Wᵀ is upper triangular, so to drop its last columns is to condition on the last weights.
        lower = prior.lower[others:, others:]
        inner = _plus_identity(lower.T @ sites.nuisance_information @ lower)
        white_root[others:, :others] = 0
        white_root[others:, others:] = invert_lower(cholesky(inner))
    log_determinant -= 2 * np.log(white_root.diagonal()).sum()
    mean, root = prior.lower @ white_mean, prior.times(white_root.T)
    if blocks.size:
        by_group = (*blocks.shape[:2], -1)
        mean = np.append(mean, own @ (own_shift - cross @ mean).reshape(by_group))
        cross = own @ (cross[:, :others] @ -root[:others, :others]).reshape(by_group)
        posterior = Gaussian(mean, root, cross, own)
    else:
        posterior = Gaussian(mean, root)
    log_evidence = 0.5 * float(mean @ sites.shift - log_determinant)
    return Update(posterior, prior, white_mean, white_root, log_determinant, log_evidence, widest)


def _plus_identity(matrices: np.ndarray) -> np.ndarray:
    """Add I in place. The excess over 1 outweighs rounding when the data have next to no noise."""
    diagonal = np.einsum("...ii->...i", matrices)
    diagonal += 1 + 1e-15 * np.abs(diagonal.sum(axis=-1, keepdims=True))
    return matrices
