"""The few figures about the training rows that reports and plots need, when the rows are gone."""

import numpy as np

from bqr._data.expressions import Expression, Factor
from bqr._data.rows import Rows
from bqr._data.variables import Variable, is_missing, take
from bqr._maths.linalg import chunks
from bqr._posterior.record import Digest, Record
from bqr._terms.design import Design


def inputs(design: Design) -> list[Variable]:
    """List the columns that the terms read, each as it is before any transform."""
    found: dict[Factor, Variable] = {}
    for factor in [*(f for term in design.terms for f in term.factors), *design.formula.offsets]:
        if factor not in design.variables:
            continue
        if factor.expression.operation is None:
            found[factor] = design.variables[factor]
            continue
        for name in factor.expression.columns():
            bare = Factor(Expression(name))
            found.setdefault(bare, Variable(bare, "number"))
    return list(found.values())


def digest_of(design: Design, record: Record) -> Digest:
    """Return the digest that was saved with a fit, or compute it from the rows."""
    if record.digest is not None:
        return record.digest
    rows, problems = record.rows, record.problems
    assert rows is not None and problems is not None
    return Digest(
        _feature_means(design, rows),
        np.reshape([_range(variable, rows) for variable in inputs(design)], (-1, 3)),
        np.array(rows.total),
        np.array([np.average(p.rows.row_scale, weights=p.rows.counts) for p in problems.on_sample]),
    )


def total_rows(design: Design, record: Record) -> float:
    """Count the training rows by their weights, without going through them."""
    return record.rows.total if record.rows else float(digest_of(design, record).total)


def _feature_means(design: Design, rows: Rows) -> np.ndarray:
    sums = np.zeros(design.size)
    for part in chunks(len(rows.y), design.width, 2**22):
        features = design.features(take(rows.frame, part), part.stop - part.start, training=True)
        sums += features.collect(rows.counts[part])
    for term, columns in zip(design.terms, design.columns, strict=True):
        sums[columns] /= rows.counts[term.rows(rows.frame)].sum()
    return sums


def _range(variable: Variable, rows: Rows) -> np.ndarray:
    """Find the ends, and the typical value: the commonest level, or a median that occurs."""
    values = variable.read(rows.table)
    values, counts = values[seen := ~is_missing(values)], rows.counts[seen]
    if variable.kind == "category":
        typical = np.bincount(values, counts).argmax()
    else:
        typical = np.quantile(values, 0.5, weights=counts, method="inverted_cdf")
    return np.array([values.min(), typical, values.max()], dtype=float)
