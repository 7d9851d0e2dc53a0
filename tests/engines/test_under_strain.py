"""Threads, processes, signals and memory caps, each in a process of its own."""

import pytest

from tests.helpers import run_python
from tests.systems import IS_WINDOWS, WITHOUT_ADDRESS_LIMIT, WITHOUT_FORK


@pytest.mark.parametrize("rounds", [12, pytest.param(600, marks=pytest.mark.slow)])
def test_sixteen_threads_trace_and_run_on_one_engine(rounds):
    run_python(
        f"""
        import sys, numpy as np, exprc
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        def formula(x, scale):
            y = np.zeros(x.shape)
            y[1:] = x[:-1] * scale
            return np.linalg.norm(y, 1, axis=1) + (x @ x.T).max(0) + x.cumsum(1)[:, -1]
        function = exprc.jit(formula, engine=exprc.CpuEngine(3))
        def work(number):
            random = np.random.default_rng(number)
            for _ in range({rounds}):
                x = random.integers(-4, 5, (random.choice([2, 33, 200]), random.integers(1, 30) * 9)) * 1.0
                assert np.array_equal(function(x, float(number)), formula(x, number))
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(work, range(16)))
    """,
        seconds=900,
    )


@pytest.mark.parametrize("module", ["random", "numpy.random"])
def test_tracing_while_another_thread_is_halfway_through_an_import(module):
    run_python(f"""
        import sys, threading, time, numpy as np, exprc
        sys.modules.pop({module!r}, None)
        begun = threading.Event()
        def pause(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__") == {module!r} and not begun.is_set():
                begun.set(), time.sleep(0.5)
        threading.setprofile(pause)
        threading.Thread(target=__import__, args=[{module!r}]).start()
        assert begun.wait(60)
        assert exprc.jit(lambda x: np.abs(x) + 1)(np.ones(3)).sum() == 6
    """)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 100))])
def test_threads_that_make_the_first_calls_of_a_process_at_once(seed):
    run_python(f"""
        import random, threading, time, numpy as np, exprc
        from concurrent.futures import ThreadPoolExecutor
        chance, x = random.Random({seed}), np.arange(64.0).reshape(8, 8) % 5
        often = chance.choice([3e-3, 3e-4, 3e-2])
        threading.setprofile(lambda *_: chance.random() < often and time.sleep(1e-5))
        def attention(x):
            weights = np.exp((scores := x @ x.T) - scores.max(1, keepdims=True))
            return weights / weights.sum(1, keepdims=True) @ x
        formulas = [attention, lambda x: x.cumsum(1), lambda x: np.roll(np.arctan(x), 1), lambda x: x[x[0].astype(int)]]
        def work(number):
            weight = exprc.nn.Parameter(x)
            formula = formulas[(number // 2 + {seed}) % 4]
            assert np.allclose(exprc.jit(formula)(x), formula(x))
            assert np.allclose(exprc.grad(lambda x: (x * x).sum())(x), 2 * x)
            return weight
        with ThreadPoolExecutor(4) as pool:
            weights = list(pool.map(work, range(4)))
        assert np.array_equal(exprc.jit(lambda: sum(weights))(), 4 * x)
    """)


@pytest.mark.usefixtures("usual_collection")
def test_tracing_while_a_finalizer_has_interrupted_another_threads_parse(tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.py").write_text(f"def {name}(x):\n    return x + 1\n" + "pass\n" * 2000)
    run_python(f"""
        import gc, sys, threading, numpy as np, exprc
        sys.path.append({str(tmp_path)!r})
        from first import first
        from second import second
        results = []
        other = threading.Thread(target=lambda: results.append(exprc.jit(second)(np.ones(2)).tolist()))
        def collecting(*_):
            if other.ident is None and sys._getframe(1).f_code.co_name == "parse":
                other.start(), other.join(0.5)
        gc.callbacks.append(collecting)
        assert exprc.jit(first)(np.ones(2)).tolist() == [2, 2]
        other.ident or other.start()  # later Pythons collect no garbage in a parse
        other.join()
        assert results == [[2, 2]]
    """)


@pytest.mark.skipif(**WITHOUT_FORK)
def test_forking_while_other_threads_run_and_compile():
    run_python("""
        import os, signal, threading, numpy as np, exprc
        engine, x, stop = exprc.CpuEngine(3), np.ones((300, 300), np.float32), threading.Event()
        square = exprc.jit(lambda x: x @ x, engine=engine)
        def chain(x, count):
            for _ in range(count):
                x = np.abs(x) + 1
            return x
        def run():
            while not stop.is_set():
                square(x)
        def compile_more():
            for count in range(1, 60):
                stop.is_set() or exprc.jit(chain, engine=engine)(x, count)
        square(x)
        threads = [threading.Thread(target=work) for work in (run, run, compile_more)]
        [thread.start() for thread in threads]
        try:
            for number in range(12):
                if (child := os.fork()) == 0:
                    signal.alarm(60)
                    right = (square(x) == 300).all() and exprc.jit(chain, engine=engine)(x[0], 70)[0] == 71
                    os._exit(0 if right else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    """)


def test_ctrl_c_ends_a_long_plan_between_its_kernels():
    run_python("""
        import signal, threading, numpy as np, exprc
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
        engine = exprc.CpuEngine()
        @exprc.jit(engine=engine)
        def powers(x):
            for _ in range(1000):
                x = x @ x
            return x
        powers(np.eye(40, dtype="f"))
        x = np.eye(4000, dtype="f")  # whose powers take far longer than this process may
        def interrupt():
            while engine.pool_stats().live_bytes < x.nbytes:
                pass
            signal.raise_signal(signal.SIGINT)
        try:
            threading.Thread(target=interrupt).start()
            powers(x)
            raise AssertionError
        except KeyboardInterrupt:
            pass
        assert engine.pool_stats().live_bytes == 0
        assert powers(np.eye(40, dtype="f")).sum() == 40
    """)


@pytest.mark.usefixtures("usual_collection")
def test_the_process_exits_while_a_daemon_thread_is_in_a_kernel():
    done = run_python("""
        import threading, numpy as np, exprc
        square, x, started = exprc.jit(lambda x: x @ x), np.ones((700, 700), np.float32), threading.Barrier(4)
        def run():
            try:
                square(x)
            finally:
                started.wait()
            while True:
                square(x + 1)
        for _ in range(3):
            threading.Thread(target=run, daemon=True).start()
        started.wait(), square(x)
    """)
    assert not done.stderr


@pytest.mark.skipif(**WITHOUT_ADDRESS_LIMIT)
def test_under_a_memory_cap_allocations_fail_cleanly_and_idle_memory_is_given_up():
    run_python("""
        import resource, numpy as np, exprc
        engine = exprc.CpuEngine(2)
        spread = exprc.jit(lambda x, rows: np.broadcast_to(x, (rows, 1 << 18)) + 1, engine=engine)
        x = np.zeros(1 << 18, np.float32)  # 1 MB
        spread(x, 20)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
        for rows in (300, 250, 1000, 200, 280):
            try:
                assert spread(x, rows)[-1, -1] == 1 and rows < 400
            except exprc.ExprcError as error:
                assert error.code == "out-of-memory" and rows > 400, rows
        assert engine.pool_stats().live_bytes == 0
    """)


@pytest.mark.slow
def test_memory_is_flat_over_a_hundred_thousand_shapes():
    run_python(
        """
        import numpy as np, exprc
        from tests.systems import resident_bytes
        function, x = exprc.jit(lambda x: x * 2), np.ones((400, 400), np.float32)
        def resident_after(calls):
            for call in calls:
                assert function(x[: call // 400 + 1, : call % 400 + 1])[-1, -1] == 2
            return resident_bytes()
        before = resident_after(range(159_999, 110_000, -1))
        assert resident_after(range(100_000)) - before < 16 << 20
    """,
        seconds=900,
    )


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no private mmap, and tests/system tries its linker")
def test_kernels_load_where_free_pages_lie_gigabytes_apart():
    run_python("""
        import ctypes, mmap, numpy
        from exprc.codegen_cpu import targets
        from exprc.codegen_cpu.llvm import compiler as llvm
        source = "define double @f(double %x) {\\n%y = fadd double %x, 1.25\\nret double %y\\n}"
        code = llvm.compile_object(source, targets.host_targets()[0])
        loaded, large = [llvm.Library(code, ["f"])], mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, 1)
        def address(pages):
            return numpy.frombuffer(pages, "u1").ctypes.data
        pages = [mmap.mmap(-1, 4096)]
        while address(pages[-1]) > address(large):
            pages.append(mmap.mmap(-1, 4096))
        pages[0].close()
        for _ in range(150):
            loaded.append(llvm.Library(code, ["f"]))
            assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(loaded[-1].address("f"))(1.0) == 2.25
    """)
