"""Draws of the weights of very many groups, each made only when a question names it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_NORMALS_A_STREAM = 2048
"""Groups share a stream of normals until it has this many, which repays starting it."""


@dataclass(frozen=True)
class LazyDraws:
    """Stands for an array whose last axis is the `weights`, which ``[..., places]`` reads.

    `source` gives those places of every draw, one in each row. `rows` picks the other axes.
    """

    source: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray
    weights: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole array."""
        return (*self.rows.shape, self.weights)

    def reshape(self, *shape: int) -> "LazyDraws":
        """Reshape all but the last axis."""
        return replace(self, rows=self.rows.reshape(shape[:-1]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and key[0] is Ellipsis:
            places = (
                np.arange(self.weights)[key[1]] if isinstance(key[1], slice) else np.asarray(key[1])
            )
            return self.source(places.ravel())[self.rows].reshape(self.rows.shape + places.shape)
        return replace(self, rows=self.rows[key])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[..., :]


def group_normals(seed: int, groups: np.ndarray, count: int) -> np.ndarray:
    """Return (count, groups) standard normals. A group's own do not depend on the others."""
    width = max(_NORMALS_A_STREAM // count, 1)
    streams, found = np.unique(groups // width, return_inverse=True)
    normals = np.empty((len(streams), width, count))
    for stream, own in zip(streams.tolist(), normals, strict=True):
        np.random.default_rng([seed, stream]).standard_normal(out=own)
    return normals[found, groups % width].T
