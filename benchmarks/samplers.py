"""Time Gibbs or NUTS at three quantiles of the motorcycle data, beside an earlier version.

    git worktree add ../earlier b5805c1
    python benchmarks/samplers.py ../earlier [--method nuts]

The versions fit by turns, each in a new process. Times are on the clock, without importing bqr.
Each version of NUTS first runs with empty compile caches, and then with those that it filled.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from report import machine, section, verdict

TARGETS = {"cold": 2, "warm": 1.5}
MODELS = {"paper": False, "calibrated": True}
_FIT = """
import sys, time, bqr
data, started = bqr.datasets.load("mcycle"), time.perf_counter()
model = bqr.Model("accel ~ gp(times)", data, [0.1, 0.5, 0.9], calibrate=sys.argv[2] == "True")
fit = model.fit(sys.argv[1], random_seed=int(sys.argv[3]), progressbar=False)
print(time.perf_counter() - started, int(fit.converged), fit.summary()["ess_bulk"].min())
"""


def measure(source: Path, caches: str, *arguments: object) -> list[float]:
    """Return a fit's seconds, whether it converged, and its least bulk ESS."""
    command = [sys.executable, "-P", "-c", _FIT, *map(str, arguments)]
    own = {
        "PYTHONPATH": str(source),
        "PYTENSOR_FLAGS": f"base_compiledir={caches}",
        "NUMBA_CACHE_DIR": caches,
    }
    return list(map(float, subprocess.check_output(command, env=os.environ | own).split()))


def runs(earlier: Path, method: str, model: str, seeds: int) -> Iterator[tuple[object, ...]]:
    """Yield the kind and the version of each run, and its figures."""
    for seed in range(seeds):
        for version, source in {"before": earlier, "now": Path(__file__).parents[1]}.items():
            with tempfile.TemporaryDirectory() as caches:
                for kind in ["cold", "warm"] if method == "nuts" else ["warm"]:
                    yield kind, version, *measure(source, caches, method, MODELS[model], seed)


def main() -> None:
    """Print a row for each model and kind of run."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("earlier", type=Path, help="a folder that holds the earlier bqr/")
    parser.add_argument("--method", choices=["gibbs", "nuts"], default="gibbs")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    if not (options.earlier / "bqr").is_dir():
        parser.error(f"{options.earlier} has no folder bqr.")
    for model in options.models:
        found = runs(options.earlier, options.method, model, options.seeds)
        table = pd.DataFrame(found, columns=["kind", "version", "seconds", "converged", "ess"])
        for kind, both in table.groupby("kind", sort=False):
            before, now = (both[both["version"] == version] for version in ("before", "now"))
            ratio = now["seconds"].sum() / before["seconds"].sum()
            rows.append(
                {
                    "model": model,
                    "caches": kind,
                    "seconds before": f"{before['seconds'].mean():.1f}",
                    "now": f"{now['seconds'].mean():.1f}",
                    "ratio": f"{ratio:.2f}",
                    "least ESS": f"{now['ess'].min():.0f}",
                    "verdict": verdict(ratio <= TARGETS[kind] and now["converged"].all()),
                }
            )
    print(section(options.method, pd.DataFrame(rows), machine()))


if __name__ == "__main__":
    main()
