"""Reading a model's data: its rows, the columns that a ``.`` stands for, and what y can be."""

from dataclasses import replace
from typing import Any

from bqr._data import dask_table
from bqr._data.columns import check_column_count, choose_columns
from bqr._data.domain import Domain
from bqr._data.reading import Reader
from bqr._data.source import RowSource
from bqr._data.tables import as_table, column
from bqr._errors import warn
from bqr._lazy import is_lazy, refuse_lazy
from bqr._stages.domain_reading import Asked, read_domain
from bqr._stages.search import first_design
from bqr._terms.binding import bind, with_curves_in_offsets
from bqr._terms.design import Design
from bqr._terms.dot import with_columns
from bqr._terms.formula import Formula


def read_rows(
    formula: Formula, data: Any, arguments: dict[str, Any], keep_missing: bool
) -> tuple[Formula, RowSource]:
    """Read the rows, and return them with the formula in which any ``.`` has become terms.

    `arguments` has those of `Model` that give a value for each row, such as ``weights``.
    """
    if not is_lazy(data):
        for name, value in arguments.items():
            refuse_lazy(f"{name}= of a table in memory", value, remedy="Call .compute() on it.")
        data = as_table(data)
    if formula.dot is not None:
        formula = _expand_dot(formula, data, arguments, keep_missing)
    reader = _reader(formula, arguments, keep_missing)
    terms = [term.factors for term in formula.terms]
    if is_lazy(data):
        return formula, dask_table.read(reader, data, terms)
    return formula, RowSource.in_memory(reader.read(data), terms)


def read_response(
    formula: Formula, source: RowSource, asked: Asked, priors: Any, calibrate: bool
) -> tuple[Design, Domain]:
    """Bind the terms and read what y can be. Each of the two depends on the other."""
    design = first_design(bind(formula, source.rows), source)
    if not calibrate:
        asked.refuse_in_the_papers_model(design)
        return design, Domain()
    # The user states an amplitude on the scale of the link, so no other link may then be chosen.
    stated = [*(priors or ()), *(h for term in design.terms for h in term.fixed_hyperparameters)]
    has_amplitude = any("amplitude" in str(name) for name in stated)
    domain = read_domain(asked, design, source, has_amplitude)
    if domain.has_ties:
        if domain.offsets:
            formula = with_curves_in_offsets(formula, source.rows)
            design = first_design(bind(formula, source.rows), source)
        # Counts and masses are fitted on a latent scale, where the line of least pinball loss is
        # not one that a user could check.
        design = replace(design, best_lines=False)
    return design, domain


def _expand_dot(
    formula: Formula, data: Any, arguments: dict[str, Any], keep_missing: bool
) -> Formula:
    """Give a term to each usable column that the model does not use in another way."""
    assert formula.dot is not None
    reader = _reader(formula, arguments, keep_missing)
    # A column that is passed as itself, such as weights=data["w"], is used too.
    passed = (getattr(value, "name", None) for value in arguments.values())
    used = {*reader.used, *formula.dot.removed, *(str(n) for n in passed if n is not None)}
    check_column_count(sum(str(name) not in used for name in getattr(data, "columns", ())))
    table = dask_table.preview(reader, data) if is_lazy(data) else data
    for name in formula.dot.removed:
        column(table, name)  # Raises if there is no such column.
    if len(table) and not is_lazy(data) and not (kept := reader.complete(table).kept).all():
        table = table[kept]
    columns = choose_columns(table, used, keep_missing)
    if columns.note and len(table):
        warn(columns.note)
    return with_columns(formula, columns)


def _reader(formula: Formula, arguments: dict[str, Any], keep_missing: bool) -> Reader:
    inputs = formula.inputs
    # A row that lacks its offset cannot be placed on the model's scale, so it is always dropped.
    with_gaps = frozenset(f for f in inputs if keep_missing and f not in formula.offsets)
    return Reader(
        formula.response, formula.censoring, inputs, arguments, with_gaps, formula.is_automatic
    )
