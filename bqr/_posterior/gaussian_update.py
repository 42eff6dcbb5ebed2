"""The Gaussian update by a few given rows, for one latent variable.

A row is its fitted distribution, moved by the error δ of the median curve and widened by the error
ζ of log s. Both are jointly normal over the rows, and hold the effects of the groups. With σ the
row's spread and z the normal score of its noise, the working response

    w = δ + σz

is normal too. Since z depends on δ and ζ unless the noise is normal, the update is iterated.
"""

from typing import Any, NamedTuple

import numpy as np

from bqr._data.censoring import stand_in
from bqr._data.variables import Frame, take
from bqr._maths.gaussian import Gaussian
from bqr._maths.precision import flatten
from bqr._posterior.correlation import MOST_SCORE, normal_sites
from bqr._posterior.quantile_table import QuantileTable
from bqr._posterior.row_map import RowMap

_STEPS = 0.8 / (1 + np.arange(16) / 8)
"""They shorten, so that the iteration also settles at a sharp edge of the noise's density."""
_FARTHEST_START = 4.0


class CurveError:
    """The posterior covariance of one curve between the rows of a `RowMap`."""

    def __init__(self, row_map: RowMap, frame: Frame, weights: Gaussian) -> None:
        self._map, self._frame, named = row_map, frame, weights.of_groups(row_map.groups)
        self._features, self._root = row_map.features.multiplied_out(), named.shared_root()
        self._own = flatten(named.own) if named.own.size else None

    def covariance(self, rows: np.ndarray) -> np.ndarray:
        """Return it for some of the rows."""
        features = self._features.take(rows)
        shared = features.dot(self._root)
        total = shared @ shared.T
        if self._own is not None:
            own = features.by_group @ self._own
            total += own @ own.T * (features.groups[:, None] == features.groups)
        for j, beyond in self._map.beyond.items():
            places = np.minimum(beyond.rows.searchsorted(rows), len(beyond.rows) - 1)
            if (found := np.flatnonzero(beyond.rows[places] == rows)).size:
                variances = beyond.share[places[found]] * self._map.covariances[j].variance
                root = self._remainder_root(j, rows[found]) * np.sqrt(variances)
                total[np.ix_(found, found)] += root.T @ root
        return total

    def _remainder_root(self, j: int, rows: np.ndarray) -> np.ndarray:
        """A remainder is linear in its normals, so unit vectors in their place give a root."""
        term, frame, sizes = self._map.design.terms[j], take(self._frame, rows), []

        def counted(size: int) -> np.ndarray:
            sizes.append(size)
            return np.zeros((1, size))

        term.draw_remainder(frame, self._map.covariances[j], counted)
        units = iter(np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1], axis=1))
        return term.draw_remainder(frame, self._map.covariances[j], lambda _: next(units))


class Update(NamedTuple):
    """What some given rows say of one latent variable, at each new row.

    Its distribution moves by `shift`, and widens about its median by exp(`log_scale`). The variance
    of its median changes by `variance_change`, and that of its spread keeps a `share`. The noise's
    score has `score_mean` and `score_sd`.
    """

    shift: np.ndarray
    variance_change: np.ndarray
    log_scale: np.ndarray
    share: np.ndarray
    score_mean: np.ndarray
    score_sd: np.ndarray

    @classmethod
    def none(cls, rows: int) -> "Update":
        """Return the update that changes nothing."""
        return cls(*np.outer([0.0, 0, 0, 1, 0, 1], np.ones(rows)))

    def take(self, rows: Any) -> "Update":
        """Select rows."""
        return Update(*(field[rows] for field in self))

    def put(self, rows: np.ndarray, update: "Update") -> None:
        """Replace the values of some rows."""
        for field, values in zip(self, update, strict=True):
            field[rows] = values


class Solution(NamedTuple):
    """The `update` of the new rows, the given rows' own δ and ζ, and what draws need.

    With η = σz at the given rows, a new row's score is `by_noise`·η plus an innovation. `gain` is
    the regression of δ + σ·`by_noise`·η on w. `sd` is σ at all the rows, and `extra` is the
    variance that a given row's interval adds to its z.
    """

    update: Update
    given_shift: np.ndarray
    given_log_scale: np.ndarray
    by_noise: np.ndarray
    gain: np.ndarray
    sd: np.ndarray
    extra: np.ndarray

    def condition(
        self, errors: np.ndarray, scores: np.ndarray, spare: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn draws of δ and z, as (rows, draws), into the new rows' errors and innovations.

        This is Matheron's rule. `spare` has independent normals for the intervals.
        """
        new = len(self.gain)
        noise = self.sd[new:, None] * (scores[new:] + np.sqrt(self.extra)[:, None] * spare[new:])
        carried = self.by_noise @ noise
        left = errors[:new] + self.sd[:new, None] * carried - self.gain @ (errors[new:] + noise)
        return left, (scores[:new] - carried) / self.update.score_sd[:, None]


def moved_scores(
    table: QuantileTable, values: np.ndarray, shift: np.ndarray, log_scale: np.ndarray
) -> np.ndarray:
    """Return the normal scores of some values, once the table is moved and widened."""
    own = table.median + (np.where(np.isinf(values), 0, values) - table.median - shift) / np.exp(
        log_scale
    )
    return np.where(np.isinf(values), values, table.scores_of(own))


def solve(
    table: QuantileTable,
    ends: np.ndarray,
    location: np.ndarray,
    log_scale: np.ndarray | None,
    correlation: np.ndarray,
    most_score: float = MOST_SCORE,
) -> Solution:
    """Update by the last rows of the table, which lie in the intervals `ends`.

    The matrices are the covariances of δ, of ζ if that is learnt, and of z.
    """
    count = len(location) - ends.shape[1]
    new, old = slice(count), slice(count, None)
    given, covariance = table.take(np.arange(count, len(location))), location[old, old]

    def noise_of(sd: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return (correlation[old, old] + np.diag(extra)) * sd * sd[:, None]

    # Start from the linear update. δ = K·alpha, and ζ is its own covariance times beta.
    reach = _FARTHEST_START * np.sqrt(covariance.diagonal() + given.spread**2)
    is_closed = np.isfinite(ends).all(axis=0)
    gaps = np.clip(stand_in(np.where(is_closed, ends, given.median)) - given.median, -reach, reach)
    noise = noise_of(given.spread, 1e6 * ~is_closed)
    inverse = np.linalg.inv(covariance + noise)
    alpha, beta, zeta = inverse @ gaps, *np.zeros((2, len(gaps)))
    is_fixed = log_scale is None and is_closed.all() and (ends[0] == ends[1]).all()
    for step in [*_STEPS, 0.0]:
        shift, sd = covariance @ alpha, given.spread * np.exp(zeta)
        scores, extra = normal_sites(moved_scores(given, ends, shift, zeta), most_score)
        if not is_fixed:
            noise = noise_of(sd, extra)
            inverse = np.linalg.inv(covariance + noise)
        target = inverse @ (shift + sd * scores)
        alpha += step * (target - alpha)
        if log_scale is not None:
            # The marginal likelihood's slope in each ζ, and its information 2(1 − leverage).
            kept, weights = (inverse * noise).sum(axis=1), 1 / (1 + extra) ** 2
            slope = weights * (target * (noise @ target) - kept)
            information = 2 * weights * np.maximum(kept, 1e-3)
            curvature = information + 2 * np.maximum(slope, 0)
            working = np.linalg.solve(
                log_scale[old, old] + np.diag(1 / curvature), zeta + slope / curvature
            )
            beta += step * (working - beta)
            zeta = log_scale[old, old] @ beta

    log_scales, share = np.zeros(len(location)), np.ones(count)
    if log_scale is not None:
        log_scales, across = log_scale[:, old] @ beta, log_scale[new, old]
        explained = np.linalg.solve(log_scale[old, old] + np.diag(1 / information), across.T).T
        share -= (explained * across).sum(axis=1) / (log_scale.diagonal()[new] + 1e-100)
    sds, with_noise = table.spread * np.exp(log_scales), correlation[new, old] * sd
    by_noise = np.linalg.solve(noise, with_noise.T).T if with_noise.any() else with_noise
    carried = (by_noise * with_noise).sum(axis=1)
    with_working = location[new, old] + sds[new, None] * with_noise
    gain = with_working @ inverse
    shifts = location[:, old] @ alpha
    update = Update(
        shift=shifts[new],
        variance_change=sds[new] ** 2 * carried - (gain * with_working).sum(axis=1),
        log_scale=log_scales[new],
        share=np.maximum(share, 0),
        score_mean=by_noise @ (sd * scores),
        score_sd=np.sqrt(np.maximum(1 - carried, 1e-12)),
    )
    return Solution(update, shifts[old], log_scales[old], by_noise, gain, sds, extra)
