import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import bqr
from bqr._validation.tasks import run_tasks
from bqr.baselines import LinearQuantileRegressor


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **settings) as cluster,
        Client(cluster) as connected,
    ):
        yield connected


def test_a_study_on_dask_is_the_serial_one_with_its_failures(client, tmp_path):
    def generate(rng):
        (tmp_path / f"process-{os.getpid()}").touch()
        if rng.uniform() < 0.3:
            raise RuntimeError("unlucky")
        x = rng.uniform(size=100)
        return {"x": x, "y": x + rng.normal(size=100)}

    study = partial(
        bqr.simulation_study,
        generate,
        lambda tau, new: new["x"],
        {"x": [0.2, 0.8]},
        ["y ~ gp(x)", {"formula": "y ~ x", "method": "vb"}],
        replicates=10,
        intervals=["pointwise", "simultaneous"],
    )
    with pytest.warns(bqr.BqrWarning, match="unlucky"):
        remote = study(executor=client.get_executor(), checkpoint=tmp_path / "study.jsonl")
        processes = {path.name for path in tmp_path.glob("process-*")}
        serial, resumed = study(), study(checkpoint=tmp_path / "study.jsonl")
    assert processes and f"process-{os.getpid()}" not in processes
    assert 0 < len(serial.failures) < 20 and remote.failures.equals(serial.failures)
    assert remote.scores.drop(columns="seconds").equals(serial.scores.drop(columns="seconds"))
    assert resumed.scores.equals(remote.scores)


def test_cross_validation_is_the_same_on_any_executor(client):
    model = bqr.Model("accel ~ gp(times)", bqr.datasets.load("mcycle"), [0.25, 0.75])
    models = {"gp": model, "line": LinearQuantileRegressor(0.75)}
    serial = bqr.cross_validate(models).predictions
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(1, get_context("spawn")) as process:
        for executor in (client.get_executor(), threads, process):
            result = bqr.cross_validate(models, executor=executor)
            pd.testing.assert_frame_equal(result.predictions, serial, check_exact=True)


def test_a_worker_that_dies_does_not_lose_what_was_done():
    tasks = {(0, "a"): partial(np.add, 1, 2), (1, "a"): partial(os._exit, 1)}
    outcomes = {}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        run_tasks(tasks, pool, "", False, outcomes.__setitem__)
        run_tasks({(2, "a"): int}, pool, "", False, outcomes.__setitem__)
    assert outcomes[0, "a"].value == 3
    assert all(outcomes[k, "a"].error.startswith("BrokenProcessPool") for k in (1, 2))


def test_an_interrupt_cancels_the_tasks_that_wait():
    def interrupt(key, outcome):
        raise KeyboardInterrupt

    ran = []
    tasks = {(k, "a"): lambda: ran.append(time.sleep(0.02)) for k in range(500)}
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        run_tasks(tasks, pool, "", False, interrupt)
    assert len(ran) < 500
