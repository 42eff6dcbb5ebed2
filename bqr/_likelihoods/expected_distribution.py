"""The mean of the distribution model's log likelihood under a Gaussian posterior.

Each row's (g, log s, k) is jointly normal, and the mean is taken over all three by sigma points. γ
is a nuisance parameter, which is integrated out by Laplace's method with the information that the
rows would hold under the prior's law.

On a long table the posterior is narrow, and to average over it changes little. So all the rows are
read at the posterior mean alone, and a weighted sample gives the rest, and the curvature.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from bqr._data.partitions import Partitions
from bqr._data.response import Response
from bqr._likelihoods.distribution import LOG_SCALE, SKEW, DistributionModel, limited
from bqr._likelihoods.expected import Expected, Query
from bqr._likelihoods.noise import CENTRES, MOST_LOG_SCALE, MOST_SKEW, Noise
from bqr._likelihoods.observations import Block, Observations
from bqr._likelihoods.scores import fisher_information, prior_information, scores_at
from bqr._maths.cubature import AXES, GRID, curvature, row_cholesky, sigma_points
from bqr._maths.gaussian import Sites
from bqr._maths.joint_features import JointFeatures
from bqr._maths.linalg import chunks
from bqr._maths.precision import Precision

LEAST_SD = 1e-4
"""Added to each curve's sd at a row, so noise below this share of y's spread is not resolved."""
NOISELESS_LOG_SCALE = np.log(10 * LEAST_SD)
"""Residuals on a smaller log scale are the error of the basis, which is smooth, and not noise."""
_MANY_ROWS_A_WEIGHT = 25
"""With more, a row's curves vary so little that six sigma points do as well as sixteen."""
_LIMITS = np.reshape([MOST_LOG_SCALE, MOST_SKEW], (2, 1, 1))
_ROWS_A_PIECE, _POINTS_IN_CACHE = 2**14, 2**14


class Piece(NamedTuple):
    """Sampled rows that are all exact, with one end each, or all intervals, with two."""

    features: JointFeatures
    ends: np.ndarray
    counts: np.ndarray


class _RowTerms(NamedTuple):
    """Each row's `gradient` and `curvature` in its curves, and sums over the rows.

    `products` has those of the scores of the curves, in units of s, and of γ.
    """

    value: float
    gradient: np.ndarray
    curvature: np.ndarray
    by_gamma: np.ndarray
    products: np.ndarray


class DistributionLikelihood:
    """The likelihood of a model on some rows."""

    def __init__(self, model: DistributionModel, data: Observations) -> None:
        self.model, self.data = model, data
        self.sample = data.sample._replace(ends=data.response.widen_heaps(data.sample.ends))
        rows = len(self.sample.counts)
        is_narrow = min(rows, data.total) > _MANY_ROWS_A_WEIGHT * model.design.size
        self.rule = AXES if is_narrow else GRID
        self._places = list(_pieces(self.sample))
        self._pieces = Partitions(self._places, self._piece, rows).kept(sum(model.shape[::2]))

    def __call__(self, query: Query, power: float = 1.0) -> Expected:
        """Evaluate the log likelihood times a `power`."""
        model, q = self.model, query.q
        noise, (p, groups, block) = Noise(q.mean[model.gamma]), model.shape
        value = unresolved = sampling_variance = 0.0
        precision = Precision.zeros(p, groups, block)
        # The gradient, and then the curvature times a unit shift in each of the three curves.
        dense, in_groups = np.zeros((p, 4)), np.zeros((groups, block, 4))
        products, of_shifts = np.zeros((2, 3 + len(CENTRES), 3 + len(CENTRES)))
        for features, ends, counts in self._pieces:
            means = features.means(q)
            covariances = features.covariances(q)
            terms = _row_terms(noise, self.rule, ends, power * counts, means, covariances)
            units = np.ones(means.shape)
            units[0] = np.exp(limited(means)[LOG_SCALE])
            # The divergence between the noise with `LEAST_SD` added and without it.
            unresolved += power * counts @ np.minimum(LEAST_SD / units[0], 1) ** 4 / 2
            shifted = terms.curvature * units
            sums = np.concatenate([terms.gradient[:, None], shifted], axis=1)
            features.add_collected(sums.mT, dense, in_groups)
            features.add_precision(terms.curvature, precision)
            value, products = value + terms.value, products + terms.products
            if not self.data.drawn.is_whole:
                # To average over q adds about −½ tr(covariance·curvature) to a row. The sample's
                # estimate of the total has this variance, which is large at a hard edge.
                added = np.einsum("ijn,ijn->n", covariances, terms.curvature) / 2
                unseen = np.maximum(1 - self.data.drawn.mean_count / counts, 0)
                sampling_variance += unseen @ added**2
            if len(ends) == 1 and not self.data.drawn.is_whole:
                # A sample may have no row in a far tail, of which the table has many. So its
                # products are averaged with those that the law expects.
                expected = fisher_information(noise, np.average(means[SKEW], weights=counts))
                products += (power * counts.sum() * expected - terms.products) / 2
            dense[model.gamma, 0] += terms.by_gamma
            of_shifts[:3, :3] += np.einsum("in,ijn->ij", units, shifted)
        self._add_gamma(precision, products, of_shifts[:3, :3], dense[:, 1:], in_groups[..., 1:])
        if not self.data.drawn.is_whole:
            at_mean = partial(_at_mean, noise, self.data.response, model.lifted_means(q))
            every_row, sampled = self.data.blocks.total(at_mean), at_mean(self.data.sample)
            for sign, totals in ((power, every_row), (-power, sampled)):
                value += sign * totals[0]
                model.add_lifted_gradient(sign * totals[1], dense[:, 0], in_groups[..., 0])
                dense[model.gamma, 0] += sign * totals[2]
        root = q.root[model.gamma]
        value -= 0.5 * np.vdot(root, self.gamma_information(power) @ root)
        gradient, error = np.append(dense[:, 0], in_groups[..., 0]), sampling_variance**0.5
        return Expected(value, gradient, precision, unresolved=unresolved, standard_error=error)

    def gamma_information(self, power: float) -> np.ndarray:
        """Return the information about γ that the objective takes the rows to hold."""
        return power * self.data.total * prior_information()[1]

    def sites_near(self, curves: np.ndarray, gamma: np.ndarray, power: float) -> Sites:
        """Return sites that put the curves near given values at the sampled rows, as a start.

        They have the Fisher information of exact rows under the prior's law.
        """
        p, groups, block = self.model.shape
        precision = Precision.zeros(p, groups, block)
        dense, in_groups = np.zeros(p), np.zeros((groups, block))
        for rows, (features, _, counts) in zip(self._places, self._pieces, strict=True):
            weights = power * counts * prior_information()[0][:, None]
            weights[0] *= np.exp(-2 * curves[LOG_SCALE, rows])
            features.add_collected(weights * curves[:, rows], dense, in_groups)
            features.add_precision(np.eye(3)[..., None] * weights, precision)
        information = self.gamma_information(power)
        precision.dense[self.model.gamma, self.model.gamma] = information
        dense[self.model.gamma] = information @ gamma
        return Sites(precision, np.append(dense, in_groups), information)

    def _piece(self, rows: np.ndarray | slice) -> Iterator[Piece]:
        features, ends, counts, _ = self.sample.take(rows)
        is_exact = ends[0, 0] == ends[1, 0]
        yield Piece(self.model.joint_features(features), ends[:1] if is_exact else ends, counts)

    def _add_gamma(
        self,
        precision: Precision,
        products: np.ndarray,
        of_shifts: np.ndarray,
        dense: np.ndarray,
        in_groups: np.ndarray,
    ) -> None:
        """Fill in γ's rows of the precision.

        A change in γ acts on every row as shifts in its curves do, by the regression B of γ's
        scores on theirs, and leaves a residual. So γ's cross terms are the curves' own curvature
        times B, and its block is BᵀHB plus the residual scores' sum of squares. Unlike a mixture of
        observed and expected information, this keeps the whole matrix positive where γ and log s
        are confounded.
        """
        ridge = 1e-9 * np.trace(products[:3, :3]) * np.eye(3) + 1e-100
        regression, gamma = (
            np.linalg.solve(products[:3, :3] + ridge, products[:3, 3:]),
            self.model.gamma,
        )
        precision.dense[:, gamma] = dense @ regression
        precision.dense[gamma] = precision.dense[:, gamma].T
        precision.cross[..., gamma] = in_groups @ regression
        residual = products[3:, 3:] - products[3:, :3] @ regression
        precision.dense[gamma, gamma] = regression.T @ of_shifts @ regression + residual


def _pieces(block: Block) -> Iterator[np.ndarray | slice]:
    """Split rows into the exact and the others, and those into runs of neighbouring groups."""
    features, is_exact = block.features, block.ends[0] == block.ends[1]
    if len(is_exact) <= _ROWS_A_PIECE and is_exact.all():
        yield slice(None)
        return
    order = np.argsort(features.groups) if features.group_count else np.arange(len(is_exact))
    for rows in (order[is_exact[order]], order[~is_exact[order]]):
        yield from (rows[part] for part in chunks(len(rows), 1, _ROWS_A_PIECE))


def _row_terms(
    noise: Noise,
    rule: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
) -> _RowTerms:
    """Average over the sigma points, a few rows at a time so that the arrays stay in the cache."""
    # γ's information needs only the first few points, which are symmetric under y → −y.
    points, few = rule.shape[1], 4 if rule is GRID else 2
    lower = row_cholesky(covariances + LEAST_SD**2 * np.eye(3)[..., None])
    value, by_gamma, products = 0.0, np.zeros(len(CENTRES)), np.zeros((3 + len(CENTRES),) * 2)
    by_curves = np.empty((3, points, len(counts)))
    for rows in chunks(len(counts), points * len(ends), _POINTS_IN_CACHE):
        curves, weights = (
            limited(sigma_points(means[:, rows], lower[..., rows], rule)),
            counts[rows],
        )
        scores = scores_at(noise, ends[:, rows], curves)
        value += (scores.log_likelihood @ weights).sum() / points
        by_gamma += scores.gamma_total(weights / points)
        some = scores.by_curves[:, :few].reshape(3, -1)
        both = np.hstack([some.T, scores.by_gamma(few)])
        both *= np.tile(np.sqrt(weights / few), few)[:, None]
        products += both.T @ both
        np.multiply(scores.by_curves, weights, out=by_curves[..., rows])
        by_curves[0, :, rows] *= scores.per_scale
        # The likelihood is flat in a curve that is held at its limit.
        by_curves[1:, :, rows] *= np.abs(curves[1:]) < _LIMITS
    gradient = by_curves.sum(axis=1) / points
    return _RowTerms(value, gradient, curvature(by_curves, lower, rule), by_gamma, products)


def _at_mean(noise: Noise, response: Response, weights: np.ndarray, block: Block) -> tuple:
    """Return the log likelihood at some lifted weights, and its slopes in those and in γ."""
    curves, value, by_gamma = limited(block.features.dot(weights).T.copy()), 0.0, 0.0
    ends = response.widen_heaps(block.ends)
    by_curves, is_exact = np.empty(curves.shape), ends[0] == ends[1]
    for part in chunks(len(is_exact), 1, _POINTS_IN_CACHE):
        kinds = [(1, part)]
        if not is_exact[part].all():
            kinds = [
                (2 - kind, part.start + np.flatnonzero(is_exact[part] == kind)) for kind in (0, 1)
            ]
        for count, rows in kinds:
            scores = scores_at(noise, ends[:count, rows], curves[:, None, rows])
            value += scores.log_likelihood[0] @ block.counts[rows]
            by_gamma += scores.gamma_total(block.counts[rows])
            by_curves[:, rows] = scores.by_curves[:, 0] * block.counts[rows]
            by_curves[0, rows] *= scores.per_scale[0]
    return value, block.features.collect(by_curves.T), by_gamma
