"""Prediction intervals, centiles, exceedances, contrasts and spreads."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bqr
from bqr._posterior.weights import DrawnWeights
from bqr._reports.forecasts import normal_scores

TAUS = [0.05, 0.25, 0.5, 0.75, 0.95]
NEW = pd.DataFrame({"x": [0.2, 0.5, 0.8], "y": [1.0, 0.1, -0.6]}, index=list("pqr"))
GAPPY = pd.DataFrame({"x": [0.2, np.nan, 0.8], "y": [1.0, 0.1, -0.6]}, index=list("pqr"))
REPORTS = {
    "interval": lambda fit, rows: fit.prediction_interval(rows),
    "centile": lambda fit, rows: fit.centile(rows),
    "exceedance": lambda fit, rows: fit.exceedance(rows, 0.3),
    "spread": lambda fit, rows: fit.spread(rows),
    "contrast": lambda fit, rows: fit.contrast(rows, {"x": 0.4}).query("tau == 0.25"),
}


def truth(x):
    return stats.norm(np.sin(6 * x), 0.3 + 0.4 * x)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    x = rng.uniform(size=3000)
    return pd.DataFrame(
        {"x": x, "y": truth(x).rvs(random_state=rng), "g": rng.integers(0, 60, 3000)}
    )


@pytest.fixture(scope="module")
def fit(data):
    return bqr.Model("y ~ gp(x)", data, TAUS).fit(random_seed=0)


def means(fit, rows):
    return fit.predict(rows)["mean"].to_numpy().reshape(len(fit.quantiles), -1)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sets(st.integers(1, 99), min_size=2), st.floats(-20, 20))
def test_normal_scores_are_exact_for_normal_noise(percents, y):
    taus = np.array(sorted(percents)) / 100
    quantiles = stats.norm(1, 3).ppf(taus)[None]
    assert normal_scores(quantiles, taus, np.array([y])) == pytest.approx((y - 1) / 3, abs=1e-9)


def test_normal_scores_stay_finite_and_ordered_when_quantiles_coincide():
    y = np.array([-1.0, 0.0, 0.5, 1.0, 2.0])
    scores = normal_scores(np.tile([0.0, 0, 0, 1, 1], (5, 1)), np.array(TAUS), y)
    assert np.isfinite(scores).all()
    assert (np.diff(scores) > 0).all()


def test_centile_matches_the_true_distribution(fit):
    table, true = fit.centile(NEW), truth(NEW["x"]).cdf(NEW["y"])
    assert (np.abs(table["mean"] - true) < 3.5 * table["sd"]).all()
    assert (table["sd"] < 0.03).all()
    assert list(table.index) == list("pqr")


def test_a_point_on_a_curve_has_its_level_and_points_outside_are_flagged(fit):
    curves = means(fit, {"x": [0.5]})[:, 0]
    table = fit.centile({"x": 0.5, "y": [-50, *curves, 50]})
    np.testing.assert_allclose(table["mean"], [0, *TAUS, 1], atol=0.005)
    assert table["beyond"].iloc[[0, -1]].all()
    assert not table["beyond"].iloc[2:-2].any()


def test_centile_reads_a_transformed_response(data, fit):
    logged = bqr.Model("log(y) ~ gp(x)", data.assign(y=np.exp(data["y"])), TAUS).fit(random_seed=0)
    table = logged.centile(NEW.assign(y=np.exp(NEW["y"])))
    np.testing.assert_allclose(table["mean"], fit.centile(NEW)["mean"], atol=0.002)


def test_exceedance_is_the_complement_of_the_centile(fit):
    above, below = fit.exceedance(NEW, NEW["y"]), fit.centile(NEW)
    np.testing.assert_allclose(above[["mean", "lower"]], 1 - below[["mean", "upper"]], atol=1e-12)


def test_prediction_interval_holds_new_points(fit):
    rng = np.random.default_rng(2)
    x = rng.uniform(size=20_000)
    y, table = truth(x).rvs(random_state=rng), fit.prediction_interval({"x": x}, 0.25, 0.95)
    assert (table["probability"] == 0.7).all()
    assert ((table["lower"] < y) & (y < table["upper"])).mean() == pytest.approx(0.7, abs=0.03)


def test_spread_agrees_with_predict_and_with_joint_draws(fit):
    rows = {"x": [0.2, 0.8, 1.5]}
    table, curves = fit.spread(rows, 0.25, 0.75), means(fit, rows)
    draws = fit.predict_draws(rows, draws=8000)
    gaps = (draws.sel(tau=0.75) - draws.sel(tau=0.25)).to_numpy()[0]
    np.testing.assert_allclose(table["mean"], curves[3] - curves[1])
    np.testing.assert_allclose(table["sd"], gaps.std(axis=0), rtol=0.06)
    assert table["extrapolated"].tolist() == [False, False, True]


def test_a_linear_contrast_is_the_coefficient(data):
    fit = bqr.Model("y ~ x", data, [0.2, 0.8]).fit(random_seed=0)
    contrast, slope = (
        fit.contrast({"x": 0.75}, {"x": 0.25}),
        fit.coefficients().query("term == 'x'"),
    )
    np.testing.assert_allclose(contrast["mean"], slope["mean"] / 2)
    np.testing.assert_allclose(contrast["sd"], slope["sd"] / 2, rtol=0.05)


def test_contrast_shares_the_remainder_beyond_the_data(fit):
    x = np.linspace(2, 3, 450)
    near = fit.contrast({"x": x + 1e-4}, {"x": x})
    assert (near["sd"].to_numpy() < 0.01 * fit.predict({"x": x})["sd"].to_numpy()).all()


def test_contrast_tells_new_groups_apart(data):
    grouped = data.assign(y=data["y"] + np.random.default_rng(3).normal(size=60)[data["g"]])
    fit = bqr.Model("y ~ gp(x) + (1 | g)", grouped).fit(random_seed=0)
    table = fit.contrast({"x": 0.5, "g": ["new", "other"]}, {"x": 0.5, "g": "new"})
    new_group_sd = fit.predict({"x": 0.5, "g": "new"})["sd"].item()
    assert table["sd"].tolist() == pytest.approx([0, 2**0.5 * new_group_sd], rel=0.07, abs=1e-9)


@pytest.mark.parametrize("name", REPORTS)
def test_a_missing_input_gives_nan_in_place(fit, name):
    gappy, whole = REPORTS[name](fit, GAPPY), REPORTS[name](fit, NEW)
    assert gappy.loc["q", ["lower", "upper"]].isna().all()
    pd.testing.assert_frame_equal(gappy.drop("q"), whole.drop("q"))
    assert REPORTS[name](fit, GAPPY.loc[["q"]])["lower"].isna().all()
    assert REPORTS[name](fit, NEW.iloc[:0]).empty


@pytest.mark.parametrize("name", ["interval", "centile", "exceedance", "spread"])
def test_a_row_alone_is_as_in_a_batch(fit, name):
    rows = pd.DataFrame({"x": np.linspace(-0.5, 1.5, 900), "y": 0.2})
    pd.testing.assert_frame_equal(
        REPORTS[name](fit, rows).tail(1), REPORTS[name](fit, rows.tail(1))
    )


def test_draws_that_are_not_joint_say_so(fit):
    draws = fit._posterior.draw_linear(np.random.default_rng(0))
    weights = DrawnWeights(draws.dense, draws.normals)
    drawn = bqr.Fit(replace(fit._posterior, weights=weights), fit._record)
    for name in ("spread", "centile", "exceedance"):
        with pytest.warns(bqr.BqrWarning, match="not jointly"):
            table = REPORTS[name](drawn, NEW)
        np.testing.assert_allclose(table["mean"], REPORTS[name](fit, NEW)["mean"], atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.spread(NEW, 10, 0.95), "lower must lie strictly"),
        (lambda fit: fit.prediction_interval(NEW, 0.75, 0.25), "lower must be below"),
        (lambda fit: fit.centile(NEW[["x"]]), "Unknown column 'y'"),
        (lambda fit: fit.centile(NEW, ci_prob=95), "ci_prob"),
        (lambda fit: fit.exceedance(NEW, [1, 2]), "each of the 3 rows"),
        (lambda fit: fit.exceedance(NEW, "high"), "finite number"),
        (lambda fit: fit.exceedance(NEW, NEW["y"][::-1]), "index differs"),
        (lambda fit: fit.contrast(NEW, NEW[:2]), "a has 3 rows and b has 2"),
    ],
)
def test_mistakes_are_named(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)


def test_one_quantile_is_not_enough_without_a_law(data):
    with pytest.raises(ValueError, match="at least two quantiles"):
        bqr.Model("y ~ x", data, calibrate=False).fit().centile(NEW)
