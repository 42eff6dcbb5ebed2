"""A parsed formula: its response, and a specification of each term, before any data are seen."""

from typing import Any, NamedTuple

from bqr._data.censoring import Censoring
from bqr._data.expressions import Factor

DIRECTIONS = {"increasing": 1, "decreasing": -1}


class LinearSpec(NamedTuple):
    """A product of numbers and categories. With no factors, it is the intercept."""

    factors: tuple[Factor, ...]


class GPSpec(NamedTuple):
    """``gp(...)``, with its options in the user's units, times any `multipliers`."""

    inputs: tuple[Factor, ...]
    kernel: str = "matern52"
    lengthscale: Any = None
    amplitude: Any = None
    period: Any = None
    by: Factor | None = None
    basis: str | int = "auto"
    shared: bool = False
    adaptive: bool | None = None
    monotone: str | None = None
    multipliers: tuple[Factor, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor that the term reads."""
        return self.inputs + ((self.by,) if self.by else ()) + self.multipliers

    @property
    def can_adapt(self) -> bool:
        """Whether the lengthscale could vary along the input, by means of foci."""
        return len(self.inputs) == 1 and self.period is None and self.lengthscale is None

    @property
    def name(self) -> str:
        """The name that users see."""
        parts = [factor.name for factor in self.inputs]
        if self.period is not None:
            parts.append(f"period={self.period}")
        if self.by:
            parts.append(f"by={self.by.name}")
        return ":".join([*(factor.name for factor in self.multipliers), f"gp({', '.join(parts)})"])


class GroupSpec(NamedTuple):
    """``(... | g)``: for each group a height, some slopes, and perhaps a curve."""

    grouping: tuple[Factor, ...]
    slopes: tuple[Factor, ...] = ()
    curve: GPSpec | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor that the term reads."""
        return self.slopes + (self.curve.inputs if self.curve else ()) + self.grouping


class OffsetSpec(NamedTuple):
    """``offset(x)``: a number that is added to the other terms, with no coefficient."""

    factor: Factor

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The one factor that the term reads."""
        return (self.factor,)


class AutoSpec(NamedTuple):
    """``auto(a)`` or ``auto(a, b)``, with a period or None for each input.

    `is_found` says that the term comes from the ``.``, and was not written by the user.
    """

    inputs: tuple[Factor, ...]
    periods: tuple[Any, ...]
    is_found: bool = False

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The inputs."""
        return tuple(dict.fromkeys(self.inputs))


TermSpec = LinearSpec | GroupSpec | GPSpec | OffsetSpec | AutoSpec


class Dot(NamedTuple):
    """The text of a formula with a ``.``: its `response`, and its other, `written` terms.

    `removed` names the columns that the user subtracts. `note` says which others are unusable.
    """

    response: str
    written: tuple[str, ...]
    removed: tuple[str, ...]
    note: str = ""


class Formula(NamedTuple):
    """A parsed formula. With `censoring`, `response` is the first argument of its function."""

    text: str
    response: Factor
    terms: tuple[TermSpec, ...]
    censoring: Censoring | None = None
    offsets: tuple[Factor, ...] = ()
    dot: Dot | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the formula has a ``.`` or an ``auto()``."""
        return self.dot is not None or any(isinstance(term, AutoSpec) for term in self.terms)

    @property
    def inputs(self) -> dict[Factor, bool]:
        """Each factor that the terms read, and whether one of them needs it to be a number."""
        curves = [term for term in self.terms if isinstance(term, GPSpec)]
        numeric = {factor for term in curves for factor in term.inputs + term.multipliers}
        groups = [term for term in self.terms if isinstance(term, GroupSpec)]
        numeric |= {f for term in groups for f in term.factors if f not in term.grouping}
        for term in (term for term in self.terms if isinstance(term, AutoSpec)):
            numeric |= {f for f, p in zip(term.inputs, term.periods, strict=True) if p is not None}
        read = {factor: factor in numeric for term in self.terms for factor in term.factors}
        return read | dict.fromkeys(self.offsets, True)
