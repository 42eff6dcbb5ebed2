"""Ordinary inputs on which a fit is easily wrong without showing it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

import bqr

TAUS = [0.1, 0.5, 0.9]
Z = stats.norm.ppf(TAUS)[:, None]


@pytest.fixture
def rng():
    return np.random.default_rng(31)


def curves(formula, data, new, taus=TAUS):
    table = bqr.Model(formula, data, taus).fit(progressbar=False).predict(new)
    return table[["mean", "sd"]].to_numpy().T.reshape(2, len(taus), -1)


def test_an_effect_in_the_difference_of_two_close_inputs(rng):
    before, gain = rng.normal(70, 10, 300), rng.normal(0, 0.01, 300)
    data = {"before": before, "after": before + gain, "y": 200 * gain + rng.normal(size=300)}
    mean, _ = curves("y ~ before + after", data, {"before": [70], "after": [70.01]})
    assert_allclose(mean, 2 + Z, atol=0.4)


def test_a_parabola_far_from_the_origin(rng):
    kelvin, new = rng.uniform(5000, 5030, 250), np.array([5002, 5015, 5028])
    data = {"k": kelvin, "y": -0.02 * (kelvin - 5012) ** 2 + 0.5 * rng.normal(size=250)}
    mean, _ = curves("y ~ k + I(k**2)", data, {"k": new})
    assert_allclose(mean, -0.02 * (new - 5012) ** 2 + 0.5 * Z, atol=0.3)


def test_a_narrow_dip_is_not_a_burst_of_noise(rng):
    x = rng.uniform(0, 50, 500)
    data = {"x": x, "y": -8 * np.exp(-0.5 * ((x - 17) / 0.6) ** 2) + 0.5 * rng.normal(size=500)}
    assert_allclose(curves("y ~ gp(x)", data, {"x": [17]})[0], 0.5 * Z - 8, atol=1)


def test_a_small_group_far_from_the_others(rng):
    g = np.repeat(np.arange(16), [6] + [25] * 15)
    data = {"g": g, "y": np.r_[-45, rng.normal(size=15)][g] + rng.normal(size=len(g))}
    assert_allclose(curves("y ~ (1 | g)", data, {"g": [0]})[0], Z - 45, atol=2)


def test_a_rare_flag_in_a_long_table(rng):
    x, flag = rng.uniform(size=60_000), np.arange(60_000) % 4001 == 7
    data = {"x": x, "flag": flag, "y": x**2 - 35 * flag + rng.normal(size=60_000)}
    mean, _ = curves("y ~ gp(x) + flag", data, {"x": [0.5], "flag": [True]})
    assert_allclose(mean, Z - 34.75, atol=1.3)


def test_fill_values_in_y_leave_the_curves(rng):
    x, new = rng.uniform(0, 6, 400), np.arange(1, 6)
    y = np.where(np.arange(400) < 2, -1e30, np.cos(x) + 0.2 * rng.normal(size=400))
    with pytest.warns(bqr.BqrWarning, match="-1e\\+30 in 2 rows"):
        mean, _ = curves("y ~ gp(x)", {"x": x, "y": y}, {"x": new})
    assert_allclose(mean, np.cos(new) + 0.2 * Z, atol=0.2)


def test_a_wave_that_the_basis_cannot_hold_warns(rng):
    x = rng.uniform(size=1500)
    data = {"x": x, "y": np.cos(400 * x) + 0.3 * rng.normal(size=1500)}
    with pytest.warns(bqr.BqrWarning, match="hold a pattern along"):
        bqr.Model("y ~ gp(x, basis=20)", data).fit(progressbar=False)


def test_rows_that_take_turns_give_the_fit_of_shuffled_rows(rng):
    x, turn = rng.uniform(size=30_000), np.arange(30_000) % 3
    y = np.cos(4 * x) + np.where(turn, 0.2 * rng.normal(size=30_000), -rng.gamma(2, size=30_000))
    data, new = pd.DataFrame({"x": x, "y": y}), {"x": np.linspace(0, 1, 9)}
    mean, sd = curves("y ~ gp(x)", data, new, [0.2])
    shuffled, _ = curves("y ~ gp(x)", data.sample(frac=1, random_state=1), new, [0.2])
    assert_allclose((shuffled - mean) / sd, 0, atol=0.1)


def test_a_tiny_fixed_amplitude_gives_flat_curves(rng):
    x = rng.uniform(size=500)
    data = {"x": x, "y": 20 * np.cos(5 * x) + rng.normal(size=500)}
    mean, _ = curves("y ~ gp(x, amplitude=0.01)", data, {"x": np.linspace(0, 1, 9)})
    assert np.ptp(mean, axis=1).max() < 0.5


def test_an_estimator_of_the_mean_is_not_scored_as_a_quantile(rng):
    model = bqr.Model("y ~ x", {"x": rng.uniform(size=60), "y": rng.normal(size=60)}, 0.2)
    trees = HistGradientBoostingRegressor(quantile=0.2, max_iter=2)
    with pytest.raises(ValueError, match="loss"):
        bqr.cross_validate({"bqr": model, "trees": trees}, cv=2, progressbar=False)


def test_a_strong_wave_gets_a_basis_to_suit_its_cycles():
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(size=2000), np.linspace(0.01, 0.99, 500)
    fit = bqr.Model("y ~ gp(x)", {"x": x, "y": rng.normal(np.sin(120 * x), 0.2)}).fit()
    assert fit._posterior.design.size < 300
    assert np.std(fit.predict({"x": grid})["mean"] - np.sin(120 * grid)) < 0.06
