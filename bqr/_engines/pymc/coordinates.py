"""The coordinates in which NUTS and ADVI see a problem: near to independent standard normals.

A point is (t, s, ε, v), and with the guide's Gaussian at each θ,

    θ = θ̂ + R t,    log σ = centre + spread·s,    u = mean(θ) + root(θ)·ε,

while v standardises log w. Only the parts that the problem has are present.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from bqr._engines import guided
from bqr._engines.problem import Estimate, Problem
from bqr._maths.distributions import Known, LogDensity


class Decoded(NamedTuple):
    """The unknowns at points with axes (chain, draw), as an `Estimate` holds them.

    `log_prior` is log p(u, θ, σ) in the coordinates (t, s, ε), up to a constant.
    """

    weights: np.ndarray
    theta: np.ndarray
    sigma: np.ndarray | Known
    log_prior: np.ndarray


def softened(gaps: np.ndarray) -> np.ndarray:
    """Return k = √(gap/4 + 0.01), where a gap is a squared residual in units of its scale."""
    return np.sqrt(gaps / 4 + 0.01)


def log_w_moments(tau: float, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a centre and a spread for log w: log(2τ(1−τ)(k + ½)) and √log(1 + 1/k)."""
    k = softened(gaps)
    return np.log(2 * tau * (1 - tau) * (k + 0.5)), np.sqrt(np.log1p(1 / k))


class Coordinates:
    """One problem's coordinates. `latent` is None if w is integrated out.

    Otherwise log w is standardised at each point's own residuals ("moving"), which frees NUTS
    from the funnel between them, or at the guide's ("fixed"), which leaves log w as it is.
    """

    def __init__(self, problem: Problem, guide: Estimate, latent: str | None) -> None:
        self.problem, self.latent, self.sites = problem, latent, guided.guide_sites(guide)
        self.theta = guided.guide_theta(problem, guide)
        self.theta_root = np.zeros((len(self.theta), len(problem.prior.free)))
        self.theta_root[problem.prior.free] = guided.theta_root(problem, guide)
        self.guide = guided.gaussian(problem, self.sites, self.theta)
        self.log_sigma, self.log_sigma_sd = self._log_sigma_moments(guide)

        sizes = [
            len(problem.prior.free),
            not isinstance(problem.sigma, Known),
            len(problem.prior_mean),
            len(problem.y) if latent else 0,
        ]
        ends = np.cumsum(sizes).tolist()
        self.t, self.s, self.epsilon, self.v = map(slice, [0, *ends], ends)
        self.size = ends[-1]

    def guide_gaps(self) -> np.ndarray:
        """Return the guide's mean squared residuals, in units of each row's scale."""
        features, q = self.problem.features, self.guide.posterior
        squares = (self.problem.target() - features.dot(q.mean)) ** 2 + features.variance(q)
        return squares * (self.problem.rates() / np.exp(self.log_sigma)) ** 2

    def decode(self, points: np.ndarray) -> Decoded:
        """Turn points into weights, θ and σ."""
        problem, shape, learnt = self.problem, points.shape[:2], self.t.stop > 0
        theta = self.theta + points[..., self.t] @ self.theta_root.T
        weights, log_prior = np.empty((*shape, len(problem.prior_mean))), np.empty(shape)
        for index in np.ndindex(shape) if learnt else [np.s_[:, :]]:
            f = guided.gaussian(problem, self.sites, theta[index]) if learnt else self.guide
            weights[index], _, log_prior[index] = guided.place(f, points[index][..., self.epsilon])
        log_prior += problem.prior.hyperprior.kernel(theta[..., problem.prior.free]).sum(axis=-1)
        theta = theta if learnt else self.theta
        if isinstance(problem.sigma, Known):
            return Decoded(weights, theta, problem.sigma, log_prior)
        log_sigma = self.log_sigma + self.log_sigma_sd * points[..., self.s.start]
        log_prior += guided.log_sigma_density(problem.sigma).kernel(log_sigma)
        return Decoded(weights, theta, np.exp(log_sigma), log_prior)

    def decode_w(self, points: np.ndarray, decoded: Decoded) -> np.ndarray:
        """Return the w of points that have it."""
        problem, v = self.problem, points[..., self.v]
        if self.latent == "fixed":
            gaps = self.guide_gaps()
        else:
            weights, sigma = self._flat(decoded)
            residuals = problem.target() - problem.features.dot(weights.T).T
            gaps = ((residuals * problem.rates() / sigma[:, None]) ** 2).reshape(v.shape)
        centre, spread = log_w_moments(problem.tau, gaps)
        return np.exp(centre + spread * v)

    def log_density(self, decoded: Decoded) -> np.ndarray:
        """Return log p(y, t, s, ε), with w integrated out, up to a constant."""
        likelihood = guided.log_likelihood(self.problem, *self._flat(decoded))
        return decoded.log_prior + likelihood.reshape(decoded.log_prior.shape)

    def _flat(self, decoded: Decoded) -> tuple[np.ndarray, np.ndarray]:
        count = decoded.log_prior.size
        sigma = decoded.sigma.value if isinstance(decoded.sigma, Known) else decoded.sigma.ravel()
        return decoded.weights.reshape(count, -1), np.broadcast_to(sigma, count)

    def _log_sigma_moments(self, guide: Estimate) -> tuple[float, float]:
        """Fit a normal to log σ under its own prior, which the guide may not have honoured."""
        sigma, n = self.problem.sigma, self.problem.counts.sum()
        assert not isinstance(guide.sigma, np.ndarray)
        guess = guide.sigma.mean_log
        if not isinstance(sigma, LogDensity):
            return guess, 0.0 if isinstance(sigma, Known) else (n + sigma.shape) ** -0.5

        def cost(t: float) -> float:
            return n * (t - guess + np.exp(guess - t)) - sigma.kernel(t)

        mode = optimize.minimize_scalar(cost, (guess - 0.1, guess + 0.1)).x
        return mode, float(n * np.exp(guess - mode) + sigma.slope_and_curvature(mode)[1]) ** -0.5
