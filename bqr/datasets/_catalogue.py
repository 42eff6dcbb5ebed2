"""The data sets by name."""

import os
from importlib.resources import files

import pandas as pd

from bqr._errors import unknown
from bqr.datasets._lidar import load_lidar

_BUNDLED = ("concrete", "engel", "geyser", "mcycle", "ukload")


def names() -> list[str]:
    """List the names that `load` takes, in alphabetical order.

    Returns
    -------
    list of str
    """
    return sorted([*_BUNDLED, "lidar"])


def load(name: str, *, folder: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Load a public data set.

    Parameters
    ----------
    name : str
        One of:

        - ``"concrete"``: the strength of concrete by mix and age (Yeh 1998).
        - ``"engel"``: food spending by income (Engel 1857; Koenker and Bassett 1982).
        - ``"geyser"``: eruptions of Old Faithful (Azzalini and Bowman 1990).
        - ``"lidar"``: a laser's log ratio of received light by range (Sigrist 1994).
        - ``"mcycle"``: head acceleration in a simulated motorcycle crash (Silverman 1985).
        - ``"ukload"``: daily electricity demand (UK National Grid).

        All come with the package except ``"lidar"``, which is downloaded once and cached.
    folder : path, optional
        A folder that holds ``lidar.dat``, to read in place of the download. The default is the
        environment variable ``BQR_DATA``. The sets that come with the package need no folder.

    Returns
    -------
    pandas.DataFrame
        A fresh copy of the table.

    Raises
    ------
    ValueError
        If the name is unknown, or the folder does not hold the data.
    ConnectionError
        If the download fails.

    Examples
    --------
    >>> import bqr
    >>> bqr.datasets.load("mcycle").shape
    (133, 2)
    """
    if name == "lidar":
        return load_lidar(folder)
    if name not in _BUNDLED:
        raise unknown("data set", name, names())
    with (files("bqr.datasets") / "data" / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, parse_dates=["date"] if name == "ukload" else None)
