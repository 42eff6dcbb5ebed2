"""Running an engine on a model, and recording how it went."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bqr._data.rows import Rows
from bqr._engines import registry
from bqr._engines.problem import Estimate, Problem
from bqr._errors import unknown
from bqr._fit import Fit
from bqr._maths.distributions import LogDensity
from bqr._models.user_priors import sigma_prior
from bqr._posterior.assembly import assemble
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports.checks import warn_if_bad
from bqr._runtime import blas_threads, progress, seed_from
from bqr._stages.preparation import Preparation, calibrated, prepare
from bqr._terms.design import Design


@dataclass
class Fitter:
    """A model's checked parts. It prepares once, for all engines."""

    design: Design
    rows: Rows
    taus: np.ndarray
    calibrate: bool
    noncrossing: bool
    priors: Mapping[str, Any]
    _prepared: tuple[Preparation, float] | None = None

    @property
    def densities(self) -> dict[str, LogDensity]:
        """The user's priors, as densities of logarithms."""
        return {key: prior._log_density() for key, prior in self.priors.items()}

    @property
    def prepared(self) -> Preparation:
        """The preparation, made without a progress bar if it is not yet made."""
        with progress(0, "", False) as tick, blas_threads(self.design.dense_size):
            return self._prepare(tick)[0]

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
        seed = seed_from(random_seed)
        rng = np.random.default_rng([seed, 1])
        is_default = method == "collapsed_vb" and not options and hyperparameters == "learn"
        steps = len(self.taus) * ((self._prepared is None) + (not is_default))
        with progress(steps, method, progressbar) as tick, blas_threads(self.design.dense_size):
            prepared, seconds = self._prepare(tick)
            started = time.perf_counter()
            held, figures = self._held(prepared, hyperparameters), {}
            if registry.ENGINES[method].samples_first and prepared.first is not None:
                first, figures = registry.module(method).fit_first(
                    prepared.first, prepared.problems, held is None, rng, tick, **options
                )
                prepared = calibrated(
                    first, self.rows, self.taus, prepared.short_bases, lambda text: tick(text, 0)
                )
            problems = prepared.problems
            if held is not None:
                problems = [
                    replace(p, prior=p.prior.held(theta), start=p.start._replace(theta=theta))
                    for p, theta in zip(problems, held, strict=True)
                ]
            if is_default and not isinstance(problems[0].sigma, LogDensity):
                estimates = prepared.guides
            else:
                estimates = registry.run(method, problems, prepared.guides, rng, tick, options)
                estimates = [replace(e, stats=e.stats | figures) for e in estimates]
            posterior = assemble(prepared, estimates, self.rows, self.noncrossing, seed, rng)
        seconds += time.perf_counter() - started
        return self.finish(
            posterior, prepared, problems, estimates, method, options, seconds, held is None
        )

    def posterior(self, prepared: Preparation, estimates: list[Estimate], seed: int) -> Posterior:
        """Assemble estimates that no engine has just made."""
        rng = np.random.default_rng(seed)
        return assemble(prepared, estimates, self.rows, self.noncrossing, seed, rng)

    def finish(
        self,
        posterior: Posterior,
        prepared: Preparation,
        problems: list[Problem],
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
        record = Record(
            method=method,
            options=options,
            treatment=treatment,
            seconds=seconds,
            estimates=estimates,
            hyperparameters=prepared.hyperparameters(),
            pilot_hyperparameters=prepared.first_hyperparameters(),
            pilot_converged=prepared.first is None or prepared.first.summit.converged,
            patterned=prepared.patterned,
            undeclared=prepared.undeclared,
            short_bases=prepared.short_bases,
            user_priors={key: repr(prior) for key, prior in self.priors.items()},
            rows=self.rows,
            row_scales=[problem.row_scale for problem in problems],
            problems=problems,
            sampling=self.rows.sampling.names,
        )
        warn_if_bad(posterior, record)
        return Fit(posterior, record)

    def _prepare(self, tick: Callable[..., None]) -> tuple[Preparation, float]:
        """Run stage 1 and the default fit once, and return them with the time they took."""
        if self._prepared is None:
            started = time.perf_counter()
            prepared = prepare(
                self.design,
                self.rows,
                self.taus,
                self.calibrate,
                sigma_prior(self.priors.get("sigma"), self.rows.scale),
                self.densities,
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
