"""Collapsed VB: w is integrated out, and q(f) q(σ) is fitted by damped natural-gradient steps.

A censored row has q(y | f), the truncated asymmetric Laplace at the rate ⟨1/σ⟩. As that follows f,
the row adds ⟨log P⟩ and no more information than its interval holds.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._engines.censored import CensoredRows, Expected
from bqr._engines.evidence import improve
from bqr._engines.problem import Estimate, Problem, conjugate_sigma
from bqr._engines.stopping import SHORTEST_STEP, is_top, promised_gain
from bqr._engines.vb import LEAST_VARIANCE, first_sigma
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Sites, Update, update
from bqr._maths.linalg import chunks, thin

ALL_ROWS_NEAR = 1500
"""Up to this many rows, finding those near the curve costs more than it saves."""
_FAR_SDS = 4.0
_PROBES = 100
_LONGEST_STEP = 0.9


class State(NamedTuple):
    """q(f) with the sites and θ that made it, then q(σ), the bound, and the loss's derivatives.

    `pull` is −∂⟨kρ⟩/∂μ for every row, and `bend` is ∂²⟨kρ⟩/∂μ² for the rows of `near`. For a
    censored row, −log P ÷ ⟨1/σ⟩ stands for kρ. `rate_step` is the wanted change in log⟨1/σ⟩.
    """

    sites: Sites
    theta: np.ndarray
    f: Update
    sigma: InverseGamma | Known
    bound: float
    pull: np.ndarray
    near: Features
    bend: np.ndarray
    rate_step: float

    def moved_sigma(self, step: float) -> InverseGamma | Known:
        """Return q(σ) after a fraction of its step."""
        if isinstance(self.sigma, Known):
            return self.sigma
        return self.sigma._replace(scale=self.sigma.scale * np.exp(-step * self.rate_step))

    def target(self, features: Features) -> Sites:
        """Return the sites under this q: λ = ⟨1/σ⟩·bend and η = λμ + ⟨1/σ⟩·pull."""
        gram = self.near.gram(self.sigma.mean_inverse * self.bend)
        pull = self.sigma.mean_inverse * features.collect(self.pull)
        return Sites(gram, gram.dot(self.f.posterior.mean) + pull)


class Objective:
    """The lower bound of a problem, with q(σ) at its optimum unless rows are censored."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.sigma_prior = problem, conjugate_sigma(problem, "collapsed_vb")
        counts, self.censored = problem.exact_counts(), CensoredRows.of(problem)
        self.y, self.k = problem.target(), counts / problem.row_scale
        self.n, self.exact_total = problem.counts.sum(), counts.sum()
        self.constant = problem.log_likelihood_constant()
        if len(self.y) > ALL_ROWS_NEAR:
            row_sd = problem.start.row_sd
            widest = np.argpartition(row_sd, -_PROBES)[-_PROBES:]
            probes = np.concatenate([widest, thin(np.arange(len(row_sd)), _PROBES)])
            self._probes, self._probe_sd = problem.features.take(probes), row_sd[probes]

    def at(self, sites: Sites, theta: np.ndarray, f: Update, sigma: InverseGamma | Known) -> State:
        """Evaluate it.

        With the residual r, the sd e of f, and z = r/e: ⟨ρ⟩ = r(τ − Φ(−z)) + eφ(z). So
        pull = k(τ − Φ(−z)) and bend = kφ(z)/e. A row many sds from the curve has φ = 0 and Φ = 0
        or 1, so on a large table e is computed for the near rows alone.
        """
        tau, features = self.problem.tau, self.problem.features
        mean, censored = features.dot(f.posterior.mean), self.censored
        r = self.y - mean
        if censored:
            r[censored.rows] = censored.nearest(mean[censored.rows])
        rows = self._near_rows(r, f.posterior)
        near = features.take(rows)
        e = np.sqrt(near.variance(f.posterior) + LEAST_VARIANCE)
        z = r[rows] / e
        pull = tau - (r < 0)
        pull[rows] = tau - ndtr(-z)
        pull *= self.k
        density = self.k[rows] * np.exp(np.maximum(-0.5 * z * z, -100)) * (2 * np.pi) ** -0.5
        loss, bend, of_intervals, rate_step = r @ pull + e @ density, density / e, 0.0, 0.0

        if censored:
            beta, spread = sigma.mean_inverse, np.zeros(len(r))
            spread[rows] = e
            terms = censored.expected(mean[censored.rows], spread[censored.rows], beta)
            pull[censored.rows], bends = terms.pull / beta, np.zeros(len(r))
            bends[censored.rows] = terms.bend / beta
            bend += bends[rows]
            of_intervals = terms.log_probability - (self.n - self.exact_total) * np.log(beta)
            rate_step = self._rate_step(beta, loss, terms)
        elif isinstance(self.sigma_prior, InverseGamma):
            sigma = InverseGamma(self.sigma_prior.shape + self.n, self.sigma_prior.scale + loss)
        # n log c − n⟨log σ⟩ − ⟨1/σ⟩Σk⟨ρ⟩ − KL(q(f)) − KL(q(σ)) + log p(θ)
        bound = (
            self.constant
            + of_intervals
            - self.n * sigma.mean_log
            - sigma.mean_inverse * loss
            - f.divergence()
            - sigma.divergence(self.sigma_prior)  # type: ignore[arg-type]
            + self.problem.prior.log_hyperprior(theta)
        )
        return State(sites, theta, f, sigma, bound, pull, near, bend, rate_step)

    def _rate_step(self, beta: float, loss: float, terms: Expected) -> float:
        """Return Newton's step in log β for (a₀ + n) log β − (b₀ + loss)β + Σ⟨log P⟩, n exact rows.

        The update of q(σ) given q(y | f) has the same fixed point, but crawls if most are censored.
        """
        if isinstance(self.sigma_prior, Known):
            return 0.0
        shape = self.sigma_prior.shape + self.exact_total
        score = shape - beta * (self.sigma_prior.scale + loss) + terms.rate_score
        return score / (shape + terms.rate_information + abs(score))

    def _near_rows(self, r: np.ndarray, f: Gaussian) -> np.ndarray | slice:
        """Bound each row's sd by the start's, times the largest ratio on some probe rows."""
        if len(r) <= ALL_ROWS_NEAR:
            return slice(None)
        ratio = (np.sqrt(self._probes.variance(f) + LEAST_VARIANCE) / self._probe_sd).max()
        row_sd, near = self.problem.start.row_sd, np.empty(len(r), dtype=bool)
        for rows in chunks(len(r), 8):
            near[rows] = np.abs(r[rows]) < _FAR_SDS * ratio * row_sd[rows]
        return np.flatnonzero(near)


def fit(problem: Problem, *, max_iterations: int = 500, tolerance: float = 0.02) -> Estimate:
    """Move the sites towards their targets, until a full step would gain under `tolerance`.

    A step that lowers the bound is cut back, so the bound never falls.
    """
    objective, prior, (theta, sites, _) = Objective(problem), problem.prior, problem.start
    f = update(prior.root(theta), sites)
    sigma = objective.sigma_prior
    if objective.censored:
        sigma = first_sigma(problem, sigma, f.posterior)
    state = objective.at(sites, theta, f, sigma)
    trace, step, converged = [state.bound], _LONGEST_STEP, False
    while not converged and len(trace) <= max_iterations:
        target, first_try = state.target(problem.features), step
        while True:
            sites = state.sites.towards(target, step)
            f, damping = update(state.f.prior, sites), step / _LONGEST_STEP
            theta, f, promised = improve(prior, state.theta, f, sites, tolerance, damping)
            trial = objective.at(sites, theta, f, state.moved_sigma(step))
            gain = trial.bound - state.bound
            if gain >= 0 or step < SHORTEST_STEP:
                break
            step /= 2
        if np.isnan(gain):
            break
        if gain < 0:
            # No step helps. That is the top only if the slope says that little is left to gain.
            promised += promised_gain(state.f.posterior, state.sites, target)
            promised += 0.5 * objective.exact_total * state.rate_step**2
            converged = is_top(problem, state.f.posterior, promised, tolerance)
            break
        # A step that was cut back may gain little only because it still overshoots.
        converged = step == first_try and gain < tolerance * step and promised < tolerance
        state, step = trial, min(1.3 * step, _LONGEST_STEP)
        trace.append(state.bound)
    return Estimate(
        state.f.posterior, state.theta, state.sigma, converged, None, np.array(trace), state.sites
    )
