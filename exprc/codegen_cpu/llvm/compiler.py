"""This module turns LLVM IR text into object code, and loads object code into this process.

It imports llvmlite on first use, so that importing exprc does not load LLVM.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from exprc.codegen_cpu.targets import Target, is_native
from exprc.errors import InternalError
from exprc.support import forks

compiler_lock = forks.new_lock()  # LLVM's context and target machines are not thread-safe.

_library_numbers = itertools.count()


class Library:
    """A Library is object code that has been loaded. Its addresses are valid for as long as this object lives."""

    def __init__(self, code: bytes, symbols: Sequence[str]) -> None:
        with compiler_lock:
            builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
            for symbol in symbols:
                builder.export_symbol(symbol)
            try:
                self._tracker = builder.link(_linker(), f"exprc{next(_library_numbers)}")
            except RuntimeError as error:
                raise InternalError("link-failed", f"generated code did not link: {error}") from None

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])


def compile_object(source: str, target: Target) -> bytes:
    """Compile without IR passes: our IR is already vectorised and hoisted, and passes only cost time."""
    with compiler_lock:
        return bytes(_machine(target).emit_object(_parse(source, target)))


def keep_forever(thing: object) -> None:
    """Exempt `thing` from collection, even at exit, when native threads may still be inside it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _parse(source: str, target: Target) -> Any:
    try:
        module = _binding().parse_assembly(source)
        module.triple = _machine(target).triple
        module.data_layout = str(_machine(target).target_data)
        module.verify()
    except RuntimeError as error:
        raise InternalError("bad-llvm-ir", f"generated code is not valid: {str(error)[:2000]}") from None
    return module


@functools.cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _machine(target: Target) -> Any:
    binding = _binding()
    triple = binding.get_process_triple() if is_native(target) else f"{target.architecture}-unknown-linux-gnu"
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=target.name if target.is_x86 else "generic", opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    # LLVM's older linker maps each section on its own, and aborts if two then lie over 2 GB apart.
    linker = _binding().create_lljit_compiler(use_jit_link=True)
    keep_forever(linker)
    return linker
