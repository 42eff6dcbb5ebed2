"""Two Markov moves that the Gibbs sampler uses where it has no conditional to draw from."""

import math
from typing import NamedTuple

import numpy as np

from bqr._maths.linalg import cholesky, invert_lower, row_norms

_DEGREES_OF_FREEDOM = 6.0
_ACCEPTANCE = 0.3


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

    def propose(self, x: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each row x, return x′ and log t(x) − log t(x′), which corrects the acceptance ratio.

        With whitened z, g ~ Gamma((ν + d)/2, rate (ν + zᵀz)/2) and z′ = √(1 − step²)·z + step·ε/√g.
        """
        z, shape = (x - self.centre) @ self.whitener.T, (_DEGREES_OF_FREEDOM + x.shape[1]) / 2
        before = _DEGREES_OF_FREEDOM + row_norms(z)
        spread = self.step * np.sqrt(before / 2 / rng.gamma(shape, size=len(x)))
        z = math.sqrt(1 - self.step**2) * z + spread[:, None] * rng.standard_normal(x.shape)
        after = _DEGREES_OF_FREEDOM + row_norms(z)
        return self.centre + z @ self.root.T, shape * np.log(after / before)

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


def lattice(shape: tuple[int, ...], points: int, rng: np.random.Generator) -> np.ndarray:
    """Return runs of consecutive integers, each with 0 at a random place.

    Take them as steps of a shift or a turn from the present point. Every point reached would have
    made the same run with the same chance, so to `choose` one by its density is a Gibbs step.
    """
    return np.arange(points) - np.floor(points * rng.random((*shape, 1)))


def choose(log_density: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Index one entry of each row, with chances in proportion to the density."""
    noisy = log_density + rng.gumbel(size=log_density.shape)
    return np.arange(len(noisy)), noisy.argmax(axis=1)
