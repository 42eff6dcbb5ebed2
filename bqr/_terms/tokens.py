"""A formula as text: translating it for Python's parser, and finding its ``.``."""

import re

from bqr._data.expressions import PLAIN_NAME
from bqr._terms.formula import Dot

_TOKEN = re.compile(
    r"""(?P<literal>"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?:True|False|None)\b)"""
    rf"|`(?P<quoted>(?:[^`]|``)+)`|(?P<name>{PLAIN_NAME})|(?P<other>.)",
    re.DOTALL,
)
# ":" must bind tighter than "*", and among Python's operators only "**" does. So a colon becomes
# "**+", whose plus sign tells it from a real power.
_IN_PYTHON = {":": "**+", "^": "**", "\n": " ", "\r": " ", "#": "?", "\0": "?"}


def formula_error(text: str, remedy: str) -> ValueError:
    """Make the error for a formula that cannot be read."""
    shown = text if len(text) < 200 else f"{text[:200]}…"
    return ValueError(f"Cannot read the formula {shown!r}. {remedy}")


def as_python(text: str) -> tuple[list[str], dict[str, str]]:
    """Split a formula at each ``~``, and write the sides in Python's syntax.

    Each name becomes a placeholder, so that keywords and odd names are plain columns. Returns the
    sides, and the name that each placeholder stands for.
    """
    sides: list[list[str]] = [[]]
    names: dict[str, str] = {}
    for token in _TOKEN.finditer(text):
        if name := _name(token):
            placeholder = f"n{len(names)}"
            names[placeholder] = name
            sides[-1].append(f" {placeholder} ")
        elif token[0] == "~":
            sides.append([])
        else:
            sides[-1].append(_IN_PYTHON.get(token[0], token[0]))
    return ["".join(side).strip() for side in sides], names


def find_dot(text: str) -> Dot | None:
    """If a formula has a ``.``, return the terms written beside it and the columns subtracted."""
    tokens = list(_TOKEN.finditer(text))
    tilde = next((token for token in tokens if token[0] == "~"), None)
    right_side = [token for token in tokens if tilde and token.start() > tilde.start()]
    if tilde is None or not _has_dot(right_side):
        return None
    written, removed = [], []
    for sign, summand in _summands(right_side):
        term = "".join(token[0] for token in summand).strip()
        # With "n" for each name, what may be subtracted is "n" or "(n+n+...)".
        shape = "".join("n" if _name(token) else token[0].strip() for token in summand)
        if sign == "-" and re.fullmatch(r"n|\(n(\+n)*\)", shape):
            removed += [name for name in map(_name, summand) if name]
        elif sign == "-" or not term or (term != "." and _has_dot(summand)):
            raise formula_error(
                text,
                "A '.' is a term of its own, from which columns can be subtracted, as in "
                "'y ~ gp(age) + . - id'. It finds interactions by itself.",
            )
        elif term != ".":
            written.append(term)
    return Dot(text[: tilde.start()].strip(), tuple(written), tuple(removed))


def _summands(tokens: list[re.Match[str]]) -> list[tuple[str, list[re.Match[str]]]]:
    """Split tokens at each + or − outside brackets. Each piece comes with the sign before it."""
    summands: list[tuple[str, list[re.Match[str]]]] = [("+", [])]
    depth = 0
    for token in tokens:
        depth += (token[0] in "([") - (token[0] in ")]")
        if token[0] in ("+", "-") and not depth:
            summands.append((token[0], []))
        else:
            summands[-1][1].append(token)
    return summands


def _has_dot(tokens: list[re.Match[str]]) -> bool:
    return any(token[0] == "." for token in tokens)


def _name(token: re.Match[str]) -> str:
    """Return the name that a token holds, or an empty string."""
    return token["name"] or (token["quoted"] or "").replace("``", "`")
