"""Running an engine on a model, and recording how it went."""

import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bqr._data.domain import Domain
from bqr._data.response import Response
from bqr._data.source import RowSource
from bqr._engines import registry
from bqr._engines.limits import check_room
from bqr._engines.problem import Estimate, Problems
from bqr._errors import BqrWarning, ConvergenceWarning, unknown
from bqr._fit import Fit
from bqr._maths.distributions import LogDensity
from bqr._posterior.assembly import assemble, assemble_mass
from bqr._posterior.completion import completed
from bqr._posterior.digest import digest_of
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Additive, Deferred, Record
from bqr._posterior.support import Support
from bqr._reports.checks import warn_if_bad
from bqr._runtime import blas_threads, progress, seed_from
from bqr._stages.first import FirstStage
from bqr._stages.masses import fit_mass
from bqr._stages.preparation import Preparation, calibrated, prepare
from bqr._stages.sampled import with_draws
from bqr._stages.undeclared import undeclared
from bqr._terms.design import Design
from bqr.priors._families import Family

_DEFAULT = "collapsed_vb"
_SHOWN_ROWS = 3000


@dataclass
class Fitter:
    """A model's checked parts. It prepares once, for all engines.

    The default engine reads the rows in blocks, and the others need them all at once. So they
    refuse a table that was given `on_dask`. `given` has the rows with their own y, and `source`
    those of the latent u. A fit that only reports terms makes no `forecasts`.
    """

    design: Design
    response: Response
    given: RowSource
    source: RowSource
    on_dask: bool
    taus: np.ndarray
    calibrate: bool
    noncrossing: bool
    priors: Mapping[str, Family]
    forecasts: bool = True
    _prepared: tuple[Preparation, float] | None = field(default=None, init=False)

    @cached_property
    def masses(self) -> list[FirstStage | None]:
        """The fit of each side's mass."""
        return [
            fit_mass(self.design, self.response, self.given, side, self.priors, lambda: None)
            if has_mass
            else None
            for side, has_mass in enumerate(self.response.domain.masses)
        ]

    @property
    def prepared(self) -> Preparation:
        """The preparation, made without a progress bar if need be."""
        with progress(0, "", False) as tick, blas_threads(self.design.dense_size):
            return self._prepare(tick)[0]

    def refuse_dask(self, what: str) -> None:
        """Refuse what needs all the rows in one place."""
        if self.on_dask:
            raise ValueError(
                f"{what} needs all the rows in one place, and this model's are on Dask. Use the "
                f"default fit, or make a Model of a part that fits in memory, such as "
                f"data.sample(frac=0.01).compute()."
            )

    def fit(
        self,
        method: str,
        random_seed: Any,
        progressbar: bool,
        hyperparameters: str | Fit,
        options: dict[str, Any],
    ) -> Fit:
        """Do the work of `Model.fit`."""
        registry.load(method, options)
        if method != _DEFAULT:
            self.refuse_dask(f"method={method!r}")
            if refusal := self.design.refusal(len(self.source.contiguous.y)):
                raise ValueError(refusal)
        settings = registry.defaults(method) | options
        check_room(len(self.taus), len(self.source.contiguous.y), self.design.size, settings)
        seed = seed_from(random_seed)
        rng = np.random.default_rng([seed, 1])
        is_default = (
            method == _DEFAULT
            and hyperparameters == "learn"
            and settings == registry.defaults(method)
        )
        steps = len(self.taus) * ((self._prepared is None) + (not is_default))
        with progress(steps, method, progressbar) as tick, blas_threads(self.design.dense_size):
            prepared, seconds = self._prepare(tick)
            started = time.perf_counter()
            held, masses = self._held(prepared, hyperparameters), self.masses
            figures: dict[str, Any] = {}
            if registry.ENGINES[method].samples_first and self.calibrate:
                stages = [prepared.first, *masses]
                stages, figures = _sampled(method, held is None, rng, tick, options, stages)
                first, *masses = stages
                assert first is not None
                prepared = calibrated(first, self.taus, lambda text, steps=0: tick(text, 0))
            problems = prepared.problems if held is None else prepared.problems.held(held)
            if is_default and not isinstance(problems.on_sample[0].sigma, LogDensity):
                estimates = prepared.guides
            else:
                estimates = registry.run(method, problems, prepared.guides, rng, tick, options)
                estimates = [replace(e, stats=e.stats | figures) for e in estimates]
            posterior = assemble(prepared, estimates, self.noncrossing, seed, rng)
            posterior = self.with_domain(posterior, masses)
            seconds += time.perf_counter() - started
            return self.finish(
                posterior, prepared, problems, estimates, method, options, seconds, held is None
            )

    def posterior(self, prepared: Preparation, estimates: list[Estimate], seed: int) -> Posterior:
        """Assemble estimates that no engine has just made."""
        return assemble(prepared, estimates, self.noncrossing, seed, np.random.default_rng(seed))

    def with_domain(self, latent: Posterior, masses: list[FirstStage | None]) -> Posterior:
        """Add all that makes y from the latent curves."""
        rng = np.random.default_rng([latent.seed, 4])
        lower, upper = (assemble_mass(mass, latent.seed, rng) if mass else None for mass in masses)
        support = Support.of(self.given.rows)
        return replace(latent, support=support, domain=self.response.domain, masses=(lower, upper))

    def finish(
        self,
        posterior: Posterior,
        prepared: Preparation,
        problems: Problems,
        estimates: list[Estimate],
        method: str,
        options: dict[str, Any],
        seconds: float,
        learnt: bool = True,
    ) -> Fit:
        """Record how a posterior was made, and warn if it cannot be trusted."""
        if learnt and registry.ENGINES[method].variational:
            treatment = "optimised"
        else:
            treatment = "integrated" if estimates[0].theta.ndim > 1 else "held"
        stages = [prepared.first, *filter(None, self.masses)]
        record = Record(
            method=method,
            options=options,
            treatment=treatment,
            seconds=seconds,
            estimates=estimates,
            hyperparameters=prepared.hyperparameters(),
            pilot_hyperparameters=prepared.first_hyperparameters(),
            pilot_converged=not self.calibrate or all(own.best.fitted.converged for own in stages),
            patterned=prepared.first.patterned,
            undeclared=undeclared(prepared.first),
            short_bases=prepared.short_bases,
            user_priors={key: repr(prior) for key, prior in self.priors.items()},
            rows=self.given.rows,
            row_scales=Deferred(partial(_row_scales, problems), len(estimates)),
            problems=problems,
            weight_priors=[problem.prior for problem in problems.on_sample],
            sampling=self.source.rows.sampling.names,
        )
        if posterior.domain.hides_link:
            asked = (method, options) if "from_trace" not in options else (_DEFAULT, {})
            fit = partial(self._on_scale_of_y, *asked, posterior.seed)
            # A table on Dask may be gone by the time that its coefficients are asked for.
            record = replace(record, on_scale_of_y=fit() if self.on_dask else Deferred(fit, 1))
        # A large table is checked, and described, by its weighted sample.
        warn_if_bad(posterior, record)
        if self.forecasts:
            posterior = completed(posterior, prepared, self.given.contiguous, self.on_dask)
        if self.on_dask or not self.given.at_hand.is_whole:
            record = replace(
                record, digest=digest_of(posterior.design, record), rows=self.given.contiguous
            )
        if self.on_dask:
            sample = self.given.at_hand.simple()
            sample = sample.take(np.random.default_rng(0).permutation(len(sample.y))[:_SHOWN_ROWS])
            record = replace(record, rows=None, row_scales=None, problems=None, sample=sample)
        return Fit(posterior, record)

    def _on_scale_of_y(self, method: str, options: dict[str, Any], seed: int) -> list[Additive]:
        """Fit the terms to y itself, so that each is the best of its form through the quantile."""
        response = Response.learn(self.given.rows, Domain())
        with warnings.catch_warnings():
            # The checks of the rows have been made once already.
            warnings.simplefilter("ignore", BqrWarning)
            warnings.simplefilter("default", ConvergenceWarning)
            design = replace(self.design, best_lines=True)
            plain = replace(
                self, design=design, response=response, source=self.given, forecasts=False
            )
            return [plain.fit(method, seed, False, "learn", options)._additive]

    def _prepare(self, tick: Callable[..., None]) -> tuple[Preparation, float]:
        """Run the default fit once, and return it with the time that it took."""
        if self._prepared is None:
            started = time.perf_counter()
            prepared = prepare(
                self.design,
                self.response,
                self.source,
                self.taus,
                self.calibrate,
                self.priors,
                tick,
            )
            self._prepared = prepared, time.perf_counter() - started
        return self._prepared

    def _held(self, prepared: Preparation, hyperparameters: str | Fit) -> list[np.ndarray] | None:
        """Return each τ's θ, if it is to be held."""
        if isinstance(hyperparameters, Fit):
            source, labels = hyperparameters._record, prepared.hyperparameters()
            if (
                source.treatment == "integrated"
                or not np.array_equal(hyperparameters._posterior.taus, self.taus)
                or [(h.label, h.unit) for h in source.hyperparameters]
                != [(h.label, h.unit) for h in labels]
            ):
                raise ValueError(
                    "hyperparameters= needs a VB fit of this model, with the same data and "
                    "quantiles. Pass model.fit(), or 'hold'."
                )
            held = source.estimates
        elif hyperparameters == "hold":
            held = prepared.guides
        elif hyperparameters == "learn":
            return None
        else:
            raise unknown("value of hyperparameters", hyperparameters, ["learn", "hold"])
        return [estimate.theta for estimate in held]


def _row_scales(problems: Problems) -> list[np.ndarray]:
    return [problem.rows.row_scale for problem in problems.whole]


def _sampled(
    method: str,
    learn: bool,
    rng: np.random.Generator,
    tick: Callable[..., None],
    options: dict[str, Any],
    stages: list[Any],
) -> tuple[list[Any], dict[str, float]]:
    """Sample each stage 1 that is not None. Also returns the worst figures of their chains."""
    found: list[Any] = []
    worst: dict[str, float] = {}
    for first in stages:
        if first is not None:
            sampler = registry.module(method).sample_first
            draws, figures = sampler(first.best, learn, rng, tick, **options)
            first = with_draws(first, draws["weights"], draws["theta"])
            for name, value in figures.items():
                worse = min if name == "first_ess_bulk" else max
                worst[name] = worse(value, worst.get(name, value))
        found.append(first)
    return found, worst
