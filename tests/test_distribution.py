"""The fitted distribution of y: other levels, z-scores, simulations, and the response's scale."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bqr
from bqr._data.transform import Transform
from bqr._likelihoods.noise import CENTRES, Noise, normal_score, unwarp
from bqr._terms.parser import parse

TAUS = [0.1, 0.5, 0.9]
NEW = pd.DataFrame({"x": [0.2, 0.5, 0.8]}, index=list("pqr"))
FIGURES = ["mean", "lower", "upper"]


def truth(x):
    return stats.lognorm(0.4, loc=1 + np.sin(4 * x), scale=0.5 + 0.5 * x)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(11)
    x = rng.uniform(size=4000)
    return pd.DataFrame({"x": x, "y": truth(x).rvs(random_state=rng)})


@pytest.fixture(scope="module")
def fit(data):
    return bqr.Model("y ~ gp(x)", data, TAUS).fit(random_seed=0)


@pytest.fixture(scope="module")
def line(data):
    """Its fitted quantiles are far from stage 1's, so the warp matters."""
    return bqr.Model("y ~ x", data[:600], TAUS).fit(random_seed=0)


@pytest.fixture(scope="module")
def far():
    rng = np.random.default_rng(12)
    x = rng.uniform(size=800)
    table = {"x": x, "y": x + stats.genpareto(0.2).rvs(800, random_state=rng)}
    return bqr.Model("y ~ gp(x)", table, [0.5, 0.998]).fit(random_seed=0)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 1000), st.floats(1e-9, 1 - 1e-9), st.floats(-1, 1))
def test_a_stack_of_laws_is_each_law(seed, tau, k):
    gammas = 0.4 * np.random.default_rng(seed).normal(size=(len(CENTRES), 3))
    stack = Noise(gammas)
    e = unwarp(stack.invert(special.logit(tau)), k)
    each = [
        normal_score(Noise(gamma).logits(e[[j]], np.array([k])))[0]
        for j, gamma in enumerate(gammas.T)
    ]
    if np.abs(e).max() < 1e100:
        np.testing.assert_allclose(each, special.ndtri(tau), atol=1e-7)
        np.testing.assert_allclose(stack.logits(e, k), special.logit(tau), atol=1e-7)


@pytest.mark.parametrize("name", ["fit", "line"])
def test_every_report_describes_one_distribution(name, request):
    fit = request.getfixturevalue(name)
    table = fit.predict(NEW, quantiles=[1e-6, 0.02, 0.1, 0.3, 0.75, 0.9, 0.99, 1 - 1e-6])
    rows, taus = table[["x"]].assign(y=table["mean"]), table["tau"]
    np.testing.assert_allclose(fit.centile(rows)["mean"], taus, rtol=1e-6)
    np.testing.assert_allclose(fit.centile(rows)["z"], special.ndtri(taus), atol=1e-6)
    np.testing.assert_allclose(fit.exceedance(rows, rows["y"])["mean"], 1 - taus, rtol=1e-6)
    for level in (0.02, 0.3, 0.99):
        end = fit.prediction_interval(NEW, level, 0.999)["lower"]
        below = (fit.simulate(NEW, 20_000, 1) < end.to_numpy()).mean("draw").to_numpy()
        assert (np.abs(below - level) < 4 * np.sqrt(level * (1 - level) / 20_000)).all()


def test_a_centiles_interval_is_the_band_turned_on_its_side(fit):
    band = fit.predict(NEW, quantiles=0.98)
    at_upper, at_lower = (fit.centile(NEW.assign(y=band[end])) for end in ("upper", "lower"))
    np.testing.assert_allclose([at_upper["lower"], at_lower["upper"]], 0.98, atol=0.001)


def test_other_levels_and_z_scores_are_right_far_into_both_tails(fit):
    table = fit.predict(NEW, quantiles=[0.005, 0.3, 0.99, 0.999])
    true = truth(table["x"]).ppf(table["tau"])
    assert (np.abs(table["mean"] - true) < 3 * table["sd"]).all()
    assert (table["sd"] < 0.1 * true).all()
    for z in (-2.5, 3):
        found = fit.centile(NEW.assign(y=truth(NEW["x"]).ppf(special.ndtr(z))))["z"]
        np.testing.assert_allclose(found, z, atol=0.3)
    z = fit.centile({"x": 0.5, "y": [-1e200, -1e6, -50, 50, 1e6, 1e200]})["z"]
    assert np.isfinite(z).all()
    assert z.is_monotonic_increasing


@pytest.mark.parametrize("simultaneous", [False, True])
def test_other_levels_join_the_fitted_ones_and_never_cross(far, simultaneous):
    levels = [0.001, 0.49999, 0.5, 0.50001, 0.9, 0.9979999, 0.998, 0.9980001, 0.9999]
    table = far.predict(NEW, simultaneous=simultaneous, quantiles=levels)
    fitted = table[table["tau"].isin(far.quantiles)]
    pd.testing.assert_frame_equal(fitted, far.predict(NEW, simultaneous=simultaneous))
    figures = table[FIGURES].to_numpy().reshape(len(levels), -1)
    assert (np.diff(figures, axis=0) > 0).all()
    np.testing.assert_allclose(figures[[1, 3, 5, 7]], figures[[2, 2, 6, 6]], rtol=1e-3)


def test_a_far_band_is_skewed_as_its_draws_are(far):
    table = far.predict(NEW, quantiles=[0.998, 0.9999])
    ratios = (table["upper"] - table["mean"]) / (table["mean"] - table["lower"])
    assert (ratios > np.repeat([1, 1.5], len(NEW))).all()
    draws = far.predict_draws(NEW, draws=20_000, quantiles=[0.998, 0.9999])
    values = draws.to_numpy().reshape(20_000, -1)
    outside = [values < table["lower"].to_numpy(), values > table["upper"].to_numpy()]
    # The band's own 4,000 draws and these give each share a standard error of 0.0027.
    np.testing.assert_allclose(np.mean(outside, axis=1), 0.025, atol=0.009)


def test_a_simultaneous_band_of_another_level_holds_whole_draws(fit):
    rows = {"x": np.linspace(0, 1, 40)}
    band = fit.predict(rows, 0.8, simultaneous=True, quantiles=0.99)
    draws = fit.predict_draws(rows, draws=3000, random_seed=5, quantiles=0.99).to_numpy()[0, :, 0]
    held = ((band["lower"].to_numpy() < draws) & (draws < band["upper"].to_numpy())).all(axis=1)
    assert 0.77 < held.mean() < 0.87


def test_a_row_alone_is_as_in_a_batch(far):
    rows = pd.DataFrame({"x": np.linspace(-0.5, 1.5, 200)})
    whole = far.predict(rows, quantiles=[0.7, 0.998, 0.9999])
    for label in (100, 199):
        alone = far.predict(rows.loc[[label]], quantiles=[0.7, 0.998, 0.9999])
        pd.testing.assert_frame_equal(whole.loc[label], alone)


def test_gaps_and_empty_tables_keep_their_shape(fit):
    gappy = NEW.assign(x=[0.2, np.nan, 0.8])
    assert fit.predict(gappy, quantiles=0.7)["mean"].isna().tolist() == [False, True, False]
    assert fit.predict(NEW[:0], simultaneous=True, quantiles=0.7).empty
    values = fit.simulate(gappy, draws=5)
    assert (values.dims, values["obs"].to_numpy().tolist()) == (("draw", "obs"), list("pqr"))
    assert np.isnan(values).all("draw").to_numpy().tolist() == [False, True, False]
    assert fit.simulate(NEW[:0], draws=5).shape == (5, 0)


def test_a_level_with_less_than_one_row_beyond_it_is_flagged(far):
    table = far.predict({"x": 0.5}, quantiles=[0.001, 0.002, 0.998, 0.999])
    assert table["extrapolated"].tolist() == [True, False, False, True]


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
def test_a_sampler_gives_the_same_other_levels(data):
    model = bqr.Model("y ~ gp(x)", data[:300], [0.5, 0.97])
    drawn = model.fit("gibbs", hyperparameters="hold", draws=500, tune=50, chains=2, random_seed=0)
    found, expected = (
        f.predict(NEW, quantiles=[0.8, 0.97, 0.995]) for f in (drawn, model.fit(random_seed=0))
    )
    errors = np.abs(found[FIGURES] - expected[FIGURES]).max(axis=1)
    assert (errors < 0.2 * (expected["upper"] - expected["lower"])).all()


@pytest.mark.filterwarnings("ignore:.*heavy ties")
@pytest.mark.parametrize("response", ["inches", "log(inches)"])
def test_the_return_levels_of_fort_collins_are_those_of_a_pareto_fit(response):
    rain = bqr.datasets.load("fort_collins_rain")
    levels = 1 - 100 / len(rain) / np.array([10, 100])
    fit = bqr.Model(f"{response} ~ 1", rain, [0.5, 0.9]).fit()
    ten, hundred = fit.predict(rain[:1], quantiles=levels, scale="response")["mean"]
    assert 2.56 < ten < 3.37
    assert 4.14 < hundred < 6.93


@pytest.mark.parametrize(
    "response",
    [
        "y", "log(y)", "log2(y + 1)", "log10(3 * y)", "log1p(y)", "sqrt(y)", "exp(y / 2)", "I(-y)",
        "I(1 / y)", "I(-2 / y)", "I(y**2)", "I((y - 0.5)**3)", "I(y**-0.5 - 1)", "I(0.5**y)",
        "log(y / (1 - y))", "I((1 - y) / (y + 2))", "log(-log(y))", "I(y / 2)",
    ],
)  # fmt: skip
def test_a_monotone_transform_is_undone(response):
    transform, y = (
        Transform.of(parse(f"{response} ~ x").response.expression),
        np.linspace(0.1, 0.9, 9),
    )
    np.testing.assert_allclose(transform.undo(transform.apply(y)), y)
    assert transform.falls == (np.diff(transform.apply(y)) < 0).all()


@pytest.mark.parametrize(
    "response", ["abs(y)", "sin(y)", "log(y / z)", "I(y + y**2)", "I(y**2 / (y + 1))"]
)
def test_any_other_transform_is_refused(response):
    with pytest.raises(ValueError, match="cannot undo"):
        Transform.of(parse(f"{response} ~ x").response.expression)


def test_a_square_of_negative_values_is_refused(data):
    fit = bqr.Model("I(y**2) ~ x", data[:100].eval("y = y - 2")).fit()
    with pytest.raises(ValueError, match="negative values"):
        fit.predict(scale="response")


@pytest.mark.parametrize(("response", "sign"), [("log(y)", 1), ("I(-log(y))", -1)])
def test_the_responses_scale_reaches_every_report(data, response, sign):
    fit = bqr.Model(f"{response} ~ gp(x)", data[:500], [0.2, 0.9]).fit(random_seed=0)
    table, logs = fit.predict(NEW, scale="response"), fit.predict(NEW)
    assert table["tau"].unique().tolist() == ([0.2, 0.9] if sign > 0 else [0.1, 0.8])
    expected = np.exp(sign * logs[["lower", "mean", "upper"]].to_numpy()).reshape(2, 3, 3)
    found = table[["lower", "mean", "upper"]].to_numpy().reshape(2, 3, 3)
    np.testing.assert_allclose(found, expected[::sign, :, ::sign])
    draws = fit.predict_draws(NEW, draws=4000, scale="response")
    np.testing.assert_allclose(
        draws.std(["chain", "draw"]).to_numpy().ravel(), table["sd"], rtol=0.07
    )

    low, high = found[:, :, 1]
    interval = fit.prediction_interval(NEW, scale="response")
    ends = np.exp(sign * fit.prediction_interval(NEW)[["lower", "upper"]].to_numpy())
    np.testing.assert_allclose(interval[["lower", "upper"]], ends[:, ::sign])
    np.testing.assert_allclose(fit.spread(NEW, scale="response")["mean"], high - low)
    contrast = fit.contrast(NEW[:1], NEW[2:], scale="response")
    np.testing.assert_allclose(contrast["mean"], [low[0] - low[2], high[0] - high[2]])
    level = fit.predict(NEW, quantiles=0.7, scale="response")["mean"]
    np.testing.assert_allclose(fit.exceedance(NEW, level, scale="response")["mean"], 0.3)
    simulated = fit.simulate(NEW, 20_000, scale="response")
    level = fit.prediction_interval(NEW, 0.1, 0.7, scale="response")["upper"]
    np.testing.assert_allclose(simulated.quantile(0.7, "draw"), level, rtol=0.01)
    with pytest.raises(ValueError, match="threshold -1 is outside"):
        fit.exceedance(NEW, -1, scale="response")


def test_a_negative_quantile_of_a_positive_y_is_named():
    rng = np.random.default_rng(3)
    x = rng.uniform(size=500)
    table = {"x": x, "y": np.exp(4 * x + 0.2 * rng.normal(size=500))}
    with pytest.warns(bqr.BqrWarning, match="never negative.*calibrate=True"):
        bqr.Model("y ~ x", table, TAUS, calibrate=False).fit()
    assert bqr.Model("y ~ x", table, TAUS).fit().predict()["lower"].min() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict(NEW, quantiles=[0.5, 0.7]), "0.7 is not among.*calibrate=True"),
        (lambda fit: fit.simulate(NEW), "calibrate=True"),
        (lambda fit: fit.predict(NEW, quantiles=99), "write 0.99"),
        (lambda fit: fit.predict(NEW, scale="responce"), "Did you mean 'response'"),
    ],
)
def test_mistakes_are_named(data, call, message):
    with pytest.raises(ValueError, match=message):
        call(bqr.Model("y ~ x", data[:100], TAUS, calibrate=False).fit())
