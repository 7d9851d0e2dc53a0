"""`jit` is right wherever a function was defined, and whether or not its source can be found."""

import importlib.util
import linecache
import subprocess
import sys

import pytest

from tests.helpers import assert_agrees, floats

X = floats(3, 4)
PROGRAM = """\
import numpy as np
import exprc

class Meter:
    def __init__(self):
        self.total, self.calls = np.zeros(3), 0
    @exprc.jit
    def add(self, x):
        self.calls += 1
        self.total = self.total + np.sort(x * GAIN)
        return self.total.sum()

@exprc.jit
def magnitude(x):
    return x * 2 if float(x.sum()) > 0 else -x

GAIN, meter, x = 1.0, Meter(), np.array([3.0, 1, 2])
sums = [float(meter.add(x)) for _ in range(3)]
GAIN = 10.0
sums.append(float(meter.add(x)))
print("result", sums, meter.calls, magnitude(x).tolist(), magnitude(-x).tolist())
print("levels", meter.add.explain(x).level, magnitude.explain(x).level, bool(meter.add.explain(x).kernels))
"""
IN_IPYTHON = """\
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in sys.stdin.read().split(sys.argv[1]):
    shell.run_cell(cell, store_history=True).raise_error()
"""
HOSTS = {
    "script": ["script.py"],
    "command": ["-c", PROGRAM],
    "stdin": ["-"],
    "repl": ["-i"],
    "ipython, one cell": ["-c", IN_IPYTHON, "no such text"],
    "ipython, many cells": ["-c", IN_IPYTHON, "\n\n"],
}


@pytest.mark.parametrize("host", HOSTS)
def test_a_program_in_each_host(host, tmp_path, monkeypatch):
    if host.startswith("ipython"):
        pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # where the REPL keeps its history
    (tmp_path / "script.py").write_text(PROGRAM)
    command = [sys.executable, *HOSTS[host]]
    done = subprocess.run(command, input=PROGRAM, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    expected = ["result [6.0, 12.0, 18.0, 78.0] 4 [6.0, 2.0, 4.0] [3.0, 1.0, 2.0]", "levels replay rerun True"]
    assert done.stdout.splitlines() == expected, done.stderr


SOURCE = """\
import numpy as np

def step(x, state):
    state["total"] = state["total"] * 0.5 + np.tanh(x)
    return [row * 2 for row in state["total"]]

def branch(x, state):
    while x.max() > 0.5:
        x = x - 1
    return step(x, state)
"""


def assert_module_agrees(names):
    for name, level in (("step", "replay"), ("branch", "replay")):
        assert_agrees(names[name], X, {"total": X * 0}, level=level)


def test_a_function_without_source():
    exec(SOURCE, names := {})
    assert_module_agrees(names)


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: path.write_text(SOURCE.replace("0.5", "0.7")),
        lambda path: path.write_text(SOURCE.replace("tanh", "sinh").replace("x - 1", "x - 2")),
        lambda path: path.write_text("\n\n" + SOURCE),
        lambda path: path.write_text("def ("),
        lambda path: path.unlink(),
    ],
    ids=["a constant", "a name", "moved", "broken", "deleted"],
)
def test_a_file_that_is_edited_after_its_import_does_not_count(tmp_path, edit):
    (path := tmp_path / "edited.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    edit(path)
    linecache.checkcache(str(path))
    assert_module_agrees(vars(module))


def test_lambdas_on_one_line_are_told_apart():
    for function in (lambda x: x + 1, lambda x: x + 2, lambda x: (lambda x: x * 3)(x) - 1):
        assert_agrees(function, X, level="replay")
