"""This module connects the serial runtime's compiled code to Python, to NumPy and to the memory pool."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from exprc.codegen_cpu.llvm.compiler import Library, keep_forever
from exprc.codegen_cpu.runtime.native import BuiltinMaker, Runtime, numpy_function
from exprc.codegen_cpu.serial.records import SERIAL_IMPORTS


class SerialRuntime:
    """A SerialRuntime is the loaded serial runtime. A process has only one, which `of_process` returns."""

    _instance: ClassVar["SerialRuntime | None"] = None

    @classmethod
    def of_process(cls, code: bytes) -> "SerialRuntime":
        cls._instance = cls._instance or cls(code)
        return cls._instance

    def __init__(self, code: bytes) -> None:
        self._library = Library(code, ("enter", "imports"))
        self._maker = BuiltinMaker(b"serial_kernel", self._library.address("enter"))
        self._is_connected = False
        keep_forever(self)

    def function(self, runtime: Runtime, program: np.ndarray[Any, Any], *kept_alive: object) -> Callable[..., Any]:
        """Return a built-in function that runs the program with these words, on the memory pool of `runtime`."""
        if not self._is_connected:
            imports = SERIAL_IMPORTS.pack(
                array_type=id(np.ndarray),
                list_type=id(list),
                tuple_type=id(tuple),
                none=id(None),
                false=id(False),
                **{name: numpy_function(name) for name in ("new_array", "set_base", "new_scalar")},
                **{name: runtime.address(name) for name in ("acquire", "release", "release_capsule")},
            )
            ctypes.memmove(
                self._library.address("imports"), struct.pack(f"{len(imports)}Q", *imports), 8 * len(imports)
            )
            self._is_connected = True
        return self._maker.bound_to((program, *kept_alive))
