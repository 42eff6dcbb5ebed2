"""How the response is read: its standardisation, and the interval that each row stands for."""

from dataclasses import dataclass, field

import numpy as np

from bqr._data.domain import Domain
from bqr._data.rows import Rows

_FEWEST_TIED = 3
_NARROWEST = 1e-7
"""In sds of y. A narrower interval is an exact value: its probability would be lost in rounding."""
_HEAP = 3.0
"""A value that holds so many times the rows of either neighbour is a heap, and not just rounded."""


@dataclass(frozen=True)
class Response:
    """The `domain` maps y to a latent u, and the model is fitted to (u − centre)/scale.

    The methods take rows whose y is already that u.

    A row at one of the `tied` values, which ascend, was rounded to it from within `rounding` on
    either side. For a heap of rows, the distribution model takes the wider reach `heaping`.
    """

    centre: float
    scale: float
    tied: np.ndarray
    rounding: np.ndarray
    heaping: np.ndarray
    domain: Domain = field(default_factory=Domain)

    @classmethod
    def learn(cls, rows: Rows, domain: Domain) -> "Response":
        """Read it from the rows at hand."""
        return cls(rows.centre, rows.scale, *_ties(rows), domain)

    def without_ties(self) -> "Response":
        """Take every tied value as exact."""
        return Response(self.centre, self.scale, *np.empty((3, 0)))

    def standardise(self, y: np.ndarray) -> np.ndarray:
        """Put values of y on the model's scale."""
        return (y - self.centre) / self.scale

    def interval(self, rows: Rows) -> np.ndarray:
        """Return each row's standardised (low, high], as (2, rows). Equal ends are exact."""
        ends = rows.intervals.copy()
        if self.tied.size:
            nearest = np.minimum(np.searchsorted(self.tied, rows.y), len(self.tied) - 1)
            reach = self.rounding[nearest] * (self.tied[nearest] == ends).all(axis=0)
            ends += [-reach, reach]
        ends = self.standardise(ends)
        if rows.ends is not None or self.tied.size:
            is_exact = ends[1] - ends[0] < _NARROWEST
            ends[:, is_exact] = ends[:, is_exact].mean(axis=0)
        return ends

    def widen_heaps(self, ends: np.ndarray) -> np.ndarray:
        """Widen the intervals of the rows that lie at a heap."""
        for k in np.flatnonzero(self.heaping > self.rounding):
            own, wide = (
                self.standardise(self.tied[k] + reach * np.array([[-1], [1]]))
                for reach in (self.rounding[k], self.heaping[k])
            )
            ends = np.where((np.abs(ends - own) < _NARROWEST).all(axis=0), wide, ends)
        return ends


def _ties(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the values that many rows share, and how far to each side those rows may have lain.

    A tie matters if its share of the rows is more than ½/√n, the sampling error of a share. It
    reaches halfway to the nearest other value. A heap would then be a spike in the density, so it
    also takes in as many other rows as it has in excess.
    """
    if (exact := rows.exact) is None:
        return np.empty(0), np.empty(0), np.empty(0)
    values, counts = exact.y_quantiles.tally()
    (tied,) = np.nonzero(counts >= max(_FEWEST_TIED, rows.total**0.5 / 2) - 1e-9)
    if len(values) == 1:
        return np.empty(0), np.empty(0), np.empty(0)
    gaps, neighbours = np.diff(values, prepend=-np.inf, append=np.inf), np.pad(counts, 1)
    rounding = np.minimum(gaps[tied], gaps[tied + 1]) / 2
    excess = counts[tied] - _HEAP * np.maximum(neighbours[tied], neighbours[tied + 2])
    heaping = rounding.copy()
    for k in np.flatnonzero(excess > 0):
        distances = np.abs(np.delete(values, tied[k]) - values[tied[k]])
        order = np.argsort(distances)
        taken = np.cumsum(np.delete(counts, tied[k])[order])
        heaping[k] = distances[order[np.searchsorted(taken, min(excess[k], taken[-1] / 2))]]
    return values[tied], rounding, heaping
