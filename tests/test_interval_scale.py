"""``scale="response"`` undoes the transform of between(), and not the width of its intervals."""

import numpy as np
import pandas as pd
import pytest

import bqr

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(size=200)
DATA = pd.DataFrame({"x": X, "h": 0.05, "y": np.exp(0.3 * X + RANDOM.normal(0, 0.2, 200)).round(1)})
DATA = DATA.eval("low = y - h").eval("high = y + h")
NEW = {"x": [0.2, 0.8]}


@pytest.mark.parametrize(
    ("ends", "undo"),
    [
        ("log(y - 0.05), log(y + 0.05)", np.exp),
        ("log(y - h), log(h + y)", np.exp),
        ("log(y), log(y + 0.1)", np.exp),
        ("log(0.95 * y), log(y * 1.05)", np.exp),
        ("log(y) - 0.05, log(y) + 0.05", np.exp),
        ("log(low - 0.01), log(high + 0.01)", np.exp),
        ("log(low + 1), log(high + 1)", np.expm1),
        ("sqrt(y - h) / 2, sqrt(y + h) / 2", lambda f: (2 * f) ** 2),
        ("y - 0.05, y + 0.05", np.positive),
        ("10 * y - 0.5, 10 * y + 0.5", lambda f: f / 10),
    ],
)
def test_only_what_both_ends_share_is_undone(ends, undo):
    fit = bqr.Model(f"between({ends}) ~ x", DATA).fit()
    found = fit.predict(NEW, scale="response")["mean"]
    np.testing.assert_allclose(found, undo(fit.predict(NEW)["mean"]))
    np.testing.assert_allclose(fit.exceedance(NEW, found, scale="response")["mean"], 0.5, atol=1e-3)


def test_ends_with_different_transforms_cannot_be_undone():
    fit = bqr.Model("between(log(low), top) ~ x", DATA.assign(top=np.log(DATA["high"]))).fit()
    with pytest.raises(ValueError, match="different transforms"):
        fit.predict(NEW, scale="response")
