"""Ordinary random variables that start at the default fit, and that samplers see standardised.

The standardising is a transform with its Jacobian, so it changes a sampler's speed and never its
target. The start is a support point, since ``initval=`` stops PyMC from cloning a model. A
transform that moves with other unknowns finds them among its variable's inputs, which PyMC keeps in
step when it clones or edits a model. The variable's own law ignores them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from bqr._engines.naming import variable_names
from bqr._maths.distributions import LogDensity
from bqr._terms.prior import Hyperparameter, Prior

Tensor = Callable[[np.ndarray], Any]
"""Makes a tensor of an array."""
_CORRELATED = 0.3


def parameters(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pick a `pm.CustomDist`'s parameters from its inputs, between the size and the generator."""
    return inputs[1:-1]


class StandardisedLog(Transform):
    """log x = centre + spread·v, where those are the variable's last two parameters."""

    name = "standardised"

    def forward(self, x: Any, *inputs: Any) -> Any:
        """Return v."""
        *_, centre, spread = parameters(inputs)
        return (pt.log(x) - centre) / spread

    def backward(self, v: Any, *inputs: Any) -> Any:
        """Return x."""
        *_, centre, spread = parameters(inputs)
        return pt.exp(centre + spread * v)

    def log_jac_det(self, v: Any, *inputs: Any) -> Any:
        """Return log(x·spread)."""
        *_, centre, spread = parameters(inputs)
        return centre + spread * v + pt.log(spread)


def positive(
    name: str, family: Any, given: dict[str, Any], centre: Any, spread: Any, dims: Any
) -> Any:
    """Add ``family(name, **given)``, whose posterior has log x near centre ± spread."""

    def law(*values: Any, size: Any = None) -> Any:
        return family.dist(**dict(zip(given, values, strict=False)), size=size)

    return pm.CustomDist(
        name,
        *given.values(),
        centre,
        spread,
        dist=lambda *values: law(*values, size=_shape(values[-3])),
        logp=lambda x, *values: pm.logp(law(*values), x),
        support_point=lambda x, size, *values: pt.exp(values[-2]),
        default_transform=StandardisedLog(),
        class_name=family.__name__,
        shape=_shape(centre),
        dims=dims,
    )


def _shape(tensor: Any) -> tuple[Any, ...]:
    return tuple(n or tensor.shape[axis] for axis, n in enumerate(tensor.type.shape))


def family_of(density: LogDensity) -> tuple[Any, dict[str, np.ndarray]]:
    """Return PyMC's distribution, and its parameters, for the x whose log has this density."""
    unit = np.exp(density.centre)
    if np.all(density.precision):
        return pm.LogNormal, {"mu": density.centre, "sigma": density.precision**-0.5}
    if np.all(density.exponent == 1):
        return pm.Gamma, {"alpha": density.power, "beta": density.rate / unit}
    if np.all(density.exponent == -1):
        return pm.InverseGamma, {"alpha": -density.power, "beta": density.rate * unit}
    assert np.all(density.exponent == 2) and np.all(density.power == 1)
    return pm.HalfNormal, {"sigma": unit / np.sqrt(2 * density.rate)}


def add_positive(
    name: str, density: LogDensity, centre: Any, spread: Any, tensor: Tensor, dims: Any
) -> Any:
    """Add the variable whose logarithm has this prior density, as `positive` does."""
    family, given = family_of(density)
    tensors = {key: tensor(value) for key, value in given.items()}
    return positive(name, family, tensors, centre, spread, dims)


def add_hyperparameters(
    labels: list[Hyperparameter],
    priors: list[Prior],
    starts: np.ndarray,
    covariances: np.ndarray,
    tensor: Tensor,
    dims: Any,
) -> dict[int, Any]:
    """Add each learnt entry of θ in the user's units, and return its value by its place in θ.

    The arrays give θ about its posterior mean and covariance, for each of the `priors`. An entry is
    standardised given the earlier ones that it moves with, as a lengthscale does with an amplitude.
    """
    added: dict[int, Any] = {}
    sds = np.sqrt(covariances.diagonal(0, 1, 2))
    correlations = np.abs(covariances / sds[:, None] / sds[..., None]).max(axis=0)
    for j, name in variable_names(labels).items():
        entries = [prior.hyperparameters[j] for prior in priors]
        density = LogDensity.stack([entry.prior.times(entry.unit) for entry in entries])
        near = [i for i in added if correlations[i, j] > _CORRELATED]
        cross, log_unit = covariances[:, near, j], np.log(entries[0].unit)
        slopes = np.linalg.solve(covariances[:, near][..., near], cross[..., None])[..., 0]
        centre = tensor(starts[:, j] + log_unit - (slopes * starts[:, near]).sum(axis=1))
        for i, slope in zip(near, slopes.T, strict=True):
            centre += tensor(slope) * added[i]
        spread = tensor(np.sqrt(covariances[:, j, j] - (slopes * cross).sum(axis=1)))
        added[j] = pt.log(add_positive(name, density, centre, spread, tensor, dims)) - log_unit
    return added
