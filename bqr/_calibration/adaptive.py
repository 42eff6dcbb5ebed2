"""Scores that are fitted to the pilot's residuals, for its last sweeps."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._calibration.scores import DEGREES, Scores
from bqr._maths.linalg import chunks, solve_positive, thin
from bqr._maths.quantiles import SampleQuantiles

_STEP_LEVELS = np.array([0.03, 0.2, 0.5, 0.8, 0.97])
_MOST_ROWS = 20_000
_Z = np.linspace(-2.4, 2.4, 9)
_Z_LEVELS = ndtr(_Z)


class Skew(NamedTuple):
    """Each row's score for a change of skew k, which moves a residual e by k·h(e).

    h(e) = (e − median)·z + offset + slope·e, where z is the normal score of e. It stretches one
    side and shrinks the other; the last two terms take out what g and s already describe.
    """

    scores: np.ndarray
    information: float
    residuals: SampleQuantiles
    offset: float
    slope: float

    def effect(self, taus: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how a unit of k moves each quantile, and the logarithm of its sparsity."""
        z, values = np.clip(ndtri(taus), _Z[0], _Z[-1]), self.residuals(np.append(taus, 0.5))
        e, median = values[:-1], values[-1]
        return (e - median) * z + self.offset + self.slope * e, 2 * z + self.slope


class _Dictionary(NamedTuple):
    """Bounded functions of e: the two Student-t scores, and smooth steps at sample quantiles."""

    steps: np.ndarray
    widths: np.ndarray

    def values(self, e: np.ndarray) -> np.ndarray:
        x = e - self.steps[len(self.steps) // 2]
        psi = np.empty((2 + len(self.steps), len(e)))
        psi[0] = (DEGREES + 1) * x / (DEGREES + x * x)
        psi[1] = psi[0] * x
        np.tanh((e - self.steps[:, None]) / self.widths[:, None], out=psi[2:])
        return psi

    def slopes(self, psi: np.ndarray) -> np.ndarray:
        nu = DEGREES
        w = (nu + 1 - psi[1]) / nu
        slopes = np.empty_like(psi)
        slopes[0] = w - 2 / (nu + 1) * psi[0] ** 2
        slopes[1] = 2 * nu / (nu + 1) * w * psi[0]
        slopes[2:] = (1 - psi[2:] ** 2) / self.widths[:, None]
        return slopes


def adapted_scores(e: np.ndarray, leverage: float, counts: np.ndarray) -> tuple[Scores, Skew]:
    """Find the most informative scores in a small dictionary ψ, by score matching.

    With B = Cov ψ and A = E[ψ′(e)·(1, e, h(e))], they are B⁻¹A.
    Skewed, bounded or two-humped noise
    tells far more about g than a Student-t score reads from it. The steps are ridged, so a small
    sample stays near the Student-t scores.

    For such noise g is moved to g + e₀s, the point of the distribution whose estimate does not
    depend on that of s. So the curves can be updated, and their errors added, separately.
    """
    some, some_counts = thin(e, _MOST_ROWS), thin(counts, _MOST_ROWS)
    sample = SampleQuantiles(some, some_counts)
    share, steps = some_counts / sample.total, sample(_STEP_LEVELS)
    # Detail that is finer than the error in g would be fitted to that error.
    finest = max(2 * leverage**0.5, 0.05)
    dictionary = _Dictionary(steps, np.maximum(0.7 * np.gradient(steps), finest))

    psi = dictionary.values(some)
    skew = (some - steps[len(steps) // 2]) * np.interp(some, sample(_Z_LEVELS), _Z)
    a = dictionary.slopes(psi) @ (share * np.stack([np.ones(len(some)), some, skew])).T
    mean = psi @ share
    psi -= mean[:, None]
    b = (psi * share) @ psi.T
    ridge = 3 / sample.total + 10 * leverage**2
    pulled = a.copy()
    pulled[1, 1] *= 1 + ridge / b[1, 1]
    b += np.diag([1e-9] + [ridge] * (len(b) - 1))
    coefficients = solve_positive(b, pulled).T

    # Gram–Schmidt on the three changes, so that each score is blind to the changes before it.
    response, changes = coefficients @ a, np.eye(3)
    changes[0, 1] = -response[0, 1] / response[0, 0]
    changes[:2, 2] = -np.linalg.solve(response[:2, :2], response[:2, 2])
    coefficients = np.linalg.solve(response @ changes, coefficients)
    information = 1 / ((coefficients @ b) * coefficients).sum(axis=1)

    if len(some) == len(e):
        scores = coefficients @ psi
    else:
        scores = np.empty((3, len(e)))
        for rows in chunks(len(e), 4 * len(b)):
            scores[:, rows] = coefficients @ (dictionary.values(e[rows]) - mean[:, None])
    scores[0] -= changes[0, 1]
    return (
        Scores(scores[0], scores[1], information[0], information[1]),
        Skew(scores[2], information[2], sample, *changes[:2, 2]),
    )
