"""A study's finished fits, as lines of JSON under one line that says which study they are from."""

import json
import os
from pathlib import Path
from typing import Any

_FORMAT = "bqr simulation study 1"


class Checkpoint:
    """A file that only grows, so that an interruption can spoil no more than its last line."""

    def __init__(self, path: str | os.PathLike[str], study: dict[str, Any]) -> None:
        self._path = Path(path)
        header = json.loads(json.dumps({"format": _FORMAT} | study))
        if self._path.is_dir() or not self._path.parent.is_dir():
            raise ValueError(
                f"checkpoint must name a file in a folder that exists; got {str(path)!r}."
            )
        if not self._path.exists() or not self._path.stat().st_size:
            self._path.write_bytes(_line(header))
        content = self._path.read_bytes()
        whole_lines = content[: content.rfind(b"\n") + 1]
        try:
            saved, *self.entries = map(json.loads, whole_lines.splitlines())
            differences = [name for name in header if saved[name] != header[name]]
        except (ValueError, TypeError, KeyError):
            raise ValueError(
                f"{str(path)!r} is not the checkpoint of a study, or is damaged. Name another file."
            ) from None
        if differences:
            raise self.mismatch(", ".join(differences))
        self._end = len(whole_lines)

    def add(self, entry: dict[str, Any]) -> None:
        """Write one finished fit, over any line that was cut short."""
        with self._path.open("r+b") as file:
            file.seek(self._end)
            self._end += file.write(_line(entry))
            file.truncate()

    def mismatch(self, what: str) -> ValueError:
        """Make the error for a file that holds another study."""
        return ValueError(
            f"The checkpoint {str(self._path)!r} is from another study, which differs in: {what}. "
            f"Name another file, or delete this one to start again."
        )


def _line(content: dict[str, Any]) -> bytes:
    return json.dumps(content).encode() + b"\n"
