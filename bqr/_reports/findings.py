"""What `Fit.diagnose` returns."""

import textwrap
from collections.abc import Iterable

WIDTH = 100


class Findings(list[str]):
    """One sentence or two for each problem, with its remedy. It is empty if none was found.

    `checked` says what passed or could not be checked, and is printed after the problems.
    """

    def __init__(self, problems: Iterable[str] = (), checked: Iterable[str] = ()) -> None:
        super().__init__(problems)
        self.checked = list(checked)

    def __repr__(self) -> str:
        lines = [textwrap.fill(f"- {text}", WIDTH, subsequent_indent="  ") for text in self]
        notes = [textwrap.fill(text, WIDTH) for text in self.checked]
        return "\n".join((lines or ["No problems found."]) + notes)


def at_levels(taus: Iterable[float]) -> str:
    """Name a few levels, as in ``τ = 0.1, 0.9``, and count the rest."""
    names = list(dict.fromkeys(f"{tau:g}" for tau in taus))
    return f"τ = {', '.join(names[:6])}" + (f" and {len(names) - 6} more" if names[6:] else "")
