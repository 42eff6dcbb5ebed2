"""The variable z: standard normals, which samplers see whitened, and which give the weights."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba.extending import register_jitable
from pymc.distributions.transforms import Transform
from pytensor.graph.basic import equal_computations
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_canonicalize

from bqr._engines.pymc import whitening
from bqr._engines.pymc.calls import Call, compiled
from bqr._engines.pymc.variables import parameters
from bqr._engines.pymc.whitening import Whitening


@register_jitable
def _place(maps: Whitening, rows: np.ndarray, epsilon: np.ndarray, logs: np.ndarray) -> tuple:
    """Return z, u and log|∂z/∂ε|. `rows` are the posteriors to which the rows of ε belong."""
    z, u, total = np.zeros(epsilon.shape), np.zeros(epsilon.shape), 0.0
    for i, k in enumerate(rows):
        own_z, own_u, own = whitening.place(maps, k, logs[i].copy(), _row(epsilon, i))
        _put(z, i, own_z)
        _put(u, i, own_u)
        total += own
    return z, u, np.asarray(total)


@register_jitable
def _coordinates(maps: Whitening, rows: np.ndarray, z: np.ndarray, logs: np.ndarray) -> np.ndarray:
    epsilon = np.zeros(z.shape)
    for i, k in enumerate(rows):
        _put(epsilon, i, whitening.coordinates(maps, k, logs[i].copy(), _row(z, i)))
    return epsilon


@register_jitable
def _slopes(
    maps: Whitening,
    rows: np.ndarray,
    epsilon: np.ndarray,
    logs: np.ndarray,
    by_z: np.ndarray,
    by_u: np.ndarray,
    by_jacobian: np.ndarray,
) -> tuple:
    by_epsilon, by_logs = np.zeros(epsilon.shape), np.zeros(logs.shape)
    for i, k in enumerate(rows):
        given = _row(epsilon, i), _row(by_z, i), _row(by_u, i), by_jacobian.item()
        own_logs, own_epsilon = whitening.slopes(maps, k, logs[i].copy(), *given)
        _put(by_logs, i, own_logs)
        _put(by_epsilon, i, own_epsilon)
    return by_epsilon, by_logs


@register_jitable
def _row(array: np.ndarray, i: int) -> np.ndarray:
    """Copy a row of a matrix, or a lone vector."""
    return array.copy().ravel()[i * array.shape[-1] : (i + 1) * array.shape[-1]]


@compiled
def _put(array: np.ndarray, i: int, row: np.ndarray) -> None:
    # Numba takes seconds to compile an assignment to a slice.
    for j, value in enumerate(row):
        array.flat[i * len(row) + j] = value


class Whitened(Transform):
    """The map from ε to z. Its variable's parameters are the rows and the logs of `_place`."""

    name = "whitened"

    def __init__(self, maps: Whitening, shape: tuple[int, ...]) -> None:
        self.place = Call(_place, _slopes, maps, [shape, shape, ()])
        self.coordinates = Call(_coordinates, None, maps, [shape])

    def backward(self, epsilon: Any, *inputs: Any) -> Any:
        """Return z."""
        return _apply(self.place, epsilon, *parameters(inputs))[0]

    def forward(self, z: Any, *inputs: Any) -> Any:
        """Return ε."""
        return _apply(self.coordinates, z, *parameters(inputs))

    def log_jac_det(self, epsilon: Any, *inputs: Any) -> Any:
        """Return log|∂z/∂ε|."""
        return _apply(self.place, epsilon, *parameters(inputs))[2]


def _apply(call: Call, vector: Any, rows: Any, logs: Any) -> Any:
    return call(rows, pt.specify_shape(vector, call.shapes[0]), logs)


class Weights(Call):
    """The map from z to u, as its second output. `source` is the call that gives z in a sampler."""

    def __init__(self, source: Call) -> None:
        super().__init__(_place, _slopes, source.constants.without_sites(), source.shapes)
        self.source = source


@register_canonicalize
@node_rewriter([Weights])
def bqr_weights_from_the_transform(_: Any, node: Any) -> Any:
    """Take u from the call that gave z, which halves the work of a gradient."""
    (rows, z, logs), source = node.inputs, node.inputs[1].owner
    if source is None or source.op != node.op.source or z is not source.outputs[0]:
        return None
    is_same = equal_computations([rows, logs], source.inputs[::2])
    return {node.outputs[1]: source.outputs[1]} if is_same else None


def add_weights(
    maps: Whitening, rows: Any, logs: list[Any], shape: tuple[int, ...], dims: Any
) -> Any:
    """Add z, which starts at ε = 0, and return the weights, which have the same shape.

    Each of the `logs` is a matrix, with a row for each of the `rows`.
    """
    table = pt.concatenate(logs, axis=1) if logs else pt.constant(np.empty((*rows.type.shape, 0)))
    given = [rows, table]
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
    return _apply(Weights(transform.place), z, *given)[1]
