"""The exact posterior as a PyMC model in guided coordinates, for NUTS and ADVI.

All that can differ between quantiles is `pm.Data`, so one compiled graph serves them all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.linalg import cholesky, solve_triangular

from bqr._engines import guided
from bqr._engines.pymc import parts
from bqr._engines.pymc.coordinates import Coordinates, log_w_moments
from bqr._gp.prior import Scaled
from bqr._maths.distributions import Known, LogDensity
from bqr._maths.pinball import pinball

POINT = "point"
Hold = Callable[[str, Any], Any]


def build(coordinates: Coordinates) -> pm.Model:
    """Return a model with one free vector, named `POINT`."""
    with pm.Model(model=None) as model:
        point = pm.Flat(POINT, shape=coordinates.size)
        pm.Potential("log_density", _log_density(coordinates, point, pm.Data))
    return model


def data(coordinates: Coordinates) -> dict[str, np.ndarray]:
    """Return the values that turn another quantile's model into this one's."""
    values = {}

    def hold(name: str, value: Any) -> Any:
        values[name] = np.asarray(value)
        return pt.tensor(dtype=values[name].dtype, shape=(None,) * values[name].ndim)

    _log_density(coordinates, pt.vector(), hold)
    return values


def _log_density(coordinates: Coordinates, point: Any, hold: Hold) -> Any:
    problem = coordinates.problem
    weights, total = _weights(coordinates, point, hold)
    log_sigma = hold("log_sigma", np.float64(coordinates.log_sigma))
    if not isinstance(problem.sigma, Known):
        log_sigma += hold("log_sigma_sd", coordinates.log_sigma_sd) * point[coordinates.s.start]
        total += _held("sigma", guided.log_sigma_density(problem.sigma), hold).kernel(log_sigma, pt)

    # Residuals are in units of each row's scale σ/k. The factor σ^−n then covers the weights too.
    tau = hold("tau", np.float64(problem.tau))
    residual = hold("y", problem.target()) - parts.curve(problem.features, weights, hold)
    residual *= hold("rates", problem.rates()) * pt.exp(-log_sigma)
    total += hold("constant", problem.log_likelihood_constant())
    total -= hold("rows", problem.counts.sum()) * log_sigma
    if not coordinates.latent:
        return total - pinball(residual, tau).sum()

    fixed = coordinates.latent == "fixed"
    gaps = hold("gaps", coordinates.guide_gaps()) if fixed else residual**2
    centre, spread = log_w_moments(tau, gaps, pt)
    log_w = centre + spread * point[coordinates.v]
    w = pt.exp(log_w)
    mean, sd = parts.mixture(tau, 1.0, w)
    # The mixture integrates to τ(1−τ)·exp(−ρ), and the constant has that first factor already.
    normal = -0.5 * ((residual - mean) / sd) ** 2 - pt.log(
        sd * tau * (1 - tau) * (2 * np.pi) ** 0.5
    )
    return total + (normal - w + log_w + pt.log(spread)).sum()


def _weights(coordinates: Coordinates, point: Any, hold: Hold) -> tuple[Any, Any]:
    """Return u, and log p(u, θ) with the Jacobian. This is `gaussian.update`, made differentiable.

    With A = I + Lᵀ XᵀΛX L = C Cᵀ, the dense weights are L z, where z = C⁻ᵀ(C⁻¹LᵀXᵀη + ε).
    L has its columns reversed, as in `Coordinates.gaussian`.
    """
    prior, guide, epsilon = coordinates.problem.prior, coordinates.guide, point[coordinates.epsilon]
    (columns, pooled), shift = coordinates.sites
    p, total = len(prior.fixed), 0.0
    if prior.free.size or pooled.size:
        theta = hold("theta", coordinates.theta)
    if prior.free.size:
        theta += hold("theta_root", coordinates.theta_root) @ point[coordinates.t]
        total += _held("theta", prior.hyperprior, hold).kernel(theta[prior.free], pt).sum()
    if pooled.size:
        log_sd, cross = theta[prior.pooled], hold("cross", columns[p:])
        precision = hold("pooled_gram", pooled) + pt.exp(-2 * log_sd)
        pooled_mean = hold("pooled_shift", shift[p:]) / precision

    if prior.free.size:
        components = [
            c._replace(shape=hold(f"shape_{j}", c.shape)) if isinstance(c, Scaled) else c
            for j, c in enumerate(prior.components)
        ]
        lower = parts.prior_root(hold("fixed", prior.fixed), components, theta, p)[:, ::-1]
        gram, pull = hold("gram", columns[:p]), hold("shift", shift[:p])
        if pooled.size:
            gram, pull = gram - cross.T @ (cross / precision[:, None]), pull - pooled_mean @ cross
        inner = lower.T @ gram @ lower
        factor = cholesky(inner + (1 + 1e-15 * pt.diagonal(inner).sum()) * np.eye(p))
        z = solve_triangular(factor, pull @ lower, lower=True, b_ndim=1, check_finite=False)
        z = solve_triangular(factor.T, z + epsilon[:p], lower=False, b_ndim=1, check_finite=False)
        total -= pt.log(pt.diagonal(factor)).sum()
    else:
        lower = hold("lower", guide.prior.lower)
        z = hold("white_mean", guide.white_mean) + epsilon[:p] @ hold("root", guide.white_root)
        total += hold("log_jacobian", np.log(guide.white_root.diagonal()).sum())
    weights, total = lower @ z, total - 0.5 * (z**2).sum()
    if not pooled.size:
        return weights, total

    groups = pooled_mean - cross @ weights / precision + epsilon[p:] / pt.sqrt(precision)
    total -= (0.5 * (groups * pt.exp(-log_sd)) ** 2 + log_sd + 0.5 * pt.log(precision)).sum()
    return pt.concatenate([weights, groups]), total


def _held(name: str, density: LogDensity, hold: Hold) -> LogDensity:
    fields = vars(density).items()
    return LogDensity(*(hold(f"{name}_{key}", np.asarray(value, float)) for key, value in fields))
