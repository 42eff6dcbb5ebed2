import io
import sys
from functools import partial

import pytest

from bqr import _runtime


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("show", [True, False])
@pytest.mark.parametrize(
    ("kind", "watched"), [(Terminal, True), (Cell, True), (io.StringIO, False)]
)
def test_a_bar_shows_only_where_it_is_watched(monkeypatch, kind, watched, show):
    def at_once(tqdm, **options):
        return tqdm(**options | {"delay": 0})

    monkeypatch.setattr(_runtime, "tqdm", partial(at_once, _runtime.tqdm))
    monkeypatch.setattr(sys, "stderr", stream := kind())
    with _runtime.progress(2, "gibbs", show) as tick:
        tick("warming up")
    assert ("gibbs" in stream.getvalue()) == (watched and show)
