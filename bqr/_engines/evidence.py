"""Learning θ: Newton steps on the Gaussian log evidence of held sites, plus log p(θ).

The step does not depend on the number of rows.
"""

from typing import NamedTuple

import numpy as np

from bqr._maths.blocks import Blocks, inverse, times
from bqr._maths.gaussian import Sites, Update, update
from bqr._maths.linalg import cholesky, invert_lower, solve_positive, times_lower
from bqr._terms.prior import Prior

_LONGEST_STEP = 1.0
_TRIES = 5
LEAST_GAIN = 0.25
"""The share of its slope's promise that a step must keep, lest it hop about the top."""


class Slope(NamedTuple):
    """The objective's gradient in θ[free], a positive-definite curvature, and ∂μ/∂θ[free].

    The last is in the normals of the posterior's root, and then in those of its pooled part.
    """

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
    root, p = current.prior, len(current.white_mean)
    # K⁻¹ = whitenᵀ·whiten and K⁻¹ΣK⁻¹ = spread·spreadᵀ, in each block of K.
    parts, alpha, excess = [], np.empty(p), np.zeros((p, p))
    for block in root.blocks or [slice(None)]:
        whiten = invert_lower(root.lower[block, block])
        spread = times_lower(whiten, current.white_root[:, block].T, transposed=True)
        a = alpha[block] = current.white_mean[block] @ whiten
        excess[block, block] = a[:, None] * a + spread @ spread.T - whiten.T @ whiten
        parts.append((block, whiten, spread))

    gradient, (moves, before, after) = np.zeros(len(theta)), np.zeros((3, len(theta), p))
    for entries, columns, derivatives in prior.derivatives(theta):
        flat = derivatives.reshape(len(derivatives), -1)
        gradient[entries] += flat @ excess[columns, columns].ravel()
        moves[entries, columns] += derivatives @ alpha[columns]
    gradient *= 0.5
    for block, whiten, spread in parts:
        own = moves[:, block].any(axis=1) if parts[1:] else slice(None)
        before[own, block] = moves[own, block] @ whiten.T
        after[own] += moves[own, block] @ spread
    if current.posterior.pooled_sd.size:
        more, own_before, shared_after, own_after = _pooled_slope(prior, theta, current)
        gradient += more
        before, after = (
            np.hstack([before, own_before]),
            np.hstack([after + shared_after, own_after]),
        )
    curvature = 0.5 * (before @ before.T - after @ after.T)

    free = prior.free
    prior_slope, prior_curvature = prior.hyperprior.slope_and_curvature(theta[free])
    # The floor keeps the step defined where neither the data nor the prior bends the objective.
    curvature = curvature.take(free, axis=0).take(free, axis=1)
    curvature.reshape(-1)[:: len(free) + 1] += prior_curvature + 0.01
    return Slope(gradient[free] + prior_slope, curvature, after.take(free, axis=0))


def _pooled_slope(prior: Prior, theta: np.ndarray, current: Update) -> tuple[np.ndarray, ...]:
    """Return the pooled weights' parts of `slope`: its gradient, before, and after in two parts."""
    (mean, root, own), p = current.posterior, len(current.white_mean)
    whiten = inverse(current.prior.pooled_sd)
    alpha, spread = (times(whiten.T, times(whiten, part[p:])) for part in (mean, root))
    gradient, after = np.zeros(len(theta)), np.zeros((len(theta), root.shape[1]))
    if not isinstance(whiten, Blocks):
        # ∂K is 2K on the weights that an entry of θ scales.
        owners = np.broadcast_to(prior.pooled, len(alpha))  # type: ignore[arg-type]
        squares = (mean[p:] ** 2 + current.posterior.variances()[p:]) * whiten**2
        moves = np.zeros((len(theta), len(alpha)))
        moves[owners, np.arange(len(alpha))] = 2 * mean[p:]
        gradient += np.bincount(owners, squares - 1, len(theta))
        return gradient, moves * whiten, moves @ spread, times(own.T, (moves * whiten**2).T).T
    layout, precision = whiten.rows, whiten.T @ whiten
    a, b, c = layout.gather(alpha), layout.gather(spread), (precision @ own).values
    excess = a[:, :, None] * a[:, None] + b @ b.mT + c @ c.mT - precision.values
    before, own_after = np.zeros((2, *layout.places.shape, len(theta)))
    for entries, blocks, slots, derivatives in prior.block_derivatives(theta):
        total = excess[blocks, slots, slots].sum(axis=0)
        gradient[entries] += 0.5 * (derivatives.reshape(len(derivatives), -1) @ total.ravel())
        moves = (a[blocks, slots] @ derivatives).transpose(1, 2, 0)
        before[blocks, :, entries] += whiten.values[blocks, :, slots] @ moves
        own_after[blocks, :, entries] += c[blocks, slots].mT @ moves
        after[entries] += (moves.mT @ b[blocks, slots]).sum(axis=0)
    return gradient, before.reshape(-1, len(theta)).T, after, layout.scatter(own_after).T


def improve(
    prior: Prior,
    theta: np.ndarray,
    current: Update,
    sites: Sites,
    tolerance: float,
    damping: float = 1.0,
) -> Step:
    """Take one step that raises the objective, or none if it promises under `tolerance`.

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
    for tries in range(_TRIES):
        proposal, rise = theta.copy(), direction @ gradient
        proposal[prior.free] += direction
        trial = update(prior.root(proposal), sites)
        gain = trial.log_evidence + prior.log_hyperprior(proposal) - objective
        if gain >= LEAST_GAIN * rise:
            # A step that was cut back shows that the curvature promised too much.
            return Step(proposal, trial, min(promised, 2 * gain / damping) if tries else promised)
        direction *= shortening(gain / rise)
    return Step(theta, current, promised)


def shortening(kept: float) -> float:
    """Return the top of a parabola, within limits, as a share of a step that `kept` too little."""
    return min(max(0.5 / (1 - kept), 0.2), 0.7) if kept > -np.inf else 0.2


def hyperparameter_root(prior: Prior, theta: np.ndarray, current: Update) -> np.ndarray:
    """Return a root of J C Jᵀ, the variance that uncertainty in θ adds to the weights.

    J = ∂μ/∂θ = Σ K⁻¹ ∂K α, and C is the inverse curvature: a Laplace approximation to p(θ | y).
    """
    if not prior.free.size:
        return np.empty((len(current.posterior.mean), 0))
    _, curvature, white_response = slope(prior, theta, current)
    response, p = (invert_lower(cholesky(curvature)) @ white_response).T, len(current.white_mean)
    root = current.posterior.root @ response[:p]
    root[p:] += times(current.posterior.pooled_sd, response[p:])
    return root
