"""The asymmetric Laplace in PyMC, as it is or as a mixture of normals over w. c is τ(1−τ)."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.pymc.variables import positive
from bqr._maths.laplace_interval import log_probability


def add_likelihood(
    name: str, f: Any, sigma: Any, tau: Any, y: Any, w_name: str | None, dims: Any, held: Any = None
) -> Any:
    """Add y, and w too if it has a name. w follows the residuals, unless some are `held`."""
    if w_name is None:
        return pm.AsymmetricLaplace(name, **_laplace(f, sigma, tau), observed=y, dims=dims)
    w = _add_w(w_name, (y - f) / sigma if held is None else held, tau, dims)
    return pm.Normal(name, *_mixture(f, sigma, tau, w), observed=y, dims=dims)


def add_general_likelihood(
    f: Any,
    sigma: Any,
    tau: Any,
    y: Any,
    counts: Any,
    ends: Any,
    latent: bool,
    dims: Any,
    held: Any = None,
) -> Any:
    """Add y for rows with frequency weights, or with `ends` (low, high) that differ if censored.

    A row of weight k has its likelihood to the power k. In the mixture that is the scale σ/k, times
    (c/σ)ᵏ⁻¹/k. An interval's probability has no such form, so w is integrated out of a censored
    row, and keeps its prior there. A draw of y is that of one uncensored row.
    """
    censored = [] if ends is None else list(ends)
    given = [f, sigma, tau, counts, *censored]
    if latent:
        residual = counts * (y - f) / sigma if held is None else held
        given.append(
            _add_w("w", residual, tau, dims, censored[0] < censored[1] if censored else None)
        )

    def draw(f: Any, sigma: Any, tau: Any, *rest: Any) -> Any:
        return pm.AsymmetricLaplace.dist(**_laplace(f, sigma, tau), size=rest[-1])

    def logp(y: Any, f: Any, sigma: Any, tau: Any, counts: Any, *rest: Any) -> Any:
        if latent:
            exact = pm.logp(pm.Normal.dist(*_mixture(f, sigma / counts, tau, rest[-1])), y)
            exact += (counts - 1) * pt.log(tau * (1 - tau) / sigma) - pt.log(counts)
        else:
            exact = counts * pm.logp(draw(f, sigma, tau, None), y)
        if not censored:
            return exact
        low, high = rest[:2]
        # An exact row's empty interval would make the gradient NaN.
        chance = log_probability(low, pt.switch(low < high, high, np.inf), f, sigma, tau, pt)
        return pt.switch(low < high, counts * chance, exact)

    label = "Normal" if latent else "AsymmetricLaplace"
    return pm.CustomDist("y", *given, dist=draw, logp=logp, class_name=label, observed=y, dims=dims)


def _laplace(f: Any, sigma: Any, tau: Any) -> dict[str, Any]:
    """Return PyMC's parameters. Its b is a rate, √c/σ."""
    return {"mu": f, "b": pt.sqrt(tau * (1 - tau)) / sigma, "kappa": pt.sqrt(tau / (1 - tau))}


def _mixture(f: Any, sigma: Any, tau: Any, w: Any) -> tuple[Any, Any]:
    """Return the mean f + (1 − 2τ)/c·σw and the sd σ√(2w/c) of y given w."""
    c = tau * (1 - tau)
    return f + (1 - 2 * tau) / c * sigma * w, sigma * pt.exp(0.5 * pt.log(w)) * pt.sqrt(2 / c)


def _add_w(name: str, residual: Any, tau: Any, dims: Any, unseen: Any = None) -> Any:
    """Add w ~ Exponential(1), standardised about its law given a residual r in units of σ.

    With k = √(r²/4 + 0.01), log w has about the mean log(2c(k + ½)) and the variance log(1 + 1/k).
    Following r removes the funnel between w and the curve.
    """
    k = pt.sqrt(0.25 * residual * residual + 0.01)
    centre, spread = pt.log(2 * tau * (1 - tau) * (k + 0.5)), pt.sqrt(pt.log1p(1 / k))
    if unseen is not None:
        centre, spread = pt.switch(unseen, -0.5, centre), pt.switch(unseen, 1.3, spread)
    return positive(name, pm.Exponential, {"lam": pt.constant(1.0)}, centre, spread, dims)
