"""The law of `noise` at many values of γ at once, which run along the last axis of every array."""

import numpy as np

from bqr._models.noise import (
    _PIECES,
    _SPACING,
    KNOTS,
    Warp,
    _cubic,
    _locate,
    _unwarp,
)

_NEWTON_STEPS = 6
_FARTHEST = 1e150
"""The square of a larger e would overflow."""


class NoiseStack:
    """`gammas` has the shape (coefficients, draws). A level is given as its logit."""

    def __init__(self, gammas: np.ndarray) -> None:
        self._cubics = _PIECES @ np.exp(gammas)
        self._each = np.arange(gammas.shape[1])

    def logits(self, e: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return logit F(e)."""
        interval, u = _locate(Warp.of(np.clip(e, -_FARTHEST, _FARTHEST), k).warped)
        return _cubic(self._cubics[:, interval, self._each], u)[0]

    def invert(self, logits: np.ndarray) -> np.ndarray:
        """Return the t′ of some levels, by Newton's method in the interval of each."""
        interval = sum(start <= logits for start in self._cubics[0, 1:])
        cubics = self._cubics[:, interval, self._each]
        u = (logits - cubics[0]) / cubics[1:].sum(axis=0)
        for _ in range(_NEWTON_STEPS):
            h, slope, _ = _cubic(cubics, u)
            u += (logits - h) / (slope * _SPACING)
        return KNOTS[0] + _SPACING * (interval - 1 + u)

    @staticmethod
    def unwarp(warped: np.ndarray, k: np.ndarray) -> np.ndarray:
        """Return the e that has this t′."""
        return _unwarp(warped, k)
