"""Binding ``auto()`` terms to the rows, and listing the inputs among which ``.`` searches."""

from typing import NamedTuple

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.rows import Rows
from bqr._data.variables import gap_key
from bqr._terms.auto_term import AutoTerm
from bqr._terms.factors import check_levels_are_groups
from bqr._terms.formula import AutoSpec, Formula, GPSpec, GroupSpec
from bqr._terms.gp_binding import positive_option
from bqr._terms.margins import Curve, Cycle, Levels, Margin

_MOST_LEVELS, _LEVELS_IN_ALL = 150, 1500
"""The most levels that get a weight: in one category, and in all the categories together."""
_MOST_PAIRED_LEVELS = 60
_CALENDAR = (365.25, 7.0, 1.0)
"""The periods that a date may have, in days."""
_MOST_HARMONICS = 48
_FEWEST_LABELS, _ROWS_PER_LABEL = 8, 2.5
"""A number may act as a label if it has this many values, and this many rows for each."""


class SearchSpace(NamedTuple):
    """The margins that may enter pairs, and those that may become `further` terms of their own."""

    paired: tuple[Margin, ...] = ()
    further: tuple[Margin, ...] = ()


class AutoBinder:
    """Makes the margins of some rows' inputs. Terms of one input share its margin."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._margins = rows, dict[Factor, Margin]()
        categories = sum(bool(variable.levels) for variable in rows.variables.values())
        self._most_levels = int(np.clip(_LEVELS_IN_ALL // max(categories, 1), 2, _MOST_LEVELS))

    def term(self, spec: AutoSpec) -> AutoTerm:
        """Bind an ``auto()``. It stays idle until the search gives it a tier."""
        margins = [
            self._margin(factor) if period is None else self._cycle(factor, period)
            for factor, period in zip(spec.inputs, spec.periods, strict=True)
        ]
        return AutoTerm.of(*margins, is_found=spec.is_found)

    def search_space(self, formula: Formula) -> SearchSpace:
        """List what ``.`` may add. A written column may enter pairs, if its term allows that."""
        if formula.dot is None:
            return SearchSpace()
        found = [s.inputs[0] for s in formula.terms if isinstance(s, AutoSpec) and s.is_found]
        excluded = {f for s in formula.terms if isinstance(s, GroupSpec) for f in s.grouping}
        excluded |= {s.inputs[0] for s in formula.terms if isinstance(s, GPSpec) and s.monotone}
        read = (f for spec in formula.terms for f in spec.factors if not f.expression.operation)
        by_name = {factor.name: factor for factor in read if factor not in excluded}
        cycles = [cycle for factor in found for cycle in self._calendar(factor)]
        labels = [margin for factor in found if (margin := self._as_label(factor))]
        paired = [*map(self._margin, by_name.values()), *cycles]
        return SearchSpace(
            tuple(margin for margin in paired if len(margin.degrees(1)) <= _MOST_PAIRED_LEVELS),
            (*cycles, *labels),
        )

    def _observed(self, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the counts of the rows that have an input."""
        frame = self._rows.frame
        has_value = ~frame[gap_key(factor)] if gap_key(factor) in frame else slice(None)
        return frame[factor][has_value], self._rows.counts[has_value]

    def _margin(self, factor: Factor) -> Margin:
        if factor not in self._margins:
            variable, (values, counts) = self._rows.variables[factor], self._observed(factor)
            if variable.levels:
                check_levels_are_groups(factor.name, variable.levels, counts, np.inf)
                self._margins[factor] = Levels.learn(variable, values, counts, self._most_levels)
            else:
                self._margins[factor] = Curve.learn(factor, values, counts)
        return self._margins[factor]

    def _cycle(self, factor: Factor, period: float | str) -> Cycle:
        length = positive_option("period", period, self._rows.variables[factor].kind)
        phases = np.unique(np.round(self._observed(factor)[0] / length % 1, 6) % 1)
        return Cycle(factor, length, int(np.clip(len(phases) // 2, 1, _MOST_HARMONICS)))

    def _calendar(self, factor: Factor) -> list[Cycle]:
        """Return the cycles that a date spans twice, and of which it shows several phases."""
        if self._rows.variables[factor].kind not in ("datetime", "zoned"):
            return []
        times = np.unique(self._observed(factor)[0])
        cycles = [self._cycle(factor, period) for period in _CALENDAR if np.ptp(times) > 2 * period]
        return [cycle for cycle in cycles if cycle.most_degree > 1]

    def _as_label(self, factor: Factor) -> Levels | None:
        """Return a margin with an effect for each value of a number, if that has many ties."""
        margin = self._margin(factor)
        if not isinstance(margin, Curve) or margin.most_degree < _FEWEST_LABELS:
            return None
        values, counts = self._observed(factor)
        if len(values) < _ROWS_PER_LABEL * margin.most_degree:
            return None
        return Levels.learn(self._rows.variables[factor], values, counts, _MOST_LEVELS)
