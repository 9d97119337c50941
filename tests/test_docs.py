"""Runs the manual's code, page by page, and the examples that no other test runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README.md"), *sorted((ROOT / "docs").glob("*.md"))]
# Every Python block that is not marked, and every shell block that is.
_BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh run)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def _name(page):
    return page.name


def _pages_with_code():
    for page in PAGES:
        if _BLOCK.search(page.read_text()):
            # The recipes compile three real models.
            yield pytest.param(page, marks=[pytest.mark.long] if page.name == "optimize.md" else [])


@pytest.mark.parametrize("page", list(_pages_with_code()), ids=_name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in _BLOCK.finditer(text):
        if block[1] == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec"), namespace)
        else:
            subprocess.run(["sh", "-ec", block[2]], check=True)


@pytest.mark.parametrize("page", PAGES, ids=_name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*\w)#?([\w-]*)\)", page.read_text()):
        assert (target := page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.long
@pytest.mark.parametrize(
    ("example", "says"),
    [("demo.py", "Largest difference from eager"), ("score_on_ray.py", "of which 0 imported torch")],
)
def test_an_example_runs(example, says, tmp_path):
    """Each holds its results against eager, and fails if they differ."""
    done = subprocess.run([sys.executable, ROOT / "examples" / example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert says in done.stdout
