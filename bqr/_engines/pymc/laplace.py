"""The asymmetric Laplace in PyMC, as it is or as a mixture of normals over w. c is τ(1−τ).

A row of weight k has its likelihood to the power k. In the mixture that is the scale σ/k, times
(c/σ)ᵏ⁻¹/k. An interval's probability has no such form, so w is integrated out of a censored row,
and keeps its prior there.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt

from bqr._engines.pymc.linalg import shape_of
from bqr._engines.pymc.variables import DerivedRV, add_positive

_FARTHEST = 1e30
"""Stands for the open end of an interval, whose gradient would be NaN."""


def add_observed(name: str, f: Any, sigma: Any, tau: Any, y: Any, w: Any, dims: Any) -> Any:
    """Add exact rows of weight 1, given w unless that is None."""
    if w is None:
        return pm.AsymmetricLaplace(name, **_laplace(f, sigma, tau), observed=y, dims=dims)
    return pm.Normal(name, *_mixture(f, sigma, tau, w), observed=y, dims=dims)


def add_weighted(
    f: Any, sigma: Any, tau: Any, y: Any, w: Any, counts: Any, ends: list[Any], dims: Any
) -> Any:
    """Add rows with weights, and with any `ends` (low, high), which differ if a row is censored.

    A draw of y is that of one uncensored row.
    """
    one_row = pm.AsymmetricLaplace.dist(**_laplace(f, sigma, tau), shape=shape_of(y))
    given, options = [one_row, f, sigma, tau, counts], {"observed": y, "dims": dims}
    if w is None:
        return WeightedLaplaceRV.add("y", "AsymmetricLaplace", [*given, *ends], **options)
    return WeightedMixtureRV.add("y", "Normal", [*given, w, *ends], **options)


def add_w(name: str, residual: Any, tau: Any, dims: Any, censored: Any = None) -> Any:
    """Add w ~ Exponential(1), standardised about its law given a residual r in units of σ.

    With k = √(r²/4 + 0.01), log w has about the mean log(2c(k + ½)) and the variance log(1 + 1/k).
    Following r removes the funnel between w and the curve.
    """
    k = pt.sqrt(0.25 * residual * residual + 0.01)
    centre, spread = pt.log(2 * tau * (1 - tau) * (k + 0.5)), pt.sqrt(pt.log1p(1 / k))
    if censored is not None:
        centre, spread = pt.switch(censored, -0.5, centre), pt.switch(censored, 1.3, spread)
    return add_positive(name, pm.Exponential, {"lam": 1.0}, centre, spread, dims)


class WeightedLaplaceRV(DerivedRV):
    """Rows of `add_weighted`, with w integrated out."""


class WeightedMixtureRV(DerivedRV):
    """Rows of `add_weighted`, given w."""


class WeightedLaplace(pm.Distribution):
    """The likelihood of a `WeightedLaplaceRV`."""

    rv_type = WeightedLaplaceRV

    def logp(y: Any, one_row: Any, f: Any, sigma: Any, tau: Any, counts: Any, *ends: Any) -> Any:
        """Return each row's log likelihood."""
        return _unless_censored(counts * pm.logp(one_row, y), f, sigma, tau, counts, *ends)


class WeightedMixture(pm.Distribution):
    """The likelihood of a `WeightedMixtureRV`."""

    rv_type = WeightedMixtureRV

    def logp(y: Any, _: Any, f: Any, sigma: Any, tau: Any, counts: Any, w: Any, *ends: Any) -> Any:
        """Return each row's log likelihood."""
        exact = pm.logp(pm.Normal.dist(*_mixture(f, sigma / counts, tau, w)), y)
        exact += (counts - 1) * pt.log(tau * (1 - tau) / sigma) - pt.log(counts)
        return _unless_censored(exact, f, sigma, tau, counts, *ends)


def _unless_censored(exact: Any, f: Any, sigma: Any, tau: Any, counts: Any, *ends: Any) -> Any:
    """Give each censored row its interval's log probability, in place of its `exact` term.

    With t the point of (a, b] nearest to f, and distances in units of σ, that is
    −ρ(t − f) + log(τ(1 − exp(−(1−τ)(t − a))) + (1−τ)(1 − exp(−τ(b − t)))).
    """
    if not ends:
        return exact
    censored = ends[0] < ends[1]
    # An exact row's empty interval would make the gradient NaN.
    low, high = pt.maximum(ends[0], -_FARTHEST), pt.minimum(ends[1], _FARTHEST)
    high = pt.switch(censored, high, _FARTHEST)
    t = pt.clip(f, low, high)
    below, above = pt.expm1((tau - 1) * (t - low) / sigma), pt.expm1(tau * (t - high) / sigma)
    chance = pt.log(-tau * below - (1 - tau) * above) - (t - f) * (tau - (t < f)) / sigma
    return pt.switch(censored, counts * chance, exact)


def _laplace(f: Any, sigma: Any, tau: Any) -> dict[str, Any]:
    """Return PyMC's parameters. Its b is a rate, √c/σ."""
    return {"mu": f, "b": pt.sqrt(tau * (1 - tau)) / sigma, "kappa": pt.sqrt(tau / (1 - tau))}


def _mixture(f: Any, sigma: Any, tau: Any, w: Any) -> tuple[Any, Any]:
    """Return the mean f + (1 − 2τ)/c·σw and the sd σ√(2w/c) of y given w."""
    c = tau * (1 - tau)
    return f + (1 - 2 * tau) / c * sigma * w, sigma * pt.exp(0.5 * pt.log(w)) * pt.sqrt(2 / c)
