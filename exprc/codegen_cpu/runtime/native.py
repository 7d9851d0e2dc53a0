"""This module assembles the runtime's LLVM IR, and connects its compiled code to Python and NumPy."""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from exprc.codegen_cpu.llvm.builder import Module
from exprc.codegen_cpu.llvm.compiler import Library, keep_forever
from exprc.codegen_cpu.runtime.control_flow import write_program_runner
from exprc.codegen_cpu.runtime.launcher import write_launcher
from exprc.codegen_cpu.runtime.memory_pool import POOL, write_memory_pool
from exprc.codegen_cpu.runtime.structs import IMPORTS
from exprc.codegen_cpu.runtime.thread_pool import MAX_THREADS, write_thread_pool
from exprc.codegen_cpu.targets import Target
from exprc.errors import DeviceError
from exprc.system import SYSTEM
from exprc.system.abi import Abi

_METH_FASTCALL = 0x80  # This is CPython's flag for a built-in function that takes its arguments as a C array.
# These are places in NumPy's table of C functions, which its ABI fixes.
_NUMPY_FUNCTIONS = {"new_scalar": 60, "new_array": 94, "set_base": 282}


class _MethodDefinition(ctypes.Structure):
    """This is CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class BuiltinMaker:
    """A BuiltinMaker makes built-in functions of one piece of native code, which takes METH_FASTCALL's arguments."""

    def __init__(self, name: bytes, code: int) -> None:
        self._method = _MethodDefinition(name, code, _METH_FASTCALL, None)
        self._new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )

    def bound_to(self, holder: tuple[Any, ...]) -> Callable[..., Any]:
        """Return a function whose `self` is the holder. It is valid for as long as this maker lives."""
        builtin: Callable[..., Any] = self._new_builtin(ctypes.addressof(self._method), holder, None)
        return builtin


def runtime_source(target: Target, abi: Abi) -> str:
    """Return the LLVM IR of the thread pool, the memory pool and the launcher for one system, as one module."""
    module = Module(target)
    module.include(abi.system_functions)
    write_thread_pool(module)
    write_memory_pool(module)
    write_program_runner(module)
    write_launcher(module)
    return str(module)


class Runtime:
    """A Runtime is the loaded native runtime. A process has only one, which `of_process` returns."""

    _instance: ClassVar["Runtime | None"] = None

    thread_limit: ClassVar[int | None] = None

    @classmethod
    def limit_threads(cls, count: int | None) -> None:
        """Limit the threads of every engine, from the next kernel on. None lifts the limit."""
        cls.thread_limit = count
        if cls._instance:
            cls._instance._thread_limit.value = count or MAX_THREADS

    @classmethod
    def of_process(cls, code: bytes) -> "Runtime":
        """Return the runtime. The first code that is loaded serves for good, as all engines share its two pools."""
        cls._instance = cls._instance or cls(code)
        return cls._instance

    def __init__(self, code: bytes) -> None:
        if "free-threading" in sys.version:  # `sysconfig` would take a lock, which a forked child could find held.
            raise DeviceError("unsupported-platform", "the CPU engine needs a Python that is built with the GIL.")
        symbols = ("launch", "imports", "pool", "release_idle", "reset_threads", "thread_limit")
        self._library = library = Library(code, (*symbols, "acquire", "release", "release_capsule"))
        ctypes.memmove(library.address("imports"), struct.pack(f"{IMPORTS.words}Q", *_imports()), 8 * IMPORTS.words)
        self._pool = (ctypes.c_int64 * POOL.words).from_address(library.address("pool"))
        self._thread_limit = ctypes.c_int64.from_address(library.address("thread_limit"))
        self._thread_limit.value = self.thread_limit or MAX_THREADS
        self._maker = BuiltinMaker(b"launch", library.address("launch"))
        holding_gil = ctypes.PYFUNCTYPE(None)
        self.release_idle = holding_gil(library.address("release_idle"))
        reset_threads = holding_gil(library.address("reset_threads"))
        reset_threads()
        SYSTEM.register_at_fork(after_in_child=reset_threads)  # A forked child has none of the workers.
        keep_forever(self)

    def launcher(self, plan: np.ndarray[Any, Any], *kept_alive: object) -> Callable[..., Any]:
        """Return a built-in function that runs the plan with these words, and keeps `kept_alive` from being freed."""
        return self._maker.bound_to((plan, *kept_alive))

    def address(self, name: str) -> int:
        """Return the address of one of the memory pool's functions."""
        return self._library.address(name)

    def idle(self) -> tuple[int, int]:
        """Return the numbers of blocks and of bytes that the memory pool holds for reuse."""
        return self._pool[POOL.fields["idle_blocks"]], self._pool[POOL.fields["idle_bytes"]]


def numpy_function(name: str) -> int:
    """Return the address of a function of NumPy's C interface."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return int(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))[_NUMPY_FUNCTIONS[name]])


def _imports() -> list[int]:
    """Return the words of `IMPORTS` for this process."""
    return IMPORTS.pack(
        array_type=id(np.ndarray),
        float_type=id(float),
        int_type=id(int),
        none=id(None),
        new_array=numpy_function("new_array"),
        set_base=numpy_function("set_base"),
    )
