"""This module writes and reads a safetensors file with a description and checksums, one tensor at a time.

The safetensors library takes all tensors at once and reads through a mapping, whose pages stay resident. So it only
checks the header here.
"""

import contextlib
import io
import json
import math
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from exprc.dsl import Tensor
from exprc.errors import DTypeError, ExprcError, brief, unreadable
from exprc.nn.module import listed
from exprc.system import SYSTEM

METADATA = "__metadata__"
_NO_FILE = "it is a folder, a device or a pipe. Name a file."
_LENGTH_BYTES = 8  # the file starts with the length of its header
_NUMPY_NAMES = {
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
}
_CODES = {name: code for code, name in _NUMPY_NAMES.items()}
# A GPU stages each copy in a pooled block of its size class, and keeps that block. Up to here they add up to little.
PIECE_BYTES = 1 << 20


def pieces_of(tensor: Tensor) -> Iterator[bytes]:
    """Yield the tensor's bytes in pieces. Each is a copy, so its checksum holds even if the tensor changes."""
    for piece in tensor.engine.read_pieces(tensor, PIECE_BYTES // tensor.dtype.itemsize):
        yield piece.tobytes()


def write(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    """Write the tensors and the description to `path`. An older file there stays until the new one is whole."""
    # With the widest type first, every tensor is aligned for readers that map the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    # The header comes first and holds the checksums, so it gets the room that the longest ones would need.
    room = len(_header(ordered, description, dict.fromkeys(ordered, 2**32 - 1))) + len(str(2**32 - 1))
    room += -room % 8  # the tensors start at a multiple of 8 bytes
    with _replacing(path) as file:
        file.seek(_LENGTH_BYTES + room)
        checksums = {}
        for name, tensor in ordered.items():
            checksums[name] = _first_checksum(tensor)
            for piece in pieces_of(tensor):
                file.write(piece)
                checksums[name] = zlib.crc32(piece, checksums[name])
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + _header(ordered, description, checksums).ljust(room))


def _header(tensors: Mapping[str, Tensor], description: dict[str, Any], checksums: dict[str, int]) -> bytes:
    text = json.dumps(description | {"crc32": checksums})
    entries: dict[str, Any] = {METADATA: {"exprc": text, "exprc.crc32": str(zlib.crc32(text.encode()))}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        entries[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    return json.dumps(entries, separators=(",", ":")).encode()


def _first_checksum(tensor: Tensor | NDArray[Any]) -> int:
    """Return the checksum of a tensor's dtype and shape, which that of its bytes goes on from."""
    return zlib.crc32(f"{tensor.dtype.name} {tensor.shape}".encode())


def _is_no_file(path: Path) -> bool:
    """Return whether something other than a file is there. On Windows, the path of a device has no name."""
    return not path.name or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` once it is whole and on the disk."""
    path = Path(os.path.realpath(path))  # so that a link stays one
    if _is_no_file(path):  # Renaming would put a file in its place.
        raise ExprcError("cannot-write", f"cannot write {path}: {_NO_FILE}")
    unfinished = path.with_name(f".{uuid.uuid4().hex}.unfinished")
    try:
        with unfinished.open("xb") as file:
            with contextlib.suppress(OSError):
                SYSTEM.copy_permissions(path, unfinished)
            yield file
            SYSTEM.flush_contents(file)
        SYSTEM.replace(unfinished, path)
        with contextlib.suppress(OSError):  # The file is in place, even where a folder cannot be flushed.
            SYSTEM.flush_name(path)
    except OSError as error:
        raise ExprcError("cannot-write", f"cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


class StoredFile:
    """A StoredFile is a checkpoint that is open for reading, and is not disturbed if another takes its path."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        import safetensors

        self.path, self._file = path, file
        try:
            with safetensors.safe_open(path, "numpy"):
                header = file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
        except safetensors.SafetensorError as error:
            raise self._damaged(brief(error)) from error
        self._start = _LENGTH_BYTES + len(header)
        self._entries: dict[str, Any] = json.loads(header)
        metadata = self._entries.pop(METADATA, None) or {}
        self.names = self._entries.keys()
        self.description: dict[str, Any] = {}  # it stays empty for another program's file
        if not metadata.keys().isdisjoint(("exprc", "exprc.crc32")):
            if metadata.get("exprc.crc32") != str(zlib.crc32(metadata.get("exprc", "").encode())):
                raise self._damaged("its description fails its checksum")
            self.description = json.loads(metadata["exprc"])

    def check_sums(self) -> None:
        """Read every tensor once, and raise if one fails its checksum. Another program's file has none to check."""
        if self.description:
            if wrong := sorted(self.names ^ self.description["crc32"].keys()):
                raise self._damaged(f"the checksum fails for {listed(wrong)}")
            for name in self.names:
                self.read(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> np.dtype[Any]:
        if (code := self._entries[name]["dtype"]) not in _NUMPY_NAMES:
            raise DTypeError("weight-dtype", f"{name} in {self.path} is {code}, which exprc has no type for.")
        import ml_dtypes  # noqa: F401, it teaches NumPy the names of the narrow floats

        return np.dtype(_NUMPY_NAMES[code])

    def read(self, name: str) -> NDArray[Any]:
        array = np.empty(self.shape(name), self.dtype(name))
        contents = array.reshape(-1).view(np.uint8).data
        try:
            self._file.seek(self._start + self._entries[name]["data_offsets"][0])
            count = self._file.readinto(contents)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if count != array.nbytes:
            raise self._damaged(f"it ends before {name} does")
        if self.description and zlib.crc32(contents, _first_checksum(array)) != self.description["crc32"][name]:
            raise self._damaged(f"the checksum fails for {name}")
        return array

    def _damaged(self, problem: str) -> ExprcError:
        return ExprcError("corrupt-checkpoint", f"{self.path} is damaged, or is no safetensors file: {problem}.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[StoredFile]:
    if _is_no_file(path):  # Opening a pipe would wait for a writer, and it could not be read twice.
        raise ExprcError("unreadable-file", f"cannot read {path}: {_NO_FILE}")
    try:
        with SYSTEM.open_to_read(path) as file:
            yield StoredFile(path, file)
    except OSError as error:
        raise unreadable(path, error) from error
