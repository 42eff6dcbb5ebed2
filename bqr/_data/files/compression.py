"""Unpack a compressed file in memory."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from bqr._errors import listing

MOST_UNPACKED_BYTES = 2**30
_CHUNK_BYTES = 2**24
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.input_stream(file, compression="zstd"),
}


def unpack(file: Path) -> tuple[Path | io.BytesIO, str]:
    """Return what to read, and the ending that tells its format."""
    ending = file.suffix.lower()
    if ending == ".tgz" or ".tar" in (ending, Path(file.stem).suffix.lower()):
        raise ValueError("This is a tar archive. Unpack it, and read the table inside.")
    if ending not in {*_OPENERS, ".zip"}:
        return file, ending
    try:
        if ending == ".zip":
            with zipfile.ZipFile(file) as archive:
                name = _only_member(archive)
                stream = archive.open(name)
        else:
            name, stream = file.stem, _OPENERS[ending](file)
        content = io.BytesIO()
        with stream:
            while content.write(stream.read(_CHUNK_BYTES)):
                if content.tell() > MOST_UNPACKED_BYTES:
                    raise ValueError(
                        f"It unpacks to over {MOST_UNPACKED_BYTES:,} bytes. Unpack it first."
                    )
    except FileNotFoundError:
        raise
    except (
        OSError,
        EOFError,
        RuntimeError,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(
            f"This is not a readable {ending} file ({error}). Save it again, or take {ending} off "
            "its name if it is already unpacked."
        ) from error
    content.seek(0)
    return content, Path(name).suffix.lower()


def _only_member(archive: zipfile.ZipFile) -> str:
    # macOS adds hidden files to the archives that it makes.
    names = [n for n in archive.namelist() if n[-1] != "/" and not Path(n).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(
            f"The archive holds {listing(names) or 'no file'}. Unpack it, and read one table."
        )
    return names[0]
