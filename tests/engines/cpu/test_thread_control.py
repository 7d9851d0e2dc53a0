"""How many threads a CPU engine takes, and how threadpoolctl limits them."""

import pytest

from exprc import CpuEngine
from exprc.cli.devices import devices
from exprc.system import SYSTEM
from tests.helpers import run_python
from tests.systems import WITHOUT_FORK


@pytest.fixture(autouse=True)
def no_count_of_our_own(monkeypatch):
    monkeypatch.delenv("EXPRC_NUM_THREADS", raising=False)


@pytest.mark.parametrize(("text", "threads"), [("1", 1), ("37", 37), ("37,2", 37), (" 37 , 2 ", 37), ("100000", 256)])
def test_openmps_count_is_the_default(monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert CpuEngine().threads == threads


@pytest.mark.parametrize("text", ["", " ", "0", "-1", "auto", "2.5", ",4", "²"])
def test_an_invalid_openmp_count_is_ignored(monkeypatch, text):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert CpuEngine().threads == SYSTEM.usable_cpus()


def test_our_own_settings_win_and_devices_says_which_did(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv("OMP_NUM_THREADS", "37")
    devices()
    assert f"37, on {SYSTEM.usable_cpus()} usable CPUs (from OMP_NUM_THREADS" in capsys.readouterr().out
    monkeypatch.setenv("EXPRC_NUM_THREADS", "3")
    devices()
    assert f"3, on {SYSTEM.usable_cpus()} usable CPUs (set with EXPRC_NUM_THREADS" in capsys.readouterr().out
    assert (CpuEngine().threads, CpuEngine(threads=5).threads) == (3, 5)


@pytest.mark.skipif(**WITHOUT_FORK)
def test_a_limit_that_equals_the_default_holds_for_larger_engines():
    run_python(
        """
        import gc, os, numpy as np, exprc
        from tests.systems import thread_count
        from threadpoolctl import threadpool_info, threadpool_limits
        x = np.ones(1 << 22, np.float32)
        def reported():
            (ours,) = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "exprc"]
            return ours
        def used(engine):  # counted in a child, whose pool starts empty
            exprc.dsl.compute(engine, exprc.dsl.leaf(x) + 1)
            if not os.fork():
                exprc.dsl.compute(engine, exprc.dsl.leaf(x) + 1)
                os._exit(thread_count())
            return os.waitstatus_to_exitcode(os.wait()[1])
        assert reported() == 2
        with threadpool_limits(2):
            engine = exprc.CpuEngine(threads=6)
            assert (used(engine), reported()) == (2, 2)
        assert (used(engine), reported()) == (6, 6)
        with threadpool_limits(2):
            assert (used(engine), reported()) == (2, 2)
            with threadpool_limits(1):
                assert (used(engine), reported()) == (1, 1)
            with threadpool_limits(1, "blas"):
                assert (used(engine), reported()) == (2, 2)
            assert (used(engine), reported()) == (2, 2)
        assert (used(engine), reported()) == (6, 6)
        del engine
        gc.collect()
        assert reported() == 2
        """,
        EXPRC_NUM_THREADS="2",
    )
