"""Features drawn at random and combined on small tables, whose true median is known."""

import numpy as np
import pandas as pd
import pytest

import bqr

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
RESPONSES = ["y", "Surv(right, seen)", "censored(left, status)", "between(low, high)"]
CURVES = ["x", "gp(x)", "gp(x, monotone='increasing')"]
GROUPS = ["", "", " + (1 | g)", " + (x | g)", " + C(h)"]
ARGUMENTS = {"weights": "count", "cluster": "site", "serial": "t", "sampling_weights": "w"}


def table(rng):
    rows = int(rng.integers(20, 150))
    x, g = rng.uniform(size=rows), rng.permutation(rows) % rng.choice([4, rows // 2])
    median = 2 * x + 0.3 * np.sin(5 * x) + 0.2 * rng.normal(size=rows)[g]
    y = median + (0.3 + 0.3 * x) * rng.standard_t(6, rows)
    top, bottom = rng.normal([[1.7], [0.4]], 0.5 * rng.integers(2), (2, rows))
    data = pd.DataFrame({"x": x, "g": g, "h": g % 2, "median": median, "y": y})
    return data.assign(
        right=np.minimum(y, top),
        seen=y < top,
        left=np.maximum(y, bottom),
        status=np.where(y < bottom, "left", "none"),
        low=np.floor(2 * y) / 2,
        high=np.floor(2 * y) / 2 + 0.5,
        count=rng.integers(1, 3, rows),
        w=rng.uniform(1, 4, rows),
        site=rng.permutation(rows) % (rows // 4),
        t=np.arange(rows),
    )


def assert_near_the_data(fit, data):
    found = fit.predict(data)
    assert np.isfinite(found[["mean", "sd", "lower", "upper"]]).all(axis=None)
    assert (found["sd"] > 0).all()
    low, high = data["y"].min(), data["y"].max()
    assert found["mean"].between(low - (high - low), high + (high - low)).all()
    errors = found.loc[found["tau"] == 0.5, "mean"].to_numpy() - data["median"]
    assert np.sqrt(np.mean(errors**2)) < data["y"].std()


@pytest.mark.parametrize("seed", range(32))
def test_the_default_fit_is_finite_and_near_the_data(seed):
    rng = np.random.default_rng(seed)
    data, formula = table(rng), f"{RESPONSES[seed % 4]} ~ {rng.choice(CURVES)}{rng.choice(GROUPS)}"
    how = {name: column for name, column in ARGUMENTS.items() if rng.random() < 0.35}
    fit = bqr.Model(formula, data, [0.2, 0.5, 0.8], **how).fit(progressbar=False, random_seed=0)
    assert_near_the_data(fit, data)


@pytest.mark.parametrize("seed", range(12))
def test_the_papers_model_is_finite_and_near_the_data_in_every_engine(seed):
    rng = np.random.default_rng([seed, 1])
    data, formula = table(rng), f"{RESPONSES[seed % 4]} ~ {rng.choice(CURVES)}{rng.choice(GROUPS)}"
    model = bqr.Model(formula, data, 0.5, calibrate=False, weights=rng.choice([None, "count"]))
    for method in ("collapsed_vb", "vb"):
        fit = model.fit(method, progressbar=False, random_seed=0)
        assert fit.converged
        assert_near_the_data(fit, data)
    options = {"draws": 30, "tune": 10, "chains": 2, "thin": 1}
    assert_near_the_data(model.fit("gibbs", progressbar=False, random_seed=0, **options), data)
