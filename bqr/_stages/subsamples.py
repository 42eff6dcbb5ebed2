"""The subsamples of a large table on which stage 1 starts, and from which it takes its curvature.

They never depend on the order of the rows, and they hold the rows that have leverage.
"""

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
        self.is_whole, self.expansion = rows <= 2 * sizes[0] and large is None, np.ones(1)
        if rows <= 2 * sizes[0]:
            return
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
        """Return the first subsample, in which a row stands for no others."""
        if self.large:
            block = block._replace(counts=block.counts / self.large.expansion)
        return block.take(self.first)

    def observations(
        self, design: Design, block: Block, whole: bool, rounding: float, sampling: Sampling
    ) -> Observations:
        """Return all the rows if `whole`, and else the first subsample as if it were all."""
        if whole:
            table = Table.of(self.large, design) if self.large else None
            return Observations(block, self.sample, self.expansion, rounding, sampling, table)
        return Observations(
            self.first_rows(block), _ALL, np.ones(1), rounding, sampling.take(self.first)
        )
