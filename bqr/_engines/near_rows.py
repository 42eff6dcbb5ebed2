"""Work only on the rows near the curve."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bqr._engines.problem import Estimate, Problem, Start
from bqr._maths.features import Features


class Rows(NamedTuple):
    """Rows."""

    features: Features
    y: np.ndarray
    rates: np.ndarray
    total: float
    constant: float
    far_loss: float
    far_pull: np.ndarray


def solve_near(problem: Problem, solve: Callable[[Rows, Start], Estimate]) -> Estimate:
    """Solve."""
    rows = Rows(
        problem.features,
        problem.target(),
        problem.rates(),
        problem.counts.sum(),
        problem.log_likelihood_constant(),
        0.0,
        np.zeros(len(problem.prior_mean)),
    )
    return solve(rows, problem.start)
