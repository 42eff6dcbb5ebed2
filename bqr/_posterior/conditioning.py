"""Conditioning new rows on given ones, whose y is known, with no refit.

Rows that are linked by a group, a cluster or a series make a *unit*. Each unit is updated on its
own, so the given rows of one never move another. The noise is correlated on the scale of y's
levels, masses included. So with a mass, the curves are updated first and the noise after them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtr, ndtri

from bqr._data.domain import LOWER, UPPER
from bqr._data.sampling import Sampling
from bqr._data.variables import Frame, take
from bqr._dependence.correlation import factor_values
from bqr._likelihoods.distribution import LOG_SCALE
from bqr._posterior import breaks
from bqr._posterior.correlation import MOST_SCORE
from bqr._posterior.forecast import Forecast
from bqr._posterior.gaussian_update import CurveError, Solution, Update, moved_scores, solve
from bqr._posterior.posterior import Posterior
from bqr._posterior.predictive import Predictive, blocks_of
from bqr._posterior.quantile_table import SCORES, QuantileTable
from bqr._posterior.response_forecast import mass_table

MOST_GIVEN = 1000
_NEAREST, _NEAREST_AHEAD = 200, 60
"""A series is conditioned on so many rows, and on fewer if each time has its own."""
_ROWS_A_BATCH, _NEW_ROWS_A_BATCH = 100, 400
_OPEN = np.array([[-np.inf], [np.inf]])


class JoinedRows(NamedTuple):
    """The `frame` and `sampling` of so many `new` rows, and then of given ones with y in `ends`.

    With `ahead`, a new row sees only the given rows that are at least so many times before it.
    """

    frame: Frame
    sampling: Sampling
    new: int
    ends: np.ndarray
    ahead: int | None = None


class Batch(NamedTuple):
    """Some `new` and `given` rows, and the solutions for u, for the noise and for each mass.

    `level_sd` is the sd of a break in the level, for the new rows and then the given ones.
    """

    new: np.ndarray
    given: np.ndarray
    latent: Solution
    noise: Solution
    masses: dict[int, Solution]
    level_sd: np.ndarray


class Conditioning:
    """The update under a posterior `for_forecasts`. It reaches the `touched` new rows."""

    def __init__(self, posterior: Posterior, joined: JoinedRows) -> None:
        self.posterior, self.new = posterior, joined.new
        total = joined.new + joined.ends.shape[1]
        units = _units(posterior, joined, total)
        pairs = list(_pairs(joined, units, has_groups=posterior.has_groups))
        kept = np.unique(np.concatenate([np.arange(self.new), *(given for _, given in pairs)]))
        self._pairs = [(new, kept.searchsorted(given)) for new, given in pairs]
        self.touched = np.sort(np.concatenate([kept[:0], *(new for new, _ in pairs)]))
        self.frame, self.sampling = take(joined.frame, kept), joined.sampling.take(kept)
        self.rows, self.units = len(kept), np.unique(units[kept], return_inverse=True)[1]
        self._ends = np.hstack([np.zeros((2, self.new)), joined.ends])[:, kept]

    def blocks(self, width: int = 0) -> Iterator[tuple[np.ndarray, Predictive]]:
        """Yield the `touched` rows, a block at a time."""
        latent, masses = self._updates()
        for part in blocks_of(self.posterior, len(self.touched), width):
            rows = self.touched[part]
            updates = latent.take(rows), {side: own.take(rows) for side, own in masses.items()}
            yield rows, Predictive(self.posterior, take(self.frame, rows), len(rows), *updates)

    def _updates(self) -> tuple[Update, dict[int, Update]]:
        """Return the update of u and that of each side's mass, at all the new rows."""
        latent, masses = Update.none(self.new), {}
        for batch in self.batches():
            own, noise = batch.latent.update, batch.noise.update
            own = own._replace(
                variance_change=own.variance_change + batch.level_sd[: len(batch.new)] ** 2,
                score_mean=noise.score_mean,
                score_sd=noise.score_sd,
            )
            latent.put(batch.new, own)
            for side, mass in batch.masses.items():
                if side not in masses:
                    masses[side] = Update.none(self.new)
                masses[side].put(batch.new, mass.update)
        if not self.posterior.has_groups:
            # The errors that differ by level are then the shared curves', which a few rows leave.
            latent.share[:] = 1
        return latent, masses

    def batches(self) -> Iterator[Batch]:
        """Solve the units, several small ones at a time."""
        learnt = self.posterior.correlation
        most_score = learnt.get().most_score if learnt else MOST_SCORE
        for new, given in self._pairs:
            (table, location, log_scale), rows = self._latent, np.append(new, given)
            same, level_sd = self.units[rows, None] == self.units[rows], np.zeros(len(rows))
            table, ends = table.take(rows), self._latent_ends[:, given]
            covariance, correlation = location.covariance(rows) * same, self._correlation(rows)
            scales = log_scale.covariance(rows) * same if self.posterior.has_groups else None
            if self._masses:
                covariance *= self.posterior.has_groups
                latent = solve(table, ends, covariance, scales, np.eye(len(rows)))
                noise, masses = self._with_masses(latent, rows, given, same, correlation)
            else:
                if (time := self.sampling.time) is not None:
                    size = breaks.break_size(table, ends, covariance, correlation, time[rows], same)
                    level_sd, of_scale = size * table.spread, size * breaks.LOG_SCALE_SD
                    covariance += np.outer(level_sd, level_sd) * same
                    scales = (log_scale.covariance(rows) + np.outer(of_scale, of_scale)) * same
                latent = noise = solve(table, ends, covariance, scales, correlation, most_score)
                masses = {}
            yield Batch(new, given, latent, noise, masses, level_sd)

    def _with_masses(
        self,
        latent: Solution,
        rows: np.ndarray,
        given: np.ndarray,
        same: np.ndarray,
        correlation: np.ndarray,
    ) -> tuple[Solution, dict[int, Solution]]:
        """Update each mass's groups, and then the noise by the given rows' levels of y."""
        alone = np.eye(len(rows))
        masses, above = {}, [np.ones(len(given)), np.zeros(len(given))]
        for side, (table, error, ends) in self._masses.items():
            covariance = error.covariance(rows) * same * self.posterior.has_groups
            masses[side] = solve(table.take(rows), ends[:, given], covariance, None, alone)
            above[side] = ndtr(-table.take(given).scores_of(-masses[side].given_shift[None])[0])
        table, ends = self._latent[0].take(given), self._latent_ends[:, given]
        inner = ndtr(moved_scores(table, ends, latent.given_shift, latent.given_log_scale))
        lower, upper = 1 - above[LOWER], above[LOWER] * above[UPPER]
        levels = lower + (1 - lower - upper) * inner
        levels = np.where(self._in_mass[LOWER][given], [0 * lower, lower], levels)
        levels = np.where(self._in_mass[UPPER][given], [1 - upper, 1 + 0 * upper], levels)
        normal = QuantileTable(SCORES, np.outer(SCORES, np.ones(len(rows))))
        return solve(normal, ndtri(np.clip(levels, 0, 1)), 0 * alone, None, correlation), masses

    def _correlation(self, rows: np.ndarray) -> np.ndarray:
        if self.posterior.correlation is None:
            return np.eye(len(rows))
        return self.posterior.correlation.get().matrix(
            self._factors[rows], self.sampling.take(rows)
        )

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(replace(self.posterior.latent, averaged=()), self.frame, self.rows)

    @cached_property
    def _factors(self) -> np.ndarray:
        assert self.posterior.correlation is not None
        features = self._forecast.maps[self.posterior.middle].features
        return factor_values(features, self.posterior.correlation.get().factors)

    @cached_property
    def _latent(self) -> tuple[QuantileTable, CurveError, CurveError]:
        """The distribution of u by working score, and the errors of its median and of log s."""
        posterior, forecast, k = self.posterior, self._forecast, self.posterior.middle
        assert posterior.law is not None
        table = QuantileTable.of(forecast.central)
        return (
            posterior.correlation.get().working_table(table) if posterior.correlation else table,
            CurveError(forecast.maps[k], self.frame, posterior.marginal(k)),
            CurveError(forecast.law_maps[LOG_SCALE], self.frame, posterior.law.curves[LOG_SCALE]),
        )

    @cached_property
    def _in_mass(self) -> list[np.ndarray]:
        domain = self.posterior.domain
        pairs = zip(domain.bounds, domain.masses, strict=True)
        return [(self._ends == bound).all(axis=0) & has_mass for bound, has_mass in pairs]

    @cached_property
    def _latent_ends(self) -> np.ndarray:
        """The standardised intervals of u. A row in a mass says nothing of it."""
        posterior, domain = self.posterior, self.posterior.domain
        ends = domain.latent_intervals(self._ends) - domain.offset(self.frame)
        ends = (ends - posterior.centre) / posterior.scale
        return np.where(np.any(self._in_mass, axis=0), _OPEN, ends)

    @cached_property
    def _masses(self) -> dict[int, tuple[QuantileTable, CurveError, np.ndarray]]:
        """Each mass's latent variable, its error and its intervals, as in `Domain.side_rows`."""
        found = {}
        for side, mass in enumerate(self.posterior.masses):
            if mass:
                row_map = next(mass.row_maps(self.frame, self.rows))
                is_above = self._in_mass[side] == (side == UPPER)
                ends = np.where(is_above, [[0.0], [np.inf]], [[-np.inf], [0.0]])
                found[side] = (
                    mass_table(row_map.apply(mass.weights.means[0])),
                    CurveError(row_map, self.frame, mass.marginal(0)),
                    np.where(self._in_mass[LOWER] & (side == UPPER), _OPEN, ends),
                )
        return found


def _units(posterior: Posterior, joined: JoinedRows, rows: int) -> np.ndarray:
    """Number the sets of rows that are linked."""
    labels = [groups.codes(joined.frame) for groups in posterior.group_effects]
    if posterior.correlation is not None:
        cluster = joined.sampling.cluster
        labels.append(np.zeros(rows, dtype=int) if cluster is None else cluster)
    firsts = []
    for own in labels:
        _, first, codes = np.unique(own, return_index=True, return_inverse=True)
        firsts.append(first[codes])
    edges = np.tile(np.arange(rows), len(firsts)), np.concatenate(firsts)
    graph = sparse.coo_matrix((np.ones(len(edges[0])), edges), (rows, rows))
    return connected_components(graph, directed=False)[1] if rows else edges[0]


def _pairs(
    joined: JoinedRows, units: np.ndarray, *, has_groups: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of new rows, each with the given rows that bear on them."""
    time, small = joined.sampling.time, []
    order = np.lexsort((np.zeros(len(units)) if time is None else time, units))
    for rows in np.split(order, np.flatnonzero(np.diff(units[order])) + 1):
        new, given = rows[rows < joined.new], rows[rows >= joined.new]
        if not (new.size and given.size):
            continue
        if joined.ahead and time is not None:
            times = np.unique(time[rows])
            for rank in np.unique(times.searchsorted(time[new])):
                seen = given[time[given] < times[max(rank - joined.ahead + 1, 0)]]
                if seen.size:
                    yield new[time[new] == times[rank]], seen[-_NEAREST_AHEAD:]
        elif len(rows) <= _ROWS_A_BATCH:
            small.append((new, given))
            if sum(len(a) + len(b) for a, b in small) >= _ROWS_A_BATCH:
                yield _concatenated(small)
                small = []
        elif len(given) > _NEAREST and time is not None and not has_groups:
            # The new rows among each stretch of the given ones share the rows around that stretch.
            stretches = time[given].searchsorted(time[new]) // (_NEAREST // 2)
            for stretch in np.unique(stretches):
                start = np.clip((2 * stretch - 1) * _NEAREST // 4, 0, len(given) - _NEAREST)
                yield from _in_batches(new[stretches == stretch], given[start : start + _NEAREST])
        elif len(given) > MOST_GIVEN:
            raise ValueError(
                f"given= has {len(given):,} rows that are linked by their groups or their cluster, "
                f"and the limit is {MOST_GIVEN:,}. Pass fewer, or fit the model again with them."
            )
        else:
            yield from _in_batches(new, given)
    if small:
        yield _concatenated(small)


def _concatenated(pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    new, given = map(np.concatenate, zip(*pairs, strict=True))
    return new, given


def _in_batches(new: np.ndarray, given: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, len(new), _NEW_ROWS_A_BATCH):
        yield new[start : start + _NEW_ROWS_A_BATCH], given
