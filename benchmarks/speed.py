"""CPU seconds to fit three quantiles and predict 200 rows, for many kinds of table.

    python benchmarks/speed.py [--beside CHECKOUT] [--peers lightgbm qgam] [--shrink 10]

Every method has one thread, and imports are not counted. To time an earlier version as well, make
its checkout with ``git worktree add ../release b5805c1``, and pass ``--beside ../release``.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
from report import machine, section
from scipy import signal
from scipy.special import ndtri

import bqr

TAUS = np.array([0.05, 0.5, 0.95])
_NEW_ROWS, _MOST_RUNS, _ENOUGH_SECONDS = 200, 5, 0.5
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


@dataclass(frozen=True)
class Work:
    """A sum of `curves` sines, with normal noise that widens along x, in `groups` of equal size."""

    name: str
    rows: int
    formula: str = "y ~ gp(x)"
    curves: int = 1
    groups: int = 0
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[str]:
        """The names of the numeric inputs."""
        return ["x", *(f"x{j}" for j in range(1, self.curves))]

    def sample(self, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a table, and the true quantiles of y at its first rows."""
        rng, n = np.random.default_rng(seed), self.rows
        table = pd.DataFrame({name: rng.uniform(size=n) for name in self.inputs})
        x, z = table["x"].to_numpy(), rng.normal(size=n)
        median = sum(
            np.sin((6 + j % 4) * table[name].to_numpy() + j) for j, name in enumerate(table)
        )
        if self.groups:
            table["g"] = pd.Categorical(g := np.arange(n) % self.groups)
            median = median + 0.5 * rng.normal(size=self.groups)[g]
        if "serial" in self.options:
            table["t"], z = np.arange(n), signal.lfilter([0.6], [1, -0.8], z)
        table["y"] = y = median + (sd := 0.1 + 0.5 * x) * z
        others = {
            "peaked": lambda: y + 2 * np.exp(-5000 * (x - 0.6) ** 2),
            "count": lambda: rng.poisson(np.exp(1 + median)),
            "amount": lambda: np.exp(y) * (rng.uniform(size=n) < 0.2 + 0.5 * x),
            "limited": lambda: np.minimum(y, 0.8),
            "seen": lambda: y < 0.8,
        }
        table = table.assign(**{k: make() for k, make in others.items() if k in self.formula})
        return table, median[:_NEW_ROWS] + np.outer(ndtri(TAUS), sd[:_NEW_ROWS])


COMPARED = [
    Work("one curve", 200),
    Work("one curve", 5000),
    Work("two curves", 2000, "y ~ gp(x) + gp(x1)", curves=2),
]
WORKS = [
    *COMPARED,
    Work("one curve", 1_000_000),
    Work("10 curves", 5000, "y ~ gp(x)" + "".join(f" + gp(x{j})" for j in range(1, 10)), 10),
    Work("one gp() of 4 inputs", 1000, "y ~ gp(x, x1, x2, x3)", curves=4),
    Work("a narrow peak", 5000, "peaked ~ gp(x)"),
    Work("counts", 5000, "count ~ gp(x)"),
    Work("half zeros", 5000, "amount ~ gp(x)"),
    Work("censored", 5000, "Surv(limited, seen) ~ gp(x)"),
    Work("500 clusters", 5000, groups=500, options={"cluster": "g"}),
    Work("a series", 5000, options={"serial": "t"}),
    Work("a curve for each of 20 levels", 4000, "y ~ gp(x, by=g)", groups=20),
    Work("a line for each of 500 groups", 5000, "y ~ gp(x) + (x | g)", groups=500),
    Work("a height for each of 10,000 groups", 50_000, "y ~ gp(x) + (1 | g)", groups=10_000),
]


def _bqr(work: Work, table: pd.DataFrame) -> tuple[float, np.ndarray]:
    started = time.process_time()
    fit = bqr.Model(work.formula, table, TAUS, **work.options).fit(random_seed=0, progressbar=False)
    curves = fit.predict(table[:_NEW_ROWS])["mean"].to_numpy().reshape(len(TAUS), -1)
    return time.process_time() - started, curves


def _lightgbm(work: Work, table: pd.DataFrame) -> tuple[float, np.ndarray]:
    """Use LightGBM's defaults, which are much quicker than the tuned ones in peers.py."""
    from lightgbm import LGBMRegressor

    started, x = time.process_time(), table[work.inputs]
    models = (LGBMRegressor(objective="quantile", alpha=t, n_jobs=1, verbose=-1) for t in TAUS)
    curves = np.array([model.fit(x, table["y"]).predict(x[:_NEW_ROWS]) for model in models])
    return time.process_time() - started, curves


def _qgam(work: Work, table: pd.DataFrame) -> tuple[float, np.ndarray]:
    found = peers.in_r("qgam", work.formula.replace("gp(", "s("), table, table[:_NEW_ROWS], TAUS)
    return found.seconds, found.curves[0]


METHODS: dict[str, Callable] = {"bqr": _bqr, "lightgbm": _lightgbm, "qgam": _qgam}


def measure(method: str, work: Work) -> tuple[float, float]:
    """Return the median seconds over a few samples, and the RMSE on the first, which all share."""
    seconds, errors = [], []
    while len(seconds) < _MOST_RUNS and sum(seconds) < _ENOUGH_SECONDS:
        table, truth = work.sample(len(seconds))
        taken, curves = METHODS[method](work, table)
        seconds.append(taken)
        errors.append(np.sqrt(np.mean((curves - truth) ** 2)))
    return float(np.median(seconds)), float(errors[0])


def shrunk(works: list[Work], factor: int) -> list[Work]:
    """Divide the sizes, for a trial run."""
    return [
        replace(w, rows=max(w.rows // factor, 200), groups=w.groups and max(w.groups // factor, 4))
        for w in works
    ]


def in_own_process(method: str, checkout: Path, shrink: int) -> list[list[float]]:
    """Measure one method, in a process that has one thread and the bqr of a checkout."""
    variables = os.environ | dict.fromkeys(_THREADS, "1") | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, __file__, "--only", method, "--shrink", str(shrink)]
    return json.loads(
        subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout
    )


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout of bqr")
    parser.add_argument("--peers", nargs="+", choices=["lightgbm", "qgam"], default=[])
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial")
    parser.add_argument("--only", choices=METHODS, help=argparse.SUPPRESS)
    options, here = parser.parse_args(), Path(__file__).parents[1]
    works = shrunk(WORKS if options.only in (None, "bqr") else COMPARED, options.shrink)
    if options.only:
        warnings.simplefilter("ignore", bqr.BqrWarning)
        if options.only != "qgam":  # R starts afresh for each fit.
            measure(options.only, COMPARED[0])
        print(json.dumps([measure(options.only, work) for work in works]))
        return
    if options.beside and not (options.beside / "bqr").is_dir():
        parser.error(f"{options.beside} is not a checkout of bqr.")
    found = {name: in_own_process(name, here, options.shrink) for name in ["bqr", *options.peers]}
    table = pd.DataFrame({"work": [w.name for w in works], "rows": [f"{w.rows:,}" for w in works]})
    if options.peers:
        cells = {
            name: [f"{seconds:.2g} s, RMSE {rmse:.3f}" for seconds, rmse in own[: len(COMPARED)]]
            for name, own in found.items()
        }
        print(section("Beside other tools", table[: len(COMPARED)].assign(**cells)))
    table["seconds"] = [f"{seconds:.2f}" for seconds, _ in found["bqr"]]
    if options.beside:
        other = in_own_process("bqr", options.beside, options.shrink)
        table["other checkout"] = [f"{seconds:.2f}" for seconds, _ in other]
    print(section("By kind of table", table, machine() + "."))


if __name__ == "__main__":
    main()
