"""Measuring how the scores of different rows are correlated, at a fit of the distribution model.

A row's score is split into four kinds, by its normal score z: the part along z, the part along
z² − 1, and the rest of what is odd and of what is even in z. Each kind has a correlation between
rows. The first two are learnt: those of the noise's sign, and of its size. The other two are shares
of them.
"""

from functools import partial

import numpy as np
from scipy.special import ndtri

from bqr._dependence.correlation import HEIGHT, CorrelationFitter
from bqr._dependence.variance import Dependence
from bqr._likelihoods.distribution import LOG_SCALE, DistributionModel, limited
from bqr._likelihoods.law import Law
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.observations import Block, Observations
from bqr._likelihoods.residuals import levels, normal_scores
from bqr._likelihoods.scores import prior_information
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import thin

_LEAST_SHARE = 0.5
"""Under a Gaussian copula rougher scores are less correlated, but other dependence may be there."""
_MOST_SCORE = 3.5
_ERROR_COLUMNS = 6
_MOST_SLOPES, _SLOPES_A_TERM, _LEAST_SLOPE_SHARE = 24, 3, 0.03


def correlation_fitter(model: DistributionModel, data: Observations) -> CorrelationFitter:
    """Let a cluster have a slope along each term's few smoothest functions, standardised."""
    curve, (features, _, counts, sampling), p = (
        model.curves[2],
        data.sample,
        model.design.dense_size,
    )
    features, shares, slopes = Features(features.matrix, features.mixing), counts / counts.sum(), []
    means = features.collect(shares)
    if sampling.cluster is not None and curve.lift:
        covariance = features.gram(shares).dense - np.outer(means, means)
        root = curve.lift.dense @ curve.prior.root(curve.prior.start).lower
        for columns, groups in curve.design.places[1:]:
            if groups is None:
                variances, axes = np.linalg.eigh(root[:, columns].T @ covariance @ root[:, columns])
                large = variances > _LEAST_SLOPE_SHARE * variances.sum() + 1e-12
                functions = root[:, columns] @ (axes[:, large] / np.sqrt(variances[large]))
                slopes += list(functions.T[::-1][:_SLOPES_A_TERM])
    factors = np.array([np.eye(p)[0], *slopes[:_MOST_SLOPES]]).T
    factors[0, 1:] -= means @ factors[:, 1:]
    return CorrelationFitter(data, factors)


def measure(fitter: CorrelationFitter, law: Law, *, is_start: bool = False) -> Dependence:
    """Measure the dependence. A start does not yet know its own error, so none is allowed for."""
    errors = np.empty((2, len(law.curves[0].mean), 0))
    if not is_start:
        # As in REML, the products' means are taken over the error of the fit.
        features, scales = fitter.data.sample.features, np.sqrt(prior_information()[0])
        errors = np.array([_main_errors(law.curves[j], features) * scales[j] for j in (0, 1)])
    sums = fitter.sums(partial(_columns, law.means, law.noise, errors))
    (one, z, squares), rest = np.split(np.eye(len(sums.means)), [3])
    of_g, of_log_s = np.split(rest, 2)
    sign = np.vstack([(z - sums.means[1] * one) / sums.means[2] ** 0.5, of_g]).T
    size = np.vstack([(squares / sums.means[2] - one) / 2**0.5, of_log_s]).T
    first = fitter.fit(sums, sign, {})
    # A Gaussian copula makes the size's correlation the square of the sign's: `typical` times it.
    total = fitter.overlap(first, {HEIGHT: 1.0})
    typical = min(fitter.overlap(first, first) / total, 1.0) if total > 0 else 0.0
    second = {shape: typical * rho for shape, rho in first.items()}
    for shape, rho in fitter.fit(sums, size, second).items():
        second[shape] = second.get(shape, 0.0) + rho
    even = max(typical, _LEAST_SHARE)
    # A cube is that square times `typical` again. Along a decay the near pairs keep more.
    odd = even**2 if fitter.data.sample.sampling.time is None else even
    shares = (first, 1.0), (second, 1.0), (first, odd), (second, even)
    correlations = [{shape: share * rho for shape, rho in own.items()} for own, share in shares]
    return Dependence.of(fitter, correlations, law.means[:, LOG_SCALE])


def pinball_by_kind(tau: float) -> np.ndarray:
    """Split the variance of τ − [z < q]. Along z it is φ(q)², and along z² − 1, φ(q)²q²/2."""
    q, odd = ndtri(tau), min(tau, 1 - tau) / 2
    leading = np.exp(-q * q) / (2 * np.pi) * np.array([1, q * q / 2])
    return np.concatenate([leading, [odd, tau * (1 - tau) - odd] - leading])


def covariances_by_kind(scores: np.ndarray, z: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Split the covariance of scores, of shape (rows, scores), by regression on z and z² − 1."""
    shares = counts / counts.sum()
    roots = np.sqrt(shares)[:, None]
    basis = np.linalg.qr(roots * np.column_stack([np.ones(len(z)), z, z * z]))[0]
    loadings = basis.T @ (roots * scores)
    rest, order = scores - basis @ loadings / roots, np.argsort(z)
    mirrored = rest[order[np.minimum(np.searchsorted(z[order], -z), len(z) - 1)]]
    halves = np.array([rest - mirrored, rest + mirrored]) * roots / 2
    return np.concatenate([loadings[1:, :, None] * loadings[1:, None], halves.mT @ halves])


def _columns(means: np.ndarray, noise: Noise, errors: np.ndarray, block: Block) -> np.ndarray:
    """Return the columns 1, z and z², and what some `errors` in g and in log s do to the scores."""
    curves = limited(block.features.dot(means).T.copy())
    z = np.clip(normal_scores(levels(noise, block.ends, curves)), -_MOST_SCORE, _MOST_SCORE)
    of_g, of_log_s = map(block.features.dot, errors)
    of_g *= np.exp(-curves[LOG_SCALE])[:, None]
    return np.column_stack(
        [np.ones(z.shape[1]), z.mean(axis=0), (z * z).mean(axis=0), of_g, of_log_s]
    )


def _main_errors(curve: Gaussian, features: Features) -> np.ndarray:
    """Return the weights of the leading principal components of a curve's error."""
    root = curve.shared_root()
    values = features.take(thin(np.arange(len(features)), 500)).dot(root)
    return root @ np.linalg.eigh(values.T @ values)[1][:, -_ERROR_COLUMNS:]
