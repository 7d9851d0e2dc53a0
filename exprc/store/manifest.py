"""A registry's `manifest.json` records what built it, and lists each kernel with the checksums of its files."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from exprc.errors import RegistryError
from exprc.store import entries
from exprc.system import SYSTEM

FILE = "manifest.json"
MAX_BYTES = 1 << 28


class Manifest(NamedTuple):
    """The contents of the file. The names of these fields are its keys, and so are part of the format.

    `generator` is the fingerprint of the code generators that built the registry. `scan` holds the arguments of
    `scan-exprs`, without --out. `kernels` maps each kernel's key to its "computes", "arrays", "found_in" and "files",
    and each of those files has a "target" and a "sha256".
    """

    generator: str
    scan: list[str]
    kernels: dict[str, Any]

    @property
    def checksums(self) -> dict[str, str]:
        """The checksum of each file, by its name."""
        checksums = {}
        for kernel in self.kernels.values():
            for name, file in kernel["files"].items():
                checksums[name] = file["sha256"]
        return checksums

    @property
    def is_stale(self) -> bool:
        return self.generator != entries.generator_fingerprint()

    def rebuild_command(self, folder: Path) -> str:
        return SYSTEM.command_line(["scan-exprs", *self.scan, "--out", str(folder)])

    def encode(self) -> bytes:
        return (json.dumps({"format": entries.FORMAT, **self._asdict()}, indent=1, ensure_ascii=False) + "\n").encode()

    def damaged_files(self, folder: Path) -> list[str]:
        """Name the listed files that are missing from the folder, or that differ from what was built."""
        damaged = []
        for name, checksum in self.checksums.items():
            contents = entries.read_whole(folder, name)
            if contents is None or entries.checksum_of(contents) != checksum:
                damaged.append(name)
        return damaged


def read_manifest(folder: Path) -> Manifest:
    """Read a registry's manifest, or raise a `RegistryError` that says what is wrong with it."""
    path = folder / FILE
    try:
        if not path.is_file():
            raise RegistryError("no-registry", f"{folder} is not a registry: it has no {FILE}. scan-exprs builds one.")
        fields = json.loads(entries.read_up_to(path, MAX_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    if not (isinstance(fields, dict) and type(fields.get("format")) is int):
        raise _damaged(path, "it has no format version")
    if fields["format"] != entries.FORMAT:
        raise RegistryError(
            "registry-format",
            f"{path} has format {fields['format']}, and this exprc reads format {entries.FORMAT}. "
            "Upgrade exprc, or build the registry again with scan-exprs.",
        )
    try:
        manifest = Manifest(fields["generator"], fields["scan"], fields["kernels"])
        texts = [manifest.generator, *manifest.scan, *manifest.checksums.values()]
    except (KeyError, TypeError, AttributeError):
        raise _damaged(path, "a field is missing or is of the wrong kind") from None
    if not (isinstance(manifest.scan, list) and all(isinstance(text, str) for text in texts)):
        raise _damaged(path, "a field that must be text is not")
    if strays := [name for name in manifest.checksums if not entries.NAME.fullmatch(name)]:
        raise _damaged(path, f"{strays[0][:80]!r} is not the name of a kernel file inside the folder")
    return manifest


def _damaged(path: Path, reason: str) -> RegistryError:
    return RegistryError("damaged-registry", f"{path} cannot be read: {reason}. Build it again with scan-exprs.")
