"""Kernels that this user's earlier processes compiled. Any failure here costs speed only."""

import contextlib
import functools
import os
import stat
import time
from pathlib import Path

from exprc.store import entries, manifest
from exprc.support.caches import cached_property

ABANDONED_SECONDS = 3600  # after which an unfinished file's writer is taken to have died
WRITES_BETWEEN_LOOKS = 64  # at the folder's size, to which other processes add


class DiskCache:
    def __init__(self, folder: Path | None, max_bytes: int) -> None:
        self._given, self.max_bytes = folder, max_bytes
        self._bytes = self._writes = 0

    @cached_property
    def folder(self) -> Path:
        if self._given:
            return self._given
        import platformdirs

        return platformdirs.user_cache_path("exprc", appauthor=False)

    def objection(self) -> str | None:
        """Why the folder is not used. Code is run from it, so nobody else may be able to write there."""
        if not self.max_bytes:
            return "EXPRC_CACHE_MB is 0"
        try:
            status = self.folder.stat()
        except FileNotFoundError:
            return None
        except OSError as error:
            return error.strerror
        if not stat.S_ISDIR(status.st_mode):
            return "it is not a folder"
        if self.is_registry():
            return "it is a registry"
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            return "other users can write to it"
        return None

    def is_registry(self) -> bool:
        return os.path.exists(self.folder / manifest.FILE)

    def read(self, name: str) -> entries.Artifact | None:
        if artifact := None if self.objection() else entries.read(self.folder, name):
            with contextlib.suppress(OSError):
                os.utime(self.folder / name)  # the least recently used go first
        return artifact

    def write(self, name: str, artifact: entries.Artifact) -> None:
        with contextlib.suppress(OSError):
            if self.max_bytes:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.objection():
                return
            contents = entries.encode(name, artifact)
            entries.write_atomically(self.folder / name, contents, 0o600)
            self._bytes += len(contents)
            if self._writes % WRITES_BETWEEN_LOOKS == 0 or self._bytes > self.max_bytes:
                self._trim()
            self._writes += 1

    def files(self) -> list[tuple[Path, os.stat_result]]:
        """Ours only, oldest first: the folder may hold others."""
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as listing:
            for file in listing:
                finished = file.name.rsplit(".", 2)[0] if file.name.endswith(entries.UNFINISHED) else file.name
                with contextlib.suppress(FileNotFoundError):  # another process has removed it
                    found += [(Path(file.path), file.stat())] if entries.NAME.fullmatch(finished) else []
        return sorted(found, key=lambda pair: pair[1].st_mtime)

    def _trim(self) -> None:
        """Once past the bound, to well under it, so that this is rare."""
        files = self.files()
        self._bytes = sum(status.st_size for _, status in files)
        goal = self.max_bytes if self._bytes <= self.max_bytes else self.max_bytes * 3 // 4
        for path, status in files:
            is_unfinished = path.name.endswith(entries.UNFINISHED)
            if time.time() - status.st_mtime > ABANDONED_SECONDS if is_unfinished else self._bytes > goal:
                path.unlink(missing_ok=True)
                self._bytes -= status.st_size

    def clear(self) -> int:
        files = self.files()
        for path, _ in files:
            path.unlink(missing_ok=True)
        return len(files)


@functools.lru_cache(maxsize=16)
def disk_cache(folder: Path | None, max_bytes: int) -> DiskCache:
    """One for all of a process's engines, which so share its count of bytes."""
    return DiskCache(folder, max_bytes)
