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
    differences = np.diff((to_raw[1:] @ posterior.weights.means.T).T, axis=0)
    covariance = _covariance(posterior, to_raw[1:])
    covariance = np.diff(np.diff(covariance, axis=0), axis=2)
    tests = [_wald(differences[:, j], covariance[:, j, :, j]) for j in range(len(names))]
    tests.append(_wald(differences.ravel(), covariance.reshape(differences.size, differences.size)))
    index = pd.Index([*names, "all"], name="term")
    return pd.DataFrame(tests, index, ["statistic", "df", "p_value"])


def _covariance(posterior: Posterior, linear: sparse.csr_array) -> np.ndarray:
    """Return the covariance of the coefficients `linear`·u, as (τ, coefficient, τ, coefficient).

    Errors at two levels are correlated as a Brownian bridge is. In the paper's model and for
    straight lines, that holds for the whole error. Otherwise it holds for the error of stage 2, and
    all levels share that of stage 1. A sampler draws each level on its own, so its draws are
    replaced by their moments, which are then coupled in the same way.
    """
    weights, shared = posterior.weights, None
    if isinstance(weights, DrawnWeights) and weights.moments:
        weights = weights.moments
    is_all_bridge = not posterior.calibrated or posterior.design.is_linear
    if isinstance(weights, GaussianWeights):
        roots = [
            q.mapped(linear).root for q in (weights.marginals if is_all_bridge else weights.own)
        ]
        if weights.inherited and not is_all_bridge:
            shared = [q.mapped(linear) for q in weights.inherited]
    else:
        draws = (weights.draws - weights.means).reshape(-1, *weights.means.shape)
        roots = [linear @ each / len(draws) ** 0.5 for each in draws.transpose(1, 2, 0)]
        if not is_all_bridge:
            # These draws share stage 1's error, which is most of it.
            return np.tensordot(roots, roots, (2, 2))
    own = [Gaussian(np.zeros(len(root)), _invertible_root(root)) for root in roots]
    return GaussianWeights(posterior.taus, own, shared).covariance()


def _invertible_root(root: np.ndarray) -> np.ndarray:
    """Return a square root of root·rootᵀ that can be inverted, even if coefficients are aliased."""
    ridge = np.diag(1e-6 * np.linalg.norm(root, axis=1))
    return np.transpose(np.linalg.qr(np.hstack([root, ridge]).T, mode="r"))


def _wald(differences: np.ndarray, covariance: np.ndarray) -> tuple[float, int, float]:
    sd = np.sqrt(covariance.diagonal())
    values, axes = np.linalg.eigh(covariance / np.outer(sd, sd))
    kept = values > 1e-9 * values[-1]
    statistic, df = (
        float(((differences / sd @ axes)[kept] ** 2 / values[kept]).sum()),
        int(kept.sum()),
    )
    return statistic, df, float(chdtrc(df, statistic))
