"""Prediction: the quantile curves at new rows, for every engine, in the user's units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bqr._data.variables import Frame
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Ties, root_rows
from bqr._maths.linalg import chunks, row_norms
from bqr._posterior.law import Bend, Law
from bqr._posterior.lazy_draws import LazyDraws
from bqr._posterior.support import Support
from bqr._posterior.weights import DrawnWeights, Draws, GaussianWeights, Weights, bridge_normals
from bqr._terms.bases import TermCovariance
from bqr._terms.design import Design, take
from bqr._terms.terms import Beyond

DEFAULT_DRAWS = 1000
_MOST_DRAWN_VALUES = 250_000_000
_CELLS = 2**20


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
    """The linear map from one curve's weights to some rows, and the variance that it leaves out.

    That does not count the variance between the new groups of the terms that are `averaged`.
    """

    features: Features
    beyond: dict[int, Beyond]
    columns: list[slice]
    covariances: list[TermCovariance]
    averaged: tuple[int, ...]
    ties: Ties | None

    def apply(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector of weights, or a matrix with one in each column."""
        places = self.features.named[1]
        return self._apply_named(
            weights if places is None else root_rows(weights, places, self.ties)
        )

    def apply_draws(self, draws: np.ndarray) -> np.ndarray:
        """Return (rows, draws), for draws of the weights in rows. They may be `LazyDraws`."""
        places = self.features.named[1]
        return self._apply_named(draws[..., slice(None) if places is None else places].T)

    def apply_normals(self, weights: Gaussian, normals: np.ndarray) -> np.ndarray:
        """Return (rows, draws) of mean + root·z, for normals z in rows."""
        mean, root, _ = self._named(weights)
        return self._apply_named(mean[:, None] + root @ normals.T)

    def _named(self, weights: Gaussian) -> Gaussian:
        places = self.features.named[1]
        return weights if places is None else weights.take(places, self.ties)

    def _apply_named(self, weights: np.ndarray) -> np.ndarray:
        values = self.features.named[0].dot(weights)
        for term, beyond in self.beyond.items():
            if beyond.features is not None:
                values[beyond.rows] += beyond.features @ weights[self.columns[term]]
        return values

    def is_averaged(self, term: int) -> np.ndarray:
        """Mark a term's `beyond` rows that stand for all groups. No weight reaches them."""
        beyond = self.beyond[term]
        if term not in self.averaged or beyond.features is None:
            return np.full(len(beyond.rows), term in self.averaged)
        return np.all(beyond.features == 0, axis=1)

    def term_variance(self, term: int, *, between: bool = False) -> np.ndarray:
        """Return a term's part of `remainder`, or of `between_groups`, at its `beyond` rows."""
        variance = self.beyond[term].share * self.covariances[term].variance
        return variance * (self.is_averaged(term) == between)

    def remainder(self) -> np.ndarray:
        """Return each row's variance that the weights do not carry."""
        return self._summed(between=False)

    def between_groups(self) -> np.ndarray:
        """Return the variance between the groups that each row stands for."""
        return self._summed(between=True)

    def far(self) -> np.ndarray:
        """Mark the rows of which the data say little."""
        far = np.zeros(len(self.features), dtype=bool)
        for term, beyond in self.beyond.items():
            far[beyond.rows] |= beyond.far & ~self.is_averaged(term)
        return far

    def _summed(self, *, between: bool) -> np.ndarray:
        variance = np.zeros(len(self.features))
        for term, beyond in self.beyond.items():
            variance[beyond.rows] += self.term_variance(term, between=between)
        return variance

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return each row's whole variance."""
        weights = self._named(weights)
        variance = row_norms(self._apply_named(weights.root)) + self.remainder()
        if weights.pooled_sd.size:
            variance += self.features.named[0].variance(weights._replace(root=weights.root[:, :0]))
        return variance


@dataclass(frozen=True)
class Posterior:
    """All that prediction needs. `covariances` is indexed by τ, then by term.

    A curve is centre + scale·(X u + remainder), where the remainder is the part of each term that
    its weights leave open: between or past the points of a basis, and in a new group.
    The paper's model has no `law`, and neither has a file of version 1.

    In the `averaged` terms a new group stands for the whole population. The curves here are then
    those of its central group, and `forecast` mixes over the rest.

    Under ``monotone=`` the weights are always draws. `drawn_jointly` says that they are joint
    across τ, and `contradictions` say where the data go against the constraint.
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
    averaged: tuple[int, ...] = ()
    drawn_jointly: bool = False
    contradictions: Sequence[str] = ()

    def row_maps(self, frame: Frame, rows: int) -> Iterator[RowMap]:
        """Yield the map of each τ."""
        features = self.design.features(frame, rows, training=False)
        return self.maps_of(frame, features, self.covariances)

    def maps_of(
        self, frame: Frame, features: Features, curves: list[list[TermCovariance]]
    ) -> Iterator[RowMap]:
        """Yield the map of each of some curves, given their terms' covariances."""
        needed = dict(enumerate(self.design.terms))
        for covariances in curves:
            # The skew leaves out some terms, which then have no variance.
            asked = [j for j in needed if covariances[j].variance]
            found = {j: needed[j].beyond(frame, covariances[j]) for j in asked}
            beyond = {j: b for j, b in found.items() if b is not None}
            needed = {j: term for j, term in needed.items() if j in beyond or j not in asked}
            yield RowMap(
                features, beyond, self.design.columns, covariances, self.averaged, self.design.ties
            )

    def positions(self, levels: np.ndarray) -> np.ndarray | None:
        """Find ascending levels among the fitted curves, if those are all that is asked for."""
        found = np.flatnonzero(np.isin(self.taus, levels))
        return found if len(found) == len(levels) and not self.averaged else None

    def extrapolated(self, frame: Frame, rows: int) -> np.ndarray:
        """Flag rows as `bands` does."""
        flags = np.zeros(rows, dtype=bool)
        for part in chunks(rows, self.design.dense_size, _CELLS):
            piece = take(frame, part)
            flags[part] = self._outside(piece)
            for row_map in self.row_maps(piece, part.stop - part.start):
                flags[part] |= row_map.far()
        return flags

    def bands(self, frame: Frame, rows: int, probability: float, simultaneous: bool) -> Bands:
        """Summarise the curves, a block of rows at a time."""
        mean, sd, lower, upper = np.empty((4, len(self.taus), rows))
        extrapolated = np.zeros(rows, dtype=bool)
        bent = {k: np.empty((2, rows)) for k in self._bends}
        for part in chunks(rows, self._row_cost, _CELLS):
            piece = take(frame, part)
            extrapolated[part] = self._outside(piece)
            for k, row_map in enumerate(self.row_maps(piece, part.stop - part.start)):
                summary = self._summarise(k, row_map, probability)
                mean[k, part], sd[k, part], lower[k, part], upper[k, part] = summary
                extrapolated[part] |= row_map.far()
                if bend := self._bends.get(k):
                    along = self.weights.covariance_with(k, bend.direction)
                    bent[k][:, part] = row_map.apply(bend.shape), row_map.apply(along)
        if simultaneous and rows:
            half_width = sd * self._critical_values(frame, mean, sd, probability)[:, None]
            lower, upper = (
                np.minimum(lower, mean - half_width),
                np.maximum(upper, mean + half_width),
            )
        for k, (height, covariance) in bent.items():
            for part in chunks(rows, 32):
                middle, spread = mean[k, part], sd[k, part]
                for end, keep in ((lower[k, part], np.minimum), (upper[k, part], np.maximum)):
                    z, rho = (end - middle) / spread, covariance[part] / spread
                    keep(middle + self._bends[k].end(z, spread, rho, height[part]), middle, out=end)
        if self.noncrossing:
            _uncross(mean, sd, lower, upper)
        for values in (mean, lower, upper):
            values *= self.scale
            values += self.centre
        sd *= self.scale
        return Bands(mean, sd, lower, upper, extrapolated)

    def envelope(self, frame: Frame, rows: int, probability: float) -> float:
        """Return the pointwise probability at which a band holds so many whole draws, at every τ.

        Unlike mean ± c·sd, such a band is monotone if the draws are.
        """
        rng = np.random.default_rng(self.seed)
        weights = self.draw_weights(rng)
        count = weights[..., 0, 0].size
        depth = np.full((len(self.taus), count), count // 2)
        for part in chunks(rows, depth.size, _CELLS):
            values = self.raw_draws(take(frame, part), part.stop - part.start, weights, rng)
            values = np.moveaxis(values.reshape(count, len(self.taus), -1), 0, -1).copy()
            ranks = np.empty(values.shape, dtype=int)
            np.put_along_axis(ranks, values.argsort(), np.arange(count), -1)
            depth = np.minimum(depth, np.minimum(ranks, count - 1 - ranks).min(axis=1))
        least = np.quantile(depth, 1 - probability, axis=1).min()
        return max(1 - 2 * float(least) / (count - 1), probability)

    def draw_weights(self, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
        """Return weights with shape (chain, draw, τ, weights). A sampler gives all, by default."""
        return self.draw_jointly(rng, count).weights

    def draw_jointly(self, rng: np.random.Generator, count: int | None = None) -> Draws:
        """Draw the weights together with stage 1's normals."""
        weights, normals = self.draw_unbent(rng, count)
        if not self._bends or normals is None:
            return Draws(weights, normals)
        heights, shapes = np.zeros(weights.shape[:3]), np.zeros(weights.shape[2:])
        for k, bend in self._bends.items():
            heights[:, :, k], shapes[k] = bend.at(normals @ bend.direction), bend.shape
        if not isinstance(weights, LazyDraws):
            return Draws(weights + heights[..., None] * shapes, normals)

        def bent(places: np.ndarray) -> np.ndarray:
            more = heights[..., None] * shapes[:, places]
            return weights.source(places) + more.reshape(-1, len(places))

        return Draws(replace(weights, source=bent), normals)

    def draw_unbent(self, rng: np.random.Generator, count: int | None = None) -> Draws:
        """Draw as if far quantiles had no `Bend`."""
        if isinstance(self.weights, DrawnWeights):
            return self.weights.draw(rng, count)
        return self.weights.draw(rng, count or DEFAULT_DRAWS, self.design.ties)

    def draws(
        self, frame: Frame, rows: int, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return whole curves for drawn weights, with shape (chain, draw, τ, rows)."""
        check_drawn_values(rows * weights[..., 0].size)
        values = self.raw_draws(frame, rows, weights, rng)
        if self.noncrossing:
            values.sort(axis=2)
        values *= self.scale
        values += self.centre
        return values

    @property
    def remainder_taus(self) -> np.ndarray:
        """The levels with a remainder of their own. Calibrated curves all share stage 1's."""
        return self.taus[:1] if self.calibrated else self.taus

    @cached_property
    def _bends(self) -> dict[int, Bend]:
        # Monotone draws were bent before they were projected.
        if self.law is None or self.design.is_monotone:
            return {}
        bends = map(self.law.bend, self.taus, self.weights.means)
        return {k: bend for k, bend in enumerate(bends) if bend}

    def _outside(self, frame: Frame) -> np.ndarray | bool:
        return reduce(np.logical_or, (term.outside(frame) for term in self.design.terms))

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
        values = row_map.apply_draws(self.weights.draws[:, :, k].reshape(-1, self.design.size))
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
        weights = self.draw_unbent(rng, count).weights
        largest = np.zeros(weights.shape[:3])
        for part in chunks(mean.shape[1], largest.size, 8 * _CELLS):
            values = self.raw_draws(take(frame, part), part.stop - part.start, weights, rng)
            # A slope is exactly zero where no term reads its input.
            errors = np.abs(values - mean[:, part]) / np.where(sd[:, part], sd[:, part], np.inf)
            largest = np.maximum(largest, errors.max(axis=3))
        return np.quantile(largest, probability, axis=(0, 1))

    def raw_draws(
        self, frame: Frame, rows: int, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Do as `draws` does, but leave the curves standardised and unsorted."""
        shape = weights.shape[:2]
        flat = weights.reshape(-1, *weights.shape[2:])
        values = np.empty((len(flat), len(self.taus), rows))
        noise: dict[int, np.ndarray] = {}
        for k, row_map in enumerate(self.row_maps(frame, rows) if rows else ()):
            values[:, k] = row_map.apply_draws(flat[:, k]).T
            for j, beyond in row_map.beyond.items():
                if j not in noise:
                    noise[j] = self._remainder_noise(j, take(frame, beyond.rows), len(flat), rng)
                values[:, k, beyond.rows] += np.sqrt(row_map.term_variance(j)) * noise[j][k]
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
