"""What each step outside the ELBO gains: a problem that needs it, fitted with it and without.

Run ``python benchmarks/steps.py``. It prints the table of docs/model.md.
"""

import argparse
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import stats

import bqr
from bqr._stages import first, levels, second, selection


class Step(NamedTuple):
    """`off` replaces an attribute so as to leave the step out."""

    name: str
    off: tuple[Any, str, Any]
    rows: int
    curve: Callable[[np.ndarray], np.ndarray] = lambda x: np.sin(5 * x)
    taus: tuple[float, ...] = (0.1, 0.5, 0.9)
    formula: str = "y ~ gp(x)"
    copies: int = 1


def no_uncertainty(prior: Any, theta: Any, fitted: Any) -> np.ndarray:
    """Add nothing to the posterior's root."""
    return np.empty((len(fitted.posterior.mean), 0))


def peak(x: np.ndarray) -> np.ndarray:
    """Return a curve whose peak the rows can only just show."""
    return np.sin(3 * x) + 0.6 * np.exp(-(((x - 0.5) / 0.02) ** 2))


def one_row(curvature: Any, rows: float, in_tail: float, prior: Any = second._line_prior) -> Any:
    """Let stage 1 count for one row, however thin the tail."""
    return prior(curvature, rows, np.inf)


LINES = "y ~ x + " + " + ".join(f"z{j}" for j in range(12))
STEPS = [
    Step("uncertainty of θ", (first, "hyperparameter_root", no_uncertainty), 40),
    Step("Student's t", (first, "student_factor", lambda _: 1.0), 10, np.positive),
    Step("averaging designs", (selection, "AVERAGING_MARGIN", 0.0), 400, peak),
    Step("copies of rows", (first, "effect_of_copies", lambda _: 1.0), 40, copies=5),
    Step("leverage", (levels, "without_leverage", lambda ends, *_: ends), 40),
    Step("thin tails, curves", (second, "_POWER", 0.0), 100, taus=(0.01, 0.99)),
    Step("thin tails, lines", (second, "_line_prior", one_row), 150, np.positive, (0.98,), LINES),
]


def misses(step: Step, seed: int) -> tuple[float, float]:
    """Return the coverage and the interval score of the 95% bands, at the training rows."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(step.rows, 12))).add_prefix("z")
    x = data["x"] = rng.uniform(size=step.rows)
    data["y"] = step.curve(x) + 0.3 * rng.normal(size=step.rows)
    weights = np.full(step.rows, step.copies)
    found = bqr.Model(step.formula, data, step.taus, weights=weights).fit().predict()
    truth = np.tile(step.curve(x), len(step.taus)) + 0.3 * stats.norm.ppf(found["tau"])
    miss = np.maximum(found["lower"] - truth, 0) + np.maximum(truth - found["upper"], 0)
    return np.mean(miss == 0), np.mean(found["upper"] - found["lower"] + 40 * miss)


def main() -> None:
    """Print a row for each step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=40)
    parser.add_argument("--steps", nargs="*", default=[step.name for step in STEPS])
    options = parser.parse_args()
    seeds = range(options.replicates)
    warnings.simplefilter("ignore")
    print("| step | rows | coverage with | without | interval score, with ÷ without |")
    for step in (step for step in STEPS if step.name in options.steps):
        found = []
        for context in (nullcontext(), patch.object(*step.off)):
            with context:
                found.append(np.mean([misses(step, seed) for seed in seeds], axis=0))
        (covered, score), (bare, bare_score) = found
        cells = step.name, step.rows, f"{covered:.2f}", f"{bare:.2f}", f"{score / bare_score:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
