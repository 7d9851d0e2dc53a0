"""This module is Windows."""

import contextlib
import ctypes
import errno
import functools
import io
import msvcrt
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from exprc.system import abi, access_lists, win32, windows_code
from exprc.system.interface import LoadedCode, System, VulkanFacts

assert sys.platform == "win32"  # This tells mypy on other systems to leave the rest alone.

# Virus scanners and indexers open each new file for a moment, and nobody can rename it or replace it meanwhile.
SECONDS_TO_WAIT_FOR_A_FILE = 5.0
_SECONDS_BETWEEN_TRIES = 0.02

# From this build on, which is Server 2022 and precedes Windows 11, threads move among all groups of 64 CPUs.
_FIRST_BUILD_THAT_SPANS_GROUPS = 20348

_GENERIC_READ, _GENERIC_WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
_SHARE_READ_WRITE_AND_DELETE, _OPEN_EXISTING = 0x7, 3
_FILE_RENAME_INFO_EX, _REPLACE_WITH_POSIX_SEMANTICS = 22, 0x3
_OWNER_INFORMATION, _DACL_INFORMATION = 0x1, 0x4
_MAX_DESCRIPTOR_BYTES = 65 << 10  # An access list has at most 64 KB.
_TOKEN_QUERY, _TOKEN_USER = 0x8, 1

_GET_THE_SDK = "run `winget install KhronosGroup.VulkanSDK`, and open a new terminal, which has its glslc on PATH"


class Windows(System):
    """This is Windows 10 or later."""

    abi = abi.WINDOWS
    vulkan = VulkanFacts(
        how_to_get_a_driver="The graphics driver from AMD, Intel or NVIDIA has it, with the loader vulkan-1.dll. The "
        "one from Windows Update may lack both.",
        how_to_get_glslang=f"it has no wheel for Windows, so use glslc: {_GET_THE_SDK}",
        how_to_get_glslc=_GET_THE_SDK,
        easiest_compiler="glslc",
    )
    numpy_reuses_temporaries = False
    redirected_encoding = "utf-8"  # Python would use the ANSI code page, which lacks most of the world's letters.

    def architecture(self) -> str:
        """Return what Python was built for, which on an Arm machine may be x86-64 too."""
        if "(AMD64)" in sys.version:
            return "x86_64"
        return "aarch64" if "(ARM64)" in sys.version else "x86"

    def usable_cpus(self) -> int:
        """Count the CPUs of the affinity mask, which covers one group, or all of them if threads may leave it."""
        ours, whole_group = ctypes.c_size_t(), ctypes.c_size_t()
        win32.GetProcessAffinityMask(win32.GetCurrentProcess(), ctypes.byref(ours), ctypes.byref(whole_group))
        is_unrestricted = ours.value == whole_group.value
        spans_groups = sys.getwindowsversion().build >= _FIRST_BUILD_THAT_SPANS_GROUPS
        if not ours.value or (is_unrestricted and spans_groups):  # With threads in several groups, there is no mask.
            return os.cpu_count() or 1
        return ours.value.bit_count()

    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        """Do nothing, because Windows has no `fork`."""

    def skip_exit_handlers(self) -> None:
        """Do nothing, because only a forked child needs this."""

    def load_code(self, code: bytes) -> LoadedCode:
        return windows_code.CodeBlock(code)

    def command_line(self, arguments: Sequence[str]) -> str:
        """Quote with double quotes, which both cmd and PowerShell take."""
        return " ".join(map(_quoted, arguments))

    def is_closed_pipe(self, error: OSError) -> bool:
        """The C library calls it EINVAL. So does Python for most errors of Windows, but those have a `winerror`."""
        return error.errno == errno.EINVAL and not error.filename and not error.winerror

    def make_private_folder(self, folder: Path) -> None:
        """The folder inherits nothing from its parent. At the root of a drive, that would let every user write."""
        if folder.is_dir():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        allowed = (_current_user(), access_lists.SYSTEM_ACCOUNT, access_lists.ADMINISTRATORS)
        # In this notation, P stops inheritance, and each entry allows (A) all access (FA), also inside (OICI).
        with _descriptor_from("D:P" + "".join(f"(A;OICI;FA;;;{sid})" for sid in allowed)) as descriptor:
            attributes = win32.SecurityAttributes(ctypes.sizeof(win32.SecurityAttributes), descriptor, False)
            with contextlib.suppress(FileExistsError):
                win32.CreateDirectory(str(folder), ctypes.byref(attributes))

    def others_can_write(self, folder: Path) -> bool:
        target = folder.resolve()  # A link or a junction has permissions of its own, which guard nothing.
        descriptor = _descriptor_of(target, _OWNER_INFORMATION | _DACL_INFORMATION)
        return access_lists.others_can_write(descriptor, _current_user())

    def copy_permissions(self, source: Path, destination: Path) -> None:
        win32.SetFileSecurity(str(destination), _DACL_INFORMATION, _descriptor_of(source, _DACL_INFORMATION))

    def open_to_read(self, path: Path) -> io.BufferedReader:
        """Python's `open` would keep others from renaming or removing the file."""
        return open(msvcrt.open_osfhandle(_open_shared(path, _GENERIC_READ), os.O_RDONLY | os.O_NOINHERIT), "rb")

    def replace(self, source: Path, destination: Path) -> None:
        """A file that is open can be replaced only on NTFS, and if its readers allow it. Otherwise this waits."""
        deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_A_FILE
        while True:
            try:
                return os.replace(source, destination)
            except PermissionError as error:
                is_only_busy = destination.is_file() and os.access(destination, os.W_OK)
                if destination.exists() and not is_only_busy:  # It is a folder, or is marked as read-only.
                    raise
                with contextlib.suppress(OSError):
                    return _replace_open_file(source, destination)
                if time.monotonic() > deadline:
                    raise PermissionError(error.errno, "another program has it open, or access is denied") from error
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def flush_contents(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())

    def flush_name(self, path: Path) -> None:
        """Flushing a file also writes the file system's log of changes, which has the renaming."""
        with _closing(_open_shared(path, _GENERIC_WRITE)) as handle:
            win32.FlushFileBuffers(handle)


def _quoted(argument: str) -> str:
    if re.fullmatch(r"[\w+=:./\\-]+", argument):
        return argument
    # A backslash stands for itself, except in a run that ends at a quote.
    escaped = re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + ('\\"' if match[2] else ""), argument)
    return f'"{escaped}"'


def _open_shared(path: Path, access: int) -> int:
    """Return a handle of an existing file, which keeps nobody from doing anything with that file."""
    if "\0" in str(path):  # Windows would take the name to end there.
        raise ValueError("embedded null character")
    return win32.CreateFile(str(path), access, _SHARE_READ_WRITE_AND_DELETE, None, _OPEN_EXISTING, 0, None)


@contextlib.contextmanager
def _closing(handle: int | None) -> Iterator[int | None]:
    try:
        yield handle
    finally:
        win32.CloseHandle(handle)


def _replace_open_file(source: Path, destination: Path) -> None:
    """Rename as POSIX does: the old file loses its name at once, and those who have it open keep reading it."""
    name = str(destination.absolute()).encode("utf-16-le", "surrogatepass")
    # This is a FILE_RENAME_INFO: the flags, no handle of a folder, and the name with its length.
    request = struct.pack("<I4xQI", _REPLACE_WITH_POSIX_SEMANTICS, 0, len(name)) + name + bytes(4)
    with _closing(_open_shared(source, _DELETE)) as handle:
        win32.SetFileInformationByHandle(handle, _FILE_RENAME_INFO_EX, request, len(request))


def _descriptor_of(path: Path, parts: int) -> bytes:
    """Return these parts of a file's security descriptor, in the self-relative form."""
    buffer = ctypes.create_string_buffer(_MAX_DESCRIPTOR_BYTES)
    win32.GetFileSecurity(str(path), parts, buffer, len(buffer), ctypes.byref(ctypes.c_uint32()))
    return buffer.raw


@contextlib.contextmanager
def _descriptor_from(text: str) -> Iterator[ctypes.c_void_p]:
    """Yield the security descriptor that a text in Windows' Security Descriptor Definition Language describes."""
    descriptor = ctypes.c_void_p()
    win32.ConvertStringSecurityDescriptor(text, 1, ctypes.byref(descriptor), None)
    try:
        yield descriptor
    finally:
        win32.LocalFree(descriptor)


@functools.cache
def _current_user() -> str:
    """Return the security identifier of the user that this process runs as."""
    token, buffer = ctypes.c_void_p(), ctypes.create_string_buffer(256)
    win32.OpenProcessToken(win32.GetCurrentProcess(), _TOKEN_QUERY, ctypes.byref(token))
    with _closing(token.value) as handle:
        win32.GetTokenInformation(handle, _TOKEN_USER, buffer, len(buffer), ctypes.byref(ctypes.c_uint32()))
    (address,) = struct.unpack_from("P", buffer)  # A TOKEN_USER starts with a pointer to its own later part.
    return access_lists.read_sid(buffer.raw, address - ctypes.addressof(buffer))
