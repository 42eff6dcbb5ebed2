"""What all kinds of term do with their inputs: standardise numbers, and check categories."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable

Rates = Mapping[Factor, Factor | float]
"""The slope in one column of each factor that reads it: a constant, or another factor."""


def is_constant(low: float, high: float) -> bool:
    """Say whether a range is no wider than rounding."""
    return high - low <= 1e-15 * max(abs(low), abs(high))


class Number(NamedTuple):
    """A numeric factor, read as (x − centre)/spread, and its range in the training data."""

    factor: Factor
    centre: float
    spread: float
    low: float
    high: float

    @classmethod
    def learn(cls, factor: Factor, values: np.ndarray, counts: np.ndarray) -> "Number":
        """Measure a number's weighted mean, sd and range. A constant one is refused."""
        low, high = float(values.min()), float(values.max())
        if is_constant(low, high):
            raise ValueError(
                f"{factor.name!r} is constant (always {low:g}), so it cannot explain anything. "
                f"Leave it out of the formula."
            )
        total = counts.sum()
        # Scaled to run from 0 to 1, so that the squares of very large values do not overflow.
        scaled = (values - low) / (high - low)
        mean = float(scaled @ counts / total)
        sd = math.sqrt((scaled - mean) ** 2 @ counts / total)
        return cls(factor, low + mean * (high - low), sd * (high - low), low, high)

    @property
    def relative_range(self) -> float:
        """The range in units of eight sds, and at least 1. Only outliers make it larger."""
        return max((self.high - self.low) / (8 * self.spread), 1.0)

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe the number for a saved fit."""
        factor, centre, spread, *ends = self
        return {"variable": positions[factor], "centre": centre, "spread": spread, "range": ends}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Number":
        """Undo `to_json`."""
        factor = variables[node["variable"]].factor
        return cls(factor, node["centre"], node["spread"], *node["range"])

    def standardise(self, frame: Frame) -> np.ndarray:
        """Return (x − centre)/spread."""
        return (frame[self.factor] - self.centre) / self.spread

    def slope(self, frame: Frame, rates: Rates) -> np.ndarray:
        """Return the slope of `standardise` in a column."""
        rate = rates.get(self.factor, 0.0)
        if isinstance(rate, Factor):
            return frame[rate] / self.spread
        return np.full(len(frame[self.factor]), rate / self.spread)

    def outside(self, frame: Frame) -> np.ndarray:
        """Say which rows lie outside the range, by more than rounding."""
        slack = 1e-9 * (self.high - self.low)
        return (frame[self.factor] < self.low - slack) | (frame[self.factor] > self.high + slack)


def product(
    numbers: tuple[Number, ...], frame: Frame, rows: int, rates: Rates | None
) -> np.ndarray:
    """Multiply standardised numbers. With `rates`, return the slope of that product."""
    value, slope = np.ones(rows), np.zeros(rows)
    for number in numbers:
        x = number.standardise(frame)
        if rates is not None:
            slope = slope * x + value * number.slope(frame, rates)
        value *= x
    return value if rates is None else slope


def check_levels_are_groups(
    name: str, levels: tuple[str, ...], counts: np.ndarray, most: float
) -> None:
    """Refuse a category with one level, with more than `most`, or that names single rows."""
    rows = max(counts.sum(), len(counts))
    if len(levels) < 2:
        raise ValueError(
            f"{name!r} is constant (always {levels[0]!r}), so it cannot explain anything. "
            f"Leave it out of the formula."
        )
    # Pooling copes with many groups of one row, so long as some groups have more.
    share = 1.0 if most == math.inf else 0.75
    if len(levels) >= max(share * rows, 10):
        raise ValueError(
            f"{name!r} has {len(levels):,} levels in {rows:,.0f} rows, so it looks like an "
            f"identifier: the limit is fewer levels than {share:.0%} of the rows. Leave it out of "
            f"the formula, or group its levels more coarsely."
        )
    if len(levels) > most:
        raise ValueError(
            f"{name!r} has {len(levels):,} levels, and the limit here is {most:,}. "
            f"Use (1 | {name}), which pools any number, or leave it out."
        )
