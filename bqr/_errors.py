"""The package's warnings, and the wording that its errors share."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_MOST_LISTED = 12
_COLLECTED: ContextVar[list[tuple[str, type[Warning]]]] = ContextVar("collected")


class BqrWarning(UserWarning):
    """Something about the data or the fit that may make the result misleading."""


class ConvergenceWarning(BqrWarning):
    """An optimiser or a sampler did not converge."""


class MissingFileError(FileNotFoundError, ValueError):
    """A path that leads nowhere: a user's mistake, and what `open` would raise."""


def warn(message: str, category: type[Warning] = BqrWarning) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    if (found := _COLLECTED.get(None)) is not None:
        found.append((message, category))
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def collected() -> Iterator[list[tuple[str, type[Warning]]]]:
    """Hold back this thread's calls of `warn`, in a list. `catch_warnings` is not thread-safe."""
    found: list[tuple[str, type[Warning]]] = []
    token = _COLLECTED.set(found)
    try:
        yield found
    finally:
        _COLLECTED.reset(token)


def listing(items: Iterable[object]) -> str:
    """Quote the first few different items, and count the rest."""
    quoted = list(dict.fromkeys(map(repr, items)))
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def unknown(kind: str, name: object, choices: Iterable[object]) -> ValueError:
    """Make the error for a name that is not among the choices, suggesting the nearest."""
    choices = list(choices)
    folded = {str(choice).casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {listing(choices)}.")
