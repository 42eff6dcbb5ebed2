"""Collapsed VB: w is integrated out, and q(f) q(σ) is fitted by damped natural-gradient steps."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._engines.near_rows import Rows, solve_near
from bqr._engines.problem import Estimate, Problem, Start, conjugate_sigma
from bqr._engines.vb import LEAST_VARIANCE
from bqr._gp.evidence import improve
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.gaussian import Sites, Update, update

_FIRST_STEP = 0.7
_LONGEST_STEP = 0.9
_SHORTEST_STEP = 1e-4


class State(NamedTuple):
    """q(f) with the sites and θ that made it, then q(σ), the bound and the rows' sites under it."""

    sites: Sites
    theta: np.ndarray
    f: Update
    sigma: InverseGamma | Known
    bound: float
    precision: np.ndarray
    shift: np.ndarray


def evaluate(problem: Problem, rows: Rows, sites: Sites, theta: np.ndarray, f: Update) -> State:
    """Update q(σ), and compute the bound and the rows' sites.

    With the residual r, the sd e of f, and z = r/e: ⟨ρ⟩ = r(τ − Φ(−z)) + eφ(z), the site precision
    is λ = k⟨1/σ⟩φ(z)/e, and the site shift is η = λμ + k⟨1/σ⟩(τ − Φ(−z)).
    """
    mean = rows.features.dot(f.posterior.mean)
    e = np.sqrt(rows.features.variance(f.posterior) + LEAST_VARIANCE)
    r = rows.y - mean
    z = r / e
    pull = rows.rates * (problem.tau - ndtr(-z))
    density = rows.rates * np.exp(np.maximum(-0.5 * z * z, -100)) * (2 * np.pi) ** -0.5
    loss = r @ pull + e @ density + rows.far_loss - rows.far_pull @ f.posterior.mean

    sigma = sigma_prior = conjugate_sigma(problem, "collapsed_vb")
    if isinstance(sigma_prior, InverseGamma):
        sigma = InverseGamma(sigma_prior.shape + rows.total, sigma_prior.scale + loss)
    # n log c − n⟨log σ⟩ − ⟨1/σ⟩Σk⟨ρ⟩ − KL(q(f)) − KL(q(σ)) + log p(θ)
    bound = (
        rows.constant
        - rows.total * sigma.mean_log
        - sigma.mean_inverse * loss
        - f.divergence()
        - sigma.divergence(sigma_prior)  # type: ignore[arg-type]
        + problem.prior.log_hyperprior(theta)
    )
    precision = sigma.mean_inverse * density / e
    return State(
        sites, theta, f, sigma, bound, precision, precision * mean + sigma.mean_inverse * pull
    )


def climb(
    problem: Problem, rows: Rows, start: Start, max_iterations: int, tolerance: float
) -> Estimate:
    """Move the sites towards their targets, cutting back any step that lowers the bound."""
    prior = problem.prior
    state = evaluate(
        problem, rows, start.sites, start.theta, update(prior.root(start.theta), start.sites)
    )
    trace, step, converged = [state.bound], _FIRST_STEP, False
    while not converged and len(trace) <= max_iterations:
        gram, shift = rows.features.sites(state.precision, state.shift)
        target = Sites(gram, shift + state.sigma.mean_inverse * rows.far_pull)
        while True:
            sites = state.sites.towards(target, step)
            f = update(state.f.prior, sites)
            theta, f, promised = improve(
                prior, state.theta, f, sites, tolerance, step / _LONGEST_STEP
            )
            trial = evaluate(problem, rows, sites, theta, f)
            if trial.bound >= state.bound or step < _SHORTEST_STEP:
                break
            step /= 2
        # No step, however short, gains anything once the bound is flat to rounding.
        stalled = trial.bound < state.bound
        converged = stalled or (
            trial.bound - state.bound < tolerance * step and promised < tolerance
        )
        if not stalled:
            state, step = trial, min(1.3 * step, _LONGEST_STEP)
            trace.append(state.bound)
    return Estimate(
        state.f.posterior, state.theta, state.sigma, converged, None, np.array(trace), state.sites
    )


def fit(problem: Problem, *, max_iterations: int = 500, tolerance: float = 0.005) -> Estimate:
    """Fit until a full step would gain the bound less than `tolerance`."""
    return solve_near(
        problem, lambda rows, start: climb(problem, rows, start, max_iterations, tolerance)
    )
