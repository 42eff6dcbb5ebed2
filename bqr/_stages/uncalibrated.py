"""The paper's model, for which stage 1 serves only as a start and to choose the bases."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bqr._engines import collapsed_vb
from bqr._engines.problem import Estimate, Problem, Problems
from bqr._likelihoods.distribution import LOCATION
from bqr._likelihoods.observations import Observations
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._maths.gaussian import update
from bqr._maths.pinball import pinball
from bqr._stages.first import FirstStage
from bqr._stages.levels import Level, LocatedRows, Locator
from bqr._terms.design import Design
from bqr._terms.refinement import FittedCurve, Refiner, kernels_of
from bqr._terms.user_priors import VAGUE_SIGMA

_MOST_ENLARGEMENTS = 4


def fit_uncalibrated(
    first: FirstStage, taus: np.ndarray, sigma: InverseGamma | LogDensity, tick: Callable[..., None]
) -> tuple[Design, Problems, list[Estimate], list[str]]:
    """Solve by collapsed VB, on bases that grow until they hold every quantile.

    Also names the bases that are still too coarse. A prior on σ that this engine cannot honour is
    replaced by the vague one, for these fits alone.
    """
    design, refiner = first.data.design, Refiner(first.data.source.rows)
    conjugate = sigma if isinstance(sigma, InverseGamma) else VAGUE_SIGMA
    for enlargements_left in reversed(range(_MOST_ENLARGEMENTS)):
        problems = _posed(first, design, taus, conjugate)
        guides = collapsed_vb.fit(problems, tick)
        fits = [
            _as_fitted(p, guide, first.data.total)
            for p, guide in zip(problems.on_sample, guides, strict=True)
        ]
        larger = refiner.enlarged(design, fits, move_anchors=False)
        if larger is design or not enlargements_left:
            break
        design = larger
    problems = replace(problems, on_sample=[replace(p, sigma=sigma) for p in problems.on_sample])
    return design, problems, guides, refiner.too_coarse(design, fits)


def _posed(first: FirstStage, design: Design, taus: np.ndarray, sigma: InverseGamma) -> Problems:
    """Start at stage 1's quantile, with the precision p/σ that is expected there."""
    data, law, known = first.data, first.law, first.data.sample.features
    if design is not data.design or data.response.tied.size:
        data = Observations(design, data.response.without_ties(), data.source)
        known = first.data.design.features(
            data.drawn.rows.frame, len(data.drawn.rows.y), training=True
        )
    located = LocatedRows(data, Locator(), np.sqrt(known.variance(law.curves[LOCATION])))
    prior, (g, log_s, k) = design.prior(first.model.location_hyperpriors), law.at(known)
    theta = np.array(
        [first.theta.get(h.label, h.start) if h.free else h.start for h in prior.hyperparameters]
    )
    levels, s, problems = (
        [Level(tau, np.zeros(design.size)) for tau in taus.tolist()],
        np.exp(log_s),
        [],
    )
    for level in levels:
        rows, q = level(located.sample), law.noise.quantile(level.tau, k)
        curve = g + s * q.value
        loss = rows.counts @ (pinball(rows.y - curve, level.tau) + 1e-3 * s) / rows.counts.sum()
        precision = rows.counts * q.density / (s * loss)
        problems.append(
            Problem(rows, prior, sigma, theta, rows.features.sites(precision, precision * curve))
        )
    return located.problems(problems, levels)


def _as_fitted(problem: Problem, guide: Estimate, total: float) -> FittedCurve:
    assert guide.sites is not None
    count = update(problem.prior.root(guide.theta), guide.sites).degrees_of_freedom()
    return FittedCurve(
        kernels_of(problem.prior, guide.theta), guide.sites.precision.dense[0, 0] / total, count
    )
