"""The working correlation of rows that share a cluster, or lie near each other in time.

Between two different rows it is a sum Σ ρ·shape, with weights ρ ≥ 0 that are fitted by least
squares to the products of the rows' scores. A row that was seen twice makes a pair with itself.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from bqr._dependence.pairs import Cells
from bqr._likelihoods.observations import Block, Observations
from bqr._maths.features import Features
from bqr._maths.linalg import cholesky, solve_lower

_MOST_SHAPES = 5
_LEAST_GAIN = 2.5
"""The squared z-statistic at which a shape is taken in."""
_TYPICAL_CORRELATION = 0.1
"""It sets how little the many pairs of a large cluster count, which all tell the same thing."""
_MOST_TOTALS = 2 * 10**7
_SURE = 4
"""A sum of pairs within this many sds of the hashing's error from zero may cover no pair."""


class Shape(NamedTuple):
    """exp(−rate·|time gap|) for two rows of a cluster, times each row's value of a `factor`.

    Factor 0 is the constant, and the others are functions of the inputs along which a cluster may
    have a slope of its own.
    """

    rate: float = 0.0
    factor: int = 0


HEIGHT = Shape()
Correlation = dict[Shape, float]
"""Each shape's ρ."""


class ScoreSums(NamedTuple):
    """The `totals` of some columns in each cell, times each factor, and the rows' `own` products.

    The axes are (factor, cell, column) and (factor, column, column). `means` are the columns'.
    """

    totals: np.ndarray
    own: np.ndarray
    means: np.ndarray


class CorrelationFitter:
    """Fits a correlation to scores of the rows. `factors` has each factor's weights in a column."""

    def __init__(self, data: Observations, factors: np.ndarray) -> None:
        self.data, self.cells = data, Cells.of(data.source)
        most = max(int((2 * _MOST_TOTALS / len(self.cells.clusters)) ** 0.5), 1)
        self.factors = factors[:, : 1 if data.sample.sampling.cluster is None else most]
        sizes = np.bincount(self.cells.clusters, data.blocks.total(partial(_sizes, self.cells)))
        self._weighted = partial(_fitting_weights, self.cells, sizes[self.cells.clusters])
        work = partial(_factor_sums, self.cells, self._weighted, self.factors)
        self._totals, self._own, self._counted, moments = data.blocks.total(work)
        pairs = combinations_with_replacement(range(self.factors.shape[1]), 2)
        self._columns = {pair: j for j, pair in enumerate(pairs)}
        self._overlaps: dict[tuple[float, int], float] = {}
        self.shapes = [Shape(rate) for rate in self.cells.rates()]
        if data.sample.sampling.cluster is not None:
            self.shapes = [Shape(0.0, j) for j in range(self.factors.shape[1])] + self.shapes
        # The variance of a sum of products of independent scores, for each unit of overlap.
        squares, own, sized = moments
        hashing = 2 * squares**2 / len(self.cells.clusters) * self.cells.is_hashed
        self._least_total = _SURE * hashing**0.5 + 1e-6 * squares
        self._noise = 2 * (own / sized) ** 2 + hashing / max(
            self._overlap(HEIGHT, HEIGHT), self._least_total
        )

    def sums(self, columns: Callable[[Block], np.ndarray]) -> ScoreSums:
        """Make one pass, for the columns that a function gives at some rows."""
        work = partial(_score_sums, self.cells, self._weighted, self.factors, columns)
        totals, own, sums = self.data.blocks.total(work)
        return ScoreSums(totals, own, sums / self.data.total)

    def overlap(self, a: Correlation, b: Correlation) -> float:
        """Return the sum over pairs of two correlations' product, with the weights of the fit."""
        return sum(a[s] * b[t] * self._overlap(s, t) for s in a for t in b)

    def design_effect(self, correlation: Correlation) -> float:
        """Return the variance of a mean of the rows, as a multiple of that of independent rows."""
        totals, own = self._counted
        excess = sum(
            rho * (self.cells.products(rate, totals[:, [j]], diagonal=True)[0] - own[j])
            for (rate, j), rho in correlation.items()
        )
        return max(1 + excess / self.data.total, 1.0)

    def degrees_of_freedom(self, shape: Shape) -> float:
        """Count the independent stretches or clusters from which a shape's ρ is learnt."""
        weights = np.abs(self._totals[:, 0])
        if shape.rate:
            return weights.sum() ** 2 / (self._own[0] + 2 * self._overlap(shape, HEIGHT))
        shares = np.bincount(self.cells.clusters, weights) ** 2
        return shares.sum() ** 2 / (shares @ shares)

    def fit(self, sums: ScoreSums, scores: np.ndarray, floor: Correlation) -> Correlation:
        """Fit what the scores' correlation has above a `floor`, taking in shapes while they help.

        Each column of `scores` combines the columns of the `sums`. The first has a variance near 1.
        The others are the error of the fit that gave it. They add to its products, but are no
        evidence for a shape.
        """

        def products(shape: Shape, which: np.ndarray) -> float:
            totals, own = sums.totals[shape.factor] @ which, sums.own[shape.factor] @ which
            return self.cells.products(shape.rate, totals, diagonal=True).sum() - np.vdot(
                which, own
            )

        shapes = [s for s in self.shapes if self._overlap(s, s) > self._least_total]
        seen = {s: products(s, scores[:, :1]) - self.overlap({s: 1}, floor) for s in shapes}
        whole: Correlation = {}

        def with_error(wanted: list[Shape]) -> tuple[Correlation, float]:
            for s in set(wanted) - set(whole):
                # The error came from the correlation itself, so it may not outweigh the evidence.
                most = max(seen[s], 0) + np.sqrt(self._noise * self._overlap(s, s))
                whole[s] = seen[s] + min(products(s, scores[:, 1:]), most)
            return self._least_squares(wanted, whole)

        # Clusters were declared, so their height needs no evidence.
        chosen = [HEIGHT] if HEIGHT in shapes else []
        while len(chosen) < _MOST_SHAPES:
            (fitted, explained), trials = self._least_squares(chosen, seen), []
            effects = [
                (s, self.design_effect({s: rho}) - 1)
                for c in (floor, fitted)
                for s, rho in c.items()
            ]
            for shape in (s for s in shapes if s not in chosen):
                # Faster correlation makes the products noisier, by its design effect.
                faster = 1 + sum(effect for s, effect in effects if s.rate > shape.rate)
                gain = self._least_squares([*chosen, shape], seen)[1] - explained
                if gain > _LEAST_GAIN * self._noise * faster**2:
                    trials.append((gain, shape))
            if not trials:
                break
            best = [shape for _, shape in sorted(trials)[-3:]]
            chosen.append(max(best, key=lambda shape: with_error([*chosen, shape])[1]))
        return with_error(chosen)[0]

    def _overlap(self, a: Shape, b: Shape) -> float:
        key = a.rate + b.rate, self._columns[min(a.factor, b.factor), max(a.factor, b.factor)]
        if key not in self._overlaps:
            total = self.cells.products(key[0], self._totals[:, key[1], None], diagonal=True)[0]
            self._overlaps[key] = total - self._own[key[1]]
        return self._overlaps[key]

    def _least_squares(self, shapes: list[Shape], seen: Correlation) -> tuple[Correlation, float]:
        """Return ρ ≥ 0, and the sum of squares that it explains."""
        if not shapes:
            return {}, 0.0
        gram = np.array([[self._overlap(a, b) for a in shapes] for b in shapes])
        right = np.array([seen[shape] for shape in shapes])
        # A row counted less than once would make the pairs' Gram matrix indefinite.
        ridge = max(-2 * np.linalg.eigvalsh(gram)[0], 1e-6 * gram.diagonal().min())
        lower = cholesky(gram + ridge * np.eye(len(gram)))
        rho = nnls(lower.T, solve_lower(lower, right))[0]
        return {s: r for s, r in zip(shapes, rho.tolist(), strict=True) if r}, float(rho @ right)


def factor_values(features: Features, factors: np.ndarray) -> np.ndarray:
    """Return each factor at some rows, as (rows, factors). Factors read only dense weights."""
    return Features(features.matrix, features.mixing).dot(factors)


def _sizes(cells: Cells, block: Block) -> np.ndarray:
    frequencies = block.sampling.frequencies(block.counts)
    return np.bincount(cells.of_rows(block.sampling), frequencies, len(cells.clusters))


def _fitting_weights(cells: Cells, sizes: np.ndarray, block: Block) -> tuple[np.ndarray, ...]:
    """Return the rows' weights in the fit of ρ, those of their own products, and cluster sizes."""
    own_sizes = sizes[cells.of_rows(block.sampling)]
    weights = block.counts / (1 + _TYPICAL_CORRELATION * own_sizes)
    return weights, weights**2 / block.sampling.frequencies(block.counts), own_sizes


def _factor_sums(cells: Cells, weighted: Callable, factors: np.ndarray, block: Block) -> list:
    """Sum products of two factors with the fit's weights, and each factor with the counts."""
    (weights, own, sizes), values = weighted(block), factor_values(block.features, factors)
    adder, counts = cells.adder(block.sampling, weights), block.counts
    totals, squares = [], []
    for j in range(values.shape[1]):
        products = values[:, j:] * values[:, j, None]
        totals.append(adder @ products)
        squares.append(own @ products**2)
    counted = [
        cells.adder(block.sampling, counts) @ values,
        counts**2 / block.sampling.frequencies(counts) @ values**2,
    ]
    moments = np.array([own.sum(), own @ sizes, weights @ sizes])
    return [np.hstack(totals), np.concatenate(squares), counted, moments]


def _score_sums(
    cells: Cells, weighted: Callable, factors: np.ndarray, columns: Callable, block: Block
) -> list[np.ndarray]:
    (weights, own, _), found = weighted(block), columns(block)
    adder, totals, squares = cells.adder(block.sampling, weights), [], []
    for factor in factor_values(block.features, factors).T:
        values = found * factor[:, None]
        totals.append(adder @ values)
        squares.append(values.T * own @ values)
    return [np.array(totals), np.array(squares), block.counts @ found]
