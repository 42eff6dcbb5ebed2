"""Linear algebra on tensors, or on stacks of them."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.blockwise import Blockwise

# These two classes have no module in common between PyTensor 2 and 3.
_Cholesky: Any = type(pt.linalg.cholesky(pt.matrix()).owner.op.core_op)
SolveTriangular: Any = type(pt.linalg.solve_triangular(pt.matrix(), pt.matrix()).owner.op.core_op)


class Cholesky(_Cholesky):
    """The factor of a matrix that is symmetric by construction, which has a shorter gradient."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**({"lower": True} | options))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        """Return L⁻ᵀ Φ(LᵀL̄) L⁻¹, where Φ keeps the lower triangle and half of the diagonal."""
        upper, identity = outputs[0].T, np.eye(outputs[0].type.shape[0])
        inverse = pt.linalg.solve_triangular(upper, identity, lower=False)
        mask = np.tri(len(identity)) - identity / 2
        return [pt.dot(pt.dot(inverse, mask * pt.dot(upper, cotangents[0])), inverse.T)]

    L_op = pullback


def cholesky(matrix: Any) -> Any:
    """Return the lower factor of a matrix, or a stack, whose shape is static."""
    return (Cholesky() if matrix.ndim == 2 else Blockwise(Cholesky()))(matrix)


def times(matrix: Any, vector: Any) -> Any:
    """Multiply a matrix and a vector."""
    return pt.dot(matrix, vector) if matrix.ndim == 2 else (matrix * vector[:, None]).sum(axis=2)


def product(a: Any, b: Any) -> Any:
    """Multiply two matrices."""
    return pt.dot(a, b) if a.ndim == 2 else a @ b


def solve(triangle: Any, vector: Any, lower: bool) -> Any:
    """Solve a triangular system."""
    op = SolveTriangular(lower=lower, b_ndim=1)
    return pt.specify_shape(
        (op if vector.ndim == 1 else Blockwise(op))(triangle, vector), vector.type.shape
    )
