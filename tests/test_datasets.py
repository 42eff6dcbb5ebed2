import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from bqr import datasets
from bqr._errors import BqrWarning
from bqr.datasets import _lidar

# Made-up numbers in the published file's layout.
TABLE = pd.DataFrame({"range": np.arange(221.0), "logratio": np.arange(221) / -256})
CONTENT = TABLE.to_csv(sep=" ", index=False).encode()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("BQR_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_lidar, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def server(cache, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            local.requests += 1
            self.send_response(local.status)
            self.send_header("Content-Length", str(len(local.content) + local.unsent))
            self.end_headers()
            self.wfile.write(local.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as local:
        local.requests, local.status, local.content, local.unsent = 0, 200, CONTENT, 0
        monkeypatch.setattr(_lidar, "_URL", f"http://127.0.0.1:{local.server_port}/lidar.dat")
        threading.Thread(target=local.serve_forever, args=(0.01,), daemon=True).start()
        yield local
        local.shutdown()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("chicks", (578, 4)),
        ("dutch_boys", (7294, 2)),
        ("fort_collins_rain", (8158, 2)),
        ("lung", (228, 4)),
        ("concrete", (1030, 9)),
        ("engel", (235, 2)),
        ("geyser", (299, 2)),
        ("mcycle", (133, 2)),
        ("ukload", (2008, 8)),
    ],
)
def test_bundled_sets_are_whole(name, shape):
    table = datasets.load(name)
    assert name in datasets.names()
    assert table.shape == shape
    assert table.notna().all(axis=None)


def test_dates_and_flags_have_their_types():
    assert datasets.load("fort_collins_rain")["date"].max().year == 1999
    assert datasets.load("lung")["died"].dtype == bool
    assert datasets.load("ukload")["date"].min() == pd.Timestamp("2011-01-01")


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'lidar'"):
        datasets.load("LIDAR")


def test_lidar_is_downloaded_once(server, cache):
    for _ in range(2):
        pd.testing.assert_frame_equal(datasets.load("lidar"), TABLE)
    assert server.requests == 1
    assert [path.name for path in cache.iterdir()] == ["lidar.dat"]


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 404},
        {"content": b"<html><body>Please sign in</body></html>"},
        {"content": b""},
        {"content": CONTENT[:900]},
        {"content": CONTENT[:-3], "unsent": 3},
    ],
)
def test_a_bad_answer_is_never_cached(server, cache, fault):
    vars(server).update(fault)
    with pytest.raises(ConnectionError, match="BQR_DATA"):
        datasets.load("lidar")
    assert not cache.exists()


def test_a_silent_server_times_out(cache, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(_lidar, "_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        monkeypatch.setattr(_lidar, "_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(ConnectionError, match=r"timed out.*folder="):
            datasets.load("lidar")


def test_a_damaged_cache_is_replaced(server, cache):
    cache.mkdir()
    (cache / "lidar.dat").write_bytes(CONTENT[:100])
    pd.testing.assert_frame_equal(datasets.load("lidar"), TABLE)
    assert (cache / "lidar.dat").read_bytes() == CONTENT


def test_an_unwritable_cache_still_gives_the_data(server, cache):
    cache.touch()
    with pytest.warns(BqrWarning, match="could not be cached"):
        pd.testing.assert_frame_equal(datasets.load("lidar"), TABLE)


def test_a_named_folder_replaces_the_download(server, tmp_path, monkeypatch):
    (tmp_path / "lidar.dat").write_bytes(CONTENT)
    monkeypatch.setenv("BQR_DATA", str(tmp_path / "elsewhere"))
    pd.testing.assert_frame_equal(datasets.load("lidar", folder=tmp_path), TABLE)
    with pytest.raises(ValueError, match="elsewhere"):
        datasets.load("lidar")
    monkeypatch.setenv("BQR_DATA", str(tmp_path))
    pd.testing.assert_frame_equal(datasets.load("lidar"), TABLE)
    assert server.requests == 0


def test_the_lag_of_ukload_is_as_documented():
    load = datasets.load("ukload")
    odd = load[load["demand_lag"] != load["demand"].shift()]
    assert odd["demand_lag"].iloc[0] == load["demand"].iloc[0]
    # British clocks change on the last Sundays of March and October.
    assert set(odd["date"].iloc[1:].dt.strftime("%w %m")) == {"0 03", "0 10"}
    assert set(odd["weekday"].iloc[1:]) == {"dimanche"}
