"""What a fit answers at the rows of a Dask DataFrame."""

import warnings
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from matplotlib.figure import Figure

import bqr


def make(rows, seed):
    rng = np.random.default_rng(seed)
    x, site = np.sort(rng.uniform(0, 1, rows)), rng.integers(0, 8, rows)
    table = pd.DataFrame({"x": x, "kind": np.where(x > rng.uniform(0.3, 0.7, rows), "b", "a")})
    table["site"] = [f"s{k}" for k in site]
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, rows), "D")
    table["y"] = np.exp(np.sin(4 * x) + 0.1 * site + rng.normal(0, 0.2, rows))
    return table


NEW = make(24, 1).set_axis(pd.Index(np.arange(24) * 3, name="id"))
NEW.loc[6, "x"], NEW.loc[9, "kind"], NEW.loc[12, "y"] = np.nan, None, np.nan
NEW.loc[[30, 69], "site"] = "new", "newer"
NEW["limit"] = np.linspace(0.5, 3, 24)
# An empty partition, one that lacks a level, and one whose only row is incomplete.
CUTS = [0, 0, 2, 3, 8, 8, 24]


def on_dask(table, cuts=CUTS):
    parts = [table.iloc[a:b] for a, b in pairwise(cuts)]
    return dd.from_map(lambda part: part, parts, meta=table.iloc[:0])


@pytest.fixture(scope="module")
def fit():
    formula = "log(y) ~ gp(x) + kind + day + (1 | site)"
    return bqr.Model(formula, make(200, 0), [0.1, 0.5, 0.9]).fit(random_seed=0)


@pytest.fixture(scope="module")
def paper():
    model = bqr.Model("y ~ x + (1 | site)", make(100, 0), [0.2, 0.8], calibrate=False)
    return model.fit(random_seed=0)


QUESTIONS = {
    "predict": lambda fit, new: fit.predict(new, 0.8),
    "levels": lambda fit, new: fit.predict(new, quantiles=[0.3, 0.99], scale="response"),
    "population": lambda fit, new: fit.predict(new.drop(columns="site"), quantiles=0.5),
    "interval": lambda fit, new: fit.prediction_interval(new),
    "centile": lambda fit, new: fit.centile(new),
    "one threshold": lambda fit, new: fit.exceedance(new, 0.5),
    "thresholds": lambda fit, new: fit.exceedance(new, 2 * new["limit"], scale="response"),
    "derivative": lambda fit, new: fit.derivative(new, "x"),
    "spread": lambda fit, new: fit.spread(new),
    "effects": lambda fit, new: fit.effects(new),
}


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_the_answer_is_the_table_that_pandas_gets(fit, ask):
    lazy, expected = ask(fit, on_dask(NEW)), ask(fit, NEW)
    found = lazy.compute(scheduler="sync")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-7)
    assert list(map(str, lazy.dtypes)) == list(map(str, found.dtypes))


def test_nothing_is_computed_until_it_is_asked_for_and_then_once(fit):
    reads = []
    lazy = dd.from_map(lambda k: reads.append(k) or NEW, [0, 1], meta=NEW.iloc[:0])
    answer = fit.predict(lazy)
    assert not reads
    assert len(answer.compute(scheduler="sync")) == 3 * 2 * len(NEW)
    assert sorted(reads) == [0, 1]


def test_an_answer_with_one_block_joins_its_table(fit):
    table = dd.from_pandas(NEW, npartitions=3)
    joined = table.assign(z=fit.centile(table)["z"]).compute()
    np.testing.assert_allclose(joined["z"], fit.centile(NEW)["z"])


def test_parquet_goes_in_and_out_with_an_input_as_its_index(fit, tmp_path):
    table = NEW.dropna().astype({"kind": "category"}).set_index("x")
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path / "in")
    fit.predict(dd.read_parquet(tmp_path / "in")).to_parquet(tmp_path / "out", write_index=False)
    found = dd.read_parquet(tmp_path / "out").compute()
    np.testing.assert_allclose(found[["x", "mean"]], fit.predict(table)[["x", "mean"]])


def test_a_formula_with_no_input_answers_for_every_row(tmp_path):
    dd.from_pandas(NEW[["x"]], npartitions=3).to_parquet(tmp_path)
    flat = bqr.Model("y ~ 1", make(50, 0)).fit()
    assert len(flat.predict(dd.read_parquet(tmp_path)).compute()) == len(NEW)


def test_mistakes_that_need_no_data_are_found_at_once(fit):
    lazy = on_dask(NEW)
    with pytest.raises(ValueError, match=r"Unknown column 'x'.*'limit'"):
        fit.predict(lazy.drop(columns="x"))
    with pytest.raises(ValueError, match="ci_prob"):
        fit.predict(lazy, 95)
    with pytest.raises(TypeError, match="one number or a column"):
        fit.exceedance(lazy, np.ones(24))
    with pytest.raises(TypeError, match="the rows are not"):
        fit.exceedance(NEW, lazy["limit"])
    with pytest.raises(TypeError, match="got its Series"):
        fit.predict(lazy["x"])
    answer = fit.predict(lazy.assign(kind="c"))
    with pytest.raises(ValueError, match="levels that the fit has not seen"):
        # Threads would outlive the error, and upset the next test's warning filters.
        answer.compute(scheduler="synchronous")


def test_a_warning_that_needs_no_data_is_given_at_once_and_not_again(fit):
    with pytest.warns(bqr.BqrWarning, match="is read on the scale"):
        answer = fit.exceedance(on_dask(NEW), 30.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bqr.BqrWarning)
        answer.compute()


def test_a_workers_warning_is_sent_to_the_client(paper):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
    with (
        Client(processes=False, protocol="tcp", **settings) as client,
        pytest.warns(bqr.BqrWarning, match="central one"),
    ):
        found = paper.prediction_interval(on_dask(NEW)).compute()
        assert len(client.get_events("warn")) == 1
        pd.testing.assert_frame_equal(found, paper.prediction_interval(NEW), check_dtype=False)


def test_a_fit_on_dask_shows_its_sample_and_saves_it_only_with_its_data(tmp_path):
    table = make(200, 2)[["x", "y"]]
    made = bqr.Model("y ~ x", dd.from_pandas(table, npartitions=2)).fit()
    made.save(tmp_path / "with.nc")
    made.save(tmp_path / "without.nc", include_data=False)
    fit, bare = bqr.load(tmp_path / "with.nc"), bqr.load(tmp_path / "without.nc")
    ax = fit.plot(ax=Figure().subplots())
    assert "a sample" in ax.get_title()
    np.testing.assert_allclose(np.sort(ax.collections[-1].get_offsets()[:, 1]), np.sort(table["y"]))
    assert "a sample" in fit.plot_calibration(ax=Figure().subplots()).get_title()
    assert "misses the data" in " ".join(fit.diagnose())
    assert "a sample" not in bare.plot(ax=Figure().subplots()).get_title()
    with pytest.raises(ValueError, match="made on Dask"):
        fit.predict()


REFUSED = {
    "simultaneous=True": lambda fit, new: fit.predict(new, simultaneous=True),
    "wide=": lambda fit, new: fit.predict(new, wide=True),
    "predict_draws": lambda fit, new: fit.predict_draws(new),
    "simulate": lambda fit, new: fit.simulate(new),
    "contrast": lambda fit, new: fit.contrast(NEW, new),
    "calibration": lambda fit, new: fit.calibration(new),
    "at=": lambda fit, new: fit.plot(at=new),
    "GPQuantileRegressor": lambda _, new: bqr.GPQuantileRegressor().fit(NEW[["x"]], new["y"]),
    "LinearQuantileRegressor": lambda _, new: bqr.baselines.LinearQuantileRegressor().fit(
        new[["x"]].values, NEW["y"]
    ),
    "pinball_loss": lambda _, new: bqr.pinball_loss(new["y"], 0.0, 0.5),
    "A dict of columns": lambda fit, new: fit.predict({"x": new["x"]}),
    "weights= of a table in memory": lambda _, new: bqr.Model("y ~ x", NEW, weights=new["limit"]),
    "prior_draws": lambda _, new: bqr.Model("y ~ 1", make(20, 0)).prior_draws(new),
    "simulation_study": lambda _, new: bqr.simulation_study(make, make, new, ["y ~ x"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_all_rows_is_refused_by_name_and_computes_nothing(fit, name):
    with (
        dask.config.set(scheduler=lambda *_, **__: pytest.fail("The table was computed.")),
        pytest.raises(TypeError, match=f"{name} needs all its rows in one place"),
    ):
        REFUSED[name](fit, on_dask(NEW))
