"""The mean and sd of a count's quantile, which is a step function T of a normal latent value u."""

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._data.domain import Domain
from bqr._maths.linalg import chunks

_POINTS = 64
_SCORES = ndtri((np.arange(_POINTS) + 0.5) / _POINTS)
_FEW_STEPS = 16


def stepped_moments(domain: Domain, centre: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Stack the mean and the sd of T(u), over 64 equally likely values of u ~ N(centre, sd²)."""
    shape, centre, sd = centre.shape, centre.ravel(), sd.ravel()
    moments = np.empty((2, len(centre)))
    for part in chunks(len(centre), 16):
        moments[:, part] = _moments(domain, centre[part], sd[part])
    return moments.reshape(2, *shape)


def _moments(domain: Domain, centre: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the steps K that T takes above its lowest value.

    Most values span few steps. It is then quicker to find the share of the points past each step:
    E K = Σ P(K ≥ k), and E K² = Σ (2k − 1) P(K ≥ k).
    """
    lowest, highest = (domain.from_latent(centre + score * sd) for score in _SCORES[[0, -1]])
    steps, (mean, square) = (highest - lowest) / domain.step, np.zeros((2, len(centre)))
    if (many := np.flatnonzero(steps > _FEW_STEPS)).size:
        values = domain.from_latent(centre[many] + _SCORES[:, None] * sd[many])
        counts = (values - lowest[many]) / domain.step
        mean[many], square[many], steps[many] = counts.mean(axis=0), (counts**2).mean(axis=0), 0
    active, k = np.flatnonzero(steps >= 1), 1
    while active.size:
        z = (centre[active] - domain.link(lowest[active] + k * domain.step)) / sd[active]
        share = np.round(_POINTS * ndtr(z)) / _POINTS
        mean[active] += share
        square[active] += (2 * k - 1) * share
        active, k = active[steps[active] > k], k + 1
    return lowest + domain.step * mean, domain.step * np.sqrt(np.maximum(square - mean**2, 0))
