"""How the pilot reads its residuals at first: as Student-t noise.

A score turns a standardised residual e = (y − g)/s into a Newton step for g, in units of s, or
for log s. Its information is the inverse variance of that step. Both are measured from the
residuals, so the pilot's uncertainty is right whatever the noise (the sandwich rule).
"""

from typing import NamedTuple

import numpy as np

DEGREES = 6.0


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
    nu, squared = DEGREES, e * e + blur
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
