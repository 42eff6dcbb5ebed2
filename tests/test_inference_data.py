"""`Fit.idata` with the installed ArviZ, and draws from the prior."""

from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import bqr
from bqr._arviz import pareto_k
from bqr._reports.inference_data import groups

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
OPTIONS = {"collapsed_vb": {}, "vb": {}, "gibbs": {"draws": 150, "tune": 30, "chains": 2}}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 40)
    columns = {"x": x, "y": 200 + 30 * np.sin(x) + 9 * rng.normal(size=40), "k": [1, 2] * 20}
    return pd.DataFrame(columns, index=[f"row {i}" for i in range(40)])


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("method", OPTIONS)
def test_the_groups_hold_the_fit(data, method, calibrate):
    model = bqr.Model("y ~ gp(x)", data, [0.3, 0.8], calibrate=calibrate, weights="k")
    fit = model.fit(method, random_seed=0, **OPTIONS[method])
    idata = fit.idata
    posterior = idata["posterior"]
    assert fit.idata is idata
    assert list(posterior["obs"].values) == list(data.index)
    assert ("w" in posterior) == (method != "collapsed_vb")
    np.testing.assert_array_equal(posterior["f"], fit.predict_draws())
    np.testing.assert_array_equal(idata["observed_data"]["y"], data.y)

    f = posterior["f"].sel(tau=0.8)
    sigma = idata["constant_data" if calibrate else "posterior"]["sigma"].sel(tau=0.8)
    scale = sigma.broadcast_like(f).transpose(*f.dims).values / 0.4
    expected = data.k.values * stats.laplace_asymmetric.logpdf(data.y, 2, f.values, scale)
    np.testing.assert_allclose(idata["log_likelihood"]["y"].sel(tau=0.8), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["collapsed_vb", "gibbs"])
def test_arviz_takes_it(data, method):
    model = bqr.Model("y ~ gp(x)", data, [0.3, 0.8], calibrate=False)
    idata = model.fit(method, random_seed=0, **OPTIONS[method]).idata
    assert len(az.summary(idata, var_names=["sigma", "f"])) == 2 + 2 * 40
    one = idata.sel(tau=0.8)
    loo = az.loo(one)
    elpd = loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd
    within = np.log(np.exp(one["log_likelihood"]["y"]).mean(["chain", "draw"])).sum()
    assert within - 25 < elpd < within
    az.plot_trace(idata, var_names=["sigma"])
    az.plot_forest(idata, var_names=["sigma"])
    assert len(plt.get_fignums()) >= 2
    plt.close("all")


def test_large_fits_are_thinned_then_lose_their_rows(data):
    fit = bqr.Model("y ~ gp(x)", data, calibrate=False).fit("vb")
    thinned = groups(fit._posterior, fit._record, 10_000)
    assert (
        thinned["posterior"]["w"].shape == thinned["log_likelihood"]["y"].shape == (1, 250, 1, 40)
    )
    assert "one draw in 4" in thinned["posterior"].attrs["note"]
    bare = groups(fit._posterior, fit._record, 1000)
    assert set(bare["posterior"]) == {"weights", "sigma"} and "log_likelihood" not in bare


def test_a_fit_without_its_rows_says_so(data):
    fit = bqr.Model("y ~ gp(x)", data).fit()
    record = replace(fit._record, rows=None, row_scales=None, problems=None)
    with pytest.warns(bqr.BqrWarning, match="training rows"):
        posterior = bqr.Fit(fit._posterior, record).idata["posterior"]
    assert {"weights", "z"} <= set(posterior.data_vars) and "f" not in posterior


@pytest.mark.parametrize(
    ("terms", "calibrate", "method"),
    [("gp(x) + (x | g)", True, "collapsed_vb"), ("gp(x, basis=6) + (1 | g)", False, "gibbs")],
)
def test_a_loaded_fit_has_the_same_z(data, tmp_path, terms, calibrate, method):
    model = bqr.Model(f"y ~ {terms}", data.assign(g=np.arange(40) % 5), 0.3, calibrate=calibrate)
    fit = model.fit(method, random_seed=0, **OPTIONS[method])
    fit.save(tmp_path / "fit.nc")
    loaded = bqr.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(loaded.idata["posterior"]["z"], fit.idata["posterior"]["z"])


def test_a_samplers_levels_are_coupled_before_and_after_saving(data, tmp_path):
    model, new = bqr.Model("y ~ x", data, [0.45, 0.55], noncrossing=False), {"x": [5.0]}
    fit = model.fit("gibbs", random_seed=0, progressbar=False)
    fit.save(tmp_path / "fit.nc")
    found = fit.spread(new)
    assert found["sd"].item() == pytest.approx(model.fit().spread(new)["sd"].item(), rel=0.25)
    assert found["mean"].item() == pytest.approx(np.diff(fit.predict(new)["mean"]).item())
    pd.testing.assert_frame_equal(bqr.load(tmp_path / "fit.nc").spread(new), found)


def test_a_repeated_index_becomes_positions(data):
    idata = bqr.Model("y ~ x", data.set_axis([7] * 40)).fit().idata
    np.testing.assert_array_equal(idata["posterior"]["obs"], np.arange(40))


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_finds_a_known_tail(k):
    ratios = stats.genpareto(k).rvs(100_000, random_state=0)
    assert pareto_k(np.log(ratios)) == pytest.approx(k, abs=0.15)


@pytest.mark.parametrize("calibrate", [False, True])
def test_prior_draws_follow_the_kernel(data, calibrate):
    model = bqr.Model("y ~ gp(x, lengthscale=2, amplitude=45)", data, calibrate=calibrate)
    x = np.array([3.0, 4.0, 8.0, 30.0])
    draws = model.prior_draws({"x": x}, draws=500, random_seed=0)
    assert draws.dims == ("chain", "draw", "tau", "obs")
    # Differences leave out the wide intercept.
    variance = (draws[0, :, 0, 1:] - draws[0, :, 0, 0]).var("draw")
    expected = 2 * 45**2 * (1 - Matern(2, nu=2.5)(x[:, None])[0, 1:])
    np.testing.assert_allclose(variance[:2], expected[:2], rtol=0.2)
    assert variance[2] > 0.8 * expected[2]


def test_prior_draws_follow_the_users_prior(data):
    spreads = [
        bqr.Model("y ~ gp(x)", data, calibrate=False, priors={"amplitude": bqr.priors.Gamma(9, a)})
        .prior_draws(draws=30, random_seed=0)
        .std("obs")
        .mean()
        for a in (0.1, 10)
    ]
    assert 50 < spreads[1] / spreads[0] < 200
