"""Whole fits against other estimators, against replicates, and against equivalent tables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter

import bqr

pytestmark = pytest.mark.filterwarnings("error::bqr.ConvergenceWarning")
NEW = {"x": [0.15, 0.5, 0.85]}


def fitted(formula, data, taus=(0.2, 0.5), **options):
    return bqr.Model(formula, data, taus, **options).fit(progressbar=False, random_seed=0)


def bands(formula, data, taus=(0.2, 0.5), new=NEW, **options):
    return fitted(formula, data, taus, **options).predict(new)[["mean", "sd"]].to_numpy().T


def assert_same(found, expected, sds=0.01):
    assert_allclose((found - expected) / expected[1], 0, atol=sds)


def panel(seed=0, rows=240):
    """Clusters of 12 rows, half of whose noise is shared, with a fifth of them censored."""
    rng = np.random.default_rng(seed)
    x, g = rng.uniform(size=rows), np.arange(rows) // 12
    y = np.sin(3 * x) + (rng.normal(size=rows)[g] + rng.normal(size=rows)) / 2**0.5
    limit = rng.uniform(0.5, 3, rows)
    columns = {"x": x, "g": g, "t": np.arange(rows), "y": y, "w": rng.uniform(1, 4, rows)}
    return pd.DataFrame(columns | {"time": np.minimum(y, limit), "seen": y < limit})


@pytest.mark.parametrize("bend", [0, 6])
def test_a_line_is_that_of_least_pinball_loss(bend):
    rng = np.random.default_rng(bend)
    x = rng.uniform(size=1500)
    data = pd.DataFrame({"x": x, "y": x + bend * x**3 + (0.1 + x) * rng.gumbel(size=1500)})
    lines = [smf.quantreg("y ~ x", data).fit(q=tau).predict(NEW) for tau in (0.1, 0.5, 0.9)]
    mean, sd = bands("y ~ x", data, [0.1, 0.5, 0.9])
    assert_allclose((mean - np.ravel(lines)) / sd, 0, atol=0.6)


def test_the_lung_quantiles_lie_in_kaplan_meiers_intervals():
    data, taus = bqr.datasets.load("lung"), np.array([0.25, 0.5, 0.75])
    fit = fitted("Surv(log(time), died) ~ sex", data, taus)
    for sex, rows in data.groupby("sex"):
        seen = stats.CensoredData.right_censored(rows["time"], ~rows["died"])
        share = stats.ecdf(seen).cdf.confidence_interval()
        days = np.exp(fit.predict({"sex": [sex]})["mean"])
        assert (share.low.evaluate(days) < taus).all()
        assert (taus < share.high.evaluate(days)).all()


@pytest.mark.parametrize("terms", ["1", "gp(x)"])
def test_heavily_censored_quantiles_are_kaplan_meiers(terms):
    rng, taus = np.random.default_rng(0), [0.2, 0.5, 0.7]
    time, limit = rng.weibull(1.5, 3000), rng.uniform(0, 2, 3000)
    data = {"x": rng.uniform(size=3000), "time": np.minimum(time, limit), "seen": time < limit}
    share = stats.ecdf(stats.CensoredData.right_censored(data["time"], ~data["seen"])).cdf
    mean, _ = bands(f"Surv(time, seen) ~ {terms}", data, taus, {"x": [0.5]})
    assert_allclose(share.evaluate(mean), taus, atol=0.02)


def test_quantiles_that_the_first_stage_cannot_shape_are_found():
    # Only the top fifth moves with x, which no location, scale and skew can say.
    rng = np.random.default_rng(0)
    x, u = rng.uniform(size=(2, 8000))
    data = {"x": x, "y": u + np.maximum(u - 0.8, 0) * 6 * (1 + np.sin(12 * x))}
    new = np.linspace(0.05, 0.95, 19)
    mean, sd = bands("y ~ gp(x)", data, [0.7, 0.95], {"x": new})
    errors = mean - np.r_[np.full(19, 0.7), 0.95 + 0.9 * (1 + np.sin(12 * new))]
    assert np.sqrt(np.mean(errors**2)) < 0.06
    assert np.sqrt(np.mean((errors / sd) ** 2)) < 1.6


@pytest.mark.parametrize("shape", [0.0, 0.3])
def test_far_quantiles_are_those_of_a_generalised_pareto_tail(shape):
    law, taus = stats.genpareto(shape), np.array([0.999, 0.9999])
    y = law.rvs(5000, random_state=np.random.default_rng(0))
    found = fitted("y ~ 1", {"y": y}, [0.5, 0.9]).predict({"y": [0]}, quantiles=taus)
    start = np.quantile(y, 0.9)
    tail = stats.genpareto(*stats.genpareto.fit(y[y > start], floc=start))
    for expected in (law.ppf(taus), tail.isf(10 * (1 - taus))):
        assert ((found["lower"] < expected) & (expected < found["upper"])).all()
    assert_allclose(found["mean"], law.ppf(taus), rtol=0.35)
    assert (found["upper"] < 3.5 * found["lower"]).all()


def sampled(kind, seed):
    """Return a table with standard normal noise about sin 3x, and how to declare it."""
    rng, data = np.random.default_rng([seed, 1]), panel(seed)
    if kind == "cluster":
        return data, {"cluster": "g"}
    if kind == "serial":
        noise = lfilter([0.51**0.5], [1, -0.7], rng.normal(size=300))[60:]
        return data.assign(y=np.sin(3 * data["x"]) + noise), {"serial": "t"}
    x, noise = rng.uniform(size=900), rng.normal(size=900)
    chance = 0.08 + 0.7 * stats.norm.cdf(noise - 0.5)
    data = pd.DataFrame({"x": x, "y": np.sin(3 * x) + noise, "w": 1 / chance})
    return data[rng.uniform(size=900) < chance], {"sampling_weights": "w"}


@pytest.mark.parametrize(
    ("kind", "formula"),
    [
        ("cluster", "y ~ gp(x)"),
        ("cluster", "y ~ I(sin(3 * x))"),
        ("cluster", "Surv(time, seen) ~ gp(x)"),
        ("serial", "y ~ gp(x)"),
        ("survey", "y ~ gp(x)"),
    ],
)
def test_bands_are_as_wide_as_the_errors_over_replicates(kind, formula):
    truth = np.add.outer(stats.norm.ppf([0.2, 0.5]), np.sin(3 * np.array(NEW["x"]))).ravel()
    tables = (sampled(kind, seed) for seed in range(40))
    mean, sd = np.stack([bands(formula, data, **how) for data, how in tables], axis=1)
    assert_allclose(np.sqrt(np.mean((mean - truth) ** 2) / np.mean(sd**2)), 0.95, atol=0.2)
    assert np.abs(np.mean((mean - truth) / sd)) < 0.45


def test_a_wrong_lines_bands_are_as_wide_as_its_spread():
    def line(seed):
        x, noise = np.random.default_rng(seed).uniform(size=(2, 400))
        return bands("y ~ x", {"x": x, "y": 6 * x**3 + (0.2 + x) * stats.norm.ppf(noise)})

    mean, sd = np.stack(list(map(line, range(50))), axis=1)
    assert_allclose(mean.std(axis=0) / sd.mean(axis=0), 0.97, atol=0.25)


@pytest.mark.parametrize(
    "how", [{"cluster": "g"}, {"serial": "t"}, {"cluster": "g", "serial": "t"}]
)
def test_declared_rows_may_be_shuffled_and_counted(how):
    data, formula = panel(), "Surv(time, seen) ~ gp(x)"
    counts = np.where(data["t"] % 7, 1, 2)
    repeated = data.loc[data.index.repeat(counts)].sample(frac=1, random_state=0)
    assert_same(bands(formula, repeated, **how), bands(formula, data, weights=counts, **how), 0.05)


def test_the_units_of_sampling_weights_and_times_change_nothing():
    data, how = panel(), {"sampling_weights": "w", "serial": "t"}
    other = data.assign(w=1e6 * data["w"], t=pd.date_range("2020", periods=240, freq="h"))
    assert_same(bands("y ~ gp(x)", other, **how), bands("y ~ gp(x)", data, **how))


def test_what_declares_nothing_changes_nothing():
    data = panel()[["x", "y"]].sample(frac=1, random_state=0)
    plain = bands("y ~ gp(x)", data)
    assert_same(bands("y ~ gp(x)", data, cluster=np.arange(240)), plain)
    assert_same(bands("y ~ gp(x)", data, sampling_weights=np.full(240, 7)), plain)
    assert_same(bands("Surv(y, seen) ~ gp(x)", data.assign(seen=True)), plain)
    anywhere = pd.DataFrame({"x": [0.3, 5], "y": -np.inf, "high": np.inf})
    both = pd.concat([data.assign(high=data["y"]), anywhere])
    assert_same(bands("between(y, high) ~ gp(x)", both), plain)


def test_narrow_intervals_and_mirrored_censoring_give_the_same_fit():
    data = panel()[["x", "y", "time", "seen"]].sample(frac=1, random_state=0)
    narrow = data.assign(high=data["y"] + 1e-3)
    assert_same(bands("between(y, high) ~ gp(x)", narrow), bands("y ~ gp(x)", data), 0.25)
    mirrored = data.assign(time=-data["time"], status=np.where(data["seen"], "none", "left"))
    left = bands("censored(time, status) ~ gp(x)", mirrored, 0.3) * [[-1], [1]]
    assert_same(left, bands("Surv(time, seen) ~ gp(x)", data, 0.7))


@pytest.mark.parametrize("groups", [5, 100])
def test_censoring_clusters_groups_and_weights_combine(groups):
    data = panel(rows=600).assign(h=np.arange(600) % groups)
    how = {"cluster": "g", "sampling_weights": "w", "weights": 1 + (data["t"] % 9 == 0)}
    new = {"x": np.tile(NEW["x"], 5), "h": np.repeat(range(5), 3)}
    formula = "Surv(time, seen) ~ gp(x) + (1 | h)"
    mean, sd = bands(formula, data, 0.5, new, **how)
    assert (np.abs(mean - np.sin(3 * new["x"])) < 3 * sd).all()
    # Doubt about the amplitude widens the plain band of a group that stands out.
    ratios = (sd / bands(formula, data, 0.5, new)[1]).reshape(5, 3)
    assert (ratios > 1).all()
    # The clusters cross the groups, so it is the curve that all groups share which they widen.
    fits = [bqr.Model(formula, data, 0.5, **own).fit() for own in (how, {})]
    clustered, plain = (fit.coefficients()["sd"].item() for fit in fits)
    assert clustered > 1.15 * plain
    assert sd.max() < 0.4


def test_gibbs_agrees_with_vb_on_censored_weighted_clusters():
    how = {"cluster": "g", "sampling_weights": "w"}
    model = bqr.Model("Surv(time, seen) ~ gp(x)", panel(), 0.6, **how)
    expected, found = (
        model.fit(method, random_seed=0, progressbar=False, hyperparameters="hold").predict(NEW)
        for method in ("collapsed_vb", "gibbs")
    )
    assert_same(*(table[["mean", "sd"]].to_numpy().T for table in (found, expected)), 0.15)


def test_a_trend_left_in_a_series_does_not_inflate_the_noise():
    load = bqr.datasets.load("ukload").tail(730)
    formula = "demand ~ gp(temp) + gp(year_pos, period=1) + weekday + holiday"
    below = bqr.Model(formula, load, [0.1, 0.9], serial="date").fit().summary()["share_below"]
    assert 0.02 < below.iloc[0] < 0.2 and 0.8 < below.iloc[1] < 0.99


def test_few_clusters_leave_the_lines_of_least_pinball_loss():
    rng, g = np.random.default_rng(0), np.arange(200) // 20
    x = rng.normal(size=10)[g] + 0.3 * rng.normal(size=200)
    data = {"x": x, "g": g, "y": x + rng.normal(size=10)[g] + 0.3 * rng.normal(size=200)}
    below = bqr.Model("y ~ x", data, [0.1, 0.9], cluster="g").fit().summary()["share_below"]
    assert np.abs(below - [0.1, 0.9]).max() < 0.03
