"""The standard normals z behind the weights u = L(θ)z, and the map to z from what samplers move.

Gaussian sites (H, η) from the default fit stand in for the rows, and give z a Gaussian at every θ.
With I + LᵀHL = CCᵀ, that is z = C⁻ᵀ(C⁻¹Lᵀη + ε). C is taken to be upper triangular. LC⁻ᵀ is then a
triangular root of the weights' own covariance, so at a fixed ε a change of θ leaves in place what
the data decide. That is centred where the data decide, non-centred where the prior does, and has no
funnel between. Each group's block is treated likewise, given the dense weights.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.linalg import around, cholesky, join_last, shape_of, solve, split_last, times
from bqr._engines.pymc.prior import Root
from bqr._engines.pymc.variables import StandardisedRV
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import with_eigenvalues
from bqr._maths.precision import flatten


class StandIn(NamedTuple):
    """Sites on the dense weights alone, and sites on each block given the dense weights u.

    The latter have the precision `blocks`, and the shift `group_shift` − `cross`·u.
    """

    precision: np.ndarray
    shift: np.ndarray
    blocks: np.ndarray
    group_shift: np.ndarray
    cross: np.ndarray

    @classmethod
    def of(cls, sites: Sites, q: Gaussian, root: Root) -> "StandIn":
        """Integrate the groups out of the sites, at the θ at which they have the posterior q."""
        (dense, cross, blocks), p = sites.precision, len(q.root)
        shift, group_shift, cross = sites.shift[:p], sites.shift[p:], flatten(cross)
        if root.blocks is not None:
            pull = flatten(q.own @ q.own.mT @ sites.precision.cross)
            dense, shift = dense - cross.T @ pull, shift - group_shift @ pull
            pulled = (blocks @ q.group_means[..., None]).ravel()
            if root.blocks.type.shape[-1] == 1:
                blocks = blocks.diagonal(0, 1, 2).reshape(-1, 1, 1)
            blocks = _without_negative_curvature(blocks)
            means = q.mean[p:].reshape(len(blocks), -1, 1)
            group_shift = group_shift + (blocks @ means).ravel() - pulled
        # Each change of a precision comes with the change of the shift that keeps the mean.
        precision = _without_negative_curvature(dense)
        return cls(precision, shift + (precision - dense) @ q.mean[:p], blocks, group_shift, cross)


def _without_negative_curvature(precision: np.ndarray) -> np.ndarray:
    """Keep I + LᵀHL positive definite at every θ, though stage 1 is not log-concave."""
    values, axes = np.linalg.eigh(precision)
    return with_eigenvalues(axes, np.maximum(values, 0))


class Whitened(Transform):
    """The map from ε to z. It reads L, C and η, and then the same of the blocks, with `cross`."""

    name = "whitened"

    def backward(self, epsilon: Any, *inputs: Any) -> Any:
        """Return z."""
        root, factor, shift, *groups = inputs[2:]
        p = root.type.shape[-1]
        parts = [_place(root, factor, shift, epsilon[..., :p])]
        if groups:
            blocks = _given(times(root, parts[0]), epsilon[..., p:], *groups)
            parts.append(join_last(_place(*blocks)))
        return _joined(parts, epsilon)

    def forward(self, z: Any, *inputs: Any) -> Any:
        """Return ε."""
        root, factor, shift, *groups = inputs[2:]
        p = root.type.shape[-1]
        parts = [_coordinates(root, factor, shift, z[..., :p])]
        if groups:
            blocks = _given(times(root, z[..., :p]), z[..., p:], *groups)
            parts.append(join_last(_coordinates(*blocks)))
        return _joined(parts, z)

    def log_jac_det(self, epsilon: Any, *inputs: Any) -> Any:
        """Return the terms of log|∂z/∂ε|, which is −log|C|."""
        _, factor, _, *groups = inputs[2:]
        parts = [_diagonal(factor), *(join_last(_diagonal(own)) for own in groups[1:2])]
        return _joined([-pt.log(part) for part in parts], epsilon)


def add_weights(root: Root, stand_ins: list[StandIn], arrays: Arrays, dim: str) -> Any:
    """Add z ~ Normal(0, 1), which starts at the default fit, and return the weights L·z."""
    sites = StandIn(*map(arrays.each, zip(*stand_ins, strict=True)))
    given = [root.lower, _factor(root.lower, sites.precision), sites.shift]
    if root.blocks is not None:
        given += [root.blocks, _factor(root.blocks, sites.blocks), sites.group_shift, sites.cross]
    size = len(stand_ins[0].shift) + len(stand_ins[0].group_shift)
    shape, transform = (*shape_of(sites.shift)[:-1], size), Whitened()
    start = transform.backward(pt.constant(np.zeros(shape)), None, None, *given)
    inputs = [pm.Normal.dist(shape=shape), start, *given]
    z = StandardisedRV.add(
        "z", "Normal", inputs, default_transform=transform, dims=arrays.dims(dim)
    )
    return root.times(z)


def _factor(root: Any, precision: Any) -> Any:
    """Return C. The excess on the diagonal outweighs rounding when the data have little noise."""
    identity = np.eye(root.type.shape[-1])
    reverse = pt.specify_shape(around(precision, root)[..., ::-1, ::-1], root.type.shape)
    lower = cholesky(reverse * (1 + 1e-12 * identity) + identity)
    return pt.specify_shape(lower[..., ::-1, ::-1], root.type.shape)


def _given(dense: Any, vector: Any, root: Any, factor: Any, shift: Any, cross: Any) -> tuple:
    """Return the arguments of `_place` for the blocks, given the dense weights."""
    shape = root.type.shape[-3:-1]
    return root, factor, split_last(shift - times(cross, dense), *shape), split_last(vector, *shape)


def _place(root: Any, factor: Any, shift: Any, epsilon: Any) -> Any:
    """Return C⁻ᵀ(C⁻¹Lᵀη + ε)."""
    return solve(factor.mT, solve(factor, times(root.mT, shift), False) + epsilon, True)


def _coordinates(root: Any, factor: Any, shift: Any, z: Any) -> Any:
    """Undo `_place`."""
    return times(factor.mT, z) - solve(factor, times(root.mT, shift), False)


def _diagonal(matrix: Any) -> Any:
    return (matrix * np.eye(matrix.type.shape[-1])).sum(axis=-1)


def _joined(parts: list[Any], template: Any) -> Any:
    joined = pt.concatenate(parts, axis=-1)
    return pt.specify_shape(joined, template.type.shape).astype(template.dtype)
