"""The work of `bqr.pymc`: parts of the quantile model, inside a user's own model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import ndtri

from bqr._data.tables import as_table
from bqr._engines import guided
from bqr._engines.pymc import laplace
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.quantiles import QuantileModel
from bqr._maths.gaussian import Sites

if TYPE_CHECKING:
    from bqr._stages.preparation import Preparation


def with_response(formula: Any, data: Any) -> tuple[Any, Any, bool]:
    """Give a formula with no response one of pure noise, which leaves its bases as they start."""
    if not (isinstance(formula, str) and formula.lstrip().startswith("~")):
        return formula, data, True
    table = as_table(data)
    scores = ndtri((np.arange(len(table)) + 0.5) / len(table))
    noise = np.random.default_rng(0).permutation(scores)
    return f"bqr_noise {formula}", table.assign(bqr_noise=noise), False


def add_curve(name: str, prepared: "Preparation", has_response: bool, dims: str | None) -> Any:
    """Add the curve. Without a response no rows stand in, so samplers see the prior's normals."""
    problems, guides, response = (
        prepared.problems.whole,
        prepared.guides,
        prepared.first.data.response,
    )
    if not has_response:
        sites = guided.guide_sites(guides[0])
        sites = Sites(sites.precision.scaled(0), 0 * sites.shift)
        guides = [replace(guides[0], theta=problems[0].prior.start, sites=sites)]
    labels = prepared.hyperparameters()
    writer = QuantileModel(problems, guides, labels, Arrays(0), response.centre, response.scale)
    pm.modelcontext(None)
    with pm.Model(name):
        values = writer.curves(writer.add_weights()["u"])
    return pm.Deterministic(name, values, dims=dims)


def add_observed(
    name: str, f: Any, sigma: Any, quantile: Any, observed: Any, latent: bool, dims: Any
) -> Any:
    """Add the likelihood. PyMC does not check the level, nor can w follow a missing y."""
    tau = np.asarray(quantile, dtype=float)
    if not np.all((tau > 0) & (tau < 1)):
        raise ValueError(f"quantile must lie strictly between 0 and 1; got {quantile!r}.")
    if not isinstance(observed, pt.TensorVariable):
        observed = np.asarray(observed, dtype=float)
        if not np.isfinite(observed).all():
            raise ValueError("observed has a missing or infinite value. Drop those rows first.")
    f, sigma, tau = map(pt.as_tensor, (f, sigma, tau))
    w = laplace.add_w(f"{name}_w", (observed - f) / sigma, tau, dims) if latent else None
    return laplace.add_observed(name, f, sigma, tau, observed, w, dims)
