"""Time bqr beside qgam, GPBoost, LightGBM and PyMC: fit and prediction together, imports aside."""

import argparse
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from contestants import PEERS, Timing, Work, measure, version
from report import machine, section, verdict
from scipy.special import ndtri

import bqr

GB = 1e9
MILLION = 1_000_000
_TABLE_MULTIPLE = 10
Row = tuple[str, str, str, str]
"""The work, the target, what was measured, and the verdict."""
AWKWARD: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "smooth": lambda x, z: (x, np.sin(2 * np.pi * x) + (0.1 + 0.5 * x) * z),
    "a peak": lambda x, z: (x, np.cos(2 * x) + 2 * np.exp(-5000 * (x - 0.6) ** 2) + 0.25 * z),
    "a step": lambda x, z: (x, x**2 + 1.5 * (x > 0.4) + 0.3 * z),
    "a chirp": lambda x, z: (x, 2 * np.sqrt(x - x * x) * np.sin(6.6 / (x + 0.13)) + 0.2 * z),
    "a log-normal input": lambda x, z: (np.exp(1.6 * ndtri(x)), 1.6 * ndtri(x) + 0.3 * z),
    "a Pareto input": lambda x, z: ((1 - x) ** -0.8, -0.8 * np.log1p(-x) + 0.3 * z),
    "mostly zeros": lambda x, z: (x, np.maximum(np.exp(z + 0.7 * x) - 3, 0)),
}
"""Each turns a uniform x and a normal z into an input and a response."""


class Bench:
    """Measures each contestant once on each piece of work, and remembers the timings."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.timings: dict[tuple[str, Work], Timing] = {}

    def rows(self, n: int) -> int:
        """Return a size, shrunk for a trial run."""
        return max(n // self.options.shrink, 200)

    def time(self, name: str, work: Work, fewest_runs: int = 1) -> Timing:
        """Measure, unless that is done or the peer was not asked for."""
        if name != "bqr" and name not in self.options.peers:
            return Timing(np.nan, "not run")
        if (name, work) not in self.timings:
            limit = self.options.limit if name in ("GPBoost", "PyMC") else None
            self.timings[name, work] = timing = measure(name, work, limit, fewest_runs)
            print(f"{name}, {describe(work)}: {_seconds(timing)}", file=sys.stderr)
        return self.timings[name, work]


def describe(work: Work) -> str:
    """Name a piece of work."""
    text = f"{work.terms} GP{'s' * (work.terms > 1)}{' and a category' * work.category}"
    text += f", n = {work.n:,}"
    if work.taus != Work.taus:
        text += f", {len(work.taus)} quantiles"
    return text + f", predicting {work.new_rows:,} rows" * (work.new_rows != Work.new_rows)


def judged(work: str, target: str, measured: str, met: bool, *timings: Timing) -> Row:
    """Make a row of the table. A peer that was stopped gives only a floor for its time."""
    problems = [timing.problem for timing in timings if timing.problem]
    if missing := [problem for problem in problems if problem != "stopped"]:
        return work, target, missing[0], "not judged"
    if problems:
        return work, target, f"{measured}, or better", verdict(met) if met else "not judged"
    return work, target, measured, verdict(met)


def small(bench: Bench) -> Iterator[Row]:
    """Compare with every peer on everyday sizes."""
    works = [Work(200), Work(bench.rows(5000)), Work(bench.rows(2000), terms=2)]
    ours = [bench.time("bqr", work) for work in works]
    targets = {"qgam": "70× qgam (geometric mean), nowhere under 25×", "GPBoost": "beat GPBoost"}
    for peer, target in targets.items():
        theirs = [bench.time(peer, work) for work in works]
        ratios = np.array([a.seconds / b.seconds for a, b in zip(theirs, ours, strict=True)])
        mean = np.exp(np.log(ratios).mean())
        met = mean >= 70 and ratios.min() >= 25 if peer == "qgam" else ratios.min() > 1
        measured = ", ".join(f"{ratio:.0f}×" for ratio in ratios) + f" (mean {mean:.0f}×)"
        yield judged("; ".join(map(describe, works)), target, measured, met, *ours, *theirs)
    for work in works:
        bench.time("LightGBM", work)
    # NUTS takes minutes on the larger two.
    bench.time("PyMC", works[0])


def awkward(bench: Bench) -> Iterator[Row]:
    """Set sharp curves, a skewed input and a mass of zeros beside a smooth curve."""

    def seconds(name: str, n: int, seed: int) -> float:
        x, u = np.random.default_rng(seed).uniform(size=(2, n))
        table = pd.DataFrame(dict(zip("xy", AWKWARD[name](x, ndtri(u)), strict=True)))
        started = time.process_time()
        with warnings.catch_warnings(action="ignore", category=bqr.BqrWarning):
            fit = bqr.Model("y ~ gp(x)", table, Work.taus).fit(random_seed=0, progressbar=False)
            fit.predict(table.head(Work.new_rows))
        return time.process_time() - started

    seconds("smooth", 200, 0)
    for n in dict.fromkeys(map(bench.rows, (600, 5000))):
        seeds = range(3 if bench.options.shrink == 1 else 1)
        times = pd.DataFrame([{name: seconds(name, n, s) for name in AWKWARD} for s in seeds]).sum()
        for name, ratio in (times.drop("smooth") / times["smooth"]).items():
            most = 3 if name == "mostly zeros" else 4
            target = f"at most {most}× a smooth curve"
            yield judged(f"{name}, n = {n:,}", target, f"{ratio:.1f}×", ratio <= most)


def _against_lightgbm(
    bench: Bench, work: Work, share: float, gigabytes: int, runs: int = 1
) -> Iterator[Row]:
    ours, theirs = bench.time("bqr", work, runs), bench.time("LightGBM", work)
    ratio, peak = ours.seconds / theirs.seconds, ours.peak_bytes / GB
    target = f"at most {share:.2f} of LightGBM's time"
    yield judged(describe(work), target, f"{ratio:.2f}", ratio <= share, ours, theirs)
    target = f"peak under {gigabytes} GB"
    yield judged(describe(work), target, f"{peak:.2f} GB", peak < gigabytes, ours)


def million(bench: Bench) -> Iterator[Row]:
    """Fit one curve to a million rows."""
    work = Work(bench.rows(MILLION))
    yield from _against_lightgbm(bench, work, 0.1, 1, runs=5)
    ours = bench.time("bqr", work)
    shares = pd.Series(ours.coverages, dtype=float)
    measured = f"{shares.mean():.2f} ± {shares.sem():.2f} in {len(shares)} samples"
    met = shares.mean() + 2 * shares.sem() >= 0.94
    yield judged(describe(work), "coverage 0.94, within two errors", measured, met, ours)


def additive(bench: Bench) -> Iterator[Row]:
    """Fit four curves and a category to a million rows."""
    return _against_lightgbm(bench, Work(bench.rows(MILLION), terms=4, category=True), 1, 2)


def scaling(bench: Bench) -> Iterator[Row]:
    """Multiply the rows by ten, up to ten million."""
    sizes = [n for k in range(4, 8) if (n := 10**k // bench.options.shrink) >= 200]
    timings = [bench.time("bqr", Work(n)) for n in sizes]
    for n in sizes[:-1]:
        bench.time("LightGBM", Work(n))
    ratios = [b.seconds / a.seconds for a, b in pairwise(timings)]
    work, measured = f"1 GP, n = {sizes[0]:,} to {sizes[-1]:,}", [f"{r:.1f}×" for r in ratios]
    target = "10× the rows in at most 12× the time"
    yield judged(work, target, ", ".join(measured), max(ratios) <= 12, *timings)
    last = timings[-1]
    multiple = last.peak_bytes / last.table_bytes
    target = f"peak at most {_TABLE_MULTIPLE}× the table"
    measured_peak = f"{multiple:.1f}× ({last.peak_bytes / GB:.2f} GB)"
    yield judged(
        describe(Work(sizes[-1])), target, measured_peak, multiple <= _TABLE_MULTIPLE, last
    )


def quantiles(bench: Bench) -> Iterator[Row]:
    """Fit 99 quantiles."""
    work = Work(bench.rows(5000), taus=tuple(k / 100 for k in range(1, 100)))
    many, three = bench.time("bqr", work), bench.time("bqr", Work(work.n))
    ratio = many.seconds / three.seconds
    yield judged(describe(work), "at most 15× three", f"{ratio:.1f}×", ratio <= 15, many, three)


def predict(bench: Bench) -> Iterator[Row]:
    """Predict a million rows with bands."""
    work = Work(bench.rows(5000), new_rows=bench.rows(MILLION))
    ours = bench.time("bqr", work)
    seconds, peak = ours.predict_seconds, ours.peak_bytes / GB
    yield judged(describe(work), "prediction under 5 s", f"{seconds:.2f} s", seconds < 5, ours)
    target = "peak under 1 GB (1,000 draws of one τ are 8 GB)"
    yield judged(describe(work), target, f"{peak:.2f} GB", peak < 1, ours)


def lidar(bench: Bench) -> Iterator[Row]:
    """Fit three quantiles to the LIDAR data, by both VB methods."""
    target = "under 1 s"
    try:
        data = bqr.datasets.load("lidar", folder=bench.options.lidar_folder)
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        yield "LIDAR", target, "no data: pass --lidar-folder", "not judged"
        return

    def run(method: str) -> None:
        model = bqr.Model("logratio ~ gp(range)", data, Work.taus)
        model.fit(method, random_seed=0, progressbar=False).predict()

    for method in ("collapsed_vb", "vb"):
        seconds = float(np.median(timeit.repeat(partial(run, method), repeat=5, number=1)))
        yield judged(f"LIDAR, {method}", target, f"{seconds:.3f} s", seconds < 1)


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    part.__name__: part
    for part in (small, awkward, million, additive, scaling, quantiles, predict, lidar)
}


def _seconds(timing: Timing) -> str:
    if timing.problem == "stopped":
        return f"over {timing.seconds:g} s"
    return timing.problem or f"{timing.seconds:.3g} s"


def times_table(timings: dict[tuple[str, Work], Timing]) -> pd.DataFrame:
    """Lay out each contestant's time, error and memory."""
    cells: dict[str, dict[str, str]] = {}
    for (name, work), timing in timings.items():
        text = _seconds(timing) + ("" if timing.problem else f", RMSE {timing.rmse:.3f}")
        if work.n >= MILLION and np.isfinite(timing.peak_bytes):
            text += f", {timing.peak_bytes / GB:.2f} GB"
        cells.setdefault(describe(work), {})[name] = text
    return pd.DataFrame.from_dict(cells, orient="index").reset_index(names="work")


def plot(timings: dict[tuple[str, Work], Timing], path: Path) -> None:
    """Draw time against n, for one GP term and three quantiles."""
    from bqr.plots._style import COLOURS, GREY, MARKERS, axes, finish

    ax, legend, floors = axes(None), {}, []
    for name, colour, marker in zip(["bqr", *PEERS], COLOURS, MARKERS, strict=False):
        own = {w.n: t for (who, w), t in timings.items() if who == name and w == Work(w.n)}
        points = sorted((n, t.seconds) for n, t in own.items() if np.isfinite(t.seconds))
        floors += [(n, t.seconds) for n, t in own.items() if t.problem == "stopped"]
        if points:
            legend[name] = ax.loglog(*np.transpose(points), color=colour, marker=marker)[0]
    if floors:
        ring = {"s": 200, "facecolor": "none", "edgecolor": GREY}
        legend["stopped: at least this"] = ax.scatter(*np.transpose(floors), **ring)
    finish(ax, "rows", "seconds to fit and predict", "One GP term, three quantiles", legend)
    ax.grid(alpha=0.3)
    ax.figure.savefig(path, dpi=120)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--limit", type=float, default=60, help="seconds for GPBoost or PyMC")
    parser.add_argument(
        "--shrink", type=int, choices=[1, 10, 100, 1000], default=1, help="divide the sizes"
    )
    parser.add_argument("--lidar-folder", help="a folder that holds lidar.dat")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    return parser.parse_args()


def main() -> None:
    """Print the tables, and write them and the plot as speed.md and speed.png."""
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(options)
    rows = [row for part in options.parts for row in PARTS[part](bench)]
    peers = [f"{peer} {version(peer) or 'is not installed'}" for peer in options.peers]
    note = "; ".join([machine(), *peers]) + "."
    if options.shrink > 1:
        note += f" Sizes are divided by {options.shrink}, so the verdicts are only a trial."
    targets = pd.DataFrame(rows, columns=["work", "target", "measured", "verdict"])
    text = section("Targets", targets, note)
    if bench.timings:
        text += "\n" + section("Times", times_table(bench.timings))
        plot(bench.timings, options.out / "speed.png")
    (options.out / "speed.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
