"""Checking each GP's basis against a fit, and enlarging it when it is too small."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._design.design import Design
from bqr._design.gp_term import GPTerm
from bqr._design.sample import Sample
from bqr._gp.bases import InducingBasis, distinct_rows, thin
from bqr._gp.prior import Prior

LARGEST_BASIS = 500
_GROWTH = 1.6
_PROBES = 100
_MOST_TESTED_ROWS = 50_000


class Fitted(NamedTuple):
    """What the check needs from a fitted curve.

    `precision` is the mean precision of a row, and `freedom` the effective number of weights.
    """

    prior: Prior
    theta: np.ndarray
    precision: float
    freedom: float


class Refiner:
    """Enlarges the bases of a design, and records the terms that would need more than the limit."""

    def __init__(self, design: Design, sample: Sample) -> None:
        self.sample = sample
        self.short: list[str] = []
        terms = [term for term in design.terms if isinstance(term, GPTerm)]
        self._distinct = {term.name: distinct_rows(term.inputs(sample.frame)) for term in terms}

    def refine(self, design: Design, fits: list[Fitted], rough: list[str]) -> Design | None:
        """Return a better design, or None if this one will do.

        `rough` names the terms whose residuals hold a pattern; the first fit sets the anchors.
        """
        self.short, changed = [], False
        for position, term in enumerate(design.terms):
            if not isinstance(term, GPTerm) or term.basis.kind == "exact":
                continue
            better = self._improve(term, fits, term.name in rough)
            if better is not term:
                terms = (*design.terms[:position], better, *design.terms[position + 1 :])
                larger = replace(design, terms=terms)
                if larger.refusal(len(self.sample.y)):
                    self.short.append(term.name)
                else:
                    design, changed = larger, True
        return design if changed else None

    def _improve(self, term: GPTerm, fits: list[Fitted], rough: bool) -> GPTerm:
        distinct = self._distinct[term.name]
        anchor = fits[0].prior.values(fits[0].theta, term.name, "lengthscale")
        size = min(3 * term.size, LARGEST_BASIS) if rough and term.automatic else term.size
        several = isinstance(term.basis, InducingBasis)
        if size > term.size or (several and _differ(term.basis.anchor, anchor)):  # type: ignore[attr-defined]
            term = term.resized(distinct, size, anchor)
        while term.basis.kind != "exact" and any(self._too_coarse(term, fit) for fit in fits):
            if size >= LARGEST_BASIS or not term.automatic:
                self.short.append(term.name)
                break
            size = min(int(size * _GROWTH), LARGEST_BASIS)
            term = term.resized(distinct, size, anchor)
            # Several inputs' lengthscales are learnt more cheaply before the basis grows again.
            if several:
                break
        return term

    def _too_coarse(self, term: GPTerm, fit: Fitted) -> bool:
        """Compare Σ λ·(variance that the basis leaves out) with Σ λ·(posterior variance)."""
        amplitude = fit.prior.values(fit.theta, term.name, "amplitude")[0]
        lengthscale = fit.prior.values(fit.theta, term.name, "lengthscale")
        distinct = self._distinct[term.name]
        probes = thin(distinct, max(_PROBES, 2 * term.size + 1))
        rows = self.sample.counts[term.rows(self.sample.frame)].sum()
        lost = rows * fit.precision * amplitude**2 * term.basis.error(probes, lengthscale)
        return lost > 0.1 * fit.freedom

    def rough_terms(self, design: Design, scores: np.ndarray) -> list[str]:
        """Name the one-input terms along which neighbouring residuals agree in sign too often.

        A curve that is finer than the basis, or than the starting lengthscale, looks like noise to
        the fit. Sums of `scores` in adjacent bins are then correlated.
        """
        rough = []
        for term in design.terms:
            if not isinstance(term, GPTerm) or len(term.numbers) > 1:
                continue
            distinct, frame = self._distinct[term.name][:, 0], self.sample.frame
            x = thin(term.inputs(frame)[:, 0], _MOST_TESTED_ROWS)
            values = thin(scores[term.rows(frame)], _MOST_TESTED_ROWS)
            edges = thin(distinct, 4 * LARGEST_BASIS)
            sums = np.bincount(np.searchsorted(edges, x), values)
            while len(sums) >= 24:
                products = sums[1:] * sums[:-1]
                if products.sum() > 3.5 * np.sqrt(products @ products):
                    rough.append(term.name)
                    break
                sums = np.add.reduceat(sums, np.arange(0, len(sums), 3))
        return rough


def _differ(anchor: np.ndarray, lengthscale: np.ndarray) -> bool:
    """Say whether an input that matters has a lengthscale far from its anchor."""
    old, new = 1 / anchor, 1 / lengthscale
    return bool(np.linalg.norm(new - old) > 0.25 * np.linalg.norm(new))
