"""A graph's log density and its gradient, as functions of one vector, for NUTS and ADVI.

Zero is the default fit, since that is where the graph's transforms put it.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, grad_undefined
from pytensor.graph import Op, graph_replace, rewrite_graph
from pytensor.link.numba.dispatch import numba_funcify

from bqr._engines.pymc import machine
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.evaluation import Program
from bqr._engines.pymc.tape import flattened


class Graph(NamedTuple):
    """A model, and the tensors of it that a fit is made from.

    The learnt hyperparameters are its first variables, and have about `theta_covariance`. A `nudge`
    is a slope and a tensor: the slope is added to the log density's gradient in that tensor.
    """

    model: pm.Model
    outputs: dict[str, Any]
    arrays: Arrays
    theta_covariance: np.ndarray
    nudge: tuple[Any, ...] = ()

    @property
    def layout(self) -> list[tuple[str, Any]]:
        """What graphs must have in common to share their compiled functions."""
        variables = [*self.model.value_vars, *self.arrays.shared.values()]
        return [(variable.name, variable.type.shape) for variable in variables]


class Density:
    """Evaluates the graph that it last loaded. A point has the hyperparameters decorrelated."""

    def __init__(self) -> None:
        self._layout: list[tuple[str, Any]] = []

    def load(self, graph: Graph) -> None:
        """Take a graph's arrays, and compile it unless it differs from the last only in those."""
        if graph.layout != self._layout:
            self._compile(graph)
        arrays = [shared.get_value(borrow=True) for shared in graph.arrays.shared.values()]
        self._given = dict(zip(self._shared, arrays, strict=True))
        sd = np.sqrt(graph.theta_covariance.diagonal())
        self._given[self._root] = np.linalg.cholesky(graph.theta_covariance) / sd[:, None]
        self.slopes = flattened(self._program(self._slope_tensors))

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient, which are −∞ and NaN where arithmetic fails."""
        try:
            found = self.slopes(np.array(point))
        except (np.linalg.LinAlgError, ArithmeticError):
            found = np.full(1, np.nan)
        if not math.isfinite(found[0]):
            return -np.inf, np.full(self.size, np.nan)
        return found[0], found[1:]

    def decode(self, points: np.ndarray, log_density: bool = False) -> dict[str, np.ndarray]:
        """Return the graph's outputs, and "log_density" if asked, at points (chain, draw)."""
        program = self._program(self._tensors if log_density else self._tensors[:-1])
        function = flattened(program)
        found = np.array([function(np.array(x)) for x in points.reshape(-1, self.size)])
        shapes = [np.shape(program.values[slot]) for slot in program.outputs]
        ends = np.cumsum([math.prod(shape) for shape in shapes])[:-1]
        return {
            name: part.reshape(points.shape[:2] + shape)
            for name, part, shape in zip(
                self._names, np.split(found, ends, 1), shapes, strict=False
            )
        }

    def _program(self, outputs: list[Any]) -> Program:
        with np.errstate(all="ignore"):
            return Program({self._point: np.zeros(self.size)}, self._given, outputs)

    def _compile(self, graph: Graph) -> None:
        model, self._shared = graph.model, list(graph.arrays.shared.values())
        self._layout, self._names = graph.layout, [*graph.outputs, "log_density"]
        ends = np.cumsum([math.prod(value.type.shape) for value in model.value_vars]).tolist()
        self.size, count = ends[-1], len(graph.theta_covariance)
        self._point = point = pt.tensor("point", shape=(self.size,))
        self._root = pytensor.shared(np.eye(count), shape=(count, count))
        if count:
            point = pt.concatenate([pt.dot(self._root, point[:count]), point[count:]])
        pieces = {
            value: point[start:end].reshape(value.type.shape)
            for value, start, end in zip(model.value_vars, [0, *ends], ends, strict=False)
        }
        # PyMC has put the transforms, but not their Jacobians, in this form. They then share steps.
        nudge = model.replace_rvs_by_values(list(graph.nudge)) if graph.nudge else []
        terms: Any = rewrite_graph([model.logp(), *nudge], include=["canonicalize"])
        density, *nudge = graph_replace(terms, pieces)
        steered = density + (disconnected_grad(nudge[0]) * nudge[1]).sum() if nudge else density
        self._slope_tensors = [density, pt.grad(steered, self._point)]
        outputs = model.replace_rvs_by_values(list(graph.outputs.values()))
        self._tensors = [*graph_replace(outputs, pieces, strict=False), density]


class _Call(Op):
    """Lets a sampler call a `Density`."""

    itypes = [pt.dvector]  # noqa: RUF012
    otypes = [pt.dscalar, pt.dvector]  # noqa: RUF012

    def __init__(self, density: Density) -> None:
        self.density = density

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        value, outputs[1][0] = self.density(inputs[0])
        outputs[0][0] = np.asarray(value, dtype=float)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]

    L_op = pullback


class _Run(Op):
    """Runs a `Tape` of a density, given its arrays. Compiled, it needs nothing of Python."""

    __props__ = ()
    itypes = [  # noqa: RUF012
        pt.dvector,
        pt.TensorType("uint64", (None, None)),
        pt.TensorType("uint32", (None,)),
        pt.dvector,
    ]
    otypes = [pt.dvector]  # noqa: RUF012

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = machine.runner()(*inputs)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        """Differentiate the first entry, the log density, whose gradient is the rest."""
        others = [grad_undefined(self, j, inputs[j]) for j in range(1, 4)]
        return [cotangents[0][0] * outputs[0][1:], *others]

    L_op = pullback


numba_funcify.register(_Run, lambda op, **_: machine.runner())


def taped_model(size: int) -> pm.Model:
    """Return a model whose one variable, "point", has the density in its shared `Tape.arrays`."""
    arrays = [
        pytensor.shared(np.zeros((1,) * kind.ndim, kind.dtype), name)
        for name, kind in zip(["instructions", "places", "constants"], _Run.itypes[1:], strict=True)
    ]
    with pm.Model(model=None) as model:
        pm.Potential("log_density", _Run()(pm.Flat("point", shape=size), *arrays)[0])
    return model


def flat_model(density: Density) -> pm.Model:
    """Return a model whose one variable, "point", has the density of whichever graph is loaded."""
    with pm.Model(model=None) as model:
        point = pm.Flat("point", shape=density.size)
        pm.Potential("log_density", _Call(density)(point)[0])
    return model


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run in Python the small functions that PyMC makes in passing, and keep its log quiet."""
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            yield
    finally:
        logger.setLevel(level)
