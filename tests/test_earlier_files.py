"""Files that earlier releases wrote open with the same values, and everything works on them."""

import json
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import bqr
from bqr._storage.container import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore::bqr.BqrWarning")

FIXTURES = Path(__file__).parent / "fixtures"
MAKER = runpy.run_path(str(FIXTURES / "make_saved_fits.py"))
TABLE, NEW = MAKER["table"](), MAKER["new_rows"]()
FILES = sorted(FIXTURES.glob("*/*.nc"))
EARLIER = [path for path in FILES if path.parent.name != f"version{FORMAT_VERSION}"]
# Fits of the current version are used everywhere else, so a few of its files will do.
SOME = [path for path in FILES if path in EARLIER or path.stem in ("no_rows", "censored_clusters")]


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def assert_as_recorded(fit, path):
    found = fit.predict(NEW).loc[:, "tau":].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, pd.read_csv(path.with_suffix(".csv")), rtol=1e-7)
    reports = MAKER["reports"](fit)
    recorded = json.loads(path.with_suffix(".json").read_text())
    if path.parent.name == "version2" and fit.calibrate:
        # Intervals are predictive, and a file's rows check the levels between its curves.
        del recorded["prediction_interval"]
        if path.stem not in MAKER["WITHOUT_ROWS"]:
            del recorded["centile"], recorded["exceedance"]
    for name, columns in recorded.items():
        found, expected = pd.DataFrame(reports[name])[list(columns)], pd.DataFrame(columns)
        # An sd that should be zero is the root of a rounding error, which varies by processor.
        pd.testing.assert_frame_equal(found, expected, rtol=1e-7, atol=1e-7, obj=name)


def test_the_current_version_has_its_files():
    folder = FIXTURES / f"version{FORMAT_VERSION}"
    assert {path.stem for path in folder.glob("*.nc")} == set(MAKER["FITS"])


@each_of(FILES)
def test_it_reports_what_its_own_release_did(path):
    assert_as_recorded(bqr.load(path), path)


@pytest.mark.parametrize("include_data", [True, False])
@each_of(EARLIER)
def test_it_can_be_saved_again(path, include_data, tmp_path):
    bqr.load(path).save(tmp_path / "again.nc", include_data=include_data)
    assert_as_recorded(bqr.load(tmp_path / "again.nc"), path)


@each_of(SOME)
def test_every_method_works_or_is_refused_as_in_its_own_release(path):
    fit, has_rows = bqr.load(path), path.stem not in MAKER["WITHOUT_ROWS"]
    formula, of_model, of_fit = MAKER["FITS"][path.stem]
    method = of_fit.get("method", "collapsed_vb")
    assert (fit.formula, fit.quantiles, fit.method) == (formula, (0.25, 0.75), method)
    assert fit.calibrate == of_model.get("calibrate", True)
    assert fit.noncrossing == of_model.get("noncrossing", True)
    assert fit.seconds > 0
    assert fit.converged == fit.summary()["converged"].all()
    assert repr(fit).startswith(f"bqr.Fit: {formula[:60]}")
    assert ("without its rows" in str(fit.diagnose())) != has_rows
    assert ("f" in fit.idata["posterior"]) == has_rows
    assert fit.predict_draws(NEW, draws=4).shape[2:] == (2, len(NEW))

    refused = (
        {}
        if has_rows
        else dict.fromkeys(["predict", "latent", "plot_importance"], "without its training rows")
    )
    if method == "gibbs":
        refused |= dict.fromkeys(["bound", "plot_bound"], "no lower bound")
    elif method == "collapsed_vb" and has_rows:
        refused["latent"] = "holds no w"
    if path.parent.name == "version1" or not fit.calibrate:
        remedy = "Fit the model again" if fit.calibrate else "calibrate=True"
        refused |= dict.fromkeys(["plot_worm", "plot_return_levels", "simulate"], remedy)
    if "odd name" not in formula and " k " not in formula:
        refused["plot_surface"] = "two different inputs"
    for name in [
        "predict",
        "bound",
        "latent",
        "simulate",
        *(n for n in dir(fit) if n.startswith("plot")),
    ]:
        arguments = [TABLE] if name in ("plot_calibration", "plot_worm", "simulate") else []
        if name in refused:
            with pytest.raises(ValueError, match=refused[name]):
                getattr(fit, name)(*arguments)
        else:
            result = getattr(fit, name)(*arguments)
            assert result.has_data() if name.startswith("plot") else len(result)
        plt.close("all")
