"""What clusters, series, sampling weights and censoring cost, as ratios to the plain fit."""

import argparse
import time
import tracemalloc
import warnings
from typing import Any

import numpy as np
import pandas as pd
from report import machine, section, verdict
from scipy import signal

import bqr

TAUS = [0.1, 0.5, 0.9]
CENSORED = "censored(value, status) ~ gp(x)"
# The formula, the model's options, and the most time that it may take.
KINDS: dict[str, tuple[str, dict[str, Any], float]] = {
    "cluster": ("clustered ~ gp(x)", {"cluster": "id"}, 3),
    "serial": ("serial ~ gp(x)", {"serial": "x"}, 3),
    "sampling weights": ("y ~ gp(x)", {"sampling_weights": "w"}, 3),
    "censored": (CENSORED, {}, 2),
}


def table(n: int, seed: int) -> pd.DataFrame:
    """Make one curve, with independent, clustered, serial and censored noise."""
    rng = np.random.default_rng(seed)
    x, group = np.sort(rng.uniform(size=n)), rng.integers(n // 10, size=n)
    curve, sd, z = np.sin(5 * x), 0.3 + 0.3 * x, rng.normal(size=n)
    y, limit = curve + sd * z, curve + rng.normal(0.3, 0.3, n)
    return pd.DataFrame(
        {
            "x": x,
            "id": group,
            "w": rng.uniform(1, 3, n),
            "y": y,
            "clustered": curve + sd * (0.8 * z + 0.6 * rng.normal(size=n // 10)[group]),
            "serial": curve + sd * signal.lfilter([0.6], [1, -0.8], z),
            "value": np.minimum(y, limit),
            "status": pd.Categorical(np.where(y > limit, "right", "none")),
        }
    )


def fit(formula: str, data: pd.DataFrame, **options: Any) -> tuple[bqr.Fit, float]:
    """Return the default fit, and its processor time."""
    started = time.process_time()
    fitted = bqr.Model(formula, data, TAUS, **options).fit(progressbar=False)
    return fitted, time.process_time() - started


def costs(n: int) -> list[tuple[str, ...]]:
    """Time each kind in turn with the plain fit, on the same inputs."""
    tables, rows = [table(n, seed) for seed in range(max(1, min(10, 20_000 // n)))], []
    for kind, (formula, options, most) in KINDS.items():
        plain, own = np.sum(
            [[fit("y ~ gp(x)", d)[1], fit(formula, d, **options)[1]] for d in tables], axis=0
        )
        tracemalloc.start()
        fit(formula, tables[0], **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            (kind, f"{n:,}", f"{own / plain:.1f}", verdict(own <= most * plain), f"{peak / n:,.0f}")
        )
    return rows


def widening(replicates: int) -> list[tuple[str, ...]]:
    """Declare dependence that is not there."""
    grid, rows = {"x": np.linspace(0, 1, 50)}, []
    for options in ({"cluster": "id"}, {"serial": "x"}):
        sds = [
            [
                fit("y ~ gp(x)", table(400, seed), **own)[0].predict(grid)["sd"].mean()
                for own in ({}, options)
            ]
            for seed in range(replicates)
        ]
        plain, declared = np.mean(sds, axis=0)
        rows.append((*options, f"{declared / plain - 1:.1%}", verdict(declared <= 1.15 * plain)))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 5000, 1_000_000])
    warnings.simplefilter("ignore", bqr.BqrWarning)
    print(machine(), end="\n\n")
    measured = [row for n in parser.parse_args().rows for row in costs(n)]
    columns = ["kind", "rows", "time ÷ plain", "verdict", "peak bytes a row"]
    print(section("Cost", pd.DataFrame(measured, columns=columns)))
    columns = ["declared", "bands widen by", "verdict"]
    print(section("On 400 independent rows", pd.DataFrame(widening(30), columns=columns)))
