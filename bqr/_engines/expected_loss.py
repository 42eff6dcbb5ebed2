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
from bqr._maths.linalg import thin

ALL_ROWS_NEAR = 1500
"""Up to this many rows, finding those near the curve costs more than it saves."""
_FAR_SDS = 4.0
_WIDER, _SLACK = 1.2, 1.5
"""A window is so much wider than is needed, so that it can serve the next steps too."""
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


class _Window(NamedTuple):
    """The `rows` within `width` times their `row_sd` of the `curve` X u, and their `features`.

    The other rows keep their sides of the curve. Their loss is `far_loss` − `far_pull`·u.
    """

    curve: np.ndarray
    width: float
    rows: np.ndarray | slice
    features: Features
    far_loss: float
    far_pull: np.ndarray


class ExpectedLoss:
    """That of one problem's rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.censored = problem, CensoredRows.of(problem)
        counts, features = problem.exact_counts(), problem.features
        self.y, self.k = problem.target(), counts / problem.row_scale
        self.fixed = counts.sum(), problem.log_likelihood_constant()
        self.window = _Window(self.y, 0.0, slice(None), features, 0.0, np.zeros(features.size))
        if len(self.y) > ALL_ROWS_NEAR:
            row_sd = problem.start.row_sd
            widest = np.argpartition(row_sd, -_PROBES)[-_PROBES:]
            probes = np.concatenate([widest, thin(np.arange(len(row_sd)), _PROBES)])
            self._probes, self._probe_sd = features.take(probes), row_sd[probes]

    def at(self, f: Gaussian, beta: float) -> tuple[Totals, Slopes]:
        """Evaluate it, for β = ⟨1/σ⟩.

        With the residual r, the sd e of f, and z = r/e: ⟨ρ⟩ = r(τ − Φ(−z)) + eφ(z). So
        pull = k(τ − Φ(−z)) and bend = kφ(z)/e. A row many sds from the curve has φ = 0 and Φ = 0
        or 1, so on a long table only the near rows are visited.
        """
        curve, censored = self.problem.features.dot(f.mean), self.censored
        if len(curve) > ALL_ROWS_NEAR:
            self._move_window(curve, f)
        _, _, rows, near, far_loss, far_pull = self.window
        r, k = self.y[rows] - curve[rows], self.k[rows]
        e = np.sqrt(near.variance(f) + LEAST_VARIANCE)
        z = r / e
        pull = k * (self.problem.tau - ndtr(-z))
        density = k * np.exp(np.maximum(-0.5 * z * z, -100)) * (2 * np.pi) ** -0.5
        loss = r @ pull + e @ density + far_loss - far_pull @ f.mean
        totals, bend = Totals(loss, *self.fixed), density / e
        if censored:
            own = censored.rows if isinstance(rows, slice) else rows.searchsorted(censored.rows)
            terms = censored.expected(curve[censored.rows], e[own], beta)
            pull[own], bend[own] = terms.pull / beta, terms.bend / beta
            totals = Totals(*totals[:3], censored.counts.sum(), *terms[2:])
        return totals, partial(_slopes, near, bend, pull, far_pull)

    def _move_window(self, curve: np.ndarray, f: Gaussian) -> None:
        """Keep in the window every censored row, and every row that is near the curve.

        A row's sd is taken to be the start's, times the largest ratio on some probe rows.
        """
        features, row_sd = self.problem.features, self.problem.start.row_sd
        reach = (
            _FAR_SDS * (np.sqrt(self._probes.variance(f) + LEAST_VARIANCE) / self._probe_sd).max()
        )
        slack = self.window.width - reach
        if slack > 0 and np.all(np.abs(curve - self.window.curve) <= slack * row_sd):
            return
        r, width = self.y - curve, _WIDER * reach + _SLACK
        is_near = np.abs(r) < width * row_sd
        if self.censored:
            is_near[self.censored.rows] = True
        rows, pull = np.flatnonzero(is_near), self.k * (self.problem.tau - (r < 0))
        pull[rows] = 0
        far = self.y @ pull, features.collect(pull)
        self.window = _Window(curve, width, rows, features.take(rows), *far)


def _slopes(near: Features, bend: np.ndarray, pull: np.ndarray, far_pull: np.ndarray) -> Sites:
    return Sites(near.gram(bend), near.collect(pull) + far_pull)
