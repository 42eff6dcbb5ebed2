"""The subsamples of a large table on which stage 1 starts, and from which it takes its curvature.

They never depend on the order of the rows, and they hold the rows that have leverage.
"""

from enum import Enum

import numpy as np

from bqr._data.large import LargeTable
from bqr._data.sampling import Sampling
from bqr._maths.gaussian import update
from bqr._models.observations import Block, Observations, Table
from bqr._terms.design import Design
from bqr._terms.prior import Prior

_FIRST_ROWS, _FIRST_ROWS_A_WEIGHT = 3000, 40
_SAMPLE_ROWS, _SAMPLE_ROWS_A_WEIGHT = 12_000, 150
_GOLDEN = (5**0.5 - 1) / 2
_ALL = slice(None)


class Rung(Enum):
    """The rows of one climb: the first subsample, a large table's sample, or all."""

    FIRST, SAMPLE, ALL = range(3)


class Subsamples:
    """`first` selects the rows of the first climb, and `sample` those of the information.

    `block` has all the rows, or else the sample of a `large` table.
    """

    def __init__(
        self, block: Block, tamed: np.ndarray, prior: Prior, large: LargeTable | None
    ) -> None:
        (features, _, counts, _), self.large = block, large
        rows, size = len(counts), features.size
        sizes = [
            max(_FIRST_ROWS, _FIRST_ROWS_A_WEIGHT * size),
            max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_WEIGHT * size),
        ]
        self.first: np.ndarray | slice = _ALL
        self.sample: np.ndarray | slice = _ALL
        # A climb on a large table's sample saves passes, unless dependence must be measured in it.
        self.rungs, self.expansion = [Rung.SAMPLE] * bool(large) + [Rung.ALL], np.ones(1)
        if rows <= 2 * sizes[0]:
            return
        is_dependent = large is not None and large.sample.sampling.is_dependent
        self.rungs = [Rung.FIRST, *self.rungs[is_dependent:]]
        # Half of a row's chance is even, and half goes with its leverage in a least-squares fit.
        sites = features.sites(counts, counts)
        leverage = counts * features.variance(update(prior.root(prior.start), sites).posterior)
        chance = (leverage / leverage.sum() + counts / counts.sum()) / 2
        # Multiples of the golden ratio spread evenly along the rows, sorted by inputs and then y.
        key = features.dot(np.sqrt(np.arange(size))) + 1e-8 * tamed
        draw = np.empty(rows)
        draw[np.argsort(key)] = np.arange(1, rows + 1) * _GOLDEN % 1
        self.first = np.flatnonzero(draw < sizes[0] * chance)
        if rows > 2 * sizes[1]:
            self.sample = np.flatnonzero(draw < sizes[1] * chance)
            self.expansion = 1 / np.minimum(sizes[1] * chance[self.sample], 1)

    def first_rows(self, block: Block) -> Block:
        """Return the rows of the first climb."""
        return self._unexpanded(block).take(self.first)

    def observations(
        self, design: Design, block: Block, rung: Rung, rounding: float, sampling: Sampling
    ) -> Observations:
        """Return the rows of a rung, as if they were all."""
        if rung is Rung.FIRST:
            first = self.first_rows(block)
            return Observations(first, _ALL, np.ones(1), rounding, sampling.take(self.first))
        table = Table.of(self.large, design) if self.large and rung is Rung.ALL else None
        block = block if rung is Rung.ALL else self._unexpanded(block)
        return Observations(block, self.sample, self.expansion, rounding, sampling, table)

    def _unexpanded(self, block: Block) -> Block:
        return block._replace(counts=self.large.alone) if self.large else block
