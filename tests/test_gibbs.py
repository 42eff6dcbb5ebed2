"""The Gibbs sampler against quadrature and Geweke's test, and its diagnostics against ArviZ."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import signal, stats

import bqr
from bqr._engines import gibbs, guided, limits, mixing
from bqr._engines.moves import Proposal
from bqr._engines.problem import Problem
from bqr._likelihoods.censored import CensoredRows
from bqr._likelihoods.quantile_rows import QuantileRows
from bqr._maths.distributions import InverseGamma, Known, LogDensity
from bqr._maths.features import Features
from bqr._terms.components import Scaled
from bqr._terms.prior import Hyperparameter, Place, Prior

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
AMPLITUDE = Hyperparameter("", "amplitude", "", 1.0, LogDensity.log_normal(0.7, 0.4), 0.0, True)


def posed(tau, features, ends, counts, scales, prior, sigma):
    """A row with equal ends is exact."""
    (own,), y = np.nonzero(ends[0] < ends[1]), np.clip(0.0, *ends)
    censored = CensoredRows.of(tau, own, ends[:, own], counts, scales)
    rows = QuantileRows(tau, features, np.zeros(features.size), y, counts, scales, scales, censored)
    return Problem(rows, prior, sigma, prior.start, None)


@pytest.mark.parametrize("turn", ["theta", "w"])
@pytest.mark.parametrize("censored", [False, True])
def test_sweeps_keep_the_posterior(censored, turn):
    """Chains that start at draws from the posterior, by importance sampling, must end at such."""
    rng, tau, rows, chains = np.random.default_rng(0), 0.25, 4, 600
    # Two dense weights with a learnt amplitude, and two groups' heights with a learnt sd.
    dense = np.column_stack([np.ones(rows), np.linspace(-1, 1, rows)])
    features = Features(dense, None, np.arange(rows) % 2, np.ones((rows, 1)), 2)
    shape, prior = np.array([[1, 0.5], [0.5, 1]]), Prior(np.zeros((2, 2)), np.zeros((2, 1)))
    prior.add(Place(slice(0, 2)), prior.declare(AMPLITUDE), Scaled(shape))
    prior.add(Place(slice(0, 1), slice(0, 2)), prior.declare(AMPLITUDE), Scaled(np.eye(1)))
    y, counts, scales = (
        np.array([2, -1, 0.5, 1.5]),
        np.array([1, 2.5, 1, 0.5]),
        np.linspace(0.3, 0.6, rows),
    )
    ends = np.array([[1, -np.inf, 0.3, 1.5], [np.inf, -0.5, 1.5, 1.5]] if censored else [y, y])
    problem = posed(tau, features, ends, counts, scales, prior, InverseGamma(6.0, 3.0))

    many = 200_000
    theta, sigma = rng.normal(np.log(0.7), 0.4, (many, 2)), 3 / rng.gamma(6, size=many)
    dense = rng.multivariate_normal([0, 0], shape, many)
    weights = np.c_[dense, rng.normal(size=(many, 2))] * np.exp(theta).repeat(2, axis=1)
    spread = sigma[:, None] * scales / np.sqrt(tau * (1 - tau))
    law = stats.laplace_asymmetric(
        np.sqrt(tau / (1 - tau)), weights @ features.to_dense().T, spread
    )
    each = law.pdf(y)
    if censored:
        each[:, :3] = (law.cdf(ends[1]) - law.cdf(ends[0]))[:, :3]
    mass = np.prod(each**counts, axis=1)
    mass /= mass.sum()

    # Sites unrelated to y, and an off-centre proposal: neither may bias the draws.
    sites = features.sites(np.full(rows, 0.8), np.full(rows, 0.4))
    sweeper = gibbs.Sweeper(problem, sites, Proposal.around(np.zeros(2), 0.2 * np.eye(2), 0.8))
    first = rng.choice(many, chains, p=mass)
    guides = [guided.gaussian(problem, sites, own) for own in theta[first]]
    state = gibbs.State(weights[first], theta[first], sigma[first], guides, np.ones(chains))
    for _ in range(3):
        state = sweeper.sweep(state, turn, rng)

    def summaries(weights, theta, sigma):
        r, white = y - weights @ features.to_dense().T, weights / np.exp(theta).repeat(2, axis=1)
        return np.c_[theta, np.log(sigma), r, np.abs(r), white**2]

    exact, found = mass @ summaries(weights, theta, sigma), summaries(*state[:3])
    assert np.abs(stats.ttest_1samp(found, exact[None]).statistic).max() < 3.5
    assert np.mean(state.weights != weights[first]) > 0.9


def test_gewekes_joint_distribution():
    """Drawing y given the unknowns, censoring it, and sweeping must leave them at their prior."""
    rng, tau, rows = np.random.default_rng(0), 0.25, 4
    features = Features(np.c_[np.ones(rows), np.linspace(-1, 1, rows)])
    prior = Prior(np.zeros((2, 2)))
    prior.add(Place(slice(0, 2)), prior.declare(AMPLITUDE), Scaled(np.eye(2)))
    sites, scales = (
        features.sites(np.full(rows, 0.3), np.full(rows, 0.2)),
        np.linspace(0.5, 1, rows),
    )
    proposal, ones = Proposal.around(np.zeros(1), 0.2 * np.eye(1), 0.8), np.ones(rows)
    problem = posed(tau, features, np.ones((2, rows)), ones, scales, prior, InverseGamma(6, 3))
    guides = [guided.gaussian(problem, sites, prior.start)]
    state, seen = gibbs.State(np.zeros((1, 2)), np.zeros((1, 1)), ones[:1], guides, ones[:1]), []
    for turn in ["theta", "w"] * 1000:
        noise = rng.exponential(size=rows) / tau - rng.exponential(size=rows) / (1 - tau)
        y = features.dot(state.weights[0]) + state.sigma * scales * noise
        bounds = np.where(y > 1, [[1], [np.inf]], np.where(y < 0, np.floor([y, y + 1]), y))
        seen_as = posed(tau, features, bounds, ones, scales, prior, problem.sigma)
        sweeper = gibbs.Sweeper(seen_as, sites, proposal)
        state = sweeper.sweep(state, turn, rng)
        w = sweeper.rows.draw_latents(
            sweeper.rows.curves(state.weights), state.sigma[:, None], rng
        )[1]
        seen.append(
            np.r_[state.theta[0], (state.weights / np.exp(state.theta))[0], state.sigma, w[0, 0]]
        )

    priors = [
        stats.norm(np.log(0.7), 0.4),
        stats.norm,
        stats.norm,
        stats.invgamma(6, scale=3),
        stats.expon,
    ]
    uniform = np.array([p.cdf(x) for p, x in zip(priors, np.transpose(seen), strict=True)])
    for moment, expected in ((uniform, 1 / 2), ((uniform - 0.5) ** 2, 1 / 12)):
        batches = moment.reshape(len(priors), 40, -1).mean(axis=2)
        assert np.abs(stats.ttest_1samp(batches, expected, axis=1).statistic).max() < 3.5


@pytest.mark.parametrize("tau", [0.03, 0.6])
def test_a_weighted_intercept_against_quadrature(tau):
    rng = np.random.default_rng(1)
    y, counts = 50 + 4 * rng.normal(size=40), rng.choice([0.5, 1, 4], 40)
    fit = bqr.Model("y ~ 1", {"y": y}, tau, calibrate=False, weights=counts).fit(
        "gibbs", random_seed=0, progressbar=False
    )
    # With σ integrated out, p(f | y) ∝ (Σkρ)^−n, and ⟨σ | f⟩ = Σkρ/(n − 1).
    f, n = np.linspace(30, 70, 8001), counts.sum()
    loss = (y - f[:, None]) * (tau - (y < f[:, None])) @ counts
    density = (loss / loss.min()) ** -n
    mean = np.average(f, weights=density)
    sd = np.average((f - mean) ** 2, weights=density) ** 0.5

    row = fit.predict().iloc[0]
    assert fit.converged
    assert row["mean"] == pytest.approx(mean, abs=0.08 * sd)
    assert row["sd"] == pytest.approx(sd, rel=0.07)
    sigma = np.average(loss, weights=density) / (n - 1)
    assert float(fit.idata["posterior"]["sigma"].mean()) == pytest.approx(sigma, rel=0.01)


@pytest.mark.parametrize("memory", [0.0, 0.9, -0.3])
def test_r_hat_and_ess_match_arviz(memory):
    rng = np.random.default_rng(2)
    draws = signal.lfilter([1], [1, -memory], rng.normal(size=(4, 1001, 3)), axis=1)
    draws[0, :, 1] *= 2
    draws[..., 2] = np.round(draws[..., 2], 1)
    posterior = xr.Dataset({"x": (("chain", "draw", "k"), draws)})
    r_hat, ess = mixing.r_hat_and_ess(draws)
    np.testing.assert_allclose(r_hat, az.rhat(posterior)["x"], rtol=1e-4)
    np.testing.assert_allclose(ess, az.ess(posterior)["x"], rtol=0.03)


@pytest.fixture(scope="module")
def model():
    return bqr.Model("accel ~ gp(times)", bqr.datasets.load("mcycle"), 0.9, calibrate=False)


def test_the_defaults_converge_with_free_hyperparameters(model):
    fit = model.fit("gibbs", random_seed=0, progressbar=False)
    names = ["f", "sigma", "gp_times_amplitude", "gp_times_lengthscale"]
    assert fit.converged
    r_hat, ess = az.rhat(fit.idata, var_names=names), az.ess(fit.idata, var_names=names)
    assert max(float(r_hat[name].max()) for name in names) <= 1.01
    assert min(float(ess[name].min()) for name in names) >= 400


def test_a_short_run_warns_and_a_seed_repeats_it(model):
    with pytest.warns(bqr.ConvergenceWarning):
        a, b, c = (model.fit("gibbs", draws=10, tune=5, random_seed=s) for s in (1, 1, 2))
    assert not a.converged
    pd.testing.assert_frame_equal(a.predict(), b.predict())
    assert not a.predict().equals(c.predict())


def test_an_extended_run_equals_one_thinned_from_the_start(monkeypatch):
    model = bqr.Model("y ~ 1", {"y": np.arange(9.0)}, calibrate=False)
    options = {"draws": 10, "tune": 3, "chains": 1, "random_seed": 0}
    monkeypatch.setattr(mixing, "LEAST_ESS", 5)
    monkeypatch.setattr(mixing, "MOST_R_HAT", 0)
    extended, thinned = model.fit("gibbs", **options), model.fit("gibbs", thin=16, **options)
    xr.testing.assert_equal(extended.predict_draws(), thinned.predict_draws())


def test_a_run_that_fails_narrowly_grows_by_a_quarter(monkeypatch):
    model = bqr.Model("y ~ 1", {"y": np.arange(9.0)}, calibrate=False)
    options = {"tune": 3, "chains": 1, "random_seed": 0}
    every = model.fit("gibbs", draws=15, thin=1, **options).predict_draws().to_numpy()
    verdicts = iter([False])
    monkeypatch.setattr(mixing, "LEAST_ESS", 5)
    monkeypatch.setattr(mixing, "has_mixed", lambda _: next(verdicts, True))
    extended = model.fit("gibbs", draws=12, **options).predict_draws()
    np.testing.assert_array_equal(extended, np.delete(every, [3, 8, 13], axis=1))


def test_held_hyperparameters_are_the_vb_fits(model):
    vb = model.fit("vb")
    held = model.fit("gibbs", hyperparameters=vb, draws=10, tune=0)
    assert held.idata["posterior"].attrs["hyperparameters"] == "held"
    np.testing.assert_array_equal(held._record.estimates[0].theta, vb._record.estimates[0].theta)


def test_memory_is_bounded(model, monkeypatch):
    monkeypatch.setattr(limits, "MOST_KEPT_LATENTS", 1000)
    assert "w" not in model.fit("gibbs", draws=10, tune=0).idata["posterior"]
    with pytest.raises(ValueError, match="limit"):
        model.fit("gibbs", draws=10**8)


@pytest.mark.parametrize("calibrate", [False, True])
def test_noiseless_data_give_finite_draws(calibrate):
    x = np.arange(20.0)
    model = bqr.Model("y ~ gp(x)", {"x": x, "y": np.full(20, 3.0)}, calibrate=calibrate)
    np.testing.assert_allclose(
        model.fit("gibbs", draws=50, random_seed=0).predict()["mean"], 3, 1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"draw": 5}, "Did you mean 'draws'"), ({"thin": 0}, "thin"), ({"chains": 1.5}, "chains")],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit("gibbs", **options)


def test_a_prior_that_it_cannot_honour_is_refused():
    priors = {"sigma": bqr.priors.HalfNormal(1)}
    with pytest.raises(ValueError, match="'gibbs' cannot honour"):
        bqr.Model("y ~ 1", {"y": np.arange(9.0)}, calibrate=False, priors=priors).fit("gibbs")


def test_ellipses_alone_keep_the_posterior_under_a_poor_guide():
    rng, chains, ones = np.random.default_rng(0), 3000, np.ones(1)
    features, u = Features(np.ones((1, 1))), np.linspace(-6, 6, 2401)
    problem = posed(0.2, features, np.ones((2, 1)), ones, ones, Prior(np.eye(1)), Known(0.3))
    sites, each = features.sites(4 * ones, -ones), np.ones(chains)
    cdf = np.cumsum(np.exp(-(1 - u) * (0.2 - (u > 1)) / 0.3 - u**2 / 2))
    first = np.interp(rng.random((chains, 1)), cdf / cdf[-1], u)
    guides = [guided.gaussian(problem, sites, np.empty(0))] * chains
    state = gibbs.State(first, np.empty((chains, 0)), 0.3 * each, guides, each)
    for _ in range(5):
        state = gibbs.Sweeper(problem, sites, None).sweep(state, "", rng)
    assert np.corrcoef(first.T, state.weights.T)[0, 1] < 0.5
    assert stats.kstest(np.interp(state.weights[:, 0], u, cdf / cdf[-1]), "uniform").pvalue > 0.003
