import pickle
import subprocess
import sys

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss
from sklearn.utils.estimator_checks import check_estimator

from bqr import datasets
from bqr._errors import ConvergenceWarning
from bqr.baselines import LinearQuantileRegressor, QuantileMLP
from bqr.baselines._layers import forward, initial_layers, train

LEVELS = np.array([0.1, 0.5, 0.9])
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1, (600, 1))
NOISE = stats.norm(np.sin(5 * X), 0.1 + 0.3 * X)
Y = NOISE.rvs(random_state=RANDOM).ravel()


@pytest.fixture(scope="module")
def network():
    return QuantileMLP([0.9, 0.1, 0.5], random_state=0).fit(X, Y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [LinearQuantileRegressor(), QuantileMLP(0.5, hidden_layer_sizes=[4], epochs=30)],
    ids=["linear", "network"],
)
def test_scikit_learn_contract(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("tau", [0.1, 0.25, 0.5, 0.9])
def test_line_agrees_with_statsmodels_on_engel(tau):
    engel = datasets.load("engel")
    line = LinearQuantileRegressor(tau).fit(engel[["income"]], engel["foodexp"])
    oracle = sm.QuantReg(engel["foodexp"], sm.add_constant(engel["income"])).fit(tau, p_tol=1e-9)
    np.testing.assert_allclose([line.intercept_, *line.coef_], oracle.params, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_plane_solves_the_primal_in_any_units(seed):
    random = np.random.default_rng(seed)
    inputs, y = random.normal(size=(60, 3)), random.standard_cauchy(60)
    tau, weights = random.uniform(0.05, 0.95), random.uniform(0, 3, 60)
    oracle = QuantileRegressor(quantile=tau, alpha=0).fit(inputs, y, weights)
    rescaled = np.column_stack([inputs * [1e-9, 1, 1e9], np.full(60, 0.1)])
    plane = LinearQuantileRegressor(tau).fit(rescaled, y * 1e-9, weights * 1e-9)
    np.testing.assert_allclose(plane.predict(rescaled) * 1e9, oracle.predict(inputs), atol=1e-7)


def test_network_finds_the_true_quantiles(network):
    assert list(network.quantiles_) == list(LEVELS)
    assert np.sqrt(np.mean((network.predict(X) - NOISE.ppf(LEVELS)) ** 2)) < 0.08
    np.testing.assert_allclose(np.mean(Y[:, None] < network.predict(X), axis=0), LEVELS, atol=0.02)


def test_loss_curve_and_score_are_pinball_losses(network):
    def losses(curves):
        pairs = zip(curves.T, LEVELS, strict=True)
        return np.array([mean_pinball_loss(Y, curve, alpha=tau) for curve, tau in pairs])

    fitted = losses(network.predict(X))
    constant = losses(np.tile(np.quantile(Y, LEVELS), (len(Y), 1)))
    assert len(network.loss_curve_) == 200
    assert network.loss_curve_[-1] == pytest.approx(fitted.sum(), rel=1e-3)
    assert network.score(X, Y) == pytest.approx(np.mean(1 - fitted / constant), rel=1e-3)


def test_the_first_adam_step_moves_each_bias_by_the_rate_against_its_gradient():
    start = initial_layers([1, 4, 3], np.random.RandomState(0))
    gradient = np.mean(Y[:, None] < forward(start, X, expit), axis=0) - LEVELS
    layers, _ = train(start, X, Y, np.ones(len(Y)), LEVELS, np.array([0.1]))
    np.testing.assert_allclose(layers[-1][1], -0.1 * np.sign(gradient), rtol=1e-5)


def test_network_is_unmoved_by_units_and_by_an_outlier(network):
    y = np.where(Y.max() == Y, 1e9, Y) * 1e6 + 1e9
    other = QuantileMLP(LEVELS, random_state=0).fit(X * 1e4, y)
    assert np.abs((other.predict(X * 1e4) - 1e9) / 1e6 - network.predict(X)).mean() < 0.02


def test_an_untrained_network_warns_and_is_still_uncrossed():
    with pytest.warns(ConvergenceWarning, match="epochs"):
        rough = QuantileMLP(np.linspace(0.05, 0.95, 10), epochs=1, random_state=0).fit(X, Y)
    assert (np.diff(rough.predict(np.linspace(-9, 9, 50)[:, None])) >= 0).all()


def test_a_pickled_network_predicts_without_pytensor(network):
    script = (
        "import pickle, sys; network = pickle.load(sys.stdin.buffer);"
        "print(network.predict([[0.5]])[0, 1]); assert 'pytensor' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(network))
    assert float(printed) == pytest.approx(network.predict([[0.5]])[0, 1])


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LinearQuantileRegressor(90), "write 0.9"),
        (LinearQuantileRegressor([0.1, 0.9]), "one number"),
        (QuantileMLP([0.5, 0.5]), "twice"),
        (QuantileMLP(epochs=0), "epochs"),
        (QuantileMLP(learning_rate=np.nan), "learning_rate"),
        (QuantileMLP(hidden_layer_sizes=[0]), "hidden_layer_sizes"),
    ],
)
def test_bad_settings_are_named(estimator, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, Y)
