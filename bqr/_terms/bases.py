"""Bases: a GP is represented by its values u at some points, and is interpolated between them.

The prior of u is the kernel's own, and the interpolation does not depend on θ. So the features are
built once, and learning θ never touches the rows. Inputs here are standardised.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import BSpline
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bqr._maths.linalg import chunks, pivoted_cholesky, row_norms, thin
from bqr._terms.kernels import JITTER, Focus, Geometry
from bqr._terms.kriging import Kriging, TermCovariance

_MOST_CANDIDATES = 4000
_LEAST_HOLE = 0.1
_GAP_POINTS = 24


def distinct_rows(x: np.ndarray) -> np.ndarray:
    """Return the distinct inputs, sorted, so that nothing depends on row order or repeats."""
    return np.unique(x)[:, None] if x.shape[1] == 1 else np.unique(x, axis=0)


@dataclass(frozen=True)
class Basis:
    """The exact GP: a point at each distinct training input."""

    geometry: Geometry
    points: np.ndarray

    kind = "exact"

    @property
    def width(self) -> int:
        """The number of entries in a row of `local`."""
        return 1

    @property
    def mixing(self) -> np.ndarray:
        """The matrix that turns u into the coefficients of the `local` functions."""
        return np.eye(len(self.points))

    def local(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and values of the features, at training inputs or those it `covers`.

        The points of a large table come from a sample, so each row takes the nearest.
        """
        if x.shape[1] > 1:
            return KDTree(self.points).query(x)[1][:, None], np.ones((len(x), 1))
        points = self.points[:, 0]
        after = np.minimum(np.searchsorted(points, x), len(points) - 1)
        before = np.maximum(after - 1, 0)
        return np.where(x - points[before] < points[after] - x, before, after), np.ones((len(x), 1))

    def covers(self, x: np.ndarray) -> np.ndarray:
        """Say at which new inputs `local` holds. The others are kriged."""
        return np.zeros(len(x), dtype=bool)

    def in_hole(self, x: np.ndarray) -> np.ndarray:
        """Say which inputs are much further from every point than points are from each other."""
        hole = ~self.covers(x)
        if hole.any():
            nearest = cdist(self._unfocused(x[hole]), self._unfocused(self.points))
            hole[hole] = nearest.min(axis=1) > self._hole_radius
        return hole

    def _unfocused(self, x: np.ndarray) -> np.ndarray:
        """Return the kernel's coordinates of some inputs, without those of any foci."""
        return self.geometry._replace(foci=()).embed(x)

    @cached_property
    def _hole_radius(self) -> float:
        points = self._unfocused(self.points)
        if len(points) < 2:
            return _LEAST_HOLE
        spacing = np.sort(np.partition(cdist(points, points), 1, axis=1)[:, 1])
        return max(2 * spacing[int(0.8 * (len(points) - 1))], _LEAST_HOLE)

    def kriging(self, covariance: TermCovariance) -> Kriging:
        """Return the rule for inputs that the basis does not cover."""
        return Kriging(self.geometry, self.points, covariance)

    def features(self, x: np.ndarray) -> np.ndarray:
        """Return the features of training inputs, as an array."""
        columns, values = self.local(x)
        local = np.zeros((len(x), len(self.points)))
        local[np.arange(len(x))[:, None], columns] = values
        return local @ self.mixing

    def error(self, x: np.ndarray, lengthscale: np.ndarray) -> float:
        """Return the mean variance of the interpolation's error f(x) − bᵀu, at unit amplitude.

        For the features b and the correlations k between x and the points, it is 1 − 2bᵀk + bᵀKb.
        """
        b = self.features(x)
        both = self.geometry.correlation(np.vstack([x, self.points]), self.points, lengthscale)
        return 1 + float(np.vdot(b, b @ both[len(x) :] - 2 * both[: len(x)])) / len(x)

    def to_json(self) -> dict[str, Any]:
        """Describe its geometry and its arrays, for a saved fit."""
        name = next(name for name, kind in _SAVED_TYPES.items() if type(self) is kind)
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {"type": name} | self.geometry._asdict() | arrays

    @staticmethod
    def from_json(node: dict[str, Any]) -> "Basis":
        """Undo `to_json`."""
        kind = _SAVED_TYPES[node["type"]]
        foci = tuple(Focus(*focus) for focus in node.get("foci", ()))
        geometry = Geometry(node["kernel"], node["period"], node["shared"], foci)
        return kind(geometry, *(node[field.name] for field in fields(kind)[1:]))


@dataclass(frozen=True)
class SplineBasis(Basis):
    """One input: a spline through knots. `filled` marks the intervals with data inside them."""

    filled: np.ndarray

    kind = "spline"

    @classmethod
    def through(
        cls, geometry: Geometry, distinct: np.ndarray, size: int, lengthscale: np.ndarray
    ) -> "SplineBasis":
        """Put knots on inputs, half spread by rank and half by the kernel's distance.

        Since knots are inputs, a gap in the data is one empty interval, which is then kriged.
        """
        x = distinct[:, 0]
        if geometry.foci:
            steps = np.diff(geometry.embed(distinct) / lengthscale, axis=0)
            x = np.append(0, np.sqrt(row_norms(steps)).cumsum())
        position = np.linspace(0, 1, len(x)) + (x - x[0]) / (x[-1] - x[0])
        middles = (position[1:] + position[:-1]) / 2
        # The offset keeps rounding noise from choosing between two inputs of a regular grid.
        chosen = np.unique(np.searchsorted(middles, np.linspace(0, 2, size) + 1e-11))
        # Two knots that differ only by rounding would give the spline a huge slope between them.
        knots = distinct[chosen, 0]
        (twins,) = np.nonzero(np.diff(knots) < 1e-10 * np.maximum(np.abs(knots[1:]), 1e-3))
        chosen = np.delete(chosen, np.maximum(twins, 1))
        return cls(geometry, distinct[chosen], np.diff(chosen) > 1)

    @property
    def width(self) -> int:
        """The spline's order: 4 for a cubic, or 2 for Matérn ½, whose own interpolant is linear."""
        return 2 if self.geometry.kernel == "matern12" or len(self.points) < 4 else 4

    @cached_property
    def mixing(self) -> np.ndarray:  # type: ignore[override]
        """The inverse of the B-splines' values at the knots."""
        size = len(self.points)
        at_knots = BSpline.construct_fast(self._breaks, np.eye(size), self.width - 1)
        return np.linalg.inv(at_knots(self.points[:, 0]))

    @cached_property
    def _breaks(self) -> np.ndarray:
        """The not-a-knot sequence, which gives as many B-splines as there are knots."""
        knots, skip = self.points[:, 0], self.width // 2
        return np.concatenate(
            [[knots[0]] * self.width, knots[skip:-skip], [knots[-1]] * self.width]
        )

    def local(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the B-splines that are not zero at each input."""
        matrix = BSpline.design_matrix(x[:, 0], self._breaks, self.width - 1, extrapolate=True)
        return matrix.indices.reshape(len(x), -1), matrix.data.reshape(len(x), -1)

    def features(self, x: np.ndarray) -> np.ndarray:
        """Return the features as an array."""
        return BSpline.construct_fast(self._breaks, self.mixing, self.width - 1)(x[:, 0])

    def covers(self, x: np.ndarray) -> np.ndarray:
        """Cover the intervals that hold data. Matérn ½ is too rough for that, and is kriged."""
        if self.geometry.kernel == "matern12":
            return super().covers(x)
        return self._covered_edges.searchsorted(x[:, 0]) & 1 == 1

    @cached_property
    def _covered_edges(self) -> np.ndarray:
        """The start and the end of each run of `filled` intervals, in turn."""
        return self.points[np.diff(self.filled, prepend=False, append=False), 0]


@dataclass(frozen=True)
class MonotoneBasis(SplineBasis):
    """A spline that covers every input, since kriging would not keep a curve monotone.

    It has knots in the gaps of the data too, and goes on straight past the ends. `filled` marks the
    intervals that have a row near their middle.
    """

    @classmethod
    def through(
        cls, geometry: Geometry, distinct: np.ndarray, size: int, lengthscale: np.ndarray
    ) -> "MonotoneBasis":
        """Place knots as in any spline, with some more inputs in each wide gap."""
        x = distinct[:, 0]
        step = (x[-1] - x[0]) / _GAP_POINTS
        gaps = np.flatnonzero(np.diff(x) > 2 * step)
        more = [np.linspace(x[j], x[j + 1], int((x[j + 1] - x[j]) / step) + 1)[1:-1] for j in gaps]
        inputs = np.sort(np.concatenate([x, *more]))[:, None]
        knots = SplineBasis.through(geometry, inputs, size, lengthscale).points
        points = inputs if len(inputs) <= size else knots
        middles = (points[1:, 0] + points[:-1, 0]) / 2
        after = np.searchsorted(x, middles)
        nearest = np.minimum(x[after] - middles, middles - x[after - 1])
        filled = nearest < max(2 * np.quantile(np.diff(x), 0.8), step)
        return cls(geometry, points, filled)

    def local(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the B-splines, continued in a straight line past the ends.

        The slope at an end is a multiple of the difference between the two outermost coefficients.
        """
        inside = np.clip(x, self.points[0], self.points[-1])
        columns, values = super().local(inside)
        past, breaks, degree = (x - inside)[:, 0], self._breaks, self.width - 1
        before = degree * np.minimum(past, 0) / (breaks[degree + 1] - breaks[0])
        after = degree * np.maximum(past, 0) / (breaks[-1] - breaks[-degree - 2])
        values[:, :2] += np.outer(before, [-1, 1])
        values[:, -2:] += np.outer(after, [-1, 1])
        return columns, values

    def covers(self, x: np.ndarray) -> np.ndarray:
        """Cover every input."""
        return np.ones(len(x), dtype=bool)

    def in_hole(self, x: np.ndarray) -> np.ndarray:
        """Say which inputs lie between knots that have no row near them."""
        return ~self.filled[np.searchsorted(self.points[1:-1, 0], x[:, 0])]


@dataclass(frozen=True)
class InducingBasis(Basis):
    """Several inputs: the kernel's own interpolant, at a held lengthscale called the anchor."""

    anchor: np.ndarray

    kind = "inducing points"

    @classmethod
    def among(
        cls, geometry: Geometry, distinct: np.ndarray, size: int, anchor: np.ndarray
    ) -> "InducingBasis":
        """Pick inputs one by one, each the least well predicted from those before it."""
        pool = thin(distinct, _MOST_CANDIDATES)
        pivots, _ = pivoted_cholesky(
            np.ones(len(pool)),
            lambda j: geometry.correlation(pool[j : j + 1], pool, anchor)[0],
            size,
            100 * JITTER,
        )
        return cls(geometry, pool[pivots], anchor)

    @property
    def width(self) -> int:
        """The number of points, since every row reads them all."""
        return len(self.points)

    @cached_property
    def _kriging(self) -> Kriging:
        return Kriging(self.geometry, self.points, TermCovariance(np.ones(1), self.anchor[None]))

    def kriging(self, covariance: TermCovariance) -> Kriging:
        """Keep to the anchor, so that predictions use the features that were fitted."""
        return self._kriging

    def features(self, x: np.ndarray) -> np.ndarray:
        """Return the features as an array."""
        parts = (self._kriging.whiten(x[rows]) for rows in chunks(len(x), self.width))
        return np.vstack([white @ self._kriging.whitener for white in parts])

    def local(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all the features."""
        return np.broadcast_to(np.arange(self.width), (len(x), self.width)), self.features(x)


_SAVED_TYPES = {
    "exact": Basis,
    "spline": SplineBasis,
    "unbroken": MonotoneBasis,
    "inducing": InducingBasis,
}


def choose_basis(
    geometry: Geometry, distinct: np.ndarray, size: int, anchor: np.ndarray, monotone: str | None
) -> Basis:
    """Return the kind of basis that suits the distinct inputs, with about `size` points.

    `anchor` has the lengthscales by which distances are measured in placing the points.
    """
    if monotone:
        return MonotoneBasis.through(geometry, distinct, max(size, 4), anchor)
    if len(distinct) <= size:
        return Basis(geometry, distinct)
    if distinct.shape[1] == 1:
        return SplineBasis.through(geometry, distinct, size, anchor)
    return InducingBasis.among(geometry, distinct, size, anchor)
