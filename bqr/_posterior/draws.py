"""Draws of the weights. Those of a group are made only when a question names that group."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

_NORMALS_A_STREAM = 2048
"""Groups share a stream of normals until it has this many, which repays starting it."""
MOST_DRAWN_VALUES = 250_000_000


@dataclass(frozen=True)
class Draws:
    """The `dense` weights, of shape (chain, draw, τ, weights), and each draw's stage 1 `normals`.

    `in_groups` gives the weights of some groups on the same axes, one group after another.
    """

    dense: np.ndarray
    in_groups: Callable[[np.ndarray], np.ndarray]
    normals: np.ndarray | None = None
    _last: dict[bytes, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls, weights: np.ndarray, shape: tuple[int, int, int], normals: np.ndarray | None
    ) -> "Draws":
        """Hold an array of all the weights of a design with this `shape`."""
        blocks = weights[..., shape[0] :].reshape(*weights.shape[:3], *shape[1:])
        return cls(
            weights[..., : shape[0]],
            lambda groups: blocks[:, :, :, groups].reshape(*weights.shape[:3], -1),
            normals,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""
        return self.dense.shape[0], self.dense.shape[1]

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def with_groups(self, groups: np.ndarray) -> np.ndarray:
        """Return the dense weights and some groups', with shape (all draws, τ, weights)."""
        if not len(groups):
            return self.dense.reshape(len(self), *self.dense.shape[2:])
        # Each τ asks for the same groups in turn.
        if (key := groups.tobytes()) not in self._last:
            self._last.clear()
            both = np.concatenate([self.dense, self.in_groups(groups)], axis=3)
            self._last[key] = both.reshape(len(self), *both.shape[2:])
        return self._last[key]

    def thinned(self, step: int) -> "Draws":
        """Keep one draw in so many of each chain."""
        normals = None if self.normals is None else self.normals[:, ::step]
        return Draws(
            self.dense[:, ::step], lambda groups: self.in_groups(groups)[:, ::step], normals
        )


def check_drawn_values(count: int) -> None:
    """Refuse an array of draws that would not fit in memory."""
    if count > MOST_DRAWN_VALUES:
        raise ValueError(
            f"These draws would hold {count:,} values, and the limit is "
            f"{MOST_DRAWN_VALUES:,}. Ask for fewer rows or draws, or use predict."
        )


def group_normals(seed: int, groups: np.ndarray, count: int) -> np.ndarray:
    """Return (groups, count) standard normals. A group's own do not depend on the others."""
    width = max(_NORMALS_A_STREAM // max(count, 1), 1)
    streams, found = np.unique(groups // width, return_inverse=True)
    normals = np.empty((len(streams), width, count))
    for stream, own in zip(streams.tolist(), normals, strict=True):
        np.random.default_rng([seed, stream]).standard_normal(out=own)
    return normals[found, groups % width]
