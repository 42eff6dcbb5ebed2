"""Rows under the asymmetric Laplace likelihood of one quantile. Units are standardised."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqr._likelihoods.censored import CensoredRows
from bqr._maths.features import Features


@dataclass(frozen=True)
class QuantileRows:
    """Rows with y ~ AsymmetricLaplace(X(prior_mean + u), σ·row_scale, τ), for unknown weights u.

    A row's likelihood is raised to the power of its count. A `censored` row has the probability of
    its interval in place of a density, and its `y` is only a finite stand-in. `sd` is roughly
    proportional to the posterior sd of the curve at each row.
    """

    tau: float
    features: Features
    prior_mean: np.ndarray
    y: np.ndarray
    counts: np.ndarray
    row_scale: np.ndarray
    sd: np.ndarray
    censored: CensoredRows | None = None

    @cached_property
    def offset(self) -> np.ndarray:
        """The curve at u = 0."""
        return self.features.dot(self.prior_mean)

    @cached_property
    def exact_counts(self) -> np.ndarray:
        """The counts, with zero for a censored row."""
        if self.censored is None:
            return self.counts
        counts = self.counts.copy()
        counts[self.censored.rows] = 0
        return counts

    @cached_property
    def exact_rates(self) -> np.ndarray:
        """Each exact row's rate k = count ÷ row_scale. Its asymmetric Laplace has the scale σ/k."""
        return self.exact_counts / self.row_scale

    @property
    def rates(self) -> np.ndarray:
        """The rates of all the rows."""
        return self.counts / self.row_scale

    @cached_property
    def constant(self) -> float:
        """The part of the exact rows' log likelihood that is free of u and σ."""
        return float(self.exact_counts @ np.log(self.tau * (1 - self.tau) / self.row_scale))

    def curve(self, u: np.ndarray) -> np.ndarray:
        """Return X(prior_mean + u)."""
        return self.features.dot(self.prior_mean + u)

    def residuals(self, curve: np.ndarray) -> np.ndarray:
        """Return y − curve, taking a censored y to be the nearest that it may be."""
        residuals = self.y - curve
        if self.censored:
            own = curve[self.censored.rows]
            residuals[self.censored.rows] = self.censored.nearest(own) - own
        return residuals
