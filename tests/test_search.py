"""Formulas with a dot: which columns it takes, what it finds, and what can be done with that."""

import pickle
import warnings

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bqr
from bqr._cli import main
from bqr._terms.parser import parse

TAUS = np.array([0.1, 0.5, 0.9])
Z = stats.norm.ppf(TAUS)[:, None]


def fit(formula, data, **options):
    return bqr.Model(formula, data, TAUS, **options).fit(random_seed=0)


def means(fitted, new):
    return fitted.predict(new)["mean"].to_numpy().reshape(len(TAUS), -1)


def draw(rng, n):
    """Pairs of each kind, a column that only sets the spread, and two that do nothing."""
    table = pd.DataFrame(rng.uniform(size=(n, 6)), columns=["a", "b", "c", "wide", "u", "v"])
    table["g"], table["h"] = rng.choice(list("pqr"), n), rng.choice(["no", "yes"], n)
    centre = 3 * (table.a - 0.5) * (table.b - 0.2) + np.sin(5 * table.c) * (table.g == "p")
    centre += 0.8 * ((table.g == "q") & (table.h == "yes"))
    size = (0.15 + 0.3 * table.wide).to_numpy()
    return table.assign(y=centre + size * rng.normal(size=n)), centre.to_numpy() + size * Z


DATA = draw(np.random.default_rng(0), 1200)[0]
NEW, TRUTH = draw(np.random.default_rng(1), 300)


@pytest.fixture(scope="module")
def found():
    return fit("y ~ .", DATA)


def pairs(fitted):
    terms = [term for term in parse(fitted.expanded_formula).terms if len(term.factors) == 2]
    return {frozenset(factor.name for factor in term.factors) for term in terms}


def test_it_finds_the_pairs_and_its_bands_cover(found):
    assert pairs(found) == set(map(frozenset, ["ab", "cg", "gh"]))
    table, truth = found.predict(NEW), TRUTH.ravel()
    assert np.sqrt(np.mean((table["mean"] - truth) ** 2)) < 0.075
    assert ((table.lower < truth) & (truth < table.upper)).mean() > 0.88
    notes = " ".join(found.summary().attrs["notes"])
    assert found.expanded_formula in notes
    assert not {"auto(u)", "auto(v)"} <= set(found.expanded_formula.split())
    assert "shrink together" in notes


def test_the_expanded_formula_refits_the_same_model(found):
    again = fit(found.expanded_formula, DATA)
    assert again.expanded_formula == found.expanded_formula
    table = found.predict(NEW)
    assert np.sqrt(np.mean(((means(again, NEW).ravel() - table["mean"]) / table.sd) ** 2)) < 0.5


def test_effects_are_centred_and_add_up(found):
    effects = found.effects()
    assert effects.groupby(["term", "tau"])["mean"].mean().drop("Intercept").abs().max() < 1e-9
    total = effects["mean"].to_numpy().reshape(-1, 3, len(DATA)).sum(axis=0)
    np.testing.assert_allclose(np.sort(total, axis=0), means(found, DATA), atol=1e-9)


@pytest.mark.parametrize("x", ["a", "c"])
def test_slopes_are_those_of_the_curves(found, x):
    new = NEW[:20].assign(**{x: np.linspace(-0.2, 1.2, 20)})
    rise = means(found, new.assign(**{x: new[x] + 1e-6})) - means(found, new)
    np.testing.assert_allclose(found.derivative(new, x)["mean"], rise.ravel() / 1e-6, atol=1e-3)


def test_bands_widen_past_the_data(found):
    table = found.predict(NEW.iloc[[0, 0]].assign(c=[0.99, 2.0]), quantiles=0.5)
    assert table.extrapolated.tolist() == [False, True]
    assert table.sd.iloc[1] > 3 * table.sd.iloc[0]


def test_plots_take_the_terms(found):
    assert len(found.plot_effect("auto(c)").lines) >= 3
    (pair,) = {"auto(a, b)", "auto(b, a)"} & set(found.importance().term)
    for ax in (found.plot_effect(pair), found.plot_surface()):
        assert {ax.get_xlabel(), ax.get_ylabel()} == {"a", "b"}
    drawn = [len(points.get_offsets()) for points in found.plot_surface().collections]
    assert len(DATA) in drawn
    assert len(found.plot_importance(most=4).get_yticklabels()) == 4
    plt.close("all")


def test_it_survives_saving_and_pickling(found, tmp_path):
    found.save(tmp_path / "fit.nc")
    for other in (bqr.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(found))):
        pd.testing.assert_frame_equal(other.predict(NEW), found.predict(NEW))
        assert other.expanded_formula == found.expanded_formula


def test_row_order_and_dask_change_nothing(found):
    shuffled = dd.from_pandas(DATA.sample(frac=1, random_state=0).reset_index(drop=True), 3)
    np.testing.assert_allclose(means(fit("y ~ .", shuffled), NEW), means(found, NEW), atol=1e-5)


@pytest.mark.parametrize(
    "centre",
    [
        lambda d: 2.0 * ((d.k == "a") ^ (d.j == "a")),
        lambda d: d.x + 2.0 * ((d.k == "a") & (d.j == "a")),
        lambda d: (2 * d.x - 1) * np.where(d.k == "a", 1, -1),
    ],
    ids=["either", "both", "crossing lines"],
)
def test_an_interaction_is_not_taken_for_noise_with_several_modes(centre):
    rng = np.random.default_rng(52)
    data = pd.DataFrame({"x": rng.uniform(size=600), "z": rng.uniform(size=600)})
    data = data.assign(k=rng.choice([*"ab"], 600), j=rng.choice([*"ab"], 600))
    noisy = data.assign(y=centre(data) + 0.05 * rng.normal(size=600))
    median = bqr.Model("y ~ .", noisy).fit().predict(data)["mean"]
    assert np.abs(median - centre(data)).max() < 0.05


def test_a_dominant_interaction_does_not_bend_the_link():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(size=1000), "k": rng.choice([*"ab"], 1000)})
    data["j"] = rng.choice([*"abc"], 1000)
    mean = np.where((data.k == "a") ^ (data.j == "a"), 20, 2) * np.exp(data.x)
    median = bqr.Model("y ~ .", data.assign(y=rng.poisson(mean))).fit().predict(data)["mean"]
    assert np.sqrt(np.mean((median - mean) ** 2 / mean)) < 0.3


@pytest.mark.parametrize("inverse_link", [np.asarray, np.exp])
def test_strong_effects_that_add_up_on_some_scale_get_no_pair(inverse_link):
    flag, a, b, noise = np.random.default_rng(0).normal(size=(4, 300))
    data = pd.DataFrame({"flag": 1.0 * (flag > 0), "a": a, "b": b})
    data["y"] = inverse_link(3 * data["flag"] + 0.6 * a + 0.3 * b + 0.1 * noise)
    assert not pairs(bqr.Model("y ~ .", data).fit())


def test_an_interaction_can_act_on_the_spread_alone():
    rng = np.random.default_rng(2)
    a, b = rng.uniform(-1, 1, (2, 1500))
    fitted = fit("y ~ .", {"a": a, "b": b, "y": np.exp(a * b) * rng.normal(size=1500)})
    widths = fitted.spread({"a": [0.8, 0.8], "b": [0.8, -0.8]})["mean"]
    np.testing.assert_allclose(widths, 2 * Z[2] * np.exp([0.64, -0.64]), rtol=0.25)


def test_it_chooses_its_columns_and_says_so():
    rng = np.random.default_rng(3)
    table = DATA[["c", "u", "y"]][:300].assign(
        same=1.0,
        row=np.arange(300),
        customer_id=rng.permutation(9000)[:300],
        remark=[f"note {k}" for k in range(300)],
        w=rng.integers(1, 3, 300),
        exposure=rng.uniform(size=300),
        leak=DATA.y[:300],
    )
    with pytest.warns(bqr.BqrWarning, match="'same'.*'row', 'customer_id'.*'remark'"):
        fitted = fit("y ~ gp(c) + offset(exposure) + . - leak", table, weights="w")
    assert fitted.predict(table).columns[:4].tolist() == ["c", "u", "exposure", "tau"]
    assert fitted.expanded_formula.startswith("y ~ gp(c) + offset(exposure)")
    with pytest.raises(ValueError, match="lek"):
        bqr.Model("y ~ . - lek", table)


def test_a_second_set_of_labels_is_left_out():
    rng = np.random.default_rng(4)
    site, other = rng.integers(12, size=(2, 200))
    labels = {"site": site, "code": 20 - site, "other": other}
    table = pd.DataFrame({name: [f"s{k}" for k in own] for name, own in labels.items()})
    with pytest.warns(bqr.BqrWarning, match=r"leaves out 'code' \(other labels for 'site'\)\."):
        fit("y ~ .", table.assign(y=site + rng.normal(size=200)))


@pytest.mark.parametrize("as_text", [False, True])
def test_a_date_gets_a_trend_and_its_cycles(as_text):
    days, rng = pd.date_range("2020-01-01", periods=1200), np.random.default_rng(4)
    centre = np.sin(2 * np.pi * days.day_of_year / 365.25) + (days.day_of_week > 4)
    centre += np.arange(1200) / 900
    table = pd.DataFrame({"day": days.astype(str) if as_text else days})
    fitted = fit("y ~ .", table.assign(y=centre + 0.3 * rng.normal(size=1200)))
    assert "auto(day, period=7)" in fitted.expanded_formula
    assert np.std(means(fitted, table)[1] - centre) < 0.07


def test_a_number_can_act_as_a_label_and_many_levels_are_pooled():
    rng = np.random.default_rng(5)
    site, person = rng.integers(60, size=1500), rng.integers(150, size=1500)
    centre = rng.normal(size=60)[site] + 0.5 * rng.normal(size=150)[person]
    table = pd.DataFrame({"altitude": rng.uniform(size=60)[site], "who": [f"p{k}" for k in person]})
    fitted = fit("y ~ .", table.assign(y=centre + 0.3 * rng.normal(size=1500)))
    assert {"(1 | who)", "auto(C(altitude))"} <= set(fitted.expanded_formula[4:].split(" + "))
    assert np.std(means(fitted, table)[1] - centre) < 0.15


def test_a_mass_finds_terms_of_its_own():
    rng = np.random.default_rng(6)
    a, b = rng.uniform(-1, 1, (2, 1500))
    y = (rng.logistic(size=1500) < 5 * a * b) * np.exp(a + 0.3 * rng.normal(size=1500))
    fitted = fit("y ~ .", {"a": a, "b": b, "y": y})
    chances = fitted.exceedance({"a": [0.7, 0.7], "b": [0.7, -0.7]}, 0)["mean"]
    np.testing.assert_allclose(chances, [0.92, 0.08], atol=0.06)


def test_other_engines_and_cross_validation_take_it():
    small = DATA[["c", "g", "u", "y"]][:200]
    model = bqr.Model("y ~ . - u", small)
    exact, default = model.fit("gibbs", draws=300, tune=100, random_seed=0), model.fit().predict()
    assert ((exact.predict()["mean"] - default["mean"]) / default.sd).abs().max() < 0.5
    assert "auto(c)" in bqr.Model("y ~ .", small, calibrate=False).fit().expanded_formula
    assert "y ~ . - u" in str(bqr.cross_validate(model, 2))


def test_the_command_takes_it(tmp_path, capsys):
    table = DATA[["c", "g", "y"]][:300].assign(y=lambda t: np.exp(t.y))
    table.assign(c=table.c[5:]).to_csv(tmp_path / "rows.csv", index=False)
    command = ["fit", str(tmp_path / "rows.csv"), "y ~ .", "--out", str(tmp_path / "out")]
    flags = ["--link", "log", "--bounds", "0,inf", "--no-discrete", "--missing-inputs", "drop"]
    assert main(command + flags) == 0
    said = capsys.readouterr()
    assert "log(y)" in said.out
    assert "auto(c)" in said.out
    assert "Dropped 5" in said.err


def test_too_many_columns_are_refused():
    table = pd.DataFrame(np.zeros((20, 1002))).add_prefix("x")
    with pytest.raises(ValueError, match="1,001 columns, and the limit is 1,000"):
        bqr.Model("x0 ~ .", table)


@pytest.mark.parametrize("terms", [". * a", "gp(.)", ". - 1", "(. | g)", ". +", "auto(a, b, c)"])
def test_a_misused_dot_is_named(terms):
    with pytest.raises(ValueError, match=r"term of its own|one input or two"):
        bqr.Model(f"y ~ {terms}", DATA)


def test_any_text_gives_a_model_or_a_clear_error(tmp_path):
    rng, trace = np.random.default_rng(0), tmp_path / "ran"
    terms = [
        "a",
        "g",
        ".",
        "gp(b)",
        "auto(a, g)",
        "auto(c, period=0.3)",
        "(1 | g)",
        "log(u)",
        "a:h",
    ]
    pieces = [
        *"~+-*/:|()[]{},.=`'\"\\ \n#@%^<;é１",
        "1",
        "0",
        "1e999",
        "None",
        "y",
        "C",
        "auto",
        "period=",
    ]
    pieces += ["lambda", " if ", "**", f"open({str(trace)!r}, 'w')", "__import__('os')", *terms]
    built = 0
    for _ in range(1000):
        parts = ["y", "~", *" \t+\t".join(rng.choice(terms, rng.integers(1, 4))).split("\t")]
        for _ in range(rng.integers(1, 4)):
            parts.insert(rng.integers(len(parts) + 1), rng.choice(pieces))
        try:
            with warnings.catch_warnings(action="ignore"):
                bqr.Model("".join(parts), DATA[:40], bounds=(-np.inf, np.inf), link="identity")
            built += 1
        except (ValueError, TypeError) as error:
            assert str(error).rstrip().endswith((".", "?")), "".join(parts)
    assert built > 10
    assert not trace.exists()
