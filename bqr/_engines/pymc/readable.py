"""The posterior as a plain PyMC model in the user's units, to be read, extended and sampled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import solve_triangular

from bqr._data.rows import Rows
from bqr._engines import guided
from bqr._engines.naming import row_labels, variable_names
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import parts
from bqr._maths.distributions import Known, LogDensity
from bqr._maths.gaussian import Gaussian
from bqr._terms.prior import Hyperparameter

_ROWS = ("tau", "obs")


@dataclass(frozen=True)
class Writer:
    """Writes all quantiles side by side. Free variables start at the guides' values."""

    rows: Rows
    problems: list[Problem]
    guides: list[Estimate]
    inherited: list[Gaussian] | None
    labels: list[Hyperparameter]

    def model(self, latent: bool) -> pm.Model:
        """Return the scale mixture if `latent`, and else the asymmetric Laplace."""
        rows, problems = self.rows, self.problems
        taus = np.array([problem.tau for problem in problems])
        coords = {
            "tau": taus,
            "obs": row_labels(rows),
            "weight": range(len(problems[0].prior_mean)),
        }
        tau, y = taus[:, None], np.tile(rows.y, (len(taus), 1))
        with pm.Model(coords=coords, model=None) as model:
            weights = self._weights()
            location = self._curves(weights)
            if self.inherited is None:
                location = pm.Deterministic("f", location, dims=_ROWS)
            else:
                pm.Deterministic("f", self._curves(weights + self._pilot(model)), dims=_ROWS)
            # Calibration inflates each residual for its leverage, which shifts its row.
            offset = (rows.y - rows.centre) / rows.scale - np.stack([p.y for p in problems])
            if offset.any():
                location += pm.Data("offset", rows.scale * offset, dims=_ROWS)

            sigma, weighted = self._sigma(), (rows.counts != 1).any()
            if weighted:
                counts = pm.Data("count", rows.counts, dims="obs")
                pm.Potential("repeats", parts.repeats(tau, sigma, counts).sum())
                sigma /= counts
            if latent:
                w = pm.Exponential("w", 1.0, dims=_ROWS)
                shift, sd = parts.mixture(tau, sigma, w)
                pm.Normal("y", location + shift, sd, observed=y, dims=_ROWS)
            else:
                rate = np.sqrt(tau * (1 - tau)) / sigma
                pm.AsymmetricLaplace("y", mu=location, b=rate, q=tau, observed=y, dims=_ROWS)
        return model

    def _weights(self) -> Any:
        """Return prior_mean + L(θ)·z, with shape (τ, weights)."""
        first = self.problems[0].prior
        starts = np.array(list(map(guided.guide_theta, self.problems, self.guides)))
        theta = [pt.as_tensor(column) for column in starts.T]
        for j, name in variable_names(self.labels).items():
            entries = [problem.prior.hyperparameters[j] for problem in self.problems]
            units = np.array([entry.unit for entry in entries])
            density = LogDensity.stack([entry.prior.times(entry.unit) for entry in entries])
            theta[j] = pt.log(_positive(name, density, units * np.exp(starts[:, j])) / units)

        start = np.array(list(map(_whitened_mean, self.problems, self.guides, starts)))
        z = pm.Normal("z", dims=("tau", "weight"), initval=start)
        p, weights = len(first.fixed), []
        for k, problem in enumerate(self.problems):
            prior = problem.prior
            own = pt.stack([entry[k] for entry in theta]) if theta else None
            u = parts.prior_root(prior.fixed, prior.components, own, p) @ z[k, :p]
            if prior.pooled is not None:
                u = pt.concatenate([u, pt.exp(theta[prior.pooled][k]) * z[k, p:]])
            weights.append(problem.prior_mean + u)
        return pt.stack(weights)

    def _pilot(self, model: pm.Model) -> Any:
        """Return the pilot's uncertainty, from normals that all τ share and y never sees."""
        assert self.inherited is not None
        rank, groups = self.inherited[0].root.shape[1], len(self.inherited[0].pooled_sd)
        model.add_coord("pilot_weight", range(rank + groups))
        z = pm.Normal("z_pilot", dims="pilot_weight")
        weights = pt.stack([pt.as_tensor(part.root) @ z[:rank] for part in self.inherited])
        if not groups:
            return weights
        pooled_sd = np.stack([part.pooled_sd for part in self.inherited])
        return pt.inc_subtensor(weights[:, -groups:], pooled_sd * z[rank:])

    def _curves(self, weights: Any) -> Any:
        curves = [parts.curve(p.features, weights[k]) for k, p in enumerate(self.problems)]
        return self.rows.centre + self.rows.scale * pt.stack(curves)

    def _sigma(self) -> Any:
        """Return the scale of each row, in a shape that broadcasts to (τ, rows)."""
        scale, row_scales = self.rows.scale, np.stack([p.row_scale for p in self.problems])
        start = scale * np.exp([guide.sigma.mean_log for guide in self.guides])  # type: ignore[union-attr]
        prior = self.problems[0].sigma
        if isinstance(prior, Known):
            return pm.Data("sigma", start[:, None] * row_scales, dims=_ROWS)
        density = LogDensity.stack([guided.log_sigma_density(prior).times(scale)])
        return _positive("sigma", density, start)[:, None] * row_scales


def _positive(name: str, density: LogDensity, start: np.ndarray) -> Any:
    """Add the variable, one for each τ, whose logarithm has this density."""
    unit, common = np.exp(density.centre), {"dims": "tau", "initval": start}
    if density.precision.all():
        return pm.LogNormal(name, mu=density.centre, sigma=density.precision**-0.5, **common)
    if (density.exponent == 1).all():
        return pm.Gamma(name, alpha=density.power, beta=density.rate / unit, **common)
    if (density.exponent == -1).all():
        return pm.InverseGamma(name, alpha=-density.power, beta=density.rate * unit, **common)
    assert (density.exponent == 2).all() and (density.power == 1).all()
    return pm.HalfNormal(name, sigma=unit / np.sqrt(2 * density.rate), **common)


def _whitened_mean(problem: Problem, guide: Estimate, theta: np.ndarray) -> np.ndarray:
    assert isinstance(guide.weights, Gaussian)
    (lower, pooled_sd, _), mean = problem.prior.root(theta), guide.weights.mean
    dense = solve_triangular(lower, mean[: len(lower)], lower=True)
    return np.concatenate([dense, mean[len(lower) :] / pooled_sd])
