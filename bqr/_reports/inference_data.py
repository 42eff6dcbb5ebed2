"""A fit as the groups that ArviZ reads, made with xarray alone. Values are in the user's units."""

import math
from typing import Any

import numpy as np
import xarray as xr

from bqr import _arviz
from bqr._data.rows import Rows
from bqr._engines.naming import row_labels, variable_names
from bqr._errors import warn
from bqr._likelihoods.censored import log_probability
from bqr._maths.distributions import HalfGIG, Known
from bqr._maths.pinball import laplace_log_density
from bqr._posterior import paths
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._posterior.weights import GaussianWeights
from bqr._version import __version__

MOST_VALUES = 30_000_000
"""The size of one array with a value for each draw, τ and row: 240 MB."""
_FEWEST_DRAWS = 100
_DRAWS = ("chain", "draw", "tau")
_ROWS = (*_DRAWS, "obs")
_NO_NORMALS = (
    "This fit was saved by an earlier bqr, so its idata serves ArviZ but not PyMC: the file has "
    "no draws of PyMC's variable z. To use it as a trace of to_pymc(), fit the model again."
)


def inference_data(posterior: Posterior, record: Record) -> Any:
    """Return the groups in the installed ArviZ's container, and warn of anything left out."""
    found = groups(posterior, record, for_pymc=True)
    if note := found["posterior"].attrs.get("note"):
        warn(note)
    return _arviz.container(found)


def groups(
    posterior: Posterior, record: Record, most_values: int = MOST_VALUES, for_pymc: bool = False
) -> dict[str, xr.Dataset]:
    """Return the groups by name, with no array over rows much larger than `most_values`.

    Draws are thinned to fit. If too few would be left, or the rows are gone, the standardised
    `weights` stand in for all that has a value for each row. The posterior's `note` then says so.

    PyMC would draw a missing z or θ from its prior, so groups `for_pymc` always have them.
    """
    rng, rows, estimates = np.random.default_rng(posterior.seed), record.rows, record.estimates
    # The curves and the rows are as the likelihood has them, and as `to_pymc` writes them.
    given, posterior = posterior, posterior.latent
    rows = rows and given.domain.latent_rows(rows)[0]
    drawn, every_group = posterior.draw_weights(rng), np.arange(posterior.design.shape[1])
    step, note = _thinning(rows, len(drawn), len(posterior.taus), most_values)
    if not step and every_group.size and isinstance(posterior.weights, GaussianWeights):
        # Every group's weights are wanted, so there may be room for only a few draws.
        drawn = posterior.draw_weights(
            rng, int(np.clip(most_values // posterior.weights.means.size, 1, len(drawn)))
        )
    chains, length = drawn.shape
    kept = np.s_[:, :: step or 1]
    drawn = drawn.thinned(step or 1)
    # The curves come first, so that they use the same random numbers as `Fit.predict_draws`.
    f = posterior.draws(rows.frame, len(rows.y), drawn, rng) if rows and step else None
    weights = drawn.with_groups(every_group).reshape(*drawn.shape, len(posterior.taus), -1)

    def by_tau(values: list[Any]) -> np.ndarray:
        shape = weights.shape[:2]
        drawn = [v[kept] if isinstance(v, np.ndarray) else v.draw(rng, shape) for v in values]
        return np.stack(drawn, axis=2)

    unknowns: dict[str, Any] = (
        {"weights": ((*_DRAWS, "weight"), weights)} if f is None else {"f": (_ROWS, f)}
    )
    sigma = posterior.scale * by_tau([estimate.sigma for estimate in estimates])
    is_sigma_known = isinstance(estimates[0].sigma, Known)
    if not is_sigma_known:
        unknowns["sigma"] = (_DRAWS, sigma)
    if f is not None and isinstance(estimates[0].w, HalfGIG | np.ndarray):
        unknowns["w"] = (_ROWS, by_tau([estimate.w for estimate in estimates]))
    thetas = [e.theta[kept] if e.theta.ndim > 1 else e.theta for e in estimates]
    # With z and θ, even a θ that was held, PyMC can read these draws as a trace of `to_pymc`.
    if (f is not None or for_pymc) and record.weight_priors:
        unknowns["z"] = (
            (*_DRAWS, "weight"),
            _whitened_weights(posterior, record, weights, thetas, kept),
        )
    elif for_pymc:
        # With no dimension over the weights, this z makes PyMC raise an error.
        unknowns["z"] = (_DRAWS[:2], np.zeros(weights.shape[:2]), {"note": _NO_NORMALS})
        note = f"{note} {_NO_NORMALS}".strip()
    if f is not None or for_pymc or thetas[0].ndim > 1:
        values = np.stack(
            [np.exp(theta) + np.zeros((*weights.shape[:2], 1)) for theta in thetas], axis=2
        )
        for j, name in variable_names(record.hyperparameters).items():
            entry = record.hyperparameters[j]
            unknowns[name] = (_DRAWS, entry.unit * values[..., j], {"long_name": entry.label})

    variables = {
        "posterior": unknowns,
        "sample_stats": {
            name: (_DRAWS, by_tau([estimate.stats[name] for estimate in estimates]))
            for name, value in estimates[0].stats.items()
            if np.ndim(value) == 2
        },
    }
    if len(estimates) == 1:
        # ArviZ's energy plot and BFMI take no other dimension.
        stats = variables["sample_stats"].items()
        variables["sample_stats"] = {name: (_DRAWS[:2], v[1][..., 0]) for name, v in stats}
    coords = {"chain": np.arange(chains), "draw": np.arange(length)[kept[1]], "tau": posterior.taus}
    if rows:
        assert record.row_scales is not None
        coords["obs"], row_scales = row_labels(rows), np.stack(record.row_scales)
        variables |= _data_groups(rows)
        if is_sigma_known:
            variables["constant_data"]["sigma"] = (_ROWS[2:], sigma[0, 0, :, None] * row_scales)
        if f is not None and rows.ends is None and posterior.law is not None:
            simulated = given if given.domain.is_only_cut else posterior
            y = paths.simulate(
                simulated, rows.frame, len(rows.y), rows.sampling, f[..., 0, 0].size, rng
            )
            variables["posterior_predictive"] = {
                "y": (("chain", "draw", "obs"), y.reshape(f[:, :, 0].shape))
            }
        if f is not None:
            density = _log_likelihood(rows, posterior.taus, f, sigma, row_scales)
            variables["log_likelihood"] = {"y": (_ROWS, density)}

    attrs = {
        "inference_library": "bqr",
        "inference_library_version": __version__,
        "method": record.method,
        "hyperparameters": record.treatment,
    }
    if not given.domain.is_only_cut:
        attrs["scale"] = given.domain.link.describe(given.design.response.factor.name)
    found = {name: _labelled(group, coords, attrs) for name, group in variables.items() if group}
    if note:
        found["posterior"].attrs["note"] = note
    return found


def _data_groups(rows: Rows) -> dict[str, dict[str, Any]]:
    """Return the groups that hold y, the rows' weights, and the ends of any censored y."""
    constants = {"count": ("obs", rows.counts.copy())}
    if rows.ends is not None:
        low, high = rows.ends
        constants |= {"low": ("obs", low.copy()), "high": ("obs", high.copy())}
    return {"observed_data": {"y": ("obs", rows.y.copy())}, "constant_data": constants}


def _log_likelihood(
    rows: Rows, taus: np.ndarray, f: np.ndarray, sigma: np.ndarray, row_scales: np.ndarray
) -> np.ndarray:
    """Return each row's weighted asymmetric-Laplace log likelihood, as (chain, draw, τ, row)."""
    density = np.empty_like(f)
    for k, tau in enumerate(taus):
        curves, scales = f[:, :, k], sigma[:, :, k, None] * row_scales[k]
        density[:, :, k] = laplace_log_density(rows.y - curves, scales, tau)
        if rows.ends is not None:
            censored = rows.ends[0] < rows.ends[1]
            low, high = rows.ends[:, censored]
            density[:, :, k][..., censored] = log_probability(
                low, high, curves[..., censored], 1 / scales[..., censored], tau
            )
    density *= rows.counts
    return density


def _whitened_weights(
    posterior: Posterior, record: Record, weights: np.ndarray, thetas: list[np.ndarray], kept: Any
) -> np.ndarray:
    """Return PyMC's variable z = L(θ)⁻¹u, where LLᵀ is the prior covariance of the weights u.

    In a calibrated fit, u is the quantile's departure from stage 1, before the stages are joined.
    """
    rng, normals = np.random.default_rng([posterior.seed, 3]), np.empty_like(weights)
    for k, (prior, estimate) in enumerate(zip(record.weight_priors, record.estimates, strict=True)):
        u, theta = estimate.weights, thetas[k]
        if isinstance(u, np.ndarray):
            u = u[kept]
        else:
            u = u.draw(rng, weights.shape[:2]) if posterior.calibrated else weights[:, :, k]
        root = prior.root(theta) if theta.ndim == 1 else None
        for index in np.ndindex(u.shape[:2]):
            normals[(*index, k)] = (root or prior.root(theta[index])).whiten(u[index])
    return normals


def _thinning(rows: Rows | None, draws: int, taus: int, most_values: int) -> tuple[int, str]:
    """Return the step between kept draws, which is 0 if rows are left out, and what to say."""
    if rows is None:
        return 0, (
            "This fit does not hold its training rows, so its idata has no curves f and no "
            "likelihood. Use predict_draws for draws at the rows that you choose."
        )
    size = draws * taus * len(rows.y)
    step = math.ceil(size / max(most_values, 1))
    cause = f"All draws of f would be {size:,} values, and idata's limit is {most_values:,}"
    remedy = "Use predict_draws for every draw at the rows that you choose."
    if step == 1:
        return 1, ""
    if draws // step >= _FEWEST_DRAWS:
        return step, f"{cause}, so it keeps one draw in {step}. {remedy}"
    return 0, f"{cause}, so it has no f, w or likelihood. {remedy}"


def _labelled(variables: dict[str, Any], coords: dict[str, Any], attrs: dict) -> xr.Dataset:
    group = xr.Dataset(variables, attrs=attrs)
    return group.assign_coords(
        {dim: coords.get(str(dim), np.arange(size)) for dim, size in group.sizes.items()}
    )
