"""Stage 1's quantile g + s·q(k), projected on the formula's terms, and the error of that.

g lies in the span of the terms already. The rest is fitted by penalised least squares, with weights
1/s², and its error is linear in the normals of stage 1.
"""

from typing import Any, NamedTuple

import numpy as np

from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, SKEW, DistributionModel
from bqr._likelihoods.law import Law
from bqr._likelihoods.noise import Quantile
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, times_root, update
from bqr._maths.linalg import cholesky, row_norms
from bqr._maths.precision import Precision, flatten
from bqr._stages.levels import Located
from bqr._terms.kernels import JITTER

STRENGTH = 300.0
"""The projection treats each row's value as this many times as precise as the row itself."""
_SKEW_SPACING = 0.5
_SHARES = {LOCATION: 0.01, LOG_SCALE: 1.0, SKEW: 1.0}
"""s·q may take the shapes that log s and k can take, and a little of those of g."""


class Projected(NamedTuple):
    """The weights of a quantile, their `error`, and their slope in the logit of its level.

    `density` is that of y at the quantile, in each sampled row.
    """

    mean: np.ndarray
    error: Gaussian
    by_logit: np.ndarray
    density: np.ndarray


class Projection:
    """Projects the quantiles of a `law`, whose `model` has the hyperparameters θ, on some rows."""

    def __init__(
        self, law: Law, model: DistributionModel, theta: np.ndarray, rows: Located
    ) -> None:
        (features, _, counts, _), (_, s, k) = rows.block, rows.curves
        self._law, self._rows, self._weights = law, rows, STRENGTH * counts / s
        # An error in log s or in k moves a quantile by s times a function of k. Between a few
        # skews that function is taken as straight, so that all τ share these sums over the rows.
        low, high = k.min() - 1e-6, k.max() + 1e-6
        self.skews = np.linspace(low, high, 2 + int((high - low) / _SKEW_SPACING))
        shares = np.maximum(1 - np.abs(k - self.skews[:, None]) / (self.skews[1] - low), 0)
        self._grams = [features.gram(own * self._weights) for own in shares]
        sites = Sites(features.gram(self._weights / s), np.zeros(features.size))
        self._smoother = update(_prior(model, theta, counts @ s / counts.sum()), sites).posterior
        # The mean of s is exp(mean + variance/2) of its logarithm.
        self._growth = np.exp(np.minimum(features.variance(law.curves[LOG_SCALE]), 1) / 2)

    def at(self, tau: float) -> Projected:
        """Project one quantile."""
        law, (_, s, k), nodes = self._law, self._rows.curves, len(self.skews)
        q = law.noise.quantile(tau, np.concatenate([self.skews, k]))
        values = self._weights * [self._growth * q.value[nodes:], q.by_logit[nodes:]]
        spread, by_logit = self._smoother.dot(self._rows.block.features.collect(values.T)).T
        error = self._error(q, by_logit)
        return Projected(law.curves[LOCATION].mean + spread, error, by_logit, q.density[nodes:] / s)

    def _error(self, q: Quantile, by_logit: np.ndarray) -> Gaussian:
        """Add to the error of g the projections of those of log s, of k and of γ."""
        law, smoother = self._law, self._smoother
        location = law.curves[LOCATION]
        dense: Any = 0.0
        in_groups: Any = 0.0
        own: Any = 0.0
        for curve, slopes in ((law.curves[LOG_SCALE], q.value), (law.curves[SKEW], q.by_skew)):
            gram: Precision = self._grams[0].scaled(slopes[0])
            for other, slope in zip(self._grams[1:], slopes[1:], strict=False):
                gram = gram.plus(other, slope)
            moved = times_root(gram, curve)
            dense, in_groups, own = (
                dense + moved[0],
                in_groups + moved[1],
                own + gram.blocks @ curve.own,
            )
        root = smoother.dot(np.vstack([dense, flatten(in_groups)]))
        root -= by_logit[:, None] * (q.logit_by_gamma @ law.gamma.root)
        p, (groups, block, rank) = len(location.root), location.cross.shape
        cross = location.cross + root[p:, :rank].reshape(groups, block, rank)
        own = location.own + smoother.own @ (smoother.own.mT @ own)
        return Gaussian(np.zeros(len(root)), location.root + root[:p], cross, own)


def _prior(model: DistributionModel, theta: np.ndarray, scale: float) -> PriorRoot:
    """Return the penalty's prior, in which no term passes a limit that the user has set."""
    design, (p, groups, block) = model.design, model.design.shape
    dense, blocks = np.zeros((p, p)), np.zeros((groups, block, block))
    for j, curve in enumerate(model.curves):
        own, own_blocks = curve.prior.covariance(theta[curve.entries])
        if lift := curve.lift:
            own = lift.dense @ (lift.dense @ own).T
            own_blocks = own_blocks if own_blocks.size else np.empty((groups, 0, 0))
            own_blocks = lift.blocks @ own_blocks @ lift.blocks.mT
        dense, blocks = dense + _SHARES[j] * own, blocks + _SHARES[j] * own_blocks
    lower = scale * cholesky(dense * (1 + JITTER * np.eye(p)))
    blocks = scale * np.linalg.cholesky(blocks * (1 + JITTER * np.eye(block)))
    for term, (columns, own_groups) in zip(design.terms, design.places, strict=True):
        if term.name in model.amplitude_limits:
            rows = lower[columns] if own_groups is None else blocks[own_groups, columns]
            rows *= min(
                model.amplitude_limits[term.name] / (STRENGTH * row_norms(rows).max()) ** 0.5, 1
            )
    return PriorRoot(lower, blocks)
