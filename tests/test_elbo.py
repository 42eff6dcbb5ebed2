"""The one objective of stage 1: its slopes, its ascent, and its continuity in the data."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._engines.elbo import Query, Start, Stopping, elbo, maximise_elbo
from bqr._engines.evidence import derivatives
from bqr._likelihoods import observations
from bqr._maths.gaussian import quadratic_form, update
from bqr._maths.precision import flatten, unstack

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
FORMULAS = [
    "y ~ gp(x)",
    "Surv(time, seen) ~ gp(x) + (1 | h)",
    "between(low, high) ~ x + h",
    "y ~ gp(x) + (1 | g)",
    "Surv(time, seen) ~ x + (x | g)",
]


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.uniform(size=rows), np.arange(rows) % 60
    y = np.sin(5 * x) + 0.5 * rng.normal(size=60)[g] + (0.3 + 0.5 * x) * rng.gumbel(size=rows)
    data = pd.DataFrame({"x": x, "g": g, "h": np.array([*"abcd"])[g % 4], "y": y})
    return data.assign(time=np.minimum(y, 2), seen=y < 2, low=np.floor(y), high=np.floor(y) + 1)


@cache
def first_stage(formula):
    """The fitted candidate. The formula that ends in "+ 1" is read through a sample of its rows."""
    data = table(1500 if formula.endswith("+ 1") else 400)
    with pytest.MonkeyPatch.context() as patch:
        if formula.endswith("+ 1"):
            patch.setattr(observations, "_SAMPLE_ROWS", 500)
            patch.setattr(observations, "_SAMPLE_ROWS_A_WEIGHT", 0)
        best = bqr.Model(formula, data, weights=1 + (data["g"] == 0))._fitter.prepared.first.best
    assert best.likelihood.data.drawn.is_whole == (len(data) == 400)
    return best


def objective(candidate, sites):
    """Return the ELBO of some sites, with their posterior and its expected log likelihood."""
    fitted = candidate.fitted
    found = update(fitted.prior.root(fitted.theta), sites)
    expected = candidate.likelihood(Query(found.posterior), candidate.power)
    return elbo(fitted.prior, fitted.theta, found, expected), found.posterior, expected


def displaced(candidate, rng):
    """Return sites whose mean is about one sd from the maximum."""
    sites, q = candidate.fitted.sites, candidate.fitted.posterior
    return sites._replace(shift=sites.shift + sites.precision.dot(q.centred().draw(rng)))


@pytest.mark.parametrize("formula", [*FORMULAS, "Surv(time, seen) ~ gp(x) + 1"])
def test_the_slope_in_the_mean_matches_finite_differences_of_the_reported_bound(formula):
    candidate, rng, step = first_stage(formula), np.random.default_rng(0), 1e-4
    assert objective(candidate, candidate.fitted.sites)[0] == pytest.approx(candidate.fitted.elbo)
    sites = displaced(candidate, rng)
    _, q, expected = objective(candidate, sites)
    # The divergence has the slope K⁻¹m = η − Hm.
    gradient = expected.gradient - sites.shift + sites.precision.dot(q.mean)
    for _ in range(4):
        move = step * sites.precision.dot(q.centred().draw(rng))
        (up, above, _), (down, below, _) = (
            objective(candidate, sites._replace(shift=sites.shift + sign * move))
            for sign in (1, -1)
        )
        found = gradient @ (above.mean - below.mean) / (2 * step)
        assert found == pytest.approx((up - down) / (2 * step), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_curvature_is_the_slope_in_the_covariance(formula):
    """∂⟨log p⟩/∂Σ = −H/2. So as Σ = AAᵀ becomes A(I + εD)(I + εD)ᵀAᵀ, the slope is −tr(AᵀHAD)."""
    candidate, rng, step = first_stage(formula), np.random.default_rng(0), 1e-4
    _, q, expected = objective(candidate, displaced(candidate, rng))
    shared, own = rng.normal(size=(len(q.root),) * 2) / 10, rng.normal(size=q.own.shape) / 10
    # The likelihood is not averaged over γ.
    shared[candidate.model.gamma] = shared[:, candidate.model.gamma] = 0

    def value(by):
        moved = q.mixed(np.eye(len(shared)) + by * shared, np.eye(own.shape[1]) + by * own)
        return candidate.likelihood(Query(moved), candidate.power).value

    found = -np.vdot(quadratic_form(q, expected.precision, q), shared)
    found -= np.vdot(q.own.mT @ expected.precision.blocks @ q.own, own)
    assert found == pytest.approx((value(step) - value(-step)) / (2 * step), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_slope_in_the_hyperparameters_matches_finite_differences(formula):
    """With q held, the bound depends on θ through ⟨log p(u | θ)⟩ + log p(θ)."""
    fitted, step = first_stage(formula).fitted, 1e-3
    prior, theta = fitted.prior, fitted.theta.copy()
    theta[prior.free] -= 0.3
    current = update(prior.root(theta), fitted.sites)
    q = current.posterior
    own = np.vstack([np.zeros((len(q.root), len(flatten(q.own)))), unstack(q.own)])
    moments = np.column_stack([q.mean, q.shared_root(), own])

    def value(at):
        root = prior.root(at)
        white = np.array([root.whiten(column) for column in moments.T])
        log_sds = np.log(np.append(root.lower.diagonal(), root.blocks.diagonal(0, 1, 2)))
        return prior.log_hyperprior(at) - 0.5 * np.vdot(white, white) - log_sds.sum()

    steps = step * np.eye(len(theta))[prior.free]
    expected = [(value(theta + one) - value(theta - one)) / (2 * step) for one in steps]
    assert_allclose(derivatives(prior, theta, current).gradient, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_bound_never_falls_and_ends_at_the_same_height_from_a_poor_start(formula):
    candidate = first_stage(formula)
    likelihood, fitted = candidate.likelihood, candidate.fitted
    flat = likelihood.sites_near(np.zeros((3, 400)), 0 * candidate.gamma, candidate.power)
    start = Start(replace(fitted.prior, inflation=None), fitted.theta + 0.5, flat)
    found = maximise_elbo(
        partial(likelihood, power=candidate.power), start, Stopping(0.1, 200, 0.003)
    )
    assert found.converged and fitted.converged
    assert min(np.diff(found.trace).min(), np.diff(fitted.trace).min(initial=1)) > 0
    assert found.trace[0] + 10 < found.elbo == pytest.approx(fitted.elbo, abs=1)


def bands(formula, data, **how):
    fit = bqr.Model(formula, data, [0.1, 0.6], **how).fit(progressbar=False, random_seed=0)
    return fit.predict(table()[:40])


def assert_close(found, expected):
    assert_allclose((found["mean"] - expected["mean"]) / expected["sd"], 0, atol=0.05)
    assert_allclose(found["sd"], expected["sd"], rtol=0.02)


@pytest.mark.parametrize(
    ("formula", "how"),
    [
        *((formula, {}) for formula in FORMULAS if "between" not in formula),
        ("y ~ gp(x)", {"cluster": "g"}),
        ("y ~ gp(x)", {"calibrate": False}),
    ],
)
def test_a_tiny_change_in_the_data_is_a_tiny_change_in_the_fit(formula, how):
    data = table(seed=1)
    change = 2e-4 * np.random.default_rng(0).normal(size=len(data))
    other = data.assign(y=data["y"] + change, time=data["time"] + change * data["seen"])
    assert_close(bands(formula, other, **how), bands(formula, data, **how))


def test_to_widen_one_row_by_a_millionth_changes_nothing():
    data = table(seed=2)
    wider = data.assign(high=data["y"] + 1e-6 * (data.index == 7))
    for terms in ("x", "gp(x)"):
        assert_close(bands(f"between(y, high) ~ {terms}", wider), bands(f"y ~ {terms}", data))


@pytest.mark.parametrize("seed", [0, 1])
def test_spreads_that_differ_a_thousandfold_are_reached(seed):
    rng = np.random.default_rng(700 + seed)
    x, sd = rng.uniform(size=800), rng.choice([0.002, 2.0], 800)
    data = pd.DataFrame(
        {"x": x, "k": np.where(sd < 1, "a", "b"), "y": np.sin(4 * x) + rng.normal(0, sd)}
    )
    fit = bqr.Model("y ~ gp(x) + k", data, [0.16, 0.84]).fit()
    low, high = fit.predict({"x": 0.5, "k": ["a", "b"]})["mean"].to_numpy().reshape(2, 2)
    assert fit.converged
    np.testing.assert_allclose((high - low) / 2, [0.002, 2.0], rtol=0.25)
