"""Figures and tables to print: panels, centiles' labels, contrasts, least squares, wide tables."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import bqr

TAUS = [0.1, 0.5, 0.9]
INTERVAL = ["mean", "sd", "lower", "upper"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(3), 400
    x, z, g = rng.uniform(1, 9, n), rng.normal(5, 2, n), rng.choice(["a", "b"], n)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": g,
            "k": rng.choice(list("abcdefghijkl"), n),
            "site": rng.integers(0, 100, n),
            "t": rng.permutation(n),
            "w": rng.integers(1, 4, n),
            "y": np.sin(x) * (1 + (g == "b")) + 0.5 * z + rng.normal(0, 0.1 * x),
        }
    )


@pytest.fixture(scope="module")
def smooth(data):
    return bqr.Model("y ~ gp(x, by=g) + z", data, TAUS).fit(random_seed=0)


@pytest.fixture(scope="module")
def linear(data):
    return bqr.Model("y ~ z + k", data, TAUS).fit(random_seed=0)


def least_squares(fit):
    return fit.coefficients(least_squares=True).query("tau.isna()").set_index("term")[INTERVAL]


@pytest.mark.filterwarnings("ignore:The weights or repeats")
@pytest.mark.parametrize("case", ["plain", "weights", "sampling", "cluster", "grouping", "serial"])
def test_least_squares_is_statsmodels(data, case):
    options, errors = {
        "weights": ({"weights": "w"}, {}),
        "sampling": ({"sampling_weights": "w"}, {}),
        "cluster": ({"cluster": "site"}, {}),
        "serial": ({"serial": "t"}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 25}}),
    }.get(case, ({}, {}))
    formula = "y ~ g + z + x + z:x"
    fit = bqr.Model(formula + " + (1 | site)" * (case == "grouping"), data, **options).fit()
    rows = data.loc[data.index.repeat(data["w"])] if case == "weights" else data.sort_values("t")
    if case in ("cluster", "grouping"):
        errors = {"cov_type": "cluster", "cov_kwds": {"groups": rows["site"]}}
    model = smf.wls(formula, rows, weights=rows["w"] if case == "sampling" else 1.0)
    peer, found = model.fit(**errors or {"cov_type": "HC1"}, use_t=True), least_squares(fit)
    np.testing.assert_allclose(found["mean"], peer.params, rtol=1e-8)
    if case == "serial":
        np.testing.assert_allclose(found["sd"], peer.bse * (400 / 395) ** 0.5, rtol=1e-8)
    else:
        np.testing.assert_allclose(found["sd"], peer.bse, rtol=1e-8)
        np.testing.assert_allclose(found[["lower", "upper"]], peer.conf_int(), rtol=1e-7)


def test_least_squares_beside_a_gp_is_that_beside_a_spline(data, smooth):
    peer = smf.ols("y ~ z + g * bs(x, df=15)", data).fit(cov_type="HC1")
    mean, sd = least_squares(smooth).loc["z", ["mean", "sd"]]
    assert mean == pytest.approx(peer.params["z"], abs=0.5 * sd)
    assert sd == pytest.approx(peer.bse["z"], rel=0.15)


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
def test_least_squares_refuses_what_it_cannot_know(data):
    fit = bqr.Model("y ~ x + z + twice", data.assign(twice=2 * data["z"])).fit()
    with pytest.warns(bqr.BqrWarning, match="cannot tell 'z'"):
        assert least_squares(fit)["mean"].isna().tolist() == [False, False, True, True]
    with pytest.raises(ValueError, match="censored"):
        least_squares(bqr.Model("Surv(y, seen) ~ z", data.assign(seen=data["w"] > 1)).fit())


def test_a_dozen_coefficients_get_a_panel_each_with_least_squares(linear):
    table = linear.coefficients(least_squares=True)
    panels = linear.plot_coefficients(least_squares=True).figure.axes
    assert [ax.get_title() for ax in panels] == table["term"].unique().tolist()[1:]
    for ax in panels:
        rows = table[table["term"] == ax.get_title()]
        np.testing.assert_allclose(ax.lines[0].get_ydata(), rows["mean"][:3])
        heights = [line.get_ydata()[0] for line in ax.lines[1:4]]
        np.testing.assert_allclose(heights, rows[["mean", "lower", "upper"]].iloc[3])


def test_one_axes_holds_all_coefficients_and_an_array_holds_panels(linear):
    ax, several = Figure().subplots(), Figure().subplots(2, 2)
    assert linear.plot_coefficients(ax=ax) is ax
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines[:12]}) == 12
    assert linear.plot_coefficients(["k[c]", "z"], ax=several) is several[0, 0]
    assert several[0, 1].get_title() == "z"
    assert len(linear.plot_coefficients(["k[c]", "z"]).figure.axes) == 1


def test_a_centile_chart_names_each_curve_in_each_groups_panel(data, smooth):
    levels = [0.004, 0.02, 0.11, 0.21, 0.49, 0.5, 0.51, 0.93, 0.996]
    names = ["0.4th", "2nd", "11th", "21st", "49th", "50th", "51st", "93rd", "99.6th"]
    figure = smooth.plot(ci_prob=None, quantiles=levels, at={"z": 5}, panels=True).figure
    figure.draw_without_rendering()
    assert figure.axes[0].get_ylim() == figure.axes[1].get_ylim()
    for ax, g in zip(figure.axes, "ab", strict=True):
        assert ax.get_title() == f"g = {g}"
        assert [text.get_text() for text in ax.texts] == names
        ends = smooth.predict({"x": data["x"].max(), "z": 5, "g": g}, quantiles=levels)
        np.testing.assert_allclose([text.xy for text in ax.texts], ends[["x", "mean"]])
        boxes = np.array([text.get_window_extent().extents for text in ax.texts])
        assert np.diff(boxes[:, 1]).min() > 8 / 72 * figure.dpi
        assert boxes[:, 2].max() < ax.bbox.x1
        (points,) = ax.collections
        np.testing.assert_allclose(points.get_offsets(), data.loc[data["g"] == g, ["x", "y"]])


def test_panels_take_more_levels_than_colours_and_keep_text_as_text(data):
    table = data.assign(k=data["k"] + r"$\oops{$")
    figure = bqr.Model("y ~ log(x) + k", table).fit().plot(panels=True).figure
    figure.draw_without_rendering()
    assert [ax.get_xscale() for ax in figure.axes] == ["log"] * 12


def test_a_contrast_is_drawn_as_tabulated(smooth, linear):
    x, drawn = smooth.plot_contrast({"g": "b"}, {"g": "a"}, quantiles=0.3).lines[0].get_data()
    a, b = ({"x": x, "z": 0, "g": g} for g in "ba")
    means = [smooth.predict(side, quantiles=0.3)["mean"] for side in (a, b)]
    # Each end of the axis is beyond the rows of one group, and is drawn apart.
    np.testing.assert_allclose(drawn[20:-20], (means[0] - means[1])[20:-20], atol=1e-3)
    ax, table = smooth.plot_contrast(a, b), smooth.contrast(a, b)[: len(x)]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), table["mean"].mask(table["extrapolated"]))
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == table["upper"].max()
    taus, drawn = linear.plot_contrast({"z": 6}, {"z": 4}).lines[0].get_data()
    np.testing.assert_allclose(taus, TAUS)
    np.testing.assert_allclose(drawn, 2 * linear.coefficients().query("term == 'z'")["mean"])


def test_the_calibration_plot_gives_room_to_the_first_centile():
    x, noise = np.random.default_rng(0).normal(size=(2, 4000))
    fit = bqr.Model("y ~ x", {"x": x, "y": x + noise}, [0.01, 0.5, 0.99]).fit()
    ax, table = fit.plot_calibration(), fit.calibration()
    limits = table[["lower_limit", "upper_limit"]].to_numpy()
    heights = (ax.transScale + ax.transLimits).transform([(0, y) for y in limits.ravel()])[:, 1]
    assert 0 < heights.min() < heights.max() < 1
    assert heights[1] - heights[0] > 0.08
    assert {0.01, 0.5, 0.99} <= set(ax.get_yticks())
    last = fit.plot_calibration(panels=True).figure.axes[2]
    np.testing.assert_allclose(last.lines[1].get_ydata(), table["below"][-8:])


def test_wide_tables_hold_the_long_ones(linear, smooth):
    long = linear.coefficients(least_squares=True)
    wide = linear.coefficients(least_squares=True, wide=True)
    assert wide.columns.tolist() == ["0.1", "0.5", "0.9", "least squares"]
    assert wide.index.tolist() == long["term"].unique().tolist()
    np.testing.assert_array_equal(wide.loc["z"], long.query("term == 'z'")["mean"])
    row = long.query("term == 'z' and tau == 0.9").iloc[0]
    text = linear.coefficients(wide="{mean:.2f} to {upper:.3f}").loc["z", "0.9"]
    assert text == f"{row['mean']:.2f} to {row['upper']:.3f}"

    new = {"x": [7, 2, 7, np.nan], "g": "a", "z": 5}
    wide = smooth.predict(new, quantiles=[0.97, 0.03], wide=True)
    assert wide.index.names == ["g", "x", "z"]
    assert wide.index[1] == ("a", 2, 5)
    np.testing.assert_array_equal(wide["0.97"], smooth.predict(new, quantiles=0.97)["mean"])
    with pytest.warns(bqr.BqrWarning, match="3 of the table's 6 cells are extrapolated"):
        smooth.predict(new | {"x": [5, 50]}, wide=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.coefficients(wide="{estimate}"), "may name mean"),
        (lambda fit: fit.coefficients(wide="mean"), "no field"),
        (lambda fit: fit.plot(panels=True, ax=Figure().subplots()), "need 2 axes"),
        (lambda fit: fit.plot(panels=True, at={"g": "a"}), "need a category"),
        (lambda fit: fit.plot(ci_prob=None, simultaneous=True), "asks for bands"),
        (lambda fit: fit.plot_contrast({"g": "a"}, {"z": 1}), "the same inputs"),
        (lambda fit: fit.plot_contrast({"x": 2}, {"x": 3}, x="x"), "cannot vary"),
        (lambda fit: fit.plot_contrast({"x": [2, 3]}, {"x": [3, 4]}), "alike in both"),
    ],
)
def test_mistakes_are_named(smooth, call, message):
    with pytest.raises(ValueError, match=message):
        call(smooth)


@pytest.mark.parametrize("layout", [None, "constrained"])
@pytest.mark.parametrize("title", [None, "My own"])
@pytest.mark.parametrize("formula", ["y ~ x * g + z", "y ~ x * g"])
def test_a_legend_on_small_axes_covers_no_curve_and_no_title(data, formula, layout, title):
    figure = Figure(figsize=(4.5, 4), layout=layout)
    ax = bqr.Model(formula, data, TAUS).fit().plot(ax=figure.subplots())
    if title:
        ax.set_title(title)
    figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert not box.overlaps(ax.title.get_window_extent())
    assert figure.bbox.contains(*box.p0)
    assert figure.bbox.contains(*box.p1)
    for line in ax.lines:
        assert not box.count_contains(line.get_transform().transform(line.get_xydata()))


@pytest.mark.parametrize(("tail", "sign"), [("upper", -1), ("lower", 1)])
def test_return_levels_of_intervals_hold_the_record_that_they_hide(tail, sign):
    rng = np.random.default_rng(0)
    y = rng.gumbel(20, 5, 80)
    table = {"low": y - rng.uniform(0, 4, 80), "high": y + rng.uniform(0, 4, 80)}
    ax = bqr.Model("between(low, high) ~ 1", table).fit().plot_return_levels(tail=tail)
    (lines,) = (c for c in ax.collections if isinstance(c, LineCollection))
    (periods, low), (_, high) = np.transpose(lines.get_segments(), (1, 2, 0))
    record = sign * np.sort(sign * y)[:40]
    np.testing.assert_allclose(periods, 80 / (np.arange(40) + 0.5))
    assert ((low <= record) & (record <= high) & (high - low < 8)).all()
