"""A plot draws each subject at the values that it has, and not at those of other subjects."""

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
