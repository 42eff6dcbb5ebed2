"""The tails of the latent u past the ladder, where no row can check them.

Stage 1's tails are Pareto. Where y grows much faster than u, as under a logarithm, such a tail
would leave y no mean. There u goes on as a straight line in the logit of the level, with a slope β.
Then exp(u) is Pareto with the index β, and has a mean if β < 1.
"""

from typing import TYPE_CHECKING

import numpy as np

from bqr._data.transform import Transform

if TYPE_CHECKING:
    from bqr._posterior.posterior import Posterior

Tails = tuple[float | None, float | None]
"""For each side, None for a Pareto tail, or the steepest slope of a straight one, standardised."""

_LARGEST_INDEX = 0.6
_FAST_GROWTH = 2.5
"""Far out, y grows fast if twice the distance in u gives this many times the distance in y."""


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
