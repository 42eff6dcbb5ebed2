"""Rows as a likelihood reads them: a design's features, standardised intervals and counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bqr._data.partitions import Partitions
from bqr._data.response import Response
from bqr._data.rows import Rows
from bqr._data.sampler import Sample
from bqr._data.sampling import Sampling
from bqr._data.source import ROWS_A_CELL, RowSource
from bqr._maths.features import Features
from bqr._maths.linalg import chunks
from bqr._terms.design import Design

_VALUES_A_BLOCK = 2**21
_SAMPLE_ROWS, _SAMPLE_ROWS_A_WEIGHT = 8000, 40


class Block(NamedTuple):
    """Some rows. `ends` has each y as (low, high], and equal ends are an exact value."""

    features: Features
    ends: np.ndarray
    counts: np.ndarray
    sampling: Sampling

    @classmethod
    def of(cls, design: Design, response: Response, rows: Rows) -> "Block":
        """Give training rows a design's features."""
        features = design.features(rows.frame, len(rows.y), training=True)
        return cls(features, response.interval(rows), rows.counts, rows.sampling)

    def take(self, rows: np.ndarray | slice) -> "Block":
        """Select rows."""
        features, sampling = self.features.take(rows), self.sampling.take(rows)
        return Block(features, self.ends[:, rows], self.counts[rows], sampling)


@dataclass(frozen=True)
class Observations:
    """The rows of a source under one design: all of them in `blocks`, and a weighted `sample`.

    The sample is large enough to give a curvature, and of a small table it is the one block.
    """

    design: Design
    response: Response
    source: RowSource

    @cached_property
    def drawn(self) -> Sample:
        """The rows of the sample."""
        size = _SAMPLE_ROWS + _SAMPLE_ROWS_A_WEIGHT * self.design.dense_size
        return self.source.sample(size, ROWS_A_CELL)

    @cached_property
    def sample(self) -> Block:
        """The sample, whose counts add up to those of the whole table."""
        return Block.of(self.design, self.response, self.drawn.rows)

    @cached_property
    def blocks(self) -> Partitions[Block]:
        """All the rows. Their features are kept between passes if there is room."""
        if self.drawn.is_whole:
            return Partitions.of(self.sample, len(self.sample.counts))
        blocks = self.source.blocks.map(partial(_blocks, self.design, self.response))
        return blocks.kept(1.5 * self.design.width + 3)

    @property
    def total(self) -> float:
        """The number of rows, counting each by its weight."""
        return self.source.rows.total

    def at_hand(self) -> Block:
        """Return the rows that the source has at hand."""
        rows = self.source.rows
        return (
            self.sample if self.drawn.rows is rows else Block.of(self.design, self.response, rows)
        )


def _blocks(design: Design, response: Response, rows: Rows) -> Iterator[Block]:
    parts = list(chunks(len(rows.y), design.width, _VALUES_A_BLOCK))
    for some in map(rows.take, parts) if parts[1:] else [rows]:
        yield Block.of(design, response, some)
