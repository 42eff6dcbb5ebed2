"""Levels and groups that are eliminated as blocks, against dense algebra on the same model."""

import tracemalloc
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._engines import elbo
from bqr._engines.elbo import promised_gain
from bqr._engines.evidence import derivatives, hyperparameter_root
from bqr._maths import features
from bqr._maths.gaussian import update
from bqr._stages import pinball_score
from bqr._terms import binding
from bqr._terms.hyperpriors import LOG_SCALE, main_hyperpriors
from bqr._terms.prior import Prior

FORMULAS = [
    "gp(x, by=g) + z",
    "gp(x) + g",
    "x * g",
    "z + (x + z | g)",
    "gp(x) + (gp(x) | g) + (1 | k)",
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(binding, "_FEWEST_BLOCKED_WEIGHTS", 0)


@cache
def table():
    """Levels of unequal size, of which the last has too few inputs for a spline."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(7), [120, 80, 60, 60, 50, 40, 6])
    (x, z), k = rng.uniform(size=(2, len(g))), rng.integers(4, size=len(g))
    y = np.sin(4 * x + g / 3) + np.cos(g) + z + k / 4 + (0.2 + 0.2 * x) * rng.normal(size=len(g))
    return pd.DataFrame({"x": x, "z": z, "g": np.array([*"abcdefg"])[g], "k": k, "y": y})


def model(terms, **options):
    return bqr.Model(f"y ~ {terms}", table(), [0.1, 0.6], **options)


def covariance(gaussian):
    return gaussian.dot(np.eye(len(gaussian.mean)))


def assert_close(found, expected, tolerance=1e-7):
    assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("terms", FORMULAS)
def test_every_step_is_that_of_dense_algebra(monkeypatch, terms, in_chunks):
    """The two layouts order their weights differently, so they are compared at the rows."""
    if in_chunks:
        monkeypatch.setattr(features, "_VALUES_A_CHUNK", 1000)
    fitter, rng = model(terms)._fitter, np.random.default_rng(1)
    assert fitter.design.dense_size < fitter.design.size - 6
    precision, y = rng.exponential(9, len(table())), table()["y"].to_numpy()
    for hyperpriors in (main_hyperpriors(1.0, {}, True), LOG_SCALE):
        found, jolt = [], rng.normal(0, 0.3, 100)
        for own in (fitter.design, replace(fitter.design, blocked=0)):
            x = own.features(fitter.source.rows.frame, len(y), training=True)
            prior, matrix = own.prior(hyperpriors), x.to_dense()
            theta, sites = prior.start + jolt[: len(prior.start)], x.sites(precision, precision * y)
            assert_close(sites.precision.to_dense(), matrix.T * precision @ matrix, 1e-12)
            f = update(prior.root(theta), sites)
            more = x.dot(hyperparameter_root(prior, theta, f))
            found.append(
                [
                    x.dot(f.posterior.mean),
                    matrix @ covariance(f.posterior) @ matrix.T,
                    x.variance(f.posterior),
                    f.log_evidence,
                    f.divergence(),
                    promised_gain(f.posterior, sites, x.sites(y**2, y)),
                    *(derivatives(prior, theta, f)[:2] if prior.free.size else ()),
                    more @ more.T + 1e-9,
                ]
            )
        for fast, plain in zip(*found, strict=True):
            assert_close(fast, plain, 1e-6)


def assert_agree(fast, plain, shift, width):
    assert_allclose((fast["mean"] - plain["mean"]) / plain["sd"], 0, atol=shift)
    assert_allclose(fast["sd"], plain["sd"], rtol=width)


@pytest.mark.parametrize(
    ("terms", "calibrate", "tolerance"),
    [
        *((terms, True, 0.002) for terms in FORMULAS if terms != "x * g"),
        ("gp(x, by=g, amplitude=0.1)", True, 0.002),
        ("gp(x, by=g)", False, 1e-4),
    ],
)
def test_the_fit_is_that_of_dense_algebra(monkeypatch, terms, calibrate, tolerance):
    # A limit on a group's step, a departure's prior and a line's curvature depend on which weights
    # are dense. Without them the two layouts take the same steps.
    monkeypatch.setattr(elbo, "_LEAST_SHARE", -1e9)
    monkeypatch.setattr(Prior, "include", lambda *_: None)
    monkeypatch.setattr(pinball_score, "_PRIOR_ROWS", 1e9)
    new = pd.concat([table()[::5], table()[::50].assign(x=1.3)])
    found = [own.fit().predict(new) for own in layouts(terms, calibrate)]
    # Where a level has weights that are not pooled, the join of the stages acts block by block,
    # which is an approximation. Only the means are then the same algebra.
    is_approximate = calibrate and terms in ("gp(x) + g", "gp(x, by=g, amplitude=0.1)")
    assert_agree(*found, tolerance, 0.1 if is_approximate else tolerance)


@pytest.mark.parametrize("terms", FORMULAS)
def test_the_first_stage_is_that_of_dense_algebra(monkeypatch, terms):
    # Only a block's step is limited, so with the limit the two would stop at different places.
    monkeypatch.setattr(elbo, "_LEAST_SHARE", -1e9)
    found = []
    for own in layouts(terms, True):
        stage = own._fitter.prepared.first
        x, curves = stage.data.sample.features, stage.law.curves
        moments = np.hstack([[x.dot(q.mean), x.variance(q) ** 0.5] for q in curves])
        found.append(dict(zip(["mean", "sd"], moments, strict=True)))
    assert_agree(*found, 0.002, 0.002)


def layouts(terms, calibrate):
    fast, plain = model(terms, calibrate=calibrate), model(terms, calibrate=calibrate)
    plain._fitter = replace(plain._fitter, design=replace(plain._fitter.design, blocked=0))
    return fast, plain


@pytest.mark.parametrize("terms", ["gp(x, by=g) + z", "z + x * g"])
def test_the_first_level_is_still_the_reference(monkeypatch, terms):
    fast = model(terms).fit()
    monkeypatch.setattr(binding, "_FEWEST_BLOCKED_WEIGHTS", 10**6)
    plain = model(terms).fit()
    assert fast._posterior.design.size > plain._posterior.design.size
    ours, theirs = (fit.coefficients().set_index(["term", "tau"]) for fit in (fast, plain))
    assert sorted(ours.index) == sorted(theirs.index)
    assert_agree(ours.loc[theirs.index], theirs, 0.2, 0.1)
    effects = fast.effects(table()[::40]).groupby(["tau", "x"])["mean"].sum()
    assert_allclose(effects, fast.predict(table()[::40]).groupby(["tau", "x"])["mean"].sum())


def test_a_fit_of_blocks_is_saved_whole(tmp_path):
    fit = model("z + (x | g)").fit(random_seed=0)
    fit.save(tmp_path / "fit.nc")
    loaded = bqr.load(tmp_path / "fit.nc")
    assert loaded.predict().equals(fit.predict())
    ours, theirs = (own._record.estimates[0].weights for own in (fit, loaded))
    assert_close(covariance(ours), covariance(theirs), 1e-12)
    draws = ours.draw(np.random.default_rng(0), (2, 10_000)).reshape(20_000, -1)
    assert_close(np.cov(draws.T), covariance(theirs), 0.05)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ("C(a) * C(b)", "999,001 weights"),
        ("gp(x, by=a)", "1,000 levels"),
        ("(x | c) + (x | d)", "weights beside those of its largest grouping"),
    ],
)
def test_a_refusal_comes_before_the_memory_is_taken(terms, words):
    row, rng = np.arange(6000), np.random.default_rng(0)
    data = pd.DataFrame({"a": row % 1000, "b": row // 6, "c": row % 2000, "d": row // 3})
    data = data.assign(x=rng.uniform(size=6000), y=rng.normal(size=6000))
    tracemalloc.start()
    with pytest.raises(ValueError, match=words):
        bqr.Model(f"y ~ {terms}", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_many_smooths_start_small_and_a_wiggly_one_grows(monkeypatch):
    monkeypatch.setattr(binding, "_AMPLE_POINTS", 0)
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(600, 2)), columns=["a", "b"])
    truth = np.sin(30 * data["a"]) + data["b"] ** 2
    fit = bqr.Model("y ~ gp(a) + gp(b)", data.assign(y=rng.normal(truth, 0.2))).fit()
    _, wiggly, smooth = (term.size for term in fit._posterior.design.terms)
    assert smooth == binding._FEWEST_POINTS < wiggly
    assert np.std(fit.predict()["mean"] - truth) < 0.06


def test_gibbs_agrees_with_the_default_fit_of_blocks():
    lines = bqr.Model("y ~ z + (x | g)", table(), 0.5)
    options = {"hyperparameters": "hold", "draws": 500, "chains": 2, "random_seed": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bqr.BqrWarning)
        drawn = lines.fit(method="gibbs", **options).predict()
    assert_agree(lines.fit().predict(), drawn, 0.3, 0.25)
