"""Prediction: the quantile curves at new rows, for every engine, in the user's units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import ndtri

from bqr._data.domain import Domain
from bqr._data.variables import Frame, take
from bqr._likelihoods.law import Law
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import chunks
from bqr._posterior.correlation import NoiseCorrelation
from bqr._posterior.draws import Draws, check_drawn_values
from bqr._posterior.far_tails import NonlinearError
from bqr._posterior.group_effects import GroupEffects, GroupRows
from bqr._posterior.lazy import Lazy
from bqr._posterior.row_map import NewRows, RowMap
from bqr._posterior.support import Support
from bqr._posterior.tails import Tails, tails_of
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights, bridge_normals
from bqr._terms.design import Design
from bqr._terms.kriging import TermCovariance

if TYPE_CHECKING:
    from bqr._posterior.ladder import Ladder

DEFAULT_DRAWS = 1000
_CELLS = 2**20


class Bands(NamedTuple):
    """Each field has shape (τ, rows), but for `extrapolated`, which has shape (rows,)."""

    mean: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    extrapolated: np.ndarray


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

    The curves here are those of the latent u. The `domain` makes y from it, with the chance of each
    side's mass from `masses`: see `response_forecast`.

    The `ladder` holds further levels. Once `with_ladder` has put them among the `taus`, `is_fitted`
    marks the model's own, and `tails` says how the distribution goes on past them. The noise has
    a `correlation` along the columns that it is `dependent_on`, which are given by argument.
    `population_scale` has the dense weights of log κ, as in the module of that name. A fit of file
    format 2 has a `normal_population`.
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
    domain: Domain = field(default_factory=Domain)
    masses: "tuple[Posterior | None, Posterior | None]" = (None, None)
    ladder: "Ladder | None" = None
    is_fitted: np.ndarray | None = None
    tails: Tails | None = None
    dependent_on: dict[str, str] = field(default_factory=dict)
    correlation: Lazy[NoiseCorrelation] | None = None
    population_scale: Lazy[np.ndarray] | None = None
    normal_population: bool = False

    @property
    def has_groups(self) -> bool:
        """Whether the formula has a term for groups."""
        return any(term.takes_new_levels for term in self.design.terms)

    @property
    def middle(self) -> int:
        """The position of the level that is nearest to the median."""
        return int(np.abs(self.taus - 0.5).argmin())

    @cached_property
    def group_effects(self) -> list[GroupEffects]:
        """The distribution of each grouping's effects."""
        assert self.law is not None
        return GroupEffects.each(self.design, self.law)

    def groupings(self, frame: Frame, rows: int) -> list[tuple[GroupEffects, GroupRows]]:
        """List the `averaged` groupings in which some of these rows are new."""
        every = self.group_effects if self.averaged else []
        found = [(own, own.at(frame, rows)) for own in every if set(own.terms) & set(self.averaged)]
        return [pair for pair in found if pair[1].is_new.any()]

    def over_new_groups(self, frame: Frame) -> "Posterior":
        """Take each new group of these rows as one that is drawn from the population."""
        grouped = [(j, term) for j, term in enumerate(self.design.terms) if term.takes_new_levels]
        new = [j for j, term in grouped if term.beyond(frame, self.covariances[0][j])]
        return replace(self, averaged=tuple(sorted({*self.averaged, *new}))) if new else self

    def marginal(self, k: int) -> Gaussian:
        """Return one level's posterior as a Gaussian. That of draws has their covariance."""
        if isinstance(self.weights, GaussianWeights):
            return self.weights.marginals[k]
        draws, (p, groups, block) = np.concatenate(self.weights.draws[:, :, k]), self.design.shape
        draws, mean = draws[:: -(-len(draws) // DEFAULT_DRAWS)], self.weights.means[k]
        root = (draws - mean).T / len(draws) ** 0.5
        cross = root[p:].reshape(groups, block, len(draws))
        return Gaussian(mean, root[:p], cross, np.zeros((groups, block, block)))

    @property
    def latent(self) -> "Posterior":
        """The same curves, taken as those of y."""
        return self if self.domain.is_plain else self._latent

    @cached_property
    def _latent(self) -> "Posterior":
        # The tails of u depend on the link, which the new domain does not have.
        tails = self.tails or tails_of(self)
        return replace(self, domain=Domain(), masses=(None, None), tails=tails)

    def mass(self, side: int) -> "Posterior | None":
        """Return the curve behind one side's mass, for the same groups as these curves."""
        own = self.masses[side]
        if own is None:
            return None
        # Each curve has found terms of its own, so a term's position differs between them.
        names = {self.design.terms[j].name for j in self.averaged}
        positions = (j for j, term in enumerate(own.design.terms) if term.name in names)
        return replace(own, averaged=tuple(positions))

    def row_maps(self, frame: Frame, rows: int) -> Iterator[RowMap]:
        """Yield the map of each τ."""
        return self.new_rows(frame, rows).maps(self.covariances)

    def new_rows(self, frame: Frame, rows: int) -> NewRows:
        """Find the features of some rows."""
        return NewRows(self.design, frame, rows, self.averaged)

    def positions(self, levels: np.ndarray) -> np.ndarray | None:
        """Find ascending levels among the fitted curves, if those are all that is asked for."""
        found = np.flatnonzero(np.isin(self.taus, levels))
        is_plain = not self.averaged and self.is_fitted is None
        return found if is_plain and len(found) == len(levels) else None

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
        far = {k: np.empty((2, rows)) for k in self._far_tails}
        shapes = {
            k: np.column_stack([tail.shape, self.weights.covariance_with(k, tail.direction)])
            for k, tail in self._far_tails.items()
        }
        for part in chunks(rows, self._row_cost, _CELLS):
            piece = take(frame, part)
            extrapolated[part] = self._outside(piece)
            for k, row_map in enumerate(self.row_maps(piece, part.stop - part.start)):
                summary = self._summarise(k, row_map, probability)
                mean[k, part], sd[k, part], lower[k, part], upper[k, part] = summary
                extrapolated[part] |= row_map.far()
                if k in far:
                    far[k][:, part] = row_map.apply(shapes[k]).T
        if simultaneous and rows:
            half_width = sd * self._critical_values(frame, mean, sd, probability)[:, None]
            lower, upper = (
                np.minimum(lower, mean - half_width),
                np.maximum(upper, mean + half_width),
            )
        for k, (height, covariance) in far.items():
            for part in chunks(rows, 32):
                middle, spread = mean[k, part], sd[k, part]
                for end, keep in ((lower[k, part], np.minimum), (upper[k, part], np.maximum)):
                    z, rho = (end - middle) / spread, covariance[part] / spread
                    keep(
                        middle + self._far_tails[k].end(z, spread, rho, height[part]),
                        middle,
                        out=end,
                    )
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
        count = len(weights)
        depth = np.full((len(self.taus), count), count // 2)
        for part in chunks(rows, depth.size, _CELLS):
            values = self.raw_draws(take(frame, part), part.stop - part.start, weights, rng)
            values = np.moveaxis(values.reshape(count, len(self.taus), -1), 0, -1).copy()
            ranks = np.empty(values.shape, dtype=int)
            np.put_along_axis(ranks, values.argsort(), np.arange(count), -1)
            depth = np.minimum(depth, np.minimum(ranks, count - 1 - ranks).min(axis=1))
        least = np.quantile(depth, 1 - probability, axis=1).min()
        return max(1 - 2 * float(least) / (count - 1), probability)

    def draw_weights(self, rng: np.random.Generator, count: int | None = None) -> Draws:
        """Draw the weights together with stage 1's normals. A sampler gives all, by default."""
        linear, (p, _, block) = self.draw_linear(rng, count), self.design.shape
        if not self._far_tails or linear.normals is None:
            return linear
        heights, shapes = np.zeros((*linear.dense.shape[:3], 1)), np.zeros(self.weights.means.shape)
        for k, tail in self._far_tails.items():
            heights[:, :, k, 0], shapes[k] = tail.at(linear.normals @ tail.direction), tail.shape

        def in_groups(groups: np.ndarray) -> np.ndarray:
            places = (p + block * groups[:, None] + np.arange(block)).ravel()
            return linear.in_groups(groups) + heights * shapes[:, places]

        return Draws(linear.dense + heights * shapes[:, :p], in_groups, linear.normals)

    def draw_linear(self, rng: np.random.Generator, count: int | None = None) -> Draws:
        """Draw as if far quantiles had no `NonlinearError`."""
        if isinstance(self.weights, DrawnWeights):
            kept = self.weights.thinned(count)
            return Draws.of(kept.draws, self.design.shape, kept.normals)
        return self.weights.draw(rng, count or DEFAULT_DRAWS)

    def draws(
        self, frame: Frame, rows: int, weights: Draws, rng: np.random.Generator
    ) -> np.ndarray:
        """Return whole curves for drawn weights, with shape (chain, draw, τ, rows)."""
        check_drawn_values(rows * len(weights) * len(self.taus))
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
    def _far_tails(self) -> dict[int, NonlinearError]:
        # Monotone draws took in this error before they were projected.
        if self.law is None or self.design.is_monotone:
            return {}
        found = (
            NonlinearError.of(self.law, *own)
            for own in zip(self.taus, self.weights.means, strict=True)
        )
        return {k: tail for k, tail in enumerate(found) if tail}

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
        weights = self.draw_linear(rng, count)
        largest = np.zeros(weights.dense.shape[:3])
        for part in chunks(mean.shape[1], largest.size, 8 * _CELLS):
            values = self.raw_draws(take(frame, part), part.stop - part.start, weights, rng)
            # A slope is exactly zero where no term reads its input.
            errors = np.abs(values - mean[:, part]) / np.where(sd[:, part], sd[:, part], np.inf)
            largest = np.maximum(largest, errors.max(axis=3))
        return np.quantile(largest, probability, axis=(0, 1))

    def raw_draws(
        self, frame: Frame, rows: int, weights: Draws, rng: np.random.Generator
    ) -> np.ndarray:
        """Do as `draws` does, but leave the curves standardised and unsorted."""
        values = np.empty((len(weights), len(self.taus), rows))
        noise: dict[int, np.ndarray] = {}
        for k, row_map in enumerate(self.row_maps(frame, rows) if rows else ()):
            values[:, k] = row_map.apply_draws(weights, k).T
            for j, beyond in row_map.beyond.items():
                if j not in noise:
                    noise[j] = self._remainder_noise(j, take(frame, beyond.rows), len(weights), rng)
                values[:, k, beyond.rows] += np.sqrt(row_map.term_variance(j)) * noise[j][k]
        return values.reshape(*weights.shape, len(self.taus), rows)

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
