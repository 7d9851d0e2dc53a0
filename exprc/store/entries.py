"""An entry is a file that holds one piece of compiled code. Registries and the disk cache use the same format.

A file is a line with the format, a line with a SHA-256 of its name and the rest, and the rest. That is compressed with
zlib: a line of JSON that names the code's arguments, and then the code.
"""

import functools
import hashlib
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from exprc.system import SYSTEM

FORMAT = 1
NAME = re.compile(r"[0-9a-z]+-[0-9a-f]{16}\.kernel")
UNFINISHED = ".unfinished"  # This ends the name of a file that is still being written.
MAX_BYTES = 1 << 26

_FIRST_LINE = f"exprc kernel {FORMAT}\n".encode()
_HEADER_BYTES = len(_FIRST_LINE) + 65  # The second line has 64 hexadecimal digits and a newline.
# Generated code depends on these files and on the kernel. A change to any other file leaves registries valid.
_GENERATOR = (
    "codegen_cpu",
    "codegen_spirv",
    "ir/graph/dtypes.py",
    "ir/graph/elementwise",
    "ir/kernel",
    "ir/serial",
    "support/approximations",
    "support/sizes.py",
    "system/abi.py",
)


class Artifact(NamedTuple):
    """Object code or SPIR-V, with a description of its arguments in any form that JSON can hold."""

    code: bytes
    arguments: Any


@functools.cache
def generator_fingerprint() -> str:
    """Return a digest of the code generators' source, which is the same with either kind of line ending."""
    package, digest = Path(__file__).parent.parent, hashlib.blake2b(digest_size=8)
    for part in _GENERATOR:
        for path in _source_files(str(package / part)):
            with open(path, "rb") as file:
                digest.update(file.read().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _source_files(file_or_folder: str) -> list[str]:
    if not os.path.isdir(file_or_folder):
        return [file_or_folder]
    paths: list[str] = []
    for folder, _, names in os.walk(file_or_folder):
        paths += [os.path.join(folder, name) for name in names if name.endswith((".py", ".glsl"))]
    return sorted(paths)


def entry_name(key: str, target: str, variant: object) -> str:
    """Return an entry's file name. One of another generator or target has another name, and so is never found."""
    described = repr((generator_fingerprint(), target, variant))
    return f"{key}-{hashlib.blake2b(described.encode(), digest_size=8).hexdigest()}.kernel"


def encode(name: str, artifact: Artifact) -> bytes:
    rest = zlib.compress(json.dumps(artifact.arguments).encode() + b"\n" + artifact.code)
    return _header(name, rest) + rest


def _header(name: str, rest: bytes) -> bytes:
    return _FIRST_LINE + hashlib.sha256(name.encode() + rest).hexdigest().encode() + b"\n"


def checksum_of(contents: bytes) -> str:
    return contents[len(_FIRST_LINE) : _HEADER_BYTES - 1].decode()


def read_up_to(path: Path, max_bytes: int) -> bytes:
    """Return the start of a file. Asking for more than it has would be slow on Windows, which touches all the room."""
    with SYSTEM.open_to_read(path) as file:
        return file.read(min(os.fstat(file.fileno()).st_size, max_bytes))


def read_whole(folder: Path, name: str) -> bytes | None:
    """Return a file's bytes, unless it is missing, damaged, renamed, of another format, or a link out of the folder."""
    path = folder / name
    try:
        if not path.is_file():
            return None
        if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
            return None
        contents = read_up_to(path, MAX_BYTES)
    except OSError:
        return None
    return contents if contents[:_HEADER_BYTES] == _header(name, contents[_HEADER_BYTES:]) else None


def read(folder: Path, name: str) -> Artifact | None:
    if (contents := read_whole(folder, name)) is None:
        return None
    arguments, _, code = zlib.decompress(contents[_HEADER_BYTES:]).partition(b"\n")
    return Artifact(code, json.loads(arguments))


def write_atomically(path: Path, contents: bytes, mode: int) -> None:
    """Write a file so that a reader finds either the old one or the new one.

    It is not flushed to the disk, because an entry's checksum reveals a crash that has lost some of its blocks.
    """
    # `tempfile` would take a lock, which a forked child could find held.
    unfinished = path.with_name(f"{path.name}.{os.urandom(8).hex()}{UNFINISHED}")
    file = open(unfinished, "xb", opener=functools.partial(os.open, mode=mode))  # noqa: SIM115
    try:
        with file:
            file.write(contents)
        os.chmod(unfinished, mode)
        SYSTEM.replace(unfinished, path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise
