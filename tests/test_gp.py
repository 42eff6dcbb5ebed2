"""Kernels, the evidence and its gradient, and each basis against the exact GP."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern

import bqr
from bqr._engines.evidence import derivatives, hyperparameter_root, improve
from bqr._maths.gaussian import update
from bqr._terms.bases import Basis, InducingBasis, SplineBasis, distinct_rows
from bqr._terms.hyperpriors import main_hyperpriors
from bqr._terms.kernels import KERNELS, Geometry
from bqr._terms.kriging import Kriging, Stencil, TermCovariance

SMOOTHNESS = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}


def oracle_kernel(name, lengthscale):
    return RBF(lengthscale) if name == "rbf" else Matern(lengthscale, nu=SMOOTHNESS[name])


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0, 10, (2, rows))
    g = rng.integers(60, size=rows)
    y = np.sin(a) + np.cos(b / 2) + 0.3 * np.sin(g) + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"a": a, "b": b, "g": g, "h": g % 3, "y": y})


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("lengthscale", [[0.4], [0.3, 1.0, 5.0]])
def test_kernels_are_scikit_learns(name, lengthscale):
    a, b = np.random.default_rng(0).normal(size=(2, 20, len(lengthscale)))
    b[0] = a[0]
    found = Geometry(name).correlation(a, b, np.array(lengthscale))
    assert_allclose(found, oracle_kernel(name, lengthscale)(a, b), atol=1e-12)


def test_the_periodic_rbf_is_the_exponential_sine():
    x = np.random.default_rng(0).uniform(-20, 20, (30, 1))
    found = Geometry("rbf", period=7).correlation(x, x, np.array([1.5]))
    assert_allclose(found, ExpSineSquared(2 * np.pi * 1.5 / 7, 7)(x), atol=1e-12)


@pytest.mark.parametrize("name", KERNELS)
def test_kriging_is_the_conditional_of_a_sum_of_gps(name):
    points, x = np.linspace(0, 1, 7)[:, None], np.linspace(-1, 2, 40)[:, None]
    kernel = 4 * oracle_kernel(name, 0.15) + 0.25 * oracle_kernel(name, 2.0)
    covariance = TermCovariance(np.array([2.0, 0.5]), np.array([[0.15], [2.0]]))
    features, share = Kriging(Geometry(name), points, covariance)(Stencil.at(x))
    expected = np.linalg.solve(kernel(points), kernel(points, x)).T
    assert_allclose(features, expected, atol=1e-7)
    left = np.diag(kernel(x) - expected @ kernel(points, x))
    assert_allclose(share * covariance.variance, left, atol=1e-7)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("inputs", [1, 2])
def test_a_basis_knows_its_own_error(name, inputs):
    rng, lengthscale = np.random.default_rng(0), np.full(inputs, 0.1 * inputs)
    x = np.unique(rng.uniform(size=(120, inputs)), axis=0)
    if inputs == 1:
        basis = SplineBasis.through(Geometry(name), x, 10, lengthscale)
    else:
        basis = InducingBasis.among(Geometry(name), x, 15, 1.5 * lengthscale)
    assert_allclose(basis.features(basis.points), np.eye(len(basis.points)), atol=1e-6)
    knots = [np.flatnonzero((x == point).all(axis=1))[0] for point in basis.points]
    f = rng.multivariate_normal(np.zeros(120), oracle_kernel(name, lengthscale)(x), 4000)
    missed = f - f[:, knots] @ basis.features(x).T
    assert basis.error(x, lengthscale) == pytest.approx(np.mean(missed**2), rel=0.05)


def held_sites(terms):
    """A prior, sites of Gaussian noise, and a θ that is not the optimum."""
    model = bqr.Model(f"y ~ {terms}", table(200))
    design, rows = model._design, model._fitter.source.rows
    prior = design.prior(main_hyperpriors(rows.scale, {}, True))
    features = design.features(rows.frame, 200, training=True)
    sites = features.sites(np.full(200, 4.0), 4 * rows.y)
    theta = prior.start.copy()
    theta[prior.free] += np.random.default_rng(0).uniform(-1.5, -0.5, len(prior.free))
    return prior, sites, theta


def objective(free, prior, sites, theta):
    theta = theta.copy()
    theta[prior.free] = free
    return update(prior.root(theta), sites).log_evidence + prior.log_hyperprior(theta)


def differences(function, at, h=1e-3):
    steps = h * np.eye(len(at))
    return np.array([function(at + step) - function(at - step) for step in steps]) / (2 * h)


@pytest.mark.parametrize(
    "terms",
    [
        *(f"gp(a, kernel='{name}')" for name in KERNELS),
        *(f"gp(a, b, kernel='{name}', basis=25)" for name in KERNELS),
        "gp(a, b, shared=True, basis=25)",
        "gp(a, period=6.3) + gp(b, lengthscale=3)",
        "gp(a, by=h) + b",
        "b * gp(a)",
        "(a + b + I(a * b) | h)",
        "a + (a | g)",
        "(gp(a) | h)",
        "(gp(a, lengthscale=2) | h)",
        "gp(a, amplitude=1) + (1 | h) + (1 | g)",
    ],
)
def test_the_evidence_gradient_matches_finite_differences(terms):
    prior, sites, theta = held_sites(terms)
    found = derivatives(prior, theta, update(prior.root(theta), sites))
    expected = differences(lambda free: objective(free, prior, sites, theta), theta[prior.free])
    assert_allclose(found.gradient, expected, rtol=1e-3, atol=1e-3)
    assert np.linalg.matrix_rank(found.root) == len(prior.free)


@pytest.mark.parametrize("terms", ["gp(a) + gp(b)", "gp(a) + (1 | g)"])
def test_newton_steps_climb_to_scipys_optimum(terms):
    prior, sites, theta = held_sites(terms)
    best = optimize.minimize(
        lambda free: -objective(free, prior, sites, theta), theta[prior.free], jac="3-point"
    )
    current, climb = update(prior.root(theta), sites), []
    for _ in range(30):
        theta, current, _ = improve(prior, theta, current, sites, 1e-8)
        climb.append(objective(theta[prior.free], prior, sites, theta))
    assert np.diff(climb).min() >= 0
    assert climb[-1] == pytest.approx(-best.fun, abs=1e-4)


def test_hyperparameter_uncertainty_follows_the_slope_of_the_mean():
    prior, sites, theta = held_sites("gp(a) + gp(b)")
    current = update(prior.root(theta), sites)
    jacobian = differences(lambda at: update(prior.root(at), sites).posterior.mean, theta)
    spread = jacobian.T @ derivatives(prior, theta, current).root
    expected = spread @ spread.T
    root = hyperparameter_root(prior, theta, current)
    assert_allclose(root @ root.T, expected, atol=1e-4 * expected.max())


def compare_with_exact(inputs, options, data, new):
    """Return the default basis's shift in exact sds, and the ratio of the sds."""
    found = []
    for basis in ("auto", "exact"):
        formula = f"y ~ gp({inputs}, {options}, amplitude=1, basis='{basis}')"
        fit = bqr.Model(formula, data, 0.7, calibrate=False).fit(progressbar=False)
        found.append(fit.predict(new))
    auto, exact = found
    return (auto["mean"] - exact["mean"]) / exact["sd"], auto["sd"] / exact["sd"]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("inputs", "options"),
    [("a", "lengthscale=2"), ("a", "lengthscale=1, period=6.283"), ("a, b", "lengthscale=[3, 6]")],
)
def test_the_chosen_basis_agrees_with_the_exact_gp(name, inputs, options):
    data, new = table(200), table(300, seed=1)[["a", "b"]] * 1.4 - 2
    shift, ratio = compare_with_exact(inputs, f"kernel='{name}', {options}", data, new)
    # The check lets a basis leave out a tenth of the posterior variance, a third of an sd.
    assert np.sqrt(np.mean(shift**2)) < 0.33
    assert 0.9 < ratio.mean() < 1.1
    assert ratio.min() > 0.7


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("gap", [1.0, 2.0, 5.0])
def test_a_gap_in_the_data_is_as_uncertain_as_in_the_exact_gp(name, gap):
    data = table(150)
    data["a"] += gap * (data["a"] > 4)
    new = {"a": np.linspace(4, 4 + gap, 21)}
    shift, ratio = compare_with_exact("a", f"kernel='{name}', lengthscale=2", data, new)
    assert np.abs(shift).max() < 0.5
    assert ratio.between(0.8, 1.25).all()


@pytest.mark.parametrize("inputs", [1, 2])
def test_an_exact_basis_gives_each_row_its_nearest_point(inputs):
    rng = np.random.default_rng(0)
    points = distinct_rows(rng.uniform(size=(9, inputs)))
    x = np.vstack([points, rng.uniform(-1, 2, size=(50, inputs))])
    nearest = ((x[:, None] - points) ** 2).sum(axis=2).argmin(axis=1)
    np.testing.assert_array_equal(Basis(Geometry("rbf"), points).local(x)[0][:, 0], nearest)
