"""The cases of field.py: awkward data whose true quantiles are known.

Each row has a level u that is uniform on (0, 1), and y = quantile(u, x). So the true quantiles are
known even when the rows' levels are dependent. In the kind "wrong" a line is fitted to a curve, and
the truth is the line with the least pinball loss. The frozen results are of these very samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import optimize, signal, stats
from scipy.special import expit

Z, PHI = stats.norm.ppf, stats.norm.cdf
Rows = Callable[[Generator, int], pd.DataFrame]
"""Draws so many rows of x and u."""
Observer = Callable[[Generator, pd.DataFrame], pd.DataFrame]
"""Adds the columns that are seen in place of y."""


def independent(rng: Generator, n: int) -> pd.DataFrame:
    """Draw rows that share nothing."""
    return pd.DataFrame({"x": rng.uniform(size=n), "u": rng.uniform(size=n)})


def subjects(visits: int, shared: float, slope: float) -> Rows:
    """Each subject is seen along x, with a height and a slope of its own."""

    def rows(rng: Generator, n: int) -> pd.DataFrame:
        who, x = np.arange(n) // visits, rng.uniform(size=n)
        height, tilt = rng.normal(size=(2, who.max() + 1))[:, who]
        lean = slope * (2 * x - 1)
        z = shared**0.5 * height + lean * tilt + (1 - shared) ** 0.5 * rng.normal(size=n)
        return pd.DataFrame({"x": x, "u": PHI(z / np.hypot(1, lean)), "id": who})

    return rows


def sites(count: int, shared: float) -> Rows:
    """Sites of unequal size, each at about one value of x."""

    def rows(rng: Generator, n: int) -> pd.DataFrame:
        who = rng.choice(count, n, p=rng.dirichlet(np.full(count, 3.0)))
        x = (rng.permutation(count)[who] + rng.uniform(size=n)) / count
        z = shared**0.5 * rng.normal(size=count)[who] + (1 - shared) ** 0.5 * rng.normal(size=n)
        return pd.DataFrame({"x": x, "u": PHI(z), "id": who})

    return rows


def series(rho: float) -> Rows:
    """Equal steps in x, with AR(1) noise."""

    def rows(rng: Generator, n: int) -> pd.DataFrame:
        z = signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], rng.normal(size=n + 500))[500:]
        return pd.DataFrame({"x": np.linspace(0, 1, n), "u": PHI(z)})

    return rows


def in_size(rows: Rows, log_sd: float) -> Rows:
    """The same dependence, but in the size of the noise and not in its sign."""
    sizes = np.exp(log_sd * Z((np.arange(200) + 0.5) / 200))

    def with_sizes(rng: Generator, n: int) -> pd.DataFrame:
        table = rows(rng, n)
        z = np.exp(log_sd * Z(table.u.to_numpy())) * rng.normal(size=n)
        return table.assign(u=PHI(z[:, None] / sizes).mean(1))

    return with_sizes


def follow_up(low: float, high: float) -> Observer:
    """Read y as log time, and end each row's follow-up at a time of its own."""

    def observe(rng: Generator, table: pd.DataFrame) -> pd.DataFrame:
        end = np.log(rng.uniform(low, high, len(table)))
        return table.assign(time=np.exp(np.minimum(table.y, end)), event=table.y <= end)

    return observe


def detection(*limits: float) -> Observer:
    """Hide each y that is below its own detection limit."""

    def observe(rng: Generator, table: pd.DataFrame) -> pd.DataFrame:
        limit = rng.choice(limits, len(table))
        status = np.where(table.y < limit, "left", "none")
        return table.assign(value=np.maximum(table.y, limit), status=status)

    return observe


def brackets(width: float) -> Observer:
    """Give only an interval that holds y."""

    def observe(rng: Generator, table: pd.DataFrame) -> pd.DataFrame:
        shift = rng.uniform(0, width, len(table))
        low = np.floor((table.y - shift) / width) * width + shift
        return table.assign(low=low, high=low + width)

    return observe


@dataclass(frozen=True)
class Scenario:
    """One case: how its `n` rows are drawn, and how bqr is asked to fit them."""

    kind: str
    name: str
    n: int
    quantile: Callable  # (tau, x) -> the true quantile
    formula: str = "y ~ gp(x)"
    options: dict = field(default_factory=dict)  # keywords of bqr.Model
    taus: tuple = (0.1, 0.5, 0.9)
    rows: Rows = independent
    spread: Callable = lambda p: p  # the quantile function of x
    observe: Observer | None = None

    def sample(self, replicate: int) -> pd.DataFrame:
        """Draw a table."""
        rng = np.random.default_rng([crc32(self.name.encode()), replicate])
        table = self.rows(rng, self.n)
        table["x"] = self.spread(table.x.to_numpy())
        table["y"] = self.quantile(
            table.pop("u").clip(1e-12, 1 - 1e-12).to_numpy(), table.x.to_numpy()
        )
        return self.observe(rng, table).drop(columns="y") if self.observe else table

    def grid(self) -> pd.DataFrame:
        """Return the rows at which curves are scored."""
        return pd.DataFrame({"x": self.spread(np.linspace(0.02, 0.98, 200))})

    def truth(self, tau: float, at: np.ndarray) -> np.ndarray:
        """Return the curve that a band should hold."""
        if self.kind != "wrong":
            return self.quantile(tau, at)
        p, u = stats.qmc.Sobol(2, seed=0).random_base2(17).T
        x = self.spread(p)
        y = self.quantile(u, x)

        def loss(line: np.ndarray) -> float:
            r = y - np.polyval(line, x)
            return np.mean(r * (tau - (r < 0)))

        options = {"xatol": 1e-6, "fatol": 1e-10}
        best = optimize.minimize(loss, np.polyfit(x, y, 1), method="Nelder-Mead", options=options)
        return np.polyval(best.x, at)


def bump(x: np.ndarray, at: float, width: float) -> np.ndarray:
    """Return a bell of height 1."""
    return np.exp(-0.5 * ((x - at) / width) ** 2)


def hurdle(tau: Any, share: np.ndarray, amount: Callable) -> np.ndarray:
    """Zero, but for a `share` of the rows, which have the quantile function `amount`."""
    level = 1 - (1 - tau) / share
    return np.where(level > 0, amount(np.clip(level, 1e-12, 1)), 0.0)


def overdispersed(tau: Any, mean: np.ndarray, size: float) -> np.ndarray:
    """Return a negative binomial's quantile."""
    return stats.nbinom.ppf(tau, size, size / (size + mean))


def proportion(tau: Any, mean: np.ndarray, precision: float) -> np.ndarray:
    """Return a beta distribution's quantile."""
    return stats.beta.ppf(tau, mean * precision, (1 - mean) * precision)


def gumbel_min(tau: Any) -> np.ndarray:
    """Return the quantile of the logarithm of an exponential time."""
    return np.log(-np.log1p(-tau))


CLUSTER, SERIAL, FAR = {"cluster": "id"}, {"serial": "x"}, (0.99, 0.999)
RISING = 'y ~ gp(x, monotone="increasing")'
SCENARIOS = [
    Scenario(
        "wrong",
        "prices",
        2000,
        lambda t, x: x**1.7 * np.exp(0.25 * Z(t)),
        "y ~ x",
        spread=lambda p: np.exp(0.55 * Z(p)),
    ),
    Scenario(
        "wrong",
        "savings",
        1000,
        lambda t, x: (0.1 + 3 * x**2) * np.expm1(0.8 * Z(t) + 0.5),
        "y ~ x",
    ),
    Scenario(
        "sharp", "peak", 600, lambda t, x: np.sin(3 * x) + 2 * bump(x, 0.3, 0.012) + 0.25 * Z(t)
    ),
    Scenario(
        "sharp",
        "doppler",
        600,
        lambda t, x: 2 * np.sqrt(x * (1 - x)) * np.sin(2.3 * np.pi / (x + 0.15)) + 0.2 * Z(t),
    ),
    Scenario("sharp", "switch", 400, lambda t, x: x + np.tanh(60 * (x - 0.55)) + 0.3 * Z(t)),
    Scenario(
        "sharp",
        "income",
        600,
        lambda t, x: np.log(x) + 0.3 * stats.gumbel_r.ppf(t),
        spread=lambda p: np.exp(1.6 * Z(p)),
    ),
    Scenario(
        "cluster",
        "visits",
        480,
        lambda t, x: 2 * np.sqrt(x + 0.1) + (0.3 + 0.3 * x) * Z(t),
        options=CLUSTER,
        rows=subjects(8, 0.7, 0.5),
    ),
    Scenario(
        "cluster",
        "few_subjects",
        400,
        lambda t, x: np.sin(5 * x) + 0.5 * np.exp(0.4 * Z(t)),
        options=CLUSTER,
        rows=subjects(20, 0.5, 0.3),
    ),
    Scenario(
        "cluster",
        "schools",
        1500,
        lambda t, x: 3 * x - 2 * x**2 + 0.5 * Z(t),
        options=CLUSTER,
        rows=sites(50, 0.25),
    ),
    Scenario(
        "cluster",
        "meters",
        1600,
        lambda t, x: np.cos(3 * x) + 0.4 * stats.t.ppf(t, 4),
        options=CLUSTER,
        rows=in_size(subjects(40, 0.95, 0.0), 0.6),
    ),
    Scenario(
        "serial",
        "warming",
        2000,
        lambda t, x: x**2 + (0.6 + 0.2 * x) * Z(t),
        options=SERIAL,
        rows=series(0.75),
    ),
    Scenario(
        "serial",
        "river",
        3000,
        lambda t, x: (1 + 0.4 * np.sin(5 * x)) * np.exp(0.5 * Z(t)),
        options=SERIAL,
        rows=series(0.9),
    ),
    Scenario(
        "serial",
        "volatility",
        4000,
        lambda t, x: x + (1 + 0.5 * x) * stats.t.ppf(t, 4),
        options=SERIAL,
        rows=in_size(series(0.96), 0.6),
    ),
    Scenario(
        "censored",
        "survival",
        500,
        lambda t, x: 1.2 - 3 * (x - 0.4) ** 2 + (0.4 + 0.3 * x) * gumbel_min(t),
        "Surv(log(time), event) ~ gp(x)",
        taus=(0.1, 0.25, 0.5),
        observe=follow_up(0.5, 7),
    ),
    Scenario(
        "censored",
        "assay",
        400,
        lambda t, x: np.sin(4 * x) + (0.3 + 0.4 * x) * stats.logistic.ppf(t),
        "censored(value, status) ~ gp(x)",
        taus=(0.5, 0.75, 0.9),
        observe=detection(-0.6, -0.2, 0.2),
    ),
    Scenario(
        "censored",
        "bracketed",
        400,
        lambda t, x: np.cos(5 * x) + (0.4 + 0.3 * x) * np.exp(0.45 * Z(t)),
        "between(low, high) ~ gp(x)",
        observe=brackets(0.6),
    ),
    Scenario(
        "tail",
        "pareto",
        2000,
        lambda t, x: x + (0.5 + 0.3 * np.sin(4 * x)) * stats.genpareto.ppf(t, 0.25),
        taus=FAR,
    ),
    Scenario(
        "tail",
        "gumbel",
        500,
        lambda t, x: np.sin(4 * x) + (0.3 + 0.2 * x) * stats.gumbel_r.ppf(t),
        taus=FAR,
    ),
    Scenario(
        "tail",
        "returns",
        2000,
        lambda t, x: np.exp(0.5 * np.sin(6 * x)) * stats.t.ppf(t, 4),
        taus=(0.001, 0.01),
    ),
    Scenario("monotone", "plateau", 150, lambda t, x: 2 * -np.expm1(-7 * x) + 0.3 * Z(t), RISING),
    Scenario(
        "monotone",
        "threshold",
        150,
        lambda t, x: 6 * np.maximum(x - 0.5, 0) ** 2 + 0.3 * Z(t),
        RISING,
    ),
    Scenario(
        "zeros",
        "claims",
        2000,
        lambda t, x: hurdle(t, 0.08 + 0.3 * x, lambda u: np.exp(6 + 0.7 * x + 1.1 * Z(u))),
        taus=(0.75, 0.9, 0.97),
    ),
    Scenario(
        "zeros",
        "showers",
        1000,
        lambda t, x: hurdle(
            t, expit(1.5 * np.sin(5 * x)), lambda u: (1 + 2 * x) * stats.gamma.ppf(u, 0.7)
        ),
        taus=(0.25, 0.5, 0.9),
    ),
    Scenario(
        "zeros",
        "hours",
        800,
        lambda t, x: hurdle(
            t, 0.9 - 0.5 * x, lambda u: (1900 - 500 * x**2) * stats.weibull_min.ppf(u, 2.2)
        ),
        taus=(0.25, 0.5, 0.9),
    ),
    Scenario(
        "count", "doctor", 1000, lambda t, x: overdispersed(t, np.exp(1 + np.sin(4 * x)), 1.5)
    ),
    Scenario("count", "accidents", 600, lambda t, x: stats.poisson.ppf(t, 0.2 + 3 * x**2)),
    Scenario(
        "count",
        "parasites",
        800,
        lambda t, x: np.floor(np.exp(2.5 - 3 * x + (0.7 + 0.6 * x) * Z(t))),
    ),
    Scenario("bounded", "share", 500, lambda t, x: proportion(t, expit(3.5 * x - 0.5), 14)),
    Scenario(
        "bounded",
        "ceiling",
        600,
        lambda t, x: np.minimum(100, 65 + 40 * np.sqrt(x + 0.05) + 7 * stats.logistic.ppf(t)),
    ),
]
