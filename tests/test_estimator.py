import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bqr
from bqr import GPQuantileRegressor

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1, (200, 1))
NOISE = stats.norm(np.sin(5 * X[:, 0]), 0.1 + 0.2 * X[:, 0])
Y = NOISE.rvs(random_state=RANDOM)


@pytest.fixture(scope="module")
def upper():
    return GPQuantileRegressor(0.9).fit(X, Y)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_contract():
    check_estimator(GPQuantileRegressor())


def test_it_is_the_model_of_the_formula(upper):
    table = bqr.Model("y ~ gp(x)", {"x": X[:, 0], "y": Y}, 0.9).fit().predict()
    mean, sd = upper.predict(X, return_std=True)
    np.testing.assert_allclose([mean, sd], [table["mean"], table["sd"]])
    assert np.sqrt(np.mean((mean - NOISE.ppf(0.9)) ** 2)) < 0.1


def test_the_score_is_the_share_of_pinball_loss_removed(upper):
    constant = np.full(len(Y), np.quantile(Y, 0.9))
    losses = [mean_pinball_loss(Y, curve, alpha=0.9) for curve in (upper.predict(X), constant)]
    assert upper.score(X, Y) == pytest.approx(1 - losses[0] / losses[1], abs=1e-3)


def test_several_quantiles_come_in_the_order_given():
    levels = [0.9, 0.1, 0.5]
    estimator = GPQuantileRegressor(levels).fit(X, Y)
    shares = (Y[:, None] < estimator.predict(X)).mean(axis=0)
    np.testing.assert_allclose(shares, levels, atol=0.05)
    assert estimator.score(X, Y) > 0.5
    assert GPQuantileRegressor([0.5]).fit(X, Y).predict(X).shape == (200, 1)


def test_pipeline_and_grid_search(upper):
    pipeline = make_pipeline(StandardScaler(), GPQuantileRegressor(0.9))
    np.testing.assert_allclose(pipeline.fit(X, Y).predict(X), upper.predict(X), atol=1e-5)
    grid = {"gpquantileregressor__kernel": ["matern12", "rbf"]}
    search = GridSearchCV(pipeline, grid, cv=KFold(3), error_score="raise").fit(X, Y)
    scores = search.cv_results_["mean_test_score"]
    assert scores.min() > 0.4
    assert scores[0] != scores[1]


def test_wide_inputs_share_a_lengthscale():
    rng = np.random.default_rng(1)
    hidden = rng.uniform(-1, 1, 160)
    wide = np.outer(hidden, rng.normal(size=60)) + 0.05 * rng.normal(size=(160, 60))
    y = np.sin(3 * hidden) + 0.1 * rng.normal(size=160)
    estimator = GPQuantileRegressor(search=False).fit(wide[:80], y[:80])
    assert "shared=True" in estimator.fit_.formula
    assert estimator.score(wide[80:], y[80:]) > 0.7
    with pytest.raises(ValueError, match="shared=True"):
        GPQuantileRegressor(shared=False).fit(wide, y)


def test_a_table_may_have_categories_and_gaps():
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.uniform(size=900), "kind": rng.choice(["a", "b"], 900)})
    centre = np.sin(5 * table.x) * np.where(table.kind == "a", 1, -1)
    y = centre + 0.2 * rng.normal(size=900)
    table.loc[::10, "x"] = np.nan
    estimator = GPQuantileRegressor().fit(table[:600], y[:600])
    errors = (estimator.predict(table[600:]) - centre[600:])[table.x[600:].notna()]
    assert errors.std() < 0.07
    assert np.isfinite(estimator.predict(table.assign(kind="new"))).all()
    with pytest.raises(TypeError, match="kind"):
        GPQuantileRegressor(search=False).fit(table, y)


def test_the_range_of_y_is_passed_on():
    estimator = GPQuantileRegressor(0.01, bounds=(-1.5, np.inf)).fit(X, np.maximum(Y, -1.4))
    assert estimator.predict(X).min() == -1.5


def test_constant_columns_are_left_out(upper):
    padded = np.column_stack([np.full(200, 7.0), X, np.zeros(200)])
    np.testing.assert_allclose(
        GPQuantileRegressor(0.9).fit(padded, Y).predict(padded), upper.predict(X)
    )
    flat = GPQuantileRegressor().fit(padded[:, ::2], Y).predict(padded[:3, ::2])
    assert flat.shape == (3,)
    assert np.mean(flat[0] > Y) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "name", ["y", "mean", "a b", "`", "a`b", "x) + gp(z", "True", "1", "", "é\n", "a~b", "'"]
)
def test_any_column_name(upper, name):
    table = pd.DataFrame({name: X[:, 0]})
    estimator = GPQuantileRegressor(0.9).fit(table, pd.Series(Y, name=name))
    np.testing.assert_allclose(estimator.predict(table), upper.predict(X))


def test_the_posterior_knows_the_users_names():
    data = bqr.datasets.load("mcycle")
    estimator = GPQuantileRegressor().fit(data[["times"]], data["accel"])
    assert estimator.fit_.formula == "accel ~ gp(times)"


def test_rows_of_zero_weight_play_no_part(upper):
    # The second column varies only in the rows that are left out.
    inputs = np.vstack([np.column_stack([X, np.zeros(200)]), np.full((5, 2), 50.0)])
    weights = np.repeat([1, 0], [200, 5])
    estimator = GPQuantileRegressor(0.9).fit(inputs, np.append(Y, [1e6] * 5), weights)
    np.testing.assert_allclose(estimator.predict(inputs[:200]), upper.predict(X))


def test_weights_that_add_up_to_one_are_read_as_relative(upper):
    with pytest.warns(bqr.BqrWarning, match="scaled to a mean of 1"):
        estimator = GPQuantileRegressor(0.9).fit(X, Y, np.full(200, 1 / 200))
    np.testing.assert_allclose(estimator.predict(X), upper.predict(X), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantile": 90}, "0.9"),
        ({"kernel": "rbf') + gp(x0"}, "Unknown kernel"),
        ({"search": True, "kernel": "rbf"}, "search=False"),
        ({"link": "probit"}, "link"),
        ({"shared": "yes"}, "shared"),
        ({"method": "mcmc"}, "Unknown method"),
    ],
)
def test_a_bad_parameter_leaves_it_unfitted(options, cause):
    estimator = GPQuantileRegressor(**options)
    with pytest.raises(ValueError, match=cause):
        estimator.fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
@pytest.mark.parametrize("calibrate", [True, False])
def test_estimators_models_and_fits_can_be_copied(upper, clone, calibrate):
    np.testing.assert_array_equal(clone(upper).predict(X), upper.predict(X))
    data = {"x": X[:, 0], "y": Y, "g": np.arange(200) % 4}
    model = bqr.Model("y ~ gp(log1p(x)) + (1 | g)", data, [0.2, 0.8], calibrate=calibrate)
    unfitted = clone(model)
    fit = model.fit(random_seed=1)
    for other in (clone(fit), unfitted.fit(random_seed=1), clone(model).fit(random_seed=1)):
        pd.testing.assert_frame_equal(other.predict(), fit.predict())
        np.testing.assert_allclose(other.predict_draws(draws=5), fit.predict_draws(draws=5))
