"""The scale on which a formula's terms add up: y itself, a power of it, or its logit."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Link(NamedTuple):
    """A rising map from y to the model's scale. With no finite end it is the identity.

    With one, it is the Box–Cox transform (vᵖ − 1)/p of the distance v from that end, which is log v
    at a `power` of 0. With two, it is the logit of the share of the way from one to the other.
    """

    low: float = -np.inf
    high: float = np.inf
    power: float = 0.0

    @property
    def is_identity(self) -> bool:
        """Whether it leaves y as it is."""
        return self.low == -np.inf and self.high == np.inf

    @property
    def is_logit(self) -> bool:
        """Whether it has two ends."""
        return bool(np.isfinite(self.high - self.low))

    def __call__(self, y: np.ndarray) -> np.ndarray:
        """Apply the link. A value past an end counts as at that end."""
        if self.is_identity:
            return y
        y = np.clip(y, self.low, self.high)
        if self.is_logit:
            with np.errstate(divide="ignore"):
                return np.log(y - self.low) - np.log(self.high - y)
        sign, end = self._side
        return sign * special.boxcox(sign * (y - end), self.power)

    def inverse(self, u: np.ndarray) -> np.ndarray:
        """Return y. A value that the link cannot give is put at its end."""
        if self.is_identity:
            return u
        if self.is_logit:
            return self.low + (self.high - self.low) * special.expit(u)
        sign, end = self._side
        if not self.power:
            return end + sign * np.exp(np.minimum(sign * u, 700))
        return end + sign * np.maximum(1 + self.power * sign * u, 0) ** (1 / self.power)

    def log_derivative(self, y: np.ndarray) -> np.ndarray:
        """Return the logarithm of its slope, which is the Jacobian of a density."""
        distances = [np.abs(y - end) for end in (self.low, self.high) if np.isfinite(end)]
        total = (self.power - 1) * np.log(distances).sum(axis=0) if distances else 0 * y
        return total + np.log(self.high - self.low) if self.is_logit else total

    def describe(self, y: str) -> str:
        """Write it as a formula in the response's name."""
        above = f"{y} − {self.low:g}" if self.low else y
        below = f"{self.high:g} − {y}"
        if self.is_identity:
            return y
        if self.is_logit:
            return f"log({f'({above})' if self.low else y}/({below}))"
        sign, distance = ("", above) if self._side[0] > 0 else ("−", below)
        if not self.power:
            return f"{sign}log({distance})"
        base = y if distance == y else f"({distance})"
        return f"{sign}({base}^{self.power:g} − 1)/{self.power:g}"

    @property
    def _side(self) -> tuple[float, float]:
        return (1.0, self.low) if np.isfinite(self.low) else (-1.0, self.high)
