"""Programs that were written with no thought for a compiler give plain Python's results under `jit`."""

import numpy as np
import pytest

import exprc
from bench import loops, ordinary
from bench.calls import CHECKED_CALLS, agree, leaves
from tests.stacks import sweep

WITH_LOOPS = loops.cases("small")
CASES = ordinary.cases("small") | WITH_LOOPS
SWEPT = WITH_LOOPS.keys() - {"floyd_warshall", "phase_locked_loop"}


@pytest.mark.parametrize("always", [False, True], ids=["default", "always"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[sweep] if name in SWEPT else []) for name in CASES])
def test_an_ordinary_program_gives_what_python_gives(name, always, monkeypatch):
    if name in ordinary.NEED_SCIPY:
        pytest.importorskip("scipy")
    if always:
        monkeypatch.setenv("EXPRC_JIT", "always")
    else:
        monkeypatch.delenv("EXPRC_JIT", raising=False)
    function, make = CASES[name]
    jitted = exprc.jit(function)

    for seed in range(CHECKED_CALLS):  # each call has new values, which a wrong replay would miss
        ours, theirs = make(np.random.default_rng(seed)), make(np.random.default_rng(seed))
        actual, expected = (jitted(*ours), ours), (function(*theirs), theirs)
        assert agree(list(leaves(actual)), list(leaves(expected))), f"call {seed + 1}: {actual} is not {expected}"
