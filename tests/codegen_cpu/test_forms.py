"""The backend dispatches on a kernel's form in one table."""

from pathlib import Path

import pytest

from exprc.codegen_cpu import forms
from exprc.ir.kernel.kernel import Form


@pytest.mark.parametrize("form", Form)
def test_every_form_has_a_schedule(form):
    assert callable(forms.rules_for(form).schedule)


def test_no_other_module_tests_a_form():
    table = Path(forms.__file__)
    assert [path for path in table.parent.rglob("*.py") if "Form." in path.read_text("utf-8")] == [table]
