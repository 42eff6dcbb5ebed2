"""Both variational schemes, against dense transcriptions, Monte Carlo and quadrature."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.gaussian_process.kernels import Matern

import bqr
from bqr._engines import collapsed_vb, elbo, evidence, vb
from bqr._maths.features import Features
from bqr._maths.gaussian import PriorRoot, Sites, update

A0 = B0 = 1e-6
FIXED = "y ~ gp(x, lengthscale=2, amplitude=1.5, basis='exact')"
METHODS = ["vb", "collapsed_vb"]
unconverged = pytest.mark.filterwarnings("ignore::bqr.ConvergenceWarning")


def table(rows=30, tied=True):
    """y has median 0 and sd 1, so the model's own standardising leaves it alone."""
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, rows)
    x = (2 * x).round() / 2 if tied else x
    y = np.sin(x) + (0.2 + 0.05 * x) * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": (y - np.median(y)) / y.std()})


def covariance(a, b):
    """The GP of `FIXED`, plus the intercept."""
    return 1.5**2 * Matern(2, nu=2.5)(np.c_[a], np.c_[b]) + 10**2


def fit_paper(formula, data, tau, method, weights=None, **options):
    model = bqr.Model(formula, data, tau, calibrate=False, weights=weights)
    return model.fit(method, progressbar=False, random_seed=0, **options)


def log_likelihood(r, sigma, tau):
    scale = sigma / np.sqrt(tau * (1 - tau))
    return stats.laplace_asymmetric.logpdf(r, np.sqrt(tau / (1 - tau)), scale=scale)


class MeanField(NamedTuple):
    """q(f) by its marginals, q(σ) = InverseGamma(a, b), and the paper's updates on n × n arrays."""

    mean: np.ndarray
    variance: np.ndarray
    a: float
    b: float

    def w(self, y, tau):
        c, s = tau * (1 - tau), (y - self.mean) ** 2 + self.variance
        return 1 / (2 * c), c / 2 * self.a * (self.a + 1) / self.b**2 * s

    def with_new_sigma(self, y, tau):
        big_a, big_b = self.w(y, tau)
        r, big_n = y - self.mean, len(y) + A0
        gamma = B0 - (0.5 - tau) * r.sum()
        delta = tau * (1 - tau) / 4 * np.sqrt(big_a / big_b) @ (r**2 + self.variance)

        def gradient(logs):
            """Of ⟨−(N+1) log σ − γ/σ − δ/σ²⟩ plus the entropy, in log a and log b."""
            a, b = np.exp(logs)
            in_a = (big_n - a) * special.polygamma(1, a) + 1 - gamma / b
            in_b = -big_n + gamma * a / b + 2 * delta * a * (a + 1) / b**2
            return [a * (in_a - delta * (2 * a + 1) / b**2), in_b]

        a, b = np.exp(optimize.root(gradient, np.log([self.a, self.b]), tol=1e-13).x)
        return self._replace(a=a, b=b)

    def f(self, x, y, tau, new):
        """Σ = (⟨D⁻¹⟩ + K⁻¹)⁻¹ is written K − K(K + ⟨D⁻¹⟩⁻¹)⁻¹K, since ties make K singular."""
        big_a, big_b = self.w(y, tau)
        d = tau * (1 - tau) / 2 * self.a * (self.a + 1) / self.b**2 * np.sqrt(big_a / big_b)
        shift = d * y - (1 - 2 * tau) / 2 * self.a / self.b
        gain = np.linalg.solve(covariance(x, x) + np.diag(1 / d), covariance(x, new)).T
        return gain @ (shift / d), covariance(new, new) - gain @ covariance(x, new)

    def swept(self, x, y, tau):
        q = self.with_new_sigma(y, tau)
        mean, joint = q.f(x, y, tau, x)
        return q._replace(mean=mean, variance=joint.diagonal())


def mean_field_of(fit):
    curve, sigma = fit.predict(), fit.sigma().iloc[0]
    moments = curve["mean"].to_numpy(), curve["sd"].to_numpy() ** 2
    return MeanField(*moments, sigma["shape"], sigma["scale"])


def assert_same_factors(fit, q, y, tau):
    found, w = mean_field_of(fit), fit.latent()
    assert_allclose(found.mean, q.mean, rtol=0, atol=1e-6)
    assert_allclose(found.variance**0.5, q.variance**0.5, rtol=0, atol=1e-6)
    assert_allclose([found.a, found.b], [q.a, q.b], rtol=1e-6)
    big_a, big_b = q.w(y, tau)
    assert_allclose(w["a"], big_a, rtol=1e-12)
    assert_allclose(w["b"], big_b, rtol=1e-6, atol=1e-6)


@unconverged
@pytest.mark.parametrize("tau", [0.1, 0.5, 0.85])
def test_each_sweep_of_vb_is_the_papers(tau):
    data = table()
    x, y = data.to_numpy().T
    q = mean_field_of(fit_paper(FIXED, data, tau, "vb", max_iterations=1))
    for _ in range(4):
        q = q.swept(x, y, tau)
    assert_same_factors(fit_paper(FIXED, data, tau, "vb", max_iterations=5), q, y, tau)


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.85])
def test_vb_ends_where_the_papers_updates_do_from_a_cold_start(tau):
    data = table()
    x, y = data.to_numpy().T
    q = MeanField(np.zeros(len(y)), np.ones(len(y)), 30.0, 10.0)
    for _ in range(300):
        q = q.swept(x, y, tau)
    fit = fit_paper(FIXED, data, tau, "vb", tolerance=0)
    assert_same_factors(fit, q, y, tau)

    new = np.array([-30, -3, -0.5, 0.3, 4.2, 4.7, 10.5, 11, 13])
    (mean, joint), found = q.f(x, y, tau, new), fit.predict({"x": new})
    sd = joint.diagonal() ** 0.5
    assert_allclose(found["mean"], mean, rtol=0, atol=1e-6)
    assert_allclose(found["sd"], sd, rtol=0, atol=1e-6)
    draws = fit.predict_draws({"x": new}, draws=20_000).to_numpy()[0, :, 0]
    assert_allclose(np.cov((draws / sd).T), joint / np.outer(sd, sd), atol=0.04)


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.85])
def test_collapsed_vb_is_stationary_by_quadrature(tau):
    """At the best Gaussian, μ = K·∂L/∂μ and Σ⁻¹ = K⁻¹ − 2 diag(∂L/∂v), for L = ⟨log p(y | f)⟩."""
    data = table()
    x, y = data.to_numpy().T
    q = mean_field_of(fit_paper(FIXED, data, tau, "collapsed_vb", tolerance=1e-12))
    z = np.linspace(-8, 8, 40_001)
    mass, sd = stats.norm.pdf(z) * (z[1] - z[0]), q.variance**0.5
    r = (y - q.mean)[:, None] - sd[:, None] * z
    loss = np.maximum(tau * r, (tau - 1) * r)
    assert_allclose([q.a, q.b], [A0 + len(y), B0 + (loss @ mass).sum()], rtol=1e-6)

    in_mean = -q.a / q.b * loss @ (mass * z) / sd
    precision = q.a / q.b * loss @ (mass * (z**2 - 1)) / sd**2
    k = covariance(x, x)
    joint = np.linalg.solve(np.eye(len(y)) + k * precision, k)
    assert_allclose(q.variance, joint.diagonal(), rtol=1e-4)
    assert_allclose(q.mean, joint @ (precision * q.mean + in_mean), atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("tau", "unit"), [(0.2, 1), (0.9, 50)])
def test_the_bound_matches_a_monte_carlo_estimate(method, tau, unit):
    data, rng, count = table(), np.random.default_rng(0), 20_000
    data["y"] *= unit
    fit = fit_paper(FIXED.replace("1.5", str(1.5 * unit)), data, tau, method)
    x, row = np.unique(data["x"], return_inverse=True)

    # The bound is over the intercept and the GP apart; their sum alone has the same divergence.
    posterior = fit._posterior
    frame, _ = posterior.design.read({"x": x})
    features = posterior.design.features(frame, len(x), training=True)
    weights = posterior.weights.own[0]
    root = unit * features.dot(weights.root)
    q_f = stats.multivariate_normal(unit * features.dot(weights.mean), root @ root.T)
    q = mean_field_of(fit)
    q_sigma = stats.invgamma(q.a, scale=q.b)
    f, sigma = q_f.rvs(count, rng), q_sigma.rvs((count, 1), rng)
    terms = stats.multivariate_normal(cov=unit**2 * covariance(x, x)).logpdf(f) - q_f.logpdf(f)
    terms += (stats.invgamma.logpdf(sigma, A0, scale=B0 * unit) - q_sigma.logpdf(sigma))[:, 0]

    r, c = data["y"].to_numpy() - f[:, row], tau * (1 - tau)
    if method == "vb":
        for residual, (a, b) in zip(r.T, fit.latent()[["a", "b"]].to_numpy(), strict=True):
            q_w = stats.geninvgauss(0.5, np.sqrt(a * b), scale=np.sqrt(b / a))
            w, s = q_w.rvs(count, rng), sigma[:, 0]
            terms += stats.norm.logpdf(residual, (1 - 2 * tau) / c * s * w, s * np.sqrt(2 / c * w))
            terms += stats.expon.logpdf(w) - q_w.logpdf(w)
    else:
        terms += log_likelihood(r, sigma, tau).sum(axis=1)
    error = terms.std() / count**0.5
    assert error < 0.05
    assert fit.bound()["bound"].iloc[-1] == pytest.approx(terms.mean(), abs=4 * error)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize(
    "formula", [FIXED, "y ~ gp(x)", "y ~ gp(x, kernel='rbf') + (1 | g)", "y ~ gp(x, z, basis=20)"]
)
def test_the_bound_rises_until_it_is_flat(formula, calibrate, method):
    rng = np.random.default_rng(2)
    data = table(150, tied=formula == FIXED).assign(z=rng.normal(size=150), g=np.arange(150) % 55)
    weights = rng.choice([1, 1, 1, 2], 150)
    model = bqr.Model(formula, data, [0.05, 0.6], calibrate=calibrate, weights=weights)
    fit = model.fit(method, progressbar=False)
    assert fit.converged
    # Collapsed VB stops before a step that would gain little, so a longer run shows that step.
    longer = fit if method == "vb" else model.fit(method, tolerance=1e-4, progressbar=False)
    for _, bound in longer.bound().groupby("tau")["bound"]:
        # A step that loses is never kept, so only a rise that dies away shows that the steps work.
        gains = np.diff(bound)
        assert gains.sum() > 0.05
        assert gains[-1] < (1e-6 if method == "vb" else 0.02)


@pytest.mark.parametrize("method", METHODS)
def test_learnt_hyperparameters_maximise_the_bound(method):
    data, log_sd = table(60), 0.8
    priors = {key: bqr.priors.LogNormal(2, log_sd) for key in ("amplitude", "lengthscale")}
    model = bqr.Model("y ~ gp(x, basis='exact')", data, 0.7, calibrate=False, priors=priors)
    learnt = model.fit(method, tolerance=1e-9, progressbar=False)

    def bound(logs):
        a, scale = np.exp(logs)
        formula = f"y ~ gp(x, amplitude={a}, lengthscale={scale}, basis='exact')"
        fixed = fit_paper(formula, data, 0.7, method, tolerance=1e-9).bound()["bound"].iloc[-1]
        return fixed - 0.5 * np.sum((logs - np.log(2)) ** 2) / log_sd**2

    best = np.log(learnt.hyperparameters["mean"].to_numpy())
    top = bound(best)
    assert learnt.bound()["bound"].iloc[-1] == pytest.approx(top, abs=1e-5)
    assert max(bound(best + step) for step in 0.02 * np.vstack([np.eye(2), -np.eye(2)])) < top


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.8])
def test_an_intercept_against_quadrature(tau):
    rng = np.random.default_rng(3)
    y, counts = rng.normal(size=300), rng.integers(1, 3, 300)
    repeated = np.repeat(y, counts)
    y = (y - np.median(repeated)) / repeated.std()
    n, f = counts.sum(), np.linspace(-3, 3, 6001)
    r = y[:, None] - f
    scale = B0 + counts @ np.maximum(tau * r, (tau - 1) * r)
    log_joint = stats.norm.logpdf(f, 0, 10) + n * np.log(tau * (1 - tau)) - (A0 + n) * np.log(scale)
    log_joint += special.gammaln(A0 + n) - special.gammaln(A0) + A0 * np.log(B0)
    evidence, mass = special.logsumexp(log_joint) + np.log(f[1] - f[0]), special.softmax(log_joint)
    mean = mass @ f
    sd = np.sqrt(mass @ (f - mean) ** 2)

    paper, collapsed = (fit_paper("y ~ 1", {"y": y}, tau, name, counts) for name in METHODS)
    narrow, close = mean_field_of(paper), mean_field_of(collapsed)
    assert close.mean[0] == pytest.approx(mean, abs=0.1 * sd)
    assert close.variance[0] ** 0.5 == pytest.approx(sd, rel=0.1)
    assert narrow.mean[0] == pytest.approx(mean, abs=0.5 * sd)
    assert narrow.variance[0] < close.variance[0]
    for q in (narrow, close):
        assert q.b / (q.a - 1) == pytest.approx(mass @ scale / (A0 + n - 1), rel=0.01)
    loose, tight = (fit.bound()["bound"].iloc[-1] for fit in (paper, collapsed))
    assert loose < tight < evidence < tight + 0.1


@pytest.mark.parametrize("calibrate", [False, True])
def test_collapsed_vb_stops_near_its_optimum(calibrate):
    data = bqr.datasets.load("mcycle")
    model = bqr.Model("accel ~ gp(times)", data, [0.05, 0.5, 0.9], calibrate=calibrate)
    quick, tight = model.fit().predict(), model.fit(tolerance=1e-7).predict()
    assert np.sqrt(np.mean(((quick["mean"] - tight["mean"]) / tight["sd"]) ** 2)) < 0.1
    assert (quick["sd"] / tight["sd"]).between(0.85, 1.15).all()


def test_collapsed_vb_warns_when_it_is_cut_short():
    with pytest.warns(bqr.ConvergenceWarning, match="max_iterations"):
        fit = fit_paper("y ~ gp(x)", table(100), 0.9, "collapsed_vb", max_iterations=1)
    assert not fit.converged


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", ["sites", "hyperparameters"])
def test_a_failed_line_search_is_not_convergence(monkeypatch, method, fault):
    model = bqr.Model("y ~ gp(x)", table(100), 0.9, calibrate=False)
    assert model.fit(method, max_iterations=200).converged
    if fault == "sites":
        towards = Sites.towards
        monkeypatch.setattr(Sites, "towards", lambda a, b, step: towards(a, b, -0.1 * step))
    else:
        monkeypatch.setattr(evidence, "_TRIES", 0)
    with pytest.warns(bqr.ConvergenceWarning):
        assert not model.fit(method, max_iterations=200).converged


@pytest.mark.parametrize("engine", [collapsed_vb, vb])
@pytest.mark.parametrize("kind", ["noisy", "tied", "line", "constant"])
def test_a_bound_that_is_flat_to_rounding_is_convergence(engine, kind):
    x, y = table(40, tied=False).to_numpy().T
    y = {"noisy": y, "tied": y.round(), "line": 2 * x, "constant": 0 * x + 3}[kind]
    with warnings.catch_warnings(action="ignore", category=bqr.BqrWarning):
        model = bqr.Model("y ~ gp(x)", {"x": x, "y": y}, 0.4, calibrate=False)
    (estimate,) = engine.fit(model._fitter.prepared.problems, lambda *_: None, tolerance=0)
    assert estimate.converged


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("truth", [lambda x: 2 * x, lambda x: 0 * x + 3, np.sin])
def test_the_papers_model_converges_on_noiseless_data(truth, method):
    x = table(40, tied=False)["x"]
    with warnings.catch_warnings(action="ignore", category=bqr.BqrWarning):
        fit = fit_paper("y ~ gp(x)", {"x": x, "y": truth(x)}, 0.3, method)
    assert fit.converged
    assert_allclose(fit.predict()["mean"], truth(x), atol=2e-3)


def test_the_promised_gain_is_the_divergence_of_a_short_step():
    rng, step = np.random.default_rng(0), 1e-3
    features = Features(rng.normal(size=(30, 2)), None, np.arange(30) % 4, np.ones((30, 1)), 4)
    sites, target = (
        features.sites(rng.exponential(size=30), rng.normal(size=30) / 3) for _ in "ab"
    )
    prior = PriorRoot(np.eye(2), np.ones((4, 1, 1)))
    here, there = sites, sites.towards(target, step)
    a, b = (np.eye(6) + each.precision.to_dense() for each in (here, there))
    gap = np.linalg.solve(b, there.shift) - np.linalg.solve(a, here.shift)
    ratio = np.linalg.solve(a, b)
    divergence = 0.5 * (np.trace(ratio) - 6 - np.linalg.slogdet(ratio)[1] + gap @ b @ gap)
    found = elbo.promised_gain(update(prior, sites).posterior, sites, target)
    assert found == pytest.approx(divergence / step**2, rel=3e-3)
