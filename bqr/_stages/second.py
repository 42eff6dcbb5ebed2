"""Stage 2: each quantile is stage 1's, projected on the formula's terms, plus a departure.

With c = τ(1−τ) and p the density of y at its quantile, the posterior variance under an asymmetric
Laplace goes as σ/(np), and the real variance of the estimate as c/(np²). So σ = c/p, in each row.
A straight line is the exception: under a σ that varies, a line through a curve would not be the
line of least pinball loss. A formula that has one gets a single σ, and a sandwich variance.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._dependence.variance import Dependence
from bqr._engines.problem import Estimate, Problem, Problems
from bqr._likelihoods.distribution import LOCATION, SKEW, DistributionModel
from bqr._likelihoods.law import Law
from bqr._likelihoods.observations import Observations
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import generalised_inverse
from bqr._maths.precision import Precision
from bqr._stages.join import Join
from bqr._stages.levels import CalibratedLevel, LocatedRows, Locator
from bqr._stages.pinball_score import PinballScore
from bqr._stages.projection import Projected, Projection
from bqr._terms.hyperpriors import departure_hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Prior

_ROWS_FOR_A_DEPARTURE, _POWER = 10, 1.5


class Posed(NamedTuple):
    """One τ's `problem` on the sample, its `level` for other rows, and its prior mean's `error`."""

    problem: Problem
    level: CalibratedLevel
    error: Gaussian


class SecondStage:
    """Poses each τ's problem from stage 1, and joins its solution to stage 1's error.

    Stage 1 is given as its `law`, and the `model` with its hyperparameters by label.
    """

    def __init__(
        self,
        law: Law,
        model: DistributionModel,
        theta: Mapping[str, float],
        data: Observations,
        dependence: Dependence | None,
    ) -> None:
        self.law, self.model, self.design = law, model, model.design
        self.theta = np.array([theta.get(h.label, h.start) for h in model.hyperparameters])
        sd = np.sqrt(data.sample.features.variance(law.curves[LOCATION]))
        self.rows = LocatedRows(data, Locator(law.means, law.noise, not self.design.is_linear), sd)
        self._projection = Projection(law, model, self.theta, self.rows.sample)
        self._score = PinballScore(self.rows, law.noise, dependence)

    def pose(self, taus: np.ndarray) -> tuple[Problems, list[Posed]]:
        """State the problems."""
        posed = list(map(self._posed, taus.tolist()))
        return self.rows.problems([p.problem for p in posed], [p.level for p in posed]), posed

    def joins(self, posed: Sequence[Posed], guides: Sequence[Estimate]) -> list[Join]:
        """Join each problem's default fit to the error of its prior mean."""
        fits = [guide.weights for guide in guides if isinstance(guide.weights, Gaussian)]
        moments = self._score.moments([(p.problem, p.level) for p in posed], fits)
        return [
            Join.of(fit, own.problem.prior.root(guide.theta), score, own.error)
            for own, guide, fit, score in zip(posed, guides, fits, moments, strict=True)
        ]

    def covariances(self, problem: Problem, theta: np.ndarray) -> list[TermCovariance]:
        """Return each term's fitted covariance in a quantile, whose departure has this θ.

        Stage 1's curves enter by how far a unit of each moves the quantile of a typical row.
        """
        rows = self.rows.sample
        _, s, k = rows.curves @ rows.block.counts / rows.block.counts.sum()
        q = self.law.noise.quantile(problem.tau, np.array([k]))
        factors = 1.0, s * abs(q.value[0]), s * abs(q.by_skew[0])
        parts = [
            (c.prior, self.theta[c.entries], f)
            for c, f in zip(self.model.curves, factors, strict=True)
        ]
        return self.design.covariances([(problem.prior, theta, 1.0), *parts])

    def power(self, tau: float) -> float:
        """Return the power of a quantile's likelihood: what a row is worth, if rows are related."""
        # Lines have no amplitude to learn, and a tempered loss would only bias their mean outwards.
        return 1.0 if self.design.is_linear else 1 / self._score.design_effect(tau)

    def _posed(self, tau: float) -> Posed:
        sample, total, projected = self.rows.sample, self.rows.data.total, self._projection.at(tau)
        level, counts, c = self._level(tau, projected), sample.block.counts, tau * (1 - tau)
        rows = level(sample)
        # The curvature that the loss has on average, Σ (p/σ)·xxᵀ.
        curvature = rows.features.gram(
            rows.rates * level.seen(sample) * projected.density / level.sigma
        )
        row_error = c**0.5 * counts @ (1 / projected.density) / counts.sum()
        # Past the last few rows the loss knows nothing, and a wide prior would only hide stage 1.
        reach = min(level.power * total * min(tau, 1 - tau) / _ROWS_FOR_A_DEPARTURE, 1.0) ** _POWER
        if self.design.is_linear:
            prior = _line_prior(curvature, total, min(tau, 1 - tau) * total / self.design.size)
        else:
            prior = self._departure_prior(reach * row_error)
            prior.include(reach * projected.by_logit / c**0.5)
        # A departure is most often too small to see, so start at the least that the rows can show.
        theta = prior.start.copy()
        theta[prior.free] = np.minimum(
            theta[prior.free], np.log(row_error / (level.power * total) ** 0.5)
        )
        sites = Sites(curvature, np.zeros(self.design.size))
        return Posed(Problem(rows, prior, Known(level.sigma), theta, sites), level, projected.error)

    def _level(self, tau: float, projected: Projected) -> CalibratedLevel:
        """Set σ = c/p."""
        c, counts, noise = tau * (1 - tau), self.rows.sample.block.counts, self.law.noise
        shared = tau, projected.mean, noise, self.power(tau)
        if self.design.has_line:
            return CalibratedLevel(*shared, c * counts.sum() / (counts @ projected.density))
        nodes = self._projection.skews
        skews = np.linspace(nodes[0], nodes[-1], 4 * len(nodes))
        sigmas = c / noise.quantile(tau, skews).density
        return CalibratedLevel(*shared, sigmas.mean(), skews, sigmas / sigmas.mean())

    def _departure_prior(self, row_error: float) -> Prior:
        defaults = departure_hyperpriors(row_error, self.model.location_hyperpriors)
        prior = self.design.prior(replace(defaults, least_at_foci=self._lengthscales_at_foci()))
        # Given enough rows, a learnt amplitude would outgrow any limit that the user has set.
        for j, entry in enumerate(prior.hyperparameters):
            limit = self.model.amplitude_limits.get(entry.term, np.inf)
            if entry.kind == "amplitude" and limit < row_error:
                prior.hyperparameters[j] = entry._replace(
                    start=min(entry.start, np.log(limit)), free=False
                )
        return prior

    def _lengthscales_at_foci(self) -> dict[str, np.ndarray]:
        """Return the shorter of those of g and log s, each from the mean of 1/ℓ² over the designs.

        A departure is no rougher than that, so a focus that is in doubt enters it by degrees too.
        """
        found = {}
        for term, *curves in zip(self.design.terms, *self.law.covariances[:SKEW], strict=True):
            if term.foci:
                rates = [c.amplitudes**2 @ c.lengthscales[:, 1:] ** -2 / c.variance for c in curves]
                found[term.name] = np.max(rates, axis=0) ** -0.5
        return found


def _line_prior(curvature: Precision, rows: float, in_tail: float) -> Prior:
    """Let stage 1 count for one row, so that the fit is that of the pinball loss, if rows suffice.

    With r rows `in_tail` for each coefficient, the loss has a bias of about 1/r in the logit of the
    level. If stage 1 may be off by 1, the best mixture of the two gives it the odds 1/r².
    """
    size = 1 / (1 / rows + 1 / in_tail**2)
    in_groups = generalised_inverse(curvature.blocks) if curvature.blocks.size else curvature.blocks
    return Prior(size * generalised_inverse(curvature.dense), size * in_groups.diagonal(0, 1, 2))
