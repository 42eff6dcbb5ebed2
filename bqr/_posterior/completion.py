"""What forecasts need beyond the fitted curves: the ladder, the copula and the population's scale.

They are learnt from the rows on first use, so a fit that is never asked for them costs no more.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from bqr._data.response import Response
from bqr._data.rows import Rows
from bqr._data.source import RowSource
from bqr._dependence.correlation import factor_values
from bqr._dependence.measurement import correlation_fitter, measure
from bqr._likelihoods.distribution import LOCATION, DistributionModel
from bqr._likelihoods.noise import normal_score
from bqr._likelihoods.observations import Observations
from bqr._posterior.correlation import NoiseCorrelation
from bqr._posterior.correlation_fit import learn_correlation, runs_of
from bqr._posterior.forecast import Forecast
from bqr._posterior.ladder import Ladder, LadderLevels, fit_ladder, with_ladder
from bqr._posterior.lazy import Lazy
from bqr._posterior.population_scale import learn_population_scale
from bqr._posterior.posterior import Posterior
from bqr._posterior.quantile_table import QuantileTable
from bqr._posterior.response_forecast import logits_between
from bqr._runtime import blas_threads
from bqr._stages.preparation import Preparation
from bqr._stages.second import SecondStage
from bqr._terms.hyperpriors import main_hyperpriors

_ERROR_DRAWS = 32


def completed(posterior: Posterior, prepared: Preparation, rows: Rows, at_once: bool) -> Posterior:
    """Complete a new fit, whose `rows` keep their neighbours. Rows on Dask are read `at_once`."""
    if prepared.second is None:
        return posterior
    posterior = replace(
        posterior, ladder=Ladder(partial(fit_ladder, prepared.second, posterior.taus))
    )
    if dependence := prepared.first.dependence:
        learn = partial(_correlation, posterior, rows, dependence.fitter.factors)
        posterior = replace(
            posterior, dependent_on=_names(rows.sampling.names), correlation=Lazy(learn)
        )
    if posterior.has_groups:
        scale = Lazy(partial(learn_population_scale, posterior, rows))
        posterior = replace(posterior, population_scale=scale)
    for part in (posterior.ladder, posterior.correlation, posterior.population_scale):
        if at_once and part:
            part.get()
    return posterior


def completed_from_file(
    posterior: Posterior, rows: Rows | None, names: dict[str, str], theta: dict[str, float]
) -> Posterior:
    """Complete a fit of file format 2, if it kept its rows. `theta` is in the user's units.

    One with groups gets no ladder, which would move its population's fitted quantiles.
    """
    posterior = replace(posterior, dependent_on=_names(names))
    if rows is None or posterior.law is None:
        return posterior
    if not posterior.has_groups:
        posterior = replace(
            posterior, ladder=Ladder(partial(_saved_ladder, posterior, rows, theta))
        )
    if not rows.sampling.is_dependent:
        return replace(posterior, dependent_on={})
    return replace(posterior, correlation=Lazy(partial(_saved_correlation, posterior, rows)))


def _names(names: dict[str, str]) -> dict[str, str]:
    return {key: names[key] for key in ("cluster", "serial") if key in names}


def _correlation(posterior: Posterior, rows: Rows, factors: np.ndarray) -> NoiseCorrelation:
    """Learn it from the rows' places in the fitted distribution of y."""
    assert posterior.law is not None
    rows = rows.take(runs_of(rows.sampling, len(rows.y)))
    factors = factors[:, : 0 if rows.sampling.cluster is None else None]
    if not len(rows.y):
        return NoiseCorrelation(factors[:, :0], np.empty((0, 3)), 1.0)
    with blas_threads(posterior.design.dense_size):
        ends = normal_score(logits_between(posterior, rows.frame, np.array(rows.intervals)))
        block = Forecast(with_ladder(posterior).latent, rows.frame, len(rows.y))
        row_map, rng = block.law_maps[LOCATION], np.random.default_rng(0)
        errors = row_map.apply(
            posterior.law.curves[LOCATION].centred().draw(rng, (_ERROR_DRAWS,)).T
        )
        table, values = QuantileTable.of(block.central), factor_values(row_map.features, factors)
        errors /= _ERROR_DRAWS**0.5 * table.spread[:, None]
        # The likelihoods of different scales can be compared only if every row has a density.
        has_density = not posterior.domain.has_ties and np.array_equal(*ends)
        learns_scale = has_density and rows.sampling.cluster is not None
        return learn_correlation(
            ends, errors, values, factors, rows.sampling, table if learns_scale else None
        )


def _saved_stage(posterior: Posterior, rows: Rows) -> tuple[DistributionModel, Observations]:
    design, response = posterior.design, Response.learn(rows, posterior.domain)
    response = replace(response, centre=posterior.centre, scale=posterior.scale)
    source = RowSource.in_memory(rows, [term.factors for term in design.terms])
    model = DistributionModel(design, main_hyperpriors(posterior.scale, {}, True))
    return model, Observations(design, response, source)


def _saved_ladder(posterior: Posterior, rows: Rows, theta: dict[str, float]) -> LadderLevels:
    (model, data), law = _saved_stage(posterior, rows), posterior.law
    assert law is not None
    logs = {
        h.label: np.log(theta[h.label] / h.unit) for h in model.hyperparameters if h.label in theta
    }
    dependence = (
        measure(correlation_fitter(model, data), law) if rows.sampling.is_dependent else None
    )
    return fit_ladder(SecondStage(law, model, logs, data, dependence), posterior.taus)


def _saved_correlation(posterior: Posterior, rows: Rows) -> NoiseCorrelation:
    return _correlation(posterior, rows, correlation_fitter(*_saved_stage(posterior, rows)).factors)
