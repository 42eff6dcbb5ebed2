"""Saving and loading a fit. The schema is docs/file-format.md, and every version stays readable."""

import os
from dataclasses import replace
from pathlib import Path

import xarray as xr

from bqr._errors import MissingFileError
from bqr._posterior.completion import completed_from_file
from bqr._posterior.digest import digest_of
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports import inference_data
from bqr._storage import container, rows
from bqr._storage.migration import upgrade
from bqr._storage.posterior import read_posterior, read_record, write_posterior, write_record
from bqr._terms.design import Design
from bqr._version import __version__

MOST_ARVIZ_VALUES = 2_000_000
"""The size of one array in the groups for ArviZ, which `load` does not need: 16 MB."""


def save(
    posterior: Posterior, record: Record, path: str | os.PathLike[str], include_data: bool
) -> None:
    """Write a fit, replacing any file at the path only once the new one is whole."""
    if not isinstance(include_data, bool):
        raise TypeError(f"include_data must be True or False; got {include_data!r}.")
    file = _as_path(path)
    if not file.parent.is_dir():
        raise MissingFileError(
            f"There is no folder {str(file.parent)!r} to save in. Make it first."
        )
    if file.exists() and not file.is_file():
        raise ValueError(f"{str(file)!r} is not a file. Give a file's name, such as 'fit.nc'.")

    record = replace(record, digest=digest_of(posterior.design, record))
    if not include_data:
        estimates = [replace(estimate, w=None) for estimate in record.estimates]
        record = replace(record, estimates=estimates, rows=None, row_scales=None, sample=None)
    description = {
        "design": posterior.design.to_json(),
        "curves": write_posterior(posterior),
        "record": write_record(record),
        "rows": rows.write(posterior.design, record.rows, record.row_scales),
        "sample": rows.write(posterior.design, record.sample, None),
    }
    labels = {"bqr_release": __version__, "formula": posterior.design.formula.text}
    container.write(file, description, _arviz_groups(posterior, record), labels)


def load(path: str | os.PathLike[str]) -> tuple[Posterior, Record]:
    """Read the parts of a fit."""
    file = _as_path(path)
    description, version = container.read(file)
    try:
        upgrade(description, version)
        design = Design.from_json(description["design"])
        posterior = read_posterior(description["curves"], design)
        record = read_record(description["record"], *rows.read(description["rows"], design))
        record = replace(record, sample=rows.read(description["sample"], design)[0])
    except (LookupError, TypeError, ValueError) as error:
        raise container.damaged(file, error) from error
    if version < container.FORMAT_VERSION:
        learnt = record.sampling, record.pilot_hyperparameters
        posterior = completed_from_file(posterior, record.rows, *learnt)
    return posterior, record


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Expected the path of a file, such as 'fit.nc'; got {type(path).__name__}."
        )
    return Path(path).expanduser()


def _arviz_groups(posterior: Posterior, record: Record) -> dict[str, xr.Dataset]:
    groups = inference_data.groups(posterior, record, MOST_ARVIZ_VALUES)
    # The weights of many groups can be too large even when no rows are left.
    weights = groups["posterior"].get("weights")
    step = 1 if weights is None else -(-weights.size // MOST_ARVIZ_VALUES)
    for group in groups.values():
        # Early xarray cannot write the type that pandas 3 gives to text.
        if "obs" in group.coords and group["obs"].dtype.kind == "O":
            group["obs"] = group["obs"].to_numpy().astype(str)
    thinned = slice(None, None, step)
    return {name: g.isel(draw=thinned, missing_dims="ignore") for name, g in groups.items()}
