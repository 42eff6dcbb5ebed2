"""Binding a group term to the rows: finding its groups, and choosing the basis of their curves."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._terms.bases import distinct_rows
from bqr._terms.factors import Number
from bqr._terms.formula import GroupSpec
from bqr._terms.gp_binding import bind_gp
from bqr._terms.group_terms import FEWEST_CURVE_POINTS, GroupCurves, GroupLines, GroupTerm
from bqr._terms.grouping import Grouping
from bqr._terms.terms import Term


def bind_groups(
    spec: GroupSpec, variables: Mapping[Factor, Variable], frame: Frame, counts: np.ndarray
) -> Iterator[Term]:
    """Bind all that the formula says of one grouping."""
    grouping = Grouping.learn(spec.grouping, variables, frame, counts)
    groups, curve = len(grouping.cells), spec.curve
    written = [factor.name for factor in spec.slopes] + ([curve.name] if curve else [])
    family = f"({' + '.join(written) or 1} | {grouping.name})"
    # As a gp() holds a straight line, a group's curve holds that group's line.
    straight = dict.fromkeys(spec.slopes + (curve.inputs if curve and not curve.period else ()))
    numbers = tuple(Number.learn(factor, frame[factor], counts) for factor in straight)
    name = f"({' + '.join(factor.name for factor in straight) or 1} | {grouping.name})"
    if not written:
        yield GroupTerm(name, grouping)
        return
    terms: list[Term] = [GroupLines(name, grouping, family, numbers)]
    if curve:
        (gp,) = bind_gp(curve, family, variables, frame, counts, has_margin=False)
        curves = GroupCurves(family, grouping, gp)
        if gp.automatic:
            # The basis grows with the root of the number of rows in a group.
            size = min(max(2 + 1.5 * (counts.sum() / groups) ** 0.5, FEWEST_CURVE_POINTS), gp.size)
            size = min(int(size), curves.largest_basis)
            gp = gp.resized(distinct_rows(gp.inputs(frame)), size, np.ones(1))
        terms.append(replace(curves, curve=gp))
    yield from terms
