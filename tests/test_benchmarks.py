import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("RSCRIPT", "no-such-program")
    return importlib.import_module


def test_each_scenario_splits_its_samples_at_its_true_quantiles(script):
    for scenario in script("scenarios").SCENARIOS.values():
        data = scenario.sample(20_000, np.random.default_rng(0))
        for tau in (0.01, 0.3, 0.99):
            share = np.mean(data["y"] < scenario.truth(tau, data))
            assert abs(share - tau) < 4 * np.sqrt(tau * (1 - tau) / len(data))


def test_a_cell_is_short_only_beyond_its_error_and_with_enough_points(script):
    study = script("coverage_study")
    cells = pd.DataFrame(
        [
            ("pointwise", 100, 0.9, np.nan, 0.83),
            ("pointwise", 100, 0.9, np.nan, 0.85),
            ("pointwise", 100, 0.95, np.nan, 0.5),
            ("spread", 100, 0.1, 0.95, 0.5),
            ("spread", 100, 0.1, 0.9, 0.87),
        ],
        columns=["interval", "n", "tau", "upper_tau", "coverage"],
    )
    judged = study.judge(cells.assign(coverage_se=0.02, scenario="line"))
    assert list(judged["short"]) == [True, False, False, False, False]
    assert list(study.verdicts(judged)["verdict"]) == ["**missed**", "met"]


def test_speed_reports_a_missing_peer_and_still_times_bqr(script, tmp_path):
    flags = ["--parts", "small", "--peers", "qgam", "--shrink", "1000", "--out", tmp_path]
    subprocess.run([sys.executable, FOLDER / "speed.py", *flags], check=True)
    lines = (tmp_path / "speed.md").read_text(encoding="utf-8").splitlines()
    assert any("not installed" in line and "not judged" in line for line in lines)
    assert sum("RMSE 0." in line for line in lines) == 2
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
