"""The rule that joins the two stages into one band, for every engine.

Stage 1 gives the quantile m with an error e of variance V = RRᵀ. Stage 2 adds ΣU, where U is the
pinball loss's score at m, Σ = (K⁻¹ + H)⁻¹, H is the loss's curvature and J the variance of U.
The rows serve both stages, and Cov(U, e) = HV. So with the smoother S = ΣH,

    Var(f − truth) = V + [Σ + Σ(J − H)Σ − SVSᵀ].

An engine's deviations from its mean are mapped to the bracket, and R·z is added, with one z for
all quantiles. docs/model.md has the derivation.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, times_root, update
from bqr._maths.linalg import with_eigenvalues
from bqr._maths.precision import flatten
from bqr._stages.pinball_score import ScoreMoments

_MOST_EXPLAINED = 0.95
"""Stage 1's error can explain no more of U's variance than there is. Under a wrong formula its V
may claim to, and the claim is then cut to this share."""
_UNSEEN_FOR_NO_CUT = 0.1
"""A quantile beyond censored rows rests on stage 1 alone. So the cut fades as censoring hides this
share of the information."""


class Join(NamedTuple):
    """One quantile's rule, which takes the default fit's covariance, the `guide`, to the `bracket`.

    `error` is stage 1's, with mean zero.
    """

    guide: Gaussian
    bracket: Gaussian
    error: Gaussian

    @classmethod
    def of(cls, guide: Gaussian, prior: PriorRoot, score: ScoreMoments, error: Gaussian) -> "Join":
        """Find the bracket in the normals of Σ = AAᵀ: I + Aᵀ(J − H)A − MMᵀ, for M = AᵀHR.

        It is factored by Cholesky's rule: the shared normals first, and then each group's own given
        those. Only what it would still tie between two groups is dropped.
        """
        q = update(prior, Sites(score.curvature, error.mean)).posterior
        (excess, own_excess, cross_excess), moved = score.excess(q), error.cross.shape[2]
        # M has four parts: from the shared or the own normals of R, to the shared or the own of A.
        dense, in_groups = times_root(score.curvature, error)
        shared, beside = q.root.T @ dense, q.own.mT @ in_groups
        explained, own_kept, own_cut, within = 0.0, *[np.empty((0, 0, 0))] * 3
        if q.own.size:
            shared += flatten(q.cross).T @ flatten(in_groups)
            # These are squared group by group, where noise in the curvature would not cancel.
            across = error.own.mT @ times_root(score.smooth_curvature, q)[1]
            within = q.own.mT @ score.smooth_curvature.blocks @ error.own
            explained = flatten(across).T @ flatten(across)
            own_kept, own_cut = _bracket(own_excess, beside @ beside.mT + within @ within.mT)
        kept, cut = _bracket(excess, explained + shared @ shared.T)
        share = max(1 - (1 - score.seen) / _UNSEEN_FOR_NO_CUT, 0)
        if cut.any():
            more = q.mixed(share * cut @ shared)
            error = replace(
                error, root=error.root + more.root, cross=error.cross + more.cross[..., :moved]
            )
        if own_cut.any():
            by = share * q.own @ own_cut
            error = replace(
                error, cross=error.cross + by @ beside[..., :moved], own=error.own + by @ within
            )
        bracket = q.mixed(kept)
        if q.own.size:
            # The covariance of each group's own normals with the shared ones, and its factor.
            tie = (beside @ shared.T + within @ across) @ (np.eye(len(cut)) + cut).T
            tie = (cross_excess - tie - own_cut @ tie) @ np.linalg.inv(kept).T
            tie, own = np.linalg.solve(own_kept, tie), q.own @ own_kept
            left, tie_cut = _bracket(0 * own_excess, tie @ tie.mT)
            cross = bracket.cross + own @ (tie + tie_cut @ tie)
            bracket = replace(bracket, cross=cross, own=own @ left)
        return cls(guide, replace(bracket, mean=guide.mean), error)

    def own_part(self, weights: Gaussian | np.ndarray) -> Gaussian | np.ndarray:
        """Map an engine's Gaussian, or its draws with axes (chain, draw, weight)."""
        if weights is self.guide:
            return self.bracket
        if isinstance(weights, Gaussian):
            root = self.map(weights.shared_root().T).T
            own = self.bracket.own @ np.linalg.solve(self.guide.own, weights.own)
            return replace(weights, own=own).with_shared_root(root)
        mean = weights.mean(axis=(0, 1))
        return mean + self.map(weights - mean)

    def map(self, deviations: np.ndarray) -> np.ndarray:
        """Map deviations that run along the last axis."""
        return self.bracket.centred().at(*self.guide.centred().normals(deviations))


def _bracket(excess: np.ndarray, explained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a root of I + `excess` − `explained`, and the map from M to what the cut adds to R.

    Both may be stacks of matrices.
    """
    if excess.any():
        ratios, axes = np.linalg.eigh(excess)
        sds = np.sqrt(np.maximum(1 + ratios, 1 - _MOST_EXPLAINED))
        widen, narrow = with_eigenvalues(axes, sds), with_eigenvalues(axes, 1 / sds)
        kept, cut = _bracket(0 * excess, narrow @ explained @ narrow)
        return widen @ kept, widen @ cut @ narrow
    shares, axes = np.linalg.eigh(explained)
    kept = np.sqrt(1 - np.minimum(shares, _MOST_EXPLAINED))
    cut = np.sqrt(_MOST_EXPLAINED / np.maximum(shares, _MOST_EXPLAINED)) - 1
    return with_eigenvalues(axes, kept), with_eigenvalues(axes, cut) if cut.any() else 0 * axes
