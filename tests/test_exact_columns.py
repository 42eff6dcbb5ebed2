"""No way in changes a column's values, or fails on the way in which they are stored."""

import datetime as dt
from decimal import Decimal

import dask
import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from pyarrow import feather, parquet

import bqr

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")

RANDOM = np.random.default_rng(0)
GROUP, X = np.arange(120) % 12, RANDOM.integers(0, 100, 120)
Y = RANDOM.normal(size=12)[GROUP] + X / 50 + RANDOM.normal(0, 0.3, 120)
DATA = pd.DataFrame({"x": X, "g": GROUP, "y": Y})


def identifiers(start=1_234_567_890_123_456_000):
    return [None, *(start + int(k) for k in GROUP[1:])]


def arrow(ids):
    return pa.table({"g": ids, "y": Y})


def nullable(ids):
    return pd.DataFrame({"g": pd.array(ids, "Int64"), "y": Y})


TABLES = {
    "dict": lambda ids: {"g": ids, "y": Y},
    "dict with NaN": lambda ids: {"g": [np.nan, *ids[1:]], "y": Y},
    "dict of Arrow": lambda ids: {"g": pa.array(ids), "y": Y},
    "dict of Polars": lambda ids: {"g": pl.Series(ids), "y": Y},
    "Arrow": arrow,
    "Arrow unsigned": lambda ids: arrow(pa.array(ids, pa.uint64())),
    "pandas on Arrow": lambda ids: arrow(ids).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas nullable": nullable,
    "Polars": lambda ids: pl.from_arrow(arrow(ids)),
    "Polars Int128": lambda ids: pl.DataFrame(
        {"g": pl.Series([k and k + 10**30 for k in ids], dtype=pl.Int128), "y": Y}
    ),
    "Dask": lambda ids: dd.from_pandas(nullable(ids), 3),
    "Dask on Arrow": lambda ids: dd.from_pandas(nullable(ids).astype({"g": "int64[pyarrow]"}), 3),
}


@pytest.mark.parametrize("kind", TABLES)
def test_long_identifiers_with_a_gap_stay_apart(kind, tmp_path):
    table = TABLES[kind](identifiers())
    bqr.Model("y ~ (1 | g)", table).fit().save(tmp_path / "fit.nc")
    found = np.asarray(bqr.load(tmp_path / "fit.nc").predict(table)["mean"])
    expected = bqr.Model("y ~ (1 | g)", DATA[1:]).fit().predict()["mean"]
    np.testing.assert_allclose(found, [np.nan, *expected], atol=1e-6)


@pytest.mark.parametrize("make", [list, pa.array, pl.Series])
def test_long_identifiers_of_clusters_stay_apart(make):
    found = bqr.Model("y ~ x", DATA, cluster=make(identifiers())).fit().coefficients()
    expected = bqr.Model("y ~ x", DATA[1:], cluster="g").fit().coefficients()
    pd.testing.assert_frame_equal(found, expected)


def write_text(ids, path, gap):
    path.write_text("g,y\n" + "".join(f"{k or gap},{j}\n" for j, k in enumerate(ids)))


@pytest.mark.parametrize("text", [(), "g"])
@pytest.mark.parametrize(
    ("name", "write", "start"),
    [
        ("a.parquet", lambda ids, path: parquet.write_table(arrow(ids), path), 10**18),
        ("a.feather", lambda ids, path: feather.write_feather(arrow(ids), path), 10**18),
        ("a.parquet", lambda ids, path: parquet.write_table(arrow([-9, *ids[1:]]), path), 10**18),
        ("a.csv", lambda ids, path: write_text(ids, path, ""), 10**18),
        ("a.csv", lambda ids, path: write_text(ids, path, "n/a"), 10**18),
        ("a.csv", lambda ids, path: write_text(ids, path, "-9"), 10**18),
        ("a.csv", lambda ids, path: write_text(ids, path, ""), 10**19),
        ("a.csv", lambda ids, path: write_text(ids, path, ""), 10**22),
    ],
)
def test_a_file_keeps_every_digit(name, write, start, text, tmp_path):
    write(ids := identifiers(start), tmp_path / name)
    found = bqr.read_table(tmp_path / name, text=text, missing=-9)["g"]
    assert list(map(int, found[1:])) == ids[1:]
    assert text or pd.isna(found[0])


def test_short_integers_with_a_gap_are_read_as_floats(tmp_path):
    parquet.write_table(pa.table({"a": [1, None], "b": [1, 2]}), tmp_path / "a.parquet")
    assert list(bqr.read_table(tmp_path / "a.parquet").dtypes) == [float, np.int64]


@pytest.mark.parametrize(("formula", "cluster"), [("y ~ (1 | g)", None), ("y ~ 1", "g")])
def test_identifiers_that_came_rounded_are_refused(formula, cluster, tmp_path):
    parquet.write_table(arrow(identifiers()), path := tmp_path / "a.parquet")
    single = DATA.assign(g=(GROUP + 10**8).astype(np.float32))
    for table in (pd.read_parquet(path), dd.read_parquet(path), single):
        with pytest.raises(ValueError, match=r"'g' holds labels as floats.*numpy_nullable"):
            bqr.Model(formula, table, cluster=cluster)
    exact = dd.read_parquet(path, dtype_backend="numpy_nullable")
    assert bqr.Model(formula, exact, cluster=cluster).fit().converged


def test_rounded_identifiers_are_refused_in_a_prediction():
    fit = bqr.Model("y ~ (1 | g)", nullable(identifiers())).fit()
    with pytest.raises(ValueError, match="labels as floats"):
        fit.predict(nullable(identifiers()).astype(float))


LETTERS = [chr(97 + k) for k in GROUP]
VIEWS = pa.array(LETTERS, pa.string_view())
STORED = {
    "big-endian": DATA.astype({"x": ">f8", "g": ">i4", "y": ">f8"}),
    "big-endian index": DATA.set_axis(np.arange(120).astype(">f8")),
    "longdouble": DATA.astype(np.longdouble),
    "float16": DATA.astype({"x": np.float16, "g": np.float16}),
    "string_view": DATA.assign(g=pd.arrays.ArrowExtensionArray(VIEWS)),
    "string_view in Arrow": pa.table({"x": X, "g": VIEWS, "y": Y}),
    "Int128": pl.from_pandas(DATA).with_columns(pl.col("x", "g").cast(pl.Int128)),
}


@pytest.mark.parametrize("kind", STORED)
def test_rare_types_are_fitted_predicted_and_saved(kind, tmp_path):
    table, expected = STORED[kind], bqr.Model("y ~ x + C(g)", DATA).fit().predict()["mean"]
    bqr.Model("y ~ x + C(g)", table).fit().save(tmp_path / "fit.nc")
    for new in (None, table):
        found = bqr.load(tmp_path / "fit.nc").predict(new)["mean"].to_numpy()
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert bqr.Model("y ~ x", table, cluster="g").fit().converged
    assert bqr.Model("y ~ x", table).fit().converged


@pytest.mark.parametrize(
    "zone",
    [
        tz.gettz("Europe/London"),
        tz.tzutc(),
        tz.tzlocal(),
        tz.tzoffset("own name", 3600),
        dt.timezone(dt.timedelta(hours=5.5), "IST"),
    ],
    ids=str,
)
def test_any_time_zone_is_plotted_and_saved(zone, tmp_path):
    days = pd.date_range("2024-03-01", periods=120, tz="UTC")
    fit = bqr.Model("y ~ x", DATA.assign(x=days.tz_convert(zone))).fit()
    fit.save(tmp_path / "fit.nc")
    expected = bqr.Model("y ~ x", DATA.assign(x=days)).fit().plot().lines[0].get_ydata()
    for each in (fit, bqr.load(tmp_path / "fit.nc")):
        np.testing.assert_allclose(each.plot().lines[0].get_ydata(), expected)
        assert (each.predict()["x"] == days).all()
    plt.close("all")


def large_table(groups):
    rng, g = np.random.default_rng(1), np.arange(104_000) % groups
    x = rng.uniform(size=len(g))
    return pd.DataFrame(
        {"x": x, "g": g, "y": x + rng.normal(size=groups)[g] + rng.normal(size=len(g))}
    )


def test_partitions_may_have_their_own_integer_categories():
    data = large_table(4).sort_values("g", ignore_index=True)
    table = dd.from_pandas(data, 3).astype({"g": "category"})
    found = bqr.Model("y ~ x + g", table).fit().coefficients()
    expected = bqr.Model("y ~ x + g", data.astype({"g": "category"})).fit().coefficients()
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "spell",
    [
        lambda g: g.astype(float),
        lambda g: g.astype(float).mask(g == 0, 0.5),
        lambda g: g.astype(object),
        lambda g: g.astype(float).astype("category"),
        lambda g: g.map(Decimal),
    ],
    ids=["floats", "floats beside a fraction", "objects", "categorical", "decimals"],
)
def test_a_cluster_is_the_same_in_partitions_of_other_types(spell):
    data = large_table(30)
    halves = data[:52_000], data[52_000:].query("g > 0 or index < 52_030")

    def sd(*parts):
        with dask.config.set({"dataframe.convert-string": False}):
            table = dd.from_map(parts.__getitem__, [0, 1], meta=data[:0], enforce_metadata=False)
            return bqr.Model("y ~ x", table, cluster="g").fit().coefficients()["sd"][0]

    respelt = halves[1].assign(g=spell(halves[1]["g"]))
    assert sd(halves[0], respelt) == pytest.approx(sd(*halves), rel=0.02)
