"""The manual's code runs, its links lead somewhere, and its lists are whole."""

import ast
import re
import runpy
from pathlib import Path

import pytest

from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


@pytest.mark.parametrize("page", [path for path, text in PAGES.items() if "```python" in text], ids=lambda x: x.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, request, warm_programs):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    if "GpuEngine" in code:
        request.getfixturevalue("vulkan")
    monkeypatch.chdir(tmp_path)
    assert "Warning" not in run_python(code).stderr


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", text)):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall("^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert target.exists(), (page.name, file)
            assert anchor in ["", *[re.sub(r"[^\w-]", "", x.lower().replace(" ", "-")) for x in headings]], (
                page,
                anchor,
            )


def test_every_error_code_is_explained():
    calls = [x for path in ROOT.glob("exprc/**/*.py") for x in ast.walk(ast.parse(path.read_text("utf-8")))]
    raised = {
        call.args[0].value
        for call in calls
        if isinstance(call, ast.Call)
        and re.fullmatch(r"(?!Internal)\w+Error|_RefusingLock", getattr(call.func, "id", ""))
        and len(call.args) == 2
        and isinstance(call.args[0], ast.Constant)
    }
    firsts = re.findall(r"^\| (`.*?) \|", PAGES[ROOT / "docs/errors.md"], re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(firsts))) == raised


def test_the_coverage_table_is_that_of_the_code():
    assert runpy.run_path(str(ROOT / "tools/write_coverage.py"))["page"]() == PAGES[ROOT / "docs/numpy.md"]
