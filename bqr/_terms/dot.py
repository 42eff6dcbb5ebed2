"""The ``.`` of a formula: the terms that it starts as, and the formula that it ends as."""

from collections.abc import Sequence

from bqr._data.columns import Columns
from bqr._data.expressions import Factor, quote
from bqr._terms.auto_term import AutoTerm
from bqr._terms.design import Design
from bqr._terms.formula import AutoSpec, Formula, GroupSpec, TermSpec
from bqr._terms.margins import spelling

_MOST_DENSE_LEVELS = 60
"""The largest category becomes a group term if it has more levels, since groups cost less."""


def with_columns(formula: Formula, columns: Columns) -> Formula:
    """Replace a formula's ``.`` by a term for each of the usable columns."""
    assert formula.dot is not None
    levels, terms, written = columns.factors, list[TermSpec](), formula.dot.written
    largest = max(levels, key=levels.__getitem__, default=None)
    for factor, count in levels.items():
        if factor is largest and count > _MOST_DENSE_LEVELS:
            terms.append(GroupSpec((Factor(factor.expression, True),)))
            written += (f"(1 | {quote(factor.name)})",)
        else:
            terms.append(AutoSpec((factor,), (None,), is_found=True))
    dot = formula.dot._replace(written=written, note=columns.note)
    return formula._replace(terms=(*formula.terms, *terms), dot=dot)


def expanded_formula(designs: Sequence[Design]) -> str:
    """Write out the terms that a fit's designs have found, but for the idle ones."""
    formula = designs[0].formula
    if formula.dot is None:
        return formula.text
    # A pair is listed after the terms of its inputs, even if those are idle.
    paired = {f for d in designs for t in d.auto_terms if t.margins[1:] for f in t.factors}
    found = [
        spelling(term.margins, quoted=True)
        for term in sorted(_found(designs), key=lambda term: len(term.margins))
        if not term.is_idle or term.factors[0] in paired
    ]
    terms = dict.fromkeys([*formula.dot.written, *found])
    return f"{formula.dot.response} ~ {' + '.join(terms) or 1}"


def describe_search(designs: Sequence[Design]) -> list[str]:
    """Say in a few sentences what the search has found."""
    notes, dot = [], designs[0].formula.dot
    if dot is not None:
        notes.append(f"The terms that were found: {expanded_formula(designs)}")
    if spread := [term.name for term in designs[0].auto_terms if term.changes_spread]:
        notes.append(f"Of the auto() terms, these can also change the spread: {', '.join(spread)}.")
    active = {f for term in _found(designs) if not term.is_idle for f in term.factors}
    if idle := [t.factors[0].name for t in _found(designs[:1]) if t.factors[0] not in active]:
        notes.append(f"These show no effect of their own, and shrink together: {', '.join(idle)}.")
    return [*notes, dot.note] if dot and dot.note else notes


def _found(designs: Sequence[Design]) -> list[AutoTerm]:
    """List the ``auto()`` terms that came from the ``.``."""
    return [term for design in designs for term in design.auto_terms if term.is_found]
