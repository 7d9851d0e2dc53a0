"""This module turns LLVM IR text into object code, and loads object code into this process.

It imports llvmlite on first use, so that importing exprc does not load LLVM.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from exprc.codegen_cpu.targets import Target, abi_of, is_native
from exprc.errors import InternalError
from exprc.support import forks
from exprc.system import SYSTEM
from exprc.system.abi import Abi
from exprc.system.interface import LoadedCode

compiler_lock = forks.new_lock()  # LLVM's context and target machines are not thread-safe.

_library_numbers = itertools.count()


class Library:
    """A Library is object code that has been loaded. Its addresses are valid for as long as this object lives."""

    def __init__(self, code: bytes, symbols: Sequence[str]) -> None:
        with compiler_lock:
            self._loaded = SYSTEM.load_code(code) or _load_with_llvm(code, symbols)

    def address(self, symbol: str) -> int:
        return self._loaded[symbol]


def _load_with_llvm(code: bytes, symbols: Sequence[str]) -> LoadedCode:
    builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        loaded: LoadedCode = builder.link(_linker(), f"exprc{next(_library_numbers)}")
    except RuntimeError as error:
        raise InternalError("link-failed", f"generated code did not link: {error}") from None
    return loaded


def compile_object(source: str, target: Target, abi: Abi | None = None, optimises: bool = False) -> bytes:
    """Compile for a system, which by default is that of `abi_of`.

    No IR pass runs unless it `optimises`. Only a serial kernel needs that: the IR of the others is already vectorised
    and hoisted, and passes only cost time.
    """
    abi = abi or abi_of(target)
    with compiler_lock:
        module, machine = _parse(source, target, abi), _machine(target, abi)
        if optimises:
            _optimise(module, machine)
        return bytes(machine.emit_object(module))


def _optimise(module: Any, machine: Any) -> None:
    binding = _binding()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    binding.newpassmanagers.NewPassManager._dispose(passes)  # Its own `close` frees nothing.
    passes.detach()


def keep_forever(thing: object) -> None:
    """Exempt `thing` from collection, even at exit, when native threads may still be inside it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _parse(source: str, target: Target, abi: Abi) -> Any:
    try:
        module = _binding().parse_assembly(f"{source}\nattributes #0 = {{ {abi.function_attributes} }}")
        module.triple = _machine(target, abi).triple
        module.data_layout = str(_machine(target, abi).target_data)
        module.verify()
    except RuntimeError as error:
        raise InternalError("bad-llvm-ir", f"generated code is not valid: {str(error)[:2000]}") from None
    return module


@functools.cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _machine(target: Target, abi: Abi, optimisation: int = 2) -> Any:
    if not is_native(target):  # The other targets take 10 MB, which few processes need.
        _binding().initialize_all_targets()
        _binding().initialize_all_asmprinters()
    system = _binding().Target.from_triple(f"{target.architecture}-{abi.triple}")
    cpu = target.name if target.is_x86 else "generic"
    return system.create_target_machine(cpu=cpu, opt=optimisation, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    # LLVM's older linker maps each section on its own, and aborts if two then lie over 2 GB apart.
    linker = _binding().create_lljit_compiler(use_jit_link=True)
    keep_forever(linker)
    return linker
