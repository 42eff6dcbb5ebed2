"""The sds and the correlations of a fitted group term, in the data's units."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from bqr._maths.linalg import row_norms
from bqr._terms.group_terms import GroupCurves, Grouped, GroupLines
from bqr._terms.kriging import TermCovariance
from bqr._terms.terms import Term


def describe_population(
    term: Term, covariance: TermCovariance, unit: float
) -> Iterator[tuple[str, str, str, float]]:
    """Yield the grouping, the statistic, the effect and the value of a term's sds and correlations.

    A height is taken at the mean of each number, and a slope is for one of that number's units.
    """
    if not isinstance(term, Grouped) or not covariance.variance:
        return
    grouping = term.grouping.name
    if not isinstance(term, GroupLines):
        name = f"curve in {term.factors[0].name}" if isinstance(term, GroupCurves) else "height"
        yield grouping, "sd", name, unit * covariance.variance**0.5
        return
    root = covariance.axes * covariance.amplitudes
    sds, names = (
        np.sqrt(row_norms(root)),
        ["height", *(f"slope in {n.factor.name}" for n in term.numbers)],
    )
    (varied,) = np.nonzero(sds > 1e-6 * sds.max())
    for j in varied:
        yield grouping, "sd", names[j], unit * sds[j] / (term.numbers[j - 1].spread if j else 1)
    for i, j in combinations(varied, 2):
        yield (
            grouping,
            "correlation",
            f"{names[i]}, {names[j]}",
            root[i] @ root[j] / sds[i] / sds[j],
        )
