"""A function that Numba compiles, as one node of a graph.

PyTensor's compilers take about a second for each node, on every model. Written out, two Cholesky
factors or a spline have a hundred nodes with their gradient. A `compiled` function is kept on disk,
in `__pycache__`, until its own file changes: after editing one that it calls, delete that folder.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from numba import types
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch import numba_funcify

compiled = numba.njit(cache=True, nogil=True, error_model="numpy")
"""Where arithmetic fails the result is NaN, which a sampler rejects."""


def frozen(values: Any, dtype: type = float) -> np.ndarray:
    """Return a read-only copy. Numba takes constants to be so, and compiles once for each type."""
    array: np.ndarray = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array


class Call(Op):
    """Calls ``function(constants, *inputs)``, which runs in both Python and Numba.

    It returns an array for each of the `shapes`, in a tuple if there are several. `slopes` also
    takes a gradient in each output, and returns the gradient in each input that is a float.
    """

    def __init__(
        self, function: Callable, slopes: Callable | None, constants: Any, shapes: list[Any]
    ) -> None:
        self.function, self.slopes, self.constants = function, slopes, constants
        self.shapes = shapes

    def __str__(self) -> str:
        return self.function.__name__

    def make_node(self, *inputs: Any) -> Any:
        """Apply the function to tensors."""
        given = [x.astype("float64") if _is_float(x) else x for x in map(pt.as_tensor, inputs)]
        return Apply(self, given, [pt.tensor(dtype="float64", shape=own) for own in self.shapes])

    def infer_shape(self, *_: Any) -> list[Any]:
        """Return the shapes."""
        return [tuple(pt.constant(n, dtype="int64") for n in shape) for shape in self.shapes]

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        """Put the outputs in their cells."""
        found = self.function(self.constants, *inputs)
        for cell, value in zip(outputs, found if outputs[1:] else [found], strict=True):
            cell[0] = value

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        """Return the gradient in each input."""
        assert self.slopes is not None
        given = [
            pt.zeros(shape) if isinstance(slope.type, DisconnectedType) else slope
            for shape, slope in zip(self.shapes, cotangents, strict=True)
        ]
        call = Call(
            self.slopes, None, self.constants, [x.type.shape for x in inputs if _is_float(x)]
        )
        found = iter(call(*inputs, *given, return_list=True))
        return [next(found) if _is_float(x) else x.zeros_like("float64") for x in inputs]

    L_op = pullback


def _is_float(tensor: Any) -> bool:
    return tensor.dtype.startswith("float")


@numba_funcify.register(Call)
def _in_numba(op: Call, node: Any, **_: Any) -> Any:
    """Call by address. Numba would optimise a linked function again in each of its callers."""
    given = [
        types.Array(numba.from_dtype(np.dtype(x.dtype)), x.ndim, "A", True) for x in node.inputs
    ]
    found = [types.Array(numba.float64, len(shape), "C") for shape in op.shapes]
    constants, returned = op.constants, types.Tuple(found) if found[1:] else found[0]
    function = _at_address(op.function, returned(numba.typeof(constants), *given))
    return numba.njit(lambda *inputs: function(constants, *inputs))


@cache
def _at_address(function: Callable, signature: Any) -> Any:
    """Compile a function, and keep it alive for the graphs that hold its address."""
    return numba.cfunc(signature, cache=True, error_model="numpy")(function)
