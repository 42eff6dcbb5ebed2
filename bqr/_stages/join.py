"""The rule that joins the two stages into one band, for every engine.

Stage 1 gives the quantile m with an error e of variance V = RRᵀ. Stage 2 adds ΣU, where U is the
pinball loss's score at m, Σ = (K⁻¹ + H)⁻¹, H is the loss's curvature and J the variance of U.
The rows serve both stages, and Cov(U, e) = HV. So with the smoother S = ΣH,

    Var(f − truth) = V + [Σ + Σ(J − H)Σ − SVSᵀ].

An engine's deviations from its mean are mapped to the bracket, and R·z is added, with one z for
all quantiles. docs/model.md has the derivation.
"""

from typing import Any, NamedTuple

import numpy as np

from bqr._maths.blocks import Blocks, as_blocks, diagonal, times
from bqr._maths.gaussian import Gaussian, Gram, PriorRoot, Sites, update

_MOST_EXPLAINED = 0.95
"""Stage 1's error can explain no more of U's variance than there is. Under a wrong formula its V
may claim to, and the claim is then cut to this share."""


class Join(NamedTuple):
    """One quantile's rule. A deviation v becomes `dense`·v[:p], plus `pooled`·v[p:] in the groups.

    `error` is stage 1's, with mean zero.
    """

    dense: np.ndarray
    pooled: Any
    error: Gaussian

    @classmethod
    def of(
        cls,
        guide: Gaussian,
        prior: PriorRoot,
        curvature: Gram,
        variance: Gram,
        error: Gaussian,
        *,
        may_cut: bool,
        expected: Gram | None = None,
    ) -> "Join":
        """Find the map that takes the default fit's covariance, the `guide`'s, to the bracket.

        V stays whole unless `may_cut`: a quantile beyond censored rows rests on stage 1 alone.
        If the `curvature` is estimated too roughly for one group, `expected` gives its shape.
        """
        p, (_, root, own) = guide.dense_size, update(prior, Sites(curvature, error.mean)).posterior
        excess = None
        if variance is not curvature:
            excess = Gram(variance.columns - curvature.columns, variance.pooled - curvature.pooled)
        if own.size:
            smooth = curvature
            if expected is not None:
                smooth = expected.scaled(curvature.columns[0, 0] / expected.columns[0, 0])
            root, own, cut_error = _with_groups(
                Gaussian(error.mean, root, own), curvature, smooth, excess, error
            )
            ratio = own @ as_blocks(guide.pooled_sd).inverse
            pooled = ratio if isinstance(guide.pooled_sd, Blocks) else diagonal(ratio)
            root[p:] -= times(pooled, guide.root[p:])
        else:
            shared = root.T @ curvature.dot(error.root)
            kept, cut = _bracket(excess and root.T @ excess.dot(root), shared @ shared.T)
            cut_error = (
                error._replace(root=error.root + root @ (cut @ shared)) if cut.any() else error
            )
            root, pooled = root @ kept, own
        dense = np.linalg.solve(guide.root[:p].T, root.T).T
        return cls(dense, pooled, cut_error if may_cut else error)

    def extended(
        self,
        sd: np.ndarray,
        curvature: np.ndarray,
        variance: np.ndarray,
        error: np.ndarray,
        *,
        may_cut: bool,
    ) -> "Join":
        """Apply the rule to the own parts of more groups, given each one's Σ^½, H, J and V^½."""
        within = sd * curvature * error
        excess = (sd**2 * (variance - curvature))[:, None, None]
        kept, cut = (part.ravel() for part in _bracket(excess, within[:, None, None] ** 2))
        error = error + may_cut * sd * cut * within
        zeros = np.zeros(self.dense.shape[1] + len(sd))
        return Join(self.dense, kept, Gaussian(zeros, self.error.root, error))

    def map(self, deviations: np.ndarray) -> np.ndarray:
        """Map deviations that run along the last axis."""
        p = self.dense.shape[1]
        mapped = deviations[..., :p] @ self.dense.T
        mapped[..., p:] += self.pooled[: len(self.dense) - p] * deviations[..., p:]
        return mapped

    def own_part(self, weights: Gaussian | np.ndarray) -> Gaussian | np.ndarray:
        """Map an engine's Gaussian, or its draws with axes (chain, draw, weight)."""
        if isinstance(weights, Gaussian):
            (mean, root, own), p = weights, self.dense.shape[1]
            if not isinstance(own, Blocks):
                return Gaussian(mean, self.map(root.T).T, self.pooled * own)
            mapped = self.dense @ root[:p]
            mapped[p:] += times(self.pooled, root[p:])
            return Gaussian(mean, mapped, self.pooled @ own)
        mean = weights.mean(axis=(0, 1))
        return mean + self.map(weights - mean)

    def to_dense(self) -> "Join":
        """Return the same rule with no pooled part."""
        return Join(as_blocks(self.pooled).beside(self.dense), np.empty(0), self.error.to_dense())


def _with_groups(
    posterior: Gaussian, curvature: Gram, smooth: Gram, excess: Gram | None, error: Gaussian
) -> tuple[np.ndarray, Blocks, Gaussian]:
    """Return the bracket's shared root and its groups' own, and the error once it is cut.

    In the normals of Σ, the bracket is factored by Cholesky's rule: the shared normals first, and
    then each group's own, given those. Only what it would still tie between groups is dropped.
    """
    p, root = posterior.dense_size, posterior.root
    own, slack = as_blocks(posterior.pooled_sd), as_blocks(error.pooled_sd)
    normals, pushed = own.columns, curvature.dot(error.root)
    # SR has four parts: from R's shared or own normals, to the shared or the own normals of Σ.
    # Those from R's own are squared group by group, where noise in the curvature would not cancel.
    shared, across = root.T @ pushed, times(slack.T, smooth.dot(root)[p:])
    beside, within = times(own.T, pushed[p:]), own.T @ as_blocks(smooth.pooled) @ slack
    stack = np.concatenate([normals.gather(beside), within.values], axis=2)
    extra = excess and excess.dot(root)
    kept, cut = _bracket(excess and root.T @ extra, shared @ shared.T + across.T @ across)
    own_kept, own_cut = _bracket(
        excess and (own.T @ as_blocks(excess.pooled) @ own).values, stack @ stack.mT
    )

    tie = normals.gather(beside @ shared.T + times(within, across)) @ (np.eye(p) + cut).T
    tie = -tie - own_cut @ tie
    if extra is not None:
        tie += normals.gather(times(own.T, extra[p:]))
    tie = np.linalg.solve(own_kept, tie @ np.linalg.inv(kept).T)
    left, tie_cut = _bracket(None, tie @ tie.mT)

    def after_own(values: np.ndarray) -> Blocks:
        return own.holding(own.values @ values)

    cut_root, cut_own = error.root + root @ (cut @ shared), slack + after_own(own_cut) @ within
    cut_root[p:] += times(after_own(own_cut), beside)
    root = root @ kept
    root[p:] += times(after_own(own_kept), normals.scatter(tie + tie_cut @ tie))
    is_wide = isinstance(error.pooled_sd, Blocks)
    cut_error = Gaussian(error.mean, cut_root, cut_own if is_wide else diagonal(cut_own))
    return root, after_own(own_kept @ left), cut_error


def _bracket(excess: np.ndarray | None, explained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a root of the bracket, and the map from SR to what the cut adds to R.

    All are in coordinates that whiten Σ, where `excess` is J − H and `explained` is SVSᵀ. They may
    be stacks.
    """
    if excess is not None:
        ratios, axes = np.linalg.eigh(np.eye(excess.shape[-1]) + excess)
        sds = np.sqrt(np.maximum(ratios, 1 - _MOST_EXPLAINED))
        widen, narrow = _with_eigenvalues(axes, sds), _with_eigenvalues(axes, 1 / sds)
        kept, cut = _bracket(None, narrow @ explained @ narrow)
        return widen @ kept, widen @ cut @ narrow
    shares, axes = np.linalg.eigh(explained)
    kept = np.sqrt(1 - np.minimum(shares, _MOST_EXPLAINED))
    cut = np.sqrt(_MOST_EXPLAINED / np.maximum(shares, _MOST_EXPLAINED)) - 1
    return _with_eigenvalues(axes, kept), _with_eigenvalues(axes, cut) if cut.any() else 0 * axes


def _with_eigenvalues(axes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return axes * values[..., None, :] @ axes.mT
