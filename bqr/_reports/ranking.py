"""Which terms and inputs a plot shows if the user names none.

A written formula has the order that the user chose. The order of a table's columns means nothing,
so the ``auto()`` terms are ranked by the sizes of their effects.
"""

import numpy as np

from bqr._data.rows import Rows
from bqr._data.variables import Variable, take
from bqr._maths.linalg import thin
from bqr._posterior.posterior import Posterior
from bqr._reports.inputs import find_input
from bqr._terms.terms import Term

_MOST_ROWS = 2000


def ranked_terms(posterior: Posterior, rows: Rows | None) -> list[Term]:
    """List the other terms in their order, and then the ``auto()`` terms from the most important.

    Importance is measured over the training rows. Without those, the order is the design's.
    """
    design = posterior.design
    if rows is None or not design.auto_terms:
        return list(design.terms)
    chosen = thin(np.arange(len(rows.y)), _MOST_ROWS)
    frame = take(rows.frame, chosen)
    columns = {term.name: own for term, own in zip(design.terms, design.columns, strict=True)}
    sds = {}
    for term in design.auto_terms:
        weights = posterior.weights.means[:, columns[term.name]]
        effects = weights @ term.dense(frame, len(chosen), training=True)
        sds[term.name] = effects.std(axis=1).max()
    return sorted(design.terms, key=lambda term: -sds.get(term.name, np.inf))


def curved_inputs(posterior: Posterior, rows: Rows | None) -> list[str]:
    """Name the columns along which the `ranked_terms` are curves, each once."""
    factors = [factor for term in ranked_terms(posterior, rows) for factor in term.smooth_inputs]
    if rows and posterior.design.auto_terms:
        # A number with two values, such as an indicator, makes a poor axis.
        factors = sorted(dict.fromkeys(factors), key=lambda f: len(np.unique(rows.frame[f])) < 3)
    return list(dict.fromkeys(factor.expression.columns()[0] for factor in factors))


def axis_input(posterior: Posterior, rows: Rows | None, name: str | None) -> Variable | None:
    """Find the input to plot along: that of this `name`, or else the first of `curved_inputs`."""
    if name is None:
        name = next(iter(curved_inputs(posterior, rows)), None)
    return find_input(posterior.design, name)
