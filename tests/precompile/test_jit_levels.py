"""A scan has no data, and a strict engine compiles nothing, so neither lets a call run plain."""

import numpy as np
import pytest

import exprc
from exprc import ExprcError, RegistryMissError
from tests.helpers import assert_close, call_at, floats, refused
from tests.precompile.registry_folders import scanned, scanned_once

X = floats(4, 8)


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.delenv("EXPRC_JIT")


@pytest.mark.parametrize("look", ["1 if y.sum() > 0 else 2", "float(y[0, 0])", "len(y[y > 0])", "np.unique(y)"])
def test_a_scan_refuses_to_give_a_value_even_if_that_is_caught(tmp_path, look):
    source = f"""
        @exprc.anchor(exprc.Spec((4, 8)))
        def looking(x):
            y = x * 2
            try:
                return y * ({look})
            except Exception:
                return y
    """
    with pytest.raises(ExprcError, match="data-dependent"):
        scanned(tmp_path, source)


def test_a_scan_serves_a_function_with_outside_state(new_process, new_engine):
    source = """
        STATE = {"total": np.zeros((4, 8), np.float32)}

        @exprc.anchor(exprc.Spec((4, 8)))
        def accumulate(x):
            STATE["total"] = STATE["total"] + np.tanh(x)
    """

    def accumulate(x):
        state["total"] = state["total"] + np.tanh(x)

    registry, state = scanned_once(source), {"total": np.zeros_like(X)}
    new_process()
    exprc.load_registry(registry)
    jitted = exprc.jit(accumulate, engine=(strict := new_engine(strict=True)))
    jitted(X), call_at("replay", jitted, X)
    assert_close(state["total"], 2 * np.tanh(X))
    assert strict.stats().compiles == 0 < strict.stats().registry_hits


def test_a_strict_engine_reports_a_miss_where_a_call_would_run_plain(new_process, new_engine):
    jitted = exprc.jit(lambda x: x if np.arctan(x * x).sum() > 0 else -x, engine=new_engine(strict=True))
    for _ in range(3):
        with refused(RegistryMissError, "registry-miss"):
            jitted(X)
