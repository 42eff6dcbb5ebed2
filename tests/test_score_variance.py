"""The sums over pairs of dependent rows, and the join of the two stages, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import bqr
from bqr._dependence import pairs
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, update
from bqr._maths.precision import Precision
from bqr._stages.join import Join
from bqr._stages.pinball_score import ScoreMoments


@pytest.mark.parametrize("dependent", [False, True])
def test_the_join_is_its_formula(dependent):
    rng = np.random.default_rng(0)
    k, h, other, more = (a @ a.T for a in rng.normal(size=(4, 5, 12)))
    j, root = h + dependent * more, np.linalg.cholesky(np.linalg.inv(h + other))[:, :4]
    curvature, variance, guides = (Precision.zeros(5)._replace(dense=a) for a in (h, j, other))
    prior = PriorRoot(np.linalg.cholesky(k / 50))
    guide = update(prior, Sites(guides, np.ones(5))).posterior
    moments = ScoreMoments(curvature, curvature, variance, None, np.ones(4), False, 1.0)
    join = Join.of(guide, prior, moments, Gaussian(np.zeros(5), root))

    sigma = np.linalg.inv(np.linalg.inv(k / 50) + h)
    bracket = sigma + sigma @ (j - h) @ sigma - sigma @ h @ root @ root.T @ h @ sigma
    own = join.own_part(guide)
    assert_allclose(own.root @ own.root.T, bracket, atol=1e-10)
    assert_allclose(join.error.root, root)
    draws = join.own_part(guide.mean + rng.normal(size=(1, 20_000, 5)) @ guide.root.T)[0]
    assert_allclose(np.cov(draws.T), bracket, atol=0.04 * bracket.max())
    assert_allclose(draws.mean(axis=0), guide.mean, atol=0.01)


def table(rows, clusters, times):
    rng = np.random.default_rng(0)
    labels = {"g": rng.integers(clusters, size=rows), "t": rng.integers(times, size=rows) / 2}
    return pd.DataFrame(labels | {"y": rng.normal(size=rows)})


def sum_over_pairs(data, values, rate, **how):
    """Return it by way of the cells, and the rows' sampling."""
    source = bqr.Model("y ~ 1", data, **how)._fitter.source
    cells, sampling = pairs.Cells.of(source), source.contiguous.sampling
    return cells.products(rate, cells.adder(sampling, np.ones(len(data))) @ values), sampling


@pytest.mark.parametrize(
    ("how", "rate"),
    [
        ({"cluster": "g"}, 0.0),
        ({"serial": "t"}, 0.7),
        ({"cluster": "g", "serial": "t"}, 0.0),
        ({"cluster": "g", "serial": "t"}, 0.7),
    ],
)
def test_sums_over_pairs_are_the_dense_ones(how, rate):
    data, values = table(40, 5, 12), np.random.default_rng(1).normal(size=(40, 2))
    found, sampling = sum_over_pairs(data, values, rate, **how)
    time = sampling.time if "serial" in how else np.zeros(40)
    cluster = data["g"].to_numpy() * ("cluster" in how)
    dense = np.exp(-rate * np.abs(time - time[:, None])) * (cluster == cluster[:, None])
    assert_allclose(found, values.T @ dense @ values)


def test_clusters_that_share_cells_give_the_sum_within_the_error_of_hashing(monkeypatch):
    data, cells = table(20_000, 5000, 1), 1024
    values = np.c_[np.ones(20_000), data["y"]]
    exact, _ = sum_over_pairs(data, values, 0.0, cluster="g")
    monkeypatch.setattr(pairs, "_MOST_CLUSTER_CELLS", cells)
    hashed, _ = sum_over_pairs(data, values, 0.0, cluster="g")
    assert 0 < np.abs(hashed.diagonal() / exact.diagonal() - 1).max() < 3 * (2 / cells) ** 0.5


@pytest.mark.parametrize("rows_in_range", [9, 300])
def test_a_series_in_bins_of_time_has_nearly_the_exact_sums(monkeypatch, rows_in_range):
    data = table(9000, 1, 1).assign(t=np.random.default_rng(1).permutation(9000))
    values = np.c_[np.ones(9000), np.sin(data["t"] / 40) + data["y"]]
    rate = 8999 / np.ptp(sum_over_pairs(data, values, 0, serial="t")[1].time) / rows_in_range
    exact, _ = sum_over_pairs(data, values, rate, serial="t")
    monkeypatch.setattr(pairs, "_MOST_TIMES", 4500)
    binned, _ = sum_over_pairs(data, values, rate, serial="t")
    assert 0 < np.abs(binned.diagonal() / exact.diagonal() - 1).max() < 0.05


def test_a_slow_drift_does_not_run_away_with_the_design_effect():
    rng = np.random.default_rng(0)
    drift = signal.lfilter([(1 - 0.995**2) ** 0.5], [1, -0.995], rng.normal(size=5000))[2000:]
    y = stats.expon.ppf(stats.norm.cdf(0.3 * drift + 0.954 * rng.normal(size=3000)))
    data = pd.DataFrame({"t": np.arange(3000), "y": y})
    fit = bqr.Model("y ~ 1", data, 0.95, link="log", serial="t").fit()
    assert fit.predict(data[:1])["mean"].item() == pytest.approx(np.quantile(y, 0.95), rel=0.25)
