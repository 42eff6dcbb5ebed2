"""Bounds, masses at a bound, counts, links and offsets, against the laws that made the data."""

import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import bqr
from bqr._data.link import Link
from bqr._stages.trial_fit import TrialFit

pytestmark = pytest.mark.filterwarnings("error::bqr.BqrWarning")

TAUS = np.array([0.1, 0.5, 0.9])
NEW = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})
OPEN = (-np.inf, np.inf)


def table(kind, rows=800):
    rng = np.random.default_rng(7)
    x, u, z = rng.uniform(size=rows), rng.uniform(size=rows), rng.normal(size=rows)
    y = {
        "costs": (u < 0.3 + 0.5 * x) * np.exp(3 + x + 0.6 * z),
        "counts": rng.negative_binomial(3, 3 / (3 + np.exp(0.5 + 1.5 * x))),
        "marks": np.clip(20 + 60 * x + 25 * z, 0, 100),
        "shares": expit(5 * x - 2 + z),
        "positive": rng.gamma(1.5, 1 + 3 * x),
        "scale": np.clip(np.round(2 + 2 * x + z), 1, 5),
        "warm": 12 + 10 * x + 2 * z,
        "heights": np.round(120 + 20 * x + 5 * z),
    }[kind]
    return pd.DataFrame({"x": x, "y": y, "g": np.arange(rows) % 40, "t": np.arange(rows)})


@pytest.fixture(scope="module")
def fits():
    made = {}

    def fit(kind):
        if kind not in made:
            made[kind] = bqr.Model("y ~ gp(x)", table(kind), TAUS).fit(random_seed=0)
        return made[kind]

    return fit


def coverage(found, truth):
    return np.mean((found["lower"] <= np.ravel(truth)) & (np.ravel(truth) <= found["upper"]))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("costs", "continuous, at least 0, with a separate chance of being exactly 0"),
        ("counts", "whole numbers, at least 0"),
        ("marks", "from 0 to 100, with a separate chance of being exactly 0 or 100"),
        ("shares", "continuous, from 0 to 1"),
        ("positive", "continuous, at least 0."),
        ("scale", "whole numbers, from 1 to 5"),
        ("warm", "continuous, with no bounds"),
        ("heights", "continuous, with no bounds"),
    ],
)
def test_the_summary_says_how_y_was_read(fits, kind, words):
    assert words in repr(fits(kind).summary()).replace("\n", " ")


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("costs", 0, np.inf), ("marks", 0, 100), ("shares", 0, 1), ("positive", 0, np.inf)],
)
def test_no_answer_passes_a_bound(fits, kind, low, high):
    fit, new = fits(kind), {"x": [-3, 0, 0.5, 1, 4]}
    answers = [
        fit.predict(new, simultaneous=True)[["mean", "lower", "upper"]],
        fit.predict(new, quantiles=[0.001, 0.999])[["mean", "lower", "upper"]],
        fit.prediction_interval(new, 0.001, 0.999)[["lower", "upper"]],
        fit.predict_draws(new, draws=200),
        fit.simulate(new, draws=500),
    ]
    assert all(low <= np.min(a.values) and np.max(a.values) <= high for a in answers)


def test_a_hurdle_has_the_true_chances_and_quantiles(fits):
    fit, x = fits("costs"), NEW["x"].to_numpy()
    chance = 0.3 + 0.5 * x
    above = fit.exceedance(NEW, 0.0)
    assert np.abs(above["mean"] - chance).max() < 0.06
    assert_allclose(fit.centile(NEW.assign(y=0.0))["mean"], 1 - above["mean"])
    assert_allclose((fit.simulate(NEW, draws=4000) > 0).mean("draw"), above["mean"], atol=0.03)
    inner = np.maximum(TAUS[:, None] - 1 + chance, 0) / chance
    assert coverage(fit.predict(NEW), np.exp(3 + x + 0.6 * stats.norm.ppf(inner))) > 0.9
    high = fit.predict(NEW, quantiles=0.9)
    assert_allclose(fit.centile(NEW.assign(y=high["mean"]))["mean"], 0.9, atol=1e-6)


def test_both_ends_can_hold_a_mass(fits):
    fit, mean = fits("marks"), 20 + 60 * NEW["x"]
    low, high = fit.centile(NEW.assign(y=0)), fit.exceedance(NEW, 99.999)
    assert coverage(low, stats.norm.cdf(0, mean, 25)) > 0.8 and low["sd"].max() < 0.05
    assert coverage(high, stats.norm.sf(100, mean, 25)) > 0.8 and high["sd"].max() < 0.05
    assert (fit.exceedance(NEW, 100)["upper"] == 0).all()


def test_counts_agree_with_a_negative_binomial(fits):
    fit, oracle = fits("counts"), smf.negativebinomial("y ~ x", table("counts")).fit(disp=0)
    size = 1 / oracle.params["alpha"]
    law = stats.nbinom(size, size / (size + oracle.predict(NEW).to_numpy()))
    found = fit.predict(NEW)
    assert coverage(found, law.ppf(TAUS[:, None])) > 0.9
    assert_allclose(fit.centile(NEW.assign(y=2))["mean"], law.cdf(2), atol=0.05)
    draws = fit.predict_draws(NEW, draws=4000)
    for values in (draws, fit.simulate(NEW), found[["lower", "upper"]]):
        assert (values.values % 1 == 0).all()
    assert_allclose(found["mean"], draws.mean(["chain", "draw"]).values.ravel(), atol=0.06)


@pytest.mark.parametrize("kind", ["counts", "costs", "scale", "shares"])
def test_checks_allow_for_ties(fits, kind):
    fit = fits(kind)
    assert not fit.diagnose()
    assert_allclose(fit.summary()["share_below"], TAUS, atol=0.03)
    assert abs(fit.centile(table(kind)[:300])["z"].mean()) < 0.2
    worms = [line.get_ydata() for line in fit.plot_worm(bins=1).lines]
    assert np.abs(np.concatenate(worms)).max() < 0.8
    plt.close("all")


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_level_whose_counts_are_all_zero_stays_near_zero(link):
    data = table("counts").assign(kind=lambda d: np.where(d["g"] < 3, "none", "some"))
    data.loc[data["kind"] == "none", "y"] = 0
    fit = bqr.Model("y ~ x + kind", data, TAUS, link=link).fit()
    assert fit.predict(NEW.assign(kind="none"))["upper"].max() <= 1


def test_a_scale_in_twos_keeps_to_its_grid(fits):
    fit = bqr.Model("y ~ gp(x)", table("scale").eval("y = 2 * y"), TAUS).fit()
    assert set(np.unique(fit.simulate(NEW))) == {2, 4, 6, 8, 10}
    assert_allclose(fit.predict(NEW)["mean"], 2 * fits("scale").predict(NEW)["mean"], atol=0.04)


def test_counts_are_drawn_as_steps(fits):
    styles = [{line.get_drawstyle() for line in fits(k).plot().lines} for k in ("counts", "warm")]
    plt.close("all")
    assert "steps-mid" in styles[0] and "steps-mid" not in styles[1]


def test_a_heap_inside_the_range_leaves_the_other_quantiles():
    rng = np.random.default_rng(1)
    x = rng.uniform(size=2000)
    y = (rng.uniform(size=2000) > 0.15) * rng.normal(1 + x)
    found = bqr.Model("y ~ gp(x)", {"x": x, "y": y}, 0.9).fit().predict(NEW)
    assert coverage(found, 1 + NEW["x"] + stats.norm.isf(0.1 / 0.85)) > 0.8
    assert found["sd"].max() < 0.15


@pytest.mark.parametrize("kind", ["costs", "positive"])
def test_lines_keep_the_coefficients_of_quantreg(kind):
    data = table(kind)
    found = bqr.Model("y ~ x", data, 0.9).fit().coefficients()
    oracle = smf.quantreg("y ~ x", data).fit(q=0.9).params.to_numpy()
    assert (np.abs(found["mean"] - oracle) < 0.5 * found["sd"]).all()
    assert ("pinball loss" in repr(found)) == (kind == "costs")


def test_a_log_link_is_the_fit_of_the_logarithm():
    data = table("positive")
    linked = bqr.Model("y ~ x", data, TAUS, link="log").fit()
    logged = bqr.Model("log(y) ~ x", data, TAUS).fit()
    columns = ["mean", "sd", "lower", "upper"]
    assert_allclose(linked.predict(NEW)[columns], logged.predict(NEW, scale="response")[columns])
    assert_allclose(linked.coefficients()[columns], logged.coefficients()[columns])
    assert "log(y)" in repr(linked.coefficients())
    slopes = linked.derivative(NEW), logged.derivative(NEW, scale="response")
    assert_allclose(slopes[0]["mean"], slopes[1]["mean"], rtol=1e-5)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_the_power_on_which_terms_add_up_is_learnt(power):
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.uniform(size=(600, 2)), columns=["a", "b"])
    u = 1 + 2 * data["a"] + 2 * data["b"] + 0.1 * rng.normal(size=600)
    data["y"] = u ** (1 / power) if power else np.exp(u)
    link = bqr.Model("y ~ gp(a) + gp(b)", data, link="auto")._fitter.response.domain.link
    assert (1 if link.is_identity else link.power) == pytest.approx(power, abs=0.15)


def test_an_offset_scales_amounts_and_counts():
    data = table("positive").assign(hours=lambda d: 1.0 + d["g"])
    formula, rate = "y ~ gp(x) + offset(log(hours))", 0.2 + data["x"]
    amounts = bqr.Model(formula, data.eval("y = y * hours"), TAUS, link="log").fit()
    one, three = (amounts.predict(NEW.assign(hours=h))["mean"] for h in (1, 3))
    assert_allclose(three, 3 * one)
    data["y"] = np.random.default_rng(0).poisson(rate * data["hours"])
    counts = bqr.Model(formula, data, TAUS, link="log").fit()
    for hours in (3, 35):
        truth = stats.poisson.ppf(TAUS[:, None], hours * (0.2 + NEW["x"].to_numpy()))
        assert coverage(counts.predict(NEW.assign(hours=hours)), truth) > 0.85


@pytest.mark.parametrize("kind", ["costs", "counts", "marks", "shares"])
def test_a_saved_fit_keeps_its_reading(fits, kind, tmp_path):
    fit = fits(kind)
    fit.save(tmp_path / "fit.nc", include_data=False)
    for other in (bqr.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(other.predict(NEW[:4]), fit.predict(NEW[:4]))
        pd.testing.assert_frame_equal(other.effects(NEW[:4]), fit.effects(NEW[:4]))


@pytest.mark.parametrize("kind", ["costs", "counts"])
@pytest.mark.parametrize(
    ("formula", "options", "method"),
    [
        ("y ~ gp(x) + (1 | g)", {}, "collapsed_vb"),
        ("y ~ gp(x, monotone='increasing')", {}, "collapsed_vb"),
        ("y ~ gp(x)", {"cluster": "g", "sampling_weights": "w"}, "collapsed_vb"),
        ("y ~ gp(x)", {"serial": "t"}, "vb"),
        ("Surv(seen, y < 60) ~ gp(x)", {}, "collapsed_vb"),
        ("y ~ gp(x)", {}, "gibbs"),
    ],
)
def test_features_combine(fits, kind, formula, options, method):
    data = table(kind).assign(w=lambda d: 1 + d["t"] % 3 / 2, seen=lambda d: d["y"].clip(upper=60))
    formula, data["event"] = formula.replace("y < 60", "event"), data["y"] < 60
    settings = {"hyperparameters": "hold"} if method == "gibbs" else {}
    fit = bqr.Model(formula, data, TAUS, **options).fit(method, random_seed=0, **settings)
    found, plain = fit.predict(NEW[::6]), fits(kind).predict(NEW[::6])
    assert (found["lower"] >= 0).all()
    assert (np.abs(found["mean"] - plain["mean"]) <= plain["upper"] - plain["lower"] + 0.5).all()


@pytest.mark.parametrize("kind", ["costs", "counts"])
def test_dask_and_cross_validation_read_y_alike(fits, kind):
    lazy = bqr.Model("y ~ gp(x)", dd.from_pandas(table(kind), 3), TAUS).fit(random_seed=0)
    assert_allclose(lazy.predict(NEW[::6])["mean"], fits(kind).predict(NEW[::6])["mean"], atol=0.02)
    scores = bqr.cross_validate(bqr.Model("y ~ gp(x)", table(kind), 0.1), cv=2)
    assert scores.predictions["predicted"].min() >= 0


def test_the_released_reading_can_be_asked_for():
    fit = bqr.Model("y ~ x", table("counts"), 0.1, bounds=OPEN, discrete=False).fit()
    assert fit.predict({"x": [-5]})["mean"].item() < 0


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("marks", {"bounds": (0, 90)}, r"is 100 in the row with index \d+, which is outside"),
        ("costs", {"discrete": True}, r"row with index \d+, but discrete=True needs whole"),
        ("warm", {"bounds": (1, 0)}, "a pair that rises"),
        ("warm", {"link": "probit"}, "Unknown link"),
        ("heights", {"link": "logit"}, "needs two finite bounds"),
        ("costs", {"link": "log", "calibrate": False}, "paper's model, which cannot take link="),
        ("costs", {"bounds": (0, np.inf), "calibrate": False}, "which cannot take bounds="),
    ],
)
def test_mistakes_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        bqr.Model("y ~ x", table(kind), **options)


@pytest.mark.parametrize(
    ("formula", "link", "message"),
    [
        ("I(y - 1) ~ x", "log", r"is -1 in the row with index \d+, but link='log'"),
        ("y ~ x + offset(t)", "identity", "Pass link='log'"),
        ("flag ~ x", "identity", "only the two values 0 and 1"),
    ],
)
def test_a_response_that_cannot_be_fitted_is_refused(formula, link, message):
    with pytest.raises(ValueError, match=message):
        bqr.Model(formula, table("counts").eval("flag = 1 * (y > 2)"), link=link)


@pytest.mark.parametrize("power", [0.0, 0.01, 0.1])
def test_counts_are_standardised_alike_under_powers_near_zero(monkeypatch, power):
    monkeypatch.setattr(TrialFit, "best_power", lambda _, low, high: Link(low, high, power))
    rng = np.random.default_rng(0)
    x = rng.exponential(size=1000)
    data = pd.DataFrame({"x": x, "y": rng.poisson(0.2 * x * rng.exponential(size=1000))})
    found = bqr.Model("y ~ gp(x)", data, 0.9).fit().predict({"x": [2.0, 4.0]})
    # The counts are geometric, so these are 1 and 2.
    np.testing.assert_allclose(found["mean"], [1, 2], atol=1)
    assert (found["upper"] <= 10).all()


def test_censored_rows_that_may_be_negative_show_no_bound_at_zero():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=600)
    y = 2 * x - 0.3 + 0.5 * rng.normal(size=600)
    data = {"x": x, "value": np.maximum(y, 0.1), "status": np.where(y < 0.1, "left", "none")}
    found = bqr.Model("censored(value, status) ~ x", data, 0.5).fit().predict({"x": [0.0]})
    assert found["mean"].item() == pytest.approx(-0.3, abs=0.15)
