"""The tracer sees into exprc's own code only where a module or a package declares that it is traceable."""

import collections
import json
import sys
import types

import numpy as np
import pytest

import exprc
from exprc import dsl, nn, serving
from exprc.array import trees
from exprc.support import caches, sizes
from exprc.tracing.python.visibility import is_seen
from tests.helpers import assert_agrees, floats


@pytest.mark.parametrize(
    "function",
    [
        nn.Linear.forward,
        nn.Parameter.data.fget,
        serving.Generator.__init__,
        exprc.value_and_grad,
        trees.flatten,
        sizes.ceil_div,
        caches.cached_property.__get__,
        collections.Counter.update,
        floats,
    ],
)
def test_code_that_is_written_to_be_traced_is_seen(function):
    assert is_seen(function)


@pytest.mark.parametrize(
    "function",
    [dsl.compute, exprc.gradcheck, dsl.Expr.sum, exprc.CpuEngine.__init__, exprc.jit, json.dumps, np.identity],
)
def test_other_code_is_unseen(function):
    assert not is_seen(function)


@pytest.mark.parametrize(
    ("in_package", "in_module", "level"),
    [(None, None, "rerun"), (True, None, "replay"), (None, True, "replay"), (True, False, "rerun")],
)
def test_the_nearest_declaration_decides(in_package, in_module, level, monkeypatch):
    package = types.ModuleType(f"exprc.added_{in_package}_{in_module}")
    module = types.ModuleType(f"{package.__name__}.formulas")
    for added, declared in ((package, in_package), (module, in_module)):
        monkeypatch.setitem(sys.modules, added.__name__, added)
        if declared is not None:
            added.__traceable__ = declared
    exec("def double(x): return x * 2", vars(module))
    double = module.double
    assert_agrees(lambda x: double(x) + 1, floats(3, 4), level=level)
