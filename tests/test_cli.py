import io
import os
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import bqr
from bqr._cli import main

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.uniform(0, 1, 90).round(4), "w": np.arange(90) % 3 + 1})
DATA["y"] = (np.sin(5 * DATA["x"]) + RANDOM.normal(0, 0.2, 90)).round(4)
FIT = ["fit", "data.csv", "y ~ gp(x)"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_csv("data.csv", index=False)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        found = main(arguments)
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def test_the_demo_writes_its_results(run):
    printed = run("demo")
    assert "accel ~ gp(times)" in printed.out
    assert not printed.err
    summary = pd.read_csv("bqr-demo/summary.csv")
    np.testing.assert_allclose(summary["share_below"], summary["tau"], atol=0.05)
    assert len(pd.read_csv("bqr-demo/predictions.csv")) == 3 * 133
    assert matplotlib.image.imread("bqr-demo/fit.png").std() > 0.05


def test_fit_and_predict_give_what_the_library_gives(run):
    DATA.to_csv("data.csv", index=False, sep=";", decimal=",")
    flags = "--quantiles 0.8 0.2 --method vb --no-calibrate --weights w --seed 3 --ci-prob 0.5"
    run(*FIT, *flags.split(), "--out", "a/b")
    model = bqr.Model("y ~ gp(x)", DATA, [0.2, 0.8], calibrate=False, weights="w")
    fit = model.fit("vb", random_seed=3)
    printed = run("predict", "a/b/fit.nc", "data.csv", "--ci-prob", "0.5").out
    assert printed == Path("a/b/predictions.csv").read_text()
    expected = fit.predict(ci_prob=0.5).reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed)), expected)
    np.testing.assert_allclose(bqr.load("a/b/fit.nc").predict_draws(), fit.predict_draws())


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ C(w)", "y ~ (1 | w)"])
@pytest.mark.parametrize("flags", [[], ["--quantiles", "0.5"]])
def test_a_formula_with_no_curve_still_gets_a_picture(run, formula, flags):
    run("fit", "data.csv", formula, *flags)
    assert matplotlib.image.imread("bqr-fit/fit.png").std() > 0.02


@pytest.mark.parametrize(
    "declared", [{"cluster": "g"}, {"serial": "t"}, {"sampling_weights": "w", "cluster": "g"}]
)
def test_the_sampling_reaches_the_model(run, declared):
    table = DATA.assign(g=np.arange(90) // 6, t=np.arange(90), staff=["1"] * 89 + ["pending"])
    table["y"] += np.sin(table["g"]).round(2)
    table.to_csv("data.csv", index=False)
    flags = [f"--{name.replace('_', '-')}={column}" for name, column in declared.items()]
    run(*FIT, "--quantiles", "0.5", "--seed", "0", *flags)
    expected = bqr.Model("y ~ gp(x)", table, **declared).fit(random_seed=0).predict()
    found = pd.read_csv(io.StringIO(run("predict", "bqr-fit/fit.nc", "data.csv").out))
    np.testing.assert_allclose(found[["mean", "sd"]], expected[["mean", "sd"]])


@pytest.mark.parametrize(
    ("response", "flags"),
    [("censored(lab, lab_status)", ["--censored", "lab"]), ("Surv(top, seen)", [])],
)
def test_a_censored_response_from_a_file_with_no_names(run, response, flags):
    table = DATA.assign(top=DATA["y"].clip(upper=0.9), seen=DATA["y"] < 0.9)
    table["lab"] = table["top"].astype(str).where(table["seen"], ">0.9")
    table.assign(x=table["x"].astype(str) + "*").to_csv("data.csv.gz", index=False, header=False)
    flags = [*flags, "--flags", "*", "--quantiles", "0.5", "--seed", "0", "--names", *table]
    run("fit", "data.csv.gz", f"{response} ~ x", *flags)
    expected = bqr.Model("Surv(top, seen) ~ x", table).fit(random_seed=0).predict()
    np.testing.assert_allclose(pd.read_csv("bqr-fit/predictions.csv")["mean"], expected["mean"])


def test_a_file_with_no_group_gets_the_population(run):
    fit = bqr.Model("y ~ x + (1 | g)", DATA.assign(g=list("abcdef") * 15)).fit(random_seed=0)
    fit.save("fit.nc")
    found = pd.read_csv(io.StringIO(run("predict", "fit.nc", "data.csv").out))
    np.testing.assert_allclose(found["mean"], fit.predict(DATA)["mean"])


def test_a_fit_with_no_inputs_predicts_each_row(run):
    bqr.Model("y ~ 1", DATA).fit().save("fit.nc")
    assert len(run("predict", "fit.nc", "data.csv").out.splitlines()) == 1 + len(DATA)


def test_gaps_give_a_plain_warning_and_an_empty_prediction(run):
    DATA.assign(x=DATA["x"].mask(DATA.index == 1, -999)).to_csv("data.csv", index=False)
    printed = run(*FIT, "--missing", "-999")
    assert printed.err == "bqr: warning: Dropped 1 of 90 rows for missing values in 'x'.\n"
    lines = run("predict", "bqr-fit/fit.nc", "data.csv", "--missing", "-999").out.splitlines()
    assert lines[2] == ",0.05,,,,,False"


@pytest.mark.parametrize(
    ("labels", "written"),
    [(["007", "A", "B"], "007"), (["1.50", "A", "B"], "1.50"), ([1, 2, 3], "1.0")],
)
def test_labels_keep_their_meaning_in_a_new_file(run, labels, written):
    fit = bqr.Model("y ~ (1 | g)", DATA.assign(g=labels * 30)).fit()
    fit.save("fit.nc")
    Path("new.csv").write_text(f"g,other\n{written},1\n")
    found = pd.read_csv(io.StringIO(run("predict", "fit.nc", "new.csv").out))
    assert found["sd"].item() == pytest.approx(fit.predict({"g": labels[0]})["sd"].item())


def test_a_spreadsheet_finds_no_formula(run):
    labels = ["=1+1", "@a", "-b", "+c", "a\r=1", "é, $d$"]
    table = DATA.assign(**{"=g": labels * 15, "x": -DATA["x"]})
    table.to_parquet("data.parquet")
    run("fit", "data.parquet", "y ~ x + `=g`")
    found = pd.read_csv("bqr-fit/predictions.csv")
    assert list(found["'=g"][:6]) == ["'=1+1", "'@a", "'-b", "'+c", "a\n=1", "é, $d$"]
    np.testing.assert_allclose(found["x"][:90], table["x"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required"),
        (["fit", "data.csv"], "FORMULA"),
        (["fit", "absent.csv", "y ~ x"], "no file"),
        (["fit", "data.csv", "y ~ gp(xx)"], "Did you mean 'x'"),
        (["fit", "dates.csv", "y ~ day"], "--dayfirst for day, month, year or --no-dayfirst"),
        ([*FIT, "--quantiles", "90"], "write 0.9"),
        ([*FIT, "--quantiles", "0.1,0.9"], "--quantiles"),
        ([*FIT, "--method", "mcmc"], "Unknown method"),
        ([*FIT, "--ci-prob", "95"], "--ci-prob must lie"),
        ([*FIT, "--weights", "count"], "Unknown column 'count'"),
        ([*FIT, "--sampling-weights", "w", "--no-calibrate"], "--sampling-weights adjusts"),
        ([*FIT, "--cluster", "w", "--no-calibrate"], "and --no-calibrate has none"),
        (["fit", "marks.csv", "lead ~ 1"], "Pass --censored 'lead' to"),
        (["fit", "marks.csv", "flow ~ 1"], "Pass --flags '#' --flags '*' to"),
        ([*FIT, "--names", "x"], "--names has 1 names"),
        ([*FIT, "--sheet", "a"], "--sheet does not apply"),
        ([*FIT, "--out", "data.csv"], "another --out"),
        (["fit", "predictions.csv", "y ~ x", "--out", "."], "would replace"),
        (["predict", "data.csv", "data.csv"], "not a saved bqr fit"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, cause):
    Path("dates.csv").write_text("day,y\n01/02/2024,1\n05/03/2024,2\n04/07/2024,3\n")
    Path("marks.csv").write_text("lead,flow\n<1,1*\n2,2#\n3,3\n")
    DATA.to_csv("predictions.csv", index=False)
    printed = run(*arguments, status=2)
    (line,) = printed.err.splitlines()
    assert line.startswith("bqr: error: ")
    assert cause in line
    assert not printed.out
    assert not Path("bqr-fit").exists()


def test_a_new_process_predicts_and_stops_quietly_when_its_reader_leaves():
    bqr.Model("y ~ gp(x)", DATA).fit().save("fit.nc")
    pd.concat([DATA] * 100).to_csv("data.csv", index=False)
    with subprocess.Popen(
        [sys.executable, "-m", "bqr", "predict", "fit.nc", "data.csv"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(bqr.__file__).parents[1])},
    ) as process:
        assert process.stdout.readline().strip() == b"x,tau,mean,sd,lower,upper,extrapolated"
        process.stdout.close()
        assert process.stderr.read() == b""


def write_parts(table=DATA):
    Path("parts").mkdir()
    for k, rows in enumerate([slice(0, 40), slice(0, 0), slice(40, None)]):
        table[rows].set_index("x").to_parquet(f"parts/{k}.parquet")
    Path("parts/_SUCCESS").touch()
    Path("parts/.0.parquet.crc").touch()


def test_fit_takes_a_folder(run):
    write_parts()
    assert "at a sample" in run("fit", "parts", "y ~ x", "--seed", "0").out
    expected = bqr.Model("y ~ x", DATA, [0.05, 0.5, 0.95]).fit(random_seed=0).predict()
    found = pd.read_csv("bqr-fit/predictions.csv").sort_values(["tau", "x"])
    np.testing.assert_allclose(found["mean"], expected.sort_values(["tau", "x"])["mean"])


def test_predict_reads_a_folder_with_columns_in_its_names_and_its_index(run):
    table = DATA.assign(g=["007", "A", "B"] * 30)
    fit = bqr.Model("y ~ x + g + C(w)", table, [0.2, 0.8]).fit()
    fit.save("fit.nc")
    table.loc[3, "x"] = -999
    table.set_index("x").to_parquet("parts", partition_cols=["g", "w"])
    printed = run("predict", "fit.nc", "parts", "--missing", "-999").out
    found = pd.read_csv(io.StringIO(printed), dtype={"g": str}).sort_values(["tau", "x"])
    expected = fit.predict(table.replace(-999, np.nan)).sort_values(["tau", "x"])
    pd.testing.assert_frame_equal(
        *(t.reset_index(drop=True) for t in (found, expected)), check_dtype=False
    )


@pytest.mark.parametrize(
    ("spoil", "flags", "cause"),
    [
        (lambda: [p.unlink() for p in Path("parts").glob("*.parquet")], [], "no Parquet files"),
        (lambda: Path("parts/notes.txt").touch(), [], "this one has 'notes.txt'"),
        (lambda: Path("parts/3.parquet").write_text("x,y"), [], "3.parquet is not readable"),
        (lambda: DATA[["x"]].to_parquet("parts/3.parquet"), [], "not in '3.parquet'"),
        (list, ["--weights", "count"], "Unknown column 'count'"),
        (list, ["--sep", ";"], "--sep does not apply to a folder"),
        (list, ["--no-dayfirst"], "--dayfirst does not apply to a folder"),
        (list, ["--out", "parts/results"], "among the data"),
    ],
)
def test_a_folder_that_cannot_be_fitted_is_refused(run, spoil, flags, cause):
    write_parts()
    spoil()
    assert cause in run("fit", "parts", "y ~ x", *flags, status=2).err


def test_a_folder_asks_for_dask(run, monkeypatch):
    write_parts()
    monkeypatch.setitem(sys.modules, "dask.dataframe", None)
    assert "bqr[dask]" in run("fit", "parts", "y ~ x", status=2).err


def interrupt(*_, **__):
    raise KeyboardInterrupt


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_interrupted_fit_leaves_no_folder(run, monkeypatch):
    monkeypatch.setattr(bqr.Model, "fit", interrupt)
    run(*FIT, "--out", "a/b", status=130)
    assert not Path("a").exists()


def test_interrupted_writing_leaves_the_earlier_results(run, monkeypatch):
    Path("bqr-fit").mkdir()
    for name in ("fit.nc", "summary.csv"):
        Path("bqr-fit", name).write_text("earlier")
    before = contents()
    monkeypatch.setattr("pandas.DataFrame.to_csv", interrupt)
    run("fit", "data.csv", "y ~ 1", status=130)
    assert contents() == before


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (OSError, 2)])
def test_a_fit_is_saved_before_it_is_drawn(run, monkeypatch, fault, status):
    def fail(*_, **__):
        raise fault

    run("fit", "data.csv", "y ~ 1")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    run("fit", "data.csv", "y ~ x", status=status)
    assert bqr.load("bqr-fit/fit.nc").formula == "y ~ x"
    assert {path.name for path in Path("bqr-fit").iterdir()} == {
        "fit.nc",
        "predictions.csv",
        "summary.csv",
    }
