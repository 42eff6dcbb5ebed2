"""Rules of the package's shape that import-linter cannot state."""

import ast
from pathlib import Path

import bqr
from bqr._terms.formula import TermSpec
from bqr._terms.terms import Term

PACKAGE = Path(bqr.__file__).parent


def test_only_the_terms_know_their_kinds():
    terms = [kind for base in Term.__subclasses__() for kind in (base, *base.__subclasses__())]
    kinds = {kind.__name__ for kind in (*terms, *TermSpec.__args__)}
    assert {"GPTerm", "GroupTerm", "LinearTerm", "GPSpec"} <= kinds
    found = [
        f"{file.relative_to(PACKAGE)}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "_terms"
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if {getattr(node, field, None) for field in ("id", "attr", "name")} & kinds
    ]
    assert not found


def test_the_fronts_inherit_nothing():
    assert bqr.Fit.__bases__ == bqr.Model.__bases__ == (object,)
