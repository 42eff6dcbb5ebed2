"""Each shortcut for large tables, against the plain computation that it stands for."""

import numpy as np
import pandas as pd
import pytest
from bqr._calibration import search
from numpy.testing import assert_allclose

import bqr
from bqr._engines import collapsed_vb
from bqr._terms import design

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
    model = bqr.Model(f"y ~ {terms}", data, [0.05, 0.5, 0.9], calibrate=calibrate)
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
    assert_agree(predict("gp(x) + g", table(400), calibrate), dense, 1e-4, 1e-4)


@pytest.mark.parametrize("calibrate", [False, True])
def test_the_pooled_block_gives_the_dense_fit(monkeypatch, calibrate):
    data = table(800)
    data["y"] += 0.3 * np.sin(data["k"])
    pooled = predict("gp(x) + g + (1 | k)", data, calibrate)
    monkeypatch.setattr(design, "_MOST_UNPOOLED_GROUPS", 1000)
    assert_agree(pooled, predict("gp(x) + g + (1 | k)", data, calibrate), 0.25, 0.1)


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("terms", ["gp(x) + g", "gp(x, by=g)"])
@pytest.mark.parametrize("noise", ["normal", "skewed"])
def test_the_near_rows_give_the_fit_of_all_rows(monkeypatch, terms, calibrate, noise):
    data = table(2 * collapsed_vb.ALL_ROWS_NEAR, noise=noise)
    fast = predict(terms, data, calibrate)
    monkeypatch.setattr(collapsed_vb, "ALL_ROWS_NEAR", np.inf)
    assert_agree(fast, predict(terms, data, calibrate), 0.05, 0.02)


@pytest.mark.parametrize(
    ("terms", "noise", "rare"),
    [
        ("gp(x) + g", "normal", 8),
        ("gp(x) + g", "skewed", 8),
        ("gp(x) + (1 | g)", "normal", 8),
        ("gp(x, by=g)", "normal", 40),
    ],
)
def test_the_ladder_of_subsamples_gives_the_fit_of_all_rows(monkeypatch, terms, noise, rare):
    data = table(70_000, rare, noise)
    assert len(data) > 2 * search._LADDER_ROWS
    fast = predict(terms, data)
    monkeypatch.setattr(search, "_LADDER_ROWS", len(data))
    assert_agree(fast, predict(terms, data), 0.75, 0.25)


def test_the_ladder_keeps_a_rare_level_when_the_features_are_dense(monkeypatch):
    data = table(70_000, rare=3)
    fast = predict("x + g", data)
    monkeypatch.setattr(search, "_LADDER_ROWS", len(data))
    assert_agree(fast, predict("x + g", data), 0.75, 0.25)
