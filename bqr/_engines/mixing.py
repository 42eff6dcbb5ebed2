"""How well Markov chains have mixed: rank-normalised split R-hat, and bulk ESS.

Both follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). They are written here, for many
quantities at once, so that a sampler can watch them as it runs without importing ArviZ. Draws have
the axes (chain, draw, quantity).
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri

from bqr._engines.problem import Problem
from bqr._maths.distributions import Known

MOST_R_HAT = 1.01
LEAST_ESS = 400
_WATCHED_ROWS = 200


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both. R-hat is the larger √(total ÷ within variance), of ranks and of folded ranks."""
    halves = _split(draws)
    scores, folded = map(_normal_scores, (halves, np.abs(halves - np.median(halves, axis=(0, 1)))))
    ratios = [total / within for within, total in map(_variances, (scores, folded))]
    return np.sqrt(np.max(ratios, axis=0)), _ess(scores)


def _ess(scores: np.ndarray) -> np.ndarray:
    """Return N/(2Σ(ρ₂ₜ + ρ₂ₜ₊₁) − 1), with the pairs made positive and falling (Geyer's rule)."""
    chains, n = scores.shape[:2]
    within, total = _variances(scores)
    spectrum = fft.rfft(scores - scores.mean(axis=1, keepdims=True), 2 * n, axis=1)
    covariance = fft.irfft((np.abs(spectrum) ** 2).mean(axis=0), axis=0)[: n - n % 2] / n
    rho = 1 - (within - covariance) / total
    rho[0] = 1
    pairs = np.minimum.accumulate(np.maximum(rho[::2] + rho[1::2], 0), axis=0)
    return chains * n / np.maximum(2 * pairs.sum(axis=0) - 1, 1 / np.log10(chains * n))


def assess(
    problem: Problem, weights: np.ndarray, theta: np.ndarray, sigma: np.ndarray | Known
) -> dict[str, float]:
    """Return the worst R-hat and ESS over the curve at evenly spaced rows, the free θ and σ."""
    rows = np.unique(np.linspace(0, len(problem.rows.y) - 1, _WATCHED_ROWS).astype(int))
    curve = problem.rows.features.take(rows).dot(weights.reshape(-1, weights.shape[2]).T)
    # With no intercept the curve is 0 at some rows, where there is nothing to mix.
    watched = [curve[curve.any(axis=1)].T.reshape(*weights.shape[:2], -1)]
    if theta.ndim > 1:
        watched.append(theta[..., problem.prior.free])
    if not isinstance(sigma, Known):
        watched.append(sigma[..., None])
    draws = np.concatenate(watched, axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = r_hat_and_ess(draws)
    worst, least = r_hat.max(), ess.min()
    # Chains that never moved give 0/0.
    return {
        "r_hat": float(np.inf if np.isnan(worst) else worst),
        "ess_bulk": float(np.nan_to_num(least)),
    }


def has_mixed(figures: dict[str, float]) -> bool:
    """Say whether the figures from `assess` pass."""
    return figures["r_hat"] <= MOST_R_HAT and figures["ess_bulk"] >= LEAST_ESS


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Return Φ⁻¹ of the ranks. SciPy's `rankdata` is slow to import, and its stable sort to run."""
    values = np.ascontiguousarray(draws.reshape(-1, draws.shape[2]).T)
    n, scores = values.shape[1], np.empty_like(values)
    table = ndtri((np.arange(2 * n - 1) / 2 + 5 / 8) / (n + 1 / 4))
    for row, found in zip(values, scores, strict=True):
        order = row.argsort()
        # Tied values share the mean of their ranks.
        edges = np.flatnonzero(np.diff(row[order], prepend=np.nan, append=np.nan))
        found[order] = table[edges[:-1] + edges[1:] - 1].repeat(np.diff(edges))
    return scores.T.reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-chain variance W, and the total, (n − 1)/n·W + Var(chain means)."""
    n, within = draws.shape[1], draws.var(axis=1, ddof=1).mean(axis=0)
    return within, (n - 1) / n * within + draws.mean(axis=1).var(axis=0, ddof=1)
