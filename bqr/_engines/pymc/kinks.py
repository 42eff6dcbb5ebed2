from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.graph import Graph
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian

_FINE = 2.0**100


def round_kinks(
    graph: Graph,
    problems: list[Problem],
    guides: list[Estimate],
    tolerance: float,
    rng: np.random.Generator,
) -> None:
    """Add a potential whose value is zero, and whose gradient rounds the loss."""
    each, model = graph.arrays.each, graph.model
    widths = [_widths(*pair, tolerance, rng) for pair in zip(problems, guides, strict=True)]
    residual = each([problem.y for problem in problems]) - model["f"]
    held, halves = _held(residual), each([problem.exact_counts() / 2 for problem in problems])
    if isinstance(problems[0].sigma, Known):
        scale = each([p.sigma.value * p.row_scale for p in problems])  # type: ignore[union-attr]
    else:
        scale = _held(model["sigma"])[:, None]
    slope = (pt.sign(held) - pt.tanh(held / each(widths))) * halves / scale
    with model:
        pm.Potential("rounding", slope * (residual - held))


def _held(x: Any) -> Any:
    """Return x with no gradient. PyMC rewrites PyTensor's own marks for that away."""
    return pt.floor(x * _FINE) / _FINE


def _widths(
    problem: Problem, guide: Estimate, tolerance: float, rng: np.random.Generator
) -> np.ndarray:
    """Return h: the largest share of the curve's sd at which the error's sd is tolerated."""
    q = guide.weights
    assert isinstance(q, Gaussian) and not isinstance(guide.sigma, np.ndarray)
    rates = problem.exact_counts() / problem.row_scale
    k, sd = rates * np.exp(-guide.sigma.mean_log), np.sqrt(problem.features.variance(q)) + 1e-100
    draws, y = q.draw(rng, (100,)), problem.target()
    for share in 0.5 * 0.85 ** np.arange(30):
        h = share * sd
        gaps = (np.abs(y - problem.features.dot(u)) / h for u in draws)
        if np.std([0.5 * (k * h) @ np.log1p(np.exp(-2 * gap)) for gap in gaps]) < tolerance:
            break
    return h
