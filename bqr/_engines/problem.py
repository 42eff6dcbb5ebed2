"""What an engine is given for each quantile, and what it gives back. Units are standardised."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bqr._maths.distributions import HalfGIG, InverseGamma, Known, LogDensity
from bqr._maths.features import DenseFeatures, Features
from bqr._maths.gaussian import Gaussian, Gram, Sites
from bqr._maths.intervals import Intervals
from bqr._terms.prior import Prior


class Start(NamedTuple):
    """Where an engine begins: hyperparameters, and Gaussian sites that stand in for the rows.

    `row_sd` is roughly proportional to the posterior sd of the curve at each row.
    """

    theta: np.ndarray
    sites: Sites
    row_sd: np.ndarray


@dataclass(frozen=True)
class Problem:
    """One quantile's posterior:

        u ~ N(0, K(θ)),   y − X·prior_mean | u ~ AsymmetricLaplace(X u, σ·row_scale, τ),

    with the likelihood of each row raised to the power of its count. The curve is
    X(prior_mean + u), and engines report u. The paper's model has a zero `prior_mean`, a
    `row_scale` of 1 and a prior on σ; the calibrated model has a `Known` σ. A `censored` row
    has the probability of its interval in place of a density, and its `y` is only a finite start.
    """  # noqa: D400

    tau: float
    features: Features
    y: np.ndarray
    counts: np.ndarray
    row_scale: np.ndarray
    prior_mean: np.ndarray
    prior: Prior
    sigma: InverseGamma | Known | LogDensity
    start: Start
    censored: Intervals | None = None

    def without_rows(self) -> "Problem":
        """Return what is the same for every row, which is small enough to send to a worker."""
        none, start = np.empty(0), self.start
        nothing = Start(start.theta, Sites(Gram(none, none), none), none)
        features, prior = DenseFeatures(none), Prior(none)
        return Problem(
            self.tau, features, none, none, none, self.prior_mean, prior, self.sigma, nothing
        )

    def target(self) -> np.ndarray:
        """Return what X u is fitted to."""
        return self.y - self.features.dot(self.prior_mean)

    def exact_counts(self) -> np.ndarray:
        """Return the counts, with zero for a censored row."""
        if self.censored is None:
            return self.counts
        counts = self.counts.copy()
        counts[self.censored.rows] = 0
        return counts

    def rates(self) -> np.ndarray:
        """Return each row's count ÷ scale, k. Its asymmetric Laplace has the scale σ/k."""
        return self.counts / self.row_scale

    def log_likelihood_constant(self) -> float:
        """Return Σ count·log(τ(1−τ)/row_scale) over the exact rows. It is free of u and σ."""
        return float(self.exact_counts() @ np.log(self.tau * (1 - self.tau) / self.row_scale))


@dataclass(frozen=True)
class Estimate:
    """One quantile's result.

    A variational engine gives distributions, one θ and `sites`. An engine that draws gives arrays
    whose leading axes are (chain, draw), and θ too has these axes unless it was held. `w` is the
    mixture's latent for each row, `stats` are sampler statistics with axes (chain, draw), and
    `trace` is the lower bound by iteration.
    """

    weights: Gaussian | np.ndarray
    theta: np.ndarray
    sigma: InverseGamma | Known | np.ndarray
    converged: bool = True
    w: HalfGIG | np.ndarray | None = None
    trace: np.ndarray | None = None
    sites: Sites | None = None
    stats: dict[str, Any] = field(default_factory=dict)


def conjugate_sigma(problem: Problem, method: str) -> InverseGamma | Known:
    """Return the prior on σ, for an engine whose updates need it to be inverse gamma."""
    if isinstance(problem.sigma, LogDensity):
        raise ValueError(
            f"method={method!r} cannot honour this prior on sigma: its updates need an "
            f"InverseGamma. Use bqr.priors.InverseGamma, or fit by 'nuts' or 'advi'."
        )
    return problem.sigma
