"""How much each term matters: the sd of its effect over the rows, and a test that it is zero."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from bqr._data.rows import Rows
from bqr._data.variables import take
from bqr._maths.gaussian import Gaussian
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import GaussianWeights
from bqr._reports.arguments import check_probability
from bqr._reports.averages import shares_of, subsample
from bqr._reports.effects import effect
from bqr._reports.prediction import INTERVAL, summarise_draws
from bqr._terms.effects import effect_names

_MOST_ROWS, _MOST_ROWS_OF_GROUPS = 10_000, 400
"""The rows over which an effect is measured: fewer if it has many weights, as groups do."""
_DRAWS = 2000
_LEAST_RELIABILITY = 0.2


def importance(posterior: Posterior, means: np.ndarray, rows: Rows, ci_prob: float) -> pd.DataFrame:
    """Tabulate each term's importance: a block for each τ, in the order of the formula.

    An effect is Xu, for its features X and weights u. With RᵀR the covariance of X over the rows,
    its sd is |Ru|. That is drawn from the posterior, and its square is tested against zero.
    """
    probability = check_probability(ci_prob)
    names = effect_names(posterior.design)[1:]
    figures = np.empty((len(posterior.taus), len(names), 5))
    rng = np.random.default_rng(0)
    samples = {
        most: subsample(shares_of(rows.counts), most) for most in (_MOST_ROWS, _MOST_ROWS_OF_GROUPS)
    }
    for j, name in enumerate(names):
        part = effect(posterior, means, name)
        is_large = part.design.size > _MOST_ROWS_OF_GROUPS
        chosen, shares = samples[_MOST_ROWS_OF_GROUPS if is_large else _MOST_ROWS]
        features = part.design.features(take(rows.frame, chosen), len(shares), training=True)
        features, groups = features.among_named_groups()
        x = features.to_dense()
        root = np.asarray(np.linalg.qr(np.sqrt(shares)[:, None] * (x - shares @ x), mode="r"))
        for k in range(len(posterior.taus)):
            mean, covariance = _moments(part, k, groups)
            # Along its principal axes, the entries of Ru are independent.
            variances, axes = np.linalg.eigh(root @ covariance @ root.T)
            variances, centre = np.maximum(variances, 0), root @ mean @ axes
            draws = centre + np.sqrt(variances) * rng.standard_normal((_DRAWS, len(centre)))
            sds = part.scale * np.linalg.norm(draws, axis=1)
            figures[k, j, :4] = summarise_draws(sds, probability)
            null_variances = variances * _reliability(part, k, variances.sum())
            figures[k, j, 4] = _upper_tail(centre @ centre, null_variances)
    table = {"tau": np.repeat(posterior.taus, len(names)), "term": names * len(posterior.taus)}
    columns = figures.reshape(-1, 5).T
    return pd.DataFrame(table | dict(zip([*INTERVAL, "p_value"], columns, strict=True)))


def _moments(part: Posterior, k: int, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of one τ's dense weights, and of those of some groups."""
    p, _, block = part.design.shape
    if not isinstance(part.weights, GaussianWeights):
        places = np.append(np.arange(p), p + block * groups[:, None] + np.arange(block))
        draws = np.concatenate(part.weights.draws[:, :, k][..., places])
        return draws.mean(axis=0), np.cov(draws.T)
    q: Gaussian = part.weights.marginals[k].of_groups(groups)
    covariance = (root := q.shared_root()) @ root.T
    for start, own in zip(range(p, len(root), max(block, 1)), q.own, strict=True):
        covariance[start : start + block, start : start + block] += own @ own.T
    return q.mean, covariance


def _reliability(part: Posterior, k: int, variance: float) -> float:
    """Return the variance of the estimate if the term has no effect, over its posterior variance.

    That ratio is 1 − (posterior variance)/(prior variance), so 1 is conservative for any term. It
    is computed only for the heights of groups, which can be shrunk so far that a conservative test
    would have no power.
    """
    term, prior = part.design.terms[-1], part.covariances[k][-1].variance
    if not term.takes_new_levels or term.size != len(term.block_range) or not prior:
        return 1.0
    return max(1 - variance / prior, _LEAST_RELIABILITY)


def _upper_tail(value: float, variances: np.ndarray) -> float:
    """Return P(Σ variance·χ²₁ > value), by the shifted χ² that has its first three moments."""
    if not (total := variances.sum()):
        return 1.0
    second, third = (np.sum((variances / total) ** power) for power in (2, 3))
    degrees = second**3 / third**2
    return float(chdtrc(degrees, max((value / total - 1) * second / third + degrees, 0)))
