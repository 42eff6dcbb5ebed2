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
