"""Rows that lack an input, in a fit and in its predictions."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bqr

FORMULAS = ["y ~ .", "y ~ gp(x) + z + g"]


def draw(seed, n, missing):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.uniform(size=n), "z": rng.normal(size=n)})
    table["g"] = rng.choice(list("abc"), n)
    y = 2 * np.sin(5 * table.x) + 0.3 * table.z + 1.5 * (table.g == "a") + 0.3 * rng.normal(size=n)
    return table.mask(rng.uniform(size=table.shape) < missing).assign(y=y)


def fit(formula, data):
    return bqr.Model(formula, data, [0.1, 0.5, 0.9], missing="keep").fit(random_seed=0)


def held(fitted, rows):
    table = fitted.prediction_interval(rows)
    return ((table.lower < rows.y) & (rows.y < table.upper)).mean()


@pytest.fixture(scope="module", params=FORMULAS)
def gappy(request):
    return fit(request.param, draw(0, 1200, 0.15))


def test_intervals_hold_their_share_with_and_without_the_input(gappy):
    new = draw(1, 4000, 0.15)
    assert gappy.predict()["mean"].notna().sum() == 3 * 1200
    for rows in (new[new.x.isna()], new[new.g.isna()], new.dropna()):
        assert held(gappy, rows) == pytest.approx(0.8, abs=0.08)


def test_reports_plots_and_files_take_the_gaps(gappy, tmp_path):
    rows = draw(0, 1200, 0.15)
    assert not any("pattern" in finding for finding in gappy.diagnose())
    slopes = gappy.derivative(x="x", quantiles=0.5)
    np.testing.assert_array_equal(slopes["mean"].isna(), rows.x.isna())
    total = gappy.effects().query("tau == 0.5")["mean"].to_numpy().reshape(-1, 1200).sum(axis=0)
    np.testing.assert_allclose(total, gappy.predict(quantiles=0.5)["mean"], atol=1e-8)
    assert gappy.calibration(x="x").query("tau == 0.5").rows.sum() == rows.x.count()
    for ax in (gappy.plot("x"), gappy.plot_fan("x"), gappy.plot_surface("x", "z")):
        assert ax.has_data()
    plt.close("all")
    gappy.save(tmp_path / "fit.nc")
    loaded = bqr.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.importance(), gappy.importance())
    lazy = gappy.predict(dd.from_pandas(rows, 2)).compute()
    np.testing.assert_allclose(lazy["mean"], loaded.predict()["mean"])


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_column_that_had_no_gaps_widens_the_interval_by_its_importance(formula):
    fitted, new = fit(formula, draw(2, 600, 0)), draw(3, 1500, 0)
    for name in "xzg":
        assert held(fitted, new.assign(**{name: np.nan})) == pytest.approx(0.8, abs=0.1)
    table = fitted.predict(new[:2].assign(x=[0.5, np.nan]), quantiles=0.5)
    assert table.extrapolated.tolist() == [False, True]


@pytest.mark.parametrize("missing", [0, 0.15])
def test_under_a_dot_an_unseen_level_is_missing_and_flagged(missing):
    fitted = fit("y ~ .", draw(4, 300, missing))
    table = fitted.predict({"x": [0.5] * 3, "z": [0.0] * 3, "g": ["new", None, "a"]}, quantiles=0.5)
    assert table["mean"].iloc[0] == pytest.approx(table["mean"].iloc[1])
    assert table.extrapolated.tolist() == [True, not missing, False]


@pytest.mark.parametrize("lacking", ["x", "y"])
def test_a_level_of_only_dropped_rows_gives_nan(lacking):
    data = draw(5, 100, 0)
    data.loc[0, [lacking, "g"]] = np.nan, "rare"
    with pytest.warns(bqr.BqrWarning, match="Dropped 1"):
        fitted = bqr.Model("y ~ x + g", data).fit()
    assert fitted.predict(data)["mean"].isna().tolist() == [True] + [False] * 99
    with pytest.raises(ValueError, match="has not seen"):
        fitted.predict(data.assign(g="other"))


def test_a_line_keeps_its_coefficient():
    rng = np.random.default_rng(6)
    x = rng.normal(size=800)
    data = {"x": np.where(np.arange(800) % 4, x, np.nan), "y": 2 * x + 0.5 * rng.normal(size=800)}
    table = fit("y ~ x", data).coefficients().query("term == 'x'")
    assert (abs(table["mean"] - 2) < 3 * table.sd).all()


def test_a_bad_value_is_named():
    with pytest.raises(ValueError, match="'drop', 'keep'"):
        bqr.Model("y ~ x", draw(0, 20, 0), missing="impute")
