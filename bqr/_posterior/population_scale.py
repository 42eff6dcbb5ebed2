"""A factor κ(x) by which the population is widened or narrowed, where the training rows ask for it.

A group term spreads the groups in one way along each input. Groups that start together and then
part, as in growth, have lines that miss at the start, and a mixture of those lines is too wide
there. So log κ is given the terms and the prior of log s, and is fitted until the rows' normal
scores in the population have the variance 1. It is weighted by its evidence against κ = 1.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from bqr._data.rows import Rows
from bqr._maths.features import as_array
from bqr._maths.linalg import thin
from bqr._posterior.correlation import normal_sites
from bqr._posterior.gaussian_update import moved_scores
from bqr._posterior.ladder import with_ladder
from bqr._posterior.population import mixed
from bqr._posterior.posterior import Posterior
from bqr._posterior.quantile_table import QuantileTable
from bqr._posterior.response_forecast import forecasts
from bqr._runtime import blas_threads
from bqr._terms import hyperpriors

_MOST_ROWS = 1000
_HYPERPRIORS = replace(hyperpriors.LOG_SCALE, intercept_sd=0.1)
_AMPLITUDES = (1.0, 4.0, 16.0, 64.0)
"""Multiples of the prior's sd, which is at the mode of each amplitude's own prior."""
_LOG_PRIOR_ODDS = -5.0
_STEPS = 15


def learn_population_scale(posterior: Posterior, rows: Rows) -> np.ndarray:
    """Return the dense weights of log κ."""
    design, rows = posterior.design, posterior.domain.latent_rows(rows)[0]
    rows = rows.take(thin(np.argsort(rows.y, kind="stable"), _MOST_ROWS))
    new = {f: len(design.variables[f].levels) + np.arange(len(rows.y)) for f in design.groupings}
    frame, latent = rows.frame | new, with_ladder(posterior).latent
    tables, features = [], []
    with blas_threads(design.dense_size):
        for _, block in forecasts(latent.over_new_groups(frame), frame, len(rows.y), 0):
            tables.append(mixed(QuantileTable.of(block.latent.central), block.latent.groupings))
            features.append(as_array(block.latent.law_maps[0].features.multiplied_out().matrix))
        table = QuantileTable(tables[0].scores, np.hstack([own.values for own in tables]))
        prior = design.prior(_HYPERPRIORS)
        root, ends = prior.root(prior.start).lower, (rows.intervals - latent.centre) / latent.scale
        slopes, counts = np.vstack(features) @ root, rows.counts / rows.counts.mean()
        fits = [(*_fit(table, ends, counts, a * slopes), a) for a in _AMPLITUDES]
    evidence, normals, amplitude = max(fits, key=lambda fit: fit[0])
    return expit(evidence + _LOG_PRIOR_ODDS) * amplitude * root @ normals


def _fit(
    table: QuantileTable, ends: np.ndarray, counts: np.ndarray, slopes: np.ndarray
) -> tuple[float, np.ndarray]:
    """Fit log κ = slopes·normals. Returns Laplace's log evidence, and the normals.

    A row's slope in log κ is z² − 1, and its information is 2. An interval has less.
    """
    normals, eye = np.zeros(slopes.shape[1]), np.eye(slopes.shape[1])

    def at(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, extra = normal_sites(moved_scores(table, ends, np.zeros(1), slopes @ point))
        seen = 1 / (1 + extra)
        return counts * ((scores * seen) ** 2 - seen), 2 * counts * seen**2

    for _ in range(_STEPS):
        gradient, information = at(normals)
        precision = eye + slopes.T * (information + 2 * np.maximum(gradient, 0)) @ slopes
        normals += np.linalg.solve(precision, gradient @ slopes - normals)
    # The gain is the integral of the slope from κ = 1, by the midpoint rule.
    gain = np.mean([at(t * normals)[0] @ slopes @ normals for t in np.arange(0.1, 1, 0.2)])
    penalty = normals @ normals + np.linalg.slogdet(eye + slopes.T * information @ slopes)[1]
    return float(gain - penalty / 2), normals
