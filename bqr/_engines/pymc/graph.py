"""A PyMC model with the tensors that a fit is made from, and their values at draws."""

import math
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


class Evaluator:
    """Gives some tensors' values at draws of some others."""

    def __init__(self, inputs: list[Any], outputs: dict[str, Any]) -> None:
        plain = {x: x.type() for x in inputs}
        tensors = rewrite_graph(clone_replace(list(outputs.values()), plain))
        stacks = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in plain.values()}
        self.names, self.function = (
            list(outputs),
            pytensor.function(
                list(stacks.values()),
                vectorize_graph(tensors, stacks),
                mode=IN_PYTHON,
                on_unused_input="ignore",
            ),
        )

    @classmethod
    def of_sampler(cls, graph: Graph, **more: Any) -> "Evaluator":
        """Go from what samplers move to the graph's outputs, and to `more` tensors of that."""
        tensors = graph.model.replace_rvs_by_values(list(graph.outputs.values()))
        return cls(graph.model.value_vars, dict(zip(graph.outputs, tensors, strict=True)) | more)

    def __call__(self, draws: list[np.ndarray]) -> Draws:
        """Turn the inputs' draws into the outputs'. All have the first axes (chain, draw)."""
        shape, flat = draws[0].shape[:2], [np.concatenate(own) for own in draws]
        found = [
            self.function(*(own[start : start + _DRAWS_AT_ONCE] for own in flat))
            for start in range(0, len(flat[0]), _DRAWS_AT_ONCE)
        ]
        return {
            name: np.concatenate(parts).reshape(shape + parts[0].shape[1:])
            for name, parts in zip(self.names, zip(*found, strict=True), strict=True)
        }


def unravel(points: np.ndarray, variables: list[Any]) -> list[np.ndarray]:
    """Cut points with the axes (chain, draw, unknown) into the draws of each variable."""
    shapes = [variable.type.shape for variable in variables]
    parts = np.split(points, np.cumsum(list(map(math.prod, shapes)))[:-1], axis=2)
    return [
        part.reshape(points.shape[:2] + shape) for part, shape in zip(parts, shapes, strict=True)
    ]
