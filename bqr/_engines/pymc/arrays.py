"""How a graph holds its arrays."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from bqr._maths.features import DenseFeatures, Features, SparseFeatures


class Arrays:
    """The rows go in `pm.Data`, and the rest is constant.

    With `swappable` the rest is shared too, so that one compiled graph serves every τ. Users get
    constants, since PyMC's predictive sampling redraws whatever depends on an unknown shared value.
    """

    def __init__(self, swappable: bool = False) -> None:
        self.swappable = swappable
        self.shared: dict[str, Any] = {}

    def data(self, name: str, value: np.ndarray, dims: Any = None) -> Any:
        """Add data to the model."""
        self.shared[name] = pm.Data(name, np.array(value), dims=dims, shape=value.shape)
        return self.shared[name]

    def constant(self, name: str, value: Any) -> Any:
        """Return a tensor that is no variable of the model."""
        value = np.array(value, order="C")
        if not self.swappable:
            return pt.constant(value)
        self.shared[name] = pytensor.shared(value, name, shape=value.shape)
        return self.shared[name]

    def curves(self, features: Features, weights: Any) -> Any:
        """Return Xu for each row u of `weights`, with shape (curves, rows)."""
        if isinstance(features, DenseFeatures):
            return weights @ self._rows("features", features.matrix, "weight").T
        assert isinstance(features, SparseFeatures)
        p = len(features.mixing)
        mixed = weights[:, :p] @ pt.constant(features.mixing.T)
        if p < features.size:
            mixed = pt.concatenate([mixed, weights[:, p:]], axis=1)
        columns = self._rows("feature_columns", features.columns, "entry")
        picked = mixed.T[columns.ravel()].T.reshape((-1, *features.values.shape))
        return (picked * self._rows("features", features.values, "entry")).sum(axis=2)

    def _rows(self, name: str, value: np.ndarray, dim: str) -> Any:
        if name not in self.shared:
            model = pm.modelcontext(None)
            known = "obs" in model.coords and not model.prefix
            self.data(name, value, ("obs", dim) if known else None)
        return self.shared[name]
