"""The data sets by name."""

import os
from importlib.resources import files

import pandas as pd

from bqr._errors import unknown
from bqr.datasets._lidar import load_lidar

_BUNDLED = (
    "chicks",
    "concrete",
    "dutch_boys",
    "engel",
    "fort_collins_rain",
    "geyser",
    "lung",
    "mcycle",
    "ukload",
)
_DATED = ("fort_collins_rain", "ukload")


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

        - ``"chicks"``: the ``weight`` in grams of 50 chicks on four diets, by ``time`` in days
          (Crowder and Hand 1990). ``chick`` and ``diet`` are codes, so write ``C(diet)``.
        - ``"concrete"``: the strength of concrete by mix and age (Yeh 1998).
        - ``"dutch_boys"``: body mass index by age in years (Fredriks and others 2000).
        - ``"engel"``: food spending by income (Engel 1857; Koenker and Bassett 1982).
        - ``"fort_collins_rain"``: inches of precipitation on the wet days of 1900 to 1999 (Colorado
          Climate Center). Dry days have no row.
        - ``"geyser"``: eruptions of Old Faithful (Azzalini and Bowman 1990).
        - ``"lidar"``: a laser's log ratio of received light by range (Sigrist 1994).
        - ``"lung"``: days of survival with advanced lung cancer, by age and sex (Loprinzi and
          others 1994). ``time`` is censored where ``died`` is false.
        - ``"mcycle"``: head acceleration in a simulated motorcycle crash (Silverman 1985).
        - ``"ukload"``: daily electricity demand (UK National Grid). See the notes.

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

    Notes
    -----
    ``"ukload"`` has a row for each day from January 2011 to June 2016:

    - ``date``, and ``year_pos``, which runs from 0 to 1 through each year.
    - ``demand``: the net demand in the half hour before noon, in MW.
    - ``demand_lag``: the demand 24 hours earlier. It differs from the previous row's ``demand``
      on the days when the clocks change. The first row repeats its own ``demand``, so drop that
      row before testing a forecast.
    - ``temp``: the mean temperature of several English cities, in °C, and ``temp_smooth``, an
      exponential moving average of it.
    - ``weekday``: in French, from ``"lundi"`` (Monday) to ``"dimanche"`` (Sunday).
    - ``holiday``: 1 on a holiday, and otherwise 0.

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
        return pd.read_csv(file, parse_dates=["date"] if name in _DATED else None)
