import pytest

from exprc.tracing.array_loops import rolling
from exprc.tracing.loops import serial


@pytest.fixture(autouse=True)
def rolls_small_loops(monkeypatch):
    """Loops over arrays as small as these tests' would otherwise become serial kernels, or unroll."""
    monkeypatch.setattr(rolling, "UNROLLED_OPERATIONS", 0)
    monkeypatch.setattr(serial._Run, "is_wanted", lambda *_: False)
