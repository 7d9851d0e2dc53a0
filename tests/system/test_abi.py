"""Code for every system compiles and links on any of them, and calls only what that system has."""

import ctypes
import math
import re
import struct

import numpy as np
import pytest
from llvmlite import binding

from exprc import CpuEngine, dsl, grad
from exprc.codegen_cpu.generate import generate, schedule
from exprc.codegen_cpu.llvm import compiler
from exprc.codegen_cpu.runtime.native import runtime_source
from exprc.codegen_cpu.serial.entry import serial_runtime_source
from exprc.codegen_cpu.serial.writer import serial_source
from exprc.codegen_cpu.targets import TARGETS
from exprc.ir.graph.nodes import signature
from exprc.ir.kernel.kernel import Form
from exprc.ir.kernel.loop_nests import specialised
from exprc.system import SYSTEM, coff
from exprc.system.abi import LINUX, MACOS, WINDOWS
from exprc.tracing.loops.sites import Wishes, site_of
from exprc.tracing.nests.reads import FUNCTION
from tests.codegen_cpu.test_schedules import CASES
from tests.helpers import softmax

ARM = TARGETS["aarch64"]

# A name that is added here must be one that the system's own reference has.
PTHREADS = {"pthread_create", "pthread_cond_broadcast", "pthread_cond_init", "pthread_cond_wait", "sched_yield"}
PTHREADS |= {"pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock", "posix_memalign", "free"}
SYSTEM_CALLS = {
    "linux": PTHREADS | {"clock_gettime", "madvise"},
    "darwin": PTHREADS | {"clock_gettime_nsec_np", *(f"pthread_attr_{x}" for x in ("init", "setstacksize", "destroy"))},
    "win32": {
        *("InitializeSRWLock", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive", "SwitchToThread"),
        *("InitializeConditionVariable", "SleepConditionVariableSRW", "WakeAllConditionVariable"),
        *("CreateThread", "CloseHandle", "_aligned_malloc", "_aligned_free"),
        *("QueryPerformanceCounter", "QueryPerformanceFrequency"),
    },
}


# To the variants of maps, reductions and products, these add the other forms, and what LLVM could leave to a library.
PROGRAMS = {name: case[:3] for name, case in CASES.items()} | {
    "attention": (lambda q, k, v: softmax(q @ k.T) @ v, [(40, 16), (50, 16), (50, 16)], "f4"),
    "scan": (lambda x: np.cumsum(x, 1), [(40, 50)], "f4"),
    "recurrence": (lambda x: np.cumprod(x, 1), [(40, 50)], "f4"),
    "scatter": (lambda x, at: grad(lambda x: x[at.astype(int)].sum())(x), [(40, 8), (9,)], "f4"),
    "math": (lambda x, y: np.sin(x) ** y + np.fmod(x, y) + np.rint(x) + np.log(y), [(99,), (99,)], "f8"),
    "conversions": (lambda x: x.astype("u8").astype("f2") + (x.astype("i8") // 7).astype("f4"), [(99,)], "f2"),
}


def launches_of(name):
    function, shapes, dtype = PROGRAMS[name]
    roots = [function(*(dsl.leaf(np.zeros(shape, dtype)) for shape in shapes))._node]
    leaves = signature(roots)[1]
    plan = CpuEngine()._runner.plan(roots, leaves, [leaf.value for leaf in leaves], [None])
    return list(map(specialised, plan.launches))


def sources_of(name, target):
    return [generate(x.kernel, schedule(x, target, 2).variant, target).text for x in launches_of(name)]


def elf_imports(code):
    sections = {each.name(): each.data() for each in binding.ObjectFileRef.from_data(code).sections()}
    symbols = np.frombuffer(sections[b".symtab"], "<u4,u1,u1,<u2,<u8,<u8")
    return {sections[b".strtab"][row[0] :].split(b"\0")[0].decode() for row in symbols if row[0] and not row[3]}


def mach_o_imports(code):
    """The undefined symbols of a 64-bit Mach-O object, each with the underscore that starts a C name there."""
    magic, command_count = struct.unpack_from("<I12xI", code)
    assert magic == 0xFEEDFACF
    start = 32
    for _ in range(command_count):
        kind, size, symbols_at, count, strings_at = struct.unpack_from("<5I", code, start)
        if kind == 2:  # This is LC_SYMTAB.
            symbols = np.frombuffer(code, "<u4,u1,u1,<u2,<u8", count, symbols_at)
            return {code[strings_at + int(row[0]) :].split(b"\0")[0].decode() for row in symbols if not row[2]}
        start += size
    raise AssertionError("it has no symbols")


def link_mach_o(code, exported):
    """JITLink takes any format, so on Linux too it can apply the relocations, though nothing may be run."""
    builder = binding.JITLibraryBuilder().add_object_img(code).export_symbol(f"_{exported}")
    for name in mach_o_imports(code):
        builder.import_symbol(name, 0x1000)
    with compiler.compiler_lock:
        return builder.link(compiler._linker(), f"mach-o {next(compiler._library_numbers)}")[f"_{exported}"]


def test_the_programs_have_every_form():
    assert {launch.kernel.form for name in PROGRAMS for launch in launches_of(name)} == set(Form)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kernel_for_aarch64_needs_no_library_on_linux_or_macos(name):
    for source in sources_of(name, ARM):
        assert not elf_imports(compiler.compile_object(source, ARM, LINUX))
        code = compiler.compile_object(source, ARM, MACOS)
        assert not mach_o_imports(code)
        assert SYSTEM.abi is not LINUX or link_mach_o(code, "run")


@pytest.mark.parametrize("name", ["attention", "gemm blocks"])
def test_a_kernel_for_macos_leaves_x18_to_the_system(name):
    (source,) = sources_of(name, ARM)
    with compiler.compiler_lock:
        linux, macos = (
            compiler._machine(ARM, x).emit_assembly(compiler._parse(source, ARM, x)) for x in (LINUX, MACOS)
        )
    assert re.search(r"\b[xw]18\b", linux) and not re.search(r"\b[xw]18\b", macos)


@pytest.mark.parametrize("name", ["attention", "scan", "scatter", "math", "conversions", "rows split", "gemm blocks"])
def test_a_kernel_for_windows_needs_at_most_the_stack_probe(name):
    target = TARGETS["x86-64-v2"]  # It has the fewest instructions, and so LLVM has the most use for a library.
    for source in sources_of(name, target):
        image = coff.Image(compiler.compile_object(source, target, WINDOWS))
        assert set(image.imports) <= {"__chkstk"} and "run" in image.exports and image.function_table


@pytest.mark.parametrize("abi", [LINUX, MACOS, WINDOWS], ids=lambda abi: abi.name)
def test_the_runtime_calls_only_python_and_its_system(abi):
    target = TARGETS["x86-64-v2"] if abi is WINDOWS else ARM
    source = runtime_source(target, abi)
    code = compiler.compile_object(source, target, abi)
    if abi is MACOS:
        imports = {name.removeprefix("_") for name in mach_o_imports(code)}
        assert SYSTEM.abi is not LINUX or link_mach_o(code, "launch")
    else:
        imports = set(coff.Image(code).imports) if abi is WINDOWS else elf_imports(code)
    assert {name for name in imports if not hasattr(ctypes.pythonapi, name) or name[:2] != "Py"} == SYSTEM_CALLS[
        abi.name
    ]
    assert "..." not in source  # Apple passes variadic arguments in another way.


def _swings(x, modulus):
    out, state = np.zeros(len(x)), 1
    for i in range(len(x)):
        state = state * (i + 3) % modulus
        out[i] = math.exp(x[i]) + x[i] ** 0.3 + x[i] % 2 + round(x[i]) + state
    return np.sin(out), x.copy()


@pytest.mark.parametrize("abi", [LINUX, MACOS, WINDOWS], ids=lambda abi: abi.name)
def test_serial_code_calls_only_python_and_the_c_library(abi):
    target = TARGETS["x86-64-v2"] if abi is WINDOWS else ARM
    starts = {"x": np.ones(100), "modulus": 97, FUNCTION: _swings}
    kernel = site_of(_swings.__code__, globals(), None).find(starts, Wishes(False))[0].outcome.program.kernel

    def imports(source, optimises):
        code = compiler.compile_object(source, target, abi, optimises=optimises)
        if abi is MACOS:
            return {name.removeprefix("_") for name in mach_o_imports(code)}
        return set(coff.Image(code).imports) - {"__chkstk"} if abi is WINDOWS else elf_imports(code)

    of_runtime = {
        x
        for x in imports(serial_runtime_source(target, abi), False)
        if not hasattr(ctypes.pythonapi, x) or x[:2] != "Py"
    }
    assert of_runtime <= SYSTEM_CALLS[abi.name] | {"memcpy"}
    assert (
        {"exp"} <= imports(serial_source(kernel, target), True) <= {"exp", "pow", "fmod", "memset", "bzero", "memcpy"}
    )
