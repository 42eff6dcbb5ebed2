"""The examples in the README, the manual and the docstrings run."""

import doctest
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from test_public_api import OBJECTS

import bqr

ROOT = Path(__file__).parents[1]
REFRESH = runpy.run_path(str(ROOT / "docs" / "refresh.py"))
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in REFRESH["PAGES"]
}

pytestmark = pytest.mark.filterwarnings("error::bqr.ConvergenceWarning")


@pytest.fixture(autouse=True)
def empty_folder_and_no_screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_a_page_runs_and_shows_its_warnings_and_pictures(page):
    count = 0
    for example, printed, figure in REFRESH["run"](ROOT / page):
        shown, count = example["output"] or "", count + 1
        assert "ConvergenceWarning" not in printed
        # The digits differ between machines, so they are not compared.
        assert printed.count("BqrWarning") == shown.count("BqrWarning"), printed
        assert printed or not shown, example["code"]
        assert bool(figure) == bool(example["picture"]), example["code"]
    assert count == PAGES[page].count("```python")


def test_every_picture_is_drawn_by_an_example():
    drawn = {
        (ROOT / page).parent / example["picture"]
        for page, text in PAGES.items()
        for example in REFRESH["EXAMPLE"].finditer(text)
        if example["picture"]
    }
    assert drawn == set(ROOT.glob("docs/images/*.png"))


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
