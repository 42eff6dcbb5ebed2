"""Finding a wave or a peak in the rows' scores, along the input of a one-input GP.

Detail that is finer than a curve's basis, or than its fitted lengthscale, looks like noise to the
fit. It still shows in the scores of neighbouring rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct

from bqr._maths.linalg import thin
from bqr._terms.kernels import Focus

_MOST_BINS, _FEWEST_BINS = 8192, 24
_MOST_SCORE = 3.0
_WAVE_SDS, _PEAK_SDS = 3.5, 0.9
"""How many sds above chance the statistics for a wave and for a peak must be."""
_CLEAR_SDS = 1.5
_LEAST_WAVE, _LEAST_PEAK = 0.001, 0.8
"""The least variance of a wave, and height of a peak, that matter, for scores with an sd of 1."""


class Pattern(NamedTuple):
    """The number of half cycles of a wave, or 0; and the place of a peak, or None.

    `excess` is the number of sds by which the stronger passes its limit.
    """

    half_cycles: int
    peak: Focus | None
    excess: float

    @property
    def is_clear(self) -> bool:
        """Whether the pattern is well past its limit, and so unlikely to be chance."""
        return self.excess > _CLEAR_SDS


def find_pattern(
    x: np.ndarray, distinct: np.ndarray, counts: np.ndarray, scores: np.ndarray
) -> Pattern | None:
    """Test the means of standard normal scores in narrow bins of x."""
    edges = thin(distinct, _MOST_BINS)
    if len(edges) < _FEWEST_BINS:
        return None
    bins = np.searchsorted(edges[1:], x, "right")
    scores = np.clip(scores, -_MOST_SCORE, _MOST_SCORE)
    # Groups of a few rows shrink the residuals, and so shift all the scores of the spread.
    scores -= counts @ scores / counts.sum()
    means = np.bincount(bins, counts * scores) / np.bincount(bins, counts)
    wave_excess, half_cycles = _wave(means)
    peak_excess, peak = _peak(means, edges, len(distinct))
    if wave_excess <= 0 and peak_excess <= 0:
        return None
    return Pattern(half_cycles if wave_excess > 0 else 0, peak, max(wave_excess, peak_excess))


def _wave(means: np.ndarray) -> tuple[float, int]:
    """Return the sds by which a wave passes its limit, and its half cycles (Fan 1996).

    In noise, the mean power of the first m cosines over that of the rest has an F distribution,
    whose cube root is nearly normal. The m with the largest excess takes in the wave.
    """
    power, count = dct(means, norm="ortho")[1:] ** 2, np.arange(1, len(means) // 2)
    slow = np.cumsum(power)[: len(count)]
    noise = (power.sum() - slow) / (len(power) - count) + 1e-300
    ratios = slow / count / noise
    z = (np.cbrt(ratios) - 1) / np.sqrt(2 / 9 * (1 / count + 1 / (len(power) - count)))
    z[slow - count * noise < _LEAST_WAVE * len(means)] = 0
    half_cycles = count[((slow - count * noise.min()) / count**0.5).argmax()]
    return float(z.max()) - _WAVE_SDS, int(half_cycles)


def _peak(means: np.ndarray, edges: np.ndarray, inputs: int) -> tuple[float, Focus | None]:
    """Return the sds by which the highest run of four bins passes its limit, and its place.

    Bins are merged in pairs again and again, so that runs of every length are tried.
    """
    # The largest of m normals is about √(2 log m).
    limit = _PEAK_SDS + np.sqrt(2 * np.log(max(len(means), 200)))
    highest, peak, width = limit, None, 1
    while len(means) >= _FEWEST_BINS:
        heights = np.abs(means[3:] + means[2:-1] + means[1:-2] + means[:-3]) / 4
        first = int(heights.argmax())
        z = heights[first] * (4 * width * inputs / len(edges)) ** 0.5
        if z > highest and heights[first] > _LEAST_PEAK:
            low, high = edges[first * width], edges[(first + 4) * width - 1]
            highest, peak = z, Focus(float(low + high) / 2, min(float(high - low) / 2, 1.0))
        means, width = (means[1::2] + means[:-1:2]) / 2, 2 * width
    return highest - limit, peak
