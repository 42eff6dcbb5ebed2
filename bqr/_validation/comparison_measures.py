"""How far one posterior is from a reference, with the Monte Carlo error of each figure."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bqr._arviz import pareto_k
from bqr._engines import guided
from bqr._engines.problem import Estimate, Problem
from bqr._maths.distributions import InverseGamma
from bqr._maths.gaussian import Gaussian

_BATCHES = 20
_GRID = (np.arange(40) + 0.5) / 40
_RATIO_DRAWS = 4000
_MEAN, _SD, _LOWER, _UPPER = range(4)
_QUANTILES = slice(4, None)
"""The positions of the summaries in `Marginals`."""


class Marginals(NamedTuple):
    """Summaries of some quantities, with axes (summary, quantity).

    The summaries are the mean, the sd, the ends of the interval, and a grid of quantiles.
    `errors` has a further first axis, of replicates that vary as the Monte Carlo error does.
    """

    values: np.ndarray
    errors: np.ndarray

    @classmethod
    def of_normal(cls, mean: np.ndarray, sd: np.ndarray, probability: float) -> "Marginals":
        """Summarise normals, with no error."""
        quantiles = mean + sd * special.ndtri(_levels(probability))[:, None]
        return cls._exact(np.vstack([mean, sd, quantiles]))

    @classmethod
    def of_inverse_gamma(cls, q: InverseGamma, probability: float) -> "Marginals":
        """Summarise an inverse gamma, with no error."""
        mean = q.scale / (q.shape - 1)
        quantiles = q.scale / special.gammainccinv(q.shape, _levels(probability))
        return cls._exact(np.array([mean, mean / np.sqrt(q.shape - 2), *quantiles])[:, None])

    @classmethod
    def of_draws(cls, draws: np.ndarray, probability: float) -> "Marginals":
        """Summarise draws with axes (chain, draw, quantity).

        The errors are by batch means: B runs of consecutive draws, which keep the autocorrelation,
        scatter √(B − 1) times as widely as the whole does.
        """
        flat, levels = draws.reshape(-1, draws.shape[2]), _levels(probability)

        def summarise(part: np.ndarray) -> np.ndarray:
            return np.vstack(
                [part.mean(axis=0), part.std(axis=0), np.quantile(part, levels, axis=0)]
            )

        whole = summarise(flat)
        if len(flat) < 2 * _BATCHES:
            return cls(whole, np.full((_BATCHES, *whole.shape), np.nan))
        batches = np.array([summarise(part) for part in np.array_split(flat, _BATCHES)])
        return cls(whole, (batches - batches.mean(axis=0)) / np.sqrt(_BATCHES - 1))

    @classmethod
    def _exact(cls, values: np.ndarray) -> "Marginals":
        return cls(values, np.zeros((_BATCHES, *values.shape)))


def measures(fit: Marginals, reference: Marginals) -> dict[str, float]:
    """Compare a fit with the reference, over all the quantities that vary under the reference."""
    varies = reference.values[_SD] > 0
    a, b = fit.values[:, varies], reference.values[:, varies]
    # Reversed, so that two fits made from one seed do not cancel each other's errors.
    a_errors, b_errors = fit.errors[..., varies], reference.errors[::-1, :, varies]
    gap, noise = (a - b) / b[_SD], (a_errors - b_errors) / b[_SD]
    perturbed = a + a_errors, b + b_errors
    return {
        "shift": np.sqrt(np.mean(gap[_MEAN] ** 2)),
        "shift_mcse": np.sqrt(np.mean(noise[:, _MEAN] ** 2)),
        "sd_ratio": _sd_ratio(a, b),
        "sd_ratio_mcse": np.std(list(map(_sd_ratio, *perturbed))),
        "overlap": _overlap(a, b),
        "overlap_mcse": np.std(list(map(_overlap, *perturbed))),
        # The Wasserstein-1 distance is ∫|F⁻¹ − G⁻¹|.
        "distance": np.abs(gap[_QUANTILES]).mean(),
        "distance_mcse": np.abs(noise[:, _QUANTILES]).mean(),
    }


def k_hat(problem: Problem | None, estimate: Estimate, rng: np.random.Generator) -> float:
    """Return the PSIS k̂ of an approximation, with w integrated out, or NaN if it has none.

    VB holds θ fixed, and its q(u) is the prior times a Gaussian factor, the `sites`. So the prior
    cancels in log p − log q, which leaves the likelihood, that factor, and the two densities of σ.
    """
    if "log_ratio" in estimate.stats:
        ratios = estimate.stats["log_ratio"]
        return pareto_k(ratios) if ratios.size >= 100 else np.nan
    if problem is None or estimate.sites is None:
        return np.nan
    assert isinstance(estimate.weights, Gaussian) and not isinstance(estimate.sigma, np.ndarray)
    weights = estimate.weights.draw(rng, (_RATIO_DRAWS,))
    sigma = estimate.sigma.draw(rng, (_RATIO_DRAWS,))
    ratios = guided.log_likelihood(problem, weights, sigma)
    ratios -= guided.log_sites(estimate.sites, weights)
    if isinstance(problem.sigma, InverseGamma) and isinstance(estimate.sigma, InverseGamma):
        prior, q = map(guided.log_sigma_density, (problem.sigma, estimate.sigma))
        ratios += prior.kernel(np.log(sigma)) - q.kernel(np.log(sigma))
    return pareto_k(ratios)


def _levels(probability: float) -> np.ndarray:
    return np.array([0.5 - probability / 2, 0.5 + probability / 2, *_GRID])


def _sd_ratio(a: np.ndarray, b: np.ndarray) -> float:
    return np.median(a[_SD] / b[_SD])


def _overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean length that two intervals share ÷ the length that they span."""
    shared = np.minimum(a[_UPPER], b[_UPPER]) - np.maximum(a[_LOWER], b[_LOWER])
    spanned = np.maximum(a[_UPPER], b[_UPPER]) - np.minimum(a[_LOWER], b[_LOWER])
    return np.mean(np.maximum(shared, 0) / spanned)
