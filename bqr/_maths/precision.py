"""The precision matrix of a model's weights: a dense part, and a block for each group.

The weights are p dense ones, followed by b for each of G groups. A row of data belongs to one
group, so it never links two groups' weights, and the matrix has the form

    [ dense   crossᵀ ]
    [ cross   blocks ]     where `blocks` is block-diagonal.

Every operation therefore costs time in proportion to G. A model without groups has G = b = 0.
"""

from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    """The three parts, with the shapes (p, p), (G, b, p) and (G, b, b)."""

    dense: np.ndarray
    cross: np.ndarray
    blocks: np.ndarray

    @classmethod
    def zeros(cls, dense_size: int, groups: int = 0, block_size: int = 0) -> "Precision":
        """Return a matrix of zeros."""
        return cls(
            np.zeros((dense_size, dense_size)),
            np.zeros((groups, block_size, dense_size)),
            np.zeros((groups, block_size, block_size)),
        )

    def scaled(self, factor: float) -> "Precision":
        """Multiply by a number."""
        return self if factor == 1 else Precision(*(factor * part for part in self))

    def plus(self, other: "Precision", factor: float = 1.0) -> "Precision":
        """Add a multiple of another matrix."""
        return Precision(*(a + factor * b for a, b in zip(self, other, strict=True)))

    def towards(self, other: "Precision", step: float) -> "Precision":
        """Move a fraction of the way to another matrix."""
        return other if step == 1 else self.scaled(1 - step).plus(other, step)

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector, or a matrix of column vectors."""
        if not self.blocks.size:
            return self.dense @ weights
        p, cross = len(self.dense), flatten(self.cross)
        by_group = weights[p:].reshape(*self.blocks.shape[:2], -1)
        within = (self.blocks @ by_group).reshape(weights[p:].shape)
        return np.concatenate(
            [self.dense @ weights[:p] + cross.T @ weights[p:], cross @ weights[:p] + within]
        )

    def to_dense(self) -> np.ndarray:
        """Return the whole matrix as an array."""
        cross = flatten(self.cross)
        return np.block([[self.dense, cross.T], [cross, unstack(self.blocks)]])


def flatten(stack: np.ndarray) -> np.ndarray:
    """Put the groups' matrices, of shape (G, b, columns), one under another."""
    return stack.reshape(stack.shape[0] * stack.shape[1], stack.shape[2])


def unstack(stack: np.ndarray) -> np.ndarray:
    """Put the groups' matrices along the diagonal of one matrix."""
    groups, rows, columns = stack.shape
    matrix = np.zeros((groups, rows, groups, columns))
    matrix[np.arange(groups), :, np.arange(groups)] = stack
    return matrix.reshape(groups * rows, groups * columns)
