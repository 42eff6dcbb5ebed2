"""The linear map from one curve's weights to some new rows, and the variance that it leaves out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bqr._data.variables import Frame
from bqr._maths.features import Features, as_array
from bqr._maths.gaussian import Gaussian
from bqr._posterior.draws import Draws
from bqr._terms.design import Design
from bqr._terms.kriging import TermCovariance
from bqr._terms.terms import Extrapolation


@dataclass(frozen=True)
class RowMap:
    """The design's `local` features, with blocks only for the `groups` that these rows name.

    `beyond` has, by term, the rows that those features do not serve. The variance that the weights
    leave out does not count that between the new groups of the terms that are `averaged`.
    """

    design: Design
    local: Features
    groups: np.ndarray
    beyond: dict[int, Extrapolation]
    covariances: list[TermCovariance]
    averaged: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.local)

    @cached_property
    def features(self) -> Features:
        """The local features, with those that `beyond` puts in their place."""
        return self._with_kriging(self.local, np.arange(len(self))) if self._kriged else self.local

    def apply(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a vector of all the weights, or a matrix with one in each column."""
        if self.groups.size:
            p, _, block = self.design.shape
            weights = weights[
                np.append(np.arange(p), p + block * self.groups[:, None] + np.arange(block))
            ]
        return self._for_each_row(lambda features: features.dot(weights))

    def apply_draws(self, draws: Draws, k: int) -> np.ndarray:
        """Return one τ's curve, with shape (rows, draws)."""
        weights = draws.with_groups(self.groups)[:, k].T
        return self._for_each_row(lambda features: features.dot(weights))

    def apply_normals(self, weights: Gaussian, normals: np.ndarray) -> np.ndarray:
        """Return (rows, draws) at the shared normals of each draw, with the groups' own at zero."""
        named = weights.of_groups(self.groups)
        drawn = named.mean[:, None] + named.shared_root() @ normals.T
        return self._for_each_row(lambda features: features.dot(drawn))

    def variance(self, weights: Gaussian) -> np.ndarray:
        """Return each row's whole variance."""
        named = weights.of_groups(self.groups)
        return self._for_each_row(lambda features: features.variance(named)) + self.remainder()

    def is_averaged(self, term: int) -> np.ndarray:
        """Mark a term's `beyond` rows that stand for all groups. No weight reaches them."""
        beyond = self.beyond[term]
        if term not in self.averaged or beyond.features is None:
            return np.full(len(beyond.rows), term in self.averaged)
        return np.all(beyond.features == 0, axis=1)

    def term_variance(self, term: int, *, between: bool = False) -> np.ndarray:
        """Return a term's part of `remainder`, or of `between_groups`, at its `beyond` rows."""
        variance = self.beyond[term].share * self.covariances[term].variance
        return variance * (self.is_averaged(term) == between)

    def remainder(self) -> np.ndarray:
        """Return each row's variance that the weights do not carry."""
        return self._summed(between=False)

    def between_groups(self) -> np.ndarray:
        """Return the variance between the groups that each row stands for."""
        return self._summed(between=True)

    def far(self) -> np.ndarray:
        """Mark the rows of which the data say little."""
        far = np.zeros(len(self), dtype=bool)
        for term, beyond in self.beyond.items():
            far[beyond.rows] |= beyond.far & ~self.is_averaged(term)
        return far

    def _for_each_row(self, compute: Callable[[Features], np.ndarray]) -> np.ndarray:
        """Return ``compute(features)``. A few kriged rows do not make a sparse matrix dense."""
        if not self._kriged or isinstance(self.local.matrix, np.ndarray):
            return compute(self.features)
        values, (rows, features) = compute(self.local), self._kriged_rows
        values[rows] = compute(features)
        return values

    @cached_property
    def _kriged(self) -> dict[int, Extrapolation]:
        return {j: beyond for j, beyond in self.beyond.items() if beyond.features is not None}

    @cached_property
    def _kriged_rows(self) -> tuple[np.ndarray, Features]:
        rows = np.unique(np.concatenate([beyond.rows for beyond in self._kriged.values()]))
        return rows, self._with_kriging(self.local.take(rows), rows)

    def _with_kriging(self, features: Features, rows: np.ndarray) -> Features:
        """Complete the local features of some ascending rows, which include all that are kriged."""
        matrix, local = as_array(features.multiplied_out().matrix).copy(), features.local.copy()
        for j, beyond in self._kriged.items():
            assert beyond.features is not None
            (columns, groups), places = self.design.places[j], rows.searchsorted(beyond.rows)
            if groups is None:
                run = beyond.features.shape[1]
                starts = columns.start + run * np.reshape(beyond.groups, (-1, 1))
                matrix[places[:, None], starts + np.arange(run)] += beyond.features
            else:
                local[places, columns] += beyond.features
        return replace(features, matrix=matrix, mixing=None, local=local)

    def _summed(self, *, between: bool) -> np.ndarray:
        variance = np.zeros(len(self))
        for term, beyond in self.beyond.items():
            variance[beyond.rows] += self.term_variance(term, between=between)
        return variance


class NewRows:
    """The rows of a `frame` under a design. In the `averaged` terms a new group stands for all."""

    def __init__(
        self, design: Design, frame: Frame, rows: int, averaged: tuple[int, ...] = ()
    ) -> None:
        self.design, self.frame, self.averaged = design, frame, averaged
        self.features, self.groups = design.features(
            frame, rows, training=False
        ).among_named_groups()

    def maps(self, curves: list[list[TermCovariance]]) -> Iterator[RowMap]:
        """Yield the map of each of some curves, given their terms' covariances."""
        needed = dict(enumerate(self.design.terms))
        for covariances in curves:
            # The skew leaves out some terms, which then have no variance.
            asked = [j for j in needed if covariances[j].variance]
            found = {j: needed[j].beyond(self.frame, covariances[j]) for j in asked}
            beyond = {j: b for j, b in found.items() if b is not None}
            needed = {j: term for j, term in needed.items() if j in beyond or j not in asked}
            yield RowMap(
                self.design, self.features, self.groups, beyond, covariances, self.averaged
            )
