"""The warning of dependence that was not declared, and its silence on independent rows."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import bqr
from bqr._data.candidates import find_candidates


def table(rows=240, seed=0):
    rng = np.random.default_rng(seed)
    x, noise = rng.uniform(size=rows), rng.normal(size=rows)
    return pd.DataFrame({"x": x, "t": np.arange(rows), "age": rng.integers(18, 80, rows)}), noise


def series(noise, rho):
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise)


def advice(texts):
    return re.findall(r"pass ((?:cluster|serial)=[\w.']*[\w'])", " ".join(map(str, texts)))


def advised(formula, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bqr.Model(formula, data, **options).fit(progressbar=False)
    return advice(warning.message for warning in caught)


@pytest.mark.parametrize(
    "spell",
    [
        lambda days: days,
        lambda days: days.tz_localize("Europe/Oslo"),
        lambda days: days.to_period("D"),
        lambda days: days.astype(str),
        lambda days: days.date,
        lambda days: days.where(np.arange(len(days)) % 9 > 0),
        lambda days: pd.Series(days).astype("timestamp[us][pyarrow]"),
    ],
    ids=["dates", "zoned", "periods", "text", "objects", "gaps", "Arrow"],
)
def test_a_date_outside_the_formula_is_named(spell):
    data, noise = table()
    data = data.assign(when=spell(pd.date_range("2020", periods=240)), y=series(noise, 0.6))
    assert advised("y ~ gp(x)", data.sample(frac=1, random_state=0)) == ["serial='when'"]


def test_an_index_is_named_and_declaring_it_ends_the_warning():
    data, noise = table()
    data = data.assign(y=series(noise, 0.6)).set_index(pd.date_range("2020", periods=240))
    data.iloc[::7, 0] = np.nan
    assert advised("y ~ gp(x)", data) == ["serial=data.index"]
    assert advised("y ~ gp(x)", data.rename_axis("day"), calibrate=False) == ["serial='day'"]
    assert not advised("y ~ gp(x)", data, serial=data.index)


@pytest.mark.parametrize("terms", ["gp(t)", "t", "gp(t) + x"])
@pytest.mark.parametrize("rho", [0.6, 0.9])
def test_an_input_is_named_even_if_the_curve_follows_the_noise(terms, rho):
    data, noise = table(300, 1)
    assert advised(f"y ~ {terms}", data.assign(y=series(noise, rho))) == ["serial='t'"]


@pytest.mark.parametrize(
    ("name", "spell", "groups"),
    [
        ("hen", lambda g: g, 40),
        ("hen", lambda g: g.astype(str), 120),
        ("hen", pd.Categorical, 20),
        ("site_id", lambda g: np.where(g > 0, g, np.nan), 8),
    ],
)
def test_an_identifier_is_named_until_it_is_in_the_model(name, spell, groups):
    (data, noise), rng = table(), np.random.default_rng(1)
    g = rng.permutation(240) % groups
    data = data.assign(**{name: spell(g)}, y=data["x"] + 1.5 * rng.normal(size=groups)[g] + noise)
    assert advised("y ~ gp(x)", data) == [f"cluster={name!r}"]
    assert advised("y ~ x", data, sampling_weights=1 + data["x"]) == [f"cluster={name!r}"]
    assert not advised("y ~ gp(x)", data, cluster=name)
    assert not advised(f"y ~ gp(x) + (1 | {name})", data)


@pytest.mark.parametrize("include_data", [True, False])
def test_diagnose_repeats_it_after_saving(include_data, tmp_path):
    with pytest.warns(bqr.BqrWarning, match="cluster='chick'"):
        fit = bqr.Model("weight ~ gp(time)", bqr.datasets.load("chicks")).fit(progressbar=False)
    fit.save(tmp_path / "fit.nc", include_data=include_data)
    for each in (fit, bqr.load(tmp_path / "fit.nc")):
        assert advice(each.diagnose()) == ["cluster='chick'"]


def test_independent_rows_raise_at_most_one_alarm_in_fifty():
    cases = [
        ("y ~ gp(x)", lambda d, e: np.sin(6 * d.x) + (0.2 + d.x) * e),
        ("y ~ gp(x)", lambda d, e: np.sin(d.age / 12) + (d.age > 65) + 0.5 * e),
        ("y ~ t", lambda d, e: np.sin(d.t / 20) + 0.2 * e),
        ("y ~ gp(t)", lambda d, e: np.maximum(np.sin(d.t / 40) + 0.5 * e, 0)),
        ("Surv(y, y_seen) ~ gp(t)", lambda d, e: np.minimum(np.sin(d.t / 40) + 0.5 * e, 0.8)),
    ]
    alarms = 0
    for seed in range(50):
        (formula, response), (data, noise) = cases[seed % 5], table(200, seed)
        data, noise = data[:: 1 + seed % 2], noise[:: 1 + seed % 2]
        data = data.assign(y=response(data, noise), day=pd.to_datetime(data["t"], unit="D"))
        data = data.assign(y_seen=data["y"] < 0.8, user_id=data["t"] // 5)
        alarms += bool(advised(formula, data.sort_values("y")))
    assert alarms <= 1


def test_a_long_wide_table_keeps_a_small_summary_with_whole_clusters():
    ids = np.random.default_rng(0).permutation(200_000) // 4
    columns = {f"code{j}": ids for j in range(60)} | {"user_id": ids}
    found = find_candidates(pd.DataFrame(columns, copy=False), ids >= 0, set())
    assert found[0].name == "user_id"
    assert sum(len(candidate.rows) for candidate in found) < 150_000
    assert set(np.bincount(found[0].codes)) == {4}


def test_columns_that_the_formula_ignores_may_hold_anything():
    data, noise = table()
    odd = {"lists": [[1]] * 240, "mixed": [1, "a", None, 2.5] * 60, "empty_id": np.nan}
    odd |= {
        "never": pd.NaT,
        "band": pd.cut(data["x"], 20),
        "few": pd.arrays.SparseArray(data["age"]),
    }
    data = pd.concat([data.assign(y=noise, **odd), data[["age"]], data["age"].rename(7)], axis=1)
    assert not advised("y ~ gp(x)", data.set_index([data["t"] % 20, data["t"] // 20]))
