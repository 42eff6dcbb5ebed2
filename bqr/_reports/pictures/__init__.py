"""From a fit to the arrays and tables that `bqr.plots` draws. Importing this loads matplotlib."""

from bqr._reports.pictures.checks import draw_bounds, draw_calibration, draw_worms
from bqr._reports.pictures.context import PlotContext
from bqr._reports.pictures.contrast import draw_contrast
from bqr._reports.pictures.curves import draw_curves, draw_derivative, draw_fan
from bqr._reports.pictures.distribution import draw_quantile_function, draw_return_levels
from bqr._reports.pictures.surface import draw_surface
from bqr._reports.pictures.terms import draw_coefficients, draw_effect, draw_importance

__all__ = [
    "PlotContext",
    "draw_bounds",
    "draw_calibration",
    "draw_coefficients",
    "draw_contrast",
    "draw_curves",
    "draw_derivative",
    "draw_effect",
    "draw_fan",
    "draw_importance",
    "draw_quantile_function",
    "draw_return_levels",
    "draw_surface",
    "draw_worms",
]
