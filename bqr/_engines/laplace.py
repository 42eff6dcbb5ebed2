"""Fitting the distribution model: Fisher scoring on its lower bound, with a Gaussian posterior.

The bound is ⟨log p(y | weights)⟩ − KL(q ‖ prior) + log p(θ). The mean under q is taken over g,
which keeps s from falling to zero when g can pass through the rows. q's precision is the prior's
plus the Fisher information. Dependent or weighted rows count for less: see `dependence`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._engines.evidence import improve
from bqr._maths.gaussian import Sites, Update, apply_covariance, update
from bqr._models.dependence import Adjustment, Dependence, Gauge
from bqr._models.distribution import LEAST_SCALE, DistributionModel
from bqr._models.observations import Observations
from bqr._terms.prior import Prior

_MOST_STEPS, _MOST_ROUNDS = 200, 4
_PLAIN_STEPS, _MEMORY = 4, 3
_SMALL_CHANGE = 0.12
"""In the logarithm of a design effect."""
_SHORTEST_STEP = 1e-4
_LONGEST_MOVE = 0.5
"""Of log s, k or γ, where the likelihood is adjusted, and so is no guide far away."""
_LONGEST_GAMMA_MOVE = 10.0
"""A longer trial step could overflow."""
_CLOSE_SHARE = 0.15
"""With more degrees of freedom a row than this, g all but meets the rows, as if they were tied."""
_SMALL_GAIN = 0.3
"""In the bound. A step of θ that promises less is taken, but is not waited for."""
_SMALL_MOVE, _SMALL_MOVE_A_ROW = (0.02, 0.1), 5e-7
"""A squared move of the weights, in posterior sds, for each degree of freedom. The last move is
made too, and the more rows there are, the nearer to the top it lands."""


class Point(NamedTuple):
    """The weights, θ, and the variance of g at each sampled row."""

    weights: np.ndarray
    theta: np.ndarray
    variance: np.ndarray


class Summit(NamedTuple):
    """Where a climb ended. `prior` is the model's, with the groups' variances as fitted."""

    point: Point
    prior: Prior
    sites: Sites
    update: Update
    bound: float
    converged: bool
    dependence: Dependence | None = None
    adjustment: Adjustment | None = None


def climb(
    model: DistributionModel, data: Observations, start: Point, tick: Callable[[], None]
) -> Summit:
    """Climb. If the rows are not a simple sample, measure their dependence and climb in turns.

    Far from the top only one design effect for all weights is safe, since it keeps an objective.
    It is measured about a flexible curve, since a stiff one leaves waves that pass for dependence.
    """
    if data.sampling.is_simple:
        return _climb(model, data, start, tick, None)
    gauge, total, last = Gauge(model, data), data.whole.counts.sum(), None
    first = gauge.measure(start.weights, None) if data.abridged is data else None
    summit = _climb(model, data, start, tick, first, _PLAIN_STEPS)
    for _ in range(_MOST_ROUNDS):
        found = gauge.measure(summit.point.weights, summit.update.posterior)
        if last and np.abs(np.log(found.effects / last.effects)).max() < _SMALL_CHANGE:
            break
        last = gauge.in_full(summit.point.weights, found)
        summit = _climb(model, data, summit.point, tick, last)
        if last.effects.max() * model.size < _SMALL_CHANGE * total:
            # The curves can take too little of the noise to change the measurement.
            break
    return summit


def _climb(
    model: DistributionModel,
    data: Observations,
    start: Point,
    tick: Callable[[], None],
    dependence: Dependence | None,
    most_steps: int = _MOST_STEPS,
) -> Summit:
    """Step θ and then the weights, until neither promises a gain."""
    point, prior = start, model.prior.reweighted(start.theta, start.weights**2)
    root, converged, damping, last = prior.root(point.theta), False, 1.0, 0 * point.theta
    longest, before = 1.0, np.zeros(model.size)
    small = np.clip(_SMALL_MOVE_A_ROW * data.whole.counts.sum(), *_SMALL_MOVE)
    trail: list[tuple[np.ndarray, np.ndarray]] = []
    for iteration in range(most_steps):
        tick()
        weights, theta, variance = point
        value, gradient = model.log_likelihood(weights, data, variance)
        gram = model.information(weights, data.expanded, variance=variance)
        adjusted = dependence.adjust(weights, data, gradient, gram) if dependence else None
        pull, bend = (adjusted.gradient, adjusted.gram) if adjusted else (gradient, gram)
        sites = Sites(bend, bend.dot(weights) + pull)
        moved, fitted, promised = improve(prior, theta, update(root, sites), sites, 0.05, damping)
        # The information is not the rows' own curvature, so θ and the weights can chase each other.
        damping = damping / 2 if (moved - theta) @ last < 0 else min(1.3 * damping, 1)
        theta, last = moved, moved - theta
        is_close = fitted.degrees_of_freedom() > _CLOSE_SHARE * data.whole.counts.sum()
        if is_close and not data.rounding:
            data = replace(data, rounding=LEAST_SCALE**2)
            return _climb(model, data, point, tick, dependence, most_steps)
        if theta[-1] > np.log(data.most_noise_amplitude):
            prior, theta = _holding_last(prior, theta, np.log(data.most_noise_amplitude))
            fitted = update(prior.root(theta), sites)
        point, root = point._replace(theta=theta), fitted.prior
        move, uphill = fitted.posterior.mean - weights, pull - root.solve(weights)
        is_small = uphill @ move < small * fitted.degrees_of_freedom()
        if is_small and _is_settled(model, data, move, variance):
            converged = promised < max(_SMALL_GAIN, 5 * small)
            # If θ could not take the step that it promised, another try will do no better.
            if converged or (iteration >= _PLAIN_STEPS and not last.any()):
                break

        first_step, share = 1.0, 1.0
        if adjusted is None or np.isscalar(adjusted.matrix):
            trail = [*trail[-_MEMORY:], (weights, pull)]
            move = _quasi_newton(trail, fitted) if iteration >= _PLAIN_STEPS and trail[1:] else move
        else:
            turned = move @ (root.solve(before) + bend.dot(before)) < 0
            longest, before = longest / 2 if turned else min(1.3 * longest, 1), move
            reach = np.abs(move[model.curves[1].columns.start : model.gamma.stop]).max()
            first_step = min(longest, _LONGEST_MOVE / reach)
        if adjusted:
            # The adjusted likelihood is taken to bend as the rows' own does, in proportion.
            share = move @ bend.dot(move) / (move @ gram.dot(move))
        first_step = min(first_step, _LONGEST_GAMMA_MOVE / np.abs(move[model.gamma]).max())
        bent = _bending(model, data, point, move, (value, gradient))
        step = _line_search(bent, share, uphill @ move, move @ root.solve(move), first_step)
        if not step and (iteration < _PLAIN_STEPS or len(trail) < 2):
            break
        trail = trail if step else []
        fresh = data.sample.features.variance(model.location(fitted.posterior))
        # On a few rows s and the variance of g can swing against each other.
        variance = fresh if iteration < _PLAIN_STEPS else (variance + fresh) / 2
        point = Point(weights + step * move, theta, variance)
        if prior.groups:
            prior = prior.reweighted(theta, point.weights**2 + fitted.posterior.variances())
            root = prior.root(theta)
    bound = value - fitted.divergence() + prior.log_hyperprior(theta)
    return Summit(point, prior, sites, fitted, bound, converged, dependence, adjusted)


def _is_settled(
    model: DistributionModel, data: Observations, move: np.ndarray, variance: np.ndarray
) -> bool:
    """Check a large table's g row by row: a rare level can be far off while the whole is not."""
    if data.whole.counts.sum() * _SMALL_MOVE_A_ROW <= _SMALL_MOVE[0]:
        return True
    return bool(np.all(data.sample.features.dot(model.lifted(move)[0]) ** 2 <= 0.25 * variance))


def _holding_last(prior: Prior, theta: np.ndarray, value: float) -> tuple[Prior, np.ndarray]:
    """Hold the last entry of θ at a value."""
    *others, entry = prior.hyperparameters
    held = replace(prior, hyperparameters=[*others, entry._replace(start=value, free=False)])
    return held, np.append(theta[:-1], value)


def _bending(
    model: DistributionModel,
    data: Observations,
    point: Point,
    move: np.ndarray,
    known: tuple[float, np.ndarray],
) -> Callable[[float], float]:
    """Return the log likelihood along a move, less its tangent. The sampled rows show that well."""
    (weights, _, variance), near = point, data.abridged
    value, gradient = known if near is data else model.log_likelihood(weights, near, variance)

    def bent(step: float) -> float:
        there = model.log_likelihood(weights + step * move, near, variance, slopes=False)[0]
        return there - value - step * gradient @ move

    return bent


def _line_search(
    bent: Callable[[float], float], share: float, slope: float, prior_curvature: float, step: float
) -> float:
    """Return a step that gains a quarter of what the slope promises, or 0 if there is none."""
    while step > _SHORTEST_STEP:
        gain = share * bent(step) + step * (slope - 0.5 * step * prior_curvature)
        if gain > 0.25 * step * slope:
            return step
        # Go to the top of the parabola with this slope and gain, within limits.
        step *= np.clip(0.5 / (1 - gain / (step * slope)), 0.2, 0.7) if gain > -np.inf else 0.2
    return 0.0


def _quasi_newton(trail: list[tuple[np.ndarray, np.ndarray]], fitted: Update) -> np.ndarray:
    """Correct the scoring step by L-BFGS, from the last few weights and their gradients.

    Under a wrong formula or law the rows bend unlike the information, and scoring alone crawls.
    """
    weights, gradients = map(np.array, zip(*trail, strict=True))
    steps = np.diff(weights, axis=0)
    changes = np.array(list(map(fitted.prior.solve, steps))) - np.diff(gradients, axis=0)
    pairs = [(s, y) for s, y in zip(steps, changes, strict=True) if s @ y > 0]
    move, shares = gradients[-1] - fitted.prior.solve(weights[-1]), []
    for s, y in reversed(pairs):
        shares.append(s @ move / (s @ y))
        move = move - shares[-1] * y
    move = apply_covariance(fitted.posterior, move)
    for (s, y), share in zip(pairs, reversed(shares), strict=True):
        move = move + (share - y @ move / (s @ y)) * s
    return move
