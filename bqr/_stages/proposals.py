"""The designs to try after a fit: more terms, other foci, larger bases, and finer detail."""

from collections.abc import Iterator

import numpy as np

from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, scale_basis_size
from bqr._likelihoods.expected_distribution import NOISELESS_LOG_SCALE
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.residuals import levels, normal_scores, spread_scores, without_leverage
from bqr._stages.candidate import Candidate, Proposal
from bqr._stages.search import extended_designs
from bqr._terms.design import Design
from bqr._terms.foci import MOST_FOCI, FociChoice, FocusSearch, TermLikelihood
from bqr._terms.gp_prior import FLAT_LENGTHSCALE
from bqr._terms.kernels import Focus
from bqr._terms.patterns import Pattern, find_pattern
from bqr._terms.refinement import LARGEST_BASIS, Refiner

_FEWEST_TO_ADAPT = 8
_FOCUS_LENGTHSCALE, _AMPLE = 0.4, 0.5
"""Where a new focus's lengthscale starts, and the amplitude of a curve that may have detail."""
_POINTS_A_HALF_CYCLE = 2.5
_SLOW = 3
"""A curve follows so many half cycles from its usual start, so these need no other."""


def proposals(candidate: Candidate, refiner: Refiner, close: float) -> Iterator[Proposal]:
    """Yield them one by one, since a better fit makes the rest needless.

    Foci are proposed even if their log odds seem to be lower, by up to `close`.
    """
    yield from extended_designs(candidate)
    # All of g's come first, since a burst in s could pass for a peak in g and then hide it.
    for curve in (LOCATION, LOG_SCALE):
        yield from _other_foci(candidate, refiner, curve, close)
        found = patterns(candidate, refiner)[curve]
        # A wave takes a large basis, so only the clearest is tried, if any basis can hold it.
        fine = [name for name, p in found.items() if _SLOW < p.half_cycles < LARGEST_BASIS]
        if name := max(fine, key=lambda name: found[name].excess, default=None):
            waves = {name: found[name].half_cycles}
            yield _with_waves(candidate, refiner, curve, waves)
        if peaks := {name: p.peak for name, p in found.items() if p.peak}:
            yield from _with_peaks(candidate, refiner, curve, peaks)
    design = candidate.model.design
    if (larger := refiner.enlarged(design, candidate.for_basis_check())) is not design:
        yield Proposal(larger, {}, candidate.proposal.waves)


def patterns(candidate: Candidate, refiner: Refiner) -> list[dict[str, Pattern]]:
    """Find the one-input terms along which the scores of g, and of log s, hold a pattern."""
    if not candidate.patterns:
        candidate.patterns.extend(_find_patterns(candidate, refiner))
    return candidate.patterns


def _find_patterns(candidate: Candidate, refiner: Refiner) -> list[dict[str, Pattern]]:
    rows, data, design = refiner.rows, candidate.likelihood.data, candidate.model.design
    terms = [term for term in design.gp_terms if len(term.numbers) == 1]
    only_location = candidate.model.location_hyperpriors.only_location
    # Dependent noise, uneven weights and yes-or-no rows make waves and peaks of their own.
    if not terms or not rows.sampling.is_simple or only_location:
        return [{}, {}]
    block = data.at_hand()
    curves = candidate.curves_at(block.features)
    if np.median(curves[LOG_SCALE]) < NOISELESS_LOG_SCALE:
        return [{}, {}]
    ends = data.response.widen_heaps(block.ends)
    if block.features.group_count:
        # A group's own weights take most from its precise rows, which would pass for a wave in s.
        own = candidate.model.curve_posteriors(candidate.fitted.posterior)[LOCATION].given_shared()
        sd = np.sqrt(block.features.variance(own))
        ends = without_leverage(ends, curves[LOCATION], sd * np.exp(-curves[LOG_SCALE]))
    found = levels(Noise(candidate.gamma), ends, curves)
    inputs = [(t, t.inputs(rows.frame)[:, 0], t.rows(rows.frame)) for t in terms]
    return [
        {
            term.name: pattern
            for term, x, own in inputs
            if (pattern := find_pattern(x, refiner.distinct(term)[:, 0], rows.counts[own], z[own]))
            and (pattern.is_clear or len(terms) == 1)
        }
        for z in (normal_scores(found).mean(axis=0), spread_scores(found).mean(axis=0))
    ]


def _adaptive_names(candidate: Candidate, design: Design) -> set[str]:
    """Name the terms that may have foci."""
    main = candidate.model.location_hyperpriors
    return {
        term.name
        for term in design.gp_terms
        if main.adaptive
        and term.adaptive
        and term.size >= _FEWEST_TO_ADAPT
        and not {"lengthscale", f"{term.name} lengthscale"} & set(main.user_priors)
    }


def _other_foci(candidate: Candidate, refiner: Refiner, j: int, close: float) -> Iterator[Proposal]:
    """Search each term of a curve. Every term's first finding makes one proposal, and so on."""
    curve, fitted = candidate.model.curves[j], candidate.fitted
    findings, adaptive = {}, _adaptive_names(candidate, curve.design)
    places = {t.name: at for t, at in zip(curve.design.terms, curve.design.places, strict=True)}
    for term in curve.design.gp_terms:
        if term.name in adaptive:
            place = places[term.name].moved(curve.columns.start, curve.slots.start)
            inputs, theta = refiner.distinct(term)[:, 0], fitted.theta[curve.entries]
            likelihood = TermLikelihood.of(fitted.update, place)
            search = FocusSearch(term, j != LOCATION, inputs, curve.prior, theta, likelihood)
            findings[term.name] = search.run(len(candidate.model.design.gp_terms), close)
    for k in range(max(map(len, findings.values()), default=0)):
        chosen = {name: found[k] for name, found in findings.items() if k < len(found)}
        yield from _refocused(candidate, refiner, j, chosen)


def _with_peaks(
    candidate: Candidate, refiner: Refiner, j: int, peaks: dict[str, Focus]
) -> Iterator[Proposal]:
    """Add a focus at each peak. A peak in g must not be taken for outliers, so it starts afresh."""
    chosen, adaptive = {}, _adaptive_names(candidate, candidate.model.design)
    for term in candidate.model.design.gp_terms:
        if term.name in peaks and term.name in adaptive:
            own = [f for f in term.basis.geometry.foci if f.of_spread == (j != LOCATION)]
            if len(term.basis.geometry.foci) < MOST_FOCI:
                theta = np.log([_AMPLE, 1.0, *[_FOCUS_LENGTHSCALE] * (1 + len(own))])
                chosen[term.name] = FociChoice((*own, peaks[term.name]), theta)
    for proposal in _refocused(candidate, refiner, j, chosen):
        yield proposal._replace(fresh=j == LOCATION, keeps_outliers=j == LOCATION)


def _refocused(
    candidate: Candidate, refiner: Refiner, j: int, chosen: dict[str, FociChoice]
) -> Iterator[Proposal]:
    """Give terms the foci that were chosen for a curve, beside those of the other curve."""
    design = changed = candidate.model.design
    fit, name = candidate.for_basis_check()[j], candidate.model.curves[j].name
    theta: dict[str, float] = {}
    for term in design.gp_terms:
        if term.name not in chosen:
            continue
        found, of_spread = chosen[term.name], j != LOCATION
        at_foci = {
            focus: length if of_spread else FLAT_LENGTHSCALE
            for focus, length in zip(
                term.basis.geometry.foci, fit.kernels[term.name][2:], strict=True
            )
            if focus.of_spread != of_spread
        }
        own = [focus._replace(of_spread=of_spread) for focus in found.foci]
        at_foci |= zip(own, np.exp(found.theta[2:]), strict=True)
        foci = tuple(sorted(at_foci, key=lambda focus: focus.of_spread))
        kernel = np.array([*np.exp(found.theta[:2]), *map(at_foci.get, foci)])
        new = refiner.focused(term, foci, fit._replace(kernels={term.name: kernel}))
        changed = refiner.swapped(changed, term, new)
        kinds = ["amplitude", *(f"lengthscale {at}".strip() for at, _ in new.lengthscale_units())]
        theta |= {f"{term.name} {name}{k}": t for k, t in zip(kinds, np.log(kernel), strict=True)}
    if changed is not design:
        yield Proposal(changed, theta, candidate.proposal.waves)


def _with_waves(candidate: Candidate, refiner: Refiner, j: int, waves: dict[str, int]) -> Proposal:
    """Give each wave a basis that can hold it, and start from a lengthscale of half a cycle."""
    design = changed = candidate.model.design
    name = candidate.model.curves[j].name
    theta: dict[str, float] = {}
    for term in design.gp_terms:
        if term.name in waves:
            size = int(_POINTS_A_HALF_CYCLE * waves[term.name])
            if j == LOG_SCALE:
                size = size**2 // scale_basis_size(size, 1)
            changed = refiner.swapped(changed, term, refiner.at_least(term, size))
            theta[f"{term.name} {name}lengthscale"] = -np.log(max(waves[term.name], 10))
            theta[f"{term.name} {name}amplitude"] = np.log(_AMPLE)
    found = candidate.proposal.waves | {(j, name) for name in waves}
    return Proposal(changed, theta, found, fresh=j == LOCATION, keeps_outliers=j == LOCATION)
