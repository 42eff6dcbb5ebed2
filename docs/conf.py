"""Sphinx's configuration. ``make docs`` builds the site."""

from typing import Any

import bqr

project = html_title = "bqr"
release = bqr.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "py:obj"
# The baselines inherit their score.
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
# Without this, an attribute such as coef_ loses its underscore.
strip_signature_backslash = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"


def _skip_foreign(
    app: Any, what: str, name: str, member: Any, skip: bool, options: Any
) -> bool | None:
    """Leave out what classes inherit from pandas, scikit-learn and Python."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return None if str(getattr(function, "__module__", "")).startswith("bqr") else True


def setup(app: Any) -> None:
    """Connect the hook above."""
    app.connect("autodoc-skip-member", _skip_foreign)
