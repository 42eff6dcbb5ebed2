"""The chance of a mass at a bound, as a curve of its own.

A row is on one side of the mass or the other as a latent z = g(x) + e is above zero or below it.
That is stage 1 with every row an open interval, and with the scale, the skew and the shape of e
held, since the rows cannot show them. The rows that lie in no mass have other weights, so the ELBO
of the whole model is a sum of parts that are maximised one by one.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bqr._data.response import Response
from bqr._data.source import RowSource
from bqr._stages.first import FirstStage, fit_distribution
from bqr._terms.design import Design
from bqr._terms.hyperpriors import main_hyperpriors
from bqr.priors._families import Family

_INTERCEPT_SD = 3.0


def fit_mass(
    design: Design,
    response: Response,
    source: RowSource,
    side: int,
    priors: Mapping[str, Family],
    tick: Callable[[], None],
) -> FirstStage:
    """Fit one side's mass to all the rows. An amplitude in the units of y does not apply to it."""
    free = {term.name: replace(term, amplitude=None) for term in design.gp_terms}
    design = design.with_terms([free.get(term.name, term) for term in design.terms])
    priors = {key: prior for key, prior in priors.items() if "lengthscale" in key}
    hyperpriors = replace(
        main_hyperpriors(1.0, priors, True), intercept_sd=_INTERCEPT_SD, only_location=True
    )
    rows = source.mapped(partial(response.domain.side_rows, side))
    return fit_distribution(design, Response(0.0, 1.0, *np.empty((3, 0))), rows, hyperpriors, tick)
