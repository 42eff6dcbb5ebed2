"""The noise law of stage 1, against SciPy, quadrature, finite differences and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from bqr._likelihoods.noise import CENTRES, Noise, normal_score, unwarp
from bqr._likelihoods.residuals import row_scores
from bqr._likelihoods.scores import density, prior_information, scores_at

GAMMA = 0.3 * np.sin(1.7 * CENTRES + 1)
every_skew = pytest.mark.parametrize("k", [-0.8, 0.0, 0.4])


def mass(low, high, k):
    t = np.linspace(*np.arcsinh(np.clip([low, high], -1e9, 1e9)), 20_001)
    return integrate.simpson(density(Noise(GAMMA), np.sinh(t), k) * np.cosh(t), x=t)


def scores(ends, parameters):
    """The parameters are g, log s and k, and then γ."""
    curves = np.tile(np.reshape(parameters[:3], (3, 1, 1)), ends.shape[1])
    return scores_at(Noise(parameters[3:]), ends, curves)


def slopes(function, at, step=1e-6):
    steps = step * np.eye(len(at))
    return np.array([function(at + one) - function(at - one) for one in steps]) / (2 * step)


@every_skew
def test_probabilities_and_quantiles_are_integrals_of_the_density(k):
    assert_allclose(mass(-np.inf, np.inf, k), 1, atol=1e-6)
    bounds = np.array([[-np.inf, -0.3, 0.5, 2.0], [-1.0, -0.29, 3.0, np.inf]])
    found = np.exp(scores(1 + 2 * bounds, np.r_[1, np.log(2), k, GAMMA]).log_likelihood[0])
    # The quadrature stops at 1e9, beyond which lie 1.5e-8 of outliers.
    assert_allclose(found, [mass(*ends, k) for ends in bounds.T], rtol=1e-4, atol=2e-8)
    noise, skews = Noise(GAMMA), np.array([k - 1e-6, k, k + 1e-6])
    for tau in (0.002, 0.3, 0.5, 0.97):
        q = noise.quantile(tau, skews)
        assert_allclose(mass(-np.inf, q.value[1], k), tau, atol=2e-6)
        assert_allclose(q.density, density(noise, q.value, skews), rtol=1e-3)
        assert_allclose(q.by_skew[1], (q.value[2] - q.value[0]) / 2e-6, rtol=1e-4, atol=1e-6)
        assert_allclose(normal_score(noise.logits(q.value, skews)), special.ndtri(tau), atol=1e-8)


@every_skew
@pytest.mark.parametrize("tau", [0.01, 0.7])
def test_a_quantiles_slope_in_gamma_matches_finite_differences(tau, k):
    q = Noise(GAMMA).quantile(tau, np.array([k]))
    expected = slopes(lambda gamma: Noise(gamma).quantile(tau, np.array([k])).value[0], GAMMA)
    assert_allclose(-q.by_logit * q.logit_by_gamma, expected, atol=1e-6)


def test_the_law_starts_near_a_student_t():
    e = np.linspace(-5, 5, 21)
    found = special.expit(Noise(0 * GAMMA).logits(e, 0 * e))
    assert_allclose(found, stats.t(12).cdf(e), atol=0.005)


@every_skew
@pytest.mark.parametrize(
    "ends",
    [[[-900, -2.2, -0.1, 0.7, 4.0]], [[-np.inf, -2.2, -0.1, 0.7, 1.0], [-1, 0.5, 0, np.inf, 9]]],
)
def test_scores_are_slopes_of_the_log_likelihood(ends, k):
    ends, at, counts = np.array(ends), np.r_[0, 0, k, GAMMA], np.arange(1.0, 6)
    found, expected = scores(ends, at), slopes(lambda p: scores(ends, p).log_likelihood[0], at)
    assert_allclose(found.by_curves[:, 0], expected[:3], atol=1e-6)
    assert_allclose(found.by_gamma(1), expected[3:].T, atol=1e-6)
    assert_allclose(found.gamma_total(counts), expected[3:] @ counts, atol=1e-5)


@every_skew
def test_a_narrow_interval_has_the_scores_of_an_exact_row(k):
    y, at, width = np.array([-30, -2.2, -0.1, 0.7, 4.0]), np.r_[0.2, -0.4, k, GAMMA], 1e-5
    exact, narrow = scores(y[None], at), scores(np.array([y - width / 2, y + width / 2]), at)
    assert_allclose(narrow.log_likelihood - np.log(width), exact.log_likelihood, atol=1e-6)
    assert_allclose(narrow.by_curves, exact.by_curves, atol=1e-6)
    assert_allclose(narrow.by_gamma(1), exact.by_gamma(1), atol=1e-6)


def test_the_information_is_the_variance_of_simulated_scores():
    noise, rows = Noise(0 * GAMMA), 60_000
    e = unwarp(noise.invert(np.random.default_rng(0).logistic(size=rows)), np.zeros(rows))
    found = row_scores(noise, np.array([e, e]), np.zeros((3, rows)))
    assert_allclose(found.mean(axis=0), 0, atol=0.03)
    curves, gamma = prior_information()
    assert_allclose(found[:, :3].var(axis=0), curves, rtol=0.06)
    sds = np.sqrt(gamma.diagonal() + 0.01)
    assert_allclose((gamma - np.cov(found[:, 3:].T)) / np.outer(sds, sds), 0, atol=0.06)
