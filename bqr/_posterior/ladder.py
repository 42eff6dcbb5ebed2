"""The ladder: a fixed set of further levels, at which stage 2 also checks stage 1 against the rows.

The distribution of y passes through these curves and through the fitted ones, so every level lies
near one that the rows have checked. The ladder depends on the model alone, not on any question.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._engines import collapsed_vb
from bqr._likelihoods.distribution import LOCATION
from bqr._maths.gaussian import Gaussian
from bqr._posterior.lazy import Lazy
from bqr._posterior.monotone import monotone_draws, with_even_skew
from bqr._posterior.posterior import Posterior
from bqr._posterior.tails import tails_of
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights
from bqr._runtime import blas_threads
from bqr._stages.second import Posed, SecondStage
from bqr._terms.gap_variances import with_gap_variances
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Prior

_ROWS_BEYOND, _WIDEST_TAIL = 10, 0.05
_SPACING, _MOST_STEPS = 0.5, 6
"""In normal scores, and on each side of the median."""
_NEAR = 0.4
"""A level within this share of a step from a fitted one is left out."""
_MOST_VALUES, _COMPRESSED_FROM = 2**22, 10_000
_MOST_ITERATIONS = 100
_LEAST_SEEN, _HELD_VARIANCE = 0.5, 1e-12


class LadderLevels(NamedTuple):
    """The posterior at the ladder's levels, as in `GaussianWeights` and `Posterior`."""

    taus: np.ndarray
    own: list[Gaussian]
    inherited: list[Gaussian]
    covariances: list[list[TermCovariance]]


class Ladder(Lazy[LadderLevels]):
    """The ladder's levels, which are fitted on first use."""

    def __init__(self, make: Callable[[], LadderLevels] | None, value: Any = None) -> None:
        super().__init__(make, value)
        self._joined: list[tuple[Weights, Weights]] = []

    def joined_to(self, posterior: Posterior, order: np.ndarray) -> Weights:
        """Return the weights of the fitted levels and of the ladder's, in some order."""
        for fitted, joined in self._joined:
            if fitted is posterior.weights:
                return joined
        joined = _joined(posterior, self.get(), order)
        # A sampler's fit is asked about its draws, and about their moments.
        self._joined = [*self._joined[-1:], (posterior.weights, joined)]
        return joined


def fit_ladder(second: SecondStage, fitted: np.ndarray) -> LadderLevels:
    """Fit the ladder by the default engine. A level that does not converge is left to stage 1."""
    if not len(taus := _levels(second, fitted)):
        return LadderLevels(taus, [], [], [])
    with blas_threads(second.design.dense_size):
        problems, posed = second.pose(taus)
        posed = [_held_if_hidden(second, own) for own in posed]
        problems = replace(problems, on_sample=[own.problem for own in posed])
        guides = collapsed_vb.fit(problems, lambda *_: None, max_iterations=_MOST_ITERATIONS)
        kept = [k for k, guide in enumerate(guides) if guide.converged]
        posed, guides = [posed[k] for k in kept], [guides[k] for k in kept]
        joins = second.joins(posed, guides) if kept else []
    own = _compressed(
        [
            replace(join.bracket, mean=join.bracket.mean + one.level.prior_mean)
            for one, join in zip(posed, joins, strict=True)
        ]
    )
    covariances = [
        second.covariances(one.problem, g.theta) for one, g in zip(posed, guides, strict=True)
    ]
    if kept:
        means, rows = np.array([q.mean for q in own]), second.rows.data.source.rows
        covariances = with_gap_variances(second.design, rows, means, covariances)
    return LadderLevels(taus[kept], own, [join.error for join in joins], covariances)


def with_ladder(posterior: Posterior) -> Posterior:
    """Return the posterior at the fitted levels and at the ladder's, if it has one."""
    if posterior.ladder is None or posterior.law is None:
        return posterior
    further, design = posterior.ladder.get(), posterior.design
    taus = np.append(posterior.taus, further.taus)
    order, covariances = np.argsort(taus), posterior.covariances + further.covariances
    return replace(
        posterior,
        taus=taus[order],
        weights=posterior.ladder.joined_to(posterior, order),
        covariances=[covariances[k] for k in order],
        noncrossing=False,
        law=with_even_skew(posterior.law, design) if design.is_monotone else posterior.law,
        ladder=None,
        is_fitted=order < len(posterior.taus),
        tails=posterior.tails or tails_of(posterior),
    )


def for_levels(posterior: Posterior, levels: np.ndarray) -> Posterior:
    """Add the ladder, unless these quantiles of y are fitted curves."""
    is_enough = posterior.positions(levels) is not None and not any(posterior.domain.masses)
    return posterior if is_enough else with_ladder(posterior)


def _levels(second: SecondStage, fitted: np.ndarray) -> np.ndarray:
    """Step evenly in the normal score, out to where few rows are left. A large model has fewer.

    Dependent rows count for less, as they do in stage 2, which could not check a level further out.
    """
    tail = min(_ROWS_BEYOND / second.rows.data.total, _WIDEST_TAIL)
    reach = -ndtri(min(tail / min(second.power(tail), 1), _WIDEST_TAIL))
    location, design = second.law.curves[LOCATION], second.design
    values = location.root.size + location.cross.size + design.size * design.dense_size
    steps = max(min(int(np.ceil(reach / _SPACING)), _MOST_STEPS, _MOST_VALUES // (2 * values)), 1)
    scores = reach * np.arange(-steps, steps + 1) / steps
    gaps = np.abs(scores[:, None] - ndtri(fitted)).min(axis=1)
    return ndtr(scores[gaps > _NEAR * reach / steps])


def _compressed(levels: list[Gaussian]) -> list[Gaussian]:
    """Drop the groups' negligible slopes in the shared normals. All levels keep one shape."""
    levels = [q.compressed(_COMPRESSED_FROM) for q in levels]
    width = max((q.cross.shape[2] for q in levels), default=0)
    return [
        replace(q, cross=np.pad(q.cross, [(0, 0), (0, 0), (0, width - q.cross.shape[2])]))
        for q in levels
    ]


def _held_if_hidden(second: SecondStage, posed: Posed) -> Posed:
    """Allow no departure at a level that censoring mostly hides, where a few rows would set it."""
    sample, (p, groups, block) = second.rows.sample, second.design.shape
    if np.average(posed.level.seen(sample), weights=sample.block.counts) >= _LEAST_SEEN:
        return posed
    prior = Prior(_HELD_VARIANCE * np.eye(p), np.full((groups, block), _HELD_VARIANCE))
    return posed._replace(problem=replace(posed.problem, prior=prior, theta=prior.start))


def _joined(posterior: Posterior, further: LadderLevels, order: np.ndarray) -> Weights:
    fitted = posterior.weights
    if not len(further.taus):
        return fitted
    if isinstance(fitted, GaussianWeights):
        assert fitted.inherited is not None
        own, inherited = fitted.own + further.own, fitted.inherited + further.inherited
        taus = np.append(fitted.taus, further.taus)[order]
        return GaussianWeights(
            taus, [own[k] for k in order], [inherited[k] for k in order], fitted.bridged
        )
    # Each of the fit's draws gets further levels that share its error in stage 1.
    assert fitted.normals is not None
    design, shape = posterior.design, fitted.draws.shape[:2]
    rng, normals = np.random.default_rng([posterior.seed, 5]), np.concatenate(fitted.normals)
    drawn = GaussianWeights(further.taus, further.own, None).draw(rng, len(normals))
    draws = drawn.with_groups(np.arange(design.shape[1])).copy()
    in_groups = rng.standard_normal((len(normals), *further.inherited[0].own.shape[::2]))
    for k, (own_part, error) in enumerate(zip(further.own, further.inherited, strict=True)):
        draws[:, k] += error.at(normals, in_groups)
        draws[:, k] += own_part.mean - draws[:, k].mean(axis=0)
        if design.is_monotone:
            draws[:, k] = monotone_draws(design, draws[:, k])[0]
    every = np.concatenate([fitted.draws, draws.reshape(*shape, *draws.shape[1:])], axis=2)
    return DrawnWeights(every[:, :, order], fitted.normals)
