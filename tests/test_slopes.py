"""The derivative of a design, against differences of predictions and against the exact GP."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bqr
from bqr._data.expressions import FUNCTIONS
from bqr._terms.bases import TermCovariance
from bqr._terms.slopes import differentiated

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.uniform(10, 30, 120), "z": RANDOM.uniform(1, 2, 120)})
DATA["g"] = RANDOM.choice(list("abcd"), 120)
DATA["y"] = DATA["z"] * np.sin(DATA["x"] / 3) + RANDOM.normal(0, 0.1, 120)
NEW = pd.DataFrame({"x": np.linspace(3.1, 41.3, 40), "z": 1.7, "g": list("abcd") * 10})


def slopes_of(fit, column="x"):
    design = differentiated(fit._posterior.design, column)
    return replace(fit._posterior, design=design, centre=0.0)


@pytest.mark.parametrize(
    "terms",
    [
        "gp(x) + z + (1 | g)",
        "gp(log(x), basis='exact') + gp(z)",
        "gp(x, period=19) + x:g",
        "gp(x, I(z * x), basis=30)",
        "gp(x, by=g)",
        "x + (z + gp(log(x)) | g)",
        "z * gp(x) + sqrt(x):gp(z)",
        "x:gp(log(x))",
        "x:log(x):z + I(z / x - 2**(x / 9)) + I(-(x - 20)**3 / 7) + I(z**sqrt(x))",
        *(f"{name}(x / 9)" for name in FUNCTIONS),
        "abs(x - 20)",
    ],
)
def test_the_slope_is_the_difference_of_predictions(terms):
    fit = bqr.Model(f"y ~ {terms}", DATA).fit()
    above, below = (fit.predict(NEW.assign(x=NEW["x"] + h))["mean"] for h in (1e-3, -1e-3))
    slopes = slopes_of(fit)
    found = slopes.bands(slopes.design.read(NEW)[0], len(NEW), 0.95, False).mean[0]
    assert_allclose(found, (above - below) / 2e-3, atol=1e-4 * np.abs(found).max())


def test_what_the_weights_leave_open_is_the_slope_of_the_exact_gp():
    model = bqr.Model("y ~ gp(x, kernel='rbf', basis='exact')", DATA.assign(x=DATA["x"] // 4 * 4))
    design, knots, at = differentiated(model._design, "x"), np.arange(8, 29, 4), NEW["x"].to_numpy()
    term, frame, length = design.terms[1], design.read(NEW)[0], 3.0
    covariance = TermCovariance(np.ones(1), np.array([[length / term.lengthscale_units()[0][1]]]))

    def kernel(a, b):
        gap = (a[:, None] - b) / length
        return gap, np.exp(-0.5 * gap**2)

    (gap, cross), (own_gap, own) = kernel(at, knots), kernel(at, at)
    cross *= -gap / length
    left = (1 - own_gap**2) * own / length**2
    left -= cross @ np.linalg.solve(kernel(knots, knots)[1], cross.T)
    share = term.beyond(frame, covariance).share
    assert_allclose(share, left.diagonal(), atol=1e-6)
    rng = np.random.default_rng(0)
    draws = term.draw_remainder(frame, covariance, lambda k: rng.normal(size=(20_000, k)))
    assert_allclose(np.cov((draws * share**0.5).T), left, atol=0.04 / length**2)


def test_the_slope_is_steady_at_the_knots():
    slopes = slopes_of(bqr.Model("y ~ gp(x)", DATA).fit())
    at, near = (
        slopes.bands(slopes.design.read(DATA.assign(x=DATA["x"] + h))[0], 120, 0.95, False)
        for h in (0, 1e-2)
    )
    assert (np.abs(at.mean - near.mean) < 0.5 * near.sd).all()
    assert_allclose(at.sd, near.sd, rtol=0.3)


@pytest.mark.parametrize(
    ("column", "cause"), [("w", "Unknown input 'w'"), ("g", "category"), ("x", "too rough")]
)
def test_a_slope_that_does_not_exist_is_refused(column, cause):
    design = bqr.Model("y ~ gp(x, kernel='matern12') + g", DATA)._design
    with pytest.raises(ValueError, match=cause):
        differentiated(design, column)
