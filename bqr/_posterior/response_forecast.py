"""The distribution of y at some rows: that of the latent u, put through the `Domain`.

With the chances π of the lower mass and ω of the upper one, the τ-quantile is the lower bound for
τ ≤ π, the upper bound for τ > 1 − ω, and otherwise T of u's quantile at (τ − π)/(1 − π − ω).
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, logit

from bqr._data.domain import LOWER, UPPER
from bqr._data.variables import Frame, take
from bqr._likelihoods.noise import CENTRES, Noise, logit_of_score, unwarp
from bqr._maths.linalg import chunks
from bqr._posterior import forecast
from bqr._posterior.forecast import Forecast, Sample
from bqr._posterior.ladder import with_ladder
from bqr._posterior.population import CELLS_PER_ROW
from bqr._posterior.posterior import Posterior
from bqr._posterior.quantile_table import SCORES, QuantileTable

_CELLS = 2**20
_LEAST_SHARE = 1e-12
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(11)
_NOISE = Noise(np.zeros(len(CENTRES)))


def forecasts(
    posterior: Posterior, frame: Frame, rows: int, width: int
) -> Iterator[tuple[slice, "ResponseForecast"]]:
    """Yield blocks of rows, small enough for `width` values in each row."""
    width += posterior.design.dense_size + len(posterior.taus)
    # Each block evaluates every level of the ladder, so such blocks repay being larger.
    cells = _CELLS if posterior.is_fitted is None else 4 * _CELLS
    for part in chunks(rows, width + CELLS_PER_ROW * bool(posterior.averaged), cells):
        yield part, ResponseForecast(posterior, take(frame, part), part.stop - part.start)


def logits_between(posterior: Posterior, frame: Frame, bounds: np.ndarray) -> np.ndarray:
    """Return logit F at both ends of each row's y, for a fit with a law."""
    logits, bounds = np.empty(bounds.shape), posterior.domain.cells(bounds)
    for part, block in forecasts(with_ladder(posterior), frame, bounds.shape[1], 16):
        logits[:, part] = [block.logits(end) for end in bounds[:, part]]
    return logits


def chance_above(g: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return P(z > 0) = F(g) for a mass's latent z, averaged over a normal error in g."""
    if not sd.any():
        return expit(_NOISE.logits(g, np.zeros(1)))
    total = np.zeros(g.shape)
    for node, weight in zip(_NODES, _WEIGHTS / _WEIGHTS.sum(), strict=True):
        total += weight * expit(_NOISE.logits(g + node * sd, np.zeros(1)))
    return np.minimum(total, 1)


def mass_table(g: np.ndarray) -> QuantileTable:
    """Tabulate the distribution of a mass's latent z."""
    noise = unwarp(_NOISE.invert(logit_of_score(SCORES)), np.zeros(1))
    return QuantileTable(SCORES, g + noise[:, None])


class ResponseForecast:
    """A block of rows, in the units of y. It answers as `Forecast` does for the `latent` u."""

    def __init__(self, posterior: Posterior, frame: Frame, rows: int) -> None:
        self.posterior, self.frame, self.rows = posterior, frame, rows
        self.latent, self._domain = Forecast(posterior.latent, frame, rows), posterior.domain
        self.offset = np.zeros(rows) + self._domain.offset(frame)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the estimates, with shape (levels, rows)."""
        if not any(self._domain.masses):
            return self.to_y(self.latent.quantiles(levels), self.offset)
        levels, (lower, upper) = levels[:, None], self._mean_chances
        u = self.latent.at_logits(inner_logits(levels, lower, upper))
        return self.at_masses(self.to_y(u, self.offset), levels, lower, upper)

    def quantile_draws(
        self, levels: np.ndarray, sample: Sample, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return (levels, rows, draws). With `rng`, the remainders are joint over the rows."""
        offset = self.offset[:, None]
        if not any(self._domain.masses):
            return self.to_y(self.latent.quantile_draws(levels, sample, rng), offset)
        levels, (lower, upper) = levels[:, None, None], self.chances(len(sample.weights))
        u = self.latent.draws_at_logits(inner_logits(levels, lower, upper), sample, rng)
        return self.at_masses(self.to_y(u, offset), levels, lower, upper)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y), for a y in each row. It may be infinite."""
        inner = self.latent.logits(self._domain.threshold(y) - self.offset)
        return self.with_masses(y, inner, *self._mean_chances)

    def logit_draws(self, y: np.ndarray, sample: Sample) -> np.ndarray:
        """Return draws of `logits`, with shape (rows, draws)."""
        inner = self.latent.logit_draws(self._domain.threshold(y) - self.offset, sample)
        return self.with_masses(y[:, None], inner, *self.chances(len(sample.weights)))

    def chances(self, draws: int) -> tuple[np.ndarray, np.ndarray]:
        """Return π and ω, with shape (rows, draws). With no draws, give their estimates."""
        lower = 1 - self._chance_above(LOWER, draws)
        return lower, (1 - lower) * self._chance_above(UPPER, draws)

    def at_masses(self, inner: np.ndarray, levels: Any, lower: Any, upper: Any) -> np.ndarray:
        """Put a bound in the place of each value whose level lies in that bound's mass."""
        low, high = self._domain.bounds
        return np.where(levels <= lower, low, np.where(levels > 1 - upper, high, inner))

    @cached_property
    def _mean_chances(self) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.chances(0)
        return lower[:, 0], upper[:, 0]

    def _chance_above(self, side: int, draws: int) -> np.ndarray:
        """Return `chance_above` for one side, averaged over any groups that a row stands for."""
        if (mass := self.posterior.mass(side)) is None:
            return np.full((self.rows, 1), float(side == LOWER))
        row_map = next(mass.row_maps(self.frame, self.rows))
        if draws:
            rng = np.random.default_rng([mass.seed, 4, side])
            g = row_map.apply_draws(mass.draw_weights(rng, _affordable(mass, draws)), 0)
            g = g[:, np.arange(draws) % g.shape[1]]
            g += np.outer(np.sqrt(row_map.remainder()), rng.standard_normal(draws))
        else:
            g = row_map.apply(mass.weights.means[0])[:, None]
        return chance_above(g, np.sqrt(row_map.between_groups())[:, None])

    def with_masses(self, y: np.ndarray, inner: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
        """Return the logit of π + (1 − π − ω)·P(T(u) ≤ y), for a y within the bounds."""
        if not any(self._domain.masses):
            return inner
        (low, high), rest = self._domain.bounds, 1 - lower - upper
        with np.errstate(divide="ignore"):
            logits = np.log(lower + rest * expit(inner)) - np.log(upper + rest * expit(-inner))
        return np.where(y < low, -np.inf, np.where(y >= high, np.inf, logits))

    def to_y(self, u: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return T(u + offset)."""
        return u if self._domain.is_plain else self._domain.from_latent(u + offset)


def _affordable(mass: Posterior, draws: int) -> int | None:
    return None if forecast.affordable(mass, draws) is None else draws


def inner_logits(levels: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the logit of the level of u that gives a level of y."""
    shares = (levels - lower) / np.maximum(1 - lower - upper, _LEAST_SHARE)
    return logit(np.clip(shares, _LEAST_SHARE, 1 - _LEAST_SHARE))
