"""Ctrl-C leaves nothing half done."""

import sys
from inspect import CO_GENERATOR
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bqr
from bqr._runtime import replacing

PACKAGE = str(Path(bqr.__file__).parent)


def calls_in(work, interrupt_at=None):
    """Count the package's calls, or press Ctrl-C at one of them."""
    calls = count()

    def watch(frame, event, _):
        # A generator is also called as it is collected, when Python ignores exceptions.
        code = frame.f_code
        plain = code.co_filename.startswith(PACKAGE) and not code.co_flags & CO_GENERATOR
        if plain and next(calls) == interrupt_at:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(calls)


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_model_gives_the_same_fit_after_interruptions(calibrate):
    def model():
        data = bqr.datasets.load("mcycle")
        return bqr.Model("accel ~ gp(times)", data, [0.1, 0.9], calibrate=calibrate)

    expected, used = model().fit().predict(), model()
    calls = calls_in(model().fit)
    for share in (0.01, 0.3, 0.6, 0.9):
        with pytest.raises(KeyboardInterrupt):
            calls_in(used.fit, int(share * calls))
    pd.testing.assert_frame_equal(used.fit().predict(), expected, check_exact=True)


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def half(path, content):
        with path.open("wb") as stream:
            stream.write(content[:100])
        raise KeyboardInterrupt

    fit, file = bqr.Model("y ~ 1", {"y": np.arange(20.0)}).fit(), tmp_path / "fit.nc"
    file.write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(KeyboardInterrupt):
        fit.save(file)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"fit.nc": "old"}


def test_files_that_have_begun_to_be_replaced_are_all_replaced(tmp_path, monkeypatch):
    files, rename, calls = [tmp_path / name for name in "abc"], Path.replace, count()

    def interrupted(draft, file):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return rename(draft, file)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing(*files) as drafts:
        for draft in drafts:
            draft.write_text("new")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(files, "new")
