"""Levels and groups that are eliminated as blocks, against dense algebra on the same model."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._engines.evidence import hyperparameter_root, slope
from bqr._engines.stopping import promised_gain
from bqr._maths import features
from bqr._maths.gaussian import update
from bqr._models.hyperpriors import LOG_SCALE, main_hyperpriors
from bqr._terms import design

FORMULAS = [
    "gp(x, by=g) + z",
    "gp(x) + g",
    "x * g",
    "z + (x + z | g)",
    "gp(x) + (gp(x) | g) + (1 | k)",
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(design, "_FEWEST_BLOCK_WEIGHTS", 0)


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
    root = gaussian.to_dense().root
    return root @ root.T


def assert_close(found, expected, tolerance=1e-7):
    assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("most_pairs", [features._MOST_PAIRS, 1000])
@pytest.mark.parametrize("terms", FORMULAS)
def test_every_step_is_that_of_dense_algebra(monkeypatch, terms, most_pairs):
    monkeypatch.setattr(features, "_MOST_PAIRS", most_pairs)
    fitter, rng = model(terms)._fitter, np.random.default_rng(1)
    assert fitter.design.dense_size < fitter.design.size - 6
    precision, y = rng.exponential(9, len(table())), table()["y"].to_numpy()
    for hyperpriors in (main_hyperpriors(1.0, {}, True), LOG_SCALE):
        found, jolt = [], rng.normal(0, 0.3, 100)
        for own in (fitter.design, fitter.design.to_dense()):
            x, prior = (
                own.features(fitter.rows.frame, len(y), training=True),
                own.prior(hyperpriors),
            )
            theta, sites = prior.start + jolt[: len(prior.start)], x.sites(precision, precision * y)
            f = update(prior.root(theta), sites)
            more = hyperparameter_root(prior, theta, f)
            found.append(
                [
                    sites.gram.dot(np.eye(own.size)),
                    f.posterior.mean,
                    covariance(f.posterior),
                    x.variance(f.posterior),
                    f.log_evidence,
                    f.divergence(),
                    f.prior.solve(np.arange(own.size, dtype=float)),
                    promised_gain(f.posterior, sites, x.sites(y**2, y)),
                    *(slope(prior, theta, f)[:2] if prior.free.size else ()),
                    more @ more.T + 1e-9,
                ]
            )
        for fast, plain in zip(*found, strict=True):
            assert_close(fast, plain, 1e-6)


@pytest.mark.parametrize("terms", [FORMULAS[0], FORMULAS[-1]])
def test_samplers_get_the_same_first_stage_with_dense_weights(terms):
    fast = model(terms)._fitter.prepared.first
    plain = fast.to_dense()
    (weights, theta, variance), summit = plain.summit.point, plain.summit
    gram = plain.model.information(weights, plain.data.expanded, variance=variance)
    assert_close(summit.sites.gram.columns, gram.columns)
    again = update(summit.prior.root(theta), summit.sites)
    assert_close(summit.update.posterior.mean, again.posterior.mean, 1e-6)
    assert_close(covariance(summit.update.posterior), covariance(again.posterior), 1e-6)
    assert_close(slope(summit.prior, theta, summit.update)[1], slope(summit.prior, theta, again)[1])
    values = [
        own.model.log_likelihood(own.summit.point.weights, own.data, variance)
        for own in (fast, plain)
    ]
    assert values[0][0] == pytest.approx(values[1][0], abs=1e-8)
    assert_close(np.sort(values[0][1]), np.sort(values[1][1]))


def assert_agree(fast, plain, shift, width):
    assert_allclose((fast["mean"] - plain["mean"]) / plain["sd"], 0, atol=shift)
    assert_allclose(fast["sd"], plain["sd"], rtol=width)


@pytest.mark.parametrize(
    ("terms", "calibrate", "tolerance"),
    [
        # The departure's prior differs if all terms are linear, but it counts for one row.
        *((terms, True, 0.01 if terms == "x * g" else 0.002) for terms in FORMULAS),
        ("gp(x, by=g, amplitude=0.1)", True, 0.002),
        ("gp(x, by=g)", False, 1e-4),
    ],
)
def test_the_fit_is_that_of_dense_algebra(terms, calibrate, tolerance):
    fast, plain = model(terms, calibrate=calibrate), model(terms, calibrate=calibrate)
    plain._fitter = replace(plain._fitter, design=plain._fitter.design.to_dense())
    new = pd.concat([table()[::5], table()[::50].assign(x=1.3)])
    assert_agree(fast.fit().predict(new), plain.fit().predict(new), tolerance, tolerance)


@pytest.mark.parametrize("terms", ["gp(x, by=g) + z", "z + x * g"])
def test_the_first_level_is_still_the_reference(monkeypatch, terms):
    fast = model(terms).fit()
    monkeypatch.setattr(design, "_FEWEST_BLOCK_WEIGHTS", 10**6)
    plain = model(terms).fit()
    assert fast._posterior.design.size > plain._posterior.design.size
    ours, theirs = (fit.coefficients().set_index(["term", "tau"]) for fit in (fast, plain))
    assert sorted(ours.index) == sorted(theirs.index)
    assert_agree(ours.loc[theirs.index], theirs, 0.2, 0.1)
    effects = fast.effects(table()[::40]).groupby(["tau", "x"])["mean"].sum()
    assert_allclose(effects, fast.predict(table()[::40]).groupby(["tau", "x"])["mean"].sum())
