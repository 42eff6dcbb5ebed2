"""The calibrated model: each quantile is the pilot's, g + s·(q + h·k), plus a departure.

With c = τ(1−τ) and p the density of y at its quantile, the posterior variance under an asymmetric
Laplace goes as σ/(np), and the real variance of the estimate as c/(np²). So σ = c/p, in each row.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from bqr._calibration.noise import sparsity
from bqr._calibration.pilot import Curve, Data, Pilot
from bqr._calibration.roles import departure_hyperpriors
from bqr._calibration.search import Found
from bqr._data.rows import Rows
from bqr._engines.evidence import hyperparameter_root
from bqr._engines.problem import Estimate, Problem, Start
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, apply_covariance, update
from bqr._maths.linalg import cholesky, thin
from bqr._maths.quantiles import SampleQuantiles

_PROJECTION_STRENGTH = 100.0
_MOST_RECHECKED_ROWS = 100_000
_SHARPER = 0.8
_ON_A_TIE = 0.2
_LEAST_LOG_SPARSITY, _MOST_LOG_SPARSITY = 0.02, 1.2


class Calibration:
    """Poses each τ's problem from a pilot, and says what of the pilot's uncertainty is left.

    `parts` are g, s and s·k as weights of the design, and row k of `multiples` mixes them into the
    pilot's k-th quantile. `curves` are the GPs behind them, by the prefix of their labels.
    """

    def __init__(self, found: Found, rows: Rows, taus: np.ndarray) -> None:
        self.design, data, pilot, skew = found
        self.rows, self.taus, self.s = rows, taus, pilot.s
        self.features, self.counts = data.features, data.counts
        self.converged = pilot.converged
        self.curves = {"": pilot.location, "log-scale ": pilot.log_scale}
        self.y = _inflated(data, pilot, rows)
        quantiles, self.sparsities = _noise_at(taus, self.y, pilot, data.counts)
        multiples = [np.ones(len(taus)), quantiles]
        self.mean_scale = float(data.counts @ pilot.s / rows.total)
        self.gram = pilot.location.sites.gram.scaled(1 / pilot.information)
        self.row_sd = np.sqrt(pilot.variance)
        degrees = max(rows.total - pilot.location.update.degrees_of_freedom(), 2)
        self.widening = stdtrit(degrees, 0.975) / ndtri(0.975)

        scale, times_scale = self._project_scale(pilot)
        self.parts = [_with_hyperparameter_uncertainty(pilot.location), scale]
        self.skew, self.sparsity_slopes = np.zeros(1), np.zeros(len(taus))
        if skew:
            curve, scores = skew
            self.curves["skew "] = curve
            self.skew = data.features.dot(curve.update.posterior.mean)
            moves, self.sparsity_slopes = scores.effect(taus)
            self.parts.append(times_scale(_with_hyperparameter_uncertainty(curve)))
            multiples.append(moves)
        self.multiples = np.array(multiples).T

        self._unit_prior = self.design.prior(departure_hyperpriors(rows, self.mean_scale))
        # A free multiple of s lets the data, not the pilot, set the level q.
        s = scale.mean[: self.design.dense_size]
        self._unit_prior.fixed += np.outer(s, s)

    def problem(self, k: int) -> Problem:
        """Pose the problem of the k-th τ."""
        tau, sparsity = self.taus[k], self.sparsities[k]
        c = tau * (1 - tau)
        row_error = np.sqrt(c) * sparsity
        prior = self._unit_prior.times(row_error)
        # A departure is most often too small to see, so start at the least that the rows can show.
        visible = np.log(2 * row_error * self.mean_scale / np.sqrt(self.rows.total))
        theta = prior.start.copy()
        theta[prior.free] = np.minimum(theta[prior.free], visible)
        sites = Sites(self.gram.scaled(row_error**-2), np.zeros(self.design.size))
        return Problem(
            tau=tau,
            features=self.features,
            y=self.y,
            counts=self.counts,
            row_scale=self._row_scale(k),
            prior_mean=self.multiples[k] @ [part.mean for part in self.parts],
            prior=prior,
            sigma=Known(c * sparsity),
            start=Start(theta, sites, self.row_sd),
        )

    def rescaled(self, problem: Problem, estimate: Estimate) -> Problem | None:
        """Return the problem with another σ, if the density about the fitted curve calls for one.

        Where the noise changes shape, the pilot's residuals blur a sharp edge, so σ may fall. Where
        the curve lies on a tied value the density is infinite and says nothing about the other
        rows, so these set σ if there are enough of them, and it may rise.
        """
        assert isinstance(estimate.weights, Gaussian) and isinstance(problem.sigma, Known)
        assert estimate.sites is not None
        curve = problem.features.dot(problem.prior_mean + estimate.weights.mean)
        curve, y, scale, counts = (
            thin(values, _MOST_RECHECKED_ROWS)
            for values in (curve, problem.y, problem.row_scale, problem.counts)
        )
        e, highest = (y - curve) / scale, np.inf
        if (atoms := self.rows.atoms[0]).size:
            gaps = np.abs(curve[:, None] - (atoms - self.rows.centre) / self.rows.scale)
            clear = gaps.min(axis=1) > _ON_A_TIE * self.mean_scale
            if counts[clear].sum() >= max(0.2 * counts.sum(), 20):
                e, counts, highest = e[clear], counts[clear], 1 / _SHARPER
        tau = problem.tau
        sigma = tau * (1 - tau) * sparsity(SampleQuantiles(e, counts), np.array([tau]))[0]
        if _SHARPER < sigma / problem.sigma.value < highest:
            return None
        start = problem.start._replace(theta=estimate.theta, sites=estimate.sites)
        return replace(problem, sigma=Known(sigma), start=start)

    def inherited(self, k: int, estimate: Estimate) -> Gaussian:
        """Return the pilot's error that the departure leaves in place.

        Without it the data would count twice: in the prior's centre, and in the likelihood. With
        the departure's smoother S = Σ XᵀΛX, separate data would leave (I − S) of that error. The
        same data repeat some of it, so (I − S²) is used. Since s is itself estimated, the result
        is widened as Student's t widens a normal interval.
        """
        assert isinstance(estimate.weights, Gaussian) and estimate.sites is not None
        gram, parts = estimate.sites.gram, list(zip(self.multiples[k], self.parts, strict=True))
        root = np.hstack([multiple * part.root for multiple, part in parts])
        smoothed = apply_covariance(estimate.weights, gram.dot(root))
        root -= apply_covariance(estimate.weights, gram.dot(smoothed))
        pooled_sd = np.sqrt(sum((multiple * part.pooled_sd) ** 2 for multiple, part in parts))
        pooled_sd *= 1 - (estimate.weights.pooled_sd**2 * gram.pooled) ** 2
        return Gaussian(np.zeros(len(root)), self.widening * root, self.widening * pooled_sd)

    def _row_scale(self, k: int) -> np.ndarray:
        """Return s, adjusted for skew. Where that is slight, every τ shares one array."""
        log_sparsity = self.sparsity_slopes[k] * self.skew
        if max(log_sparsity.max(), -log_sparsity.min()) < _LEAST_LOG_SPARSITY:
            return self.s
        return self.s * np.exp(log_sparsity.clip(-_MOST_LOG_SPARSITY, _MOST_LOG_SPARSITY))

    def _project_scale(self, pilot: Pilot) -> tuple[Gaussian, Callable[[Gaussian], Gaussian]]:
        """Write s in the design's features, so that each quantile keeps the formula's form.

        Also returns the function that does the same for s times another curve.
        """
        features, counts = self.features, self.counts
        spread, centre = pilot.log_scale, pilot.location
        shape = spread.prior.covariance(spread.theta) + 0.01 * centre.prior.covariance(centre.theta)
        prior = PriorRoot(
            self.mean_scale * cholesky(shape), self.mean_scale * spread.update.prior.pooled_sd
        )
        weight = _PROJECTION_STRENGTH * pilot.trust * counts / pilot.s
        sites = Sites(self.gram.scaled(_PROJECTION_STRENGTH), features.collect(weight))
        fitted, gram = update(prior, sites).posterior, features.gram(weight)

        def times_scale(curve: Gaussian) -> Gaussian:
            mean, root = (apply_covariance(fitted, gram.dot(part)) for part in curve[:2])
            return Gaussian(mean, root, self.mean_scale * curve.pooled_sd)

        # An error δ in log s is an error s·δ in s.
        error = times_scale(_with_hyperparameter_uncertainty(spread))
        return error._replace(mean=fitted.mean), times_scale


def _inflated(data: Data, pilot: Pilot, rows: Rows) -> np.ndarray:
    """Return y with its residuals at their true size, midway between fitted and held-out ones."""
    y = pilot.g + (data.y - pilot.g) * np.sqrt(pilot.held_out_inflation(rows.total))
    return np.where(np.isin(rows.y, rows.atoms[0]), data.y, y) if rows.atoms[0].size else y


def _noise_at(
    taus: np.ndarray, y: np.ndarray, pilot: Pilot, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantiles q of the standardised residuals, and 1/p there."""
    residuals = SampleQuantiles((y - pilot.g) / pilot.s, counts)
    return residuals(taus), sparsity(residuals, taus)


def _with_hyperparameter_uncertainty(curve: Curve) -> Gaussian:
    posterior = curve.update.posterior
    more = hyperparameter_root(curve.prior, curve.theta, curve.update)
    return posterior._replace(root=np.hstack([posterior.root, more]))
