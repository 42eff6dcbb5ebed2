"""The benchmarks score against the right truth, and their commands run."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_each_scenario_splits_its_samples_at_its_true_quantiles(script):
    for case in script("scenarios").SCENARIOS:
        if case.observe or case.kind == "wrong":
            continue
        samples, tau = [case.sample(r) for r in range(10)], case.taus[1]
        gaps = [data["y"] - case.truth(tau, data["x"].to_numpy()) for data in samples]
        below, at_most = (np.array([np.mean(gap < end) for gap in gaps]) for end in (-1e-9, 1e-9))
        error = 5 * max(below.std(), at_most.std()) / np.sqrt(len(samples))
        assert below.mean() - error <= tau <= at_most.mean() + error, case.name


def test_bands_are_scored_by_their_definitions(script):
    # One replicate at one level: the second of two places is missed by 0.5.
    fits = np.array([[1.0, 3.0], [-1.0, 0.5], [2.0, 4.5], [-2.0, -1.0], [3.0, 5.0]])
    scores = script("scoring").band_scores(fits[None, :, None], np.zeros((1, 2)))
    expected = {"rmse": 5**0.5, "interval_score": 13.5, "coverage": 0.5, "simultaneous": 1}
    assert {name: value.item() for name, value in scores.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("simulation.py wave --replicates 1", "| smooth curves |"),
        ("field.py plateau --replicates 1", "| monotone |"),
        ("real.py engel", "| 1 data sets |"),
    ],
)
def test_a_study_prints_its_summary(command, row):
    name, *flags = command.split()
    assert row in subprocess.check_output([sys.executable, FOLDER / name, *flags], encoding="utf-8")


def test_speed_scores_a_fit_against_its_true_quantiles(script):
    speed = script("speed")
    table, truth = speed.WORKS[0].sample(0)
    np.testing.assert_allclose((table["y"].to_numpy() < truth).mean(axis=1), speed.TAUS, atol=0.08)
    assert speed.measure("bqr", speed.WORKS[0])[1] < 0.2
