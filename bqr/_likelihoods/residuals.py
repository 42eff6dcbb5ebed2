"""Quantile residuals: where each row lies in its fitted distribution (Dunn and Smyth 1996)."""

import numpy as np
from scipy.special import expit, ndtri

from bqr._likelihoods.noise import CENTRES, Noise
from bqr._likelihoods.scores import prior_information, scores_at

_POINTS = 8
_MOST_LEVERAGE = 0.8
_NEAREST_END = 1e-12


def levels(noise: Noise, ends: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return F(y), with shape (points, rows). An interval is read at evenly spaced levels."""
    g, log_s, k = curves
    is_exact = (ends[0] == ends[1]).all()
    found = expit(noise.logits((ends[: 2 - is_exact] - g) * np.exp(-log_s), k))
    if not is_exact:
        found = found[0] + (np.arange(_POINTS)[:, None] + 0.5) / _POINTS * (found[1] - found[0])
    return np.minimum(np.maximum(found, _NEAREST_END), 1 - _NEAREST_END)


def without_leverage(ends: np.ndarray, g: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Inflate residuals by 1/√(1 − h), where the leverage h comes from g's `sd` in units of s."""
    leverage = np.minimum(prior_information()[0][0] * sd**2, _MOST_LEVERAGE)
    return g + (ends - g) / np.sqrt(1 - leverage)


def row_scores(noise: Noise, ends: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return each row's scores for g (times s), log s, k and γ, with shape (rows, scores)."""
    found, is_exact = np.empty((ends.shape[1], 3 + len(CENTRES))), ends[0] == ends[1]
    for count, rows in ((1, is_exact), (2, ~is_exact)):
        if rows.any():
            scores = scores_at(noise, ends[:count, rows], curves[:, None, rows])
            found[rows] = np.hstack([scores.by_curves[:, 0].T, scores.by_gamma(1)])
    return found


def normal_scores(found: np.ndarray) -> np.ndarray:
    """Turn levels into standard normals that are high where y is high."""
    return ndtri(found)


def quantile_residuals(noise: Noise, ends: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return each row's normal score, averaged over its interval."""
    return normal_scores(levels(noise, ends, curves)).mean(axis=0)


def spread_scores(found: np.ndarray) -> np.ndarray:
    """Turn levels into standard normals that are high where y is far from its median."""
    return ndtri(np.maximum(np.abs(2 * found - 1), _NEAREST_END))
