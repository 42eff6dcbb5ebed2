"""One replicate of a study: draw a sample, fit a model, and score it against the truth."""

import hashlib
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.tables import as_table
from bqr._fit import Fit
from bqr._lazy import refuse_lazy
from bqr._model import Model

INTERVALS = ("pointwise", "simultaneous", "contrast", "spread")
MODEL_KEYWORDS = set(inspect.signature(Model).parameters)


@dataclass(frozen=True)
class Experiment:
    """What the replicates share. `truth` has shape (τ, rows of `new`)."""

    generate: Callable[[np.random.Generator], Any]
    new: pd.DataFrame
    taus: np.ndarray
    truth: np.ndarray
    intervals: tuple[str, ...]
    ci_prob: float
    seed: int

    def sample(self, replicate: int) -> pd.DataFrame:
        """Draw a replicate's data from a stream of its own, whatever else has been run."""
        data = self.generate(np.random.default_rng([self.seed, replicate, 0]))
        refuse_lazy("simulation_study", data, remedy="Make generate return a pandas table.")
        return as_table(data)

    def run(self, replicate: int, model: Mapping[str, Any]) -> dict[str, Any]:
        """Fit and score one model. The result holds only what JSON can."""
        data = self.sample(replicate)
        keywords = {name: value for name, value in model.items() if name in MODEL_KEYWORDS}
        options = {name: value for name, value in model.items() if name not in MODEL_KEYWORDS}
        rng = np.random.default_rng([self.seed, replicate, 1])
        started = time.perf_counter()
        fit = Model(data=data, quantiles=self.taus, **keywords).fit(
            random_seed=rng, progressbar=False, **options
        )
        curves = fit.predict(self.new, ci_prob=self.ci_prob)
        cost = {"seconds": time.perf_counter() - started, "converged": bool(fit.converged)}
        scores = [row | cost for kind in self.intervals for row in self._scores(kind, fit, curves)]
        return {"data": digest(data), "scores": scores}

    def _scores(self, kind: str, fit: Fit, curves: pd.DataFrame) -> Iterator[dict[str, Any]]:
        taus, truth, table = self.taus, self.truth, curves
        upper_taus = [None] * len(taus)
        if kind == "simultaneous":
            table = fit.predict(self.new, ci_prob=self.ci_prob, simultaneous=True)
        elif kind == "contrast":
            half = len(self.new) // 2
            a, b = (self.new.iloc[k : k + half].reset_index(drop=True) for k in (0, half))
            table = fit.contrast(a, b, ci_prob=self.ci_prob)
            truth = truth[:, :half] - truth[:, half : 2 * half]
        elif kind == "spread":
            half = len(taus) // 2
            taus, upper_taus = taus[:half], taus[::-1][:half].tolist()
            pairs = zip(taus, upper_taus, strict=True)
            table = pd.concat([fit.spread(self.new, *pair, ci_prob=self.ci_prob) for pair in pairs])
            truth = (truth[::-1] - truth)[:half]
        estimates = table[["mean", "lower", "upper"]].to_numpy().T.reshape(3, *truth.shape)
        if not np.isfinite(estimates).all():
            raise ValueError("A prediction is not finite. Look for missing values in new.")
        for k, (tau, upper_tau) in enumerate(zip(taus.tolist(), upper_taus, strict=True)):
            cell = {"interval": kind, "tau": tau, "upper_tau": upper_tau}
            yield cell | self._measures(kind, truth[k], estimates[:, k])

    def _measures(self, kind: str, truth: np.ndarray, estimates: np.ndarray) -> dict[str, float]:
        mean, lower, upper = estimates
        miss = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
        measures = {
            "coverage": (miss == 0).all() if kind == "simultaneous" else miss == 0,
            "bias": mean - truth,
            "squared_error": (mean - truth) ** 2,
            "width": upper - lower,
            # The interval score: width + (2/α)·(the distance by which the truth is missed)
            "interval_score": upper - lower + 2 / (1 - self.ci_prob) * miss,
        }
        return {name: float(np.mean(values)) for name, values in measures.items()}


def digest(table: pd.DataFrame) -> str:
    """Hash a table's contents, without the last digits, in which machines may differ."""
    rounded = table.astype(dict.fromkeys(table.select_dtypes("float64").columns, "float32"))
    rows = pd.util.hash_pandas_object(rounded, index=False).to_numpy()
    return hashlib.sha256(repr(list(table.columns)).encode() + rows.tobytes()).hexdigest()[:20]
