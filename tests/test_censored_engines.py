"""Censored rows in the NumPy engines, against SciPy, quadrature and each other."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from bqr._data.partitions import Partitions
from bqr._engines import collapsed_vb, gibbs, guided, vb
from bqr._engines.problem import Problem, Problems
from bqr._likelihoods import expected_loss
from bqr._likelihoods.censored import CensoredRows
from bqr._likelihoods.quantile_rows import QuantileRows
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.features import Features
from bqr._terms.prior import Prior

INF = np.inf
ENDS = [(0.3, INF), (-INF, -0.2), (-0.4, 0.9), (0.1, 0.1001), (-30.0, 45.0), (-INF, INF)]
SIGMAS = [Known(0.3), InverseGamma(2.0, 0.5)]


def posed(tau, x, bounds, counts=1.0, scales=1.0, sigma=SIGMAS[0], offset=0.0):
    """Weights have the prior N(offset, 4). Equal bounds are an exact row."""
    bounds, features, ones = np.asarray(bounds, dtype=float), Features(x), np.ones(len(x))
    (own,), counts, scales = np.nonzero(bounds[0] < bounds[1]), counts * ones, scales * ones
    y, prior_mean = np.clip(0.0, *bounds), np.full(features.size, offset)
    censored = CensoredRows.of(tau, own, bounds[:, own], counts, scales)
    rows = QuantileRows(tau, features, prior_mean, y, counts, scales, ones, censored)
    prior = Prior(4 * np.eye(features.size))
    return Problem(rows, prior, sigma, np.empty(0), features.sites(ones, 0 * ones))


def solve(engine, problem, *guidance, **options):
    rows = [problem.rows].__getitem__
    problems = Problems([problem], Partitions.of(rows, len(problem.rows.y)), lambda: rows)
    return engine.fit(problems, *guidance, lambda *_, **__: None, **options)[0]


def one_row(tau, ends, count=1.0):
    return posed(tau, np.ones((1, 1)), np.c_[list(ends)], count).rows.censored


def laplace(tau, f, sigma):
    return stats.laplace_asymmetric(np.sqrt(tau / (1 - tau)), f, sigma / np.sqrt(tau * (1 - tau)))


def log_probability(tau, f, sigma, low, high):
    law = laplace(tau, f, sigma)
    with np.errstate(all="ignore"):
        upper, lower = law.sf(low) - law.sf(high), law.cdf(high) - law.cdf(low)
        return np.where(low == high, law.logpdf(low), np.log(np.where(f < low, upper, lower)))


def sample(rng, rows):
    """Exact, right-censored, left-censored and rounded rows, about a line."""
    x = np.c_[np.ones(rows), rng.uniform(-1, 1, rows)]
    y, limit = x @ [0.3, 1.0] + 0.7 * rng.normal(size=rows), rng.normal(0.6, 0.5, rows)
    bounds = np.where(np.arange(rows) % 3, [y, y], [np.floor(y), np.floor(y) + 1])
    bounds = np.where(y > limit, [limit, limit + INF], bounds)
    return x, np.where(y < -1, [[-INF], [-1]], bounds)


@pytest.mark.parametrize("sigma", [0.05, 2.0])
@pytest.mark.parametrize("tau", [0.03, 0.7])
def test_the_likelihood_is_scipys(tau, sigma):
    rng = np.random.default_rng(0)
    (x, bounds), counts, scales = sample(rng, 40), *rng.uniform(0.5, 3, (2, 40))
    weights, problem = rng.normal(size=(3, 2)), posed(tau, x, bounds, counts, scales, offset=0.2)
    expected = log_probability(tau, (weights + 0.2) @ x.T, sigma * scales, *bounds) @ counts
    assert_allclose(guided.log_likelihood(problem, weights, np.full(3, sigma)), expected, 1e-10)


def test_far_tails_and_narrow_intervals_keep_their_digits():
    far = one_row(0.2, (1.0, INF)).log_likelihood(np.array([-1e6]), 1.0)
    assert far == pytest.approx(np.log(0.8) - 0.2 * (1e6 + 1), rel=1e-14)
    for f in (-1e4, 2.0**-50, 3.0):
        narrow = one_row(0.2, (0.0, 2.0**-45)).log_likelihood(np.array([f]), 1.0)
        assert narrow == pytest.approx(
            laplace(0.2, 0, 1).logpdf(-np.clip(f, -1e3, 9)) - 45 * np.log(2) - 1800 * (f < 0)
        )


@pytest.mark.parametrize("ends", ENDS)
@pytest.mark.parametrize("tau", [0.02, 0.5, 0.9])
def test_expectations_against_a_fine_grid(tau, ends):
    """Derivatives in the mean are by Stein's identity, and those in β by differences."""
    row, z, h = one_row(tau, ends, 2.5), np.linspace(-8, 8, 40_001), 1e-3
    mass = stats.norm.pdf(z) * (z[1] - z[0])
    for mean, sd in [(0.31, 0.02), (0, 0.3), (2, 0.3), (-2, 0.3), (0.5, 0.7), (3, 4), (-20, 60)]:
        less, here, more = (
            row.log_likelihood((mean + sd * z)[:, None], 2 * factor) for factor in (1 - h, 1, 1 + h)
        )
        found = row.expected(np.array([mean]), np.array([sd]), 2.0)
        expected = [z * here / sd, (1 - z * z) * here / sd**2, here, (more - less) / (2 * h)]
        expected.append((2 * here - less - more) / h**2)
        assert_allclose(np.hstack(found), np.array(expected) @ mass, rtol=5e-4, atol=2e-5)


@pytest.mark.parametrize("count", [1.0, 0.3, 6.0])
@pytest.mark.parametrize("ends", [*ENDS[:3], ENDS[-1]])
def test_an_unseen_y_leaves_the_curves_posterior_in_place(ends, count):
    """Draw f from prior × Pⁿ, and y given f. Then f given y is as for a row that was seen."""
    rng, tau, f = np.random.default_rng(0), 0.3, np.linspace(-6, 6, 1201)
    density = np.exp(count * log_probability(tau, f, 0.5, *ends) - f**2 / 2)
    cdf = integrate.cumulative_trapezoid(density, initial=0)
    drawn = np.interp(rng.random(3000), cdf / cdf[-1], f)[:, None]
    y = drawn + one_row(tau, ends, count).draw_residuals(drawn, 2.0, rng)
    assert ((ends[0] <= y) & (y <= ends[1])).all()
    given = np.exp(-2 * count * (y - f) * (tau - (y < f)) - f**2 / 2)
    ranks = (given * np.clip((drawn - f) / 0.01 + 0.5, 0, 1)).sum(axis=1) / given.sum(axis=1)
    assert stats.kstest(ranks, "uniform").pvalue > 0.003


@pytest.mark.parametrize("ends", ENDS[:3])
def test_the_mean_distance_is_scipys(ends):
    expected = laplace(0.3, 0.1, 0.5).expect(
        lambda y: abs(y - 0.1), lb=ends[0], ub=ends[1], conditional=True
    )
    assert one_row(0.3, ends).mean_distance(np.array([0.1]), 2.0) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("sigma", SIGMAS)
@pytest.mark.parametrize("tau", [0.15, 0.7])
def test_every_engine_against_quadrature(tau, sigma):
    rng = np.random.default_rng(1)
    (x, bounds), counts, scales = (
        sample(rng, 90),
        rng.choice([0.5, 1, 3], 90),
        rng.uniform(1, 2, 90),
    )
    problem = posed(tau, x[:, :1], bounds, counts, scales, sigma, offset=0.5)
    known, u = isinstance(sigma, Known), np.linspace(-3, 2, 301)
    s = np.array([sigma.value]) if known else np.geomspace(0.05, 1, 50)
    log_joint = log_probability(tau, 0.5 + u[:, None], s[:, None, None] * scales, *bounds) @ counts
    log_joint += stats.norm.logpdf(u, 0, 2) + np.log(u[1] - u[0])
    if not known:
        log_joint += np.log(stats.invgamma.pdf(s, 2, scale=0.5) * s * np.log(s[1] / s[0]))[:, None]
    evidence, mass = special.logsumexp(log_joint), special.softmax(log_joint)
    mean, beta = mass.sum(axis=0) @ u, mass.sum(axis=1) @ (1 / s)
    sd = np.sqrt(mass.sum(axis=0) @ (u - mean) ** 2)

    close, narrow = solve(collapsed_vb, problem, tolerance=1e-6), solve(vb, problem)
    assert close.weights.mean[0] == pytest.approx(mean, abs=0.1 * sd)
    assert close.weights.variances()[0] ** 0.5 == pytest.approx(sd, rel=0.12)
    assert narrow.weights.mean[0] == pytest.approx(mean, abs=0.4 * sd)
    assert narrow.trace[-1] < close.trace[-1] < evidence < close.trace[-1] + 0.5
    for fit in (close, narrow):
        assert fit.converged
        assert np.diff(fit.trace).min() >= 0
        assert fit.sigma.mean_inverse == pytest.approx(beta, rel=0.02)

    drawn = solve(gibbs, problem, [close], rng, draws=400, tune=20, thin=1)
    assert drawn.weights.mean() == pytest.approx(mean, abs=0.1 * sd)
    assert drawn.weights.std() == pytest.approx(sd, rel=0.07)
    if not known:
        assert np.mean(1 / drawn.sigma) == pytest.approx(beta, rel=0.015)


@pytest.mark.parametrize("sigma", SIGMAS)
@pytest.mark.parametrize("engine", [collapsed_vb, vb])
def test_rows_that_could_be_anywhere_change_nothing(engine, sigma):
    x, bounds = sample(np.random.default_rng(2), 200)
    bounds[:, 100:] = [[-INF], [INF]]
    few, every = (
        solve(engine, posed(0.8, x[:n], bounds[:, :n], sigma=sigma), tolerance=1e-10)
        for n in (100, 200)
    )
    # The paper's updates use ⟨σ⁻²⟩, which feels the shape of q(σ).
    close = 3e-3 if engine is vb and sigma is SIGMAS[1] else 1e-4
    assert_allclose(every.weights.mean, few.weights.mean, atol=close)
    assert_allclose(every.weights.variances(), few.weights.variances(), rtol=3 * close)
    assert every.sigma.mean_inverse == pytest.approx(few.sigma.mean_inverse, rel=close)


@pytest.mark.parametrize("sigma", SIGMAS)
@pytest.mark.parametrize("width", [1e-5, 1e-13])
def test_a_narrow_interval_is_an_exact_row(width, sigma):
    rng = np.random.default_rng(3)
    x, y = sample(rng, 80)[0], rng.standard_t(2, 80)
    exact = posed(0.3, x, [y, y], rng.uniform(0.5, 2, 80), sigma=sigma, offset=0.1)
    rows = exact.rows
    censored = CensoredRows(0.3, np.arange(80), y, y + width, rows.counts, rows.row_scale)
    narrow = replace(exact, rows=replace(rows, censored=censored))
    exact, narrow = (solve(collapsed_vb, problem, tolerance=1e-10) for problem in (exact, narrow))
    assert_allclose(narrow.weights.mean, exact.weights.mean, atol=1e-4)
    assert_allclose(narrow.weights.variances(), exact.weights.variances(), rtol=1e-3)
    assert_allclose(narrow.sigma, exact.sigma, rtol=1e-4)


@pytest.mark.parametrize("sigma", SIGMAS)
def test_the_near_rows_give_the_fit_of_all_rows(monkeypatch, sigma):
    problem = posed(0.4, *sample(np.random.default_rng(4), 4000), sigma=sigma)
    fast = solve(collapsed_vb, problem, tolerance=1e-5)
    monkeypatch.setattr(expected_loss, "_FEW_ROWS", INF)
    plain = solve(collapsed_vb, problem, tolerance=1e-5)
    assert_allclose(fast.weights.mean, plain.weights.mean, atol=1e-5)
    assert_allclose(fast.weights.variances(), plain.weights.variances(), rtol=1e-3)
    assert fast.trace[-1] == pytest.approx(plain.trace[-1], abs=1e-3)


def test_with_no_exact_row_both_schemes_are_one():
    x, bounds = sample(np.random.default_rng(5), 90)
    bounds[1] += 0.1
    problem = posed(0.3, x, bounds, sigma=SIGMAS[1])
    paper, collapsed = (solve(engine, problem, tolerance=1e-10) for engine in (vb, collapsed_vb))
    assert_allclose(paper.weights.mean, collapsed.weights.mean, atol=1e-4)
    assert_allclose(paper.weights.variances(), collapsed.weights.variances(), rtol=1e-3)
    assert_allclose(paper.sigma, collapsed.sigma, rtol=1e-4)
