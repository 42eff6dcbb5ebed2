"""`diagnose`, the warnings that a fit gives by itself, and the calibration table."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import bqr

TAUS = [0.1, 0.5, 0.9]


def wave(n=400, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return pd.DataFrame({"x": x, "y": np.sin(6 * x) + rng.normal(0, 0.3, n)})


def quiet_fit(formula, data, quantiles=TAUS, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("error", bqr.BqrWarning)
        return bqr.Model(formula, data, quantiles, **keywords).fit()


def edited(fit, **changes):
    return bqr.Fit(fit._posterior, replace(fit._record, **changes))


@pytest.mark.parametrize("seed", range(10))
def test_a_sound_fit_has_no_findings(seed):
    findings = quiet_fit("y ~ gp(x)", wave(seed=seed)).diagnose()
    assert findings == []
    assert str(findings).startswith("No problems found.")
    assert "R-hat" not in str(findings)


@pytest.mark.parametrize("calibrate", [True, False])
def test_the_motorcycle_data_fits_without_a_warning(calibrate):
    assert quiet_fit(
        "accel ~ gp(times)", bqr.datasets.load("mcycle"), calibrate=calibrate
    ).converged


def test_an_unconverged_fit_says_so_everywhere():
    with pytest.warns(bqr.ConvergenceWarning, match="max_iterations") as caught:
        fit = bqr.Model("y ~ gp(x)", wave(), TAUS).fit("vb", max_iterations=1)
    assert caught[0].filename == __file__
    assert not fit.converged
    assert not fit.summary()["converged"].any()
    for text in (repr(fit), repr(fit.summary()), fit.diagnose()[0]):
        assert "did not converge" in text


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"r_hat": 1.05}, "R-hat"),
        ({"r_hat": np.nan}, "R-hat"),
        ({"ess_bulk": 80.0}, "ESS"),
        ({"diverging": np.arange(1000).reshape(2, 500) < 20}, "2.0% of the draws were divergences"),
    ],
)
def test_each_fault_of_the_chains_is_named_with_its_level(change, word):
    fit = quiet_fit("y ~ gp(x)", wave())
    sound = {"r_hat": 1.002, "ess_bulk": 900.0, "diverging": np.zeros((2, 500), dtype=bool)}
    estimates = [replace(estimate, stats=sound) for estimate in fit._record.estimates]
    assert edited(fit, method="nuts", estimates=estimates).converged
    estimates[2] = replace(estimates[2], stats=sound | change)
    (finding,) = edited(fit, method="nuts", estimates=estimates).diagnose()
    assert word in finding
    assert "τ = 0.9" in finding


def test_a_short_real_chain_warns():
    with pytest.warns(bqr.ConvergenceWarning, match="ESS"):
        fit = bqr.Model("y ~ x", wave(50), calibrate=False).fit(
            "gibbs", draws=10, tune=10, chains=2
        )
    assert fit.summary()["ess_bulk"].item() < 400


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"pilot_converged": False}, "did not converge"),
        ({"short_bases": ["gp(x)"]}, "'gp(x)' is too coarse"),
        ({"method": "vb"}, "Mean-field"),
        ({"method": "advi", "options": {"latent": True}}, "Mean-field"),
    ],
)
def test_what_the_record_holds_is_reported(changes, word):
    (finding,) = edited(quiet_fit("y ~ gp(x)", wave()), **changes).diagnose()
    assert word in finding


@pytest.mark.parametrize(
    "tie",
    [
        lambda y: np.maximum(y, np.quantile(y, 0.6)),
        lambda y: np.round(2 * y),
        lambda y: np.round(9 * y),
    ],
)
def test_ties_are_not_taken_for_a_miss(tie):
    data = wave(1000)
    fit = quiet_fit("y ~ gp(x)", data.assign(y=tie(data["y"])), TAUS)
    assert not any("misses" in finding for finding in fit.diagnose())


def test_repeated_rows_of_small_weight_are_not_ties():
    repeated = pd.concat([wave(30)] * 10)
    assert quiet_fit("y ~ gp(x)", repeated, 0.5, weights=np.full(300, 0.1)).diagnose() == []


@pytest.mark.parametrize(("rows", "value"), [(15, 1e3), (400, 1e6), (400, -300)])
def test_a_gross_outlier_warns_in_the_papers_model_alone(rows, value):
    data = wave(rows)
    data.loc[7, "y"] = value
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # Either model names a value so far out that it may be a code.
        warnings.filterwarnings("ignore", "Column 'y' holds 1000000")
        bqr.Model("y ~ gp(x)", data, TAUS).fit()
    with pytest.warns(bqr.BqrWarning, match="outlier inflates σ.*index 7"):
        fit = bqr.Model("y ~ gp(x)", data, TAUS, calibrate=False).fit()
    assert edited(fit, problems=None).diagnose() == fit.diagnose()


def test_ordinary_noise_is_no_outlier_when_the_curve_threads_the_other_rows():
    data = wave(100).eval("y = x")
    data.loc[:4, "y"] += [0.2, -0.2, 0.1, -0.1, 0.15]
    quiet_fit("y ~ x", data, calibrate=False)


@pytest.mark.parametrize(("count", "words"), [(0, "None of"), (1, "At most 0.001% of")])
def test_sound_chains_say_how_many_draws_diverged(count, words):
    fit = quiet_fit("y ~ x", wave(), 0.5)
    sound = {"r_hat": 1.002, "ess_bulk": 900.0, "diverging": np.arange(100_000) < count}
    estimates = [replace(fit._record.estimates[0], stats=sound)]
    assert words in edited(fit, method="nuts", estimates=estimates).diagnose().checked[0]


def test_thin_tails_count_the_weights():
    (finding,) = quiet_fit("y ~ gp(x)", wave(), [0.5, 0.99]).diagnose()
    assert "τ = 0.99:" in finding
    assert "1,000 rows" in finding
    with pytest.warns(bqr.BqrWarning, match="each row was seen"):
        model = bqr.Model("y ~ gp(x)", wave(), [0.5, 0.99], weights=np.full(400, 2.5))
    heavier = model.fit().diagnose()
    assert not any("Too few" in finding for finding in heavier)


def test_a_line_through_a_wave_misses_along_that_input_alone():
    data = wave().assign(z=np.random.default_rng(9).normal(size=400))
    (finding,) = quiet_fit("y ~ z + x", data).diagnose()
    assert "misses the data" in finding
    assert "where x is between" in finding


def test_noiseless_data_is_not_missed():
    data = wave(200)
    assert quiet_fit("y ~ gp(x)", data.assign(y=np.sin(6 * data["x"]))).diagnose() == []


def test_a_shifted_curve_misses_overall():
    fit = quiet_fit("y ~ gp(x)", wave())
    shifted = bqr.Fit(replace(fit._posterior, centre=fit._posterior.centre + 0.2), fit._record)
    assert "overall" in shifted.diagnose()[0]


def test_the_calibration_table_matches_a_count_by_hand():
    fit, new = quiet_fit("y ~ gp(x)", wave()), wave(600, seed=1).assign(site=["a", "b", "c"] * 200)
    new.loc[:2, "y"] = np.nan
    curves = fit.predict(new.dropna())
    below = curves["mean"].to_numpy() > np.tile(new["y"].dropna(), 3)
    for x, bins in [
        ("site", new["site"].dropna()[3:]),
        ("x", pd.qcut(new["x"][3:], 3, labels=False)),
    ]:
        table = fit.calibration(new, x=x, bins=3, ci_prob=0.9)
        by_hand = pd.Series(below).groupby([curves["tau"].to_numpy(), np.tile(bins, 3)]).mean()
        np.testing.assert_allclose(table["below"], by_hand)
        assert not table["tied"].any()
        assert table["rows"].dtype.kind == "i"
        limits = np.transpose(stats.binom.interval(0.9, 199, table["tau"])) / 199
        np.testing.assert_allclose(table[["lower_limit", "upper_limit"]], limits)


@pytest.mark.parametrize(
    ("formula", "product", "remedy"),
    [
        ("y ~ gp(x) + gp(z) + g", "(x - 0.5) * (z - 0.5) * 4", "Add x:z or gp(x, z)"),
        ("y ~ gp(x) + gp(z) + g", "(x - 0.5) * (g == 'a') * 1.5", "Add x:g or gp(x, by=g)"),
        ("y ~ gp(x) + gp(z) + g + x:z", "(x - 0.5) * (z - 0.5) * 4", None),
    ],
)
def test_a_missing_interaction_is_named(formula, product, remedy):
    rng = np.random.default_rng(8)
    data = wave(600).assign(z=rng.uniform(size=600), g=rng.choice(["a", "b"], 600))
    findings = quiet_fit(formula, data.eval(f"y = y + {product}", engine="python")).diagnose()
    assert [remedy in finding for finding in findings] == ([True] if remedy else [])


def test_a_basis_that_is_too_small_is_named():
    data = wave(1000)
    data["y"] += np.sin(60 * data["x"])
    with pytest.warns(bqr.BqrWarning, match="raise basis="):
        fit = bqr.Model("y ~ gp(x, basis=6)", data, TAUS).fit()
    assert any("raise basis=" in finding.lower() for finding in fit.diagnose())


def dependent(kind, seed, n=2000):
    """Rows whose y is standard normal whatever x is, and the argument that declares the rest."""
    rng, x = np.random.default_rng(seed), np.arange(n) / n
    e = rng.normal(size=n)
    if kind == "cluster":
        d = np.arange(n) // 25
        y = 0.7 * rng.normal(size=n // 25)[d] + 0.51**0.5 * e
    elif kind == "serial":
        d, y = x, signal.lfilter([0.19**0.5], [1, -0.9], e)
    else:
        d, y = rng.lognormal(0, 1.2, n), e
    return pd.DataFrame({"x": x, "d": d, "y": y})


@pytest.mark.parametrize("kind", ["cluster", "serial", "sampling_weights"])
def test_the_limits_allow_for_how_the_rows_were_sampled(kind):
    exact = pd.DataFrame(
        {
            "x": np.linspace(0, 1, 2000),
            "y": stats.norm.ppf(np.arange(2000) * 0.618034 % 1 * 0.9995 + 2.5e-4),
        }
    )
    right = quiet_fit("y ~ x", exact, 0.5)
    fit = edited(right, sampling={kind: "d"})
    table = pd.concat([fit.calibration(dependent(kind, seed), bins=4) for seed in range(60)])
    held = table["below"].between(table["lower_limit"], table["upper_limit"])
    assert 0.91 < held.mean() < 0.99
    assert (table["upper_limit"] - table["lower_limit"]).min() > 1.3 * 2 * 1.96 * (
        0.25 / 500
    ) ** 0.5
    assert f"{kind}='d'" in repr(fit)
    with pytest.warns(bqr.BqrWarning, match="no column 'd'"):
        fit.calibration(exact)


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
@pytest.mark.parametrize("kind", ["cluster", "serial"])
def test_dependence_is_taken_for_a_miss_only_if_it_is_not_declared(kind):
    data = dependent(kind, 0)
    declared, plain = (bqr.Model("y ~ x", data, TAUS, **given).fit() for given in ({kind: "d"}, {}))
    assert not any("misses" in finding for finding in declared.diagnose())
    assert any("misses" in finding for finding in plain.diagnose())


def test_the_report_says_where_a_curve_adapts():
    data = wave(600)
    data["y"] += 3 * np.exp(-0.5 * ((data["x"] - 0.3) / 0.01) ** 2)
    note = quiet_fit("y ~ gp(x)", data).diagnose().checked[-1]
    low, high = map(
        float, re.search(r"most flexible for x from (\S+) to ([\d.]*\d)", note).groups()
    )
    assert 0.15 < low < 0.3 < high < 0.45
