"""The variable z: standard normals, which samplers see whitened, and which give the weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import equal_computations
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_canonicalize

from bqr._engines.pymc.calls import Call
from bqr._engines.pymc.variables import parameters
from bqr._engines.pymc.whitening import Whitening


@dataclass(frozen=True, eq=False)
class Maps:
    """Runs a `Whitening` for each row of z.

    Each method takes the rows' places among the `whitenings`, then ε or z, then parts of the logs.
    """

    whitenings: list[Whitening]

    def place(self, rows: np.ndarray, epsilon: np.ndarray, *logs: np.ndarray) -> list[Any]:
        """Return z, u and log|∂z/∂ε|."""
        table, epsilon = _table(logs, len(rows)), epsilon.reshape(len(rows), -1)
        z, u, total = np.empty(epsilon.shape), np.empty(epsilon.shape), 0.0
        for i, k in enumerate(rows.tolist()):
            z[i], u[i], log_jacobian = self.whitenings[k].place(table[i], epsilon[i])
            total += log_jacobian
        return [z, u, np.array(total)]

    def coordinates(self, rows: np.ndarray, z: np.ndarray, *logs: np.ndarray) -> list[Any]:
        """Return ε."""
        given = zip(rows, _table(logs, len(rows)), z.reshape(len(rows), -1), strict=True)
        return [np.array([self.whitenings[k].coordinates(*own) for k, *own in given])]

    def slopes(self, rows: np.ndarray, epsilon: np.ndarray, *rest: np.ndarray) -> list[Any]:
        """Return the gradient in ε and in each part of the logs."""
        (*logs, by_z, by_u, by_jacobian), count = rest, len(rows)
        table, end = _table(logs, count), 0
        epsilon, by_z, by_u = (x.reshape(count, -1) for x in (epsilon, by_z, by_u))
        by_logs, found = np.empty(table.shape), [np.empty(epsilon.shape)]
        for i, k in enumerate(rows.tolist()):
            by_logs[i], found[0][i] = self.whitenings[k].slopes(
                table[i], epsilon[i], by_z[i], by_u[i], float(by_jacobian)
            )
        return found + [by_logs[:, end : (end := end + x.size // count)].copy() for x in logs]


def _table(logs: Any, count: int) -> np.ndarray:
    parts = [part.reshape(count, -1) for part in logs]
    return np.concatenate(parts, axis=1) if parts else np.empty((count, 0))


class Whitened(Transform):
    """The map from ε to z. Its variable's parameters are the rows of its `Maps`, and the logs."""

    name = "whitened"

    def __init__(self, maps: Maps, shape: tuple[int, ...]) -> None:
        self.place = Call(maps.place, maps.slopes, [shape, shape, ()])
        self.coordinates = Call(maps.coordinates, None, [shape])

    def backward(self, epsilon: Any, *inputs: Any) -> Any:
        """Return z."""
        return _apply(self.place, epsilon, *parameters(inputs))[0]

    def forward(self, z: Any, *inputs: Any) -> Any:
        """Return ε."""
        return _apply(self.coordinates, z, *parameters(inputs))

    def log_jac_det(self, epsilon: Any, *inputs: Any) -> Any:
        """Return log|∂z/∂ε|."""
        return _apply(self.place, epsilon, *parameters(inputs))[2]


def _apply(call: Call, vector: Any, rows: Any, *logs: Any) -> Any:
    return call(rows, pt.specify_shape(vector, call.shapes[0]), *logs)


class Weights(Call):
    """The map from z to u, as its second output. `source` is the call that gives z in a sampler."""

    def __init__(self, maps: Maps, source: Call) -> None:
        bare = Maps([whitening.without_sites() for whitening in maps.whitenings])
        super().__init__(bare.place, bare.slopes, list(source.shapes))
        self.source = source


@register_canonicalize
@node_rewriter([Weights])
def bqr_weights_from_the_transform(_: Any, node: Any) -> Any:
    """Take u from the call that gave z, which halves the work of a gradient."""
    (rows, z, *logs), source = node.inputs, node.inputs[1].owner
    if source is None or source.op != node.op.source or z is not source.outputs[0]:
        return None
    is_same = equal_computations([rows, *logs], [source.inputs[0], *source.inputs[2:]])
    return {node.outputs[1]: source.outputs[1]} if is_same else None


def add_weights(
    whitenings: list[Whitening], rows: Any, logs: list[Any], shape: tuple[int, ...], dims: Any
) -> Any:
    """Add z, which starts at ε = 0, and return the weights, which have the same shape."""
    maps, given = Maps(whitenings), [rows, *logs]
    transform = Whitened(maps, shape)
    # One z serves all quantiles, so every axis of every parameter is a core axis.
    cores = [[f"n{i}_{axis}" for axis in range(x.ndim)] for i, x in enumerate(given)]
    own = ",".join(f"m{axis}" for axis in range(len(shape)))
    z = pm.CustomDist(
        "z",
        *given,
        dist=lambda *_: pm.Normal.dist(shape=shape),
        logp=lambda z, *_: -0.5 * ((z * z).sum() + np.prod(shape) * np.log(2 * np.pi)),
        support_point=lambda z, size, *values: _apply(transform.place, np.zeros(shape), *values)[0],
        signature=",".join(f"({','.join(core)})" for core in cores) + f"->({own})",
        default_transform=transform,
        class_name="Normal",
        shape=shape,
        dims=dims,
    )
    return _apply(Weights(maps, transform.place), z, *given)[1]
