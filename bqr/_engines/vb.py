"""The paper's mean-field VB, q(f) q(w) q(σ) (Abeywardana and Ramos, AAAI 2015).

With c = τ(1−τ), the residual r = y − ⟨f⟩ and s = r² + Var f. A row's rate k is 1 in the paper;
a weight or a row scale gives the row the scale σ/k.
"""

import numpy as np
from scipy import optimize, special

from bqr._engines.evidence import improve
from bqr._engines.problem import Estimate, Problem, conjugate_sigma
from bqr._maths.distributions import HalfGIG, InverseGamma, Known
from bqr._maths.gaussian import Sites, update

LEAST_VARIANCE = 1e-14
"""Added to Var f, so that a curve through noiseless data keeps finite updates."""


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


def sites_for_f(
    problem: Problem, y: np.ndarray, k: np.ndarray, w: HalfGIG, sigma: InverseGamma | Known
) -> Sites:
    """q(f) has Σ = (⟨D⁻¹⟩ + K⁻¹)⁻¹ and μ = Σ(⟨D⁻¹⟩y − (½−τ)⟨1/σ⟩k), ⟨D⁻¹⟩ = (c/2)⟨σ⁻²⟩⟨1/w⟩k²."""
    tau = problem.tau
    precision = tau * (1 - tau) / 2 * sigma.mean_inverse_square * w.mean_inverse * k**2
    return problem.features.sites(precision, precision * y - (0.5 - tau) * sigma.mean_inverse * k)


def fit(problem: Problem, *, max_iterations: int = 2000, tolerance: float = 1e-6) -> Estimate:
    """Update q(w), q(σ), q(f) and θ in turn, until the bound gains less than `tolerance`."""
    tau, prior, sigma_prior = problem.tau, problem.prior, conjugate_sigma(problem, "vb")
    y, k, n = problem.target(), problem.rates(), problem.counts.sum()
    constant = problem.log_likelihood_constant()
    theta, sites, _ = problem.start
    f, sigma, trace = update(prior.root(theta), sites), sigma_prior, []

    for iteration in range(max_iterations + 1):
        r = y - problem.features.dot(f.posterior.mean)
        s = r**2 + problem.features.variance(f.posterior) + LEAST_VARIANCE
        if iteration == 0 and isinstance(sigma_prior, InverseGamma):
            loss = k @ (0.5 * np.sqrt(s) - (0.5 - tau) * r)
            sigma = InverseGamma(sigma_prior.shape + n, sigma_prior.scale + loss)
        w = update_w(tau, k, s, sigma)

        # n log c − n⟨log σ⟩ − ½Σk√(⟨σ⁻²⟩s) + (½−τ)⟨1/σ⟩Σkr − KL(q(f)) − KL(q(σ)) + log p(θ)
        trace.append(
            constant
            - n * sigma.mean_log
            - 0.5 * np.sqrt(sigma.mean_inverse_square) * (k @ np.sqrt(s))
            + (0.5 - tau) * sigma.mean_inverse * (k @ r)
            - f.divergence()
            - sigma.divergence(sigma_prior)  # type: ignore[arg-type]
            + prior.log_hyperprior(theta)
        )
        converged = iteration > 0 and trace[-1] - trace[-2] < tolerance
        if converged or iteration == max_iterations:
            break

        if isinstance(sigma_prior, InverseGamma):
            sigma = update_sigma(tau, k, r, s, w, n, sigma_prior)
            w = update_w(tau, k, s, sigma)
        sites = sites_for_f(problem, y, k, w, sigma)
        theta, f, _ = improve(prior, theta, update(f.prior, sites), sites, tolerance)

    return Estimate(f.posterior, theta, sigma, converged, w, np.array(trace), sites)
