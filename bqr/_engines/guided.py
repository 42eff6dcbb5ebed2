"""What the engines that draw take from a guide, the collapsed-VB fit of their problem.

The guide's sites stand in for the likelihood, and give a Gaussian q(u | θ) at every θ. The exact
posterior is that Gaussian, times the sites' evidence, times what the sites miss:

    log p(u, θ, σ | y) = log q(u | θ) + log evidence(θ) + log p(θ) + log p(σ)
                         + log p(y | u, σ) − log sites(u) + constant.

So a guide shapes moves and coordinates, and a poor one costs time but never accuracy.
"""

import numpy as np

from bqr._engines.evidence import derivatives
from bqr._engines.problem import Estimate, Problem
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._maths.gaussian import PriorRoot, Sites, Update, update
from bqr._maths.linalg import chunks, row_norms, solve_lower
from bqr._maths.pinball import pinball


def guide_sites(guide: Estimate) -> Sites:
    """Return the sites of a guide."""
    assert guide.sites is not None
    return guide.sites


def guide_theta(problem: Problem, guide: Estimate) -> np.ndarray:
    """Return the guide's θ, with the entries that the problem holds at the problem's values."""
    theta = problem.prior.start.copy()
    theta[problem.prior.free] = guide.theta[problem.prior.free]
    return theta


def theta_root(problem: Problem, guide: Estimate) -> np.ndarray:
    """Return a root of the covariance of θ[free], from the curvature of the guide's evidence."""
    prior, theta = problem.prior, guide_theta(problem, guide)
    if not prior.free.size:
        return np.empty((0, 0))
    return derivatives(prior, theta, update(prior.root(theta), guide_sites(guide))).root


def gaussian(problem: Problem, sites: Sites, theta: np.ndarray) -> Update:
    """Return q(u | θ), with a root that θ hardly turns: u = mean(θ) + root(θ)·ε.

    Reversing the columns of K's factor makes the root a reversed Cholesky factor of q's own
    covariance. At a fixed ε, a change of θ then leaves what the data determine in place.
    """
    root = problem.prior.root(theta)
    return update(PriorRoot(root.lower[:, ::-1].copy(), root.blocks), sites)


def place(f: Update, epsilon: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights u at ε, their whitened dense part z, and log p(ε | θ) under the prior."""
    u, z = images(f, epsilon)
    # The prior of the whitened weights, times the Jacobian |A|^−½.
    return u, z[..., : len(f.white_mean)], -0.5 * (row_norms(z) + f.log_determinant)


def images(f: Update, epsilon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights u at ε, and all of them whitened by the prior."""
    q, p = f.posterior, len(f.white_mean)
    z, shape = (
        f.white_mean + epsilon[..., :p] @ f.white_root,
        (*epsilon.shape[:-1], *q.own.shape[:2]),
    )
    u = q.at(epsilon[..., :p], epsilon[..., p:].reshape(shape))
    if q.own.size:
        in_groups = np.einsum("gij,...gj->...gi", f.group_whitener, u[..., p:].reshape(shape))
        z = np.concatenate([z, in_groups.reshape(u[..., p:].shape)], axis=-1)
    return u, z


def coordinates(f: Update, weights: np.ndarray) -> np.ndarray:
    """Return the ε that `place` turns into these weights, for a Gaussian from `gaussian`."""
    q = f.posterior
    if q.own.size:
        return np.append(*q.normals(weights))
    return solve_lower(q.root[:, ::-1], weights - q.mean)[::-1]


def log_sigma_density(sigma: InverseGamma | LogDensity) -> LogDensity:
    """Return the density of log σ."""
    if isinstance(sigma, LogDensity):
        return sigma
    return LogDensity(np.log(sigma.scale), power=-sigma.shape, rate=1.0, exponent=-1.0)


def log_sites(sites: Sites, weights: np.ndarray) -> np.ndarray:
    """Return ηᵀXu − ½uᵀXᵀΛXu for each row u of `weights`."""
    return weights @ sites.shift - 0.5 * np.einsum(
        "ij,ji->i", weights, sites.precision.dot(weights.T)
    )


def log_likelihood(problem: Problem, weights: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return log p(y | u, σ) = constant − n log σ − Σkρ/σ for each row u of `weights`.

    Those sums are over the exact rows, and the censored ones add their log probabilities.
    """
    rows, loss = problem.rows, np.zeros(len(weights))
    weights = weights + rows.prior_mean
    for part in chunks(len(rows.y), len(weights), 2**21):
        residual = rows.y[part, None] - rows.features.take(part).dot(weights.T)
        loss += rows.exact_rates[part] @ pinball(residual, rows.tau)
    total = rows.constant - rows.exact_counts.sum() * np.log(sigma) - loss / sigma
    if censored := rows.censored:
        features, beta = rows.features.take(censored.rows), np.broadcast_to(1 / sigma, len(loss))
        for draws in chunks(len(weights), len(features)):
            curves = features.dot(weights[draws].T).T
            total[draws] += censored.log_likelihood(curves, beta[draws, None])
    return total
