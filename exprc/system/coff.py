"""This module links an x86-64 object file of Windows' format, COFF, into one block of memory.

On Windows, llvmlite has only LLVM's older linker. That allocates each section on its own, and aborts the process if two
then lie further apart than a 32-bit offset reaches. Here every offset stays inside the block: a call to a function
outside goes through a stub in the block, which holds the whole address. The layout of the file is that of Microsoft's
"PE Format".
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from exprc.errors import InternalError

PAGE = 4096

_FILE_HEADER = struct.Struct("<HH4xII4x")
_SECTION_HEADER = struct.Struct("<8s8xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBB")
_RELOCATION = struct.Struct("<IIH")

_AMD64 = 0x8664
_EXTERNAL = 2  # This is the storage class of a symbol that other files can see.
# These are flags of a section.
_WRITABLE, _HAS_MANY_RELOCATIONS = 0x8000_0000, 0x0100_0000
# These are the kinds of relocation: a 64-bit address, and 32-bit offsets from the block and from the next instruction.
_ADDR64, _ADDR32NB, _REL32 = 1, 3, 4

_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"  # This is `jmp [rip]`.
_STUB_BYTES = 16


class _Section(NamedTuple):
    name: bytes
    size: int
    contents_at: int  # This is 0 for a section of zeros.
    relocations_at: int
    relocation_count: int
    flags: int

    @property
    def alignment(self) -> int:
        code = self.flags >> 20 & 0xF
        return 1 << (code - 1) if code else 16


class _Symbol(NamedTuple):
    name: str
    offset: int
    section: int  # Sections count from 1, and 0 stands for another file.
    is_external: bool


class Image:
    """An Image is an object file that has been laid out in a block of `size` bytes.

    The first `read_only_bytes` are whole pages that hold the stubs, the code and the constants. Variables follow them.
    `exports` has each public symbol's offset in the block, and `imports` names the functions that the code calls.
    `function_table` is the range of the block that holds the entries of the unwind tables.
    """

    def __init__(self, code: bytes) -> None:
        machine, section_count, symbols_at, symbol_count = _FILE_HEADER.unpack_from(code)
        if machine != _AMD64:
            raise _failed("it is not COFF for x86-64")
        self._code = code
        self._sections = {
            number + 1: _Section(*_SECTION_HEADER.unpack_from(code, _FILE_HEADER.size + number * _SECTION_HEADER.size))
            for number in range(section_count)
        }
        self._symbols = dict(_read_symbols(code, symbols_at, symbol_count))
        used = [symbol for section in self._sections.values() for _, symbol, _ in self._relocations(section)]
        self.imports = sorted({symbol.name for symbol in used if symbol.section == 0})

        self._starts: dict[int, int] = {}
        self.read_only_bytes = _round_up(self._place(len(self.imports) * _STUB_BYTES, writable=False), PAGE)
        self.size = self._place(self.read_only_bytes, writable=True)
        self.exports = {
            symbol.name: self._offset_of(symbol)
            for symbol in self._symbols.values()
            if symbol.is_external and symbol.section > 0
        }
        self.function_table = range(0)
        for number, section in self._sections.items():
            if section.name == b".pdata\0\0":
                self.function_table = range(self._starts[number], self._starts[number] + section.size)

    def linked(self, base: int, find_function: Callable[[str], int | None]) -> bytes:
        """Return the contents of the block for the address `base`. `find_function` gives the address of an import."""
        block = bytearray(self.size)
        for number, name in enumerate(self.imports):
            if (address := find_function(name)) is None:
                raise _failed(f"it calls {name}, which this process does not have")
            struct.pack_into("<6sQ", block, number * _STUB_BYTES, _JUMP_TO_NEXT_WORD, address)
        for number, section in self._sections.items():
            start, size = self._starts[number], section.size
            if section.contents_at:
                block[start : start + size] = self._code[section.contents_at : section.contents_at + size]
            for offset, symbol, kind in self._relocations(section):
                _relocate(block, base, start + offset, self._offset_of(symbol), kind)
        return bytes(block)

    def _place(self, end: int, writable: bool) -> int:
        """Put the sections that are writable, or else the others, after `end`. Return the new end."""
        for number, section in self._sections.items():
            if bool(section.flags & _WRITABLE) == writable:
                self._starts[number] = _round_up(end, section.alignment)
                end = self._starts[number] + section.size
        return end

    def _offset_of(self, symbol: _Symbol) -> int:
        if symbol.section == 0:
            return self.imports.index(symbol.name) * _STUB_BYTES
        return self._starts[symbol.section] + symbol.offset

    def _relocations(self, section: _Section) -> Iterator[tuple[int, _Symbol, int]]:
        """Yield each relocation's offset in the section, its symbol and its kind."""
        first, count = 0, section.relocation_count
        if section.flags & _HAS_MANY_RELOCATIONS:  # The count does not fit the header, so the first record holds it.
            first, count = 1, _RELOCATION.unpack_from(self._code, section.relocations_at)[0]
        for number in range(first, count):
            record_at = section.relocations_at + number * _RELOCATION.size
            offset, symbol, kind = _RELOCATION.unpack_from(self._code, record_at)
            yield offset, self._symbols[symbol], kind


def _read_symbols(code: bytes, symbols_at: int, count: int) -> Iterator[tuple[int, _Symbol]]:
    """Yield each symbol with its number. A name of over eight bytes is in the table of strings after the symbols."""
    number, strings_at = 0, symbols_at + count * _SYMBOL.size
    while number < count:
        name, offset, section, storage, extra_records = _SYMBOL.unpack_from(code, symbols_at + number * _SYMBOL.size)
        if name.startswith(bytes(4)):
            start = strings_at + int.from_bytes(name[4:], "little")
            name = code[start : code.index(0, start)]
        yield number, _Symbol(name.rstrip(b"\0").decode(), offset, section, storage == _EXTERNAL)
        number += 1 + extra_records


def _relocate(block: bytearray, base: int, place: int, target: int, kind: int) -> None:
    """Make the field at `place` refer to `target`. What the field holds already is an offset from the target."""
    if kind == _REL32:
        field, amount = "<i", target - (place + 4)
    elif kind == _ADDR32NB:
        field, amount = "<i", target
    elif kind == _ADDR64:
        field, amount = "<q", base + target
    else:
        raise _failed(f"it has a relocation of the unknown kind {kind}")
    struct.pack_into(field, block, place, struct.unpack_from(field, block, place)[0] + amount)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _failed(reason: str) -> InternalError:
    return InternalError("link-failed", f"generated code did not link: {reason}.")
