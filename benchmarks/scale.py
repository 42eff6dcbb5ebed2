"""Measure how a fit scales in groups, terms and levels, as ratios of CPU time in one run.

python benchmarks/scale.py [--parts groups smooths by category lines curves] [--shrink 10]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from report import machine, section, verdict
from scipy.special import ndtri

import bqr

TAUS = np.array([0.1, 0.5, 0.9])
FORMULAS = {
    "no groups": "y ~ gp(x)",
    "groups": "y ~ gp(x) + (1 | g)",
    "by": "y ~ gp(x, by=g)",
    "category": "y ~ gp(x) + g",
    "lines": "y ~ gp(x) + (x | g)",
    "curves": "y ~ gp(x) + (gp(x) | g)",
}
# The rows for each level, and the fewer and the more levels that are compared.
LEVELS = {
    "by": (200, 10, 50),
    "category": (20, 200, 1000),
    "lines": (10, 180, 900),
    "curves": (30, 20, 100),
}
NEARLY_LINEAR = 1.5
MOST_GIGABYTES = 1.5


def problem(kind: str, count: int, rows: int) -> tuple[str, pd.DataFrame]:
    """Return a formula and a table, which also has each row's true median and noise."""
    rng = np.random.default_rng(0)
    x, g = rng.uniform(size=rows), rng.permutation(rows) % count
    table, (a, b, c) = pd.DataFrame({"x": x}), rng.normal(size=(3, count))[:, g]
    median = np.sin((4 + b) * x + c) if kind == "by" else np.sin(6 * x)
    if kind == "smooths":
        for j in range(1, count):
            table[f"x{j}"] = rng.uniform(size=rows)
            median += np.sin((2 + 2 * (j % 7)) * table[f"x{j}"] + j) / (1 + j % 3)
        formula = "y ~ " + " + ".join(f"gp({name})" for name in table)
    else:
        formula = FORMULAS[kind]
    if kind not in ("smooths", "no groups"):
        table["g"] = pd.Categorical(g)
        median += 0.5 * a + (kind in ("lines", "curves")) * 0.5 * b * (x - 0.5)
        median += (kind == "curves") * 0.3 * c * np.cos(6 * x)
    noise = 0.3 + 0.3 * x
    table["y"] = median + noise * rng.normal(size=rows)
    table.attrs["truth"] = np.asarray(median)[:2000] + np.outer(ndtri(TAUS), noise[:2000])
    return formula, table


def timed(kind: str, count: int, rows: int) -> tuple[float, float, bqr.Fit]:
    """Return the CPU seconds of a fit, the coverage of its bands, and the fit."""
    formula, table = problem(kind, count, rows)
    truth, started = table.attrs.pop("truth").ravel(), time.process_time()
    fit = bqr.Model(formula, table, TAUS).fit(random_seed=0, progressbar=False)
    seconds, bands = time.process_time() - started, fit.predict(table[:2000])
    return seconds, np.mean((bands["lower"] < truth) & (truth < bands["upper"])), fit


def ratio(name: str, small: tuple, large: tuple, most: float) -> dict[str, str]:
    """Compare two fits. The smaller is timed three times, since it is short."""
    least = min(timed(*small)[0] for _ in range(3))
    seconds, coverage, _ = timed(*large)
    return {
        "work": name,
        "seconds": f"{seconds:.1f} against {least:.2f}",
        "ratio": f"{seconds / least:.1f}",
        "target": f"{most:g}",
        "coverage": f"{coverage:.3f}",
        "verdict": verdict(seconds / least <= most),
    }


def peak_gigabytes(groups: int) -> float:
    """Fit, draw at ten rows, summarise, save and load. Run it in a process of its own."""
    fit = timed("groups", groups, 6 * groups)[2]
    rows = pd.DataFrame({"x": np.linspace(0.1, 0.9, 10), "g": np.arange(10), "y": 0.0})
    fit.predict_draws(rows), fit.centile(rows), fit.simulate(rows), fit.summary()
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder) / "fit.nc")
        bqr.load(Path(folder) / "fit.nc").predict_draws(rows)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    """Print the table."""
    parts = ["groups", "smooths", *LEVELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shrink", type=int, default=1, help="divide the number of groups")
    options, found = parser.parse_args(), []
    warnings.simplefilter("ignore", bqr.BqrWarning)
    if "groups" in options.parts:
        groups = 100_000 // options.shrink
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_gigabytes, [groups])
        small, large = (("no groups", 1, 6 * groups), ("groups", groups, 6 * groups))
        found.append(ratio(f"(1 | g), {groups:,} groups against none", small, large, 8))
        found.append(
            {
                "work": "its peak memory through draws, save and load",
                "ratio": f"{peak:.2f} GB",
                "target": f"{MOST_GIGABYTES} GB",
                "verdict": verdict(peak <= MOST_GIGABYTES),
            }
        )
    if "smooths" in options.parts:
        found.append(ratio("30 smooths against 3", ("smooths", 3, 5000), ("smooths", 30, 5000), 60))
    for kind, (rows, few, many) in LEVELS.items():
        if kind in options.parts:
            small, large = ((kind, count, rows * count) for count in (few, many))
            name = f"{FORMULAS[kind][4:]}, {many:,} levels against {few}"
            found.append(ratio(name, small, large, NEARLY_LINEAR * many / few))
    table = pd.DataFrame(found).replace(r"\|", r"\\|", regex=True)
    print(section("Scale in groups, terms and levels", table, machine()))


if __name__ == "__main__":
    main()
