"""The optimiser of both stages: natural-gradient ascent on the evidence lower bound (ELBO).

    ELBO = ⟨log p(y | u)⟩ − KL(q(u) ‖ p(u | θ)) + log p(θ),    for a Gaussian q.

q is the prior times Gaussian sites. A likelihood supplies the first term, its gradient in the mean
of q, and its curvature, which is −2 times its gradient in the covariance. To move the sites towards
those that match these is a natural-gradient step (Khan and Lin 2017). θ then takes a Newton step on
the sites' evidence. The whole move is accepted only if the ELBO rises, and is otherwise halved.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._engines.evidence import improve, proper_update
from bqr._likelihoods.expected import Expected, Query
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, Update, times_root, update
from bqr._maths.linalg import invert_lower, with_eigenvalues
from bqr._maths.precision import Precision, flatten
from bqr._terms.prior import Prior

SHORTEST_STEP = 1e-4
_LENGTHENING = 1.5
_PATIENCE = 10
_LEAST_SHARE = 0.5
"""A step leaves each group at least this share of its precision, in every direction."""


class Start(NamedTuple):
    """Where an ascent begins."""

    prior: Prior
    theta: np.ndarray
    sites: Sites


class Stopping(NamedTuple):
    """Stop when a full step promises to gain less than `tolerance`, or after so many iterations.

    The weights are allowed a further `tolerance_per_weight` for each degree of freedom, which is
    half the mean square of the distance that they may have left to go, in posterior sds. The
    tolerance grows by so many `standard_errors` of an ELBO that is partly estimated from a sample.
    """

    tolerance: float
    max_iterations: int
    tolerance_per_weight: float = 0.0
    standard_errors: float = 0.0


class Approximation(NamedTuple):
    """q with the sites, θ and prior that make it, the likelihood there, and the ELBO so far."""

    prior: Prior
    theta: np.ndarray
    sites: Sites
    update: Update
    expected: Expected
    trace: tuple[float, ...]
    converged: bool = False

    @property
    def elbo(self) -> float:
        """The ELBO."""
        return self.trace[-1]

    @property
    def posterior(self) -> Gaussian:
        """The Gaussian q."""
        return self.update.posterior


def maximise_elbo(
    likelihood: Callable[[Query], Expected], start: Start, stopping: Stopping
) -> Approximation:
    """Fit one model."""
    return maximise_together(lambda queries: [likelihood(queries[0])], [start], stopping)[0]


def maximise_together(
    likelihoods: Callable[[dict[int, Query]], Sequence[Expected]],
    starts: Sequence[Start],
    stopping: Stopping,
) -> list[Approximation]:
    """Fit several models to the same rows, so that one pass over them serves a step of each.

    `likelihoods` is given the queries of the models that are not done, by their positions.
    """
    ascents = [_ascent(start, stopping) for start in starts]
    queries, found = dict(enumerate(map(next, ascents))), {}
    while queries:
        answers, queries = dict(zip(queries, likelihoods(queries), strict=True)), {}
        for k, expected in answers.items():
            try:
                queries[k] = ascents[k].send(expected)
            except StopIteration as end:
                found[k] = end.value
    return [found[k] for k in range(len(starts))]


def elbo(prior: Prior, theta: np.ndarray, fitted: Update, expected: Expected) -> float:
    """Return the objective."""
    return expected.value - fitted.divergence() + prior.log_hyperprior(theta)


def _ascent(start: Start, stopping: Stopping) -> Generator[Query, Expected, Approximation]:
    """Ascend, yielding whenever the rows must be read."""
    prior, theta, sites = start
    fitted = update(prior.root(theta), sites)
    expected = yield Query(fitted.posterior)
    trace = (elbo(prior, theta, fitted, expected),)
    here, step = Approximation(prior, theta, sites, fitted, expected, trace), 1.0
    while np.isfinite(here.elbo):
        tolerance = stopping.tolerance + here.expected.unresolved
        tolerance += stopping.standard_errors * here.expected.standard_error
        allowed = tolerance + stopping.tolerance_per_weight * here.update.degrees_of_freedom()
        is_flat = _is_flat(here, tolerance, allowed)
        while True:
            prior, theta, sites, fitted, promised = _move(here, step, stopping.tolerance)
            converged = is_flat or (promised < tolerance and gain_left(here) < allowed)
            if converged or step < SHORTEST_STEP or len(here.trace) > stopping.max_iterations:
                return here._replace(converged=converged)
            expected = yield Query(fitted.posterior, here.expected, step)
            if (value := elbo(prior, theta, fitted, expected)) > here.elbo:
                break
            step /= 2
        here = Approximation(prior, theta, sites, fitted, expected, (*here.trace, value))
        step = min(_LENGTHENING * step, 1.0)
    return here


def _is_flat(here: Approximation, tolerance: float, allowed: float) -> bool:
    """Say whether the steps have stopped gaining, though a full one still promises to.

    That happens on a ridge that the rows cannot see along, and at a hard edge of the noise. Steps
    that each gain less than is `allowed` count only if little is promised, since they may be short.
    """

    def gain(steps: int) -> float:
        return here.elbo - here.trace[-steps - 1] if len(here.trace) > steps else np.inf

    if gain(2 * _PATIENCE) < tolerance:
        return True
    return gain(_PATIENCE) < _PATIENCE * allowed and gain_left(here) < _PATIENCE * allowed


def _move(
    here: Approximation, step: float, tolerance: float
) -> tuple[Prior, np.ndarray, Sites, Update, float]:
    """Move the sites, the groups' inflation and θ by a `step`. Also returns what θ promised.

    If the new precision would be improper, less of it is taken, while the mean takes its step.
    """
    precision = _steadied(here, step)._replace(dense=_damped(here))
    prior = here.prior.reweighted(here.theta, here.posterior, step)
    root, share = here.update.prior if prior is here.prior else prior.root(here.theta), 1.0
    while True:
        target = _sites_at(here, here.sites.precision.towards(precision, share))
        sites = here.sites.towards(target, step)
        if fitted := proper_update(root, sites, here.update):
            break
        raised = _raised(root, sites, here) if sites.nuisance_information.size else None
        if raised and (fitted := proper_update(root, sites := raised, here.update)):
            break
        if share < SHORTEST_STEP:
            return here.prior, here.theta, here.sites, here.update, np.inf
        share /= 2
    # θ's step is sure to ascend only once the sites have settled, so it shortens faster.
    theta, fitted, promised = improve(prior, here.theta, fitted, sites, tolerance, step**2)
    return prior, theta, sites, fitted, promised


def _sites_at(here: Approximation, precision: Precision) -> Sites:
    """Return the sites that have this precision, and the likelihood's gradient at the mean."""
    shift = precision.dot(here.posterior.mean) + here.expected.gradient
    return here.sites._replace(precision=precision, shift=shift)


def _damped(here: Approximation) -> np.ndarray:
    """Return the dense curvature, plus the size of the ELBO's gradient in each nuisance parameter.

    Those are logarithms of slopes, which few rows may bear on. This keeps a step in one to about 1,
    and vanishes at the maximum. The prior's part of the gradient is −K⁻¹m = Hm − η.
    """
    dense, sites = here.expected.precision.dense, here.sites
    if not sites.nuisance_information.size:
        return dense
    gradient = here.expected.gradient + sites.precision.dot(here.posterior.mean) - sites.shift
    dense, own = dense.copy(), np.arange(len(dense) - len(sites.nuisance_information), len(dense))
    dense[own, own] += np.abs(gradient[own])
    return dense


def _steadied(here: Approximation, step: float) -> Precision:
    """Return the likelihood's curvature, raised in any group that a step would leave too uncertain.

    A few rows can have negative curvature, and one such group should not shorten the step of all.
    The change need not ascend, but it vanishes as the step shortens, and at the maximum.
    """
    precision, own = here.expected.precision, here.posterior.own
    if not own.size:
        return precision
    # A group's new precision, in coordinates that whiten its present one, is I + change.
    change = step * own.mT @ (precision.blocks - here.sites.precision.blocks) @ own
    (doubtful,) = np.nonzero(np.einsum("gij,gij->g", change, change) > (1 - _LEAST_SHARE) ** 2)
    values, axes = np.linalg.eigh(change[doubtful])
    lacking = np.maximum(_LEAST_SHARE - 1 - values, 0) / step
    whitener, blocks = np.linalg.inv(own[doubtful]), precision.blocks.copy()
    blocks[doubtful] += whitener.mT @ with_eigenvalues(axes, lacking) @ whitener
    return precision._replace(blocks=blocks)


def _raised(root: PriorRoot, sites: Sites, here: Approximation) -> Sites | None:
    """Raise the nuisance parameters' block until what the other weights leave of it is positive.

    That block shapes only the step of the mean. Returns None if the other weights are improper.
    """
    (dense, cross, blocks), p = sites.precision, len(root.lower)
    own = slice(p - len(sites.nuisance_information), p)
    coupling, apart = np.vstack([dense[:, own], flatten(cross[..., own])]), dense.copy()
    apart[own, own] += 1e6 * sites.nuisance_information
    coupling[own] = 0
    given = proper_update(
        root, sites._replace(precision=Precision(apart, cross, blocks)), here.update
    )
    if given is None:
        return None
    lower = root.lower[own, own]
    left = dense[own, own] - coupling.T @ given.posterior.dot(coupling)
    values, axes = np.linalg.eigh(lower.T @ left @ lower)
    extra, shift = np.zeros(dense.shape), sites.shift.copy()
    extra[own, own] = with_eigenvalues(invert_lower(lower).T @ axes, np.maximum(-2 * values, 0))
    shift[:p] += extra @ here.posterior.mean[:p]
    return sites._replace(precision=Precision(dense + extra, cross, blocks), shift=shift)


def gain_left(here: Approximation) -> float:
    """Return what a full step in q, and in the likelihood's own factor, promises to gain."""
    target = _sites_at(here, here.expected.precision)
    return promised_gain(here.posterior, here.sites, target) + here.expected.promised


def promised_gain(q: Gaussian, sites: Sites, target: Sites) -> float:
    """Return half the ELBO's slope on the way from the sites of q to their target.

    That way is the natural gradient, so the slope is δᵀΣδ + ½ tr (ΣΔ)², where Δ is the change in
    precision and δ = (the change in shift) − Δm. A nuisance parameter's variance is not learnt.
    """
    change = target.precision.plus(sites.precision, -1)
    gradient = target.shift - sites.shift - change.dot(q.mean)
    learnt = replace(q, root=q.root[:, : q.root.shape[1] - len(sites.nuisance_information)])
    dense, in_groups = times_root(change, learnt)
    inner, squares = learnt.root.T @ dense, 0.0
    if q.own.size:
        inner += flatten(q.cross).T @ flatten(in_groups)
        squares = np.sum((q.own.mT @ change.blocks @ q.own) ** 2)
        squares += 2 * np.sum((q.own.mT @ in_groups) ** 2)
    squares += np.vdot(inner, inner)
    return 0.5 * float(gradient @ q.dot(gradient) + squares / 2)
