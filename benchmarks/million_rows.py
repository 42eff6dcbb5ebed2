"""Time ``y ~ .`` on a long table of 20 columns, beside three LightGBM models of 300 trees.

python benchmarks/million_rows.py [--rows 1000000] [--only bqr]

Each runs on one thread, in a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time

import numpy as np
import pandas as pd
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

TAUS = np.array([0.1, 0.5, 0.9])
NEW_ROWS = 20_000


def draw(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return 17 numbers, 3 categories and y, and the true quantiles. Ten columns do nothing."""
    rng = np.random.default_rng(seed)
    x = {f"x{j}": rng.uniform(size=rows) for j in range(17)}
    codes = {f"g{count}": rng.integers(count, size=rows) for count in (2, 5, 12)}
    centre = np.sin(6 * x["x0"]) + 4 * (x["x1"] - 0.5) * (x["x2"] - 0.3) + np.sqrt(x["x3"])
    centre += np.exp(-30 * (x["x4"] - 0.4) ** 2) + 0.3 * x["x5"] + np.cos(codes["g12"]) / 3
    centre += codes["g2"] * x["x6"] ** 2
    size = 0.3 + 0.4 * x["x7"]
    labels = {name: pd.Categorical(own) for name, own in codes.items()}
    table = pd.DataFrame(x | labels | {"y": centre + size * rng.normal(size=rows)}, copy=False)
    return table, (centre + size * ndtri(TAUS)[:, None])[:, :NEW_ROWS].copy()


def measure(name: str, rows: int) -> dict[str, float]:
    """Fit, and compare with the true quantiles at new rows."""
    (data, _), (new, truth) = draw(rows, 0), draw(NEW_ROWS, 1)
    covered, started = np.nan, time.process_time()
    with threadpool_limits(1):
        if name == "bqr":
            import bqr

            fit = bqr.Model("y ~ .", data, TAUS).fit(progressbar=False)
            seconds, table = time.process_time() - started, fit.predict(new)
            curves, lower, upper = (
                table[c].to_numpy().reshape(3, -1) for c in ("mean", "lower", "upper")
            )
            covered = np.mean((lower < truth) & (truth < upper))
        else:
            import lightgbm

            y, x = data.pop("y"), new.drop(columns="y")
            options = {"objective": "quantile", "n_estimators": 300, "verbose": -1, "n_jobs": 1}
            models = [lightgbm.LGBMRegressor(alpha=tau, **options).fit(data, y) for tau in TAUS]
            seconds, curves = time.process_time() - started, [m.predict(x) for m in models]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    error = np.sqrt(np.mean((curves - truth) ** 2))
    return {"CPU seconds": seconds, "peak GB": peak / 1e9, "RMSE": error, "coverage": covered}


def main() -> None:
    """Print a row for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["bqr", "LightGBM"])
    options, found = parser.parse_args(), {}
    for name in [options.only] if options.only else ["bqr", "LightGBM"]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found[name] = pool.apply(measure, (name, options.rows))
    print(pd.DataFrame(found).T.to_string(float_format="%.3g"))


if __name__ == "__main__":
    main()
