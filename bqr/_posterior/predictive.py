"""The posterior predictive distribution of y: the fitted one, averaged over the posterior.

It is computed by quadrature from each quantile's mean and variance. So it has no Monte Carlo error,
and a row alone is as in a batch.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logit, ndtr, ndtri

from bqr._data.domain import LOWER, UPPER
from bqr._data.variables import Frame, take
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.noise import logit_of_score, normal_score
from bqr._maths.linalg import chunks, row_norms
from bqr._posterior import population
from bqr._posterior.gaussian_update import Update
from bqr._posterior.ladder import with_ladder
from bqr._posterior.levels import mapped
from bqr._posterior.posterior import Bands, Posterior
from bqr._posterior.quantile_table import QuantileTable
from bqr._posterior.response_forecast import ResponseForecast, chance_above, inner_logits

_CELLS, _CELLS_PER_ROW = 2**20, 300
_MOST_SCALE_ERROR, _MOST_IN_A_WEIBULL_TAIL = 0.5, 0.15
"""Past the ladder the error of s is taken as normal, which can hold only for a small one."""
_NORMALS = np.random.default_rng(0).permuted(
    np.tile(ndtri((np.arange(400) + 0.5) / 400), (3, 1)), axis=1
)
"""Draws for the bands: of the latent quantile, and of each side's mass."""


def for_forecasts(posterior: Posterior) -> Posterior:
    """Add the ladder. A sampler's levels, which were drawn apart, give way to their joint moments.

    The variance that a missing input leaves is taken as an error of the curves.
    """
    terms = posterior.design.terms
    posterior = replace(
        posterior, averaged=tuple(j for j in posterior.averaged if terms[j].takes_new_levels)
    )
    moments = getattr(posterior.weights, "moments", None)
    is_apart = moments is not None and not posterior.design.is_monotone
    return with_ladder(replace(posterior, weights=moments) if is_apart else posterior)  # type: ignore[arg-type]


def blocks_of(posterior: Posterior, rows: int, width: int) -> Iterator[slice]:
    """Split rows into blocks, small enough for a `Predictive` and `width` more values a row."""
    width += _CELLS_PER_ROW + posterior.design.dense_size
    return chunks(rows, width + population.CELLS_PER_ROW * bool(posterior.averaged), _CELLS)


def predictives(
    posterior: Posterior, frame: Frame, rows: int, width: int = 0
) -> Iterator[tuple[slice, "Predictive"]]:
    """Yield the predictive distribution, given no rows, in `blocks_of` some rows."""
    for part in blocks_of(posterior, rows, width):
        yield part, Predictive(posterior, take(frame, part), part.stop - part.start)


class Predictive:
    """A block of rows, under a posterior `for_forecasts`, and perhaps given other rows.

    Given rows come as the `update` of the latent value, and the `mass_updates` by side.

    `table` is the fitted distribution of the standardised latent u, in the central group of any
    population. Its quantiles have the posterior `variance`. Of that, `unshared` is the part which
    `simulate` does not take from draws of the weights.
    """

    def __init__(
        self,
        posterior: Posterior,
        frame: Frame,
        rows: int,
        update: Update | None = None,
        mass_updates: dict[int, Update] | None = None,
    ) -> None:
        self.posterior, self.update, self._mass_updates = posterior, update, mass_updates or {}
        self.response = ResponseForecast(posterior, frame, rows)
        self.latent = self.response.latent
        self.table = QuantileTable.of(self.latent.central)
        self.variance, self.unshared, middle = self._variances()
        if update is not None:
            self._condition(update, middle)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the predictive quantiles of y, with shape (levels, rows)."""
        table, sd = self._predictive
        scores = self.inner_scores(ndtri(levels)[:, None], *self._chances)
        return self.to_y(table.at_with_error(scores, sd), levels[:, None], *self._chances)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return the predictive logit P(Y ≤ y), for a y in each row. It may be infinite."""
        (table, sd), u = self._predictive, self._to_latent(y)
        scores = table.scores_with_error(np.where(np.isinf(u), 0, u)[None], sd)[0]
        inner = np.where(np.isinf(u), u, logit_of_score(scores))
        return self.response.with_masses(y, inner, *self._chances)

    def logit_draws(self, y: np.ndarray) -> np.ndarray:
        """Return draws of the fitted distribution's logit P(Y ≤ y), with shape (draws, rows)."""
        table, u = self._fitted, self._to_latent(y)
        finite = np.where(np.isinf(u), 0, u)[None]
        scores = table.scores_of(finite + self._sd_at(table.scores_of(finite)) * _NORMALS[:1].T)
        inner = np.where(np.isinf(u), u, logit_of_score(np.clip(scores, -1e100, 1e100)))
        return self.response.with_masses(y, inner, *self._chance_draws())

    def bands(self, levels: np.ndarray, probability: float) -> np.ndarray:
        """Stack the mean, sd, lower and upper of the fitted distribution's quantiles."""
        posterior, domain, scores = self.posterior, self.posterior.domain, ndtri(levels)[:, None]
        if not any(domain.masses):
            mean = posterior.centre + posterior.scale * self._fitted.at(scores)
            sd, z = posterior.scale * self._sd_at(scores), ndtri(0.5 + probability / 2)
            ends = np.sort([mean - z * sd, mean + z * sd], axis=1)
            found = Bands(mean, sd, ends[0], ends[1], np.empty(0))
            return np.array(
                (found if domain.is_plain else mapped(found, domain, self.response.offset))[:4]
            )

        def at(level: float, chances: Any, errors: Any) -> np.ndarray:
            z = self.inner_scores(np.full((1, 1), ndtri(level)), *chances)
            return self.to_y(self._fitted.at(z) + self._sd_at(z) * errors, level, *chances)

        drawn, central = self._chance_draws(), self.chances([0.0, 0.0])
        draws = np.array([at(level, drawn, _NORMALS[:1].T) for level in levels])
        shares = [0.5 - probability / 2, 0.5 + probability / 2, *ndtr([-1, 1])]
        lower, upper, low, high = np.quantile(draws, shares, axis=1, method="inverted_cdf")
        mean = draws.mean(axis=1) if domain.discrete else [at(t, central, 0.0)[0] for t in levels]
        return np.array([mean, (high - low) / 2, np.minimum(lower, mean), np.maximum(upper, mean)])

    def chances(
        self, errors: Any, *, in_groups: bool = False, conditioned: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return π and ω, at these errors of each side's curve. With None, average over them.

        Errors `in_groups` hold the effects of new groups, which are otherwise averaged over too.
        """
        above: list[Any] = [1.0, 0.0]
        for side, (mean, variance, between) in self._masses.items():
            if errors is None:
                above[side] = chance_above(mean, np.sqrt(variance + between))
            else:
                above[side] = chance_above(mean + errors[side], np.sqrt(between) * (not in_groups))
        lower, upper = np.broadcast_arrays(1 - above[LOWER], above[LOWER] * above[UPPER])
        if self.update is None or not conditioned:
            return lower, upper
        mean, sd = self.update.score_mean, self.update.score_sd
        return ndtr((ndtri(lower) - mean) / sd), ndtr((ndtri(upper) + mean) / sd)

    def inner_scores(self, scores: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
        """Turn normal scores of y into those of u, given the chances of the masses."""
        return normal_score(inner_logits(ndtr(scores), lower, upper)) if self._masses else scores

    def to_y(self, u: np.ndarray, levels: Any, lower: Any, upper: Any) -> np.ndarray:
        """Turn standardised quantiles of u into those of y at these levels."""
        y = self.response.to_y(
            self.posterior.centre + self.posterior.scale * u, self.response.offset
        )
        return self.response.at_masses(y, levels, lower, upper) if self._masses else y

    def _variances(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `variance` and `unshared`, and the variance of the curve nearest the median.

        Past the outer curves, the error of s adds Var(log s) times the growth in (Q − median)².
        """
        posterior, table, law = self.posterior, self.table, self.posterior.law
        assert law is not None
        knots = normal_score(logit(posterior.taus))
        sds = np.sqrt(
            [own.variance(posterior.marginal(k)) for k, own in enumerate(self.latent.maps)]
        )
        shares = np.array([np.interp(table.scores, knots, one) for one in np.eye(len(knots))])
        is_weibull = any(side is not None for side in posterior.tails or ())
        most = _MOST_IN_A_WEIBULL_TAIL if is_weibull else _MOST_SCALE_ERROR
        of_scale = np.minimum(
            self.latent.law_maps[LOG_SCALE].variance(law.curves[LOG_SCALE]), most**2
        )
        outer = table.at(np.clip(table.scores, knots[0], knots[-1])[:, None])
        squares = np.clip([table.values - table.median, outer - table.median], -1e100, 1e100) ** 2
        tails = of_scale * np.maximum(squares[0] - squares[1], 0)
        return (shares.T @ sds) ** 2 + tails, tails, sds[posterior.middle] ** 2

    def _condition(self, update: Update, middle: np.ndarray) -> None:
        table, scale, z = self.table, np.exp(update.log_scale), self.table.scores[:, None]
        values = table.median + update.shift + scale * (table.values - table.median)
        self.unshared = np.maximum(self.variance - middle, 0) * update.share * scale**2
        if self.posterior.correlation is not None:
            correlation = self.posterior.correlation.get()
            mean, sd = update.score_mean, update.score_sd
            if self._masses:
                # A level of y given the rows is the level Φ(mean + sd·z) of y alone.
                lower, upper = self._chances
                of_y = ndtri(np.clip(lower + (1 - lower - upper) * ndtr(z), 1e-300, 1 - 1e-16))
                scores = self.inner_scores(mean + sd * of_y, *self.chances(None, conditioned=False))
            else:
                scores = correlation.conditional_scores(table, mean, sd)
            # The error of a far quantile also moves the given rows' scores, and so far cancels.
            of_curves = sd**2 * np.maximum(table.at(scores, self.unshared), 0)
            # The correlation was estimated, with errors like those of a regression's slope and sd.
            explained = np.maximum(1 - sd**2, 0)
            errors = sd**2 * (2 * mean**2 + explained * z**2) / correlation.units
            self.unshared = of_curves + (scale * table.spread) ** 2 * errors
            values = table.at(scores, values)
        self.table = QuantileTable.rising(table.scores, values)
        self.variance = self.unshared + np.maximum(middle + update.variance_change, 0)

    @cached_property
    def _masses(self) -> dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The mean and variance of each mass's curve, and the variance between its groups."""
        found = {}
        for side in (LOWER, UPPER):
            if mass := self.posterior.mass(side):
                row_map = next(mass.row_maps(self.latent.frame, self.latent.rows))
                update = self._mass_updates.get(side) or Update.none(self.latent.rows)
                mean = row_map.apply(mass.weights.means[0]) + update.shift
                variance = row_map.variance(mass.marginal(0)) + update.variance_change
                found[side] = mean, np.maximum(variance, 0), row_map.between_groups()
        return found

    @cached_property
    def _chances(self) -> tuple[np.ndarray, np.ndarray]:
        return self.chances(None)

    def _chance_draws(self) -> tuple[np.ndarray, np.ndarray]:
        sds = {side: np.sqrt(variance) for side, (_, variance, _) in self._masses.items()}
        return self.chances({side: _NORMALS[1 + side, :, None] * sd for side, sd in sds.items()})

    @cached_property
    def _fitted(self) -> QuantileTable:
        return self.latent.stretch.table(population.mixed(self.table, self.latent.groupings))

    @cached_property
    def _average_variance(self) -> np.ndarray:
        """The `variance`, for a population that of its average group, which is better known."""
        law, groupings = self.posterior.law, self.latent.groupings
        if law is None or not groupings:
            return self.variance
        location = law.curves[LOCATION].centred()
        central = self.latent.law_maps[LOCATION].apply_normals(
            location, np.eye(location.root.shape[1])
        )
        average = central + sum(rows.features @ groups.slopes for groups, rows in groupings)
        # Given rows have changed the errors that these slopes describe.
        change = (row_norms(average) - row_norms(central)) * (self.update is None)
        return np.maximum(self.variance + change, 0)

    @cached_property
    def _predictive(self) -> tuple[QuantileTable, np.ndarray]:
        """A table, and the sd of the errors that it does not hold yet."""
        variance, groupings = self._average_variance, self.latent.groupings
        is_mixed = np.any([rows.is_new for _, rows in groupings], axis=0)
        stretch = self.latent.stretch
        table = stretch.table(population.mixed(self.table, groupings, variance / stretch.factor**2))
        return table, np.sqrt(variance) * ~is_mixed

    def _sd_at(self, scores: np.ndarray) -> np.ndarray:
        scores = np.clip(scores, self.table.scores[0], self.table.scores[-1])
        return np.sqrt(np.maximum(self.table.at(scores, self.variance), 0))

    def _to_latent(self, y: np.ndarray) -> np.ndarray:
        u = self.posterior.domain.threshold(y) - self.response.offset
        return (u - self.posterior.centre) / self.posterior.scale
