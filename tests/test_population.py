"""Predictions for a known group, for a new one, and for the whole population."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import bqr
from bqr._likelihoods.noise import CENTRES, Noise
from bqr._posterior.conditional import Conditional
from bqr._posterior.normal_population import NormalPopulation

TAUS = [0.1, 0.5, 0.9]
NEW = pd.DataFrame({"x": [0.1, 0.9]})


def subjects(seed, groups, slope_sd=0.0, log_scale_sd=0.0, visits=8):
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(groups), visits), rng.uniform(size=groups * visits)
    height, slope, log_scale = rng.normal(size=(3, groups))[:, g]
    noise = 0.5 * np.exp(log_scale_sd * log_scale) * rng.normal(size=len(g))
    return pd.DataFrame({"x": x, "g": g, "y": x + height + slope_sd * slope * x + noise})


@pytest.fixture(scope="module")
def fit():
    return bqr.Model("y ~ x + (1 | g)", subjects(0, 200), TAUS).fit(random_seed=0)


@pytest.mark.parametrize("sd", [1e-4, 0.5, 30.0])
@pytest.mark.parametrize("log_scale_sd", [0.0, 0.4])
def test_the_normal_population_of_earlier_files_matches_quadrature(sd, log_scale_sd):
    one, noises = np.ones((1, 1)), Noise(np.zeros((len(CENTRES), 1)))
    central = Conditional(np.zeros(1), 2 * one[None], one, 0.5 * one, noises)
    population = NormalPopulation(central, np.array([sd]), np.array([log_scale_sd]), 50)
    z, scores = np.array([-3.0, -1, 0.3, 2, 3.5]), np.linspace(-7, 7, 4001)
    c, masses = np.polynomial.hermite_e.hermegauss(21)
    noise = central.quantiles(special.logit(special.ndtr(scores))[:, None])[:, 0] - 2
    for level, y in zip(
        z, population.quantiles(special.logit(special.ndtr(z))[:, None]), strict=True
    ):
        chances = (
            special.ndtr((y - 2 - noise * np.exp(log_scale_sd * c)) / sd) @ masses / masses.sum()
        )
        exact = integrate.trapezoid(chances * stats.norm.pdf(scores), scores)
        assert special.ndtri(exact) == pytest.approx(level, abs=0.04)


def test_with_no_column_the_quantiles_are_the_populations(fit):
    table = fit.predict(NEW, quantiles=[0.02, *TAUS])
    true = table["x"] + np.hypot(1, 0.5) * special.ndtri(table["tau"])
    assert (np.abs(table["mean"] - true) < 3 * table["sd"]).all()
    # The error of a normal quantile from 200 heights is √((1 + z²/2)/200). With no shape assumed
    # it is more, up to that of a sample quantile, which at 0.02 is 1.6 times as much.
    expected = np.sqrt((1 + special.ndtri(table["tau"]) ** 2 / 2) / 200)
    assert (table["sd"] / expected).between(0.9, 1.7).all()
    assert not table["extrapolated"].any()
    draws = fit.predict_draws(NEW, draws=3000).std(["chain", "draw"]).to_numpy().ravel()
    np.testing.assert_allclose(draws, table["sd"][2:], rtol=0.1)
    np.testing.assert_allclose(fit.spread(NEW)["mean"], 2 * 1.2816 * np.hypot(1, 0.5), rtol=0.1)
    np.testing.assert_allclose(fit.contrast(NEW[1:], NEW[:1])["mean"], 0.8, atol=0.15)


def test_a_new_groups_quantile_is_uncertain_and_its_y_is_the_populations(fit):
    new, population = NEW.assign(g="new"), fit.predict(NEW)
    own = fit.predict(new)
    np.testing.assert_allclose(own["mean"], own["x"] + 0.5 * special.ndtri(own["tau"]), atol=0.2)
    assert (own["sd"] > 0.8).all()
    for rows in (NEW, new):
        ends = fit.prediction_interval(rows)[["lower", "upper"]].to_numpy().T.ravel()
        fitted = population.query("tau != 0.5")["mean"].to_numpy()
        # The interval is a little wider, for the error of those quantiles.
        np.testing.assert_allclose((ends - fitted) * [-1, -1, 1, 1], 0.015, atol=0.015)
        centiles = fit.centile(rows.assign(y=fitted[2:]))
        np.testing.assert_allclose(centiles["mean"], 0.9)
        np.testing.assert_allclose(centiles["sd"], 0.157 * population["sd"][4:], rtol=0.2)
        np.testing.assert_allclose(
            (fit.simulate(rows, 20_000) < ends[2:]).mean("draw"), 0.9, atol=0.01
        )


def test_known_and_new_groups_in_one_table_are_each_as_alone(fit):
    rows = pd.DataFrame({"x": 0.5, "g": [3, "new", 7], "y": 0.4})
    for report in (fit.centile, fit.prediction_interval):
        alone = pd.concat([report(rows[i : i + 1]) for i in range(3)])
        pd.testing.assert_frame_equal(report(rows), alone)


def test_simulated_rows_share_a_new_groups_height_only_if_they_name_it(fit):
    named = np.corrcoef(fit.simulate({"x": 0.5, "g": ["a", "a", "b"]}, 4000).T)
    np.testing.assert_allclose(named[0, 1:], [0.8, 0], atol=0.06)
    assert abs(np.corrcoef(fit.simulate({"x": [0.5, 0.5]}, 4000).T)[0, 1]) < 0.06


def test_a_new_group_has_a_scale_of_its_own():
    table = subjects(1, 120, log_scale_sd=0.7, visits=20)
    fit = bqr.Model("y ~ x + (1 | g)", table, TAUS).fit(random_seed=0)
    values = fit.simulate({"x": np.full(200, 0.5), "g": "new"}, 500)
    assert np.log(values.std("obs")).std() == pytest.approx(0.7, abs=0.15)


def test_the_population_fans_out_with_the_groups_slopes():
    fit = bqr.Model("y ~ x + (x | g)", subjects(2, 80, slope_sd=3), TAUS).fit(random_seed=0)
    interval, x = fit.prediction_interval(NEW), NEW["x"]
    expected = 2 * 1.2816 * np.sqrt(1.25 + 9 * x**2)
    np.testing.assert_allclose(interval["upper"] - interval["lower"], expected, rtol=0.2)


def test_nested_groups_are_averaged_only_where_they_are_not_named():
    table = subjects(3, 120).assign(school=lambda t: t["g"] // 6, room=lambda t: t["g"] % 6)
    table["y"] += 2 * np.random.default_rng(4).normal(size=20)[table["school"]]
    fit = bqr.Model("y ~ x + (1 | school/room)", table, [0.1, 0.9]).fit(random_seed=0)
    rows = [{"school": 0, "room": 0}, {"school": 0}, {}]
    widths = [np.ptp(fit.predict({"x": 0.5} | row)["mean"]) / 2.563 for row in rows]
    np.testing.assert_allclose(widths, [0.5, 1.12, table["y"].std()], rtol=0.25)


def test_the_papers_model_says_that_it_cannot_mix_over_groups():
    fit = bqr.Model("y ~ x + (1 | g)", subjects(0, 12), TAUS, calibrate=False).fit()
    with pytest.raises(ValueError, match=r"no column 'g'.*calibrate=True"):
        fit.predict(NEW)
    with pytest.warns(bqr.BqrWarning, match="central one"):
        fit.prediction_interval(NEW.assign(g="new"))


def test_the_population_has_the_skew_of_the_groups():
    rng = np.random.default_rng(5)
    g = np.repeat(np.arange(300), 6)
    table = {"g": g, "y": rng.exponential(size=300)[g] + 0.3 * rng.normal(size=len(g))}
    fit = bqr.Model("y ~ (1 | g)", table, TAUS).fit(random_seed=0)
    rows, levels = pd.DataFrame(index=[0]), [0.02, *TAUS]
    found, true = (
        fit.predict(rows, quantiles=levels),
        stats.exponnorm.ppf(levels, 1 / 0.3, scale=0.3),
    )
    assert (np.abs(found["mean"] - true) < 3 * found["sd"]).all()
    assert (found["sd"] < [0.07, 0.07, 0.09, 0.25]).all()
    simulated = fit.simulate({"g": ["new"]}, 20_000).quantile(levels).to_numpy()
    np.testing.assert_allclose(simulated, found["mean"], atol=0.06)


@pytest.mark.parametrize("term", ["1", "time"])
def test_chicks_that_hatch_at_one_weight_have_a_narrow_population_there(term, tmp_path):
    chicks, days = bqr.datasets.load("chicks"), {"time": [0, 14]}
    fit = bqr.Model(f"weight ~ gp(time) + ({term} | chick)", chicks, TAUS).fit(random_seed=0)
    fit.save(tmp_path / "fit.nc", include_data=False)
    ends = bqr.load(tmp_path / "fit.nc").prediction_interval(days)[["lower", "upper"]].to_numpy()
    np.testing.assert_allclose(ends[0], [39, 42], atol=2)
    np.testing.assert_allclose(ends[1], [91, 183], atol=20)
    simulated = fit.simulate(days, 20_000).quantile([0.1, 0.9], "draw").T
    np.testing.assert_allclose(simulated, ends, rtol=0.03)
