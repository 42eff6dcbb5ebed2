"""The fit's one distribution of the latent u at some rows: its estimate and draws."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from bqr._data.variables import Frame
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, SKEW
from bqr._likelihoods.noise import MOST_LOG_SCALE, MOST_SKEW
from bqr._maths.linalg import chunks
from bqr._posterior.conditional import Conditional
from bqr._posterior.draws import Draws
from bqr._posterior.population import CELLS_PER_ROW, Population
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.row_map import RowMap
from bqr._posterior.weights import DrawnWeights, bridge_normals
from bqr._terms.terms import take

_CELLS = 2**20
_GROUPS_OF_A_GAP = 50
"""The sd that a missing input leaves is taken to be as well known as that of so many groups."""
_MOST_DRAWN_WEIGHTS = 2**24


class Sample(NamedTuple):
    """Draws of all the unknowns. Rows share them, so that a row alone is as in a batch.

    Beside the `weights` are standard normals: `remainders` for each τ's remainder, and `spare` for
    those of log s and k, and for log ω.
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


def _blocks(
    posterior: Posterior, frame: Frame, rows: int, width: int
) -> Iterator[tuple[slice, "Forecast"]]:
    """Yield blocks of rows, small enough for `width` values in each row."""
    width += posterior.design.dense_size + len(posterior.taus)
    for part in chunks(rows, width + CELLS_PER_ROW * bool(posterior.averaged), _CELLS):
        yield part, Forecast(posterior, take(frame, part), part.stop - part.start)


def simulate(
    posterior: Posterior, frame: Frame, rows: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw y, with shape (count, rows). In each draw, the rows of a new group share its effects."""
    assert posterior.law is not None
    values, effects = rng.logistic(size=(rows, count)).T, []
    if posterior.averaged and rows:
        maps = posterior.new_rows(frame, rows).maps(posterior.law.covariances[:SKEW])
        effects = [_group_effects(posterior, frame, row_map, count, rng) for row_map in maps]
    for part, forecast in _blocks(posterior, frame, rows, 8 * count):
        values[:, part] = forecast.simulate(values[:, part], *(e[:, part] for e in effects))
    return values


def _group_effects(
    posterior: Posterior, frame: Frame, row_map: RowMap, count: int, rng: np.random.Generator
) -> np.ndarray:
    effects = np.zeros((count, len(row_map)))
    for j in sorted(set(posterior.averaged) & set(row_map.beyond)):
        rows = row_map.beyond[j].rows
        normals = posterior.design.terms[j].draw_remainder(
            take(frame, rows), row_map.covariances[j], lambda k: rng.standard_normal((count, k))
        )
        effects[:, rows] += np.sqrt(row_map.term_variance(j, between=True)) * normals
    return effects


class Forecast:
    """A block of rows. Without a law, it knows only the fitted levels."""

    def __init__(self, posterior: Posterior, frame: Frame, rows: int) -> None:
        self.posterior, self.frame, self.rows = posterior, frame, rows
        self._rows = posterior.new_rows(frame, rows)
        self._maps = list(self._rows.maps(posterior.covariances))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the estimates, with shape (levels, rows)."""
        if (found := self.posterior.positions(levels)) is not None:
            return self._to_user(self._fitted(self._mean)[found, :, 0])
        return self.at_logits(logit(levels)[:, None])

    def at_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the quantiles at levels of shape (levels, rows or 1), given as logits."""
        values = self._central.quantiles(logits)[..., 0]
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
        drawn = self._conditional(sample, self._fitted(sample, rng))
        values = drawn.quantiles(logits)
        if self._population:
            middle = np.median(logits, axis=2) if logits.ndim == 3 else logits
            mixed = self._population.quantile_draws(middle, drawn, self._sd_ratios(sample))
            if logits.ndim == 3:
                mixed += values - drawn.quantiles(middle)
            values = np.where(self._mixed[:, None], np.sort(mixed, axis=0), values)
        return self._to_user(values)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y), for a y in each row. It may be infinite."""
        finite = self._standardised(y)
        logits = self._central.logits(finite)[:, 0]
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
            moved = self._population.quantile_draws(level, drawn, self._sd_ratios(sample))[0]
            mixed = (2 * level - self._population.logits(moved.T)).T
            logits = np.where(self._mixed[:, None], mixed, logits)
        return np.where(np.isinf(y[:, None]), y[:, None], logits)

    def simulate(self, logits: np.ndarray, height: Any = 0.0, log_scale: Any = 0.0) -> np.ndarray:
        """Return y at random levels (draws, rows), in groups with these effects on g and log s."""
        median = self._central.quantiles(np.zeros((1, 1)))[..., 0]
        noise = self._central.quantiles(logits)[..., 0] - median
        return self._to_user(median + height + np.exp(log_scale) * noise)

    def remainder_sds(self) -> np.ndarray:
        """Return the sd that the weights do not carry, with shape (τ, rows)."""
        return self.posterior.scale * np.sqrt([row_map.remainder() for row_map in self._maps])

    @cached_property
    def _mean(self) -> Sample:
        return Sample.at_mean(self.posterior)

    @cached_property
    def _law_maps(self) -> list[RowMap]:
        assert self.posterior.law is not None
        return list(self._rows.maps(self.posterior.law.covariances))

    @cached_property
    def _central(self) -> Conditional:
        return self._conditional(self._mean, self._fitted(self._mean))

    @cached_property
    def _mixed(self) -> np.ndarray:
        return self._law_maps[LOCATION].between_groups() > 0

    @cached_property
    def _population(self) -> Population | None:
        if not self._mixed.any():
            return None
        sd, log_sd = (np.sqrt(self._law_maps[j].between_groups()) for j in (LOCATION, LOG_SCALE))
        return Population(self._central, np.where(self._mixed, sd, 1.0), log_sd)

    def _sd_ratios(self, sample: Sample) -> np.ndarray:
        """Draw ω over its estimate. The log of an sd from G groups has variance 1/2(G − 1)."""
        design = self.posterior.design
        read = {factor for j in self.posterior.averaged for factor in design.terms[j].factors}
        counts = (len(design.variables[factor].levels) for factor in read & design.groupings)
        groups = min(counts, default=_GROUPS_OF_A_GAP)
        return np.exp(sample.spare[LOCATION] / np.sqrt(2 * max(groups - 1, 1)))

    def _fitted(self, sample: Sample, rng: np.random.Generator | None = None) -> np.ndarray:
        if rng is not None:
            joint = self.posterior.raw_draws(self.frame, self.rows, sample.weights, rng)
            values = np.moveaxis(joint.reshape(-1, *joint.shape[2:]), 0, -1)
        else:
            values = np.empty((len(self._maps), self.rows, len(sample.weights)))
            for k, row_map in enumerate(self._maps):
                normals = sample.remainders[k % len(sample.remainders)]
                values[k] = row_map.apply_draws(sample.weights, k)
                values[k] += np.outer(np.sqrt(row_map.remainder()), normals)
        return _sorted(values) if self.posterior.noncrossing else values

    def _conditional(self, sample: Sample, fitted: np.ndarray) -> Conditional:
        law, curves = self.posterior.law, []
        assert law is not None and sample.weights.normals is not None
        normals = sample.weights.normals.reshape(len(sample.weights), -1)
        for j, most in ((LOG_SCALE, MOST_LOG_SCALE), (SKEW, MOST_SKEW)):
            row_map, curve = self._law_maps[j], law.curves[j]
            rest = row_map.variance(curve.given_shared())
            values = row_map.apply_normals(curve, normals)
            curves.append(np.clip(values + np.outer(np.sqrt(rest), sample.spare[j]), -most, most))
        logits, noises = logit(self.posterior.taus), law.noises(normals)
        return Conditional(logits, _sorted(fitted), np.exp(curves[0]), curves[1], noises)

    def _standardised(self, y: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(y), 0, (y - self.posterior.centre) / self.posterior.scale)

    def _to_user(self, values: np.ndarray) -> np.ndarray:
        return self.posterior.centre + self.posterior.scale * values


def _sorted(values: np.ndarray) -> np.ndarray:
    """Sort along the first axis, in place. Checking is much faster, and few curves cross."""
    crossed = (values[1:] < values[:-1]).any(axis=0)
    values[:, crossed] = np.sort(values[:, crossed], axis=0)
    return values
