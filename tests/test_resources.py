"""A refusal for size comes before the work, and the process is left as it was found."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import bqr

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.uniform(size=4000), "g": np.arange(4000) % 400})
DATA["y"] = DATA["x"] + RANDOM.normal(size=4000)


@pytest.fixture(scope="module")
def fit():
    return bqr.Model("y ~ gp(x) + (1 | g)", DATA, [0.2, 0.8]).fit()


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.predict_draws(DATA, draws=40_000),
        lambda fit: fit.predict_draws(DATA, draws=10_000, quantiles=0.3),
        lambda fit: fit.plot(by="g"),
        lambda fit: fit.plot(by="g", panels=True),
        lambda fit: bqr.Model("y ~ gp(x, basis=400)", DATA).prior_draws(draws=10**6),
    ],
    ids=["draws", "draws at another level", "colours", "panels", "prior draws"],
)
def test_a_refusal_for_size_allocates_little(fit, ask):
    fit.plot_bound().figure.clear()  # What matplotlib allocates as it loads does not count.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"the limit is|a figure holds"):
            ask(fit)
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
from threadpoolctl import threadpool_info

import bqr

data = bqr.datasets.load("dutch_boys")
model = bqr.Model("bmi ~ gp(age)", data)
fit = model.fit()
before = threadpool_info()
for _ in range(4):
    with ThreadPoolExecutor(4) as pool:
        {work}
    after = threadpool_info()  # It may list more libraries, and in another order.
    assert all(library in after for library in before), after
"""


@pytest.mark.parametrize(
    "work",
    [
        "fit.predict(dd.from_pandas(data, 16)).compute(scheduler=pool)",
        "bqr.cross_validate(model, 4, executor=pool)",
    ],
)
def test_work_in_threads_leaves_the_blas_threads_as_they_were(work):
    # In a process of its own, since the tests run with one thread.
    threads = {"OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", IN_THREADS.format(work=work)]
    assert subprocess.run(command, env=os.environ | threads).returncode == 0
