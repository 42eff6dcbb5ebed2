"""What matters and by how much: importance, variance components and average effects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from statsmodels.formula.api import mixedlm

import bqr

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame(RANDOM.uniform(size=(600, 3)), columns=["x", "z", "idle"])
DATA["g"], DATA["treated"] = RANDOM.integers(100, size=600), RANDOM.uniform(size=600) < 0.5
HEIGHTS = 0.25 * RANDOM.normal(size=100)[DATA.g]
DATA["y"] = np.sin(5 * DATA.x) + DATA.z + HEIGHTS + 0.4 * RANDOM.normal(size=600)


@pytest.fixture(scope="module")
def fitted():
    return bqr.Model("y ~ gp(x) + z + gp(idle) + treated + (1 | g)", DATA, [0.25, 0.5]).fit()


def test_importance_is_the_sd_of_each_effect(fitted):
    table = fitted.importance()
    assert table.columns.tolist() == ["tau", "term", "mean", "sd", "lower", "upper", "p_value"]
    table = table.query("tau == 0.5").set_index("term")
    for term, values in {"gp(x)": np.sin(5 * DATA.x), "z": DATA.z, "(1 | g)": HEIGHTS}.items():
        assert abs(table["mean"][term] - values.std()) < 3 * table.sd[term] < 0.15
        assert table.p_value[term] < 0.01
    assert (table.p_value[["gp(idle)", "treated"]] > 0.05).all()


def test_the_test_of_one_coefficient_is_walds(fitted):
    row = fitted.coefficients().query("term == 'treated[True]'")
    found = fitted.importance().query("term == 'treated'").p_value
    np.testing.assert_allclose(found, 2 * norm.sf(abs(row["mean"] / row.sd)), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_variance_components_are_those_of_a_mixed_model():
    rng = np.random.default_rng(1)
    g, t = np.repeat(np.arange(120), 8), np.tile(np.arange(8) - 3.5, 120)
    height, slope = rng.multivariate_normal([0, 0], [[4, 0.6], [0.6, 0.25]], 120).T
    data = pd.DataFrame({"g": g, "t": t, "y": height[g] + slope[g] * t + rng.normal(size=960)})
    (a, b), (_, c) = mixedlm("y ~ t", data, groups=g, re_formula="~t").fit().cov_re.to_numpy()
    table = (
        bqr.Model("y ~ t + (t | g)", data).fit().variance_components().query("curve == 'median'")
    )
    assert table.effect.tolist() == ["height", "slope in t", "height, slope in t"]
    np.testing.assert_allclose(table.estimate, [a**0.5, c**0.5, b / (a * c) ** 0.5], rtol=0.06)
    with pytest.raises(ValueError, match="no group term"):
        bqr.Model("y ~ t", data).fit().variance_components()


def test_the_average_slope_of_a_line_is_its_coefficient(fitted):
    row, columns = fitted.coefficients().query("term == 'z'"), ["mean", "sd"]
    found = (
        fitted.derivative(x="z", average=True),
        fitted.contrast(DATA.assign(z=1.0), DATA.assign(z=0.0), average=True),
    )
    for table in found:
        np.testing.assert_allclose(table[columns], row[columns], rtol=0.06)


def test_an_average_takes_other_levels_and_a_link():
    fit = bqr.Model("y ~ gp(x) + z", DATA[["x", "z"]].assign(y=np.exp(DATA.y)), link="log").fit()
    rows, asked = DATA[:30], {"quantiles": [0.3, 0.5]}
    for ask in (partial(fit.derivative, rows, "z"), partial(fit.contrast, rows, rows.assign(z=0))):
        each = ask(**asked).groupby("tau")["mean"].mean()
        np.testing.assert_allclose(ask(average=True, **asked)["mean"], each, rtol=1e-6)


@pytest.mark.parametrize("as_array", [False, True])
def test_an_average_is_weighted_and_has_the_band_of_its_draws(as_array):
    data = DATA.drop(columns="g").assign(w=0.2 + DATA.x**2, y=DATA.y + 2 * DATA.x * DATA.treated)
    weights = data.w.to_numpy() if as_array else "w"
    fit = bqr.Model("y ~ gp(x, by=treated) + z", data, sampling_weights=weights).fit(random_seed=0)
    rows = data if as_array else data[:200]
    a, b = rows.assign(treated=True), rows.assign(treated=False)
    found = fit.contrast(a, b, average=True).iloc[0]
    assert found["mean"] == pytest.approx(np.average(fit.contrast(a, b)["mean"], weights=rows.w))
    draws = fit.predict_draws(pd.concat([a, b])).to_numpy()[0, :, 0].reshape(-1, 2, len(rows))
    draws = np.average(draws[:, 0] - draws[:, 1], 1, rows.w)
    assert found["sd"] == pytest.approx(draws.std(), rel=0.1)
    slope = np.average(fit.derivative(rows, "x")["mean"], weights=rows.w)
    assert fit.derivative(rows, "x", average=True)["mean"][0] == pytest.approx(slope, abs=1e-3)
