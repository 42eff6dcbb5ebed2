"""Turns a `Program` on small arrays into instructions for the `machine`.

Such a program spends its time in calling NumPy, and not in arithmetic. Here every number has a
fixed address, so a step that only rearranges numbers is done once, on their addresses.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from pytensor.scalar import Cast, Clip, Second, Switch
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import indices_from_subtensor

from bqr._engines.pymc import machine
from bqr._engines.pymc.evaluation import Program, Step

_MOST_NUMBERS = 1_000_000
"""Past this NumPy is as quick, and needs less memory."""
_VIEWS = {"DimShuffle", "Reshape", "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"}
_MOVES = {"Alloc", "Join", "Split", "MakeVector", "ScalarFromTensor", "TensorFromScalar"}
_CODES = {
    name: code for code, name in enumerate(["add", "multiply", *machine.FUNCTIONS], machine.ADD)
}
_CODES |= {"true_divide": _CODES["divide"], "abs": _CODES["absolute"]}


def flattened(program: Program) -> Callable[[np.ndarray], np.ndarray]:
    """Return a program of one vector as a function that gives all its outputs, end to end."""
    if sum(np.size(program.values[j]) for s in program.steps for j in s.targets) < _MOST_NUMBERS:
        try:
            return Tape(program)
        except NotImplementedError:
            pass

    def through_numpy(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = program(x)
        return np.concatenate(found, axis=None)

    return through_numpy


class Tape:
    """A program's instructions. It raises NotImplementedError for a step that the machine lacks."""

    def __init__(self, program: Program) -> None:
        self._values, self._size, self._listed = program.values, 0, 0
        self._rows: list[list[int]] = []
        self._lists: list[np.ndarray] = []
        self._constants: list[tuple[np.ndarray, Any]] = []
        self._gathered: dict[bytes, int] = {}
        self._at = {0: self._new(program.values[0].shape)}
        self._varying = set(self._at).union(*(step.targets for step in program.steps))
        for step in program.steps:
            found = self._translate(step)
            self._at.update(zip(step.targets, found if step.targets[1:] else [found], strict=True))
        outputs = np.concatenate(list(map(self._address, program.outputs)), axis=None)
        self._emit(machine.GATHER, outputs.shape, self._list(outputs))
        addresses, values = zip(*self._constants, strict=True) if self._constants else ([], [])
        self.arrays = {
            "instructions": np.array(self._rows, dtype=np.uint64),
            "places": np.concatenate([*self._lists, *addresses], axis=None).astype(np.uint32),
            "constants": np.concatenate([[], *values], axis=None),
        }

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs, end to end."""
        return machine.runner()(x, *self.arrays.values())

    def _translate(self, step: Step) -> Any:
        op, sources, shape = step.node.op, step.sources, np.shape(self._values[step.targets[0]])
        kind = type(op.core_op if isinstance(op, Blockwise) else op).__name__
        first, indices = self._address(sources[0]), self._varying.intersection(sources[1:])
        if isinstance(op, Elemwise):
            return self._elementwise(step, shape)
        is_stack = any(np.ndim(self._values[j]) > 2 for j in sources)
        if kind in ("Dot", "Cholesky", "SolveTriangular") and not is_stack:
            return self._algebra(kind, op, *map(self._address, sources)).reshape(shape)
        if isinstance(op, Blockwise):
            raise NotImplementedError(op)
        if kind in _VIEWS and not indices:
            return np.asarray(step.operation(first, *(self._values[j] for j in sources[1:])))
        if kind in _MOVES and step.node.outputs[0].dtype == "float64":
            given = [
                self._address(j).astype(float) if v.dtype == "float64" else self._values[j]
                for j, v in zip(sources, step.node.inputs, strict=True)
            ]
            found = step.operation(*given)
            if step.targets[1:]:
                return [part.astype(int) for part in found]
            return np.asarray(found).astype(int)
        if kind == "Sum":
            axes = tuple(range(first.ndim)) if op.axis is None else op.axis
            return self._sum(shape, first, np.expand_dims(_numbered(shape), axes))
        if kind in _VIEWS and first.ndim == 1 and len(sources) == 2 and kind.startswith("Advanced"):
            index = self._run(self._address(sources[1]))
            return self._emit(machine.TAKE, shape, self._run(first), index, j=first.size)
        if "IncSubtensor" in kind:
            return self._write(step, first, self._address(sources[1]))
        raise NotImplementedError(op)

    def _write(self, step: Step, whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        op, indices = step.node.op, step.sources[2:]
        if self._varying.intersection(indices):
            if op.set_instead_of_inc or whole.ndim > 1 or indices[1:]:
                raise NotImplementedError(op)
            places = self._address(indices[0])
            starts = self._run(np.broadcast_to(part, places.shape)), self._run(places)
            return self._apply(
                "add", whole, self._emit(machine.PUT, whole.shape, *starts, j=places.size)
            )
        index = step.index if step.index is not None else tuple(self._values[j] for j in indices)
        if indices and type(op).__name__ == "AdvancedIncSubtensor" and hasattr(op, "idx_list"):
            index = indices_from_subtensor(list(index), op.idx_list)
        to, result = _numbered(whole.shape)[index], whole.copy()
        part, before = np.broadcast_to(part, to.shape), step.sources[0]
        if len(np.unique(to)) < to.size and not op.set_instead_of_inc:
            return self._apply("add", whole, self._sum(whole.shape, part, to))
        is_zero = before not in self._varying and not np.any(self._values[before])
        is_set = op.set_instead_of_inc or is_zero
        result[index] = part if is_set else self._apply("add", whole[index], part)
        return result

    def _elementwise(self, step: Step, shape: tuple[int, ...]) -> np.ndarray:
        op, dtype = step.node.op.scalar_op, step.node.outputs[0].dtype
        x = [np.broadcast_to(self._address(j), shape) for j in step.sources]
        if isinstance(op, Second) or (isinstance(op, Cast) and dtype == "float64"):
            return x[-1]
        if isinstance(op, Cast) and "int" in dtype:
            return self._apply("trunc", x[0])
        if isinstance(op, Clip):
            return self._apply("minimum", self._apply("maximum", *x[:2]), x[2])
        if isinstance(op, Switch):
            return self._emit(machine.WHERE, shape, *map(self._run, [x[1], x[2], x[0]]))
        name = (getattr(op, "nfunc_spec", None) or [""])[0]
        if name.startswith("greater"):
            return self._apply(name.replace("greater", "less"), x[1], x[0])
        if name == "reciprocal":
            return self._apply("divide", self._constant(1.0), x[0])
        if name == "invert" and dtype == "bool":
            return self._apply("equal", self._constant(0.0), x[0])
        if name not in _CODES or (name.startswith("bitwise") and dtype != "bool"):
            raise NotImplementedError(op)
        return reduce(lambda a, b: self._apply(name, a, b), x) if x[1:] else self._apply(name, *x)

    def _algebra(self, kind: str, op: Any, a: np.ndarray, b: Any = None) -> np.ndarray:
        if kind == "Cholesky":
            return self._emit(machine.CHOLESKY, a.shape, self._run(a), j=len(a))
        a, b = np.atleast_2d(a), b.reshape(len(b), -1)
        shape, (j, k) = (len(a), b.shape[1]), b.shape
        if kind == "Dot":
            return self._emit(machine.DOT, shape, self._run(a), self._run(b), len(a), j, k)
        # An upper triangle, read backwards, is a lower one.
        order = slice(None, None, 1 if getattr(op, "core_op", op).lower else -1)
        starts = self._run(a[order, order]), self._run(b[order])
        return self._emit(machine.SOLVE, shape, *starts, j=j, k=k)[order]

    def _apply(self, name: str, *operands: np.ndarray) -> np.ndarray:
        a, b = np.broadcast_arrays(operands[0], operands[-1])
        (a_start, j), (b_start, k) = (
            (x.flat[0], 0) if x.size and x.min() == x.max() else (self._run(x), 1) for x in (a, b)
        )
        return self._emit(_CODES[name], a.shape, a_start, b_start, j=j, k=k)

    def _sum(self, shape: tuple[int, ...], terms: np.ndarray, to: np.ndarray) -> np.ndarray:
        lists = self._list(terms), self._list(np.broadcast_to(to, terms.shape))
        return self._emit(machine.SUM, shape, *lists, j=terms.size)

    def _run(self, addresses: np.ndarray) -> int:
        """Return where these numbers stand in a row, and put them so if they do not."""
        flat = addresses.ravel()
        if flat.size and (np.diff(flat) == 1).all():
            return flat[0]
        if (key := flat.tobytes()) not in self._gathered:
            self._gathered[key] = self._size
            self._emit(machine.GATHER, flat.shape, self._list(flat))
        return self._gathered[key]

    def _emit(
        self, code: int, shape: Any, a: int, b: int = 0, c: int = 0, j: int = 0, k: int = 0
    ) -> np.ndarray:
        start, result = self._size, self._new(shape)
        self._rows.append([code, start, result.size, a, b, c, j, k])
        return result

    def _list(self, addresses: np.ndarray) -> int:
        self._lists.append(addresses.ravel())
        self._listed += addresses.size
        return self._listed - addresses.size

    def _address(self, slot: int) -> np.ndarray:
        if slot not in self._at:
            self._at[slot] = self._constant(self._values[slot])
        return self._at[slot]

    def _constant(self, value: Any) -> np.ndarray:
        self._constants.append((self._new(np.shape(value)), value))
        return self._constants[-1][0]

    def _new(self, shape: tuple[int, ...]) -> np.ndarray:
        result = np.asarray(self._size + _numbered(shape))
        self._size += result.size
        return result


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)
