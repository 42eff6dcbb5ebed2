"""The story of a default fit, which is also all that is settled before any other engine runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bqr._data.response import Response
from bqr._data.source import RowSource
from bqr._engines import collapsed_vb
from bqr._engines.problem import Estimate, Problems
from bqr._stages.first import FirstStage, fit_distribution
from bqr._stages.join import Join
from bqr._stages.second import SecondStage
from bqr._stages.uncalibrated import fit_uncalibrated
from bqr._terms.design import Design
from bqr._terms.hyperpriors import main_hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Hyperparameter
from bqr._terms.user_priors import sigma_prior
from bqr.priors._families import Family


@dataclass(frozen=True)
class Preparation:
    """What every engine shares, so that all solve the same problems. Lists run over τ.

    `guides` are the collapsed-VB fits. `short_bases` names the terms whose bases are too coarse.
    The paper's model has no `second` stage and no `joins`.
    """

    design: Design
    first: FirstStage
    problems: Problems
    guides: list[Estimate]
    short_bases: list[str]
    second: SecondStage | None = None
    joins: list[Join] | None = None

    def covariances(self, index: int, theta: np.ndarray) -> list[TermCovariance]:
        """Return each term's fitted covariance at one τ."""
        problem = self.problems.on_sample[index]
        if self.second:
            return self.second.covariances(problem, theta)
        return self.design.covariances([(problem.prior, theta, 1.0)])

    def hyperparameters(self) -> list[Hyperparameter]:
        """Name the entries of the engines' θ, which in the calibrated model are the departure's."""
        entries = self.problems.on_sample[0].prior.hyperparameters
        return [h._replace(kind=f"departure {h.kind}") for h in entries] if self.second else entries

    def first_hyperparameters(self) -> dict[str, float]:
        """Return stage 1's hyperparameters by label, in the user's units."""
        if self.second is None:
            return {}
        pairs = zip(self.second.model.hyperparameters, self.second.theta, strict=True)
        return {entry.label: float(np.exp(value) * entry.unit) for entry, value in pairs}


def prepare(
    design: Design,
    response: Response,
    source: RowSource,
    taus: np.ndarray,
    calibrate: bool,
    priors: Mapping[str, Family],
    tick: Callable[..., None],
) -> Preparation:
    """Fit the distribution of y, and then each quantile about it."""
    hyperpriors = main_hyperpriors(response.scale, priors, calibrate)
    first = fit_distribution(design, response, source, hyperpriors, lambda: tick("distribution", 0))
    if calibrate:
        return calibrated(first, taus, tick)
    sigma = sigma_prior(priors.get("sigma"), response.scale)
    design, problems, guides, short_bases = fit_uncalibrated(first, taus, sigma, tick)
    return Preparation(design, first, problems, guides, short_bases)


def calibrated(first: FirstStage, taus: np.ndarray, tick: Callable[..., None]) -> Preparation:
    """Pose each quantile's problem, solve it by collapsed VB, and join it to stage 1's error."""
    second = SecondStage(first.law, first.model, first.theta, first.data, first.dependence)
    problems, posed = second.pose(taus)
    guides = collapsed_vb.fit(problems, tick)
    joins = second.joins(posed, guides)
    return Preparation(
        first.model.design, first, problems, guides, first.short_bases, second, joins
    )
