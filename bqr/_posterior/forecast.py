"""The fit's one distribution of the latent u at some rows: its estimate and draws."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from bqr._data.variables import Frame
from bqr._dependence.correlation import factor_values
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, SKEW
from bqr._likelihoods.noise import MOST_LOG_SCALE, MOST_SKEW, normal_score
from bqr._posterior.conditional import Conditional, around_fitted, ascending
from bqr._posterior.draws import Draws
from bqr._posterior.normal_population import NormalPopulation
from bqr._posterior.population import Groupings, Population, Stretch
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.quantile_table import QuantileTable, between_levels
from bqr._posterior.row_map import RowMap
from bqr._posterior.weights import DrawnWeights, bridge_normals

_MOST_DRAWN_WEIGHTS = 2**24
_MOST_LOG_STRETCH = 3.0
_TAIL_ERROR = 0.25
"""The sd of the logarithm of a distance past the ladder, where each draw has a level of its own."""


class Sample(NamedTuple):
    """Draws of all the unknowns. Rows share them, so that a row alone is as in a batch.

    Beside the `weights` are standard normals: `remainders` for each τ's remainder, and `spare` for
    those of log s and k, and for the population.
    """

    weights: Draws
    remainders: np.ndarray
    spare: np.ndarray

    @classmethod
    def around(cls, posterior: Posterior, drawn: Draws, rng: np.random.Generator) -> "Sample":
        """Complete some draws of the weights."""
        remainders = bridge_normals(posterior.remainder_taus, rng, (len(drawn),))
        return cls(drawn, remainders, rng.standard_normal((3, len(drawn))))

    @classmethod
    def of(cls, posterior: Posterior, most: int) -> "Sample":
        """Draw under the fit's own seed, as often as `affordable` says."""
        rng = np.random.default_rng(posterior.seed)
        return cls.around(posterior, posterior.draw_weights(rng, affordable(posterior, most)), rng)

    @classmethod
    def at_mean(cls, posterior: Posterior) -> "Sample":
        """Return the estimates, as one draw."""
        law, means = posterior.law, posterior.weights.means[None, None]
        normals = None if law is None else np.zeros((1, 1, law.gamma.root.shape[1]))
        return cls(
            Draws.of(means, posterior.design.shape, normals), np.zeros((1, 1)), np.zeros((3, 1))
        )


def affordable(posterior: Posterior, most: int) -> int | None:
    """Ask for `most` draws, or fewer of a very large model. A sampler gives all that it has."""
    if isinstance(posterior.weights, DrawnWeights):
        return None
    room = _MOST_DRAWN_WEIGHTS // (len(posterior.taus) * posterior.weights.drawn_at_once)
    return min(most, max(room, DEFAULT_DRAWS // 2))


class Forecast:
    """A block of rows. Without a law, it knows only the fitted levels."""

    def __init__(self, posterior: Posterior, frame: Frame, rows: int) -> None:
        self.posterior, self.frame, self.rows = posterior, frame, rows
        self._rows = posterior.new_rows(frame, rows)
        self.maps = list(self._rows.maps(posterior.covariances))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the estimates, with shape (levels, rows)."""
        if (found := self.posterior.positions(levels)) is not None:
            return self._to_user(self._fitted(self._mean)[found, :, 0])
        return self.at_logits(logit(levels)[:, None])

    def at_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the quantiles at levels of shape (levels, rows or 1), given as logits."""
        values = self.central.quantiles(logits)[..., 0]
        if self._population:
            values = np.where(self._mixed, self._population.quantiles(logits), values)
        return self._to_user(values)

    def quantile_draws(
        self, levels: np.ndarray, sample: Sample, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return (levels, rows, draws). With `rng`, the remainders are joint over the rows."""
        if (found := self.posterior.positions(levels)) is not None:
            return self._to_user(self._fitted(sample, rng)[found])
        return self.draws_at_logits(logit(levels)[:, None], sample, rng)

    def draws_at_logits(
        self, logits: np.ndarray, sample: Sample, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Do as `quantile_draws` does, at logits of shape (levels, 1) or (levels, rows, draws)."""
        if logits.ndim == 3 and self.posterior.is_fitted is not None and not self._population:
            return self._to_user(self._tabulated_draws(normal_score(logits), sample, rng))
        drawn = self._conditional(sample, self._fitted(sample, rng))
        values = drawn.quantiles(logits)
        if self._population:
            middle = np.median(logits, axis=2) if logits.ndim == 3 else logits
            mixed = self._population_draws(middle, drawn, sample)
            if logits.ndim == 3:
                mixed += values - drawn.quantiles(middle)
            values = np.where(self._mixed[:, None], np.sort(mixed, axis=0), values)
        return self._to_user(values)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y), for a y in each row. It may be infinite."""
        finite = self._standardised(y)
        logits = self.central.logits(finite)[:, 0]
        if self._population:
            logits = np.where(self._mixed, self._population.logits(finite[None])[0], logits)
        return np.where(np.isinf(y), y, logits)

    def logit_draws(self, y: np.ndarray, sample: Sample) -> np.ndarray:
        """Return draws of `logits`, with shape (rows, draws)."""
        finite, drawn = self._standardised(y), self._conditional(sample, self._fitted(sample))
        logits = drawn.logits(finite)
        if self._population:
            # A draw that moves the quantile up by some levels moves the level down by as many.
            level = self._population.logits(finite[None])
            moved = self._population_draws(level, drawn, sample)[0]
            mixed = (2 * level - self._population.logits(moved.T)).T
            logits = np.where(self._mixed[:, None], mixed, logits)
        return np.where(np.isinf(y[:, None]), y[:, None], logits)

    def remainder_sds(self) -> np.ndarray:
        """Return the sd that the weights do not carry, with shape (τ, rows)."""
        return self.posterior.scale * np.sqrt([row_map.remainder() for row_map in self.maps])

    @cached_property
    def _mean(self) -> Sample:
        return Sample.at_mean(self.posterior)

    @cached_property
    def law_maps(self) -> list[RowMap]:
        """The maps of g, log s and k."""
        assert self.posterior.law is not None
        return list(self._rows.maps(self.posterior.law.covariances))

    @cached_property
    def central(self) -> Conditional:
        """The estimated distribution, in the central group of any population."""
        return self._conditional(self._mean, self._fitted(self._mean))

    @cached_property
    def groupings(self) -> Groupings:
        """The groupings over which some of the rows are averaged."""
        return self.posterior.groupings(self.frame, self.rows)

    @cached_property
    def stretch(self) -> Stretch:
        """The population's factor κ, which was learnt for rows that are new in every grouping."""
        scale, groupings = self.posterior.population_scale, self.groupings
        if scale is None or not groupings or len(groupings) < len(self.posterior.group_effects):
            return Stretch(np.ones(self.rows), np.zeros(self.rows))
        logs = factor_values(self.law_maps[LOCATION].features, scale.get())
        logs = np.clip(logs, -_MOST_LOG_STRETCH, _MOST_LOG_STRETCH)
        centre = self.central.quantiles(np.zeros((1, 1)))[0, :, 0]
        centre += sum(rows.features @ groups.centre for groups, rows in groupings)
        return Stretch(
            np.exp(logs * np.all([rows.is_new for _, rows in groupings], axis=0)), centre
        )

    @cached_property
    def _mixed(self) -> np.ndarray:
        return self.law_maps[LOCATION].between_groups() > 0

    @cached_property
    def _population(self) -> Population | NormalPopulation | None:
        if not self._mixed.any():
            return None
        if not self.posterior.normal_population:
            gaps = [
                j
                for j in self.posterior.averaged
                if not self.posterior.design.terms[j].takes_new_levels
            ]
            of_gaps = replace(self.law_maps[LOCATION], averaged=tuple(gaps)).between_groups()
            return Population(self.central, self.groupings, self.stretch, of_gaps)
        design = self.posterior.design
        read = {factor for j in self.posterior.averaged for factor in design.terms[j].factors}
        groups = min(len(design.variables[factor].levels) for factor in read & design.groupings)
        sd, log_sd = (np.sqrt(self.law_maps[j].between_groups()) for j in (LOCATION, LOG_SCALE))
        return NormalPopulation(self.central, np.where(self._mixed, sd, 1.0), log_sd, groups)

    def _population_draws(
        self, logits: np.ndarray, drawn: Conditional, sample: Sample
    ) -> np.ndarray:
        assert self._population is not None and sample.weights.normals is not None
        normals = np.concatenate(sample.weights.normals)
        return self._population.quantile_draws(logits, drawn, normals, sample.spare[LOCATION])

    def _tabulated_draws(
        self, z: np.ndarray, sample: Sample, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Add the ladder's errors to the estimate, which is quicker than each draw's own law."""
        table, knots = QuantileTable.of(self.central), ndtri(self.posterior.taus)
        errors = self._fitted(sample, rng) - self._fitted(self._mean)
        values, outer = (table.at(own.mT).mT for own in (z, np.clip(z, knots[0], knots[-1])))
        values = outer + (values - outer) * np.exp(_TAIL_ERROR * sample.spare[LOG_SCALE])
        return np.sort(
            [own + between_levels(knots, errors, at) for own, at in zip(values, z, strict=True)],
            axis=0,
        )

    def _fitted(self, sample: Sample, rng: np.random.Generator | None = None) -> np.ndarray:
        if rng is not None:
            joint = self.posterior.raw_draws(self.frame, self.rows, sample.weights, rng)
            values = np.moveaxis(joint.reshape(-1, *joint.shape[2:]), 0, -1)
        else:
            values = np.empty((len(self.maps), self.rows, len(sample.weights)))
            for k, row_map in enumerate(self.maps):
                normals = sample.remainders[k % len(sample.remainders)]
                values[k] = row_map.apply_draws(sample.weights, k)
                values[k] += np.outer(np.sqrt(row_map.remainder()), normals)
        return ascending(values) if self.posterior.noncrossing else values

    def _conditional(self, sample: Sample, fitted: np.ndarray) -> Conditional:
        law, curves = self.posterior.law, []
        assert law is not None and sample.weights.normals is not None
        normals = sample.weights.normals.reshape(len(sample.weights), -1)
        for j, most in ((LOG_SCALE, MOST_LOG_SCALE), (SKEW, MOST_SKEW)):
            row_map, curve = self.law_maps[j], law.curves[j]
            rest = row_map.variance(curve.given_shared())
            values = row_map.apply_normals(curve, normals)
            curves.append(np.clip(values + np.outer(np.sqrt(rest), sample.spare[j]), -most, most))
        logits, noises = logit(self.posterior.taus), law.noises(normals)
        posterior, s = self.posterior, np.exp(curves[0])
        if posterior.is_fitted is None:
            return Conditional(logits, ascending(fitted), s, curves[1], noises)
        # A gap that went as s would undo ``monotone=``.
        gap = 0.0 if posterior.design.is_monotone else s
        fitted = around_fitted(fitted, logits, posterior.is_fitted, gap)
        return Conditional(logits, fitted, s, curves[1], noises, posterior.tails)

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(y), 0, (y - self.posterior.centre) / self.posterior.scale)

    def _to_user(self, values: np.ndarray) -> np.ndarray:
        return self.posterior.centre + self.posterior.scale * values
