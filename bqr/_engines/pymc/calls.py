"""A NumPy function as one node of a graph.

PyTensor's compilers take about a second for each node. Written out, two Cholesky factors or a
spline have a hundred nodes with their gradient, and run no faster than they do in NumPy.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch import numba_funcify

Function = Callable[..., list[np.ndarray]]


class Call(Op):
    """Calls `function`, which returns new, contiguous arrays that fill the given `shapes`.

    `slopes` takes the inputs and then a gradient in each output. It returns the gradient in each
    input that is a float.
    """

    __props__ = ("function", "slopes", "shapes")

    def __init__(self, function: Function, slopes: Function | None, shapes: list[Any]) -> None:
        self.function, self.slopes, self.shapes = function, slopes, tuple(shapes)

    def __str__(self) -> str:
        return self.function.__name__

    def make_node(self, *inputs: Any) -> Any:
        """Apply the function to tensors."""
        outputs = [pt.tensor(dtype="float64", shape=shape) for shape in self.shapes]
        return Apply(self, list(map(pt.as_tensor, inputs)), outputs)

    def infer_shape(self, *_: Any) -> list[Any]:
        """Return the shapes."""
        return [tuple(pt.constant(n, dtype="int64") for n in shape) for shape in self.shapes]

    def run(self, inputs: Any) -> tuple[np.ndarray, ...]:
        """Return the outputs. Where arithmetic fails they are NaN, which a sampler rejects."""
        try:
            with np.errstate(all="ignore"):
                found = self.function(*inputs)
        except (np.linalg.LinAlgError, ArithmeticError):
            found = [np.full(shape, np.nan) for shape in self.shapes]
        return tuple(map(np.ndarray.reshape, found, self.shapes))

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        """Put the outputs in their cells."""
        for cell, value in zip(outputs, self.run(inputs), strict=True):
            cell[0] = value

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        """Return the gradient in each input."""
        assert self.slopes is not None
        given = [
            pt.zeros(shape) if isinstance(slope.type, DisconnectedType) else slope
            for shape, slope in zip(self.shapes, cotangents, strict=True)
        ]
        shapes = [x.type.shape for x in inputs if "float" in x.dtype]
        found = iter(Call(self.slopes, None, shapes)(*inputs, *given, return_list=True))
        return [next(found) if "float" in x.dtype else x.zeros_like("float64") for x in inputs]

    L_op = pullback


@numba_funcify.register(Call)
def _in_numba(op: Call, node: Any, **_: Any) -> Any:
    """Do as PyTensor would, but without a warning that users could not act on."""
    arrays = [numba.types.Array(numba.float64, len(shape), "C") for shape in op.shapes]
    kind = numba.types.Tuple(arrays) if arrays[1:] else arrays[0]
    run = op.run if arrays[1:] else lambda inputs: op.run(inputs)[0]

    @numba.njit
    def call(*inputs: Any) -> Any:
        with numba.objmode(found=kind):
            found = run(inputs)
        return found

    return call
