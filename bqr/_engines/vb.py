"""The paper's mean-field VB, q(f) q(w) q(σ) (Abeywardana and Ramos, AAAI 2015).

With c = τ(1−τ), the residual r = y − ⟨f⟩ and s = r² + Var f. A row's rate k is 1 in the paper;
a weight or a row scale gives the row the scale σ/k.

The paper has no censored rows. A factor q(y, w) apart from q(f) would make one as informative as a
row that was seen, so they enter as in collapsed VB, with y and w integrated out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from bqr._engines.elbo import SHORTEST_STEP, promised_gain
from bqr._engines.evidence import improve
from bqr._engines.problem import Estimate, Problem, Problems, conjugate_sigma
from bqr._likelihoods.censored import CensoredTerms
from bqr._likelihoods.expected_loss import LEAST_VARIANCE, first_sigma
from bqr._maths.distributions import HalfGIG, InverseGamma, Known
from bqr._maths.gaussian import Sites, Update, update


def update_w(tau: float, k: np.ndarray, s: np.ndarray, sigma: InverseGamma | Known) -> HalfGIG:
    """q(w) = GIG(½, A, B), with A = 1/(2c) and B = (c/2)⟨σ⁻²⟩k²s."""
    c = tau * (1 - tau)
    return HalfGIG(1 / (2 * c), c / 2 * sigma.mean_inverse_square * k**2 * s)


def update_sigma(
    tau: float,
    k: np.ndarray,
    r: np.ndarray,
    s: np.ndarray,
    w: HalfGIG,
    n: float,
    prior: InverseGamma,
) -> InverseGamma:
    """Return the InverseGamma(a, b) nearest to q(σ) ∝ σ^−(N+1) exp(−γ/σ − δ/σ²).

    N = n + a₀, γ = b₀ − (½−τ)Σkr and δ = (c/4)Σ⟨1/w⟩k²s. The best b for each a is
    b(a) = [γa + √(γ²a² + 8Nδa(a+1))]/(2N), which leaves the root of the bound's slope in a:
    (N − a)ψ′(a) + 1 − γ/b − δ(2a+1)/b².
    """
    big_n = n + prior.shape
    gamma = prior.scale - (0.5 - tau) * (k @ r)
    delta = tau * (1 - tau) / 4 * (w.mean_inverse @ (k**2 * s))

    def best_scale(a: float) -> float:
        return (gamma * a + np.sqrt((gamma * a) ** 2 + 8 * big_n * delta * a * (a + 1))) / (
            2 * big_n
        )

    def slope(a: float) -> float:
        b = best_scale(a)
        return (big_n - a) * special.zeta(2, a) + 1 - gamma / b - delta * (2 * a + 1) / b**2

    # The exact factor's curvature at its mode gives a close guess, so the bracket is narrow.
    mode = (gamma + np.sqrt(gamma**2 + 8 * big_n * delta)) / (2 * big_n)
    guess = big_n + 2 * delta / mode**2
    low, high = guess / 2, 2 * guess
    # For a huge N the slope is lost in rounding, and the guess is right to O(1/N).
    a = optimize.brentq(slope, low, high) if slope(low) > 0 > slope(high) else guess
    return InverseGamma(a, best_scale(a))


class State(NamedTuple):
    """q(f) with the sites and θ that made it, q(σ), the bound, and each row's moments."""

    sites: Sites
    theta: np.ndarray
    f: Update
    sigma: InverseGamma | Known
    bound: float
    mean: np.ndarray
    s: np.ndarray
    censored: CensoredTerms | None


class MeanField:
    """The bound of a problem with q(w) at its optimum, and the updates of the other factors."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.sigma_prior = problem, conjugate_sigma(problem, "vb")
        self.rows = rows = problem.rows
        self.y, self.n, self.censored = rows.y - rows.offset, rows.counts.sum(), rows.censored
        self.k, self.constant = rows.exact_rates, rows.constant

    def at(self, sites: Sites, theta: np.ndarray, f: Update, sigma: InverseGamma | Known) -> State:
        """Evaluate the bound."""
        features, tau, k = self.rows.features, self.problem.tau, self.k
        mean, variance = (
            features.dot(f.posterior.mean),
            features.variance(f.posterior) + LEAST_VARIANCE,
        )
        r, terms = self.y - mean, None
        s = r**2 + variance
        # n log c − n⟨log σ⟩ − ½Σk√(⟨σ⁻²⟩s) + (½−τ)⟨1/σ⟩Σkr − KL(q(f)) − KL(q(σ)) + log p(θ)
        bound = (
            self.constant
            - self.n * sigma.mean_log
            - 0.5 * np.sqrt(sigma.mean_inverse_square) * (k @ np.sqrt(s))
            + (0.5 - tau) * sigma.mean_inverse * (k @ r)
            - f.divergence()
            - sigma.divergence(self.sigma_prior)  # type: ignore[arg-type]
            + self.problem.prior.log_hyperprior(theta)
        )
        if self.censored:
            rows, beta = self.censored.rows, sigma.mean_inverse
            terms = self.censored.expected(
                (mean + self.rows.offset)[rows], np.sqrt(variance[rows]), beta
            )
            bound += terms.log_probability - self.censored.counts.sum() * np.log(beta)
        return State(sites, theta, f, sigma, bound, mean, s, terms)

    def next_sigma(self, state: State) -> InverseGamma | Known:
        """Update q(w), and then q(σ)."""
        tau, prior = self.problem.tau, self.sigma_prior
        if isinstance(prior, Known):
            return prior
        if self.censored and state.censored:
            # Under q(y | f), Σk⟨ρ⟩ = (Σ count − β·∂ℓ/∂β)/β.
            loss = (
                self.censored.counts.sum() - state.censored.rate_score
            ) / state.sigma.mean_inverse
            prior = prior._replace(scale=prior.scale + loss)
        w = update_w(tau, self.rows.rates, state.s, state.sigma)
        return update_sigma(tau, self.k, self.y - state.mean, state.s, w, self.n, prior)

    def next_sites(self, state: State, sigma: InverseGamma | Known) -> Sites:
        """Update q(w), and return the sites of q(f).

        Σ = (⟨D⁻¹⟩ + K⁻¹)⁻¹ and μ = Σ(⟨D⁻¹⟩y − (½−τ)⟨1/σ⟩k), where ⟨D⁻¹⟩ = (c/2)⟨σ⁻²⟩⟨1/w⟩k².
        """
        tau, k = self.problem.tau, self.k
        w = update_w(tau, self.rows.rates, state.s, sigma)
        precision = tau * (1 - tau) / 2 * sigma.mean_inverse_square * w.mean_inverse * k**2
        shift = precision * self.y - (0.5 - tau) * sigma.mean_inverse * k
        if self.censored and state.censored:
            rows, (gradient, curvature, *_) = self.censored.rows, state.censored
            precision[rows], shift[rows] = curvature, curvature * state.mean[rows] + gradient
        return self.rows.features.sites(precision, shift)

    def latents(self, state: State) -> HalfGIG:
        """Return q(w). A censored row has none, and reports the GIG with the mean of its w."""
        s = state.s.copy()
        if self.censored:
            rows, curve = self.censored.rows, state.mean + self.rows.offset
            s[rows] = self.censored.mean_distance(curve[rows], state.sigma.mean_inverse) ** 2
        return update_w(self.problem.tau, self.rows.rates, s, state.sigma)


def fit(
    problems: Problems,
    tick: Callable[..., None],
    *,
    max_iterations: int = 2000,
    tolerance: float = 1e-6,
) -> list[Estimate]:
    """Fit each τ in turn."""
    estimates = []
    for problem in problems.whole:
        estimates.append(solve(problem, max_iterations, tolerance))
        tick(f"τ = {problem.tau:g}")
    return estimates


def solve(problem: Problem, max_iterations: int, tolerance: float) -> Estimate:
    """Update q(w), q(σ), q(f) and θ in turn, until the bound gains less than `tolerance`.

    Censored rows' sites can overshoot, so a step that lowers the bound is cut back.
    """
    field, prior, theta, sites = MeanField(problem), problem.prior, problem.theta, problem.sites
    f = update(prior.root(theta), sites)
    state = field.at(sites, theta, f, first_sigma(problem.rows, field.sigma_prior, f.posterior))
    trace, converged = [state.bound], False
    while not converged and len(trace) <= max_iterations:
        sigma, step = field.next_sigma(state), 1.0
        target = field.next_sites(state, sigma)
        while True:
            sites = state.sites.towards(target, step)
            f = update(state.f.prior, sites)
            theta, f, promised = improve(prior, state.theta, f, sites, tolerance, step)
            trial = field.at(sites, theta, f, sigma)
            gain = trial.bound - state.bound
            if gain >= 0 or step < SHORTEST_STEP or not field.censored:
                break
            step /= 2
        if not gain > tolerance * step:
            # The bound also stops rising when an update fails, so ask what was to be gained.
            promised += promised_gain(state.f.posterior, state.sites, target)
            converged = math.isfinite(gain) and problem.is_solved(
                state.f.posterior, promised, tolerance
            )
        if not gain > 0:
            break
        state = trial
        trace.append(state.bound)
    w = field.latents(state)
    return Estimate(
        state.f.posterior, state.theta, state.sigma, converged, w, np.array(trace), state.sites
    )
