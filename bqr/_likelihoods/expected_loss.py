"""The mean of the asymmetric Laplace's log likelihood, under a Gaussian curve and q(σ).

With the residual r, the sd e of the curve, and z = r/e, the mean pinball loss is
⟨ρ⟩ = r(τ − Φ(−z)) + eφ(z). A row many sds from the curve has φ = 0, and Φ = 0 or 1. So on a long
table, only the rows near the curve need their sd, and only they add to the curvature.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._likelihoods.quantile_rows import QuantileRows
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import thin
from bqr._maths.precision import Precision

LEAST_VARIANCE = 1e-14
"""Added to the curve's variance, so that a curve through noiseless data keeps finite updates."""
FAR_SDS = 4.5
_FEW_ROWS = 1500
"""Up to this many rows, finding those near the curve costs more than it saves."""
_PROBES = 100


class Totals(NamedTuple):
    """Sums over the exact rows: Σk⟨ρ⟩, the count, and `QuantileRows.constant`.

    The others are the count of the `censored` rows, and their sums as in `CensoredTerms`.
    """

    loss: float
    exact: float
    constant: float
    censored: float = 0.0
    log_probability: float = 0.0
    rate_score: float = 0.0
    rate_information: float = 0.0


class RowTerms(NamedTuple):
    """The slope of each row's mean log likelihood in its curve, and the near rows' curvature.

    Both are divided by ⟨1/σ⟩, which leaves those of an exact row free of σ.
    """

    totals: Totals
    gradient: np.ndarray
    curvature: np.ndarray


class Sums(NamedTuple):
    """`RowTerms`, carried to the weights."""

    totals: Totals
    gradient: np.ndarray
    precision: Precision


class Reach:
    """Says how many times its `QuantileRows.sd` a row may be from a curve, and still be near."""

    def __init__(self, sample: QuantileRows) -> None:
        self._probes = None
        if len(sample.y) > _FEW_ROWS:
            widest = np.argpartition(sample.sd, -_PROBES)[-_PROBES:]
            probes = np.concatenate([widest, thin(np.arange(len(sample.y)), _PROBES)])
            self._probes, self._sd = sample.features.take(probes), sample.sd[probes]

    def __call__(self, q: Gaussian) -> float:
        """Take the largest ratio of the two sds on some probe rows."""
        if self._probes is None:
            return np.inf
        return FAR_SDS * float((np.sqrt(self._probes.variance(q)) / self._sd).max())


def near_rows(residuals: np.ndarray, reach: np.ndarray) -> np.ndarray | slice:
    """Select the rows within reach, or all if that is most of them."""
    (near,) = (np.abs(residuals) <= reach).nonzero()
    return slice(None) if 2 * len(near) > len(residuals) else near


def expected_sums(rows: QuantileRows, q: Gaussian, beta: float, reach: float) -> Sums:
    """Sum over some rows, for β = ⟨1/σ⟩."""
    curve = rows.curve(q.mean)
    near = slice(None) if reach == np.inf else near_rows(rows.residuals(curve), reach * rows.sd)
    features = rows.features.take(near)
    terms = row_terms(rows, curve, near, np.sqrt(features.variance(q) + LEAST_VARIANCE), beta)
    return Sums(terms.totals, rows.features.collect(terms.gradient), features.gram(terms.curvature))


def row_terms(
    rows: QuantileRows, curve: np.ndarray, near: np.ndarray | slice, sd: np.ndarray, beta: float
) -> RowTerms:
    """Average over a normal curve, which has an `sd` at the `near` rows and none elsewhere.

    An exact row with the rate k has the slope k(τ − Φ(−z)), and the curvature kφ(z)/e.
    """
    r, k = rows.y - curve, rows.exact_rates
    z = r[near] / sd
    if isinstance(near, slice):
        below = ndtr(-z)
    else:
        below = (r < 0).astype(float)
        below[near] = ndtr(-z)
    gradient = k * (rows.tau - below)
    density = k[near] * np.exp(np.maximum(-0.5 * z * z, -100)) * (2 * np.pi) ** -0.5
    totals = Totals(r @ gradient + sd @ density, rows.exact_counts.sum(), rows.constant)
    curvature = density / sd
    if censored := rows.censored:
        sds, curvatures = np.zeros((2, len(r)))
        sds[near], curvatures[near] = sd, curvature
        terms = censored.expected(curve[censored.rows], sds[censored.rows], beta)
        gradient[censored.rows] = terms.gradient / beta
        curvatures[censored.rows] = terms.curvature / beta
        totals, curvature = Totals(*totals[:3], censored.counts.sum(), *terms[2:]), curvatures[near]
    return RowTerms(totals, gradient, curvature)


def first_sigma(
    rows: QuantileRows, prior: InverseGamma | Known, q: Gaussian
) -> InverseGamma | Known:
    """Return a q(σ) to start from, which takes every row's y as exact."""
    if isinstance(prior, Known):
        return prior
    r = rows.y - rows.curve(q.mean)
    s = r**2 + rows.features.variance(q) + LEAST_VARIANCE
    loss = rows.rates @ (0.5 * np.sqrt(s) - (0.5 - rows.tau) * r)
    return InverseGamma(prior.shape + rows.counts.sum(), prior.scale + loss)
