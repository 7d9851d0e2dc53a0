"""A process forks while another of its threads is in its first call."""

import ast
import sys
import textwrap
from pathlib import Path

import pytest

import exprc
from exprc.nn.pretrained import extra
from tests.helpers import run_python
from tests.systems import WITHOUT_FORK

pytestmark = pytest.mark.skipif(**WITHOUT_FORK)

PACKAGE = Path(exprc.__file__).parent

# `fork_at` stops a thread at the first profiler event that each stop accepts, and forks there. A fork that `may_wait`
# for the thread cannot wake it, so then it goes on by itself. The test passes however soon it does.
PROGRAM = """
import os, signal, sys, threading, numpy as np, exprc
signal.alarm(110)
x = np.arange(8.0)
def formula(x):
    return (x * x).sum()
def first_call():
    assert exprc.jit(exprc.grad(formula))(x).tolist() == (2 * x).tolist()
def importing(name):
    return lambda frame, event, _: frame.f_code.co_name == "<module>" and frame.f_globals["__name__"] == name
def calling(name):
    return lambda frame, event, _: event == "call" and frame.f_code.co_name == name
def fork_at(*stops, may_wait, work=first_call, in_child=first_call):
    reached, forked, ahead, outcome = threading.Semaphore(0), threading.Semaphore(0), [*stops], []
    def pause(*event):
        for stop in [stop for stop in ahead if stop(*event)]:
            ahead.remove(stop)
            reached.release()
            outcome.append(forked.acquire(timeout=0.3 if may_wait else 30) or may_wait)
    thread = threading.Thread(target=lambda: (sys.setprofile(pause), work(), outcome.append("done")), daemon=True)
    thread.start()
    for _ in stops:
        assert reached.acquire(timeout=60), ahead
        if not os.fork():
            signal.alarm(60)
            in_child()
            os._exit(0)
        forked.release()
    thread.join()
    assert [os.wait()[1] for _ in stops] == [0] * len(stops), "a child failed or hung"
    assert outcome == [True] * len(stops) + ["done"], outcome
"""


def run(text, **environment):
    run_python(PROGRAM + textwrap.dedent(text), **environment)


@pytest.mark.parametrize("module", ["exprc.passes.gradients", "llvmlite.binding"])
def test_while_a_module_is_imported(module):
    run(f"fork_at(importing({module!r}), may_wait=True)")


def test_while_llvmlite_holds_its_lock():
    run("""
        def has_the_lock(frame, event, _):
            return event == "return" and frame.f_code.co_qualname == "_LLVMLock.__enter__"
        import llvmlite.binding
        fork_at(has_the_lock, may_wait=True)
    """)


def test_other_work_is_not_waited_for(tmp_path):
    """Instrumenting a function, the program's own import, writing the disk cache, and starting the runtime."""
    (tmp_path / "slow_to_import.py").write_text("")
    run(
        f"""
        sys.path.append({str(tmp_path)!r})
        def importer(x):
            import slow_to_import
            return x + 1
        stops = calling("instrumented_code"), importing("slow_to_import")
        stops += calling("write_atomically"), calling("of_process")
        fork_at(*stops, may_wait=False, work=lambda: exprc.jit(importer)(x))
        """,
        EXPRC_CACHE_MB="1",
        EXPRC_CACHE_DIR=str(tmp_path / "new"),
    )


def test_the_parent_goes_on_when_it_forks_in_an_import_and_the_other_thread_logs(tmp_path):
    (tmp_path / "forking.py").write_text(
        "from __main__ import *\n"
        "fork_at(importing('concurrent.futures._base'), may_wait=True, work=work, in_child=work)"
    )
    run(f"""
        import logging
        sys.path.append({str(tmp_path)!r})
        def work():
            import concurrent.futures  # which makes a logger, and so needs the lock that logging holds over a fork
        import forking
    """)


def test_another_librarys_hook_may_wait_for_a_thread_that_logs_and_imports():
    """Its hook runs after exprc's. The fork then comes in the middle of the import, which the child must finish."""
    run_python(
        textwrap.dedent("""
        import logging, os, signal, sys, threading
        signal.alarm(60)
        forking, importing, forked = threading.Event(), threading.Event(), threading.Event()
        os.register_at_fork(before=lambda: (forking.set(), importing.wait()), after_in_parent=forked.set)
        import exprc, numpy as np
        def pause(frame, event, _):
            if frame.f_code.co_name == "<module>" and frame.f_globals["__name__"] == "exprc.passes.gradients.rules":
                sys.setprofile(None), importing.set(), forked.wait()
        def work():
            forking.wait(), logging.getLogger("new"), sys.setprofile(pause)
            import exprc.passes.gradients
        threading.Thread(target=work).start()
        if not os.fork():
            signal.alarm(60)
            os._exit(exprc.grad(lambda x: (x * x).sum())(np.ones(2)).tolist() != [2, 2])
        assert os.wait()[1] == 0
        """)
    )


def test_while_a_gpu_driver_starts(vulkan):
    run("""
        def is_refused():
            try:
                exprc.GpuEngine()
            except exprc.DeviceError as error:
                assert error.code == "forked"
                return first_call()
            raise AssertionError("the child used the driver")
        def starts_the_driver(frame, event, _):
            return frame.f_code.co_qualname == "Instance.__init__"
        fork_at(starts_the_driver, may_wait=False, work=exprc.GpuEngine, in_child=is_refused)
    """)


def test_first_calls_take_no_lock_that_a_child_could_find_held(tmp_path):
    """This also finds the locks of the libraries that exprc calls."""
    run(
        """
        import logging
        from exprc.support import forks
        kinds, taken = (type(threading.Lock()), type(threading.RLock())), {}
        def watch(frame, event, function):
            if event == "c_call" and isinstance(lock := getattr(function, "__self__", None), kinds):
                taken[lock] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        sys.setprofile(watch)
        first_call()
        exprc.jit(exprc.nn.Linear(8, 2))(x.astype("f"))
        sys.setprofile(None)
        known = {logging._lock, *forks._repairs, *forks._llvm_locks()}
        strays = {place for lock, place in taken.items() if lock not in known and "importlib._bootstrap" not in place}
        assert known & taken.keys() and not strays, strays
        """,
        EXPRC_CACHE_MB="1",
        EXPRC_CACHE_DIR=str(tmp_path / "new"),
    )


def names_used(path):
    """Each module that the file imports, each name that it takes from one, and each `name.attribute`."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Import(names):
                yield from (("import", alias.name) for alias in names)
            case ast.ImportFrom(module, names):
                yield from (("import", f"{module}.{alias.name}") for alias in names)
            case ast.Attribute(ast.Name(owner), attribute):
                yield "attribute", f"{owner}.{attribute}"


@pytest.fixture(scope="module")
def uses():
    """The commands and the build hook have their process to themselves."""
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "cli" and path.name != "hatch.py"]
    return [(path.relative_to(PACKAGE).as_posix(), *use) for path in paths for use in names_used(path)]


def test_every_lock_comes_from_forks(uses):
    kinds = ("Lock", "RLock", "Condition", "Event", "Semaphore", "BoundedSemaphore", "Barrier")
    makers = {*(f"threading.{kind}" for kind in kinds), "_thread", "queue", "functools.cached_property"}
    found = {(path, name) for path, _, name in uses if {name, name.partition(".")[0]} & makers}
    assert found == {("support/forks.py", "threading.RLock"), ("support/caches.py", "functools.cached_property")}


def test_fork_knows_every_package_that_exprc_imports(uses):
    from exprc.support import forks

    imported = {name.partition(".")[0] for _, kind, name in uses if kind == "import"}.union(extra.PACKAGES)
    assert imported - sys.stdlib_module_names - forks.PACKAGES == set()
