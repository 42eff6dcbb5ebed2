"""The correlation of the noise within a cluster or a series, as a Gaussian copula.

The normal scores of two rows of one cluster, a time d apart, have a covariance in proportion to

    [same row] + Σ a·f(x)·f(x′) + Σ b·exp(−λd)·cos(ωd),

where each f is a smooth function of the inputs.

If a cluster's effect is added to y, and the effects are not normal, then its rows vary as much in
the tails of y as in the middle. The copula would have them vary much more there. So given rows are
conditioned on *working scores*, which lie between the normal scores and y itself.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._data.sampling import Sampling
from bqr._posterior.quantile_table import QuantileTable

MOST_SCORE, _MOST_ADDITIVE_SCORE = 6.0, 30.0


class NoiseCorrelation(NamedTuple):
    """`factors` has the dense weights of each √a·f in a column, and `waves` rows of (b, λ, ω).

    It was learnt from so many `units`: rows of a series, or else clusters. The working scores are
    normal scores at an `additivity` of 0, and linear in y at 1. They are divided by `score_sd`.
    """

    factors: np.ndarray
    waves: np.ndarray
    units: float
    additivity: float = 0.0
    score_sd: float = 1.0

    @property
    def most_score(self) -> float:
        """The limit of a given row's working score. Only on the scale of y is a far one likely."""
        return MOST_SCORE + self.additivity * (_MOST_ADDITIVE_SCORE - MOST_SCORE)

    def working_table(self, table: QuantileTable) -> QuantileTable:
        """Tabulate fitted distributions against the working scores."""
        return QuantileTable(
            table.scores / self.score_sd, table.straightened(self.additivity).values
        )

    def conditional_scores(
        self, table: QuantileTable, mean: np.ndarray, sd: np.ndarray
    ) -> np.ndarray:
        """Return the normal scores in `table` at which the quantiles given some rows lie.

        The working score has this `mean` and `sd`. It is normal if the given rows explain most of
        its variance, and has the shape of the fitted distribution if they explain none.
        """
        working, z = self.working_table(table), table.scores[:, None]
        shape = z + sd**2 * (working.scores_of(table.values) - z)
        return table.scores_of(working.at(mean + sd * shape))

    def matrix(self, factors: np.ndarray, sampling: Sampling) -> np.ndarray:
        """Return the correlation of some rows, given the values of the `factors` there."""
        cluster, time = cluster_and_time(sampling, len(factors))
        covariance, gaps = factors @ factors.T, np.abs(time[:, None] - time)
        for weight, rate, frequency in self.waves:
            covariance += weight * np.exp(-rate * gaps) * np.cos(frequency * gaps)
        covariance = covariance * (cluster[:, None] == cluster) + np.eye(len(time))
        sd = np.sqrt(covariance.diagonal())
        return covariance / sd / sd[:, None]

    def draw(
        self, factors: np.ndarray, sampling: Sampling, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw normal scores, with shape (rows, count)."""
        cluster, time = cluster_and_time(sampling, len(factors))
        labels, codes = np.unique(cluster, return_inverse=True)
        scores, order = rng.standard_normal((len(time), count)), np.lexsort((time, codes))
        for factor in factors.T:
            scores += factor[:, None] * rng.standard_normal((len(labels), count))[codes]
        follows = np.diff(codes[order], prepend=-1) == 0
        gaps = np.diff(time[order], prepend=0) * follows
        for weight, rate, frequency in self.waves:
            # A damped wave is the real part of a complex autoregression.
            memory = np.exp(-(rate + 1j * frequency if frequency else rate) * gaps) * follows
            state = rng.standard_normal(scores.shape)
            state = state + 1j * rng.standard_normal(scores.shape) if frequency else state
            state *= np.sqrt(np.maximum(1 - np.abs(memory) ** 2, 0))[:, None]
            for i in np.flatnonzero(follows):
                state[i] += memory[i] * state[i - 1]
            scores[order] += weight**0.5 * state.real
        return scores / np.sqrt(1 + (factors**2).sum(axis=1) + self.waves[:, 0].sum())[:, None]


def normal_sites(ends: np.ndarray, most: float = MOST_SCORE) -> tuple[np.ndarray, np.ndarray]:
    """Turn intervals of a standard normal into measurements of it, and their error variances.

    If the interval gives the mean m and the variance v, so does a measurement m/(1 − v) whose error
    has the variance v/(1 − v). The ends are first cut at ±`most`.
    """
    low, high = np.clip(ends, -most, most)
    sign, is_exact = np.where(low + high > 0, -1, 1), high - low < 1e-3
    a, b = np.sort(sign * np.array([low, high]), axis=0)
    at_a, at_b = np.exp(-0.5 * np.array([a, b]) ** 2) / np.sqrt(2 * np.pi)
    mass = np.where(is_exact, 1, ndtr(b) - ndtr(a))
    mean = np.where(is_exact, (a + b) / 2, (at_a - at_b) / mass)
    variance = np.clip(1 + (a * at_a - b * at_b) / mass - mean**2, 0, 1 - 1e-6) * ~is_exact
    return sign * mean / (1 - variance), variance / (1 - variance)


def cluster_and_time(sampling: Sampling, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' clusters and times, with zeros for whichever is not declared."""
    cluster = np.zeros(rows, dtype=int) if sampling.cluster is None else sampling.cluster
    return cluster, np.zeros(rows) if sampling.time is None else sampling.time
