"""The exact log posterior in guided coordinates, with its gradient, for NUTS and ADVI.

The gradient is written out in NumPy. PyTensor can derive it, but then takes minutes to compile its
way through two Cholesky factors, for a function that spends its time in LAPACK either way.
"""

import numpy as np

from bqr._engines import guided
from bqr._engines.pymc.coordinates import Coordinates, log_w_moments, softened
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Update
from bqr._maths.linalg import invert_lower
from bqr._maths.pinball import pinball


class Density:
    """Gives log p(y, t, s, ε, v), up to a constant, and its gradient at a point."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, problem = coordinates, coordinates.problem
        self.y, self.rates, self.rows = problem.target(), problem.rates(), problem.counts.sum()
        self.constant = problem.log_likelihood_constant()
        sigma = problem.sigma
        self.sigma_prior = None if isinstance(sigma, Known) else guided.log_sigma_density(sigma)
        self.gaps = coordinates.guide_gaps() if coordinates.latent == "fixed" else None
        self.widths: np.ndarray | None = None
        # Multiplying by this is Φ: it keeps a matrix's upper triangle, and half of its diagonal.
        identity = np.eye(len(problem.prior.fixed))
        self.half, self.upper = identity / 2, np.triu(1 - identity / 2)

    def round_kinks(self, tolerance: float, rng: np.random.Generator) -> None:
        """Round the loss in the gradient alone, which lets NUTS take steps about twice as long.

        Leapfrog steps gain or lose energy at every kink that they cross. With sign(r) replaced by
        tanh(r/h), they follow a loss that is too high by ½h·log(1 + exp(−2|r|/h)), and that error
        does not build up. Draws are weighed by the exact density, so they stay exact. Each h is the
        largest share of the curve's sd at which the error's sd under the guide is in `tolerance`.
        """
        at, features = self.coordinates, self.coordinates.problem.features
        q, k = at.guide.posterior, self.rates * np.exp(-at.log_sigma)
        sd, draws = np.sqrt(features.variance(q)) + 1e-100, q.draw(rng, (100,))
        for share in 0.5 * 0.85 ** np.arange(20):
            h = share * sd
            gaps = (np.abs(self.y - features.dot(u)) / h for u in draws)
            if np.std([0.5 * (k * h) @ np.log1p(np.exp(-2 * gap)) for gap in gaps]) < tolerance:
                self.widths = h
                return

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the density and its gradient, which are −∞ and NaN where arithmetic fails."""
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                return self._evaluate(point)
        except (np.linalg.LinAlgError, ArithmeticError):
            return -np.inf, np.full(len(point), np.nan)

    def _evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        at, problem = self.coordinates, self.coordinates.problem
        prior, epsilon, gradient = problem.prior, point[at.epsilon], np.empty(len(point))
        theta = at.theta + at.theta_root @ point[at.t]
        f = guided.gaussian(problem, at.sites, theta) if prior.free.size else at.guide
        u, z, total = guided.place(f, epsilon)

        # Residuals are in units of each row's scale σ/k. The factor σ^−n covers the weights too.
        log_sigma = at.log_sigma + at.log_sigma_sd * point[at.s].sum()
        k = self.rates * np.exp(-log_sigma)
        r = k * (self.y - problem.features.dot(u))
        if at.latent:
            fit, by_r, gradient[at.v] = _mixture(problem.tau, r, point[at.v], self.gaps)
        else:
            fit = -pinball(r, problem.tau).sum()
            sign = np.sign(r) if self.widths is None else np.tanh(r / (k * self.widths))
            by_r = 0.5 - problem.tau - 0.5 * sign
        total += self.constant + fit - self.rows * log_sigma
        if self.sigma_prior is not None:
            total += self.sigma_prior.kernel(log_sigma)
            slope = self.sigma_prior.slope_and_curvature(log_sigma)[0]
            gradient[at.s] = at.log_sigma_sd * (slope - self.rows - by_r @ r)

        q, p, by_u = f.posterior, len(z), problem.features.collect(-k * by_r)
        by_epsilon = gradient[at.epsilon]
        if prior.pooled is not None:
            by_u[p:] -= u[p:] / f.prior.pooled_sd**2
            by_epsilon[p:] = q.pooled_sd * by_u[p:]
        by_epsilon[:p] = by_u @ q.root - f.white_root @ z

        if prior.free.size:
            by_theta = self._by_theta(theta, f, epsilon, by_epsilon, u, z)
            by_theta[prior.free] += prior.hyperprior.slope_and_curvature(theta[prior.free])[0]
            gradient[at.t] = by_theta @ at.theta_root
            total += prior.log_hyperprior(theta)
        return float(total), gradient

    def _by_theta(
        self,
        theta: np.ndarray,
        f: Update,
        epsilon: np.ndarray,
        by_epsilon: np.ndarray,
        u: np.ndarray,
        z: np.ndarray,
    ) -> np.ndarray:
        """Differentiate in θ at a fixed ε, leaving out log p(θ).

        The weights are u = μ + Tε, where T is a Cholesky factor of (K⁻¹ + XᵀΛX)⁻¹. So with
        N = −Tᵀ d(K⁻¹) T, they move by T(Φ(N)ε − Tᵀ d(K⁻¹) μ), and log|T| by ½ tr N. With a the
        gradient in ε, W the white root and m the white mean, the gradient in the dense K is

            L⁻ᵀ [½(zzᵀ − I) + Wᵀ((½I + Φ(aεᵀ))W + amᵀ)] L⁻¹.
        """
        prior, p, white = self.coordinates.problem.prior, len(z), f.white_root
        a, by_theta = by_epsilon[:p, None], np.zeros(len(theta))
        turn = self.half + self.upper * (a * epsilon[:p])
        inner = white.T @ (turn @ white + a * f.white_mean) + 0.5 * z[:, None] * z - self.half
        inverse = invert_lower(f.prior.lower[:, ::-1])[::-1].copy()
        by_covariance = inverse.T @ inner @ inverse
        for entries, columns, derivatives in prior.derivatives(theta):
            flat = derivatives.reshape(len(derivatives), -1)
            by_theta[entries] += flat @ by_covariance[columns, columns].ravel()

        if prior.pooled is not None:
            # Here d(K⁻¹) = −2/ω² on the pooled weights, whose rows of T are [B, diag(sd)].
            q, b = f.posterior, by_epsilon[p:]
            rows, sd = q.root[p:], q.pooled_sd
            moved = q.mean[p:] @ (rows @ a[:, 0]) + np.vdot(rows @ turn, rows)
            moved += (sd * b) @ (u[p:] - 0.5 * sd * epsilon[p:]) + 0.5 * sd @ sd
            by_theta[prior.pooled] += (2 * moved + u[p:] @ u[p:]) / f.prior.pooled_sd**2 - len(sd)
        return by_theta


def _mixture(
    tau: float, r: np.ndarray, v: np.ndarray, gaps: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return Σ log p(r, v) − log c, and its gradients in r and v. With no `gaps`, they are r².

    For c = τ(1−τ), p(r, log w) ÷ c = exp((½ − τ)r − cr²/(4w) − w/(4c))·√(w/(4πc)).
    """
    c, squares = tau * (1 - tau), r * r
    centre, spread = log_w_moments(tau, squares if gaps is None else gaps)
    log_w = centre + spread * v
    w = np.exp(log_w)
    near, far = c / 4 * squares / w, w / (4 * c)
    density = (0.5 - tau) * r - near - far + 0.5 * log_w + np.log(spread / (4 * np.pi * c) ** 0.5)
    by_r, by_log_w = 0.5 - tau - c / 2 * r / w, near - far + 0.5
    if gaps is None:
        # The centre and the spread follow r, through k.
        k = softened(squares)
        by_k = by_log_w / (k + 0.5) - (by_log_w * v + 1 / spread) / (2 * spread * k * (k + 1))
        by_r += by_k * r / (4 * k)
    return density.sum(), by_r, by_log_w * spread
