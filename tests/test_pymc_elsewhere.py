"""The PyMC graphs go wherever a PyMC model goes: to JAX, to another process, to single precision.

JAX runs only in the other process, since its threads would make a later fork unsafe.
"""

import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from pytensor.graph import rewrite_graph

import bqr

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")
KINDS = ["with w", "without w", "distribution", "own model"]
ELSEWHERE = """
import pickle, sys
import pymc as pm, pytensor

pytensor.config.mode = "FAST_COMPILE"
graphs, model = pickle.load(sys.stdin.buffer)
found = {}
for kind, graph in graphs.items():
    trace = pm.sample(
        20, tune=30, chains=2, model=graph, nuts_sampler="numpyro", random_seed=1,
        progressbar=False, compute_convergence_checks=False,
    )
    last = {rv.name: trace["posterior"][rv.name].values[0, -1] for rv in graph.free_RVs}
    found[kind] = last, float(trace["sample_stats"]["lp"][0, -1])
found["fit"] = model.fit(
    "nuts", nuts_sampler="numpyro", chains=2, draws=1000, random_seed=1, progressbar=False
)
with open(sys.argv[1], "wb") as file:
    pickle.dump(found, file)
"""


@pytest.fixture(autouse=True)
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def table():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 30, 110), np.arange(110) % 55
    y = 8 * np.sin(x / 5) + 2 * rng.normal(size=55)[g] + rng.normal(size=110)
    return pd.DataFrame({"x": x, "g": g, "y": y, "time": np.minimum(y, 7), "event": y < 7})


def graph_of(kind):
    data = table()
    if kind == "with w":
        return bqr.Model("y ~ gp(x, basis=5)", data, [0.2, 0.7], calibrate=False).to_pymc()
    if kind == "without w":
        return bqr.Model("Surv(time, event) ~ x + (1 | g)", data, 0.4).to_pymc(latent=False)
    if kind == "distribution":
        model = bqr.Model("Surv(time, event) ~ gp(x, basis=5)", data)
        return model.to_pymc(part="distribution")
    with pm.Model() as own:
        f = bqr.pymc.curve("f", "y ~ gp(x, basis=5)", data, quantile=0.3)
        bqr.pymc.asymmetric_laplace("y", f, pm.HalfNormal("sigma", 2), 0.3, data.y, latent=True)
    return own


@pytest.fixture(scope="module")
def graphs():
    return {kind: graph_of(kind) for kind in KINDS}


@pytest.fixture(scope="module")
def line():
    return bqr.Model("y ~ x", table(), 0.3, calibrate=False)


@pytest.fixture(scope="module")
def elsewhere(graphs, line, tmp_path_factory):
    file = tmp_path_factory.mktemp("elsewhere") / "found.pickle"
    command = [sys.executable, "-c", ELSEWHERE, str(file)]
    done = subprocess.run(command, input=cloudpickle.dumps((graphs, line)), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return cloudpickle.loads(file.read_bytes())


def test_numpyro_samples_the_same_density_in_another_process(graphs, elsewhere):
    for kind, graph in graphs.items():
        last, reported = elsewhere[kind]
        start = pm.initial_point.make_initial_point_fn(
            model=graph, overrides=last, return_transformed=True
        )
        density = graph.compile_logp()(start(0))
        # NumPyro reports the potential energy, whose sign PyMC has changed between versions.
        assert abs(reported) == pytest.approx(abs(density), rel=1e-6), kind
        first = graph.initial_point()
        assert all((value != first[name]).all() for name, value in start(0).items()), kind


def test_a_fit_by_numpyro_agrees_with_gibbs(line, elsewhere):
    gibbs = line.fit("gibbs", random_seed=0, progressbar=False)
    rows = bqr.compare_posteriors([gibbs, elsewhere["fit"]]).loc["nuts"]
    assert (rows["shift"] < 0.15).all() and rows["sd_ratio"].between(0.9, 1.1).all()
    assert "diverging" in elsewhere["fit"].idata["sample_stats"]


def test_the_distribution_has_second_derivatives():
    graph = bqr.Model("y ~ gp(x, basis=5)", table()).to_pymc(part="distribution")
    values, rng = graph.value_vars, np.random.default_rng(0)
    steps = [value.type() for value in values]
    gradient = pytensor.grad(rewrite_graph(graph.logp()), values)
    along = sum((slope * step).sum() for slope, step in zip(gradient, steps, strict=True))
    both = pytensor.function([*values, *steps], [along, *pytensor.grad(along, values)])

    # Any entry of the Hessian that was not finite would show in its product with a random vector.
    a, b = ([rng.normal(size=value.type.shape) for value in values] for _ in range(2))
    _, *product = both(*(0 * x for x in a), *a)
    ends = [both(*(side * x for x in b), *a)[0] for side in (1e-4, -1e-4)]
    found = np.concatenate(product, axis=None) @ np.concatenate(b, axis=None)
    assert found == pytest.approx((ends[0] - ends[1]) / 2e-4, rel=1e-3)


@pytest.mark.parametrize("kind", ["with w", "distribution"])
def test_single_precision_gives_the_same_density(graphs, kind):
    expected = graphs[kind].compile_logp()(graphs[kind].initial_point())
    with pytensor.config.change_flags(floatX="float32"):
        graph = graph_of(kind)
        start = graph.initial_point()
        assert {value.dtype for value in graph.value_vars} == {"float32"}
        assert graph.compile_logp()(start) == pytest.approx(expected, abs=0.05)
