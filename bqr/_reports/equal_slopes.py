"""The test that a coefficient is the same at every level."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc

from bqr._errors import warn
from bqr._maths.gaussian import Gaussian
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights
from bqr._terms.effects import coefficient_map

_MOST_COMPARED = 3000


def equal_slopes(posterior: Posterior, means: np.ndarray) -> pd.DataFrame:
    """Test, by Wald's statistic dᵀV⁻¹d, that the differences d between levels are zero."""
    (_, *names), to_raw = coefficient_map(posterior.design, means)
    count = len(posterior.taus)
    if count < 2 or not names:
        raise ValueError(
            "equal_slopes needs at least two quantiles, and a linear or categorical term. For a "
            "gp(), compare the levels in fit.derivative, or see fit.spread."
        )
    if count * len(names) > _MOST_COMPARED:
        raise ValueError(
            f"equal_slopes would compare {count * len(names):,} coefficients, and the limit is "
            f"{_MOST_COMPARED:,}. Fit fewer quantiles."
        )
    if not posterior.calibrated:
        warn(
            "The paper's model does not have calibrated bands, so these p-values are not to be "
            "trusted. Fit with calibrate=True."
        )
    gaps = np.diff((to_raw[1:] @ posterior.weights.means.T).T, axis=0)
    covariance = _covariance(posterior, to_raw[1:])
    covariance = np.diff(np.diff(covariance, axis=0), axis=2)
    tests = [_wald(gaps[:, j], covariance[:, j, :, j]) for j in range(len(names))]
    tests.append(_wald(gaps.ravel(), covariance.reshape(gaps.size, gaps.size)))
    index = pd.Index([*names, "all"], name="term")
    return pd.DataFrame(tests, index, ["statistic", "df", "p_value"])


def _covariance(posterior: Posterior, linear: sparse.csr_array) -> np.ndarray:
    """Return that of some coefficients, with shape (τ, coefficient, τ, coefficient).

    A sampler draws each level on its own, so its moments are coupled as those of VB are.
    """
    weights, shared = posterior.weights, None
    if isinstance(weights, DrawnWeights) and weights.moments:
        weights = weights.moments
    is_bridged = not posterior.calibrated or posterior.design.is_linear
    if isinstance(weights, GaussianWeights):
        roots = [q.mapped(linear).root for q in (weights.marginals if is_bridged else weights.own)]
        if weights.inherited and not is_bridged:
            shared = [q.mapped(linear) for q in weights.inherited]
    else:
        draws = (weights.draws - weights.means).reshape(-1, *weights.means.shape)
        roots = [linear @ each / len(draws) ** 0.5 for each in draws.transpose(1, 2, 0)]
        if not is_bridged:
            # These draws share stage 1's error, which is most of it.
            return np.tensordot(roots, roots, (2, 2))
    own = [Gaussian(np.zeros(len(root)), _square(root)) for root in roots]
    return GaussianWeights(posterior.taus, own, shared).covariance()


def _square(root: np.ndarray) -> np.ndarray:
    """Return a square root of root·rootᵀ that can be inverted, even if coefficients are aliased."""
    ridge = np.diag(1e-6 * np.linalg.norm(root, axis=1))
    return np.transpose(np.linalg.qr(np.hstack([root, ridge]).T, mode="r"))


def _wald(gaps: np.ndarray, covariance: np.ndarray) -> tuple[float, int, float]:
    sd = np.sqrt(covariance.diagonal())
    values, axes = np.linalg.eigh(covariance / np.outer(sd, sd))
    kept = values > 1e-9 * values[-1]
    statistic, df = float(((gaps / sd @ axes)[kept] ** 2 / values[kept]).sum()), int(kept.sum())
    return statistic, df, float(chdtrc(df, statistic))
