"""The part of stage 2 that goes row by row, so that it can be done to each block of a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from bqr._data.censoring import stand_in
from bqr._data.partitions import Partitions
from bqr._engines.problem import LevelRows, Problem, Problems
from bqr._likelihoods.censored import CensoredRows
from bqr._likelihoods.distribution import limited
from bqr._likelihoods.expected_distribution import LEAST_SD
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.observations import Block, Observations
from bqr._likelihoods.quantile_rows import QuantileRows
from bqr._likelihoods.residuals import without_leverage
from bqr._maths.gaussian import PriorRoot, update

_LEAST_SEEN = 0.02
_NONE = np.empty((0, 0))


class Located(NamedTuple):
    """Rows, with the posterior `sd` of stage 1's median at each, and its `curves` g, s and k.

    `intervals` finds the rows that are not exact, and `log_tails` has stage 1's log probabilities
    below and above each of their intervals. `y` has a stand-in for them.
    """

    block: Block
    y: np.ndarray
    sd: np.ndarray
    intervals: np.ndarray
    curves: np.ndarray = _NONE
    log_tails: np.ndarray = _NONE

    @classmethod
    def of(cls, block: Block, sd: np.ndarray) -> "Located":
        """Locate rows without reference to stage 1's law."""
        y, (intervals,) = block.ends[0], (block.ends[0] < block.ends[1]).nonzero()
        return cls(block, stand_in(block.ends) if intervals.size else y, sd, intervals)


@dataclass(frozen=True)
class Locator:
    """Evaluates stage 1 at rows: the curves with the weights `means`, and the `noise` law.

    If g was fitted with a penalty, it took a share h of each residual's variance, the leverage.
    Residuals are then to `inflate` by 1/√(1 − h). The paper's model has no law here.
    """

    means: np.ndarray | None = None
    noise: Noise | None = None
    inflate: bool = False

    def __call__(self, block: Block, sd: np.ndarray) -> Located:
        """Locate rows at which the sd of g is known."""
        if self.means is None or self.noise is None:
            return Located.of(block, sd)
        curves = g, s, k = limited(block.features.dot(self.means).T.copy())
        # Inside its interval a row is likelier the smaller s is, so s can fall without limit.
        s[:] = np.maximum(np.exp(s), LEAST_SD)
        if self.inflate:
            block = block._replace(ends=without_leverage(block.ends, g, sd / s))
        rows = Located.of(block, sd)
        own = rows.intervals
        logits = self.noise.logits((block.ends[:, own] - g[own]) / s[own], k[own])
        return rows._replace(curves=curves, log_tails=log_expit(logits * [[1], [-1]]))


@dataclass(frozen=True)
class LocatedRows:
    """Observations as stage 2 reads them. `sample_sd` is the posterior sd of g at the sampled rows.

    In a long table that sd is small, and only decides which rows are near a curve. So beyond the
    sample it is taken from a curve through its logarithm.
    """

    data: Observations
    locate: Locator
    sample_sd: np.ndarray

    @cached_property
    def sample(self) -> Located:
        """The sampled rows."""
        if self.data.drawn.is_whole:
            return self.locate(self.data.sample, self.sample_sd)
        return next(_located(self.locate, self._log_sd, self.data.sample))

    @cached_property
    def blocks(self) -> Partitions[Located]:
        """All the rows."""
        if self.data.drawn.is_whole:
            return Partitions.of(self.sample, len(self.sample.y))
        located = self.data.blocks.map(partial(_located, self.locate, self._log_sd))
        return located.kept(1.5 * self.data.design.width + 9)

    def problems(self, on_sample: list[Problem], levels: Sequence["Level"]) -> Problems:
        """Extend problems from the sample to all the rows."""
        if self.data.drawn.is_whole:
            # A fit can be pickled, so these are no lambdas.
            gather = partial(_rows_of, on_sample)
            return Problems(on_sample, Partitions.of(gather(), len(self.sample.y)), gather)
        blocks = self.blocks.map(partial(_at_levels, levels))
        return Problems(on_sample, blocks, partial(self._gathered, levels))

    def _gathered(self, levels: Sequence["Level"]) -> LevelRows:
        block = Block.of(self.data.design, self.data.response, self.data.source.contiguous)
        return next(_at_levels(levels, next(_located(self.locate, self._log_sd, block))))

    @cached_property
    def _log_sd(self) -> np.ndarray:
        features, (p, groups, block) = self.data.sample.features, self.data.design.shape
        wide = PriorRoot(
            10 * np.eye(p), np.broadcast_to(10 * np.eye(block), (groups, block, block))
        )
        logs = np.log(self.sample_sd + 1e-100)
        return update(wide, features.sites(np.ones(len(logs)), logs)).posterior.mean


@dataclass(frozen=True)
class Level:
    """Makes the likelihood of one quantile in the paper's model, where all rows have one scale."""

    tau: float
    prior_mean: np.ndarray

    def __call__(self, rows: Located) -> QuantileRows:
        """Return the likelihood of some rows."""
        features, ends, counts, _ = rows.block
        ones = np.broadcast_to(1.0, counts.shape)
        censored = CensoredRows.of(self.tau, rows.intervals, ends[:, rows.intervals], counts, ones)
        return QuantileRows(
            self.tau, features, self.prior_mean, rows.y, counts, ones, rows.sd, censored
        )


@dataclass(frozen=True)
class CalibratedLevel(Level):
    """Makes the likelihood of one quantile in the calibrated model, raised to a `power`.

    A row's scale is `sigma`·s, times the `multiples` interpolated at its k among the `skews`. With
    no skews, every row has the scale `sigma`.
    """

    noise: Noise
    power: float
    sigma: float
    skews: np.ndarray | None = None
    multiples: np.ndarray | None = None

    def __call__(self, rows: Located) -> QuantileRows:
        """Return the likelihood of some rows.

        An interval that holds the quantile m has its ends moved to where the asymmetric Laplace
        has the levels that stage 1 gives them. Its score is then τ − P(y < m | interval).
        """
        (features, ends, counts, _), (g, s, k), tau = rows.block, rows.curves, self.tau
        row_scale = np.broadcast_to(1.0, s.shape)
        if self.skews is not None and self.multiples is not None:
            row_scale = s * np.interp(k, self.skews, self.multiples)
        counts, censored = counts if self.power == 1 else self.power * counts, None
        if rows.intervals.size:
            (holds, gaps), ends = self._holding(rows), ends[:, rows.intervals]
            own = rows.intervals[holds]
            quantile = g[own] + s[own] * self.noise.quantile(tau, k[own]).value
            ends[:, holds] = quantile + self.sigma * row_scale[own] * gaps / [[tau - 1], [tau]]
            censored = CensoredRows.of(tau, rows.intervals, ends, counts, row_scale)
        return QuantileRows(
            tau, features, self.prior_mean, rows.y, counts, row_scale, rows.sd, censored
        )

    def seen(self, rows: Located) -> np.ndarray:
        """Return the share of each row's information that censoring leaves.

        With w = P(y < m | interval), a row lacks w(1 − w) of the information τ(1 − τ).
        """
        seen, counts, tau = np.ones(len(rows.y)), rows.block.counts, self.tau
        if not rows.intervals.size:
            return seen
        holds, gaps = self._holding(rows)
        under, over = np.expm1(-gaps) * [[-tau], [tau - 1]]
        seen[rows.intervals[holds]] -= under * over / (under + over) ** 2 / (tau * (1 - tau))
        # One row's share can be negative, so only their mean is kept exactly.
        mean, seen = max(counts @ seen / counts.sum(), _LEAST_SEEN), np.maximum(seen, _LEAST_SEEN)
        return seen * (mean * counts.sum() / (counts @ seen))

    def _holding(self, rows: Located) -> tuple[np.ndarray, np.ndarray]:
        """Find the intervals that hold the quantile, and their gaps to it on each side.

        The gaps are log τ/F(low) and log (1 − τ)/(1 − F(high)).
        """
        gaps = np.log([[self.tau], [1 - self.tau]]) - rows.log_tails
        (holds,) = (gaps > 0).all(axis=0).nonzero()
        return holds, gaps[:, holds]


def _located(locate: Locator, log_sd: np.ndarray, block: Block) -> Iterator[Located]:
    yield locate(block, np.exp(block.features.dot(log_sd)))


def _at_levels(levels: Sequence[Level], rows: Located) -> Iterator[LevelRows]:
    yield lambda k: levels[k](rows)


def _rows_of(problems: list[Problem]) -> LevelRows:
    return [problem.rows for problem in problems].__getitem__
