"""The population of a fit saved in file format 2, whose groups' effects are taken as normal.

    y = m + b + exp(c)·(y₀ − m),    b ~ N(0, ω²),    c ~ N(0, ω_s²),

where y₀ is y in the central group, and m is its median. Such a fit keeps its quantiles.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from bqr._likelihoods.noise import logit_of_score, normal_score
from bqr._posterior.conditional import Conditional
from bqr._posterior.quantile_table import SCORES, interpolate

_MASSES = np.abs(np.diff(ndtr(-np.abs(SCORES))))
_TABULATED = SCORES[1:-1]
_LOG_SCALES, _LOG_SCALE_MASSES = np.polynomial.hermite_e.hermegauss(5)


class NormalPopulation:
    """Tabulates the normal score of y at some values in each row, and interpolates.

    `central` has one draw, and `sd` and `log_scale_sd` are ω and ω_s for each row. They were learnt
    from so many `groups`.
    """

    def __init__(
        self, central: Conditional, sd: np.ndarray, log_scale_sd: np.ndarray, groups: int
    ) -> None:
        self.central, self.sd, self.groups = central, sd, groups
        self.values = widened(central, _TABULATED[:, None], sd[:, None])[..., 0]
        # The slight ramp parts fitted quantiles that coincide.
        nodes = central.quantiles(logit_of_score(SCORES)[:, None])[..., 0] / sd
        nodes += 1e-6 * SCORES[:, None]
        median, side = nodes[len(nodes) // 2], np.where(_TABULATED > 0, 1, -1)[:, None]
        tails = np.zeros(self.values.shape)
        for c, mass in zip(_LOG_SCALES, _LOG_SCALE_MASSES / _LOG_SCALE_MASSES.sum(), strict=True):
            scaled = median + np.exp(c * log_scale_sd) * (nodes - median)
            # A uniform piece plus b: Φ has the integral xΦ(x) + φ(x). Each y takes its nearer tail.
            x = side * (scaled[:, None] - self.values / sd)
            integral = x * ndtr(x) + np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi)
            shares = np.abs(np.diff(integral, axis=0)) / np.diff(scaled, axis=0)[:, None]
            tails += mass * np.tensordot(_MASSES, shares, 1)
        self.scores = -side * ndtri(np.maximum(tails, 1e-300))

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return (levels, rows), for levels of shape (levels, rows or 1)."""
        return interpolate(normal_score(logits) + np.zeros(len(self.sd)), self.scores, self.values)

    def logits(self, y: np.ndarray) -> np.ndarray:
        """Return logit P(Y ≤ y), for y of shape (values, rows)."""
        return logit_of_score(interpolate(y, self.values, self.scores))

    def quantile_draws(
        self, logits: np.ndarray, drawn: Conditional, normals: np.ndarray, spare: np.ndarray
    ) -> np.ndarray:
        """Move each quantile as its entry in the table moves, under draws of y₀'s law and of ω."""
        # The log of an sd from G groups has the variance 1/2(G − 1).
        sd_ratios = np.exp(spare / np.sqrt(2 * max(self.groups - 1, 1)))
        nodes = np.broadcast_to(_TABULATED[:, None], self.scores.shape)
        z = interpolate(normal_score(logits) + np.zeros(len(self.sd)), self.scores, nodes)
        sd = self.sd[:, None]
        moves = widened(drawn, z, sd * sd_ratios) - widened(self.central, z, sd)
        return self.quantiles(logits)[..., None] + moves


def widened(conditional: Conditional, z: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Return the quantiles of y₀ + b at normal scores z, as they would be for a normal y₀."""
    median = conditional.quantiles(np.zeros((1, 1)))
    own = conditional.quantiles(logit_of_score(z)) - median
    return median + np.sign(z)[..., None] * np.hypot(own, z[..., None] * sd)
