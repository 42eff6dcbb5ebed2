"""The distributions of the positive unknowns: σ, w and the hyperparameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_LEAST_DEGREES_OF_FREEDOM = 2.0


def student_factor(degrees_of_freedom: float) -> float:
    """Return t/z at 97.5%: how much an sd must grow to allow for the error of its estimate."""
    t = special.stdtrit(max(degrees_of_freedom, _LEAST_DEGREES_OF_FREEDOM), 0.975)
    return float(t / special.ndtri(0.975))


class InverseGamma(NamedTuple):
    """The density ∝ σ^−(shape+1) exp(−scale/σ)."""

    shape: float
    scale: float

    @property
    def mean_inverse(self) -> float:
        """⟨1/σ⟩ = a/b."""
        return self.shape / self.scale

    @property
    def mean_inverse_square(self) -> float:
        """⟨1/σ²⟩ = a(a+1)/b²."""
        return self.shape * (self.shape + 1) / self.scale**2

    @property
    def mean_log(self) -> float:
        """⟨log σ⟩ = log b − ψ(a)."""
        return np.log(self.scale) - special.digamma(self.shape)

    def divergence(self, prior: "InverseGamma") -> float:
        """KL = (a−a₀)ψ(a) − log Γ(a) + log Γ(a₀) + a₀ log(b/b₀) + a(b₀−b)/b."""
        (a, b), (a0, b0) = self, prior
        normalisers = special.gammaln(a0) - special.gammaln(a) + a0 * np.log(b / b0)
        return (a - a0) * special.digamma(a) + normalisers + a * (b0 - b) / b

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw σ."""
        return self.scale / rng.gamma(self.shape, size=shape)


class Known(NamedTuple):
    """A σ that is set, not learnt. It stands wherever an `InverseGamma` can."""

    value: float

    @property
    def mean_inverse(self) -> float:
        """1/σ."""
        return 1 / self.value

    @property
    def mean_inverse_square(self) -> float:
        """1/σ²."""
        return self.value**-2

    @property
    def mean_log(self) -> float:
        """The logarithm of σ."""
        return np.log(self.value)

    def divergence(self, prior: object) -> float:
        """Return 0: the posterior is the prior."""
        return 0.0

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Repeat σ."""
        return np.full(shape, self.value)


class HalfGIG(NamedTuple):
    """GIG(½, A, B), with density ∝ w^−½ exp(−(A w + B/w)/2). B has one value for each row."""

    a: float
    b: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """⟨w⟩ = √(B/A) + 1/A."""
        return np.sqrt(self.b / self.a) + 1 / self.a

    @property
    def mean_inverse(self) -> np.ndarray:
        """⟨1/w⟩ = √(A/B)."""
        return np.sqrt(self.a / self.b)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw w, from 1/w ~ InverseGaussian(mean √(A/B), shape A)."""
        return 1 / rng.wald(self.mean_inverse, self.a, size=(*shape, *self.b.shape))


@dataclass(frozen=True)
class LogDensity:
    """A prior for t = log θ, or a vector of them. With d = t − centre,

        log p(t) = −precision·d²/2 + power·d − rate·exp(exponent·d) + constant.

    A log-normal θ uses the first term alone; a gamma, inverse-gamma or half-normal θ uses the other
    two. A change of units moves only the centre.
    """  # noqa: D400

    centre: Any
    precision: Any = 0.0
    power: Any = 0.0
    rate: Any = 0.0
    exponent: Any = 1.0

    @classmethod
    def log_normal(cls, median: float, sd: float) -> "LogDensity":
        """Make log θ normal."""
        return cls(np.log(median), precision=sd**-2)

    @classmethod
    def stack(cls, priors: "list[LogDensity]") -> "LogDensity":
        """Join scalar priors into one prior for a vector."""
        return cls(*np.array([list(vars(prior).values()) for prior in priors]).reshape(-1, 5).T)

    def __getitem__(self, index: Any) -> "LogDensity":
        return LogDensity(*(field[index] for field in vars(self).values()))

    def times(self, factor: float) -> "LogDensity":
        """Return the prior of θ·factor."""
        centre = self.centre + np.log(factor)
        return LogDensity(centre, self.precision, self.power, self.rate, self.exponent)

    def kernel(self, t: Any) -> Any:
        """Return log p(t) without its constant."""
        d = t - self.centre
        return (self.power - 0.5 * self.precision * d) * d - self.rate * np.exp(self.exponent * d)

    def constant(self) -> np.ndarray:
        """Return the constant that makes p(t) integrate to 1."""
        with np.errstate(all="ignore"):
            k = np.divide(self.power, self.exponent)
            gamma = np.log(np.abs(self.exponent)) + k * np.log(self.rate) - special.gammaln(k)
            return np.where(self.precision > 0, 0.5 * np.log(self.precision / (2 * np.pi)), gamma)

    def slope_and_curvature(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return d log p/dt and −d² log p/dt²."""
        d = t - self.centre
        pull = self.rate * self.exponent * np.exp(self.exponent * d)
        return self.power - self.precision * d - pull, self.precision + self.exponent * pull

    def mode(self) -> float:
        """Return the most probable t of a scalar prior."""
        if self.precision:
            return self.centre
        return self.centre + np.log(self.power / (self.rate * self.exponent)) / self.exponent

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw t from a scalar prior."""
        if self.precision:
            return rng.normal(self.centre, self.precision**-0.5, count)
        gamma = rng.gamma(self.power / self.exponent, 1 / self.rate, count)
        return self.centre + np.log(gamma) / self.exponent
