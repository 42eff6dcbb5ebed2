"""Scoring the extensions of ``auto()`` terms by their evidence, and choosing among them.

About a fitted curve the likelihood is nearly Gaussian, with a score r and an information w in each
row. New features Z, whose weights have the prior N(0, a²I), then add the log evidence

    ½ bᵀ(A + I/a²)⁻¹b − ½ log|I + a²A|,    b = Zᵀr,    A = ZᵀWZ − ZᵀWX·Σ·XᵀWZ,

where X and Σ are the features and the posterior covariance of the present terms. That is averaged
over a prior for a. So one pass over the rows scores many extensions, and needs no fit of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bqr._data.rows import Rows
from bqr._data.variables import Frame, take
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, PriorRoot, update
from bqr._maths.linalg import chunks
from bqr._terms import extensions
from bqr._terms.design import Design
from bqr._terms.extensions import Extension, Odds

_SCORES = np.linspace(-2.5, 2.5, 15)
_AMPLITUDES, _LOG_MASSES = 0.2 * np.exp(1.5 * _SCORES), -(_SCORES**2) / 2 - np.log(7.0)
"""A log-normal prior for a, in units of a typical row's error."""
_SHARES_OF_ROOM = 8
_SCREENED_DEGREE, _SCREENED_FUNCTIONS = 3, 300
_VALUES_A_CHUNK = 2**21


class Choice(NamedTuple):
    """An extension, the sd at which each of its tiers starts, and its log posterior odds."""

    extension: Extension
    sds: list[float]
    log_odds: float


@dataclass(frozen=True)
class WorkingModel:
    """The Gaussian approximation of one curve's likelihood at some rows, at its maximum.

    If the noise `can_shrink`, new terms that explain a share of it make all the rows more precise.
    """

    frame: Frame
    features: Features
    posterior: Gaussian
    scores: np.ndarray
    information: np.ndarray
    total: float
    can_shrink: bool

    @classmethod
    def fit(
        cls,
        rows: Rows,
        features: Features,
        prior: PriorRoot,
        shift: np.ndarray,
        information: np.ndarray,
        can_shrink: bool = True,
    ) -> "WorkingModel":
        """Fit the present terms to the rows' sites exp(shift·f − information·f²/2)."""
        q = update(prior, features.sites(information, shift)).posterior
        scores = shift - information * features.dot(q.mean)
        return cls(rows.frame, features, q, scores, information, rows.total, can_shrink)

    @cached_property
    def variances(self) -> np.ndarray:
        """The values of a² over which the evidence is averaged."""
        typical = np.median(self.information) * len(self.information) / self.total
        return _AMPLITUDES**2 / typical

    def rough_gains(self, b: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        """Return each feature's log evidence as if A were diagonal, with a last axis over a."""
        ratios = diagonal[..., None] * self.variances
        return (b[..., None] ** 2 * self.variances / (1 + ratios) - np.log1p(ratios)) / 2

    def gains(self, b: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
        """Return the log evidence for each a, given b along the eigenvectors of A.

        With the noise's scale integrated out, the explained squares Q count as −n log(1 − Q/n).
        """
        ratios = np.maximum(eigenvalues, 0)[:, None] * self.variances
        explained = b**2 @ (self.variances / (1 + ratios))
        if self.can_shrink:
            explained = -self.total * np.log1p(-np.minimum(explained / self.total, 1 - 1e-6))
        return (explained - np.log1p(ratios).sum(axis=0)) / 2

    def rough_gain(self, extension: Extension) -> float:
        """Score an extension as if its features were orthogonal to all others."""
        z = extension.features(self.frame)
        gains = self.rough_gains(z @ self.scores, np.square(z, out=z) @ self.information)
        return float(_averaged(gains.sum(axis=0)))

    def likeliest_pairs(self, design: Design, curve: int) -> Iterator[tuple[float, Extension]]:
        """Give every pair a rough score from its smoothest products, and yield the best first."""
        margins, parts = extensions.margins_to_pair(design), list[np.ndarray]()
        for margin in margins:
            if sum(map(len, parts)) < _SCREENED_FUNCTIONS:
                sds = 1 / margin.degrees(_SCREENED_DEGREE)[:, None]
                parts.append(sds * margin.functions(self.frame, _SCREENED_DEGREE))
        if len(parts) < 2:
            return
        z, starts = np.vstack(parts), np.cumsum([0, *map(len, parts[:-1])])
        b = z * self.scores @ z.T
        z *= z * np.sqrt(self.information)
        gains = np.add.reduceat(np.add.reduceat(self.rough_gains(b, z @ z.T), starts), starts, 1)
        first, second = np.triu_indices(len(parts), 1)
        gains = _averaged(gains[first, second])
        for k in np.argsort(-gains):
            if pair := extensions.of_pair(design, curve, margins[first[k]], margins[second[k]]):
                yield gains[k], pair

    def sums(self, listed: list[Extension]) -> tuple[np.ndarray, np.ndarray]:
        """Return A and b for the features of some extensions, side by side."""
        size = sum(extension.size for extension in listed)
        a, b, cross = np.zeros((size, size)), np.zeros(size), np.zeros((self.features.size, size))
        for rows in chunks(len(self.scores), size, _VALUES_A_CHUNK):
            frame, roots = take(self.frame, rows), np.sqrt(self.information[rows])
            z = np.vstack([extension.features(frame) for extension in listed])
            b += z @ self.scores[rows]
            z *= roots
            a += z @ z.T
            cross += self.features.take(rows).collect((z * roots).T)
        return a - cross.T @ self.posterior.dot(cross), b


def shortlist(ranked: list[tuple[float, Extension]], odds: Odds, room: int) -> list[Extension]:
    """Keep the extensions that have the best rough odds, as far as there is `room` for weights."""
    listed = []
    for _, extension in sorted(ranked, key=lambda pair: odds.log_odds_against(pair[1]) - pair[0]):
        if extension.size <= room or odds.log_odds_against(extension) == -np.inf:
            listed.append(extension)
            room -= extension.size
    return listed


def select_forward(
    model: WorkingModel,
    listed: list[Extension],
    odds: Odds,
    room: float,
    squares: float | None = None,
) -> list[Choice]:
    """Take the extension with the best odds for its size, condition the others on it, and so on.

    Given the rows' weighted sum of `squares`, the information is known only up to a factor, which
    is learnt as the terms enter.
    """
    if not listed:
        return []
    (a, b), ends = model.sums(listed), np.cumsum([extension.size for extension in listed])
    places = [slice(end - e.size, end) for end, e in zip(ends, listed, strict=True)]
    gains, chosen = dict.fromkeys(range(len(listed)), np.inf), list[Choice]()
    scored_at: dict[int, int] = {}
    # Where room is short, one large extension must not shut out several small ones that gain more.
    costs, best_variances = (
        [1 + extension.size / room * _SHARES_OF_ROOM for extension in listed],
        {},
    )
    while gains:
        noise = 1.0 if squares is None else max(squares / model.total, 1e-6)
        prices = {k: max(odds.log_odds_against(listed[k]), -1e100) for k in gains}
        k = max(gains, key=lambda k: (gains[k] - prices[k]) / costs[k])
        if gains[k] <= prices[k]:
            # A gain is seldom raised by another's entry, so only now are all brought up to date.
            stale = [j for j in gains if scored_at[j] < len(chosen)]
            if not stale:
                break
            k = stale[0]
        own = places[k]
        if scored_at.get(k) != len(chosen):
            values, axes = np.linalg.eigh(a[own, own])
            each = model.gains(b[own] @ axes / noise**0.5, values)
            gains[k], scored_at[k] = float(_averaged(each)), len(chosen)
            best_variances[k] = model.variances[(each + _LOG_MASSES).argmax()]
            continue
        gain = gains.pop(k)
        if listed[k].size > room:
            continue
        variance = best_variances[k]
        covariance = np.linalg.inv(a[own, own] + np.eye(listed[k].size) / variance)
        mean = covariance @ b[own]
        sds = _tier_sds(listed[k], mean, 1 - covariance.diagonal() / variance, noise * variance)
        chosen.append(Choice(listed[k], sds, gain - prices[k]))
        odds.record(listed[k])
        squares = None if squares is None else squares - b[own] @ mean
        b, a = b - a[:, own] @ mean, a - a[:, own] @ covariance @ a[own]
        room -= listed[k].size
    return chosen


def _tier_sds(
    extension: Extension, mean: np.ndarray, resolved: np.ndarray, variance: float
) -> list[float]:
    """Estimate each tier's amplitude by MacKay's rule, a² = Σm² over the degrees of freedom."""
    starts = np.cumsum([0, *map(len, extension.variances()[:-1])])
    squares, freedom = np.add.reduceat(mean**2, starts), np.add.reduceat(resolved, starts)
    return np.sqrt((squares + 0.05 * variance) / (np.maximum(freedom, 0) + 0.05)).tolist()


def _averaged(gains: np.ndarray) -> np.ndarray:
    """Average the evidence over a, which runs along the last axis."""
    return np.logaddexp.reduce(gains + _LOG_MASSES, axis=-1)
