"""The quantiles and the density of the pilot's standardised residuals."""

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._maths.quantiles import SampleQuantiles


def sparsity(sample: SampleQuantiles, taus: np.ndarray) -> np.ndarray:
    """Estimate 1/p, the inverse density at each quantile."""
    n, z = sample.total, ndtri(taus)
    density = np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)
    reach = n ** (-1 / 3) * 1.96 ** (2 / 3) * (1.5 * density**2 / (2 * z**2 + 1)) ** (1 / 3) / density
    edge = ndtri(1 - min(1.5 / n, 0.3))
    reach = np.minimum(1.3 * reach, edge)
    middle = np.clip(z, reach - edge, edge - reach)
    offsets = np.linspace(-1, 1, 11)
    values = sample(ndtr(middle[:, None] + reach[:, None] * offsets))
    slope = values @ offsets / (offsets @ offsets) / reach
    return np.maximum(slope, 0.02) / density
