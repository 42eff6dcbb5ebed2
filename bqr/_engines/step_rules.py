"""Two ways to turn a Fisher-scoring move of stage 1 into the move that is searched along."""

import numpy as np

from bqr._maths.gaussian import Gram, Update, apply_covariance

PLAIN_STEPS = 4
"""Far from the top, the last few gradients say little of the next."""
_MEMORY = 3
_LONGEST_MOVE = 0.5
"""Of log s, k or γ, where the likelihood is adjusted, and so is no guide far away."""


class QuasiNewton:
    """Corrects the move by L-BFGS, from the last few weights and their gradients.

    Under a wrong formula or law the rows bend unlike the information, and scoring alone crawls.
    """

    def __init__(self) -> None:
        self.trail: list[tuple[np.ndarray, np.ndarray]] = []
        self.steps = 0

    def propose(
        self, weights: np.ndarray, gradient: np.ndarray, gram: Gram, fitted: Update
    ) -> tuple[np.ndarray, float]:
        """Return a move, and the longest step along it."""
        self.trail, self.steps = [*self.trail[-_MEMORY:], (weights, gradient)], self.steps + 1
        return self._corrected(fitted) if self._corrects else fitted.posterior.mean - weights, 1.0

    def retreat(self) -> bool:
        """Forget the trail after a failed search. Says whether the next move will be another."""
        corrected, self.trail = self._corrects, []
        return corrected

    @property
    def _corrects(self) -> bool:
        return self.steps > PLAIN_STEPS and len(self.trail) > 1

    def _corrected(self, fitted: Update) -> np.ndarray:
        weights, gradients = map(np.array, zip(*self.trail, strict=True))
        steps = np.diff(weights, axis=0)
        changes = np.array(list(map(fitted.prior.solve, steps))) - np.diff(gradients, axis=0)
        pairs = [(s, y) for s, y in zip(steps, changes, strict=True) if s @ y > 0]
        move, shares = gradients[-1] - fitted.prior.solve(weights[-1]), []
        for s, y in reversed(pairs):
            shares.append(s @ move / (s @ y))
            move = move - shares[-1] * y
        move = apply_covariance(fitted.posterior, move)
        for (s, y), share in zip(pairs, reversed(shares), strict=True):
            move = move + (share - y @ move / (s @ y)) * s
        return move


class Damped:
    """Shortens the move when it turns back. A gradient that a matrix adjusts has no objective.

    `shape` is the place of log s, k and γ among the weights.
    """

    def __init__(self, shape: slice) -> None:
        self.shape, self.longest = shape, 1.0
        self.before: np.ndarray | None = None

    def propose(
        self, weights: np.ndarray, gradient: np.ndarray, gram: Gram, fitted: Update
    ) -> tuple[np.ndarray, float]:
        """Return a move, and the longest step along it."""
        move, before = fitted.posterior.mean - weights, self.before
        turned = before is not None and move @ (fitted.prior.solve(before) + gram.dot(before)) < 0
        self.longest, self.before = self.longest / 2 if turned else min(1.3 * self.longest, 1), move
        return move, min(self.longest, _LONGEST_MOVE / np.abs(move[self.shape]).max())

    def retreat(self) -> bool:
        """Say that a failed search leaves nothing else to try."""
        return False
