"""The summary, the reprs, and the tables of hyperparameters, σ, w and the bound."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bqr

TAUS = [0.1, 0.5, 0.9]


@pytest.fixture(scope="module")
def data():
    return bqr.datasets.load("mcycle")


@pytest.fixture(scope="module")
def paper(data):
    return bqr.Model("accel ~ gp(times)", data, TAUS, calibrate=False).fit("vb")


def test_summary_scores_the_curves_that_predict_gives(data):
    counts = np.random.default_rng(0).uniform(0.5, 1.5, len(data))
    fit = bqr.Model("accel ~ gp(times)", data, TAUS, weights=counts).fit()
    table, curves = fit.summary(), fit.predict()["mean"].to_numpy().reshape(3, -1).T
    loss = bqr.pinball_loss(data["accel"], curves, TAUS, weights=counts)
    np.testing.assert_allclose(table["pinball_loss"], loss)
    below = np.average(data[["accel"]].to_numpy() < curves, axis=0, weights=counts)
    np.testing.assert_allclose(table["share_below"], below)
    assert "calibrated" in str(table)
    assert "narrow" not in str(table)


def test_the_papers_model_and_mean_field_bands_are_named(paper):
    table = pickle.loads(pickle.dumps(paper.summary()))
    for text in (str(table), table._repr_html_(), repr(paper), paper._repr_html_()):
        assert "paper" in text
        assert "Mean-field bands are too narrow" in text


def test_text_fits_in_100_columns_and_html_escapes_names(data):
    name = "<script>" + "long " * 30
    table = data.assign(**{name: data["accel"] * 1e9})
    model = bqr.Model(f"`{name}` ~ gp(times)", table, np.arange(1, 40) / 40)
    fit = model.fit()
    for shown in (model, fit, fit.summary()):
        assert max(map(len, repr(shown).splitlines())) <= 100
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()


@pytest.mark.parametrize("calibrate", [True, False])
def test_fixed_hyperparameters_come_back_in_the_users_units(data, calibrate):
    formula = "accel ~ gp(times, lengthscale=6, amplitude=45)"
    table = bqr.Model(formula, data, calibrate=calibrate).fit().hyperparameters
    main = table.set_index("parameter").loc[["gp(times) amplitude", "gp(times) lengthscale"]]
    assert main["mean"].tolist() == pytest.approx([45, 6])
    assert (main["treatment"] == "fixed").all()


def test_figures_follow_a_change_of_units(data, paper):
    other = pd.DataFrame({"accel": 10 * data["accel"] + 7, "times": 3 * data["times"]})
    fit = bqr.Model(paper.formula, other, TAUS, calibrate=False).fit("vb")
    ratios = fit.hyperparameters["mean"] / paper.hyperparameters["mean"]
    np.testing.assert_allclose(ratios, [10, 10, 10, 3, 3, 3], rtol=1e-3)
    np.testing.assert_allclose(fit.sigma()["mean"], 10 * paper.sigma()["mean"], rtol=1e-3)
    shift = fit.summary()["bound"] - paper.summary()["bound"]
    np.testing.assert_allclose(shift, -len(data) * np.log(10), atol=1e-2)


def test_sigma_and_w_match_scipys_distributions(paper):
    row = paper.sigma(ci_prob=0.8).loc[0.9]
    q = stats.invgamma(row["shape"], scale=row["scale"])
    np.testing.assert_allclose(row.iloc[:4], [q.mean(), q.std(), *q.interval(0.8)])
    w = paper.latent().iloc[150]
    q = stats.geninvgauss(0.5, np.sqrt(w["a"] * w["b"]), scale=np.sqrt(w["b"] / w["a"]))
    expected = [q.mean(), q.std(), q.expect(lambda value: 1 / value)]
    np.testing.assert_allclose(w[["mean", "sd", "mean_inverse"]], expected, rtol=1e-6)


def test_the_bound_is_tabulated_by_iteration(paper):
    by_tau = paper.bound().groupby("tau")
    np.testing.assert_allclose(by_tau["bound"].last(), paper.summary()["bound"])
    np.testing.assert_array_equal(by_tau["iteration"].max(), paper.summary()["iterations"])


@pytest.mark.filterwarnings("ignore::bqr.ConvergenceWarning")
def test_a_sampler_reports_what_it_did_with_the_hyperparameters(data):
    model = bqr.Model("accel ~ gp(times)", data, calibrate=False)
    options = {"draws": 20, "tune": 20, "chains": 2, "random_seed": 0}
    free = model.fit("gibbs", **options)
    held = model.fit("gibbs", hyperparameters="hold", **options).hyperparameters
    assert (free.hyperparameters["treatment"] == "integrated").all()
    assert (free.hyperparameters["sd"] > 0).all()
    assert (held["treatment"] == "held").all()
    np.testing.assert_allclose(held["mean"], model.fit().hyperparameters["mean"])
    with pytest.raises(ValueError, match="no lower bound"):
        free.bound()
    with pytest.raises(ValueError, match="holds no w"):
        model.fit().latent()


def test_tables_and_reprs_load_no_heavy_library():
    script = """
import sys, bqr
fit = bqr.Model("accel ~ gp(times)", bqr.datasets.load("mcycle"), [0.1, 0.9]).fit()
print(fit, fit.summary(), fit.diagnose(), fit.centile(), fit.coefficients())
sys.exit(" ".join({"pymc", "pytensor", "arviz", "matplotlib", "sklearn"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("noncrossing", [True, False])
def test_a_fit_repeats_its_models_settings(noncrossing, tmp_path):
    model = bqr.Model("foodexp ~ income", bqr.datasets.load("engel"), noncrossing=noncrossing)
    model.fit().save(tmp_path / "fit.nc")
    for name in ["formula", "quantiles", "calibrate", "noncrossing"]:
        assert getattr(bqr.load(tmp_path / "fit.nc"), name) == getattr(model, name)
