"""A long series cut into bins of time, and the stretches of it whose rows are kept at hand."""

from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows

BINS, BINS_A_STRETCH = 2**15, 8
_FEWEST_ROWS, _MOST_STRIDE = 40_000, 16


class Series(NamedTuple):
    """Bins lie between `edges`, at mean `times`. The `stretches` are the rows of those `taken`."""

    edges: np.ndarray
    times: np.ndarray
    taken: np.ndarray
    stretches: Rows

    @classmethod
    def of(cls, rows: Rows) -> "Series | None":
        """Return None for a panel, or a series of so few times that each would fill a bin."""
        time = rows.sampling.time
        if time is None or rows.sampling.cluster is not None:
            return None
        ordered = np.sort(time)
        edges = np.unique(ordered[len(time) * np.arange(1, BINS) // BINS])
        if len(edges := edges[edges > ordered[0]]) < BINS // 2:
            return None
        bins = edges.searchsorted(time, "right")
        times = np.bincount(bins, rows.counts * time) / np.bincount(bins, rows.counts)
        stride = min(max(len(time) // _FEWEST_ROWS, 1), _MOST_STRIDE)
        # One stretch at random from each run of them, since a fixed step could follow a cycle.
        runs = -(-len(times) // (stride * BINS_A_STRETCH))
        chosen = stride * np.arange(runs) + np.random.default_rng(0).integers(stride, size=runs)
        is_taken = np.isin(np.arange(len(times)) // BINS_A_STRETCH, chosen)
        return cls(
            edges, times, np.flatnonzero(is_taken), rows.take(np.flatnonzero(is_taken[bins]))
        )
