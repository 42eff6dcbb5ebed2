import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn import model_selection as ms
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, QuantileRegressor, Ridge
from sklearn.metrics import mean_pinball_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bqr
from bqr._validation.scores import Scorer, UpperLimits
from bqr.baselines import LinearQuantileRegressor, QuantileMLP

TAUS = [0.25, 0.75]


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    rows = pd.DataFrame({"x": rng.uniform(1, 2, 90), "g": list("abc") * 30}, np.arange(90) + 100)
    rows["person"] = rng.integers(18, size=90)
    return rows.assign(y=3 * rows["x"] + (rows["g"] == "b") + rng.normal(0, 0.5, 90))


def models(data, **options):
    return {f: bqr.Model(f"y ~ {f}", data, TAUS, **options) for f in ("x", "1")}


def held_out(result, model, tau=0.75):
    table = result.predictions
    return table[(table["model"] == model) & (table["tau"] == tau)]


def losses(rows):
    residual = (rows["observed"] - rows["predicted"]).to_numpy()
    return np.maximum(0.75 * residual, -0.25 * residual)


def test_scores_are_those_of_refitting_by_hand(data):
    options = {"calibrate": False, "priors": {"sigma": bqr.priors.InverseGamma(50, 100)}}
    model = bqr.Model("y ~ gp(x)", data, TAUS, **options)
    result = bqr.cross_validate({"gp": model}, ms.KFold(3), method="vb")
    curve = np.concatenate(
        [
            bqr.Model("y ~ gp(x)", data.iloc[train], TAUS, **options)
            .fit("vb")
            .predict(data.iloc[test])["mean"][30:]
            for train, test in ms.KFold(3).split(data)
        ]
    )
    np.testing.assert_allclose(held_out(result, "gp")["predicted"], curve)
    row = result.summary().iloc[1]
    assert row["pinball_loss"] == pytest.approx(mean_pinball_loss(data["y"], curve, alpha=0.75))
    assert row["share_below"] == pytest.approx(np.mean(data["y"] < curve))
    assert row["pinball_loss_se"] == pytest.approx(stats.sem(losses(held_out(result, "gp"))))


def test_differences_are_those_of_a_paired_t_test(data):
    result = bqr.cross_validate(models(data))
    own, base = (losses(held_out(result, name)) for name in ("1", "x"))
    row = result.compare().iloc[1]
    assert (row["model"], row["reference"], row["tau"]) == ("1", "x", 0.75)
    assert row["difference"] / row["difference_se"] == pytest.approx(stats.ttest_rel(own, base)[0])
    assert row["ratio"] == pytest.approx(own.mean() / base.mean())
    assert result.compare("1", average=True)["difference"].item() == pytest.approx(
        -result.compare()["difference"].mean()
    )
    assert sorted(held_out(result, "x").index) == list(data.index)


@pytest.mark.parametrize("cv", [3, ms.GroupKFold(3), ms.StratifiedGroupKFold(3)])
def test_groups_stay_together_and_errors_are_clustered(data, cv):
    result = bqr.cross_validate(models(data), cv, groups=data["person"])
    rows = held_out(result, "1")
    people = data.loc[rows.index, "person"]
    assert rows["fold"].groupby(people).nunique().max() == 1
    differences = losses(rows) - losses(held_out(result, "x"))
    ols = sm.OLS(differences, np.ones(90)).fit(cov_type="cluster", cov_kwds={"groups": people})
    assert result.compare()["difference_se"][1] == pytest.approx(ols.bse[0])


def test_scoring_the_same_folds_twice_adds_no_precision(data):
    folds = list(ms.KFold(3).split(data))
    once, twice = (bqr.cross_validate(models(data), cv).compare() for cv in (folds, folds * 2))
    pd.testing.assert_frame_equal(once, twice)


def test_a_weight_of_two_is_a_repeated_row(data):
    data = data.assign(w=np.random.default_rng(0).integers(0, 4, 90), fold=np.arange(90) // 30)
    repeated = data.loc[data.index.repeat(data["w"])]
    summaries = [
        bqr.cross_validate(
            {"x": bqr.Model("y ~ x", t, TAUS, weights=w), "line": LinearQuantileRegressor(0.3)},
            ms.PredefinedSplit(t["fold"]),
        ).summary()
        for t, w in ((data, "w"), (repeated, None))
    ]
    pd.testing.assert_frame_equal(*summaries, rtol=1e-3)


def test_time_order_counts_the_dropped_rows(data):
    data.loc[[100, 165], "x"] = np.nan
    with pytest.warns(bqr.BqrWarning, match="Dropped 2"):
        both = models(data)
    with pytest.warns(bqr.BqrWarning, match="Left out 2 rows from every model"):
        result = bqr.cross_validate(both, ms.TimeSeriesSplit(2), groups=np.arange(90) // 7)
    for name in both:
        rows = held_out(result, name)
        assert list(rows.index) == [label for label in range(130, 190) if label != 165]
        assert list(rows["fold"]) == [0] * 30 + [1] * 29


def test_estimators_get_the_formulas_columns_on_the_same_folds(data):
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data["person"], unit="D")
    lines = [LinearQuantileRegressor(tau) for tau in (0.77, 0.25)]
    named = {"line": lines, "bqr": bqr.Model("y ~ log(x) + g + day", data, TAUS)}
    result = bqr.cross_validate(named, ms.KFold(3))
    X = pd.get_dummies(data[["x", "g", "person"]], drop_first=True)
    oracle = QuantileRegressor(quantile=0.77, alpha=0)
    expected = ms.cross_val_predict(oracle, X, data["y"], cv=ms.KFold(3))
    np.testing.assert_allclose(held_out(result, "line", 0.77)["predicted"], expected, atol=1e-5)
    assert list(result.compare()["tau"]) == [0.25]


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
def test_columns_of_many_quantiles_are_matched_to_their_levels_and_seeded(data):
    named = {
        "x": models(data)["x"],
        "network": QuantileMLP([0.9, 0.1], hidden_layer_sizes=[4], epochs=60),
        "gp": bqr.GPQuantileRegressor(quantile=[0.9, 0.1]),
    }
    first, second = (bqr.cross_validate(named, 2).summary() for _ in range(2))
    pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert (first["share_below"] - first["tau"]).abs().max() < 0.15


def test_a_level_unseen_in_training_is_left_out_for_all(data):
    data.loc[105, "g"] = "rare"
    pooled = {"pooled": bqr.Model("y ~ x + (1 | g)", data, TAUS)}
    assert len(held_out(bqr.cross_validate(pooled, 3), "pooled")) == 90
    with pytest.warns(bqr.BqrWarning, match="Left 1 held-out rows.*'g'"):
        result = bqr.cross_validate(pooled | {"fixed": bqr.Model("y ~ x + g", data, TAUS)}, 3)
    assert set(data.index) - set(result.predictions.index) == {105}
    with pytest.raises(ValueError, match=r"No rows can be scored.*\(1 \| g\)"):
        bqr.cross_validate(bqr.Model("y ~ g", data), 3, groups="g")


def test_a_failed_fold_is_left_out_for_all(data):
    data["z"] = np.where(data.index < 130, data["x"], 0.0)
    named = {"x": models(data)["x"], "z": bqr.Model("y ~ gp(z)", data, TAUS)}
    with pytest.warns(bqr.BqrWarning, match="1 of 6 fits failed.*'z' on fold 0"):
        result = bqr.cross_validate(named, ms.KFold(3))
    assert result.failures[["fold", "model"]].to_numpy().tolist() == [[0, "z"]]
    assert set(result.predictions["fold"]) == {1, 2}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cv": 1}, ValueError, "from 2 to the number of rows, 90"),
        ({"cv": 0.2}, TypeError, "number of folds"),
        ({"cv": []}, ValueError, "no test rows"),
        ({"cv": ms.GroupKFold(3)}, ValueError, "groups"),
        ({"cv": [(range(60), range(50, 90))]}, ValueError, "rows that it trains on"),
        ({"cv": [(range(60), range(60, 99))]}, ValueError, "positions among"),
        ({"cv": [(range(3), range(3, 90))]}, ValueError, "nothing to score.*Too few rows"),
        ({"groups": "person"}, ValueError, r"groups=data\['person'\]"),
        ({"groups": [1, 2]}, ValueError, "90 rows"),
        ({"groups": pd.Series(range(90))}, ValueError, "index differs"),
        ({"groups": [None, 1, 2] * 30}, ValueError, "label every row"),
        ({"method": "vbb"}, ValueError, "Did you mean 'vb'"),
    ],
)
def test_mistakes_name_their_cause(data, options, error, message):
    with pytest.raises(error, match=message):
        bqr.cross_validate(models(data), **options)


def test_models_that_cannot_be_compared_are_refused(data):
    model = bqr.Model("y ~ x", data)
    for other in (
        bqr.Model("log(y) ~ x", data),
        bqr.Model("y ~ x", data[::-1]),
        bqr.Model("y ~ x", data[1:]),
        bqr.Model("y ~ x", data, weights="x"),
    ):
        with pytest.raises(ValueError, match="cannot be compared"):
            bqr.cross_validate({"a": model, "b": other})
    with pytest.raises(TypeError, match="quantile or quantiles"):
        bqr.cross_validate({"a": model, "b": LinearRegression()})
    with pytest.raises(TypeError, match="at least one Model"):
        bqr.cross_validate(LinearQuantileRegressor())
    with pytest.raises(ValueError, match="no quantile in common"):
        bqr.cross_validate({"a": model, "b": LinearQuantileRegressor(0.9)}, 2).compare()


@pytest.mark.parametrize(
    "estimator",
    [
        HistGradientBoostingRegressor(quantile=0.75),
        GradientBoostingRegressor(loss="huber", alpha=0.75),
        DummyRegressor(quantile=0.75),
        make_pipeline(StandardScaler(), HistGradientBoostingRegressor(quantile=0.75)),
    ],
)
def test_an_estimator_whose_loss_ignores_its_level_is_refused(data, estimator):
    with pytest.raises(ValueError, match=r"'other' has (loss|strategy)=.*pinball loss.*'quantile'"):
        bqr.cross_validate(models(data) | {"other": estimator})


def test_a_penalty_called_alpha_is_no_level(data):
    with pytest.raises(TypeError, match="got Ridge"):
        bqr.cross_validate(models(data) | {"other": make_pipeline(Ridge(alpha=0.75))})


def test_boosting_and_pipelines_get_their_levels_and_weights(data):
    weights = np.linspace(0.1, 1.9, 90)
    trees = GradientBoostingRegressor(loss="quantile", alpha=0.75, n_estimators=5, random_state=0)
    line = QuantileRegressor(quantile=0.75, alpha=0.2)
    named = {"trees": trees, "line": make_pipeline(StandardScaler(), "passthrough", line)}
    result = bqr.cross_validate(models(data, weights=weights) | named, [(range(60), range(60, 90))])
    x, y, w = data[["x"]].to_numpy(), data["y"][:60], weights[:60]
    scaled = StandardScaler().fit(x[:60], sample_weight=w).transform(x)
    for name, estimator, inputs in (("trees", trees, x), ("line", line, scaled)):
        expected = estimator.fit(inputs[:60], y, w).predict(inputs[60:])
        np.testing.assert_allclose(held_out(result, name)["predicted"], expected)


def test_the_seed_reaches_a_step_of_a_pipeline(data):
    trees = GradientBoostingRegressor(loss="quantile", alpha=0.75, n_estimators=5, subsample=0.5)
    named = {"bqr": bqr.Model("y ~ x", data), "trees": make_pipeline(StandardScaler(), trees)}
    first, again, other = (
        held_out(bqr.cross_validate(named, ms.KFold(2), random_seed=seed), "trees")
        for seed in (0, 0, 1)
    )
    assert first.equals(again)
    assert not first.equals(other)


def by_hand(formula, data, result, name, train_of, **declared):
    """Check the last fold's predictions against a model built with the same declarations."""
    rows = held_out(result, name)
    rows = rows[rows["fold"] == rows["fold"].max()]
    fit = bqr.Model(formula, train_of(rows.index), 0.75, **declared).fit()
    np.testing.assert_allclose(rows["predicted"], fit.predict(data.loc[rows.index])["mean"], 1e-6)


def test_declared_clusters_set_the_folds_the_refits_and_the_errors(data):
    data["y"] += np.sin(data["person"])
    named = {
        "1": bqr.Model("y ~ 1", data, 0.75),
        "x": bqr.Model("y ~ gp(x)", data, 0.75, cluster="person"),
    }
    result = bqr.cross_validate(named, 3)
    rows = held_out(result, "x")
    people = data.loc[rows.index, "person"]
    assert rows["fold"].groupby(people).nunique().max() == 1
    ols = sm.OLS(losses(rows), np.ones(90)).fit(cov_type="cluster", cov_kwds={"groups": people})
    assert result.summary()["pinball_loss_se"][1] == pytest.approx(ols.bse[0])
    by_hand("y ~ gp(x)", data, result, "x", data.drop, cluster="person")

    with pytest.warns(bqr.BqrWarning, match="depend on those they test.*cluster="):
        bqr.cross_validate(named, ms.KFold(2))
    rows = held_out(bqr.cross_validate(named, ms.GroupKFold(2)), "x")
    assert rows["fold"].groupby(data["person"]).nunique().max() == 1
    named["g"] = bqr.Model("y ~ 1", data, 0.75, cluster="g")
    with pytest.raises(ValueError, match=r"differ in cluster=.*groups="):
        bqr.cross_validate(named)


@pytest.mark.parametrize("cv", [2, ms.TimeSeriesSplit(2)])
def test_a_declared_series_is_scored_on_its_future(data, cv):
    day = np.random.default_rng(0).permutation(90)
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(day, unit="D")
    result = bqr.cross_validate({"x": bqr.Model("y ~ x", data, 0.75, serial="day")}, cv)
    rows = held_out(result, "x")
    held = day[rows.index - 100]
    assert sorted(held) == list(range(30, 90))
    assert list(rows["fold"]) == list(held // 30 - 1)
    ols = sm.OLS(losses(rows), np.ones(60)).fit(cov_type="cluster", cov_kwds={"groups": held // 9})
    assert result.summary()["pinball_loss_se"][0] == pytest.approx(ols.bse[0])
    by_hand("y ~ x", data, result, "x", data.drop, serial="day")


def test_a_panel_is_parted_by_series_unless_they_are_few(data):
    data["t"] = np.arange(90)
    many, few = (bqr.Model("y ~ x", data, 0.75, cluster=c, serial="t") for c in ("person", "g"))
    assert len(bqr.cross_validate(many, 2).predictions) == 90
    assert bqr.cross_validate(few, 2).predictions.index.min() == 130
    with pytest.warns(bqr.BqrWarning, match="depend on those they test.*serial="):
        bqr.cross_validate(few, ms.KFold(2, shuffle=True, random_state=0))


def test_sampling_weights_weigh_the_loss_and_add_no_rows(data):
    data["w"] = 500 * data["x"] ** 3
    result = bqr.cross_validate({"x": bqr.Model("y ~ x", data, 0.75, sampling_weights="w")}, 2)
    rows = held_out(result, "x")
    wls = sm.WLS(losses(rows), np.ones(90), data["w"][rows.index].to_numpy()).fit(cov_type="HC1")
    found = result.summary().loc[0, ["pinball_loss", "pinball_loss_se"]]
    assert list(found) == pytest.approx([wls.params[0], wls.bse[0]])
    by_hand("y ~ x", data, result, "x", data.drop, sampling_weights="w")


def scorer(y, left, right):
    bounds = np.where(
        y > right, [right, right + np.inf], np.where(y < left, [left - np.inf, left], y)
    )
    rows = bqr.Model(
        "between(a, b) ~ 1", dict(zip("ab", bounds, strict=True))
    )._fitter.source.contiguous
    return Scorer(rows, np.arange(len(y)))


def test_fixed_limits_give_powells_loss():
    y, curve = np.random.default_rng(0).normal(size=(2, 200))
    found, r = (
        scorer(y, np.full(200, -0.8), np.full(200, 0.5)),
        y.clip(-0.8, 0.5) - curve.clip(-0.8, 0.5),
    )
    np.testing.assert_allclose(found.loss(curve, 0.75), np.maximum(0.75 * r, -0.25 * r), atol=1e-12)
    below, seen = found.share_below(curve)
    np.testing.assert_array_equal(seen, (curve > -0.8) & (curve < 0.5))
    np.testing.assert_array_equal(below, seen * (y < curve))


def test_the_limits_have_scipys_kaplan_meier_curve():
    rng = np.random.default_rng(0)
    y, reached, counts = rng.normal(size=60), rng.random(60) < 0.4, rng.integers(1, 4, 60)
    limits = stats.CensoredData.right_censored(y.repeat(counts), ~reached.repeat(counts))
    t = np.linspace(-4, 4, 99)
    found = UpperLimits(y, reached, counts).survival_to(np.full(99, -5.0), t)[0]
    np.testing.assert_allclose(found, stats.ecdf(limits).sf.evaluate(t), atol=1e-12)


@pytest.mark.parametrize("tau", [0.2, 0.75])
def test_with_random_limits_the_loss_is_least_at_the_true_quantile(tau):
    rng, n = np.random.default_rng(1), 40_000
    x, left, right = rng.uniform(-1, 1, n), rng.uniform(-3, -0.5, n), rng.uniform(-0.5, 2.5, n)
    y, truth = x + rng.normal(size=n), x + stats.norm.ppf(tau)
    found = scorer(y, left, right)
    curves = [truth, truth - 0.1, truth + 0.1, truth - 0.15 * x, truth + 0.15 * x]
    means = [found.loss(curve, tau).mean() for curve in curves]
    assert np.argmin(means) == 0
    powell = bqr.pinball_loss(y.clip(left, right), truth.clip(left, right), tau)
    assert means[0] == pytest.approx(powell, rel=0.01)
    below, seen = found.share_below(truth)
    assert below.sum() / seen.sum() == pytest.approx(tau, abs=0.008)


def test_a_censored_response_is_refitted_and_scored_as_censored(data):
    data = data.assign(seen=data["y"] < 5.5, y=data["y"].clip(upper=5.5))
    named = {"x": bqr.Model("Surv(y, seen) ~ x", data, 0.75)}
    result = bqr.cross_validate(named, 2)
    rows = held_out(result, "x")
    assert rows["observed"].isna().equals(np.isinf(rows["high"]))
    expected = bqr.pinball_loss(rows["low"], rows["predicted"].clip(upper=5.5), 0.75)
    assert result.summary()["pinball_loss"][0] == pytest.approx(expected)
    by_hand("Surv(y, seen) ~ x", data, result, "x", data.drop)
    with pytest.raises(ValueError, match=r"'line' is a scikit-learn estimator.*censored"):
        bqr.cross_validate(named | {"line": LinearQuantileRegressor()})
    with pytest.raises(ValueError, match="cannot be compared"):
        bqr.cross_validate(named | {"plain": bqr.Model("y ~ x", data)})


def test_a_y_between_two_ends_is_spread_over_them():
    ends = {"a": np.arange(10.0), "b": np.arange(10.0) + 2}
    found = Scorer(bqr.Model("between(a, b) ~ 1", ends)._fitter.source.contiguous, np.arange(3))
    np.testing.assert_allclose(found.loss(np.full(3, 2.0), 0.75), [0.25, 0.25, 0.75])
    np.testing.assert_allclose(found.share_below(np.full(3, 2.0)), [[1, 0.5, 0], [1, 1, 1]])
    with pytest.warns(bqr.BqrWarning, match="wider than its standard deviation"):
        Scorer(bqr.Model("between(a, b + 5) ~ 1", ends)._fitter.source.contiguous, np.arange(3))
