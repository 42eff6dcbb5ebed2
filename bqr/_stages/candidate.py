"""Stage 1 fitted on one design."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bqr._data.response import Response
from bqr._data.source import RowSource
from bqr._engines.elbo import Approximation, Start, Stopping, maximise_elbo
from bqr._likelihoods.distribution import LOG_SCALE, DistributionModel, limited, scale_basis_size
from bqr._likelihoods.expected_distribution import DistributionLikelihood
from bqr._likelihoods.law import Law
from bqr._likelihoods.noise import CENTRES
from bqr._likelihoods.observations import Observations
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Sites, Update, update
from bqr._stages.start import least_squares_start
from bqr._terms import foci
from bqr._terms.design import Design
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.patterns import Pattern
from bqr._terms.prior import GROUP_DEGREES_OF_FREEDOM
from bqr._terms.refinement import FittedCurve, kernels_of

STOPPING = Stopping(
    tolerance=0.1, max_iterations=200, tolerance_per_weight=0.003, standard_errors=0.1
)
LONG_STOPPING = Stopping(
    tolerance=0.5, max_iterations=200, tolerance_per_weight=0.01, standard_errors=1.0
)
"""For a long table, where a step is a pass over all the rows. It leaves about 0.15 sds to go."""
_PRICE_OF_A_WAVE = 5.0
"""The log prior odds against a wave: about 1 curve in 150 is taken to have one."""


class Proposal(NamedTuple):
    """A design to fit, with entries of θ by label from which to start.

    `waves` names the curves and terms that were started at the short lengthscale of a wave.
    A `fresh` fit starts by least squares. If it `keeps_outliers`, it does not pull far rows in
    at first, since they may be a peak.
    """

    design: Design
    theta: Mapping[str, float] = {}
    waves: frozenset[tuple[int, str]] = frozenset()
    fresh: bool = False
    keeps_outliers: bool = False

    @property
    def key(self) -> tuple:
        """What tells it from other models. Designs with the same key differ only in accuracy."""
        curves = self.design.gp_terms
        foci = (tuple(f.of_spread for f in t.basis.geometry.foci) for t in curves)
        return self.extent, self.waves, *foci

    @property
    def extent(self) -> tuple:
        """How far the ``auto()`` terms have grown."""
        return tuple((term.name, term.tiers) for term in self.design.auto_terms)


@dataclass(frozen=True)
class Candidate:
    """The `fitted` posterior of a proposal, whose likelihood was raised to a `power`.

    The `patterns` in the residuals of g and of log s are kept here once they have been sought.
    """

    proposal: Proposal
    likelihood: DistributionLikelihood
    power: float
    fitted: Approximation
    patterns: list[dict[str, Pattern]] = field(default_factory=list, init=False)

    @property
    def model(self) -> DistributionModel:
        """The distribution model."""
        return self.likelihood.model

    @cached_property
    def log_odds(self) -> float:
        """The log posterior probability of the design, by the ELBO, up to a constant."""
        curves = self.model.design.gp_terms
        details = [foci.log_prior(term.basis.geometry.foci, len(curves)) for term in curves]
        waves = len(self.proposal.waves) * (_PRICE_OF_A_WAVE + np.log(max(len(curves), 1)))
        return self.fitted.elbo + sum(details) - waves

    @cached_property
    def theta(self) -> dict[str, float]:
        """The entries of θ by label."""
        return {
            h.label: t for h, t in zip(self.model.hyperparameters, self.fitted.theta, strict=True)
        }

    @property
    def gamma(self) -> np.ndarray:
        """The posterior mean of γ."""
        return self.fitted.posterior.mean[self.model.gamma]

    @cached_property
    def joint(self) -> Update:
        """The posterior in which γ is correlated with the curves, by the curvature there."""
        precision, shift, _ = self.fitted.sites
        return update(self.fitted.update.prior, Sites(precision, shift))

    def unchanged(self) -> Proposal:
        """Propose the same design again."""
        return Proposal(self.model.design, {}, self.proposal.waves)

    def law(self, q: Gaussian) -> Law:
        """Describe a posterior of this candidate's weights."""
        model, (features, _, counts, _) = self.model, self.likelihood.sample
        prior, theta = self.fitted.prior, self.fitted.theta.copy()
        for place, first, _ in prior.student:
            # The variance of Student-t heights is their mean square, not the scale's square.
            inflation = (
                1.0 if prior.inflation is None else prior.inflation[prior.positions(place)].mean()
            )
            theta[first] += (
                np.log((GROUP_DEGREES_OF_FREEDOM + 1) * inflation - GROUP_DEGREES_OF_FREEDOM) / 2
            )
        covariances = [
            model.design.covariances([(c.prior, theta[c.entries], 1.0)]) for c in model.curves
        ]
        gamma, typical = (
            Gaussian(q.mean[model.gamma], q.root[model.gamma]),
            features.collect(counts / counts.sum()),
        )
        return Law(model.curve_posteriors(q), gamma, covariances, typical)

    def curves_at(self, features: Features) -> np.ndarray:
        """Return the means of the curves at some rows, with shape (curves, rows)."""
        return limited(features.dot(self.model.lifted_means(self.fitted.posterior)).T.copy())

    def for_basis_check(self) -> list[FittedCurve]:
        """Describe g and log s. A curve's first weight is its intercept."""
        information = self.fitted.sites.precision.dense.diagonal() / self.likelihood.data.total
        count, theta = self.fitted.update.degrees_of_freedom(), self.fitted.theta
        return [
            FittedCurve(
                kernels_of(c.prior, theta[c.entries]), information[c.columns.start], count, size
            )
            for c, size in zip(self.model.curves, (None, scale_basis_size), strict=False)
            if c.lift is None or not self.model.location_hyperpriors.only_location
        ]


@dataclass(frozen=True)
class CandidateFitter:
    """Fits proposals to the rows of one source, with the likelihood raised to a `power`.

    The entries of θ that are `held` are not learnt.
    """

    source: RowSource
    response: Response
    hyperpriors: Hyperpriors
    power: float = 1.0
    held: Mapping[str, float] = field(default_factory=dict)
    stopping: Stopping = STOPPING

    def fit(self, proposal: Proposal, earlier: Candidate | None) -> Candidate:
        """Maximise the ELBO, starting from the curves of an `earlier` fit if there is one."""
        likelihood, known = self._likelihood(proposal.design, earlier), dict(proposal.theta)
        if earlier is None or proposal.fresh:
            curves, learnt = least_squares_start(
                likelihood, known, keep_outliers=proposal.keeps_outliers
            )
            curves[LOG_SCALE] *= not self.hyperpriors.only_location
            known, gamma = known | learnt, np.zeros(len(CENTRES))
        else:
            features, rows = likelihood.sample.features, likelihood.data.drawn.rows
            if earlier.model is not likelihood.model:
                features = earlier.model.design.features(rows.frame, len(rows.y), training=True)
            curves, gamma, known = earlier.curves_at(features), earlier.gamma, earlier.theta | known
        entries, known = likelihood.model.hyperparameters, known | dict(self.held)
        theta = np.array([known.get(h.label, h.start) if h.free else h.start for h in entries])
        prior = likelihood.model.prior
        if self.held:
            prior = prior.held(theta, np.flatnonzero([h.label in self.held for h in entries]))
        start = Start(prior, theta, likelihood.sites_near(curves, gamma, self.power))
        fitted = maximise_elbo(
            partial(likelihood, power=self.power), start, self._stopping_for(proposal.design)
        )
        return Candidate(proposal, likelihood, self.power, fitted)

    def refit(self, earlier: Candidate) -> Candidate:
        """Fit a candidate's design again, to these rows and at this power."""
        return self.fit(earlier.unchanged(), earlier)

    def _stopping_for(self, design: Design) -> Stopping:
        """The gain that is left adds up over the terms, so each may leave the tolerance."""
        terms = max(len({term.effect_name for term in design.terms if term.is_shown}) - 1, 1)
        return self.stopping._replace(tolerance=terms * self.stopping.tolerance)

    def _likelihood(self, design: Design, earlier: Candidate | None) -> DistributionLikelihood:
        model = DistributionModel(design, self.hyperpriors)
        if earlier and earlier.model.design is design:
            if earlier.likelihood.data.source is self.source:
                return earlier.likelihood
            model = earlier.model
        return DistributionLikelihood(model, Observations(design, self.response, self.source))
