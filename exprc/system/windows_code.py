"""This module puts linked code into executable memory on Windows."""

import ctypes
import functools
import sys
import weakref

from exprc.errors import DeviceError, OutOfMemoryError
from exprc.system import coff, win32

assert sys.platform == "win32"  # This tells mypy on other systems to leave the rest alone.

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x4, 0x20
_RUNTIME_FUNCTION_BYTES = 12  # This is the size of one function's entry in the unwind tables.


class CodeBlock:
    """A CodeBlock is an object file in memory, which is freed with it. No page is both writable and executable."""

    def __init__(self, code: bytes) -> None:
        image = coff.Image(code)
        try:
            base = win32.VirtualAlloc(None, image.size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        except OSError:
            raise OutOfMemoryError("out-of-memory", "there is not enough memory to load a kernel.") from None
        function_table = base + image.function_table.start
        weakref.finalize(self, _free, base, function_table).atexit = False  # At exit, a thread may still be inside.
        ctypes.memmove(base, image.linked(base, _find_function), image.size)
        try:
            win32.VirtualProtect(base, image.read_only_bytes, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_uint32()))
        except OSError as error:
            raise DeviceError(
                "unsupported-platform",
                f"Windows does not let this process run generated code: {error.strerror}. In the settings of Exploit "
                "protection, turn off Arbitrary code guard for Python.",
            ) from None
        win32.FlushInstructionCache(win32.GetCurrentProcess(), base, image.read_only_bytes)
        if image.function_table:
            win32.RtlAddFunctionTable(function_table, len(image.function_table) // _RUNTIME_FUNCTION_BYTES, base)
        self._base, self._exports = base, image.exports

    def __getitem__(self, symbol: str) -> int:
        return self._base + self._exports[symbol]


def _free(base: int, function_table: int) -> None:
    win32.RtlDeleteFunctionTable(function_table)
    win32.VirtualFree(base, 0, _MEM_RELEASE)


@functools.cache
def _find_function(name: str) -> int | None:
    """Return the address of a function of Python, of Windows or of the C library. ntdll has the stack probe."""
    for library in (ctypes.pythonapi, win32.kernel32, ctypes.cdll.ucrtbase, ctypes.cdll.ntdll):
        try:
            return ctypes.cast(library[name], ctypes.c_void_p).value
        except AttributeError:
            continue
    return None
