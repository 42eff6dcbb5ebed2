"""Plots of arrays and tables. Each takes `ax` and returns it.

The ``plot`` methods of a `bqr.Fit` call these. Call them yourself to draw another model's
quantiles, or a table that you have changed.
"""

from bqr.plots._checks import calibration, trace
from bqr.plots._curves import curves
from bqr.plots._regions import fan_chart, quantile_function
from bqr.plots._terms import coefficients, surface

__all__ = [
    "calibration",
    "coefficients",
    "curves",
    "fan_chart",
    "quantile_function",
    "surface",
    "trace",
]
