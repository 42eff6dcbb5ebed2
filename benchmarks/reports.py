"""Measure the reports: bands on derivatives, `equal_slopes`, and intervals for new groups.

python benchmarks/reports.py [--replicates N]
"""

import argparse

import numpy as np
from scipy import stats

import bqr

TAUS = np.array([0.1, 0.5, 0.9])


def derivative_coverage(replicates: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pointwise and the simultaneous coverage at each τ, for 400 rows of a wave."""
    grid, pointwise, whole = {"x": np.linspace(0.03, 0.97, 40)}, [], []
    true = (6 * np.cos(6 * grid["x"]) + 0.3 * stats.norm.ppf(TAUS)[:, None]).ravel()
    for replicate in range(replicates):
        rng = np.random.default_rng([8, replicate])
        x = rng.uniform(size=400)
        y = np.sin(6 * x) + (0.2 + 0.3 * x) * rng.normal(size=400)
        fit = bqr.Model("y ~ gp(x)", {"x": x, "y": y}, TAUS).fit(random_seed=0)
        for results, simultaneous, summary in ((pointwise, False, np.mean), (whole, True, np.all)):
            band = fit.derivative(grid, simultaneous=simultaneous)
            held = (band["lower"] < true) & (true < band["upper"])
            results.append(summary(held.to_numpy().reshape(len(TAUS), -1), axis=1))
    return np.mean(pointwise, axis=0), np.mean(whole, axis=0)


def rejection_rate(growth: float, replicates: int) -> float:
    """Test the quartiles of 500 rows at the 5% level. The noise grows by `growth` across x."""
    p_values = []
    for replicate in range(replicates):
        rng = np.random.default_rng([7, replicate])
        x = rng.uniform(size=500)
        y = x + (1 + (growth - 1) * x) * rng.normal(size=500)
        fit = bqr.Model("y ~ x", {"x": x, "y": y}, [0.25, 0.5, 0.75]).fit()
        p_values.append(fit.equal_slopes().loc["all", "p_value"])
    return np.mean(np.array(p_values) < 0.05)


def left_out_chicks(groups: str, most: int) -> float:
    """Return the share of each left-out chick's weights that its 80% intervals hold."""
    chicks, held = bqr.datasets.load("chicks"), []
    for _, own in list(chicks.groupby("chick"))[:most]:
        fit = bqr.Model(f"weight ~ gp(time) + {groups}", chicks.drop(own.index), [0.1, 0.9]).fit()
        interval = fit.prediction_interval(own)
        held.extend(own["weight"].between(interval["lower"], interval["upper"]))
    return np.mean(held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    count = parser.parse_args().replicates
    print("derivative, pointwise and simultaneous:", *derivative_coverage(count))
    for growth in (1, 2):
        print(f"equal_slopes rejects, noise × {growth}:", rejection_rate(growth, count))
    for groups in ("(1 | chick)", "(time | chick)"):
        print(f"left-out chicks, {groups}: {left_out_chicks(groups, count):.2f}")
