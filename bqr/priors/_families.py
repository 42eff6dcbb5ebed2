"""The families of priors, each as a density of log θ."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real

from bqr._maths.distributions import LogDensity


@dataclass(frozen=True)
class Family(ABC):
    """A prior on a positive number."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ValueError(
                    f"{type(self).__name__} needs a positive number for {name}; got {value!r}."
                )

    @abstractmethod
    def _log_density(self) -> LogDensity:
        """Return the density of the logarithm."""


@dataclass(frozen=True)
class LogNormal(Family):
    """log θ ~ Normal(log `median`, `log_sd`).

    Parameters
    ----------
    median : float
        The prior median.
    log_sd : float
        The sd of log θ. At 0.35, θ is within a factor of 2 of the median with probability 0.95.
    """

    median: float
    log_sd: float

    def _log_density(self) -> LogDensity:
        return LogDensity.log_normal(self.median, self.log_sd)


@dataclass(frozen=True)
class InverseGamma(Family):
    """p(θ) ∝ θ^−(shape+1) exp(−scale/θ). It is the one prior on σ that every engine honours.

    Parameters
    ----------
    shape, scale : float
        As in `scipy.stats.invgamma`.
    """

    shape: float
    scale: float

    def _log_density(self) -> LogDensity:
        return LogDensity(math.log(self.scale), power=-self.shape, rate=1.0, exponent=-1.0)


@dataclass(frozen=True)
class Gamma(Family):
    """p(θ) ∝ θ^(shape−1) exp(−θ/scale). A shape of 1 gives the exponential.

    Parameters
    ----------
    shape, scale : float
        As in `scipy.stats.gamma`.
    """

    shape: float
    scale: float

    def _log_density(self) -> LogDensity:
        return LogDensity(math.log(self.scale), power=self.shape, rate=1.0)


@dataclass(frozen=True)
class HalfNormal(Family):
    """p(θ) ∝ exp(−θ²/(2·scale²)).

    Parameters
    ----------
    scale : float
        As in `scipy.stats.halfnorm`.
    """

    scale: float

    def _log_density(self) -> LogDensity:
        return LogDensity(math.log(self.scale), power=1.0, rate=0.5, exponent=2.0)
