"""Each kind of term recovers a known truth, and each mistake in a formula names its cause."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

import bqr
from bqr._data.expressions import quote
from bqr._terms.parser import parse

RANDOM = np.random.default_rng(0)
ROWS = 240
DATA = pd.DataFrame(
    {
        "x": RANDOM.uniform(1, 3, ROWS),
        "z": RANDOM.uniform(-1, 1, ROWS),
        "g": RANDOM.choice(["a", "b", "c"], ROWS),
        "h": RANDOM.choice(["u", "v"], ROWS),
        "k": RANDOM.integers(0, 4, ROWS),
        "y": RANDOM.normal(0, 0.1, ROWS),
    }
)
x, z, k, noise = (DATA[name] for name in "xzky")
LEVEL = DATA["g"].map({"a": -1.0, "b": 0.5, "c": 2.0})
TRUTHS = {
    "1": 0 * x + 3,
    "gp(x)": np.sin(3 * x),
    "gp(x, kernel='matern12')": np.sin(3 * x),
    'gp(x, kernel="matern32")': np.sin(3 * x),
    "gp(x, kernel=rbf)": np.sin(3 * x),
    "gp(x, basis=12)": np.sin(3 * x),
    "gp(k, basis='exact')": k**2 / 4,
    "gp(x, lengthscale=1, amplitude=2)": np.sin(3 * x),
    "gp(x, period=1/2)": np.sin(4 * np.pi * x),
    "gp(log(x))": np.sin(5 * np.log(x)),
    "gp(x) + gp(z)": np.sin(3 * x) + z**2,
    "gp(x, z)": np.sin(2 * x) * z,
    "gp(x, z, shared=True)": np.sin(2 * x) * z,
    "gp(x, z, lengthscale=[2, 4])": np.sin(2 * x) * z,
    "gp(x, by=g)": LEVEL * np.sin(2 * x),
    "g + gp(x, by='g')": LEVEL * np.sin(2 * x),
    "gp(x) + z + g": np.sin(3 * x) + z + LEVEL,
    "x + (1 | g) + (1 | k)": x + LEVEL + np.cos(k),
    "z:gp(x)": z * np.sin(3 * x),
    "gp(x) + k:gp(x)": x + k * np.sin(2 * x),
    "x:g": x * LEVEL,
    "g:h": LEVEL * (DATA["h"] == "u"),
    "I(x^2) + I(-z / 2)": x**2 + z,
}


def median(formula, data, **options):
    return bqr.Model(formula, data, **options).fit().predict()["mean"].to_numpy()


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("terms", TRUTHS)
def test_each_term_recovers_its_truth(terms, calibrate):
    curve = median(f"y ~ {terms}", DATA.assign(y=TRUTHS[terms] + noise), calibrate=calibrate)
    assert np.sqrt(np.mean((curve - TRUTHS[terms]) ** 2)) < 0.06


@pytest.mark.parametrize(
    "terms", ["x + z", "C(k)", "x * g", "g + x:g", "g * h", "x:z", "(x + z) * h", "x:g:h"]
)
def test_linear_terms_span_what_statsmodels_fits(terms):
    data = DATA.assign(y=smf.ols(f"y ~ {terms}", DATA.assign(y=x * z * LEVEL + k)).fit().predict())
    data["y"] += noise
    oracle = smf.quantreg(f"y ~ {terms}", data).fit(0.5).predict()
    assert np.abs(median(f"y ~ {terms}", data, calibrate=False) - oracle).mean() < 0.02


@pytest.mark.parametrize(
    "name", ["log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos"]
)
def test_a_transform_is_the_transformed_column(name):
    by_hand = DATA.assign(w=getattr(np, name)(x), v=np.exp(noise))
    np.testing.assert_allclose(median(f"exp(y) ~ {name}(x)", DATA), median("v ~ w", by_hand))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("-x**2", -(x**2)), ("2^-x", 2**-x), ("x - z - 1", x - z - 1), ("x / (z + 2) * 1e2", None)],
)
def test_arithmetic_has_its_usual_order(text, expected):
    expression = parse(f"y ~ I({text})").terms[1].factors[0].expression
    np.testing.assert_allclose(
        expression.evaluate(DATA.get), DATA.eval(text) if expected is None else expected
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x * g", "x + g + x:g"),
        ("z * gp(x)", "gp(x) + gp(x):z"),
        ("(1 | g/h/k)", "(1 | g) + (1 | g:h) + (1 | g:h:k)"),
        ("(1 | g) + (x | g) + (z | g)", "(1 + x + z | g)"),
        ("x + x + 1", "x"),
        ("x:g + g:x", "x:g"),
        ("gp(x) + gp(x)", "gp( `x` )"),
        ("x\r\n + (z\t+ g)", "x + z + g"),
    ],
)
def test_two_spellings_are_one_model(one, other):
    assert parse(f"y ~ {one}").terms == parse(f"y ~ {other}").terms


@pytest.mark.parametrize("name", ["lambda", "in", "Sepal.Length", "größe", "µ", "gp", "log", "C"])
def test_a_word_needs_no_quotes(name):
    assert bqr.Model(f"y ~ gp({name})", DATA.rename(columns={"x": name})).formula.count("`") == 0


@settings(derandomize=True, database=None, max_examples=100)
@given(st.text(min_size=1).filter(lambda name: name != "y"))
def test_any_name_can_be_quoted(name):
    assert parse(f"y ~ gp({quote(name)})").terms[1].inputs[0].name == name


def test_a_periodic_curve_repeats():
    fit = bqr.Model("y ~ gp(x, period=0.5)", DATA.assign(y=np.sin(4 * np.pi * x) + noise)).fit()
    table = fit.predict({"x": [1.2, 101.2]})
    np.testing.assert_allclose(*table[["mean", "sd"]].to_numpy())
    assert not table["extrapolated"].any()


def test_a_varying_coefficient_is_an_effect_wherever_its_multiplier_lies():
    data, grid = DATA.assign(y=x + z * np.sin(2 * x) + noise), np.linspace(1.1, 2.9, 20)
    tables = []
    for shift in (0, 2000):
        fit = bqr.Model("y ~ gp(x) + z:gp(x)", data.assign(z=z + shift)).fit()
        at = [{"x": grid, "z": shift + value} for value in (0.0, 1.0)]
        low, high = (fit.effects(new, term="z:gp(x)")["mean"].to_numpy() for new in at)
        np.testing.assert_allclose(high - low, np.sin(2 * grid), atol=0.1)
        tables.append(fit.predict(at[1])["mean"].to_numpy())
        parts = fit.effects(at[1])["mean"].to_numpy().reshape(3, -1)
        np.testing.assert_allclose(parts.sum(axis=0), tables[-1])
    np.testing.assert_allclose(*tables, atol=1e-4)


def test_a_fixed_amplitude_is_the_prior_sd():
    model = bqr.Model("y ~ gp(x, lengthscale=0.1, amplitude=45)", DATA, calibrate=False)
    assert model.fit().predict({"x": [100]})["sd"].item() == pytest.approx(45, rel=0.02)


def test_ten_inputs_find_the_two_that_matter():
    inputs = pd.DataFrame(np.random.default_rng(1).uniform(-1, 1, (ROWS, 10))).add_prefix("x")
    truth = np.sin(2 * inputs["x3"]) * inputs["x7"]
    curve = median(f"y ~ gp({', '.join(inputs)})", inputs.assign(y=truth + noise))
    assert np.sqrt(np.mean((curve - truth) ** 2)) < 0.07


@pytest.mark.parametrize("calibrate", [True, False])
def test_thousands_of_groups_are_pooled(calibrate):
    rng = np.random.default_rng(2)
    group = np.repeat(np.arange(2000), 4)
    truth = rng.normal(0, 1, 2000)[group]
    data = {"g": group, "y": truth + rng.normal(0, 1, 8000)}
    error = median("y ~ (1 | g)", data, calibrate=calibrate) - truth
    # Each group's own median is out by 0.55, and the common one by 1.
    assert np.sqrt(np.mean(error**2)) < 0.52


def test_a_long_sum_is_read():
    assert len(parse("y ~ " + " + ".join(f"x{j}" for j in range(1500))).terms) == 1501


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("gp(x)", "a response, '~' and terms"),
        ("y ~ ", "a response, '~' and terms"),
        ("y ~ x ~ z", "a response, '~' and terms"),
        ("y ~ gp(x", "brackets"),
        ("y ~ x +", "Name each column"),
        ("y ~ x z", "backticks"),
        ("y ~ x # z", "Cannot read"),
        ("y ~ x - 1", "intercept"),
        ("y ~ 0 + x", "intercept"),
        ("y ~ x^2", r"inside I\(\)"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ 2", "must name a column"),
        ("y ~ gp(y)", "cannot also be an input"),
        ("log(x) ~ gp(x)", "cannot also be an input"),
        ("y ~ gp(X)", "Unknown column 'X'. Did you mean 'x'"),
        ("yy ~ x", "Unknown column 'yy'. Did you mean 'y'"),
        ("y ~ np.log(x)", "Unknown function 'np.log'. Did you mean 'log'"),
        ("y ~ s(x)", "Unknown function 's'.*'gp'"),
        ("y ~ log(x, 2)", "one argument"),
        ("y ~ log(z)", r"log\(z\) is infinite or undefined in \d+ rows"),
        ("y ~ gp()", "one or more"),
        ("y ~ gp(x, x)", "different inputs"),
        ("y ~ gp(g)", "'g' holds text or categories"),
        ("g ~ x", "'g' holds text or categories"),
        ("y ~ gp(x):g", "'g' holds text.*by= of a gp"),
        ("y ~ gp(x):C(k)", "by=g"),
        ("y ~ gp(x):gp(z)", r"gp\(a, b\)"),
        ("y ~ z:gp(x, by=g)", "has no by="),
        ("y ~ gp(gp(x))", "cannot be used this way"),
        ("y ~ gp(x, kernel='matern')", "Unknown kernel 'matern'.*'rbf'"),
        ("y ~ gp(x, lenghtscale=1)", "Did you mean 'lengthscale'"),
        ("y ~ gp(x, period=1, period=2)", "twice"),
        ("y ~ gp(x, lengthscale=-1)", "lengthscale= must be a positive number"),
        ("y ~ gp(x, amplitude=0)", "amplitude= must be a positive number"),
        ("y ~ gp(x, period='7D')", "period= must be a positive number"),
        ("y ~ gp(x, z, lengthscale=[1, 2, 3])", "each of the 2 inputs"),
        ("y ~ gp(x, z, period=1)", "one input"),
        ("y ~ gp(x, z, shared=True, lengthscale=1)", "Use one"),
        ("y ~ gp(x, z, adaptive=True)", "Only a gp.. of one input"),
        ("y ~ gp(x, adaptive=1)", "True or False"),
        ("y ~ gp(x, basis='full')", "Unknown basis"),
        ("y ~ gp(x, by=log(x))", "name of a column"),
        ("y ~ gp(x, by=z)", "identifier"),
        ("y ~ (h | g)", "'h' holds text"),
        ("y ~ (0 + x | g)", "intercept"),
        ("y ~ (x:z | g)", r"I\(a \* b\)"),
        ("y ~ (gp(x, z) | g)", "one input"),
        ("y ~ (gp(x) | g) + (gp(z) | g)", "only one gp"),
        ("y ~ (1 | g + h)", "names its columns"),
        ("y ~ (1 | z/g)", "identifier"),
        pytest.param("y ~ " + "*".join(f"x{j}" for j in range(40)), "limit of 2,000", id="2^40"),
        pytest.param("y ~ " + "x + " * 50_000 + "z", "2,000", id="long"),
        pytest.param("y ~ I(" + "-" * 5000 + "x)", "too deeply", id="deep"),
        pytest.param(f"y ~ I(x * {10**400})", "Cannot read", id="huge number"),
        (None, "must be a string"),
    ],
)
def test_a_mistake_in_the_formula_is_named(formula, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bqr.Model(formula, DATA)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (DATA, {"quantiles": 90}, "between 0 and 1; got 90.*0.9"),
        (DATA, {"quantiles": [0.5, 1]}, "between 0 and 1"),
        (DATA, {"quantiles": 0}, "between 0 and 1"),
        (DATA, {"quantiles": np.nan}, "between 0 and 1"),
        (DATA, {"quantiles": []}, "at least one quantile"),
        (DATA, {"quantiles": [0.5, 0.5]}, "twice"),
        (DATA, {"quantiles": "median"}, "must be a number"),
        (DATA, {"calibrate": "no"}, "True or False"),
        (DATA.assign(x=x.mask(k == 0, np.inf)), {}, r"'x' has \d+ infinite values"),
        (DATA.assign(y=noise.mask(k == 0, -np.inf)), {}, r"'y' has \d+ infinite values"),
        (DATA[:0], {}, "empty"),
        (DATA[:3], {}, "Too few rows: got 3"),
        (DATA.assign(x=np.nan), {}, "Every row has a missing value, in 'x'"),
        (DATA.assign(x=2), {}, "'x' is constant"),
        (DATA.assign(g="a"), {}, "'g' is constant"),
        (pd.concat([DATA, x], axis=1), {}, "several columns named 'x'"),
        ({"x": [1, 2], "y": [1]}, {}, "one length"),
        (DATA.to_numpy(), {}, "DataFrame"),
        ("data.csv", {}, "read_table"),
    ],
)
def test_a_mistake_in_the_model_is_named(data, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bqr.Model("y ~ gp(x) + g", data, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"method": "gibs"}, "Did you mean 'gibbs'"), ({"tolerence": 1}, "Did you mean 'tolerance'")],
)
def test_a_mistake_in_fitting_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        bqr.Model("y ~ x", DATA).fit(**options)


@pytest.mark.parametrize("place", ["y ~ {}", "{} ~ x", "y ~ I({})", "y ~ gp(x, period={})"])
def test_a_formula_never_runs_code(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in [
        "open('made', 'w')",
        "x.to_csv('made')",
        "__import__('pathlib').Path('made').touch()",
        "(lambda: open('made', 'w'))()",
        "[open('made', 'w') for i in x]",
        "f\"{open('made', 'w')}\"",
        "`open`('made', 'w')",
        "x[open('made', 'w')]",
    ]:
        with pytest.raises(ValueError, match=r"Cannot read the formula|Unknown function"):
            bqr.Model(place.format(code), DATA)
    assert not list(tmp_path.iterdir())


PIECES = [*"xzgk1()+-*:/^|,=`'[]. ", "gp(", "C(", "I(", "log(", "by=", "period=", "kernel=", "2.5"]


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.sampled_from(["{}", "gp(x, {})", "I({})"]), st.lists(st.sampled_from(PIECES), max_size=6))
def test_any_text_is_a_model_or_a_clear_error(place, pieces):
    formula = "y ~ " + place.format("".join(pieces))
    try:
        assert bqr.Model(formula, DATA).formula == formula
    except (ValueError, TypeError) as error:
        # The package's own errors are whole sentences, and Python's are not.
        assert str(error).endswith(".")
