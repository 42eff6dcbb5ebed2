"""The density of standardised residuals at a quantile."""

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._maths.quantiles import SampleQuantiles

_OFFSETS = np.linspace(-1, 1, 11)
_LEAST_SLOPE = 0.02
"""Ties make the density infinite. This caps it at 50 times that of unit normal noise."""


def sparsity(residuals: SampleQuantiles, taus: np.ndarray) -> np.ndarray:
    """Estimate 1/p = dQ/dτ = (dQ/dz)/φ(z), where z = Φ⁻¹(τ) and Q is the quantile function.

    Q is nearly straight in z, so dQ/dz is the slope of a line over a window about z. The window is
    Hall and Sheather's, n^(−1/3)·1.96^(2/3)·(1.5φ²/(2z² + 1))^(1/3) in τ, widened because a line
    uses its ends less than a difference does. It never reaches the most extreme residuals.
    """
    n, z = residuals.total, ndtri(taus)
    density = np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)
    window = (1.96**2 * 1.5 * density**2 / (2 * z**2 + 1) / n) ** (1 / 3)
    edge = ndtri(1 - min(1.5 / n, 0.3))
    reach = np.minimum(1.3 * window / density, edge)
    middle = np.clip(z, reach - edge, edge - reach)
    values = residuals(ndtr(middle[:, None] + reach[:, None] * _OFFSETS))
    slope = values @ _OFFSETS / (_OFFSETS @ _OFFSETS) / reach
    return np.maximum(slope, _LEAST_SLOPE) / density
