"""The names and coordinates that `Fit.idata` and `Model.to_pymc` share."""

import re

import numpy as np
from pandas.api.types import infer_dtype

from bqr._data.rows import Rows
from bqr._terms.prior import Hyperparameter


def variable_names(hyperparameters: list[Hyperparameter]) -> dict[int, str]:
    """Name each learnt entry of θ, as in ``gp_x_lengthscale``. Formula text is no valid name."""
    names: dict[int, str] = {}
    for position, entry in enumerate(hyperparameters):
        if entry.free:
            name = "_".join(re.findall(r"[^\W_]+", entry.label.replace("(1 |", "group")))
            names[position] = f"{name}_{position}" if name in names.values() else name
    return names


def row_labels(rows: Rows) -> np.ndarray:
    """Return the table's index if it is unique integers, times or text, and else row positions."""
    index = rows.table.index
    if index.nlevels == 1 and index.is_unique and not index.hasnans:
        labels = index.to_numpy()
        if labels.dtype.kind in "iuM" or infer_dtype(labels) == "string":
            return labels
    return np.flatnonzero(rows.kept)
