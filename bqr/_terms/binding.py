"""Binding a formula's terms to the training rows, and laying out their weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.rows import Rows
from bqr._data.variables import Frame
from bqr._maths.linalg import generalised_inverse
from bqr._terms.auto_binding import AutoBinder
from bqr._terms.bases import distinct_rows
from bqr._terms.design import Design
from bqr._terms.formula import AutoSpec, Formula, GPSpec, GroupSpec, LinearSpec
from bqr._terms.gaps import GapTerm
from bqr._terms.gp_binding import bind_gp
from bqr._terms.gp_term import GPTerm
from bqr._terms.group_binding import bind_groups
from bqr._terms.linear_term import LinearTerm
from bqr._terms.terms import Term

_FEWEST_BLOCKS, _FEWEST_BLOCKED_WEIGHTS = 6, 50
"""Weights are laid out in blocks only above these sizes. Below, dense algebra is as quick."""
_AMPLE_POINTS, _FEWEST_POINTS = 300, 16
"""The basis points that all one-input GPs share at the start, and the fewest that each gets."""
_COLLINEAR = 0.1
"""An eigenvalue of the linear features' correlation below which their own priors are too tight."""


def bind(formula: Formula, rows: Rows) -> Design:
    """Bind a formula to the rows that it is fitted to."""
    binder = AutoBinder(rows)
    terms = _with_smaller_bases(list(_bind_terms(formula, rows, binder)), rows.frame)
    if any(variable.fill is not None for variable in rows.variables.values()):
        terms.append(GapTerm.bind(rows))
    order = tuple(dict.fromkeys(term.effect_name for term in terms))
    terms, blocked = _blocks_last(terms)
    design = Design(formula, rows.response, rows.variables, tuple(terms), None, blocked, order)
    if refusal := design.refusal(len(rows.y)):
        raise ValueError(refusal)
    labels = {f: rows.frame[f] for f, variable in rows.variables.items() if variable.levels}
    groups = {f.name: codes for f, codes in labels.items() if f in design.groupings}
    rows.sampling.check_groups(groups, list(labels.values()))
    return replace(
        design,
        collinear=_collinear_covariance(design, rows),
        search_space=binder.search_space(formula),
    )


def with_curves_in_offsets(formula: Formula, rows: Rows) -> Formula:
    """Give each offset that varies a ``gp()``, which shrinks away where it is not needed.

    A count's spread, and the chance of a zero, change with its exposure. So its quantiles are not
    in proportion to that.
    """
    read = {term.inputs for term in formula.terms if isinstance(term, GPSpec)}
    varied = [f for f in formula.offsets if np.ptp(rows.frame[f]) and (f,) not in read]
    return formula._replace(terms=(*formula.terms, *(GPSpec((f,), adaptive=False) for f in varied)))


def _blocks_last(terms: list[Term]) -> tuple[list[Term], int]:
    """Put last the terms whose weights are laid out in blocks, and count those terms.

    They are the terms of the one category, or set of categories, that splits the most weights.
    """
    families: dict[tuple[Factor, ...], list[Term]] = {}
    for term in terms:
        if term.split_by:
            families.setdefault(term.split_by, []).append(term)
    large = [f for f in families.values() if max(t.block_range.stop for t in f) >= _FEWEST_BLOCKS]
    family = max(large, key=lambda own: sum(term.size for term in own), default=[])
    if sum(term.size for term in family) <= _FEWEST_BLOCKED_WEIGHTS:
        return terms, 0
    others = [term for term in terms if not any(term is own for own in family)]
    return others + [term.in_blocks() for term in family], len(family)


def _collinear_covariance(design: Design, rows: Rows) -> np.ndarray | None:
    """Return the extra prior covariance that nearly collinear linear terms need, if any.

    An ordinary effect along a direction in which the inputs hardly vary needs large coefficients.
    """
    dense = design.terms[: len(design.terms) - design.blocked]
    terms = [term for term in dense if isinstance(term, LinearTerm)]
    linear = replace(design, terms=tuple(terms), blocked=0)
    numbers = [number for term in terms for number in term.numbers]
    if not numbers or (linear.size == 2 and len(numbers) == 1):
        return None
    features = linear.features(rows.frame, len(rows.y), training=True)
    return generalised_inverse(features.gram(rows.counts / rows.total).dense, below=_COLLINEAR)


def _with_smaller_bases(terms: list[Term], frame: Frame) -> list[Term]:
    """Start many smooths on small bases, since a fit costs the cube of their total size."""
    smooths = {
        j: t
        for j, t in enumerate(terms)
        if isinstance(t, GPTerm) and t.automatic and len(t.numbers) == 1 and not t.by
    }
    size = max(_AMPLE_POINTS // max(len(smooths), 1), _FEWEST_POINTS)
    for j, term in smooths.items():
        if term.size > size:
            terms[j] = term.resized(distinct_rows(term.inputs(frame)), size, np.ones(1))
    return terms


def _bind_terms(formula: Formula, rows: Rows, binder: AutoBinder) -> Iterator[Term]:
    """Bind each specification in turn. One may give several terms, as a ``by=`` does."""
    variables, frame, counts = rows.variables, rows.frame, rows.counts
    present = {
        frozenset(factor.name for factor in spec.factors)
        for spec in formula.terms
        if isinstance(spec, LinearSpec)
    }
    bound: set[frozenset[tuple[str, str]]] = set()
    names: Counter[str] = Counter()
    for spec in formula.terms:
        if isinstance(spec, LinearSpec):
            # A by=g adds C(g), which the formula may already hold as g.
            key = frozenset((factor.name, variables[factor].kind) for factor in spec.factors)
            if key not in bound:
                bound.add(key)
                yield LinearTerm.bind(spec, variables, frame, counts, present)
        elif isinstance(spec, AutoSpec):
            yield binder.term(spec)
        elif isinstance(spec, GroupSpec):
            yield from bind_groups(spec, variables, frame, counts)
        elif isinstance(spec, GPSpec):
            name = spec.name
            names[name] += 1
            if names[name] > 1:
                name += f" #{names[name]}"
            has_margin = any(
                isinstance(other, GPSpec)
                and not other.multipliers
                and (other.inputs, other.period, other.by) == (spec.inputs, spec.period, spec.by)
                for other in formula.terms
            )
            yield from bind_gp(spec, name, variables, frame, counts, has_margin)
