"""Clusters, times, sampling weights and censoring, as they are read or refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr

ROWS = np.arange(120)
DAYS = pd.date_range("2021", periods=120)


def table(**columns):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=120)
    return pd.DataFrame({"x": x, "g": ROWS // 4, "y": 5 + x + rng.normal(size=120)} | columns)


def bands(formula, data, **options):
    fit = bqr.Model(formula, data, [0.3, 0.6], **options).fit(progressbar=False)
    return fit.predict({"x": [0.2, 0.8]})[["mean", "sd"]]


@pytest.mark.parametrize(
    ("argument", "values", "cause"),
    [
        ("cluster", "a", "at least 3 clusters"),
        ("cluster", None, "Every row has a missing value, in 'c'"),
        ("serial", 3, "needs different times"),
        ("serial", DAYS.astype(str), "dates as text"),
        ("serial", DAYS.day_name(), "where numbers or dates are needed"),
        ("serial", np.where(ROWS, ROWS, np.inf), "infinite"),
        ("sampling_weights", ROWS - 1, "sampling_weights=.*not negative"),
        ("sampling_weights", 0, "sampling_weights=.*zero"),
    ],
)
def test_a_mistake_in_a_declared_column_is_named(argument, values, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bqr.Model("y ~ x", table(c=values), **{argument: "c"})


@pytest.mark.parametrize("argument", ["cluster", "serial"])
def test_rows_with_no_label_or_time_are_dropped_and_counted(argument):
    data = table(c=np.where(ROWS < 7, np.nan, ROWS // 4))
    with pytest.warns(bqr.BqrWarning, match="Dropped 7 of 120 rows .* 'c'"):
        found = bands("y ~ x", data, **{argument: "c"})
    assert_allclose(found, bands("y ~ x", data[7:], **{argument: "c"}))


def test_clusters_that_are_made_of_groups_are_refused():
    data = table(school=ROWS // 12, crossed=ROWS % 7)
    with pytest.raises(ValueError, match=r"\(1 \| school/g\)"):
        bqr.Model("y ~ x + (1 | g)", data, cluster="school")
    for terms, cluster in [("g", "g"), ("g", "crossed"), ("school", "g"), ("school/g", "school")]:
        bqr.Model(f"y ~ x + (1 | {terms})", data, cluster=cluster)


@pytest.mark.parametrize(
    ("response", "values", "cause"),
    [
        ("Surv(y, c)", 1 + ROWS % 2, r"Surv\(\.\.\., c - 1\)"),
        ("Surv(y, c)", ["dead", "alive"] * 60, "holds text"),
        ("Surv(y, c)", False, "All rows are censored"),
        ("Surv(c, I(0 * g + 1))", DAYS, "holds times"),
        ("censored(y, c)", ["none", "below"] * 60, "holds 'below'"),
        ("censored(y, c)", ROWS % 2, r"write Surv\(time, event\)"),
        ("censored(y, c)", "left", "All rows are censored"),
        ("censored(y, c)", ["left", "right"] * 60, r"All rows are censored.*between\(low, high\)"),
        ("between(y, c)", np.where(ROWS == 9, 0, 99), "y is above c in 1 rows, .* index 9"),
        ("between(y, c)", np.nan, "All rows are censored"),
    ],
)
def test_a_mistake_in_the_censoring_is_named(response, values, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bqr.Model(f"{response} ~ x", table(c=values))


def test_every_spelling_of_an_open_end_gives_one_fit():
    data = table().assign(seen=lambda t: t["y"] < 6, y=lambda t: t["y"].clip(upper=6))
    data["status"] = np.where(data["seen"], "none", "Right ")
    data["missing"], data["infinite"] = (data["y"].where(data["seen"], v) for v in (np.nan, np.inf))
    expected = bands("Surv(y, seen) ~ x", data)
    for response in ("censored(y, status)", "between(y, missing)", "between(y, infinite)"):
        assert_allclose(bands(f"{response} ~ x", data), expected)


def test_rows_that_were_each_inspected_once_give_the_quantiles():
    rng = np.random.default_rng(0)
    x, visit = rng.uniform(size=1500), rng.uniform(-3, 4, 1500)
    later = x + rng.normal(size=1500) > visit
    data = {"x": x, "low": np.where(later, visit, np.nan), "high": np.where(later, np.nan, visit)}
    mean, sd = bands("between(low, high) ~ x", data).to_numpy().T
    assert (np.abs(mean - np.add.outer([-0.524, 0.253], [0.2, 0.8]).ravel()) < 3 * sd).all()
    assert sd.max() < 0.2
