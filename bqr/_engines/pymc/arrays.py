"""How a graph holds its arrays, and how it turns weights into a curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.pymc.linalg import split_last
from bqr._maths.features import Features, as_array

MOST_FEATURE_ENTRIES = 100_000_000


@dataclass(frozen=True)
class Arrays:
    """Makes tensors of arrays.

    With no `level`, the graph has all quantiles side by side, on a first axis `tau`. Otherwise it
    has only the one at that position. An engine makes `level` a shared variable, so that one
    compile serves every quantile. With `as_data`, named arrays go in `pm.Data`.
    """

    level: Any = None
    as_data: bool = True

    def dims(self, *names: str) -> tuple[str, ...] | None:
        """Return the dimensions of a variable that each quantile has. A nested model has none."""
        if pm.modelcontext(None).prefix:
            return None
        return ("tau", *names) if self.level is None else names or None

    def data(self, name: str, value: np.ndarray, *dims: str) -> Any:
        """Return a tensor that all quantiles share."""
        model, value = pm.modelcontext(None), np.array(value, order="C")
        if not self.as_data:
            return pt.constant(value)
        if model.name_for(name) in model.named_vars:
            return model[name]
        return pm.Data(name, value, dims=None if model.prefix else dims or None, shape=value.shape)

    def each(self, values: Any) -> Any:
        """Return a tensor for a list that has one array for each quantile."""
        values = np.array(values, order="C")
        if self.level is None:
            return pt.constant(values)
        if (values == values[:1]).all():
            return pt.constant(np.array(values[0]))
        return pt.constant(values)[self.level]

    def rows(self, name: str, values: Any) -> Any:
        """Do as `each` does, for data with a value at each row."""
        return self.data(name, values, "tau", "obs") if self.level is None else self.each(values)

    def curve(self, features: Features, dense: Any, in_groups: Any, prefix: str = "") -> Any:
        """Return X·u. `in_groups` has each group's weights in turn, along its last axis."""
        if (size := len(features) * features.dense_size) > MOST_FEATURE_ENTRIES:
            raise ValueError(
                f"The PyMC graph would hold {size:,} features, and the limit is "
                f"{MOST_FEATURE_ENTRIES:,}. Use fewer rows or terms, or method='gibbs'."
            )
        matrix = as_array(features.multiplied_out().matrix)
        matrix = self.data(f"{prefix}features", matrix, "obs", f"{prefix}feature")
        values = pt.dot(dense, matrix.T)
        if not features.group_count:
            return values
        width = features.local.shape[1]
        group = self.data("group_code", features.groups.astype("int32"), "obs")
        local = self.data(f"{prefix}group_features", features.local, "obs", f"{prefix}slot")
        own = in_groups[..., (width * group[:, None] + np.arange(width)).ravel()]
        return values + (split_last(own, len(features), width) * local).sum(axis=-1)
