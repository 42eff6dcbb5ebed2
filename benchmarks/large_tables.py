"""Large tables: memory at ten million rows, and fits on Dask's workers."""

import argparse
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from report import machine, section, verdict
from scipy.special import ndtri

import bqr

TAUS = np.array([0.1, 0.5, 0.9])
NEW = pd.DataFrame({"x": np.linspace(0, 1, 200)})
ROWS_A_FILE = 1_000_000


def table(rows: int, seed: int, low: float = 0.0, high: float = 1.0) -> pd.DataFrame:
    """Make a curve whose noise widens, at sorted inputs, with no spare copies."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(low, high, rows), rng.normal(size=rows)
    x.sort()
    for start in range(0, rows, ROWS_A_FILE):
        part = slice(start, start + ROWS_A_FILE)
        y[part] = truth(x[part], y[part])
    return pd.DataFrame({"x": x, "y": y}, copy=False)


def truth(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the y that has the normal score z."""
    return np.sin(6 * x) + (0.2 + 0.4 * x) * z


def fitted(data: Any) -> pd.DataFrame:
    """Fit three quantiles, and predict them."""
    return bqr.Model("y ~ gp(x)", data, TAUS).fit(progressbar=False).predict(NEW)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return a result, and the seconds on the clock."""
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def coverage(found: pd.DataFrame) -> float:
    """Return the share of the true curves that the bands hold."""
    true = truth(np.tile(NEW["x"], len(TAUS)), ndtri(found["tau"].to_numpy()))
    return float(np.mean((found["lower"] <= true) & (true <= found["upper"])))


def _in_memory(rows: int) -> tuple[float, float, float]:
    found, seconds = timed(fitted, table(rows, 1))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, seconds, coverage(found)


def memory(rows: int) -> list[tuple[str, ...]]:
    """Find the peak of a fresh process, with its imports and its table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, seconds, covered = pool.submit(_in_memory, rows).result()
    figure = f"{peak:.2f} GB, {seconds:.0f} s, coverage {covered:.2f}"
    return [(f"{rows:,} rows in memory", figure, "≤ 1 GB", verdict(peak <= 1))]


def write(folder: Path, rows: int) -> None:
    """Write Parquet files, each with its own range of x."""
    files = max(rows // ROWS_A_FILE, 4)
    for j in range(files):
        part = table(rows // files, j, j / files, (j + 1) / files)
        part.to_parquet(folder / f"{j:04}.parquet")


def workers() -> Any:
    """Start two worker processes of 1 GB each."""
    from distributed import Client

    return Client(n_workers=2, threads_per_worker=1, memory_limit="1GB", dashboard_address=None)


def beside_memory(rows: int) -> list[tuple[str, ...]]:
    """Compare a fit on two workers with the fit in memory."""
    import dask.dataframe as dd

    with tempfile.TemporaryDirectory() as folder, workers():
        write(Path(folder), rows)
        there, here = fitted(dd.read_parquet(folder)), fitted(pd.read_parquet(folder))
    shift = ((there["mean"] - here["mean"]) / here["sd"]).abs().max()
    width = (there["sd"] / here["sd"] - 1).abs().max()
    return [
        (
            f"{rows:,} sorted rows: largest shift",
            f"{shift:.1e} sds",
            "≤ 0.2",
            verdict(shift <= 0.2),
        ),
        ("largest change of an sd", f"{width:.1e}", "≤ 0.05", verdict(width <= 0.05)),
    ]


def from_parquet(rows: int) -> list[tuple[str, ...]]:
    """Fit files on two workers, and again while one of them is killed."""
    import dask.dataframe as dd
    from distributed import get_task_stream

    with tempfile.TemporaryDirectory() as folder, workers() as client:
        write(Path(folder), rows)
        data = dd.read_parquet(folder)
        with get_task_stream(client) as stream:
            found, seconds = timed(fitted, data)
        reads = sum(str(task["key"]).startswith("_counted") for task in stream.data)
        passes = reads / len(data[["x", "y"]].to_delayed())
        before = set(client.run(os.getpid).values())
        killer = threading.Timer(seconds / 2, os.kill, [min(before), signal.SIGKILL])
        killer.start()
        again, longer = timed(fitted, data)
        killer.cancel()
        was_killed = before != set(client.run(os.getpid).values())
    driver = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    shift = ((again["mean"] - found["mean"]) / found["sd"]).abs().max()
    figure = f"{seconds:.0f} s, {passes:.0f} passes, driver {driver:.2f} GB"
    return [
        (f"{rows:,} rows from Parquet", f"{figure}, coverage {coverage(found):.2f}", "", ""),
        (
            "with a worker killed midway",
            f"{longer:.0f} s, shift {shift:.1e} sds",
            "no shift",
            verdict(was_killed and shift < 1e-6),
        ),
    ]


STUDIES = {
    # First, since a child's peak counts its parent's.
    "memory": (memory, 10_000_000),
    "parquet": (from_parquet, 50_000_000),
    "workers": (beside_memory, 2_000_000),
}


def main() -> None:
    """Run the studies that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--rows", type=int, help="in place of each study's own number")
    options = parser.parse_args()
    print(machine(), end="\n\n")
    rows = [
        row for name in options.study for row in STUDIES[name][0](options.rows or STUDIES[name][1])
    ]
    print(
        section(
            "Large tables", pd.DataFrame(rows, columns=["work", "measured", "target", "verdict"])
        )
    )


if __name__ == "__main__":
    main()
