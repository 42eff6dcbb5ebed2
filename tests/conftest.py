"""What every test shares."""

import numpy as np
import pytest


@pytest.fixture(scope="session", autouse=True)
def unseeded_draws_repeat():
    """Give `random_seed=None` one fixed seed, so that no test can pass or fail by chance."""
    default_rng = np.random.default_rng
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            np.random, "default_rng", lambda seed=None: default_rng(2027 if seed is None else seed)
        )
        yield
