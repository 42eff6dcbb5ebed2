"""The array-level mathematics, against SciPy, scikit-learn and dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, sparse, stats
from sklearn.metrics import mean_pinball_loss

import bqr
from bqr._maths.distributions import HalfGIG, InverseGamma
from bqr._maths.features import Features, quadratic_forms, weighted_gram
from bqr._maths.gaussian import PriorRoot, update
from bqr._maths.linalg import pivoted_cholesky
from bqr._maths.pinball import laplace_log_density
from bqr._maths.quantiles import SampleQuantiles

TAUS = [0.01, 0.3, 0.5, 0.95]
LEVELS = np.linspace(0.001, 0.999, 41)
DENSE = 6


@pytest.mark.parametrize("tau", TAUS)
def test_the_likelihood_is_scipys_asymmetric_laplace(tau):
    sigma, r = 0.7, np.linspace(-4, 4, 17)
    oracle = stats.laplace_asymmetric(
        np.sqrt(tau / (1 - tau)), scale=sigma / np.sqrt(tau * (1 - tau))
    )
    assert_allclose(laplace_log_density(r, sigma, tau), oracle.logpdf(r), rtol=1e-12)
    below = integrate.quad(lambda r: np.exp(laplace_log_density(r, sigma, tau)), -np.inf, 0)[0]
    assert below == pytest.approx(tau)


@pytest.mark.parametrize("weighted", [False, True])
def test_pinball_loss_is_scikit_learns(weighted):
    rng = np.random.default_rng(0)
    y, curves = rng.normal(size=50), rng.normal(size=(50, len(TAUS)))
    weights = rng.exponential(size=50) if weighted else None
    expected = [
        mean_pinball_loss(y, curve, alpha=tau, sample_weight=weights)
        for curve, tau in zip(curves.T, TAUS, strict=True)
    ]
    assert_allclose(bqr.pinball_loss(y, curves, TAUS, weights=weights), expected, rtol=1e-12)
    assert bqr.pinball_loss(y, curves[:, 1], TAUS[1], weights=weights) == pytest.approx(expected[1])


@pytest.mark.parametrize(
    ("predicted", "quantile", "weights", "cause"),
    [
        ([1, 2, 3], 0.5, None, "a row for each y"),
        ([1, 2], [0.1, 0.9], None, "a column for each quantile"),
        ([1, 2], 90, None, "write 0.9"),
        ([1, 2], 0.5, [1, -1], "not negative"),
    ],
)
def test_pinball_loss_names_a_mistake(predicted, quantile, weights, cause):
    with pytest.raises(ValueError, match=cause):
        bqr.pinball_loss([1, 2], predicted, quantile, weights=weights)


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (bqr.priors.LogNormal(2, 0.4), stats.lognorm(0.4, scale=2)),
        (bqr.priors.InverseGamma(3, 5), stats.invgamma(3, scale=5)),
        (bqr.priors.Gamma(2.5, 0.3), stats.gamma(2.5, scale=0.3)),
        (bqr.priors.HalfNormal(4), stats.halfnorm(scale=4)),
    ],
)
def test_a_prior_is_scipys_in_any_units(prior, oracle):
    factor, h = 7.0, 1e-4
    density = prior._log_density().times(factor)

    def log_pdf(t):
        return oracle.logpdf(np.exp(t) / factor) + t - np.log(factor)

    t = np.log(factor * oracle.ppf([0.01, 0.3, 0.6, 0.99]))
    assert_allclose(density.kernel(t) + density.constant(), log_pdf(t), atol=1e-12)
    slope, curvature = density.slope_and_curvature(t)
    assert_allclose(slope, (log_pdf(t + h) - log_pdf(t - h)) / (2 * h), atol=1e-6)
    assert_allclose(curvature, (2 * log_pdf(t) - log_pdf(t + h) - log_pdf(t - h)) / h**2, atol=1e-5)
    assert log_pdf(density.mode()) > log_pdf(density.mode() + np.array([-h, h])).max()
    draws = np.exp(density.draw(np.random.default_rng(0), 4000)) / factor
    assert stats.kstest(draws, oracle.cdf).pvalue > 0.01


def test_inverse_gamma_moments_and_divergence_match_quadrature():
    q, prior = InverseGamma(7.0, 3.0), InverseGamma(0.5, 2.0)
    oracle, other = stats.invgamma(7, scale=3), stats.invgamma(0.5, scale=2)
    assert q.mean_inverse == pytest.approx(oracle.expect(lambda s: 1 / s))
    assert q.mean_inverse_square == pytest.approx(oracle.expect(lambda s: s**-2))
    assert q.mean_log == pytest.approx(oracle.expect(np.log))
    assert q.divergence(prior) == pytest.approx(-oracle.entropy() - oracle.expect(other.logpdf))


def test_draws_of_w_have_the_moments_of_scipys_gig():
    a, b = 2.5, 0.6
    draws = HalfGIG(a, np.array([b])).draw(np.random.default_rng(0), (100_000,))
    oracle = stats.geninvgauss(0.5, np.sqrt(a * b), scale=np.sqrt(b / a))
    assert_allclose([draws.mean(), draws.std()], [oracle.mean(), oracle.std()], rtol=0.015)


@pytest.mark.parametrize("rows", [2, 7, 200])
@pytest.mark.parametrize("most", [1, 4])
def test_sample_quantiles_are_numpys_on_the_repeated_rows(rows, most):
    rng = np.random.default_rng(rows)
    values, counts = rng.normal(size=rows).round(1), rng.integers(1, most + 1, rows)
    expected = np.quantile(np.repeat(values, counts), LEVELS, method="hazen")
    assert_allclose(SampleQuantiles(values, counts * 1.0)(LEVELS), expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_fractional_weights_put_each_quantile_at_its_share(seed):
    rng = np.random.default_rng(seed)
    values, counts = rng.normal(size=300), rng.uniform(0.1, 2, 300)
    found = SampleQuantiles(values, counts)(LEVELS)
    below = counts @ (values[:, None] < found) / counts.sum()
    assert np.abs(below - LEVELS).max() < 3 / counts.sum()
    assert_allclose(SampleQuantiles(-values, counts)(1 - LEVELS), -found, atol=1e-9)


def test_pivoted_cholesky_finds_the_rank_of_a_singular_matrix():
    root = np.random.default_rng(0).normal(size=(30, 4))
    matrix = root @ root.T
    pivots, factor = pivoted_cholesky(matrix.diagonal(), lambda j: matrix[j], 30, 1e-10)
    assert len(pivots) == 4
    assert_allclose(factor @ factor.T, matrix, atol=1e-10)


def sparse_rows(rng, rows, groups):
    """Random sparse features, and the same matrix written out by hand."""
    columns = rng.integers(DENSE - 2, size=(rows, 1)) + np.arange(3)
    values, mixing = rng.normal(size=(rows, 3)), rng.normal(size=(DENSE, DENSE))
    matrix = sum(values[:, [j]] * mixing[columns[:, j]] for j in range(3))
    entries = values.ravel(), columns.ravel(), np.arange(0, values.size + 1, 3)
    splines = sparse.csr_array(entries, (rows, DENSE))
    if not groups:
        return Features(splines, mixing), matrix
    # The last group has no rows, and keeps its prior.
    group, local = rng.integers(groups - 1, size=rows), rng.normal(size=(rows, 2))
    blocks = (np.eye(groups)[group, :, None] * local[:, None]).reshape(rows, -1)
    return Features(splines, mixing, group, local, groups), np.hstack([matrix, blocks])


@pytest.mark.parametrize("rows", [4, 60, 100_000])
@pytest.mark.parametrize(("dense", "groups"), [(True, 0), (False, 0), (False, 9)])
def test_the_gaussian_update_matches_dense_algebra(rows, dense, groups):
    rng = np.random.default_rng(rows)
    features, x = sparse_rows(rng, rows, groups)
    assert_allclose(features.to_dense(), x, atol=1e-12)
    features = Features(x) if dense else features
    precision, shift = rng.exponential(10 / rows, rows), rng.normal(0, rows**-0.5, rows)
    k = stats.wishart(DENSE + 3, np.eye(DENSE) / DENSE).rvs(random_state=rng)
    sites = features.sites(precision, shift)
    block = np.array([[0.6, 0], [0.3, 0.5]])
    blocks = np.tile(block, (groups, 1, 1)) if groups else np.empty((0, 0, 0))
    found = update(PriorRoot(np.linalg.cholesky(k), blocks), sites)

    k, gram = linalg.block_diag(k, *[block @ block.T] * groups), (x.T * precision) @ x
    covariance = np.linalg.inv(gram + np.linalg.inv(k))
    mean, identity = covariance @ (shift @ x), np.eye(len(k))
    assert_allclose(sites.precision.dot(identity), gram, atol=1e-9)
    assert_allclose(found.posterior.mean, mean, atol=1e-9)
    assert_allclose(found.posterior.dot(identity), covariance, atol=1e-9)
    assert_allclose(features.dot(mean), x @ mean, atol=1e-9)
    assert_allclose(features.variance(found.posterior), (x @ covariance * x).sum(axis=1))
    assert found.degrees_of_freedom() == pytest.approx(np.trace(covariance @ gram))

    p, q = stats.multivariate_normal(cov=k), stats.multivariate_normal(mean, covariance)
    cross_entropy = 0.5 * np.trace(np.linalg.solve(k, covariance)) - p.logpdf(mean)
    assert found.divergence() == pytest.approx(cross_entropy - q.entropy())
    # Bayes' rule at u = 0, where every site is 1.
    assert found.log_evidence == pytest.approx(p.logpdf(0 * mean) - q.logpdf(0 * mean))
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), (found.posterior.draw(rng, (20_000,)) - mean).T
    )
    assert_allclose(white @ white.T / 20_000, identity, atol=0.04)


@pytest.mark.parametrize("width", [5, 120])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_products_that_use_symmetry_are_the_plain_ones(kind, width):
    rng = np.random.default_rng(0)
    x, (a, weights) = (
        rng.normal(size=(width, width)),
        np.split(rng.normal(size=(width + 1, width)), [-1]),
    )
    assert_allclose(weighted_gram(kind(x), weights[0]), x.T * weights @ x, atol=1e-10)
    assert_allclose(quadratic_forms(kind(x), a + a.T), np.diag(x @ (a + a.T) @ x.T), atol=1e-10)
    assert_allclose(Features(kind(x), a).to_dense(), x @ a, atol=1e-10)
