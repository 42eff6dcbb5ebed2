"""What y can be, and how it is made from a continuous latent value u.

    y = T(u + offset),    T = cut at the bounds ∘ round down, for counts ∘ the link's inverse.

T never falls, so it maps each quantile of u to the same quantile of y, and a row says that u lies
in the interval T⁻¹(y). Rows in a mass at a bound are set apart, and say nothing of u.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bqr._data.censoring import stand_in
from bqr._data.expressions import Factor
from bqr._data.link import Link
from bqr._data.rows import Rows
from bqr._data.variables import Frame

LOWER, UPPER = range(2)
"""The two sides."""


@dataclass(frozen=True)
class Domain:
    """The `bounds` of y, whether it is `discrete`, and which bounds hold `masses`.

    `asked_link` is the user's. If that is the identity, counts, masses and shares may still be
    modelled on a `link` that suits them. A continuous y at or outside `limits` only says that u is
    beyond them. The `offsets` are added to u. A discrete y is a multiple of `step`.
    """

    bounds: tuple[float, float] = (-np.inf, np.inf)
    discrete: bool = False
    masses: tuple[bool, bool] = (False, False)
    asked_link: str = "identity"
    link: Link = Link()  # noqa: RUF009
    limits: tuple[float, float] = (-np.inf, np.inf)
    offsets: tuple[Factor, ...] = ()
    step: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether y is u."""
        return self.is_only_cut and not np.isfinite(self.bounds).any()

    @property
    def is_only_cut(self) -> bool:
        """Whether y is u, cut at any bounds."""
        return self.link.is_identity and not (self.has_ties or self.offsets)

    @property
    def has_ties(self) -> bool:
        """Whether y has counts or a mass."""
        return self.discrete or any(self.masses)

    @property
    def hides_link(self) -> bool:
        """Whether the terms are to be reported on the scale of y, but are not modelled on it."""
        return self.asked_link == "identity" and (self.has_ties or not self.link.is_identity)

    @property
    def inner_bounds(self) -> tuple[float, float]:
        """The bounds of the rows that lie in no mass."""
        steps = [self.step * (self.discrete and has_mass) for has_mass in self.masses]
        return self.bounds[LOWER] + steps[LOWER], self.bounds[UPPER] - steps[UPPER]

    def offset(self, frame: Frame) -> Any:
        """Add up the offsets of some rows."""
        return sum((frame[factor] for factor in self.offsets), 0.0)

    def floor(self, y: np.ndarray) -> np.ndarray:
        """Round down to the grid of a discrete y."""
        whole = np.floor(y)
        return whole if self.step == 1 else self.step * np.floor(whole / self.step)

    def from_latent(self, u: np.ndarray) -> np.ndarray:
        """Return T(u), for a u that includes any offset."""
        y = self.link.inverse(u)
        return np.clip(self.floor(y) if self.discrete else y, *self.inner_bounds)

    def threshold(self, y: np.ndarray) -> np.ndarray:
        """Return the u, with any offset, at which T passes y. So P(T(U) ≤ y) = P(U ≤ u)."""
        low, high = self.inner_bounds
        u = self.link(self.floor(y) + self.step if self.discrete else y)
        return np.where(y < low, -np.inf, np.where(y >= high, np.inf, u))

    def cells(self, ends: np.ndarray) -> np.ndarray:
        """Widen each exact y that has a probability of its own to (just below y, y]."""
        is_tied = (ends[0] == ends[1]) & (self.discrete | np.isin(ends[1], self.bounds))
        if not is_tied.any():
            return ends
        return np.array([np.where(is_tied, np.nextafter(ends[0], -np.inf), ends[0]), ends[1]])

    def in_mass(self, rows: Rows, side: int) -> np.ndarray:
        """Mark the rows of one side's mass."""
        return (rows.intervals == self.bounds[side]).all(axis=0) & self.masses[side]

    def latent_rows(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Return the rows that lie in no mass, as intervals of u, and a mask that finds them."""
        inner = ~(self.in_mass(rows, LOWER) | self.in_mass(rows, UPPER))
        if self.is_only_cut and not np.isfinite(self.limits).any():
            return rows, inner
        rows = rows.where(inner)
        ends, offset = self.latent_intervals(rows.intervals), self.offset(rows.frame)
        # An open interval has its stand-in at its finite end, or at zero if it has none.
        y, is_exact = np.nan_to_num(stand_in(ends)), ends[0] == ends[1]
        # A closed one has it at its middle in y. Under a power near zero, the middle in u of an
        # interval from 0 lies far below every other row, and would set the scale of the priors.
        is_closed = np.isfinite(ends).all(axis=0) & ~is_exact
        y[is_closed] = self.link(self.link.inverse(ends[:, is_closed]).mean(axis=0))
        return replace(rows, y=y - offset, ends=None if is_exact.all() else ends - offset), inner

    def latent_intervals(self, ends: np.ndarray) -> np.ndarray:
        """Map intervals of y, of shape (2, rows), to those of u with any offset."""
        if self.discrete:
            # A count at a bound keeps its own cell, so that its quantiles stay within that.
            return self.link(self.floor(self.cells(ends)) + self.step)
        low, high = self.limits
        below, above = ends[1] <= low, ends[0] >= high
        first = np.where(below | (ends[0] <= low), -np.inf, self.link(np.minimum(ends[0], high)))
        last = np.where(above | (ends[1] >= high), np.inf, self.link(np.maximum(ends[1], low)))
        return np.array([first, last])

    def side_rows(self, side: int, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Return rows that say only whether a latent value is above zero, for one side's mass.

        It is above zero outside the lower mass, or within the upper one. The upper mass is that of
        the rows which are not in the lower.
        """
        used = ~self.in_mass(rows, LOWER) | (side == LOWER)
        rows = rows.where(used)
        is_above = self.in_mass(rows, side) == (side == UPPER)
        ends = np.where(is_above, [[0.0], [np.inf]], [[-np.inf], [0.0]])
        return replace(rows, y=np.where(is_above, 1.0, -1.0), ends=ends), used

    def describe(self, y: str) -> str:
        """Say in one line how y was read, and which arguments change that."""
        grid = "whole numbers" if self.step == 1 else f"multiples of {self.step:g}"
        (low, high), parts = self.bounds, [grid if self.discrete else "continuous"]
        if np.isfinite(low) and np.isfinite(high):
            parts.append(f"from {low:g} to {high:g}")
        elif np.isfinite(low) or np.isfinite(high):
            parts.append(f"at least {low:g}" if np.isfinite(low) else f"at most {high:g}")
        else:
            parts.append("with no bounds")
        if ends := [f"{end:g}" for end, has in zip(self.bounds, self.masses, strict=True) if has]:
            parts.append(f"with a separate chance of being exactly {' or '.join(ends)}")
        if not self.link.is_identity:
            parts.append(f"modelled on the scale {self.link.describe(y)}")
        return (
            f"{y} was read as {', '.join(parts)}. Set bounds=, discrete= or link= to change that."
        )

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe it for a saved fit, giving each offset by its variable's position."""
        return {
            "bounds": np.array(self.bounds),
            "discrete": self.discrete,
            "masses": list(self.masses),
            "asked_link": self.asked_link,
            "link": np.array(self.link),
            "limits": np.array(self.limits),
            "offsets": [positions[factor] for factor in self.offsets],
            "step": self.step,
        }

    @classmethod
    def from_json(cls, node: dict[str, Any], factors: list[Factor]) -> "Domain":
        """Undo `to_json`."""
        return cls(
            tuple(node["bounds"].tolist()),
            node["discrete"],
            tuple(node["masses"]),
            node["asked_link"],
            Link(*node["link"].tolist()),
            tuple(node["limits"].tolist()),
            tuple(factors[position] for position in node["offsets"]),
            node["step"],
        )
