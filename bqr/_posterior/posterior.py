"""Prediction: the quantile curves at new rows, for every engine, in the user's units."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bqr._data.variables import Frame
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import chunks, row_norms
from bqr._posterior.law import Law
from bqr._posterior.support import Support
from bqr._posterior.weights import DrawnWeights, Draws, GaussianWeights, Weights, bridge_normals
from bqr._terms.bases import TermCovariance
from bqr._terms.design import Design, take
from bqr._terms.terms import Beyond

DEFAULT_DRAWS = 1000
_MOST_DRAWN_VALUES = 250_000_000
_CELLS = 2**20
_FAR_SHARE = 0.5
"""A row is flagged when the data leave this share of a term's prior variance unexplained."""


def check_drawn_values(count: int) -> None:
    """Refuse an array of draws that would not fit in memory."""
    if count > _MOST_DRAWN_VALUES:
        raise ValueError(
            f"These draws would hold {count:,} values, and the limit is "
            f"{_MOST_DRAWN_VALUES:,}. Ask for fewer rows or draws, or use predict."
        )


class Bands(NamedTuple):
    """Each field has shape (τ, rows), but for `extrapolated`, which has shape (rows,)."""

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    extrapolated: np.ndarray


class RowMap(NamedTuple):
    """The linear map from one τ's weights to some rows, and the variance that it leaves out."""

    features: Features
    beyond: dict[int, Beyond]
    columns: list[slice]
    covariances: list[TermCovariance]

    def apply(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector of weights, or a matrix with one in each column."""
        values = self.features.dot(weights)
        for term, (rows, features, _) in self.beyond.items():
            if features is not None:
                values[rows] += features @ weights[self.columns[term]]
        return values

    def remainder(self) -> np.ndarray:
        """Return each row's variance that the weights do not carry."""
        variance = np.zeros(len(self.features))
        for term, (rows, _, share) in self.beyond.items():
            variance[rows] += share * self.covariances[term].variance
        return variance

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return each row's whole variance."""
        variance = row_norms(self.apply(weights.root)) + self.remainder()
        if weights.pooled_sd.size:
            variance += self.features.variance(weights._replace(root=weights.root[:, :0]))
        return variance


@dataclass(frozen=True)
class Posterior:
    """All that prediction needs. `covariances` is indexed by τ, then by term.

    A curve is centre + scale·(X u + remainder), where the remainder is the part of each term that
    its weights leave open: between or past the points of a basis, and in a new group.
    The paper's model has no `law`, and neither has a file of version 1.
    """

    design: Design
    taus: np.ndarray
    centre: float
    scale: float
    weights: Weights
    covariances: list[list[TermCovariance]]
    noncrossing: bool
    calibrated: bool
    seed: int
    law: Law | None = None
    support: Support = field(default_factory=Support)

    def row_maps(self, frame: Frame, rows: int) -> Iterator[RowMap]:
        """Yield the map of each τ."""
        terms = self.design.terms
        features = self.design.features(frame, rows, training=False)
        needed = list(range(len(terms)))
        for covariances in self.covariances:
            beyond = {
                j: b for j in needed if (b := terms[j].beyond(frame, covariances[j])) is not None
            }
            needed = list(beyond)
            yield RowMap(features, beyond, self.design.columns, covariances)

    def means(self, frame: Frame, rows: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of rows, and their curves with shape (τ, rows), without the bands."""
        means = self.weights.means
        for part in chunks(rows, self.design.dense_size + len(means), 2 * _CELLS):
            maps = self.row_maps(take(frame, part), part.stop - part.start)
            values = np.array([row_map.apply(u) for row_map, u in zip(maps, means, strict=True)])
            if self.noncrossing:
                values.sort(axis=0)
            yield part, self.centre + self.scale * values

    def bands(self, frame: Frame, rows: int, probability: float, simultaneous: bool) -> Bands:
        """Summarise the curves, a block of rows at a time."""
        mean, sd, lower, upper = np.empty((4, len(self.taus), rows))
        extrapolated = np.zeros(rows, dtype=bool)
        for part in chunks(rows, self._row_cost, _CELLS):
            piece = take(frame, part)
            for term in self.design.terms:
                extrapolated[part] |= term.outside(piece)
            for k, row_map in enumerate(self.row_maps(piece, part.stop - part.start)):
                summary = self._summarise(k, row_map, probability)
                mean[k, part], sd[k, part], lower[k, part], upper[k, part] = summary
                for far_rows, _, share in row_map.beyond.values():
                    extrapolated[part][far_rows[share > _FAR_SHARE]] = True
        if simultaneous and rows:
            half_width = sd * self._critical_values(frame, mean, sd, probability)[:, None]
            lower, upper = (
                np.minimum(lower, mean - half_width),
                np.maximum(upper, mean + half_width),
            )
        if self.noncrossing:
            _uncross(mean, sd, lower, upper)
        for values in (mean, lower, upper):
            values *= self.scale
            values += self.centre
        sd *= self.scale
        return Bands(mean, sd, lower, upper, extrapolated)

    def draw_weights(self, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
        """Return weights with shape (chain, draw, τ, weights). A sampler gives all, by default."""
        return self.draw_jointly(rng, count).weights

    def draw_jointly(self, rng: np.random.Generator, count: int | None = None) -> Draws:
        """Draw the weights together with stage 1's normals."""
        if isinstance(self.weights, DrawnWeights):
            return self.weights.draw(rng, count)
        return self.weights.draw(rng, count or DEFAULT_DRAWS)

    def draws(
        self, frame: Frame, rows: int, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return whole curves for drawn weights, with shape (chain, draw, τ, rows)."""
        check_drawn_values(rows * weights[..., 0].size)
        values = self._raw_draws(frame, rows, weights, rng)
        if self.noncrossing:
            values.sort(axis=2)
        values *= self.scale
        values += self.centre
        return values

    @property
    def remainder_taus(self) -> np.ndarray:
        """The levels with a remainder of their own. Calibrated curves all share stage 1's."""
        return self.taus[:1] if self.calibrated else self.taus

    @property
    def _row_cost(self) -> int:
        if isinstance(self.weights, GaussianWeights):
            return self.design.dense_size
        return self.weights.draws[:, :, 0, 0].size

    def _summarise(self, k: int, row_map: RowMap, probability: float) -> tuple[np.ndarray, ...]:
        if isinstance(self.weights, GaussianWeights):
            marginal = self.weights.marginals[k]
            mean, sd = row_map.apply(marginal.mean), np.sqrt(row_map.variance(marginal))
            half_width = ndtri(0.5 + probability / 2) * sd
            return mean, sd, mean - half_width, mean + half_width
        values = row_map.apply(self.weights.draws[:, :, k].reshape(-1, self.design.size).T)
        mean, remainder = values.mean(axis=1), row_map.remainder()
        sd = np.sqrt(values.var(axis=1) + remainder)
        if remainder.any():
            # The same normal scores for every row, so that a row alone is as in a batch.
            scores = ndtri((np.arange(values.shape[1]) + 0.5) / values.shape[1])
            values += np.outer(np.sqrt(remainder), np.random.default_rng(0).permutation(scores))
        return (
            mean,
            sd,
            *np.quantile(values, [0.5 - probability / 2, 0.5 + probability / 2], axis=1),
        )

    def _critical_values(
        self, frame: Frame, mean: np.ndarray, sd: np.ndarray, probability: float
    ) -> np.ndarray:
        """Return, for each τ, the quantile of max over rows of |f − mean|/sd."""
        rng = np.random.default_rng(self.seed)
        count = 4 * DEFAULT_DRAWS if isinstance(self.weights, GaussianWeights) else None
        weights = self.draw_weights(rng, count)
        largest = np.zeros(weights.shape[:3])
        for part in chunks(mean.shape[1], largest.size, 8 * _CELLS):
            values = self._raw_draws(take(frame, part), part.stop - part.start, weights, rng)
            largest = np.maximum(
                largest, (np.abs(values - mean[:, part]) / sd[:, part]).max(axis=3)
            )
        return np.quantile(largest, probability, axis=(0, 1))

    def _raw_draws(
        self, frame: Frame, rows: int, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        shape = weights.shape[:2]
        flat = weights.reshape(-1, *weights.shape[2:])
        values = np.empty((len(flat), len(self.taus), rows))
        noise: dict[int, np.ndarray] = {}
        for k, row_map in enumerate(self.row_maps(frame, rows) if rows else ()):
            values[:, k] = row_map.apply(flat[:, k].T).T
            for j, beyond in row_map.beyond.items():
                if j not in noise:
                    noise[j] = self._remainder_noise(j, take(frame, beyond.rows), len(flat), rng)
                sd = np.sqrt(beyond.share * row_map.covariances[j].variance)
                values[:, k, beyond.rows] += sd * noise[j][k]
        return values.reshape(*shape, len(self.taus), rows)

    def _remainder_noise(
        self, j: int, frame: Frame, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw a term's remainder at unit variance, with shape (τ, count, rows)."""
        noise = self.design.terms[j].draw_remainder(
            frame,
            self.covariances[len(self.taus) // 2][j],
            lambda size: bridge_normals(self.remainder_taus, rng, (count, size)),
        )
        return np.broadcast_to(noise, (len(self.taus), *noise.shape[1:]))


def _uncross(mean: np.ndarray, sd: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
    """Sort across τ in place, which never raises the error, and keeps lower ≤ mean ≤ upper."""
    rows = np.flatnonzero((mean[1:] < mean[:-1]).any(axis=0))
    sd[:, rows] = np.take_along_axis(sd[:, rows], np.argsort(mean[:, rows], axis=0), axis=0)
    for values in (mean, lower, upper):
        rows = np.flatnonzero((values[1:] < values[:-1]).any(axis=0))
        values[:, rows] = np.sort(values[:, rows], axis=0)
