"""Learning θ: Newton steps on the Gaussian log evidence of held sites, plus log p(θ).

The step does not depend on the number of rows.
"""

from typing import NamedTuple

import numpy as np

from bqr._maths.gaussian import Sites, Update, update
from bqr._maths.linalg import cholesky, invert_lower, solve_positive
from bqr._terms.prior import Prior

_LONGEST_STEP = 1.0
_HALVINGS = 5


class Slope(NamedTuple):
    """The objective's gradient in θ[free], a positive-definite curvature, and ∂μ/∂θ[free]."""

    gradient: np.ndarray
    curvature: np.ndarray
    white_response: np.ndarray


class Step(NamedTuple):
    """New hyperparameters, their posterior, and the gain that a full Newton step promised."""

    theta: np.ndarray
    update: Update
    promised: float


def slope(prior: Prior, theta: np.ndarray, current: Update) -> Slope:
    """Differentiate the objective.

    With α = K⁻¹μ and W = K⁻¹ − K⁻¹ΣK⁻¹, the gradient is ½ tr((ααᵀ − W) ∂K), and the curvature is
    the average information ½ (∂K α)ᵀ W (∂K α).
    """
    root, size = current.prior, len(current.white_mean)
    inverse, spread, excess = np.zeros((3, size, size))
    alpha = np.empty(size)
    for block in root.blocks:
        part = inverse[block, block] = invert_lower(root.lower[block, block])
        a = alpha[block] = current.white_mean[block] @ part
        b = spread[:, block] = current.white_root[:, block] @ part
        excess[block, block] = a[:, None] * a - part.T @ part + b.T @ b

    gradient, moves = np.zeros(len(theta)), np.zeros((len(theta), size))
    for entries, columns, derivatives in prior.derivatives(theta):
        flat = derivatives.reshape(len(derivatives), -1)
        gradient[entries] += 0.5 * (flat @ excess[columns, columns].ravel())
        moves[entries, columns] += derivatives @ alpha[columns]
    before, after = moves @ inverse.T, moves @ spread.T
    curvature = 0.5 * (before @ before.T - after @ after.T)

    if prior.pooled is not None:
        variance = current.pooled_variance()
        mean = current.posterior.mean[len(alpha) :] / current.prior.pooled_sd
        owners, size = np.broadcast_to(prior.pooled, len(mean)), len(theta)
        gradient += np.bincount(owners, mean**2 + variance - 1, size)
        curvature += np.diag(np.bincount(owners, 2 * mean**2 * (1 - variance), size))

    free = prior.free
    prior_slope, prior_curvature = prior.hyperprior.slope_and_curvature(theta[free])
    # The floor keeps the step defined where neither the data nor the prior bends the objective.
    curvature = curvature.take(free, axis=0).take(free, axis=1)
    curvature.reshape(-1)[:: len(free) + 1] += prior_curvature + 0.01
    return Slope(gradient[free] + prior_slope, curvature, after.take(free, axis=0))


def improve(
    prior: Prior,
    theta: np.ndarray,
    current: Update,
    sites: Sites,
    tolerance: float,
    damping: float = 1.0,
) -> Step:
    """Take one step that does not lower the objective, or none if it promises under `tolerance`.

    `current` is the posterior for these sites at θ.
    """
    if not prior.free.size:
        return Step(theta, current, 0.0)
    gradient, curvature, _ = slope(prior, theta, current)
    direction = solve_positive(curvature, gradient)
    promised = 0.5 * float(direction @ gradient)
    if promised < tolerance:
        return Step(theta, current, promised)

    direction *= damping / max(1.0, np.abs(direction).max() / _LONGEST_STEP)
    objective = current.log_evidence + prior.log_hyperprior(theta)
    for _ in range(_HALVINGS):
        proposal = theta.copy()
        proposal[prior.free] += direction
        trial = update(prior.root(proposal), sites)
        if trial.log_evidence + prior.log_hyperprior(proposal) >= objective:
            return Step(proposal, trial, promised)
        direction /= 2
    return Step(theta, current, promised)


def hyperparameter_root(prior: Prior, theta: np.ndarray, current: Update) -> np.ndarray:
    """Return a root of J C Jᵀ, the variance that uncertainty in θ adds to the weights.

    J = ∂μ/∂θ = Σ K⁻¹ ∂K α, and C is the inverse curvature: a Laplace approximation to p(θ | y).
    """
    if not prior.free.size:
        return np.empty((len(current.posterior.mean), 0))
    _, curvature, white_response = slope(prior, theta, current)
    whiten = invert_lower(cholesky(curvature))
    return current.posterior.root @ (whiten @ white_response).T
