"""What fitted curves and their bands must do, on data whose truth is known."""

import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bqr
from bqr._engines.elbo import Stopping
from bqr._stages.candidate import CandidateFitter
from bqr._terms.kernels import KERNELS

TAUS = np.array([0.1, 0.5, 0.9])
every_kernel = pytest.mark.parametrize("kernel", KERNELS)
both_models = pytest.mark.parametrize("calibrate", [False, True])


def fitted(formula, data, taus=TAUS, calibrate=True, method="collapsed_vb", seed=0, **options):
    model = bqr.Model(formula, data, taus, calibrate=calibrate, **options)
    return model.fit(method, random_seed=seed, progressbar=False)


def by_tau(table, name):
    return table[name].to_numpy().reshape(table["tau"].nunique(), -1)


def wave(rows, seed=0, cycles=1.5):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=rows)
    y = np.sin(2 * np.pi * cycles * x) + (0.15 + 0.3 * x) * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": y})


def wave_quantiles(x, cycles=1.5):
    return np.sin(2 * np.pi * cycles * x) + np.outer(stats.norm.ppf(TAUS), 0.15 + 0.3 * x)


@cache
def motorcycle(kernel, calibrate, method="collapsed_vb"):
    formula = f"accel ~ gp(times, kernel='{kernel}')"
    return fitted(formula, bqr.datasets.load("mcycle"), TAUS, calibrate, method)


@every_kernel
@pytest.mark.parametrize(
    ("calibrate", "method"), [(True, "collapsed_vb"), (False, "collapsed_vb"), (False, "vb")]
)
def test_the_motorcycle_data_fit_untuned(kernel, calibrate, method):
    fit, y = motorcycle(kernel, calibrate, method), bqr.datasets.load("mcycle")["accel"].to_numpy()
    assert fit.converged
    curves = by_tau(fit.predict(), "mean")
    # The paper's posterior puts a share τ under its draws. Its mean can clear many more rows.
    placed = curves[None] if calibrate else fit.predict_draws(draws=200).to_numpy()[0]
    assert_allclose((y < placed).mean(axis=(0, 2)), TAUS, atol=0.07)
    flat = bqr.pinball_loss(y, np.tile(np.quantile(y, TAUS), (len(y), 1)), TAUS)
    assert (bqr.pinball_loss(y, curves.T, TAUS) < 0.55 * flat).all()
    low, median, high = by_tau(fit.predict({"times": [8, 21, 31]}), "mean")
    assert_allclose(median, [-2, -120, 35], atol=15)
    assert (high - low)[0] < 0.4 * (high - low)[2]


@both_models
@pytest.mark.parametrize(
    ("cycles", "rows", "kernel"),
    [
        (10, 200, "matern52"),
        (10, 400, "matern12"),
        (17, 400, "rbf"),
        (25, 600, "matern32"),
        (40, 1000, "matern52"),
    ],
)
def test_fine_detail_is_not_taken_for_noise(cycles, rows, kernel, calibrate):
    fit = fitted(f"y ~ gp(x, kernel='{kernel}')", wave(rows, cycles, cycles), 0.5, calibrate)
    x = np.linspace(0.02, 0.98, 500)
    error = fit.predict({"x": x})["mean"] - wave_quantiles(x, cycles)[1]
    # A flat curve would miss by 0.71.
    assert np.sqrt(np.mean(error**2)) < 0.2
    assert fit._posterior.design.terms[1].size > 3 * cycles


@every_kernel
@both_models
def test_bands_widen_and_level_off_past_the_data(kernel, calibrate):
    fit, data = motorcycle(kernel, calibrate), bqr.datasets.load("mcycle")
    times, span, spread = data["times"], np.ptp(data["times"]), np.ptp(data["accel"])
    inside = fit.predict({"times": np.linspace(times.min(), times.max(), 100)})
    assert not inside["extrapolated"].any()
    distances = span * np.array([1e-6, 0.01, 0.03, 0.1, 0.3, 1, 2, 3, 10, 1e3, 1e9])
    for edge, new in [(0, times.min() - distances), (-1, times.max() + distances)]:
        found = fit.predict({"times": new})
        mean, sd = by_tau(found, "mean"), by_tau(found, "sd")
        assert found["extrapolated"].all()
        assert_allclose(mean[:, 0], by_tau(inside, "mean")[:, edge], atol=1e-3 * spread)
        assert_allclose(sd[:, 0], by_tau(inside, "sd")[:, edge], rtol=0.02)
        assert (sd > 0.8 * np.maximum.accumulate(sd, axis=1)).all()
        assert (sd[:, 5:] > 3 * np.median(inside["sd"])).all()
        assert np.abs(mean).max() < 1.5 * spread
        assert sd.max() < 2 * spread
        assert_allclose(mean[:, -1], mean[:, -2], atol=1e-6 * spread)


@every_kernel
@both_models
def test_a_wide_gap_is_flagged_and_uncertain(kernel, calibrate):
    data = wave(300, cycles=3)
    data["x"] += 2 * (data["x"] > 0.5)
    fit = fitted(f"y ~ gp(x, kernel='{kernel}')", data, TAUS, calibrate)
    seen, gap = fit.predict(), fit.predict({"x": np.linspace(1.2, 1.8, 7)})
    assert gap["extrapolated"].all()
    assert not seen["extrapolated"].any()
    assert gap["sd"].min() > 3 * seen["sd"].median()
    across = fit.predict({"x": np.linspace(0.5, 2.5, 100)})
    assert across["mean"].abs().max() < np.ptp(data["y"])
    assert across["sd"].max() < np.ptp(data["y"])


@every_kernel
@both_models
def test_an_empty_corner_of_two_inputs_is_uncertain(kernel, calibrate, monkeypatch):
    # The rows fix the amplitude only loosely, and far from them the sd is that amplitude.
    monkeypatch.setattr(CandidateFitter, "_stopping_for", lambda *_: Stopping(0.01, 200))
    rng = np.random.default_rng(0)
    a = rng.uniform(size=150)
    b = a + 0.08 * rng.normal(size=150)
    data = {"a": a, "b": b, "y": np.sin(9 * a) + np.cos(11 * b) + 0.15 * rng.normal(size=150)}
    fit = fitted(f"y ~ gp(a, b, kernel='{kernel}')", data, 0.5, calibrate)
    away = fit.predict({"a": [0.05, 0.95, 3, -1e6], "b": [0.95, 0.05, 3, 0.5]})
    assert away["extrapolated"].all()
    assert away["sd"].min() > 3 * fit.predict()["sd"].median()
    assert away[["mean", "sd"]].abs().max(axis=None) < np.ptp(data["y"])


@both_models
def test_nothing_crosses_even_outside_the_data(calibrate):
    taus, new = [0.05, 0.45, 0.5, 0.52, 0.95], {"x": np.linspace(-2, 3, 101)}
    raw = fitted("y ~ gp(x)", wave(40), taus, calibrate, noncrossing=False)
    assert (raw.predict_draws(new).diff("tau") < 0).any()
    fit = fitted("y ~ gp(x)", wave(40), taus, calibrate)
    assert (fit.predict_draws(new).diff("tau") >= 0).all()
    for simultaneous in (False, True):
        found = fit.predict(new, simultaneous=simultaneous)
        bands = np.array([by_tau(found, name) for name in ("lower", "mean", "upper")])
        assert (np.diff(bands, axis=0) > 0).all()
        assert (np.diff(bands, axis=1) >= 0).all()


@both_models
@pytest.mark.parametrize("terms", ["gp(x)", "gp(x) + (1 | g)"])
def test_draws_agree_with_predict(terms, calibrate):
    data = wave(300).assign(g=np.arange(300) % 60)
    fit = fitted(f"y ~ {terms}", data, TAUS, calibrate, noncrossing=False)
    new = {"x": np.linspace(-0.5, 1.5, 21), "g": np.arange(50, 71)}
    found, draws = fit.predict(new), fit.predict_draws(new, draws=8000).to_numpy()[0]
    scores = (draws - by_tau(found, "mean")) / by_tau(found, "sd")
    assert_allclose(scores.mean(axis=0), 0, atol=0.05)
    assert_allclose(scores.std(axis=0), 1, atol=0.04)
    whole = fit.predict(new, simultaneous=True)
    held = (by_tau(whole, "lower") < draws) & (draws < by_tau(whole, "upper"))
    assert_allclose(held.all(axis=2).mean(axis=0), 0.95, atol=0.015)


@both_models
def test_draws_are_joint_across_tau(calibrate):
    taus = np.array([0.2, 0.45, 0.5, 0.8])
    fit = fitted("y ~ gp(x)", wave(1000), taus, calibrate, noncrossing=False)
    draws = fit.predict_draws({"x": np.linspace(0.1, 0.9, 9)}, draws=4000).to_numpy()[0]
    found = np.mean([np.corrcoef(at_x) for at_x in draws.T], axis=0)
    odds = taus / (1 - taus)
    separate = np.sqrt(np.minimum.outer(odds, odds) / np.maximum.outer(odds, odds))
    if calibrate:
        # Curves that share a first stage are more alike than separate estimates are.
        assert (found > separate - 0.05).all()
        assert found[0, 3] < found[1, 2] < 1
    else:
        assert_allclose(found, separate, atol=0.08)


@both_models
@pytest.mark.parametrize("method", ["vb", "collapsed_vb"])
def test_a_seed_repeats_everything(method, calibrate):
    new = {"x": np.linspace(-0.5, 1.5, 9)}
    first, again, other = (
        fitted("y ~ gp(x)", wave(80), TAUS, calibrate, method, seed) for seed in (1, 1, 2)
    )
    assert first.predict(new, simultaneous=True).equals(again.predict(new, simultaneous=True))
    assert first.predict_draws(new).equals(again.predict_draws(new))
    assert first.predict(new).equals(other.predict(new))
    assert not first.predict_draws(new).equals(other.predict_draws(new))


def test_calibrated_bands_cover_where_the_papers_do_not():
    x = np.linspace(0.02, 0.98, 25)
    truth = wave_quantiles(x)

    def coverage(calibrate, samples):
        fits = (fitted("y ~ gp(x)", wave(300, seed), TAUS, calibrate) for seed in range(samples))
        bands = [fit.predict({"x": x}) for fit in fits]
        held = [(by_tau(b, "lower") < truth) & (truth < by_tau(b, "upper")) for b in bands]
        errors = [(by_tau(b, "mean") - truth) / by_tau(b, "sd") for b in bands]
        return np.mean(held, axis=(0, 2)), np.sqrt(np.mean(np.square(errors), axis=(0, 2)))

    held, errors = coverage(True, 40)
    assert held.min() > 0.92
    # Coverage hardly tells wide bands from right ones. The errors' size, in sds, does.
    assert_allclose(errors, 0.93, atol=0.13)
    assert coverage(False, 15)[0].min() < 0.85


def test_each_rows_sigma_is_the_one_that_calibrates():
    # Stage 1 gives most of a band, so coverage alone hardly shows a σ that is too small.
    data = wave(3000)
    model = bqr.Model("y ~ gp(x)", data, TAUS)
    for tau, problem in zip(TAUS, model._fitter.prepared.problems.whole, strict=True):
        density = stats.norm.pdf(stats.norm.ppf(tau)) / (0.15 + 0.3 * data["x"])
        sigmas = model._fitter.response.scale * problem.sigma.value * problem.rows.row_scale
        assert_allclose(sigmas, tau * (1 - tau) / density, rtol=0.25)


def test_the_papers_vb_and_its_prediction_load_no_sampler():
    script = """
import sys, bqr
model = bqr.Model("accel ~ gp(times)", bqr.datasets.load("mcycle"), [0.1, 0.9], calibrate=False)
for method in ("vb", "collapsed_vb"):
    fit = model.fit(method)
    fit.predict({"times": [20, 70]}, simultaneous=True), fit.summary(), fit.predict_draws()
sys.exit(" ".join({"pymc", "pytensor", "arviz"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert result.returncode == 0, result.stderr
