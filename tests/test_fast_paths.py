"""Each shortcut for large tables, against the plain computation that it stands for."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._likelihoods import expected_loss, observations
from bqr._maths.gaussian import Sites, update
from bqr._stages import candidate, first
from bqr._terms import binding, design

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
@pytest.mark.parametrize(("name", "value"), [("_SMALL_MATRIX", 0), ("_SPARSE_SHARE", 2)])
def test_sparse_features_give_the_dense_fit(monkeypatch, name, value, calibrate):
    dense = predict("gp(x) + g", table(400), calibrate)
    monkeypatch.setattr(design, name, value)
    assert_agree(predict("gp(x) + g", table(400), calibrate), dense, 1e-7, 1e-7)


def groups(rows):
    data = table(rows)
    return data.assign(y=data["y"] + 0.3 * np.sin(data["k"]))


@pytest.mark.parametrize("method", ["collapsed_vb", "vb"])
def test_eliminating_the_groups_gives_the_papers_fit_by_dense_algebra(monkeypatch, method):
    def fit():
        model = bqr.Model("y ~ x + g + (1 | k)", groups(400), 0.2, calibrate=False)
        return model.fit(method, tolerance=1e-10, progressbar=False)

    fast = fit()
    monkeypatch.setattr(binding, "_FEWEST_BLOCKED_WEIGHTS", 1000)
    plain = fit()
    assert fast._posterior.design.blocked > plain._posterior.design.blocked
    bounds = [own.bound()["bound"].iloc[-1] for own in (fast, plain)]
    assert bounds[0] == pytest.approx(bounds[1], abs=1e-6)
    assert_allclose(fast.hyperparameters["mean"], plain.hyperparameters["mean"], rtol=1e-4)
    assert_allclose(fast.predict()["mean"], plain.predict()["mean"], atol=1e-4)
    assert_allclose(fast.predict()["sd"], plain.predict()["sd"], rtol=5e-4)


def test_eliminating_the_groups_gives_the_default_fit_by_dense_algebra(monkeypatch):
    fast = predict("gp(x) + g + (1 | k)", groups(800))
    monkeypatch.setattr(binding, "_FEWEST_BLOCKED_WEIGHTS", 1000)
    assert_agree(fast, predict("gp(x) + g + (1 | k)", groups(800)), 0.05, 0.03)


@pytest.mark.parametrize(
    ("terms", "noise", "calibrate"),
    [("gp(x) + g", "normal", False), ("gp(x, by=g)", "skewed", True)],
)
def test_the_near_rows_give_the_bound_and_the_step_of_all_rows(terms, noise, calibrate):
    model = bqr.Model(f"y ~ {terms}", table(4000, noise=noise), 0.2, calibrate=calibrate)
    (problem,), (guide,) = model._fitter.prepared.problems.whole, model._fitter.prepared.guides
    rows, q, beta = problem.rows, guide.weights, guide.sigma.mean_inverse
    features, reach = rows.features, expected_loss.Reach(rows)(q)
    assert np.mean(np.abs(rows.y - rows.curve(q.mean)) < reach * rows.sd) < 0.5

    def step(sums):
        precision = sums.precision.scaled(beta)
        sites = Sites(precision, precision.dot(q.mean) + beta * sums.gradient)
        return update(problem.prior.root(guide.theta), sites).posterior

    fast, plain = (expected_loss.expected_sums(rows, q, beta, own) for own in (reach, np.inf))
    assert beta * fast.totals.loss == pytest.approx(beta * plain.totals.loss, abs=1e-4)
    a, b = step(fast), step(plain)
    assert_allclose(features.dot(a.mean - b.mean) / features.variance(b) ** 0.5, 0, atol=1e-4)
    assert_allclose(features.variance(a), features.variance(b), rtol=2e-4)


def on_a_sample_and_on_all(monkeypatch, terms, data):
    monkeypatch.setattr(first, "LONG_STOPPING", candidate.STOPPING)
    assert len(data) > 2 * observations._SAMPLE_ROWS
    fast = predict(terms, data)
    monkeypatch.setattr(observations, "_SAMPLE_ROWS", len(data))
    return fast, predict(terms, data)


@pytest.mark.parametrize(
    ("terms", "rare", "shift", "width"),
    [("gp(x) + (1 | g)", 8, 0.1, 0.03), ("x + g", 3, 0.01, 0.25)],
)
def test_subsamples_give_the_fit_of_all_rows(monkeypatch, terms, rare, shift, width):
    """The mean reads every row, so two fits differ only by where their ascents stop.

    Each may stop √(2·0.003) = 0.08 sds from the maximum. The curvature comes from 8,000 rows, of
    which a tenth bear on one point of a curve, so an sd has the relative error ½/√800 = 0.018.
    """
    assert_agree(*on_a_sample_and_on_all(monkeypatch, terms, table(26_000, rare)), shift, width)


def test_a_subsample_is_less_precise_at_a_hard_edge(monkeypatch):
    """Only the 25 or so sampled rows beside the edge then bear on one point of a curve.

    They give its sd to ½/√25 = 0.1, and the slope of what the average over q adds to 1/√25 = 0.2
    sds. About ten points are independent, so a root mean square is within 1.6 times those.
    """
    fast, plain = on_a_sample_and_on_all(monkeypatch, "gp(x) + g", table(26_000, 500, "skewed"))
    errors = (fast["mean"] - plain["mean"]) / plain["sd"], np.log(fast["sd"] / plain["sd"])
    assert (np.sqrt(np.mean(np.square(errors), axis=1)) < 1.6 * np.array([0.2, 0.1])).all()
