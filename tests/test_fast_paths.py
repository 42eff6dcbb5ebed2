"""Each shortcut for large tables, against the plain computation that it stands for."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._engines import collapsed_vb, expected_loss, vb
from bqr._maths.features import DenseFeatures
from bqr._maths.gaussian import update
from bqr._maths.linalg import block_diagonal
from bqr._stages import subsamples
from bqr._terms import design
from bqr._terms.prior import Prior, Scaled

NEW = pd.DataFrame({"x": np.tile(np.linspace(0.01, 0.99, 25), 3), "g": np.repeat([*"abc"], 25)})


def table(rows, rare=15, noise="normal"):
    """Noise that grows with x, and a rare level "c" far from the others."""
    rng = np.random.default_rng(0)
    x, g = rng.uniform(size=rows), rng.choice([*"ab"], rows)
    g[rng.choice(rows, rare, replace=False)] = "c"
    e = rng.normal(size=rows) if noise == "normal" else rng.exponential(size=rows)
    y = np.sin(7 * x) + 0.5 * (g == "b") + 4 * (g == "c") + (0.1 + 0.5 * x) * e
    return pd.DataFrame({"x": x, "g": g, "k": rng.integers(80, size=rows), "y": y})


def predict(terms, data, calibrate=True, **options):
    model = bqr.Model(f"y ~ {terms}", data, [0.05, 0.6], calibrate=calibrate)
    fit = model.fit(progressbar=False, **options)
    assert fit.converged
    return fit.predict(NEW.assign(k=3))


def assert_agree(fast, plain, shift, width):
    assert_allclose((fast["mean"] - plain["mean"]) / plain["sd"], 0, atol=shift)
    assert_allclose(fast["sd"], plain["sd"], rtol=width)


@pytest.mark.parametrize("calibrate", [False, True])
def test_sparse_features_give_the_dense_fit(monkeypatch, calibrate):
    dense = predict("gp(x) + g", table(400), calibrate)
    monkeypatch.setattr(design, "_DENSE_CELLS", 0)
    assert_agree(predict("gp(x) + g", table(400), calibrate), dense, 1e-7, 1e-7)


def problem_of(terms, data, calibrate):
    return bqr.Model(f"y ~ {terms}", data, 0.2, calibrate=calibrate)._fitter.prepared.problems[0]


def groups(rows):
    data = table(rows)
    return data.assign(y=data["y"] + 0.3 * np.sin(data["k"]))


@pytest.mark.parametrize("engine", [collapsed_vb, vb])
def test_eliminating_the_groups_gives_the_steps_of_dense_algebra(engine):
    pooled = problem_of("x + g + (1 | k)", groups(400), False)
    prior, features = pooled.prior, DenseFeatures(pooled.features.to_dense())
    p, size = len(prior.fixed), features.size
    assert size - p > 70
    components = [*prior.components, Scaled(slice(p, size), prior.pooled, np.eye(size - p))]
    whole = Prior(
        block_diagonal([prior.fixed, np.zeros((size - p,) * 2)]), components, prior.hyperparameters
    )
    fits = []
    for problem in (pooled, replace(pooled, features=features, prior=whole)):
        sites = problem.features.sites(np.full(400, 9.0), 9 * problem.y)
        start = problem.start._replace(sites=sites)
        fits.append(engine.fit(replace(problem, start=start), tolerance=1e-10))
    fast, plain = fits
    assert fast.trace[0] == pytest.approx(plain.trace[0], abs=1e-7)
    assert fast.trace[-1] == pytest.approx(plain.trace[-1], abs=1e-6)
    assert_allclose(fast.theta, plain.theta, atol=1e-4)
    assert_allclose(features.dot(fast.weights.mean - plain.weights.mean), 0, atol=1e-4)
    assert_allclose(pooled.features.variance(fast.weights), features.variance(plain.weights), 1e-3)


def test_the_pooled_block_gives_the_dense_fit(monkeypatch):
    pooled = predict("gp(x) + g + (1 | k)", groups(800))
    monkeypatch.setattr(design, "_MOST_UNPOOLED_GROUPS", 1000)
    assert_agree(pooled, predict("gp(x) + g + (1 | k)", groups(800)), 0.06, 0.03)


@pytest.mark.parametrize(
    ("terms", "noise", "calibrate"),
    [("gp(x) + g", "normal", False), ("gp(x, by=g)", "skewed", True)],
)
def test_the_near_rows_give_the_bound_and_the_step_of_all_rows(
    monkeypatch, terms, noise, calibrate
):
    problem = problem_of(terms, table(2 * expected_loss.ALL_ROWS_NEAR, noise=noise), calibrate)
    guide, features = collapsed_vb.fit(problem), problem.features
    loss, f = (
        expected_loss.ExpectedLoss(problem),
        update(problem.prior.root(guide.theta), guide.sites),
    )

    def state():
        answer = loss.at(f.posterior, guide.sigma.mean_inverse)
        return collapsed_vb.State.of(problem, guide.sites, guide.theta, f, guide.sigma, *answer)

    # The window is first placed elsewhere, so it must move.
    loss.at(f.posterior._replace(mean=f.posterior.mean + 0.2), 1.0)
    fast = state()
    assert len(loss.window.rows) < 0.9 * len(features)
    monkeypatch.setattr(expected_loss, "ALL_ROWS_NEAR", np.inf)
    loss = expected_loss.ExpectedLoss(problem)
    plain = state()
    assert fast.bound == pytest.approx(plain.bound, abs=1e-4)
    a, b = (update(f.prior, state.target()).posterior for state in (fast, plain))
    assert_allclose(features.dot(a.mean - b.mean) / features.variance(b) ** 0.5, 0, atol=1e-4)
    assert_allclose(features.variance(a), features.variance(b), rtol=2e-4)


@pytest.mark.parametrize(
    ("terms", "noise", "rare", "shift", "width"),
    [
        ("gp(x) + g", "skewed", 8, 0.75, 0.25),
        ("gp(x) + (1 | g)", "normal", 8, 0.1, 0.03),
        ("x + g", "normal", 3, 0.01, 0.25),
    ],
)
def test_subsamples_give_the_fit_of_all_rows(monkeypatch, terms, noise, rare, shift, width):
    data = table(26_000, rare, noise)
    assert len(data) > 2 * subsamples._SAMPLE_ROWS
    fast = predict(terms, data)
    monkeypatch.setattr(subsamples, "_FIRST_ROWS", len(data))
    assert_agree(fast, predict(terms, data), shift, width)
