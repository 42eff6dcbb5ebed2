"""From a design to the problems that engines solve: the pilot, the bases and the default fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bqr._calibration.departure import Calibration
from bqr._calibration.noise import sparsity
from bqr._calibration.roles import main_hyperpriors
from bqr._calibration.search import Found, PilotSearch
from bqr._data.rows import Rows
from bqr._engines import collapsed_vb
from bqr._engines.problem import VAGUE_SIGMA, Estimate, Problem, Start
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._maths.gaussian import Gaussian, Sites, update
from bqr._maths.pinball import pinball
from bqr._maths.quantiles import SampleQuantiles
from bqr._terms.bases import TermCovariance
from bqr._terms.design import Design
from bqr._terms.prior import Hyperparameter, Prior
from bqr._terms.refinement import Fitted, Refiner

_MOST_RESCALINGS = 3
_MOST_ENLARGEMENTS = 4
_LINE_LENGTHSCALE = 2.0
"""Past the data, a gp()'s straight line goes on as a GP with this lengthscale, in spans of x."""


class PilotPart(NamedTuple):
    """One of the pilot's GPs, with the factor by which it enters each τ's curve."""

    name: str
    prior: Prior
    theta: np.ndarray
    factors: np.ndarray


@dataclass(frozen=True)
class Preparation:
    """All that is settled before an engine runs, so that every engine solves the same problems.

    `guides` are the collapsed-VB fits. `inherited` is, for each τ, the zero-mean uncertainty of the
    pilot that is added to any engine's weights; its normal variables are shared by all τ. The
    paper's model uses the pilot only as a start, so it inherits nothing and has no `pilot_parts`.
    """

    design: Design
    problems: list[Problem]
    guides: list[Estimate]
    inherited: list[Gaussian] | None
    pilot_parts: list[PilotPart]
    pilot_converged: bool
    short_bases: list[str]

    def covariances(self, index: int, theta: np.ndarray) -> list[TermCovariance]:
        """Return each term's fitted covariance at one τ: the sum of its parts' covariances."""
        parts = [(self.problems[index].prior, theta, 1.0)]
        parts += [(part.prior, part.theta, part.factors[index]) for part in self.pilot_parts]
        covariances = []
        for term in self.design.terms:
            amplitudes, lengthscales = [], []
            for prior, values, factor in parts:
                own = prior.values(values, term.name, "lengthscale")
                for amplitude in prior.values(values, term.name, "amplitude"):
                    amplitudes.append(factor * amplitude)
                    lengthscales.append(own)
                for slope in prior.values(values, term.name, "trend"):
                    amplitudes.append(factor * slope * _LINE_LENGTHSCALE)
                    lengthscales.append([_LINE_LENGTHSCALE] * len(own))
            covariances.append(TermCovariance(np.array(amplitudes), np.array(lengthscales)))
        return covariances

    def hyperparameters(self) -> list[Hyperparameter]:
        """Name the entries of the engines' θ, which in the calibrated model are the departure's."""
        entries = self.problems[0].prior.hyperparameters
        if not self.pilot_parts:
            return entries
        return [entry._replace(kind=f"departure {entry.kind}") for entry in entries]

    def pilot_hyperparameters(self) -> dict[str, float]:
        """Return the hyperparameters of the pilot's curves by label, in the user's units."""
        return {
            entry._replace(kind=part.name + entry.kind).label: float(np.exp(value) * entry.unit)
            for part in self.pilot_parts
            for entry, value in zip(part.prior.hyperparameters, part.theta, strict=True)
        }


def prepare(
    design: Design,
    rows: Rows,
    taus: np.ndarray,
    calibrate: bool,
    sigma: InverseGamma | LogDensity,
    priors: Mapping[str, LogDensity],
    tick: Callable[..., None],
) -> Preparation:
    """Run the pilot, pose each τ's problem, and solve it by collapsed VB."""
    refiner = Refiner(design, rows)
    search = PilotSearch(
        refiner, main_hyperpriors(rows, priors, calibrate), lambda: tick("pilot", 0)
    )
    if calibrate:
        return _calibrated(search, design, taus, tick)

    found = search.run(design)
    for enlargements_left in reversed(range(_MOST_ENLARGEMENTS)):
        prior = found.design.prior(search.hyperpriors)
        problems, guides = _papers_problems(found, prior, taus, sigma), []
        for problem in problems:
            conjugate = sigma if isinstance(sigma, InverseGamma) else VAGUE_SIGMA
            guides.append(collapsed_vb.fit(replace(problem, sigma=conjugate)))
            tick(f"τ = {problem.tau:g}")
        fits = [_as_fitted(prior, guide, rows.total) for guide in guides]
        larger = refiner.refine(found.design, fits, move_anchors=False)
        if larger is None or not enlargements_left:
            break
        found = found._replace(design=larger, data=search.data(larger))
    return Preparation(found.design, problems, guides, None, [], True, refiner.short)


def _calibrated(
    search: PilotSearch, design: Design, taus: np.ndarray, tick: Callable[..., None]
) -> Preparation:
    calibration = Calibration(search.run(design), search.rows, taus)
    problems, guides, inherited = [], [], []
    for k, tau in enumerate(taus):
        problem = calibration.problem(k)
        guide = collapsed_vb.fit(problem)
        for _ in range(_MOST_RESCALINGS):
            if (rescaled := calibration.rescaled(problem, guide)) is None:
                break
            problem, guide = rescaled, collapsed_vb.fit(rescaled)
        problems.append(problem)
        guides.append(guide)
        inherited.append(calibration.inherited(k, guide))
        tick(f"τ = {tau:g}")
    factors = np.abs(calibration.multiples.T)
    factors[1:] *= calibration.mean_scale
    parts = [
        PilotPart(name, curve.prior, curve.theta, factor)
        for (name, curve), factor in zip(calibration.curves.items(), factors, strict=True)
    ]
    converged, short = calibration.converged, search.refiner.short
    return Preparation(calibration.design, problems, guides, inherited, parts, converged, short)


def _papers_problems(
    found: Found, prior: Prior, taus: np.ndarray, sigma: InverseGamma | LogDensity
) -> list[Problem]:
    """Pose the paper's model, starting at the pilot's quantile with the precision p/σ expected."""
    design, (features, y, counts, _), pilot, _ = found
    residuals = SampleQuantiles((y - pilot.g) / pilot.s, counts)
    gram = features.gram(counts / pilot.s)
    g, s = features.collect(counts / pilot.s * pilot.g), features.collect(counts)
    ones, zeros, row_sd = np.ones(len(y)), np.zeros(design.size), np.sqrt(pilot.variance)
    problems = []
    for tau, q, inverse_density in zip(
        taus, residuals(taus), sparsity(residuals, taus), strict=True
    ):
        loss = counts @ (pinball(y - pilot.g - q * pilot.s, tau) + 1e-3 * pilot.s) / counts.sum()
        factor = 1 / (inverse_density * loss)
        start = Start(
            pilot.location.theta, Sites(gram.scaled(factor), factor * (g + q * s)), row_sd
        )
        problems.append(Problem(tau, features, y, counts, ones, zeros, prior, sigma, start))
    return problems


def _as_fitted(prior: Prior, guide: Estimate, total: float) -> Fitted:
    assert guide.sites is not None
    freedom = update(prior.root(guide.theta), guide.sites).degrees_of_freedom()
    return Fitted(prior, guide.theta, guide.sites.gram.columns[0, 0] / total, freedom)
