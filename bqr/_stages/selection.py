"""The one loop over designs: propose, fit, and keep those of which the evidence is close."""

from collections.abc import Callable, Iterator

from bqr._stages.candidate import Candidate, CandidateFitter, Proposal
from bqr._stages.proposals import proposals
from bqr._terms.foci import AVERAGING_MARGIN
from bqr._terms.refinement import Refiner

MOST_FITS = 16


def select_designs(
    fitter: CandidateFitter,
    refiner: Refiner,
    first: Candidate,
    tick: Callable[[], None],
    averages: bool,
) -> list[Candidate]:
    """Fit what the best candidate proposes, until it has no more. Returns those to average.

    Candidates with one key are one model, so a later one replaces an earlier one if its ELBO is
    higher, or if it only has larger bases. One with more ``auto()`` terms replaces them all: it
    holds the others as special cases, and a term in doubt enters by degrees through its amplitude.
    Unless the caller `averages` them, designs that seem no better are not fitted at all.
    """
    pool, close = {first.proposal.key: first}, AVERAGING_MARGIN * averages
    pending: dict[tuple, Iterator[Proposal]] = {
        first.proposal.key: proposals(first, refiner, close)
    }
    tried, fits = set(), 0
    while fits < MOST_FITS:
        if (key := max(pool, key=lambda key: pool[key].log_odds)) not in pending:
            break
        if (proposal := next(pending[key], None)) is None:
            del pending[key]
        elif proposal.key == key or (key, proposal.key) not in tried:
            tick()
            found, rival, fits = fitter.fit(proposal, pool[key]), pool.get(proposal.key), fits + 1
            # The way back would lead to the same fit.
            tried |= {(key, proposal.key), (proposal.key, key)}
            if proposal.extent != pool[key].proposal.extent:
                pool.clear()
            if rival is None or found.log_odds > rival.log_odds or not proposal.theta:
                pool[proposal.key] = found
                pending[proposal.key] = proposals(found, refiner, close)
    ranked = sorted(pool.values(), key=lambda candidate: -candidate.log_odds)
    return [c for c in ranked if c.log_odds >= ranked[0].log_odds - AVERAGING_MARGIN] or ranked[:1]
