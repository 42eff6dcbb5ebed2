"""Checking each GP against a fit: enlarging a basis that is too small, and placing foci."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._maths.gaussian import Update
from bqr._maths.linalg import thin
from bqr._terms.bases import InducingBasis, distinct_rows
from bqr._terms.design import Design
from bqr._terms.foci import FocusSearch
from bqr._terms.gp_binding import first_spline_size
from bqr._terms.gp_term import GPTerm
from bqr._terms.groups import GroupCurves
from bqr._terms.prior import Prior
from bqr._terms.terms import Hyperpriors, Term

LARGEST_BASIS = 500
_GROWTH = 1.6
_ROWS_A_POINT = 3
_FEWEST_TO_ADAPT = 8
_PROBES = 100
_MOST_BINS = 8192
_WAVE_SDS, _PEAK_SDS, _CLEAR_SDS = 3.5, 0.9, 1.5
"""How far above chance the statistics of `Refiner.patterns` must be; and further, if `is_clear`."""
_LEAST_WAVE, _LEAST_PEAK = 0.001, 0.8
"""A large table shows smaller patterns than these, a variance and a height in sds of the noise."""
_BINS_A_POINT = 3
"""Of a basis that is to hold a pattern."""
_HEAVY_ATOM = 0.3
"""A value with this share of the rows leaves waves that no basis can mend, as its share varies."""


class Fitted(NamedTuple):
    """What the check needs from a fitted curve.

    `precision` is the mean precision of a row. `basis_size` is as in `Term.coarsened`, for a curve
    whose bases are smaller than the design's.
    """

    prior: Prior
    theta: np.ndarray
    precision: float
    degrees_of_freedom: float
    basis_size: Callable[[int, int], int] | None = None


class Pattern(NamedTuple):
    """Detail in the residuals along an input, and the number of bins that shows it best."""

    bins: int
    is_peak: bool
    is_clear: bool


class Refiner:
    """Enlarges the bases of a design, and records the terms that would need more than the limit."""

    def __init__(self, design: Design, rows: Rows) -> None:
        self.rows = rows
        self.short: list[str] = []
        terms = [term for term in design.terms if isinstance(term, GPTerm)]
        terms += [term.curve for term in design.terms if isinstance(term, GroupCurves)]
        self._distinct = {term.name: distinct_rows(term.inputs(rows.frame)) for term in terms}

    def refine(
        self, design: Design, fits: list[Fitted], *, move_anchors: bool = True
    ) -> Design | None:
        """Return a better design, or None if this one will do. The first fit sets the anchors."""
        self.short, better = [], design
        for term in design.terms:
            if isinstance(term, GPTerm) and term.basis.kind != "exact":
                # A larger basis may show a focus, which then spares the rest of the enlargement.
                twice = int(_GROWTH * int(_GROWTH * term.size))
                largest = min(twice, LARGEST_BASIS) if term.adaptive else LARGEST_BASIS
                better = self._swap(better, term, self._improve(term, fits, move_anchors, largest))
            elif isinstance(term, GroupCurves):
                better = self._swap(better, term, self._improve_groups(term, fits[0]))
        return None if better is design else better

    def adapt(
        self, design: Design, hyperpriors: Hyperpriors, fit: Fitted, posterior: Update
    ) -> tuple[Design, dict[str, float]] | None:
        """Return a design with better foci, and entries of θ to go with it, or None if none is.

        `posterior` starts with the weights of the curve `fit`.
        """
        if not hyperpriors.adaptive:
            return None
        starts: dict[str, float] = {}
        better = design
        for term, columns in zip(design.terms, design.columns, strict=True):
            if not (isinstance(term, GPTerm) and term.adaptive and term.size >= _FEWEST_TO_ADAPT):
                continue
            if {"lengthscale", f"{term.name} lengthscale"} & set(hyperpriors.user_priors):
                continue
            own = _kernel_entries(fit.prior, term)
            entries = [fit.prior.hyperparameters[j] for j in (own[0], own[-1])]
            found = FocusSearch(
                term, self._distinct[term.name][:, 0], entries, fit.theta[own], posterior, columns
            ).run()
            if found is None:
                continue
            size = first_spline_size(self._rows_of(term)) if term.automatic else term.size
            new = term.focused(found.foci, self._distinct[term.name], size, np.exp(found.theta[1:]))
            prior = Prior(np.zeros((new.size, new.size)))
            new.add_prior(prior, slice(0, new.size), hyperpriors)
            new = self._improve(
                new,
                [fit._replace(prior=prior, theta=np.resize(found.theta, len(prior.start)))],
                False,
                # A focus that is still far from its place would ask for a needlessly large basis.
                min(int(_GROWTH * max(_GROWTH * size, term.size)), LARGEST_BASIS),
            )
            if (swapped := self._swap(better, term, new)) is not better:
                better = swapped
                starts |= {
                    h.label: t for h, t in zip(prior.hyperparameters, found.theta, strict=False)
                }
        return None if better is design else (better, starts)

    def patterns(self, design: Design, scores: np.ndarray) -> dict[str, Pattern]:
        """Find the one-input terms along which the rows' normal scores hold a wave or a peak."""
        found, frame = {}, self.rows.frame
        scores = np.minimum(np.maximum(scores, -3), 3)
        for term in _one_input_terms(design):
            edges = thin(self._distinct[term.name][:, 0], _MOST_BINS)
            rows = term.rows(frame)
            bins, counts = (
                np.searchsorted(edges[1:], term.inputs(frame)[:, 0], "right"),
                self.rows.counts[rows],
            )
            means = np.bincount(bins, counts * scores[rows]) / np.bincount(bins, counts)
            pattern = _pattern(means, len(self._distinct[term.name]) / len(edges))
            if pattern and (pattern.is_peak or self.rows.atoms[1].max(initial=0) < _HEAVY_ATOM):
                found[term.name] = pattern
        return found

    def resolve(self, design: Design, patterns: dict[str, Pattern]) -> Design:
        """Enlarge the bases so that they can hold the patterns."""
        for term in _one_input_terms(design):
            if term.name in patterns and term.automatic:
                size = min(
                    max(2 * term.size, patterns[term.name].bins // _BINS_A_POINT), LARGEST_BASIS
                )
                larger = term.resized(self._distinct[term.name], size, np.ones(1))
                design = self._swap(design, term, larger)
        return design

    def _swap(self, design: Design, old: Term, new: Term) -> Design:
        if new is old:
            return design
        larger = replace(design, terms=tuple(new if term is old else term for term in design.terms))
        if larger.refusal(len(self.rows.y)):
            self.short.append(old.name)
            return design
        return larger

    def _improve(
        self, term: GPTerm, fits: list[Fitted], move_anchor: bool, largest: int = LARGEST_BASIS
    ) -> GPTerm:
        distinct, size = self._distinct[term.name], term.size
        anchor = np.array(fits[0].prior.values(fits[0].theta, term.name, "lengthscale"))
        several = isinstance(term.basis, InducingBasis)
        if isinstance(term.basis, InducingBasis):
            if not move_anchor:
                anchor = term.basis.anchor
            elif _differ(term.basis.anchor, anchor):
                term = term.resized(distinct, size, anchor)
        while term.basis.kind != "exact" and any(self._too_coarse(term, fit) for fit in fits):
            if size >= largest or not term.automatic:
                self.short.append(term.name)
                break
            size = min(int(size * _GROWTH), largest)
            term = term.resized(distinct, size, anchor)
            # Several inputs' lengthscales are learnt more cheaply before the basis grows again.
            if several:
                break
        return term

    def _improve_groups(self, term: GroupCurves, fit: Fitted) -> GroupCurves:
        """Enlarge only while rows outnumber points well: finer detail cannot be told from noise."""
        resolved = int(self.rows.total / term.groups / _ROWS_A_POINT)
        if term.curve.size >= resolved:
            return term
        curve = self._improve(term.curve, [fit], False, min(term.largest_basis, resolved))
        return term if curve is term.curve else replace(term, curve=curve)

    def _rows_of(self, term: GPTerm) -> float:
        return self.rows.counts[term.rows(self.rows.frame)].sum()

    def _too_coarse(self, term: GPTerm, fit: Fitted) -> bool:
        """Compare Σ λ·(variance that the basis leaves out) with Σ λ·(posterior variance)."""
        amplitude = fit.prior.values(fit.theta, term.name, "amplitude")[0]
        lengthscale = np.array(fit.prior.values(fit.theta, term.name, "lengthscale"))
        distinct = self._distinct[term.name]
        # Most of the error can lie in the few rows near a focus.
        count = _PROBES * (4 if term.basis.geometry.foci else 1)
        probes, rows = thin(distinct, max(count, 2 * term.size + 1)), self._rows_of(term)
        if fit.basis_size and len(term.numbers) == 1:
            term = term.coarsened(fit.basis_size)[0]
        lost = rows * fit.precision * amplitude**2 * term.basis.error(probes, lengthscale)
        return lost > 0.1 * fit.degrees_of_freedom


def short_start(prior: Prior, patterns: dict[str, Pattern]) -> np.ndarray:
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
                theta[position] = min(theta[position] - 1, np.log(5 / patterns[entry.term].bins))
    return theta


def _pattern(means: np.ndarray, inputs: float) -> Pattern | None:
    """Test mean scores in adjacent bins of so many `inputs` each, merging them again and again.

    A wave correlates neighbours. A peak makes some short run's total too large for its length.
    """
    # The largest of m normals is about √(2 log m).
    least_peak = _PEAK_SDS + np.sqrt(2 * np.log(max(len(means), 200)))
    wave, peak, bins, width, power = _WAVE_SDS, least_peak, [0, 0], 1, np.inf
    while len(means) >= 24:
        products = means[1:] * means[:-1]
        z = products.sum() / np.sqrt(products @ products + 1e-300)
        if z > wave and products.mean() > _LEAST_WAVE:
            wave, bins[0], power = z, len(means), products.mean()
        elif z > _WAVE_SDS and products.mean() > power / 2:
            # A strong wave shows best in the finest bins. Those that still show half of its power
            # are about eight to a cycle, and a basis needs no more points than that.
            bins[0] = min(bins[0], _BINS_A_POINT * len(means))
        height = np.abs(means[3:] + means[2:-1] + means[1:-2] + means[:-3]).max() / 4
        if (z := height * (4 * width * inputs) ** 0.5) > peak and height > _LEAST_PEAK:
            peak, bins[1] = z, len(means)
        means, width = (means[1::2] + means[:-1:2]) / 2, 2 * width
    is_clear = max(wave - _WAVE_SDS, peak - least_peak) > _CLEAR_SDS
    return Pattern(max(bins), bins[1] > 0, is_clear) if any(bins) else None


def _kernel_entries(prior: Prior, term: GPTerm) -> list[int]:
    """Find a term's amplitude and lengthscales in θ."""
    kinds = ("amplitude", "lengthscale")
    return [
        j for j, h in enumerate(prior.hyperparameters) if h.term == term.name and h.kind in kinds
    ]


def _one_input_terms(design: Design) -> list[GPTerm]:
    return [term for term in design.terms if isinstance(term, GPTerm) and len(term.numbers) == 1]


def _differ(anchor: np.ndarray, lengthscale: np.ndarray) -> bool:
    """Say whether an input that matters has a lengthscale far from its anchor."""
    old, new = 1 / anchor, 1 / lengthscale
    return bool(np.linalg.norm(new - old) > 0.25 * np.linalg.norm(new))
