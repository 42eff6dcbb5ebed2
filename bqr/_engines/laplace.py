"""Fitting the distribution model: Fisher scoring on its lower bound, with a Gaussian posterior.

The bound is ⟨log p(y | weights)⟩ − KL(q ‖ prior) + log p(θ). The mean under q is taken over g,
which keeps s from falling to zero when g can pass through the rows. q's precision is the prior's
plus the Fisher information. Dependent or weighted rows count for less: see `dependence`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._engines.evidence import LEAST_GAIN, Step, improve, shortening
from bqr._engines.step_rules import PLAIN_STEPS, Damped, QuasiNewton
from bqr._maths.gaussian import Sites, Update, update
from bqr._models.dependence import Adjustment, Dependence, Gauge
from bqr._models.distribution import DistributionModel
from bqr._models.observations import Observations
from bqr._terms.prior import Prior

_MOST_STEPS, _MOST_ROUNDS = 200, 4
_MOST_THETA_STEPS, _ROWS_A_WEIGHT, _FAR_STEPS = 6, 25, 2
"""With more rows a weight, θ takes several steps on the same sites, once those are near."""
_SMALL_CHANGE = 0.12
"""In the logarithm of a design effect."""
_SHORTEST_STEP = 1e-4
_LONGEST_GAMMA_MOVE = 10.0
"""A longer trial step could overflow."""
_NEAR = 0.2
"""For each row. A first move that promises less is expected to be taken in full."""
CLOSE_SHARE = 0.15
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
    """Where a climb ended. `prior` is the model's, with the groups' variances as fitted.

    `is_close` is as in `Observations`, where the climb found it so.
    """

    point: Point
    prior: Prior
    sites: Sites
    update: Update
    bound: float
    converged: bool
    dependence: Dependence | None = None
    adjustment: Adjustment | None = None
    is_close: bool = False


class Pause(NamedTuple):
    """After `steps` of a climb that is not done, `ends` says whether to leave it there."""

    steps: int
    ends: Callable[[Summit], bool]


def climb(
    model: DistributionModel,
    data: Observations,
    start: Point,
    tick: Callable[[], None],
    pause: Pause | None = None,
) -> Summit:
    """Climb. If the rows are not a simple sample, measure their dependence and climb in turns.

    Far from the top only one design effect for all weights is safe, since it keeps an objective.
    It is measured about a flexible curve, since a stiff one leaves waves that pass for dependence.
    So only a simple sample's climb may `pause`.
    """
    if data.sampling.is_simple:
        return _climb(model, data, start, tick, None, pause=pause)
    gauge, total, last = Gauge(model, data), data.whole.counts.sum(), None
    first = gauge.measure(start.weights, None) if data.abridged is data else None
    summit = _climb(model, data, start, tick, first, 2 if data.table else PLAIN_STEPS)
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
    pause: Pause | None = None,
) -> Summit:
    """Step θ and then the weights, until neither promises a gain."""
    prior, total = model.prior.reweighted(start.theta, start.weights**2), data.whole.counts.sum()
    point, root, converged = start, prior.root(start.theta), False
    small = min(max(_SMALL_MOVE_A_ROW * total, _SMALL_MOVE[0]), _SMALL_MOVE[1])
    learner = _Learner(data, model.size, max(_SMALL_GAIN, 5 * small), dependence)
    rule: QuasiNewton | Damped | None = None
    ahead, step = None, 1.0

    def summit() -> Summit:
        bound = value - fitted.divergence() + prior.log_hyperprior(theta)
        return Summit(
            point, prior, sites, fitted, bound, converged, dependence, adjusted, data.is_close
        )

    for iteration in range(most_steps):
        tick()
        weights, theta, variance = point
        known = value, gradient = ahead or model.log_likelihood(weights, data, variance)
        gram = model.information(weights, data.expanded, variance=variance)
        adjusted = dependence.adjust(weights, data, gradient, gram) if dependence else None
        pull, bend = (adjusted.gradient, adjusted.gram) if adjusted else (gradient, gram)
        sites = Sites(bend, bend.dot(weights) + pull)
        prior, (theta, fitted, promised) = learner.step(prior, theta, update(root, sites), sites)
        degrees, root = fitted.degrees_of_freedom(), fitted.prior
        if degrees > CLOSE_SHARE * total and not data.is_blurred:
            data = replace(data, is_close=True)
            return _climb(model, data, point, tick, dependence, most_steps, pause)
        point = point._replace(theta=theta)
        move, uphill = fitted.posterior.mean - weights, pull - root.solve(weights)
        if uphill @ move < small * degrees and _is_settled(model, data, move, variance):
            converged = promised < learner.enough
            # If θ could not take the step that it promised, another try will do no better.
            if converged or (iteration >= PLAIN_STEPS and not learner.last.any()):
                break
        if pause and iteration == pause.steps and pause.ends(here := summit()):
            return here

        rule = rule or _step_rule(model, adjusted)
        move, longest = rule.propose(weights, pull, bend, fitted)
        longest = min(longest, _LONGEST_GAMMA_MOVE / np.abs(move[model.gamma]).max())
        fresh = data.sample.features.variance(model.location(fitted.posterior))
        # On a few rows s and the variance of g can swing against each other.
        fresh = fresh if iteration < PLAIN_STEPS else (variance + fresh) / 2
        slope, curvature, ahead = uphill @ move, move @ root.solve(move), None
        is_easy = step == longest == 1 and iteration < PLAIN_STEPS and slope < _NEAR * total
        if is_easy and data.abridged is data and not adjusted:
            # A full step is likely, and what would check it is what the next one needs.
            ahead = model.log_likelihood(weights + move, data, fresh)
            doubt = degrees * np.mean(np.abs(fresh - variance) / (fresh + variance + 1e-300))
            bent = min(ahead[0] - value - gradient @ move + doubt, (ahead[1] - gradient) @ move / 2)
            ahead = ahead if bent + slope - curvature / 2 > LEAST_GAIN * slope else None
        if not ahead:
            # The adjusted likelihood is taken to bend as the rows' own does, in proportion.
            share = move @ bend.dot(move) / (move @ gram.dot(move)) if adjusted else 1.0
            along = bending(model, data, point, move, known)
            step = line_search(along, share, slope, curvature, longest)
        if not step and not rule.retreat():
            break
        point = Point(weights + step * move, theta, fresh)
        if prior.groups:
            prior = prior.reweighted(theta, point.weights**2 + fitted.posterior.variances())
            root = prior.root(theta)
    return summit()


class _Learner:
    """Steps θ on held sites. A step that promises less than `enough` is not waited for."""

    def __init__(
        self, data: Observations, size: int, enough: float, dependence: Dependence | None
    ) -> None:
        self.ceiling, self.enough = np.log(data.most_noise_amplitude), enough
        # Until their dependence is measured, rows would draw θ to a curve through the noise.
        is_known = data.sampling.is_simple or dependence is not None
        self.is_sampled = is_known and data.abridged is not data
        is_long = data.sampling.is_simple and len(data.whole.y) > _ROWS_A_WEIGHT * size
        self.is_long = self.is_sampled or is_long
        self.damping, self.last, self.steps = 1.0, np.zeros(1), 0

    def step(
        self, prior: Prior, theta: np.ndarray, fitted: Update, sites: Sites
    ) -> tuple[Prior, Step]:
        """Take one step, or several if a pass over the rows costs far more than they do."""
        moved = theta
        for _ in range(_MOST_THETA_STEPS if self.is_long else 1):
            before, damping = moved, self.damping if moved is theta else 1.0
            moved, fitted, promised = improve(prior, moved, fitted, sites, 0.05, damping)
            if moved[-1] > self.ceiling:
                prior, moved = holding_last(prior, moved, self.ceiling)
                fitted = update(prior.root(moved), sites)
            is_near = self.steps >= _FAR_STEPS and promised > self.enough
            if moved is before or not (self.is_sampled or is_near):
                break
        # The information is not the rows' own curvature, so θ and the weights can chase each other.
        turned = ((moved - theta) * self.last).sum() < 0
        self.damping = self.damping / 2 if turned else min(1.3 * self.damping, 1)
        self.last, self.steps = moved - theta, self.steps + 1
        return prior, Step(moved, fitted, promised)


def _step_rule(model: DistributionModel, adjusted: Adjustment | None) -> QuasiNewton | Damped:
    if adjusted is None or np.isscalar(adjusted.matrix):
        return QuasiNewton()
    return Damped(slice(model.curves[1].columns.start, model.gamma.stop))


def _is_settled(
    model: DistributionModel, data: Observations, move: np.ndarray, variance: np.ndarray
) -> bool:
    """Check a large table's g row by row: a rare level can be far off while the whole is not."""
    if data.whole.counts.sum() * _SMALL_MOVE_A_ROW <= _SMALL_MOVE[0]:
        return True
    return bool(np.all(data.sample.features.dot(model.lifted(move)[0]) ** 2 <= 0.25 * variance))


def holding_last(prior: Prior, theta: np.ndarray, value: float) -> tuple[Prior, np.ndarray]:
    """Hold the last entry of θ at a value."""
    *others, entry = prior.hyperparameters
    held = replace(prior, hyperparameters=[*others, entry._replace(start=value, free=False)])
    return held, np.append(theta[:-1], value)


def bending(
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


def line_search(
    bent: Callable[[float], float], share: float, slope: float, prior_curvature: float, step: float
) -> float:
    """Return a step that gains enough of what the slope promises, or 0 if there is none."""
    while step > _SHORTEST_STEP:
        gain = share * bent(step) + step * (slope - 0.5 * step * prior_curvature)
        if gain > LEAST_GAIN * step * slope:
            return step
        step *= shortening(gain / (step * slope))
    return 0.0
