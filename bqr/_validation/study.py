"""Simulation studies: how often intervals hold a known truth, and at what error and cost."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bqr._data.tables import as_table
from bqr._errors import unknown
from bqr._lazy import refuse_lazy
from bqr._maths.pinball import ascending_levels
from bqr._reports.arguments import check_probability
from bqr._runtime import seed_from
from bqr._terms.parser import parse
from bqr._validation.checkpoint import Checkpoint
from bqr._validation.replicate import INTERVALS, Experiment, digest
from bqr._validation.tasks import Key, Outcome, Outcomes, failure_table, report_problems, run_tasks
from bqr._version import __version__

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELL = ["model", "interval", "tau", "upper_tau"]
_SET_BY_STUDY = {"data", "quantiles", "random_seed", "progressbar"}


class SimulationStudy:
    """The result of `simulation_study`.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row for each replicate, model, kind of interval and τ, with means over the rows of `new`.
    failures : pandas.DataFrame
        The ``replicate``, ``model`` and ``error`` of each fit that failed.
    """

    def __init__(self, experiment: Experiment, outcomes: Outcomes, failures: pd.DataFrame) -> None:
        self._experiment = experiment
        self.scores = pd.DataFrame(
            {"replicate": replicate, "model": model} | row
            for (replicate, model), outcome in outcomes.items()
            if not outcome.error
            for row in outcome.value["scores"]
        ).astype({"upper_tau": float})
        self.failures = failures

    def summary(self) -> pd.DataFrame:
        """Average the scores over the replicates.

        Returns
        -------
        pandas.DataFrame
            A row for each ``model``, ``interval`` and ``tau``; a spread runs from ``tau`` to
            ``upper_tau``. ``coverage``, ``rmse``, ``bias``, ``width``, ``interval_score`` and
            ``seconds`` each have a Monte Carlo standard error, such as ``coverage_se``.
            ``replicates`` counts the fits that finished, and ``converged`` is a share of them.
        """
        cells = self.scores.groupby(_CELL, sort=False, dropna=False)
        table = pd.DataFrame({"replicates": cells.size()})
        # The points of one curve miss together, so only whole replicates are independent.
        for name in ("coverage", "rmse", "bias", "width", "interval_score", "seconds"):
            values = cells["squared_error" if name == "rmse" else name]
            table[name], table[f"{name}_se"] = values.mean(), values.sem()
        # rmse = √mse, and by the delta method se(rmse) = se(mse)/(2·rmse).
        table["rmse"] **= 0.5
        table["rmse_se"] /= 2 * table["rmse"]
        return table.assign(converged=cells["converged"].mean()).reset_index()

    def sample(self, replicate: int) -> pd.DataFrame:
        """Draw a replicate's data again, to look into a failure or to fit another method to it.

        Parameters
        ----------
        replicate : int
            Its number, counted from 0.

        Returns
        -------
        pandas.DataFrame
            The table that the models were given.
        """
        return self._experiment.sample(replicate)

    def plot(
        self, measure: str = "coverage", *, interval: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Plot a measure against τ for each model, with bars of two Monte Carlo errors.

        Parameters
        ----------
        measure : {"coverage", "rmse", "bias", "width", "interval_score", "seconds"}
            What to show.
        interval : str, optional
            Which of the study's kinds of interval. By default the first.
        ax : matplotlib.axes.Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from bqr.plots._study import plot_study

        kinds = self._experiment.intervals
        interval = kinds[0] if interval is None else interval
        if interval not in kinds:
            raise unknown("interval in this study:", interval, kinds)
        table = self.summary()
        return plot_study(
            table[table["interval"] == interval], measure, self._experiment.ci_prob, ax
        )

    def __repr__(self) -> str:
        shown = [*_CELL, "replicates", "coverage", "coverage_se", "rmse", "rmse_se", "seconds"]
        table = self.summary()[shown].dropna(axis="columns", how="all")
        return (
            f"Simulation study of {100 * self._experiment.ci_prob:g}% intervals; "
            f"{len(self.failures)} fits failed\n"
            + table.to_string(index=False, na_rep="", float_format="{:.3g}".format)
        )


def simulation_study(
    generate: Callable[[np.random.Generator], Any],
    truth: Callable[[float, pd.DataFrame], ArrayLike],
    new: Any,
    models: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]],
    *,
    quantiles: ArrayLike = 0.5,
    replicates: int = 100,
    intervals: str | Sequence[str] = "pointwise",
    ci_prob: float = 0.95,
    random_seed: Any = 0,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
) -> SimulationStudy:
    """Fit models to many samples with known quantiles, and measure coverage, error and time.

    Parameters
    ----------
    generate : callable
        ``generate(rng)`` returns one sample as a table. It takes all its randomness from `rng`.
    truth : callable
        ``truth(tau, new)`` returns the true quantile at each row of a DataFrame.
    new : DataFrame or dict
        The inputs at which the fits are judged.
    models : str, dict or list
        A model is a formula, or a dict of ``"formula"`` and any keywords of `Model` and
        `Model.fit`, such as ``{"formula": "y ~ gp(x)", "method": "vb"}``. Give one, a list, or a
        dict of them by name. All see the same samples.
    quantiles : float or sequence of float, default 0.5
        The levels τ.
    replicates : int, default 100
        The number of samples.
    intervals : str or sequence of str, default "pointwise"
        What to score: ``"pointwise"`` and ``"simultaneous"`` bands; the ``"contrast"`` of the first
        half of `new` with the second, row by row; and the ``"spread"`` from the lowest τ to the
        highest, from the second lowest to the second highest, and so on.
    ci_prob : float, default 0.95
        The probability of the intervals.
    random_seed : int or numpy.random.Generator, default 0
        With the same seed, everything but the times is the same on any executor.
    executor : concurrent.futures.Executor, optional
        Where to run the fits, such as a Dask client's ``get_executor()``. By default, in turn.
    checkpoint : str or path, optional
        A file that gets each fit's scores as it ends. A second call runs only the fits that are
        missing or failed, and may ask for more replicates. Another study's file is refused.
    progressbar : bool, default True
        Whether to show a bar once the work has taken a second.

    Returns
    -------
    SimulationStudy
        With ``summary()``, ``plot()``, ``scores`` and ``failures``.

    Warns
    -----
    bqr.BqrWarning
        If some fits failed, or gave warnings. If all fail, that is a ValueError.
    """
    if not isinstance(replicates, int | np.integer) or replicates < 2:
        raise ValueError(f"replicates must be a whole number, at least 2; got {replicates!r}.")
    if not callable(generate) or not callable(truth):
        raise TypeError("generate and truth must be functions: generate(rng) and truth(tau, new).")
    refuse_lazy("simulation_study", new)
    named, taus, rows = _named(models), ascending_levels(quantiles), as_table(new)
    experiment = Experiment(
        generate,
        rows,
        taus,
        _true_curves(truth, taus, rows),
        _checked_intervals(intervals, len(taus), len(rows)),
        check_probability(ci_prob),
        seed_from(random_seed),
    )
    store = None if checkpoint is None else Checkpoint(checkpoint, _identity(experiment, named))
    done = {} if store is None else _restored(store, experiment)

    def receive(key: Key, outcome: Outcome) -> None:
        done[key] = outcome
        if store is not None and not outcome.error:
            store.add({"fit": key, "value": outcome.value, "warnings": outcome.warnings})

    keys = [(replicate, name) for replicate in range(replicates) for name in named]
    tasks = {key: partial(experiment.run, key[0], named[key[1]]) for key in keys if key not in done}
    run_tasks(tasks, executor, "study", progressbar, receive)
    outcomes = {key: done[key] for key in keys}
    failures = failure_table(outcomes, "replicate")
    report_problems(
        outcomes, failures, "The scores leave them out.", usable=len(failures) < len(keys)
    )
    return SimulationStudy(experiment, outcomes, failures)


def _named(models: Any) -> dict[str, dict[str, Any]]:
    """Read ``models`` as keywords by name."""
    if isinstance(models, Mapping) and "formula" not in models:
        pairs = [(str(name), _keywords(model)) for name, model in models.items()]
    else:
        listed = models if isinstance(models, list | tuple) else [models]
        pairs = [(_description(model), model) for model in map(_keywords, listed)]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError("models must hold at least one model, and none of them twice.")
    return dict(pairs)


def _keywords(model: Any) -> dict[str, Any]:
    if isinstance(model, str):
        model = {"formula": model}
    if not isinstance(model, Mapping) or "formula" not in model:
        raise TypeError(
            f"A study fits each model to new data, so give a formula or a dict such as "
            f"{{'formula': 'y ~ gp(x)', 'method': 'vb'}}; got {type(model).__name__} without one."
        )
    if taken := _SET_BY_STUDY & set(model):
        raise ValueError(f"The study sets {min(taken)!r} for every model. Take it out of models.")
    parse(model["formula"])
    return dict(model)


def _description(model: dict[str, Any]) -> str:
    options = [f"{name}={model[name]!r}" for name in sorted(model) if name != "formula"]
    return ", ".join([model["formula"], *options])


def _true_curves(truth: Callable, taus: np.ndarray, new: pd.DataFrame) -> np.ndarray:
    if not len(new):
        raise ValueError("new is empty. Give the rows at which to judge the fits.")
    curves = np.empty((len(taus), len(new)))
    for k, tau in enumerate(taus.tolist()):
        values = np.asarray(truth(tau, new), dtype=float)
        if values.shape not in [(), (len(new),)] or not np.isfinite(values).all():
            raise ValueError(
                f"truth({tau:g}, new) must return {len(new)} finite numbers, one for each row; got "
                f"shape {values.shape}, with {np.sum(~np.isfinite(values))} that are not finite."
            )
        curves[k] = values
    return curves


def _checked_intervals(intervals: str | Sequence[str], levels: int, rows: int) -> tuple[str, ...]:
    kinds = tuple(dict.fromkeys([intervals] if isinstance(intervals, str) else intervals))
    for kind in kinds or [""]:
        if kind not in INTERVALS:
            raise unknown("kind of interval", kind, INTERVALS)
    if "spread" in kinds and levels < 2:
        raise ValueError("A spread lies between two quantiles. Give at least two.")
    if "contrast" in kinds and rows < 2:
        raise ValueError("A contrast lies between two rows of new. Give at least two.")
    return kinds


def _identity(experiment: Experiment, named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Describe all that a study's scores depend on, but for the samples."""
    with np.printoptions(threshold=2**62, floatmode="unique"):
        models = {name: _description(model) for name, model in named.items()}
    return {
        "bqr version": __version__,
        "models": models,
        "quantiles": experiment.taus.tolist(),
        "intervals": experiment.intervals,
        "ci_prob": experiment.ci_prob,
        "random_seed": experiment.seed,
        "new": digest(experiment.new),
        "truth": digest(pd.DataFrame(experiment.truth.T)),
    }


def _restored(store: Checkpoint, experiment: Experiment) -> Outcomes:
    """Return the fits that a checkpoint holds, after checking that their samples are the same."""
    done = {
        tuple(entry["fit"]): Outcome(entry["value"], None, tuple(entry["warnings"]))
        for entry in store.entries
    }
    # A function cannot be compared with one from another session, but its samples can.
    for replicate, data in {key[0]: outcome.value["data"] for key, outcome in done.items()}.items():
        if digest(experiment.sample(replicate)) != data:
            raise store.mismatch("the samples that generate(rng) draws")
    return done
