"""Each term on its own: centred effects, and coefficients in the user's units."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from bqr._data.tables import as_table, column
from bqr._maths.linalg import row_norms
from bqr._posterior.coupling import coupled
from bqr._posterior.draws import check_drawn_values
from bqr._posterior.posterior import Posterior
from bqr._posterior.support import Support
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights
from bqr._reports.arguments import check_count, check_probability
from bqr._reports.prediction import INTERVAL, beside_inputs, labelled, predict, summarise_draws
from bqr._terms.effects import coefficient_map, effect_names, isolated

if TYPE_CHECKING:
    import xarray as xr


def effect(posterior: Posterior, means: np.ndarray, name: str) -> Posterior:
    """Return one term's effect, as curves that read only the inputs of that term.

    `means` has each feature's mean over the training rows, by which effects are centred.
    """
    kept, design, matrix = isolated(posterior.design, means, name)
    return replace(
        posterior.latent,
        design=design,
        centre=posterior.centre if kept == [0] else 0.0,
        weights=_mapped(posterior.weights, matrix, design.shape[2]),
        covariances=[[covariances[j] for j in kept] for covariances in posterior.covariances],
        noncrossing=False,
        law=None,
        support=Support(),
    )


def effects(
    posterior: Posterior, means: np.ndarray, new: Any, term: Any, ci_prob: float
) -> pd.DataFrame:
    """Tabulate effects: a block for each term, and within it for each τ."""
    table = as_table(new)
    parts = {
        name: effect(posterior, means, name)
        for name in (effect_names(posterior.design) if term is None else [term])
    }
    for part in parts.values():
        for factor in part.design.groupings:
            column(table, factor.name)  # Raises if absent: an effect has no population value.
    tables = [predict(part, table, ci_prob, False) for part in parts.values()]
    results = {"term": np.repeat(list(parts), len(tables[0]))}
    for name in ("tau", *INTERVAL, "extrapolated"):
        results[name] = np.concatenate([block[name].to_numpy() for block in tables])
    shown = posterior if term is None else parts[term]
    return beside_inputs(shown, table, results, len(parts) * len(posterior.taus))


def coefficients(posterior: Posterior, means: np.ndarray, ci_prob: float) -> pd.DataFrame:
    """Tabulate the linear terms' coefficients for raw inputs: a block for each τ."""
    probability, design = check_probability(ci_prob), posterior.design
    labels, to_raw = coefficient_map(design, means)
    raw = _mapped(posterior.weights, to_raw)
    if isinstance(raw, DrawnWeights):
        figures = summarise_draws(raw.draws.reshape(-1, *raw.draws.shape[2:]), probability)
    else:
        mean = np.array([q.mean for q in raw.own])
        sd = np.sqrt([row_norms(q.root) for q in raw.own])
        half_width = ndtri(0.5 + probability / 2) * sd
        figures = np.array([mean, sd, mean - half_width, mean + half_width])
    figures *= posterior.scale
    figures[[0, 2, 3], :, 0] += posterior.centre  # The intercept's mean and its interval.
    table = {"term": labels * len(posterior.taus), "tau": np.repeat(posterior.taus, len(labels))}
    return pd.DataFrame(table | dict(zip(INTERVAL, figures.reshape(4, -1), strict=True)))


def coefficient_draws(
    posterior: Posterior, means: np.ndarray, draws: int | None, seed: int
) -> "xr.DataArray":
    """Draw the coefficients jointly, labelled (chain, draw, tau, term)."""
    if draws is not None:
        check_count(draws, "draws")
        check_drawn_values(draws * len(posterior.taus) * posterior.design.dense_size)
    posterior = coupled(posterior)
    labels, to_raw = coefficient_map(posterior.design, means)
    drawn = posterior.draw_linear(np.random.default_rng(seed), draws)
    dense_size, groups, _ = posterior.design.shape
    reads_groups = to_raw[:, dense_size:].nnz > 0
    weights = drawn.with_groups(np.arange(groups if reads_groups else 0))
    weights = weights.reshape(*drawn.shape, *weights.shape[1:])
    values = posterior.scale * _mapped_draws(weights, to_raw)
    values[..., 0] += posterior.centre
    last = {"tau": posterior.taus, "term": labels}
    return labelled(values, ["chain", "draw"], last, "coefficient")


def _mapped_draws(draws: np.ndarray, matrix: sparse.csr_array) -> np.ndarray:
    """Map draws, which may leave out groups that the matrix does not read."""
    flat = draws.reshape(-1, draws.shape[3])
    return (matrix[:, : draws.shape[3]] @ flat.T).T.reshape(*draws.shape[:3], -1)


def _mapped(weights: Weights, matrix: sparse.csr_array, block_size: int = 0) -> Weights:
    """Apply a linear map to each τ's posterior, as in `Gaussian.mapped`."""
    if isinstance(weights, DrawnWeights):
        return DrawnWeights(_mapped_draws(weights.draws, matrix))
    return GaussianWeights(
        weights.taus, [q.mapped(matrix, block_size) for q in weights.marginals], None
    )
