"""The work of `bqr.pymc`: parts of the quantile model, inside a user's own model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import ndtri

from bqr._data.rows import Rows
from bqr._data.tables import as_table
from bqr._engines import guided
from bqr._engines.pymc.likelihood import add_likelihood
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


def add_curve(
    name: str, prepared: "Preparation", rows: Rows, has_response: bool, dims: str | None
) -> Any:
    """Add the curve. Without a response no rows stand in, so samplers see the prior's normals."""
    guides = prepared.guides
    if not has_response:
        (gram, shift), start = guided.guide_sites(guides[0]), prepared.problems[0].prior.start
        guides = [replace(guides[0], theta=start, sites=Sites(gram.scaled(0), 0 * shift))]
    writer = QuantileModel(
        prepared.problems, guides, prepared.hyperparameters(), centre=rows.centre, scale=rows.scale
    )
    pm.modelcontext(None)
    with pm.Model(name):
        values = writer.curves(writer.add_weights(None, None)["u"])[0]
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
    return add_likelihood(name, f, sigma, tau, observed, f"{name}_w" if latent else None, dims)
