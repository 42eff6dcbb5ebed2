"""The tails of the latent u past the ladder, where no row can check them.

Stage 1's tails are Pareto. Where y grows much faster than u, as under a logarithm, such a tail
would leave y no mean. There u gets a `WeibullTail` instead.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import boxcox, inv_boxcox

from bqr._data.transform import Transform

if TYPE_CHECKING:
    from bqr._posterior.posterior import Posterior

Tails = tuple[float | None, float | None]
"""For each side, None for stage 1's tail, or the `steepest` lasting slope of a `WeibullTail`."""

_LARGEST_INDEX = 0.5
"""The Pareto index of the heaviest tail that y can keep for ever. Past ½, y has no variance."""
_LEAST_RISE, _MOST_DEPTH = 1e-100, 1e100
_FAST_GROWTH = 2.5
"""Far out, y grows fast if twice the distance in u gives this many times the distance in y."""


class WeibullTail(NamedTuple):
    """A generalised Weibull tail. At the depth L = −log(chance of lying further out),

        u = u₀ ± scale·((L/L₀)^θ − 1)/θ,

    where u₀ is the outermost quantile, L₀ is its `depth`, and θ is the `shape`. The tail of exp(u)
    is like a gamma's at θ = 0, a lognormal's near ½, and Pareto at 1. The sign is the `side`'s.
    """  # noqa: D400

    side: int
    start: np.ndarray
    depth: float
    scale: np.ndarray
    shape: np.ndarray

    @classmethod
    def continuing(
        cls, quantiles: Callable[[np.ndarray], np.ndarray], logit: float, side: int, steepest: float
    ) -> "WeibullTail":
        """Continue past a level, through the `quantiles` (by logit) at the depths L₀/4, L₀/2, L₀.

        The second rise is 2^θ times the first. θ is lowered if the slope in L would still be above
        the `steepest` at the depth 2L₀, so a tail that starts more steeply than that flattens.
        """
        depth = float(np.logaddexp(0, side * logit))
        values = quantiles(np.append(side * _logit_of_depth(depth / np.array([4, 2])), logit))
        inner, outer = np.maximum(side * np.diff(values, axis=0), _LEAST_RISE)
        shape = np.clip(np.log2(outer / inner), 0, 1)
        slope = outer / -boxcox(0.5, shape) / depth
        shape = np.clip(1 + np.log2(steepest / slope), 0, shape)
        return cls(side, values[-1], depth, slope * depth, shape)

    def quantiles(self, logits: np.ndarray) -> np.ndarray:
        """Return u at levels past the start."""
        depths = np.maximum(np.logaddexp(0, self.side * logits), self.depth)
        return self.start + self.side * self.scale * boxcox(depths / self.depth, self.shape)

    def logits(self, u: np.ndarray) -> np.ndarray:
        """Undo `quantiles`."""
        distances = np.maximum(self.side * (u - self.start), 0) / self.scale
        ratios = np.minimum(inv_boxcox(distances, self.shape), _MOST_DEPTH)
        return self.side * _logit_of_depth(self.depth * ratios)


def _logit_of_depth(depths: np.ndarray) -> np.ndarray:
    return depths + np.log(-np.expm1(-depths))


def tails_of(posterior: "Posterior") -> Tails:
    """Choose each side's tail, from the link and from any transform in the response."""
    try:
        transform = Transform.of(posterior.design.response.factor.expression)
    except ValueError:
        transform = Transform()

    def tail(sign: int) -> float | None:
        u = posterior.centre + sign * posterior.scale * np.array([0.0, 8, 9, 20, 40])
        with np.errstate(all="ignore"):
            middle, near, next_, far, farthest = transform.undo(posterior.domain.link.inverse(u))
            if abs(far) < 1e100 and abs(farthest - middle) <= _FAST_GROWTH * abs(far - middle):
                return None
            # The slope of log y in the standardised u.
            growth = np.log(abs(next_ / near))
        return float(_LARGEST_INDEX / growth) if 0 < growth < np.inf else np.inf

    return tail(-1), tail(1)
