"""Learning θ: Newton steps on the Gaussian log evidence of held sites, plus log p(θ).

At a maximum of the ELBO in the sites, this evidence has the ELBO's gradient in θ. A step does not
depend on the number of rows.
"""

from typing import NamedTuple

import numpy as np

from bqr._maths.gaussian import PriorRoot, Sites, Update, update
from bqr._maths.linalg import invert_lower, times_lower
from bqr._maths.precision import flatten
from bqr._terms.prior import Prior

_LONGEST_STEP = 1.0
_TRIES = 5
_LEAST_GAIN = 0.25
"""The share of the gain that its slope promises which a step must keep, lest it overshoot."""
_LEAST_CURVATURE = 0.01
"""Keeps the step defined where neither the data nor the prior curves the objective."""


class Derivatives(NamedTuple):
    """The objective's gradient in θ[free], and a root of the inverse of its curvature.

    `response` is the slope of the posterior mean in θ[free], given in the normals of the posterior:
    the shared ones, and then each group's own.
    """

    gradient: np.ndarray
    root: np.ndarray
    response: np.ndarray


class Step(NamedTuple):
    """New hyperparameters, their posterior, and the gain that a full Newton step promised."""

    theta: np.ndarray
    update: Update
    promised: float


def derivatives(prior: Prior, theta: np.ndarray, current: Update) -> Derivatives:
    """Differentiate the objective.

    With α = K⁻¹m and W = K⁻¹ − K⁻¹ΣK⁻¹, the gradient is ½ tr((ααᵀ − W) ∂K), and the curvature is
    the average information ½ (∂K α)ᵀ W (∂K α) (Gilmour, Thompson and Cullis 1995).
    """
    gradient, moves, response = _of_dense(prior, theta, current)
    if current.posterior.own.size:
        more, group_moves, shared, own = _of_groups(prior, theta, current)
        response[:, : shared.shape[1]] += shared
        gradient, moves = gradient + more, np.hstack([moves, group_moves])
        response = np.hstack([response, own])
    free = prior.free
    moves, response = moves[free], response[free]
    prior_slope, prior_curvature = prior.hyperprior.slope_and_curvature(theta[free])
    # Where the rows' information is negative, so is the average information.
    values, axes = np.linalg.eigh(0.5 * (moves @ moves.T - response @ response.T))
    curvature = axes * np.maximum(values, 0) @ axes.T + np.diag(prior_curvature + _LEAST_CURVATURE)
    root = invert_lower(np.linalg.cholesky(curvature)).T
    return Derivatives(gradient[free] + prior_slope, root, response)


def _of_dense(prior: Prior, theta: np.ndarray, current: Update) -> tuple[np.ndarray, ...]:
    """Return the dense weights' part of the gradient, L⁻¹∂Kα, and its response."""
    lower, p, sds = current.prior.lower, len(current.white_mean), prior.inflated_sds()[0]
    alpha, excess, whiteners = np.empty(p), np.empty((p, p)), []
    for span in current.prior.spans:
        whitener, white = invert_lower(lower[span, span]) * sds[span], current.white_root[:, span]
        mean = current.white_mean[span]
        inner = white.T @ white + mean[:, None] * mean
        inner.reshape(-1)[:: len(inner) + 1] -= 1
        half = times_lower(whitener, inner, transposed=True)
        alpha[span], excess[span, span] = mean @ whitener, half @ whitener
        whiteners.append(whitener)
    gradient, moves = np.zeros(len(theta)), np.zeros((len(theta), p))
    for (columns, groups), first, component in prior.parts:
        if groups is None:
            slopes = component.derivatives(theta[first:])
            entries, flat = slice(first, first + len(slopes)), slopes.reshape(len(slopes), -1)
            gradient[entries] += 0.5 * (flat @ excess[columns, columns].ravel())
            moves[entries, columns] += slopes @ alpha[columns]
    for span, whitener in zip(current.prior.spans, whiteners, strict=True):
        moves[:, span] = moves[:, span] @ whitener.T
    return gradient, moves, moves @ current.white_root.T


def _of_groups(prior: Prior, theta: np.ndarray, current: Update) -> tuple[np.ndarray, ...]:
    """Do as `_of_dense` does, with the response in the shared normals and in the groups' own."""
    q, (mean, covariance) = current.posterior, current.white_groups
    whitener = current.group_whitener * prior.inflated_sds()[1][:, None]
    alpha = (whitener.mT @ mean)[..., 0]
    excess = whitener.mT @ (covariance + mean * mean.mT - np.eye(mean.shape[1])) @ whitener
    gradient, moves = np.zeros(len(theta)), np.zeros((*alpha.shape, len(theta)))
    for (columns, groups), first, component in prior.parts:
        if groups is not None:
            slopes = component.derivatives(theta[first:])
            entries, flat = slice(first, first + len(slopes)), slopes.reshape(len(slopes), -1)
            gradient[entries] += 0.5 * (flat @ excess[groups, columns, columns].sum(axis=0).ravel())
            moves[groups, columns, entries] += (alpha[groups, columns] @ slopes).transpose(1, 2, 0)
    moves = whitener @ moves
    solved = current.group_whitener.mT @ moves
    shared = flatten(solved).T @ flatten(q.cross)
    return gradient, flatten(moves).T, shared, flatten(q.own.mT @ solved).T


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
    gradient, root, _ = derivatives(prior, theta, current)
    direction = _limited_step(gradient, root @ root.T)
    promised = 0.5 * float(direction @ gradient)
    if promised < tolerance:
        return Step(theta, current, promised)
    direction *= damping / max(1.0, np.abs(direction).max() / _LONGEST_STEP)
    objective = current.log_evidence + prior.log_hyperprior(theta)
    for tries in range(_TRIES):
        proposal, rise, gain = theta.copy(), direction @ gradient, -np.inf
        proposal[prior.free] += direction
        if trial := proper_update(prior.root(proposal), sites, current):
            gain = trial.log_evidence + prior.log_hyperprior(proposal) - objective
            if gain >= _LEAST_GAIN * rise:
                # A step that was cut back shows that the curvature promised too much.
                return Step(
                    proposal, trial, min(promised, 2 * gain / damping) if tries else promised
                )
        # The top of the parabola that has this slope and this gain, within limits.
        direction *= min(max(0.5 / (1 - gain / rise), 0.2), 0.7)
    return Step(theta, current, promised)


def _limited_step(gradient: np.ndarray, inverse_curvature: np.ndarray) -> np.ndarray:
    """Return Newton's step, with curvature added to each entry of θ that it would move too far.

    The average information vanishes with an amplitude, so the step in a small one is far too long.
    To shorten the whole step would hold back every other entry.
    """
    step = inverse_curvature @ gradient
    added = np.maximum(np.abs(step) / _LONGEST_STEP - 1, 0) / inverse_curvature.diagonal()
    if not added.any():
        return step
    return np.linalg.solve(np.eye(len(step)) + inverse_curvature * added, step)


def proper_update(prior: PriorRoot, sites: Sites, last: Update) -> Update | None:
    """Return the posterior for some sites, or None if it is improper or nearly so.

    A likelihood that is not log-concave can have negative curvature. As that nears the prior's
    precision, a variance and the evidence grow without bound. So a weight's variance may pass
    twice its prior variance only by stages, from the `last` posterior.
    """
    try:
        found = update(prior, sites)
    except np.linalg.LinAlgError:
        return None
    most = max(2.0, 1.5 * last.white_variances.max())
    return found if max(found.white_variances.max(), found.nuisance_variance) <= most else None


def hyperparameter_root(prior: Prior, theta: np.ndarray, current: Update) -> np.ndarray:
    """Return a root of J C Jᵀ, the covariance that uncertainty in θ adds to the weights.

    J = ∂m/∂θ = Σ K⁻¹ ∂K α, and C is the inverse curvature: a Laplace approximation to p(θ | y).
    """
    q = current.posterior
    if not prior.free.size:
        return np.empty((len(q.mean), 0))
    _, root, response = derivatives(prior, theta, current)
    normals, rank = root.T @ response, q.root.shape[1]
    own = normals[:, rank:].reshape(len(normals), *q.own.shape[::2])
    return q.centred().at(normals[:, :rank], own).T
