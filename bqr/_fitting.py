"""Running an engine on a model, and recording how it went."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bqr._data.large import LargeTable
from bqr._data.rows import Rows
from bqr._engines import registry
from bqr._engines.problem import Estimate, Problem
from bqr._errors import unknown
from bqr._fit import Fit
from bqr._maths.distributions import LogDensity
from bqr._models.user_priors import sigma_prior
from bqr._posterior.assembly import assemble
from bqr._posterior.digest import digest_of
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Deferred, Record
from bqr._reports.checks import warn_if_bad
from bqr._runtime import blas_threads, progress, seed_from
from bqr._stages.crowd.shards import is_crowd
from bqr._stages.preparation import Preparation, calibrated, prepare
from bqr._terms.design import Design

_DEFAULT = "collapsed_vb"
_SHOWN_ROWS = 3000


@dataclass
class Fitter:
    """A model's checked parts. It prepares once, for all engines.

    The default engine reads a `large` table in passes, and the others read all its `rows` at once.
    `on_dask`, the rows are only a sample, unless there are few.
    """

    design: Design
    rows: Rows
    large: LargeTable | None
    on_dask: bool
    taus: np.ndarray
    calibrate: bool
    noncrossing: bool
    priors: Mapping[str, Any]
    _prepared: dict[tuple[bool, bool], tuple[Preparation, float]] = field(default_factory=dict)

    @property
    def densities(self) -> dict[str, LogDensity]:
        """The user's priors, as densities of logarithms."""
        return {key: prior._log_density() for key, prior in self.priors.items()}

    @property
    def prepared(self) -> Preparation:
        """The preparation on all the rows at once, made without a progress bar if need be."""
        return self.prepared_for(None)

    def prepared_for(self, large: LargeTable | None) -> Preparation:
        """Return the preparation that reads a large table in passes, or else `prepared`."""
        with progress(0, "", False) as tick, blas_threads(self.design.dense_size):
            return self._prepare(large, tick)[0].to_dense()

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
        large = self.large if method == _DEFAULT else None
        if method != _DEFAULT:
            self.refuse_dask(f"method={method!r}")
        seed = seed_from(random_seed)
        rng = np.random.default_rng([seed, 1])
        is_default = method == _DEFAULT and not options and hyperparameters == "learn"
        crowd = is_default and not large and is_crowd(self.design, self.rows)
        steps = len(self.taus) * (((bool(large), crowd) not in self._prepared) + (not is_default))
        with progress(steps, method, progressbar) as tick, blas_threads(self.design.dense_size):
            prepared, seconds = self._prepare(large, tick, crowd)
            started = time.perf_counter()
            prepared = prepared if is_default else prepared.to_dense()
            held, figures = self._held(prepared, hyperparameters), {}
            if registry.ENGINES[method].samples_first and prepared.first is not None:
                first, figures = registry.module(method).fit_first(
                    prepared.first.to_dense(), prepared.problems, held is None, rng, tick, **options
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
            elif posing := prepared.posing:
                estimates = posing.solve(problems, posing.parts(), tick, **options)
            else:
                estimates = registry.run(method, problems, prepared.guides, rng, tick, options)
                estimates = [replace(e, stats=e.stats | figures) for e in estimates]
            posterior = assemble(
                prepared, estimates, self._at_hand(prepared), self.noncrossing, seed, rng
            )
        seconds += time.perf_counter() - started
        return self.finish(
            posterior, prepared, problems, estimates, method, options, seconds, held is None
        )

    def posterior(self, prepared: Preparation, estimates: list[Estimate], seed: int) -> Posterior:
        """Assemble estimates that no engine has just made."""
        rng = np.random.default_rng(seed)
        return assemble(prepared, estimates, self._at_hand(prepared), self.noncrossing, seed, rng)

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
            row_scales=_row_scales(problems),
            problems=problems,
            sampling=self.rows.sampling.names,
        )
        # A large table is checked, and described, by its weighted sample.
        checked = replace(record, rows=self._at_hand(prepared))
        warn_if_bad(posterior, checked)
        if self.on_dask or prepared.posing:
            record = replace(record, digest=digest_of(posterior.design, checked))
        if self.on_dask:
            sample = self.large.even_rows() if self.large else self.rows
            record = replace(record, rows=None, row_scales=None, problems=None, sample=_few(sample))
        elif prepared.posing:
            whole = Deferred(partial(prepared.posing.whole, problems, self.rows), len(problems))
            scales = Deferred(partial(_row_scales, whole), len(problems))
            record = replace(record, problems=whole, row_scales=scales)
        elif posterior.design.ties:
            # `to_pymc` has the groups in another order, so these problems would give a wrong z.
            record = replace(record, problems=None)
        return Fit(posterior, record)

    def _at_hand(self, prepared: Preparation) -> Rows:
        return prepared.posing.large.sample if prepared.posing else self.rows

    def _prepare(
        self, large: LargeTable | None, tick: Callable[..., None], crowd: bool = False
    ) -> tuple[Preparation, float]:
        """Run stage 1 and the default fit once, and return them with the time they took."""
        if (key := (bool(large), crowd)) not in self._prepared:
            started, rows = time.perf_counter(), large.sample if large else self.rows
            if refusal := self.design.refusal(len(rows.y)) or (
                None if crowd and self.calibrate else self.design.refusal_of_groups()
            ):
                raise ValueError(refusal)
            prepared = prepare(
                self.design,
                rows,
                large,
                self.taus,
                self.calibrate,
                sigma_prior(self.priors.get("sigma"), rows.scale),
                self.densities,
                tick,
                crowd,
            )
            self._prepared[key] = prepared, time.perf_counter() - started
        return self._prepared[key]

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


def _row_scales(problems: Sequence[Problem]) -> list[np.ndarray]:
    return [problem.row_scale for problem in problems]


def _few(rows: Rows) -> Rows:
    """Choose the rows that plots show."""
    return rows.take(np.random.default_rng(0).permutation(len(rows.y))[:_SHOWN_ROWS])
