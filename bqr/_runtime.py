"""Seeds, progress bars, BLAS threads, and files that are written whole or not at all."""

import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

_SMALL_MATRIX = 1000
_BLAS_LIMIT = threading.Lock()
# The packages whose streams lead to a cell. Jupyter, Colab, VS Code and Spyder use the first.
_NOTEBOOKS = ("ipykernel", "marimo")


def seed_from(random_seed: Any) -> int:
    """Turn None, an integer or a NumPy generator into one integer seed."""
    try:
        return int(np.random.default_rng(random_seed).integers(2**63))
    except (TypeError, ValueError):
        raise TypeError(
            f"random_seed must be None, an integer from 0 up, or a NumPy generator; "
            f"got {random_seed!r}."
        ) from None


@contextmanager
def progress(total: int, name: str, show: bool) -> Iterator[Callable[..., None]]:
    """Yield ``tick(text, steps=1)``. The bar appears only once the work has taken a second."""
    if not (show and _is_watched()):
        yield lambda text, steps=1: None
        return
    # The text bar needs no widgets, so it also works in every notebook.
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=total, desc=name, delay=1, leave=False, miniters=0, bar_format=layout) as bar:

        def tick(text: str, steps: float = 1) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update(min(steps, total - bar.n))

        yield tick


def _is_watched() -> bool:
    """Tell a terminal or a notebook, which redraw a bar, from a log, which would keep each one."""
    stream = sys.stderr
    notebook = type(stream).__module__.partition(".")[0] in _NOTEBOOKS
    return notebook or (hasattr(stream, "isatty") and stream.isatty())


@contextmanager
def blas_threads(matrix_size: int) -> Iterator[None]:
    """Use one BLAS thread on small matrices, where waking more costs more than the work.

    The limit belongs to the process, so one thread at a time sets it. A second would take the
    first one's limit for the user's own, and restore that.
    """
    with ExitStack() as stack:
        if matrix_size < _SMALL_MATRIX and _BLAS_LIMIT.acquire(blocking=False):
            stack.callback(_BLAS_LIMIT.release)
            stack.enter_context(_pools().limit(limits=1, user_api="blas"))
        yield


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def replacing(*files: Path) -> Iterator[list[Path]]:
    """Yield an empty draft beside each file. They replace the files once all are written.

    So an error or Ctrl-C leaves the old files, or all the new ones, and no draft.
    """
    drafts = {file.resolve().with_name(f".bqr-{uuid.uuid4().hex}.tmp"): file for file in files}

    def rename() -> None:
        for draft in filter(Path.exists, drafts):
            draft.replace(drafts[draft].resolve())

    try:
        for draft, file in drafts.items():
            if file.exists() and not file.is_file():
                raise ValueError(f"{str(file)!r} is not a file, so it cannot be replaced. Move it.")
            # No more readable than the file that it replaces, even while it is written.
            draft.touch(0o600 if file.exists() else 0o666, exist_ok=False)
        yield list(drafts)
        for draft, file in drafts.items():
            with draft.open("ab") as stream:
                os.fsync(stream.fileno())
            if file.exists():
                shutil.copymode(file, draft)
        try:
            rename()
        except KeyboardInterrupt:
            rename()
            raise
    except OSError as error:
        # The user knows the files, and not the drafts.
        raise OSError(error.errno, error.strerror, ", ".join(map(str, files))) from error
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
