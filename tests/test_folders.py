"""A folder of Parquet files gives the rows of all its files, each with the values that it holds."""

import io
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import bqr
from bqr._cli import main

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(size=80), RANDOM.normal(size=80)
DAYS = pd.date_range("2024-03-01", periods=80, freq="7h", tz="UTC")
LABELS = ["a", "b"] * 20
IDS = [10**18 + k % 8 for k in range(80)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()


def write(first, second):
    parquet.write_table(pa.table({"x": first, "y": Y[:40], "unused": Y[:40]}), "parts/0.parquet")
    parquet.write_table(pa.table({"x": second, "y": Y[40:], "unused": LABELS}), "parts/1.parquet")


def test_a_stale_metadata_file_hides_no_rows():
    old = dd.from_pandas(pd.DataFrame({"y": Y[:20]}), 1)
    old.to_parquet("parts", write_index=False, write_metadata_file=True)
    pd.DataFrame({"y": 10 + Y}).to_parquet("parts/new.parquet")
    assert main(["fit", "parts", "y ~ 1"]) == 0
    assert bqr.load("bqr-fit/fit.nc").coefficients()["mean"].median() == pytest.approx(10, abs=1)


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
@pytest.mark.parametrize(
    ("term", "first", "second", "whole"),
    [
        ("x", np.full(40, 1e8, np.float32), 1e8 + X[40:], [1e8] * 40 + [*(1e8 + X[40:])]),
        ("x", np.arange(40), X[40:], [*range(40), *X[40:]]),
        ("x", np.arange(40, dtype=np.int8), np.arange(960, 1000), [*range(40), *range(960, 1000)]),
        ("x", pa.nulls(40), X[40:], [np.nan] * 40 + [*X[40:]]),
        ("x", pa.nulls(40, pa.float64()), LABELS, [None] * 40 + LABELS),
        ("x", pa.nulls(40, pa.string()), DAYS[40:], [pd.NaT] * 40 + [*DAYS[40:]]),
        ("x", DAYS[:40].tz_convert("Asia/Tokyo").as_unit("ms"), DAYS[40:], DAYS),
        ("x", pa.array(LABELS).dictionary_encode(), ["c"] * 40, LABELS + ["c"] * 40),
        ("x", [Decimal(k) for k in range(40)], [Decimal("0.25")] * 40, [*range(40)] + [0.25] * 40),
        ("(1 | x)", [None, *IDS[1:40]], IDS[40:], pd.array([None, *IDS[1:]], "Int64")),
    ],
    ids=[
        "float32",
        "integers",
        "int8",
        "null",
        "empty floats",
        "empty text",
        "zones",
        "categorical",
        "decimals",
        "identifiers",
    ],
)
def test_the_first_file_does_not_set_the_type(term, first, second, whole, capsys):
    write(first, second)
    assert main(["fit", "parts", f"y ~ {term}", "--quantiles", "0.5"]) == 0
    capsys.readouterr()
    assert main(["predict", "bqr-fit/fit.nc", "parts"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    data = pd.DataFrame({"x": whole, "y": Y})
    expected = bqr.Model(f"y ~ {term}", data).fit().predict(data)
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=1e-6)


@pytest.mark.parametrize("second", [DAYS[40:].tz_localize(None), LABELS])
def test_types_that_cannot_be_joined_are_named(second, capsys):
    write(DAYS[:40], second)
    assert main(["fit", "parts", "y ~ x"]) == 2
    assert "in 1.parquet. Give it one type" in capsys.readouterr().err


@pytest.mark.parametrize("log", ["parts/_delta_log", "_delta_log", "parts/table/_delta_log"])
def test_a_delta_lake_table_is_refused(log, capsys):
    write(X[:40], X[40:])
    Path(log).mkdir(parents=True)
    assert main(["fit", "parts", "y ~ x"]) == 2
    assert "Delta Lake" in capsys.readouterr().err
