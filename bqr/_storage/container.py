"""The netCDF file: a JSON description, the arrays that it points to, and the groups for ArviZ."""

import io
import json
import zlib
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from bqr._errors import MissingFileError
from bqr._runtime import replacing

FORMAT_VERSION = 3
_VERSION_KEY = "bqr_format_version"

Node = dict[str, Any]
"""A part of the description: JSON values, with NumPy arrays among them."""


def write(file: Path, description: Node, groups: dict[str, xr.Dataset], labels: Node) -> None:
    """Write the file. `labels` are attributes for people who look inside it."""
    arrays = _Arrays()
    text = json.dumps(arrays.take_out(description, "")).encode()
    own = xr.Dataset(
        arrays.variables | {"description": ("description_0", np.frombuffer(text, np.uint8))},
        attrs={"description_crc32": zlib.crc32(text)},
    )
    # Built in memory, because HDF5 does not recover from a full disk as a plain write does.
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as root:
        root.attrs.update({_VERSION_KEY: FORMAT_VERSION} | labels)
        for name, group in (groups | {"bqr": own}).items():
            # Before xarray 2025.8, `to_netcdf` cannot write groups to a buffer.
            group.dump_to_store(xr.backends.H5NetCDFStore(root.create_group(name)))
    with replacing(file) as (draft,):
        draft.write_bytes(buffer.getbuffer())


def read(file: Path) -> tuple[Node, int]:
    """Return the description, with its arrays in place and checked, and its version."""
    if not file.is_file():
        raise MissingFileError(f"There is no file {str(file)!r}. Check the name and the folder.")
    foreign = ValueError(f"{str(file)!r} is not a saved bqr fit. Give a file that fit.save wrote.")
    if not h5py.is_hdf5(file):
        raise foreign
    try:
        with file.open("rb") as stream, h5py.File(stream) as root:
            version = np.asarray(root.attrs.get(_VERSION_KEY, 0)).item()
            if 1 <= version <= FORMAT_VERSION:
                return _description(root["bqr"]), version
            newer = version > FORMAT_VERSION
    # h5py reports a broken structure by any of these.
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise damaged(file, error) from error
    if newer:
        raise ValueError(
            f"{str(file)!r} has format version {version}, which is newer than this bqr's "
            f"{FORMAT_VERSION}. Upgrade bqr to load it."
        )
    raise foreign


def damaged(file: Path, cause: Exception) -> ValueError:
    """Make the error for a file that is not whole."""
    return ValueError(
        f"{str(file)!r} is truncated or damaged ({cause}). Copy it or save the fit again."
    )


class _Arrays:
    """The variables of the group ``bqr``. Equal arrays share one."""

    def __init__(self) -> None:
        self.variables: dict[str, tuple[list[str], np.ndarray]] = {}

    def take_out(self, node: Any, path: str) -> Any:
        """Put a reference in the place of each array, whose variable is named by its path."""
        if isinstance(node, dict):
            return {str(k): self.take_out(value, f"{path}.{k}") for k, value in node.items()}
        if isinstance(node, list | tuple):
            return [self.take_out(value, f"{path}.{j}") for j, value in enumerate(node)]
        if isinstance(node, np.ndarray):
            return self._reference(node, path.lstrip("."))
        return node.item() if isinstance(node, np.generic) else node

    def _reference(self, array: np.ndarray, name: str) -> Node:
        stored = np.asarray(array, np.int8 if array.dtype == bool else None, order="C")
        for other, (_, known) in self.variables.items():
            if known.dtype == stored.dtype and np.array_equal(known, stored):
                name, stored = other, known
                break
        # To netCDF, a dimension of length 0 is an unlimited one.
        if array.size:
            self.variables[name] = [f"{name}_{axis}" for axis in range(array.ndim)], stored
        return {
            "$array": name if array.size else None,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "crc32": _checksum(stored),
        }


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().data)


def _description(group: h5py.Group) -> Node:
    def variable(name: str, checksum: int) -> np.ndarray:
        values = np.asarray(group[name][()])
        if _checksum(values) != checksum:
            raise ValueError(f"the checksum of {name} is wrong")
        return values

    def put_back(node: Node) -> Any:
        if "$array" not in node:
            return node
        values = variable(node["$array"], node["crc32"]) if node["$array"] else np.empty(0)
        return values.astype(node["dtype"], copy=False).reshape(node["shape"])

    text = variable("description", group.attrs["description_crc32"].item())
    return json.loads(text.tobytes(), object_hook=put_back)
