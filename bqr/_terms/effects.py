"""Maps from a design's weights to one term's centred effect, and to the raw coefficients.

Both are linear in the weights. A GP's features are not centred, so its mean over its training rows
is first moved into the intercept or, with ``by=``, into its level's coefficient. The effect of
``z:gp(x)`` is z times its coefficient, and is left as it is.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from bqr._errors import unknown
from bqr._terms.design import Design
from bqr._terms.gp_term import GPTerm
from bqr._terms.terms import LinearTerm

LinearMap = Callable[[np.ndarray], np.ndarray]
"""It acts on a vector of weights, or on a matrix with one in each column. Like a root, that may
leave out the last pooled weights."""
Monomial = frozenset[tuple[str, str | None]]
"""A product of raw inputs: (name, None) is a number, and (name, level) is a level's indicator."""


def effect_names(design: Design) -> list[str]:
    """Name the effects, the intercept first. The curves of a ``by=`` are one effect."""
    return list(dict.fromkeys(term.effect_name for term in design.terms))


def isolated(design: Design, means: np.ndarray, name: str) -> tuple[list[int], LinearMap]:
    """Return the terms that an effect needs, and the map to their weights in that effect."""
    if name not in effect_names(design):
        raise unknown("term", name, effect_names(design))
    own = [j for j, term in enumerate(design.terms) if term.effect_name == name]
    first = design.terms[own[0]]
    heights = [_height_term(design, first)] if isinstance(first, GPTerm) else []
    kept = list(dict.fromkeys([0, *heights, *own]))
    columns = np.concatenate([np.arange(design.size)[design.columns[j]] for j in kept])
    linear = [j for j, term in enumerate(design.terms) if isinstance(term, LinearTerm)]

    def isolate(u: np.ndarray) -> np.ndarray:
        alone = np.zeros_like(u)
        if isinstance(first, LinearTerm):
            u = u + _gp_means(design, means, u, range(len(design.terms)))
        for j in own:
            alone[design.columns[j]] = u[design.columns[j]]
        if own == [0]:
            alone[0] = sum(means[design.columns[j]] @ u[design.columns[j]] for j in linear)
        elif isinstance(first, LinearTerm):
            alone[0] = -means[: len(u)] @ alone
        return (alone - _gp_means(design, means, u, own))[columns[columns < len(u)]]

    return kept, isolate


def per_unit(design: Design) -> tuple[Design, float, str | None]:
    """Turn the design of the effect of ``z:gp(x)`` into that of the coefficient of z.

    Returns it, the factor for its curve, and the name of z. Any other effect is left as it is.
    """
    *others, term = design.terms
    if not isinstance(term, GPTerm) or not term.multipliers:
        return design, 1.0, None
    (z,), curve = term.multipliers, replace(term, multipliers=())
    variables = {factor: design.variables[factor] for factor in curve.factors}
    return replace(design, terms=(*others, curve), variables=variables), 1 / z.spread, z.factor.name


def coefficient_map(design: Design, means: np.ndarray) -> tuple[list[str], LinearMap]:
    """Name the coefficients of the raw inputs, and map the weights to them.

    Each feature Π (x − centre)/spread is multiplied out. A formula that leaves out a lower-order
    term can so gain a coefficient for it, which is listed last.
    """
    features = [
        (start + i, term, label, cell)
        for term, start in zip(design.terms, (c.start for c in design.columns), strict=True)
        if isinstance(term, LinearTerm)
        for i, (label, cell) in enumerate(zip(term.labels(), _cells(term), strict=True))
    ]
    labels: dict[Monomial, str] = {
        cell | {(number.factor.name, None) for number in term.numbers}: label
        for _, term, label, cell in features
    }
    levels = {v.factor.name: v.levels for v in design.variables.values() if v.levels}
    # A first level that has a weight beside the term without it is still reported as the reference.
    for first in [(name, own[0]) for name, own in levels.items()]:
        labels = {m: x for m, x in labels.items() if not (first in m and m - {first} in labels)}
    entries = []
    for column, term, _, cell in features:
        choices = [
            [({(n.factor.name, None)}, 1 / n.spread)]
            + [(set(), -n.centre / n.spread)] * (n.centre != 0)
            for n in term.numbers
        ]
        for choice in itertools.product(*choices):
            monomial = cell.union(*(part for part, _ in choice))
            factor = np.prod([value for _, value in choice])
            for part, sign in _in_contrasts(monomial, labels, levels):
                entries.append((part, column, sign * factor))
    for part, _, _ in entries:
        if part not in labels:
            labels[part] = ":".join(sorted(n if k is None else f"{n}[{k}]" for n, k in part))
    position = {monomial: row for row, monomial in enumerate(labels)}
    parts, columns, values = zip(*entries, strict=True)
    rows = [position[part] for part in parts]
    matrix = sparse.csr_array((values, (rows, columns)), shape=(len(labels), design.size))
    every = range(len(design.terms))
    return list(
        labels.values()
    ), lambda u: matrix[:, : len(u)] @ (u + _gp_means(design, means, u, every))


def _cells(term: LinearTerm) -> Iterator[Monomial]:
    choices = [[(c.factor.name, k) for k in c.levels[c.first :]] for c in term.categories]
    return map(frozenset, itertools.product(*choices))


def _in_contrasts(
    monomial: Monomial, known: dict[Monomial, str], levels: dict[str, tuple[str, ...]]
) -> Iterator[tuple[Monomial, int]]:
    """Write a first level that has no coefficient as 1 minus the other levels."""
    firsts = sorted((n, k) for n, k in monomial if k is not None and k == levels[n][0])
    if monomial in known or not firsts:
        yield monomial, 1
        return
    name, rest = firsts[0][0], monomial - {firsts[0]}
    yield from _in_contrasts(rest, known, levels)
    for level in levels[name][1:]:
        for part, sign in _in_contrasts(rest | {(name, level)}, known, levels):
            yield part, -sign


def _height_term(design: Design, gp: GPTerm) -> int:
    """Find the term that carries a GP's mean: the intercept, or the category of its ``by=``."""
    wanted = [gp.by.name] if gp.by else []
    return next(
        j
        for j, term in enumerate(design.terms)
        if isinstance(term, LinearTerm)
        and not term.numbers
        and [factor.name for factor in term.factors] == wanted
    )


def _gp_means(design: Design, means: np.ndarray, u: np.ndarray, among: Iterable[int]) -> np.ndarray:
    """Return the linear terms' weights that stand for the training means of some GP terms."""
    moved = np.zeros_like(u)
    for j in among:
        term, columns = design.terms[j], design.columns[j]
        if not isinstance(term, GPTerm) or term.multipliers:
            continue
        offset, levels = means[columns] @ u[columns], design.columns[_height_term(design, term)]
        first = len(design.variables[term.by].levels) - len(moved[levels]) if term.by else 1
        if term.level >= first:
            moved[levels.start + term.level - first] += offset
            continue
        moved[0] += offset
        if term.by:
            # The other levels are differences from the first.
            moved[levels] -= offset
    return moved
