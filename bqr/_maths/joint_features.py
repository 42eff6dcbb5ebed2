"""The features of several curves at the same rows, when one posterior has the weights of all."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from bqr._maths.features import Features, as_array, quadratic_forms, row_products, weighted_gram
from bqr._maths.gaussian import Gaussian
from bqr._maths.precision import Precision, flatten


@dataclass(frozen=True)
class JointFeatures:
    """Each curve's features, with its `columns` among the dense weights and `slots` in a block.

    The features are multiplied out, and have blocks only for some `groups`: those of these rows.
    Arrays have the axes (curve, row) or (curve, curve, row).
    """

    curves: list[Features]
    columns: list[slice]
    slots: list[slice]
    groups: slice

    def means(self, q: Gaussian) -> np.ndarray:
        """Return the mean of each curve at each row."""
        means = np.array([x.matrix @ q.mean[c] for x, c in zip(self.curves, self.columns)])  # noqa: B905
        for j in self._grouped:
            means[j] += self.curves[j].by_group @ q.group_means[self.groups, self.slots[j]].ravel()
        return means

    def covariances(self, q: Gaussian) -> np.ndarray:
        """Return the covariance of the curves at each row."""
        (dense, cross, blocks), count = q.covariance, len(self.curves)
        found = np.empty((count, count, len(self.curves[0])))
        for i, (features, columns) in enumerate(zip(self.curves, self.columns, strict=True)):
            found[i, i] = quadratic_forms(features.matrix, dense[columns, columns])
        for i, j in combinations(range(count), 2):
            part = self.curves[i].matrix @ dense[self.columns[i], self.columns[j]]
            found[i, j] = found[j, i] = row_products(part, self.curves[j].matrix)
        for i in self._grouped:
            by_group, own = self.curves[i].by_group, (self.groups, self.slots[i])
            with_dense, within = by_group @ flatten(cross[own]), by_group @ flatten(blocks[own])
            for j, other in enumerate(self.curves):
                shared = row_products(with_dense[:, self.columns[j]], other.matrix)
                found[i, j] += shared
                found[j, i] += shared
                if other.group_count:
                    found[i, j] += row_products(within[:, self.slots[j]], other.local)
        return found

    def add_collected(self, values: np.ndarray, dense: np.ndarray, in_groups: np.ndarray) -> None:
        """Add each curve's Xᵀ·values to the sums for the dense weights and for the groups'."""
        for features, columns, own in zip(self.curves, self.columns, values, strict=True):
            dense[columns] += features.matrix.T @ own
        for j in self._grouped:
            target = in_groups[self.groups, self.slots[j]]
            target += (self.curves[j].by_group.T @ values[j]).reshape(target.shape)

    def add_precision(self, weights: np.ndarray, total: Precision) -> None:
        """Add Σ xᵢ·weights[i, j]·xⱼᵀ, over the rows and every pair of curves, to a `total`."""
        for i, (features, columns) in enumerate(zip(self.curves, self.columns, strict=True)):
            total.dense[columns, columns] += weighted_gram(features.matrix, weights[i, i])
        for i, j in combinations(range(len(self.curves)), 2):
            if not weights[i, j].any():
                continue
            weighted = self.curves[j].matrix * weights[i, j, :, None]
            part = as_array(self.curves[i].matrix.T @ weighted)
            total.dense[self.columns[i], self.columns[j]] += part
            total.dense[self.columns[j], self.columns[i]] += part.T
        for i in self._grouped:
            own = self.groups, self.slots[i]
            for j, other in enumerate(self.curves):
                by_group = self.curves[i].weighted_by_group(weights[i, j]).T
                target = total.cross[(*own, self.columns[j])]
                target += as_array(by_group @ other.matrix).reshape(target.shape)
                if other.group_count:
                    target = total.blocks[(*own, self.slots[j])]
                    target += (by_group @ other.local).reshape(target.shape)

    @property
    def _grouped(self) -> list[int]:
        return [j for j, features in enumerate(self.curves) if features.group_count]
