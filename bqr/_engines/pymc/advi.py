"""ADVI, by PyMC, on the graph of the quantile model.

Adam runs in stages, each twice as long as the last and at a lower rate, and a stage's answer is the
mean of its iterates. Every stage could travel several sds, so when two in a row agree, the fit has
converged and has not merely stalled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import floatX

from bqr._engines.problem import Estimate, Problems
from bqr._engines.pymc import quantiles
from bqr._engines.pymc.graph import IN_PYTHON, Evaluator, in_passing, unravel
from bqr._engines.pymc.traces import unknowns
from bqr._maths.linalg import row_norms

MOST_FULL_RANK = 1000
_FIRST_STAGE = 1000
_FIRST_RATE = 0.02
_WORTH_A_COMPILE = 1000
"""Fewer steps than this are quicker in Python."""


class Normal(NamedTuple):
    """The approximation. `root` is lower triangular, or a vector of sds for the mean field."""

    mean: np.ndarray
    root: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        """The marginal sds."""
        return self.root if self.root.ndim == 1 else np.sqrt(row_norms(self.root))

    def distance(self, other: "Normal") -> float:
        """Return the RMS change of the means, in sds, and of the log sds.

        A tenth of the largest change counts too, so that many settled parts cannot hide one.
        """
        changes = np.concatenate([(self.mean - other.mean) / self.sd, np.log(self.sd / other.sd)])
        return float(np.maximum(np.sqrt(np.mean(changes**2)), np.abs(changes).max() / 10))

    def at(self, normals: np.ndarray) -> np.ndarray:
        """Turn standard normals into draws."""
        return self.mean + (normals * self.root if self.root.ndim == 1 else normals @ self.root.T)


class Optimiser:
    """PyMC's ADVI, compiled once and run for one quantile after another."""

    def __init__(self, model: pm.Model, full_rank: bool, seed: int, mode: Any) -> None:
        self.full_rank = full_rank
        kind = pm.FullRankADVI if full_rank else pm.ADVI
        self.inference = kind(model=model, random_seed=seed)
        self.parameters = self.inference.approx.params
        self.start = [parameter.get_value() for parameter in self.parameters]
        self.rate, self.sums = pytensor.shared(floatX(0.0)), list(map(np.zeros_like, self.start))
        self.inference.fit(
            1,
            obj_optimizer=pm.adam(learning_rate=self.rate),
            callbacks=[self._add],
            progressbar=False,
            compile_kwargs={"mode": mode},
        )

    def move_to(self, values: list[np.ndarray]) -> None:
        """Set the approximation's parameters."""
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.set_value(value)

    def stage(self, steps: int, rate: float) -> tuple[Normal, np.ndarray]:
        """Return the mean of the iterates, and the noisy bound at each step."""
        self.rate.set_value(floatX(rate))
        self.sums, before = list(map(np.zeros_like, self.start)), len(self.inference.hist)
        self.inference.refine(steps, progressbar=False)
        if len(self.inference.hist) < before + steps:
            # PyMC swallows an interrupt, and returns early.
            raise KeyboardInterrupt
        self.move_to([total / steps for total in self.sums])
        q = self.inference.approx
        root = np.linalg.cholesky(q.cov.eval()) if self.full_rank else q.std.eval()
        return Normal(q.mean.eval(), root), -self.inference.hist[before:]

    def _add(self, *_: Any) -> None:
        for total, parameter in zip(self.sums, self.parameters, strict=True):
            total += parameter.get_value(borrow=True)


def fit(
    problems: Problems,
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = 4000,
    latent: bool = False,
    full_rank: bool = False,
    max_iterations: int = 63_000,
    tolerance: float = 0.05,
    learning_rate: float | None = None,
) -> list[Estimate]:
    """Fit until two stages differ by less than `tolerance`, in sds, then make `draws` draws."""
    if learning_rate is not None and not (isinstance(learning_rate, float) and learning_rate > 0):
        raise ValueError(f"learning_rate must be a positive number; got {learning_rate!r}.")
    tick("preparing", steps=0)
    graph = quantiles.in_turn(problems.whole, guides, latent, mean_field=True)
    if full_rank and graph.size > MOST_FULL_RANK:
        raise ValueError(
            f"Full-rank ADVI would have {graph.size:,} unknowns, and the limit is "
            f"{MOST_FULL_RANK:,}. Leave out full_rank= or latent=."
        )
    # On a first fit Numba is much quicker than the C compiler, which is PyMC 5's default.
    mode = "NUMBA" if max_iterations * len(guides) > _WORTH_A_COMPILE else IN_PYTHON
    with in_passing():
        optimiser = Optimiser(graph.model, full_rank, int(rng.integers(2**30)), mode)
    terms = pt.stack([term.sum() for term in graph.model.logp(sum=False)])
    evaluator, estimates = Evaluator.of_sampler(graph, log_densities=terms), []
    for k, problem in enumerate(problems.whole):
        graph.show(k)
        optimiser.move_to(optimiser.start)
        # Adam shakes every entry of a full root, so the noise in each sd grows with the size.
        rate = learning_rate or min(_FIRST_RATE, 0.4 / graph.size if full_rank else 1)
        text = f"τ = {problem.tau:g}"
        q, converged, trace = _climb(optimiser, rate, max_iterations, tolerance, tick, text)
        normals = rng.standard_normal((1, draws, graph.size))
        found = evaluator(unravel(q.at(normals), graph.model.value_vars))
        u, theta, sigma, w = unknowns(problem, found)
        stats = {"log_ratio": found["log_densities"].sum(axis=2) + 0.5 * row_norms(normals)}
        estimates.append(Estimate(u, theta, sigma, converged, w, trace, stats=stats))
        tick(text)
    return estimates


def _climb(
    optimiser: Optimiser,
    rate: float,
    budget: int,
    tolerance: float,
    tick: Callable[..., None],
    text: str,
) -> tuple[Normal, bool, np.ndarray]:
    q, bounds, steps, converged = None, np.empty(0), _FIRST_STAGE, False
    while not converged and len(bounds) < budget:
        before, taken = q, min(steps, budget - len(bounds))
        try:
            with in_passing():
                q, more = optimiser.stage(taken, rate)
        except (FloatingPointError, np.linalg.LinAlgError):
            raise ValueError(
                f"ADVI broke down at {text}: its parameters are no longer finite. Lower "
                f"learning_rate below {rate:.2g}, or use method='gibbs'."
            ) from None
        # A stage too short or too slow to travel one sd would agree with any other.
        fair = before is not None and taken * rate >= 1
        converged = fair and q.distance(before) < tolerance  # type: ignore[arg-type]
        bounds, steps, rate = np.append(bounds, more), 2 * steps, rate / 2**0.5
        tick(f"{text}, step {len(bounds)}", steps=0)
    assert q is not None
    return q, converged, bounds
