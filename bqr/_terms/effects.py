"""Maps from a design's weights to one term's centred effect, and to the raw coefficients.

Both are sparse matrices. A GP's features are not centred, so its mean over its training rows
is first moved into the intercept or, with ``by=``, into its level's coefficient. The effect of
``z:gp(x)`` is z times its coefficient, and is left as it is.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from bqr._errors import unknown
from bqr._terms.auto_term import AutoTerm
from bqr._terms.design import Design
from bqr._terms.gaps import GapTerm
from bqr._terms.gp_term import GPTerm
from bqr._terms.linear_term import LinearTerm
from bqr._terms.terms import Term

Monomial = frozenset[tuple[str, str | None]]
"""A product of raw inputs: (name, None) is a number, and (name, level) is a level's indicator."""


def effect_names(design: Design) -> list[str]:
    """Name the effects, the intercept first. The curves of a ``by=`` are one effect."""
    return list(dict.fromkeys(term.effect_name for _, term in _as_listed(design) if term.is_shown))


def _as_listed(design: Design) -> list[tuple[int, Term]]:
    """Return each term with its position in the design, in the order of the formula."""
    ranks = {name: rank for rank, name in enumerate(design.order)}
    return sorted(enumerate(design.terms), key=lambda pair: ranks.get(pair[1].effect_name, 0))


def isolated(
    design: Design, means: np.ndarray, name: str
) -> tuple[list[int], Design, sparse.csr_array]:
    """Return the positions of the terms that an effect needs, their design, and a map of weights.

    The map takes the weights of the whole design to those at which the smaller one gives the
    centred effect. `means` has each feature's mean over the training rows.
    """
    if name not in effect_names(design):
        raise unknown("term", name, effect_names(design))
    own = [j for j, term in enumerate(design.terms) if term.effect_name == name]
    first = design.terms[own[0]]
    kept = sorted({0, *own, *([_height_term(design, first)] if isinstance(first, GPTerm) else [])})
    # The term for gaps says where the others have no value.
    gaps = [j for j, term in enumerate(design.terms) if isinstance(term, GapTerm) and term.learnt]
    if gaps and set(first.factors) & set(design.terms[gaps[0]].factors):
        kept = sorted({*kept, *gaps})
    matrix = _selection(design, own)
    if isinstance(first, LinearTerm):
        # The intercept's effect is the mean of all the linear terms, and each loses its own.
        linear = [j for j, term in enumerate(design.terms) if isinstance(term, LinearTerm)]
        mean = means @ _selection(design, linear) if own == [0] else -means @ matrix
        matrix = sparse.vstack([sparse.csr_array(mean[None]), matrix[1:]], "csr")
        matrix = matrix + matrix @ _gp_means(design, means, range(len(design.terms)))
    else:
        matrix = matrix - _gp_means(design, means, own)
    part = design.with_terms([term if j in kept else None for j, term in enumerate(design.terms)])
    read = [t for t in part.terms if t is first or not isinstance(t, GapTerm)]
    part = replace(part, variables={f: design.variables[f] for t in read for f in t.factors})
    matrix = matrix[_positions(design, kept)]
    if matrix[: part.dense_size, design.dense_size :].nnz:
        # Centring has mixed the blocks' weights into the dense ones, so all are taken as dense.
        return kept, replace(part, blocked=0), matrix
    # Spread the terms' weights out to their places, since a block may have some that no term uses.
    every = range(len(kept))
    return kept, part, _selection(part, every)[:, _positions(part, every)] @ matrix


def per_unit(design: Design) -> tuple[Design, float, str | None]:
    """Turn the design of the effect of ``z:gp(x)`` into that of the coefficient of z.

    Returns it, the factor for its curve, and the name of z. Any other effect is left as it is.
    """
    term = next((t for t in design.gp_terms if t.multipliers), None)
    if term is None:
        return design, 1.0, None
    (z,), curve = term.multipliers, replace(term, multipliers=())
    variables = {factor: design.variables[factor] for factor in curve.factors}
    terms = tuple(curve if own is term else own for own in design.terms)
    return replace(design, terms=terms, variables=variables), 1 / z.spread, z.factor.name


def coefficient_map(design: Design, means: np.ndarray) -> tuple[list[str], sparse.csr_array]:
    """Name the coefficients of the raw inputs, and map the weights to them.

    Each feature Π (x − centre)/spread is multiplied out. A formula that leaves out a lower-order
    term can so gain a coefficient for it, which is listed last.
    """
    features = [
        (column, term, label, cell)
        for j, term in _as_listed(design)
        if isinstance(term, LinearTerm)
        for column, label, cell in zip(
            _positions(design, [j]), term.labels(), _cells(term), strict=True
        )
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
    centring = _gp_means(design, means, range(len(design.terms)))
    return list(labels.values()), matrix + matrix @ centring


def _cells(term: LinearTerm) -> Iterator[Monomial]:
    """Yield the product of indicators that goes with each weight of a linear term."""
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


def _gp_means(design: Design, means: np.ndarray, among: Iterable[int]) -> sparse.csr_array:
    """Map the weights to those of linear terms that stand for some GP terms' training means."""
    rows, columns, values = [np.empty(0, int)], [np.empty(0, int)], [np.empty(0)]
    for j in among:
        term = design.terms[j]
        if isinstance(term, AutoTerm | GapTerm):
            own = _positions(design, [j])
            rows.append(np.zeros(len(own), int))
            columns.append(own)
            values.append(means[own])
        if not isinstance(term, GPTerm) or term.multipliers:
            continue
        own, levels = _positions(design, [j]), _positions(design, [_height_term(design, term)])
        first = len(design.variables[term.by].levels) - len(levels) if term.by else 0
        # If the first level has no weight, the others are differences from it.
        targets = levels[[term.level - first]] if term.level >= first else np.append(0, levels)
        signs = np.append(1, -np.ones(len(targets) - 1))
        rows.append(targets.repeat(len(own)))
        columns.append(np.tile(own, len(targets)))
        values.append(np.outer(signs, means[own]).ravel())
    entries = np.concatenate(values), (np.concatenate(rows), np.concatenate(columns))
    return sparse.csr_array(entries, (design.size, design.size))


def _positions(design: Design, terms: Iterable[int]) -> np.ndarray:
    """Return the positions of some terms' weights among all."""
    return np.concatenate([np.r_[design.columns[j]] for j in terms])


def _selection(design: Design, terms: Iterable[int]) -> sparse.csr_array:
    """Return the diagonal matrix that keeps some terms' weights, and makes the rest zero."""
    kept = _positions(design, terms)
    return sparse.csr_array((np.ones(len(kept)), (kept, kept)), (design.size, design.size))
