"""The PyTensor expressions of which the readable model is made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.linalg import cholesky

from bqr._maths.features import DenseFeatures, Features, SparseFeatures
from bqr._terms.prior import RELATIVE_JITTER


def prior_root(fixed: Any, components: Sequence[Any], theta: Any, size: int) -> Any:
    """Return the Cholesky factor of K(θ), from the same components as `Prior.covariance`."""
    covariance = pt.as_tensor(fixed)
    for component in components:
        block = covariance[component.columns, component.columns]
        covariance = pt.inc_subtensor(block, component.matrix(theta, pt))
    return cholesky(covariance * (1 + RELATIVE_JITTER * np.eye(size)))


def curve(features: Features, weights: Any) -> Any:
    """Return X·weights for a vector."""
    if isinstance(features, DenseFeatures):
        return pt.constant(features.matrix, "features") @ weights
    assert isinstance(features, SparseFeatures)
    p = len(features.mixing)
    mixed = pt.constant(features.mixing, "mixing") @ weights[:p]
    if p < features.size:
        mixed = pt.concatenate([mixed, weights[p:]])
    picked = mixed[features.columns.ravel()].reshape(features.values.shape)
    return (pt.constant(features.values, "features") * picked).sum(axis=1)


def mixture(tau: Any, scale: Any, w: Any) -> tuple[Any, Any]:
    """Return the mean (1 − 2τ)/c·σw and the sd σ√(2w/c) of y − f given w, where c = τ(1−τ)."""
    c = tau * (1 - tau)
    return (1 - 2 * tau) / c * scale * w, scale * pt.sqrt(2 * w / c)


def repeats(tau: Any, sigma: Any, counts: Any) -> Any:
    """Return what turns the log density at the scale σ/k into k times that at the scale σ.

    It is (k − 1)·log(τ(1−τ)/σ) − log k, for a row of frequency weight k.
    """
    return (counts - 1) * pt.log(tau * (1 - tau) / sigma) - pt.log(counts)
