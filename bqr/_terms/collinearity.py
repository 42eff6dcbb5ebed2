"""Finding the coefficients that the data cannot determine, because terms are exactly collinear."""

import numpy as np
from scipy import linalg, sparse

from bqr._data.variables import Frame
from bqr._errors import listing
from bqr._terms.design import Design
from bqr._terms.effects import coefficient_map
from bqr._terms.linear_term import LinearTerm

_ZERO_EIGENVALUE = 1e-12
"""Of columns of unit length. Rounding them to float32 leaves about 1e-14."""
_ZERO_COSINE = 1e-4


def collinear_terms(design: Design, frame: Frame, rows: int) -> list[str]:
    """Name the linear terms whose coefficients are not estimable, in one finding or none.

    A coefficient cᵀu of the weights u is estimable if c is orthogonal to the null space of X.
    """
    terms = [term for term in design.terms if isinstance(term, LinearTerm)]
    if sum(len(term.factors) for term in terms) < 2:
        return []
    gram = _gram(terms, frame, rows)
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), rows))
    scaled = gram / np.outer(lengths, lengths)
    null_space = linalg.eigh(scaled, subset_by_value=(-np.inf, _ZERO_EIGENVALUE))[1]
    if not null_space.size:
        return []
    linear = Design(design.formula, design.response, design.variables, tuple(terms))
    labels, to_coefficients = coefficient_map(linear, np.zeros(linear.size))
    c = to_coefficients.toarray() / lengths
    is_aliased = linalg.norm(c @ null_space, axis=1) > _ZERO_COSINE * linalg.norm(c, axis=1)
    aliased = [label for label, found in zip(labels, is_aliased, strict=True) if found]
    if not aliased:
        return []
    owners = {label: term.name for term in terms for label in term.labels()}
    names = dict.fromkeys(owners.get(label, label) for label in aliased)
    return [
        f"The columns of {listing(names)} are exactly collinear, so the data cannot determine the "
        f"coefficients {listing(aliased)}, and their values mean nothing. Predictions at rows like "
        f"the training rows are sound. Leave out a term that the others determine, or merge "
        f"levels until every cell of an interaction has rows."
    ]


def _gram(terms: list[LinearTerm], frame: Frame, rows: int) -> np.ndarray:
    """Return XᵀX. Each term has one entry in a row, so X is sparse if there are many levels."""
    sizes = [term.size for term in terms]
    cells, values = zip(*(term.local(frame, rows, training=True) for term in terms), strict=True)
    columns = np.hstack(cells) + np.cumsum([0, *sizes[:-1]])
    starts = len(terms) * np.arange(rows + 1)
    x = sparse.csr_array((np.hstack(values).ravel(), columns.ravel(), starts), (rows, sum(sizes)))
    if sum(sizes) > 4 * len(terms):
        return (x.T @ x).toarray()
    dense = x.toarray()
    return dense.T @ dense
