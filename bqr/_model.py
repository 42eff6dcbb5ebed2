"""`Model`: which posterior is wanted."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bqr._data.response import Response
from bqr._data.tables import as_table
from bqr._errors import unknown, warn
from bqr._fit import Fit
from bqr._fitting import Fitter
from bqr._lazy import is_lazy, refuse_lazy
from bqr._maths.pinball import ascending_levels
from bqr._model_data import read_response, read_rows
from bqr._posterior.draws import check_drawn_values
from bqr._reports.arguments import check_count
from bqr._reports.display import Card
from bqr._reports.prior_draws import prior_draws
from bqr._reports.summary import model_card
from bqr._runtime import blas_threads, seed_from
from bqr._stages.domain_reading import Asked
from bqr._terms.collinearity import collinear_terms
from bqr._terms.hyperpriors import main_hyperpriors
from bqr._terms.parser import parse
from bqr._terms.user_priors import checked_priors
from bqr._writing import Writer

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

_MISSING = ("drop", "keep")


class Model:
    """Gaussian-process quantile curves under an asymmetric-Laplace likelihood.

    Parameters
    ----------
    formula : str
        The response and the terms, such as ``"y ~ gp(x) + group"``. A censored response is
        ``Surv(time, event)``, ``censored(value, status)`` or ``between(low, high)``. A ``.``
        stands for all the columns that are not otherwise used, as in ``"y ~ . - id"``. The fit then
        finds their curves and interactions, which it writes as ``auto(a)`` and ``auto(a, b)``.
    data : DataFrame or dict
        A pandas, Polars or Dask table. Rows with no response are dropped, with a warning.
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
    cluster : str or array_like, optional
        Labels of groups whose rows are not independent, such as subjects or schools, or the column
        that holds them. The curves are the population's quantiles.
    serial : str or array_like, optional
        Times or dates along which the noise is correlated, or their column. With `cluster`, each
        cluster is a series of its own.
    sampling_weights : str or array_like, optional
        A survey's weights, or their column: one over each row's chance of being sampled, times any
        constant.
    bounds : "auto" or (float, float), default "auto"
        The least and the greatest value that y can take. An infinite end is open. By default they
        are read from the data, and `Fit.summary` says how. If many rows sit on a bound, the chance
        of that gets a curve of its own.
    discrete : "auto" or bool, default "auto"
        Whether y is a count or a short scale, whose quantiles are whole numbers. False reads whole
        numbers as a rounded measurement.
    link : {"identity", "log", "logit", "auto"}, optional
        The scale on which the terms add up, and on which coefficients and effects are reported.
        ``"auto"`` learns a power of y. Predictions are always in the units of y. The default is
        ``"auto"`` for a formula with ``.`` or ``auto()``, and otherwise ``"identity"``.
    missing : {"drop", "keep"}, optional
        What to do with a row that lacks an input. ``"drop"`` leaves it out of the fit, with a
        warning, and predicts NaN for it. ``"keep"`` fits and predicts from the inputs that it has,
        and is the default for a formula with ``.`` or ``auto()``.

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
        cluster: str | ArrayLike | None = None,
        serial: str | ArrayLike | None = None,
        sampling_weights: str | ArrayLike | None = None,
        bounds: str | tuple[float, float] = "auto",
        discrete: str | bool = "auto",
        link: str | None = None,
        missing: str | None = None,
    ) -> None:
        for name, flag in (("calibrate", calibrate), ("noncrossing", noncrossing)):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name} must be True or False; got {flag!r}.")
        self._taus = ascending_levels(quantiles)
        self._calibrate, self._noncrossing = bool(calibrate), bool(noncrossing)
        parsed = parse(formula)
        if link is None:
            link = "auto" if parsed.is_automatic and calibrate else "identity"
        if missing is None:
            missing = "keep" if parsed.is_automatic else "drop"
        if not isinstance(missing, str) or missing not in _MISSING:
            raise unknown("value of missing", missing, _MISSING)
        self._asked, self._missing = Asked.checked(bounds, discrete, link), missing
        declared = {"sampling_weights": sampling_weights, "cluster": cluster, "serial": serial}
        for name, value in declared.items():
            if value is not None and not calibrate:
                raise ValueError(
                    f"{name}= adjusts calibrated bands, and calibrate=False has none. Leave out "
                    f"one of them."
                )

        parsed, source = read_rows(parsed, data, declared | {"weights": weights}, missing == "keep")
        self._design, domain = read_response(parsed, source, self._asked, priors, self._calibrate)
        latent = source.mapped(domain.latent_rows)
        response = Response.learn(latent.rows, domain)
        for finding in collinear_terms(self._design, source.rows.frame, len(source.rows.y)):
            warn(finding)
        self._priors = {}
        if priors is not None:
            default = self._design.prior(main_hyperpriors(response.scale, {}, calibrate=False))
            self._priors = checked_priors(priors, default.hyperparameters, self._calibrate)
        self._fitter = Fitter(
            self._design,
            response,
            source,
            latent,
            is_lazy(data),
            self._taus,
            self._calibrate,
            self._noncrossing,
            self._priors,
        )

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
        return self._fitter.fit(method, random_seed, progressbar, hyperparameters, options)

    def to_pymc(
        self, *, latent: bool | None = None, part: str = "quantiles", new: Any = None
    ) -> "pm.Model":
        """Write the model in PyMC, in the data's units, to read, extend or sample.

        Parameters
        ----------
        latent : bool, optional
            Whether to write the scale mixture, with ``w ~ Exponential(1)`` and a Normal likelihood,
            as the quantiles are by default. False integrates w out, which samples faster.
        part : {"quantiles", "distribution", "lower mass", "upper mass"}, default "quantiles"
            ``"distribution"`` gives the calibrated model's first stage, the distribution of y. The
            last two give the curve for the chance of a mass at a bound, and the first two then have
            only the rows outside the masses. All are on the scale that `Fit.summary` names.
        new : DataFrame or dict, optional
            Rows at which to add the curves ``f_new``.

        Returns
        -------
        pymc.Model
            It has the curves ``f``, the scale ``sigma``, ``w`` and the observed ``y``, over the
            dimensions ``tau`` and ``obs``. The curves are not sorted across τ. The first stage has
            the median ``g``, the scale ``s``, the skew ``k``, the shape ``gamma`` and ``y``.
        """
        self._fitter.refuse_dask("to_pymc")
        return Writer(self._fitter).to_pymc(latent, part, new)

    def from_trace(self, idata: Any) -> Fit:
        """Make a fit from draws of `to_pymc`'s model, or of a model that extends it.

        Parameters
        ----------
        idata : InferenceData or DataTree
            What ``pm.sample()`` or ``pm.fit().sample()`` returned.

        Returns
        -------
        Fit
            Its curves are the trace's ``f``.

        Raises
        ------
        ValueError
            If the trace is from another model, or from other data.

        Warns
        -----
        bqr.ConvergenceWarning
            If the trace's chains did not converge.
        """
        self._fitter.refuse_dask("from_trace")
        return Writer(self._fitter).from_trace(idata)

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
        fitter = self._fitter
        refuse_lazy("prior_draws", new)
        if new is None and fitter.on_dask:
            raise ValueError(
                "This model's rows are on Dask. Give prior_draws a few inputs as new=."
            )
        check_count(draws, "draws")
        table = fitter.given.contiguous.table if new is None else as_table(new)
        check_drawn_values(draws * len(self._taus) * len(table))
        seed, prepared = seed_from(random_seed), fitter.prepared
        prior = prepared.design.prior(prepared.first.model.location_hyperpriors)
        with blas_threads(prepared.design.dense_size):
            domain = replace(fitter.response.domain, masses=(False, False))
            template = replace(fitter.posterior(prepared, prepared.guides, seed), domain=domain)
            return prior_draws(template, prior, table, draws)

    def _card(self) -> Card:
        rows = self._fitter.given.rows.total
        return model_card(
            self._design,
            self._taus,
            rows,
            self._calibrate,
            self._noncrossing,
            self._fitter.given.rows.sampling.names,
        )
