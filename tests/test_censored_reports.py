"""Tables, checks and plots of a censored response."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

import bqr

TAUS = [0.25, 0.5, 0.9]
FORMULA = "Surv(log(time), event) ~ x"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(31)
    x = rng.uniform(size=1500)
    y, end = 2 * x + 0.5 * rng.normal(size=1500), np.minimum(rng.uniform(0, 4, 1500), 2)
    return pd.DataFrame({"x": x, "y": y, "time": np.exp(np.minimum(y, end)), "event": y <= end})


@pytest.fixture(scope="module", params=[True, False], ids=["calibrated", "paper"])
def fit(request, data):
    return bqr.Model(FORMULA, data, TAUS, calibrate=request.param).fit(random_seed=0)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_quantile_beyond_all_follow_up_is_flagged_also_without_the_rows(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", include_data=False)
    bare = bqr.load(tmp_path / "fit.nc")
    table = bare.predict({"x": np.linspace(0.1, 0.9, 9)})
    assert 0 < table["extrapolated"].sum() < 9
    assert (table["extrapolated"] == (table["mean"] > 2)).all()
    ax = bare.plot(ax=Figure().subplots())
    solid, faint = (line.get_ydata() for line in ax.lines[2:4])
    assert np.nanmax(solid) <= 2 < np.nanmax(faint)
    assert "beyond the data" in legend(ax)
    (finding,) = fit.diagnose()
    assert "0.9 the quantile lies above every time that was followed up" in finding


def test_a_quantile_under_every_limit_is_flagged(data):
    limited = data.assign(
        value=data["y"].clip(0.3), status=np.where(data["y"] < 0.3, "left", "none")
    )
    fit = bqr.Model("censored(value, status) ~ x", limited[:400], 0.25, calibrate=False).fit()
    assert fit.predict({"x": [0.05, 0.9]})["extrapolated"].tolist() == [True, False]


def test_shares_below_are_those_of_the_hidden_values(data, fit):
    curves = fit.predict()["mean"].to_numpy().reshape(3, -1)
    hidden = (data["y"].to_numpy() < curves).mean(axis=1)
    np.testing.assert_allclose(fit.summary()["share_below"], hidden, atol=0.03)
    assert ((np.log(data["time"].to_numpy()) < curves).mean(axis=1) > hidden + 0.04).all()
    table = fit.calibration(bins=1)
    assert (table["below"] - 0.015 < hidden).all()
    assert (hidden < table["below"] + table["tied"] + 0.015).all()
    assert table["tied"].any() != fit.calibrate


def test_a_censored_rows_centile_spans_those_that_it_may_have(fit):
    table = fit.centile({"x": 0.5, "time": np.exp(1.0), "event": [True, False]})
    seen, censored = table.iloc[0], table.iloc[1]
    assert table["censored"].tolist() == [False, True]
    assert censored["mean"] == pytest.approx((1 + seen["mean"]) / 2, abs=0.002)
    assert censored["lower"] == pytest.approx(seen["mean"], abs=0.04)
    assert censored["upper"] > 0.97


def test_plots_mark_the_censored_rows(data, fit):
    ax = fit.plot(scale="response", ax=Figure().subplots())
    marked, seen = (c.get_offsets() for c in ax.collections if isinstance(c, PathCollection))
    np.testing.assert_allclose(marked, data.loc[~data["event"], ["x", "time"]])
    np.testing.assert_allclose(seen, data.loc[data["event"], ["x", "time"]])
    assert "censored: above the mark" in legend(ax)
    assert ax.get_ylabel() == "time"


def test_the_worm_of_a_right_censored_fit_is_flat(data):
    ax = bqr.Model(FORMULA, data, TAUS).fit(random_seed=0).plot_worm(bins=1, ax=Figure().subplots())
    z, deviations = ax.lines[0].get_data()
    assert np.abs(deviations[np.abs(z) <= 2]).max() < 0.15
