"""Checking each GP's basis against a fit, and enlarging it when it is too small."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._maths.linalg import thin
from bqr._terms.bases import InducingBasis, distinct_rows
from bqr._terms.design import Design, take
from bqr._terms.gp_term import GPTerm
from bqr._terms.prior import Prior

LARGEST_BASIS = 500
_GROWTH = 1.6
_PROBES = 100
_PATTERN_SDS = 3.5
_SHORTEST_PEAK = 5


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

    def __init__(self, design: Design, rows: Rows) -> None:
        self.rows = rows
        self.short: list[str] = []
        terms = [term for term in design.terms if isinstance(term, GPTerm)]
        self._distinct = {term.name: distinct_rows(term.inputs(rows.frame)) for term in terms}

    def refine(
        self, design: Design, fits: list[Fitted], *, move_anchors: bool = True
    ) -> Design | None:
        """Return a better design, or None if this one will do. The first fit sets the anchors."""
        self.short, better = [], design
        for term in design.terms:
            if isinstance(term, GPTerm) and term.basis.kind != "exact":
                better = self._swap(better, term, self._improve(term, fits, move_anchors))
        return None if better is design else better

    def patterns(
        self, design: Design, rows: np.ndarray | slice, scores: np.ndarray
    ) -> dict[str, int]:
        """Find one-input terms along which the residuals of some rows hold a pattern.

        The sums of `scores` in adjacent bins are then correlated. Returns, for each such term, the
        number of bins that shows it best.
        """
        found, frame = {}, take(self.rows.frame, rows)
        for term in _one_input_terms(design):
            edges = thin(self._distinct[term.name][:, 0], 4 * LARGEST_BASIS)
            bins = np.searchsorted(edges, term.inputs(frame)[:, 0])
            sums, best = np.bincount(bins, scores[term.rows(frame)]), _PATTERN_SDS
            while len(sums) >= 24:
                products = sums[1:] * sums[:-1]
                z = float(products.sum() / np.sqrt(products @ products + 1e-300))
                if z > best:
                    found[term.name], best = len(sums), z
                sums = np.add.reduceat(sums, np.arange(0, len(sums), 3))
        return found

    def peaks(self, design: Design) -> dict[str, int]:
        """Find one-input terms along which far outliers are neighbours, as `patterns` does."""
        y, (low, high), found = self.rows.y, self.rows.fences, {}
        far = np.flatnonzero((y < low) | (y > high))
        if len(far) < _SHORTEST_PEAK:
            return {}
        for term in _one_input_terms(design):
            distinct = self._distinct[term.name][:, 0]
            x = term.inputs(take(self.rows.frame, far))[:, 0]
            ranks = np.unique(np.searchsorted(distinct, x))
            runs = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
            if (longest := max(map(len, runs))) >= _SHORTEST_PEAK:
                found[term.name] = min(5 * len(distinct) // longest, 4 * LARGEST_BASIS)
        return found

    def resolve(self, design: Design, patterns: dict[str, int]) -> Design:
        """Enlarge the bases so that they can hold the patterns."""
        for term in _one_input_terms(design):
            if term.name in patterns and term.automatic:
                size = min(max(2 * term.size, patterns[term.name] // 3), LARGEST_BASIS)
                larger = term.resized(self._distinct[term.name], size, np.ones(1))
                design = self._swap(design, term, larger)
        return design

    def _swap(self, design: Design, old: GPTerm, new: GPTerm) -> Design:
        if new is old:
            return design
        larger = replace(design, terms=tuple(new if term is old else term for term in design.terms))
        if larger.refusal(len(self.rows.y)):
            self.short.append(old.name)
            return design
        return larger

    def _improve(self, term: GPTerm, fits: list[Fitted], move_anchor: bool) -> GPTerm:
        distinct, size = self._distinct[term.name], term.size
        anchor = np.array(fits[0].prior.values(fits[0].theta, term.name, "lengthscale"))
        several = isinstance(term.basis, InducingBasis)
        if isinstance(term.basis, InducingBasis):
            if not move_anchor:
                anchor = term.basis.anchor
            elif _differ(term.basis.anchor, anchor):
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
        lengthscale = np.array(fit.prior.values(fit.theta, term.name, "lengthscale"))
        distinct = self._distinct[term.name]
        probes = thin(distinct, max(_PROBES, 2 * term.size + 1))
        rows = self.rows.counts[term.rows(self.rows.frame)].sum()
        lost = rows * fit.precision * amplitude**2 * term.basis.error(probes, lengthscale)
        return lost > 0.1 * fit.freedom


def short_start(prior: Prior, patterns: dict[str, int]) -> np.ndarray:
    """Return a θ with ample amplitudes and short lengthscales, shorter still for a pattern.

    From any other start the fit can settle on a flat curve that calls the signal noise.
    """
    theta = prior.start.copy()
    for position, entry in enumerate(prior.hyperparameters):
        if entry.kind == "amplitude" and entry.free:
            theta[position] = max(theta[position], -0.5)
        if entry.kind == "lengthscale" and entry.free:
            theta[position] -= 1.2
            if entry.term in patterns:
                theta[position] = min(theta[position] - 1, np.log(5 / patterns[entry.term]))
    return theta


def _one_input_terms(design: Design) -> list[GPTerm]:
    return [term for term in design.terms if isinstance(term, GPTerm) and len(term.numbers) == 1]


def _differ(anchor: np.ndarray, lengthscale: np.ndarray) -> bool:
    """Say whether an input that matters has a lengthscale far from its anchor."""
    old, new = 1 / anchor, 1 / lengthscale
    return bool(np.linalg.norm(new - old) > 0.25 * np.linalg.norm(new))
