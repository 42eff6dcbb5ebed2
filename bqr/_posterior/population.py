"""The distribution of y over a population of groups, each with its own effects and its own scale.

    y = m + b(x) + exp(c)·(y₀ − m),

where y₀ is y in the central group, m is its median, and (b, c) are drawn as in `GroupEffects`.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._likelihoods.noise import logit_of_score, normal_score
from bqr._maths.linalg import row_norms
from bqr._posterior.conditional import Conditional
from bqr._posterior.group_effects import GroupEffects, GroupRows
from bqr._posterior.normal_population import widened
from bqr._posterior.quantile_table import QuantileTable

CELLS_PER_ROW = 8000
_BINS = 32
_NODES, _SHARES = 3**0.5 * np.array([-1.0, 0.0, 1.0]), np.array([1, 4, 1]) / 6
"""The Gauss–Hermite rule of three points, for log s."""
_FARTHEST_SCORE = 5.0
_GAP_ERROR = 0.1
"""The relative error of the sd that a missing input leaves."""

Groupings = list[tuple[GroupEffects, GroupRows]]


class Stretch(NamedTuple):
    """Each row's `factor` κ of `population_scale`, and the `centre` about which it acts."""

    factor: np.ndarray
    centre: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Stretch values, whose rows run along the last axis."""
        return values + (self.factor - 1) * (values - self.centre)

    def table(self, table: QuantileTable) -> QuantileTable:
        """Stretch a table."""
        return QuantileTable(table.scores, self(table.values))


class Mixture(NamedTuple):
    """Copies of a `kernel`, with `shifts` (bins, rows) and `scales` (3, bins, rows).

    In each row the groups are put in `bins` (groups, rows) by their effects there, and each bin
    holds some `shares` of them.
    """

    kernel: QuantileTable
    shifts: np.ndarray
    scales: np.ndarray
    shares: np.ndarray
    bins: np.ndarray

    @classmethod
    def of(
        cls,
        table: QuantileTable,
        variance: np.ndarray,
        noise_sd: np.ndarray,
        grouping: tuple[GroupEffects, GroupRows],
        inflation: float,
    ) -> "Mixture":
        """Mix a `table` whose quantiles have an error `variance`. Only `noise_sd` scales with s."""
        (groups, rows), count = grouping, len(grouping[0].deviations)
        normal = inflation**2 * (row_norms(rows.features @ groups.normal_root) + rows.remainder)
        kernel = table.with_error(np.sqrt(variance + normal))
        effects = inflation * (1 - groups.smoothing) ** 0.5 * groups.deviations @ rows.features.T
        # The bins are even in the normal score, so that the outer groups stay apart.
        edges = ndtr(ndtri(0.5 / count) * np.linspace(1, -1, _BINS + 1))
        starts = np.unique(np.minimum(count * edges[:-1], count - 1).astype(int))
        sizes, order = np.diff(starts, append=count), np.argsort(effects, axis=0, kind="stable")

        def by_bin(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            means, squares = (
                np.add.reduceat(v, starts) / sizes[:, None] for v in (values, values**2)
            )
            return means, np.maximum(squares - means**2, 0)

        shifts, spreads = by_bin(np.take_along_axis(effects, order, 0))
        log_scales, variances = by_bin(groups.scales[0][order])
        log_scales = log_scales + _NODES[:, None, None] * np.sqrt(variances + groups.scales[1])
        # The kernel is widened to the variance that a normal one would have in each group.
        share = np.minimum(noise_sd / kernel.spread, 1) ** 2
        scales = np.sqrt(1 - share + share * np.exp(2 * log_scales) + spreads / kernel.spread**2)
        bins = np.empty(order.shape, dtype=int)
        np.put_along_axis(bins, order, np.repeat(np.arange(len(sizes)), sizes)[:, None], 0)
        return cls(kernel, shifts + rows.features @ groups.centre, scales, sizes / count, bins)

    def tails(self, y: np.ndarray, side: np.ndarray) -> np.ndarray:
        """Return each bin's chance of lying above y (side 1) or below, as (points, bins, rows)."""
        median = self.kernel.median
        own = median + (y[:, None, None] - median - self.shifts) / self.scales
        scores = self.kernel.scores_of(own.reshape(-1, len(median))).reshape(own.shape)
        return np.tensordot(_SHARES, ndtr(-side[:, None, None] * scores), (0, 1))

    def table(self) -> QuantileTable:
        """Tabulate the mixture."""
        kernel, mean = self.kernel, self.shares @ self.shifts
        y = mean + kernel.widened(
            kernel.scores[:, None], np.sqrt(self.shares @ (self.shifts - mean) ** 2)
        )
        for end, keep in ((0, np.minimum), (-1, np.maximum)):
            ends = (
                kernel.median + self.shifts + self.scales[-1] * (kernel.values[end] - kernel.median)
            )
            y[end] = keep(y[end], keep.reduce(ends))
        side = np.where(kernel.scores > 0, 1.0, -1.0)[:, None]
        return kernel.through(
            y, -side * ndtri(np.clip(self.shares @ self.tails(y, side), 1e-300, 1 - 1e-16))
        )


def mixed(
    table: QuantileTable, groupings: Groupings, variance: np.ndarray | None = None
) -> QuantileTable:
    """Mix over each grouping in turn, in the rows of its new groups.

    With the `variance` of each tabulated quantile, those rows get the posterior predictive.
    """
    noise_sd, left = table.spread, np.zeros(table.values.shape) if variance is None else variance
    for groups, rows in groupings:
        inflation = 1.0 if variance is None else groups.inflation
        mixture = Mixture.of(table, left, noise_sd, (groups, rows), inflation).table()
        table = QuantileTable(table.scores, np.where(rows.is_new, mixture.values, table.values))
        left = left * ~rows.is_new
    return table


class Population:
    """The population's quantiles and their errors. `central` has one draw.

    A missing input that stands for all its values adds a normal part, with the variance `of_gaps`.
    """

    def __init__(
        self, central: Conditional, groupings: Groupings, stretch: Stretch, of_gaps: np.ndarray
    ) -> None:
        self.central, self._groupings, self._stretch = central, groupings, stretch
        self._noise = self._own = own = QuantileTable.of(central)
        if of_gaps.any():
            wider = own.with_error(np.sqrt(of_gaps) + 0 * own.values)
            self._own = QuantileTable(own.scores, np.where(of_gaps > 0, wider.values, own.values))
        self._table, self._of_gaps = mixed(self._own, groupings), of_gaps

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return (levels, rows), for levels of shape (levels, rows or 1)."""
        return self._stretch(self._table.at(normal_score(logits)))

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y), for y of shape (values, rows)."""
        return logit_of_score(np.clip(self._stretch.table(self._table).scores_of(y), -1e100, 1e100))

    def quantile_draws(
        self, logits: np.ndarray, drawn: Conditional, normals: np.ndarray, spare: np.ndarray
    ) -> np.ndarray:
        """Move each quantile by the errors of the average group, and of having so few groups.

        `normals` are stage 1's in each draw, and the `spare` ones seed a bootstrap of the groups.
        """
        z = np.clip(normal_score(logits), -_FARTHEST_SCORE, _FARTHEST_SCORE) + 0 * self._own.median
        sd = np.sqrt(np.maximum(self._table.spread**2 - self._noise.spread**2, 0))[:, None]
        values = widened(drawn, z, sd) - widened(self.central, z, sd)
        values += (z * self._of_gaps / self._table.spread)[..., None] * _GAP_ERROR * spare
        for j, (groups, rows) in enumerate(self._groupings):
            influence = self._influence(j, z) * self._stretch.factor[:, None]
            seed = j, int(spare[:1].view(np.uint64)[0])
            values += influence @ _bootstrap_normals(seed, influence.shape[-1], len(spare))
            values += rows.features @ groups.slopes @ normals.T
        return self.quantiles(logits)[..., None] + values

    @cached_property
    def _mixtures(self) -> list[Mixture]:
        """Each grouping's mixture, of the population over all the others."""
        every, own = self._groupings, self._own
        return [
            Mixture.of(mixed(own, every[:j] + every[j + 1 :]), 0 * own.values, own.spread, one, 1.0)
            for j, one in enumerate(every)
        ]

    def _influence(self, j: int, z: np.ndarray) -> np.ndarray:
        """Return the quantiles' slopes in independent normals, as (levels, rows, groups + 2).

        A group moves a quantile q by (its chance above q, less the mean)/(G·density), and through
        the mean and the variance of the normal part. The last two normals are for the errors in the
        mean and the variance that come from the groups' own posterior variance v.
        """
        (groups, rows), mixture, table = self._groupings[j], self._mixtures[j], self._table
        above = mixture.tails(table.at(z), np.ones((len(z), 1)))
        above -= (mixture.shares @ above)[:, None]
        sparsity = (
            2 * (table.at(z + 0.25) - table.at(z - 0.25)) * np.sqrt(2 * np.pi) * np.exp(z * z / 2)
        )
        effects, h2 = groups.deviations @ rows.features.T, groups.smoothing
        between, by_variance = (effects**2).mean(axis=0), z / (2 * table.spread)
        each = np.take_along_axis(above, mixture.bins[None], 1) * sparsity[:, None]
        each += (1 - (1 - h2) ** 0.5) * effects + by_variance[:, None] * h2 * (effects**2 - between)
        v = np.maximum(np.sum(rows.features @ groups.within * rows.features, axis=1), 0)
        more = np.stack(
            [np.sqrt(2 * v) + 0 * z, by_variance * np.sqrt(2 * v * (2 * between + v))], 1
        )
        slopes = np.concatenate([each / len(effects) ** 0.5, more], axis=1) * rows.is_new
        # An even choice by height stands for all the groups only if they differ in nothing else.
        count = groups.count if len(groups.centre) == 1 else len(effects)
        return (slopes / max(count - 2, 1) ** 0.5).swapaxes(1, 2)


@lru_cache(maxsize=2)
def _bootstrap_normals(seed: tuple[int, int], groups: int, draws: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((groups, draws))
