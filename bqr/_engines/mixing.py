"""How well Markov chains have mixed: rank-normalised split R-hat, and bulk ESS.

Both follow Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). They are written here, for many
quantities at once, so that a sampler can watch them as it runs without importing ArviZ. Draws have
the axes (chain, draw, quantity).
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri
from scipy.stats import rankdata

from bqr._engines.problem import Problem
from bqr._maths.distributions import Known

MOST_R_HAT = 1.01
LEAST_ESS = 400
_WATCHED_ROWS = 200


def r_hat(draws: np.ndarray) -> np.ndarray:
    """Return the larger of √(total ÷ within-chain variance) for the ranks and the folded ranks."""
    halves = _split(draws)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    variances = (_variances(_normal_scores(values)) for values in (halves, folded))
    return np.max([np.sqrt(total / within) for within, total in variances], axis=0)


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """Return N/(2Σ(ρ₂ₜ + ρ₂ₜ₊₁) − 1), with the pairs made positive and falling (Geyer's rule)."""
    scores = _normal_scores(_split(draws))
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
    rows = np.unique(np.linspace(0, len(problem.y) - 1, _WATCHED_ROWS).astype(int))
    curve = problem.features.take(rows).dot(weights.reshape(-1, weights.shape[2]).T)
    # With no intercept the curve is 0 at some rows, where there is nothing to mix.
    watched = [curve[curve.any(axis=1)].T.reshape(*weights.shape[:2], -1)]
    if theta.ndim > 1:
        watched.append(theta[..., problem.prior.free])
    if not isinstance(sigma, Known):
        watched.append(sigma[..., None])
    draws = np.concatenate(watched, axis=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        worst, least = r_hat(draws).max(), bulk_ess(draws).min()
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
    ranks = rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
    return ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-chain variance W, and the total, (n − 1)/n·W + Var(chain means)."""
    n, within = draws.shape[1], draws.var(axis=1, ddof=1).mean(axis=0)
    return within, (n - 1) / n * within + draws.mean(axis=1).var(axis=0, ddof=1)
