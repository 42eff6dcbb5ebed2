"""The ``gp()`` term."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._terms import gp_prior
from bqr._terms.bases import Basis, choose_basis
from bqr._terms.factors import Number, Rates, product
from bqr._terms.formula import DIRECTIONS
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kernels import FOCUS_SPAN, Focus
from bqr._terms.kriging import Stencil, TermCovariance
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Extrapolation, Term

SPAN_IN_SDS = 12**0.5
"""Inputs are scaled so that a uniform one spans 1."""
_STEP = 1e-4
"""The step of a central difference, in standardised units. A smaller one magnifies rounding."""
FAR_SHARE = 0.5
"""A row is far when the data leave this share of the prior variance unexplained."""


@dataclass(frozen=True)
class GPTerm(Term):
    """One GP curve: a whole ``gp()``, or one level of its ``by=``.

    Attributes
    ----------
    family
        The name of the whole ``gp()``, without the level.
    numbers
        The inputs.
    automatic
        Whether the basis may be enlarged.
    period
        The period, in the input's units.
    amplitude, lengthscale
        The values that the formula fixes, if any: in the units of y, and standardised.
    by, level
        The category of a ``by=``, and the code of this curve's level.
    multipliers
        The z of ``z:gp(x)``, in which the curve is the coefficient of z.
    adaptive
        Whether the curve may be given foci.
    """

    family: str
    numbers: tuple[Number, ...]
    basis: Basis
    automatic: bool
    period: float | None = None
    amplitude: float | None = None
    lengthscale: np.ndarray | None = None
    by: Factor | None = None
    level: int = 0
    multipliers: tuple[Number, ...] = ()
    adaptive: bool = False
    monotone: str | None = None
    kind = "gp"

    @property
    def size(self) -> int:
        """One weight for each point of the basis."""
        return len(self.basis.points)

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The inputs, then the ``by=`` and the multiplier."""
        multipliers = tuple(number.factor for number in self.multipliers)
        return self.smooth_inputs + ((self.by,) if self.by else ()) + multipliers

    @property
    def smooth_inputs(self) -> tuple[Factor, ...]:
        """The inputs."""
        return tuple(number.factor for number in self.numbers)

    @property
    def effect_name(self) -> str:
        """The name without the level."""
        return self.family

    @property
    def fixed_hyperparameters(self) -> list[str]:
        """The amplitude and the lengthscale, where they are given."""
        given = {"amplitude": self.amplitude, "lengthscale": self.lengthscale}
        return [f"{self.name} {kind}" for kind, value in given.items() if value is not None]

    @property
    def basis_description(self) -> str:
        """The kind of basis, and its size."""
        return f"{self.basis.kind}, size {self.size}"

    @property
    def foci(self) -> list[tuple[float, float]]:
        """The range within two widths of each focus, cut to the data, in the input's units."""
        x = self.numbers[0]
        ends = [[c - 2 * w, c + 2 * w] for c, w, _ in sorted(self.basis.geometry.foci)]
        ends = np.clip(x.centre + x.spread * SPAN_IN_SDS * np.array(ends), x.low, x.high).tolist()
        return [(low, high) for low, high in ends]

    @property
    def direction(self) -> int:
        """The sign that ``monotone=`` asks for."""
        return DIRECTIONS[self.monotone] if self.monotone else 0

    @property
    def span(self) -> float:
        """The range of the standardised basis points, and at least 1. Skewness makes it larger."""
        return max(float(np.ptp(self.basis.points)), 1.0)

    def grid_size(self, span: float) -> float:
        """Ask for a few points for each wiggle or cycle."""
        if foci := self.basis.geometry.foci:
            return max(3 * self.size, 2 * self.span / min(focus.width for focus in foci))
        return 3 * self.size if self.period is None else 24 * span / self.period

    @property
    def width(self) -> int:
        """The width of the basis, doubled for a slope, which reads the GP at two points."""
        return self.basis.width * (1 if self.rates is None else 2)

    @property
    def mixing(self) -> np.ndarray:
        """The mixing of the basis."""
        return self.basis.mixing

    def rows(self, frame: Frame) -> np.ndarray | slice:
        """Select the rows that belong to this curve."""
        return slice(None) if self.by is None else np.flatnonzero(frame[self.by] == self.level)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """The ``by=``."""
        return (self.by,) if self.by else ()

    @property
    def block_range(self) -> range:
        """The curve's own level of the ``by=``."""
        return range(self.level, self.level + 1)

    def inputs(self, frame: Frame) -> np.ndarray:
        """Return the standardised inputs of this curve's rows."""
        return standardise(self.numbers, self.period, frame)[self.rows(frame)]

    def stencil(self, frame: Frame) -> Stencil:
        """Return how this curve's rows read the GP f, for the multiplier m.

        A row is m·f. With `rates` it is the slope m′f + m·f′, where f′ is a central difference.
        """
        x, rows, count = self.inputs(frame), self.rows(frame), len(frame[self.factors[0]])
        multiplier = product(self.multipliers, frame, count, None)[rows]
        if self.rates is None:
            return Stencil(x[None], multiplier[None])
        # The standardised inputs move at this velocity as the column grows.
        velocity = np.stack([n.slope(frame, self.rates)[rows] for n in self.numbers], axis=1)
        velocity *= self.numbers[0].spread / self.period if self.period else 1 / SPAN_IN_SDS
        speed = np.linalg.norm(velocity, axis=1)
        length = min([_STEP, *(0.01 * focus.width for focus in self.basis.geometry.foci)])
        step = length * velocity / np.maximum(speed, 1e-300)[:, None]
        mean = product(self.multipliers, frame, count, self.rates)[rows] / 2
        difference = multiplier * speed / (2 * length)
        return Stencil(np.array([x + step, x - step]), mean + np.array([difference, -difference]))

    def differentiated(self, rates: Rates) -> "GPTerm":
        """Refuse a curve that has no slope."""
        if self.basis.geometry.kernel == "matern12" and set(self.smooth_inputs) & set(rates):
            raise ValueError(
                f"{self.family} has kernel='matern12', whose curves are too rough to have a "
                f"slope. Fit it with a smoother kernel, such as the default."
            )
        return replace(self, rates=rates)

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the basis functions at the rows that the basis serves, and zeros elsewhere."""
        if training and self.by is None and not self.multipliers:
            return self.basis.local(self.inputs(frame))
        stencil, served = self.stencil(frame), np.arange(rows)[self.rows(frame)]
        if not training:
            covered = self.covers(stencil)
            stencil, served = stencil.take(covered), served[covered]
        columns, values = np.zeros((rows, self.width), dtype=np.int32), np.zeros((rows, self.width))
        for node, (x, weights) in enumerate(zip(*stencil, strict=True) if served.size else ()):
            entries = slice(node * self.basis.width, (node + 1) * self.basis.width)
            columns[served, entries], own = self.basis.local(x)
            values[served, entries] = own * weights[:, None]
        return columns, values

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Krige the rows that the basis does not cover."""
        stencil = self.stencil(frame)
        uncovered = np.flatnonzero(~self.covers(stencil))
        if not uncovered.size:
            return None
        rows, stencil = self.rows(frame), stencil.take(uncovered)
        rows = uncovered if isinstance(rows, slice) else rows[uncovered]
        kriging = self.basis.kriging(covariance)
        features, share = kriging(stencil)
        is_plain = self.rates is None and not self.multipliers
        unexplained = share if is_plain else kriging(Stencil.at(stencil.points[0]))[1]
        return Extrapolation(rows, features, share, unexplained > FAR_SHARE)

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw the GP given its weights, jointly over the rows."""
        root, own_sd = self.basis.kriging(covariance).remainder_root(self.stencil(frame))
        return normals(root.shape[1]) @ root.T + own_sd * normals(len(own_sd))

    def covers(self, stencil: Stencil) -> np.ndarray:
        """Say which rows the basis covers. Both points of a difference go by their midpoint."""
        return self.basis.covers(stencil.points.mean(axis=0))

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say where the inputs lie in a hole in the data, or, unless periodic, past its range."""
        rows, outside = self.rows(frame), np.zeros(len(frame[self.factors[0]]), dtype=bool)
        outside[rows] = self.basis.in_hole(self.inputs(frame))
        for number in self.multipliers + (self.numbers if self.period is None else ()):
            outside[rows] |= number.outside(frame)[rows]
        return outside

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Add a²·k(r), and any straight line or constant that the term holds."""
        gp_prior.add_prior(self, prior, place, hyperpriors)

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return the kernel that continues the fitted curve past its basis."""
        return gp_prior.covariance(self, curves)

    def mixed_covariance(self, parts: list[TermCovariance], shares: np.ndarray) -> TermCovariance:
        """Add up the covariances of several fits, in proportion to their shares."""
        return gp_prior.mixed_covariance(self, parts, shares)

    def interpolation(self, other: Term) -> np.ndarray | None:
        """Evaluate the other term's basis at this term's points."""
        assert isinstance(other, GPTerm)
        return None if other.basis is self.basis else other.basis.features(self.basis.points)

    def lengthscale_units(self) -> list[tuple[str, float]]:
        """Name each lengthscale's input, and give the size of its standardised unit."""
        if self.period is not None:
            return [("", self.period)]
        if len(self.numbers) == 1:
            unit, foci = self.numbers[0].spread * SPAN_IN_SDS, self.basis.geometry.foci
            # In these units a focus's lengthscale is the local one at its centre.
            at_foci = [
                (f"at focus {j}", unit * FOCUS_SPAN * f.width) for j, f in enumerate(foci, 1)
            ]
            return [("", unit), *at_foci]
        if self.basis.geometry.shared:
            return [("", SPAN_IN_SDS)]
        return [(number.factor.name, number.spread * SPAN_IN_SDS) for number in self.numbers]

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> "tuple[GPTerm, np.ndarray | None]":
        """Give log s and the skew the same term on a smaller basis."""
        return self.coarsened(basis_size)

    def coarsened(
        self, basis_size: Callable[[int, int], int]
    ) -> "tuple[GPTerm, np.ndarray | None]":
        """Return the term on fewer points, and the interpolation from those to all of them."""
        points, size = self.basis.points, basis_size(self.size, len(self.numbers))
        if size >= self.size:
            return self, None
        if size not in self._coarser:
            anchor = first_anchor(len(self.numbers), len(self.lengthscale_units()))
            coarse = self.resized(points, size, anchor)
            self._coarser[size] = coarse, coarse.basis.features(points)
        return self._coarser[size]

    @cached_property
    def _coarser(self) -> "dict[int, tuple[GPTerm, np.ndarray]]":
        """The results of `coarsened`, by size."""
        return {}

    def resized(self, distinct: np.ndarray, size: int, anchor: np.ndarray) -> "GPTerm":
        """Return the term on a basis of another size. The arguments are as in `choose_basis`."""
        return self.focused(self.basis.geometry.foci, distinct, size, anchor)

    def focused(
        self, foci: tuple[Focus, ...], distinct: np.ndarray, size: int, lengthscale: np.ndarray
    ) -> "GPTerm":
        """Return the term with other foci, on a basis that follows them."""
        geometry = self.basis.geometry._replace(foci=foci)
        return replace(
            self, basis=choose_basis(geometry, distinct, size, lengthscale, self.monotone)
        )

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its inputs, options and basis."""
        return {
            "family": self.family,
            "numbers": [number.to_json(positions) for number in self.numbers],
            "by": self.by and {"variable": positions[self.by], "level": self.level},
            "multipliers": [number.to_json(positions) for number in self.multipliers],
            "monotone": self.monotone,
            "period": self.period,
            "fixed_amplitude": self.amplitude,
            "fixed_lengthscale": None if self.lengthscale is None else self.lengthscale.tolist(),
            "basis": {"automatic": self.automatic} | self.basis.to_json(),
        }

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "GPTerm":
        """Undo `to_json`."""
        by, lengthscale = node["by"], node["fixed_lengthscale"]
        return cls(
            name=node["name"],
            family=node["family"],
            numbers=tuple(Number.from_json(entry, variables) for entry in node["numbers"]),
            basis=Basis.from_json(node["basis"]),
            automatic=node["basis"]["automatic"],
            period=node["period"],
            amplitude=node["fixed_amplitude"],
            lengthscale=None if lengthscale is None else np.array(lengthscale),
            by=variables[by["variable"]].factor if by else None,
            level=by["level"] if by else 0,
            monotone=node.get("monotone"),
            multipliers=tuple(Number.from_json(n, variables) for n in node.get("multipliers", ())),
        )


def first_anchor(inputs: int, lengthscales: int) -> np.ndarray:
    """Return the lengthscales by which to place a basis, before any have been learnt."""
    return np.full(lengthscales, 0.5 * inputs**0.5)


def standardise(numbers: tuple[Number, ...], period: float | None, frame: Frame) -> np.ndarray:
    """Return the inputs as the kernel reads them: in spans, or as a phase."""
    if period is None:
        return np.stack([number.standardise(frame) for number in numbers], axis=1) / SPAN_IN_SDS
    cycles = (frame[numbers[0].factor] - numbers[0].centre) / period
    # Rounded, so that the same phase in two cycles is one input.
    return (np.round(cycles % 1, 9) % 1)[:, None]
