"""The same formula by least squares, to set beside the quantiles' coefficients."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bqr._data.rows import Rows
from bqr._errors import listing, warn
from bqr._reports.prediction import INTERVAL
from bqr._terms.design import Design
from bqr._terms.effects import coefficient_map

_LEAST_EIGENVALUE = 1e-11
_ALIASED = 1e-3
"""A coefficient is not estimable if this share of its length lies in the null space of X."""
_ENOUGH_SERIES = 20
"""From this many series on, each is taken as a cluster, whatever the dependence within it."""


def least_squares_coefficients(
    design: Design, rows: Rows, means: np.ndarray, ci_prob: float
) -> pd.DataFrame:
    """Tabulate a block of `coefficients` with no τ: β = (XᵀWX)⁻¹XᵀWy, with sandwich errors.

    A GP enters by its basis, with no penalty. Terms of a grouping are left in the noise.
    """
    if rows.ends is not None:
        raise ValueError(
            "Least squares needs an exact value of each y, which a censored y does not have, nor "
            "a count on the scale of a link. Leave least_squares= out."
        )
    kept = [j for j, term in enumerate(design.terms) if not term.takes_new_levels]
    fixed = replace(design, terms=tuple(design.terms[j] for j in kept), blocked=0)
    labels, to_raw = coefficient_map(fixed, np.hstack([means[design.columns[j]] for j in kept]))
    features = fixed.features(rows.frame, len(rows.y), training=True)
    gram = features.gram(rows.counts).dense
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, axes = np.linalg.eigh(gram / np.outer(norms, norms))
    identified, axes = values > _LEAST_EIGENVALUE * values[-1], axes / norms[:, None]
    root, y = axes[:, identified] / np.sqrt(values[identified]), rows.y - rows.centre
    frequencies = rows.sampling.frequencies(rows.counts)
    total, rank = frequencies.sum(), identified.sum()
    if total <= rank:
        raise ValueError(
            f"Least squares needs more rows than the formula's {rank} coefficients, and has "
            f"{total:g}. Use fewer terms or a smaller basis=, or leave least_squares= out."
        )
    weights = root @ (features.collect(rows.counts * y) @ root)
    residuals = y - features.dot(weights)
    # A row moves the coefficients Lβ by L(XᵀWX)⁻¹x·w·e.
    influence = features.dot(root @ (to_raw @ root).T) * (rows.counts * residuals)[:, None]
    variance, df = _sandwich(influence, _clusters(design, rows), rows.sampling.time, frequencies)
    sd, mean = np.sqrt(variance * (total - 1) / (total - rank)), to_raw @ weights
    mean[0] += rows.centre
    half_width = stdtrit(min(df, total - rank), 0.5 + ci_prob / 2) * sd
    figures = np.array([mean, sd, mean - half_width, mean + half_width])
    lengths = (to_raw @ axes) ** 2
    if (aliased := lengths[:, ~identified].sum(axis=1) > _ALIASED**2 * lengths.sum(axis=1)).any():
        figures[:, aliased] = np.nan
        warn(
            f"Least squares cannot tell {listing(np.array(labels)[aliased].tolist())} from the "
            f"other terms, and gives NaN. Drop a term that repeats another."
        )
    return pd.DataFrame({"term": labels, "tau": np.nan} | dict(zip(INTERVAL, figures, strict=True)))


def _clusters(design: Design, rows: Rows) -> np.ndarray | None:
    """Take the declared clusters, or else the coarsest grouping of the formula."""
    if rows.sampling.cluster is not None:
        return rows.sampling.cluster
    factors = [f for term in design.terms if term.takes_new_levels for f in term.factors]
    groupings = [rows.frame[f] for f in factors if design.variables[f].levels]
    return min((codes for codes in groupings if codes.any()), key=np.max, default=None)


def _sandwich(
    influence: np.ndarray,
    clusters: np.ndarray | None,
    time: np.ndarray | None,
    frequencies: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return the variances of sums of `influence`, and their degrees of freedom.

    They are cluster-robust, or Newey and West's for a series, or else White's.
    """
    if clusters is not None and (time is None or clusters.max() + 1 >= _ENOUGH_SERIES):
        sums = pd.DataFrame(influence).groupby(clusters).sum().to_numpy()
        return (sums**2).sum(axis=0) * len(sums) / (len(sums) - 1), len(sums) - 1
    total = frequencies.sum()
    if time is None:
        return (1 / frequencies) @ influence**2 * total / (total - 1), total - 1
    # The squares of moving sums over m times give the lag k Bartlett's weight, 1 − k/m.
    sums = pd.DataFrame(influence).groupby(time).sum().to_numpy()
    m = int(np.ceil(1.3 * np.sqrt(len(sums))))
    running = np.cumsum(np.pad(sums, ((m, m), (0, 0))), axis=0)
    variance = ((running[m:] - running[:-m]) ** 2).sum(axis=0) / m
    return variance * total / (total - 1), 1.5 * len(sums) / m
