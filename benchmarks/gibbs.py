"""Time Gibbs at three quantiles of the motorcycle data, as a share of an earlier version's time.

    git worktree add ../earlier 58baadf
    python benchmarks/gibbs.py ../earlier

The two versions fit by turns, each in a new process. Times are CPU seconds, imports aside.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from report import machine, section, verdict

TARGET = 1 / 3
_FIT = """
import sys, time, bqr
data, started = bqr.datasets.load("mcycle"), time.process_time()
model = bqr.Model("accel ~ gp(times)", data, [0.1, 0.5, 0.9], calibrate=sys.argv[1] == "True")
fit = model.fit("gibbs", random_seed=int(sys.argv[2]), progressbar=False)
print(time.process_time() - started, int(fit.converged), fit.summary()["ess_bulk"].min())
"""


def measure(source: Path, calibrate: bool, seed: int) -> list[float]:
    """Return a fit's seconds, whether it converged, and its least bulk ESS."""
    command = [sys.executable, "-P", "-c", _FIT, str(calibrate), str(seed)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
    return list(map(float, printed.split()))


def main() -> None:
    """Print a row for each model."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("earlier", type=Path, help="a folder that holds the earlier bqr/")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not (options.earlier / "bqr").is_dir():
        parser.error(f"{options.earlier} has no folder bqr.")
    sources, rows = (options.earlier, Path(__file__).parents[1]), []
    for name, calibrate in (("paper's", False), ("calibrated", True)):
        runs = [[measure(s, calibrate, seed) for s in sources] for seed in range(options.seeds)]
        before, now = (
            pd.DataFrame(own, columns=["seconds", "converged", "ess"])
            for own in zip(*runs, strict=True)
        )
        ratio = now["seconds"].sum() / before["seconds"].sum()
        rows.append(
            {
                "model": name,
                "seconds before": f"{before['seconds'].mean():.1f}",
                "now": f"{now['seconds'].mean():.1f}",
                "ratio": f"{ratio:.2f}",
                "least ESS": f"{now['ess'].min():.0f}",
                "verdict": verdict(ratio <= TARGET and now["converged"].all()),
            }
        )
    print(section("Gibbs", pd.DataFrame(rows), machine()))


if __name__ == "__main__":
    main()
