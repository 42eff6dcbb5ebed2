"""The LIDAR data, which may not be shipped: read from a folder, or downloaded and cached."""

import io
import os
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
from platformdirs import user_cache_path

from bqr._errors import warn
from bqr._runtime import replacing

_URL = "http://www.stat.cmu.edu/~larry/all-of-nonpar/=data/lidar.dat"
_FILE = "lidar.dat"
_COLUMNS = ["range", "logratio"]
_ROWS = 221
_TIMEOUT_SECONDS = 20.0
_MOST_BYTES = 1_000_000


def load_lidar(folder: str | os.PathLike[str] | None) -> pd.DataFrame:
    """Read the named folder if there is one, else the cache, else the published address."""
    folder = folder or os.environ.get("BQR_DATA")
    if folder:
        path = Path(folder).expanduser() / _FILE
        try:
            return _parse(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot read the LIDAR data from {path}: {error}. Save {_URL} there, "
                "or leave folder= and BQR_DATA unset to have it downloaded."
            ) from error

    cached = user_cache_path("bqr") / _FILE
    with suppress(OSError, ValueError):  # A missing or damaged copy is downloaded again.
        return _parse(cached.read_bytes())
    try:
        with urlopen(_URL, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MOST_BYTES)
            if response.length:  # A bounded read does not raise when the server stops early.
                raise ValueError("the answer was cut short")
        table = _parse(content)
    except (OSError, HTTPException, ValueError) as error:
        raise ConnectionError(
            f"Cannot download the LIDAR data from {_URL}: {error}. Try again when online, or save "
            f"{_FILE} in a folder and name it with folder= or the environment variable BQR_DATA."
        ) from error
    _store(content, cached)
    return table


def _parse(content: bytes) -> pd.DataFrame:
    """Check the shape and not a checksum, since copies differ in their spacing."""
    with suppress(ValueError):
        table = pd.read_csv(io.BytesIO(content), sep=r"\s+", dtype=float)
        if table.shape == (_ROWS, len(_COLUMNS)) and np.isfinite(table.to_numpy()).all():
            return table.set_axis(_COLUMNS, axis="columns")
    raise ValueError(f"the content is not a header and {_ROWS} rows of two numbers")


def _store(content: bytes, path: Path) -> None:
    """Write by renaming, so that another process never sees half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as (draft,):
            draft.write_bytes(content)
    except OSError as error:
        warn(f"The LIDAR data could not be cached, so it will be downloaded again: {error}")
