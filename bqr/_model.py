"""`Model`: which posterior is wanted."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bqr._calibration.roles import main_hyperpriors
from bqr._data.rows import Rows
from bqr._engines import registry
from bqr._engines.problem import Estimate, Problem
from bqr._errors import unknown
from bqr._fit import Fit
from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import Gaussian
from bqr._maths.pinball import ascending_levels
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._posterior.weights import DrawnWeights, GaussianWeights, Weights, draw_inherited
from bqr._preparation import Preparation, prepare
from bqr._reports.checks import warn_if_bad
from bqr._reports.display import Card
from bqr._reports.prior_draws import prior_draws
from bqr._reports.summary import model_card
from bqr._runtime import blas_threads, progress, seed_from
from bqr._terms.design import Design
from bqr._terms.formula import parse
from bqr._user_priors import checked_priors, sigma_prior

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr


class Model:
    """Gaussian-process quantile curves under an asymmetric-Laplace likelihood.

    Parameters
    ----------
    formula : str
        The response and the terms, such as ``"y ~ gp(x) + group"``.
    data : DataFrame or dict
        A pandas or Polars table. Rows with a missing value are dropped, with a warning.
    quantiles : float or sequence of float, default 0.5
        The levels τ, strictly between 0 and 1.
    calibrate : bool, default True
        Whether to set the likelihood's scale so that the bands have their stated coverage. False
        gives the paper's model, with one σ, whose bands are too narrow.
    noncrossing : bool, default True
        Whether to sort the curves, the bounds and every draw across τ.
    weights : str or array_like, optional
        Frequency weights, or the column that holds them. A weight of 2 is a row seen twice.
    priors : dict, optional
        Priors from `bqr.priors`, in the data's units. A key is ``"sigma"``, ``"amplitude"``,
        ``"lengthscale"``, or one term's own, such as ``"gp(x) lengthscale"``.

    Examples
    --------
    >>> import bqr
    >>> data = bqr.datasets.load("mcycle")
    >>> fit = bqr.Model("accel ~ gp(times)", data, quantiles=[0.1, 0.9]).fit()
    >>> fit.predict({"times": [20.0]}).shape
    (2, 7)
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        quantiles: ArrayLike = 0.5,
        *,
        calibrate: bool = True,
        noncrossing: bool = True,
        weights: str | ArrayLike | None = None,
        priors: Mapping[str, Any] | None = None,
    ) -> None:
        for name, flag in (("calibrate", calibrate), ("noncrossing", noncrossing)):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name} must be True or False; got {flag!r}.")
        self._taus = ascending_levels(quantiles)
        self._calibrate, self._noncrossing = bool(calibrate), bool(noncrossing)
        parsed = parse(formula)
        self._rows = Rows.read(parsed.response, parsed.inputs, data, weights)
        self._design = Design.bind(parsed, self._rows)
        self._priors = {}
        if priors is not None:
            entries = self._design.prior(main_hyperpriors(self._rows, {}, False)).hyperparameters
            self._priors = checked_priors(priors, entries, self._calibrate)
        self._prepared: tuple[Preparation, float] | None = None

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self._design.formula.text

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The levels τ, ascending."""
        return tuple(self._taus.tolist())

    @property
    def calibrate(self) -> bool:
        """Whether this is the calibrated model, and not the paper's."""
        return self._calibrate

    @property
    def noncrossing(self) -> bool:
        """Whether the curves are sorted across τ."""
        return self._noncrossing

    def fit(
        self,
        method: str = "collapsed_vb",
        *,
        random_seed: Any = None,
        progressbar: bool = True,
        hyperparameters: "str | Fit" = "learn",
        **options: Any,
    ) -> Fit:
        """Compute the posterior.

        Parameters
        ----------
        method : {"collapsed_vb", "vb", "gibbs", "nuts", "advi"}, default "collapsed_vb"
            How to compute it. ``"vb"`` is the paper's mean-field scheme, whose bands are narrow.
        random_seed : int or numpy.random.Generator, optional
            Makes every draw repeatable.
        progressbar : bool, default True
            Whether to show a bar once the work has taken a second.
        hyperparameters : "learn", "hold" or Fit, default "learn"
            VB learns amplitudes and lengthscales by optimising them, and the other methods by
            integrating over them. ``"hold"`` fixes them at the default fit's values, and a VB
            `Fit` of this model fixes them at its own.
        **options
            The method's own options, such as ``max_iterations`` and ``tolerance`` for VB, or
            ``draws``, ``tune`` and ``chains`` for a sampler.

        Returns
        -------
        Fit
            The same kind of result for every method.

        Warns
        -----
        bqr.ConvergenceWarning
            If the method did not converge.
        """
        registry.load(method, options)
        seed = seed_from(random_seed)
        rng = np.random.default_rng([seed, 1])
        is_default = method == "collapsed_vb" and not options and hyperparameters == "learn"
        steps = len(self._taus) * ((self._prepared is None) + (not is_default))
        with progress(steps, method, progressbar) as tick, blas_threads(self._design.dense_size):
            prepared, seconds = self._prepare(tick)
            started = time.perf_counter()
            problems = self._problems(prepared, hyperparameters)
            if is_default and not isinstance(problems[0].sigma, LogDensity):
                estimates = prepared.guides
            else:
                estimates = registry.run(method, problems, prepared.guides, rng, tick, options)
            posterior = self._posterior(prepared, estimates, seed, rng)
        if hyperparameters == "learn" and registry.ENGINES[method].variational:
            treatment = "optimised"
        else:
            treatment = "integrated" if estimates[0].theta.ndim > 1 else "held"
        record = Record(
            method=method,
            options=options,
            treatment=treatment,
            seconds=seconds + time.perf_counter() - started,
            estimates=estimates,
            hyperparameters=prepared.hyperparameters(),
            pilot_hyperparameters=prepared.pilot_hyperparameters(),
            pilot_converged=prepared.pilot_converged,
            short_bases=prepared.short_bases,
            user_priors={key: repr(prior) for key, prior in self._priors.items()},
            rows=self._rows,
            row_scales=[problem.row_scale for problem in problems],
            problems=problems,
        )
        warn_if_bad(posterior, record)
        return Fit(posterior, record)

    def to_pymc(self, *, latent: bool = True) -> "pm.Model":
        """Write the model in PyMC, in the data's units, to read, extend or sample.

        Parameters
        ----------
        latent : bool, default True
            Whether to write the scale mixture, with ``w ~ Exponential(1)`` and a Normal likelihood.
            False integrates w out, which suits NUTS much better.

        Returns
        -------
        pymc.Model
            It has the curves ``f``, the scale ``sigma``, ``w`` and the observed ``y``, over the
            dimensions ``tau`` and ``obs``. The curves are not sorted across τ.
        """
        registry.check_value("latent", latent)
        from bqr._engines.pymc.readable import Writer

        prepared = self._prepare_quietly()
        parts = prepared.problems, prepared.guides, prepared.inherited, prepared.hyperparameters()
        return Writer(self._rows, *parts).model(latent)

    def prior_draws(
        self, new: Any = None, *, draws: int = 200, random_seed: Any = None
    ) -> "xr.DataArray":
        """Draw whole curves from the prior that the formula and ``priors=`` describe.

        In the calibrated model that is the prior of the central curve on which all quantiles are
        built, so every τ shows the same curve.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs. By default, the training rows.
        draws : int, default 200
            How many curves. Each has its own amplitudes and lengthscales.
        random_seed : int or numpy.random.Generator, optional
            Makes the draws repeatable.

        Returns
        -------
        xarray.DataArray
            Dimensions ``(chain, draw, tau, obs)``, as from `Fit.predict_draws`.
        """
        seed, prepared = seed_from(random_seed), self._prepare_quietly()
        prior = prepared.design.prior(
            main_hyperpriors(self._rows, self._densities(), self._calibrate)
        )
        template = self._posterior(prepared, prepared.guides, seed, np.random.default_rng(seed))
        alone = replace(
            prepared, problems=[replace(prepared.problems[0], prior=prior)], pilot_parts=[]
        )
        with blas_threads(prepared.design.dense_size):
            return prior_draws(template, alone, self._rows.table if new is None else new, draws)

    def _prepare_quietly(self) -> Preparation:
        with progress(0, "", False) as tick, blas_threads(self._design.dense_size):
            return self._prepare(tick)[0]

    def _densities(self) -> dict[str, LogDensity]:
        return {key: prior._log_density() for key, prior in self._priors.items()}

    def _card(self) -> Card:
        rows = self._rows.total
        return model_card(self._design, self._taus, rows, self._calibrate, self._noncrossing)

    def _prepare(self, tick: Callable[..., None]) -> tuple[Preparation, float]:
        """Run the pilot and the default fit once, and return them with the time they took."""
        if self._prepared is None:
            started = time.perf_counter()
            prepared = prepare(
                self._design,
                self._rows,
                self._taus,
                self._calibrate,
                sigma_prior(self._priors.get("sigma"), self._rows.scale),
                self._densities(),
                tick,
            )
            self._prepared = prepared, time.perf_counter() - started
        return self._prepared

    def _problems(self, prepared: Preparation, hyperparameters: "str | Fit") -> list[Problem]:
        """Return the problems, with θ held if that is asked for."""
        if isinstance(hyperparameters, Fit):
            source, labels = hyperparameters._record, prepared.hyperparameters()
            if (
                source.treatment == "integrated"
                or not np.array_equal(hyperparameters._posterior.taus, self._taus)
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
            return prepared.problems
        else:
            raise unknown("value of hyperparameters", hyperparameters, ["learn", "hold"])
        return [
            replace(p, prior=p.prior.held(e.theta), start=p.start._replace(theta=e.theta))
            for p, e in zip(prepared.problems, held, strict=True)
        ]

    def _posterior(
        self, prepared: Preparation, estimates: list[Estimate], seed: int, rng: np.random.Generator
    ) -> Posterior:
        own, covariances = [], []
        for k, (problem, estimate) in enumerate(zip(prepared.problems, estimates, strict=True)):
            u, theta = estimate.weights, estimate.theta
            if isinstance(u, Gaussian):
                own.append(u._replace(mean=u.mean + problem.prior_mean))
            else:
                own.append(u + problem.prior_mean)
            covariances.append(
                prepared.covariances(k, theta.mean(axis=(0, 1)) if theta.ndim > 1 else theta)
            )
        weights: Weights
        if isinstance(own[0], Gaussian):
            weights = GaussianWeights(self._taus, own, prepared.inherited)
        else:
            draws = np.stack(own, axis=2)
            if prepared.inherited is not None:
                draws += draw_inherited(prepared.inherited, rng, draws.shape[:2])
            weights = DrawnWeights(draws)
        return Posterior(
            prepared.design,
            self._taus,
            self._rows.centre,
            self._rows.scale,
            weights,
            covariances,
            self._noncrossing,
            self._calibrate,
            seed,
        )
