"""Stationary correlation functions of the scaled distance r = ‖(x − x′)/ℓ‖."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

_ROOT_3, _ROOT_5 = 3**0.5, 5**0.5


class Kernel(NamedTuple):
    """A correlation k(r), and its decay −k′(r)/r, which gives the gradient in log ℓ."""

    value: Callable[[np.ndarray], np.ndarray]
    decay: Callable[[np.ndarray], np.ndarray]


KERNELS = {
    "matern12": Kernel(lambda r: np.exp(-r), lambda r: np.exp(-r) / r),
    "matern32": Kernel(
        lambda r: (1 + _ROOT_3 * r) * np.exp(-_ROOT_3 * r),
        lambda r: 3 * np.exp(-_ROOT_3 * r),
    ),
    "matern52": Kernel(
        lambda r: (1 + r * (_ROOT_5 + 5 / 3 * r)) * np.exp(-_ROOT_5 * r),
        lambda r: (5 / 3 + 5 / 3 * _ROOT_5 * r) * np.exp(-_ROOT_5 * r),
    ),
    "rbf": Kernel(lambda r: np.exp(-0.5 * r * r), lambda r: np.exp(-0.5 * r * r)),
}

JITTER = 1e-9
"""Added to the diagonal of a correlation matrix, which close inputs make singular."""


def distance(squared: np.ndarray) -> np.ndarray:
    """Take the root of r², kept above zero, where its gradient would be NaN."""
    return np.sqrt(squared + 1e-30)


FOCUS_SPAN = 6.0
"""Scales a focus's coordinate to span about 1, as an input does."""


class Focus(NamedTuple):
    """A place near which a GP of one input may have a shorter lengthscale.

    A focus adds a coordinate that changes fastest near its centre, and has a lengthscale of its
    own. One that was found in the spread of y is `of_spread`, and does not affect the median curve.
    """

    centre: float
    width: float
    of_spread: bool = False

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the coordinate, which is straight within the width and logarithmic outside it."""
        return np.arcsinh((x - self.centre) / self.width) / FOCUS_SPAN


class Geometry(NamedTuple):
    """A kernel, and how it measures the gap between two inputs.

    With `shared`, all the inputs have one lengthscale.
    """

    kernel: str
    period: float | None = None
    shared: bool = False
    foci: tuple[Focus, ...] = ()

    def embed(self, points: np.ndarray) -> np.ndarray:
        """Add the foci's coordinates, or wrap a periodic input round a circle of its period."""
        if self.period is None:
            return np.hstack([points, *(f(points) for f in self.foci)]) if self.foci else points
        angle = points * (2 * np.pi / self.period)
        return np.hstack([np.cos(angle), np.sin(angle)]) * (self.period / (2 * np.pi))

    def squared_gaps(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the squared gaps between two sets of points, with shape (lengthscales, a, b)."""
        a, b = self.embed(a), self.embed(b)
        if self.shared or self.period is not None:
            return cdist(a, b, "sqeuclidean")[None]
        return (a.T[:, :, None] - b.T[:, None, :]) ** 2

    def paired(self, a: np.ndarray, b: np.ndarray, lengthscales: np.ndarray) -> np.ndarray:
        """Return k(aᵢ, bᵢ) for each row of `lengthscales`."""
        gaps = ((self.embed(a) - self.embed(b)) ** 2).T
        if self.shared or self.period is not None:
            gaps = gaps.sum(axis=0, keepdims=True)
        return KERNELS[self.kernel].value(distance(lengthscales**-2.0 @ gaps))

    def correlations(self, a: np.ndarray, b: np.ndarray, lengthscales: np.ndarray) -> np.ndarray:
        """Return k(a, b) for each row of `lengthscales`."""
        gaps = self.squared_gaps(a, b)
        squared = lengthscales**-2.0 @ gaps.reshape(len(gaps), -1)
        return KERNELS[self.kernel].value(distance(squared)).reshape(-1, len(a), len(b))

    def correlation(self, a: np.ndarray, b: np.ndarray, lengthscale: np.ndarray) -> np.ndarray:
        """Return k(a, b)."""
        return self.correlations(a, b, lengthscale[None])[0]
