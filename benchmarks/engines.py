"""Measure the samplers at their defaults, and how close each engine comes to a long run.

    python benchmarks/engines.py [--study defaults] [--engines NAME ...] [--workers N]

Each job has a new process and empty compile caches, so times are those of a first fit. The LIDAR
data is downloaded, unless `--folder` holds lidar.dat.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd

import bqr

QUANTILES = [0.1, 0.5, 0.9]
FORMULAS = {"mcycle": "accel ~ gp(times)", "lidar": "logratio ~ gp(range)"}
SIMULATED = {"censored": "Surv(time, event) ~ x", "grouped": "y ~ x + (1 | group)"}
"""More models for the study of both stages."""
ENGINES: dict[str, dict[str, Any]] = {
    "gibbs": {"method": "gibbs"},
    "nuts": {"method": "nuts"},
    "nuts-latent": {"method": "nuts", "latent": True},
    "collapsed_vb": {"method": "collapsed_vb"},
    "advi": {"method": "advi"},
    "advi-full": {"method": "advi", "full_rank": True},
    "advi-latent": {"method": "advi", "latent": True},
    "vb": {"method": "vb"},
}
SHORTENED = {"nuts-latent": {"chains": 2, "draws": 500}}
"""Options for the accuracy study alone, which keep it to a few minutes."""


def defaults(engine: str, calibrate: bool) -> dict[str, str]:
    """Time three quantiles of the motorcycle data, and let ArviZ judge the curves."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    data = bqr.datasets.load("mcycle")
    model = bqr.Model(FORMULAS["mcycle"], data, QUANTILES, calibrate=calibrate)
    fit = model.fit(**ENGINES[engine], random_seed=1, progressbar=False)
    wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu

    import arviz as az

    stats, diverging = fit.idata["sample_stats"], ""
    if "diverging" in stats:
        diverging = f"{float(stats['diverging'].mean(['chain', 'draw']).max()):.2%}"
    return {
        "method": engine,
        "model": "calibrated" if calibrate else "paper's",
        "seconds": f"{wall:.0f}",
        "CPU seconds": f"{cpu:.0f}",
        "R-hat": f"{float(az.rhat(fit.idata, var_names=['f'])['f'].max()):.3f}",
        "bulk ESS": f"{float(az.ess(fit.idata, var_names=['f'])['f'].min()):.0f}",
        "divergences": diverging,
        "converged": "yes" if fit.converged else "no",
    }


def accuracy(name: str, folder: str | None, engines: list[str], draws: int) -> pd.DataFrame:
    """Compare each engine's curves with those of a long Gibbs run, with hyperparameters held."""
    data = bqr.datasets.load(name, folder=folder)
    model = bqr.Model(FORMULAS[name], data, QUANTILES, calibrate=False)
    common: dict[str, Any] = {"hyperparameters": "hold", "progressbar": False}
    fits = {
        engine: model.fit(**ENGINES[engine], **SHORTENED.get(engine, {}), **common, random_seed=1)
        for engine in engines
    }
    fits["long"] = model.fit("gibbs", draws=draws, **common, random_seed=2)
    table = bqr.compare_posteriors(fits, "long").xs("f", level="quantity")
    return pd.DataFrame(table.loc[engines])


def in_pymc(name: str, folder: str | None, draws: int) -> pd.DataFrame:
    """Compare PyMC's own defaults with a long Gibbs run."""
    import pymc as pm
    from pymc.model.fgraph import clone_model

    data, quiet = bqr.datasets.load(name, folder=folder), {"random_seed": 1, "progressbar": False}
    tables = []
    for title, calibrate in [("paper's", False), ("calibrated", True)]:
        model = bqr.Model(FORMULAS[name], data, QUANTILES, calibrate=calibrate)
        fits = {"long": model.fit("gibbs", draws=draws, **quiet)}
        for label, latent in [("pm.sample", False), ("pm.sample with w", True)]:
            with clone_model(model.to_pymc(latent=latent)):
                trace = pm.sample(**quiet)
            share = float(trace["sample_stats"]["diverging"].mean())
            print(f"{name}, {title}, {label}: {share:.2%} of the draws diverged", flush=True)
            fits[f"{label}, {title}"] = model.from_trace(trace)
        with model.to_pymc(latent=False):
            trace = pm.fit(**quiet).sample(4000, random_seed=1)
        fits[f"pm.fit, {title}"] = model.from_trace(trace)
        tables.append(bqr.compare_posteriors(fits, "long"))
        print(tables[-1].xs("f", level="quantity")[["shift", "sd_ratio"]].round(3), flush=True)
    table = pd.concat(map(pd.DataFrame, tables))
    return table.xs("f", level="quantity").drop("long", level="method")


def both_stages(name: str, folder: str | None, _: int) -> pd.DataFrame:
    """Compare the default fit of the calibrated model with NUTS."""
    if name in SIMULATED:
        model = bqr.Model(SIMULATED[name], simulated(), QUANTILES)
    else:
        model = bqr.Model(FORMULAS[name], bqr.datasets.load(name, folder=folder), QUANTILES)
    fits = {"long": model.fit("nuts", random_seed=1, progressbar=False), name: model.fit()}
    table = pd.DataFrame(bqr.compare_posteriors(fits, "long"))
    return table.xs("f", level="quantity").drop("long", level="method")


def simulated() -> pd.DataFrame:
    """Return a line with a third of its rows censored, and 60 groups with their own spreads."""
    rng, group = np.random.default_rng(0), np.arange(360) % 60
    x, noise, stop = rng.uniform(size=360), rng.normal(size=360), rng.normal(1.7, 1, 360)
    heights, spreads = rng.normal(size=60), np.exp(0.5 * rng.normal(size=60))
    time, y = 2 * x + (0.5 + 0.5 * x) * noise, 2 * x + heights[group] + spreads[group] * noise
    columns = {"x": x, "group": group, "y": y}
    return pd.DataFrame(columns | {"time": np.minimum(time, stop), "event": time < stop})


def ranges(table: pd.DataFrame) -> list[dict[str, str]]:
    """Give each figure's range over data sets and quantiles."""
    columns = {
        "shift": ("shift", 3),
        "shift_mcse": ("its Monte Carlo error", 3),
        "sd_ratio": ("sd ratio", 2),
        "k_hat": ("k̂", 2),
        "seconds": ("seconds", 1),
    }
    rows = []
    for engine, cases in table.groupby("method", sort=False):
        rows.append({"method": str(engine)})
        for column, (title, digits) in columns.items():
            low, high = cases[column].min(), cases[column].max()
            rows[-1][title] = "" if np.isnan(low) else f"{low:.{digits}f} to {high:.{digits}f}"
    return rows


def show(rows: list[dict[str, str]]) -> None:
    """Print a Markdown table."""
    for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("|", " | ".join(cells), "|")
    print(flush=True)


def cold(job: Callable[..., Any], *arguments: Any) -> Any:
    """Run a job with empty caches. PyTensor and Numba read these variables when first imported."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={folder}", NUMBA_CACHE_DIR=folder)
        return job(*arguments)


def main() -> None:
    """Run the studies that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--study",
        choices=["defaults", "accuracy", "pymc", "stages"],
        help="the first two, if left out",
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--data", nargs="+", choices=FORMULAS | SIMULATED)
    parser.add_argument("--folder", help="a folder that holds lidar.dat")
    parser.add_argument("--draws", type=int, default=3000, help="in each chain of the long run")
    parser.add_argument("--workers", type=int, default=2, help="jobs to run side by side")
    args = parser.parse_args()
    known = FORMULAS | SIMULATED if args.study == "stages" else FORMULAS
    args.data = args.data or list(known)
    if not set(args.data) <= set(known):
        parser.error("The simulated data are only for --study stages.")
    if study := {"pymc": in_pymc, "stages": both_stages}.get(args.study):
        show(ranges(pd.concat([study(name, args.folder, args.draws) for name in args.data])))
        return
    timed = [] if args.study == "accuracy" else args.engines or ["gibbs", "nuts"]
    names = [] if args.study == "defaults" else args.data
    compared = args.engines or [engine for engine in ENGINES if engine != "gibbs"]
    with ProcessPoolExecutor(args.workers, max_tasks_per_child=1) as pool:
        times = [pool.submit(cold, defaults, e, c) for e in timed for c in (False, True)]
        tables = [pool.submit(cold, accuracy, n, args.folder, compared, args.draws) for n in names]
        if times:
            show([job.result() for job in times])
        if tables:
            show(ranges(pd.concat([job.result() for job in tables])))


if __name__ == "__main__":
    main()
