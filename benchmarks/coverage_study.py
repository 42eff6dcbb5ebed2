"""How often the 95% intervals hold the truth, over many truths, noises, designs, sizes and τ."""

import argparse
import sys
import time
import warnings
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd
import qgam
from report import machine, section, verdict
from scenarios import SCENARIOS

import bqr

TAUS = (0.01, 0.05, 0.25, 0.5, 0.9, 0.99)
REPLICATES = {50: 100, 200: 100, 1000: 100, 20_000: 30}
TARGETS = {"pointwise": 0.88, "simultaneous": 0.90, "contrast": 0.90, "spread": 0.90}
FEWEST_BEYOND = 10
QGAM_SIZES, QGAM_TAUS, QGAM_REPLICATES = (200, 1000), (0.05, 0.5, 0.9), 40


def _sample(name: str, n: int, rng: np.random.Generator) -> pd.DataFrame:
    # A scenario holds lambdas, so a worker process finds it by name.
    return SCENARIOS[name].sample(n, rng)


def run_cell(name: str, n: int, options: argparse.Namespace, pool: Executor) -> bqr.SimulationStudy:
    """Study one scenario at one size."""
    scenario = SCENARIOS[name]
    return bqr.simulation_study(
        partial(_sample, name, n),
        scenario.truth,
        scenario.grid(),
        scenario.formula,
        quantiles=TAUS,
        replicates=min(REPLICATES.get(n, 100), options.replicates),
        intervals=options.intervals if n in options.drawn_sizes else "pointwise",
        random_seed=[options.seed, crc32(name.encode()), n],
        executor=pool,
        progressbar=False,
    )


def judge(cells: pd.DataFrame) -> pd.DataFrame:
    """Mark the cells with enough points beyond the curve, and those of them that fall short."""
    highest = cells["upper_tau"].fillna(cells["tau"])
    judged = cells["n"] * np.minimum(cells["tau"], 1 - highest) >= FEWEST_BEYOND - 1e-6
    short = cells["coverage"] + 2 * cells["coverage_se"] < cells["interval"].map(TARGETS)
    levels = cells["tau"].map("{:g}".format)
    levels = levels.where(cells["upper_tau"].isna(), levels + highest.map(" to {:g}".format))
    return cells.assign(judged=judged, short=judged & short, levels=levels)


def coverage_table(cells: pd.DataFrame) -> pd.DataFrame:
    """Lay out one kind of interval, with a column for each τ."""
    text = cells["coverage"].map("{:.2f}".format) + cells["coverage_se"].map(" ± {:.2f}".format)
    text = text.where(cells["judged"], "(" + text + ")").mask(cells["short"], "**" + text + "**")
    table = cells.assign(text=text).pivot_table(
        "text", ["scenario", "n", "replicates"], "levels", aggfunc="first", sort=False
    )
    return table.add_prefix("τ = ").reset_index()


def verdicts(cells: pd.DataFrame) -> pd.DataFrame:
    """Hold each kind of interval to its target, cell by cell."""
    rows = []
    for kind, part in cells[cells["judged"]].groupby("interval", sort=False):
        worst = part.loc[part["coverage"].idxmin()]
        rows.append(
            {
                "interval": kind,
                "target": f"{TARGETS[str(kind)]:.2f}",
                "mean": f"{part['coverage'].mean():.3f}",
                "worst cell": f"{worst['coverage']:.2f} ± {worst['coverage_se']:.2f} "
                f"({worst['scenario']}, n = {worst['n']}, τ = {worst['levels']})",
                "cells short": f"{part['short'].sum()} of {len(part)}",
                "verdict": verdict(not part["short"].any()),
            }
        )
    return pd.DataFrame(rows)


def line_errors(studies: dict[int, bqr.SimulationStudy], pool: Executor) -> pd.DataFrame:
    """Set the error on the straight line beside qgam's, on the same samples."""
    line, rows, jobs = SCENARIOS["line"], [], {}
    for n, study in studies.items():
        scores = study.scores[study.scores["interval"] == "pointwise"]
        ours = scores.pivot(index="replicate", columns="tau", values="squared_error")
        ours = ours[list(QGAM_TAUS)].head(QGAM_REPLICATES)
        samples = [study.sample(replicate) for replicate in ours.index]
        # The noise is constant, so qgam is at its best with no scale formula.
        jobs[n] = ours, pool.submit(qgam.fit, "y ~ s(x1)", samples, line.grid(), QGAM_TAUS)
    truth = np.array([line.truth(tau, line.grid()) for tau in QGAM_TAUS])
    for n, (ours, job) in jobs.items():
        errors = ((job.result()[0] - truth) ** 2).mean(axis=2)
        for tau, theirs in zip(QGAM_TAUS, errors.T, strict=True):
            a, b = ours[tau], theirs
            # r = √(ā/b̄), and by the delta method se(r) = (r/2)·se(a/ā − b/b̄).
            ratio = np.sqrt(a.mean() / b.mean())
            error = ratio / 2 * (a / a.mean() - b / b.mean()).sem()
            rows.append((n, tau, len(a), np.sqrt(a.mean()), np.sqrt(b.mean()), ratio, error))
    return pd.DataFrame(rows, columns=["n", "τ", "replicates", "bqr", "qgam", "ratio", "±"])


def line_section(studies: dict[int, bqr.SimulationStudy], pool: Executor) -> str:
    """Report the error on the straight line."""
    title = "RMSE on the straight line"
    if not qgam.version():
        return f"## {title}\n\nqgam is not installed. Install r-qgam, or set RSCRIPT.\n"
    table = line_errors(studies, pool)
    ratio = np.exp(np.log(table["ratio"]).mean())
    note = (
        f"bqr's error is {ratio:.2f} times that of qgam {qgam.version()} (geometric mean). "
        f"The target is at most 1: {verdict(ratio <= 1)}."
    )
    return section(title, table.round(3).astype(str), note)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--sizes", nargs="+", type=int, default=list(REPLICATES))
    parser.add_argument("--intervals", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--drawn-sizes",
        nargs="*",
        type=int,
        default=[200, 20_000],
        help="sizes that get more than pointwise bands; the rest need draws, which take longer",
    )
    parser.add_argument("--replicates", type=int, default=100, help="at most this many a cell")
    parser.add_argument("--workers", type=int, help="processes; by default one for each core")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-qgam", action="store_true")
    parser.add_argument("--csv", type=Path, help="also write every measure of every cell here")
    return parser.parse_args()


def main() -> None:
    """Print the tables as Markdown."""
    options, started, studies = parse_options(), time.perf_counter(), {}
    warnings.filterwarnings("ignore", r"\d+ of \d+ fits gave warnings")
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for name in options.scenarios:
            for n in options.sizes:
                studies[name, n] = run_cell(name, n, options, pool)
                print(f"{time.perf_counter() - started:4.0f} s  {name}, n = {n}", file=sys.stderr)
        lines = {n: studies["line", n] for n in QGAM_SIZES if ("line", n) in studies}
        wanted = lines and "pointwise" in options.intervals and not options.no_qgam
        last = [line_section(lines, pool)] if wanted else []

    summaries = {cell: study.summary() for cell, study in studies.items()}
    cells = judge(pd.concat(summaries, names=["scenario", "n", "row"]).reset_index())
    if options.csv:
        cells.drop(columns=["row", "levels"]).to_csv(options.csv, index=False)
    fits = pd.concat(study.scores.drop_duplicates("replicate") for study in studies.values())
    failed = sum(len(study.failures) for study in studies.values())
    note = (
        f"{len(fits):,} fits in {time.perf_counter() - started:.0f} s ({machine()}); "
        f"{(~fits['converged']).sum()} did not converge, and {failed} more failed. "
        f"± is one Monte Carlo error. A cell is short, and in bold, when it is over two errors "
        f"under its target. A cell in brackets expects fewer than {FEWEST_BEYOND} points beyond "
        f"the curve, and is not judged."
    )
    described = [(name, SCENARIOS[name].description) for name in options.scenarios]
    sections = [section("Scenarios", pd.DataFrame(described, columns=["scenario", "data"]))]
    for kind, part in cells.groupby("interval", sort=False):
        sections.append(section(f"Coverage: {kind}", coverage_table(part)))
    print(*sections, *last, section("Verdict", verdicts(cells), note), sep="\n")


if __name__ == "__main__":
    main()
