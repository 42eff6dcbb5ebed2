"""A right model raises no alarm, a wrong one does, and following a message does no harm."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bqr

TAUS = [0.1, 0.5, 0.9]


def fit_and_warnings(formula, data, quantiles=TAUS):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = bqr.Model(formula, data, quantiles).fit(random_seed=0)
    return fit, [str(w.message) for w in caught if issubclass(w.category, bqr.BqrWarning)]


def said(formula, data, quantiles=TAUS):
    """All the warnings and findings, as one text."""
    fit, messages = fit_and_warnings(formula, data, quantiles)
    return " ".join([*messages, *fit.diagnose()])


def small_groups(size, seed):
    rng, g = np.random.default_rng(seed), np.arange(2000) // size
    x = rng.uniform(size=2000)
    return {"x": x, "g": g, "y": np.sin(6 * x) + rng.normal(size=2000)[g] + rng.normal(size=2000)}


@pytest.mark.parametrize(("size", "seed"), [(2, 0), (2, 1), (3, 2)])
def test_a_right_model_of_small_groups_misses_nothing(size, seed):
    assert not said("y ~ gp(x) + (1 | g)", small_groups(size, seed))


def test_a_wrong_model_of_pairs_still_misses():
    assert "where x is between" in said("y ~ x + (1 | g)", small_groups(2, 0))


def rising(curve, seed, rows=20_000, sign=1):
    rng = np.random.default_rng(seed)
    x, direction = rng.uniform(size=rows), "increasing" if sign > 0 else "decreasing"
    data = {"x": x, "y": sign * (curve(x) + 0.3 * rng.normal(size=rows))}
    return " ".join(fit_and_warnings(f'y ~ gp(x, monotone="{direction}")', data)[1])


@pytest.mark.parametrize(("seed", "sign"), [(1, 1), (2, 1), (1, -1)])
def test_a_step_the_right_way_is_not_against_monotone(seed, sign):
    assert "against" not in rising(lambda x: 2.0 * (x > 0.5), seed, sign=sign)


@pytest.mark.parametrize(
    "curve",
    [
        lambda x: 2.0 * (x > 0.5) - 1.0 * (x > 0.8),
        lambda x: 3 * np.minimum(x, 0.7) - np.maximum(x - 0.7, 0),
    ],
    ids=["a step down", "a slight decline"],
)
def test_a_real_fall_is_against_monotone(curve):
    assert "against" in rising(curve, 0, 5000)


def survey(seed=0, rows=3000):
    rng = np.random.default_rng(seed)
    return rng, pd.DataFrame({"x": rng.uniform(size=rows), "y": rng.normal(size=rows)})


@pytest.mark.parametrize(("missing", "is_advised"), [(0.7, False), (0.3, False), (0.05, True)])
def test_a_cluster_is_not_advised_if_it_would_drop_many_rows(missing, is_advised):
    rng, data = survey()
    cause = rng.integers(16, size=len(data))
    data["y"] += rng.normal(size=16)[cause]
    data["cause"] = pd.Series(cause).map("cause {}".format).mask(rng.random(len(data)) < missing)
    assert ("cluster='cause'" in said("y ~ x", data)) == is_advised


@pytest.mark.parametrize(
    ("name", "levels"), [("school", 19), ("family", 7), ("household_size", 7), ("patient_age", 60)]
)
def test_a_measurement_named_like_a_group_is_no_cluster(name, levels):
    rng, data = survey()
    data[name] = rng.integers(levels, size=len(data))
    assert "cluster=" not in said("y ~ x", data.assign(y=data["y"] + np.sqrt(data[name] / levels)))


def test_a_measurement_of_many_values_is_no_cluster_where_the_spread_varies():
    rng, data = survey(rows=6000)
    is_early = rng.random(len(data)) < 0.3
    days = np.where(is_early, rng.integers(4000, size=6000), rng.integers(4000, 4800, 6000))
    y = data["y"] * np.where(is_early, 2, 1) + np.sin(days / 100)
    assert "cluster=" not in said("y ~ x", data.assign(follow_up=days, y=y))


@pytest.mark.parametrize(("name", "levels"), [("school", 19), ("site", 7), ("school_code", 7)])
def test_numbered_groups_are_still_clusters(name, levels):
    rng, data = survey()
    data[name] = rng.integers(levels, size=len(data))
    data["y"] += rng.normal(0, 0.5, levels)[data[name]]
    assert f"cluster={name!r}" in said("y ~ x", data)


def test_no_curve_is_advised_in_a_column_of_two_values():
    rng, data = survey()
    data["a"], data["b"] = rng.integers(2, size=(2, len(data)))
    slopes = said("y ~ x + a", data.eval("y = y + 3 * (x - 0.5) * (a - 0.5)"))
    assert "Add x:a or a:gp(x)." in slopes
    assert "Add a:b." in said("y ~ a + b", data.eval("y = y + 2 * (a - 0.5) * (b - 0.5)"))
    alone = said("y ~ x:a", data.eval("y = y + 3 * a * (1 - x)"))
    assert "an interaction of a with" in alone
    assert "gp() of a" not in alone


def workers():
    rng, data = survey(rows=400)
    data["age"], data["school"] = rng.integers(25, 60, 400), rng.integers(8, 18, 400)
    town, shift = rng.integers(6, size=400), rng.choice(["day", "night"], 400)
    return data.assign(
        work=data["age"] - data["school"] - 6,
        months=(data["age"] * 12.01).astype(np.float32),
        nearly=data["age"] + rng.normal(0, 0.01, 400),
        year=2000 + data["school"],
        town=np.array(list("abcdef"))[town],
        region=np.where(town < 3, "north", "south"),
        shift=shift,
        late=np.where(town == 5, "day", shift),
        stall=np.arange(400) % 130,
    )


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ("x + age + school + work", "'Intercept', 'age', 'school', 'work'"),
        ("gp(x) + age + months", "'age', 'months'"),
        ("x + town + region", "'town', 'region'"),
        ("town * late", "'town:late'"),
    ],
)
def test_collinear_terms_are_named(terms, named):
    with pytest.warns(bqr.BqrWarning, match=f"columns of {named} are exactly collinear"):
        fit = bqr.Model(f"y ~ {terms}", workers()).fit()
    assert any(named in finding for finding in fit.diagnose())


@pytest.mark.parametrize(
    "terms",
    [
        "age + nearly",
        "year + I(year**2)",
        "town * shift",
        "age:town + age:school",
        "x + C(stall)",
        "region + gp(x) + x + (1 | town)",
        "age + gp(x, by=town)",
    ],
)
def test_terms_that_the_data_tell_apart_are_not_collinear(terms):
    assert "collinear" not in said(f"y ~ {terms}", workers(), 0.5)


@pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
def test_collinear_terms_predict_as_the_others_alone_do():
    both = [bqr.Model(f"y ~ age + school{more}", workers()).fit() for more in ("", " + work")]
    np.testing.assert_allclose(*(fit.predict()["mean"] for fit in both), atol=0.01)


def awkward_columns():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(size=200), rng.uniform(1, 3, 200)
    y = x + rng.normal(size=200)
    table = {
        "x": x,
        "y": y,
        "exposure": exposure,
        "site": np.arange(200) % 2,
        "high": 1.0 * (y > 0),
    }
    table |= {"count": rng.poisson(2 * exposure), "score": 400 / (1 + np.exp(-y))}
    return pd.DataFrame(table | {"cost": np.exp(y) * (x > 0.3), "share": rng.uniform(1, 3, 200)})


@pytest.mark.parametrize(
    ("formula", "options", "remedy", "new_formula", "changes"),
    [
        ("high ~ x", {}, "pass discrete=False", None, {"discrete": False}),
        ("y ~ x", {"discrete": True}, "leave discrete= out", None, {"discrete": "auto"}),
        ("score ~ x", {"link": "logit"}, "as in bounds=", None, {"bounds": (0, 400)}),
        ("score ~ x", {"bounds": (0, 100)}, "widen the bounds", None, {"bounds": (0, 400)}),
        ("y ~ x", {"cluster": "site"}, "term of the formula", "y ~ x + C(site)", {"cluster": None}),
        ("cost ~ x", {"calibrate": False}, "calibrate=True", None, {"calibrate": True}),
        (
            "count ~ x + offset(exposure)",
            {"link": "identity"},
            r"link='log', and write offset\(log",
            "count ~ x + offset(log(exposure))",
            {"link": "log"},
        ),
        (
            "y ~ x",
            {"weights": "share"},
            "as sampling_weights=",
            None,
            {"weights": None, "sampling_weights": "share"},
        ),
    ],
)
@pytest.mark.filterwarnings("error::bqr.BqrWarning")
def test_a_remedy_ends_the_complaint(formula, options, remedy, new_formula, changes):
    data = awkward_columns()
    with pytest.raises((ValueError, bqr.BqrWarning), match=remedy):
        bqr.Model(formula, data, TAUS, **options).fit()
    assert bqr.Model(new_formula or formula, data, TAUS, **options | changes).fit().converged


@pytest.mark.filterwarnings("error::bqr.BqrWarning")
def test_more_iterations_end_a_warning_of_convergence():
    model = bqr.Model("y ~ gp(x)", awkward_columns(), TAUS, calibrate=False)
    with pytest.warns(bqr.ConvergenceWarning, match="Raise max_iterations="):
        model.fit("vb", max_iterations=1)
    assert model.fit("vb", max_iterations=1000).converged


def test_a_name_appears_once_in_a_list():
    fit = bqr.Model("y ~ x + (1 | x)", awkward_columns().assign(x=np.arange(200) % 20)).fit()
    with pytest.raises(ValueError, match=r"Choose from: 'x'\.$"):
        fit.plot("z")
