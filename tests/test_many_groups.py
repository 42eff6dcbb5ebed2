"""The fit of very many groups, and questions that name a few of them."""

import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._maths import cubature, gaussian
from bqr._posterior import weights
from bqr._terms import design

GROUPS, TAUS = 1200, [0.04, 0.6]


@cache
def table():
    """Groups of uneven size that differ far more than their rows do, with a covariate w each."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(GROUPS), np.r_[300, rng.integers(4, 14, GROUPS - 1)])
    x, w = rng.uniform(size=len(g)), rng.uniform(size=GROUPS)[g]
    middle = np.sin(4 * x) + w + 4 * rng.normal(size=GROUPS)[g]
    y = middle + (0.3 + 0.2 * x) * rng.normal(size=len(g))
    seen = y < (limit := middle + rng.normal(0.6, 0.3, len(g)))
    return pd.DataFrame({"x": x, "w": w, "g": g, "y": y, "t": np.minimum(y, limit), "seen": seen})


@cache
def fitted(formula, compressed=True):
    """A compressed fit keeps only the shared normals that move the groups appreciably."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian, "_FEW_VALUES", 1 if compressed else np.inf)
        fit = bqr.Model(formula, table(), TAUS).fit(random_seed=0)
    assert fit.converged
    return fit


SMOOTH = "y ~ gp(x, basis=8) + gp(w, basis=4) + (1 | g)"


def assert_agree(fast, plain, shift, width):
    assert_allclose((fast["mean"] - plain["mean"]) / plain["sd"], 0, atol=shift)
    assert_allclose(fast["sd"], plain["sd"], rtol=width)


@pytest.mark.parametrize("formula", [SMOOTH, "y ~ x + w + (1 | g)"])
def test_compressing_the_covariance_leaves_the_fit(formula):
    fast, plain = fitted(formula, True), fitted(formula, False)
    assert fast._posterior.weights.inherited[0].cross.size < (
        plain._posterior.weights.inherited[0].cross.size
    )
    rows = table()[::7]
    assert_agree(fast.predict(rows), plain.predict(rows), 0.05, 0.03)
    assert_agree(fast.predict(rows.assign(g=-1)), plain.predict(rows.assign(g=-1)), 0.02, 0.02)
    assert_agree(fast.effects(rows[::20]), plain.effects(rows[::20]), 0.05, 0.1)


def test_the_sum_of_many_groups_is_as_precise_as_without_compression():
    rows = table().groupby("g").head(1)[1::4]
    sds = [
        fitted(SMOOTH, compressed).predict_draws(rows, draws=300).mean("obs").std("draw")
        for compressed in (True, False)
    ]
    assert_allclose(*sds, rtol=0.2)


def test_lazy_draws_have_the_moments_of_predict_and_serve_a_row_as_in_a_batch():
    fit, rows = fitted(SMOOTH, True), table()[::2000]
    assert fit._posterior.weights.drawn_at_once < GROUPS
    draws, bands = fit.predict_draws(rows, draws=6000)[0], fit.predict(rows)
    found = pd.DataFrame(
        {"mean": draws.mean("draw").values.ravel(), "sd": draws.std("draw").values.ravel()}
    )
    assert_agree(found, bands.reset_index(), 0.06, 0.04)
    assert_allclose(fit.predict_draws(rows[3:4], draws=6000)[0, ..., 0], draws[..., 3], atol=1e-9)


def test_lazy_draws_are_joint_across_levels_as_eager_ones_are(monkeypatch):
    fit, rows = fitted(SMOOTH, False), table()[500::3000]
    lazy = fit.predict_draws(rows, draws=2000).diff("tau").std("draw")
    monkeypatch.setattr(weights, "_MOST_DRAWN_AT_ONCE", GROUPS)
    assert_allclose(lazy, fit.predict_draws(rows, draws=2000).diff("tau").std("draw"), rtol=0.08)


def test_a_question_takes_memory_for_the_groups_that_it_names():
    fit, rows = fitted(SMOOTH, True), table()[500::3000]
    every_draw = 8 * 1000 * len(TAUS) * GROUPS
    for question in (fit.predict_draws, fit.centile, lambda _: fit.coefficient_draws()):
        question(rows)
        tracemalloc.start()
        question(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < every_draw


def test_it_is_saved_whole(tmp_path):
    fit, rows = fitted(SMOOTH, True), table()[::400]
    fit.save(tmp_path / "fit.nc")
    loaded = bqr.load(tmp_path / "fit.nc")
    assert loaded.predict(rows).equals(fit.predict(rows))
    assert loaded.predict_draws(rows).equals(fit.predict_draws(rows))
    assert loaded.centile(rows).equals(fit.centile(rows))


def test_too_many_groups_are_refused_before_the_fit(monkeypatch):
    monkeypatch.setattr(design, "MOST_BLOCK_ENTRIES", 3 * GROUPS - 1)
    with pytest.raises(ValueError, match=r"1,200 groups.* 2 other weights"):
        bqr.Model("y ~ x + (1 | g)", table())


def test_the_noise_law_does_not_fit_the_sigma_points():
    """A ripple in the law gains on each row as (u·φ(u))², and loses as 1.

    φ is the rule's characteristic function in the median, which a normal's would make negligible.
    u is the ripple's frequency times the median's sd, and reaches about 7 for groups of two rows.
    """
    u = np.linspace(0, 7, 100)
    assert np.abs(u * np.cos(np.outer(u, cubature.GRID[0])).mean(axis=1)).max() < 1
