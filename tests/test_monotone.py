"""Curves that only rise or only fall."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.isotonic import isotonic_regression

import bqr
from bqr._terms.monotone import _rising, mode

RISING = 'y ~ gp(x, monotone="increasing")'
GRID = {"x": np.linspace(-0.5, 1.5, 301)}


def table(rows=150):
    """A threshold with a gap in the data, flat enough on the left that a free curve dips."""
    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 0.8, rows), rng.uniform(size=rows)
    x += 0.2 * (x > 0.3)
    y = 6 * np.maximum(x - 0.5, 0) ** 2 + rng.normal(0, 0.3, rows)
    return pd.DataFrame({"x": x, "z": z, "g": np.arange(rows) % 2, "y": y})


def least_step(found, sign=1, rows=301):
    """The smallest step along x of the means and of the ends of the bands."""
    return np.diff(sign * found[["mean", "lower", "upper"]].to_numpy().T.reshape(-1, rows)).min()


@pytest.fixture(scope="module")
def fit():
    return bqr.Model(RISING, table(), [0.02, 0.5, 0.95]).fit(random_seed=0)


def test_the_projection_is_isotonic_regression():
    rows = np.random.default_rng(0).normal(size=(50, 12)) * np.linspace(1, 2, 12)
    variances = (rows - rows.mean(axis=1, keepdims=True)).var(axis=0)
    weights = 1 / (variances + variances.mean() / 2)
    expected = [isotonic_regression(row, sample_weight=weights) for row in rows]
    assert_allclose(_rising(rows), expected, atol=1e-7)


def test_the_mode_is_the_constrained_optimum():
    design, rng = bqr.Model(RISING[:-1] + ", basis=6)", table())._design, np.random.default_rng(0)
    draws = rng.normal(size=7) + rng.normal(size=(500, 7)) @ rng.normal(np.eye(7), 0.2)
    mean, precision = draws.mean(axis=0), np.linalg.inv(np.cov(draws.T, bias=True))
    steps = np.pad(np.diff(design.terms[1].mixing, axis=0), [(0, 0), (1, 0)])
    best = optimize.minimize(
        lambda u: (u - mean) @ precision @ (u - mean),
        np.zeros(7),
        constraints=optimize.LinearConstraint(steps, 0),
    )
    weights, distances = mode(design, draws)
    assert best.fun > 0.1
    assert_allclose(weights, best.x, atol=0.01)
    assert distances["gp(x)"] == pytest.approx(best.fun, rel=0.01)


def test_a_free_curve_dips_on_this_table():
    assert least_step(bqr.Model("y ~ gp(x)", table()).fit().predict(GRID)) < -1e-3


@pytest.mark.parametrize("options", [{}, {"simultaneous": True}, {"quantiles": [0.1, 0.7]}])
def test_means_and_bands_rise_between_the_rows_and_past_them(fit, options):
    assert least_step(fit.predict(GRID, **options)) >= 0


def test_each_draw_rises_and_none_cross(fit):
    draws = fit.predict_draws(GRID, draws=500)
    assert draws.diff("obs").min() >= 0
    assert draws.diff("tau").min() >= 0
    assert fit.derivative(GRID, "x")["lower"].min() >= 0


def test_a_simultaneous_band_holds_its_share_of_whole_draws(fit):
    new = {"x": np.linspace(0, 1, 40)}
    band, draws = (
        fit.predict(new, ci_prob=0.8, simultaneous=True),
        fit.predict_draws(new).to_numpy(),
    )
    lower, upper = (band[end].to_numpy().reshape(3, -1) for end in ("lower", "upper"))
    held = ((lower <= draws) & (draws <= upper)).all(axis=-1).mean(axis=(0, 1))
    assert held.min() == pytest.approx(0.8, abs=0.02)


def test_it_follows_the_truth_and_flags_where_there_are_no_rows(fit):
    x = np.array([-0.1, 0.1, 0.4, 0.6, 0.8, 0.95, 1.1])
    found = fit.predict({"x": x}, quantiles=0.5)
    assert_allclose(found["mean"][1:-1], 6 * np.maximum(x[1:-1] - 0.5, 0) ** 2, atol=0.15)
    assert found["extrapolated"].tolist() == [True, False, True, False, False, False, True]
    assert not [text for text in fit.diagnose() if "monotone" in text]


def test_past_the_data_it_goes_on_straight(fit):
    for end in table()["x"].agg(["min", "max"]):
        slopes = fit.derivative({"x": end + np.array([-1e-3, 1e-3])}, "x", quantiles=0.5)["mean"]
        assert_allclose(*slopes, rtol=0.1)


def test_a_row_is_the_same_alone_and_after_saving(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    alone = bqr.load(tmp_path / "fit.nc").predict({"x": [0.5]})
    assert_allclose(alone[["mean", "lower"]], fit.predict(GRID).loc[150, ["mean", "lower"]])


@pytest.mark.parametrize(
    ("calibrate", "options"),
    [
        (True, {}),
        (False, {"method": "vb"}),
        (True, {"method": "gibbs", "draws": 100, "chains": 2, "hyperparameters": "hold"}),
    ],
)
@pytest.mark.filterwarnings("ignore::bqr.ConvergenceWarning")
def test_it_falls_in_each_level_beside_other_terms(calibrate, options):
    data = table().assign(y=lambda d: np.sin(5 * d["z"]) - d["y"] * (1 + d["g"]))
    formula = "y ~ gp(x, by=g, monotone=decreasing) + gp(z)"
    fit = bqr.Model(formula, data, [0.05, 0.95], calibrate=calibrate).fit(random_seed=0, **options)
    for level in (0, 1):
        assert least_step(fit.predict(GRID | {"g": level, "z": 1.2}), -1) >= -1e-12


def test_a_few_doses_are_enough():
    data = table().assign(x=lambda d: (d["x"] > 0.7) * 1.0)
    found = bqr.Model(RISING, data).fit().predict(GRID)
    assert least_step(found) >= 0
    assert_allclose(found["mean"].iloc[[75, 225]], data.groupby("x")["y"].median(), atol=0.1)


def test_data_that_go_the_other_way_are_reported(tmp_path):
    with pytest.warns(bqr.BqrWarning, match=r"go against monotone= in gp\(x\), at τ = 0.5"):
        fit = bqr.Model(RISING, table().assign(y=lambda d: -d["y"])).fit()
    fit.save(tmp_path / "fit.nc")
    assert any("go against" in text for text in bqr.load(tmp_path / "fit.nc").diagnose())


def test_a_level_past_the_fitted_ones_warns(fit):
    with pytest.warns(bqr.BqrWarning, match="0.99 may not keep to it"):
        fit.predict({"x": [0.5]}, quantiles=0.99)


def test_draws_from_the_prior_rise():
    model = bqr.Model(RISING, table(), calibrate=False)
    assert model.prior_draws(GRID, draws=10, random_seed=0).diff("obs").min() >= 0


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ("gp(x, monotone=up)", "Unknown value of monotone 'up'"),
        ("gp(x, monotone=True)", "'increasing', 'decreasing'"),
        ("gp(x, z, monotone=increasing)", "one input"),
        ("gp(x, period=1, monotone=increasing)", "no period="),
        ("gp(x, monotone=increasing) + x:g", "could undo"),
        ("z:gp(x, monotone=increasing)", "no by= or monotone="),
        ("(gp(x, monotone=increasing) | g)", "plain gp"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(terms, cause):
    with pytest.raises(ValueError, match=cause):
        bqr.Model(f"y ~ {terms}", table())
