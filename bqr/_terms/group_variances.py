"""The sds and the correlations of a fitted group term, in the data's units."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from bqr._maths.linalg import row_norms
from bqr._terms.group_terms import GroupCurves, GroupedTerm, GroupLines
from bqr._terms.kriging import TermCovariance
from bqr._terms.terms import Term


def describe_population(
    term: Term, covariance: TermCovariance, unit: float
) -> Iterator[tuple[str, str, str, float]]:
    """Yield the grouping, the statistic, the effect and the value of a term's sds and correlations.

    A height is taken at the mean of each number, and a slope is for one of that number's units.
    `unit` is the scale of the curve on which the term acts.
    """
    if not isinstance(term, GroupedTerm) or not covariance.variance:
        return
    grouping = term.grouping.name
    if not isinstance(term, GroupLines):
        name = f"curve in {term.factors[0].name}" if isinstance(term, GroupCurves) else "height"
        yield grouping, "sd", name, unit * covariance.variance**0.5
        return
    root = covariance.axes * covariance.amplitudes
    sds = np.sqrt(row_norms(root))
    names = ["height", *(f"slope in {number.factor.name}" for number in term.numbers)]
    spreads = [1.0, *(number.spread for number in term.numbers)]
    (varied,) = np.nonzero(sds > 1e-6 * sds.max())
    for j in varied:
        yield grouping, "sd", names[j], unit * sds[j] / spreads[j]
    for i, j in combinations(varied, 2):
        correlation = root[i] @ root[j] / sds[i] / sds[j]
        yield grouping, "correlation", f"{names[i]}, {names[j]}", correlation
