"""The variance of a sum of scores, over rows that are correlated.

A score in a direction of the weights is Σᵢ countᵢ·Σⱼ uᵢⱼ·xᵢᵀaⱼ, where uᵢⱼ is row i's score for its
j-th curve, and aⱼ is how that direction moves the curve's weights. Two rows' scores u have the
covariance Σ over kinds of (the kind's correlation)·(its covariance at one row).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bqr._dependence.correlation import Correlation, CorrelationFitter, Shape, factor_values
from bqr._dependence.pairs import Cells
from bqr._likelihoods.observations import Block
from bqr._maths.distributions import student_factor
from bqr._maths.features import Features, Matrix, weighted_gram

Directions = Sequence[tuple[np.ndarray, bool]]
"""For each curve, its weights' slopes in some directions, and whether its score is divided by s."""
Products = Callable[[np.ndarray], np.ndarray]
"""Sums the products of some columns over pairs of rows, or of cells."""


class _Totals(NamedTuple):
    """The features, added up in each cell: the dense columns, and the groups'."""

    dense: Matrix
    in_groups: Matrix | None


@dataclass(frozen=True)
class Dependence:
    """Each kind's correlation, and the design effects that they have on a mean.

    `totals` has, for each factor of a shape, the cells' totals of count·factor·x, and then the same
    divided by s. `scales` has s at the sampled rows. Once it `is_widened`, its variances allow for
    the error of the correlations, as a band needs.
    """

    fitter: CorrelationFitter
    correlations: list[Correlation]
    effects: np.ndarray
    totals: dict[int, Sequence[_Totals]]
    scales: np.ndarray
    is_widened: bool = False

    @classmethod
    def of(
        cls, fitter: CorrelationFitter, correlations: list[Correlation], log_scale: np.ndarray
    ) -> "Dependence":
        """Make the pass that `excess` needs. `log_scale` is the weights of log s."""
        used = sorted({shape.factor for own in correlations for shape in own})
        work = partial(_totals, fitter.cells, fitter.factors[:, used], log_scale)
        totals = dict(zip(used, fitter.data.blocks.total(work) if used else [], strict=True))
        effects = np.array(list(map(fitter.design_effect, correlations)))
        scales = np.exp(fitter.data.sample.features.dot(log_scale))
        return cls(fitter, correlations, effects, totals, scales)

    def widened(self) -> "Dependence":
        """Allow for the error of each ρ, as Student's t does for that of a variance."""
        return replace(self, is_widened=True)

    def excess(
        self, directions: Directions, kinds: np.ndarray, constants: np.ndarray | None = None
    ) -> np.ndarray:
        """Return what pairs of different rows add to the covariance of the directions' scores.

        `kinds` has each kind's covariance of one row's scores. After those of the curves may come
        the scores of some `constants`, which are given as their slopes in the directions.
        """
        features, _, counts, sampling = self.fitter.data.sample
        own = counts if sampling.weights is None else counts * sampling.weights
        size = directions[0][0].shape[1]
        # The sums over pairs are quadratic forms. So if there are more directions than features,
        # it is quicker to sum the features, plain and over s, and to combine those sums after.
        summed, combinations = directions, None
        if len(directions) * size > 2 * features.size:
            summed = [(np.eye(features.size), is_scaled) for is_scaled in (False, True)]
            combinations = [
                np.vstack([slopes * (not is_scaled), slopes * is_scaled])
                for slopes, is_scaled in directions
            ]

        def over_pairs(
            curves: list[np.ndarray], ones: np.ndarray, covariance: np.ndarray, products: Products
        ) -> np.ndarray:
            if combinations is None:
                return score_covariance(curves, ones, covariance, constants, products)
            # The first feature is the constant.
            sums = products(np.hstack(curves))
            first = np.eye(len(sums), 1)
            return score_covariance(
                combinations, first, covariance, constants, lambda v: v.T @ sums @ v
            )

        total, at_rows = np.zeros((size, size)), self.at_rows(summed)
        for factor, totals in self.totals.items():
            in_cells = [_times(features, totals[is_scaled], slopes) for slopes, is_scaled in summed]
            ones = _times(features, totals[0], np.eye(features.size, 1))
            of_one_row = np.zeros(kinds.shape[1:])
            for shape in {s for c in self.correlations for s in c if s.factor == factor}:
                covariance = self._covariance(shape, kinds)
                products = partial(self.fitter.cells.products, shape.rate)
                total += over_pairs(in_cells, ones, covariance, products)
                of_one_row += covariance
            squares = own * factor_values(features, self.fitter.factors[:, factor]) ** 2
            alone = partial(weighted_gram, weights=squares)
            total -= over_pairs(at_rows, np.ones((len(own), 1)), of_one_row, alone)
        return total

    def effect_along(self, slopes: np.ndarray, is_scaled: bool, shares: np.ndarray) -> float:
        """Return the mean design effect in some directions, for a score split by these shares."""
        (values,) = self.at_rows([(slopes, is_scaled)])
        alone = self.fitter.data.sample.counts @ (values * values).sum(axis=1)
        excess = self.excess([(slopes, is_scaled)], shares[:, None, None] / shares.sum())
        return 1 + float(excess.trace() / (alone + 1e-300))

    def at_rows(self, directions: Directions) -> list[np.ndarray]:
        """Return how the directions move each curve at the sampled rows, in units of its score."""
        features, scales = self.fitter.data.sample.features, self.scales[:, None]
        return [
            features.dot(slopes) / (scales if is_scaled else 1) for slopes, is_scaled in directions
        ]

    def _covariance(self, shape: Shape, kinds: np.ndarray) -> np.ndarray:
        covariance = np.tensordot([own.get(shape, 0.0) for own in self.correlations], kinds, 1)
        if not self.is_widened:
            return covariance
        return covariance * student_factor(self.fitter.degrees_of_freedom(shape) - 1) ** 2


def score_covariance(
    curves: list[np.ndarray],
    ones: np.ndarray,
    covariance: np.ndarray,
    constants: np.ndarray | None,
    products: Products,
) -> np.ndarray:
    """Return Σⱼₖ covariance[j, k]·products(curves[j], curves[k]), with the constants' scores too.

    The covariance is factored, so that `products` is needed of only one array for each curve.
    """
    count = len(curves)
    values, axes = np.linalg.eigh(covariance[:count, :count])
    kept = values > 1e-12 * max(values[-1], 0)
    roots = axes[:, kept] * np.sqrt(values[kept])
    loadings = covariance[count:, :count] @ (axes[:, kept] / np.sqrt(values[kept]))
    total = np.zeros((curves[0].shape[1],) * 2)
    for root, loading in zip(roots.T, loadings.T, strict=True):
        scores: Any = sum(factor * curve for factor, curve in zip(root, curves, strict=True))
        total += products(scores if constants is None else scores + ones * (loading @ constants))
    if constants is not None:
        rest = covariance[count:, count:] - loadings @ loadings.T
        total += products(ones).item() * (constants.T @ rest @ constants)
    return total


def _times(like: Features, totals: _Totals, weights: np.ndarray) -> np.ndarray:
    dense = weights[: like.dense_size]
    values = totals.dense @ dense
    return (
        values
        if totals.in_groups is None
        else values + totals.in_groups @ weights[like.dense_size :]
    )


def _totals(cells: Cells, factors: np.ndarray, log_scale: np.ndarray, block: Block) -> list:
    features, per_scale = block.features, np.exp(-block.features.dot(log_scale))
    found = []
    for factor in factor_values(features, factors).T:
        both = []
        for weights in (block.counts * factor, block.counts * factor * per_scale):
            adder = sparse.csr_array(cells.adder(block.sampling, weights))
            dense = Features(adder @ features.matrix, features.mixing).multiplied_out().matrix
            both.append(_Totals(dense, adder @ features.by_group if features.group_count else None))
        found.append(both)
    return found
