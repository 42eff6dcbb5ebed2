"""The variance that a missing input adds to a curve, if the fit saw too few gaps in that input."""

import numpy as np

from bqr._data.rows import Rows
from bqr._data.variables import gap_key, take
from bqr._terms.design import Design
from bqr._terms.gaps import GapTerm
from bqr._terms.kriging import TermCovariance

_MOST_ROWS = 500


def with_gap_variances(
    design: Design, rows: Rows, means: np.ndarray, covariances: list[list[TermCovariance]]
) -> list[list[TermCovariance]]:
    """Fill in the covariance of the term for gaps, in curves that each have a row of `means`.

    An input's variance is the mean square of the change in the curve when the rows lose that input.
    """
    found = [(j, term) for j, term in enumerate(design.terms) if isinstance(term, GapTerm)]
    if not found:
        return covariances
    ((position, gaps),) = found
    # Rows that are evenly spaced in y, by weight, do not depend on the table's order.
    order = np.argsort(rows.y, kind="stable")
    targets = (np.arange(_MOST_ROWS) + 0.5) / _MOST_ROWS * rows.total
    frame = take(rows.frame, order[np.cumsum(rows.counts[order]).searchsorted(targets)])
    changes = {factor: np.zeros((len(means), _MOST_ROWS)) for factor in gaps.unlearnt}
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.takes_new_levels or not (factors := [f for f in term.factors if f in changes]):
            continue
        before = term.dense(frame, _MOST_ROWS, training=True)
        for factor in factors:
            filled = np.full_like(frame[factor], design.variables[factor].fill)
            without = frame | {factor: filled, gap_key(factor): np.ones(_MOST_ROWS, dtype=bool)}
            after = term.dense(without, _MOST_ROWS, training=True)
            changes[factor] += means[:, columns] @ (before - after)
    sds = np.reshape([np.mean(own**2, axis=1) ** 0.5 for own in changes.values()], (-1, len(means)))
    return [
        [c._replace(amplitudes=own) if j == position else c for j, c in enumerate(terms)]
        for terms, own in zip(covariances, sds.T, strict=True)
    ]
