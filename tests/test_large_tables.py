"""Fits by sums over parts, in memory and on Dask, against the fit of all rows at once."""

import pickle
import warnings
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from numpy.testing import assert_allclose
from scipy import signal

import bqr
from bqr._data import dask_table, sampler, source
from bqr._dependence import pairs
from bqr._engines.elbo import Stopping
from bqr._stages import candidate
from bqr._terms import design

ROWS, TAUS = 9000, [0.1, 0.7]
NEW = pd.DataFrame({"x": np.tile(np.linspace(0.01, 0.99, 12), 2), "g": np.repeat([*"ab"], 12)})
# An empty partition and a tiny one. The table is sorted, so only the last has the level "rare".
CUTS = [0, 0, 3, 2500, 6000, ROWS]


def shrink(patch):
    patch.setattr(source, "ROWS_AT_HAND", 2000)
    patch.setattr(source, "ROWS_A_BLOCK", 4000)
    patch.setattr(dask_table, "ROWS_A_BLOCK", 4000)
    patch.setattr(pairs, "_MOST_TIMES", 4500)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    shrink(monkeypatch)
    with dask.config.set(scheduler="synchronous"):
        yield


def make(seed=0):
    rng = np.random.default_rng(seed)
    x, g = np.sort(rng.uniform(size=ROWS)), rng.choice([*"ab"], ROWS).astype(object)
    g[-12:], site = "rare", rng.integers(60, size=ROWS)
    y = np.sin(5 * x) + (g == "b") + 3 * (g == "rare") + (0.2 + 0.4 * x) * rng.normal(size=ROWS)
    limit = 1.3 + 1.5 * (g == "rare")
    return pd.DataFrame(
        {
            "x": x,
            "g": g,
            "y": y,
            "site": [f"s{k}" for k in site],
            "grouped": y + 0.15 * rng.normal(size=60)[site],
            "drifting": y + signal.lfilter([0.15], [1, -0.9], rng.normal(size=ROWS)),
            "w": rng.integers(4, size=ROWS),
            "time": np.minimum(y, limit),
            "event": y < limit,
        }
    )


DATA = make()


def on_dask(table, cuts=CUTS):
    parts = [table.iloc[a:b] for a, b in pairwise(cuts)]
    return dd.from_map(lambda part: part, parts, meta=table.iloc[:0])


def fit(formula, data, *, whole=False, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        if whole:
            patch.setattr(source, "ROWS_AT_HAND", ROWS)
            patch.setattr(pairs, "_MOST_TIMES", ROWS)
        model = bqr.Model(formula, data, TAUS, **arguments)
        assert model._fitter.source.at_hand.is_whole == whole
        fitted = model.fit(progressbar=False)
    assert fitted.converged
    return fitted


def assert_agree(found, expected, shift, width, new=NEW):
    found, expected = (one.predict(new.assign(site="s1")) for one in (found, expected))
    assert_allclose((found["mean"] - expected["mean"]) / expected["sd"], 0, atol=shift)
    assert_allclose(found["sd"], expected["sd"], rtol=width)


@pytest.fixture(scope="module")
def plain():
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        return fit("y ~ gp(x) + g", DATA), fit("y ~ gp(x) + g", on_dask(DATA))


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        ("y ~ gp(x) + g", {}),
        ("y ~ gp(x) + g", {"calibrate": False}),
        ("y ~ x + g", {"weights": "w"}),
        ("y ~ gp(x) + g", {"sampling_weights": "w"}),
        ("grouped ~ gp(x) + g", {"cluster": "site"}),
        ("Surv(time, event) ~ gp(x) + (1 | g)", {}),
    ],
)
def test_sums_over_partitions_give_the_fit_of_all_rows(monkeypatch, formula, arguments):
    """The mean reads every row, but an sd rests on the sample's curvature.

    About a tenth of 2,000 rows bear on one point of a curve, so an sd has the relative error
    ½/√200 = 0.035. Under sampling weights the score's variance is sampled too, which doubles the
    squared error. It needs more rows, and at the ends of a curve half as many bear on it.
    """
    # Both fits go on to the maximum, so that they differ by the sample alone.
    tight = Stopping(tolerance=0.01, max_iterations=200)
    monkeypatch.setattr(candidate.CandidateFitter, "_stopping_for", lambda *_: tight)
    if "sampling_weights" in arguments:
        monkeypatch.setattr(source, "ROWS_AT_HAND", 3000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The weights or repeats")
        whole = fit(formula, DATA, whole=True, **arguments)
        width = 0.1 * (2 * 2 / 1.5) ** 0.5 if "sampling_weights" in arguments else 0.1
        assert_agree(fit(formula, on_dask(DATA), **arguments), whole, 0.2, width)


def test_neither_the_partitions_nor_the_order_of_rows_changes_the_fit(plain):
    rare = pd.DataFrame({"x": [0.999], "g": "rare"})
    assert_agree(*plain, 1e-6, 1e-6, pd.concat([NEW, rare]))
    shuffled = on_dask(DATA.sample(frac=1, random_state=0), [0, 700, ROWS])
    assert_agree(fit("y ~ gp(x) + g", shuffled), plain[0], 1e-6, 1e-6)


def test_worker_processes_give_the_same_fit(plain, tmp_path):
    on_dask(DATA).to_parquet(tmp_path)
    with (
        dask.config.set(scheduler=None),
        Client(n_workers=1, threads_per_worker=2, dashboard_address=None),
    ):
        assert_agree(fit("y ~ gp(x) + g", dd.read_parquet(tmp_path)), plain[0], 1e-6, 1e-6)


def test_the_sample_has_the_thin_strata_whole_and_stands_for_the_table(monkeypatch):
    monkeypatch.setattr(sampler, "_SAMPLED_ROWS_A_RANGE_ROW", 100)
    skewed = DATA.assign(x=np.random.default_rng(1).pareto(1.5, ROWS))
    rows = bqr.Model("y ~ gp(x) + g", skewed)._fitter.source.rows
    sample = rows.table.assign(count=rows.counts)
    assert len(sample) < 0.5 * ROWS
    for wanted in (skewed.nlargest(15, "x"), skewed[skewed["g"] == "rare"]):
        assert_allclose(sample.loc[wanted.index, "count"], 1)
    assert_allclose(sample.groupby("g")["count"].sum(), skewed.groupby("g").size())
    for limit in (0.1, 1, 10):
        found = sample["count"][sample["x"] > limit].sum()
        assert found == pytest.approx((skewed["x"] > limit).sum(), rel=0.08)


def test_copies_of_a_row_are_sampled_one_by_one():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(3, size=ROWS), "y": rng.integers(12, size=ROWS)})
    sample = bqr.Model("y ~ x", data)._fitter.given.rows
    assert_allclose(np.bincount(sample.y.astype(int), sample.counts), np.bincount(data["y"]), 0.25)


def test_a_long_series_gets_the_bands_of_all_its_rows():
    fits = [fit("drifting ~ gp(x) + g", DATA, whole=whole, serial="x") for whole in (False, True)]
    assert_agree(*fits, 0.25, 0.12)


def test_a_large_table_in_memory_still_gives_what_needs_every_row(plain, tmp_path):
    fitted = pickle.loads(pickle.dumps(plain[0]))
    assert len(fitted.predict()) == len(TAUS) * ROWS
    fitted.save(tmp_path / "fit.nc")
    scales = bqr.load(tmp_path / "fit.nc")._record.row_scales[0]
    assert np.corrcoef(scales, 0.2 + 0.4 * DATA["x"])[0, 1] > 0.95


def test_other_engines_and_options_solve_the_same_problem():
    model = bqr.Model("y ~ gp(x) + g", DATA, 0.3, calibrate=False)
    default = model.fit()
    assert_agree(model.fit(hyperparameters="hold", tolerance=1e-3), default, 0.15, 0.1)
    assert_agree(model.fit("vb", hyperparameters=default), default, 0.6, 0.7)


def test_a_fit_on_dask_holds_a_sample_and_not_the_rows(plain):
    here, there = plain
    assert there._record.rows is None and len(there._record.sample.y) < 0.3 * ROWS
    assert_allclose(there.coefficients()["mean"], here.coefficients()["mean"], atol=1e-6)
    with pytest.raises(ValueError, match="training rows"):
        there.predict()


@pytest.mark.parametrize("rows", [300, ROWS])
def test_what_needs_all_rows_in_one_place_is_refused_by_name(rows):
    data = on_dask(DATA[:rows])
    model = bqr.Model("y ~ gp(x)", data)
    for name, call in {
        "gibbs": lambda: model.fit("gibbs"),
        "'vb'": lambda: model.fit("vb"),
        "to_pymc": model.to_pymc,
        "cross_validate": lambda: bqr.cross_validate(model),
        "serial=": lambda: bqr.Model("y ~ gp(x)", data, serial="x"),
    }.items():
        with pytest.raises(ValueError, match=f"{name}.*Dask"):
            call()
    with pytest.raises(TypeError, match="weights= must name"):
        bqr.Model("y ~ gp(x)", data, weights=np.ones(rows))


def test_faults_of_the_data_are_found_across_partitions():
    data = DATA.copy()
    data.loc[[1, 2, 8000], "x"], data.loc[[3000, 7000], "y"] = np.nan, 99999
    with pytest.warns(bqr.BqrWarning) as caught:
        bqr.Model("y ~ gp(x)", on_dask(data))
    far, dropped = sorted(str(warning.message) for warning in caught)
    assert f"Dropped 3 of {ROWS} rows" in dropped and "99999 in 2 rows" in far
    for message, table, arguments in [
        ("Every row has a missing", DATA.assign(x=np.nan), {}),
        ("Every weight is zero", DATA.assign(w=0), {"weights": "w"}),
        ("at least 3 clusters", DATA, {"cluster": "event"}),
        ("Unknown column 'v'", DATA, {"weights": "v"}),
        ("empty", DATA[:0], {}),
    ]:
        with pytest.raises(ValueError, match=message):
            bqr.Model("y ~ gp(x)", on_dask(table), **arguments)


def test_undeclared_clusters_are_found_in_a_large_table():
    for data in (DATA, on_dask(DATA)):
        with pytest.warns(bqr.BqrWarning, match="cluster='site'"):
            fit("grouped ~ gp(x) + g", data)


def test_too_many_levels_are_refused_before_the_sample_is_drawn(monkeypatch):
    monkeypatch.setattr(source, "MOST_CELLS", 50)
    monkeypatch.setattr(source, "_MOST_ROWS_FOR_CELLS", 3000)
    with pytest.raises(ValueError, match=r"60 levels.*cluster="):
        bqr.Model("y ~ x + (1 | site)", on_dask(DATA))


def test_a_table_that_changes_between_passes_is_refused():
    lengths = iter(range(ROWS, 0, -1))
    table = dd.from_map(lambda _: DATA[: next(lengths)], [0], meta=DATA[:0])
    with pytest.raises(ValueError, match="changed between two readings"):
        bqr.Model("y ~ gp(x)", table)


def test_a_table_of_many_crossed_levels_is_gathered_if_it_is_short_enough(monkeypatch):
    monkeypatch.setattr(source, "MOST_CELLS", 20)
    data = DATA.assign(a=np.arange(ROWS) % 5, b=np.arange(ROWS) % 7)
    fitter = bqr.Model("y ~ x + (1 | a/b)", on_dask(data))._fitter
    assert fitter.source.at_hand.is_whole and len(fitter.source.rows.y) == ROWS


def test_only_a_method_that_holds_all_rows_meets_the_limit_on_feature_values(monkeypatch):
    monkeypatch.setattr(design, "MOST_FEATURE_ENTRIES", 3 * ROWS)
    model = bqr.Model("y ~ gp(x) + g", DATA)
    with pytest.raises(ValueError, match=r"9,000 rows need 54,000 feature values.*fewer rows"):
        model.fit("gibbs")
    assert model.fit().converged
