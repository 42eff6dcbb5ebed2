"""Two Markov moves that the Gibbs sampler uses where it has no conditional to draw from."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bqr._maths.linalg import cholesky, invert_lower

_DEGREES_OF_FREEDOM = 6.0
_ACCEPTANCE = 0.3
_MOST_SHRINKS = 60


class Proposal(NamedTuple):
    """A Metropolis proposal that is reversible under a Student t with this centre and root.

    A `step` of 1 draws afresh from the t, and a small one is a random walk. So it makes use of a
    good t, and survives a bad one.
    """

    centre: np.ndarray
    root: np.ndarray
    whitener: np.ndarray
    step: float

    @classmethod
    def around(cls, centre: np.ndarray, covariance: np.ndarray, step: float) -> "Proposal":
        """Shape the t by a covariance."""
        root = cholesky(covariance)
        return cls(centre, root, invert_lower(root), step)

    def propose(self, x: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return x′, and log t(x) − log t(x′), which corrects the acceptance ratio.

        With whitened z, g ~ Gamma((ν + d)/2, rate (ν + zᵀz)/2) and z′ = √(1 − step²)·z + step·ε/√g.
        """
        z, shape = self.whitener @ (x - self.centre), (_DEGREES_OF_FREEDOM + len(x)) / 2
        before = _DEGREES_OF_FREEDOM + z @ z
        spread = self.step * math.sqrt(before / 2 / rng.gamma(shape))
        z = math.sqrt(1 - self.step**2) * z + spread * rng.standard_normal(len(x))
        return self.centre + self.root @ z, shape * math.log((_DEGREES_OF_FREEDOM + z @ z) / before)

    def adapted(self, acceptance: float) -> "Proposal":
        """Nudge the step towards the wanted rate of acceptance."""
        return self._replace(step=min(self.step * math.exp(0.1 * (acceptance - _ACCEPTANCE)), 1.0))

    def refitted(self, draws: np.ndarray) -> "Proposal":
        """Move the t towards warm-up draws, by as much as their number can support."""
        centre = draws.mean(axis=0)
        share = len(draws) / (len(draws) + 10 * len(centre) ** 2)
        covariance = (draws - centre).T @ (draws - centre) / len(draws)
        covariance = share * covariance + (1 - share) * self.root @ self.root.T
        return Proposal.around(centre, covariance, self.step)


def slice_line(
    log_density: Callable[[float], float], width: float, rng: np.random.Generator
) -> float:
    """Return a slice move from 0, by shrinking a bracket of this width (Neal, 2003)."""
    level = log_density(0.0) - rng.standard_exponential()
    high = width * rng.random()
    low = high - width
    for _ in range(_MOST_SHRINKS):
        move = low + (high - low) * rng.random()
        if log_density(move) > level:
            return move
        low, high = (move, high) if move < 0 else (low, move)
    return 0.0


def slice_ellipse(
    log_density: Callable[[float, float], float], rng: np.random.Generator
) -> tuple[float, float]:
    """Return the cosine and sine of an elliptical slice move (Murray, Adams and MacKay, 2010).

    `log_density` takes the two, leaves out the Gaussian factor, and starts at (1, 0).
    """
    angle = slice_line(lambda a: log_density(math.cos(a), math.sin(a)), 2 * math.pi, rng)
    return math.cos(angle), math.sin(angle)
