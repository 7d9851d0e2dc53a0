"""The files that hold compiled kernels. Registries and the disk cache use the same ones.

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

FORMAT = 1
NAME = re.compile(r"[0-9a-z]+-[0-9a-f]{16}\.kernel")
UNFINISHED = ".unfinished"  # ends the name of a file that is being written
MAX_BYTES = 1 << 26

_FIRST_LINE = f"exprc kernel {FORMAT}\n".encode()
_HEADER_BYTES = len(_FIRST_LINE) + 65
# Generated code depends on these and on the kernel. A change to any other file leaves registries valid.
_GENERATOR = (
    "codegen_cpu",
    "codegen_spirv",
    "ir/graph/dtypes.py",
    "ir/graph/elementwise",
    "ir/kernel/attention.py",
    "ir/kernel/kernel.py",
    "ir/kernel/matmul.py",
    "ir/kernel/scan.py",
    "support/approximations",
    "support/sizes.py",
)


class Artifact(NamedTuple):
    code: bytes
    arguments: Any  # as JSON has them


@functools.cache
def generator_fingerprint() -> str:
    package, digest = Path(__file__).parent.parent, hashlib.blake2b(digest_size=8)
    for part in _GENERATOR:
        found = [os.path.join(folder, name) for folder, _, names in os.walk(package / part) for name in names]
        for path in sorted(path for path in found or [str(package / part)] if path.endswith((".py", ".glsl"))):
            with open(path, "rb") as file:
                digest.update(file.read().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def entry_name(key: str, target: str, variant: object) -> str:
    """An entry of another generator or target has another name, and so is never found."""
    described = repr((generator_fingerprint(), target, variant))
    return f"{key}-{hashlib.blake2b(described.encode(), digest_size=8).hexdigest()}.kernel"


def encode(name: str, artifact: Artifact) -> bytes:
    rest = zlib.compress(json.dumps(artifact.arguments).encode() + b"\n" + artifact.code)
    return _header(name, rest) + rest


def _header(name: str, rest: bytes) -> bytes:
    return _FIRST_LINE + hashlib.sha256(name.encode() + rest).hexdigest().encode() + b"\n"


def checksum_of(contents: bytes) -> str:
    return contents[len(_FIRST_LINE) : _HEADER_BYTES - 1].decode()


def read_whole(folder: Path, name: str) -> bytes | None:
    """The file, unless it is missing, damaged, renamed, of another format, or a link out of the folder."""
    path = folder / name
    try:
        if not path.is_file() or (path.is_symlink() and not path.resolve().is_relative_to(folder.resolve())):
            return None
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES)
    except OSError:
        return None
    return contents if contents[:_HEADER_BYTES] == _header(name, contents[_HEADER_BYTES:]) else None


def read(folder: Path, name: str) -> Artifact | None:
    if (contents := read_whole(folder, name)) is None:
        return None
    arguments, _, code = zlib.decompress(contents[_HEADER_BYTES:]).partition(b"\n")
    return Artifact(code, json.loads(arguments))


def write_atomically(path: Path, contents: bytes, mode: int) -> None:
    """A reader finds the old file or the new one. The checksum covers a crash that loses unflushed blocks."""
    # `tempfile` would take a lock, which a forked child could find held.
    unfinished = path.with_name(f"{path.name}.{os.urandom(8).hex()}{UNFINISHED}")
    file = open(unfinished, "xb", opener=functools.partial(os.open, mode=mode))  # noqa: SIM115
    try:
        with file:
            file.write(contents)
        os.chmod(unfinished, mode)
        os.replace(unfinished, path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise
