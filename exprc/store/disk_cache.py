"""The disk cache keeps the kernels that this user's earlier processes have compiled.

A failure to read or write it costs only speed, so none is reported.
"""

import contextlib
import functools
import os
import stat
import time
from pathlib import Path

from exprc.store import entries, manifest
from exprc.support.caches import cached_property
from exprc.system import SYSTEM

# The writer of an unfinished file that is this old is taken to have died.
ABANDONED_SECONDS = 3600
# Other processes add to the folder too, so its real size is measured again after this many writes.
WRITES_BETWEEN_MEASUREMENTS = 64


class DiskCache:
    """A folder of kernel files that stays within `max_bytes`. Without a `folder`, it is the system's usual one."""

    def __init__(self, folder: Path | None, max_bytes: int) -> None:
        self._given_folder, self.max_bytes = folder, max_bytes
        self._bytes = self._writes = 0

    @cached_property
    def folder(self) -> Path:
        if self._given_folder:
            return self._given_folder
        import platformdirs

        return platformdirs.user_cache_path("exprc", appauthor=False)

    def why_unusable(self) -> str | None:
        """Return the reason why the folder must not be used, or None if it may be."""
        if not self.max_bytes:
            return "EXPRC_CACHE_MB is 0"
        try:
            if not stat.S_ISDIR(self.folder.stat().st_mode):
                return "it is not a folder"
            if self.is_registry():
                return "it is a registry"
            if SYSTEM.others_can_write(self.folder):  # We run code from this folder.
                return "other users can write to it"
        except FileNotFoundError:
            return None
        except OSError as error:
            return error.strerror
        return None

    def is_registry(self) -> bool:
        return os.path.exists(self.folder / manifest.FILE)

    def read(self, name: str) -> entries.Artifact | None:
        if self.why_unusable():
            return None
        if artifact := entries.read(self.folder, name):
            with contextlib.suppress(OSError):
                os.utime(self.folder / name)  # `_trim` removes the least recently used files first.
        return artifact

    def write(self, name: str, artifact: entries.Artifact) -> None:
        with contextlib.suppress(OSError):
            if self.max_bytes:
                SYSTEM.make_private_folder(self.folder)
            if self.why_unusable():
                return
            contents = entries.encode(name, artifact)
            entries.write_atomically(self.folder / name, contents, 0o600)
            self._bytes += len(contents)
            if self._writes % WRITES_BETWEEN_MEASUREMENTS == 0 or self._bytes > self.max_bytes:
                self._trim()
            self._writes += 1

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """List the cache's files, oldest first. The folder may hold other files too, which are left out."""
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as listing:
            for file in listing:
                final_name = file.name.rsplit(".", 2)[0] if file.name.endswith(entries.UNFINISHED) else file.name
                if entries.NAME.fullmatch(final_name):
                    with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                        found.append((Path(file.path), file.stat()))
        return sorted(found, key=lambda pair: pair[1].st_mtime)

    def _trim(self) -> None:
        """Remove abandoned files. A cache that is past its bound shrinks to well under it, so that this is rare."""
        files = self.files()
        self._bytes = sum(status.st_size for _, status in files)
        goal = self.max_bytes if self._bytes <= self.max_bytes else self.max_bytes * 3 // 4
        for path, status in files:
            if path.name.endswith(entries.UNFINISHED):
                must_go = time.time() - status.st_mtime > ABANDONED_SECONDS
            else:
                must_go = self._bytes > goal
            if must_go:
                with contextlib.suppress(PermissionError):  # On Windows, another program may have it open.
                    path.unlink(missing_ok=True)
                    self._bytes -= status.st_size

    def clear(self) -> int:
        """Remove the cache's files, and return how many there were."""
        files = self.files()
        for path, _ in files:
            path.unlink(missing_ok=True)
        return len(files)


@functools.lru_cache(maxsize=16)
def disk_cache(folder: Path | None, max_bytes: int) -> DiskCache:
    """Return the cache for this folder. All engines of a process share it, and so share its count of bytes."""
    return DiskCache(folder, max_bytes)
