"""The prior's covariance K(θ) and its Cholesky factor, as tensors.

This shares no arithmetic with `Prior`, which the samplers check. θ is a list of tensors, and
everything here may have a first axis over τ.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.linalg import cholesky, join_last, shape_of, split_last, times
from bqr._terms.components import Correlated, Repeated, Scaled, Stationary
from bqr._terms.kernels import JITTER
from bqr._terms.prior import RELATIVE_JITTER, Prior

_TWICE_THE_SMOOTHNESS = {"matern12": 1, "matern32": 3, "matern52": 5}


class Root(NamedTuple):
    """The factor L of the dense weights, and the `blocks` of the groups', if there are any.

    Weights of a group that are independent count as blocks of size 1, which are far quicker.
    """

    lower: Any
    blocks: Any = None

    def times(self, z: Any) -> Any:
        """Return the weights L·z."""
        if self.blocks is None:
            return times(self.lower, z)
        dense, in_groups = self.split(z)
        parts = [times(self.lower, dense), join_last(times(self.blocks, in_groups))]
        return pt.concatenate(parts, axis=-1)

    def split(self, z: Any) -> tuple[Any, Any]:
        """Cut a vector into its dense part, and its part for each block."""
        p = self.lower.type.shape[-1]
        return z[..., :p], split_last(z[..., p:], *self.blocks.type.shape[-3:-1])

    def scaled(self, sds: Any) -> "Root":
        """Multiply each weight's prior sd by a factor."""
        if self.blocks is None:
            return Root(self.lower * sds[..., None])
        dense, in_groups = self.split(sds)
        return Root(self.lower * dense[..., None], self.blocks * in_groups[..., None])


def prior_root(priors: list[Prior], theta: list[Any], arrays: Arrays) -> Root:
    """Factor K(θ), for priors that have the same parts."""
    dense, blocks = covariance(priors, theta, arrays)
    if blocks is None:
        return Root(cholesky(dense))
    identity = np.eye(priors[0].fixed_in_groups.shape[1])
    # A correlation starts at zero, so look at another θ.
    if not (priors[0].covariance(priors[0].start + 0.5)[1] * (1 - identity)).any():
        blocks = join_last((blocks * identity).sum(axis=-1))[..., None, None]
    return Root(cholesky(dense), cholesky(blocks))


def covariance(priors: list[Prior], theta: list[Any], arrays: Arrays) -> tuple[Any, Any]:
    """Return K's dense part, and its blocks or None."""
    (p, _), (_, block) = priors[0].fixed.shape, priors[0].fixed_in_groups.shape
    dense = arrays.each([prior.fixed for prior in priors])
    blocks = arrays.each([prior.fixed_in_groups[..., None] * np.eye(block) for prior in priors])
    shapes = dense.type.shape, blocks.type.shape
    for parts in zip(*(prior.parts for prior in priors), strict=True):
        (columns, groups), first, _ = parts[0]
        matrix = _matrix([part.component for part in parts], theta[first:], arrays)
        if groups is None:
            dense = pt.inc_subtensor(dense[..., columns, columns], matrix)
        else:
            blocks = pt.inc_subtensor(
                blocks[..., groups, columns, columns], matrix[..., None, :, :]
            )
    dense = pt.specify_shape(dense, shapes[0]) * (1 + RELATIVE_JITTER * np.eye(p))
    if not priors[0].fixed_in_groups.size:
        return dense, None
    return dense, pt.specify_shape(blocks, shapes[1]) * (1 + RELATIVE_JITTER * np.eye(block))


def _matrix(components: list[Any], theta: list[Any], arrays: Arrays) -> Any:
    """Return the covariance of a component, given as it is at each τ."""
    kind, variance = components[0], pt.exp(2 * theta[0])[..., None, None]
    if isinstance(kind, Scaled):
        return variance * arrays.each([own.shape for own in components])
    if isinstance(kind, Stationary):
        return variance * _correlation(components, theta[1:], arrays)
    if isinstance(kind, Correlated):
        return _correlated(kind.size, theta)
    assert isinstance(kind, Repeated)
    part = _matrix([own.part for own in components], theta, arrays)
    *others, _, size = shape_of(part)
    repeated = np.eye(kind.groups)[:, None, :, None] * part[..., None, :, None, :]
    return repeated.reshape((*others, kind.groups * size, kind.groups * size))


def _correlation(components: list[Stationary], log_lengthscales: list[Any], arrays: Arrays) -> Any:
    """Return k(r). A Matérn kernel is a polynomial in x = √(2ν)·r, times exp(−x)."""
    kernel, gaps = components[0].kernel, np.array([own.squared_gaps for own in components])
    order = _TWICE_THE_SMOOTHNESS.get(kernel, 1)
    squared = sum(
        arrays.each(order * gaps[:, j]) * pt.exp(-2 * log_lengthscales[j])[..., None, None]
        for j in range(gaps.shape[1])
    )
    jitter = JITTER * np.eye(gaps.shape[-1])
    if kernel == "rbf":
        return pt.exp(-squared / 2) + jitter
    # The root of zero would have no gradient.
    x = pt.sqrt(squared + np.float64(1e-30))
    polynomial = {1: 1, 3: 1 + x, 5: 1 + x + squared / 3}[order]
    return polynomial * pt.exp(-x) + jitter


def _correlated(size: int, theta: list[Any]) -> Any:
    """Return RRᵀ. A partial correlation of tanh(θ/2) leaves the share 1/cosh(θ/2) of the sd."""
    zero = pt.zeros_like(theta[0])
    root = [[pt.exp(theta[i]) if i == j else zero for j in range(size)] for i in range(size)]
    for entry, (j, i) in enumerate(combinations(range(size), 2), size):
        root[i][j] = root[i][i] * pt.tanh(theta[entry] / 2)
        root[i][i] /= pt.cosh(theta[entry] / 2)
    lower = split_last(pt.stack([x for row in root for x in row], axis=-1), size, size)
    product = (lower[..., None, :] * lower[..., None, :, :]).sum(axis=-1)
    return product * (1 + JITTER * np.eye(size))
