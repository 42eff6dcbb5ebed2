"""How a graph holds its arrays."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from bqr._maths.features import DenseFeatures, Features, SparseFeatures


class Arrays:
    """The users' way: the rows go in `pm.Data`, and the rest is constant."""

    def data(self, name: str, value: np.ndarray, dims: Any = None) -> Any:
        """Add data to the model, unless it is there."""
        model = pm.modelcontext(None)
        if model.name_for(name) in model.named_vars:
            return model[name]
        return pm.Data(name, np.array(value), dims=dims, shape=value.shape)

    def each(self, value: Any, name: str | None = None, dims: Any = None) -> Any:
        """Return a tensor for an array whose first axis is over τ. With a name it is data."""
        value = np.array(value, order="C")
        return pt.constant(value) if name is None else self.data(name, value, dims)

    def curves(self, features: Features, weights: Any) -> Any:
        """Return Xu for each row u of `weights`, with shape (curves, rows)."""
        if isinstance(features, DenseFeatures):
            return pt.dot(weights, self._rows("features", features.matrix, "weight").T)
        assert isinstance(features, SparseFeatures)
        p = len(features.mixing)
        mixed = weights[:, :p] @ pt.constant(features.mixing.T)
        if p < features.size:
            mixed = pt.concatenate([mixed, weights[:, p:]], axis=1)
        columns = self._rows("feature_columns", features.columns, "entry")
        picked = mixed.T[columns.ravel()].T.reshape((-1, *features.values.shape))
        return (picked * self._rows("features", features.values, "entry")).sum(axis=2)

    def _rows(self, name: str, value: np.ndarray, dim: str) -> Any:
        model = pm.modelcontext(None)
        known = "obs" in model.coords and not model.prefix
        return self.data(name, value, ("obs", dim) if known else None)


class InTurn(Arrays):
    """The engines' way: the graph shows one τ, that at `turn`, so one compile serves them all."""

    def __init__(self) -> None:
        self.turn = pytensor.shared(np.array(0), "turn")

    def data(self, name: str, value: np.ndarray, dims: Any = None) -> Any:
        """Return a constant."""
        return pt.constant(np.array(value))

    def each(self, value: Any, name: str | None = None, dims: Any = None) -> Any:
        """Return the part for the present τ, with a first axis of one."""
        value = np.array(value, order="C")
        if (value == value[:1]).all():
            return pt.constant(value[:1])
        return pt.constant(value[:, None])[self.turn]
