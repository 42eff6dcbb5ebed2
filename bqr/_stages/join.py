"""The rule that joins the two stages into one band, for every engine.

Stage 1 gives the quantile m with an error e of variance V = RRᵀ. Stage 2 adds ΣU, where U is the
pinball loss's score at m, Σ = (K⁻¹ + H)⁻¹, H is the loss's curvature and J the variance of U.
The rows serve both stages, and Cov(U, e) = HV. So with the smoother S = ΣH,

    Var(f − truth) = V + [Σ + Σ(J − H)Σ − SVSᵀ].

An engine's deviations from its mean are mapped to the bracket, and R·z is added, with one z for
all quantiles. docs/model.md has the derivation.
"""

from typing import NamedTuple

import numpy as np

from bqr._maths.gaussian import Gaussian, Gram, PriorRoot, Sites, update

_MOST_EXPLAINED = 0.95
"""Stage 1's error can explain no more of U's variance than there is. Under a wrong formula its V
may claim to, and the claim is then cut to this share."""


class Join(NamedTuple):
    """One quantile's rule. A deviation v becomes `dense`·v[:p], plus `pooled`·v[p:] in the groups.

    `error` is stage 1's, with mean zero.
    """

    dense: np.ndarray
    pooled: np.ndarray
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
    ) -> "Join":
        """Find the map that takes the default fit's covariance, the `guide`'s, to the bracket.

        V stays whole unless `may_cut`: a quantile beyond censored rows rests on stage 1 alone.
        """
        p = guide.dense_size
        _, root, pooled_sd = update(prior, Sites(curvature, error.mean)).posterior
        if variance is not curvature:
            excess = root.T @ (variance.dot(root) - curvature.dot(root))
            ratios, axes = np.linalg.eigh(np.eye(p) + excess)
            sds, root = np.sqrt(np.maximum(ratios, 1 - _MOST_EXPLAINED)), root @ axes
            explained = root.T @ curvature.dot(error.root) / sds[:, None]
            root = root * sds @ axes.T
            explained = axes @ explained
        else:
            explained = root.T @ curvature.dot(error.root)
        # With Σ + Σ(J − H)Σ = root·rootᵀ, SR = root·explained.
        shares, axes = np.linalg.eigh(explained @ explained.T)
        root, cut = root @ axes, np.sqrt(_MOST_EXPLAINED / np.maximum(shares, _MOST_EXPLAINED)) - 1
        if may_cut and cut.any():
            error = error._replace(root=error.root + (root * cut) @ (axes.T @ explained))
        root = (root * np.sqrt(1 - np.minimum(shares, _MOST_EXPLAINED))) @ axes.T

        # The same for each group's own part, which is a scalar.
        kept = 1 + pooled_sd**2 * (variance.pooled - curvature.pooled)
        kept -= (pooled_sd * curvature.pooled * error.pooled_sd) ** 2
        pooled = pooled_sd * np.sqrt(np.maximum(kept, 1 - _MOST_EXPLAINED)) / guide.pooled_sd
        root[p:] -= pooled[:, None] * guide.root[p:]
        return cls(np.linalg.solve(guide.root[:p].T, root.T).T, pooled, error)

    def map(self, deviations: np.ndarray) -> np.ndarray:
        """Map deviations that run along the last axis."""
        p = self.dense.shape[1]
        mapped = deviations[..., :p] @ self.dense.T
        mapped[..., p:] += self.pooled * deviations[..., p:]
        return mapped

    def own_part(self, weights: Gaussian | np.ndarray) -> Gaussian | np.ndarray:
        """Map an engine's Gaussian, or its draws with axes (chain, draw, weight)."""
        if isinstance(weights, Gaussian):
            return Gaussian(
                weights.mean, self.map(weights.root.T).T, self.pooled * weights.pooled_sd
            )
        mean = weights.mean(axis=(0, 1))
        return mean + self.map(weights - mean)
