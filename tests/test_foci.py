"""A gp() adapts to a sharp feature, and stays stationary where it should."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bqr
from bqr._maths.gaussian import update
from bqr._stages import candidate
from bqr._terms.foci import FociChoice, FocusSearch, TermLikelihood
from bqr._terms.hyperpriors import main_hyperpriors
from bqr._terms.kernels import Focus

GRID = np.linspace(0.01, 0.99, 400)
SHARP = {
    "peak": lambda x: np.cos(4 * x) + 2 / (1 + ((x - 0.6) / 0.015) ** 2),
    "step": lambda x: np.sin(3 * x) + np.tanh(100 * (x - 0.6)),
}


def table(truth, rows=400):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, rows))
    return pd.DataFrame({"x": x, "z": z, "y": rng.normal(truth(x), 0.2)})


def foci(fit):
    return [focus for term in fit._posterior.design.terms for focus in term.foci]


@pytest.mark.parametrize("name", SHARP)
def test_a_sharp_feature_is_found_and_leaves_the_rest_smooth(name):
    data, truth = table(SHARP[name]), SHARP[name](GRID) + 0.2 * stats.norm.ppf(0.8)
    fits = [bqr.Model(f"y ~ gp(x{o})", data, 0.8).fit() for o in ("", ", adaptive=False")]
    ((low, high),) = foci(fits[0])
    assert 0.5 < low < 0.6 < high < 0.7
    assert not foci(fits[1])
    adaptive, stationary = (fit.predict({"x": GRID}) for fit in fits)
    assert np.std(adaptive["mean"] - truth) < 0.7 * np.std(stationary["mean"] - truth)
    held = (adaptive["lower"] < truth) & (truth < adaptive["upper"])
    assert held[np.abs(GRID - 0.6) < 0.03].mean() > 0.7


def test_a_skewed_input_needs_no_transform():
    data = table(lambda x: 3 * x + np.sin(6 * x)).assign(x=lambda d: np.exp(9 * d["x"]))
    fit = bqr.Model("y ~ gp(x)", data).fit()
    error = fit.predict({"x": np.exp(9 * GRID)})["mean"] - 3 * GRID - np.sin(6 * GRID)
    assert np.sqrt(np.mean(error**2)) < 0.05


def test_a_very_skewed_input_is_never_tried_on_a_huge_basis(monkeypatch):
    sizes, fit = [], candidate.CandidateFitter.fit

    def recorded(self, proposal, earlier):
        sizes.append(proposal.design.size)
        return fit(self, proposal, earlier)

    monkeypatch.setattr(candidate.CandidateFitter, "fit", recorded)
    for seed in range(10, 30):
        u, level = np.random.default_rng(seed).uniform(size=(2, 500))
        x = (1 - u) ** -1.2
        bqr.Model("y ~ gp(x)", {"x": x, "y": np.log(x) + 0.3 * stats.norm.ppf(level)}).fit()
    assert max(sizes) < 100


def test_foci_are_saved_and_have_slopes(tmp_path):
    fit = bqr.Model("y ~ gp(z) + gp(x)", table(SHARP["step"])).fit()
    fit.save(tmp_path / "fit.nc")
    loaded, new = bqr.load(tmp_path / "fit.nc"), {"x": [-0.2, 0.3, 0.6, 1.2], "z": 0.5}
    assert [bool(term.foci) for term in loaded._posterior.design.terms] == [False, False, True]
    pd.testing.assert_frame_equal(loaded.predict(new), fit.predict(new))
    above, below = (fit.predict(new | {"x": np.add(new["x"], h)})["mean"] for h in (1e-5, -1e-5))
    assert_allclose(loaded.derivative(new, "x")["mean"], (above - below) / 2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("truth", "terms", "options"),
    [
        (lambda x: np.sin(6 * x), "gp(x)", {}),
        (SHARP["step"], "gp(x, lengthscale=0.1)", {}),
        (SHARP["step"], "gp(x)", {"calibrate": False}),
        (SHARP["step"], "gp(x)", {"priors": {"lengthscale": bqr.priors.LogNormal(0.2, 0.1)}}),
    ],
)
def test_it_stays_stationary(truth, terms, options):
    assert not foci(bqr.Model(f"y ~ {terms}", table(truth, 200), **options).fit())


def gaussian_fit():
    """A fit of two terms under known noise, with the first one's design, prior and rows."""
    model = bqr.Model("y ~ gp(x) + gp(z)", table(SHARP["step"], 80))
    design, rows = model._fitter.design, model._fitter.source.rows
    prior = design.prior(main_hyperpriors(1.0, {}, True))
    features = design.features(rows.frame, 80, training=True)
    fitted = update(prior.root(prior.start), features.sites(np.full(80, 25.0), 25 * rows.y))
    return design, prior, fitted, features.to_dense(), rows.y


def test_a_terms_likelihood_gives_the_evidence_of_all_the_rows():
    design, prior, fitted, features, y = gaussian_fit()
    own, differences = design.places[1].columns, []
    for shift in ([0, 0], [1, -2], [-1, -3]):
        covariance = prior.covariance(prior.start + np.pad(shift, (0, 4)))[0]
        exact = stats.multivariate_normal(cov=features @ covariance @ features.T + np.eye(80) / 25)
        found = TermLikelihood.of(fitted, design.places[1])[0].whitened(covariance[own, own])[2]
        differences.append(found - exact.logpdf(y))
    assert np.ptp(differences) < 0.05


def focus_search():
    design, prior, fitted, *_ = gaussian_fit()
    term, likelihood = design.terms[1], TermLikelihood.of(fitted, design.places[1])
    return FocusSearch(term, False, term.basis.points[:, 0], prior, prior.start, likelihood)


def test_the_search_has_the_right_gradient():
    search = focus_search()

    def objective(step):
        widths = np.array([0.05, 0.2])
        places = map(Focus, [0.1, -0.3] + widths * step[4:6], widths * np.exp(step[6:]))
        return search.objective(FociChoice(tuple(places), np.array([0, -1, -0.5, 0.3]) + step[:4]))

    expected = [(objective(h)[0] - objective(-h)[0]) / 2e-4 for h in 1e-4 * np.eye(8)]
    assert_allclose(objective(np.zeros(8))[1]()[0], expected, rtol=1e-4, atol=1e-5)


def test_the_search_ends_where_a_general_optimiser_does():
    search = focus_search()
    start = FociChoice((Focus(0.1, 0.1),), np.array([0.0, -1.0, -0.5]))
    found = search._optimised(start)

    def cost(v):
        return -search.objective(FociChoice((Focus(v[3], np.exp(v[4])),), v[:3]))[0]

    here = [*found.theta, found.foci[0].centre, np.log(found.foci[0].width)]
    best = optimize.minimize(cost, here, bounds=optimize.Bounds(*search._limits(start)))
    assert search.objective(start)[0] + 1 < found.objective > -best.fun - 0.5


def test_a_wave_in_the_spread_is_found():
    rng = np.random.default_rng(3)
    x, spread = rng.uniform(size=1000), lambda x: np.exp(0.6 * np.sin(50 * x))
    fit = bqr.Model("y ~ gp(x)", {"x": x, "y": rng.normal(x, spread(x))}, 0.9).fit()
    found, truth = fit.predict({"x": GRID}), pd.Series(GRID + 1.2816 * spread(GRID))
    assert truth.between(found["lower"], found["upper"]).mean() > 0.8
    assert np.std(found["mean"] - truth) < 0.3


def test_copies_of_rows_are_not_taken_for_detail():
    rng = np.random.default_rng(0)
    x, size = rng.uniform(size=150), rng.integers(1, 31, 150)
    data = {"x": x, "y": rng.normal(0.3 * x, 0.2 / np.sqrt(size))}
    with pytest.warns(bqr.BqrWarning, match="weights"):
        fit = bqr.Model("y ~ gp(x)", data, weights=size).fit()
    assert np.abs(fit.predict({"x": GRID})["mean"] - 0.3 * GRID).max() < 0.1
