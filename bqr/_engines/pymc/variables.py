"""Ordinary random variables that start at the default fit, and that samplers see standardised.

The standardising is a transform with its Jacobian, so it changes a sampler's speed and never its
target. PyMC gives a transform only the inputs of its own variable. So `Standardised` wraps a stock
distribution together with the tensors that its transform needs, which its law ignores.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from bqr._engines.naming import variable_names
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.linalg import shape_of
from bqr._maths.distributions import LogDensity
from bqr._terms.prior import Hyperparameter, Prior

_CORRELATED = 0.3


class DerivedRV(pm.SymbolicRandomVariable):
    """A variable whose first input is a draw from a stock distribution, as in `pm.Censored`.

    Subclasses stand at module level, each with a `pm.Distribution` that gives its density. Unlike a
    `pm.CustomDist`, they therefore keep that density when a model is sent to another process.
    """

    @staticmethod
    def draw(source: Any, *parameters: Any) -> Any:
        """Turn the stock draw into this variable's."""
        return source.copy()

    @classmethod
    def add(cls, name: str, label: str, inputs: list[Any], dims: Any, **options: Any) -> Any:
        """Add the variable to the model, which shows its distribution as `label`."""
        inputs = list(map(pt.as_tensor, inputs))
        inner = [x.type() for x in inputs]
        drawn = pt.specify_shape(cls.draw(*inner), inner[0].type.shape).astype(inner[0].dtype)
        op = cls(inputs=inner, outputs=[drawn], ndim_supp=0, name=label)
        op._print_name = label, rf"\operatorname{{{label}}}"
        dims = (dims,) if isinstance(dims, str) else dims
        return pm.modelcontext(None).register_rv(op(*inputs), name, dims=dims, **options)


class StandardisedRV(DerivedRV):
    """Its inputs are a stock distribution, a starting value, and what its transform reads."""


class Standardised(pm.Distribution):
    """The law of a `StandardisedRV`, which is that of its stock distribution."""

    rv_type = StandardisedRV

    def logp(value: Any, law: Any, *_: Any) -> Any:
        """Return the log density."""
        return pm.logp(law, value)

    def support_point(rv: Any, law: Any, start: Any, *_: Any) -> Any:
        """Return the start. An ``initval=`` would stop PyMC from cloning the model."""
        return start.astype(rv.dtype)


class StandardisedLog(Transform):
    """log x = centre + spread·v."""

    name = "standardised"

    def forward(self, x: Any, *inputs: Any) -> Any:
        """Return v."""
        *_, centre, spread = inputs
        return _like(x, (pt.log(x) - centre) / spread)

    def backward(self, v: Any, *inputs: Any) -> Any:
        """Return x."""
        *_, centre, spread = inputs
        return _like(v, pt.exp(centre + spread * v))

    def log_jac_det(self, v: Any, *inputs: Any) -> Any:
        """Return log(x·spread)."""
        *_, centre, spread = inputs
        return _like(v, centre + spread * v + pt.log(spread))


def _like(template: Any, x: Any) -> Any:
    return pt.specify_shape(x, template.type.shape).astype(template.dtype)


def add_positive(
    name: str, family: Any, given: dict[str, Any], centre: Any, spread: Any, dims: Any
) -> Any:
    """Add ``family(name, **given)``, whose posterior has log x near centre ± spread."""
    inputs = [family.dist(**given, shape=shape_of(centre)), pt.exp(centre), centre, spread]
    return StandardisedRV.add(
        name, family.__name__, inputs, default_transform=StandardisedLog(), dims=dims
    )


def family_of(densities: list[LogDensity], arrays: Arrays) -> tuple[Any, dict[str, Any]]:
    """Return PyMC's distribution, and its parameters, for the x whose log has each τ's density."""
    density, each = LogDensity.stack(densities), arrays.each
    unit = np.exp(density.centre)
    if np.all(density.precision):
        return pm.LogNormal, {"mu": each(density.centre), "sigma": each(density.precision**-0.5)}
    if np.all(density.exponent == 1):
        return pm.Gamma, {"alpha": each(density.power), "beta": each(density.rate / unit)}
    if np.all(density.exponent == -1):
        return pm.InverseGamma, {"alpha": each(-density.power), "beta": each(density.rate * unit)}
    assert np.all(density.exponent == 2) and np.all(density.power == 1)
    return pm.HalfNormal, {"sigma": each(unit / np.sqrt(2 * density.rate))}


def add_hyperparameters(
    labels: list[Hyperparameter],
    priors: list[Prior],
    starts: np.ndarray,
    roots: list[np.ndarray],
    arrays: Arrays,
) -> list[Any]:
    """Add each learnt hyperparameter in the user's units, and return all the entries of θ.

    For each of the `priors`, θ has about the posterior mean in `starts`, and its free entries a
    covariance with one of the `roots`. An entry is standardised given earlier ones that it moves
    with, as a lengthscale does with an amplitude. Where it is held, its variable keeps its prior.
    """
    each, covariances = arrays.each, np.tile(np.eye(len(labels)), (len(priors), 1, 1))
    for covariance, prior, root in zip(covariances, priors, roots, strict=True):
        covariance[np.ix_(prior.free, prior.free)] = root @ root.T
    sds = np.sqrt(covariances.diagonal(0, 1, 2))
    correlations = np.abs(covariances / sds[:, None] / sds[..., None]).max(axis=0)
    free = np.array([[entry.free for entry in prior.hyperparameters] for prior in priors])
    names = variable_names([h._replace(free=bool(free[:, j].any())) for j, h in enumerate(labels)])
    theta = list(map(each, starts.T))
    for j, name in names.items():
        entries = [prior.hyperparameters[j] for prior in priors]
        near = [i for i in names if i < j and correlations[i, j] > _CORRELATED]
        cross, log_unit = covariances[:, near, j], np.log(entries[0].unit)
        slopes = np.linalg.solve(covariances[:, near][..., near], cross[..., None])[..., 0]
        centre = each(starts[:, j] + log_unit - (slopes * starts[:, near]).sum(axis=1))
        centre += sum(each(slope) * theta[i] for i, slope in zip(near, slopes.T, strict=True))
        spread = each(np.sqrt(covariances[:, j, j] - (slopes * cross).sum(axis=1)))
        law = family_of([entry.prior.times(entry.unit) for entry in entries], arrays)
        # The prior's Cholesky factor needs double precision, whatever PyTensor's floatX is.
        value = add_positive(name, *law, centre, spread, arrays.dims()).astype("float64")
        learnt = pt.log(value) - log_unit
        theta[j] = learnt if free[:, j].all() else pt.switch(each(free[:, j]), learnt, theta[j])
    return theta
