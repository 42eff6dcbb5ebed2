"""The PyMC models against SciPy and NumPy, and the PyMC engines against Gibbs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from pytensor.graph.replace import clone_replace
from scipy import integrate, stats

import bqr
from bqr._engines.pymc.coordinates import Coordinates, log_w_moments
from bqr._engines.pymc.density import Density

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
TAUS = [0.2, 0.7]
EVERY_TERM = "y ~ gp(x, basis=6) + h + (1 | g)"


@pytest.fixture
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def table(rows=130):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 30, rows), np.arange(rows) % 55
    y = 100 + 8 * np.sin(x / 5) + 2 * rng.normal(size=55)[g] + (1 + x / 15) * rng.normal(size=rows)
    counts = rng.choice([0.5, 1, 3], rows)
    return pd.DataFrame({"x": x, "g": g, "h": rng.choice(["a", "b"], rows), "y": y, "k": counts})


def exact_log_joint(problem, u, theta, sigma):
    """log p(y, u | θ, σ) + log p(θ), from SciPy's densities."""
    prior, tau, p = problem.prior, problem.tau, len(problem.prior.fixed)
    density = stats.laplace_asymmetric.logpdf(
        problem.y,
        np.sqrt(tau / (1 - tau)),
        problem.features.dot(problem.prior_mean + u),
        sigma * problem.row_scale / np.sqrt(tau * (1 - tau)),
    )
    covariance = stats.Covariance.from_cholesky(np.linalg.cholesky(prior.covariance(theta)))
    total = problem.counts @ density + stats.multivariate_normal(cov=covariance).logpdf(u[:p])
    if prior.pooled is not None:
        total += stats.norm.logpdf(u[p:], 0, np.exp(theta[prior.pooled])).sum()
    return total + prior.log_hyperprior(theta)


def all_coordinates(model, hold, latent=None):
    problems = model.fit(hyperparameters="hold" if hold else "learn")._record.problems
    guides = model.fit()._record.estimates
    return [Coordinates(p, guide, latent) for p, guide in zip(problems, guides, strict=True)]


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize(
    ("formula", "hold"), [(EVERY_TERM, False), (EVERY_TERM, True), ("y ~ gp(x, basis=5)", False)]
)
def test_the_density_is_exact(formula, hold, calibrate):
    model = bqr.Model(formula, table(), TAUS, calibrate=calibrate, weights="k")
    second = all_coordinates(model, hold)[1]
    density = Density(second)
    density.round_kinks(0.2, np.random.default_rng(0))
    points = np.random.default_rng(1).normal(size=(1, 4, second.size))
    decoded = second.decode(points)

    expected = []
    for i, point in enumerate(points[0]):
        # The map from ε to u is linear, so unit steps give its Jacobian.
        steps = point + np.eye(second.size)[second.epsilon]
        jacobian = second.decode(steps[None]).weights[0] - decoded.weights[0, i]
        sigma = decoded.sigma.value if calibrate else decoded.sigma[0, i]
        theta = decoded.theta if hold else decoded.theta[0, i]
        total = exact_log_joint(second.problem, decoded.weights[0, i], theta, sigma)
        if not calibrate:
            total += stats.invgamma.logpdf(sigma, 1e-6, scale=1e-6) + np.log(sigma)
        expected.append(total + np.linalg.slogdet(jacobian)[1])
    sampled = [density(point)[0] for point in points[0]]
    np.testing.assert_allclose(np.diff(sampled), np.diff(expected), atol=1e-4)
    np.testing.assert_allclose(
        np.diff(second.log_density(decoded)[0]), np.diff(expected), atol=1e-4
    )


@pytest.mark.parametrize("latent", [None, "moving", "fixed"])
@pytest.mark.parametrize(("calibrate", "hold"), [(False, False), (True, False), (False, True)])
def test_the_gradient_against_finite_differences(calibrate, hold, latent):
    model = bqr.Model(EVERY_TERM, table(), 0.2, calibrate=calibrate, weights="k")
    (coordinates,) = all_coordinates(model, hold, latent)
    density, steps = Density(coordinates), 1e-5 * np.eye(coordinates.size)
    point = np.random.default_rng(5).normal(size=coordinates.size)
    slopes = [(density(point + step)[0] - density(point - step)[0]) / 2e-5 for step in steps]
    np.testing.assert_allclose(density(point)[1], slopes, atol=1e-4)


def test_a_point_that_overflows_has_no_density():
    model = bqr.Model("y ~ gp(x, basis=5)", table(30), 0.5, calibrate=False)
    (coordinates,) = all_coordinates(model, False)
    assert Density(coordinates)(np.full(coordinates.size, 1e6))[0] == -np.inf


@pytest.mark.parametrize("latent", ["moving", "fixed"])
def test_the_density_with_w_is_the_mixture(latent):
    model = bqr.Model("y ~ x", table(30), 0.2, calibrate=False, weights="k")
    (plain,), (mixed,) = all_coordinates(model, False), all_coordinates(model, False, latent)
    point = np.random.default_rng(2).normal(size=mixed.size)
    decoded, problem, c = mixed.decode(point[None, None]), mixed.problem, 0.2 * 0.8
    w = mixed.decode_w(point[None, None], decoded)[0, 0]
    r = (problem.y - problem.features.dot(decoded.weights[0, 0])) * problem.counts
    r /= decoded.sigma[0, 0]
    a, b = 1 / (2 * c), c / 2 * r**2
    conditional = stats.geninvgauss.logpdf(w, 0.5, np.sqrt(a * b), scale=np.sqrt(b / a))
    spread = log_w_moments(0.2, r**2 if latent == "moving" else mixed.guide_gaps())[1]

    joint, marginal = Density(mixed)(point)[0], Density(plain)(point[: plain.size])[0]
    assert joint - marginal == pytest.approx((conditional + np.log(w * spread)).sum())


def evaluate(model, names, point):
    outputs = model.replace_rvs_by_values([model[name] for name in names])
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")(point)


@pytest.mark.parametrize("calibrate", [False, True])
def test_to_pymc_has_the_density_that_the_engines_use(uncompiled, calibrate):
    data = table()
    model = bqr.Model(EVERY_TERM, data, TAUS, calibrate=calibrate, weights="k")
    record, written = model.fit()._record, model.to_pymc(latent=False)
    logp, rng, gaps = written.compile_logp(), np.random.default_rng(3), []
    names = [rv.name for rv in written.free_RVs if rv.name not in ("z", "z_pilot", "sigma")]
    free = [h for h in record.hyperparameters if h.free]
    start = written.initial_point()
    for _ in range(3):
        point = {name: v + 0.05 * rng.normal(size=v.shape) for name, v in start.items()}
        expected = stats.norm.logpdf(point["z_pilot"]).sum() if calibrate else 0
        for k, problem in enumerate(record.problems):
            theta, z = problem.prior.start.copy(), point["z"][k]
            units = [h.unit for h in problem.prior.hyperparameters if h.free]
            theta[problem.prior.free] = [point[f"{n}_log__"][k] for n in names] - np.log(units)
            lower, sd = problem.prior.root(theta)
            u = np.concatenate([lower @ z[: len(lower)], sd * z[len(lower) :]])
            expected += np.log(lower.diagonal()).sum() + (len(z) - len(lower)) * np.log(sd)
            if calibrate:
                sigma = problem.sigma.value
            else:
                sigma = np.exp(point["sigma_log__"][k]) / record.rows.scale
                expected += stats.invgamma.logpdf(sigma, 1e-6, scale=1e-6) + np.log(sigma)
            expected += exact_log_joint(problem, u, theta, sigma)
        gaps.append(logp(point) - expected)
    assert len(names) == len(free)
    assert np.ptp(gaps) < 1e-3


def test_the_mixture_integrates_to_the_asymmetric_laplace(uncompiled):
    data = table(6)
    written = bqr.Model("y ~ 1", data, TAUS, calibrate=False).to_pymc()
    point = written.initial_point()
    f, sigma = evaluate(written, ["f", "sigma"], point)
    logp = written.compile_logp([written["w"], written["y"]], sum=False)

    def joint(log_w):
        return np.exp(sum(logp(point | {"w_log__": np.full(f.shape, log_w)})))

    grid = np.linspace(-40, 5, 700)
    marginal = integrate.trapezoid(list(map(joint, grid)), grid, axis=0)
    tau = np.array(TAUS)[:, None]
    kappa, scale = np.sqrt(tau / (1 - tau)), sigma[:, None] / np.sqrt(tau * (1 - tau))
    np.testing.assert_allclose(
        marginal, stats.laplace_asymmetric.pdf(data.y.to_numpy(), kappa, f, scale), rtol=1e-6
    )
    assert written.named_vars_to_dims["w"] == written.named_vars_to_dims["f"] == ("tau", "obs")


def test_the_calibrated_f_carries_the_pilots_uncertainty(uncompiled):
    model = bqr.Model(EVERY_TERM, table(), TAUS, noncrossing=False)
    fit, written = model.fit(), model.to_pymc(latent=False)
    starts = written.rvs_to_initial_values.items()
    given = {rv: rv.type.filter_variable(value) for rv, value in starts if value is not None}
    draws = pm.draw(clone_replace(written["f"], given), 2000, random_seed=4)
    own = replace(fit._posterior.weights, inherited=None)
    without = bqr.Fit(replace(fit._posterior, weights=own), fit._record).predict()
    whole = fit.predict()
    variance = draws.var(axis=0).ravel()
    np.testing.assert_allclose(variance, whole.sd**2 - without.sd**2, rtol=0.15)
    assert (np.abs(draws.mean(axis=0).ravel() - whole["mean"]) < 0.1 * whole.sd).all()


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (bqr.priors.LogNormal(3, 0.5), stats.lognorm(0.5, scale=3)),
        (bqr.priors.InverseGamma(4, 9), stats.invgamma(4, scale=9)),
        (bqr.priors.Gamma(4, 2), stats.gamma(4, scale=2)),
        (bqr.priors.HalfNormal(5), stats.halfnorm(scale=5)),
    ],
)
def test_priors_reach_pymc_in_the_users_units(uncompiled, prior, oracle):
    priors = dict.fromkeys(["sigma", "amplitude", "lengthscale"], prior)
    written = bqr.Model("y ~ gp(x)", table(30), calibrate=False, priors=priors).to_pymc()
    for name in ["sigma", "gp_x_amplitude", "gp_x_lengthscale"]:
        assert pm.logp(written[name], [2.5]).eval()[0] == pytest.approx(oracle.logpdf(2.5))
    drawn = pm.sample_prior_predictive(5, model=written, random_seed=0)
    assert np.isfinite(drawn["prior_predictive"]["y"]).all()


def test_users_can_extend_and_sample_it(uncompiled):
    model = bqr.Model("y ~ gp(x, basis=4)", table(20), TAUS, calibrate=False)
    with model.to_pymc() as written:
        pm.Deterministic("spread", written["f"][1] - written["f"][0], dims="obs")
        step = pm.NUTS(max_treedepth=2, early_max_treedepth=2)
        quiet = {"progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(5, tune=15, chains=1, step=step, random_seed=0, **quiet)
    f = trace["posterior"]["f"]
    np.testing.assert_allclose(trace["posterior"]["spread"], f.sel(tau=0.7) - f.sel(tau=0.2))
    # It starts at the default fit, so even a few draws are near it.
    fitted = model.fit().predict()
    assert (np.abs(f.mean(["chain", "draw"]).values.ravel() - fitted["mean"]) < 6 * fitted.sd).all()


@pytest.fixture(scope="module")
def small():
    model = bqr.Model("y ~ x + h", table(60), TAUS, calibrate=False, weights="k")
    return model, model.fit("gibbs", random_seed=0, progressbar=False)


@pytest.mark.parametrize("latent", [False, True])
def test_nuts_agrees_with_gibbs(small, latent):
    model, gibbs = small
    nuts = model.fit("nuts", latent=latent, random_seed=1, progressbar=False, maxdepth=8)
    row = bqr.compare_posteriors([gibbs, nuts]).loc["nuts"]
    assert nuts.converged
    assert (row["shift"] < 4 * row["shift_mcse"]).all()
    assert (np.abs(row["sd_ratio"] - 1) < 4 * row["sd_ratio_mcse"]).all()
    if latent:
        w = [fit.idata["posterior"]["w"].mean(["chain", "draw"]) for fit in (nuts, gibbs)]
        np.testing.assert_allclose(*w, rtol=0.15)
    assert nuts.idata["sample_stats"]["diverging"].dims == ("chain", "draw", "tau")


def test_advi_is_close_to_gibbs(small):
    model, gibbs = small
    advi = model.fit("advi", random_seed=1, progressbar=False)
    row = bqr.compare_posteriors([gibbs, advi]).loc["advi"]
    assert advi.converged
    assert (row["shift"] < 0.2).all() and row["sd_ratio"].between(0.85, 1.15).all()
    assert np.isfinite(row["k_hat"]).all()


def test_a_short_advi_run_says_so_and_repeats(small):
    fits = []
    for _ in range(2):
        with pytest.warns(bqr.ConvergenceWarning, match="max_iterations"):
            fits.append(
                small[0].fit("advi", max_iterations=20, full_rank=True, latent=True, random_seed=1)
            )
    assert not fits[0].converged and "w" in fits[0].idata["posterior"]
    pd.testing.assert_frame_equal(fits[0].predict(), fits[1].predict())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("nuts", {"target_acept": 0.9}, "target_acept"),
        ("nuts", {"maxdepth": "deep"}, "maxdepth"),
        ("nuts", {"seed": 1}, "seed"),
        ("nuts", {"target_accept": 90}, "between 0 and 1"),
        ("nuts", {"tune": 0}, "at least 1"),
        ("nuts", {"latent": "yes"}, "True or False"),
        ("nuts", {"latent": True, "draws": 100_000}, "limit"),
        ("advi", {"chains": 2}, "Unknown option"),
        ("advi", {"learning_rate": -1.0}, "positive"),
    ],
)
def test_bad_options_are_refused(small, method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small[0].fit(method, **options)
