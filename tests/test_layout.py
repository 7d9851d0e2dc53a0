"""The rules of the package's layout that import-linter cannot state."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(ROOT.glob("exprc/**/*.py"))
# These are groups of entry points, under which other packages announce themselves.
ENTRY_POINT_GROUPS = {"exprc.engines"}


@pytest.fixture(scope="module")
def imports():
    """Imports inside functions count, and those for type checkers do not."""
    return grimp.build_graph("exprc", exclude_type_checking_imports=True, cache_dir=None)


def test_no_file_imports_itself_through_others(imports):
    imported = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    order = list(graphlib.TopologicalSorter(imported).static_order())  # A cycle raises an error that names its files.
    assert len(order) == len(SOURCES)


def test_no_folder_has_more_than_16_files():
    counts = Counter(path.parent for path in SOURCES)
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_no_string_names_a_module_of_the_package(imports):
    """Such a string could carry a dependency past import-linter."""
    names = {*imports.modules, *[module.removeprefix("exprc.") for module in imports.modules]}
    dotted_names = {name for name in names if "." in name} - ENTRY_POINT_GROUPS
    found = [
        f"{path}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and node.value in dotted_names
    ]
    assert found == []


def test_only_the_package_of_systems_asks_which_system_this_is():
    asking = re.compile(
        r"\b(sys\.(platform|abiflags|getwindowsversion)|os\.(name|uname))\b|\b(has|get)attr\((os|sys|signal|time)\b,"
        r"|^\s*(import|from) (platform|fcntl|resource|msvcrt|winreg|shlex)\b"
        r"|^\s*from (sys|os) import .*\b(platform|name)\b",
        re.MULTILINE,
    )
    askers = {path.parent for path in SOURCES if asking.search(path.read_text("utf-8"))}
    assert askers == {ROOT / "exprc/system"}


def test_the_folders_of_tests_mirror_those_of_the_package():
    of_whole_product = {"against_torch", "bench", "packaging", "random_expressions", "random_programs"}
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/*/**/test_*.py")}
    strays = [x for x in folders if x.parts[0] not in of_whole_product and not (ROOT / "exprc" / x).is_dir()]
    assert strays == []
