"""The distribution of the groups' effects, as the fitted groups themselves show it.

A group from the population is one of the G fitted groups, with effects drawn from its posterior:
its height, slopes and curve in g, and its height in log s. Few groups cannot show a shape, so a
share h² of the variance between them is made normal (Liu and West 2001). That keeps the variance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bqr._data.variables import Frame
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.law import Law
from bqr._maths.gaussian import Gaussian
from bqr._maths.linalg import with_eigenvalues
from bqr._maths.precision import flatten
from bqr._terms.design import Design
from bqr._terms.kriging import TermCovariance

_MOST_GROUPS = 1000
_GROUPS_FOR_A_SHAPE = 25
"""h² is at most 1/(1 + (G/25)^1.5), so its bias falls faster than the sampling error."""


class GroupRows(NamedTuple):
    """One group's `features` at some rows, and the variance that they leave out.

    Both are zero where a row's group is known. `codes` numbers the groups.
    """

    is_new: np.ndarray
    codes: np.ndarray
    features: np.ndarray
    remainder: np.ndarray


@dataclass(frozen=True)
class GroupEffects:
    """The effects of one grouping's `count` groups, in its `terms` by their place in the design.

    The weights of the average group have the mean `centre`, and the `slopes` in stage 1's normals.
    `deviations` from them and `log_scales` are posterior means, with a row for each group, or for
    an even choice of very many. `within` and `log_scale_variance` are the mean posterior variances.
    """

    terms: dict[int, Any]
    covariances: list[TermCovariance]
    count: int
    centre: np.ndarray
    slopes: np.ndarray
    deviations: np.ndarray
    within: np.ndarray
    log_scales: np.ndarray
    log_scale_variance: float

    @classmethod
    def each(cls, design: Design, law: Law) -> "list[GroupEffects]":
        """Describe every grouping."""
        families: dict[tuple, dict[int, Any]] = {}
        for j, term in enumerate(design.terms):
            if term.takes_new_levels:
                families.setdefault(term.split_by, {})[j] = term
        return [cls._of(design, law, terms) for terms in families.values()]

    @classmethod
    def _of(cls, design: Design, law: Law, terms: dict[int, Any]) -> "GroupEffects":
        every, location, log_s = np.arange(design.size), *law.curves[: LOG_SCALE + 1]
        places = np.hstack(
            [every[design.columns[j]].reshape(t.groups, -1) for j, t in terms.items()]
        )
        count, centre = len(places), location.mean[places].mean(axis=0)
        if count > _MOST_GROUPS:
            ranks = ((np.arange(_MOST_GROUPS) + 0.5) * count / _MOST_GROUPS).astype(int)
            places = places[np.argsort(location.mean[places[:, 0]])[ranks]]
        deviations, slopes, within = _about_the_average(location, places)
        log_scales, _, variance = _about_the_average(log_s, places[:, :1])
        deviations *= (count / (count - 1)) ** 0.5
        return cls(
            terms,
            law.covariances[LOCATION],
            count,
            centre,
            slopes,
            deviations,
            within,
            log_scales[:, 0],
            variance.item(),
        )

    @cached_property
    def smoothing(self) -> float:
        """The share h² of the variance between the groups that is made normal.

        It falls as the groups show a shape, by Jarque and Bera's statistic, whose null mean is 2.
        """
        z = self.deviations / (self.deviations.std(axis=0) + 1e-100)
        shapes = np.mean(z**3, axis=0) ** 2 / 6 + (np.mean(z**4, axis=0) - 3) ** 2 / 24
        shown = max(self.count * shapes.mean() / 2, 1)
        return 1 / (1 + shown * (self.count / _GROUPS_FOR_A_SHAPE) ** 1.5)

    @property
    def inflation(self) -> float:
        """How much wider a forecast is for the finite number of groups, as in Student's t."""
        return (1 + 3 / self.count) ** 0.5

    @cached_property
    def normal_root(self) -> np.ndarray:
        """A root of the covariance of a group's weights about √(1 − h²) times its deviation.

        It is the symmetric root, so that draws do not depend on the signs of eigenvectors.
        """
        between = self.deviations.T @ self.deviations / len(self.deviations)
        variances, axes = np.linalg.eigh(self.within + self.smoothing * between)
        return with_eigenvalues(axes, np.sqrt(np.maximum(variances, 0)))

    @cached_property
    def scales(self) -> tuple[np.ndarray, float]:
        """Each group's mean of log s, and the variance about it. The mean of s is then 1."""
        means = (1 - self.smoothing) ** 0.5 * self.log_scales
        variance = self.log_scale_variance + self.smoothing * self.log_scales.var()
        return means - np.log(np.exp(means).mean()) - variance / 2, variance

    def codes(self, frame: Frame) -> np.ndarray:
        """Number each row's group. New groups follow the known ones."""
        return next(iter(self.terms.values())).grouping.codes(frame)

    def at(self, frame: Frame, rows: int) -> GroupRows:
        """Read the rows' inputs as the first group would."""
        grouping = next(iter(self.terms.values())).grouping
        codes, parts, remainder = self.codes(frame), [], np.zeros(rows)
        first = zip(grouping.factors, grouping.cells[0], strict=True)
        frame = frame | {factor: np.full(rows, code) for factor, code in first}
        for j, term in self.terms.items():
            own = np.zeros((rows, term.size // term.groups))
            columns, values = term.local(frame, rows, training=False)
            np.add.at(own, (np.arange(rows)[:, None], columns), values)
            own = own if term.mixing is None else own @ term.mixing
            if beyond := term.beyond(frame, self.covariances[j]):
                own[beyond.rows] += beyond.features
                remainder[beyond.rows] += beyond.share * self.covariances[j].variance
            parts.append(own)
        is_new = codes >= self.count
        return GroupRows(is_new, codes, np.hstack(parts) * is_new[:, None], remainder * is_new)

    def draw(self, rows: GroupRows, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the effects on g and on log s for a forecast, with shape (2, rows, count)."""
        labels, codes = np.unique(rows.codes, return_inverse=True)
        shape, (means, variance) = (len(labels), count), self.scales
        picked, effects = rng.integers(len(means), size=shape), np.zeros((len(codes), count))
        for feature, deviations in zip(rows.features.T, self.deviations.T, strict=True):
            effects += (1 - self.smoothing) ** 0.5 * feature[:, None] * deviations[picked][codes]
        for sd in [*(rows.features @ self.normal_root).T, np.sqrt(rows.remainder)]:
            effects += sd[:, None] * rng.standard_normal(shape)[codes]
        log_scales = (means[picked] + variance**0.5 * rng.standard_normal(shape))[codes]
        effects = (rows.features @ self.centre)[:, None] + self.inflation * effects
        return np.array([effects, log_scales * rows.is_new[:, None]])


def _about_the_average(q: Gaussian, places: np.ndarray) -> tuple[np.ndarray, ...]:
    """Split the weights at `places`, of shape (groups, weights), into their average and the rest.

    Returns the rest's means, the average's slopes in the shared normals, and the rest's covariance.
    """
    p, within = len(q.root), 0.0
    if places.max() < p:
        shared = q.root[places]
    else:
        shared, own = flatten(q.cross)[places - p], flatten(q.own)[places - p]
        within = (own @ own.mT).mean(axis=0)
    average, means = shared.mean(axis=0), q.mean[places]
    within += ((shared - average) @ (shared - average).mT).mean(axis=0)
    slopes = np.pad(average, [(0, 0), (0, q.root.shape[1] - average.shape[1])])
    return means - means.mean(axis=0), slopes, np.asarray(within)
