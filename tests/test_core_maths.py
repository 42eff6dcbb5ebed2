"""The parts of both stages, against quadrature, finite differences, simulation and dense sums."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bqr
from bqr._data.sampling import Sampling
from bqr._maths.gaussian import Gaussian, Gram, PriorRoot, Sites, update
from bqr._models.correlation import HEIGHT, OrderedPairs, Shape
from bqr._models.noise import CENTRES, SKEWS, Noise, log_density, log_probability
from bqr._stages.join import Join

GAMMA = 0.3 * np.sin(1.7 * CENTRES + 1)
every_skew = pytest.mark.parametrize("k", [-0.8, 0.0, 0.4])


def mass(low, high, k):
    t = np.linspace(*np.arcsinh(np.clip([low, high], -1e9, 1e9)), 20_001)
    return integrate.simpson(np.exp(log_density(np.sinh(t), k, GAMMA)) * np.cosh(t), x=t)


def slopes(function, at, step=1e-6):
    steps = step * np.eye(len(at))
    return np.array([function(at + one) - function(at - one) for one in steps]) / (2 * step)


@every_skew
def test_probabilities_and_quantiles_are_integrals_of_the_density(k):
    assert_allclose(mass(-np.inf, np.inf, k), 1, atol=1e-6)
    bounds = np.array([[-np.inf, -0.3, 0.5, 2.0], [-1.0, -0.29, 3.0, np.inf]])
    found = np.exp(log_probability(1 + 2 * bounds, 1.0, 2.0, k, GAMMA))
    # The quadrature stops at 1e9, beyond which lie 1.5e-8 of wild rows.
    assert_allclose(found, [mass(*ends, k) for ends in bounds.T], rtol=1e-4, atol=2e-8)
    noise, skews = Noise(GAMMA), np.array([k - 1e-6, k, k + 1e-6])
    for tau in (0.002, 0.3, 0.5, 0.97):
        q = noise.quantile(tau, skews)[0]
        assert_allclose(mass(-np.inf, q.value[1], k), tau, atol=2e-6)
        assert_allclose(q.density, np.exp(log_density(q.value, skews, GAMMA)), rtol=1e-3)
        assert_allclose(q.by_skew[1], (q.value[2] - q.value[0]) / 2e-6, rtol=1e-4, atol=1e-6)
        assert_allclose(noise.normal_scores(q.value, skews), special.ndtri(tau), atol=1e-8)


def test_the_law_starts_near_a_student_t():
    e = np.linspace(-5, 5, 21)
    found = special.expit(Noise(0 * GAMMA).logits(e, 0 * e))
    assert_allclose(found, stats.t(12).cdf(e), atol=0.005)


@every_skew
def test_scores_are_slopes_of_the_log_likelihood(k):
    y, counts = np.array([-900, -2.2, -0.1, 0.7, 4.0]), np.arange(1.0, 6)
    ends = np.array([[-np.inf, -2.2, -0.1, 0.7, 1.0], [-1, 0.5, 0, np.inf, 9]])
    noise, at, skews = Noise(GAMMA), np.r_[0, 0, k, GAMMA], np.full(5, k)

    def exact(p):
        return log_density((y - p[0]) / np.exp(p[1]), p[2], p[3:]) - p[1]

    def censored(p):
        return log_probability(ends, p[0], np.exp(p[1]), p[2], p[3:])

    pairs = [(exact, noise.scores(y, skews, counts))]
    pairs += [(censored, noise.interval_scores(ends, skews, counts))]
    for function, (values, by_curves, by_gamma) in pairs:
        expected = slopes(function, at)
        assert_allclose(values, function(at))
        assert_allclose(by_curves, expected[:3], atol=1e-6)
        assert_allclose(by_gamma, expected[3:] @ counts, atol=1e-5)
    assert_allclose(noise.row_scores(ends, skews), slopes(censored, at), atol=1e-6)


@pytest.mark.parametrize("node", [3, 6])
def test_the_information_is_the_variance_of_simulated_scores(node):
    noise, k = Noise(GAMMA), np.full(60_000, SKEWS[node])
    e = noise.draw(np.random.default_rng(0), k)
    scores = noise.row_scores(np.array([e - 1e-5, e + 1e-5]), k)
    assert_allclose(scores.mean(axis=1), 0, atol=0.03)
    curves, cross, gamma = noise.information()
    found = np.block([[curves[node], cross[node]], [cross[node].T, gamma]])
    sds = np.sqrt(found.diagonal() + 0.01)
    assert_allclose((found - np.cov(scores)) / np.outer(sds, sds), 0, atol=0.06)
    assert_allclose(noise.information_by_kind(SKEWS[node]).sum(axis=0), found, atol=0.05)


@cache
def first_stage(response, groups):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(size=400), np.arange(400) % groups
    y = np.sin(5 * x) + rng.normal(size=groups)[g] + (0.3 + x) * rng.gumbel(size=400)
    data = {"x": x, "g": g, "y": y, "t": np.minimum(y, 2), "seen": y < 2}
    model = bqr.Model(f"{response} ~ gp(x) + (1 | g)", data, weights=1 + (g == 0))
    return model._fitter.prepared.first


@pytest.mark.parametrize(("response", "groups"), [("y", 4), ("Surv(t, seen)", 4), ("y", 100)])
def test_the_models_gradient_is_the_slope_of_its_likelihood(response, groups):
    (model, data, summit, *_), rng = first_stage(response, groups), np.random.default_rng(1)
    weights, variance = summit.point.weights, summit.point.variance
    axes = rng.normal(size=(model.size, 8))

    def value(along):
        return model.log_likelihood(weights + axes @ along, data, variance, slopes=False)[0]

    total, gradient = model.log_likelihood(weights, data, variance)
    assert_allclose(total, value(np.zeros(8)))
    assert_allclose(gradient @ axes, slopes(value, np.zeros(8)), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("groups", [4, 100])
def test_the_models_information_is_the_variance_of_its_gradient(groups):
    (model, data, summit, *_), rng = first_stage("y", groups), np.random.default_rng(1)
    weights, block = summit.point.weights, data.whole._replace(counts=np.ones(400))
    g, s, k = model.at(weights, block.features)
    noise, gradients = Noise(weights[model.gamma]), []
    for _ in range(600):
        again = replace(data, whole=block._replace(y=g + s * noise.draw(rng, k)))
        gradients.append(model.log_likelihood(weights, again, np.zeros(400))[1])
    found = model.information(weights, block).dot(np.eye(model.size))
    sds = np.sqrt(found.diagonal() + 1)
    gaps = (found - np.cov(np.transpose(gradients))) / np.outer(sds, sds)
    assert np.abs(gaps).max() < 0.35
    assert np.sqrt(np.mean(gaps**2)) < 0.05


def test_scaling_a_gram_matrix_scales_every_entry():
    model, _, summit, *_ = first_stage("y", 100)
    gram, weights = summit.sites.gram, np.ones(model.size)
    assert_allclose(gram.scaled(0.3).dot(weights), 0.3 * gram.dot(weights))


@pytest.mark.parametrize("dependent", [False, True])
def test_the_join_is_its_formula(dependent):
    rng, none = np.random.default_rng(0), np.empty(0)
    k, h, other, more = (a @ a.T for a in rng.normal(size=(4, 5, 12)))
    prior, curvature = PriorRoot(np.linalg.cholesky(k / 50), 1.0), Gram(h, none)
    j = h + dependent * more
    root = np.linalg.cholesky(np.linalg.inv(h + other))[:, :4]
    guide = update(prior, Sites(Gram(other, none), np.ones(5))).posterior
    variance, error = Gram(j, none) if dependent else curvature, Gaussian(np.zeros(5), root, none)
    join = Join.of(guide, prior, curvature, variance, error, may_cut=True)

    sigma = np.linalg.inv(np.linalg.inv(k / 50) + h)
    bracket = sigma + sigma @ (j - h) @ sigma - sigma @ h @ root @ root.T @ h @ sigma
    own = join.own_part(guide)
    assert_allclose(own.root @ own.root.T, bracket, atol=1e-10)
    assert_allclose(join.error.root, root)
    draws = join.own_part(guide.mean + rng.normal(size=(1, 20_000, 5)) @ guide.root.T)[0]
    assert_allclose(np.cov(draws.T), bracket, atol=0.04 * bracket.max())
    assert_allclose(draws.mean(axis=0), guide.mean, atol=0.01)


@pytest.mark.parametrize("shape", [HEIGHT, Shape(0.7), Shape(0.0, (1,)), Shape(0.2, (0, 1))])
def test_sums_over_pairs_are_the_dense_ones(shape):
    rng = np.random.default_rng(0)
    cluster, time = rng.integers(5, size=40), rng.integers(12, size=40) / 2
    counts, leans, values = rng.integers(1, 4, 40), *rng.normal(size=(2, 40, 2))
    pairs = OrderedPairs(Sampling(None, cluster, time), counts.astype(float), leans)
    blocks = [(rows, values[pairs.order][rows]) for rows in (slice(13), slice(13, 40))]

    each = np.repeat(np.arange(40), counts)
    lean = leans[each][:, shape.slopes].prod(axis=1)
    dense = np.exp(-shape.rate * np.abs(time[each] - time[each, None])) * np.outer(lean, lean)
    dense *= (cluster[each] == cluster[each, None]) & ~np.eye(len(each), dtype=bool)
    expected = values[each].T @ dense @ values[each]
    assert_allclose(pairs.products(shape, pairs.counts, blocks), expected)
    assert_allclose(pairs.total(shape), dense.sum())
