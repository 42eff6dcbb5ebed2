"""Coefficients, and each term's effect."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import bqr
from bqr._posterior.weights import DrawnWeights

RICH = "y ~ gp(x, by=g) + gp(z) + a*h + (1 | k)"


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(4), 600
    table = pd.DataFrame(
        {
            "x": rng.uniform(0, 6, n),
            "z": rng.normal(5, 2, n),
            "a": rng.normal(-3, 1, n),
            "g": rng.choice(["p", "q", "r"], n),
            "h": rng.choice(["u", "v"], n),
            "k": rng.integers(0, 60, n),
            "count": rng.integers(1, 4, n),
        }
    )
    signal = np.sin(table["x"]) * (1 + (table["g"] == "q")) + 0.5 * table["z"] + table["a"]
    return table.assign(y=signal + 2 * (table["g"] == "r") + rng.normal(0, 0.5, n))


@pytest.fixture(scope="module")
def fit(data):
    return bqr.Model(RICH, data, [0.2, 0.8], noncrossing=False, weights="count").fit(random_seed=0)


def column_for(label, data):
    values = np.ones(len(data))
    for part in [] if label == "Intercept" else label.split(":"):
        name, _, level = part.rstrip("]").partition("[")
        values = values * (data[name] == level if level else data[name])
    return values


def test_engel_coefficients_agree_with_statsmodels():
    engel = bqr.datasets.load("engel")
    table = bqr.Model("foodexp ~ income", engel, [0.25, 0.75], calibrate=False).fit().coefficients()
    for tau, block in table.groupby("tau"):
        oracle = smf.quantreg("foodexp ~ income", engel).fit(q=tau).params
        assert block["term"].tolist() == oracle.index.tolist()
        assert (np.abs(block["mean"] - oracle.to_numpy()) < block["sd"]).all()


@pytest.mark.parametrize("terms", ["x*z", "x*g", "g*h", "x:g", "g + x:g", "x*g*h", "x + x:z"])
def test_coefficients_are_those_of_patsys_design(data, terms):
    fit = bqr.Model(f"y ~ {terms}", data, 0.3).fit()
    oracle = smf.ols(f"y ~ {terms}", data.assign(y=fit.predict()["mean"])).fit().params
    expected = {frozenset(k.replace("[T.", "[").split(":")): v for k, v in oracle.items()}
    table = fit.coefficients()
    found = {frozenset(k.split(":")): v for k, v in zip(table["term"], table["mean"], strict=True)}
    assert found == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("terms", ["x:z + x:a + x:z:a", "g:h", "g:h + x:g:h"])
def test_coefficients_rebuild_the_curve_when_margins_are_missing(data, terms):
    fit = bqr.Model(f"y ~ {terms}", data).fit()
    rebuilt = sum(r.mean * column_for(r.term, data) for r in fit.coefficients().itertuples())
    np.testing.assert_allclose(rebuilt, fit.predict()["mean"], atol=1e-8)


def test_the_intercept_is_the_curve_at_zero(data):
    fit = bqr.Model("y ~ z + g", data).fit()
    figures = ["mean", "sd", "lower", "upper"]
    at_zero = fit.predict({"z": 0.0, "g": "p"}, ci_prob=0.8)[figures]
    np.testing.assert_allclose(fit.coefficients(ci_prob=0.8)[figures].head(1), at_zero)


def test_effects_add_up_to_the_curve_also_beyond_the_data(data, fit):
    new = data.head(30).assign(x=np.linspace(-3, 9, 30), k=np.arange(45, 75))
    table = fit.effects(new)
    total = table["mean"].to_numpy().reshape(table["term"].nunique(), -1).sum(axis=0)
    np.testing.assert_allclose(total, fit.predict(new)["mean"], atol=1e-8)


def test_coefficients_and_the_other_effects_add_up_to_the_curve(data, fit):
    linear = fit.coefficients().query("tau == 0.8")
    total = sum(row.mean * column_for(row.term, data) for row in linear.itertuples())
    for term in ["gp(x, by=g)", "gp(z)", "(1 | k)"]:
        total = total + fit.effects(term=term).query("tau == 0.8")["mean"]
    np.testing.assert_allclose(total, fit.predict().query("tau == 0.8")["mean"], atol=1e-6)


def test_effects_are_centred_on_the_weighted_rows(data, fit):
    for term, groups in [("gp(x, by=g)", data["g"]), ("gp(z)", 0), ("g", 0), ("a:h", 0)]:
        effect = fit.effects(term=term).query("tau == 0.2")["mean"]
        sums = (effect * data["count"]).groupby(pd.Series(groups, data.index)).sum()
        np.testing.assert_allclose(sums / len(data), 0, atol=1e-5)


def test_an_effects_band_is_that_of_centred_draws(data):
    fit = bqr.Model("y ~ gp(x)", data).fit(random_seed=0)
    draws = fit.predict_draws(draws=4000).to_numpy()[0, :, 0]
    centred = draws - draws.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(fit.effects(term="gp(x)")["sd"], centred.std(axis=0), rtol=0.06)


def test_drawn_weights_give_the_same_tables(data, fit):
    draws = fit._posterior.draw_weights(np.random.default_rng(0), 3000)
    weights = DrawnWeights(draws.with_groups(np.arange(fit._posterior.design.shape[1]))[None])
    drawn = bqr.Fit(replace(fit._posterior, weights=weights), fit._record)
    for tabulate in (bqr.Fit.coefficients, lambda fit: fit.effects(data.head(3))):
        exact, sampled = tabulate(fit), tabulate(drawn)
        assert (np.abs(sampled["mean"] - exact["mean"]) < 0.1 * exact["sd"]).all()
        np.testing.assert_allclose(sampled["sd"], exact["sd"], rtol=0.07)


def test_tables_survive_without_the_rows(data, fit, tmp_path):
    fit.save(tmp_path / "fit.nc", include_data=False)
    bare = bqr.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bare.coefficients(), fit.coefficients())
    pd.testing.assert_frame_equal(bare.effects(data.head()), fit.effects(data.head()))
    pd.testing.assert_frame_equal(bare.sigma(), fit.sigma())
    pd.testing.assert_frame_equal(
        bare.summary(), fit.summary()[bare.summary().columns], check_frame_type=False
    )
    assert "without its rows" in repr(bare.diagnose())
    with pytest.raises(ValueError, match="without its training rows"):
        bare.effects()


def test_one_term_needs_only_its_own_inputs(fit):
    assert len(fit.effects({"z": [1.0, 2.0]}, term="gp(z)")) == 4
    with pytest.raises(ValueError, match=r"Did you mean 'gp\(z\)'"):
        fit.effects(term="gp(zz)")


def test_tables_follow_the_formula_when_a_category_has_many_levels(data, tmp_path):
    bqr.Model("y ~ C(k) + z + a", data).fit().save(tmp_path / "fit.nc")
    fit = bqr.load(tmp_path / "fit.nc")
    levels = [f"k[{level}]" for level in range(1, 60)]
    assert fit.coefficients()["term"].tolist() == ["Intercept", *levels, "z", "a"]
    assert fit.effects(data[:1])["term"].tolist() == ["Intercept", "k", "z", "a"]
