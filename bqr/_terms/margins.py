"""Margins: the basis functions of one input, from which ``auto()`` terms are built.

Each function has a *degree*, which grows with its roughness, and they are listed by degree. So a
smaller basis is the start of a larger one. The functions have a mean of about zero and a variance
of about 1 over the training rows, and are zero where the input is missing. Arrays have the axes
(function, row).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bqr._data.expressions import Factor, quote
from bqr._data.variables import Frame, Variable, gap_key
from bqr._terms.factors import Number, Rates

_PROBES = (np.arange(200) + 0.5) / 200
_WIDTHS = np.geomspace(0.02, 2, 9)
_LEAST_GAIN = 0.4
"""The gain in mean log density for which an input is warped.

A normal input gains less, so a straight line in it stays straight.
"""
_CENTRED_DEGREES = 12
"""Functions up to this degree have their means subtracted. Rougher ones have means near zero."""
_RUN_ON = 0.25
"""Past the data a curve goes on for about this share of their range, and then levels off."""


@dataclass(frozen=True)
class Curve:
    """A line in u, then sin(πu), sin(2πu), …, where u runs from 0 to 1 over the training rows.

    The sines are the eigenfunctions of a cubic smoothing spline. u is a line in x or, if x is
    skewed or has long tails, in asinh((x − centre)/width). `warp` has that centre and width, for an
    x that is scaled to run from 0 to 1. `means` has the training means of the first functions.
    """

    number: Number
    most_degree: int
    warp: tuple[float, ...] = ()
    means: tuple[float, ...] = ()
    period = None

    @classmethod
    def learn(cls, factor: Factor, values: np.ndarray, counts: np.ndarray) -> "Curve":
        """Measure an input, from the rows that have it."""
        number = Number.learn(factor, values, counts)
        distinct, codes = np.unique(values, return_inverse=True)
        totals, shares = np.bincount(codes, counts), (distinct - number.low) / np.ptp(distinct)
        curve = cls(number, len(distinct) - 1, _evenest_warp(shares, totals))
        means = curve.functions({factor: _probes(distinct, totals)}, _CENTRED_DEGREES).mean(axis=1)
        return replace(curve, means=tuple(means.tolist()))

    @property
    def factor(self) -> Factor:
        """The input."""
        return self.number.factor

    def degrees(self, highest: int) -> np.ndarray:
        """Return each function's degree. The line has 1, and sin(kπu) has k + 1."""
        return np.arange(1, min(highest, self.most_degree) + 1)

    def functions(self, frame: Frame, highest: int, rates: Rates | None = None) -> np.ndarray:
        """Evaluate the functions or, with `rates`, their slopes in a column."""
        u, speed = self._position(frame, rates)
        inside = np.clip(u, 0, 1)
        past = np.tanh((u - inside) / _RUN_ON)
        u, k = inside + _RUN_ON * past, self.degrees(highest) - 1
        found = np.empty((len(k), len(u)))
        # The line has unit variance for a uniform input, or for one with two equally common values.
        line = 12**0.5 if self.most_degree > 1 else 2.0
        if rates is None:
            found[0], found[1:] = line * u, 2**0.5 * _sines(np.pi * u, len(k) - 1)
        else:
            found[0], waves = line, np.pi * k[1:, None]
            found[1:] = 2**0.5 * waves * np.cos(waves * u)
            found *= speed * (1 - past**2)
        # sin(πu) varies little about its mean, so it is doubled.
        found[1:2] *= 2
        if rates is None:
            found[: len(self.means)] -= np.array(self.means)[: len(k), None]
        return _without_gaps(found, frame, self.factor)

    def remainder(self, frame: Frame, rates: Rates | None) -> np.ndarray:
        """Return the sd, in amplitudes, of what the functions leave unexplained past the data."""
        u, speed = self._position(frame, rates)
        past = np.tanh(u - np.clip(u, 0, 1))
        return 2 * np.abs(past if rates is None else speed * (1 - past**2) * (past != 0))

    def remainder_labels(self, frame: Frame) -> np.ndarray:
        """Label the rows by their side of the data. Each side has one `remainder`."""
        x = frame[self.factor]
        return (x > self.number.high) * 1.0 - (x < self.number.low)

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say which rows lie outside the range of the training data."""
        return self.number.outside(frame)

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe the margin for a saved fit."""
        own = {"most_degree": self.most_degree, "warp": self.warp, "means": self.means}
        return self.number.to_json(positions) | own

    def _position(self, frame: Frame, rates: Rates | None) -> tuple[np.ndarray, Any]:
        """Return u, and its slope in a column."""
        number = self.number
        v, speed = (frame[self.factor] - number.low) / (span := number.high - number.low), 0.0
        if rates is not None:
            speed = number.slope(frame, rates) * number.spread / span  # type: ignore[assignment]
        if not self.warp:
            return v, speed
        centre, width = self.warp
        first, last = np.arcsinh((np.array([0, 1]) - centre) / width)
        u = (np.arcsinh((v - centre) / width) - first) / (last - first)
        return u, speed if rates is None else speed / np.hypot(v - centre, width) / (last - first)


@dataclass(frozen=True)
class Cycle:
    """The cosine and the sine of each harmonic of a `period`. A harmonic's number is its degree."""

    factor: Factor
    period: float
    most_degree: int

    def degrees(self, highest: int) -> np.ndarray:
        """Return the degree of each function up to `highest`."""
        return np.arange(1, min(highest, self.most_degree) + 1).repeat(2)

    def functions(self, frame: Frame, highest: int, rates: Rates | None = None) -> np.ndarray:
        """Evaluate the functions or, with `rates`, their slopes in a column."""
        k = self.degrees(highest)[:, None]
        angles = 2 * np.pi * k * (frame[self.factor] / self.period % 1)
        angles[1::2] -= np.pi / 2
        if rates is None:
            return _without_gaps(2**0.5 * np.cos(angles), frame, self.factor)
        rate = rates.get(self.factor, 0.0)
        speed = 2 * np.pi / self.period * (frame[rate] if isinstance(rate, Factor) else rate)
        return _without_gaps(-(2**0.5) * k * speed * np.sin(angles), frame, self.factor)

    def remainder(self, frame: Frame, rates: Rates | None) -> np.ndarray:
        """Return zeros, since a cycle has no end to go past."""
        return self.remainder_labels(frame)

    def remainder_labels(self, frame: Frame) -> np.ndarray:
        """Give all rows one label."""
        return np.zeros(len(frame[self.factor]))

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say that no row is outside."""
        return False

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe the margin for a saved fit."""
        own = {"period": self.period, "most_degree": self.most_degree}
        return {"variable": positions[self.factor]} | own


@dataclass(frozen=True)
class Levels:
    """A centred indicator for each of some `values`, which ascend and have these `shares` of rows.

    The values are a category's codes, or those of a number that acts as a label. Two levels need
    only one function. With `has_gap_level`, a missing value is one of the levels.
    """

    factor: Factor
    values: np.ndarray
    shares: np.ndarray
    has_gap_level: bool = False
    period = None
    most_degree = 1

    @classmethod
    def learn(
        cls, variable: Variable, values: np.ndarray, counts: np.ndarray, most: int
    ) -> "Levels":
        """Keep the commonest levels."""
        distinct, codes = np.unique(values, return_inverse=True)
        shares = np.bincount(codes, counts) / counts.sum()
        kept = np.sort(np.argsort(-shares, kind="stable")[:most])
        has_gap_level = bool(variable.levels) and variable.has_gaps
        return cls(variable.factor, distinct[kept], shares[kept], has_gap_level)

    def degrees(self, highest: int) -> np.ndarray:
        """Give every function the degree 1."""
        return np.ones(1 if self._is_binary else len(self.values), dtype=int)

    def functions(self, frame: Frame, highest: int, rates: Rates | None = None) -> np.ndarray:
        """Evaluate the functions, which have no slope. A value that is not listed gives zeros."""
        x, count = frame[self.factor], len(self.degrees(1))
        if rates is not None:
            return np.zeros((count, len(x)))
        found = (x == self.values[:count, None]) - self.shares[:count, None]
        found[:, ~self._is_listed(frame)] = 0
        found = 2 * found if self._is_binary else found
        return found if self.has_gap_level else _without_gaps(found, frame, self.factor)

    def remainder(self, frame: Frame, rates: Rates | None) -> np.ndarray:
        """Leave unexplained the whole effect of a value that is not listed."""
        return ~self._is_listed(frame) * float(rates is None)

    def remainder_labels(self, frame: Frame) -> np.ndarray:
        """Label the rows by their values, if those are not listed."""
        return np.where(self._is_listed(frame), self.values[0], frame[self.factor])

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say that no row is outside."""
        return False

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe the margin for a saved fit."""
        own = {"values": self.values.tolist(), "shares": self.shares.tolist()}
        return {"variable": positions[self.factor], "has_gap_level": self.has_gap_level} | own

    @property
    def _is_binary(self) -> bool:
        return len(self.values) == 2 and self.shares.sum() > 1 - 1e-9

    def _is_listed(self, frame: Frame) -> np.ndarray:
        x = frame[self.factor]
        return self.values.take(self.values.searchsorted(x), mode="clip") == x


Margin = Curve | Cycle | Levels


def margin_from_json(node: dict[str, Any], variables: list[Variable]) -> Margin:
    """Undo a margin's `to_json`."""
    factor = variables[node["variable"]].factor
    if "period" in node:
        return Cycle(factor, node["period"], node["most_degree"])
    if "values" in node:
        values, shares = np.array(node["values"]), np.array(node["shares"])
        return Levels(factor, values, shares, node["has_gap_level"])
    number = Number.from_json(node, variables)
    return Curve(number, node["most_degree"], tuple(node["warp"]), tuple(node["means"]))


def is_number_as_label(margin: Margin) -> bool:
    """Say whether a margin gives each value of a number an effect of its own."""
    return isinstance(margin, Levels) and margin.values.dtype.kind == "f"


def spelling(margins: tuple[Margin, ...], *, quoted: bool) -> str:
    """Write a term of some margins as a formula does. Only a formula needs names `quoted`."""
    parts = []
    for margin in margins:
        factor = margin.factor
        name = quote(factor.name) if quoted and not factor.expression.operation else factor.name
        parts.append(f"C({name})" if factor.categorical or is_number_as_label(margin) else name)
    periods = ["None" if m.period is None else f"{m.period:.10g}" for m in margins]
    if any(margin.period for margin in margins):
        parts.append(f"period=({', '.join(periods)})" if periods[1:] else f"period={periods[0]}")
    return f"auto({', '.join(parts)})"


def _without_gaps(functions: np.ndarray, frame: Frame, factor: Factor) -> np.ndarray:
    if (gaps := frame.get(gap_key(factor))) is not None:
        functions[:, gaps] = 0
    return functions


def _sines(angles: np.ndarray, count: int) -> np.ndarray:
    """Return sin kθ for k from 1, by sin (k + 1)θ = 2 cos θ sin kθ − sin (k − 1)θ."""
    found = np.zeros((count + 1, len(angles)))
    if count:
        found[1], two_cosines = np.sin(angles), 2 * np.cos(angles)
        for k in range(1, count):
            np.subtract(two_cosines * found[k], found[k - 1], out=found[k + 1])
    return found[1:]


def _probes(distinct: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return evenly spaced quantiles."""
    cumulative = np.cumsum(weights)
    return distinct[cumulative.searchsorted(_PROBES * cumulative[-1])]


def _evenest_warp(distinct: np.ndarray, totals: np.ndarray) -> tuple[float, ...]:
    """Return the centre and the width under which values from 0 to 1 are most nearly uniform.

    That maximises the mean of log du/dx. Ties count by their square root, since a basis gains
    nothing by stretching a single value.
    """
    if len(distinct) < 4:
        return ()
    v = _probes(distinct, np.sqrt(totals))
    centres = np.array([0, *v[[50, 100, 149]], 1])[:, None]
    widths = np.maximum(_WIDTHS * (v[179] - v[20]), np.diff(distinct).min())
    ranges = np.arcsinh((1 - centres) / widths) + np.arcsinh(centres / widths)
    gains = -np.log(np.hypot(v[:, None, None] - centres, widths) * ranges).mean(axis=0)
    i, j = np.unravel_index(gains.argmax(), gains.shape)
    return (float(centres[i, 0]), float(widths[j])) if gains[i, j] > _LEAST_GAIN else ()
