"""Forecasts: every level, the posterior predictive, paths, and conditioning on given rows."""

import gzip
import io
import pickle
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import signal, stats

import bqr
from bqr._cli import main
from bqr._data.domain import Domain
from bqr._data.link import Link
from bqr._posterior.stepped import stepped_moments

TAUS, ENDS, MEMORY = [0.1, 0.5, 0.9], ["lower", "upper"], 0.8
KINDS = Path(__file__).parent / "fixtures" / "version2" / "kinds"


def autoregression(seed, n, memory=MEMORY):
    steps = np.random.default_rng(seed).normal(size=n + 100)
    return signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], steps)[100:]


def assert_paths_agree_with_intervals(fit, new, **given):
    """The chances of lying below an end, and of not lying above it, bracket its level."""
    ends, paths = fit.prediction_interval(new, **given), fit.simulate(new, 10_000, **given)
    for end, level in zip(ENDS, (0.1, 0.9), strict=True):
        assert ((paths < ends[end].to_numpy()).mean("draw") < level + 0.02).all()
        assert ((paths <= ends[end].to_numpy()).mean("draw") > level - 0.02).all()


@pytest.fixture(scope="module")
def days():
    return pd.DataFrame({"t": np.arange(1600), "y": 5 + autoregression(0, 1600)})


@pytest.fixture(scope="module")
def series(days):
    return bqr.Model("y ~ 1", days[:1500], TAUS, serial="t").fit(random_seed=0)


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(1)
    g, t = np.repeat(np.arange(170), 5), np.tile(np.arange(5.0), 170)
    height, slope = rng.normal(size=(2, 170))[:, g] * [[2], [0.6]]
    return pd.DataFrame({"g": g, "t": t, "y": t + height + slope * t + rng.normal(size=len(g))})


@pytest.fixture(scope="module")
def subjects(visits):
    return bqr.Model("y ~ t + (t | g)", visits.query("g < 150"), TAUS).fit(random_seed=0)


@pytest.fixture(scope="module")
def fan():
    rng = np.random.default_rng(2)
    x = rng.uniform(size=6000)
    return bqr.Model("y ~ x", {"x": x, "y": x + (0.1 + 2 * x) * rng.normal(size=6000)}, TAUS)


def test_levels_that_were_not_fitted_are_right_in_a_fan(fan):
    table = fan.fit(random_seed=0).predict({"x": [0.02, 0.5, 1]}, quantiles=[0.01, 0.25, 0.99])
    true = table["x"] + (0.1 + 2 * table["x"]) * stats.norm.ppf(table["tau"])
    assert (np.abs(table["mean"] - true) < 3 * table["sd"]).all()
    # A sample quantile at 0.01 has the sd 0.1 for the widest noise, and a line's end has more.
    assert (table["sd"] < 0.2).all()


def test_no_answer_depends_on_earlier_questions_on_saving_or_on_pickling(fan, tmp_path):
    new, (first, second, third) = {"x": [0.1, 0.7]}, (fan.fit(random_seed=0) for _ in range(3))
    before, expected = first.predict(new), first.predict(new, quantiles=0.97)
    pd.testing.assert_frame_equal(first.predict(new), before)
    second.save(tmp_path / "fit.nc", include_data=False)
    for other in (bqr.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(third))):
        pd.testing.assert_frame_equal(
            other.prediction_interval(new), first.prediction_interval(new)
        )
        pd.testing.assert_frame_equal(other.predict(new, quantiles=0.97), expected)


def test_rows_past_the_data_are_predicted_alike_in_a_long_table_and_a_short_one(visits):
    table = visits[:300].assign(x=np.random.default_rng(0).uniform(size=300))
    fit = bqr.Model("y ~ gp(x) + (1 | g)", table, [0.5]).fit(random_seed=0)
    new = pd.DataFrame({"x": np.linspace(-0.3, 1.3, 20_000), "g": np.arange(20_000) % 70})
    pd.testing.assert_frame_equal(fit.predict(new)[::999], fit.predict(new[::999]))


@pytest.mark.parametrize("step", [1.0, 5.0])
def test_a_counts_quantile_has_the_moments_of_its_rounded_draws(step):
    domain = Domain((0.0, 300.0), discrete=True, link=Link(0.0), step=step)
    centre, sd = np.meshgrid(np.linspace(-1, 6, 40), [0.0, 0.02, 0.1, 0.5])
    scores = stats.norm.ppf((np.arange(64) + 0.5) / 64)[:, None, None]
    draws = np.minimum(np.exp(centre + scores * sd) // step * step, 300)
    expected = draws.mean(axis=0), draws.std(axis=0)
    np.testing.assert_allclose(stepped_moments(domain, centre, sd), expected, atol=1e-9)


def test_an_interval_allows_for_the_curves_error_as_least_squares_does():
    rng = np.random.default_rng(3)
    x = rng.uniform(size=300)
    table, new = (
        pd.DataFrame({"x": x, "y": np.sin(4 * x) + rng.normal(size=300)}),
        {"x": [0.5, 6.0]},
    )
    fit = bqr.Model("y ~ gp(x)", table, TAUS).fit(random_seed=0)
    curves, ends = fit.predict(new), fit.prediction_interval(new)
    noise = np.ptp(curves["mean"].to_numpy().reshape(3, 2), axis=0) / (2 * 1.2816)
    expected = 2 * 1.2816 * np.hypot(noise, curves["sd"][2:4])
    np.testing.assert_allclose(ends["upper"] - ends["lower"], expected, rtol=0.1)
    assert expected.iloc[1] > 1.3 * expected.iloc[0]
    assert_paths_agree_with_intervals(fit, new)


@pytest.mark.parametrize(("response", "link"), [("log1p(y)", "identity"), ("y", "log")])
def test_a_heavy_tail_is_not_exponentiated(response, link):
    rng = np.random.default_rng(4)
    y = np.exp(4 + 0.7 * np.clip(rng.standard_t(3, 600), -5, 5))
    fit = bqr.Model(f"{response} ~ x", {"x": rng.uniform(size=600), "y": y}, link=link).fit()
    assert 0.7 < fit.simulate(draws=1000, random_seed=0, scale="response").mean() / y.mean() < 1.6


@pytest.mark.parametrize("law", [stats.gamma(1), stats.lognorm(1)], ids=["gamma", "lognormal"])
def test_far_levels_under_a_log_link_follow_the_tail_of_y(law):
    y, levels = law.ppf((np.arange(1000) + 0.5) / 1000), [0.999, 0.99999]
    fit = bqr.Model("y ~ 1", {"y": y}, [0.5], link="log").fit(random_seed=0)
    ends = fit.predict({"y": [0]}, quantiles=levels)["mean"].to_numpy()
    np.testing.assert_allclose(ends, law.ppf(levels), rtol=0.25)
    np.testing.assert_allclose(fit.centile({"y": ends})["z"], stats.norm.ppf(levels), atol=1e-6)


def test_a_slow_drift_does_not_make_the_tail_under_a_log_link_heavy():
    z = 0.2 * autoregression(1, 3000, 0.995) + 0.98 * np.random.default_rng(0).normal(size=3000)
    table = {"t": np.arange(3000), "y": stats.expon.ppf(stats.norm.cdf(z))}
    fit = bqr.Model("y ~ 1", table, [0.5], serial="t", link="log").fit(random_seed=0)
    far = fit.predict({"t": [0]}, quantiles=0.9999)["mean"].item()
    assert 1 / 2 < far / stats.expon.ppf(0.9999) < 2


@pytest.mark.parametrize("memory", [MEMORY, -0.6])
def test_a_total_over_a_series_has_the_variance_of_its_autoregression(memory):
    table, t = {"t": np.arange(1500), "y": autoregression(5, 1500, memory)}, np.arange(14)
    fit = bqr.Model("y ~ 1", table, serial="t").fit(random_seed=0)
    shuffled = 2000 + np.random.default_rng(0).permutation(t)
    paths = fit.simulate({"t": shuffled}, 4000).to_numpy()[:, np.argsort(shuffled)]
    assert np.corrcoef(paths.T)[3, 4] == pytest.approx(memory, abs=0.06)
    true = np.sqrt((memory ** np.abs(t[:, None] - t)).sum())
    assert paths.sum(axis=1).std() == pytest.approx(true, rel=0.15)


def test_a_cluster_shares_its_noise_and_learns_it_from_given_rows():
    rng = np.random.default_rng(6)
    g = np.repeat(np.arange(300), 5)
    table = {"g": g, "y": rng.normal(size=300)[g] + rng.normal(size=len(g))}
    fit = bqr.Model("y ~ 1", table, TAUS, cluster="g").fit(random_seed=0)
    correlation = np.corrcoef(fit.simulate({"g": ["a", "b", "a"]}, 4000).T)
    np.testing.assert_allclose(correlation[0, 1:], [0, 0.5], atol=0.07)
    ends = fit.prediction_interval({"g": ["b", "a"]}, given={"g": "a", "y": [1.0, 2, 3]})
    true = [stats.norm.interval(0.8, 0, 2**0.5), stats.norm.interval(0.8, 1.5, 1.25**0.5)]
    np.testing.assert_allclose(ends[ENDS], true, atol=0.25)


def test_a_far_subject_of_skewed_clusters_is_forecast_as_closely_as_a_typical_one():
    rng, g = np.random.default_rng(12), np.repeat(np.arange(150), 5)
    table = {"g": g, "y": rng.exponential(size=150)[g] + 0.3 * rng.normal(size=len(g))}
    fit = bqr.Model("y ~ 1", table, TAUS, cluster="g").fit(random_seed=0)
    new, heights = {"g": ["typical", "far"]}, np.array([1.0, 4.0])
    given = {"g": np.repeat(new["g"], 4), "y": np.add.outer(heights, [-0.3, 0, 0, 0.3]).ravel()}
    true = stats.norm.interval(0.8, heights, 0.3 * 1.25**0.5)
    np.testing.assert_allclose(fit.prediction_interval(new, given=given)[ENDS].T, true, atol=0.2)
    assert_paths_agree_with_intervals(fit, new, given=given)


def test_clusters_that_start_together_are_forecast_along_their_own_lines():
    rng, g, t = np.random.default_rng(13), np.repeat(np.arange(100), 6), np.tile(np.arange(6), 100)
    y = (1 + t) * rng.normal(size=100)[g] + 0.5 * rng.normal(size=len(g))
    table = pd.DataFrame({"g": g, "t": t, "y": y})
    fit = bqr.Model("y ~ t", table, TAUS, cluster="g").fit(random_seed=0)
    ends = fit.prediction_interval(table.query("t == 5"), given=table.query("t < 5"))
    # The slope on 1 + t is known to 0.5/√55.
    true = 2 * 1.2816 * 0.5 * (1 + 36 / 55) ** 0.5
    assert (ends["upper"] - ends["lower"]).mean() == pytest.approx(true, rel=0.2)


def test_tomorrow_given_today_is_the_autoregressions_forecast(series, days):
    steps, today = (
        np.array([1, 3, 500]),
        days[:1550].assign(y=lambda d: d["y"].mask(d["t"] == 1549, 6.5)),
    )
    new = pd.DataFrame({"t": 1549 + steps})
    true = stats.norm(5 + 1.5 * MEMORY**steps, np.sqrt(1 - MEMORY ** (2 * steps)))
    ends = series.prediction_interval(new, given=today)
    np.testing.assert_allclose(ends[ENDS].T, true.interval(0.8), atol=0.25)
    curves = series.predict(new, given=today)["mean"].to_numpy().reshape(3, 3)
    np.testing.assert_allclose(curves[::2], ends[ENDS].T, atol=0.06)
    centiles = series.centile(new.assign(y=ends["upper"]), given=today)
    np.testing.assert_allclose(centiles["mean"], 0.9, atol=1e-6)
    np.testing.assert_allclose(
        series.exceedance(new, ends["upper"], given=today)["mean"], 0.1, atol=1e-6
    )
    assert_paths_agree_with_intervals(series, new, given=today)


def test_forecasts_follow_a_series_whose_level_has_shifted(series):
    later = pd.DataFrame({"t": 2000 + np.arange(130), "y": 2.5 + autoregression(11, 130)})
    new = pd.DataFrame({"t": [2140, 9000]})
    medians = series.predict(new, quantiles=0.5, given=later)["mean"]
    np.testing.assert_allclose(medians, [2.5, 5], atol=0.6)
    assert_paths_agree_with_intervals(series, new, given=later)


def test_a_new_subject_is_forecast_as_by_a_mixed_model(subjects, visits):
    peer = smf.mixedlm(
        "y ~ t", old := visits.query("g < 150"), groups=old["g"], re_formula="~t"
    ).fit()
    early, last = visits.query("g >= 150 and t < 4"), visits.query("g >= 150 and t == 4")
    x = np.column_stack([np.ones(5), np.arange(5)])
    mean, joint = x @ peer.fe_params, x @ peer.cov_re.to_numpy() @ x.T + peer.scale * np.eye(5)
    gain = np.linalg.solve(joint[:4, :4], joint[:4, 4])
    centre = mean[4] + (early["y"].to_numpy().reshape(-1, 4) - mean[:4]) @ gain
    true = stats.norm.interval(0.8, centre, np.sqrt(joint[4, 4] - gain @ joint[:4, 4]))
    ends = subjects.prediction_interval(last, given=early)
    assert np.abs(ends[ENDS].to_numpy().T - true).mean() < 0.15
    assert_paths_agree_with_intervals(subjects, last[:3], given=early)


def test_given_rows_move_only_their_own_group_and_leave_the_fit_unchanged(subjects, visits):
    new, given = pd.DataFrame({"t": 4.0, "g": [3, 160, 161, 999]}), visits.query("g in (160, 161)")
    for report in (subjects.predict, subjects.prediction_interval):
        before, after = report(new), report(new, given=given)
        pd.testing.assert_frame_equal(after.loc[[0, 3]], before.loc[[0, 3]])
        pd.testing.assert_frame_equal(
            after.loc[[1]], report(new[1:2], given=given.query("g == 160"))
        )
        assert (
            np.ptp(after.loc[[1], ENDS], axis=1) < 0.6 * np.ptp(before.loc[[1], ENDS], axis=1)
        ).all()
        pd.testing.assert_frame_equal(report(new), before)


def test_a_new_sites_curves_have_its_own_height_and_spread():
    rng = np.random.default_rng(7)
    g = np.repeat(np.arange(40), 30)
    y = rng.normal(size=40)[g] + np.exp(0.5 * rng.normal(size=40))[g] * rng.normal(size=len(g))
    fit = bqr.Model("y ~ (1 | g)", {"g": g, "y": y}, TAUS).fit(random_seed=0)
    for sd in (0.4, 2.5):
        site = stats.norm(1.5, sd)
        given = {"g": "new", "y": site.ppf((np.arange(80) + 0.5) / 80)}
        table = fit.predict({"g": ["new"]}, given=given)
        np.testing.assert_allclose(table["mean"], site.ppf(TAUS), atol=0.15 * sd)
        assert (table["sd"] / sd).between(0.07, 0.3).all()


def test_wet_days_come_in_runs():
    z, t = autoregression(8, 1500), np.arange(1500)
    fit = bqr.Model("y ~ 1", {"t": t, "y": np.maximum(z, 0) ** 2}, TAUS, serial="t").fit(
        random_seed=0
    )
    wet = fit.simulate({"t": [2000, 2001]}, 4000).to_numpy() > 0
    assert (wet[:, 0] == wet[:, 1]).mean() == pytest.approx(
        0.5 + np.arcsin(MEMORY) / np.pi, abs=0.04
    )
    new, (dry, rainy) = {"t": [2001]}, ({"t": [2000], "y": [y]} for y in (0.0, 1.0))
    chances = [fit.exceedance(new, 0, given=given)["mean"].item() for given in (dry, rainy)]
    np.testing.assert_allclose(chances, [0.205, stats.norm.cdf(MEMORY / 0.6)], atol=0.06)
    assert fit.predict(new, given=dry)["mean"].tolist()[:2] == [0, 0]
    assert_paths_agree_with_intervals(fit, new, given=rainy)


def test_a_groups_counts_and_zeros_are_learnt_from_given_rows():
    rng = np.random.default_rng(9)
    g = np.repeat(np.arange(60), 15)
    counts = rng.poisson(np.exp(2 + 0.5 * rng.normal(size=60))[g])
    fit = bqr.Model("y ~ (1 | g)", {"g": g, "y": counts}, TAUS, link="log").fit(random_seed=0)
    new, given = {"g": ["new"]}, {"g": "new", "y": stats.poisson.ppf(np.arange(1, 20) / 20, 14)}
    np.testing.assert_allclose(fit.prediction_interval(new, given=given)[ENDS], [[9, 19]], atol=2)
    assert_paths_agree_with_intervals(fit, new, given=given)
    costs = (rng.uniform(size=len(g)) < rng.uniform(size=60)[g]) * rng.lognormal(size=len(g))
    fit = bqr.Model("y ~ (1 | g)", {"g": g, "y": costs}, TAUS).fit(random_seed=0)
    given = {"g": "new", "y": [0.0] * 16 + [1.0] * 2}
    assert fit.exceedance(new, 0, given=given)["mean"].item() == pytest.approx(3 / 20, abs=0.06)
    assert_paths_agree_with_intervals(fit, new, given=given)


def test_a_censored_given_row_says_only_which_side_it_is_on(days):
    table = days.assign(y=days["y"].clip(upper=6), status=np.where(days["y"] > 6, "right", "none"))
    fit = bqr.Model("censored(y, status) ~ 1", table, [0.5], serial="t").fit(random_seed=0)
    medians = [
        fit.predict({"t": [2001]}, given={"t": [2000], "y": 5.0, "status": status})["mean"].item()
        for status in ("left", "none", "right")
    ]
    np.testing.assert_allclose(medians, 5 + MEMORY * 0.8 * np.array([-1, 0, 1]), atol=0.12)


def test_mistakes_with_given_are_named(fan, series, subjects, days, visits):
    for call, message in [
        (lambda: fan.fit().predict({"x": [0]}, given={"x": [0], "y": [0]}), "no group term"),
        (lambda: series.simulate(days[:1], given=days[["y"]]), "given= has no column 't'"),
        (lambda: subjects.centile(visits[["t", "y"]], given=visits), "new rows have no column 'g'"),
        (lambda: subjects.predict(visits, given=visits[["g", "t"]]), "In given=.*'y'"),
        (lambda: subjects.predict(visits, given=pd.concat([visits.assign(g=0)] * 2)), "limit is"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(bqr.BqrWarning, match="no column 't'"):
        series.simulate(days[["y"]][:3])


def test_a_given_table_that_bears_on_no_row_is_reported(subjects, series, days, visits):
    new, given = pd.DataFrame({"t": 4.0, "g": [160, 999]}), visits.query("g in (160, 161)")
    with pytest.warns(bqr.BqrWarning, match="have '160', '999', and given= has '0160', '0161'"):
        ends = subjects.prediction_interval(new, given=given.assign(g="0" + given["g"].astype(str)))
    pd.testing.assert_frame_equal(ends, subjects.prediction_interval(new))
    with pytest.warns(bqr.BqrWarning, match="lacks its response"):
        series.predict(days[5:6], given=days[:5].assign(y=np.nan))
    with warnings.catch_warnings(action="error"):
        expected = subjects.prediction_interval(new, given=given)
        as_text = subjects.prediction_interval(new, given=given.astype({"g": str}))
        lazy = subjects.prediction_interval(dd.from_pandas(new, 2), given=given).compute()
        subjects.prediction_interval(new, given=given[:0])
    for found in (as_text, lazy):
        np.testing.assert_allclose(found[ENDS], expected[ENDS])


def test_given_works_on_dask_and_at_the_command_line_with_no_rows(series, days, tmp_path, capsys):
    given, new = days[1500:1520], days[1520:1524][["t"]]
    expected = series.prediction_interval(new, 0.05, 0.95, given=given)
    lazy = series.prediction_interval(dd.from_pandas(new, 2), 0.05, 0.95, given=given)
    pd.testing.assert_frame_equal(lazy.compute(), expected)
    files = [str(tmp_path / name) for name in ("fit.nc", "new.csv", "given.csv")]
    series.save(files[0], include_data=False)
    new.to_csv(files[1], index=False)
    given.to_csv(files[2], index=False)
    assert main(["predict", *files[:2], "--interval", "0.05", "0.95", "--given", files[2]]) == 0
    np.testing.assert_allclose(
        pd.read_csv(io.StringIO(capsys.readouterr().out))[ENDS], expected[ENDS]
    )


def test_a_released_file_learns_its_correlation_if_it_has_rows(tmp_path):
    def load(name):
        (tmp_path / "fit.nc").write_bytes(gzip.decompress((KINDS / f"{name}.nc.gz").read_bytes()))
        return bqr.load(tmp_path / "fit.nc")

    new = {"x": 0.5, "g": [99, 99], "grouped": 0.0}
    assert np.corrcoef(load("clustered").simulate(new).T)[0, 1] > 0.3
    with pytest.raises(ValueError, match="Fit the model again"):
        load("clustered_no_rows").predict(new, given=new)


def test_cross_validation_scores_intervals_and_forecasts_some_steps_ahead(days):
    model = bqr.Model("y ~ 1", days[:390], TAUS, serial="t")
    for ahead in (None, 1, 2):
        (found,) = bqr.cross_validate(model, 2, ahead=ahead).intervals().itertuples()
        sd = np.sqrt(1 - MEMORY ** (2 * ahead)) if ahead else 1
        assert found.probability == 0.8
        assert abs(found.coverage - 0.8) < 3 * found.coverage_se < 0.15
        assert found.width == pytest.approx(2 * 1.2816 * sd, rel=0.15)
        assert found.interval_score == pytest.approx(3.51 * sd, rel=0.15)
    with pytest.raises(ValueError, match="needs a model with serial="):
        bqr.cross_validate(bqr.Model("y ~ 1", days[["y"]][:50]), ahead=1)


def test_a_steady_miss_on_new_rows_of_a_series_is_not_taken_for_dependence(series):
    new = pd.DataFrame({"t": 2000 + np.arange(800), "y": 5 + autoregression(10, 800)})
    right, low = (
        series.calibration(new.assign(y=new["y"] - miss), x="t", bins=2) for miss in (0, 0.7)
    )
    assert right["below"].between(right["lower_limit"], right["upper_limit"]).mean() > 0.8
    assert (low["below"] > low["upper_limit"])[:4].all()
    np.testing.assert_allclose(low["upper_limit"], right["upper_limit"], atol=0.04)
