"""The mean pinball loss under a Gaussian curve: all that collapsed VB asks of the rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._engines.censored import CensoredRows
from bqr._engines.problem import Problem
from bqr._engines.vb import LEAST_VARIANCE
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import chunks, thin

ALL_ROWS_NEAR = 1500
"""Up to this many rows, finding those near the curve costs more than it saves."""
_FAR_SDS = 4.0
_PROBES = 100


class Totals(NamedTuple):
    """Sums over rows: Σk⟨ρ⟩, the count, and `Problem.log_likelihood_constant` of the exact ones.

    Then the count of the `censored` rows, and their sums, which are as in `Expected`.
    """

    loss: float
    exact: float
    constant: float
    censored: float = 0.0
    log_probability: float = 0.0
    rate_score: float = 0.0
    rate_information: float = 0.0


Slopes = Callable[[], Sites]
"""Gives Σ bend·xxᵀ and Σ pull·x, where pull is −∂⟨kρ⟩/∂μ and bend is ∂²⟨kρ⟩/∂μ².

For a censored row, −log P ÷ ⟨1/σ⟩ stands for kρ.
"""


class ExpectedLoss:
    """That of one problem's rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.censored = problem, CensoredRows.of(problem)
        counts = problem.exact_counts()
        self.y, self.k = problem.target(), counts / problem.row_scale
        self.fixed = counts.sum(), problem.log_likelihood_constant()
        if len(self.y) > ALL_ROWS_NEAR:
            row_sd = problem.start.row_sd
            widest = np.argpartition(row_sd, -_PROBES)[-_PROBES:]
            probes = np.concatenate([widest, thin(np.arange(len(row_sd)), _PROBES)])
            self._probes, self._probe_sd = problem.features.take(probes), row_sd[probes]

    def at(self, f: Gaussian, beta: float) -> tuple[Totals, Slopes]:
        """Evaluate it, for β = ⟨1/σ⟩.

        With the residual r, the sd e of f, and z = r/e: ⟨ρ⟩ = r(τ − Φ(−z)) + eφ(z). So
        pull = k(τ − Φ(−z)) and bend = kφ(z)/e. A row many sds from the curve has φ = 0 and Φ = 0
        or 1, so on a large table e is computed for the near rows alone.
        """
        tau, features = self.problem.tau, self.problem.features
        mean, censored = features.dot(f.mean), self.censored
        r = self.y - mean
        if censored:
            r[censored.rows] = censored.nearest(mean[censored.rows])
        rows = self._near_rows(r, f)
        near = features.take(rows)
        e = np.sqrt(near.variance(f) + LEAST_VARIANCE)
        z = r[rows] / e
        pull = tau - (r < 0)
        pull[rows] = tau - ndtr(-z)
        pull *= self.k
        density = self.k[rows] * np.exp(np.maximum(-0.5 * z * z, -100)) * (2 * np.pi) ** -0.5
        totals, bend = Totals(r @ pull + e @ density, *self.fixed), density / e

        if censored:
            spread = np.zeros(len(r))
            spread[rows] = e
            terms = censored.expected(mean[censored.rows], spread[censored.rows], beta)
            pull[censored.rows], bends = terms.pull / beta, np.zeros(len(r))
            bends[censored.rows] = terms.bend / beta
            bend += bends[rows]
            totals = Totals(*totals[:3], censored.counts.sum(), *terms[2:])
        return totals, partial(_slopes, features, pull, near, bend)

    def _near_rows(self, r: np.ndarray, f: Gaussian) -> np.ndarray | slice:
        """Bound each row's sd by the start's, times the largest ratio on some probe rows."""
        if len(r) <= ALL_ROWS_NEAR:
            return slice(None)
        ratio = (np.sqrt(self._probes.variance(f) + LEAST_VARIANCE) / self._probe_sd).max()
        row_sd, near = self.problem.start.row_sd, np.empty(len(r), dtype=bool)
        for rows in chunks(len(r), 8):
            near[rows] = np.abs(r[rows]) < _FAR_SDS * ratio * row_sd[rows]
        return np.flatnonzero(near)


def _slopes(features: Features, pull: np.ndarray, near: Features, bend: np.ndarray) -> Sites:
    return Sites(near.gram(bend), features.collect(pull))
