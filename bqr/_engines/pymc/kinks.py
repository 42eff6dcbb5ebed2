"""Rounds the loss in the gradient alone, which lets NUTS take steps about twice as long.

Leapfrog steps gain or lose energy at every kink that they cross. With sign(r) replaced by
tanh(r/h), they follow a loss that is too high by ½h·log(1 + exp(−2|r|/h)), and that error does not
build up. Draws are weighed by the exact density, so they stay exact.
"""

import numpy as np
import pytensor.tensor as pt

from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.density import Graph
from bqr._maths.gaussian import Gaussian


def rounded(
    graph: Graph, problem: Problem, guide: Estimate, tolerance: float, rng: np.random.Generator
) -> Graph:
    """Return one quantile's graph, with a nudge to its gradient.

    Each h is the largest share of the curve's sd at which the error's sd under the guide is within
    `tolerance`.
    """
    q, model = guide.weights, graph.model
    assert isinstance(q, Gaussian) and not isinstance(guide.sigma, np.ndarray)
    rates = problem.exact_counts() / problem.row_scale
    k, sd = rates * np.exp(-guide.sigma.mean_log), np.sqrt(problem.features.variance(q)) + 1e-100
    draws, y = q.draw(rng, (100,)), problem.target()
    for share in 0.5 * 0.85 ** np.arange(30):
        h = share * sd
        gaps = (np.abs(y - problem.features.dot(u)) / h for u in draws)
        if np.std([0.5 * (k * h) @ np.log1p(np.exp(-2 * gap)) for gap in gaps]) < tolerance:
            break
    r = model["y_data"] - model["f"]
    turn = pt.tanh(r / graph.arrays.constant("width", h)) - pt.sign(r)
    slope = turn * graph.arrays.constant("half", problem.exact_counts() / 2) / model["sigma"]
    return graph._replace(nudge=(slope, model["f"]))
