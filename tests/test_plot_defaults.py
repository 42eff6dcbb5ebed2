"""What a plot chooses by itself: its input, its term, its axis, and the other inputs' values."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bqr

G, T = np.divmod(np.arange(80), 10)
DATA = pd.DataFrame({"g": G, "t": T, "diet": np.where(G < 5, "lean", "rich"), "entry": G % 3})
NOISE = np.random.default_rng(0).normal(size=80)

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def fitted(terms, data=DATA):
    data = data.assign(y=T + 40 * (data["diet"] == "rich") + 20 * data["entry"] + NOISE)
    return bqr.Model(f"y ~ {terms}", data).fit(), data


def height(ax):
    return np.mean(ax.lines[0].get_ydata())


def points(ax):
    return sum(len(marks.get_offsets()) for marks in ax.collections if marks.get_sizes().size)


@pytest.mark.parametrize(
    "terms", ["t + diet + entry + (t | g)", "t + (1 | diet/g)", "t + entry + (1 | diet) + (1 | g)"]
)
def test_each_panel_has_its_subjects_own_values(terms):
    fit, data = fitted(terms)
    panels = fit.plot(by="g", panels=True).figure.axes
    np.testing.assert_allclose(list(map(height, panels)), data.groupby("g")["y"].mean(), atol=2)
    assert list(map(points, panels)) == [10] * 8


def test_one_subject_who_changes_diet_does_not_move_the_others():
    fit, data = fitted(
        "t + diet + entry + (1 | g)", DATA.assign(diet=DATA["diet"].shift(3).bfill())
    )
    panels = fit.plot(by="g", panels=True).figure.axes
    np.testing.assert_allclose(height(panels[7]), data["y"][G == 7].mean(), atol=2)
    assert points(panels[5]) == 3


def test_a_subject_in_at_has_its_own_values_unless_others_are_given():
    fit, data = fitted("t + diet + entry + (1 | g)")
    own = fit.plot(at={"g": 7})
    assert height(own) == pytest.approx(data["y"][G == 7].mean(), abs=2)
    assert "diet = rich" in own.get_title()
    assert height(own) - height(fit.plot(at={"g": 7, "diet": "lean"})) == pytest.approx(40, abs=2)


def test_slopes_are_those_of_each_subjects_own_level():
    data = DATA.assign(y=T * np.where(G < 5, 1, 5) + NOISE)
    fit = bqr.Model("y ~ t * diet + (1 | g)", data).fit()
    panels = fit.plot_derivative(by="g", panels=True).figure.axes
    np.testing.assert_allclose(list(map(height, panels)), [1] * 5 + [5] * 3, atol=0.3)


@pytest.mark.parametrize(("terms", "unnamed"), [("t + (t | g)", {}), (".", {"g": None})])
def test_many_groups_are_drawn_as_one_population(terms, unnamed):
    data = pd.DataFrame({"g": G.astype(str), "t": T, "y": T + 5 * G + NOISE})
    fit = bqr.Model(f"y ~ {terms}", data, [0.1, 0.9]).fit(random_seed=0)
    ax = fit.plot()
    (t, low), (_, high) = (line.get_data() for line in ax.lines[:2])
    np.testing.assert_allclose(np.r_[low, high], fit.predict({"t": t} | unnamed)["mean"])
    assert (high - low).min() > 20
    assert (ax.get_title(), points(ax)) == ("over all levels of g", 80)
    t, slopes = fit.plot_derivative().lines[0].get_data()
    np.testing.assert_allclose(slopes, fit.derivative({"t": t} | unnamed)["mean"][: len(t)])
    low, high = (line.get_ydata() for line in fit.plot(at={"g": "3"}).lines[:2])
    assert (high - low).max() < 5


def test_a_dot_is_drawn_by_importance_and_not_by_the_order_of_its_columns():
    rng = np.random.default_rng(0)
    weak, flag, medium, strong, noise = rng.normal(size=(5, 300))
    columns = {"weak": weak, "flag": 1.0 * (flag > 0), "medium": medium, "strong": strong}
    data = pd.DataFrame(columns | {"kind": rng.choice(["a", "b"], 300)})
    data["y"] = weak + 20 * data["flag"] + 2 * medium + 4 * strong + noise
    fit = bqr.Model("y ~ .", data).fit()
    assert fit.plot_effect().get_xlabel() == "flag"
    for ax in (fit.plot(), fit.plot_fan(quantiles=[0.1, 0.9]), fit.plot_calibration()):
        assert ax.get_xlabel() == "strong"
    assert "kind = " in fit.plot(at={"weak": 0, "flag": 0}).get_title()
    ax = fit.plot_surface()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("strong", "medium")
    written = bqr.Model("y ~ gp(weak) + .", data).fit()
    assert written.plot().get_xlabel() == written.plot_effect().get_xlabel() == "weak"


@pytest.mark.parametrize(
    ("growth", "zeros", "scale"), [(0.6, 0, "log"), (0.1, 0, "linear"), (0.6, 20, "linear")]
)
def test_a_log_link_gets_a_log_axis_for_a_steep_curve_with_no_zeros(growth, zeros, scale):
    y = np.exp(growth * T + 0.2 * NOISE) * (np.arange(80) >= zeros)
    assert bqr.Model("y ~ t", {"t": T, "y": y}, link="log").fit().plot().get_yscale() == scale
