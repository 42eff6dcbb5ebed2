"""Changing the bases of a design's GPs: enlarging one that is too small, and following foci."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._maths.linalg import thin
from bqr._terms.bases import InducingBasis, distinct_rows
from bqr._terms.design import Design
from bqr._terms.gp_binding import first_spline_size
from bqr._terms.gp_term import GPTerm
from bqr._terms.group_terms import GroupCurves
from bqr._terms.kernels import Focus
from bqr._terms.prior import Prior
from bqr._terms.terms import Term

LARGEST_BASIS = 500
_GROWTH = 1.6
"""The factor by which a basis is enlarged in one step."""
_ROWS_PER_POINT = 3
_PROBES = 100
_MOST_LOST = 0.1
"""The share of the posterior variance that a basis may leave out."""


class FittedCurve(NamedTuple):
    """What the check of a basis needs from a fitted curve.

    `kernels` has each GP's amplitude and then its lengthscales, by name. `precision` is the mean
    precision of a row. `basis_size` is as in `Term.in_curve`, for a curve whose bases are smaller
    than the design's.
    """

    kernels: dict[str, np.ndarray]
    precision: float
    degrees_of_freedom: float
    basis_size: Callable[[int, int], int] | None = None


def kernels_of(prior: Prior, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Return the amplitude and then the lengthscales of each term that has a lengthscale."""
    return {
        name: np.exp(theta[prior.entries[name, "amplitude"][-1:] + entries])
        for (name, kind), entries in prior.entries.items()
        if kind == "lengthscale"
    }


class Refiner:
    """Checks the bases of a design's GPs on some rows, and makes larger or refocused ones."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._distinct: dict[str, np.ndarray] = {}

    def distinct(self, term: GPTerm) -> np.ndarray:
        """Return a term's distinct inputs."""
        if term.name not in self._distinct:
            self._distinct[term.name] = distinct_rows(term.inputs(self.rows.frame))
        return self._distinct[term.name]

    def enlarged(
        self, design: Design, fits: list[FittedCurve], *, move_anchors: bool = True
    ) -> Design:
        """Enlarge the bases that are too coarse for any of some `fits`.

        With `move_anchors`, a basis of several inputs is also rebuilt if its lengthscales are far
        from those of the first fit. Returns the same design if there is nothing to change.
        """
        better = design
        for term in design.terms:
            if isinstance(term, GPTerm) and term.basis.kind != "exact":
                # A larger basis may reveal a focus, which makes any further growth unnecessary.
                twice = int(_GROWTH * int(_GROWTH * term.size))
                largest = min(twice, LARGEST_BASIS) if term.adaptive else LARGEST_BASIS
                better = self.swapped(better, term, self._grown(term, fits, move_anchors, largest))
            elif isinstance(term, GroupCurves):
                curve = self._grown(term.curve, fits[:1], False, self._largest_for(term))
                if curve is not term.curve:
                    better = self.swapped(better, term, replace(term, curve=curve))
        return better

    def too_coarse(self, design: Design, fits: list[FittedCurve]) -> list[str]:
        """Name the terms whose bases fail the check."""
        curves = [(t, fits) for t in design.terms if isinstance(t, GPTerm)]
        curves += [
            (term.curve, fits[:1])
            for term in design.terms
            if isinstance(term, GroupCurves) and term.curve.size < self._resolved_by(term)
        ]
        return [term.name for term, own in curves if self._is_too_coarse(term, own)]

    def focused(self, term: GPTerm, foci: tuple[Focus, ...], fit: FittedCurve) -> GPTerm:
        """Return a term with other foci, on a basis that is large enough for a `fit` with them."""
        size = first_spline_size(self._rows_of(term)) if term.automatic else term.size
        new = term.focused(foci, self.distinct(term), size, fit.kernels[term.name][1:])
        # A focus that is still far from its place would ask for a needlessly large basis.
        largest = min(int(_GROWTH * max(_GROWTH * size, term.size)), LARGEST_BASIS)
        return self._grown(new, [fit], False, largest)

    def at_least(self, term: GPTerm, size: int) -> GPTerm:
        """Return a one-input term on at least so many points, as far as that is allowed."""
        if not term.automatic or term.size >= (size := min(size, LARGEST_BASIS)):
            return term
        return term.resized(self.distinct(term), size, np.ones(1))

    def holding(self, designs: list[Design]) -> Design:
        """Return one design that can represent them all: each term has its most foci and points."""
        terms: list[Term | None] = []
        for versions in zip(*(design.terms for design in designs), strict=True):
            term = max(versions, key=lambda own: (len(own.foci), own.size))
            if isinstance(term, GPTerm) and term.size < (size := max(t.size for t in versions)):
                lengthscales = np.full(len(term.lengthscale_units()), 0.5)
                term = term.resized(self.distinct(term), size, lengthscales)
            terms.append(term)
        same = (design for design in designs if all(map(operator.is_, design.terms, terms)))
        return next(same, None) or designs[0].with_terms(terms)

    def swapped(self, design: Design, old: Term, new: Term) -> Design:
        """Put one term in the place of another, unless the design would pass a limit."""
        if new is old:
            return design
        larger = design.with_terms([new if term is old else term for term in design.terms])
        return design if larger.refusal(len(self.rows.y)) else larger

    def _grown(
        self, term: GPTerm, fits: list[FittedCurve], move_anchor: bool, largest: int
    ) -> GPTerm:
        """Enlarge one term's basis until it passes the check, up to the `largest` size."""
        distinct, size, anchor = self.distinct(term), term.size, fits[0].kernels[term.name][1:]
        has_several_inputs = isinstance(term.basis, InducingBasis)
        if isinstance(term.basis, InducingBasis):
            if not move_anchor:
                anchor = term.basis.anchor
            elif _differ(term.basis.anchor, anchor):
                term = term.resized(distinct, size, anchor)
        while term.automatic and size < largest and self._is_too_coarse(term, fits):
            size = min(int(size * _GROWTH), largest)
            term = term.resized(distinct, size, anchor)
            # Several inputs' lengthscales are learnt more cheaply before the basis grows again.
            if has_several_inputs:
                break
        return term

    def _resolved_by(self, term: GroupCurves) -> int:
        """Return the largest basis that the rows of an average group can determine."""
        return int(self.rows.total / term.groups / _ROWS_PER_POINT)

    def _largest_for(self, term: GroupCurves) -> int:
        return min(term.largest_basis, self._resolved_by(term))

    def _rows_of(self, term: GPTerm) -> float:
        return self.rows.counts[term.rows(self.rows.frame)].sum()

    def _is_too_coarse(self, term: GPTerm, fits: list[FittedCurve]) -> bool:
        """Say whether the basis leaves out too much, beside the posterior variance.

        With λ the precision of a row, this compares Σ λ·(variance that the basis leaves out) with Σ
        λ·(posterior variance), which is the fit's degrees of freedom.
        """
        if term.basis.kind == "exact":
            return False
        # Most of the error can lie in the few rows near a focus.
        count = _PROBES * (4 if term.basis.geometry.foci else 1)
        probes, rows = thin(self.distinct(term), max(count, 2 * term.size + 1)), self._rows_of(term)
        for fit in fits:
            is_coarsened = fit.basis_size and len(term.numbers) == 1
            basis = (term.coarsened(fit.basis_size)[0] if is_coarsened else term).basis  # type: ignore[arg-type]
            amplitude, lengthscales = fit.kernels[term.name][0], fit.kernels[term.name][1:]
            lost = rows * fit.precision * amplitude**2 * basis.error(probes, lengthscales)
            if lost > _MOST_LOST * fit.degrees_of_freedom:
                return True
        return False


def _differ(anchor: np.ndarray, lengthscale: np.ndarray) -> bool:
    """Say whether an input that matters has a lengthscale far from its anchor."""
    old, new = 1 / anchor, 1 / lengthscale
    return bool(np.linalg.norm(new - old) > 0.25 * np.linalg.norm(new))
