"""Cross-validation: held-out pinball loss, shares below the curves, and paired differences."""

from collections.abc import Mapping
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._engines import registry
from bqr._errors import unknown
from bqr._model import Model
from bqr._reports.arguments import check_count
from bqr._runtime import seed_from
from bqr._validation.contenders import read_contenders
from bqr._validation.folds import Fold, dependence, split, without_new_levels
from bqr._validation.scores import Scorer
from bqr._validation.tasks import Outcome, failure_table, report_problems, run_tasks

# Levels are matched between models after rounding, since 0.15 and 3 × 0.05 differ as floats.
_LEVEL_DIGITS = 12


class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    failures : pandas.DataFrame
        The ``fold``, ``model`` and ``error`` of each fit that failed. No model is scored there.
    """

    def __init__(
        self,
        rows: Rows,
        groups: np.ndarray | None,
        folds: dict[int, Fold],
        curves: dict[str, dict[float, np.ndarray]],
        intervals: dict[str, np.ndarray],
        failures: pd.DataFrame,
    ) -> None:
        self.failures, self._curves, self._intervals = failures, curves, intervals
        held = np.concatenate([fold.test for fold in folds.values()])
        self._fold = np.repeat(list(folds), [len(fold.test) for fold in folds.values()])
        self._index, self._counts = rows.table.index[held], rows.counts[held]
        self._scorer, self._response = Scorer(rows, held), {"observed": rows.y[held]}
        if rows.ends is not None:
            low, high = rows.ends[:, held]
            self._response = {
                "observed": np.where(low == high, low, np.nan),
                "low": low,
                "high": high,
            }
        # A unit is what is taken as independent: a group, or else each time that a row was seen.
        found, self._unit = np.unique(held if groups is None else groups[held], return_inverse=True)
        self._copies = np.ones(len(found))
        if groups is None:
            self._copies = rows.sampling.frequencies(rows.counts)[found]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The held-out ``predicted`` and ``observed`` values, under the data's own index.

        A censored response adds ``low`` and ``high``, and ``observed`` is NaN where they differ.
        """
        shared = {"fold": self._fold, "weight": self._counts, **self._response}
        return pd.concat(
            pd.DataFrame({"model": name, "tau": tau, **shared, "predicted": curve}, self._index)
            for name, curves in self._curves.items()
            for tau, curve in curves.items()
        )

    def summary(self) -> pd.DataFrame:
        """Score each model on the held-out rows.

        Returns
        -------
        pandas.DataFrame
            A row for each ``model`` and ``tau``: the ``pinball_loss``, where lower is better, and
            the ``share_below`` the curve, which should be near τ. Each has a standard error, such
            as ``pinball_loss_se``. To rank models use `compare`, whose errors are much smaller.
            With a censored response, both measures count a curve only as far as the rows' limits
            let y be seen.
        """
        rows = [
            (
                name,
                tau,
                *self._mean(self._loss(name, tau)),
                *self._mean(*self._scorer.share_below(curve)),
            )
            for name, curves in self._curves.items()
            for tau, curve in curves.items()
        ]
        measures = ["pinball_loss", "pinball_loss_se", "share_below", "share_below_se"]
        return pd.DataFrame(rows, columns=["model", "tau", *measures])

    def intervals(self) -> pd.DataFrame:
        """Score each model's prediction interval, between its outer levels, on the held-out rows.

        Returns
        -------
        pandas.DataFrame
            A row for each ``model`` with several levels: the interval's stated ``probability``; its
            ``coverage``, the share of the rows that it holds, ends included; its mean ``width``;
            and the ``interval_score``, where lower is better. That is the sum of the ends' pinball
            losses, each divided by its tail's probability, which for equal tails is the width plus
            each miss so divided. Standard errors are as in `summary`.
            An estimator's interval, and that of the paper's model, is a pair of its curves.
        """
        rows = []
        for name, (low, high) in self._intervals.items():
            first, last = min(self._curves[name]), max(self._curves[name])
            if first == last:
                continue
            # Censoring may hide each side in other rows, so each has its own share.
            below, above = self._scorer.share_below(low), self._scorer.share_above(high)
            misses = [self._mean(*side)[0] for side in (below, above)]
            # Each share is a ratio, so its standard error is that of its influence function.
            influence = np.zeros(len(low))
            for miss, (missed, seen) in zip(misses, (below, above), strict=True):
                share_seen = np.average(seen, weights=self._counts) or np.nan
                influence += (missed - miss * seen) / share_seen
            score = self._scorer.loss(low, first) / first
            score += self._scorer.loss(high, last) / (1 - last)
            figures = 1 - sum(misses), self._mean(influence)[1], self._mean(high - low)[0]
            rows.append((name, round(last - first, _LEVEL_DIGITS), *figures, *self._mean(score)))
        measures = ["coverage", "coverage_se", "width", "interval_score", "interval_score_se"]
        return pd.DataFrame(rows, columns=["model", "probability", *measures])

    def compare(self, reference: str | None = None, *, average: bool = False) -> pd.DataFrame:
        """Compare the other models with one, by differences in pinball loss paired row by row.

        Parameters
        ----------
        reference : str, optional
            The name of that model. By default the first.
        average : bool, default False
            Whether to average the loss over the levels τ, for one row a model.

        Returns
        -------
        pandas.DataFrame
            For each other ``model``, and each ``tau`` that it shares with the ``reference``: its
            loss less the reference's (``difference``, with ``difference_se``), and their
            ``ratio``. A positive difference favours the reference.
        """
        reference = next(iter(self._curves)) if reference is None else reference
        if reference not in self._curves:
            raise unknown("reference", reference, self._curves)
        if len(self._curves) < 2:
            raise ValueError("There is one model. Pass cross_validate a dict of several by name.")
        rows = []
        for name in [name for name in self._curves if name != reference]:
            shared = [tau for tau in self._curves[name] if tau in self._curves[reference]]
            if not shared:
                raise ValueError(
                    f"{name!r} and {reference!r} have no quantile in common. Give them the same."
                )
            for taus in [shared] if average else [[tau] for tau in shared]:
                own, base = (
                    np.mean([self._loss(model, tau) for tau in taus], axis=0)
                    for model in (name, reference)
                )
                ratio = own @ self._counts / (base @ self._counts)
                rows.append((name, reference, taus[0], *self._mean(own - base), ratio))
        columns = ["model", "reference", "tau", "difference", "difference_se", "ratio"]
        return pd.DataFrame(rows, columns=columns).drop(columns=["tau"] if average else [])

    def _loss(self, name: str, tau: float) -> np.ndarray:
        return self._scorer.loss(self._curves[name][tau], tau)

    def _mean(self, values: np.ndarray, seen: np.ndarray | float = 1.0) -> tuple[float, float]:
        """Return a weighted mean over the held-out rows, and its cluster-robust standard error.

        `seen` is the chance that censoring lets each row be seen. With W = Σw·seen, the mean is m =
        Σwv/W. Over G independent units, se² = G/(G − 1) · Σ (Σw(v − m·seen))²/W².
        """
        total, units = np.sum(self._counts * seen) or np.nan, self._copies.sum()
        mean = values @ self._counts / total
        sums = np.bincount(self._unit, self._counts * (values - mean * seen))
        correction = units / (units - 1) if units > 1 else np.nan
        return mean, np.sqrt(correction * np.sum(sums**2 / self._copies)) / total

    def __repr__(self) -> str:
        tables = [table for table in (self.summary(), self.intervals()) if len(table)]
        return (
            f"Cross-validation on {len(np.unique(self._fold))} folds, with {len(self._fold):,} "
            f"held-out rows; {len(self.failures)} fits failed\n"
        ) + "\n\n".join(own.to_string(index=False, float_format="{:.4g}".format) for own in tables)


def cross_validate(
    model: Model | Mapping[str, Any],
    cv: Any = 5,
    *,
    groups: Any = None,
    ahead: int | None = None,
    method: str = "collapsed_vb",
    random_seed: Any = 0,
    executor: Executor | None = None,
    progressbar: bool = True,
    **options: Any,
) -> CrossValidation:
    """Refit models without some of their rows, and score them on those rows.

    Parameters
    ----------
    model : Model or dict
        One model, or several by name on the same table. The dict may also hold scikit-learn
        quantile estimators, such as those of `bqr.baselines` or boosting with ``loss="quantile"``,
        pipelines that end in one, or a list of them for several levels. They get the first
        Model's input columns and weights, and are refused if the response is censored.
    cv : int, scikit-learn splitter or iterable, default 5
        A number of shuffled folds, a splitter, or pairs of training and test positions. Positions
        count the rows as they were given. A stratified splitter balances the quarters of y.
        With a number of folds, a model's ``cluster=`` keeps each cluster in one fold, and its
        ``serial=`` makes each fold score a stretch of time after training on all earlier times.
    groups : array_like or str, optional
        A label for each row, or the name of a column in the formula. With a number of folds or a
        grouped splitter, a group stays in one fold. Standard errors take groups as independent.
        By default a model's clusters, or else blocks of its series.
    ahead : int, optional
        Score a model with ``serial=`` on forecasts this many steps ahead. Each held-out row is then
        predicted given the rows of its series up to that many distinct times before it, with no
        refit. The curves that are scored are the posterior predictive quantiles.
    method : str, default "collapsed_vb"
        How each Model is fitted.
    random_seed : int or numpy.random.Generator, default 0
        Seeds the folds, the fits, and any estimator whose ``random_state`` is None.
    executor : concurrent.futures.Executor, optional
        Where to run the fits, such as a Dask client's ``get_executor()``. By default, in turn.
    progressbar : bool, default True
        Whether to show a bar once the work has taken a second.
    **options
        Passed to `Model.fit`.

    Returns
    -------
    CrossValidation
        With ``summary()``, ``intervals()``, ``compare()``, ``predictions`` and ``failures``.

    Warns
    -----
    bqr.BqrWarning
        If rows or folds are left out. All models are always scored on the same rows.
    """
    registry.load(method, {name: v for name, v in options.items() if name != "hyperparameters"})
    rows, contenders, samplings = read_contenders(model, {"method": method, **options}, ahead)
    if ahead is not None:
        _check_ahead(ahead, samplings)
    rng = np.random.default_rng(seed_from(random_seed))
    units = dependence(groups, rows, samplings, cv)
    levels = {name: c for each in contenders.values() for name, c in each.levels.items()}
    folds = without_new_levels(split(cv, rows, units, int(rng.integers(2**32))), levels)
    seeds = {number: int(rng.integers(2**32)) for number in folds}
    tasks = {
        (number, name): partial(contender.predict, *fold, seeds[number])
        for number, fold in folds.items()
        for name, contender in contenders.items()
    }
    outcomes = dict.fromkeys(tasks, Outcome())
    run_tasks(tasks, executor, "cross-validation", progressbar, outcomes.__setitem__)

    failures = failure_table(outcomes, "fold")
    folds = {number: fold for number, fold in folds.items() if number not in set(failures["fold"])}
    report_problems(outcomes, failures, "No model is scored on those folds.", usable=bool(folds))
    curves, intervals = {}, {}
    for name, contender in contenders.items():
        values = np.hstack([outcomes[number, name].value for number in folds])
        taus, intervals[name] = contender.taus.round(_LEVEL_DIGITS).tolist(), values[-2:]
        curves[name] = dict(zip(taus, values[:-2], strict=True))
    return CrossValidation(rows, units.groups, folds, curves, intervals, failures)


def _check_ahead(ahead: Any, samplings: dict[str, Sampling]) -> None:
    check_count(ahead, "ahead")
    if all(sampling.time is None for sampling in samplings.values()):
        raise ValueError("ahead= needs a model with serial=. Add that, or leave ahead= out.")
