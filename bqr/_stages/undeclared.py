"""Finding dependence that the model does not declare, in stage 1's normal scores.

A formula that misses the curve correlates them too. So what a first test finds must still be there
once straight pieces along each input have been taken out. A flexible curve can follow correlated
noise and leave clean scores, so there the data themselves are tested, at their fastest waves.
"""

import re
from functools import reduce

import numpy as np
from scipy.special import chdtrc, ndtr

from bqr._data.candidates import FEWEST_LEVELS, Candidate
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.expected_distribution import NOISELESS_LOG_SCALE
from bqr._likelihoods.observations import Block
from bqr._likelihoods.residuals import quantile_residuals
from bqr._maths.linalg import thin
from bqr._stages.first import FirstStage

_FALSE_ALARMS = 0.004
"""The chance that any of a fit's tests rejects independent rows."""
_TIME = re.compile(r"(\b|_)(t|time|date|year|month|week|day)s?(\b|_)", re.IGNORECASE)
_MOST_INPUTS = 6
_MOST_SCORE = 2.5
_FEWEST_TIMES = 24
_LEAST_EXCESS = 0.2
"""A long table shows dependence that adds less than this share to the variance of a mean."""
_ROWS_A_PIECE, _FEWEST_PIECES, _MOST_PIECES = 25, 8, 40
_FLEXIBLE, _FALSE_REDNESS, _DEGREE = 0.08, 0.01, 5
"""A fit with this many degrees of freedom for each row may have taken the noise for its curve."""
_ROUGHNESS_SLACK = 30
"""Only a covariate with an effect gets as far as the test of roughness, so its level is higher."""
_LEAST_ROUGHNESS = 0.25
"""The share of the variance between an integer's levels that neighbouring levels must not share."""


def undeclared(first: FirstStage) -> dict[str, str]:
    """Return the columns in which the noise is correlated, each with the argument to declare it."""
    data, law, design, rows = first.data, first.law, first.data.design, first.data.source.contiguous
    if rows.sampling.is_dependent:
        return {}
    # The small basis of an auto() term may leave faint detail, which is no sign of a series.
    smooth = {factor for term in design.gp_terms for factor in term.smooth_inputs}
    numbers = [f for f, variable in rows.variables.items() if not variable.levels]
    inputs = [
        f
        for f in numbers
        if f in smooth or rows.variables[f].kind != "number" or _TIME.search(f.name)
    ][:_MOST_INPUTS]
    candidates = [Candidate.of(f.expression.columns()[0], "input", rows.frame[f]) for f in inputs]
    candidates += rows.candidates
    if not candidates:
        return {}
    block = data.sample
    if rows is not data.drawn.rows:
        used = np.unique(np.concatenate([candidate.rows for candidate in candidates]))
        candidates = [c._replace(rows=np.searchsorted(used, c.rows)) for c in candidates]
        block = Block.of(design, data.response, rows := rows.take(used))
    curves = law.at(block.features)
    scores = quantile_residuals(law.noise, data.response.widen_heaps(block.ends), curves)
    # A survey's scores have mean zero only with their weights.
    weights, scores = rows.counts / rows.total, np.clip(scores, -_MOST_SCORE, _MOST_SCORE)
    scores = len(scores) * weights * (scores - scores @ weights)
    variance = max(scores @ scores / len(scores), 0.5)
    found: dict[str, tuple[float, str]] = {}
    level, rest = _FALSE_ALARMS / len(candidates), None
    for candidate in candidates:
        if (result := _test(candidate, scores, variance))[0] < level:
            if rest is None:
                rest = reduce(_detrended, [rows.frame[f] for f in numbers[:_MOST_INPUTS]], scores)
            if _test(candidate, rest, variance)[0] < 10 * level:
                found[candidate.name] = result
    if first.best.fitted.update.degrees_of_freedom() > _FLEXIBLE * len(scores):
        fitted = law.curves[LOCATION].mean
        for factor, candidate in zip(inputs, candidates, strict=False):
            others = fitted.copy()
            for term, columns in zip(design.terms, design.columns, strict=True):
                others[columns] *= factor not in term.smooth_inputs
            own = data.response.standardise(rows.y) - block.features.dot(others)
            if (p := _redness(candidate, rows.frame[factor], own)) < _FALSE_REDNESS / len(inputs):
                found[candidate.name] = p, "serial"
    if found and np.median(curves[LOG_SCALE]) < NOISELESS_LOG_SCALE:
        return {}
    # Each argument takes one column, so name the clearest.
    best = {found[name][1]: name for name in sorted(found, key=found.__getitem__, reverse=True)}
    return {name: argument for argument, name in best.items()}


def _test(candidate: Candidate, scores: np.ndarray, variance: float) -> tuple[float, str]:
    """Return a p-value, and the argument that it speaks for."""
    codes, scores = candidate.codes, scores[candidate.rows]
    sizes, sums = np.bincount(codes), np.bincount(codes, scores)
    if candidate.kind in ("time", "input"):
        along = _along(sums / np.sqrt(sizes), variance)
        if candidate.kind == "input" or along < _FALSE_ALARMS:
            return along, "serial"
    within = _within(codes, sizes, sums, scores, variance)
    if within < 10 * _FALSE_ALARMS and candidate.kind == "integer":
        if len(sizes) < FEWEST_LEVELS:
            # Too few for second differences, so a parabola stands for a measurement's effect.
            rest = scores - np.polynomial.Polynomial.fit(codes, scores, 2)(codes)
            return _within(codes, sizes, np.bincount(codes, rest), rest, variance), "cluster"
        return max(within, _roughness(sizes, sums, scores) / _ROUGHNESS_SLACK), "cluster"
    return within, "cluster"


def _along(values: np.ndarray, variance: float) -> float:
    """Test the products of neighbours, and of neighbouring runs of 4 and of 16."""
    least = 1.0
    for share in (0.6, 0.2, 0.2):
        if len(values) < _FEWEST_TIMES:
            break
        products = values[1:] * values[:-1]
        total = products.sum()
        if 2 * total > _LEAST_EXCESS * variance * len(products):
            least = min(least, ndtr(-total / np.sqrt(products @ products + 1e-300)) / share)
        values = values[: len(values) // 4 * 4].reshape(-1, 4).sum(axis=1) / 2
    return least


def _within(
    codes: np.ndarray, sizes: np.ndarray, sums: np.ndarray, scores: np.ndarray, variance: float
) -> float:
    """Test Σ (a level's sum)²/size, as a scaled χ² with the moments that independent rows give."""
    squares = scores * scores
    own, fourth = np.bincount(codes, squares), np.bincount(codes, squares * squares)
    pairs = sums * sums - own
    # Copies of a row have a warning of their own, unless their weights make up for them.
    are_copies = sums @ (sums / sizes) > (1 - 1e-9) * own.sum()
    if are_copies or pairs.sum() <= _LEAST_EXCESS * variance * len(codes):
        return 1.0
    shares = (sizes > 1) / sizes
    mean, spread = own @ shares, 2 * (own * own - fourth) @ shares**2
    return chdtrc(2 * mean**2 / spread, 2 * mean * (mean + pairs @ shares) / spread)


def _roughness(sizes: np.ndarray, sums: np.ndarray, scores: np.ndarray) -> float:
    """Test the levels' second differences. A measurement, such as age, has a smooth effect."""
    # Rows of neighbouring levels covary as much as rows of one level under a smooth effect, and
    # not at all under labels. Unlike squares, these products ignore how the spread varies.
    within = (sums @ sums - scores @ scores) / (sizes @ (sizes - 1))
    if sums[1:] @ sums[:-1] / (sizes[1:] @ sizes[:-1]) > within / 2:
        return 1.0
    means, errors = sums / sizes, 1 / sizes
    noise = (scores @ scores - sums @ means) / (len(scores) - len(sizes)) + 1e-12
    bends = np.diff(means, 2) ** 2 / np.convolve(errors, [1, 4, 1], "valid") / noise
    # A step, or one special value, makes up to three large bends.
    bends = np.sort(bends)[:-3]
    if not bends.size or bends.mean() - 1 < _LEAST_ROUGHNESS * (
        sums @ means / len(sizes) / noise - 1
    ):
        return 1.0
    # Neighbouring bends overlap, which halves their degrees of freedom.
    return chdtrc(len(bends) / 2, bends.sum() / 2)


def _detrended(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Take out a straight line in each of many ranges of an input."""
    some = np.sort(thin(values, 100 * _MOST_PIECES))
    # A short table gets shorter pieces, since a few long ones cannot follow a curve.
    fewest = min(2 * len(values) // _ROWS_A_PIECE, _FEWEST_PIECES)
    count = min(max(len(values) // _ROWS_A_PIECE, fewest, 1), _MOST_PIECES)
    pieces = np.searchsorted(some[len(some) * np.arange(1, count) // count], values, "right")
    sizes, values = (
        np.maximum(np.bincount(pieces), 1),
        values / np.abs(some[[0, -1]]).max(initial=1e-300),
    )
    x, z = (v - (np.bincount(pieces, v) / sizes)[pieces] for v in (values, scores))
    return z - x * (np.bincount(pieces, x * z) / (np.bincount(pieces, x * x) + 1e-300))[pieces]


def _redness(candidate: Candidate, inputs: np.ndarray, values: np.ndarray) -> float:
    """Test whether fast waves shrink as they get faster, where those of white noise do not.

    Each run of times loses a polynomial, which holds the curve, and the rest is split into cosines.
    """
    sizes = np.bincount(candidate.codes)
    runs = len(sizes) // _FEWEST_TIMES
    if runs < 3:
        return 1.0
    length = len(sizes) // runs
    x, y = (
        (np.bincount(candidate.codes, v[candidate.rows]) / sizes)[: runs * length].reshape(runs, -1)
        for v in (inputs, values)
    )
    x = 2 * (x - x[:, :1]) / np.ptp(x, axis=1, keepdims=True) - 1
    angles = np.pi * np.arange(_DEGREE + 1, length) / length
    cosines = np.broadcast_to(
        np.cos(np.outer(np.arange(length) + 0.5, angles)), (*x.shape, len(angles))
    )
    axes = np.linalg.qr(np.dstack([np.polynomial.legendre.legvander(x, _DEGREE), cosines]))[0]
    heights = np.abs(np.einsum("ri,rik->rk", y - y[:, :1], axes[..., _DEGREE + 1 :]))
    # Capped, so that one run or one wave cannot decide.
    heights = np.minimum(heights / (heights.mean(axis=1, keepdims=True) + 1e-9), _MOST_SCORE)
    slowness = np.cos(angles) - np.cos(angles).mean()
    spread = heights.var(axis=1, ddof=1).sum() * (slowness @ slowness)
    return ndtr(-(heights @ slowness).sum() / np.sqrt(spread + 1e-9))
