"""Rows as a likelihood reads them: in one block, in a sample, or in the parts of a large table."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bqr._data.large import LargeTable
from bqr._data.partitions import Partitions
from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._data.series import Series
from bqr._maths.features import Features
from bqr._maths.linalg import chunks
from bqr._terms.design import Design

_VALUES_A_PART = 2**21
_LEAST_PAIRS, _MOST_PAIRS_A_ROW = 1200, 24
_FEW_ROWS = 300
_EVEN_NODES = np.array([[-5.0], [-3], [-1], [1], [3], [5]]) * (3 / 35) ** 0.5
"""Few rows cannot outweigh the law's prior, so they share these parts of a rounding interval."""
_GOLDEN = (5**0.5 - 1) / 2


class Block(NamedTuple):
    """Some rows, as a likelihood reads them. `bounds` are as in `Rows`."""

    features: Features
    y: np.ndarray
    counts: np.ndarray
    bounds: np.ndarray | None = None

    @classmethod
    def of(cls, design: Design, centre: float, scale: float, rows: Rows) -> "Block":
        """Standardise training rows, and give them a design's features."""
        features = design.features(rows.frame, len(rows.y), training=True)
        bounds = None if rows.bounds is None else (rows.bounds - centre) / scale
        return cls(features, (rows.y - centre) / scale, rows.counts, bounds)

    def take(self, rows: np.ndarray | slice) -> "Block":
        """Select rows."""
        bounds = None if self.bounds is None else self.bounds[:, rows]
        return Block(self.features.take(rows), self.y[rows], self.counts[rows], bounds)

    def blur(self) -> np.ndarray:
        """Return equally likely errors of variance 1, with shape (nodes, rows).

        If many tied rows shared their nodes, the law would grow a spike at each. So each row has
        its own, in opposite pairs, and neighbours' nodes fall between each other's. They are
        normal, since an even blur would give an atom a hard edge.
        """
        features, y, counts, _ = self
        if abs(counts.sum()) <= _FEW_ROWS:
            return np.broadcast_to(_EVEN_NODES, (len(_EVEN_NODES), len(y)))
        order = np.argsort(features.dot(np.sqrt(np.arange(features.size))) + 1e-8 * np.tanh(y))
        half = np.empty_like(nodes := _staggered(len(y)))
        half[:, order] = nodes
        return np.concatenate([half, -half])


class Part(NamedTuple):
    """A part of a large table."""

    block: Block
    sampling: Sampling


class Table(NamedTuple):
    """A `LargeTable` with features, in its `parts` and in the `stretches` of any series."""

    parts: Partitions[Part]
    cluster_sizes: np.ndarray | None
    series: Series | None
    stretches: Part | None

    @classmethod
    def of(cls, large: LargeTable, design: Design) -> "Table":
        """Give it a design's features, which are kept between passes if there is room."""
        units, series = (large.sample.centre, large.sample.scale), large.series
        parts = large.parts.map(partial(_parts, design, *units)).kept(1.5 * design.width + 2)
        stretches = None
        if series:
            stretches = Part(Block.of(design, *units, series.stretches), series.stretches.sampling)
        return cls(parts, large.cluster_sizes, series, stretches)


@dataclass(frozen=True)
class Observations:
    """All the rows. In the information, each `sampled` one stands for `expansion` of them.

    `rounding` is the variance that rounding of y hides. If there is a `table`, then `whole` is only
    a weighted sample of it. `is_close` says that g all but meets the rows, as if they were tied.
    """

    whole: Block
    sampled: np.ndarray | slice
    expansion: np.ndarray
    rounding: float
    sampling: Sampling
    table: Table | None = None
    is_close: bool = False

    @property
    def is_blurred(self) -> bool:
        """Whether each y is averaged over `Block.blur`, lest the law fit spikes to fewer nodes."""
        return bool(self.rounding) or self.is_close

    @property
    def most_noise_amplitude(self) -> float:
        """The ceiling of θ's last entry.

        Ties would draw the law into spikes. Intervals leave parts of it unseen, where it would
        trade against s and k along a ridge too bent for a Gaussian.
        """
        return 0.3 if self.is_blurred else 1.0 if self.whole.bounds is None else 0.4

    @cached_property
    def sample(self) -> Block:
        """The sampled rows."""
        return self.whole.take(self.sampled)

    @cached_property
    def expanded(self) -> Block:
        """The sampled rows, each counted for those that it stands for."""
        return self.sample._replace(counts=self.sample.counts * self.expansion)

    @cached_property
    def abridged(self) -> "Observations":
        """The sampled rows alone, standing for all."""
        if isinstance(self.sampled, slice) and self.table is None:
            return self
        sampling = self.sampling.take(self.sampled)
        return Observations(
            self.expanded, slice(None), np.ones(1), self.rounding, sampling, None, self.is_close
        )


@lru_cache(maxsize=4)
def _staggered(rows: int) -> np.ndarray:
    """Return half-normal quantiles, each row's moved on from the last's by the golden ratio."""
    pairs = min(-(-_LEAST_PAIRS // rows), _MOST_PAIRS_A_ROW)
    offsets = np.arange(1, rows + 1) * _GOLDEN % 1
    return ndtri(0.5 + (np.arange(pairs)[:, None] + offsets) / (2 * pairs))


def _parts(design: Design, centre: float, scale: float, rows: Rows) -> Iterator[Part]:
    for some in map(rows.take, chunks(len(rows.y), design.width, _VALUES_A_PART)):
        yield Part(Block.of(design, centre, scale, some), some.sampling)
