"""The variance J of a likelihood's gradient, when rows are dependent or have sampling weights.

A row's score is split into four kinds, by its normal score z: the part along z, the part along
z² − 1, and the rest of what is odd and of what is even in z. Each kind has a correlation R between
rows, so J gains Σᵢ≠ⱼ R(i, j)·(that part's variance)·xᵢxⱼᵀ. The first two are learnt: those of the
noise's sign, and of its size. The other two are shares of them.
The rows then hold the information H J⁻¹ H, where H is their curvature (Müller 2013).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import ndtri

from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.linalg import thin
from bqr._models.binned_pairs import BinnedPairs
from bqr._models.correlation import Correlation, OrderedPairs, score_features
from bqr._models.distribution import DistributionModel
from bqr._models.noise import Noise
from bqr._models.observations import Block, Observations
from bqr._models.series_pairs import SeriesPairs

_KINDS = 4
_LEAST_SHARE = 0.5
"""Rougher scores are less correlated, but to trust them much more would make the climb unstable."""
_LEAST_RATIO = 0.3
"""Of J to H. A contrast within clusters can be more precise than in independent rows, so much."""
_MOST_SCORE = 3.5
_ERROR_COLUMNS = 6
_MOST_SLOPES, _SLOPES_A_TERM, _LEAST_SLOPE_SHARE = 24, 3, 0.03
_STUDENT = 2.7
"""A 95% interval on ν degrees of freedom needs about 1 + 2.7/ν times the variance."""
_WEIGHT_KNOTS = np.linspace(-2.4, 2.4, 7)


class Adjustment(NamedTuple):
    """A likelihood's gradient and information once J is allowed for.

    `matrix`, or that multiple of the identity, is a C with CᵀHC = H J⁻¹ H (Chandler and Bate 2007).
    """

    gradient: np.ndarray
    gram: Gram
    matrix: np.ndarray | float


@dataclass(frozen=True)
class Dependence:
    """What J needs, as measured at one fit.

    `correlations` are each kind's R, and `effects` their design effects on a mean. `tilt` is the
    mean sampling weight at each of `_WEIGHT_KNOTS` in z, relative to that of all rows. `excess` has
    each Σ R(i, j)·bᵢbⱼᵀ, for b = count·(x/s, x). Without it, J is H times the largest effect.
    """

    model: DistributionModel
    correlations: list[Correlation]
    effects: np.ndarray
    tilt: np.ndarray | None
    excess: np.ndarray | None = None

    def adjust(
        self, weights: np.ndarray, data: Observations, gradient: np.ndarray, gram: Gram
    ) -> Adjustment:
        """Return H J⁻¹·gradient and H J⁻¹ H."""
        if self.excess is None:
            share = 1 / self.effects.max()
            return Adjustment(share * gradient, gram.scaled(share), share**0.5)
        curvature, variance = gram.columns, self._variance(weights, data, gram)
        ridge = np.diag(1e-9 * curvature.diagonal() + 1e-12 * curvature.diagonal().min() + 1e-12)
        ratios, axes = linalg.eigh(variance + ridge, curvature + ridge, check_finite=False)
        ratios, duals = np.maximum(ratios, _LEAST_RATIO), (curvature + ridge) @ axes
        return Adjustment(
            duals @ (gradient @ axes / ratios),
            Gram(duals / ratios @ duals.T - ridge / ratios.max(), gram.pooled),
            axes / np.sqrt(ratios) @ duals.T,
        )

    def pinball_excess(self, tau: float, *, scaled: bool) -> np.ndarray:
        """Return what dependence adds to the variance of Σ (τ − [y < f])·b, for b = x/s or x."""
        assert self.excess is not None
        p = self.model.design.size
        part = slice(p) if scaled else slice(p, None)
        return np.tensordot(_pinball_by_kind(tau), self.excess[:, part, part], 1)

    def pinball_effect(self, tau: float) -> float:
        """Return the design effect of the mean of τ − [y < f]."""
        return 1 + _pinball_by_kind(tau) @ (self.effects - 1) / (tau * (1 - tau))

    def weight_effect(self, tau: float) -> float:
        """Return the mean sampling weight, with each row counted by (τ − [y < f])²."""
        if self.tilt is None:
            return 1.0
        levels = (np.arange(50) + 0.5) / 50
        below, above = (
            self._tilt_at(ndtri(u)).mean() for u in (tau * levels, tau + (1 - tau) * levels)
        )
        return float((1 - tau) * below + tau * above)

    def _variance(self, weights: np.ndarray, data: Observations, gram: Gram) -> np.ndarray:
        model, block, variance = self.model, data.expanded, gram.columns
        if data.sampling.weights is not None:
            squared = block._replace(counts=block.counts * data.sampling.weights[data.sampled])
            variance = model.information(weights, squared, self._tilt_at).columns
        assert self.excess is not None
        p, skew = model.design.size, model.at(weights, block.features)[2]
        kinds = Noise(weights[model.gamma]).information_by_kind(
            np.average(skew, weights=block.counts)
        )
        # Each weight's score is one of a row's scores, times a combination of b. x starts with a 1.
        lift, owner = np.zeros((2 * p, model.size)), np.empty(model.size, dtype=int)
        for j, curve in enumerate(model.curves):
            lift[slice(p, None) if j else slice(p), curve.columns], owner[curve.columns] = (
                curve.lift,
                j,
            )
        lift[p, model.gamma], owner[model.gamma] = 1, np.arange(3, kinds.shape[1])
        return variance + (kinds[:, owner[:, None], owner] * (lift.T @ self.excess @ lift)).sum(
            axis=0
        )

    def _tilt_at(self, z: np.ndarray) -> np.ndarray:
        assert self.tilt is not None
        return np.interp(z, _WEIGHT_KNOTS, self.tilt)


class Gauge:
    """Measures the dependence of some rows, again and again as their fit improves."""

    def __init__(self, model: DistributionModel, data: Observations) -> None:
        self.model, self.data = model, data
        self.pairs: OrderedPairs | BinnedPairs | SeriesPairs | None = None
        leans = data.sampling.cluster is not None
        self.slopes = _slopes(model, data.expanded) if leans else np.empty((model.design.size, 0))
        if data.sampling.is_dependent and data.table is None:
            leaning = data.whole.features.dot(self.slopes)
            self.pairs = OrderedPairs(data.sampling, data.whole.counts, leaning)
            self.block = data.whole.take(self.pairs.order)

    def measure(self, weights: np.ndarray, posterior: Gaussian | None) -> Dependence:
        """Measure it at a fit, whose `posterior` says how much of the noise the curves took.

        A start has none, and no curve for s, so only the dependence of its sign is measured.
        """
        model, tilt = self.model, self._tilt(weights)
        if not self.data.sampling.is_dependent:
            return Dependence(model, [{}] * _KINDS, np.ones(_KINDS), tilt)
        errors = np.empty((2, model.design.size, 0))
        if posterior is not None:
            # As in REML, the products' means are taken over the error of the fit.
            kinds = Noise(weights[model.gamma]).information_by_kind(0.0)
            roots, sample = model.lifted(posterior.root), self.data.sample.features
            errors = np.array(
                [_main_errors(roots[j], sample) * kinds[j, j, j] ** 0.5 for j in (0, 1)]
            )
        values = partial(_score_values, model, weights, errors)
        if self.data.table is None:
            assert isinstance(self.pairs, OrderedPairs)
            columns = values(self.block)
            means = self.pairs.counts @ columns[:, :3] / self.pairs.count
        else:
            table = self.data.table
            self.pairs = (
                SeriesPairs(table, values)
                if table.series
                else BinnedPairs(table, self.slopes, values)
            )
            columns, means = np.eye(len(self.pairs.means)), self.pairs.means
        pairs, (one, z, squares) = self.pairs, columns.T[:3]
        of_g, of_log_s = np.hsplit(columns[:, 3:], 2)
        sign = np.column_stack([(z - means[1] * one) / means[2] ** 0.5, of_g])
        size = np.column_stack([(squares / means[2] - one) / 2**0.5, of_log_s])
        first = pairs.fit(sign, {})
        # A Gaussian copula makes the size's R the square of the sign's: about `typical` times it.
        total = sum(rho * pairs.total(shape, for_fitting=True) for shape, rho in first.items())
        typical = min(pairs.overlap(first, first) / total, 1.0) if total > 0 else 0.0
        second = {shape: typical * rho for shape, rho in first.items()}
        for shape, rho in pairs.fit(size, second).items() if posterior else ():
            second[shape] = second.get(shape, 0.0) + rho
        rest = max(typical, _LEAST_SHARE)
        # A cube is that square times `typical` again. Along a decay the near pairs keep more.
        odd = rest**2 if self.data.sampling.time is None else rest
        shares = (first, 1.0), (second, 1.0), (first, odd), (second, rest)
        correlations = [self._widened(*share) for share in shares]
        effects = np.array(list(map(pairs.design_effect, correlations)))
        return Dependence(model, correlations, effects, tilt)

    def in_full(self, weights: np.ndarray, dependence: Dependence) -> Dependence:
        """Add the `excess`, unless there are pooled groups, which a full J would tie together."""
        design, correlations = self.model.design, dependence.correlations
        if design.size > design.dense_size:
            return dependence
        excess = np.zeros((_KINDS, 2 * design.size, 2 * design.size))
        shapes, scale = correlations[0] | correlations[1], partial(_scale, self.model, weights)
        if isinstance(pairs := self.pairs, OrderedPairs):
            features, s = self.block.features, scale(self.block)
            found = [
                pairs.products(own, pairs.counts, score_features(features, s)) for own in shapes
            ]
        else:
            found = pairs.score_products(shapes, scale) if pairs else []
        for shape, products in zip(shapes, found, strict=True):
            excess += np.multiply.outer([own.get(shape, 0.0) for own in correlations], products)
        return replace(dependence, excess=excess)

    def _widened(self, correlation: Correlation, share: float) -> Correlation:
        """Allow for the error of each ρ, as Student's t does for that of a variance."""
        assert self.pairs is not None
        count = self.pairs.degrees_of_freedom
        return {
            s: share * rho * (1 + _STUDENT / max(count(s) - 2, 0.7))
            for s, rho in correlation.items()
        }

    def _tilt(self, weights: np.ndarray) -> np.ndarray | None:
        """Smooth the sampling weights along z. They matter most where they depend on y."""
        data = self.data
        if data.sampling.weights is None:
            return None
        z = np.clip(self.model.normal_scores(weights, data.sample)[0], *_WEIGHT_KNOTS[[0, -1]])
        spacing, own = _WEIGHT_KNOTS[1] - _WEIGHT_KNOTS[0], data.sampling.weights[data.sampled]
        near = (
            np.maximum(1 - np.abs(z - _WEIGHT_KNOTS[:, None]) / spacing, 0) * data.expanded.counts
        )
        # Each knot starts from one row of the mean weight.
        return (near @ own / np.average(own, weights=data.expanded.counts) + 1) / (
            near.sum(axis=1) + 1
        )


def _pinball_by_kind(tau: float) -> np.ndarray:
    """Split the variance of τ − [z < q]. Along z it is φ(q)², and along z² − 1, φ(q)²q²/2."""
    q, odd = ndtri(tau), min(tau, 1 - tau) / 2
    leading = np.exp(-q * q) / (2 * np.pi) * np.array([1, q * q / 2])
    return np.concatenate([leading, [odd, tau * (1 - tau) - odd] - leading])


def _scale(model: DistributionModel, weights: np.ndarray, block: Block) -> np.ndarray:
    return model.at(weights, block.features)[1]


def _score_values(
    model: DistributionModel, weights: np.ndarray, errors: np.ndarray, block: Block
) -> np.ndarray:
    """Return the columns 1, z and z², and what some `errors` in g and in log s do to the scores."""
    z, squares = model.normal_scores(weights, block)
    z, squares = np.clip(z, -_MOST_SCORE, _MOST_SCORE), np.minimum(squares, _MOST_SCORE**2)
    of_g, of_log_s = map(block.features.dot, errors)
    of_g /= _scale(model, weights, block)[:, None]
    return np.column_stack([np.ones(len(z)), z, squares, of_g, of_log_s])


def _main_errors(root: np.ndarray, sample: Features) -> np.ndarray:
    """Return the weights of the leading principal components of a curve's error."""
    values = sample.take(thin(np.arange(len(sample)), 500)).dot(root)
    return root @ np.linalg.eigh(values.T @ values)[1][:, -_ERROR_COLUMNS:]


def _slopes(model: DistributionModel, block: Block) -> np.ndarray:
    """Return the weights of each term's few smoothest functions, standardised over the rows."""
    curve, shares, columns = model.curves[2], block.counts / block.counts.sum(), []
    p, root = model.design.dense_size, curve.prior.root(curve.prior.start).lower
    means = block.features.collect(shares)[:p]
    covariance = block.features.gram(shares).columns[:p] - np.outer(means, means)
    for own in curve.design.columns[1:]:
        functions = curve.lift @ root[:, own]
        variances, axes = np.linalg.eigh(functions.T @ covariance @ functions)
        large = variances > _LEAST_SLOPE_SHARE * variances.sum() + 1e-12
        columns += list(
            (functions @ (axes[:, large] / np.sqrt(variances[large]))).T[::-1][:_SLOPES_A_TERM]
        )
    slopes = np.zeros((model.design.size, len(columns[:_MOST_SLOPES])))
    slopes[:p] = np.reshape(columns[:_MOST_SLOPES], (-1, p)).T
    slopes[0] -= means @ slopes[:p]
    return slopes
