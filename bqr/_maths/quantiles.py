"""Sample quantiles under frequency weights."""

import numpy as np


class SampleQuantiles:
    """The quantile function of a sample, in which a weight of 2 is exactly a repeated row."""

    def __init__(self, values: np.ndarray, counts: np.ndarray) -> None:
        self._unweighted = bool(counts.min() == counts.max() == 1)
        if self._unweighted:
            self.values = np.sort(values)
        else:
            order = np.argsort(values)
            self.values, counts = values[order], counts[order]
        self.cumulative = np.cumsum(counts)
        self.total = float(self.cumulative[-1])

    def tally(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct values, ascending, and the total weight of each."""
        (last,) = np.nonzero(np.append(self.values[1:] > self.values[:-1], True))
        return self.values[last], np.diff(self.cumulative[last], prepend=0)

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        """Interpolate between the order statistics, the k-th of which stands at (k − ½)/n."""
        if self._unweighted:
            return np.interp(levels * self.total + 0.5, self.cumulative, self.values)
        units = max(round(self.total), 2)
        position = np.clip(levels * units - 0.5, 0, units - 1)
        below = np.floor(position)
        middles = (np.stack([below, below + 1]) + 0.5) * (self.total / units)
        # The mean of both sides keeps a level that falls between two rows symmetric in y → −y.
        sides = np.searchsorted(self.cumulative, [middles * (1 - 1e-12), middles * (1 + 1e-12)])
        low, high = self.values[np.minimum(sides, len(self.values) - 1)].mean(axis=0)
        return low + (position - below) * (high - low)
