"""A formula's curve, and the asymmetric Laplace, as parts of a user's model."""

from collections.abc import Mapping
from typing import Any

from bqr._engines import registry
from bqr._engines.pymc import blocks
from bqr._maths.pinball import ascending_levels
from bqr._model import Model


def curve(
    name: str,
    formula: str,
    data: Any,
    *,
    quantile: float = 0.5,
    priors: Mapping[str, Any] | None = None,
    dims: str | None = None,
) -> Any:
    """Add a formula's curve, with the prior that it has in the paper's model.

    Parameters
    ----------
    name : str
        The curve's name. Its own variables are ``name::z``, ``name::gp_x_amplitude`` and so on.
    formula : str
        As for `bqr.Model`. The response is not observed here. It gives the curve its units and its
        basis, and tells samplers roughly where the curve is. With no response, as in
        ``"~ gp(x)"``, the curve has a centre of 0 and a scale of 1, which suits a logarithm.
    data : DataFrame or dict
        The rows. None may have a missing value.
    quantile : float, default 0.5
        The quantile of the response near which samplers start. It does not change the prior.
    priors : dict, optional
        As for `bqr.Model`, on amplitudes and lengthscales.
    dims : str, optional
        The name of the rows' dimension.

    Returns
    -------
    TensorVariable
        A deterministic with a value for each row.

    Examples
    --------
    >>> import bqr
    >>> import pymc as pm
    >>> data = bqr.datasets.load("engel")
    >>> with pm.Model():
    ...     f = bqr.pymc.curve("f", "foodexp ~ income", data, quantile=0.9)
    ...     y = bqr.pymc.asymmetric_laplace("y", f, pm.HalfNormal("sigma", 50), 0.9, data.foodexp)
    >>> f.type.shape
    (235,)
    """
    if len(ascending_levels(quantile)) > 1:
        raise ValueError("A curve has one quantile. Call curve once for each.")
    if isinstance(priors, Mapping) and "sigma" in priors:
        raise ValueError("A curve has no sigma. Give that prior to a variable of your own.")
    formula, table, has_response = blocks.with_response(formula, data)
    fitter = Model(formula, table, quantile, calibrate=False, priors=priors)._fitter
    if not fitter.source.contiguous.kept.all():
        raise ValueError(
            "Some rows have a missing value, so the curve would not line up with the table. Drop "
            "them first."
        )
    return blocks.add_curve(name, fitter.prepared, has_response, dims)


def asymmetric_laplace(
    name: str,
    f: Any,
    sigma: Any,
    quantile: Any,
    observed: Any,
    *,
    latent: bool = False,
    dims: Any = None,
) -> Any:
    """Observe y with the density τ(1−τ)/σ·exp(−ρ(y − f)/σ), where ρ is the pinball loss.

    This is a working likelihood: it locates the quantile, and its draws are no forecast of y.

    Parameters
    ----------
    name : str
        The name of the observed variable.
    f : tensor_like
        The τ-quantile of each row.
    sigma : tensor_like
        The scale σ: one for all rows, or one for each.
    quantile : float or array_like
        The level τ, strictly between 0 and 1.
    observed : array_like or TensorVariable
        The values of y.
    latent : bool, default False
        Whether to write the scale mixture, with an Exponential(1) variable called ``name_w``.
    dims : str or tuple of str, optional
        The names of y's dimensions.

    Returns
    -------
    TensorVariable
        The observed variable.
    """
    registry.check_value("latent", latent)
    return blocks.add_observed(name, f, sigma, quantile, observed, latent, dims)
