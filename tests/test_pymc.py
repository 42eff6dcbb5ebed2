"""The PyMC graphs against SciPy and NumPy, as users meet them, and the engines against Gibbs.

PyMC's functions run in Python here, since compiling each would take many seconds.
"""

import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.fgraph import clone_model
from pytensor.graph import rewrite_graph
from scipy import integrate, linalg, special, stats

import bqr
from bqr._arviz import container
from bqr._engines.pymc import quantiles
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.distribution import distribution_graph
from bqr._engines.pymc.graph import unravel
from bqr._engines.pymc.prior import covariance
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.scores import scores_at
from bqr._maths.precision import unstack
from bqr._terms.hyperpriors import main_hyperpriors
from bqr._terms.kernels import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
TAUS = [0.2, 0.7]
EVERY_TERM = "y ~ gp(x, basis=6) + h + (1 | g)"
CENSORED = "between(low, high) ~ gp(x, basis=5)"
KRIGED = 0.01
"""A fit predicts the row at the edge of a basis with the noise of its jitter."""
QUIET = {"progressbar": False, "random_seed": 1}


@pytest.fixture(autouse=True)
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def table(rows=130):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 30, rows), np.arange(rows) % 55
    y = 100 + 8 * np.sin(x / 5) + 2 * rng.normal(size=55)[g] + (1 + x / 15) * rng.normal(size=rows)
    columns = {"x": x, "g": g, "h": rng.choice(["a", "b"], rows), "y": y}
    kind = np.arange(rows) % 9
    low = np.select([kind == 0, kind < 3], [-np.inf, y - 1], y)
    high = np.select([kind == 1, kind < 3], [np.inf, y + 2], y)
    return pd.DataFrame(columns | {"k": rng.choice([0.5, 1, 3], rows), "low": low, "high": high})


def run(model, tensors, point):
    """Evaluate tensors of the value variables."""
    return function(model, tensors)(*(point[value.name] for value in model.value_vars))


def function(model, tensors):
    return pytensor.function(model.value_vars, tensors, on_unused_input="ignore")


def density_of(model):
    """Return the log density and its gradient, after the rewriting that samplers do first."""
    logp = rewrite_graph(model.logp(), include=["canonicalize", "stabilize"])
    both = function(model, [logp, *pt.grad(logp, model.value_vars)])
    return lambda x: np.concatenate(both(*parts_of(model, x)), axis=None)


def parts_of(model, x):
    return [part[0, 0] for part in unravel(x[None, None], model.value_vars)]


def near_start(model, rng, sd=1.0):
    return {value.name: sd * rng.normal(size=value.type.shape) for value in model.value_vars}


def values_at(model, names, point):
    found = run(model, model.replace_rvs_by_values([model[name] for name in names]), point)
    return dict(zip(names, found, strict=True))


def laplace(tau, f, sigma):
    return stats.laplace_asymmetric(np.sqrt(tau / (1 - tau)), f, sigma / np.sqrt(tau * (1 - tau)))


def log_likelihood(rows, u, sigma):
    curve = rows.features.dot(rows.prior_mean + u)
    terms = laplace(rows.tau, curve, sigma * rows.row_scale).logpdf(rows.y)
    if some := rows.censored:
        law = laplace(rows.tau, curve[some.rows], sigma * some.row_scale)
        with np.errstate(over="ignore"):
            terms[some.rows] = np.log(law.cdf(some.high) - law.cdf(some.low))
    return rows.counts @ terms


def prior_factor(prior, theta):
    dense, blocks = prior.covariance(theta)
    return np.linalg.cholesky(linalg.block_diag(dense, unstack(blocks)))


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("formula", [EVERY_TERM, CENSORED])
def test_the_graph_has_the_stated_density(formula, calibrate):
    model = bqr.Model(formula, table(), TAUS, calibrate=calibrate, weights="k")
    record, written = model.fit()._record, model.to_pymc(latent=False)
    logp, rng, gaps = written.logp(jacobian=False), np.random.default_rng(3), []
    names = [rv.name for rv in written.free_RVs]
    for _ in range(3):
        point = near_start(written, rng)
        at = values_at(written, names, point)
        expected = sum(stats.norm.logpdf(at[n]).sum() for n in names if n.startswith("z"))
        learnt = np.array([at[n] for n in names if n not in ("z", "z_pilot", "sigma")])
        for k, problem in enumerate(record.problems.whole):
            prior, z = problem.prior, at["z"][k]
            theta, units = prior.start.copy(), [h.unit for h in prior.hyperparameters if h.free]
            theta[prior.free] = np.log(learnt[:, k] / units)
            u = prior_factor(prior, theta) @ z
            sigma = problem.sigma.value if calibrate else at["sigma"][k] / record.rows.scale
            expected += 0 if calibrate else stats.invgamma.logpdf(sigma, 1e-6, scale=1e-6)
            expected += prior.log_hyperprior(theta) - theta[prior.free].sum()
            expected += log_likelihood(problem.rows, u, sigma)
        gaps.append(run(written, [logp], point)[0] - expected)
    assert np.ptp(gaps) < 1e-3


@pytest.mark.parametrize(
    "terms",
    [
        *(f"gp(x, k, basis=6, kernel='{kernel}')" for kernel in KERNELS),
        "gp(x, by=h, basis=5) + (1 | few)",
        "x + (x + k + I(x * k) | few)",
        "gp(x, basis=5) + (gp(x, basis=4) | few)",
        "x + (x | g)",
    ],
)
def test_the_covariance_is_the_priors(terms):
    design = bqr.Model(f"y ~ {terms}", table().eval("few = g % 3"))._design
    prior, rng = design.prior(main_hyperpriors(1.0, {}, True)), np.random.default_rng(0)
    thetas = rng.normal(size=(2, len(prior.start)))
    found = covariance([prior, prior], list(map(pt.constant, thetas.T)), Arrays())
    for part, own in zip(found, zip(*map(prior.covariance, thetas), strict=True), strict=True):
        values = np.empty((2, 0, 0, 0)) if part is None else part.eval()
        np.testing.assert_allclose(values, own, rtol=1e-11, atol=1e-13)


def jacobian_is_exact(graph):
    """Check the transforms' log Jacobian by finite differences."""
    model, density = graph.model, density_of(graph.model)
    x = 0.5 * np.random.default_rng(5).normal(size=graph.size)
    values = function(model, model.replace_rvs_by_values(model.free_RVs))

    def free(x):
        return np.concatenate(values(*parts_of(model, x)), axis=None)

    jacobian = [(free(x + step) - free(x - step)) / 2e-5 for step in 1e-5 * np.eye(len(x))]
    stated = function(model, model.logp() - model.logp(jacobian=False))(*parts_of(model, x))
    assert stated == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-2)
    assert np.isfinite(density(x)).all()

    # Samplers see the default fit at zero, and the transforms are undone there.
    start = model.initial_point()
    np.testing.assert_allclose(np.concatenate(list(start.values()), axis=None), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "latent"), [("y ~ gp(x, basis=6) + (x | g)", False), (CENSORED, True)]
)
def test_the_transforms_of_the_quantiles(formula, latent):
    prepared = bqr.Model(formula, table(), 0.2, calibrate=False, weights="k")._fitter.prepared
    jacobian_is_exact(quantiles.in_turn(prepared.problems.whole, prepared.guides, latent))


@pytest.mark.parametrize(
    "formula", ["y ~ gp(x, basis=6) + (1 | g)", "between(low, high) ~ x + (1 | few)"]
)
def test_the_transforms_of_the_distribution(formula):
    first = bqr.Model(formula, table().eval("few = g % 6"))._fitter.prepared.first
    jacobian_is_exact(distribution_graph(first.best))


def test_the_transform_of_z_is_undone_and_centres_it_on_the_default_fit():
    model = bqr.Model(EVERY_TERM, table(), TAUS, calibrate=False)
    written, guides = model.to_pymc(latent=False), model._fitter.prepared.guides
    start = written.initial_point()
    np.testing.assert_allclose(np.concatenate(list(start.values()), axis=None), 0, atol=1e-6)
    rows, features = model._fitter.response, model._fitter.prepared.problems.whole[0].rows.features
    expected = [rows.centre + rows.scale * features.dot(guide.weights.mean) for guide in guides]
    np.testing.assert_allclose(values_at(written, ["f"], start)["f"], expected, atol=1e-4)


def test_the_engines_graph_is_that_of_each_quantile_in_turn():
    prepared = bqr.Model(CENSORED, table(40), TAUS, calibrate=False)._fitter.prepared
    problems, labels = prepared.problems.whole, prepared.hyperparameters()
    graph = quantiles.in_turn(problems, prepared.guides, False)
    density, x = density_of(graph.model), np.random.default_rng(0).normal(size=graph.size)
    for k, (problem, guide) in enumerate(zip(problems, prepared.guides, strict=True)):
        alone = quantiles.QuantileModel([problem], [guide], labels, Arrays()).graph(False)
        graph.show(k)
        np.testing.assert_allclose(density(x), density_of(alone.model)(x), rtol=1e-6)
    x[:2] = 1e6
    with np.errstate(all="ignore"):
        assert not np.isfinite(density(x)[0])


@pytest.mark.parametrize(
    ("formula", "options"),
    [(EVERY_TERM, {"weights": "k"}), (CENSORED, {}), ("y ~ gp(x, basis=5)", {"cluster": "g"})],
)
def test_the_distribution_has_the_likelihood_that_the_default_fit_climbs(formula, options):
    model = bqr.Model(formula, table().round({"y": 0}), **options)
    best, scale = model._fitter.prepared.first.best, model._fitter.response.scale
    stage, prior, rng = best.model, best.fitted.prior, np.random.default_rng(0)
    (features, ends, counts, _), graph = best.likelihood.sample, distribution_graph(best)
    written, is_exact = graph.model, ends[0] == ends[1]
    point = near_start(written, rng, 0.5)
    at = values_at(written, [rv.name for rv in written.free_RVs], point)
    tensors = written.replace_rvs_by_values(list(graph.outputs.values()))
    weights, theta, found = run(written, [*tensors, *written.logp(written["y"], sum=False)], point)

    sds = np.ones(prior.size)
    for place, _, _ in prior.student:
        sds[prior.positions(place)] = np.sqrt(at["group_inflation"])
    np.testing.assert_allclose(weights, sds * (prior_factor(prior, theta) @ at["z"]), atol=1e-6)
    curves = np.array([features.dot(own[:, 0]) for own in stage.lifted(weights[:, None])])
    expected, noise = np.empty(len(counts)), Noise(weights[stage.gamma])
    for rows, own in ((is_exact, ends[:1]), (~is_exact, ends)):
        expected[rows] = scores_at(noise, own[:, rows], curves[:, None, rows]).log_likelihood[0]
    expected -= is_exact * np.log(scale)
    np.testing.assert_allclose(found, best.power * counts * expected, rtol=1e-6)
    assert best.power != 1 or "cluster" not in options


def limited(kind):
    """Return a model of counts, of a logarithm, or of amounts of which many are zero."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=150)
    amounts = np.exp(1 + x + 0.4 * rng.normal(size=150))
    y = {"count": rng.poisson(amounts), "log": amounts, "zeros": amounts * (rng.random(150) < x)}
    link = "log" if kind == "log" else "identity"
    return bqr.Model("y ~ x", {"x": x, "y": y[kind]}, TAUS, link=link, noncrossing=False)


@pytest.mark.parametrize(
    ("kind", "part"),
    [("count", "distribution"), ("log", "distribution"), ("zeros", "lower mass")],
)
def test_stage_1_of_a_limited_response_peaks_at_the_default_fit(kind, part):
    written = limited(kind).to_pymc(part=part)
    size = sum(np.prod(value.type.shape, dtype=int) for value in written.value_vars)
    found = density_of(written)(np.zeros(size))
    # Samplers see nearly standard normals, so a slope is about the distance from the peak in sds.
    assert np.isfinite(found[0]) and np.abs(found[1:]).max() < 1.5


@pytest.mark.parametrize(("formula", "weights"), [("y ~ 1", None), ("between(low, high) ~ 1", "k")])
def test_the_mixture_integrates_to_the_asymmetric_laplace(formula, weights):
    model = bqr.Model(formula, table(9), TAUS, calibrate=False, weights=weights)
    mixed, plain = model.to_pymc(), model.to_pymc(latent=False)
    point = near_start(mixed, np.random.default_rng(0))
    example = {value: point[value.name] for value in mixed.value_vars}
    joint = function(mixed, mixed.logp([mixed["w"], mixed["y"]], sum=False))
    grid, w = np.linspace(-25, 8, 300), mixed.rvs_to_values[mixed["w"]]
    densities = [np.exp(sum(joint(*(example | {w: np.full((2, 9), v)}).values()))) for v in grid]
    expected = np.exp(run(plain, plain.logp([plain["y"]], sum=False), point)[0])
    np.testing.assert_allclose(integrate.trapezoid(densities, grid, axis=0), expected, rtol=1e-4)
    assert mixed.named_vars_to_dims["w"] == mixed.named_vars_to_dims["f"] == ("tau", "obs")


def default_trace(model, draws=1000):
    """Draw the graph's variables from the default fit, as a user's sampler might."""
    written, rng = model.to_pymc(latent=False), np.random.default_rng(0)
    posterior = model.fit(random_seed=0).idata["posterior"].isel(draw=slice(draws))
    variables = {name: posterior[name] for name in posterior.data_vars if name != "f"}
    if model.calibrate:
        normals = rng.normal(size=(1, draws, *written["z_pilot"].type.shape))
        variables["z_pilot"] = xr.DataArray(normals, dims=("chain", "draw", "pilot_weight"))
    return written, container({"posterior": xr.Dataset(variables)})


@pytest.mark.parametrize("calibrate", [False, True])
def test_the_graph_joins_the_stages_as_the_default_fit_does(calibrate):
    model = bqr.Model(EVERY_TERM, table(), TAUS, calibrate=calibrate, noncrossing=False)
    written, trace = default_trace(model)
    fit, default = model.from_trace(trace), model.fit()
    row = bqr.compare_posteriors([default, fit]).xs("f", level="quantity").loc["advi"]
    assert (row["shift"] < 0.06).all() and row["sd_ratio"].between(0.96, 1.04).all()
    first = {rv: trace["posterior"][rv.name].values[0, 7] for rv in written.free_RVs}
    f = pytensor.function(list(first), written["f"], on_unused_input="ignore")(*first.values())
    np.testing.assert_allclose(fit.predict_draws()[0, 7], f, atol=KRIGED)


@pytest.mark.parametrize("kind", ["count", "log", "zeros"])
def test_a_trace_of_a_limited_response_gives_the_default_fit(kind):
    model, new = limited(kind), {"x": [0.6, 0.9]}
    found, expected = (
        model.from_trace(default_trace(model)[1]).predict(new),
        model.fit().predict(new),
    )
    np.testing.assert_array_less(np.abs(found["mean"] - expected["mean"]), 0.2 * expected.sd + 1e-9)
    np.testing.assert_allclose(found.sd, expected.sd, rtol=0.25, atol=0.05)


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        (bqr.priors.LogNormal(3, 0.5), stats.lognorm(0.5, scale=3)),
        (bqr.priors.InverseGamma(4, 9), stats.invgamma(4, scale=9)),
        (bqr.priors.Gamma(4, 2), stats.gamma(4, scale=2)),
        (bqr.priors.HalfNormal(5), stats.halfnorm(scale=5)),
    ],
)
def test_priors_reach_pymc_in_the_users_units(prior, oracle):
    priors = dict.fromkeys(["sigma", "amplitude", "lengthscale"], prior)
    written = bqr.Model("y ~ gp(x, basis=4)", table(30), calibrate=False, priors=priors).to_pymc()
    for name in ["sigma", "gp_x_amplitude", "gp_x_lengthscale"]:
        assert pm.logp(written[name], [2.5]).eval()[0] == pytest.approx(oracle.logpdf(2.5))
    drawn = pm.sample_prior_predictive(100, model=written, random_seed=0)
    assert np.isfinite(drawn["prior_predictive"]["y"]).all()
    assert stats.kstest(drawn["prior"]["sigma"].values.ravel(), oracle.cdf).pvalue > 1e-3
    assert float(drawn["prior"]["w"].mean()) == pytest.approx(1, abs=0.1)


@pytest.fixture(scope="module")
def sampled():
    model = bqr.Model("y ~ gp(x, basis=4)", table(20), TAUS, calibrate=False, noncrossing=False)
    flags = pytensor.config.change_flags(mode="FAST_COMPILE")
    with flags, clone_model(model.to_pymc()) as written:
        pm.Deterministic("spread", written["f"][1] - written["f"][0], dims="obs")
        step = pm.NUTS(max_treedepth=2, early_max_treedepth=2)
        trace = pm.sample(
            8, tune=15, chains=1, step=step, compute_convergence_checks=False, **QUIET
        )
    return model, written, trace


def test_users_can_clone_extend_and_sample_it_and_come_back(sampled):
    model, _, trace = sampled
    with pytest.warns(bqr.ConvergenceWarning, match="ESS"):
        fit = model.from_trace(trace)
    f = trace["posterior"]["f"]
    np.testing.assert_allclose(fit.predict_draws(), f, atol=KRIGED)
    for name in ["w", "sigma", "gp_x_amplitude", "gp_x_lengthscale"]:
        np.testing.assert_allclose(fit.idata["posterior"][name], trace["posterior"][name])
    assert fit.method == "nuts"
    # It starts at the default fit, so even a few draws are near it.
    fitted = model.fit().predict()
    assert (np.abs(f.mean(["chain", "draw"]).values.ravel() - fitted["mean"]) < 4 * fitted.sd).all()


def test_pymcs_tools_take_it(sampled):
    model, _, trace = sampled
    plain, posterior = model.to_pymc(latent=False), trace["posterior"]
    found = pm.compute_log_likelihood(
        trace, model=plain, progressbar=False, extend_inferencedata=False
    )
    law = laplace(0.7, posterior["f"].sel(tau=0.7), posterior["sigma"].values[..., 1:])
    np.testing.assert_allclose(found["y"].sel(tau=0.7), law.logpdf(table(20).y.to_numpy()))
    for edit in (pm.do, pm.observe):
        edited = edit(plain, {"sigma": np.array([1.0, 2.0])})
        assert "sigma" not in [rv.name for rv in edited.free_RVs]
        assert np.isfinite(edited.compile_logp()(edited.initial_point()))


def test_prediction_at_new_rows_inside_pymc(sampled):
    model, _, trace = sampled
    new = {"x": [12.0, 200.0]}
    found = pm.sample_posterior_predictive(
        trace, model.to_pymc(new=new), var_names=["f_new"], predictions=True, **QUIET
    )["predictions"]["f_new"]
    expected = model.from_trace(trace).predict_draws(new)
    np.testing.assert_allclose(
        found[..., 0], expected[..., 0], atol=0.02 * float(expected[..., 0].std())
    )
    assert found[..., 1].std() > 1.5 * found[..., 0].std()


@pytest.mark.parametrize("calibrate", [False, True])
def test_a_fits_idata_is_a_trace_of_the_graph(calibrate):
    data = table(40)
    model = bqr.Model("y ~ gp(x, basis=5)", data, calibrate=calibrate)
    idata = model.fit(random_seed=0).idata.isel(draw=slice(100))
    y = pm.sample_posterior_predictive(idata, model.to_pymc(), **QUIET)["posterior_predictive"]["y"]
    assert (
        np.abs(y.median(["chain", "draw"]) - idata["posterior"]["f"].mean(["chain", "draw"])).max()
        < 2.5
    )
    assert y.std(["chain", "draw"]).mean() < data.y.std()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": table(20).assign(y=lambda t: t.y[::-1].values)}, "another model"),
        ({"data": table(20).assign(x=lambda t: t.x**1.1)}, "another model"),
        ({"quantiles": [0.2, 0.8]}, "another model"),
        ({"calibrate": True}, "no draws of"),
        ({"priors": {"sigma": bqr.priors.InverseGamma(3, 3)}}, "priors"),
    ],
)
def test_a_trace_of_another_model_is_refused(sampled, change, message):
    same = {"data": table(20), "quantiles": TAUS, "calibrate": False}
    with pytest.raises(ValueError, match=message):
        bqr.Model("y ~ gp(x, basis=4)", **same | change).from_trace(sampled[2])


def test_mistakes_are_named(sampled):
    model = sampled[0]
    with pytest.raises(TypeError, match="posterior"):
        model.from_trace(model.fit())
    with pytest.raises(ValueError, match="distribution"):
        model.to_pymc(part="distributon")
    with pytest.raises(ValueError, match="calibrate=False"):
        model.to_pymc(part="distribution")
    with pytest.raises(ValueError, match="no w"):
        bqr.Model("y ~ x", table(20)).to_pymc(part="distribution", latent=True)
    with pytest.raises(ValueError, match="missing"):
        model.to_pymc(new={"x": [np.nan]})


def test_a_fit_from_an_earlier_file_is_refused_as_a_trace():
    fit = bqr.load(Path(__file__).parent / "fixtures/version2/default.nc")
    with pytest.warns(bqr.BqrWarning, match="fit the model again"):
        idata = fit.idata
    rows = fit._record.rows.table
    model = bqr.Model(fit.formula, rows, fit.quantiles, calibrate=fit.calibrate)
    with pytest.raises(ValueError, match="Pass a trace of this model's own"):
        model.from_trace(idata)
    with pytest.raises((TypeError, ValueError, IndexError, AssertionError)):
        pm.sample_posterior_predictive(idata, model.to_pymc(latent=False), **QUIET)


def test_the_distribution_draws_y_from_its_law():
    data = table(60)
    written = bqr.Model("y ~ x", data).to_pymc(part="distribution")
    at = values_at(written, ["g", "s", "k", "gamma"], near_start(written, np.random.default_rng(0)))
    at["k"] = np.linspace(-1, 1, 60)
    y = pm.draw(pm.do(written, at)["y"], 50, random_seed=0)
    levels = special.expit(Noise(at["gamma"]).logits((y - at["g"]) / at["s"], at["k"]))
    for side in np.split(levels, 2, axis=1):
        assert stats.kstest(side.ravel(), "uniform").pvalue > 1e-3
    drawn = pm.sample_prior_predictive(5, model=clone_model(written), random_seed=0)
    assert drawn["prior_predictive"]["y"].shape == (1, 5, 60)


@pytest.mark.parametrize("latent", [False, True])
def test_the_building_blocks_make_the_papers_model(latent):
    data, priors = table(30), {"sigma": bqr.priors.HalfNormal(5)}
    formula = "y ~ gp(x, basis=5) + h"
    written = bqr.Model(formula, data, 0.3, calibrate=False, priors=priors).to_pymc(latent=latent)
    with pm.Model(coords={"row": data.index}) as own:
        f = bqr.pymc.curve("f", formula, data, quantile=0.3, dims="row")
        sigma = pm.HalfNormal("sigma", np.float64(5))
        bqr.pymc.asymmetric_laplace("y", f, sigma, 0.3, data.y, latent=latent, dims="row")
    point = near_start(written, np.random.default_rng(0))
    sigma = values_at(written, ["sigma"], point)["sigma"]
    same = {f"f::{name}": value[0] for name, value in point.items()}
    same |= {
        "sigma_log__": np.log(sigma[0]),
        "y_w_standardised__": point.get("w_standardised__", [0])[0],
    }
    found, expected = (
        run(m, [m.logp(jacobian=False)], p)[0] for m, p in [(own, same), (written, point)]
    )
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_curve_with_no_response_has_the_kernels_prior():
    x = np.linspace(0, 10, 21)
    with pm.Model():
        curve = bqr.pymc.curve("c", "~ gp(x, lengthscale=2, amplitude=0.7, kernel='rbf')", {"x": x})
        with pytest.raises(ValueError, match="between 0 and 1"):
            bqr.pymc.asymmetric_laplace("y", curve, 1.0, 90, x)
        with pytest.raises(ValueError, match="line up"):
            bqr.pymc.curve("d", "~ x", {"x": [*x, np.nan]})
    gaps = pm.draw(curve[8] - curve[4], 1500, random_seed=0)
    assert gaps.var() == pytest.approx(2 * 0.7**2 * (1 - np.exp(-0.5)), rel=0.12)
    assert isinstance(curve, pt.TensorVariable)


@pytest.fixture(scope="module")
def small():
    model = bqr.Model("y ~ x + h", table(40), TAUS, calibrate=False, weights="k")
    return model, model.fit("gibbs", random_seed=0, progressbar=False)


def test_nuts_with_w_agrees_with_gibbs(small):
    model, gibbs = small
    # At the default step size, some seeds diverge too often on these 40 rows, and say so.
    nuts = model.fit("nuts", latent=True, target_accept=0.98, **QUIET)
    row = bqr.compare_posteriors([gibbs, nuts]).loc["nuts"]
    assert nuts.converged
    assert (row["shift"] < 4 * row["shift_mcse"]).all()
    assert (np.abs(row["sd_ratio"] - 1) < 4 * row["sd_ratio_mcse"]).all()
    w = [fit.idata["posterior"]["w"].mean(["chain", "draw"]) for fit in (nuts, gibbs)]
    np.testing.assert_allclose(*w, rtol=0.3)
    assert nuts.idata["sample_stats"]["diverging"].dims == ("chain", "draw", "tau")
    assert np.min(az.bfmi(nuts.idata["sample_stats"]["energy"].sel(tau=0.2).values)) > 0.3


def test_pymcs_own_nuts_agrees_with_gibbs(small):
    model, gibbs = small
    nuts = model.fit("nuts", nuts_sampler="pymc", chains=1, draws=1000, **QUIET)
    row = bqr.compare_posteriors([gibbs, nuts]).loc["nuts"]
    assert (row["shift"] < 4 * row["shift_mcse"]).all()
    assert (np.abs(row["sd_ratio"] - 1) < 4 * row["sd_ratio_mcse"]).all()


def test_nuts_samples_both_stages_and_says_when_the_first_has_not_mixed():
    rng = np.random.default_rng(0)
    model = bqr.Model("y ~ 1", {"y": rng.normal(size=100)}, 0.3)
    with pytest.warns(bqr.ConvergenceWarning, match="chains for the distribution of y"):
        nuts = model.fit("nuts", chains=1, draws=120, tune=40, **QUIET)
    default = model.fit()
    comparison = bqr.compare_posteriors([nuts, default])
    row = comparison.loc["collapsed_vb"].iloc[0]
    assert row["shift"] < 0.6 and 0.7 < row["sd_ratio"] < 1.4
    assert (nuts._posterior.law.gamma.mean != default._posterior.law.gamma.mean).all()
    assert "was sampled in 'nuts'" in " ".join(comparison.notes)
    assert "only the fit of the quantile" in " ".join(
        bqr.compare_posteriors([default, model.fit("vb")]).notes
    )
    assert nuts.idata["sample_stats"]["energy"].dims == ("chain", "draw")
    with warnings.catch_warnings(action="ignore"):
        az.plot_energy(nuts.idata)


def test_advi_is_close_to_gibbs(small):
    model, gibbs = small
    advi = model.fit("advi", tolerance=0.1, draws=1000, **QUIET)
    row = bqr.compare_posteriors([gibbs, advi]).loc["advi"]
    assert advi.converged
    assert (row["shift"] < 0.2).all() and row["sd_ratio"].between(0.85, 1.15).all()
    assert np.isfinite(row["k_hat"]).all()


def test_a_short_advi_run_says_so_and_repeats(small):
    fits, options = [], {"max_iterations": 20, "full_rank": True, "latent": True, "draws": 50}
    for _ in range(2):
        with pytest.warns(bqr.ConvergenceWarning, match="max_iterations"):
            fits.append(small[0].fit("advi", **options, **QUIET))
    assert not fits[0].converged and "w" in fits[0].idata["posterior"]
    pd.testing.assert_frame_equal(fits[0].predict(), fits[1].predict())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("nuts", {"target_acept": 0.9}, "target_acept"),
        ("nuts", {"target_accept": 90}, "between 0 and 1"),
        ("nuts", {"nuts_sampler": "stan"}, "numpyro"),
        ("nuts", {"tune": 0}, "at least 1"),
        ("nuts", {"latent": "yes"}, "True or False"),
        ("nuts", {"latent": True, "draws": 100_000}, "limit"),
        ("advi", {"chains": 2}, "Unknown option"),
        ("advi", {"learning_rate": -1.0}, "positive"),
        ("trace", {}, "Unknown method"),
    ],
)
def test_bad_options_are_refused(small, method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small[0].fit(method, **options)
