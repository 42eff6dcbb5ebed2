"""Every kind of fit that a release saved still answers as it did before it was saved."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import bqr

RECORDS = sorted(Path(__file__).parent.glob("fixtures/*/kinds/*.json"))

pytestmark = [
    pytest.mark.filterwarnings("ignore::bqr.BqrWarning"),
    pytest.mark.parametrize("record", RECORDS, ids=lambda p: f"{p.parts[-3]}-{p.stem}"),
]


def assert_as_recorded(fit, record):
    for call in json.loads(record.read_text()):
        rows, expected = [call["rows"]] if call["rows"] else [], pd.DataFrame(call["answer"])
        found = getattr(fit, call["method"])(*rows, **call["options"]).reset_index(drop=True)
        pd.testing.assert_frame_equal(
            found[expected.columns], expected, rtol=1e-7, obj=f"{call['method']} {call['options']}"
        )


@pytest.fixture
def fit(record, tmp_path):
    (tmp_path / "fit.nc").write_bytes(gzip.decompress(record.with_suffix(".nc.gz").read_bytes()))
    return bqr.load(tmp_path / "fit.nc")


def test_it_answers_as_in_its_own_release(fit, record):
    assert_as_recorded(fit, record)


def test_it_can_be_saved_again(fit, record, tmp_path):
    fit.save(tmp_path / "again.nc")
    assert_as_recorded(bqr.load(tmp_path / "again.nc"), record)
