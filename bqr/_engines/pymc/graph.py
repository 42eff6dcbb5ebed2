"""A PyMC model with the tensors that a fit is made from, and their values at draws."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import clone_replace, rewrite_graph, vectorize_graph

from bqr._engines.pymc.arrays import Arrays

IN_PYTHON = Mode("py", "fast_run").excluding("fusion", "inplace", "BlasOpt")
"""Runs a graph by calls to NumPy, with nothing to compile. Fused steps would loop in Python."""
_DRAWS_AT_ONCE = 25
Draws = dict[str, np.ndarray]


class Graph(NamedTuple):
    """A model, the tensors of it that a fit needs, and how it holds its arrays."""

    model: pm.Model
    outputs: dict[str, Any]
    arrays: Arrays

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return sum(math.prod(value.type.shape) for value in self.model.value_vars)

    def show(self, level: int) -> None:
        """Turn an engine's graph to one τ. A graph with no choice of τ stays as it is."""
        if not isinstance(self.arrays.level, int):
            self.arrays.level.set_value(np.array(level))


@contextmanager
def in_passing() -> Iterator[None]:
    """Keep PyMC's log quiet, and compile none of the small functions that it makes in passing."""
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with pytensor.config.change_flags(mode="FAST_COMPILE"), warnings.catch_warnings():
            # That concerns PyTensor's C backend, which no engine uses.
            warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
            yield
    finally:
        logger.setLevel(level)


class Evaluator:
    """Gives some tensors' values at draws of some others."""

    def __init__(self, inputs: list[Any], outputs: dict[str, Any]) -> None:
        plain = {x: x.type() for x in inputs}
        stacks = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in plain.values()}
        self.names, self.dtypes = list(outputs), [x.dtype for x in inputs]
        with in_passing():
            tensors = rewrite_graph(clone_replace(list(outputs.values()), plain))
            # An output that no input moves would lack the axis of the draws.
            count = next(iter(stacks.values())).shape[0]
            pairs = zip(vectorize_graph(tensors, stacks), tensors, strict=True)
            stacked = [x if x.ndim > one.ndim else pt.repeat(x[None], count, 0) for x, one in pairs]
            self.function = pytensor.function(
                list(stacks.values()), stacked, mode=IN_PYTHON, on_unused_input="ignore"
            )

    @classmethod
    def of_sampler(cls, graph: Graph, **more: Any) -> "Evaluator":
        """Go from what samplers move to the graph's outputs, and to `more` tensors of that."""
        tensors = graph.model.replace_rvs_by_values(list(graph.outputs.values()))
        return cls(graph.model.value_vars, dict(zip(graph.outputs, tensors, strict=True)) | more)

    def __call__(self, draws: list[np.ndarray]) -> Draws:
        """Turn the inputs' draws into the outputs'. All have the first axes (chain, draw)."""
        shape, pairs = draws[0].shape[:2], zip(draws, self.dtypes, strict=True)
        flat = [np.concatenate(own).astype(dtype) for own, dtype in pairs]
        with in_passing():
            found = [
                self.function(*(own[start : start + _DRAWS_AT_ONCE] for own in flat))
                for start in range(0, len(flat[0]), _DRAWS_AT_ONCE)
            ]
        return {
            name: np.concatenate(parts, dtype=float).reshape(shape + parts[0].shape[1:])
            for name, parts in zip(self.names, zip(*found, strict=True), strict=True)
        }


def unravel(points: np.ndarray, variables: list[Any]) -> list[np.ndarray]:
    """Cut points with the axes (chain, draw, unknown) into the draws of each variable."""
    shapes = [variable.type.shape for variable in variables]
    parts = np.split(points, np.cumsum(list(map(math.prod, shapes)))[:-1], axis=2)
    return [
        part.reshape(points.shape[:2] + shape) for part, shape in zip(parts, shapes, strict=True)
    ]
