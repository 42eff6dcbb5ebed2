"""Collapsed VB: w is integrated out, and q(f) q(σ) is fitted by damped natural-gradient steps.

A censored row has q(y | f), the truncated asymmetric Laplace at the rate ⟨1/σ⟩. As that follows f,
the row adds ⟨log P⟩ and no more information than its interval holds.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bqr._data.partitions import Partitions
from bqr._engines.evidence import improve
from bqr._engines.expected_loss import ExpectedLoss, Slopes, Totals
from bqr._engines.problem import Estimate, Problem, conjugate_sigma
from bqr._engines.stopping import SHORTEST_STEP, is_top, promised_gain
from bqr._engines.vb import first_sigma
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.gaussian import Gaussian, Sites, Update, update

MOST_ITERATIONS, TOLERANCE = 500, 0.02
_LONGEST_STEP = 0.9
_UNTRIED = 0.5
"""A step that promises less than this share of the tolerance is not worth a pass over a table."""

Question = tuple[Gaussian, float]
"""The q(f) and ⟨1/σ⟩ at which the rows' expected loss is wanted."""


class State(NamedTuple):
    """q(f) with the sites and θ that made it, then q(σ), the bound, and the rows' sums.

    `rate_step` is the wanted change in log⟨1/σ⟩.
    """

    sites: Sites
    theta: np.ndarray
    f: Update
    sigma: InverseGamma | Known
    bound: float
    totals: Totals
    slopes: Slopes
    rate_step: float

    @classmethod
    def of(
        cls,
        problem: Problem,
        sites: Sites,
        theta: np.ndarray,
        f: Update,
        sigma: InverseGamma | Known,
        totals: Totals,
        slopes: Slopes,
    ) -> "State":
        """Find the bound, with q(σ) at its optimum unless rows are censored."""
        prior, n = conjugate_sigma(problem, "collapsed_vb"), totals.exact + totals.censored
        of_intervals, rate_step = 0.0, 0.0
        if totals.censored:
            of_intervals = totals.log_probability - totals.censored * np.log(sigma.mean_inverse)
            rate_step = _rate_step(prior, sigma.mean_inverse, totals)
        elif isinstance(prior, InverseGamma):
            sigma = InverseGamma(prior.shape + n, prior.scale + totals.loss)
        # n log c − n⟨log σ⟩ − ⟨1/σ⟩Σk⟨ρ⟩ − KL(q(f)) − KL(q(σ)) + log p(θ)
        bound = (
            totals.constant
            + of_intervals
            - n * sigma.mean_log
            - sigma.mean_inverse * totals.loss
            - f.divergence()
            - sigma.divergence(prior)  # type: ignore[arg-type]
            + problem.prior.log_hyperprior(theta)
        )
        return cls(sites, theta, f, sigma, bound, totals, slopes, rate_step)

    def moved_sigma(self, step: float) -> InverseGamma | Known:
        """Return q(σ) after a fraction of its step."""
        if isinstance(self.sigma, Known):
            return self.sigma
        return self.sigma._replace(scale=self.sigma.scale * np.exp(-step * self.rate_step))

    def target(self) -> Sites:
        """Return the sites under this q: λ = ⟨1/σ⟩·bend and η = λμ + ⟨1/σ⟩·pull."""
        (bend, pull), beta = self.slopes(), self.sigma.mean_inverse
        gram = bend.scaled(beta)
        return Sites(gram, gram.dot(self.f.posterior.mean) + beta * pull)


def fit(
    problem: Problem, *, max_iterations: int = MOST_ITERATIONS, tolerance: float = TOLERANCE
) -> Estimate:
    """Move the sites towards their targets, until a full step would gain under `tolerance`.

    A step that lowers the bound is cut back, so the bound never falls.
    """
    loss, steps = ExpectedLoss(problem), _steps(problem, max_iterations, tolerance)
    question = next(steps)
    try:
        while True:
            question = steps.send(loss.at(*question))
    except StopIteration as end:
        return end.value


def fit_in_passes(
    problems: Sequence[Problem],
    parts: Partitions[Any],
    poses: Sequence[Callable[[Any], Problem]],
    tick: Callable[..., None],
    *,
    max_iterations: int = MOST_ITERATIONS,
    tolerance: float = TOLERANCE,
) -> list[Estimate]:
    """Take the steps of `fit` on a large table, for all τ in each pass over its `parts`.

    `problems` are posed on a sample, and `poses` pose them on a part.
    """
    room = 4 * len(problems)
    losses = parts.map(partial(_Losses.of, poses, parts.has_room(room))).kept(room)
    steps = [_steps(p, max_iterations, tolerance, _UNTRIED * tolerance) for p in problems]
    questions, estimates = dict(enumerate(map(next, steps))), {}
    while questions:
        answers = losses.total(partial(_answers, questions))
        asked, questions = questions, {}
        for k, (totals, sites) in zip(asked, answers, strict=True):
            try:
                questions[k] = steps[k].send((totals, partial(Sites, *sites)))
            except StopIteration as end:
                estimates[k] = end.value
            tick(f"τ = {problems[k].tau:g}", k in estimates)
    return [estimates[k] for k in range(len(problems))]


class _Losses(NamedTuple):
    """A part's loss for each τ. If none is `kept`, each is made only while it is needed."""

    part: Any
    poses: Sequence[Callable[[Any], Problem]]
    kept: list[ExpectedLoss]

    @classmethod
    def of(cls, poses: Sequence[Callable], keep: bool, part: Any) -> Iterator["_Losses"]:
        yield cls(part, poses, [ExpectedLoss(pose(part)) for pose in poses if keep])


def _answers(questions: dict[int, Question], losses: _Losses) -> list[tuple[Totals, Sites]]:
    answers = []
    for k, question in questions.items():
        loss = losses.kept[k] if losses.kept else ExpectedLoss(losses.poses[k](losses.part))
        totals, slopes = loss.at(*question)
        answers.append((totals, slopes()))
    return answers


def _rate_step(prior: InverseGamma | Known, beta: float, totals: Totals) -> float:
    """Return Newton's step in log β for (a₀ + n) log β − (b₀ + loss)β + Σ⟨log P⟩, n exact rows.

    The update of q(σ) given q(y | f) has the same fixed point, but crawls if most are censored.
    """
    if isinstance(prior, Known):
        return 0.0
    shape = prior.shape + totals.exact
    score = shape - beta * (prior.scale + totals.loss) + totals.rate_score
    return score / (shape + totals.rate_information + abs(score))


def _left(state: State, target: Sites) -> float:
    """Return the gain that the slope promises for a full step of the sites and of q(σ)."""
    gain = promised_gain(state.f.posterior, state.sites, target)
    return gain + 0.5 * state.totals.exact * state.rate_step**2


def _steps(
    problem: Problem, max_iterations: int, tolerance: float, untried: float = 0.0
) -> Generator[Question, tuple[Totals, Slopes], Estimate]:
    """Climb, yielding whenever the rows must be read. A gain below `untried` is left."""
    prior, (theta, sites, _) = problem.prior, problem.start
    f, sigma = update(prior.root(theta), sites), conjugate_sigma(problem, "collapsed_vb")
    if problem.censored is not None:
        sigma = first_sigma(problem, sigma, f.posterior)
    state = State.of(problem, sites, theta, f, sigma, *(yield f.posterior, sigma.mean_inverse))
    trace, step, converged, promised = [state.bound], _LONGEST_STEP, False, np.inf
    while not converged and len(trace) <= max_iterations:
        target, first_try = state.target(), step
        if untried and promised < tolerance and _left(state, target) < untried:
            converged = True
            break
        while True:
            sites = state.sites.towards(target, step)
            f, damping = update(state.f.prior, sites), step / _LONGEST_STEP
            theta, f, promised = improve(prior, state.theta, f, sites, tolerance, damping)
            sigma = state.moved_sigma(step)
            answer = yield f.posterior, sigma.mean_inverse
            trial = State.of(problem, sites, theta, f, sigma, *answer)
            gain = trial.bound - state.bound
            if gain >= 0 or step < SHORTEST_STEP:
                break
            step /= 2
        if np.isnan(gain):
            break
        if gain < 0:
            # No step helps. That is the top only if the slope says that little is left to gain.
            promised += _left(state, target)
            converged = is_top(problem, state.f.posterior, promised, tolerance)
            break
        # A step that was cut back may gain little only because it still overshoots.
        converged = step == first_try and gain < tolerance * step and promised < tolerance
        state, step = trial, min(1.3 * step, _LONGEST_STEP)
        trace.append(state.bound)
    return Estimate(
        state.f.posterior, state.theta, state.sigma, converged, None, np.array(trace), state.sites
    )
