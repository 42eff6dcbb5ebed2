"""Derivatives of the curves, joint draws of the coefficients, and the test of equal slopes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bqr
from bqr._posterior.weights import DrawnWeights

TAUS = [0.25, 0.5, 0.75]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(21)
    x, z, e = rng.uniform(1, 3, 5000), *rng.normal(size=(2, 5000))
    day = pd.Timestamp("2000-01-01") + pd.to_timedelta(np.round(3652.5 * x), unit="D")
    return pd.DataFrame(
        {"x": x, "z": z, "day": day, "y": 2 * x + z + e, "wave": np.sin(3 * x) + 0.2 * x * e}
    )


@pytest.fixture(scope="module")
def lines(data):
    return bqr.Model("y ~ x + z", data, TAUS).fit(random_seed=0)


def test_a_derivative_is_the_slope_of_predict_and_of_its_draws(data):
    fit = bqr.Model("wave ~ gp(log(x))", data[:500], TAUS).fit(random_seed=0)
    x, step = np.array([1.2, 2.0, 2.9]), 1e-4
    table = fit.derivative({"x": x}, "x")
    assert list(table) == list(fit.predict({"x": x}))
    means = fit.predict({"x": x + step})["mean"] - fit.predict({"x": x - step})["mean"]
    np.testing.assert_allclose(table["mean"], means / (2 * step), rtol=1e-4)
    draws = fit.predict_draws({"x": np.r_[x - step, x + step]}, draws=4000).to_numpy()[0]
    sd = (draws[..., 3:] - draws[..., :3]).std(axis=0).ravel() / (2 * step)
    np.testing.assert_allclose(table["sd"], sd, rtol=0.06)
    true = 3 * np.cos(3 * table["x"]) + 0.2 * special.ndtri(table["tau"])
    assert (np.abs(table["mean"] - true) < 3 * table["sd"]).all()
    assert (fit.derivative({"x": x}, simultaneous=True)["upper"] > table["upper"]).all()


@pytest.mark.parametrize(
    "options", [{}, {"quantiles": [0.6, 0.99]}, {"scale": "response"}], ids=str
)
def test_any_curve_that_predict_gives_has_its_derivative(data, options):
    rng, g = np.random.default_rng(1), np.arange(400) % 20
    table = data[:400].assign(
        g=g, y=lambda t: np.exp(t["wave"] + t["x"] * rng.normal(0, 0.3, 20)[g])
    )
    fit = bqr.Model("log(y) ~ gp(x) + (x | g)", table, TAUS).fit(random_seed=0)
    x, step = np.array([1.3, 2.6, 3.4]), 1e-3
    for group in ({}, {"g": 3}):
        found, sides = (
            fit.derivative({"x": x} | group, **options),
            {"x": np.r_[x - step, x + step]} | group,
        )
        means = np.diff(fit.predict(sides, **options)["mean"].to_numpy().reshape(-1, 2, 3), axis=1)
        np.testing.assert_allclose(found["mean"], means.ravel() / (2 * step), rtol=2e-3, atol=1e-4)
        draws = fit.predict_draws(sides, draws=4000, **options).to_numpy()[0]
        ends = np.quantile(draws[..., 3:] - draws[..., :3], [0.16, 0.84], axis=0) / (2 * step)
        np.testing.assert_allclose(found["sd"], np.ptp(ends, axis=0).ravel() / 2, rtol=0.1)


def test_where_lines_are_sorted_their_slopes_are_too(data):
    fit = bqr.Model("wave ~ x", data[:500].eval("wave = x * (y - 2 * x - z)"), TAUS).fit()
    slopes = fit.coefficients().query("term == 'x'")["mean"].to_numpy()
    np.testing.assert_allclose(fit.derivative({"x": 2.0})["mean"], slopes)
    np.testing.assert_allclose(fit.derivative({"x": -500.0})["mean"], slopes[::-1])


def test_a_trend_is_for_a_day_or_for_the_span_given(data):
    fit = bqr.Model("y ~ day", data[:500]).fit()
    daily, decadal = fit.derivative(data[:1]), fit.derivative(data[:1], per="3652.5D")
    assert (daily.attrs["per"], decadal.attrs["per"]) == ("day", "3652.5 days")
    assert daily["mean"].item() == pytest.approx(fit.coefficients()["mean"][1])
    np.testing.assert_allclose(decadal[["mean", "sd"]], 3652.5 * daily[["mean", "sd"]])
    with pytest.raises(ValueError, match="per= must be"):
        fit.derivative(per="decade")


def test_coefficient_draws_have_the_joint_law_of_regression_quantiles(data, lines):
    draws, table = lines.coefficient_draws(draws=20_000), lines.coefficients()
    assert draws.dims == ("chain", "draw", "tau", "term")
    flat = draws.to_numpy().reshape(20_000, -1)
    assert (np.abs(flat.mean(axis=0) - table["mean"]) < 0.03 * table["sd"]).all()
    np.testing.assert_allclose(flat.std(axis=0), table["sd"], rtol=0.03)
    # Koenker and Bassett: the correlation is (τ₁ − τ₁τ₂)/√(τ₁(1 − τ₁)τ₂(1 − τ₂)).
    found = np.corrcoef(draws.sel(term="x").to_numpy()[0].T)
    np.testing.assert_allclose(found[0, 1:], [3**-0.5, 1 / 3], atol=0.03)


def test_the_draws_of_lines_keep_their_covariance_with_stage_1(lines):
    weights = lines._posterior.weights
    draws = weights.draw(np.random.default_rng(0), 40_000)
    drawn, normals = draws.dense, draws.normals
    for k, (whole, part) in enumerate(zip(weights.marginals, weights.inherited, strict=True)):
        covariance = (drawn[0, :, k] - whole.mean).T @ normals[0] / 40_000
        assert (0.08 * np.sqrt(whole.variances()) > np.abs(covariance - part.root).T).all()


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ gp(x) + z"])
def test_equal_slopes_is_walds_test_on_the_draws(data, formula):
    fit = bqr.Model(formula, data[:400], TAUS).fit(random_seed=0)
    table = fit.equal_slopes()
    gaps = fit.coefficient_draws(draws=40_000).diff("tau").to_numpy()[0, :, :, 1:]
    for name, own in (("z", gaps[..., -1]), ("all", gaps.reshape(len(gaps), -1))):
        statistic = own.mean(axis=0) @ np.linalg.solve(np.cov(own.T), own.mean(axis=0))
        assert table.loc[name, "statistic"] == pytest.approx(statistic, rel=0.06, abs=0.03)
        assert table.loc[name, "df"] == own.shape[1]


def test_equal_slopes_keeps_parallel_lines_and_rejects_engels(lines):
    assert lines.equal_slopes().index.tolist() == ["x", "z", "all"]
    assert (lines.equal_slopes()["p_value"] > 0.05).all()
    engel = bqr.Model("foodexp ~ income", bqr.datasets.load("engel"), TAUS).fit()
    assert (engel.equal_slopes()["p_value"] < 0.01).all()


def test_a_samplers_independent_levels_are_coupled_for_the_test(lines):
    rng, marginals = np.random.default_rng(1), lines._posterior.weights.marginals
    draws = np.stack([q.draw(rng, (1, 20_000)) for q in marginals], axis=2)
    drawn = bqr.Fit(replace(lines._posterior, weights=DrawnWeights(draws)), lines._record)
    np.testing.assert_allclose(drawn.equal_slopes(), lines.equal_slopes(), rtol=0.1, atol=0.05)


def test_a_samplers_coefficient_draws_are_joint_across_levels(data):
    model = bqr.Model("y ~ x", data[:400], TAUS)
    sampled = model.fit("gibbs", draws=1000, tune=100, chains=2, random_seed=0)
    gaps = [
        fit.coefficient_draws(draws=4000, random_seed=0).diff("tau").std(["chain", "draw"])
        for fit in (sampled, model.fit(random_seed=0))
    ]
    np.testing.assert_allclose(*gaps, rtol=0.08)


def test_equal_slopes_needs_levels_and_slopes_and_calibration(data):
    for formula, taus in (("y ~ x", 0.5), ("y ~ 1", TAUS)):
        with pytest.raises(ValueError, match="at least two quantiles, and a linear"):
            bqr.Model(formula, data[:50], taus).fit().equal_slopes()
    with pytest.warns(bqr.BqrWarning, match="not to be trusted"):
        bqr.Model("y ~ x", data[:50], TAUS, calibrate=False).fit().equal_slopes()


def test_lines_with_a_category_of_many_levels_are_drawn_as_tabulated():
    rng, g = np.random.default_rng(0), np.arange(480) % 60
    x = rng.normal(size=len(g))
    table = {"x": x, "g": g, "y": x + np.sin(g) + rng.normal(size=len(g))}
    fit = bqr.Model("y ~ x + C(g)", table, [0.3, 0.6]).fit(random_seed=0)
    sd = fit.coefficient_draws(draws=3000).std(["chain", "draw"]).to_numpy().ravel()
    # The sd of 3,000 draws has a relative error of 0.013, and this allows five times that.
    np.testing.assert_allclose(sd, fit.coefficients()["sd"], rtol=0.065)
