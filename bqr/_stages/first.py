"""Stage 1, the fit of the whole distribution of y, from start to finish."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bqr._data.response import Response
from bqr._data.source import RowSource
from bqr._dependence.measurement import correlation_fitter, measure
from bqr._dependence.variance import Dependence
from bqr._engines.evidence import hyperparameter_root
from bqr._likelihoods.distribution import LOCATION, DistributionModel
from bqr._likelihoods.law import Law
from bqr._likelihoods.observations import Observations
from bqr._maths.distributions import student_factor
from bqr._maths.gaussian import Gaussian
from bqr._stages.averaging import averaged
from bqr._stages.candidate import LONG_STOPPING, Candidate, CandidateFitter, Proposal
from bqr._stages.proposals import patterns
from bqr._stages.selection import select_designs
from bqr._stages.tempering import adjust_for_sampling, effect_of_copies, tempered
from bqr._terms.design import Design
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.refinement import Refiner

_FIRST_ROWS, _FIRST_ROWS_A_WEIGHT, _FIRST_ROWS_A_CELL = 2500, 10, 40
_LONG_TABLE = 16_000
"""With more rows a step is costly, so the ascent stops sooner, and designs are not averaged."""


@dataclass(frozen=True)
class FirstStage:
    """The fitted `law`, which is the average over some `candidates`, with its `model` and its rows.

    `theta` has the hyperparameters by label. `short_bases` and `patterned` name the terms that are
    too coarse, by two checks.
    """

    law: Law
    model: DistributionModel
    data: Observations
    candidates: list[Candidate]
    dependence: Dependence | None
    theta: dict[str, float]
    short_bases: list[str]
    patterned: list[str]

    @property
    def best(self) -> Candidate:
        """The candidate with the most evidence."""
        return self.candidates[0]


def fit_distribution(
    design: Design,
    response: Response,
    source: RowSource,
    hyperpriors: Hyperpriors,
    tick: Callable[[], None],
) -> FirstStage:
    """Maximise the ELBO on the designs that the rows suggest, and average those that are close.

    A long table is first fitted on samples, each of which gives the next its design and its start.
    """
    candidates: list[Candidate] = []
    for rows in _growing(source, design):
        tick()
        fitter = CandidateFitter(rows, response, hyperpriors, 1 / effect_of_copies(rows))
        is_long = rows is not source or len(source.rows.y) > _LONG_TABLE
        if is_long:
            fitter = replace(fitter, stopping=LONG_STOPPING)
        earlier, known = candidates[0] if candidates else None, None
        proposal = earlier.unchanged() if earlier else Proposal(design)
        if rows.rows.sampling.is_dependent:
            fitter, best, known = tempered(fitter, proposal, earlier)
        else:
            best = fitter.fit(proposal, earlier)
        refiner = Refiner(rows.rows)
        candidates = select_designs(fitter, refiner, best, tick, averages=not is_long)
    adjusted = [adjust_for_sampling(candidate, known) for candidate in candidates]
    laws = [
        c.law(with_other_uncertainty(c, q)) for c, (q, _) in zip(candidates, adjusted, strict=True)
    ]
    return combined(candidates, laws, adjusted[0][1], refiner)


def combined(
    candidates: list[Candidate], laws: list[Law], dependence: Dependence | None, refiner: Refiner
) -> FirstStage:
    """Average the candidates' laws, and check the best one."""
    best, log_odds = candidates[0], np.array([candidate.log_odds for candidate in candidates])
    design, law = averaged([c.model.design for c in candidates], laws, log_odds, refiner)
    model, data = best.model, best.likelihood.data
    if design is not data.design:
        model, data = replace(model, design=design), replace(data, design=design)
        dependence = dependence and measure(correlation_fitter(model, data), law)
    theta = {label: value for c in reversed(candidates) for label, value in c.theta.items()}
    short = refiner.too_coarse(best.model.design, best.for_basis_check())
    clear = [name for name, found in patterns(best, refiner)[LOCATION].items() if found.is_clear]
    return FirstStage(law, model, data, candidates, dependence, theta, short, clear)


def with_other_uncertainty(candidate: Candidate, q: Gaussian) -> Gaussian:
    """Add what a Gaussian at one θ leaves out: the uncertainty of θ, and Student's heavier tails.

    Errors go as s, so to integrate over s makes them Student's t, on the rows that the weights
    leave spare. One degree of freedom is that of s itself.
    """
    fitted, joint = candidate.fitted, candidate.joint
    more = hyperparameter_root(fitted.prior, fitted.theta, joint)
    q = q.with_shared_root(np.hstack([q.shared_root(), more])).compressed()
    return q.scaled(
        student_factor(candidate.likelihood.data.total + 1 - joint.degrees_of_freedom())
    )


def _growing(source: RowSource, design: Design) -> Iterator[RowSource]:
    """Yield a small sample, then the rows at hand, and then all, as far as these differ."""
    size = _FIRST_ROWS + _FIRST_ROWS_A_WEIGHT * design.dense_size
    if (sample := source.sample(size, _FIRST_ROWS_A_CELL)) is not source.at_hand:
        yield source.of_sample(sample)
    if not source.at_hand.is_whole:
        yield source.of_sample(source.at_hand)
    yield source
