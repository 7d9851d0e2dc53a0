"""The folders of the CPU code generator import each other one way only."""

import re
from pathlib import Path

import pytest

from exprc import codegen_cpu

PACKAGE = Path(codegen_cpu.__file__).parent
MAY_IMPORT = {
    "llvm": set(),
    "math": {"llvm"},
    "runtime": {"llvm"},
    "reduce": {"llvm"},
    "matmul": {"llvm", "reduce"},
    "attention": {"llvm"},
    "scan": {"llvm"},
}
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_the_folders_below_it(folder):
    source = "\n".join(path.read_text() for path in (PACKAGE / folder).glob("*.py"))
    imported = set(re.findall(r"exprc\.codegen_cpu\.(\w+)", source)).intersection(FOLDERS)
    assert imported - {folder} <= MAY_IMPORT[folder]
