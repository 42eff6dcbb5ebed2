"""Seeds, progress bars and BLAS threads."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

_SMALL_MATRIX = 1000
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


def blas_threads(matrix_size: int) -> AbstractContextManager[Any]:
    """Use one BLAS thread on small matrices, where waking more costs more than the work."""
    return (
        _pools().limit(limits=1, user_api="blas") if matrix_size < _SMALL_MATRIX else nullcontext()
    )


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()
