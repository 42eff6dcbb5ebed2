"""Weights u = L(θ)z, for standard normals z that samplers see whitened.

Gaussian sites from the default fit stand in for the rows, and give z a Gaussian at every θ. A
sampler moves ε, where z = mean(θ) + root(θ)·ε. That is centred where the data decide, non-centred
where the prior does, and has no funnel between.
"""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.linalg import cholesky, product, solve, times
from bqr._engines.pymc.variables import parameters
from bqr._maths.gaussian import Gram
from bqr._terms.prior import RELATIVE_JITTER


class StandIn(NamedTuple):
    """Sites on the dense weights alone, and sites on the pooled ones given the dense.

    The latter have the precision `diagonal`, and the shift `pooled_shift` − `cross`·u.
    """

    gram: Any
    shift: Any
    diagonal: Any
    cross: Any
    pooled_shift: Any

    @classmethod
    def about(cls, mean: np.ndarray, gram: Gram, lower: np.ndarray, pooled_sd: Any) -> "StandIn":
        """Return sites of this curvature, that give the posterior `mean` under this prior."""
        p = len(lower)
        precision, cross = gram.pooled + pooled_sd**-2.0, gram.columns[p:]
        dense = gram.columns[:p] - cross.T @ (cross / precision[:, None])
        shift = dense @ mean[:p] + np.linalg.solve(lower.T, np.linalg.solve(lower, mean[:p]))
        return cls(dense, shift, gram.pooled, cross, precision * mean[p:] + cross @ mean[:p])


def prior_root(fixed: Any, components: list[Any], theta: Any, first: int = 0) -> Any:
    """Return the Cholesky factor of a block of K, which starts at column `first`.

    `fixed` and θ may be stacks.
    """
    matrix, shape = fixed, fixed.type.shape
    for part in components:
        if theta.ndim == 1:
            own = part.matrix(theta, pt)
        else:
            own = pt.vectorize(lambda t, part=part: part.matrix(t, pt), "(m)->(p,p)")(theta)
        columns = slice(part.columns.start - first, part.columns.stop - first)
        matrix = pt.inc_subtensor(matrix[..., columns, columns], own)
    return cholesky(pt.specify_shape(matrix * (1 + RELATIVE_JITTER * np.eye(shape[-1])), shape))


class Block(NamedTuple):
    """Weights with a prior of their own: L, `StandIn`'s sites, and ω for any pooled weights.

    With L's columns reversed, the dense z has the precision I + LᵀHL = CCᵀ, and LC⁻ᵀ is a Cholesky
    factor of the weights' own covariance. So at a fixed ε, θ leaves in place what the data decide.
    Each tensor may have a first axis over τ.
    """

    lower: Any
    gram: Any
    shift: Any
    diagonal: Any = None
    cross: Any = None
    pooled_shift: Any = None
    pooled_sd: Any = None

    @classmethod
    def of(cls, name: str, lower: Any, pooled_sd: Any, sites: StandIn, arrays: Arrays) -> "Block":
        """Put sites beside their prior."""
        used = sites[:2] if pooled_sd is None else sites
        tensors = [arrays.constant(f"{name} {j}", part) for j, part in enumerate(used)]
        lower = pt.specify_shape(lower, sites.gram.shape)
        return cls(lower, *tensors)._replace(pooled_sd=pooled_sd)

    def dense(self) -> tuple[Any, Any]:
        """Return C and C⁻¹Lᵀη."""
        lower, shape = self.lower[..., ::-1], self.gram.type.shape
        precision = product(lower.mT, product(self.gram, lower)) + np.eye(shape[-1])
        factor = cholesky(pt.specify_shape(precision, shape))
        return factor, solve(factor, times(lower.mT, self.shift), lower=True)

    def pooled(self, dense: Any) -> tuple[Any, Any]:
        """Return the mean and the sd of the pooled z, given the dense."""
        variance = 1 / (1 + self.diagonal * self.pooled_sd**2)
        shift = self.pooled_shift - times(self.cross, times(self.lower, dense))
        return variance * self.pooled_sd * shift, pt.sqrt(variance)


def _split(vector: Any, blocks: list[Block]) -> tuple[list[Any], list[Any]]:
    """Cut z or ε into each block's dense part, and then the pooled parts that there are."""
    vector = vector[0] if vector.ndim > blocks[0].shift.ndim else vector
    sizes = [block.shift.type.shape[-1] for block in blocks]
    sizes += [b.diagonal.type.shape[-1] for b in blocks if b.pooled_sd is not None]
    ends = np.cumsum(sizes).tolist()
    parts = [vector[..., a:b] for a, b in zip([0, *ends], ends, strict=False)]
    return parts[: len(blocks)], parts[len(blocks) :]


def _joined(parts: list[Any], like: Any) -> Any:
    vector = pt.concatenate(parts, axis=-1)
    return pt.specify_shape(vector[None] if vector.ndim < like.ndim else vector, like.type.shape)


class Whitened(Transform):
    """The map from ε to z. Its variable's parameters are its start, and the blocks' tensors.

    `counts` says how many tensors each block has, and those with pooled weights come first.
    `mixing` is a triangular root of the dense ε's covariance, if there are several blocks.
    """

    name = "whitened"

    def __init__(self, counts: list[int], mixing: np.ndarray | None) -> None:
        self.counts, self.mixing = counts, mixing

    def backward(self, epsilon: Any, *inputs: Any) -> Any:
        """Return z."""
        start, blocks = self._read(inputs)
        dense, pooled = _split(epsilon, blocks)
        if self.mixing is not None:
            dense = _split(pt.dot(self.mixing, epsilon[: len(self.mixing)]), blocks)[0]
        for j, (factor, shift) in enumerate(map(Block.dense, blocks)):
            dense[j] = solve(factor.mT, shift + dense[j], lower=False)[..., ::-1]
        for j, own in enumerate(pooled):
            mean, sd = blocks[j].pooled(dense[j])
            pooled[j] = mean + sd * own
        return _joined(dense + pooled, start)

    def forward(self, z: Any, *inputs: Any) -> Any:
        """Return ε."""
        start, blocks = self._read(inputs)
        dense, pooled = _split(z, blocks)
        for j, own in enumerate(pooled):
            mean, sd = blocks[j].pooled(dense[j])
            pooled[j] = (own - mean) / sd
        for j, (factor, shift) in enumerate(map(Block.dense, blocks)):
            dense[j] = times(factor.mT, dense[j][..., ::-1]) - shift
        if self.mixing is not None:
            dense = [pt.dot(np.linalg.inv(self.mixing), pt.concatenate(dense))]
        return _joined(dense + pooled, start)

    def log_jac_det(self, epsilon: Any, *inputs: Any) -> Any:
        """Return log|∂z/∂ε|."""
        total = 0.0 if self.mixing is None else np.linalg.slogdet(self.mixing)[1]
        for block in self._read(inputs)[1]:
            identity = np.eye(block.shift.type.shape[-1])
            total -= pt.log((block.dense()[0] * identity).sum(axis=-1)).sum()
            if block.pooled_sd is not None:
                total -= 0.5 * pt.log1p(block.diagonal * block.pooled_sd**2).sum()
        return total

    def _read(self, inputs: tuple[Any, ...]) -> tuple[Any, list[Block]]:
        tensors = iter(parameters(inputs))
        return next(tensors), [Block(*islice(tensors, count)) for count in self.counts]


def add_weights(
    blocks: list[Block], start: Any, dims: Any, mixing: np.ndarray | None = None
) -> Any:
    """Add z, which starts at `start`, and return the weights, which have the same shape."""
    tensors = [[part for part in block if part is not None] for block in blocks]
    given, shape = [start, *(part for own in tensors for part in own)], start.type.shape
    # One z serves all quantiles, so every axis of every parameter is a core axis.
    cores = [",".join(f"n{i}_{axis}" for axis in range(x.ndim)) for i, x in enumerate(given)]
    z = pm.CustomDist(
        "z",
        *given,
        dist=lambda *_: pm.Normal.dist(shape=shape),
        logp=lambda z, *_: -0.5 * ((z * z).sum() + np.prod(shape) * np.log(2 * np.pi)),
        support_point=lambda z, size, *values: values[0],
        signature=",".join(f"({core})" for core in cores) + f"->({cores[0]})",
        default_transform=Whitened(list(map(len, tensors)), mixing),
        class_name="Normal",
        shape=shape,
        dims=dims,
    )
    dense, pooled = _split(z, blocks)
    parts = [times(block.lower, own) for block, own in zip(blocks, dense, strict=True)]
    parts += [block.pooled_sd * own for block, own in zip(blocks, pooled, strict=False)]
    return _joined(parts, start)
