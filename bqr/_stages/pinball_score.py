"""The curvature H of stage 2's log likelihood, and the variance J of its score.

For independent rows, σ = c/p makes the two equal. They differ for dependent rows, under sampling
weights, and at a straight line, which may not be the true quantile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtri

from bqr._dependence.measurement import pinball_by_kind
from bqr._dependence.variance import Dependence
from bqr._engines.problem import Problem
from bqr._likelihoods.expected_loss import FAR_SDS, LEAST_VARIANCE, near_rows, row_terms
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.residuals import levels
from bqr._likelihoods.scores import density
from bqr._maths.gaussian import Gaussian, quadratic_form, times_root
from bqr._maths.precision import Precision
from bqr._stages.levels import CalibratedLevel, Located, LocatedRows
from bqr._stages.tempering import within_groups

_PRIOR_ROWS = 3.0
"""For each weight, stage 1's density counts as this many rows near a line."""
_FEWEST_IN_A_TAIL = 20
_NODES, _SHARES = 3**0.5 * np.array([[-1.0], [0.0], [1.0]]), np.array([1, 4, 1]) / 6
"""The Gauss–Hermite rule of three points."""


@dataclass(frozen=True)
class ScoreMoments:
    """H and J at one τ, where `variance` is J but for pairs of rows that have a `dependence`.

    `smooth_curvature` is H as well as the few rows of a group can show it. `kinds` splits the
    variance of one row's score, which is divided by s if it `is_scaled`. `seen` is the share of the
    information that censoring leaves.
    """

    curvature: Precision
    smooth_curvature: Precision
    variance: Precision
    dependence: Dependence | None
    kinds: np.ndarray
    is_scaled: bool
    seen: float

    def excess(self, q: Gaussian) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """Return J − H in the shared normals of q, in each group's own, and between the two."""
        cross: np.ndarray | float = 0.0
        shared, own = np.zeros((q.root.shape[1],) * 2), np.zeros((len(q.own), *q.own.shape[1:]))
        if self.variance is not self.curvature:
            difference = self.variance.plus(self.curvature, -1)
            shared, own = quadratic_form(q, difference, q), q.own.mT @ difference.blocks @ q.own
            cross = q.own.mT @ times_root(difference, q)[1]
        if self.dependence:
            shared += self.dependence.excess(
                [(q.shared_root(), self.is_scaled)], self.kinds[:, None, None]
            )
            if q.own.size:
                effect = self.dependence.effect_along(within_groups(q), self.is_scaled, self.kinds)
                own += (effect - 1) * q.own.mT @ self.variance.blocks @ q.own
        return shared, own, cross


@dataclass(frozen=True)
class PinballScore:
    """The score τ − [y < f] of some `rows`, with stage 1's `noise` law and `dependence`."""

    rows: LocatedRows
    noise: Noise
    dependence: Dependence | None

    def design_effect(self, tau: float) -> float:
        """Return by how much the loss overstates what the rows say of a shift in the quantile."""
        kinds = pinball_by_kind(tau)
        return self._weight_effect(tau) + (
            self.dependence.effects @ kinds / kinds.sum() - 1 if self.dependence else 0
        )

    def moments(
        self, posed: Sequence[tuple[Problem, CalibratedLevel]], fits: Sequence[Gaussian]
    ) -> list[ScoreMoments]:
        """Return them for some problems on the sample, and the fitted departure of each."""
        kernels: Sequence[Precision | None] = [None] * len(posed)
        if self.rows.data.design.has_line:
            lines = [(level, fit.mean) for (_, level), fit in zip(posed, fits, strict=True)]
            kernels = self.rows.blocks.total(
                partial(_kernel_curvatures, lines, self.rows.data.total)
            )
        return [
            self._moments(*own, fit, kernel)
            for own, fit, kernel in zip(posed, fits, kernels, strict=True)
        ]

    def _moments(
        self, problem: Problem, level: CalibratedLevel, fit: Gaussian, kernel: Precision | None
    ) -> ScoreMoments:
        """At a line, mix the `kernel` estimate with stage 1's, by the rows near the line."""
        sample, rows, tau = self.rows.sample, problem.rows, problem.tau
        seen, weights = level.seen(sample), sample.block.sampling.weights
        curvature = smooth = variance = problem.sites.precision
        # Each row enters J with the square of its weight, and of the likelihood's power.
        factors = level.power * rows.counts / (level.sigma * rows.row_scale) ** 2
        squares, kinds = tau * (1 - tau) * seen, pinball_by_kind(tau)
        if weights is not None:
            factors = factors * weights
            squares *= self._weight_effect(tau) / np.average(weights, weights=rows.counts)
        if kernel is not None:
            # The fit minimises the loss averaged over its own error, which has this sd at a row.
            (g, s, k), line = sample.curves, rows.curve(fit.mean)
            sd = np.sqrt(rows.features.variance(fit) + LEAST_VARIANCE)
            smoothed = _SHARES @ density(self.noise, (line + _NODES * sd - g) / s, k) / s
            modelled = rows.features.gram(rows.counts * seen * smoothed / level.sigma)
            # The averaged score, τ − Φ((line − y)/sd), has p·sd/√π less variance, to first order.
            squares = squares * np.exp(-smoothed * sd / (np.pi**0.5 * tau * (1 - tau)))
            # The part of it that rows can share goes as the density at the line, against c/σ.
            kinds *= (np.average(smoothed, weights=rows.counts) * level.sigma / kinds.sum()) ** 2
            share, smooth_share = self._kernel_shares(tau)
            curvature, smooth = (
                modelled.towards(kernel, share),
                modelled.towards(kernel, smooth_share),
            )
            observed = row_terms(rows, line, slice(None), sd, 1 / level.sigma).gradient
            squares = share * (observed / rows.counts) ** 2 + (1 - share) * squares
        if kernel is not None or not sample.block.sampling.is_simple:
            variance = rows.features.gram(factors * squares)
        is_scaled, mean_seen = level.skews is not None, float(np.average(seen, weights=rows.counts))
        rate = (
            level.power
            / level.sigma
            * np.mean((sample.curves[1] if is_scaled else 1) / rows.row_scale)
        )
        kinds *= rate**2 * mean_seen
        return ScoreMoments(
            curvature,
            smooth,
            variance,
            self.dependence and self.dependence.widened(),
            kinds,
            is_scaled,
            mean_seen,
        )

    def _kernel_shares(self, tau: float) -> tuple[float, float]:
        """Return the kernel's share for the weights that are not pooled, and for all."""
        design, total = self.rows.data.design, self.rows.data.total
        free = design.unpooled_size
        near = 2 * _bandwidth(tau, total) * total
        return near / (near + _PRIOR_ROWS * free), near / (near + _PRIOR_ROWS * design.size)

    def _weight_effect(self, tau: float) -> float:
        """Return J/H for a shift under sampling weights, which may depend on y.

        The score is τ − 1 below the quantile and τ above it. So J/H is (1 − τ) times the mean
        weight below, plus τ times that above.
        """
        if self._weights_by_level is None:
            return 1.0
        totals, squares = self._weights_by_level
        fewest = min(_FEWEST_IN_A_TAIL, len(totals) // 2)
        cut = np.clip(totals.searchsorted(tau * totals[-1]), fewest - 1, len(totals) - fewest - 1)
        above = (squares[-1] - squares[cut]) / (totals[-1] - totals[cut])
        return float((1 - tau) * squares[cut] / totals[cut] + tau * above)

    @cached_property
    def _weights_by_level(self) -> np.ndarray | None:
        """Running totals of the counts, and of count·weight, from the row that lies lowest."""
        (_, ends, counts, sampling), (g, s, k) = self.rows.sample.block, self.rows.sample.curves
        if sampling.weights is None:
            return None
        order = np.argsort(levels(self.noise, ends, np.array([g, np.log(s), k])).mean(axis=0))
        return np.cumsum(np.array([counts, counts * sampling.weights])[:, order], axis=1)


def _bandwidth(tau: float, rows: float) -> float:
    """Return Hall and Sheather's bandwidth, in units of τ."""
    z = ndtri(tau)
    return (1.96**2 * 0.75 / np.pi * np.exp(-z * z) / (2 * z * z + 1) / rows) ** (1 / 3)


def _kernel_curvatures(
    lines: Sequence[tuple[CalibratedLevel, np.ndarray]], total: float, located: Located
) -> list[Precision]:
    """Estimate H at each fitted line, as the curvature of the loss smoothed by a normal kernel.

    The kernel has the variance of a uniform one whose half-width is the bandwidth.
    """
    found, (_, s, k) = [], located.curves
    for level, departure in lines:
        rows, skews = level(located), np.linspace(k.min(), k.max() + 1e-6, 8)
        sparsity = s * np.interp(k, skews, 1 / level.noise.quantile(level.tau, skews).density)
        line, sd = rows.curve(departure), _bandwidth(level.tau, total) / 3**0.5 * sparsity
        near = near_rows(rows.residuals(line), FAR_SDS * sd)
        curvature = row_terms(rows, line, near, sd[near], 1 / level.sigma).curvature
        found.append(rows.features.take(near).gram(curvature / level.sigma))
    return found
