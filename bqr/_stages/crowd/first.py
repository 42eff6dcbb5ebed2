"""Stage 1's climb on all the groups of a crowd."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bqr._engines.evidence import hyperparameter_root
from bqr._engines.laplace import CLOSE_SHARE, Point, Summit, bending, holding_last, line_search
from bqr._maths.blocks import Blocks
from bqr._maths.features import SparseFeatures
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import in_threads
from bqr._models.observations import Block, Observations
from bqr._stages.crowd.scoring import MOST_STEPS, Curvature, Scoring, Step
from bqr._stages.crowd.shards import Crowd, Shard, group_codes
from bqr._stages.first import FirstStage

_REFRESHED = (2, 6, 12, 24, 48)
"""The steps at which the information of all the rows is worked out again."""
_NONE = np.empty(0)


class Climb:
    """Finds the top that `climb` would, by `Scoring`."""

    def __init__(self, crowd: Crowd, rounding: float) -> None:
        self.crowd, self.rounding, self.is_close = crowd, rounding, False
        self.codes, (rows, block, *_) = group_codes(crowd.whole.features), crowd.core
        self.expanded = block._replace(counts=block.counts * crowd.multiples[self.codes[rows]])

    def run(self, point: Point, tick: Callable[[], None]) -> FirstStage:
        """Climb from a point. The result has no normal scores yet."""
        (model, whole, _, multiples), core = self.crowd, self.crowd.core
        scoring, own = Scoring(multiples), np.zeros(model.design.pooled_heights)
        own[self.codes] = point.variance
        squares = point.weights**2 + np.pad(own, (model.gamma.stop, len(own)))
        prior = model.prior.reweighted(point.theta, squares)
        of_all = _Information(self.crowd, point)
        # The scale answers to g's variance, so the first step should have the information's own.
        sds = prior.root(point.theta).pooled_sd[: len(own)]
        variance = 1 / (of_all.own[0, 0] + sds**-2)[self.codes]
        variance[core.rows] = point.variance[core.rows]
        point = point._replace(variance=variance)
        for iteration in range(MOST_STEPS):
            tick()
            (weights, theta, variance), (value, slope) = point, self._log_likelihood(point)
            if iteration in _REFRESHED:
                of_all = _Information(self.crowd, point)
            small = Point(weights[core.places], theta, variance[core.rows])
            gram = core.model.information(small.weights, self.expanded, variance=small.variance)
            curvature = Curvature(of_all.to_groups, of_all.to_shared, of_all.own, gram)
            step = scoring.step(
                prior, theta, weights, slope, curvature, partial(self._length, small)
            )
            fitted, theta, converged = step.fitted(prior), step.theta, step.is_small
            self.is_close |= fitted.degrees_of_freedom() > CLOSE_SHARE * whole.counts.sum()
            if theta[-1] > (ceiling := np.log(self._observed(whole).most_noise_amplitude)):
                (prior, theta), converged = holding_last(prior, theta, ceiling), False
            # Outside the core, the shared weights add next to nothing to a row's variance.
            variance = step.covariance[0, 0][self.codes]
            tied = core.model.location(step.core.posterior)._replace(pooled_sd=_NONE)
            variance[core.rows] += core.block.features.variance(tied)
            point = Point(step.weights, theta, variance)
            prior = prior.reweighted(theta, step.weights**2 + fitted.posterior.variances())
            if converged:
                break

        bound = value - fitted.divergence() + prior.log_hyperprior(theta)
        own_root = np.linalg.cholesky(np.moveaxis(step.covariance, 2, 0))
        blocks = Blocks(own_root, model.layout, model.layout)
        posterior = Gaussian(step.weights, np.empty((model.size, 0)), blocks)
        fitted = fitted._replace(posterior=posterior)
        summit = Summit(point, prior, Sites(gram, slope[core.places]), fitted, bound, converged)
        sample = self._of_core(summit, step), multiples
        return FirstStage(model, self._observed(whole), summit, posterior, {}, _NONE, sample)

    def _observed(self, block: Block) -> Observations:
        return replace(self.crowd.observed(block, self.rounding), is_close=self.is_close)

    def _log_likelihood(self, point: Point) -> tuple[float, np.ndarray]:
        def of_shard(shard: Shard) -> tuple[float, np.ndarray]:
            rows, block, model, places = shard
            data, variance = self._observed(block), point.variance[rows]
            return model.log_likelihood(point.weights[places], data, variance)

        total, slope, shards = 0.0, np.zeros(len(point.weights)), self.crowd.shards
        for shard, (value, gradient) in zip(shards, in_threads(of_shard, shards), strict=True):
            total += value
            slope[shard.places] += gradient
        return total, slope

    def _length(self, point: Point, move: np.ndarray, slope: float, curvature: float) -> float:
        """Search along a move, with the bend that the core shows."""
        model, data = self.crowd.core.model, self._observed(self.expanded)
        known = model.log_likelihood(point.weights, data, point.variance)
        return line_search(bending(model, data, point, move, known), 1.0, slope, curvature, 1.0)

    def _of_core(self, summit: Summit, step: Step) -> FirstStage:
        """Return stage 1 as the core has it, standing for all."""
        (rows, _, model, places), (weights, theta, variance) = self.crowd.core, summit.point
        fitted = step.core._replace(posterior=step.core.posterior._replace(mean=weights[places]))
        more = hyperparameter_root(step.core_prior, step.theta, step.core)
        posterior = fitted.posterior._replace(root=np.hstack([fitted.posterior.root, more]))
        summit = summit._replace(point=Point(weights[places], theta, variance[rows]), update=fitted)
        return FirstStage(model, self._observed(self.expanded), summit, posterior, {}, _NONE)


class _Information:
    """That which involves the groups, held row by row. Its members are as in `Curvature`."""

    def __init__(self, crowd: Crowd, point: Point) -> None:
        self.model, self.parts, own, with_gamma = crowd.model, [], [], []
        p = crowd.model.design.dense_size
        for rows, block, model, places in crowd.shards:
            assert isinstance(block.features, SparseFeatures)
            weights, codes = point.weights[places], group_codes(block.features)
            per_row, crosses, _ = model.row_information(weights, block, None, point.variance[rows])
            own.append([[np.bincount(codes, per_row[i, j]) for j in (0, 1)] for i in (0, 1)])
            with_gamma.append([cross[p:] for cross in crosses[:2]])
            self.parts.append((block.features.up_to(p), codes, per_row[:2].copy()))
        self.own: np.ndarray = np.concatenate(own, axis=2)
        self.with_gamma = np.concatenate(with_gamma, axis=1)
        self.ends = np.cumsum([len(part[0]) for part in with_gamma])[:-1]

    def to_groups(self, shared: np.ndarray) -> np.ndarray:
        lifted, sums = [curve.lift @ shared[curve.columns] for curve in self.model.curves], []
        for features, codes, per_row in self.parts:
            values = np.einsum("ijn,jn->in", per_row, list(map(features.dot, lifted)))
            sums.append([np.bincount(codes, row) for row in values])
        return np.hstack(sums) + self.with_gamma @ shared[self.model.gamma]

    def to_shared(self, groups: np.ndarray) -> np.ndarray:
        sums, pairs = [], zip(self.parts, np.hsplit(groups, self.ends), strict=True)
        for (features, codes, per_row), some in pairs:
            values = np.einsum("ijn,in->jn", per_row, some.take(codes, axis=1))
            sums.append(list(map(features.collect, values)))
        curves = zip(np.sum(sums, axis=0), self.model.curves, strict=True)
        by_gamma = np.tensordot(groups, self.with_gamma, 2)
        return np.concatenate([*(lifted @ curve.lift for lifted, curve in curves), by_gamma])
