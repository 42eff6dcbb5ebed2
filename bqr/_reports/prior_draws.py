"""Curves drawn from the prior, each at its own hyperparameters."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bqr._data.tables import as_table
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights
from bqr._reports.prediction import predict_draws
from bqr._terms.design import Design
from bqr._terms.kriging import TermCovariance
from bqr._terms.monotone import projected
from bqr._terms.prior import Prior

if TYPE_CHECKING:
    import xarray as xr


def prior_draws(template: Posterior, prior: Prior, new: Any, draws: int) -> "xr.DataArray":
    """Draw hyperparameters and weights from a prior, and evaluate their curves at `new` rows.

    The `template` supplies the design, the levels and the scale of y.
    """
    import xarray as xr

    rng, table, taus = np.random.default_rng(template.seed), as_table(new), len(template.taus)
    curves = []
    for _ in range(draws):
        # Calibrated quantiles are all built on one curve; the paper's each have their own.
        drawn = [
            _draw(template.design, prior, rng) for _ in range(1 if template.calibrated else taus)
        ]
        weights, covariances = zip(*drawn * (taus // len(drawn)), strict=True)
        held = DrawnWeights(projected(template.design, np.array(weights))[None, None])
        one = replace(template, weights=held, covariances=list(covariances), law=None)
        curves.append(predict_draws(one, table, None, int(rng.integers(2**63))))
    coords = {dim: curves[0][dim] for dim in curves[0].dims} | {"draw": np.arange(draws)}
    return xr.DataArray(np.concatenate(curves, axis=1), coords, curves[0].dims, name="f")


def _draw(
    design: Design, prior: Prior, rng: np.random.Generator
) -> tuple[np.ndarray, list[TermCovariance]]:
    theta = np.array(
        [h.prior.draw(rng, 1)[0] if h.free else h.start for h in prior.hyperparameters]
    )
    if not (np.abs(theta) < 100).all():
        raise ValueError(
            "A prior on an amplitude or lengthscale is so vague that its draws overflow. Use a "
            "tighter one, such as bqr.priors.LogNormal."
        )
    return prior.root(theta).as_gaussian().draw(rng), design.covariances([(prior, theta, 1.0)])
