"""What every system must do alike, tried on the one that runs the tests."""

import ctypes
import io
import json
import os
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

from exprc import CpuEngine, dsl, jit, nn
from exprc.codegen_cpu.llvm.compiler import Library, compile_object
from exprc.codegen_cpu.targets import host_targets
from exprc.system import SYSTEM
from tests.systems import INTERRUPTIBLE, is_private, let_everyone_write, press_ctrl_c


def loaded(source, *symbols, target=None):
    return Library(compile_object(source, target or host_targets()[-1]), symbols)


def test_the_clock_counts_nanoseconds_finely():
    wrapper = "define i64 @now() #0 {\n%now = call i64 @system_nanoseconds()\nret i64 %now\n}"
    library = loaded(SYSTEM.abi.system_functions + wrapper, "now")
    now = ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("now"))
    before, first = time.perf_counter_ns(), now()
    time.sleep(0.05)
    readings, after = [now() for _ in range(1000)], time.perf_counter_ns()
    assert 0.03e9 < readings[0] - first <= (after - before) * 1.01  # A sleep may end a tick of the timer early.
    assert readings == sorted(readings) and any(reading // 100 % 10_000 for reading in np.diff(readings))


def test_a_frame_may_be_much_larger_than_the_stack_has_been():
    """Windows grows a stack only through the page at its end, so a frame that skips that page would crash."""
    source = """
        define i64 @f(i64 %x) #0 {
          %frame = alloca [300000 x i8]
          store volatile i64 %x, ptr %frame
          %y = load volatile i64, ptr %frame
          ret i64 %y
        }
    """
    library, results = loaded(source, "f"), []
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("f"))
    thread = threading.Thread(target=lambda: results.append(function(7)))
    thread.start(), thread.join()
    assert results == [7]


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
def test_a_plan_keeps_the_registers_that_its_caller_holds_values_in(target):
    """LLVM keeps the twelve numbers in whichever registers the system's convention says that a call leaves alone."""
    numbers = range(12)
    source = "\n".join(
        [
            "define ptr @around(ptr %call, ptr %function, ptr %argument, ptr %numbers) #0 {",
            *(f"%at{n} = getelementptr double, ptr %numbers, i64 {n}" for n in numbers),
            *(f"%x{n} = load volatile double, ptr %at{n}\n%y{n} = fadd double %x{n}, %x{n}" for n in numbers),
            "%result = call ptr %call(ptr %function, ptr %argument)",
            *(f"store volatile double %y{n}, ptr %at{n}" for n in numbers),
            "ret ptr %result\n}",
        ]
    )
    library = loaded(source, "around", target=target)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2, ctypes.c_void_p)
    square = jit(lambda x: np.tanh(x @ x), engine=CpuEngine(1, target.name))
    x, held = np.eye(70, dtype=np.float32), np.arange(12.0)
    square(x)
    call = ctypes.cast(ctypes.pythonapi.PyObject_CallOneArg, ctypes.c_void_p)
    result = signature(library.address("around"))(call, square, x, held.ctypes.data)
    assert held.tolist() == [2 * n for n in numbers] and np.allclose(result, np.tanh(x))


def test_ctrl_c_from_the_terminal_ends_a_long_plan():
    program = """
        import signal, threading, numpy as np, exprc
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
        engine, x = exprc.CpuEngine(1), exprc.dsl.leaf(np.eye(3000, dtype="f"))
        for _ in range(2000):  # These take far longer than the test may.
            x = x @ x
        def tell_when_running():
            while not engine.stats().launches:
                threading.Event().wait(0.01)
            print("running", flush=True)
        threading.Thread(target=tell_when_running).start()
        try:
            exprc.dsl.compute(engine, x)
        except KeyboardInterrupt:
            print("interrupted", engine.pool_stats().live_bytes)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **INTERRUPTIBLE) as process:
        try:
            assert process.stdout.readline() == "running\n"
            press_ctrl_c(process)
            assert process.communicate(timeout=60)[0] == "interrupted 0\n"
        finally:
            process.kill()


def test_a_quoted_command_reaches_a_program_as_it_was():
    arguments = ["plain", "", "two words", "é 蟒", "a&b|c", "(x)", "it's", 'a="b"', "C:\\my folder\\", "[models];^"]
    program = ["-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    command = SYSTEM.command_line([sys.executable, *program, *arguments])
    assert json.loads(subprocess.check_output(command, shell=True)) == arguments


def test_a_private_folder_inherits_nothing_and_an_old_folder_is_left_alone(tmp_path):
    let_everyone_write(tmp_path)
    SYSTEM.make_private_folder(folder := tmp_path / "a b/ü 蟒")
    assert is_private(folder) and not SYSTEM.others_can_write(folder)
    SYSTEM.make_private_folder(tmp_path)
    assert SYSTEM.others_can_write(tmp_path)


def test_a_file_that_is_being_read_can_be_removed(tmp_path):
    (path := tmp_path / "ü 蟒").write_bytes(b"\r\n\x1a old")
    with SYSTEM.open_to_read(path) as file:
        path.unlink()
        assert file.read() == b"\r\n\x1a old"
    with pytest.raises(FileNotFoundError):
        SYSTEM.open_to_read(path)


@pytest.mark.parametrize("opener", [SYSTEM.open_to_read, lambda path: path.open("rb")], ids=["ours", "another's"])
def test_a_file_that_is_open_for_a_moment_is_replaced_and_its_reader_sees_the_old_one(tmp_path, opener):
    old, new, read = tmp_path / "old", tmp_path / "new", []
    old.write_bytes(b"old"), new.write_bytes(b"new")
    file = opener(old)
    reader = threading.Timer(0.2, lambda: (read.append(file.read()), file.close()))
    reader.start()
    SYSTEM.replace(new, old)
    reader.join()
    assert (read, old.read_bytes(), os.listdir(tmp_path)) == ([b"old"], b"new", ["old"])


def test_a_checkpoint_is_flushed_before_it_is_renamed_and_its_name_afterwards(tmp_path, monkeypatch):
    steps, model = [], nn.Linear(2, 2)
    nn.save(tmp_path / "run", model)  # This one may compile, and the cache renames files too.
    for name in ("flush_contents", "replace", "flush_name"):

        def recorded(*arguments, name=name, method=getattr(SYSTEM, name)):  # noqa: B008
            method(*arguments)
            steps.append(name)

        monkeypatch.setattr(SYSTEM, name, recorded)
    nn.save(tmp_path / "run", model)
    assert steps == ["flush_contents", "replace", "flush_name"]


def test_a_checkpoint_keeps_the_permissions_of_the_one_that_it_replaces(tmp_path):
    SYSTEM.make_private_folder(tmp_path / "private")
    (path := tmp_path / "run").write_bytes(b"")
    let_everyone_write(path)
    nn.save(path, nn.Linear(2, 2))
    assert SYSTEM.others_can_write(path)
    SYSTEM.copy_permissions(tmp_path / "private", path)
    nn.save(path, nn.Linear(2, 2))
    assert is_private(path)


@pytest.mark.parametrize(("encoding", "loops"), [("utf-8", "3 × 5"), ("cp1252", "3 × 5"), ("cp1251", "3 x 5")])
def test_a_report_prints_in_any_code_page(monkeypatch, encoding, loops):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    print(dsl.explain(CpuEngine(), dsl.leaf(np.ones((3, 5))).sum(1)), flush=True)
    assert loops in stream.buffer.getvalue().decode(encoding)


def test_a_command_writes_utf_8_to_a_pipe(tmp_path):
    program = "import sys, exprc.cli; sys.argv[1:] = 'cache', 'info'; exprc.cli.main()"
    environment = os.environ | {"EXPRC_CACHE_DIR": str(tmp_path / "ü 蟒"), "PYTHONIOENCODING": "", "PYTHONUTF8": "0"}
    assert "ü 蟒".encode() in subprocess.check_output([sys.executable, "-c", program], env=environment)
