"""Coverage and error on smooth curves with known quantiles, beside qgam.

python benchmarks/simulation.py [CASE ...]
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from zlib import crc32

import numpy as np
import pandas as pd
import peers
import scoring
from scipy import stats

import bqr

TAUS = [0.05, 0.5, 0.9]
SIZES = (200, 1000)
Z = stats.norm.ppf


@dataclass(frozen=True)
class Problem:
    """Inputs that are uniform on the unit cube. `quantile(tau, x1, x2, ...)` is the truth."""

    name: str
    quantile: Callable[..., np.ndarray]
    dims: int = 1

    def formula(self, smooth: str) -> str:
        """Write a sum of one `smooth` of each input."""
        return "y ~ " + " + ".join(f"{smooth}(x{j + 1})" for j in range(self.dims))

    def sample(self, n: int, replicate: int) -> pd.DataFrame:
        """Draw a table. The frozen results are of these very rows."""
        rng = np.random.default_rng([crc32(self.name.encode()), n, replicate])
        x = rng.uniform(size=(n, self.dims))
        return self._frame(x).assign(y=self.quantile(rng.uniform(size=n), *x.T))

    def grid(self) -> pd.DataFrame:
        """Return the rows at which curves are scored."""
        return self._frame(
            0.02 + 0.96 * stats.qmc.Halton(self.dims, scramble=False).random(101)[1:]
        )

    def _frame(self, x: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(self.dims)])


def _skew(tau: np.ndarray, x: np.ndarray) -> np.ndarray:
    noise = (0.3 + 0.15 * np.sin(4 * x)) * (stats.gamma.ppf(tau, 2) - 2) / np.sqrt(2)
    return 2 * np.exp(-30 * (x - 0.4) ** 2) + x + noise


def _shifting_skew(tau: np.ndarray, x: np.ndarray) -> np.ndarray:
    g = np.where(x == 0.5, 1e-9, 2 * x - 1)
    return np.cos(5 * x) + 0.4 * np.expm1(g * Z(tau)) / g


PROBLEMS = [
    Problem("wave", lambda t, x: np.sin(2 * np.pi * x) + 0.3 * Z(t)),
    Problem("fan", lambda t, x: np.sin(2 * np.pi * x) + (0.1 + 0.9 * x) * Z(t)),
    Problem("skew", _skew),
    Problem(
        "heavy", lambda t, x: 2 * np.sinc(6 * x - 3) + 0.1 * np.exp(1.5 * x) * stats.t.ppf(t, 3)
    ),
    Problem("shifting_skew", _shifting_skew),
    Problem(
        "additive",
        lambda t, a, b, c: np.sin(5 * a) + 4 * (b - 0.5) ** 2 + (0.2 + 0.5 * b) * Z(t),
        dims=3,
    ),
]


def _bqr(problem: Problem, train: pd.DataFrame, new: pd.DataFrame, calibrate: bool) -> np.ndarray:
    model = bqr.Model(problem.formula("gp"), train, TAUS, calibrate=calibrate)
    table = model.fit(random_seed=0, progressbar=False).predict(new)
    return table[["mean", "lower", "upper"]].to_numpy().T.reshape(3, len(TAUS), -1)


def _qgam(problem: Problem, train: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    return peers.in_r("qgam", problem.formula("s"), train, new, TAUS).curves


def score(predictor: Callable, problem: Problem, n: int, replicates: int) -> pd.DataFrame:
    """Return a row of scores for each τ."""
    grid = problem.grid()
    truth = np.array([problem.quantile(tau, *grid.to_numpy().T) for tau in TAUS])
    fits = np.array([predictor(problem, problem.sample(n, r), grid) for r in range(replicates)])
    cells = {"case": problem.name, "n": n, "tau": TAUS} | scoring.band_scores(fits, truth)
    return pd.DataFrame(cells).set_index(["case", "n", "tau"])


def main() -> None:
    """Print every cell, and the summary."""
    parser = scoring.parser(__doc__, ["qgam"])
    parser.add_argument("--replicates", type=int, default=48)
    parser.add_argument("--paper", action="store_true", help="fit with calibrate=False")
    options = parser.parse_args()
    predictor = _qgam if options.method == "qgam" else partial(_bqr, calibrate=not options.paper)
    problems = scoring.chosen(PROBLEMS, options.names)
    scores = pd.concat(score(predictor, p, n, options.replicates) for p in problems for n in SIZES)
    cells = scoring.beside_peer(scores, "simulation")
    summary = pd.DataFrame({"smooth curves": scoring.band_summary(cells)}).T.rename_axis("data")
    scoring.show(cells, summary, options.replicates)


if __name__ == "__main__":
    main()
