"""Day-ahead forecasts of UK electricity demand, beside a regression with autoregressive errors.

    python benchmarks/forecasts.py

For each of three years, both models are fitted to the days before its July, on the same inputs.
Each day of the next year is then forecast from the days before it. statsmodels gets splines and
harmonics where bqr has GPs, and is shown at several orders. A lower interval score is better.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import patsy
from scipy.special import ndtri
from statsmodels.tsa.arima.model import ARIMA

import bqr

SHARED = "weekday + holiday + christmas"
FORMULA = f"demand ~ {SHARED} + date + gp(temp) + gp(year_pos, period=1)"
PEER_FORMULA = f"{SHARED} + years + cr(temp, df=5, constraints='center') + " + " + ".join(
    f"np.{wave}({2 * k} * np.pi * year_pos)" for k in range(1, 5) for wave in ("sin", "cos")
)
PROBABILITIES, ORDERS, RECENT_DAYS = (0.8, 0.95), (1, 2, 7, 14), 60
YEARS = 2013, 2014, 2015
Intervals = dict[float, np.ndarray]


def by_bqr(load: pd.DataFrame, first: int) -> Intervals:
    """Condition each day on the recent ones."""
    fit = bqr.Model(FORMULA, load[:first], [0.1, 0.5, 0.9], serial="date").fit(random_seed=0)

    def ends(day: int, probability: float) -> np.ndarray:
        levels, given = (
            (0.5 - probability / 2, 0.5 + probability / 2),
            load[day - RECENT_DAYS : day],
        )
        interval = fit.prediction_interval(load[day : day + 1], *levels, given=given)
        return interval[["lower", "upper"]].to_numpy()[0]

    return {p: np.array([ends(day, p) for day in range(first, len(load))]).T for p in PROBABILITIES}


def by_statsmodels(load: pd.DataFrame, first: int, order: int) -> Intervals:
    """Filter the last year with the parameters of the earlier ones."""
    design = patsy.dmatrix(PEER_FORMULA, load[:first]).design_info
    x, y = (
        np.asarray(patsy.build_design_matrices([design], load)[0])[:, 1:],
        load["demand"].to_numpy(),
    )
    fit = ARIMA(y[:first], x[:first], order=(order, 0, 0)).fit(method="yule_walker", gls=True)
    ahead = fit.apply(y, x).get_prediction(first)
    sides = np.array([[-1], [1]]) * ahead.se_mean
    return {p: ahead.predicted_mean + ndtri(0.5 + p / 2) * sides for p in PROBABILITIES}


def scores(name: str, intervals: Intervals, y: np.ndarray) -> Iterator[dict[str, object]]:
    """Yield a row for each probability."""
    for p, (low, high) in intervals.items():
        misses = np.maximum(low - y, 0) + np.maximum(y - high, 0)
        yield {
            "model": name,
            "probability": p,
            "coverage": np.mean(misses == 0),
            "binomial se": (p * (1 - p) / len(y)) ** 0.5,
            "width (MW)": np.mean(high - low),
            "interval score": np.mean(high - low + 2 / (1 - p) * misses),
        }


def main() -> None:
    """Print the table."""
    load = bqr.datasets.load("ukload")
    load = load.assign(
        christmas=~load["date"].dt.strftime("%m-%d").between("01-03", "12-22"),
        years=(load["date"] - load["date"].min()) / pd.Timedelta(days=365.25),
    )
    rows = []
    for year in YEARS:
        days = load[load["date"] < f"{year + 1}-07-01"]
        first = int((days["date"] < f"{year}-07-01").sum())
        found = {"bqr": by_bqr(days, first)}
        found |= {f"statsmodels AR({p})": by_statsmodels(days, first, p) for p in ORDERS}
        y = days["demand"].to_numpy()[first:]
        rows += [{"year": year} | row for name in found for row in scores(name, found[name], y)]
    table = pd.DataFrame(rows).sort_values(["year", "probability"], kind="stable")
    print(table.round(3).to_string(index=False))


if __name__ == "__main__":
    main()
