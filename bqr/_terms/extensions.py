"""The ways in which a design's ``auto()`` terms can grow, and the prior odds against each.

A `curve` is numbered as in `AutoTerm.tiers`: 0 for the location g, 1 for log s, and 2 for the skew.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._data.variables import Frame
from bqr._terms.auto_term import AutoTerm, Tier
from bqr._terms.design import Design
from bqr._terms.margins import Cycle, Margin, is_number_as_label

_FIRST_DEGREES = {(0, 1): 9, (0, 2): 5, (1, 1): 4, (1, 2): 3}
"""The degree at which a term enters, by the curve and by its number of inputs."""
_LARGEST_FIRST_SIZE, _LARGEST_SIZE = 48, 200
_SMALL_SD = 0.02
_PENALTY_PER_WEIGHT = 0.03
"""A penalty in log odds. Of two extensions that explain the same, the smaller is quicker."""
_FIRST_SPREADS, _FIRST_SKEWS = (6, 30), (3, 8)
"""For log s and the skew: how many of the strongest terms start there, and their most levels."""


class Extension(NamedTuple):
    """New tiers for a `term` in one `curve`, up to each of some `degrees`. The term may be new.

    The `family` is "column", "pair", "further" (a cycle, or a number as a label) or "detail".
    Extensions of one family have the same prior odds.
    """

    term: AutoTerm
    curve: int
    degrees: tuple[int, ...]
    family: str

    @property
    def size(self) -> int:
        """The number of new weights."""
        return self.term.count(self.degrees[-1]) - self.term.count(self.term.degree(self.curve))

    def variances(self) -> list[np.ndarray]:
        """Return each tier's prior variances, at an amplitude of 1."""
        lows = self.term.degree(self.curve), *self.degrees
        return [self.term.variances(*ends) for ends in zip(lows, self.degrees, strict=False)]

    def features(self, frame: Frame) -> np.ndarray:
        """Return the new functions times their prior sds, as (function, row)."""
        functions = self.term.functions(frame, self.term.degree(self.curve), self.degrees[-1])
        functions *= np.sqrt(np.concatenate(self.variances()))[:, None]
        return functions


class Odds:
    """The prior odds of extensions to one curve of a design.

    Each family has an unknown share of real members, with a uniform prior. So if k of m are in, the
    odds against one more are (m − k)/(k + 1), which allows for the size of the search (Scott and
    Berger 2010).
    """

    def __init__(self, design: Design, curve: int) -> None:
        terms, (paired, further) = design.auto_terms, design.search_space
        self._included = Counter(_family(term) for term in terms if term.tiers[curve])
        self._included["detail"] = sum(len(term.tiers[curve][2:]) for term in terms)
        self._members = Counter(map(_family, terms))
        self._members["pair"] = max(self._members["pair"], math.comb(len(paired), 2))
        self._members["further"] = max(self._members["further"], len(further))
        self._members["detail"] = self._included["detail"] + len(terms)

    def log_odds_against(self, extension: Extension) -> float:
        """Return the log odds against an extension. A written term needs no evidence to enter g."""
        if extension.term.is_idle and not extension.term.is_found and not extension.curve:
            return -np.inf
        included = self._included[extension.family]
        log_odds = math.log(max(self._members[extension.family] - included, 1) / (included + 1))
        if extension.family == "column":
            return max(log_odds, 0.0)
        return max(log_odds, 1.0) + _PENALTY_PER_WEIGHT * extension.size

    def record(self, extension: Extension) -> None:
        """Count an extension as made, which lowers the odds against the rest of its family."""
        self._included[extension.family] += 1


def of_present_terms(design: Design, curve: int) -> Iterator[Extension]:
    """Yield the next tiers of each term."""
    return filter(None, (_next_extension(term, curve) for term in design.auto_terms))


def of_further_terms(design: Design, curve: int) -> Iterator[Extension]:
    """Yield the cycles, and the numbers as labels, that are not yet terms."""
    names = {term.name for term in design.terms}
    for margin in design.search_space.further:
        term = AutoTerm.of(margin)
        if term.name not in names and (not curve or isinstance(margin, Cycle)):
            yield from filter(None, [_next_extension(term, curve)])


def of_pair(design: Design, curve: int, a: Margin, b: Margin) -> Extension | None:
    """Return a new interaction, unless a term already crosses its inputs or it is too large."""
    for term in design.terms:
        if isinstance(term, AutoTerm):
            if {id(a), id(b)} == set(map(id, term.margins)):
                return None
        elif term.smooth_inputs and {a.factor, b.factor} <= set(term.factors):
            return None
    return _next_extension(AutoTerm.of(a, b), curve)


def found_weights(design: Design) -> int:
    """Count the weights that the search has added to g, which are limited by their cost.

    The first two tiers of each column and of each written term are not counted. Nor is the largest
    term for a number as a label, since it alone could leave no room for pairs.
    """
    terms = design.auto_terms
    first = (term for term in terms if _family(term) == "column" or not term.is_found)
    free = sum(term.count(term.tiers[0][:2][-1].degree if term.tiers[0] else 1) for term in first)
    labels = (term.size for term in terms if is_number_as_label(term.margins[0]))
    return sum(term.size for term in terms) - free - max(labels, default=0)


def margins_to_pair(design: Design) -> list[Margin]:
    """List the margins that may enter pairs, with those of the strongest terms first."""
    sds = {id(t.margins[0]): _amplitude(t) for t in design.auto_terms if len(t.margins) == 1}
    return sorted(design.search_space.paired, key=lambda margin: -sds.get(id(margin), np.inf))


def extended(design: Design, chosen: Sequence[tuple[Extension, Sequence[float]]]) -> Design:
    """Apply some extensions, each with the sds at which its new tiers start."""
    terms = {term.name: term for term in design.auto_terms}
    for extension, sds in sorted(chosen, key=lambda pair: pair[0].curve):
        term = terms.get(extension.term.name, extension.term)
        tiers = list(term.tiers)
        tiers[extension.curve] += tuple(map(Tier, extension.degrees, sds))
        # A quantile is written in the functions of g, so g must have all those of log s.
        if not tiers[0]:
            first = _next_extension(term, 0) or extension
            tiers[0] = tuple(Tier(degree, _SMALL_SD) for degree in first.degrees)
        if tiers[0][-1].degree < extension.degrees[-1]:
            tiers[0] += (Tier(extension.degrees[-1], _SMALL_SD),)
        terms[term.name] = replace(term, tiers=tuple(tiers))
    return _with_auto_terms(design, terms)


def with_first_spreads(design: Design) -> Design:
    """Put the strongest one-input terms in log s and in the skew, as a start for the first fit."""
    single = [term for term in design.auto_terms if len(term.margins) == 1 and not term.is_idle]
    terms = {term.name: term for term in design.auto_terms}
    for rank, term in enumerate(sorted(single, key=_amplitude, reverse=True)):
        spread, skew = (rank < n and term.count(1) <= m for n, m in (_FIRST_SPREADS, _FIRST_SKEWS))
        if spread and (first := _next_extension(term, 1)):
            in_spread = tuple(Tier(degree, 0.1 / j) for j, degree in enumerate(first.degrees, 1))
            in_skew = (Tier(1, _SMALL_SD),) if skew else ()
            tiers = term.tiers[0], in_spread, in_skew
            terms[term.name] = replace(term, tiers=tiers)
    return _with_auto_terms(design, terms)


def without_auto_terms(design: Design) -> Design:
    """Return the design with only its other terms."""
    return design.with_terms([None if isinstance(t, AutoTerm) else t for t in design.terms])


def _with_auto_terms(design: Design, terms: dict[str, AutoTerm]) -> Design:
    """Replace terms by name. New ones go last among the dense terms, and last in tables."""
    first, names = len(design.terms) - design.blocked, {term.name for term in design.auto_terms}
    new = [term for name, term in terms.items() if name not in names]
    dense = [terms[t.name] if isinstance(t, AutoTerm) else t for t in design.terms[:first]]
    order = (*design.order, *(term.name for term in new))
    return replace(design, terms=(*dense, *new, *design.terms[first:]), order=order)


def _amplitude(term: AutoTerm) -> float:
    """Return the starting sd of a term's whole effect on g."""
    return math.hypot(*(tier.sd for tier in term.tiers[0]))


def _family(term: AutoTerm) -> str:
    margin, *others = term.margins
    is_further = margin.period or is_number_as_label(margin)
    return "pair" if others else "further" if is_further else "column"


def _next_extension(term: AutoTerm, curve: int) -> Extension | None:
    """Return a term's first two tiers in a curve, or else one that about triples its size."""
    if low := term.degree(curve):
        highest = min(3 * low if len(term.margins) == 1 else 2 * low - (low > 2), term.most_degree)
        is_allowed = highest > low and term.count(highest) <= _LARGEST_SIZE
        return Extension(term, curve, (highest,), "detail") if is_allowed else None
    highest = min(_FIRST_DEGREES[curve, len(term.margins)], term.most_degree)
    while highest > 1 and term.count(highest) > _LARGEST_FIRST_SIZE:
        highest -= 1
    if term.count(highest) > _LARGEST_SIZE and term.is_found:
        return None
    return Extension(term, curve, (1, highest) if highest > 1 else (1,), _family(term))
