"""Coverage and error on awkward data with known quantiles, beside the best peer for each kind.

    python benchmarks/field.py [KIND_OR_CASE ...]

The kinds are wrong, sharp, cluster, serial, censored, tail, monotone, zeros, count and bounded.
scenarios.py defines the cases.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import peers
import scoring
from scenarios import SCENARIOS, Scenario

import bqr

_SPLINE, _SMOOTH = "y ~ splines::ns(x, 4)", "y ~ s(x)"
PEERS = {
    "wrong": ("quantreg", "y ~ x"),
    "sharp": ("qgam_one_scale", "y ~ s(x, k=40, bs='ad')"),
    "income": ("qgam", "y ~ s(log(x))"),
    "cluster": ("quantreg_clusters", _SPLINE),
    "serial": ("quantreg_blocks", _SPLINE),
    "survival": ("survreg", "Surv(log(time), event == 'True') ~ x"),
    "assay": ("survreg", "Surv(value, status == 'none', type='left') ~ x"),
    "bracketed": ("survreg", "Surv(low, high, type='interval2') ~ x"),
    "tail": ("qgam", _SMOOTH),
    "monotone": ("qgam", _SMOOTH),
    "zeros": ("hurdle", _SMOOTH),
    "count": ("negative_binomial", _SMOOTH),
    "bounded": ("bounded", _SMOOTH),
}
"""For a case, or else for its kind: the function in peers.R, and its formula."""


def _bqr(scenario: Scenario, train: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    options = dict(scenario.options)
    if scenario.kind == "wrong":
        options["bounds"] = (-np.inf, np.inf)  # The truth is the best line, which may be negative.
    model = bqr.Model(scenario.formula, train, list(scenario.taus), **options)
    fit = model.fit(random_seed=0, progressbar=False)
    pointwise = fit.predict(new)[["mean", "lower", "upper"]]
    whole = fit.predict(new, simultaneous=True)[["lower", "upper"]]
    return np.hstack([pointwise, whole]).T.reshape(5, len(scenario.taus), -1)


def _peer(scenario: Scenario, train: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    peer, formula = PEERS.get(scenario.name) or PEERS[scenario.kind]
    return peers.in_r(peer, formula, train, new, scenario.taus).curves


def score(predictor: Callable, scenario: Scenario, replicates: int) -> pd.DataFrame:
    """Return a row of scores for each τ."""
    grid = scenario.grid()
    truth = np.array([scenario.truth(tau, grid["x"].to_numpy()) for tau in scenario.taus])
    fits = np.array([predictor(scenario, scenario.sample(r), grid) for r in range(replicates)])
    index = {"kind": scenario.kind, "case": scenario.name, "tau": scenario.taus}
    return pd.DataFrame(index | scoring.band_scores(fits, truth)).set_index(list(index))


def main() -> None:
    """Print every cell, and a summary for each kind."""
    parser = scoring.parser(__doc__, ["peer"])
    parser.add_argument("--replicates", type=int, default=100)
    options = parser.parse_args()
    predictor = _bqr if options.method == "bqr" else _peer
    scenarios = scoring.chosen(SCENARIOS, options.names)
    scores = pd.concat(score(predictor, case, options.replicates) for case in scenarios)
    cells = scoring.beside_peer(scores, "field")
    summary = cells.groupby("kind", sort=False).apply(scoring.band_summary)
    scoring.show(cells, summary, options.replicates)


if __name__ == "__main__":
    main()
