"""bqr and its peers, each timed in a process of its own so that its peak memory is its own."""

import importlib.metadata
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import qgam
from scipy.special import ndtri

import bqr

_SMALL = 200
_ENOUGH_SECONDS, _MOST_RUNS = 4.0, 7
_SHAPES = (
    lambda x: np.sin(2 * np.pi * x),
    lambda x: 4 * (x - 0.5) ** 2,
    lambda x: np.exp(-30 * (x - 0.4) ** 2),
    np.sqrt,
)
_LEVELS = 5


@dataclass(frozen=True)
class Work:
    """A sum of curves, with normal noise that widens along x1."""

    n: int
    terms: int = 1
    category: bool = False
    taus: tuple[float, ...] = (0.05, 0.5, 0.95)
    new_rows: int = 200

    @property
    def inputs(self) -> list[str]:
        """The names of the numeric inputs."""
        return [f"x{j + 1}" for j in range(self.terms)]

    @property
    def formula(self) -> str:
        """The model, as bqr writes it."""
        return "y ~ " + " + ".join([f"gp({x})" for x in self.inputs] + ["g"] * self.category)

    def rows(self, count: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw inputs."""
        table = pd.DataFrame({x: rng.uniform(size=count) for x in self.inputs})
        if self.category:
            table["g"] = pd.Categorical.from_codes(rng.integers(_LEVELS, size=count), list("abcde"))
        return table

    def sample(self, count: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw inputs and responses."""
        table = self.rows(count, rng)
        return table.assign(y=self.truth(rng.uniform(size=count), table))

    def truth(self, tau: Any, rows: pd.DataFrame) -> np.ndarray:
        """Return the true quantile at each row."""
        values = (0.1 + 0.5 * rows["x1"].to_numpy()) * ndtri(tau)
        for shape, x in zip(_SHAPES, self.inputs, strict=False):
            values += shape(rows[x].to_numpy())
        return values + 0.3 * rows["g"].cat.codes.to_numpy() if self.category else values


class Run(NamedTuple):
    """One fit and prediction. Arrays have shape (τ, rows), and only bqr's bands are kept."""

    seconds: float
    mean: np.ndarray
    bands: np.ndarray | None = None
    predict_seconds: float = np.nan


Runner = Callable[[pd.DataFrame, pd.DataFrame], Run]


def _bqr(work: Work, data: pd.DataFrame, new: pd.DataFrame) -> Run:
    started = time.perf_counter()
    fit = bqr.Model(work.formula, data, work.taus).fit(random_seed=0, progressbar=False)
    fitted = time.perf_counter()
    table = fit.predict(new)
    ended = time.perf_counter()
    values = table[["mean", "lower", "upper"]].to_numpy().T.reshape(3, -1, len(new))
    return Run(ended - started, values[0], values[1:], ended - fitted)


def _qgam(work: Work, data: pd.DataFrame, new: pd.DataFrame) -> Run:
    smooths = " + ".join(f"s({x})" for x in work.inputs)
    formula = f"list(y ~ {smooths}, ~ {smooths})"
    curves, seconds = qgam.fit(formula, [data], new, work.taus, warm_up=True)
    return Run(seconds[0], curves[0])


def _each_level(curve: Callable, work: Work, data: pd.DataFrame, new: pd.DataFrame) -> Run:
    started = time.perf_counter()
    curves = [curve(data.drop(columns="y"), data["y"].to_numpy(), new, tau) for tau in work.taus]
    return Run(time.perf_counter() - started, np.array(curves))


def _lightgbm(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, tau: float) -> np.ndarray:
    import lightgbm

    model = lightgbm.LGBMRegressor(objective="quantile", alpha=tau, n_estimators=100, verbose=-1)
    return model.fit(x, y).predict(new)


def _gpboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, tau: float) -> np.ndarray:
    import gpboost

    # With 10 neighbours and a direct solver, Vecchia is several times quicker than by default.
    vecchia = {"gp_approx": "vecchia", "num_neighbors": 10, "matrix_inversion_method": "cholesky"}
    model = gpboost.GPModel(
        gp_coords=x.to_numpy(),
        cov_function="matern",
        cov_fct_shape=2.5,
        likelihood="quantile_regression",
        likelihood_additional_param=tau,
        **(vecchia if len(y) > _SMALL else {}),
    )
    model.fit(y=y, X=np.ones((len(y), 1)))
    return model.predict(
        gp_coords_pred=new.to_numpy(),
        X_pred=np.ones((len(new), 1)),
        predict_var=True,
        predict_response=False,
    )["mu"]


def _compile_pymc(work: Work, data: pd.DataFrame, new: pd.DataFrame) -> Runner:
    """Write the paper's model with Hilbert-space GPs, and compile it once for all τ and samples."""
    import nutpie
    import pymc as pm

    # On [−L, L], φⱼ(x) = sin(ωⱼ(x + L))/√L with ωⱼ = πj/2L. It is computed outside the sampler.
    half_width = 1.5
    omega = np.pi * np.arange(1, 31) / (2 * half_width)

    def basis(x: pd.DataFrame) -> np.ndarray:
        centred = x[work.inputs].to_numpy()[:, :, None] - 0.5
        return np.sin(omega * (centred + half_width)).reshape(len(x), -1) / np.sqrt(half_width)

    with pm.Model() as model:
        sd = []
        for j in range(work.terms):
            lengthscale = pm.LogNormal(f"lengthscale{j}", np.log(0.4), 0.7)
            density = pm.gp.cov.Matern52(1, lengthscale).power_spectral_density(omega[:, None])
            sd.append(pm.HalfNormal(f"amplitude{j}", 2) * pm.math.sqrt(density))
        z = pm.Normal("z", shape=work.terms * len(omega))
        weights = pm.Deterministic("weights", pm.math.concatenate(sd) * z)
        f = pm.Normal("intercept", 0, 5) + pm.Data("basis", basis(data)) @ weights
        tau, sigma = pm.Data("tau", np.array(0.5)), pm.HalfNormal("sigma", 1)
        residual = pm.Data("y", data["y"].to_numpy()) - f
        pm.Potential("laplace", -pm.math.log(sigma) - residual * (tau - (residual < 0)) / sigma)
    compiled = nutpie.compile_pymc_model(model)

    def curve(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, tau: float) -> np.ndarray:
        ready = compiled.with_data(basis=basis(x), y=y, tau=np.array(tau))
        trace = nutpie.sample(ready, chains=2, tune=300, draws=500, seed=0, progress_bar=False)
        means = trace["posterior"].mean(["chain", "draw"])
        return means["intercept"].item() + basis(new) @ means["weights"].to_numpy()

    return partial(_each_level, curve, work)


_RUNNERS = {
    "bqr": _bqr,
    "qgam": _qgam,
    "GPBoost": partial(_each_level, _gpboost),
    "LightGBM": partial(_each_level, _lightgbm),
}
PEERS = ("qgam", "GPBoost", "LightGBM", "PyMC")


def version(name: str) -> str | None:
    """Return a peer's version, or None if it is not installed."""
    if name == "qgam":
        return qgam.version()
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


class Timing(NamedTuple):
    """Medians over the runs. With a `problem`, `seconds` is NaN or, if it timed out, a floor."""

    seconds: float
    problem: str = ""
    predict_seconds: float = np.nan
    rmse: float = np.nan
    coverages: tuple[float, ...] = ()
    peak_bytes: float = np.nan
    table_bytes: float = np.nan


def measure(name: str, work: Work, limit: float | None = None, fewest_runs: int = 1) -> Timing:
    """Time a contestant on fresh samples, and stop it if a run takes over `limit` seconds."""
    if name != "bqr" and not version(name):
        return Timing(np.nan, "not installed")
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure_here, args=(name, work, fewest_runs, sender))
    child.start()
    sender.close()
    try:
        # The child sends None as each run starts, and then its result.
        while (timing := receiver.recv()) is None:
            if limit is not None and not receiver.poll(limit):
                return Timing(limit, "stopped")
        return timing
    except EOFError:
        return Timing(np.nan, "failed")
    finally:
        child.kill()
        child.join()


def _measure_here(name: str, work: Work, fewest_runs: int, parent: Connection) -> None:
    import resource

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The peers' chatter stays out of the report.
    rng = np.random.default_rng(0)
    new = work.rows(work.new_rows, rng)
    if name == "PyMC":
        runner = _compile_pymc(work, work.sample(work.n, np.random.default_rng(1)), new)
    else:
        runner = partial(_RUNNERS[name], work)
        if name != "qgam":  # It warms up within R.
            runner(work.sample(_SMALL, np.random.default_rng(1)), new.head(_SMALL))
    seconds, predicting, errors, coverages = [], [], [], []
    while len(seconds) < (fewest_runs if sum(seconds) > _ENOUGH_SECONDS else _MOST_RUNS):
        data = work.sample(work.n, rng)
        parent.send(None)
        run = runner(data, new)
        truth = np.array([work.truth(tau, new) for tau in work.taus])
        seconds.append(run.seconds)
        predicting.append(run.predict_seconds)
        errors.append(np.mean((run.mean - truth) ** 2))
        if run.bands is not None:
            coverages.append(np.mean((run.bands[0] <= truth) & (truth <= run.bands[1])))
        table_bytes = data.memory_usage().sum()
        del data, run
    # Linux counts in kibibytes, and macOS in bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 ** (sys.platform != "darwin")
    times = np.median(seconds), "", np.median(predicting)
    peak = np.nan if name == "qgam" else peak
    parent.send(Timing(*times, np.sqrt(np.mean(errors)), tuple(coverages), peak, table_bytes))
