"""Choosing the extensions of ``auto()`` terms for which the rows hold evidence.

About a fitted curve the likelihood is nearly Gaussian, with a score r and an information w in each
row. New features Z, whose weights have the prior N(0, a²I), then add the log evidence

    ½ bᵀ(A + I/a²)⁻¹b − ½ log|I + a²A|,    b = Zᵀr,    A = ZᵀWZ − ZᵀWX·Σ·XᵀWZ,

where X and Σ are the features and the posterior covariance of the present terms. That is averaged
over a prior for a. So one pass over the rows scores many extensions, and needs no fit of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bqr._data.rows import Rows
from bqr._data.source import RowSource
from bqr._data.variables import Frame, take
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.expected_distribution import LEAST_SD
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.residuals import levels, normal_scores, row_scores
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, PriorRoot, update
from bqr._maths.linalg import chunks
from bqr._stages.candidate import Candidate, Proposal
from bqr._stages.start import flexible_theta
from bqr._terms import extensions
from bqr._terms.design import Design
from bqr._terms.extensions import Extension, Odds
from bqr._terms.hyperpriors import main_hyperpriors

_SCORES = np.linspace(-2.5, 2.5, 15)
_AMPLITUDES, _LOG_MASSES = 0.2 * np.exp(1.5 * _SCORES), -(_SCORES**2) / 2 - np.log(7.0)
"""A log-normal prior for a, in units of a typical row's error."""
_SCORED_WEIGHTS, _FIRST_SCORED_WEIGHTS = (400, 150), 900
"""Of the extensions that a rough score puts first, so many weights are scored in full."""
_SHARES_OF_ROOM = 8
_OWN_SHARE, _OWN_SHARE_IN_G = 0.5, 0.1
_MOST_NORMAL_SCORE = 3.5
_LEAST_LOG_SCALE = np.log(10 * LEAST_SD)
"""Residuals that are smaller than this are the error of the basis."""
_SCREENED_DEGREE, _SCREENED_FUNCTIONS = 3, 300
_WEIGHTS_A_ROUND, _ROWS_A_FOUND_WEIGHT, _FOUND_WEIGHTS = 200, 10, (220, 600)
"""A fit costs the cube of its weights, so a search adds one for so many rows, within limits."""
_GAIN_A_ROW, _LEAST_GAINS = 0.001, (1.0, 10.0)
"""A round must promise so much for each row, within these limits, to be worth another fit."""
_COSTLY_WEIGHTS, _USUAL_STEPS = 70, 10
"""A fit costs twice as much once so many weights have been found, or if it takes twice the steps.
It must then promise twice as much."""
_FIRST_ROWS, _FIRST_NOISE, _DOMINANT_SHARE = 2500, 0.3, 0.25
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


def first_design(design: Design, source: RowSource) -> Design:
    """Give amplitudes of their own to the written terms, and to the columns that explain y.

    No link is known yet, so this fits the normal scores of y by least squares.
    """
    if not design.auto_terms:
        return design
    sample = source.sample(_FIRST_ROWS, 2)
    rows = sample.rows if sample.is_whole else sample.alone()
    codes = np.unique(rows.y, return_inverse=True)[1]
    shares = np.bincount(codes, rows.counts) / rows.total
    z, information = ndtri(np.cumsum(shares) - shares / 2)[codes], rows.counts / _FIRST_NOISE
    others = extensions.without_auto_terms(design)
    prior = others.prior(main_hyperpriors(rows.scale, {}, True))
    features = others.features(rows.frame, len(z), training=True).multiplied_out()
    root, odds = prior.root(flexible_theta(prior)), Odds(design, LOCATION)
    model = WorkingModel.fit(rows, features, root, information * z, information)
    ranked = [(model.rough_gain(e), e) for e in extensions.of_present_terms(design, LOCATION)]
    listed = _shortlist(ranked, odds, _FIRST_SCORED_WEIGHTS)
    chosen = _forward(model, listed, odds, np.inf, squares=float(model.scores @ z))
    design = extensions.extended(design, [choice[:2] for choice in chosen])
    design = _with_dominant_pairs(design, rows, z)
    if refusal := design.refusal(len(source.rows.y)):
        raise ValueError(refusal)
    return extensions.with_first_spreads(design)


def _with_dominant_pairs(design: Design, rows: Rows, z: np.ndarray) -> Design:
    """Add the pairs that explain much of what the columns leave of the normal scores `z`.

    The link is chosen next, and would otherwise be bent to make up for them. Weaker pairs may be
    only the doing of this scale, so they wait for the link.
    """
    prior = design.prior(main_hyperpriors(rows.scale, {}, True))
    features = design.features(rows.frame, len(z), training=True).multiplied_out()
    information, odds = rows.counts / _FIRST_NOISE, Odds(design, LOCATION)
    model = WorkingModel.fit(
        rows, features, prior.root(flexible_theta(prior)), information * z, information
    )
    listed = _shortlist(
        list(islice(model.likeliest_pairs(design, LOCATION), 3)), odds, _FIRST_SCORED_WEIGHTS
    )
    chosen = _forward(model, listed, odds, _WEIGHTS_A_ROUND, squares=float(model.scores @ z))
    least = -rows.total / 2 * np.log1p(-_DOMINANT_SHARE)
    return extensions.extended(design, [c[:2] for c in chosen if c.log_odds > least])


def extended_designs(candidate: Candidate) -> Iterator[Proposal]:
    """Propose at once all the extensions of g and of log s that have the odds on their side.

    A weighted sample overstates its evidence, so a table that is not all at hand keeps the terms
    that its samples found.
    """
    design, source = candidate.model.design, candidate.likelihood.data.source
    if not design.auto_terms or not source.at_hand.is_whole:
        return
    allowed = int(np.clip(len(source.rows.y) / _ROWS_A_FOUND_WEIGHT, *_FOUND_WEIGHTS))
    found = extensions.found_weights(design)
    chosen, room = list[Choice](), min(_WEIGHTS_A_ROUND, allowed - found)
    for curve, model in enumerate(_working_models(candidate) if room > 0 else ()):
        single = (
            *extensions.of_present_terms(design, curve),
            *extensions.of_further_terms(design, curve),
        )
        ranked, size, odds = [(model.rough_gain(e), e) for e in single], 0, Odds(design, curve)
        for gain, pair in model.likeliest_pairs(design, curve):
            ranked.append((gain, pair))
            if (size := size + pair.size) > _SCORED_WEIGHTS[curve]:
                break
        left = max(room - sum(choice.extension.size for choice in chosen), 1 + room // 4)
        ranked = [pair for pair in ranked if pair[1].size <= left]
        chosen += _forward(model, _shortlist(ranked, odds, _SCORED_WEIGHTS[curve]), odds, left)
    worth = np.clip(_GAIN_A_ROW * source.rows.total, *_LEAST_GAINS)
    cost = (1 + (found / _COSTLY_WEIGHTS) ** 2) * max(len(candidate.fitted.trace) / _USUAL_STEPS, 1)
    if sum(choice.log_odds for choice in chosen) > worth * cost:
        larger = extensions.extended(design, [choice[:2] for choice in chosen])
        if not larger.refusal(len(source.rows.y)):
            # The law and the scale have adapted to what was missing, so they are no start.
            written, entries = {t.name for t in design.gp_terms}, candidate.model.hyperparameters
            theta = {h.label: candidate.theta[h.label] for h in entries if h.term in written}
            yield Proposal(larger, theta, candidate.proposal.waves, fresh=True)


def _working_models(candidate: Candidate) -> Iterator[WorkingModel]:
    """Yield that of g and, if the spread is learnt, that of log s."""
    data, model = candidate.likelihood.data, candidate.model
    rows, (features, ends, counts, _) = data.source.rows, data.at_hand()
    curves = candidate.curves_at(features)
    if np.median(curves[LOG_SCALE]) < _LEAST_LOG_SCALE:
        return
    noise, ends = Noise(candidate.gamma), data.response.widen_heaps(ends)
    scores, has_scale = (
        row_scores(noise, ends, curves),
        not model.location_hyperpriors.only_location,
    )
    if has_scale:
        # A missing interaction can give the law several modes. Its own score then pulls each row to
        # the nearest, and hides the interaction. A normal score always rises with y.
        z = normal_scores(levels(noise, ends, curves)).mean(axis=0)
        scores[:, LOCATION] = np.clip(z, -_MOST_NORMAL_SCORE, _MOST_NORMAL_SCORE)
    units = [np.exp(-np.maximum(curves[LOG_SCALE], _LEAST_LOG_SCALE)), np.ones(len(counts))]
    for j, curve in enumerate(model.curves[: 1 + has_scale]):
        # A row's own squared score is a noisy estimate of its information. Mixed with the mean, it
        # keeps a few far rows from passing for evidence. Bounded scores need less of it.
        squares, weights = scores[:, j] ** 2, candidate.power * counts
        can_shrink = j == LOCATION and has_scale
        share = _OWN_SHARE_IN_G if can_shrink else _OWN_SHARE
        squares = share * squares + (1 - share) * np.average(squares, weights=counts)
        information = weights * units[j] ** 2 * squares
        shift = weights * units[j] * scores[:, j] + information * curves[j]
        own = features.transformed(*curve.lift) if curve.lift else features.multiplied_out()
        # An interaction may show only beside its main effects, so these are not left shrunk away.
        theta, entries = candidate.fitted.theta[curve.entries].copy(), curve.prior.entries
        main = [
            k for t in model.design.auto_terms for k in entries.get((t.name, "amplitude"), [])[:1]
        ]
        theta[main] = np.maximum(theta[main], curve.prior.start[main])
        prior = curve.prior.root(theta)
        yield WorkingModel.fit(rows, own, prior, shift, information, can_shrink)


def _shortlist(ranked: list[tuple[float, Extension]], odds: Odds, room: int) -> list[Extension]:
    """Keep the extensions that have the best rough odds, as far as there is `room` for weights."""
    listed = []
    for _, extension in sorted(ranked, key=lambda pair: odds.log_odds_against(pair[1]) - pair[0]):
        if extension.size <= room or odds.log_odds_against(extension) == -np.inf:
            listed.append(extension)
            room -= extension.size
    return listed


def _forward(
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
