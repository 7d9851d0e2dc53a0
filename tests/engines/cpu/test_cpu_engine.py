"""What is particular to the CPU: settings, sharing memory with NumPy, the pool, and threads."""

import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exprc
from exprc import CpuEngine, Device, DeviceError, DTypeError, dsl
from exprc.codegen_cpu.targets import TARGETS, host_targets
from exprc.system import SYSTEM
from tests.helpers import assert_close, assert_same, floats, refused, run_python, softmax, value, whole
from tests.systems import WITHOUT_FORK


def test_settings_come_from_arguments_then_the_environment(monkeypatch):
    baseline, best = host_targets()[0].name, host_targets()[-1].name
    monkeypatch.delenv("EXPRC_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("EXPRC_CPU_TARGET", raising=False)
    assert (CpuEngine().threads, CpuEngine().target, CpuEngine().device()) == (SYSTEM.usable_cpus(), best, Device.CPU)
    monkeypatch.setenv("EXPRC_NUM_THREADS", " 3 ")
    monkeypatch.setenv("EXPRC_CPU_TARGET", baseline)
    assert (CpuEngine().threads, CpuEngine().target) == (3, baseline)
    assert (CpuEngine(5, best).threads, CpuEngine(5, best).target) == (5, best)


@pytest.mark.parametrize(
    ("name", "text"),
    [("EXPRC_NUM_THREADS", "0"), ("EXPRC_NUM_THREADS", "two"), ("EXPRC_DEBUG", "plans"), ("NN_MEM_STATS", "2")],
)
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with refused(ValueError, "bad-environment", name):
        CpuEngine()


def test_bad_settings():
    foreign = next(name for name, target in TARGETS.items() if target not in host_targets())
    for options, code in (
        ({"target": "pentium"}, "unknown-target"),
        ({"target": foreign}, "unsupported-target"),
        ({"threads": 0}, "bad-thread-count"),
        ({"threads": 1.5}, "not-an-integer"),
        ({"threads": 10**6}, "thread-limit"),
    ):
        with refused(exprc.ExprcError, code):
            CpuEngine(**options)


def test_debug_topics(monkeypatch, capsys):
    monkeypatch.setenv("EXPRC_DEBUG", "plan,source,time,values,nan")
    engine, x = CpuEngine(), np.array([4, -1], np.float32)
    dsl.compute_into(engine, dsl.sqrt(dsl.leaf(x) * 4) + 1, x)
    assert_same(x, np.array([5, np.nan], np.float32))
    printed = capsys.readouterr()
    assert printed.out == ""
    for pattern in (
        r"\[plan\] \n#",
        r"\[source\] key=\w{16}\ndefine",
        r"\[time\] key=\w{16} [\d.]+ µs",
        r"\[values\] .*5\., +nan",
        r"\[nan\] sqrt .* at \(1,\)",
    ):
        assert re.search(pattern, printed.err), pattern
    double = exprc.jit(lambda x: x + x, engine=engine)
    for argument in (x, engine.from_matrix(x), x, x[:1]):
        assert_same(double(argument), np.asarray(argument) * 2)


@pytest.mark.usefixtures("usual_collection")
def test_memory_statistics_are_printed_at_the_start_and_at_exit():
    lines = run_python(
        "import exprc; kept = exprc.CpuEngine().create_tensor(256)", NN_MEM_STATS="1"
    ).stderr.splitlines()
    assert [line.split()[:4] for line in lines] == [
        ["[mem]", "engine-init", "direct{", "blocks=0"],
        ["[mem]", "exit", "direct{", "blocks=1"],
    ]


def test_importing_loads_no_compiler_and_starts_no_thread():
    run_python("""
        import sys, numpy
        from tests.systems import thread_count
        threads = thread_count()
        import exprc
        assert not {"llvmlite", "ml_dtypes", "rich", "typer"} & set(sys.modules)
        assert thread_count() == threads
    """)


def test_tensors_share_memory_with_numpy():
    engine, x = CpuEngine(), whole(4, 6)
    borrowed, owned = engine.borrow(x[:, ::2]), engine.from_matrix(x)
    engine.zero(borrowed)
    assert not x[:, ::2].any() and x.any()
    assert np.shares_memory(np.from_dlpack(owned), np.asarray(owned))
    assert not np.shares_memory(np.array(owned), np.asarray(owned))
    with refused(DTypeError, "cannot-borrow"):
        engine.borrow(x.astype(">f4"))


def test_memory_returns_to_the_pool_when_the_last_view_dies():
    engine, x = CpuEngine(), dsl.leaf(floats(1000, 1000))
    engine.release_idle_pool_blocks()
    row = value(engine, x + 1)[7]
    expected = row.copy()
    assert engine.pool_stats().live_bytes == 4_000_000
    assert not np.shares_memory(value(engine, x * 2), row)
    assert_same(row, expected)
    address = row.__array_interface__["data"][0] - 7 * 4000
    del row
    stats = engine.pool_stats()
    assert (stats.live_bytes, stats.blocks) == (0, 0) and stats.peak_bytes >= 8_000_000 <= stats.idle_bytes
    assert re.fullmatch(
        r"direct\{ blocks=0 live_bytes=0 peak_bytes=\d+ total_blocks=\d+ total_bytes=\d+ \} idle\{.*\}", str(stats)
    )
    assert value(engine, x + 1).__array_interface__["data"][0] == address
    engine.release_idle_pool_blocks()
    assert engine.pool_stats().idle_bytes == 0


def test_a_result_outlives_its_engine():
    result = value(CpuEngine(), dsl.arange(1000) * 2)
    gc.collect()
    assert_same(result, np.arange(1000) * 2)


def test_a_fused_kernel_allocates_its_output_and_little_more():
    engine, x = CpuEngine(threads=2), dsl.leaf(floats(4096, 1024))
    for expr in (softmax(x), softmax(x, 0), dsl.tanh(x @ x[:1024].T)):
        dsl.compute(engine, expr)
    assert engine.pool_stats().peak_bytes < 4096 * 1024 * 4 + (8 << 20)


def test_plans_keep_no_array_alive():
    engine, x = CpuEngine(), floats(10)
    references = sys.getrefcount(x)
    dsl.compute(engine, dsl.leaf(x) + 1)
    double = exprc.jit(lambda x: x * 2, engine=engine)
    double(x)
    gc.collect()
    assert sys.getrefcount(x) == references


def test_too_large_a_result_is_an_error_and_not_a_crash():
    engine = CpuEngine()
    with refused(MemoryError, "out-of-memory"):
        dsl.compute(engine, (dsl.ones(5), dsl.zeros(2**47)))
    with refused(DeviceError, "out-of-memory"):
        engine.create_tensor(2**47)
    assert engine.pool_stats().live_bytes == 0


@pytest.mark.usefixtures("usual_collection")
def test_memory_is_flat_over_many_calls():
    run_python("""
        import numpy as np, exprc
        from exprc import dsl
        from tests.systems import resident_bytes
        engine, x = exprc.CpuEngine(), np.ones(5000, np.float32)
        pair = exprc.jit(lambda x, a: (x * a, x.sum()), engine=engine)

        def resident_after(calls):
            for call in calls:
                pair(x[:100], call / 7)
                dsl.compute(engine, dsl.leaf(x[:100]) * call)
                if call % 25 == 0:
                    dsl.compute(engine, dsl.leaf(x[: call // 25 % 2500]) * 2.0)
            return resident_bytes()

        before = resident_after(range(70_000))
        assert resident_after(range(100_000)) - before < 2 << 20
    """)


def test_many_python_threads_share_an_engine_and_one_compile():
    engine, x = CpuEngine(), floats(300, 500)
    function = exprc.jit(lambda x, shift: softmax(np.cos(x * shift) ** 3), engine=engine)

    def work(shift):
        return [function(x, float(shift)) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for shift, results in enumerate(pool.map(work, range(8))):
            assert_close(results[0], softmax(np.cos(x.astype("d") * shift) ** 3))
            assert all(np.array_equal(result, results[0]) for result in results)
    assert engine.stats().compiles == 1


def test_a_failed_compile_is_not_remembered(monkeypatch):
    engine, x = CpuEngine(), whole(9)
    expr = dsl.trunc(dsl.ceil(dsl.floor(x) * 3) - 2) * 5

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("exprc.store.cpu_jobs.compile_object", interrupted)
        dsl.compute(engine, expr)
    assert_same(value(engine, expr), (x * 3 - 2) * 5)


@pytest.mark.skipif(**WITHOUT_FORK)
def test_a_forked_child_gets_threads_of_its_own():
    run_python("""
        import os, numpy as np, exprc
        from tests.systems import thread_count
        engine, x = exprc.CpuEngine(threads=3), np.ones(10**6, np.float32)
        total = exprc.jit(lambda x: x.sum(), engine=engine)
        assert total(x) == 10**6
        if (child := os.fork()) == 0:
            right = total(x) == 10**6 and exprc.jit(lambda x: (x + x).max(), engine=engine)(x) == 2
            os._exit(0 if right and thread_count() == 3 else 1)
        assert os.waitpid(child, 0)[1] == 0 and total(x) == 10**6
    """)


def test_the_engine_works_after_ctrl_c():
    run_python("""
        import signal, threading, numpy as np, exprc
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
        x = np.ones((600, 600), np.float32)
        square = exprc.jit(lambda x: x @ x)
        for delay in (0.001, 0.02, 0.1, 0.3):
            try:
                threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                while True:
                    square(x)
            except KeyboardInterrupt:
                pass
        assert (square(x) == 600).all()
    """)


def test_the_pieces_of_a_cut_launch_are_explained_and_timed_as_that_launch(monkeypatch, capsys):
    monkeypatch.setenv("EXPRC_DEBUG", "time")
    engine, x = CpuEngine(), dsl.leaf(np.ones((9001, 40), np.float32))
    (kernel,), (whole,) = (dsl.explain(each, x.T @ x).kernels for each in (engine, CpuEngine(strict=True)))
    assert kernel.source.count("define void") == 2 * whole.source.count("define void") > 0
    dsl.compute(engine, x.T @ x)
    assert capsys.readouterr().err.count(f"key={kernel.key} ") == 3
