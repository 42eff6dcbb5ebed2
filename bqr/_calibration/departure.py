"""The calibrated model: each quantile is the pilot's, g + q·s, plus a departure.

With c = τ(1−τ) and p the density of y at its quantile, the posterior variance under an asymmetric
Laplace goes as σ/(np), and the real variance of the estimate as c/(np²). So σ = c/p, in each row.
"""

from dataclasses import replace

import numpy as np

from bqr._calibration.noise import sparsity
from bqr._calibration.pilot import Curve
from bqr._calibration.roles import departure_role
from bqr._calibration.scores import T
from bqr._calibration.search import Found
from bqr._design.sample import Sample
from bqr._engines.problem import Estimate, Problem, Start
from bqr._gp.evidence import hyperparameter_root
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, apply_covariance, update
from bqr._maths.linalg import cholesky, thin
from bqr._maths.quantiles import SampleQuantiles

_PROJECTION_STRENGTH = 100.0
_MOST_RECHECKED_ROWS = 100_000


class Calibration:
    """Poses each τ's problem from a pilot, and says what of the pilot's uncertainty is left."""

    def __init__(self, found: Found, sample: Sample, taus: np.ndarray) -> None:
        self.design, self.data, self.pilot = design, data, pilot = found
        self.sample, self.taus = sample, taus
        # g has moved towards each row, so residuals are too small. A tied value stays tied.
        r = (data.y - pilot.g) * (1 - pilot.leverage()) ** -T.get("loo", 0.5)
        self.y = pilot.g + r
        if sample.atoms[0].size:
            self.y = np.where(np.isin(sample.y, sample.atoms[0]), data.y, self.y)
        residuals = SampleQuantiles(r / pilot.s, data.counts)
        self.quantiles, self.sparsities = residuals(taus), sparsity(residuals, taus)

        self.mean_scale = float(data.counts @ pilot.s / sample.total)
        self.gram = pilot.location.sites.gram.scaled(1 / pilot.information)
        self.location = _with_hyperparameter_uncertainty(pilot.location)
        self.scale = self._project_scale()
        self.row_sd = np.sqrt(pilot.variance)

    def problem(self, k: int) -> Problem:
        """Pose the problem of the k-th τ."""
        tau, sparsity = self.taus[k], self.sparsities[k]
        c = tau * (1 - tau)
        row_error = np.sqrt(c) * sparsity
        prior = self.design.prior(departure_role(self.sample, self.mean_scale * row_error))
        # A free multiple of s lets the data, not the pilot, set the level q.
        s = self.scale.mean[: len(prior.fixed)]
        prior.fixed += np.outer(row_error * s, row_error * s)
        sites = Sites(self.gram.scaled(row_error**-2), np.zeros(self.design.size))
        return Problem(
            tau=tau,
            features=self.data.features,
            y=self.y,
            counts=self.data.counts,
            row_scale=self.pilot.s,
            prior_mean=self.location.mean + self.quantiles[k] * self.scale.mean,
            prior=prior,
            sigma=Known(c * sparsity),
            start=Start(prior.start, sites, self.row_sd),
        )

    def sharpened(self, problem: Problem, estimate: Estimate) -> Problem | None:
        """Return the problem with a smaller σ, if the fitted curve finds a much higher density.

        Where the noise changes shape or is tied, the pilot's residuals blur a sharp edge.
        """
        assert isinstance(estimate.weights, Gaussian) and isinstance(problem.sigma, Known)
        assert estimate.sites is not None
        curve = problem.features.dot(problem.prior_mean + estimate.weights.mean)
        e, counts = (
            thin(values, _MOST_RECHECKED_ROWS)
            for values in ((problem.y - curve) / problem.row_scale, problem.counts)
        )
        tau = problem.tau
        sigma = tau * (1 - tau) * sparsity(SampleQuantiles(e, counts), np.array([tau]))[0]
        if sigma > T.get("p2", 0.75) * problem.sigma.value:
            return None
        start = problem.start._replace(theta=estimate.theta, sites=estimate.sites)
        return replace(problem, sigma=Known(sigma), start=start)

    def inherited(self, k: int, estimate: Estimate) -> Gaussian:
        """Return the pilot's error that the departure leaves in place, (I − Σ XᵀΛX)·error.

        Without it the data would count twice: in the prior's centre, and in the likelihood.
        """
        assert isinstance(estimate.weights, Gaussian) and estimate.sites is not None
        q, gram = self.quantiles[k], estimate.sites.gram
        root = np.hstack([self.location.root, q * self.scale.root])
        root -= T.get("S", 1.0) * apply_covariance(estimate.weights, gram.dot(root))
        pooled_sd = np.hypot(self.location.pooled_sd, q * self.scale.pooled_sd)
        pooled_sd *= 1 - estimate.weights.pooled_sd**2 * gram.pooled
        return Gaussian(np.zeros(len(root)), root, pooled_sd)

    def _project_scale(self) -> Gaussian:
        """Write s in the design's features, so that each quantile keeps the formula's form."""
        pilot, (features, _, counts, _) = self.pilot, self.data
        spread, centre = pilot.log_scale, pilot.location
        shape = spread.prior.covariance(spread.theta) + 0.01 * centre.prior.covariance(centre.theta)
        prior = PriorRoot(
            self.mean_scale * cholesky(shape), self.mean_scale * spread.update.prior.pooled_sd
        )
        weight = _PROJECTION_STRENGTH * counts / pilot.s
        sites = Sites(self.gram.scaled(_PROJECTION_STRENGTH), features.collect(weight))
        fitted = update(prior, sites).posterior
        # An error δ in log s is an error s·δ in s.
        log_scale = _with_hyperparameter_uncertainty(spread)
        root = apply_covariance(fitted, features.gram(weight).dot(log_scale.root))
        return Gaussian(fitted.mean, root, self.mean_scale * log_scale.pooled_sd)


def _with_hyperparameter_uncertainty(curve: Curve) -> Gaussian:
    posterior = curve.update.posterior
    more = hyperparameter_root(curve.prior, curve.theta, curve.update)
    return posterior._replace(root=np.hstack([posterior.root, more]))
