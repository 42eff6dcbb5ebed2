"""Kriging: the conditional distribution of a GP at new inputs, given its values at some points."""

from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from bqr._maths.linalg import cholesky, chunks, invert_lower, pivoted_cholesky, row_norms
from bqr._terms.kernels import JITTER, Geometry


class TermCovariance(NamedTuple):
    """A fitted term's covariance, Σ amplitude²·k(gap/lengthscale), used where the basis ends.

    The shapes are (parts,) and (parts, lengthscales). The parts of a group's line have no
    lengthscale: each lies along a column of `axes`, among its height and slopes.
    """

    amplitudes: np.ndarray
    lengthscales: np.ndarray
    axes: np.ndarray = np.empty(0)

    @property
    def variance(self) -> float:
        """The prior variance at any one input."""
        return float(self.amplitudes @ self.amplitudes)

    def correlation(self, geometry: Geometry, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the correlation between two sets of inputs."""
        shares = self.amplitudes**2 / self.variance
        total = np.empty((len(a), len(b)))
        for rows in chunks(len(a), self.lengthscales.size * len(b)):
            parts = geometry.correlations(a[rows], b, self.lengthscales)
            total[rows] = np.einsum("p,pab->ab", shares, parts)
        return total

    def to_json(self) -> dict[str, Any]:
        """Describe the covariance for a saved fit."""
        return {name: values.tolist() for name, values in self._asdict().items()}

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "TermCovariance":
        """Undo `to_json`."""
        return cls(**{name: np.array(node[name]) for name in cls._fields if name in node})


class Stencil(NamedTuple):
    """Rows that are each a weighted sum of the GP at a few nodes, Σ weight·f(point).

    A value of f needs one node, and a slope needs two. The shapes are (nodes, rows, inputs) and
    (nodes, rows).
    """

    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def at(cls, x: np.ndarray) -> "Stencil":
        """Make the stencil for f itself."""
        return cls(x[None], np.ones((1, len(x))))

    def take(self, rows: np.ndarray | slice) -> "Stencil":
        """Select rows."""
        return Stencil(self.points[:, rows], self.weights[:, rows])

    def apply(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Evaluate a function of the points at each node, and return the weighted sum."""
        return reduce(np.add, (w[:, None] * function(x) for x, w in zip(*self, strict=True)))


class Kriging:
    """The GP given its values u at the points Z: the mean k(x, Z) K⁻¹ u, and the variance left."""

    def __init__(self, geometry: Geometry, points: np.ndarray, covariance: TermCovariance) -> None:
        self.geometry, self.points, self.covariance = geometry, points, covariance
        correlation = covariance.correlation(geometry, points, points)
        self.whitener = invert_lower(cholesky(correlation + JITTER * np.eye(len(points))))

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """Return k(x, Z) L⁻ᵀ, where K = LLᵀ."""
        return self.covariance.correlation(self.geometry, x, self.points) @ self.whitener.T

    def __call__(self, stencil: Stencil) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and the variance that they leave out, in prior variances of f."""
        white = stencil.apply(self.whiten)
        return white @ self.whitener, np.maximum(self.prior_share(stencil) - row_norms(white), 0)

    def prior_share(self, stencil: Stencil) -> np.ndarray:
        """Return each row's prior variance, in prior variances of f."""
        total = (stencil.weights**2).sum(axis=0)
        shares = self.covariance.amplitudes**2 / self.covariance.variance
        for (a, v), (b, w) in combinations(zip(*stencil, strict=True), 2):
            total += 2 * v * w * (shares @ self.geometry.paired(a, b, self.covariance.lengthscales))
        return total

    def remainder_root(
        self, stencil: Stencil, *, given: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Factor the correlation of the GP given u as R Rᵀ + diag(sd²), and return R and sd.

        R has a limited rank, and the diagonal makes up the rest. If u is not `given`, as in a new
        group, this is the correlation of the GP itself.
        """
        largest = np.maximum(np.abs(stencil.weights).max(axis=0), 1e-300)
        stencil = stencil._replace(weights=stencil.weights / largest)
        white = stencil.apply(self.whiten) * given
        sd = np.sqrt(np.maximum(self.prior_share(stencil) - row_norms(white), 1e-15))

        def column(row: int) -> np.ndarray:
            points, weights = stencil.points[:, row], stencil.weights[:, row]
            prior = stencil.apply(lambda x: self.covariance.correlation(self.geometry, x, points))
            return prior @ weights - white @ white[row]

        root = pivoted_cholesky(sd**2, column, 500, 1e-12)[1] / sd[:, None]
        norms = row_norms(root)
        return root / np.sqrt(np.maximum(norms, 1))[:, None], np.sqrt(np.maximum(1 - norms, 0))
