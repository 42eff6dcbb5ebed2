"""A column gives the same fit however it is stored."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bqr

RANDOM = np.random.default_rng(0)
ROWS = 60
DAYS = pd.Series(RANDOM.permutation(ROWS))
GROUP = pd.Series(RANDOM.choice(["a", "b", "c"], ROWS), dtype=object)
FLAG = GROUP == "b"
DATA = pd.DataFrame(
    {"x": DAYS, "g": GROUP, "y": np.sin(DAYS / 8) + FLAG + RANDOM.normal(0, 0.2, ROWS)}
)
SPANS = pd.to_timedelta(DAYS, unit="D")
DATES = pd.Timestamp("2024-03-01") + SPANS
ZONED = DATES.dt.tz_localize("UTC").dt.tz_convert("Europe/London")
FORMULA = "y ~ gp(x) + g"

NUMBERS = {
    **{
        kind: DAYS.astype(kind)
        for kind in ["int8", "uint64", "float32", "Int64", "Float64", "double[pyarrow]", "object"]
    },
    "sparse": DAYS.astype("Sparse[float]"),
    "categorical numbers": DAYS.astype("category"),
    "decimal": DAYS.map(Decimal),
    "arrow decimal": DAYS.map(Decimal).astype(pd.ArrowDtype(pa.decimal128(5, 1))),
    "datetime s": DATES.astype("datetime64[s]"),
    "datetime ns": DATES.astype("datetime64[ns]"),
    "far dates": pd.Series(np.datetime64("1500-01-01") + DAYS.to_numpy()),
    "zoned": ZONED,
    "own offsets": ZONED.map(lambda t: dt.datetime.fromisoformat(t.isoformat())),
    "date objects": DATES.dt.date,
    "categorical dates": DATES.astype("category"),
    "arrow date": DATES.dt.date.astype("date32[pyarrow]"),
    "arrow zoned": ZONED.astype(pd.ArrowDtype(pa.timestamp("us", "Europe/London"))),
    "period": DATES.dt.to_period("D"),
    "period objects": DATES.dt.to_period("D").astype(object),
    "duration": SPANS,
    "duration objects": SPANS.astype(object),
    "arrow duration": SPANS.astype("duration[s][pyarrow]"),
}
CODES = GROUP.map({"a": 1, "b": 2, "c": 10})
LABELS = {
    **{kind: GROUP.astype(kind) for kind in ["category", "string", "string[pyarrow]"]},
    "arrow string": GROUP.astype(pd.ArrowDtype(pa.string())),
    "arrow dictionary": pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(GROUP).dictionary_encode())
    ),
    "unused level": GROUP.astype(pd.CategoricalDtype(["z", "a", "b", "c"], ordered=True)),
    "categorical numbers": CODES.astype("category"),
    "intervals": pd.cut(CODES, [0, 1, 2, 10]),
    "mixed": GROUP.map({"a": 1, "b": "b", "c": "c"}),
}


def curve(data, new=None, formula=FORMULA, **options):
    fit = bqr.Model(formula, data, calibrate=False, **options).fit()
    return fit.predict(new)[["mean", "sd"]].to_numpy()


@pytest.fixture(scope="module")
def plain():
    return curve(DATA)


@pytest.fixture(scope="module")
def plain_with_gap():
    return curve(DATA[1:])


STORED = [pytest.param("x", v, id=k) for k, v in NUMBERS.items()] + [
    pytest.param("g", v, id=f"labels as {k}") for k, v in LABELS.items()
]


@pytest.mark.parametrize(("name", "values"), STORED)
def test_storage_does_not_change_the_fit(plain, plain_with_gap, name, values):
    np.testing.assert_allclose(curve(DATA.assign(**{name: values})), plain, atol=1e-5)
    gapped = DATA.assign(**{name: values.reindex(range(1, ROWS))})
    with pytest.warns(bqr.BqrWarning, match=f"Dropped 1 of 60 rows.*'{name}'"):
        found = curve(gapped, gapped)
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], plain_with_gap, atol=1e-5)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("values", [DAYS, DATES, SPANS], ids=["number", "date", "duration"])
def test_every_marker_of_a_gap_is_missing(plain, gap, values):
    fit = bqr.Model(FORMULA, DATA.assign(x=values), calibrate=False).fit()
    new = {"x": pd.Series([gap, values[1]], dtype=object), "g": GROUP[1]}
    np.testing.assert_allclose(fit.predict(new)["mean"], [np.nan, plain[1, 0]], atol=1e-5)
    assert fit.predict({"x": gap, "g": gap})["mean"].isna().all()


def test_nan_inside_a_nullable_float_is_missing(plain_with_gap):
    values = pd.arrays.FloatingArray(np.append(np.nan, DAYS[1:]), np.zeros(ROWS, dtype=bool))
    with pytest.warns(bqr.BqrWarning, match="Dropped 1 "):
        np.testing.assert_allclose(curve(DATA.assign(x=values)), plain_with_gap)


@pytest.mark.parametrize("kind", ["bool", "boolean", "bool[pyarrow]", "object"])
def test_booleans_are_two_levels(kind):
    labelled = curve(DATA.assign(g=FLAG.map({False: "no", True: "yes"})))
    np.testing.assert_allclose(curve(DATA.assign(g=FLAG.astype(kind))), labelled)


def test_a_categorical_sets_the_reference_level():
    data = DATA.assign(g=pd.Categorical(GROUP, ["b", "c", "a"]))
    table = bqr.Model(FORMULA, data).fit().coefficients().to_string()
    assert [level for level in "abc" if f"g[{level}]" in table] == ["a", "c"]


def test_a_level_is_matched_by_value_not_by_code_or_type(plain):
    reordered = DATA.assign(g=pd.Categorical(GROUP, ["c", "a", "b"]))
    np.testing.assert_allclose(curve(DATA.assign(g=LABELS["category"]), reordered), plain)
    found = curve(DATA.assign(g=CODES), DATA.assign(g=CODES * 1.0), "y ~ gp(x) + C(g)")
    np.testing.assert_allclose(found, plain)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (ZONED, ZONED.dt.tz_convert("Asia/Tokyo")),
        (ZONED, ZONED.map(pd.Timestamp.isoformat)),
        (DATES, DATES.dt.date),
        (DATES, DATES.dt.strftime("%Y-%m-%d")),
    ],
)
def test_an_instant_is_the_same_however_it_is_written(plain, fitted, new):
    np.testing.assert_allclose(curve(DATA.assign(x=fitted), DATA.assign(x=new)), plain, atol=1e-5)


def test_options_of_a_time_are_days_or_spans():
    days = curve(DATA, formula="y ~ gp(x, period=7, lengthscale=1.5)")
    spans = curve(DATA.assign(x=DATES), formula="y ~ gp(x, period='7D', lengthscale='36h')")
    np.testing.assert_allclose(spans, days, atol=1e-5)


@pytest.mark.parametrize(
    ("fitted", "new", "cause"),
    [
        (ZONED, DATES, "dates without a time zone, where dates with a time zone"),
        (DATES, DAYS, "numbers, where dates"),
        (DAYS, SPANS, "durations, where numbers"),
        (DATES, DATES.dt.strftime("%d/%m/%Y"), "pd.to_datetime"),
    ],
)
def test_another_kind_of_value_is_refused_when_predicting(fitted, new, cause):
    with pytest.raises(TypeError, match=cause):
        curve(DATA.assign(x=fitted), DATA.assign(x=new))


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ gp(x)"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (DAYS.astype(str), "numbers as text"),
        (DAYS.astype(object).mask(DAYS == 3, "n/a"), "numbers as text, among them 'n/a'"),
        (DAYS.map("{},5".format), "numbers as text"),
        (DATES.dt.strftime("%d/%m/%Y"), "dates as text"),
        (DAYS + 1j, "complex"),
        (DAYS.map(lambda day: [day]), "lists"),
        (ZONED.astype(object).mask(DAYS == 3, DATES[0]), "with and without a time zone"),
    ],
)
def test_values_that_only_look_usable_are_refused(formula, values, cause):
    with pytest.raises(TypeError, match=f"'x'.*{cause}"):
        bqr.Model(formula, DATA.assign(x=values))


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7] * ROWS),
        pd.Index([f"row {i}" for i in DAYS]),
        pd.DatetimeIndex(ZONED),
        pd.MultiIndex.from_arrays([GROUP, DAYS]),
    ],
    ids=["repeated", "text", "dates", "two levels"],
)
def test_any_index_is_kept(plain, index):
    fit = bqr.Model(FORMULA, DATA.set_axis(index), calibrate=False).fit()
    assert fit.predict().index.equals(index)
    np.testing.assert_allclose(fit.predict()["mean"], plain[:, 0])
    assert fit.predict_draws(draws=2).sizes["obs"] == ROWS


def test_an_input_may_be_the_index(plain):
    indexed = DATA.assign(x=DATES).set_index(["x", "g"])
    np.testing.assert_allclose(curve(indexed, indexed), plain, atol=1e-5)


@pytest.mark.parametrize("labels", [pl.String, pl.Categorical, pl.Enum(["a", "b", "z", "c"])])
@pytest.mark.parametrize("values", [DAYS, DATES.dt.date, ZONED, SPANS])
def test_polars(plain, labels, values):
    table = pl.from_pandas(DATA.assign(x=values, w=1)).with_columns(pl.col("g").cast(labels))
    np.testing.assert_allclose(curve(table, table, weights=table["w"]), plain, atol=1e-5)


def test_the_users_table_is_neither_changed_nor_watched(plain):
    table = DATA.copy()
    model = bqr.Model(FORMULA, table, calibrate=False)
    pd.testing.assert_frame_equal(table, DATA)
    table.loc[:, ["x", "y"]] = 0
    np.testing.assert_allclose(model.fit().predict()["mean"], plain[:, 0])


def test_an_input_named_like_a_result_is_kept_beside_it(plain):
    table = bqr.Model("y ~ gp(mean) + g", DATA.assign(mean=DAYS), calibrate=False).fit().predict()
    np.testing.assert_allclose(table[["mean_", "mean"]].T, [DAYS, plain[:, 0]])


def test_weights_may_be_a_column_or_an_array():
    data = DATA.assign(w=(DAYS % 3).astype("Int64"))
    repeated = curve(data.loc[data.index.repeat(DAYS % 3)], DATA)
    for weights in ("w", data["w"], list(data["w"])):
        np.testing.assert_allclose(curve(data, DATA, weights=weights), repeated, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ("w", "Unknown column 'w'"),
        ("g", "must be numbers"),
        (DAYS - 1, "not negative"),
        (DAYS.mask(FLAG), "finite"),
        (DAYS * 0, "Every weight is zero"),
        ([1, 2], "Expected 60 weights"),
        (DAYS.sort_values(), "index of weights= differs"),
        (DAYS / DAYS.sum(), "add up to 1.*sampling_weights="),
    ],
)
def test_a_mistake_in_the_weights_is_named(weights, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bqr.Model(FORMULA, DATA, weights=weights)


def test_weights_far_below_one_get_a_warning():
    with pytest.warns(bqr.BqrWarning, match="add up to 6, so 60 different rows"):
        bqr.Model(FORMULA, DATA, weights=np.full(ROWS, 0.1))


def test_an_undefined_transform_names_its_row_plainly():
    data = pd.DataFrame({"x": [1, 2, -3, 4, 5], "y": range(5)}, index=[5, 6, 7, 9, 12])
    with pytest.raises(ValueError, match=r"with index 7\."):
        bqr.Model("y ~ log(x)", data)
