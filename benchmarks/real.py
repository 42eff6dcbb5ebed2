"""Five-fold pinball loss on nine public data sets, beside four peers.

    BQR_DATA=FOLDER python benchmarks/real.py [CASE ...]

Four of the data sets may not be bundled. docs/calibration.md says what FOLDER must hold.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import peers
import scoring

import bqr

TAUS = np.array([0.05, 0.5, 0.9])
FOLDS = 5


@dataclass(frozen=True)
class Dataset:
    """A table with its formula for bqr and for `qgam`. Rows that share a `group` stay in a fold."""

    name: str
    formula: str
    qgam: str
    group: str | None = None

    def read(self) -> pd.DataFrame:
        """Load the table from bqr, or else from the folder in BQR_DATA."""
        if self.name in bqr.datasets.names():
            return bqr.datasets.load(self.name)
        path = Path(os.environ.get("BQR_DATA", ""), f"{self.name}.csv")
        if not path.is_file():
            raise SystemExit(f"Put {path.name} in a folder, and name that folder in BQR_DATA.")
        return pd.read_csv(path)

    @property
    def response(self) -> str:
        """The column of y."""
        return self.formula.split("~")[0].strip()


_MIX = (
    "cement blast_furnace_slag fly_ash water superplasticizer coarse_aggregate fine_aggregate age"
)
_LOAD = (
    "demand ~ weekday + holiday + {0}(demand_lag) + {0}(temp) + {0}(temp_smooth) + {0}(year_pos)"
)
DATASETS = [
    Dataset("lidar", "logratio ~ gp(range)", "logratio ~ s(range)"),
    Dataset("mcycle", "accel ~ gp(times)", "accel ~ s(times, k=20)"),
    Dataset("engel", "foodexp ~ gp(income)", "foodexp ~ s(income)"),
    Dataset("geyser", "duration ~ gp(waiting)", "duration ~ s(waiting)"),
    Dataset("ftcollinssnow", "Late ~ gp(Early)", "Late ~ s(Early)"),
    Dataset("caution", "y ~ gp(x1, x2)", "y ~ s(x1, x2)"),
    Dataset(
        "bone",
        "spnbmd ~ gender + gp(age, by=gender)",
        "spnbmd ~ gender + s(age, by=gender)",
        group="idnum",
    ),
    Dataset(
        "concrete",
        f"compressive_strength ~ gp({', '.join(_MIX.split())})",
        "compressive_strength ~ " + " + ".join(f"s({name})" for name in _MIX.split()),
    ),
    Dataset("ukload", _LOAD.format("gp"), _LOAD.format("s")),
]


def predict(method: str, dataset: Dataset, train: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    """Return quantiles of shape (τ, rows). Every method has the same inputs."""
    if method == "bqr":
        fit = bqr.Model(dataset.formula, train, TAUS).fit(random_seed=0, progressbar=False)
        return fit.predict(new)["mean"].to_numpy().reshape(len(TAUS), -1)
    if method == "qgam":
        return peers.in_r("qgam", dataset.qgam, train, new, TAUS).curves[0]
    inputs = [name for name in new if name in re.findall(r"\w+", dataset.formula)]
    y = train[dataset.response].to_numpy(dtype=float)
    return peers.PYTHON[method](train[inputs], y, new[inputs], TAUS)


def score(method: str, dataset: Dataset, data: pd.DataFrame) -> pd.DataFrame:
    """Return the held-out loss at each τ, and the share of rows below the curve."""
    unit = pd.factorize(data[dataset.group])[0] if dataset.group else np.arange(len(data))
    fold, parts = np.random.default_rng(0).permutation(unit.max() + 1)[unit] % FOLDS, []
    for k in range(FOLDS):
        train, test = data[fold != k], data[fold == k]
        curves = predict(method, dataset, train, test.drop(columns=dataset.response))
        parts.append(test[dataset.response].to_numpy() - curves)
    residuals = np.hstack(parts)
    cells = {"pinball": scoring.pinball(residuals, TAUS), "below": (residuals < 0).mean(axis=1)}
    return pd.DataFrame({"case": dataset.name, "tau": TAUS} | cells).set_index(["case", "tau"])


def main() -> None:
    """Print every cell, and the summary."""
    options = scoring.parser(__doc__, ["qgam", "lightgbm", "forest", "gpboost"]).parse_args()
    tables = {case: case.read() for case in scoring.chosen(DATASETS, options.names)}
    scores = pd.concat(score(options.method, case, data) for case, data in tables.items())
    ratios = scoring.frozen("real", scores.index).rdiv(scores["pinball"], axis=0).add_prefix("÷ ")
    by_case = ratios.groupby("case").agg(scoring.geometric_mean)
    summary = by_case.agg(scoring.geometric_mean)
    summary["worst ÷ best peer"] = by_case.max(axis=None)
    table = pd.DataFrame({f"{len(tables)} data sets": summary}).T.rename_axis("data")
    scoring.show(ratios.join(scores["below"]), table)


if __name__ == "__main__":
    main()
