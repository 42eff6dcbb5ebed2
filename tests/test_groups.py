"""Lines and curves for each group, and nested groups."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import bqr
from bqr._terms.components import Correlated


def subjects(count, visits, wiggle=0.0):
    """Subjects that start close together and fan out. Returns the table, with its true median."""
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(count), visits), rng.uniform(0, 10, count * visits)
    height, slope, sine, cosine = rng.normal(size=(4, count))[:, g]
    truth = x + 0.2 * height + 0.3 * x * slope
    truth += wiggle * (sine * np.sin(x / 2) + cosine * np.cos(x / 2))
    return pd.DataFrame({"x": x, "g": g, "truth": truth, "y": rng.normal(truth, 0.3)})


@pytest.fixture(scope="module")
def lines():
    data = subjects(60, 8)
    return data, bqr.Model("y ~ x + (x | g)", data).fit()


@pytest.fixture(scope="module")
def curves():
    data = subjects(16, 14, wiggle=1.0)
    return data, bqr.Model("y ~ gp(x) + (gp(x) | g)", data).fit()


def test_the_odds_are_those_of_partial_correlations():
    sds, r = np.array([1.0, 2.0, 3.0]), np.array([0.5, -0.3, 0.8])
    matrix = Correlated(3).matrix(np.log([*sds, *((1 + r) / (1 - r))]))
    assert_allclose(matrix[0] / sds, [1, *r[:2]], atol=1e-8)
    assert_allclose(matrix.diagonal(), sds**2)
    inverse = np.linalg.inv(matrix)
    assert -inverse[1, 2] / np.sqrt(inverse[1, 1] * inverse[2, 2]) == pytest.approx(r[2])


def test_known_and_new_groups_are_as_in_a_mixed_model(lines):
    data, fit = lines
    oracle = smf.mixedlm("y ~ x", data, groups="g", re_formula="~x").fit()
    assert np.std(fit.predict()["mean"] - oracle.fittedvalues) < 0.04
    at = np.array([[1, 0], [1, 2], [1, 10], [1, 15]])
    variance = oracle.cov_re.to_numpy() + oracle.cov_params().to_numpy()[:2, :2]
    table = fit.predict({"x": at[:, 1], "g": "new"})
    assert_allclose(table["sd"], np.sqrt(np.diag(at @ variance @ at.T)), rtol=0.1, atol=0.05)


def test_many_small_groups_leave_a_slope_as_uncertain_as_a_mixed_model_does():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(800), 5)
    data = pd.DataFrame({"x": rng.uniform(size=len(g)), "g": g})
    data["y"] = 2 * data["x"] + rng.normal(size=800)[g] + 0.5 * rng.normal(size=len(g))
    sd = bqr.Model("y ~ x + (1 | g)", data).fit().coefficients().set_index("term").loc["x", "sd"]
    # That of least squares within the groups, which the median's exceeds by up to √(π/2).
    within = 0.5 / np.linalg.norm(data["x"] - data.groupby("g")["x"].transform("mean"))
    assert 0.97 < sd / within < 1.3


def test_bands_hold_each_groups_own_curve(curves):
    data, fit = curves
    table = fit.predict()
    assert data["truth"].between(table["lower"], table["upper"]).mean() > 0.9
    assert np.sqrt(np.mean((table["mean"] - data["truth"]) ** 2)) < 0.2


@pytest.mark.parametrize("case", ["lines", "curves"])
def test_draws_give_each_new_group_one_curve(case, request):
    fit = request.getfixturevalue(case)[1]
    new = {"x": [9, 9.05, 9, 1, 14, 14], "g": ["a", "a", "b", "b", "0", "1"]}
    draws = fit.predict_draws(new, draws=4000, random_seed=0).to_numpy().reshape(-1, 6)
    assert_allclose(draws.std(axis=0), fit.predict(new)["sd"], rtol=0.06)
    correlation = np.corrcoef(draws.T)
    assert correlation[0, 1] > 0.99
    assert abs(correlation[0, 2]) < 0.2


def test_a_known_group_keeps_its_own_curve_just_past_the_data(curves):
    data, fit = curves
    edge = data["x"].max()
    inside, past = (fit.predict({"x": edge + h, "g": np.arange(16)}) for h in (-1e-3, 1e-3))
    assert_allclose(past[["mean", "sd"]], inside[["mean", "sd"]], atol=0.02)


def rooms():
    rng = np.random.default_rng(0)
    school, room = rng.integers(20, size=600), rng.integers(4, size=600)
    y = rng.normal(size=20)[school] + rng.normal(size=(20, 4))[school, room] + rng.normal(size=600)
    data = pd.DataFrame({"school": school, "room": room, "both": 4 * school + room, "y": y})
    return data[data["both"] != 1]


def test_nested_groups_are_groups_of_joined_labels():
    new = {"school": [0, 0, 1, 99], "room": [0, 1, 1, 0], "both": [0, 1, 5, 999]}
    nested, joined = (
        bqr.Model(f"y ~ {terms}", rooms()).fit().predict(new)[["mean", "sd"]]
        for terms in ("(1 | school/room)", "(1 | school) + (1 | both)")
    )
    assert_allclose(nested, joined)


@pytest.mark.parametrize("terms", ["(x | g/h)", "z:gp(x) + (1 | g/h)", "(z + gp(x) | g)"])
def test_a_saved_fit_predicts_the_same(terms, tmp_path):
    data = subjects(6, 12).assign(h=np.arange(72) % 2, z=np.cos(np.arange(72)))
    fit = bqr.Model(f"y ~ gp(x) + {terms}", data, [0.2, 0.7]).fit()
    fit.save(tmp_path / "fit.nc")
    new = {"x": [1, 5, 12, 3], "z": 0.5, "g": [0, 1, 2, 77], "h": [0, 5, 1, 1]}
    pd.testing.assert_frame_equal(bqr.load(tmp_path / "fit.nc").predict(new), fit.predict(new))


def test_groups_with_their_own_spreads_are_covered():
    rng, g = np.random.default_rng(5), np.repeat(np.arange(600), 5)
    height, spread = rng.normal(size=600), np.exp(0.5 * rng.normal(size=600))
    data = {"g": g, "y": rng.normal(height[g], spread[g])}
    table = bqr.Model("y ~ (1 | g)", data, 0.9).fit().predict({"g": np.arange(600)})
    truth = pd.Series(height + 1.2816 * spread)
    assert 0.88 < truth.between(table["lower"], table["upper"]).mean() < 0.99
