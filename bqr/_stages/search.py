"""The search for ``auto()`` terms: a first pass by least squares, and a round after each fit."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.special import ndtri

from bqr._data.rows import Rows
from bqr._data.source import RowSource
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, Curve
from bqr._likelihoods.expected_distribution import NOISELESS_LOG_SCALE
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.residuals import quantile_residuals, row_scores
from bqr._maths.gaussian import PriorRoot
from bqr._stages.candidate import Candidate, Proposal
from bqr._stages.screening import Choice, WorkingModel, select_forward, shortlist
from bqr._stages.start import flexible_theta
from bqr._terms import extensions
from bqr._terms.design import Design
from bqr._terms.extensions import Extension, Odds
from bqr._terms.hyperpriors import main_hyperpriors

_SCORED_WEIGHTS, _FIRST_SCORED_WEIGHTS = (400, 150), 900
"""Of the extensions that a rough score puts first, so many weights are scored in full."""
_OWN_SHARE, _OWN_SHARE_IN_G = 0.5, 0.1
_MOST_NORMAL_SCORE = 3.5
_WEIGHTS_A_ROUND, _ROWS_A_FOUND_WEIGHT, _FOUND_WEIGHTS = 200, 10, (220, 600)
"""A fit costs the cube of its weights, so a search adds one for so many rows, within limits."""
_GAIN_A_ROW, _LEAST_GAINS = 0.001, (1.0, 10.0)
"""A round must promise so much for each row, within these limits, to be worth another fit."""
_COSTLY_WEIGHTS, _USUAL_STEPS = 70, 10
"""A fit costs twice as much once so many weights have been found, or if it takes twice the steps.
It must then promise twice as much."""
_FIRST_ROWS, _FIRST_NOISE = 2500, 0.3
_FIRST_PAIRS, _DOMINANT_SHARE = 3, 0.25
"""The first pass scores so many pairs, and takes those that explain this share of what is left."""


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
    z, odds = ndtri(np.cumsum(shares) - shares / 2)[codes], Odds(design, LOCATION)
    model = _least_squares(extensions.without_auto_terms(design), rows, z)
    ranked = [(model.rough_gain(e), e) for e in extensions.of_present_terms(design, LOCATION)]
    listed = shortlist(ranked, odds, _FIRST_SCORED_WEIGHTS)
    chosen = select_forward(model, listed, odds, np.inf, squares=float(model.scores @ z))
    design = extensions.extended(design, [choice[:2] for choice in chosen])
    design = _with_dominant_pairs(design, rows, z)
    if refusal := design.refusal(len(source.rows.y)):
        raise ValueError(refusal)
    return extensions.with_first_spreads(design)


def _least_squares(design: Design, rows: Rows, z: np.ndarray) -> WorkingModel:
    """Fit a design's terms to values `z` of unit variance, under a flexible prior."""
    prior = design.prior(main_hyperpriors(rows.scale, {}, True))
    features = design.features(rows.frame, len(z), training=True).multiplied_out()
    root, information = prior.root(flexible_theta(prior)), rows.counts / _FIRST_NOISE
    return WorkingModel.fit(rows, features, root, information * z, information)


def _with_dominant_pairs(design: Design, rows: Rows, z: np.ndarray) -> Design:
    """Add the pairs that explain much of what the columns leave of the normal scores `z`.

    The link is chosen next, and would otherwise be bent to make up for them. A pair may be only the
    doing of one scale, so it must also explain that much of y and of its logarithm.
    """
    scales = [z, np.clip(rows.y, *rows.fences)]
    if rows.y.min() >= 0 and rows.y.any():
        scales.append(np.log(np.maximum(rows.y, rows.y[rows.y > 0].min() / 2)))
    # To explain a share R² gains −(n/2)·log(1 − R²).
    least = -rows.total / 2 * np.log1p(-_DOMINANT_SHARE)
    listed: list[Extension] = []
    chosen: list[Choice] = []
    for scale in (own for own in scales if np.ptp(own)):
        values = (scale - scale.mean()) / scale.std()
        model = _least_squares(design, rows, values)
        listed = listed or [
            pair for _, pair in islice(model.likeliest_pairs(design, LOCATION), _FIRST_PAIRS)
        ]
        odds, squares = Odds(design, LOCATION), float(model.scores @ values)
        chosen = select_forward(model, listed, odds, _WEIGHTS_A_ROUND, squares)
        chosen = [choice for choice in chosen if choice.log_odds > least]
        if not (listed := [choice.extension for choice in chosen]):
            break
    return extensions.extended(design, [choice[:2] for choice in chosen])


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
        chosen += select_forward(model, shortlist(ranked, odds, _SCORED_WEIGHTS[curve]), odds, left)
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
    if np.median(curves[LOG_SCALE]) < NOISELESS_LOG_SCALE:
        return
    noise, ends = Noise(candidate.gamma), data.response.widen_heaps(ends)
    scores = row_scores(noise, ends, curves)
    has_scale = not model.location_hyperpriors.only_location
    if has_scale:
        # A missing interaction can give the law several modes. Its own score then pulls each row to
        # the nearest, and hides the interaction. A normal score always rises with y.
        z = quantile_residuals(noise, ends, curves)
        scores[:, LOCATION] = np.clip(z, -_MOST_NORMAL_SCORE, _MOST_NORMAL_SCORE)
    units = [np.exp(-np.maximum(curves[LOG_SCALE], NOISELESS_LOG_SCALE)), np.ones(len(counts))]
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
        prior = _with_free_main_effects(curve, candidate.fitted.theta[curve.entries])
        yield WorkingModel.fit(rows, own, prior, shift, information, can_shrink)


def _with_free_main_effects(curve: Curve, theta: np.ndarray) -> PriorRoot:
    """Return a curve's prior, with each term's first amplitude no smaller than at its start.

    An interaction may show only beside its main effects, which the fit may have shrunk away.
    """
    prior, theta = curve.prior, theta.copy()
    for term in curve.design.auto_terms:
        for first in prior.entries.get((term.name, "amplitude"), [])[:1]:
            theta[first] = max(theta[first], prior.start[first])
    return prior.root(theta)
