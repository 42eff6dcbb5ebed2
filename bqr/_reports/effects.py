"""Each term on its own: centred effects, and coefficients in the user's units.

Both are linear in the weights. A GP's features are not centred, so its mean over its training rows
is first moved into the intercept or, with ``by=``, into its level's coefficient.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from bqr._data.variables import as_table
from bqr._errors import unknown
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import row_norms
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights
from bqr._reports.prediction import (
    INTERVAL,
    beside_inputs,
    check_probability,
    predict,
    summarise_draws,
)
from bqr._terms.design import Design
from bqr._terms.gp_term import GPTerm
from bqr._terms.terms import LinearTerm, Term

Monomial = frozenset[tuple[str, str | None]]
"""A product of raw inputs: (name, None) is a number, and (name, level) is a level's indicator."""


def term_names(design: Design) -> list[str]:
    """Name the terms, the intercept first. The curves of a ``by=`` are one term."""
    return list(dict.fromkeys(map(_family, design.terms)))


def effect(posterior: Posterior, means: np.ndarray, name: str) -> Posterior:
    """Return one term's effect, as curves that read only the inputs of that term."""
    design = posterior.design
    if name not in term_names(design):
        raise unknown("term", name, term_names(design))
    own = [j for j, term in enumerate(design.terms) if _family(term) == name]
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
            alone[0] = -means @ alone
        return (alone - _gp_means(design, means, u, own))[columns]

    terms = tuple(design.terms[j] for j in kept)
    variables = {f: design.variables[f] for term in terms for f in term.factors}
    return replace(
        posterior,
        design=replace(design, terms=terms, variables=variables),
        centre=posterior.centre if own == [0] else 0.0,
        weights=_mapped(posterior.weights, isolate, pooled=columns[-1] >= design.dense_size),
        covariances=[[covariances[j] for j in kept] for covariances in posterior.covariances],
        noncrossing=False,
    )


def effects(
    posterior: Posterior, means: np.ndarray, new: Any, term: Any, ci_prob: float
) -> pd.DataFrame:
    """Tabulate effects: a block for each term, and within it for each τ."""
    table = as_table(new)
    parts = {
        name: effect(posterior, means, name)
        for name in (term_names(posterior.design) if term is None else [term])
    }
    tables = [predict(part, table, ci_prob, False) for part in parts.values()]
    results = {"term": np.repeat(list(parts), len(tables[0]))}
    for name in ("tau", *INTERVAL, "extrapolated"):
        results[name] = np.concatenate([block[name].to_numpy() for block in tables])
    shown = posterior if term is None else parts[term]
    return beside_inputs(shown, table, results, len(parts) * len(posterior.taus))


def coefficients(posterior: Posterior, means: np.ndarray, ci_prob: float) -> pd.DataFrame:
    """Tabulate the linear terms' coefficients for raw inputs: a block for each τ."""
    probability, design = check_probability(ci_prob), posterior.design
    labels, to_raw = _raw_coefficients(design)
    every = range(len(design.terms))
    raw = _mapped(posterior.weights, lambda u: to_raw @ (u + _gp_means(design, means, u, every)))
    if isinstance(raw, DrawnWeights):
        figures = summarise_draws(raw.draws.reshape(-1, *raw.draws.shape[2:]), probability)
    else:
        mean = np.array([q.mean for q in raw.own])
        sd = np.sqrt([row_norms(q.root) for q in raw.own])
        half_width = ndtri(0.5 + probability / 2) * sd
        figures = np.array([mean, sd, mean - half_width, mean + half_width])
    figures *= posterior.scale
    figures[[0, 2, 3], :, 0] += posterior.centre
    table = {"term": labels * len(posterior.taus), "tau": np.repeat(posterior.taus, len(labels))}
    return pd.DataFrame(table | dict(zip(INTERVAL, figures.reshape(4, -1), strict=True)))


def _family(term: Term) -> str:
    return term.family if isinstance(term, GPTerm) else term.name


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


def _gp_means(design: Design, means: np.ndarray, u: np.ndarray, among: Any) -> np.ndarray:
    """Return the linear terms' weights that stand for the training means of some GP terms."""
    moved = np.zeros_like(u)
    for j in among:
        term, columns = design.terms[j], design.columns[j]
        if not isinstance(term, GPTerm):
            continue
        offset, levels = means[columns] @ u[columns], design.columns[_height_term(design, term)]
        if term.level:
            moved[levels.start + term.level - 1] += offset
            continue
        moved[0] += offset
        if term.by:
            # The other levels are differences from the first.
            moved[levels] -= offset
    return moved


def _mapped(
    weights: Weights, linear: Callable[[np.ndarray], np.ndarray], *, pooled: bool = False
) -> Weights:
    """Apply a linear map, which acts on columns, to each τ's posterior.

    `pooled` says that the pooled weights pass through it unchanged. Otherwise it ignores them.
    """
    if isinstance(weights, DrawnWeights):
        draws = weights.draws
        return DrawnWeights(
            linear(draws.reshape(-1, draws.shape[3]).T).T.reshape(*draws.shape[:3], -1)
        )
    mapped = [
        Gaussian(linear(q.mean), linear(q.root), q.pooled_sd if pooled else q.pooled_sd[:0])
        for q in weights.marginals
    ]
    return GaussianWeights(weights.taus, mapped, None)


def _raw_coefficients(design: Design) -> tuple[list[str], sparse.csr_array]:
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
    return list(labels.values()), matrix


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
