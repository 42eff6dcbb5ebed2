"""A break in a series since the fit, which only the given rows can show.

A break moves the level by N(0, σ²), where σ is the noise's spread, and moves log s by
N(0, `LOG_SCALE_SD`²). Its prior odds go as the number of given rows.
"""

import numpy as np
from scipy.special import expit

from bqr._posterior.correlation import normal_sites
from bqr._posterior.gaussian_update import moved_scores
from bqr._posterior.quantile_table import QuantileTable

LOG_SCALE_SD = 0.35
_BREAKS_A_ROW = 1e-3


def break_size(
    table: QuantileTable,
    ends: np.ndarray,
    location: np.ndarray,
    correlation: np.ndarray,
    time: np.ndarray,
    same: np.ndarray,
) -> np.ndarray:
    """Return the factor by which a break's two sds are multiplied in each row.

    It is the root of the posterior probability of a break, and fades over as long a time as the
    given rows span. `same` pairs the rows of one series. The rest is as in `gaussian_update.solve`.
    """
    old = slice(len(location) - ends.shape[1], None)
    given, same = table.take(np.arange(len(location))[old]), same[:, old]
    scores, extra = normal_sites(moved_scores(given, ends, *np.zeros((2, 1))))
    covariance = location[old, old] / np.outer(given.spread, given.spread)
    covariance += correlation[old, old] + np.diag(extra)
    ones = np.ones(len(scores))
    by_level, solved = np.linalg.solve(covariance, np.column_stack([ones, scores])).T

    # The log Bayes factor is exact for the level.
    slope, information = same @ (by_level * scores), np.maximum(same @ by_level, 0)
    explained, count = slope**2 / (1 + information), same.sum(axis=1)
    for_level = (explained - np.log1p(information)) / 2
    # For the scale it is Laplace's, from the mean square that the level leaves.
    ratio = np.maximum((same @ (solved * scores) - explained + 1) / (count + 1), 1e-6)
    of_scale = 2 * count * LOG_SCALE_SD**2
    gain = count * (ratio - 1 - np.log(ratio)) * of_scale / (1 + of_scale)
    for_scale = (gain - np.log1p(of_scale)) / 2
    chance = expit(np.log(_BREAKS_A_ROW * count) + for_level + for_scale)

    gaps = np.where(same, time[:, None] - time[old], np.nan)
    span = np.nanmax(gaps, axis=1) - np.nanmin(gaps, axis=1)
    return np.sqrt(chance) * np.exp(-np.nanmin(np.abs(gaps), axis=1) / (span + 1e-100))
