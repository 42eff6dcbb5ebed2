"""Data with known quantiles: y = Q(u, x), where u is uniform and Q is the quantile function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

_Z = special.ndtri


def _two_humps(tau: Any) -> np.ndarray:
    """Invert the distribution function of 0.6·N(−1, 0.4²) + 0.4·N(1, 0.4²)."""
    y = np.linspace(-3.5, 3.5, 20_001)
    return np.interp(tau, 0.6 * special.ndtr((y + 1) / 0.4) + 0.4 * special.ndtr((y - 1) / 0.4), y)


def _two_clusters(u: np.ndarray) -> np.ndarray:
    """Put 90% of the rows in the outer 30% at each end."""
    return np.interp(u, [0, 0.45, 0.55, 1], [0, 0.3, 0.7, 1])


@dataclass(frozen=True)
class Scenario:
    """A quantile function of (τ, x1, x2, …). `design` is the quantile function of each input."""

    description: str
    quantile: Callable[..., np.ndarray]
    design: Callable[[np.ndarray], np.ndarray] = np.asarray
    formula: str = "y ~ gp(x1)"
    inputs: int = 1

    def sample(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw n rows."""
        x = self._table(rng.uniform(size=(n, self.inputs)))
        return x.assign(y=self.truth(rng.uniform(size=n), x))

    def truth(self, tau: Any, rows: pd.DataFrame) -> np.ndarray:
        """Return the true quantile at each row."""
        return self.quantile(tau, *(rows[f"x{j + 1}"].to_numpy() for j in range(self.inputs)))

    def grid(self, points: int = 50) -> pd.DataFrame:
        """Spread points as the data are spread, leaving out 2% of the data at each edge."""
        if self.inputs == 1:
            return self._table(np.linspace(0.02, 0.98, points)[:, None])
        halton = stats.qmc.Halton(self.inputs, scramble=False).random(points + 1)[1:]
        return self._table(0.02 + 0.96 * halton)

    def _table(self, u: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({f"x{j + 1}": self.design(u[:, j]) for j in range(self.inputs)})


SCENARIOS = {
    "line": Scenario("a straight line; normal noise", lambda t, x: 1 + 2 * x + 0.5 * _Z(t)),
    "constant": Scenario(
        "a constant; exponential noise", lambda t, x: np.zeros_like(x) - np.log1p(-t)
    ),
    "rise": Scenario(
        "a sharp rise; normal noise",
        lambda t, x: 2 * special.expit(40 * (x - 0.5)) + 0.3 * _Z(t),
    ),
    "bounded": Scenario(
        "an arch; uniform noise that widens",
        lambda t, x: np.sin(np.pi * x) + (0.3 + 0.5 * x) * (2 * t - 1),
    ),
    "skewed": Scenario(
        "a growth curve; log-normal noise; rows that thin out as x grows",
        lambda t, x: 2 * -np.expm1(-4 * x) + (0.2 + 0.3 * x) * np.exp(0.6 * _Z(t)),
        design=lambda u: -np.log1p(u * np.expm1(-3)) / 3,
    ),
    "humps": Scenario(
        "a wave; two-humped noise", lambda t, x: np.cos(2 * np.pi * x) + 0.5 * _two_humps(t)
    ),
    "tail": Scenario(
        "a parabola; Student noise from 20 degrees of freedom to 2.5; rows in two clusters",
        lambda t, x: 4 * (x - 0.4) ** 2 + 0.3 * special.stdtrit(1 / (0.05 + 0.35 * x), t),
        design=_two_clusters,
    ),
    "surface": Scenario(
        "a surface; normal noise that widens",
        lambda t, a, b: np.sin(3 * a) * np.cos(4 * b) + (0.2 + 0.2 * a) * _Z(t),
        formula="y ~ gp(x1, x2)",
        inputs=2,
    ),
}
