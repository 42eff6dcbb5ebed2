"""The training rows, and the traits of their y."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.candidates import Candidate
from bqr._data.expressions import Factor
from bqr._data.sampling import Sampling
from bqr._data.tables import stacked
from bqr._data.variables import Frame, Variable
from bqr._maths.quantiles import SampleQuantiles


@dataclass(frozen=True)
class Rows:
    """The complete rows of positive weight.

    `table` holds the user's own columns, and `kept` marks these rows in the table as it was given.
    `y` is in the user's units, and `counts` say how many rows each stands for. If any is censored,
    `ends` has every row's (low, high], and that row's `y` is only a stand-in. `candidates` are
    the other columns that could be a cluster or a time.
    """

    table: pd.DataFrame
    kept: np.ndarray
    response: Variable
    variables: dict[Factor, Variable]
    frame: Frame
    y: np.ndarray
    counts: np.ndarray
    ends: np.ndarray | None = None
    sampling: Sampling = field(default_factory=Sampling)
    candidates: Sequence[Candidate] = ()

    def take(self, rows: np.ndarray | slice) -> "Rows":
        """Select rows, as a table of their own."""
        y = self.y[rows]
        return replace(
            self,
            table=self.table.iloc[rows],
            kept=np.ones(len(y), dtype=bool),
            frame={factor: values[rows] for factor, values in self.frame.items()},
            y=y,
            counts=self.counts[rows],
            ends=None if self.ends is None else self.ends[:, rows],
            sampling=self.sampling.take(rows),
            candidates=(),
        )

    def among(self, kept: np.ndarray) -> "Rows":
        """Keep some of these rows, marked in the table as it was given."""
        return replace(self.take(np.flatnonzero(kept[self.kept])), kept=kept)

    def where(self, chosen: np.ndarray) -> "Rows":
        """Do as `among` does, for a mask over these rows."""
        if chosen.all():
            return self
        kept = self.kept.copy()
        kept[kept] = chosen
        return self.among(kept)

    @property
    def intervals(self) -> np.ndarray:
        """Each y as (low, high], with shape (2, rows). An exact y has equal ends."""
        return np.broadcast_to(self.y, (2, len(self.y))) if self.ends is None else self.ends

    def followed_by(self, other: "Rows") -> "Rows":
        """Join two parts of a table."""

        def joined(a: np.ndarray | None, b: np.ndarray | None) -> Any:
            return None if a is None or b is None else np.concatenate([a, b], axis=-1)

        weights = joined(self.sampling.weights, other.sampling.weights)
        cluster = joined(self.sampling.cluster, other.sampling.cluster)
        time = joined(self.sampling.time, other.sampling.time)
        return replace(
            self,
            table=stacked(self.table, other.table),
            kept=joined(self.kept, other.kept),
            frame={f: joined(values, other.frame[f]) for f, values in self.frame.items()},
            y=joined(self.y, other.y),
            counts=joined(self.counts, other.counts),
            ends=joined(self.ends, other.ends),
            sampling=Sampling(weights, cluster, time, self.sampling.names),
        )

    @cached_property
    def exact(self) -> "Rows | None":
        """The rows that are not censored, if there are any."""
        if self.ends is None:
            return self
        is_exact = self.ends[0] == self.ends[1]
        return replace(self.where(is_exact), ends=None) if is_exact.any() else None

    @cached_property
    def total(self) -> float:
        """The number of rows, counting each by its weight."""
        return float(self.counts.sum())

    @cached_property
    def y_quantiles(self) -> SampleQuantiles:
        """The quantile function of y."""
        return SampleQuantiles(self.y, self.counts)

    @cached_property
    def units(self) -> tuple[float, float, float, float]:
        """The median of y, its sd once far outliers are pulled in, and the fences that do so."""
        # On a small table the fences skip the last row at each end, which may be the outlier.
        tail = min(max(0.02, 1.5 / self.total), 0.3)
        low, median, high = self.y_quantiles(np.array([tail, 0.5, 1 - tail]))
        inner_low, inner_high = self.y_quantiles(np.array([0.1, 0.9]))
        # A code such as 999999 can fill more than the tail, but lies too far out to be data.
        if high - low > 1000 * (inner_high - inner_low) > 0:
            low, high = inner_low, inner_high
        if low == high:
            low, high = self.y.min(), self.y.max()
        reach = high - low
        if reach <= 1e-15 * abs(median):
            return median, abs(median) or 1.0, low, high
        scaled = (np.clip(self.y, low - reach, high + reach) - median) / reach
        scaled -= scaled @ self.counts / self.total
        sd = reach * np.sqrt(scaled**2 @ self.counts / self.total)
        return median, sd, low - reach, high + reach

    @property
    def centre(self) -> float:
        """What is taken from y to standardise it."""
        return self.units[0]

    @property
    def scale(self) -> float:
        """What y is divided by to standardise it."""
        return self.units[1]

    @property
    def fences(self) -> tuple[float, float]:
        """The values of y past which a row is a far outlier."""
        return self.units[2:]

    @cached_property
    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of y that hold at least 3 rows and 5% of the data, and their shares."""
        if self.exact is not self:
            return self.exact.atoms if self.exact else (np.empty(0), np.empty(0))
        values, cumulative = self.y_quantiles.values, self.y_quantiles.cumulative
        candidates = np.unique(self.y_quantiles(np.arange(0.01, 1, 0.02)))
        ends = np.array([np.searchsorted(values, candidates, side) for side in ("left", "right")])
        mass = np.diff(np.where(ends > 0, cumulative[ends - 1], 0), axis=0)[0]
        heavy = mass >= max(3, 0.05 * self.total) - 1e-9
        return candidates[heavy], mass[heavy] / self.total
