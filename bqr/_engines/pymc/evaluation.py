"""Runs a PyTensor graph as plain calls to NumPy and LAPACK.

Numba and C take minutes to compile a graph with two Cholesky factors and their gradient, and
PyTensor's own Python mode is several times slower than this. `tape` goes on from here.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile import ViewOp
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast, Clip, Second, Switch
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, indices_from_subtensor
from scipy.linalg import lapack

from bqr._engines.pymc.linalg import Cholesky, SolveTriangular
from bqr._maths.linalg import cholesky

_THREE_INPUTS = {Switch: np.where, Clip: lambda x, low, high: np.minimum(np.maximum(x, low), high)}


class Step(NamedTuple):
    """One call, with the slots that it reads and writes. `index` is that of a constant slice."""

    operation: Callable[..., Any]
    sources: list[int]
    targets: list[int]
    node: Any
    index: Any


class Program:
    """The steps from some inputs to some outputs, found by one evaluation at `example` values.

    No shape changes between calls, so shapes are constants, as are the shared variables in `given`.
    What follows from constants is worked out once, and so is any step that the graph repeats.
    """

    def __init__(self, example: dict[Any, Any], given: dict[Any, Any], outputs: list[Any]) -> None:
        self.values = list(example.values())
        self._slots = {variable: slot for slot, variable in enumerate(example)}
        self._varying, self._given = set(self._slots.values()), given
        self._known: dict[Any, list[int]] = {}
        self._steps: list[Step] = []
        for node in toposort(outputs, blockers=list(example)):
            self._slots.update(zip(node.outputs, self._trace(node), strict=True))
        self.outputs = list(map(self._slot, outputs))
        needed = set(self.outputs)
        self.steps: list[Step] = []
        self._program: list[Any] = []
        for step in reversed(self._steps):
            if needed.intersection(step.targets):
                last_read = set(step.sources) & self._varying - needed
                needed.update(step.sources)
                self.steps.append(step)
                self._program.append(
                    (*step[:3], [j for j in last_read if np.size(self.values[j]) > 200])
                )
        self.steps.reverse()
        self._program.reverse()

    def __call__(self, *inputs: Any) -> list[Any]:
        """Return the outputs' values."""
        values = [*inputs, *self.values[len(inputs) :]]
        read = values.__getitem__
        for operation, sources, targets, spent in self._program:
            if len(targets) == 1:
                values[targets[0]] = operation(*map(read, sources))
            else:
                values[targets[0] : targets[-1] + 1] = operation(*map(read, sources))
            # Memory that is used again at once is still in the cache.
            for slot in spent:
                values[slot] = None
        return list(map(read, self.outputs))

    def _slot(self, variable: Any) -> int:
        if variable not in self._slots:
            if isinstance(variable, Constant):
                value = variable.data
                key = (
                    (value.dtype, value.shape, value.tobytes())
                    if isinstance(value, np.ndarray)
                    else variable
                )
            else:
                value, key = self._given.get(variable, variable.get_value(borrow=True)), variable
            if key not in self._known:
                self._known[key] = self._store([value])
            self._slots[variable] = self._known[key][0]
        return self._slots[variable]

    def _is_one(self, slot: int) -> bool:
        return slot not in self._varying and bool(np.all(self.values[slot] == 1))

    def _store(self, results: list[Any]) -> list[int]:
        self.values += results
        return list(range(len(self.values) - len(results), len(self.values)))

    def _trace(self, node: Any) -> list[int]:
        op, sources, index = node.op, list(map(self._slot, node.inputs)), None
        if isinstance(op, ViewOp | SpecifyShape | CheckAndRaise):
            return sources[:1]
        if (key := (op, *sources)) in self._known:
            return self._known[key]
        values, operation = [self.values[slot] for slot in sources], _operation(node)
        if isinstance(getattr(op, "scalar_op", None), Second):
            shape = np.broadcast_shapes(*map(np.shape, values))
            if shape == np.shape(values[1]):
                return sources[1:]
            sources, values, operation = sources[1:], values[1:], lambda x: np.full(shape, x)
        if isinstance(op, Subtensor | IncSubtensor):
            count = 1 + isinstance(op, IncSubtensor)
            if not self._varying.intersection(sources[count:]):
                index = indices_from_subtensor(values[count:], op.idx_list)
                operation = _indexing(op, index)
                sources, values = sources[:count], values[:count]
        if operation is np.multiply:
            for factor, other in (sources, sources[::-1]):
                if self._is_one(factor) and np.shape(self.values[other]) == np.shape(
                    operation(*values)
                ):
                    return [other]
        result = operation(*values)
        targets = self._known[key] = self._store(result if node.outputs[1:] else [result])
        if self._varying.intersection(sources) and not isinstance(op, Shape | Shape_i):
            self._varying.update(targets)
            self._steps.append(Step(operation, sources, targets, node, index))
        return targets


def _operation(node: Any) -> Callable[..., Any]:
    """Return NumPy's own function for the commonest operations, and else PyTensor's."""
    op = node.op
    if isinstance(op, Blockwise):
        depth = op.batch_ndim(node)
        if isinstance(op.core_op, Dot) and node.outputs[0].ndim == depth + 2:
            return np.matmul
        if depth <= 1 and len(node.outputs) == 1:
            cores = [v.type.clone(shape=v.type.shape[depth:])() for v in node.inputs]
            core = _operation(op.core_op.make_node(*cores))
            return _over_stacks(core) if depth else core
    if isinstance(op, Elemwise):
        name, count, _ = getattr(op.scalar_op, "nfunc_spec", None) or ("", 0, 0)
        if isinstance(op.scalar_op, Cast):
            return lambda x: np.asarray(x).astype(node.outputs[0].dtype)
        if special := _THREE_INPUTS.get(type(op.scalar_op)):
            return special
        function = getattr(np, name, None)
        # PyTensor and NumPy differ in the precision that they give to functions of small types.
        if function and (
            node.outputs[0].dtype == "bool" or any(v.dtype == "float64" for v in node.inputs)
        ):
            return function if len(node.inputs) <= count else lambda *x: reduce(function, x)
    if isinstance(op, DimShuffle):
        order = [*op.shuffle, *op.drop]
        index = (*(None if a == "x" else slice(None) for a in op.new_order), *[0] * len(op.drop))
        return lambda x: x.transpose(order)[index]
    if isinstance(op, Sum):
        return lambda x: np.add.reduce(x, op.axis)
    if isinstance(op, Dot):
        return np.dot
    if isinstance(op, Cholesky):
        return cholesky
    if isinstance(op, SolveTriangular) and not op.unit_diagonal:
        given = node.inputs[1]
        if isinstance(given, Constant) and np.array_equal(given.data, np.eye(len(given.data))):
            return lambda a, _: lapack.dtrtri(a, lower=op.lower)[0]
        return lambda a, b: lapack.dtrtrs(a, b, lower=op.lower)[0]

    def perform(*values: Any) -> Any:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, values, cells)
        return [cell[0] for cell in cells] if cells[1:] else cells[0][0]

    return perform


def _indexing(op: Any, index: Any) -> Callable[..., Any]:
    def write(x: np.ndarray, part: Any) -> np.ndarray:
        x = np.array(x)
        x[index] = part if op.set_instead_of_inc else x[index] + part
        return x

    return write if isinstance(op, IncSubtensor) else lambda x: x[index]


def _over_stacks(core: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *stacks: np.array(
        [core(*(x[j % len(x)] for x in stacks)) for j in range(max(map(len, stacks)))]
    )
