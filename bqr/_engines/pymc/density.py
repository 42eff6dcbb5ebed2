"""A graph's log density and its gradient, as functions of one vector, for NUTS and ADVI.

Zero is the default fit, since that is where the graph's transforms put it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Op, rewrite_graph

from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.evaluation import Program


class Graph(NamedTuple):
    """A model, and the tensors of it that a fit is made from.

    The learnt hyperparameters are its first variables, and have about `theta_covariance`.
    """

    model: pm.Model
    outputs: dict[str, Any]
    arrays: Arrays
    theta_covariance: np.ndarray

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
        self._root = np.linalg.cholesky(graph.theta_covariance) / sd[:, None]
        self._slopes = self._program(self._slope_tensors)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient, which are −∞ and NaN where arithmetic fails."""
        try:
            with np.errstate(all="ignore"):
                value, *parts = self._slopes(*self._values(point))
        except (np.linalg.LinAlgError, ArithmeticError):
            return -np.inf, np.full(self.size, np.nan)
        gradient, count = np.concatenate([part.ravel() for part in parts]), len(self._root)
        gradient[:count] = gradient[:count] @ self._root
        return value, gradient

    def decode(self, points: np.ndarray, log_density: bool = False) -> dict[str, np.ndarray]:
        """Return the graph's outputs, and "log_density" if asked, at points (chain, draw)."""
        function = self._program(self._tensors if log_density else self._tensors[:-1])
        found = [function(*self._values(x)) for x in points.reshape(-1, self.size)]
        return {
            name: np.reshape(values, points.shape[:2] + np.shape(values[0]))
            for name, values in zip(self._names, zip(*found, strict=True), strict=False)
        }

    def _values(self, point: np.ndarray) -> list[np.ndarray]:
        point, count = point.copy(), len(self._root)
        point[:count] = self._root @ point[:count]
        return [point[piece].reshape(shape) for piece, shape in self._pieces]

    def _program(self, outputs: list[Any]) -> Program:
        example = zip(self._variables, self._values(np.zeros(self.size)), strict=True)
        with np.errstate(all="ignore"):
            return Program(dict(example), self._given, outputs)

    def _compile(self, graph: Graph) -> None:
        model, self._shared = graph.model, list(graph.arrays.shared.values())
        values = self._variables = model.value_vars
        ends = np.cumsum([np.prod(value.type.shape, dtype=int) for value in values]).tolist()
        shapes = [value.type.shape for value in values]
        self._pieces = list(zip(map(slice, [0, *ends], ends), shapes, strict=True))
        self.size, self._layout, self._names = (
            ends[-1],
            graph.layout,
            [*graph.outputs, "log_density"],
        )
        # PyMC has put the transforms, but not their Jacobians, in this form. They then share steps.
        density = rewrite_graph(model.logp(), include=["canonicalize"])
        self._tensors = [*model.replace_rvs_by_values(list(graph.outputs.values())), density]
        self._slope_tensors = [density, *pt.grad(density, values)]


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
