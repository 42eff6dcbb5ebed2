"""ADVI, by PyMC, on the posterior in guided coordinates.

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
from pymc.pytensorf import reseed_rngs
from pytensor.compile.mode import Mode
from pytensor.gradient import disconnected_grad
from pytensor.graph.op import Op

from bqr._engines import guided
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc.coordinates import Coordinates
from bqr._engines.pymc.density import Density
from bqr._maths.linalg import row_norms

MOST_FULL_RANK = 1000
_FIRST_STAGE = 1000
_FIRST_RATE = 0.02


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


class Target(Op):
    """Lets PyMC see a `Density`, which can be swapped for another of the same size."""

    itypes = [pt.dvector]  # noqa: RUF012
    otypes = [pt.dscalar, pt.dvector]  # noqa: RUF012
    density: Density

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        """Store the log density and its gradient."""
        value, outputs[1][0] = self.density(inputs[0])
        outputs[0][0] = np.asarray(value)


class Optimiser:
    """PyMC's ADVI step, built once and run for one quantile after another."""

    def __init__(self, size: int, full_rank: bool) -> None:
        self.target, self.full_rank, self.size = Target(), full_rank, size
        with pm.Model(model=None) as model:
            point = pm.Flat("point", shape=size)
            here = disconnected_grad(point)
            value, gradient = self.target(here)
            # The tangent plane has the density's value and gradient, which is all that ADVI uses.
            pm.Potential("log_density", value + (gradient * (point - here)).sum())
        inference = (pm.FullRankADVI if full_rank else pm.ADVI)(model=model)
        self.parameters = inference.approx.groups[0].params_dict
        self.rate = pytensor.shared(np.float64(0))
        self.step = inference.objective.step_function(
            obj_optimizer=pm.adam(learning_rate=self.rate),
            score=True,
            # The step runs on NumPy: compiling it would take longer than a typical fit.
            # Uncompiled, fused operations would loop in Python.
            compile_kwargs={
                "mode": Mode("py", "fast_run").excluding("fusion", "inplace", "BlasOpt")
            },
        )
        state = [variable for variable in self.step.get_shared() if variable is not self.rate]
        self.rngs = [v for v in state if isinstance(v.get_value(), np.random.Generator)]
        self.initial = {v: v.get_value() for v in state if v not in self.rngs}

    def restart(self, coordinates: Coordinates, seed: int) -> None:
        """Forget the last quantile, and start at the guide."""
        for variable, value in self.initial.items():
            variable.set_value(value.copy())
        self.target.density = Density(coordinates)
        reseed_rngs(self.rngs, seed)

    def stage(self, steps: int, rate: float) -> tuple[Normal, np.ndarray]:
        """Return the mean of the iterates, and the noisy bound at each step."""
        self.rate.set_value(rate)
        sums = {name: np.zeros_like(p.get_value()) for name, p in self.parameters.items()}
        bounds = np.empty(steps)
        for step in range(steps):
            bounds[step] = -self.step()
            for name, parameter in self.parameters.items():
                sums[name] += parameter.get_value(borrow=True)
        # PyMC keeps each sd, or diagonal entry of the root, as the inverse of its softplus.
        if not self.full_rank:
            return Normal(sums["mu"] / steps, np.logaddexp(0, sums["rho"] / steps)), bounds
        root = np.zeros((self.size, self.size))
        root[np.tril_indices(self.size)] = sums["L_tril"] / steps
        np.fill_diagonal(root, np.logaddexp(0, root.diagonal()))
        return Normal(sums["mu"] / steps, root), bounds


def fit(
    problems: list[Problem],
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
    guided.check_room(problems, draws)
    if latent:
        guided.check_room_for_latents(problems, draws)
    optimiser, estimates = None, []
    for problem, guide in zip(problems, guides, strict=True):
        coordinates = Coordinates(problem, guide, "fixed" if latent else None)
        if full_rank and coordinates.size > MOST_FULL_RANK:
            raise ValueError(
                f"Full-rank ADVI would have {coordinates.size:,} unknowns, and the limit is "
                f"{MOST_FULL_RANK:,}. Leave out full_rank= or latent=."
            )
        if optimiser is None:
            tick("preparing", steps=0)
            optimiser = Optimiser(coordinates.size, full_rank)
        optimiser.restart(coordinates, int(rng.integers(2**31)))
        # Adam shakes every entry of a full root, so the noise in each sd grows with the size.
        rate = learning_rate or min(_FIRST_RATE, 0.4 / coordinates.size if full_rank else 1)
        text = f"τ = {problem.tau:g}"
        q, converged, trace = _climb(optimiser, rate, max_iterations, tolerance, tick, text)
        estimates.append(_estimate(coordinates, q, converged, trace, draws, rng))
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
        q, more = optimiser.stage(taken, rate)
        if not (np.isfinite(q.mean).all() and np.isfinite(q.root).all()):
            raise ValueError(
                f"ADVI broke down at {text}: its parameters are no longer finite. Lower "
                f"learning_rate below {rate:.2g}, or use method='gibbs'."
            )
        # A stage too short or too slow to travel one sd would agree with any other.
        fair = before is not None and taken * rate >= 1
        converged = fair and q.distance(before) < tolerance  # type: ignore[arg-type]
        bounds, steps, rate = np.append(bounds, more), 2 * steps, rate / 2**0.5
        tick(f"{text}, step {len(bounds)}", steps=0)
    assert q is not None
    return q, converged, bounds


def _estimate(
    coordinates: Coordinates,
    q: Normal,
    converged: bool,
    trace: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> Estimate:
    normals = rng.standard_normal((1, draws, coordinates.size))
    points = q.at(normals)
    decoded = coordinates.decode(points)
    w = coordinates.decode_w(points, decoded) if coordinates.latent else None
    # The root is lower triangular and w comes last, so the first normals alone give q without w.
    log_q = -0.5 * row_norms(normals[..., : coordinates.v.start])
    stats = {"log_ratio": coordinates.log_density(decoded) - log_q}
    return Estimate(*decoded[:3], converged, w, trace, stats=stats)
