"""Ordinary random variables that start at the default fit, and that samplers see standardised.

The standardising is a transform with its Jacobian, so it changes a sampler's speed and never its
target. The start is a support point, since ``initval=`` stops PyMC from cloning a model. A
transform that moves with other unknowns finds them among its variable's inputs, which PyMC keeps in
step when it clones or edits a model. The variable's own law ignores them.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from bqr._maths.distributions import LogDensity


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
    name: str, density: LogDensity, centre: Any, spread: Any, arrays: Any, dims: Any
) -> Any:
    """Add the variable whose logarithm has this prior density, as `positive` does."""
    family, given = family_of(density)
    tensors = {key: arrays.constant(f"{name} {key}", value) for key, value in given.items()}
    moments = arrays.constant(f"{name} centre", centre), arrays.constant(f"{name} spread", spread)
    return positive(name, family, tensors, *moments, dims)
