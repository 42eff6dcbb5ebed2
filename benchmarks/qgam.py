"""R's qgam, through the Rscript that the RSCRIPT variable names, or else the one on PATH."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

_RSCRIPT = os.environ.get("RSCRIPT", "Rscript")


@cache
def version() -> str | None:
    """Return qgam's version, or None if it or R is not installed."""
    if not shutil.which(_RSCRIPT):
        return None
    command = [_RSCRIPT, "-e", "cat(format(packageVersion('qgam')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None


def fit(
    formula: str,
    samples: Sequence[pd.DataFrame],
    new: pd.DataFrame,
    taus: Sequence[float],
    *,
    warm_up: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return curves with shape (samples, τ, rows), and each sample's seconds as timed within R."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in ("samples", "new", "out")]
        pd.concat(s.assign(sample=k) for k, s in enumerate(samples)).to_csv(files[0], index=False)
        new.to_csv(files[1], index=False)
        script = Path(__file__).with_suffix(".R")
        arguments = [script, *files, formula, warm_up, *taus]
        # qgam's matrices are small, so a second BLAS thread can only slow it down.
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run([_RSCRIPT, *map(str, arguments)], check=True, env=one_thread)
        results = pd.read_csv(files[2]).to_numpy().T.reshape(2, len(samples), len(taus), len(new))
    return results[0], results[1, :, 0, 0]
