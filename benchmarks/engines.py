"""Every engine against a long Gibbs run, and the samplers' defaults with free hyperparameters.

    python benchmarks/engines.py accuracy [--lidar FILE] [--data mcycle] [--engines NAME ...]
    python benchmarks/engines.py defaults [--engines gibbs nuts]

PyTensor caches what it compiles. To time a first run, point PYTENSOR_FLAGS=base_compiledir=... at
an empty folder.
"""

import argparse
import time

import numpy as np
import pandas as pd

import bqr

QUANTILES = [0.1, 0.5, 0.9]
FORMULAS = {"mcycle": "accel ~ gp(times)", "lidar": "logratio ~ gp(range)"}
ENGINES = {
    "collapsed_vb": {"method": "collapsed_vb"},
    "vb": {"method": "vb"},
    "nuts": {"method": "nuts"},
    "nuts-latent": {"method": "nuts", "latent": True},
    "advi": {"method": "advi"},
    "advi-full": {"method": "advi", "full_rank": True},
    "advi-latent": {"method": "advi", "latent": True},
    "gibbs": {"method": "gibbs"},
}


def accuracy(tables: dict[str, pd.DataFrame], engines: list[str], draws: int) -> pd.DataFrame:
    """Give the range over data sets and quantiles of each figure, with hyperparameters held."""
    results = []
    for name, data in tables.items():
        model = bqr.Model(FORMULAS[name], data, QUANTILES, calibrate=False)
        common = {"hyperparameters": "hold", "progressbar": False}
        fits = {e: model.fit(**ENGINES[e], **common, random_seed=1) for e in engines}
        fits["long"] = model.fit("gibbs", draws=draws, **common, random_seed=2)
        table = bqr.compare_posteriors(fits, "long").xs("f", level="quantity")
        results.append(table.loc[engines])
        print(name, results[-1].round(3).to_string(), sep="\n", flush=True)
    figures = pd.concat(results)[["shift", "shift_mcse", "sd_ratio", "k_hat"]]
    return figures.groupby("method", sort=False).agg(["min", "max"])


def defaults(data: pd.DataFrame, engines: list[str]) -> pd.DataFrame:
    """Time three quantiles of the motorcycle data, imports and compilation included."""
    rows = {}
    for engine in engines:
        for calibrate in (False, True):
            wall, cpu = time.perf_counter(), time.process_time()
            model = bqr.Model(FORMULAS["mcycle"], data, QUANTILES, calibrate=calibrate)
            fit = model.fit(**ENGINES[engine], random_seed=1, progressbar=False)
            row = {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
            rows[engine, "calibrated" if calibrate else "paper"] = row | mixing(fit)
    return pd.DataFrame.from_dict(rows, orient="index")


def mixing(fit: bqr.Fit) -> dict[str, float]:
    """Let ArviZ judge the curves, and count the divergences at the worst quantile."""
    import arviz as az

    stats = fit.idata["sample_stats"]
    diverging = stats["diverging"].mean(["chain", "draw"]).max() if "diverging" in stats else np.nan
    return {
        "r_hat": float(az.rhat(fit.idata, var_names=["f"])["f"].max()),
        "ess_bulk": float(az.ess(fit.idata, var_names=["f"])["f"].min()),
        "diverging": float(diverging),
        "converged": fit.converged,
    }


def main() -> None:
    """Run the study that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["accuracy", "defaults"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES)
    parser.add_argument("--data", nargs="+", choices=FORMULAS, default=list(FORMULAS))
    parser.add_argument("--lidar", help="a copy of lidar.dat, if it is not to be downloaded")
    parser.add_argument("--draws", type=int, default=5000, help="in each chain of the long run")
    args = parser.parse_args()
    if args.study == "defaults":
        table = defaults(bqr.datasets.load("mcycle"), args.engines or ["gibbs", "nuts"])
    else:
        local = {"lidar": args.lidar}
        tables = {
            name: bqr.read_table(local[name]) if local.get(name) else bqr.datasets.load(name)
            for name in args.data
        }
        table = accuracy(tables, args.engines or list(ENGINES), args.draws)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
