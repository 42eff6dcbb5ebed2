"""Plots of a formula's terms: one effect, the coefficients, and the importance of each."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bqr import plots
from bqr._errors import unknown
from bqr._reports import effects
from bqr._reports.pictures.context import PlotContext
from bqr._reports.pictures.curves import draw_curves
from bqr._reports.pictures.surface import draw_surface
from bqr._reports.ranking import ranked_terms
from bqr._terms.effects import effect_names, per_unit
from bqr.plots._importance import importance
from bqr.plots._panels import drawn_on
from bqr.plots._style import plain


def draw_effect(
    context: PlotContext,
    feature_means: np.ndarray,
    term: Any,
    x: Any,
    tau: Any,
    at: Any,
    ci_prob: float,
    ax: Any,
) -> Axes:
    """Draw one term: as curves along `x`, or by default as a map if it reads several numbers."""
    term = _default_term(context) if term is None else term
    effect = effects.effect(context.posterior, feature_means, term)
    design, factor, multiplier = per_unit(effect.design)
    slicer = context.slicer.within(replace(effect, design=design, scale=effect.scale * factor))
    # The intercept is a value of y, and any other effect is a difference.
    units, intercept = context.units, effect_names(context.posterior.design)[0]
    if units and term != intercept:
        units = units.of_differences()
    subject = f"coefficient of {multiplier}" if multiplier else f"effect of {term}"
    ylabel = f"{subject}\non {units.name if units else context.ylabel}"
    context = replace(context, slicer=slicer, ylabel=ylabel, units=units, is_effect=True)
    if x is None and sum(not variable.levels for variable in slicer.ranges) > 1:
        return draw_surface(context, None, None, tau, at, ax)
    return draw_curves(context, x, at=at, ci_prob=ci_prob, tau=tau, ax=ax)


def _default_term(context: PlotContext) -> str:
    """Name the first ``gp()``, or else the most important ``auto()``, or else the first term."""
    design = context.posterior.design
    candidates = {term.name for term in (*design.gp_terms, *design.auto_terms)}
    for term in ranked_terms(context.posterior, context.rows):
        if term.name in candidates:
            return term.effect_name
    intercept, *others = effect_names(design)
    return others[0] if others else intercept


def draw_coefficients(
    context: PlotContext,
    table: pd.DataFrame,
    terms: Any,
    ci_prob: float,
    panels: bool | None,
    ax: Any,
) -> Axes:
    """Draw chosen rows of `Fit.coefficients`, in their order: by default all but the intercept."""
    names = table["term"].unique().tolist()
    if terms is None:
        terms = names[1:] or names
    terms = [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
    for term in terms:
        if term not in names:
            raise unknown("coefficient", term, names)
    chosen = table.set_index("term").loc[terms].reset_index()
    first = plots.coefficients(chosen, ci_prob=ci_prob, title=context.caption, panels=panels, ax=ax)
    for panel in drawn_on(first, ax):
        if panel.get_ylabel():
            panel.set_ylabel(plain(f"coefficient for {context.ylabel}"))
    return first


def draw_importance(
    context: PlotContext, table: pd.DataFrame, most: int, ci_prob: float, ax: Any
) -> Axes:
    """Draw the table of `Fit.importance`."""
    if table.empty:
        raise ValueError("The formula has no term but the intercept. Add an input.")
    return importance(table, most, ci_prob, context.ylabel, context.caption, ax)
