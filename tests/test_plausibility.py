"""Warnings about input that is probably a mistake, and their silence on ordinary data."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bqr

pytestmark = pytest.mark.filterwarnings("error::bqr.BqrWarning")


def wave(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, rows)
    return pd.DataFrame({"x": x, "y": 5 + np.sin(x) + 0.3 * rng.normal(size=rows)})


def said(formula, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bqr.Model(formula, data, **options)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("terms", ["gp(x)", "x", "gp(abs(x))"])
@pytest.mark.parametrize("code", ["-9999", "999", "99", "1e+20", "-999.9", "5000"])
def test_a_code_among_the_inputs_is_named(terms, code):
    data = wave()
    data.loc[:14, "x"] = float(code)
    (text,) = said(f"y ~ {terms}", data)
    assert f"'x' holds {code} in 15 rows" in text
    assert f"replace([{code}], np.nan)" in text
    assert said(f"y ~ {terms}", data.sample(frac=1, random_state=0)) == [text]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([9.97e36] * 3, "9.97e+36 in 3 rows"),
        ([float(np.float32(9.97e36))], "9.97e+36 in 1 row,"),
        ([-9999], "-9999 in 1 row,"),
        ([1e6], "1000000 in 1 row,"),
        ([-9999, 999, 999], "-9999, 999 in 3 rows"),
        ([3e30, 7e31], "3e+30, 7e+31 in 2 rows"),
        ([-9999] * 200, "-9999 in 200 rows"),
    ],
)
def test_fill_values_in_the_response_are_named(values, named):
    data = wave()
    data.loc[: len(values) - 1, "y"] = values
    (text,) = said("y ~ gp(x)", data)
    assert f"'y' holds {named}" in text


def test_a_negative_code_is_found_however_near():
    data = wave().assign(y=lambda table: 10_000 * table["y"])
    data.loc[:5, "y"] = -99
    assert "holds -99 in 6 rows" in said("y ~ x", data)[0]
    assert "holds -99 in 6 rows" in said("x ~ y", data)[0]
    data.loc[6, "y"] = -50
    assert not said("y ~ x", data)


def test_labels_are_not_taken_for_far_values():
    assert not said("y ~ C(g)", wave().assign(g=[1, 2, 3, 4, 999] * 60))


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.standard_cauchy(n),
        lambda rng, n: rng.lognormal(0, 4, n),
        lambda rng, n: rng.pareto(0.5, n),
        lambda rng, n: np.round(rng.pareto(1, n)),
        lambda rng, n: (rng.uniform(size=n) < 0.4) * rng.lognormal(8, 1, n),
        lambda rng, n: rng.choice([0, 0.1, 1, 10, 100, 10_000], n),
        lambda rng, n: 1e120 * rng.standard_t(2, n),
    ],
    ids=["Cauchy", "lognormal", "Pareto", "counts", "zeros", "doses", "huge units"],
)
@pytest.mark.parametrize("rows", [30, 1000])
def test_heavy_tails_are_not_far_values(draw, rows):
    for rng in map(np.random.default_rng, range(40)):
        bqr.Model("y ~ x + z", wave(rows).assign(y=draw(rng, rows), z=draw(rng, rows)))


@pytest.mark.parametrize("terms", ["gp(x)", "1"])
@pytest.mark.parametrize("rows", [60, 20_000])
@pytest.mark.parametrize("times", [2, 3, 5])
def test_repeats_of_a_continuous_response_warn(terms, rows, times):
    data = wave(rows)
    (text,) = said(f"y ~ {terms}", data, weights=np.full(rows, times))
    assert f"about {times} times" in text
    assert "drop_duplicates" in text
    assert said(f"y ~ {terms}", pd.concat([data] * times)) == [text]


def test_copies_are_found_though_the_response_is_rounded():
    data = wave().round({"y": 1})
    assert not said("y ~ gp(x)", data)
    assert "about 2 times" in said("y ~ gp(x)", pd.concat([data, data]))[0]


@pytest.mark.parametrize(
    ("weights", "digits"),
    [
        (lambda rng, n: rng.uniform(0.2, 1.8, n), 9),
        (lambda rng, n: rng.uniform(200, 900, n), 0),
        (lambda rng, n: rng.integers(200, 900, n), 9),
        (lambda rng, n: rng.integers(200, 900, n), 0),
        (lambda rng, n: rng.choice([1, 10], n, p=[0.7, 0.3]), 9),
        (lambda rng, n: np.full(n, 0.1), 9),
    ],
    ids=["mean 1", "rounded y", "whole", "whole, rounded y", "two strata", "shares"],
)
def test_survey_weights_are_sent_to_their_own_argument(weights, digits):
    data = wave().round(digits).assign(w=weights(np.random.default_rng(0), 300))
    (text,) = said("y ~ gp(x)", data, weights="w")
    assert "sampling_weights=" in text
    assert not said("y ~ gp(x)", data, sampling_weights="w")


def test_frequency_tables_are_not_taken_for_surveys():
    data = wave(20_000).round().assign(sex=np.arange(20_000) % 2)
    table = data.value_counts().reset_index()
    assert not said("y ~ gp(x)", table, weights="count")
    assert not said("y ~ gp(x) + sex", table[table["count"] >= 10], weights="count")


def test_a_few_copies_do_not_warn():
    data = wave()
    bqr.Model("y ~ gp(x)", pd.concat([data, data[:60], data[:60], data[:60]]))


@pytest.mark.parametrize("formula", ["y ~ gp(x)", "y ~ 1", "log(y) ~ 1", "y ~ C(x)"])
@pytest.mark.parametrize("rows", [1000, 50_000])
def test_a_rounded_table_repeats_by_chance(formula, rows):
    data = wave(rows).round({"x": 0, "y": 1})
    bqr.Model(formula, data)
    bqr.Model(formula, data.value_counts().reset_index(), weights="count")


def test_an_uneven_list_of_prices_repeats_by_chance():
    rng = np.random.default_rng(0)
    prices = rng.choice(rng.uniform(1, 100, 30), 2000)
    bqr.Model("y ~ x", {"x": rng.integers(8, size=2000), "y": prices})


@pytest.mark.parametrize(
    ("response", "transform"),
    [
        ("log(y)", np.log),
        ("log10(y)", np.log10),
        ("sqrt(y)", np.sqrt),
        ("I(y / 1000)", lambda y: y / 1000),
        ("I(y**2)", np.square),
        ("log(y / x)", np.log),
    ],
)
def test_a_threshold_in_the_data_s_own_units_warns(response, transform, tmp_path):
    data = wave().assign(y=lambda table: 100 * table["y"])
    # Otherwise the raw value would lie within a few sds of the squares.
    data["y"] += 2000 * (response == "I(y**2)")
    raw = float(round(data["y"].median()))
    fit = bqr.Model(f"{response} ~ x", data, [0.1, 0.9]).fit(progressbar=False)
    fit.save(tmp_path / "fit.nc", include_data=False)
    remedy = "as the formula does" if "x" in response else f"pass {transform(raw):.6g} for {raw:g}"
    for each in (fit, bqr.load(tmp_path / "fit.nc")):
        with pytest.warns(bqr.BqrWarning) as caught:
            each.exceedance({"x": [2, 3]}, [raw, np.nan])
        assert remedy in str(caught[0].message)
        each.exceedance({"x": [2]}, transform(raw))
        each.exceedance({"x": [2]}, transform(1.2 * data["y"].max()))


def test_a_far_threshold_on_the_right_scale_does_not_warn():
    bqr.Model("y ~ x", wave(), [0.1, 0.9]).fit().exceedance({"x": [2]}, 1e6)
    logged = bqr.Model("log(y) ~ x", wave().assign(y=lambda t: 1e4 * t["y"]), [0.1, 0.9]).fit()
    for threshold in (13, -5):
        logged.exceedance({"x": [2]}, threshold)
