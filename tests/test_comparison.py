"""`compare_posteriors`: its figures against closed forms, its refusals and its plots."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import bqr
from bqr._maths.distributions import InverseGamma
from bqr._validation.comparison_measures import Marginals, measures

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 6, 120), rng.choice(["$a", "_b"], 120)
    return pd.DataFrame({"x": x, "g": g, "y": 10 * np.sin(x) + 3 * rng.normal(size=120)})


@pytest.fixture(scope="module")
def fits(data):
    model = bqr.Model("y ~ gp(x) + g", data, [0.5, 0.8], calibrate=False)
    options = {"hyperparameters": "hold", "random_seed": 0, "progressbar": False}
    return {method: model.fit(method, **options) for method in ["vb", "collapsed_vb", "gibbs"]}


def test_the_figures_of_two_normals():
    a, b = (Marginals.of_normal(np.array([m]), np.array([s]), 0.95) for m, s in [(4, 1), (3, 2)])
    figures, z = measures(a, b), stats.norm.ppf(0.975)
    assert (figures["shift"], figures["sd_ratio"], figures["shift_mcse"]) == (0.5, 0.5, 0)
    assert figures["overlap"] == pytest.approx(2 * z / (4 * z))
    grid = stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    distance = stats.wasserstein_distance(4 + grid, 3 + 2 * grid) / 2
    assert figures["distance"] == pytest.approx(distance, rel=0.02)


def test_an_inverse_gamma_against_scipy():
    values, q = (
        Marginals.of_inverse_gamma(InverseGamma(9, 4), 0.9).values,
        stats.invgamma(9, scale=4),
    )
    np.testing.assert_allclose(values[:4, 0], [q.mean(), q.std(), *q.interval(0.9)])


def test_monte_carlo_errors_match_the_scatter_of_repeats():
    rng, exact = np.random.default_rng(1), Marginals.of_normal(np.zeros(1), np.ones(1), 0.95)
    chains = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(200, 4, 1050, 1)), axis=2)[:, :, 50:]
    runs = pd.DataFrame([measures(Marginals.of_draws(draws, 0.95), exact) for draws in chains])
    assert runs["shift_mcse"].mean() == pytest.approx((runs["shift"] ** 2).mean() ** 0.5, rel=0.15)
    assert runs["sd_ratio_mcse"].mean() == pytest.approx(runs["sd_ratio"].std(), rel=0.15)
    assert runs["distance_mcse"].mean() == pytest.approx(runs["distance"].mean(), rel=0.15)


def test_it_tells_the_two_kinds_of_vb_apart(fits):
    table = bqr.compare_posteriors(fits)
    assert table.reference == "gibbs" and not table.notes
    f = table.xs("f", level="quantity")
    assert f.loc["collapsed_vb", "sd_ratio"].between(0.9, 1.1).all()
    assert (f.loc["collapsed_vb", "shift"] < 0.1).all() and (f.loc["vb", "sd_ratio"] < 0.8).all()
    assert (f.loc["collapsed_vb", "k_hat"] < f.loc["vb", "k_hat"]).all()
    assert f.loc["gibbs", "k_hat"].isna().all() and (f.loc["gibbs", "distance"] == 0).all()
    assert "reference, 'gibbs'" in repr(pickle.loads(pickle.dumps(table)))


def test_chosen_rows_against_predict(fits):
    at = pd.DataFrame({"x": [1.0, 2.5, 4.0], "g": "_b"})
    a, b = (fits[name].predict(at).query("tau == 0.8") for name in ("vb", "collapsed_vb"))
    row = bqr.compare_posteriors(fits, "collapsed_vb", at=at).loc["vb", 0.8, "f"]
    assert row["shift"] == pytest.approx((((a["mean"] - b["mean"]) / b.sd) ** 2).mean() ** 0.5)
    assert row["sd_ratio"] == pytest.approx((a.sd / b.sd).median())


def test_other_data_and_quantiles_are_refused(data, fits):
    def other(table, taus=(0.5, 0.8), **options):
        return {"a": fits["vb"], "b": bqr.Model("y ~ x + g", table, taus, **options).fit()}

    changes = [other(data[1:]), other(data.assign(x=-data.x)), other(data, weights=[2] * 120)]
    for changed in changes:
        with pytest.raises(ValueError, match="different data"):
            bqr.compare_posteriors(changed)
    with pytest.raises(ValueError, match="same quantiles"):
        bqr.compare_posteriors(other(data, [0.5, 0.9]))
    with pytest.warns(bqr.BqrWarning, match="differ in the formula and calibrate="):
        table = bqr.compare_posteriors(other(data))
    assert list(table.loc["b"].index.get_level_values("quantity")) == ["f", "f"]


def test_mistakes_are_refused(fits):
    with pytest.raises(ValueError, match="Unknown reference 'nuts'"):
        bqr.compare_posteriors(fits, "nuts")
    with pytest.raises(ValueError, match="at least two"):
        bqr.compare_posteriors([fits["vb"]])
    with pytest.raises(TypeError, match="dict or a list"):
        bqr.compare_posteriors(fits["vb"])
    with pytest.raises(ValueError, match="missing input"):
        bqr.compare_posteriors(fits, at={"x": [np.nan], "g": ["_b"]})


@pytest.mark.parametrize("x", ["x", "g"])
@pytest.mark.parametrize("kind", ["bands", "sd_ratio", "forest", "density"])
def test_plots_name_every_fit(fits, kind, x):
    table = bqr.compare_posteriors({"$x^$": fits["vb"], "_exact": fits["gibbs"]})
    ax = np.ravel(table.plot(kind, tau=0.8, x=x))[-1]
    ax.figure.canvas.draw()
    legend = ax.get_legend() or ax.figure.legends[-1]
    labels = [text.get_text().strip("\N{ZERO WIDTH SPACE}") for text in legend.get_texts()]
    assert labels == ["_exact (reference)", r"\$x^\$"] and ax.get_xlabel()
    plt.close("all")


def test_a_method_keeps_its_colour_among_any_fits(fits):
    def colours(chosen):
        lines, labels = bqr.compare_posteriors(chosen).plot("sd_ratio").get_legend_handles_labels()
        plt.close("all")
        return {label: line.get_color() for label, line in zip(labels, lines, strict=True)}

    every = colours({"again": fits["vb"]} | fits)
    assert len(set(every.values())) == 4
    for method in ["vb", "collapsed_vb"]:
        assert colours([fits[method], fits["gibbs"]])[method] == every[method]
