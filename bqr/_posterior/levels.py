"""Quantiles at any level, or over a population of groups, with bands from draws."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from bqr._data.domain import Domain
from bqr._data.variables import Frame
from bqr._posterior.forecast import Sample
from bqr._posterior.ladder import for_levels, with_ladder
from bqr._posterior.posterior import DEFAULT_DRAWS, Bands, Posterior
from bqr._posterior.response_forecast import forecasts
from bqr._posterior.stepped import stepped_moments

_DRAWS = 4 * DEFAULT_DRAWS


def means(posterior: Posterior, frame: Frame, rows: int, levels: np.ndarray) -> np.ndarray:
    """Return the curves at ascending levels, with shape (levels, rows)."""
    values = np.empty((len(levels), rows))
    for part, forecast in forecasts(for_levels(posterior, levels), frame, rows, 8 * len(levels)):
        values[:, part] = forecast.quantiles(levels)
    return values


def bands(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    levels: np.ndarray,
    probability: float,
    simultaneous: bool,
) -> Bands:
    """Summarise the quantiles of y at ascending levels."""
    domain = posterior.domain
    if not any(domain.masses):
        found = _latent_bands(posterior.latent, frame, rows, levels, probability, simultaneous)
        return found if domain.is_plain else mapped(found, domain, domain.offset(frame))
    laddered = with_ladder(posterior)
    blocks = partial(forecasts, laddered, frame, rows)
    figures = from_draws(laddered, blocks, rows, levels, probability, simultaneous, DEFAULT_DRAWS)
    figures[2:] = np.clip(np.sort(figures[2:], axis=1), *domain.bounds)
    if domain.discrete:
        figures[2], figures[3] = (
            domain.floor(figures[2] + 1e-9),
            0 - domain.floor(1e-9 - figures[3]),
        )
    return Bands._make([*figures, posterior.extrapolated(frame, rows)])


def mapped(latent: Bands, domain: Domain, offset: Any) -> Bands:
    """Map bands of u to y. A count's quantile moves in steps, so it is averaged over the band."""
    centre, sd = latent.mean + offset, latent.sd
    lower, upper = (domain.from_latent(end + offset) for end in (latent.lower, latent.upper))
    if not domain.discrete:
        spread = (domain.from_latent(centre + sd) - domain.from_latent(centre - sd)) / 2
        return Bands(domain.from_latent(centre), spread, lower, upper, latent.extrapolated)
    mean, spread = stepped_moments(domain, centre, sd)
    return Bands(
        np.clip(np.sort(mean, axis=0), lower, upper), spread, lower, upper, latent.extrapolated
    )


def _latent_bands(
    posterior: Posterior,
    frame: Frame,
    rows: int,
    levels: np.ndarray,
    probability: float,
    simultaneous: bool,
) -> Bands:
    """Summarise the curves of u. A fitted level is as in `Posterior.bands`.

    A far tail's draws may have no variance, so `sd` is half the width of their central 68%.
    """
    if simultaneous and posterior.design.is_monotone:
        probability, simultaneous = posterior.envelope(frame, rows, probability), False
    if (found := posterior.positions(levels)) is not None:
        *figures, flags = posterior.bands(frame, rows, probability, simultaneous)
        if len(found) < len(posterior.taus):
            figures = [figure[found] for figure in figures]
        return Bands._make([*figures, flags])
    laddered = with_ladder(posterior)
    blocks = partial(forecasts, laddered, frame, rows)
    # The join to the fitted bands, below, varies by row and could undo monotone=.
    if posterior.averaged or posterior.design.is_monotone:
        figures = list(from_draws(laddered, blocks, rows, levels, probability, simultaneous))
        figures[2:] = np.sort(figures[2:], axis=1)
        return Bands._make([*figures, posterior.extrapolated(frame, rows)])

    taus, after = posterior.taus, np.searchsorted(posterior.taus, levels)
    sides = np.array([np.maximum(after - 1, 0), np.minimum(after, len(taus) - 1)])
    every = np.union1d(levels, taus[sides])
    drawn = _ascending(from_draws(laddered, blocks, rows, every, probability, simultaneous))
    *fitted, flags = posterior.bands(frame, rows, probability, simultaneous)
    own, (low, high) = drawn[:, np.searchsorted(every, levels)], np.searchsorted(every, taus[sides])
    # Take out the draws' error at the fitted levels on each side, so that the bands join theirs.
    gaps = drawn[:, high] - drawn[:, low]
    share = np.divide(own - drawn[:, low], gaps, out=np.zeros(gaps.shape), where=gaps > 0)
    share[1] = share[0]
    exact = np.array(fitted) if posterior.noncrossing else _ascending(np.array(fitted))
    own += (1 - share) * (exact[:, sides[0]] - drawn[:, low])
    own += share * (exact[:, sides[1]] - drawn[:, high])
    given, position = np.nonzero(levels[:, None] == taus)
    own[:, given] = np.array(fitted)[:, position]
    mean, sd, lower, upper = own
    return Bands(mean, np.abs(sd), np.minimum(lower, mean), np.maximum(upper, mean), flags)


def _ascending(figures: np.ndarray) -> np.ndarray:
    figures[[0, 2, 3]] = np.sort(figures[[0, 2, 3]], axis=1)
    return figures


def from_draws(
    posterior: Posterior,
    blocks: Callable[[int], Iterable[tuple[slice, Any]]],
    rows: int,
    levels: np.ndarray,
    probability: float,
    simultaneous: bool,
    draws: int = _DRAWS,
) -> np.ndarray:
    """Stack the mean, sd, lower and upper. `blocks` does as `forecasts` does, given a width."""
    sample, figures = Sample.of(posterior, draws), np.empty((4, len(levels), rows))
    width, (mean, sd, lower, upper) = (
        len(sample.weights) * (len(levels) + len(posterior.taus)),
        figures,
    )
    shares = [0.5 - probability / 2, 0.5 + probability / 2, *ndtr([-1, 1])]
    for part, forecast in blocks(width):
        drawn = np.sort(forecast.quantile_draws(levels, sample))
        ends = np.quantile(drawn, shares, axis=-1)
        mean[:, part], sd[:, part] = forecast.quantiles(levels), (ends[3] - ends[2]) / 2
        if posterior.domain.discrete:
            mean[:, part] = np.clip(drawn.mean(axis=-1), ends[0], ends[1])
        lower[:, part] = np.minimum(ends[0], mean[:, part])
        upper[:, part] = np.maximum(ends[1], mean[:, part])
    if simultaneous:
        # Stretch each side of the band until it holds its half of the misses of whole curves.
        rng, sides = np.random.default_rng(posterior.seed), figures[2:] - mean
        largest = np.ones((2, len(levels), len(sample.weights)))
        for part, forecast in blocks(width // 8):
            errors = forecast.quantile_draws(levels, sample, rng) - mean[:, part, None]
            side = sides[:, :, part, None]
            largest = np.maximum(largest, (errors / np.where(side, side, np.inf)).max(axis=2))
        figures[2:] = mean + sides * np.quantile(largest, shares[1], axis=2, keepdims=True)
    return figures
