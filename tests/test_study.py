import json
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bqr

NEW = pd.DataFrame({"x": [0.1, 0.3, 0.6, 0.9]})
TAUS = [0.25, 0.75]


def truth(tau, rows):
    return 2 * rows["x"] + (0.3 + rows["x"]) * stats.norm.ppf(tau)


def generate(rng):
    rows = pd.DataFrame({"x": rng.uniform(size=80)})
    return rows.assign(y=truth(rng.uniform(size=80), rows))


def run(**changes):
    settings = {"generate": generate, "truth": truth, "new": NEW, "models": "y ~ x"}
    return bqr.simulation_study(**settings | {"quantiles": TAUS, "replicates": 4} | changes)


def scores(study):
    return study.scores.drop(columns="seconds")


@pytest.fixture
def fits(monkeypatch):
    """Every fit that is made, in order."""
    made, fit = [], bqr.Model.fit
    monkeypatch.setattr(bqr.Model, "fit", lambda *a, **k: made.append(fit(*a, **k)) or made[-1])
    return made


def test_every_interval_is_scored_as_by_hand(fits):
    kinds = ["pointwise", "simultaneous", "contrast", "spread"]
    summary = run(intervals=kinds, replicates=8, ci_prob=0.6).summary().set_index("interval")
    low, high = (truth(tau, NEW).to_numpy() for tau in TAUS)
    a, b = NEW[:2], NEW[2:].reset_index(drop=True)
    cases = {
        "pointwise": (high, lambda fit: fit.predict(NEW, 0.6)[4:]),
        "simultaneous": (high, lambda fit: fit.predict(NEW, 0.6, simultaneous=True)[4:]),
        "contrast": (high[:2] - high[2:], lambda fit: fit.contrast(a, b, ci_prob=0.6)[2:]),
        "spread": (high - low, lambda fit: fit.spread(NEW, *TAUS, ci_prob=0.6)),
    }
    for kind, (true, tabulate) in cases.items():
        tables = [tabulate(fit) for fit in fits]
        mean, lower, upper = (np.array([t[c] for t in tables]) for c in ("mean", "lower", "upper"))
        held = (lower <= true) & (true <= upper)
        share = held.all(axis=1) if kind == "simultaneous" else held.mean(axis=1)
        squared = ((mean - true) ** 2).mean(axis=1)
        penalty = np.abs(true - np.clip(true, lower, upper)) * 2 / 0.4
        expected = {
            "replicates": 8,
            "coverage": share.mean(),
            "coverage_se": stats.sem(share.astype(float)),
            "rmse": np.sqrt(squared.mean()),
            "rmse_se": stats.sem(squared) / (2 * np.sqrt(squared.mean())),
            "bias": (mean - true).mean(),
            "width": (upper - lower).mean(),
            "interval_score": (upper - lower + penalty).mean(),
        }
        assert summary.loc[[kind], list(expected)].iloc[-1].to_dict() == pytest.approx(expected)
    assert summary.loc["spread", ["tau", "upper_tau"]].tolist() == TAUS


def test_error_of_a_median_agrees_with_theory():
    study = run(
        generate=lambda rng: {"y": rng.normal(size=400)},
        truth=lambda tau, rows: 0.0,
        models={"formula": "y ~ 1", "calibrate": False},
        quantiles=0.5,
        replicates=100,
    )
    cell = study.summary().iloc[0]
    assert abs(cell["rmse"] - np.sqrt(np.pi / 2 / 400)) < 3 * cell["rmse_se"] < 0.02


def test_models_get_their_options_and_the_same_samples(fits):
    study = run(models=["y ~ x", {"formula": "y ~ x", "method": "vb", "calibrate": False}])
    assert [fit.method for fit in fits[:2]] == ["collapsed_vb", "vb"]
    assert list(study.summary()["model"].unique()) == [
        "y ~ x",
        "y ~ x, calibrate=False, method='vb'",
    ]
    for fit in fits[2:4]:
        np.testing.assert_array_equal(fit.predict()["x"][:80], study.sample(1)["x"])
    assert not study.sample(1).equals(study.sample(2))
    assert not study.sample(1).equals(run(random_seed=1).sample(1))


def test_a_failed_replicate_is_reported_and_retried(tmp_path, fits):
    whole, path = run(), tmp_path / "study.jsonl"

    def flaky(rng):
        data = generate(rng)
        if data.equals(whole.sample(0)):
            raise OSError("disk gone")
        return data

    with pytest.warns(bqr.BqrWarning, match="1 of 4 fits failed.*replicate 0.*disk gone"):
        study = run(generate=flaky, checkpoint=path)
    assert study.failures.to_numpy().tolist() == [[0, "y ~ x", "OSError: disk gone"]]
    assert scores(study).equals(scores(whole)[2:].reset_index(drop=True))
    assert set(study.summary()["replicates"]) == {3}
    fits.clear()
    assert scores(run(checkpoint=path)).equals(scores(whole))
    assert len(fits) == 1


def test_an_interrupted_study_resumes_past_a_torn_line(tmp_path, fits):
    path = tmp_path / "study.jsonl"

    def interrupted(rng):
        if len(fits) == 3:
            raise KeyboardInterrupt
        return generate(rng)

    with pytest.raises(KeyboardInterrupt):
        run(generate=interrupted, checkpoint=path)
    path.write_bytes(path.read_bytes()[:-20])
    resumed = run(checkpoint=path, replicates=6)
    assert len(fits) == 3 + 4
    assert scores(resumed).equals(scores(run(replicates=6)))
    assert len([json.loads(line) for line in path.read_text().splitlines()]) == 1 + 6
    assert run(checkpoint=path, replicates=2).scores.equals(resumed.scores[:4])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"random_seed": 1}, "random_seed"),
        ({"models": {"y ~ x": {"formula": "y ~ x", "calibrate": False}}}, "models"),
        ({"quantiles": [0.25, 0.8]}, "quantiles"),
        ({"ci_prob": 0.9}, "ci_prob"),
        ({"intervals": "spread"}, "intervals"),
        ({"new": NEW / 2}, "new"),
        ({"truth": lambda tau, rows: truth(tau, rows) + 0.01}, "truth"),
        ({"generate": lambda rng: generate(rng)[:70]}, "samples"),
    ],
)
def test_another_study_is_refused(tmp_path, change, named):
    path = tmp_path / "study.jsonl"
    run(checkpoint=path, replicates=2)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"another study.*{named}"):
        run(checkpoint=path, **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [b"x,y\n1,2\n", b"notes", b"[1]\n", b"{}\n", b"\x80\x04K.\n"])
def test_another_kind_of_file_is_left_alone(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not the checkpoint"):
        run(checkpoint=path)
    assert path.read_bytes() == content


def test_warnings_from_threads_are_counted_and_given_once():
    def gappy(rng):
        return generate(rng).assign(y=lambda rows: rows["y"].mask(rows.index == 0))

    with ThreadPoolExecutor(3) as pool, pytest.warns(bqr.BqrWarning) as caught:
        run(generate=gappy, replicates=9, executor=pool)
    (warning,) = caught
    assert "9 of 9 fits" in str(warning.message)
    assert "Dropped 1 of 80 rows for missing values in 'y'. (×9)" in str(warning.message)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"replicates": 1}, ValueError, "at least 2"),
        ({"models": []}, ValueError, "at least one model"),
        ({"models": ["y ~ x", "y ~ x"]}, ValueError, "twice"),
        ({"models": [{"method": "vb"}]}, TypeError, "give a formula"),
        ({"models": {"formula": "y ~ x", "quantiles": 0.5}}, ValueError, "sets 'quantiles'"),
        ({"models": "y ~ z"}, ValueError, "4 of 4 fits failed.*Unknown column 'z'"),
        ({"intervals": "contrasts"}, ValueError, "Did you mean 'contrast'"),
        ({"intervals": "spread", "quantiles": 0.5}, ValueError, "two quantiles"),
        ({"truth": lambda tau, rows: [1, 2]}, ValueError, "4 finite numbers"),
        ({"generate": NEW}, TypeError, "must be functions"),
        ({"new": NEW[:0]}, ValueError, "empty"),
        ({"executor": 4}, TypeError, "get_executor"),
        ({"checkpoint": "no/such/folder/file"}, ValueError, "folder that exists"),
    ],
)
def test_mistakes_name_their_cause(change, error, message):
    with pytest.raises(error, match=message):
        run(**change)


def test_plot_shows_the_summary_and_keeps_names_as_text():
    study = run(models={"_a $1 $2": "y ~ x", "flat": "y ~ 1"})
    ax = study.plot("rmse")
    ax.figure.canvas.draw()
    drawn = np.concatenate([bars.lines[0].get_ydata() for bars in ax.containers])
    np.testing.assert_allclose(drawn.astype(float), study.summary()["rmse"])
    assert ax.get_legend().get_texts()[0].get_text().endswith(r"_a \$1 \$2")
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="Did you mean 'coverage'"):
        study.plot("cover")


def test_a_study_takes_a_censored_response_in_clusters():
    def censored_pairs(rng):
        y = np.repeat(rng.normal(size=100), 2) + 0.1 * rng.normal(size=200)
        return {"y": np.minimum(y, 0.5), "seen": y < 0.5, "pair": np.arange(200) // 2}

    rows = {"formula": "Surv(y, seen) ~ 1"}
    named = {"rows": rows, "pairs": rows | {"cluster": "pair"}}
    study = bqr.simulation_study(censored_pairs, lambda *_: 0.0, {"x": [0]}, named, replicates=3)
    table = study.summary()
    assert table["rmse"].max() < 0.3
    assert table["width"][1] / table["width"][0] == pytest.approx(2**0.5, rel=0.2)
