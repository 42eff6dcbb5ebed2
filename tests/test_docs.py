"""The examples in the README, the manual and the docstrings run."""

import doctest
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from test_public_api import OBJECTS

import bqr

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}

pytestmark = pytest.mark.filterwarnings("error::bqr.ConvergenceWarning")


@pytest.fixture(autouse=True)
def empty_folder_and_no_screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if BLOCK.search(text)])
def test_a_page_runs_from_top_to_bottom(page):
    text, namespace = PAGES[page], {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # With this padding, a traceback shows the page's own lines.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], ROOT / page, "exec"), namespace)


@pytest.mark.parametrize(
    "path", [path for path, value in OBJECTS.items() if ">>>" in (value.__doc__ or "")]
)
def test_a_docstring_example_gives_what_it_shows(path):
    example = doctest.DocTestParser().get_doctest(OBJECTS[path].__doc__, {}, path, None, None)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_the_api_reference_has_every_public_name():
    reference = "".join(text for page, text in PAGES.items() if page.startswith("docs/api/"))
    listed = re.findall(r"^\.\. auto\w+:: bqr\.(\w+)", reference, re.MULTILINE)
    assert sorted(listed) == sorted(set(bqr.__all__) - {"__version__"})
