"""The public surface, pinned in public_api.txt. A released line of that file is kept for ever.

After adding a name, run ``python tests/test_public_api.py`` and review the change to the listing.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import bqr
from bqr._cli import _parser
from bqr._engines import registry

LISTING = Path(__file__).with_name("public_api.txt")
MODULES = ["bqr"] + [
    f"bqr.{module.name}"
    for module in pkgutil.iter_modules(bqr.__path__)
    if not module.name.startswith("_")
]


def members(cls):
    """Yield what bqr itself defines on a class, also through private bases."""
    names = {
        name for base in cls.__mro__ if base.__module__.startswith("bqr") for name in vars(base)
    }
    for name in sorted(names):
        member = inspect.getattr_static(cls, name)
        # scikit-learn adds its set_*_request methods to every subclass.
        if not name.startswith("_") and not type(member).__module__.startswith("sklearn"):
            yield name, member


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, value
            if inspect.isclass(value):
                yield from ((f"{path}.{key}", member) for key, member in members(value))


def parameters(value):
    """Return the arguments that users pass: none for a class that only bqr builds."""
    if inspect.isclass(value):
        documented = NumpyDocString(inspect.getdoc(value))["Parameters"]
        value = value.__init__ if documented else None
    if not inspect.isfunction(value):
        return None
    return [p for p in inspect.signature(value).parameters.values() if p.name != "self"]


def signature(arguments):
    bare = [p.replace(annotation=p.empty) for p in arguments]
    return str(inspect.Signature(bare))


def documented_names(value, section):
    entries = NumpyDocString(inspect.getdoc(value))[section]
    return [name.strip(" \\*") for entry in entries for name in entry.name.split(",")]


def library_lines():
    for path, value in OBJECTS.items():
        arguments = parameters(value)
        yield path + ("" if arguments is None else signature(arguments))
        if inspect.isclass(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            names = {field.name for field in fields} | set(documented_names(value, "Attributes"))
            paths = [f"{path}.{name}" for name in sorted(names) if not name.startswith("_")]
            yield from (attribute for attribute in paths if attribute not in OBJECTS)


def option_lines():
    for method in registry.METHODS:
        arguments = parameters(registry.load(method, {}))
        options = [p for p in arguments if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        yield f"options of method={method!r}: {signature(options)}"


def command_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_lines(command)
        elif not isinstance(action, argparse._HelpAction):
            words = [parser.prog, " | ".join(action.option_strings) or action.metavar]
            if action.nargs != 0 and action.option_strings:
                words.append("VALUE ..." if action.nargs == "+" else "VALUE")
                if action.default is not None:
                    words.append(f"(default: {action.default})")
            yield " ".join(words)


def listing():
    return [*library_lines(), *option_lines(), *command_lines(_parser())]


OBJECTS = dict(public_objects())


def test_the_public_surface_is_the_committed_listing():
    assert listing() == LISTING.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_a_public_module_holds_no_stray_names(name):
    module = importlib.import_module(name)
    assert {key for key in vars(module) if not key.startswith("_")} <= set(module.__all__)


@pytest.mark.parametrize("path", [path for path in OBJECTS if path != "bqr.__version__"])
def test_a_public_name_has_a_numpydoc_docstring(path):
    value = OBJECTS[path]
    assert value.__doc__
    docstring = NumpyDocString(inspect.getdoc(value))
    assert docstring["Summary"]
    expected = [p.name for p in parameters(value) or []]
    assert sorted(documented_names(value, "Parameters")) == sorted(expected)
    if inspect.isfunction(value) and value.__annotations__["return"] is not None:
        assert docstring["Returns"]


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n", encoding="utf-8")
