"""Stage 2 on a crowd: each curve from all the rows, and its band's shared part from the core."""

from dataclasses import fields, replace

import numpy as np

from bqr._engines.collapsed_vb import State
from bqr._engines.expected_loss import ExpectedLoss
from bqr._engines.problem import Estimate, Problem
from bqr._maths.blocks import variances
from bqr._maths.distributions import Known
from bqr._maths.features import SparseFeatures
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.linalg import gauge_change
from bqr._stages.crowd.scoring import MOST_STEPS, Curvature, Scoring
from bqr._stages.crowd.shards import group_codes
from bqr._stages.first import FirstStage
from bqr._stages.join import Join
from bqr._stages.posing import CalibratedPose
from bqr._stages.second import PROJECTION_STRENGTH, SecondStage, seen_shares
from bqr._terms.prior import Prior

_SKEWS = 33
_PROJECTION_STEPS = 20
_WINDOW = 0.03
"""The departure is far more precise than g, whose sd would set a needlessly wide window of rows."""


class CrowdStage:
    """Extends the `core`'s own `SecondStage` to all the groups."""

    def __init__(self, first: FirstStage, atoms: np.ndarray) -> None:
        assert first.core is not None
        (small, self.multiples), model, whole = first.core, first.model, first.data.whole
        assert isinstance(whole.features, SparseFeatures)
        self.core, self.p = SecondStage(small, atoms, self.multiples), model.design.dense_size
        self.shared, self.codes = whole.features.up_to(self.p), group_codes(whole.features)
        locate = replace(self.core.locate, model=model, weights=first.posterior.mean)
        self.rows = locate.given(whole, np.sqrt(first.summit.point.variance))
        self.as_seen = self.rows._replace(block=whole)
        self.skews = np.linspace(self.rows.k.min() - 1e-6, self.rows.k.max() + 1e-6, _SKEWS)
        self.location = model.lifted(first.posterior.mean)[0]
        self.own_roots = model.pooled_roots(first.posterior.pooled_sd)

        # The mean of s is exp(mean + variance/2) of its logarithm.
        doubt, in_core = variances(self.own_roots[1])[self.codes], self.codes < len(self.multiples)
        tied = small.model.curve_posterior(small.posterior, 1)._replace(pooled_sd=np.empty(0))
        doubt[in_core] += whole.features.take(in_core).up_to(len(tied.root)).variance(tied)
        self.mean_s = self.rows.s * np.exp(np.minimum(doubt, 1) / 2)
        self.precision = PROJECTION_STRENGTH * whole.counts / self.rows.s**2
        self.total_precision = self._sums(self.precision) + self.core.projection_prior.pooled_sd**-2

    def solve(self, tau: float) -> tuple[Problem, Estimate, Join]:
        """Pose one τ's problem, solve it, and join it to stage 1."""
        (small, pose, error), rows, p = self.core.problem(tau), self.rows, self.p
        counts, q = rows.block.counts, self.core.noise.quantile(tau, self.skews)[0]
        value, density = (np.interp(rows.k, self.skews, part) for part in (q.value, q.density))
        spread = self._project(self.mean_s * value, small.prior_mean[:p] - self.location[:p])
        problem = pose(replace(small, prior_mean=self.location + spread), rows)
        bends = counts * density / (pose.sigma * problem.row_scale * rows.s)
        if (censored := problem.censored) is not None:
            bends *= seen_shares(counts, censored.rows, pose.censored(rows, problem.row_scale)[1])
        expected, curvature = small.start.sites.gram, self._sums(bends)
        guide, core_prior = self._fit(
            problem,
            Curvature(
                lambda move: self._sums(bends * self.shared.dot(move))[None],
                lambda move: self.shared.collect(bends * move[0].take(self.codes)),
                curvature[None, None],
                expected,
            ),
        )

        assert isinstance(guide.weights, Gaussian)
        (mean, root, own), may_cut = guide.weights, censored is None
        grams, variance = [expected, expected], curvature
        if self.core.design.has_line and may_cut:
            grams = self._sandwich(pose, problem.prior_mean + mean, expected)
            curvature = curvature * grams[0].columns[0, 0] / curvature.sum()
            variance = self._sums(counts) * grams[1].columns[0, 0] / counts.sum()
        of_core = Gaussian(mean[: len(root)], root, own[: len(root) - p] / np.sqrt(self.multiples))
        join = Join.of(
            of_core,
            core_prior.root(guide.theta),
            grams[0],
            grams[1],
            error,
            may_cut=may_cut,
            expected=expected,
        )
        of_g, of_log_s, _ = self.own_roots
        by_log_s = self._heights(self.mean_s * value)[:, None, None]
        slack = np.sqrt(variances(of_g.holding(of_g.values + by_log_s * of_log_s.values)))
        return problem, guide, join.extended(own, curvature, variance, slack, may_cut=may_cut)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values)

    def _heights(self, values: np.ndarray) -> np.ndarray:
        """Project values at the rows on the groups alone."""
        return self._sums(self.precision * values) / self.total_precision

    def _project(self, values: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Project values at the rows, by Newton steps with the core's curvature, from near by."""
        prior, root = self.core.projection_prior, self.core.projection.root[: self.p]
        left = values - self.shared.dot(shared)
        for _ in range(_PROJECTION_STEPS):
            residuals = self.precision * (left - self._heights(left)[self.codes])
            white = (self.shared.collect(residuals) - prior.solve(shared)) @ root
            shared = shared + root @ white
            left = values - self.shared.dot(shared)
            # One sd of the projection is a tenth of one of the fit.
            if white @ white < self.p:
                break
        return np.append(shared, self._heights(left))

    def _sandwich(self, pose: CalibratedPose, line: np.ndarray, expected: Gram) -> list[Gram]:
        """Return H and J: the shared weights' from all the rows, and the groups' as `expected`."""
        factors, grams = pose.sandwich_rows(line, self.core.total, self.p, self.as_seen), []
        for dense, _ in self.shared.grams(factors):
            columns, own = expected.scaled(dense[0, 0] / expected.columns[0, 0])
            cross = columns[self.p :] @ gauge_change(columns[: self.p], dense).T
            grams.append(Gram(np.vstack([dense, cross]), own))
        return grams

    def _fit(self, problem: Problem, curvature: Curvature) -> tuple[Estimate, Prior]:
        """Find collapsed VB's mean and θ, with the expected curvature in place of the rows' own.

        The root has zeros for the core's groups, which the join fills. Also returns their prior.
        """
        (theta, sites, row_sd), sigma, prior = problem.start, problem.sigma, problem.prior
        assert isinstance(sigma, Known)
        features = _Unbent(*(getattr(problem.features, f.name) for f in fields(_Unbent)))
        start = problem.start._replace(row_sd=_WINDOW * row_sd)
        loss, trace = ExpectedLoss(replace(problem, features=features, start=start)), []
        scoring = Scoring(self.multiples)
        step = scoring.at_prior_mean(prior, theta, curvature)
        for _ in range(MOST_STEPS):
            f = step.fitted(prior)
            totals, slopes = loss.at(f.posterior, sigma.mean_inverse)
            trace.append(State.of(problem, sites, step.theta, f, sigma, totals, slopes).bound)
            slope = sigma.mean_inverse * slopes().shift
            step = scoring.step(prior, step.theta, step.weights, slope, curvature)
            if step.is_small:
                break
        mean, root, own = step.fitted(prior).posterior
        weights = Gaussian(mean, np.pad(root, [(0, len(self.multiples)), (0, 0)]), own)
        estimate = Estimate(weights, step.theta, sigma, step.is_small, trace=np.array(trace))
        return estimate, step.core_prior


class _Unbent(SparseFeatures):
    """Spares `ExpectedLoss` the rows' own curvature."""

    def gram(self, precision: np.ndarray) -> Gram:
        return Gram(np.empty((0, 0)), np.empty(0))
