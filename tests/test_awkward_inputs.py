"""Inputs that break other quantile tools, and the symmetries that any quantile fit must have."""

import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from scipy import stats

import bqr

LEVELS = [0.1, 0.5, 0.9]
BANDS = ["mean", "lower", "upper"]
GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})
FORMULAS = ["y ~ gp(x)", "y ~ x * g", "y ~ gp(x, z)", "y ~ gp(x, by=g) + (1 | h)"]
SEEDS = st.integers(0, 10_000)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=6,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(params=[True, False], ids=["calibrated", "paper"])
def calibrate(request):
    return request.param


@pytest.fixture
def fit(calibrate):
    def fit(data, formula="y ~ gp(x)", quantiles=LEVELS, method="collapsed_vb", **options):
        model = bqr.Model(formula, data, quantiles, calibrate=calibrate, **options)
        return model.fit(method, random_seed=0, progressbar=False)

    return fit


def table(rows=80, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(0, 1, rows), "z": rng.uniform(0, 1, rows)})
    data["g"], data["h"] = rng.permutation(rows) % 2, rng.permutation(rows) % 6
    data["y"] = np.sin(5 * data["x"]) + (0.2 + 0.2 * data["x"]) * rng.normal(size=rows)
    return data.assign(g=data["g"].map({0: "a", 1: "b"}))


def truth(x):
    x = np.asarray(x)
    return stats.norm.ppf(np.array(LEVELS)[:, None], np.sin(5 * x), 0.2 + 0.2 * x).ravel()


def assert_same(found, expected):
    """Curves and bands agree to a hundredth of the posterior sd."""
    gaps = (found[BANDS].to_numpy() - expected[BANDS].to_numpy()) / expected[["sd"]].to_numpy()
    assert np.abs(gaps).max() < 0.01


def quietly(action):
    """Run with any warning but the package's own as an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", bqr.BqrWarning)
        warnings.simplefilter("error", bqr.ConvergenceWarning)
        return action()


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 1e9), (1e-12, 0), (1e120, 0), (1, -1e8)])
@pytest.mark.parametrize("method", ["collapsed_vb", "vb"])
def test_y_in_extreme_units(fit, scale, shift, method):
    data = table()
    found = fit(data.assign(y=data["y"] * scale + shift), method=method).predict()
    assert_same((found[BANDS] - shift) / scale, fit(data, method=method).predict())


@seeded
@given(SEEDS, st.sampled_from(FORMULAS), st.floats(-9, 9), st.floats(-1e4, 1e4))
def test_shifting_and_scaling_y(fit, seed, formula, power, shift):
    data = table(seed=seed)
    found = fit(data.assign(y=(data["y"] + shift) * 10**power), formula).predict()
    assert_same(found[BANDS] / 10**power - shift, fit(data, formula).predict())


@seeded
@given(SEEDS, st.sampled_from(FORMULAS), st.floats(-9, 9), st.floats(-1e4, 1e4))
def test_shifting_and_scaling_x(fit, seed, formula, power, shift):
    data = table(seed=seed)
    found = fit(data.assign(x=(data["x"] + shift) * 10**power), formula).predict()
    assert_same(found, fit(data, formula).predict())


@seeded
@given(SEEDS, st.sampled_from(FORMULAS), st.floats(0.05, 0.95))
def test_reflecting_y_and_tau(fit, seed, formula, tau):
    data = table(seed=seed)
    mirror = fit(data.assign(y=-data["y"]), formula, 1 - tau).predict()
    found = -mirror[BANDS].rename(columns={"lower": "upper", "upper": "lower"})
    assert_same(found, fit(data, formula, tau).predict())


@seeded
@given(SEEDS, st.sampled_from(FORMULAS))
def test_row_order(fit, seed, formula):
    data = table(130, seed)
    shuffled = data.sample(frac=1, random_state=seed)
    assert_same(fit(shuffled, formula).predict(data), fit(data, formula).predict())


@seeded
@given(SEEDS, st.sampled_from(FORMULAS), st.sampled_from(["collapsed_vb", "vb"]))
def test_a_weight_is_a_repeated_row(fit, seed, formula, method):
    data = table(seed=seed)
    counts = np.random.default_rng(seed).integers(0, 4, len(data))
    repeated = fit(data.loc[data.index.repeat(counts)], formula, 0.7, method)
    weighted = fit(data, formula, 0.7, method, weights=counts)
    assert_same(weighted.predict(data), repeated.predict(data))


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("copies", [3, 10])
def test_rows_split_into_fractions(fit, formula, copies):
    data = table(30)
    split = pd.concat([data] * copies).assign(w=1 / copies)
    assert_same(fit(split, formula, weights="w").predict(data), fit(data, formula).predict())


@seeded
@given(SEEDS, st.sampled_from([*FORMULAS, "y ~ gp(x, basis='exact')", "y ~ gp(x, period=0.7)"]))
def test_a_row_alone_is_as_in_a_batch(fit, seed, formula):
    result = fit(table(seed=seed), formula)
    new = table(6, seed + 1).assign(x=lambda t: 2 * t["x"] - 0.5, h=[0, 1, 2, 7, 7, 8])
    batch = result.predict(new)
    for row in new.index:
        pd.testing.assert_frame_equal(result.predict(new.loc[[row]]), batch.loc[[row]], atol=1e-7)


@pytest.mark.parametrize("columns", ["y", "x", "g", "yxg"])
def test_incomplete_rows_are_dropped_and_counted(fit, columns):
    data = table().assign(unused=np.nan)
    for position, name in enumerate(columns):
        data.loc[position : position + 1, name] = np.nan
    lost = len(columns) + 1
    with pytest.warns(bqr.BqrWarning, match=f"Dropped {lost} of 80 rows") as caught:
        found = fit(data, "y ~ gp(x) + g").predict()
    assert caught[0].filename == __file__
    assert_same(found, fit(data[lost:], "y ~ gp(x) + g").predict())


@pytest.mark.parametrize("name", ["x", "g", "h"])
@pytest.mark.parametrize("rows", [[], [0], [2, 4], [0, 1, 2, 3, 4]])
def test_a_missing_input_gives_nan_in_its_place(fit, name, rows):
    result, new = fit(table(), "y ~ gp(x) + g + (1 | h)"), table(5, 1)
    gapped = new.assign(**{name: new[name].mask(new.index.isin(rows))})
    expected = result.predict(new)[BANDS]
    expected.loc[rows] = np.nan
    pd.testing.assert_frame_equal(result.predict(gapped)[BANDS], expected, atol=1e-9)
    is_nan = result.predict_draws(gapped, draws=3).isnull().all(["chain", "draw", "tau"])
    assert list(np.flatnonzero(is_nan)) == rows


def test_no_rows_give_an_empty_table(fit):
    result = fit(table(), "y ~ gp(x, z) + g + (1 | h)")
    assert result.predict(table()[:0]).shape == (0, 10)
    assert result.predict_draws(table()[:0], draws=2).shape == (1, 2, 3, 0)


@pytest.mark.parametrize("groups", [20, 80])
def test_a_new_group_gets_the_population_curve_and_a_wider_band(fit, groups):
    data, effects = table(10 * groups), np.random.default_rng(1).normal(0, 1, groups)
    data["h"] = np.arange(len(data)) % groups
    result = fit(data.assign(y=data["y"] + effects[data["h"]]), "y ~ gp(x) + (1 | h)", 0.5)
    known = result.predict({"x": 0.5, "h": range(groups)})
    new = result.predict({"x": 0.5, "h": ["new", "newer"]})
    np.testing.assert_allclose(new["mean"], known["mean"].mean(), atol=0.05)
    np.testing.assert_allclose(new["sd"], effects.std(), rtol=0.25)
    assert new["sd"].min() > 2 * known["sd"].max()


@pytest.mark.parametrize("terms", ["g", "x:g", "C(g)", "gp(x, by=g)", "g + (1 | g)"])
def test_a_new_level_of_a_fixed_category_is_named(fit, terms):
    with pytest.raises(ValueError, match=r"'g' has levels .* not seen: 'purple'.*'a', 'b'"):
        fit(table(), f"y ~ {terms}").predict({"x": 0.5, "g": ["a", "purple"]})


@pytest.mark.parametrize("formula", ["y ~ gp(month)", "y ~ month"])
@pytest.mark.parametrize(
    "months",
    [
        pd.date_range("2015-01-01", periods=72, freq="MS"),
        pd.date_range("2015-01-31", periods=72, freq="ME", tz="America/New_York"),
        pd.period_range("2015-01", periods=72, freq="M"),
    ],
    ids=["starts", "zoned ends", "periods"],
)
def test_later_months_are_time_and_are_flagged(fit, formula, months):
    y = 0.1 * np.arange(60) + np.random.default_rng(0).normal(0, 0.2, 60)
    found = fit({"month": months[:60], "y": y}, formula, 0.5).predict({"month": months})
    assert found["month"].dtype == months.dtype
    assert list(found["extrapolated"]) == [False] * 60 + [True] * 12
    assert found["mean"][60] == pytest.approx(6, abs=0.3)
    assert found["sd"][59:].is_monotonic_increasing


@pytest.fixture
def ties(calibrate):
    """Only the paper's model warns of ties."""
    return nullcontext() if calibrate else pytest.warns(bqr.BqrWarning, match="heavy ties")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(2))
def test_a_mass_of_zeros(fit, ties, sign, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, 500)
    y = sign * (rng.uniform(size=500) > 0.6) * rng.exponential(1 + x)
    with ties:
        found = fit({"x": x, "y": y}, quantiles=0.5 + sign * np.array([-0.25, 0.4])).predict(GRID)
    on_zero = np.isclose(found["tau"], 0.5 - sign * 0.25)
    assert found["mean"][on_zero].abs().max() < 0.02
    # Among the positive values, τ = 0.9 is the exponential's 0.75 quantile.
    error = sign * found["mean"][~on_zero] / (np.log(4) * (1 + GRID["x"])) - 1
    assert error.abs().mean() < 0.2


@pytest.mark.parametrize("seed", range(2))
def test_integer_scores(fit, ties, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice([1, 2, 3, 4, 5], 500, p=[0.2, 0.15, 0.3, 0.15, 0.2])
    with ties:
        found = fit({"x": rng.uniform(0, 1, 500), "y": y}).predict(GRID)
    np.testing.assert_allclose(found["mean"], np.repeat([1, 3, 5], len(GRID)), atol=0.15)


def test_counts_whose_quantiles_rise_in_steps(fit, ties):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 600)
    with ties:
        found = fit({"x": x, "y": rng.poisson(1 + 5 * x)}).predict(GRID)
    assert np.abs(found["mean"] - stats.poisson.ppf(found["tau"], 1 + 5 * found["x"])).mean() < 0.4


@pytest.mark.parametrize(
    ("formula", "value"), [("y ~ gp(x)", 0), ("y ~ x + g", 1e9), ("y ~ gp(x, z) + (1 | h)", -3.7)]
)
@pytest.mark.parametrize("method", ["collapsed_vb", "vb"])
def test_a_constant_y(fit, formula, value, method):
    found = quietly(lambda: fit(table(40).assign(y=value), formula, method=method).predict())
    np.testing.assert_allclose(found[BANDS], value, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("formula", "exact"),
    [
        ("y ~ x", "2 * x + 1"),
        ("y ~ gp(x)", "2 * x + 1"),
        ("y ~ gp(x)", "sin(5 * x)"),
        ("y ~ C(h)", "h"),
    ],
)
@pytest.mark.parametrize("method", ["collapsed_vb", "vb"])
def test_residuals_that_are_exactly_zero(fit, formula, exact, method):
    data = table(60).eval(f"y = {exact}")
    found = quietly(lambda: fit(data, formula, method=method).predict())
    assert np.abs(found[BANDS].to_numpy().T - np.tile(data["y"], 3)).max() < 0.02


@pytest.mark.parametrize("rows", [5, 8, 15])
def test_a_tiny_table_gets_wide_bands(fit, calibrate, rows):
    found = pd.concat(quietly(lambda s=s: fit(table(rows, s)).predict(GRID)) for s in range(10))
    large = fit(table(400)).predict(GRID)
    assert found["mean"].abs().max() < 4
    assert found["sd"].median() > 2 * large["sd"].median()
    if calibrate:
        expected = np.tile(truth(GRID["x"]), 10)
        assert ((found["lower"] < expected) & (expected < found["upper"])).mean() > 0.85


@pytest.mark.parametrize("values", [[0.1, 0.9], [0.1, 0.5, 0.9], [0.1, 0.11, 0.9]])
def test_a_few_distinct_inputs(fit, values):
    x = np.repeat(values, 60)
    y = np.sin(5 * x) + (0.2 + 0.2 * x) * np.random.default_rng(0).normal(size=len(x))
    result = quietly(lambda: fit({"x": x, "y": y}))
    seen, between = result.predict({"x": values}), result.predict({"x": 0.3})
    np.testing.assert_allclose(seen["mean"], truth(values), atol=0.2)
    assert (between["sd"].to_numpy() > seen["sd"].to_numpy()[:: len(values)]).all()


@pytest.mark.parametrize("basis", ["auto", "exact"])
@pytest.mark.parametrize("ends", [(0, 1), (-2, 3), (0.5, 0.5 + 1e-9)])
def test_joint_draws_on_a_fine_grid(fit, basis, ends):
    result = fit(table(99), f"y ~ gp(x, kernel='rbf', basis='{basis}')", 0.5)
    grid = {"x": np.linspace(*ends, 500)}
    draws, expected = result.predict_draws(grid).to_numpy()[0, :, 0], result.predict(grid)
    np.testing.assert_allclose(draws.std(axis=0), expected["sd"], rtol=0.12)
    assert np.median(np.diff(draws).std(axis=0) / expected["sd"][1:]) < 0.1


@pytest.mark.parametrize("size", [1e3, -1e6, 1e12])
@pytest.mark.parametrize("place", ["middle", "edge"])
def test_one_gross_outlier(fit, calibrate, size, place):
    data = table(200).sort_values("x", ignore_index=True)
    spoilt = data.copy()
    spoilt.loc[100 if place == "middle" else 199, "y"] = size
    if calibrate:
        clean, found = fit(data).predict(GRID), fit(spoilt).predict(GRID)
        shift = (found["mean"] - clean["mean"]).abs() / clean["sd"]
        assert shift.mean() < 0.3
        assert shift.max() < 1.5
        np.testing.assert_allclose(found["sd"].mean(), clean["sd"].mean(), rtol=0.2)
    else:
        with pytest.warns(bqr.BqrWarning, match="outlier"):
            assert np.isfinite(fit(spoilt).predict(GRID)[BANDS]).all(axis=None)


@pytest.mark.parametrize("terms", ["id", "C(id)", "x:id", "gp(x, by=id)", "(1 | id)"])
@pytest.mark.parametrize("rows", [40, 20_000])
def test_an_identifier_is_refused(terms, rows):
    data = table(rows).assign(id=[f"p{row}" for row in range(rows)])
    with pytest.raises(ValueError, match=r"'id' .* identifier: the limit is .* Leave it out"):
        bqr.Model(f"y ~ {terms}", data)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        (
            "gp(x, basis='exact')",
            "100,000 distinct inputs, and the limit is 2,000. Leave out basis",
        ),
        ("gp(x, z, basis='exact')", "the limit is 2,000"),
        ("gp(x, basis=50000)", "the limit is 2,000"),
        ("C(many)", r"the limit here is 1,000. Use \(1 \| many\)"),
        ("gp(x, by=some)", "the limit here is 50"),
        ("C(some):C(other)", "the limit is 3,000"),
    ],
)
def test_a_model_that_is_too_large_is_refused_before_any_fitting(terms, cause):
    rows = np.arange(100_000)
    data = table(100_000).assign(many=rows % 5000, some=rows % 900, other=rows % 899)
    with pytest.raises(ValueError, match=cause):
        bqr.Model(f"y ~ {terms}", data)


def _wave(rows=500):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=rows)
    return pd.DataFrame({"x": x, "y": np.sin(6 * x) + 0.3 * rng.normal(size=rows)})


@pytest.mark.parametrize("far", [-1e3, 1e4, 1e7])
def test_a_far_input_does_not_flatten_the_curve(fit, far):
    data = _wave()
    data.loc[0, "x"] = far
    median = fit(data, quantiles=0.5).predict(GRID)["mean"]
    np.testing.assert_allclose(median, np.sin(6 * GRID["x"]), atol=0.2)


@pytest.mark.parametrize(("rows", "code"), [(10, 1e6), (25, 999_999), (20, -1e9)])
def test_many_rows_of_a_missing_value_code_leave_the_median(rows, code):
    data = _wave()
    data.loc[: rows - 1, "y"] = code
    median = bqr.Model("y ~ gp(x)", data).fit(progressbar=False).predict(GRID)["mean"]
    np.testing.assert_allclose(median, np.sin(6 * GRID["x"]), atol=0.2)


def test_weights_that_add_up_to_a_population_warn():
    with pytest.warns(bqr.BqrWarning, match="seen about 300 times"):
        bqr.Model("y ~ gp(x)", _wave(), weights=np.full(500, 300))


def test_censored_data_keep_a_band_away_from_the_ties():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=1000)
    data = pd.DataFrame({"x": x, "y": np.maximum(4 * x - 2 + rng.normal(size=1000), 0)})
    table = bqr.Model("y ~ gp(x)", data).fit(progressbar=False).predict({"x": [0.1, 0.8]})
    assert abs(table["mean"].iloc[0]) < 0.02
    # The median of the 200 nearest rows would have an sd of 1.25/√200.
    assert 0.5 < table["sd"].iloc[1] / (1.25 / 200**0.5) < 2


def test_thousands_of_zeros_grow_no_spikes_in_the_law():
    x, u = np.random.default_rng(3).uniform(size=(2, 5000))

    def truth(tau, x):
        return (1 + x) * np.maximum(np.log((0.1 + 0.25 * x) / (1 - tau)), 0)

    model = bqr.Model("y ~ gp(x)", {"x": x, "y": truth(u, x)}, [0.5, 0.97])
    fitted = model.fit(random_seed=0)
    first, found = model._fitter.prepared.first, fitted.predict(GRID)
    assert fitted.converged and not first.patterned
    # Between its tails, the log slope of the law bends gently from one knot to the next.
    assert np.abs(np.diff(first.law.gamma.mean[6:14], 2)).max() < 1
    error = np.abs(found["mean"] - truth(found["tau"], found["x"])).groupby(found["tau"]).mean()
    assert error[0.5] < 0.005 and error[0.97] < 0.3


def test_tied_rows_may_come_in_any_order():
    x, u = np.random.default_rng(4).uniform(size=(2, 400))
    data = pd.DataFrame({"x": x, "y": np.maximum(x + stats.norm.ppf(u) - 0.8, 0)})
    fits = (bqr.Model("y ~ gp(x)", d, 0.9).fit(random_seed=0) for d in (data, data[::-1]))
    np.testing.assert_allclose(*(fit.predict(GRID)[BANDS] for fit in fits), atol=1e-6)


def test_a_curve_that_all_but_meets_the_rows_keeps_some_noise():
    x = np.linspace(0, 1, 30)
    y = np.sin(12 * x) + 0.05 * np.random.default_rng(5).normal(size=30)
    low, high = bqr.Model("y ~ gp(x)", {"x": x, "y": y}, [0.1, 0.9]).fit().predict().groupby("tau")
    assert 0.04 < np.median(high[1]["mean"].to_numpy() - low[1]["mean"].to_numpy()) < 0.4


def test_inputs_that_differ_only_by_rounding_give_the_fit_of_equal_ones():
    rng = np.random.default_rng(0)
    x = rng.integers(30, size=2000) / 29
    data = pd.DataFrame({"x": x, "y": np.sin(6 * x) + 0.3 * rng.normal(size=2000)})
    rounded = data.assign(x=x * (1 + 1e-15 * rng.integers(3, size=2000)))
    a, b = (bqr.Model("y ~ gp(x, basis=50)", d).fit().predict(GRID) for d in (data, rounded))
    assert (np.abs(a["mean"] - b["mean"]) < 0.3 * a["sd"]).all()
