"""The plots draw the right numbers, for any formula, and keep users' text as text."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection, QuadMesh
from matplotlib.figure import Figure
from scipy import stats

import bqr

TAUS = [0.1, 0.5, 0.9]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(5), 201
    x = rng.uniform(1, 9, n)
    return pd.DataFrame(
        {
            "x": x,
            "z": x + rng.normal(size=n),
            "g": rng.choice(["a", "b"], n, p=[0.3, 0.7]),
            "k": rng.integers(0, 60, n),
            "day": pd.date_range("2021-01-01", periods=n, tz="Asia/Tokyo"),
            "wait": pd.to_timedelta(rng.uniform(0, 50, n), unit="h"),
            "y": np.sin(x) + rng.normal(0, 0.3, n),
        }
    )


@pytest.fixture(scope="module")
def fit(data):
    return bqr.Model("y ~ gp(x) + z + g", data, TAUS).fit(random_seed=0)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def points(ax):
    return next(c for c in ax.collections if isinstance(c, PathCollection)).get_offsets()


def test_plot_draws_predict_at_the_held_values(data, fit, ax):
    assert fit.plot(at={"g": "a"}, ci_prob=0.8, ax=ax) is ax
    x, drawn = ax.lines[0].get_data()
    expected = fit.predict({"x": x, "z": data["z"].median(), "g": "a"}, ci_prob=0.8)[: len(x)]
    np.testing.assert_allclose(drawn, expected["mean"])
    edge = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert [edge.min(), edge.max()] == pytest.approx([expected.lower.min(), expected.upper.max()])
    np.testing.assert_allclose(points(ax), data.loc[data["g"] == "a", ["x", "y"]])
    assert ax.get_title() == f"held at z = {data['z'].median():.4g}, g = a"
    assert "80% credible band for a curve" in legend(ax)


def test_transforms_of_one_column_move_together(data, ax):
    fit = bqr.Model("y ~ x + I(x**2) + log(x)", data).fit()
    x, drawn = fit.plot(ax=ax).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.predict({"x": x})["mean"])


@pytest.mark.parametrize(
    ("terms", "xlabel"),
    [
        ("1", "no inputs"),
        ("g", "g"),
        ("(1 | k)", "k"),
        ("z + gp(log(x), by=g)", "x"),
        ("gp(day, period=7) + wait", "day"),
        ("gp(wait) + (1 | k)", "wait (days)"),
        ("gp(x, z) + x:g", "x"),
        ("gp(k) + (1 | k)", "k"),
    ],
)
def test_every_formula_is_drawn_with_or_without_its_rows(data, terms, xlabel, tmp_path):
    fit = bqr.Model(f"y ~ {terms}", data, TAUS).fit()
    fit.save(tmp_path / "fit.nc", include_data=False)
    bare = bqr.load(tmp_path / "fit.nc")
    assert fit.plot_calibration(ax=Figure().subplots()).get_legend()
    for name in ("plot_quantile_function", "plot_effect", "plot_coefficients", "plot_fan", "plot"):
        whole, reduced = (getattr(f, name)(ax=Figure().subplots()) for f in (fit, bare))
        assert whole.get_xlabel()
        assert whole.get_ylabel()
        drawn = ([line for line in ax.lines if len(line.get_xdata())] for ax in (whole, reduced))
        for a, b in zip(*drawn, strict=True):
            assert np.isfinite(a.get_xydata()).all()
            np.testing.assert_allclose(a.get_xydata(), b.get_xydata())
    whole.figure.draw_without_rendering()
    assert whole.get_xlabel() == xlabel


def test_many_quantiles_and_rows_stay_readable():
    rng = np.random.default_rng(0)
    table = {"x": rng.uniform(size=6000), "y": rng.normal(size=6000)}
    ax = bqr.Model("y ~ x", table, np.arange(1, 20) / 20).fit().plot()
    assert len(legend(ax)) == 8
    assert "data (5,000 of 6,000 rows)" in legend(ax)
    assert len(points(ax)) == 5000
    plt.close(ax.figure)


def test_the_fan_chart_interpolates_a_plain_array(ax):
    taus, x = np.linspace(0.95, 0.05, 10), np.array([2.0, 0.0, 1.0])
    bqr.plots.fan_chart(x[:, None], stats.norm(x[:, None], 2).ppf(taus), taus, ax=ax)
    assert legend(ax) == ["5–95% of y", "25–75% of y", "median (interpolated)"]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [1, 1], [2, 2]], atol=1e-12)
    top = ax.collections[1].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(stats.norm(2, 2).ppf(0.75))


def test_the_quantile_function_is_predict_against_tau(fit, ax):
    at = {"x": [2.0, 7.0], "z": 3.0, "g": "b"}
    fit.plot_quantile_function(at, ax=ax)
    drawn = np.array([line.get_ydata() for line in ax.lines])
    np.testing.assert_allclose(drawn.T.ravel(), fit.predict(at)["mean"])
    assert legend(ax)[0] == "x = 2, z = 3, g = b"


def test_the_map_is_predict_and_is_blank_far_from_the_data(data, ax):
    fit = bqr.Model("y ~ gp(x, z)", data, TAUS).fit()
    fit.plot_surface(tau=0.9, ax=ax)
    values = next(c for c in ax.collections if isinstance(c, QuadMesh)).get_array()
    x, z = (np.linspace(data[name].min(), data[name].max(), 80) for name in "xz")
    assert values[35, 45] == pytest.approx(fit.predict({"x": x[45], "z": z[35]})["mean"].iloc[2])
    assert values.mask[0, -1]


def test_effects_coefficients_and_bounds_are_their_tables(fit):
    axes = Figure().subplots(3)
    x, drawn = fit.plot_effect("gp(x)", tau=0.9, ax=axes[0]).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.effects({"x": x}, term="gp(x)")["mean"][-len(x) :])
    drawn = fit.plot_coefficients("z", ax=axes[1]).lines[0].get_ydata()
    np.testing.assert_allclose(drawn, fit.coefficients().query("term == 'z'")["mean"])
    bound = fit.bound().query("tau == 0.1")["bound"].to_numpy()
    np.testing.assert_allclose(fit.plot_bound(ax=axes[2]).lines[0].get_ydata(), bound - bound[-1])


def test_users_text_is_never_read_as_mathematics(data):
    bad = r"_$\oops{$"
    table = data.assign(g=data["g"] + bad).rename(columns={c: bad + c for c in "xyzg"})
    fit = bqr.Model(f"`{bad}y` ~ gp(`{bad}x`, `{bad}z`) + `{bad}g`", table, TAUS).fit()
    for name in [name for name in dir(fit) if name.startswith("plot")]:
        getattr(fit, name)(ax=Figure().subplots()).figure.draw_without_rendering()
    ax = fit.plot(f"{bad}g", ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert sum("oops" in label for label in legend(fit.plot(ax=ax))) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, ax: fit.plot("xx", ax=ax), "Did you mean 'x'"),
        (lambda fit, ax: fit.plot(at={"zz": 1}, ax=ax), "Did you mean 'z'"),
        (lambda fit, ax: fit.plot(at={"x": 1}, ax=ax), "'x' varies"),
        (lambda fit, ax: fit.plot(at={"g": "c"}, ax=ax), "not seen"),
        (lambda fit, ax: fit.plot(by="z", ax=ax), "category for by="),
        (lambda fit, ax: fit.plot_fan(regions=[(0.01, 0.99)], ax=ax), "between 0.1 and 0.9"),
        (lambda fit, ax: fit.plot_surface("x", "g", ax=ax), "two different inputs"),
        (lambda fit, ax: fit.plot_coefficients("g", ax=ax), "Unknown coefficient"),
        (lambda fit, ax: bqr.plots.fan_chart([1], [[1, 2]], TAUS, ax=ax), "each of the 3"),
        (lambda fit, ax: bqr.plots.quantile_function(np.ones((9, 3)), TAUS, ax=ax), "limit is 7"),
    ],
)
def test_mistakes_are_named(fit, ax, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit, ax)


@pytest.mark.parametrize(
    "plot", ["plot", "plot_fan", "plot_calibration", "plot_coefficients", "plot_surface"]
)
def test_a_legend_can_be_extended(fit, plot, ax):
    before = legend(getattr(fit, plot)(ax=ax))
    ax.axhline(0, label="mine")
    ax.legend()
    ax.figure.draw_without_rendering()
    assert sorted(legend(ax)) == sorted([*before, "mine"])


@pytest.mark.filterwarnings("ignore:.*heavy ties")
@pytest.mark.parametrize("tied", [False, True])
def test_ties_are_in_the_legend_only_if_y_has_some(tied, ax):
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    table = {"x": x, "y": (x + noise).round() if tied else x + noise}
    # The calibrated model of counts shares tied rows out, and so has no range to show.
    fit = bqr.Model("y ~ x", table, TAUS, calibrate=not tied).fit()
    assert ("range that ties allow" in legend(fit.plot_calibration(ax=ax))) == tied


def test_return_levels_are_predicts_far_quantiles(data, ax):
    fit = bqr.Model("log(y) ~ 1", data.assign(y=np.exp(data["y"]))).fit(random_seed=0)
    fit.plot_return_levels(per_year=10, tail="lower", scale="response", ax=ax)
    years, drawn = ax.lines[0].get_data()
    table = fit.predict(data[:1], quantiles=1 / (10 * years), scale="response")[::-1]
    np.testing.assert_allclose(drawn, table["mean"].mask(table["extrapolated"]))
    assert np.isnan(drawn[years > 20.1]).all()
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[0], [40.2, np.exp(data["y"].min())])


def test_a_worm_is_the_z_scores_quantiles_less_a_normals(data, fit, ax):
    wider = data.assign(y=2 * data["y"])
    fit.plot_worm(wider, x="g", ax=ax)
    scores, deviations = ax.lines[0].get_data()
    z = fit.centile(wider.query("g == 'a'"))["z"]
    expected = np.quantile(z, stats.norm.cdf(scores), method="inverted_cdf")
    np.testing.assert_allclose(scores + deviations, expected)
    assert legend(ax)[:2] == ["g is a", "g is b"]


def test_the_derivative_and_other_levels_are_drawn_as_tabulated(data, fit):
    axes, at = Figure().subplots(2), {"z": 3.0, "g": "b"}
    x, drawn = fit.plot_derivative(per=10, at=at, ax=axes[0]).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.derivative({"x": x} | at, per=10)["mean"][: len(x)])
    assert "per 10 units of x" in axes[0].get_ylabel()
    x, drawn = fit.plot(at=at, quantiles=0.7, ax=axes[1]).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.predict({"x": x} | at, quantiles=0.7)["mean"])


def test_a_varying_coefficient_is_drawn_for_one_unit(data, ax):
    fit = bqr.Model("y ~ gp(x) + z:gp(x)", data).fit()
    x, drawn = fit.plot_effect("z:gp(x)", ax=ax).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.derivative({"x": x, "z": 1.0}, "z")["mean"], atol=1e-9)


def ticks(axis):
    """Return the ticks in view, and the numbers that their labels read."""
    axis.figure.draw_without_rendering()
    texts = [label.get_text().strip("×").replace(",", "") for label in axis.get_ticklabels()]
    return axis.get_ticklocs(), np.array([float(text.replace("−", "-")) for text in texts])


@pytest.mark.parametrize(
    ("response", "forward", "label"),
    [
        ("log(y)", np.log, "y (log scale)"),
        ("log10(y)", np.log10, "y (log scale)"),
        ("sqrt(y)", np.sqrt, "y (on the scale of sqrt(y))"),
        ("log(y + 0.1)", lambda y: np.log(y + 0.1), "y (on the scale of log(y + 0.1))"),
    ],
)
def test_a_transformed_response_is_ticked_in_the_datas_units(data, response, forward, label, ax):
    fit = bqr.Model(f"{response} ~ log(x)", data.assign(y=np.exp(2 * data["y"]))).fit()
    x, drawn = fit.plot(ax=ax).lines[0].get_data()
    np.testing.assert_allclose(drawn, fit.predict({"x": x})["mean"])
    places, values = ticks(ax.yaxis)
    assert len(places) > 3
    np.testing.assert_allclose(forward(values), places, atol=1e-9)
    assert all(float(f"{value:.2g}") == value for value in values)
    assert ax.get_ylabel() == label
    np.testing.assert_allclose(*ticks(ax.xaxis))


@pytest.mark.parametrize("response", ["I(y / 1000)", "I(1 / y)", "log(y / x)"])
def test_other_responses_keep_the_formulas_units(data, response, ax):
    bqr.Model(f"{response} ~ x", data.assign(y=np.exp(data["y"]))).fit().plot(ax=ax)
    assert ax.get_ylabel() == response


@pytest.mark.parametrize(("response", "link"), [("log(y)", "identity"), ("y", "log")])
def test_an_effect_on_a_logarithm_is_ticked_as_a_factor(data, response, link, ax):
    fit = bqr.Model(f"{response} ~ gp(x)", data.assign(y=np.exp(data["y"])), link=link).fit()
    places, factors = ticks(fit.plot_effect(ax=ax).yaxis)
    np.testing.assert_allclose(np.log(factors), places, atol=1e-9)
    assert "×1" in [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("plot", ["plot", "plot_fan"])
def test_outliers_are_marked_at_the_edge_of_a_frame_that_fits_the_curves(data, plot, ax):
    y = data["y"].mask(data.index == 3, 500).mask(data.index == 8, -90)
    getattr(bqr.Model("y ~ gp(x)", data.assign(y=y), TAUS).fit(), plot)(ax=ax)

    def marked():
        ax.figure.draw_without_rendering()
        lines = (line for line in ax.lines if len(line.get_xdata()))
        return {a.get_marker(): list(a.get_xdata()) for a in lines if a.get_marker() in "^v"}

    assert marked() == {"^": [data["x"][3]], "v": [data["x"][8]]}
    assert np.ptp(ax.get_ylim()) < 1.3 * np.ptp(data["y"])
    assert "data beyond the axis" in legend(ax)
    ax.set_ylim(-100, 100)
    assert marked() == {"^": [data["x"][3]]}


@pytest.mark.parametrize("plot", ["plot_effect", "plot_derivative", "plot_contrast"])
def test_plots_without_points_have_a_rug(data, fit, plot, ax):
    getattr(fit, plot)(ax=ax, **{"at": {"z": 3.0}} if plot != "plot_effect" else {})
    (rug,) = (c for c in ax.collections if isinstance(c, LineCollection))
    rows = data["g"] == "b" if plot == "plot_derivative" else slice(None)
    np.testing.assert_allclose(sorted(s[0, 0] for s in rug.get_segments()), sorted(data["x"][rows]))


def test_a_contrast_of_counts_is_the_difference_of_their_predictions(data, ax):
    y = np.random.default_rng(0).poisson(data["x"] + 0.5 * (data["g"] == "b"))
    fit = bqr.Model("y ~ x + g", data.assign(y=y)).fit(random_seed=0)
    x, drawn = fit.plot_contrast({"g": "b"}, {"g": "a"}, x="x", ax=ax).lines[0].get_data()
    b, a = (fit.predict({"x": x, "g": g})["mean"] for g in "ba")
    assert np.nanmax(np.abs(drawn - (b - a).to_numpy())) < 0.1
