"""Simulating y at many rows together, from the posterior predictive distribution.

Each path has one draw of the curves, one of each new group's effects, and levels that the copula
joins within a cluster or a series. A row's level also decides whether it falls in a mass.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._data.sampling import Sampling
from bqr._data.variables import Frame, take
from bqr._dependence.correlation import factor_values
from bqr._posterior.conditioning import Conditioning
from bqr._posterior.forecast import affordable
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.predictive import Predictive, for_forecasts, predictives
from bqr._posterior.quantile_table import between_levels
from bqr._posterior.row_map import RowMap
from bqr._posterior.weights import DrawnWeights

_MOST_WEIGHT_DRAWS = 4 * DEFAULT_DRAWS
"""Further paths use these draws of the weights again, with other noise."""


def simulate(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    sampling: Sampling,
    count: int,
    rng: np.random.Generator,
    conditioning: Conditioning | None = None,
) -> np.ndarray:
    """Draw y, with shape (count, rows). With `conditioning`, the frame is that of its new rows."""
    posterior, values = for_forecasts(posterior), np.empty((count, rows))
    curves = _CurveDraws(posterior, count, rng)
    masses = {
        side: _CurveDraws(own, count, rng) for side, own in enumerate(posterior.masses) if own
    }
    plain = np.arange(rows)
    if conditioning is not None and conditioning.touched.size:
        plain = np.setdiff1d(plain, conditioning.touched)
        frame, sampling = take(frame, plain), sampling.take(plain)
        values[:, conditioning.touched] = _conditioned(conditioning, curves, masses, rng)
    if plain.size:
        mixed = posterior.over_new_groups(frame)
        values[:, plain] = _unconditioned(mixed, frame, len(plain), sampling, curves, masses, rng)
    return values


class _CurveDraws:
    """So many draws of the errors of a posterior's curves."""

    def __init__(self, posterior: Posterior, count: int, rng: np.random.Generator) -> None:
        self.posterior, self.count, self._rng = posterior, count, rng
        if isinstance(posterior.weights, DrawnWeights):
            most = posterior.weights.draws[:, :, 0, 0].size
        else:
            most = affordable(posterior, _MOST_WEIGHT_DRAWS) or count
        self._weights = posterior.draw_linear(rng, min(count, most))
        self._used = np.arange(count) % len(self._weights)

    @property
    def normals(self) -> np.ndarray:
        """Stage 1's normals, with shape (rank, count)."""
        assert self._weights.normals is not None
        return np.concatenate(self._weights.normals)[self._used].T

    def over(self, frame: Frame) -> Callable[[RowMap, int, int], np.ndarray]:
        """Draw the remainders jointly over some rows.

        Returns a function of the map of a run of those rows, the position of its level, and the
        run's first row. It gives the errors, with shape (rows, count).
        """
        posterior, noise = self.posterior, {}
        for j, term in enumerate(posterior.design.terms):
            covariance = posterior.covariances[posterior.middle][j]
            if covariance.variance and (beyond := term.beyond(frame, covariance)):
                drawn = term.draw_remainder(
                    take(frame, beyond.rows),
                    covariance,
                    lambda size: self._rng.standard_normal((self.count, size)),
                )
                noise[j] = beyond.rows, drawn.T

        def errors(row_map: RowMap, k: int, start: int) -> np.ndarray:
            values = row_map.apply_draws(self._weights, k)
            values -= row_map.apply(posterior.weights.means[k])[:, None]
            values = values if len(self._weights) == self.count else values[:, self._used]
            for j, beyond in row_map.beyond.items():
                own = noise[j][1][noise[j][0].searchsorted(start + beyond.rows)]
                values[beyond.rows] += np.sqrt(row_map.term_variance(j))[:, None] * own
            return values

        return errors

    def at_middle(self, frame: Frame, rows: int) -> np.ndarray:
        """Return the errors of the middle curve. A new group's effects are among them."""
        posterior, k = replace(self.posterior, averaged=()), self.posterior.middle
        (row_map,) = posterior.new_rows(frame, rows).maps([posterior.covariances[k]])
        return self.over(frame)(row_map, k, 0)


def _unconditioned(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    sampling: Sampling,
    curves: _CurveDraws,
    masses: dict[int, _CurveDraws],
    rng: np.random.Generator,
) -> np.ndarray:
    count, knots, errors = curves.count, ndtri(posterior.taus), curves.over(frame)
    values = _noise_scores(posterior, frame, rows, sampling, count, rng)
    of_masses = {side: own.at_middle(frame, rows) for side, own in masses.items()}
    effects = np.broadcast_to(0.0, (2, rows, count))
    for groups, own in posterior.groupings(frame, rows):
        effects = effects + groups.draw(own, count, rng)
        effects[0] += own.features @ groups.slopes @ curves.normals
    for part, block in predictives(posterior, frame, rows, width=count * (1 + len(knots) // 4)):
        levels = values[part].T
        chances = block.chances(
            {side: own[part].T for side, own in of_masses.items()}, in_groups=True
        )
        z = block.inner_scores(levels, *chances)
        u = _noisy(block, z, rng)
        if posterior.averaged:
            height, log_scale = effects[:, part].mT
            u = block.table.median + height + np.exp(log_scale) * (u - block.table.median)
            u = block.latent.stretch(u)
        drawn = np.array([errors(own, k, part.start) for k, own in enumerate(block.latent.maps)])
        values[part] = block.to_y(u + between_levels(knots, drawn, z.T).T, ndtr(levels), *chances).T
    return values.T


def _conditioned(
    conditioning: Conditioning,
    curves: _CurveDraws,
    masses: dict[int, _CurveDraws],
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw the given rows too, and take out what they explain."""
    posterior, frame, rows, count = (
        conditioning.posterior,
        conditioning.frame,
        conditioning.rows,
        curves.count,
    )
    scores = _noise_scores(posterior, frame, rows, conditioning.sampling, count, rng)
    errors, spare = curves.at_middle(frame, rows), rng.standard_normal((2, rows, count))
    of_masses = {
        side: (own.at_middle(frame, rows), *rng.standard_normal((2, rows, count)))
        for side, own in masses.items()
    }
    # With a mass, the curves were updated as if the noise were independent.
    alone = rng.standard_normal((rows, count)) if masses else scores
    shifts = rng.standard_normal((conditioning.units.max() + 1, count))
    for new, given, latent, noise, solutions, level_sd in conditioning.batches():
        both = np.append(new, given)
        shifted = errors[both] + level_sd[:, None] * shifts[conditioning.units[both]]
        errors[new] = latent.condition(shifted, alone[both], spare[0, both])[0]
        scores[new] = noise.condition(errors[both], scores[both], spare[int(bool(masses)), both])[1]
        for side, solution in solutions.items():
            of_masses[side][0][new] = solution.condition(*(own[both] for own in of_masses[side]))[0]
    for own, block in conditioning.blocks(4 * count):
        levels = scores[own].T
        chances = block.chances(
            {side: d[0][own].T for side, d in of_masses.items()}, in_groups=True
        )
        u = _noisy(block, block.inner_scores(levels, *chances), rng) + errors[own].T
        errors[own] = block.to_y(u, ndtr(levels), *chances).T
    return errors[conditioning.touched].T


def _noisy(block: Predictive, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the quantiles at some scores, with the errors that no other row shares."""
    sd = np.maximum(block.table.at(z, np.sqrt(block.unshared)), 0)
    return block.table.at(z) + sd * rng.standard_normal(z.shape)


def _noise_scores(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    sampling: Sampling,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw the normal scores of the rows' levels, with shape (rows, count)."""
    if posterior.correlation is None or not sampling.is_dependent:
        return rng.standard_normal((rows, count))
    correlation = posterior.correlation.get()
    (row_map,) = posterior.new_rows(frame, rows).maps([posterior.covariances[posterior.middle]])
    return correlation.draw(
        factor_values(row_map.features, correlation.factors), sampling, count, rng
    )
