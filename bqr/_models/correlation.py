"""The working correlation of rows that share a cluster, or lie near each other in time.

Between two different rows it is a sum Σ ρ·shape, with weights ρ ≥ 0 that are fitted by least
squares to the products of the rows' scores. Every sum over pairs costs one pass along the rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import nnls

from bqr._data.sampling import Sampling
from bqr._maths.features import Features
from bqr._maths.linalg import cholesky, chunks, solve_lower

_RANGE_RATIO, _MOST_RANGES = 1.5, 20
_LONGEST_RANGE = 0.1
"""As a share of a lone series. Slower waves cannot be told from the curve."""
_MOST_SHAPES = 5
_LEAST_GAIN = 2.5
"""The squared z-statistic at which a shape is taken in."""
_TYPICAL_CORRELATION = 0.1
"""It sets how little the many pairs of a large cluster count, which all tell the same thing."""


class Shape(NamedTuple):
    """exp(−rate·|time gap|) for two rows of a cluster, times each row's value of some `slopes`."""

    rate: float
    slopes: tuple[int, ...] = ()

    def times(self, other: "Shape") -> "Shape":
        """Multiply two shapes."""
        return Shape(self.rate + other.rate, tuple(sorted(self.slopes + other.slopes)))


HEIGHT = Shape(0.0)
Correlation = dict[Shape, float]
"""Each shape's ρ."""
Vectors = Iterable[tuple[slice, np.ndarray]]
"""Consecutive blocks of rows, with a vector for each row."""


class Pairs(ABC):
    """Sums over pairs of different rows. A row that was seen twice makes a pair with itself.

    `count` is the number of rows. `_noise` is the variance of a sum of products of independent
    scores, for each unit of `overlap`. A shape with less than `_least_total` covers no pair.
    """

    shapes: list[Shape]
    count: float
    _noise: float
    _least_total: float

    @abstractmethod
    def total(self, shape: Shape, *, for_fitting: bool = False) -> float:
        """Return Σ shape, with the rows' counts or with their weights in the fit of ρ."""

    @abstractmethod
    def degrees_of_freedom(self, shape: Shape) -> float:
        """Count the independent stretches or clusters from which a shape's ρ is learnt."""

    @abstractmethod
    def _seen(self, shape: Shape, scores: np.ndarray) -> float:
        """Return Σ shape·zᵢzⱼ with the weights of the fit, added over the columns of scores."""

    def design_effect(self, correlation: Correlation) -> float:
        """Return the variance of a mean of the rows, as a multiple of that of independent rows."""
        excess = sum(rho * self.total(shape) for shape, rho in correlation.items())
        return max(1 + excess / self.count, 1.0)

    def overlap(self, a: Correlation, b: Correlation) -> float:
        """Return the sum of two correlations' product, with the weights of the fit."""
        return sum(a[s] * b[t] * self.total(s.times(t), for_fitting=True) for s in a for t in b)

    def fit(self, scores: np.ndarray, floor: Correlation) -> Correlation:
        """Fit what the scores' correlation has above a `floor`, taking in shapes while they help.

        The first column of `scores` has a variance near 1. The others are the error of the fit that
        gave it. They add to its products, but are no evidence for a shape.
        """
        shapes = [s for s in self.shapes if self.overlap({s: 1}, {s: 1}) > self._least_total]
        seen = {s: self._seen(s, scores[:, :1]) - self.overlap({s: 1}, floor) for s in shapes}
        whole: Correlation = {}

        def with_error(wanted: list[Shape]) -> tuple[Correlation, float]:
            for s in set(wanted) - set(whole):
                # The error came from the correlation itself, so it may not outweigh the evidence.
                most = max(seen[s], 0) + np.sqrt(self._noise * self.overlap({s: 1}, {s: 1}))
                error = self._seen(s, scores[:, 1:]) if scores[0, 1:].size else 0
                whole[s] = seen[s] + min(error, most)
            return self._least_squares(wanted, whole)

        # Clusters were declared, so their height needs no evidence.
        chosen = [HEIGHT] if HEIGHT in shapes else []
        while len(chosen) < _MOST_SHAPES:
            (fitted, explained), trials = self._least_squares(chosen, seen), []
            for shape in (s for s in shapes if s not in chosen):
                # Faster correlation makes the products noisier, by its design effect.
                faster = [
                    {s: rho for s, rho in c.items() if s.rate > shape.rate} for c in (floor, fitted)
                ]
                noise = self._noise * (sum(map(self.design_effect, faster)) - 1) ** 2
                noise *= self._dilution(shape)
                gain = self._least_squares([*chosen, shape], seen)[1] - explained
                if gain > _LEAST_GAIN * noise:
                    trials.append((gain, shape))
            if not trials:
                break
            best = [shape for _, shape in sorted(trials)[-3:]]
            chosen.append(max(best, key=lambda shape: with_error([*chosen, shape])[1]))
        return with_error(chosen)[0]

    def _dilution(self, shape: Shape) -> float:
        """Return the rows for each one that gives evidence for a shape."""
        return 1.0

    def _least_squares(
        self, shapes: list[Shape], seen: dict[Shape, float]
    ) -> tuple[Correlation, float]:
        """Return ρ ≥ 0, and the sum of squares that it explains."""
        if not shapes:
            return {}, 0.0
        gram = np.array([[self.overlap({a: 1}, {b: 1}) for a in shapes] for b in shapes])
        right = np.array([seen[shape] for shape in shapes])
        # A row counted less than once would make the pairs' Gram matrix indefinite.
        ridge = max(-2 * np.linalg.eigvalsh(gram)[0], 1e-6 * gram.diagonal().min())
        lower = cholesky(gram + ridge * np.eye(len(gram)))
        rho = nnls(lower.T, solve_lower(lower, right))[0]
        return {s: r for s, r in zip(shapes, rho.tolist(), strict=True) if r}, float(rho @ right)


class OrderedPairs(Pairs):
    """Rows that are at hand. Arrays are taken in `order`: by cluster, and then by time.

    `slopes` has a column for each function of the inputs along which a cluster may lean.
    """

    def __init__(self, sampling: Sampling, counts: np.ndarray, slopes: np.ndarray) -> None:
        keys = [key for key in (sampling.time, sampling.cluster) if key is not None]
        order = self.order = np.lexsort(keys)
        sampling, self.counts, self.slopes = sampling.take(order), counts[order], slopes[order]
        self.frequencies = sampling.frequencies(self.counts)
        self._own_share = 0.5 + 0.5 / self.frequencies
        cluster = np.zeros(len(order), int) if sampling.cluster is None else sampling.cluster
        self._joined = np.diff(cluster, prepend=-1) == 0
        time = np.zeros(len(order)) if sampling.time is None else sampling.time
        self._gaps = np.diff(time, prepend=time[0]) * self._joined
        sizes = np.bincount(cluster, self.frequencies)[cluster]
        weights = self._weights = fitting_weights(self.counts, sizes)
        self.count, self._least_total = self.counts.sum(), 1e-6 * weights @ weights
        self._noise = 2 * (weights**2 @ (sizes / self.frequencies) / (weights @ sizes)) ** 2
        self._totals: dict[tuple[Shape, bool], float] = {}

        self.shapes = [] if sampling.cluster is None else [HEIGHT]
        self.shapes += [Shape(0.0, (j,)) for j in range(slopes.shape[1])]
        if self._gaps.any():
            self.shapes += decays(self._gaps[self._gaps > 0], np.bincount(cluster, self._gaps))

    def products(self, shape: Shape, weights: np.ndarray, blocks: Vectors) -> np.ndarray:
        """Return Σ shape·wᵢwⱼ·vᵢvⱼᵀ, given the rows' vectors v.

        The sum over earlier rows obeys sᵢ = decayᵢ·sᵢ₋₁ + wᵢvᵢ, a bidiagonal system.
        """
        total, carried = 0.0, 0.0
        for rows, values in blocks:
            factor, decay = weights[rows], self._joined[rows].astype(float)
            for j in shape.slopes:
                factor = factor * self.slopes[rows, j]
            if shape.rate:
                decay *= np.exp(np.maximum(-shape.rate * self._gaps[rows], -50))
            band = np.empty((2, len(decay)), order="F")
            band[1, :-1] = -decay[1:]
            values = np.multiply(values, factor[:, None], order="F")
            sums = values.copy(order="F")
            sums[0] += decay[0] * carried
            sums = lapack.dtbtrs(band, sums, uplo="L", diag="U", overwrite_b=True)[0]
            carried = sums[-1].copy()
            # A row's copies count half here, and half in the transpose.
            sums -= values * self._own_share[rows, None]
            total = total + values.T @ sums
        return total + np.transpose(total)

    def total(self, shape: Shape, *, for_fitting: bool = False) -> float:
        """Return Σ shape, with the rows' counts or with their weights in the fit of ρ."""
        if (shape, for_fitting) not in self._totals:
            weights = self._weights if for_fitting else self.counts
            self._totals[shape, for_fitting] = self._diagonal(
                shape, weights, np.ones((len(weights), 1))
            )[0]
        return self._totals[shape, for_fitting]

    def degrees_of_freedom(self, shape: Shape) -> float:
        """Count the independent stretches or clusters from which a shape's ρ is learnt."""
        weights, own = self._weights, self._weights**2 / self.frequencies
        if shape.rate:
            return weights.sum() ** 2 / (own.sum() + 2 * self.total(shape, for_fitting=True))
        shares = np.add.reduceat(weights, np.flatnonzero(~self._joined)) ** 2
        return shares.sum() ** 2 / (shares @ shares)

    def _seen(self, shape: Shape, scores: np.ndarray) -> float:
        return self._diagonal(shape, self._weights, scores).sum()

    def _diagonal(self, shape: Shape, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        blocks = ((rows, values[rows]) for rows in chunks(len(values), 8))
        return self.products(shape, weights, blocks).diagonal()


def fitting_weights(counts: np.ndarray, cluster_sizes: np.ndarray) -> np.ndarray:
    """Return the rows' weights in the fit of ρ."""
    return counts / (1 + _TYPICAL_CORRELATION * cluster_sizes)


def decays(gaps: np.ndarray, spans: np.ndarray) -> list[Shape]:
    """Return the shapes in time, from the gaps between times and the span of each series."""
    shortest, longest = np.median(gaps) / 2, min(_LONGEST_RANGE * spans.sum(), spans.max())
    count = 1 + max(int(np.log(longest / shortest) / np.log(_RANGE_RATIO)), 0)
    ranges = np.geomspace(shortest, max(longest, shortest), min(count, _MOST_RANGES))
    return [Shape(rate) for rate in (1 / ranges).tolist()]


def score_features(features: Features, s: np.ndarray) -> Vectors:
    """Yield blocks of (x/s, x)."""
    identity = np.eye(features.size)
    for rows in chunks(len(s), 2 * features.size, 2**17):
        x = features.take(rows).dot(identity)
        yield rows, np.hstack([x / s[rows, None], x])
