"""The variance J of a likelihood's gradient, when rows are dependent or have sampling weights.

A row's score is split into four kinds, by its normal score z: the part along z, the part along
z² − 1, and the rest of what is odd and of what is even in z. Each kind has a correlation R between
rows, so J gains Σᵢ≠ⱼ R(i, j)·(that part's variance)·xᵢxⱼᵀ. The first two are learnt: those of the
noise's sign, and of its size. The other two are shares of them.
The rows then hold the information H J⁻¹ H, where H is their curvature (Müller 2013).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import ndtri

from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.linalg import chunks, thin
from bqr._models.correlation import Correlation, Pairs
from bqr._models.distribution import Block, DistributionModel, Observations
from bqr._models.noise import Noise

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
        self.model, self.data, self.pairs = model, data, None
        if data.sampling.is_dependent:
            leans = data.sampling.cluster is not None
            slopes = _slopes(model, data.expanded) if leans else np.empty((model.design.size, 0))
            self.pairs = Pairs(data.sampling, data.whole.counts, data.whole.features.dot(slopes))
            self.block = data.whole.take(self.pairs.order)

    def measure(self, weights: np.ndarray, posterior: Gaussian | None) -> Dependence:
        """Measure it at a fit, whose `posterior` says how much of the noise the curves took.

        A start has none, and no curve for s, so only the dependence of its sign is measured.
        """
        model, pairs, tilt = self.model, self.pairs, self._tilt(weights)
        if pairs is None:
            return Dependence(model, [{}] * _KINDS, np.ones(_KINDS), tilt)
        features, s = self.block.features, model.at(weights, self.block.features)[1]
        z, squares = model.normal_scores(weights, self.block)
        sign = np.clip(z, -_MOST_SCORE, _MOST_SCORE)[:, None]
        squares = np.minimum(squares, _MOST_SCORE**2)
        mean, mean_square = np.average([sign[:, 0], squares], axis=1, weights=pairs.counts)
        sign, size = (sign - mean) / mean_square**0.5, (squares[:, None] / mean_square - 1) / 2**0.5
        if posterior is not None:
            # As in REML, the products' means are taken over the error of the fit.
            kinds = Noise(weights[model.gamma]).information_by_kind(0.0)
            slopes = np.sqrt(kinds[[0, 1], [0, 1], [0, 1]])
            g, log_s, _ = model.lifted(posterior.root)
            sample = self.data.sample.features
            sign = np.hstack([sign, _main_errors(g, sample, features) * (slopes[0] / s[:, None])])
            size = np.hstack([size, _main_errors(log_s, sample, features) * slopes[1]])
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
        for shape in correlations[0] | correlations[1]:
            assert self.pairs is not None
            blocks = _score_features(
                self.block.features, self.model.at(weights, self.block.features)[1]
            )
            products = self.pairs.products(shape, self.pairs.counts, blocks)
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


def _score_features(features: Features, s: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of (x/s, x)."""
    identity = np.eye(features.size)
    for rows in chunks(len(s), 2 * features.size, 2**17):
        x = features.take(rows).dot(identity)
        yield rows, np.hstack([x / s[rows, None], x])


def _main_errors(root: np.ndarray, sample: Features, features: Features) -> np.ndarray:
    """Return the leading principal components of a curve's error, at the rows."""
    values = sample.take(thin(np.arange(len(sample)), 500)).dot(root)
    return features.dot(root @ np.linalg.eigh(values.T @ values)[1][:, -_ERROR_COLUMNS:])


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
