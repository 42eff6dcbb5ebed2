"""How the pilot reads its residuals: first as Student-t noise, then with scores fitted to them.

A score turns a standardised residual e = (y − g)/s into a Newton step for g, in units of s, or
for log s. Its information is the inverse variance of that step. Both are measured from the
residuals, so the pilot's uncertainty is right whatever the noise (the sandwich rule).
"""

from typing import NamedTuple

import numpy as np

from bqr._maths.linalg import chunks, solve_positive, thin
from bqr._maths.quantiles import SampleQuantiles

T: dict = {}
_DEGREES = 6.0
_STEP_LEVELS = np.array([0.03, 0.2, 0.5, 0.8, 0.97])
_MOST_ROWS = 20_000


class Scores(NamedTuple):
    """Each row's step for g and for log s, and the information in one row about each."""

    location: np.ndarray
    log_scale: np.ndarray
    location_information: float
    scale_information: float


def student_scores(e: np.ndarray, blur: np.ndarray, share: np.ndarray) -> Scores:
    """Score residuals as Student-t: w·e for g and w·e² − 1 for log s, with w = (ν+1)/(ν+e²).

    `blur` is Var g/s². It is added to e², so that a close fit is not mistaken for low noise.
    `share` holds the frequency weights, scaled to add up to 1.
    """
    nu, squared = _DEGREES, e * e + blur
    w = (nu + 1) / (nu + squared)
    excess = w * squared - 1
    power = share @ (w * w * squared)
    location_slope = max(share @ w - 2 / (nu + 1) * power, 0.6)
    scale_slope = max(2 * nu / (nu + 1) * power, 0.7)
    # Far from the solution the measured moments mean little, so they are held to a sane range.
    return Scores(
        w * e / location_slope,
        excess / scale_slope,
        min(location_slope**2 / power, 1.5),
        min(max(scale_slope**2 / (share @ excess**2 + 1e-12), 0.5), 3.0),
    )


class _Dictionary(NamedTuple):
    """Bounded functions of e: the two Student-t scores, and smooth steps at sample quantiles."""

    steps: np.ndarray
    widths: np.ndarray

    def values(self, e: np.ndarray) -> np.ndarray:
        x = e - self.steps[len(self.steps) // 2]
        psi = np.empty((2 + len(self.steps), len(e)))
        psi[0] = (_DEGREES + 1) * x / (_DEGREES + x * x)
        psi[1] = psi[0] * x
        np.tanh((e - self.steps[:, None]) / self.widths[:, None], out=psi[2:])
        return psi

    def slopes(self, psi: np.ndarray) -> np.ndarray:
        nu = _DEGREES
        w = (nu + 1 - psi[1]) / nu
        slopes = np.empty_like(psi)
        slopes[0] = w - 2 / (nu + 1) * psi[0] ** 2
        slopes[1] = 2 * nu / (nu + 1) * w * psi[0]
        slopes[2:] = (1 - psi[2:] ** 2) / self.widths[:, None]
        return slopes


def adapted_scores(e: np.ndarray, leverage: float, counts: np.ndarray) -> Scores:
    """Find the most informative scores in a small dictionary ψ, by score matching.

    With B = Cov ψ and A = E[ψ′(e)·(1, e)], they are B⁻¹A. Skewed, bounded or two-humped noise
    tells far more about g than a Student-t score reads from it. The steps are ridged, so a small
    sample stays near the Student-t scores.

    For such noise g is moved to g + e₀s, the point of the distribution whose estimate does not
    depend on that of s. So the two curves can be updated, and their errors added, separately.
    """
    some, some_counts = thin(e, _MOST_ROWS), thin(counts, _MOST_ROWS)
    sample = SampleQuantiles(some, some_counts)
    share, steps = some_counts / sample.total, sample(_STEP_LEVELS)
    # Detail that is finer than the error in g would be fitted to that error.
    finest = max(T.get("mw", 2) * leverage**0.5, 0.05)
    dictionary = _Dictionary(steps, np.maximum(T.get("wd", 0.7) * np.gradient(steps), finest))

    psi = dictionary.values(some)
    a = dictionary.slopes(psi) @ np.stack([share, share * some], axis=1)
    mean = psi @ share
    psi -= mean[:, None]
    b = (psi * share) @ psi.T
    ridge = (
        T.get("ridge", 3) / sample.total
        + T.get("rh", 0) * leverage
        + T.get("rh2", 10) * leverage**2
    )
    pulled = a.copy()
    pulled[1, 1] *= 1 + ridge / b[1, 1]
    b += np.diag([1e-9] + [ridge] * (len(b) - 1))
    coefficients = solve_positive(b, pulled)

    response = coefficients.T @ a
    e0 = response[0, 1] / response[0, 0]
    response[:, 1] -= e0 * response[:, 0]
    coefficients = np.linalg.solve(response, coefficients.T)
    location_variance, scale_variance = ((coefficients @ b) * coefficients).sum(axis=1)

    if len(some) == len(e):
        location, log_scale = coefficients @ psi
    else:
        location, log_scale = both = np.empty((2, len(e)))
        for rows in chunks(len(e), 4 * len(b)):
            both[:, rows] = coefficients @ (dictionary.values(e[rows]) - mean[:, None])
    location += e0
    return Scores(location, log_scale, 1 / location_variance, 1 / scale_variance)
