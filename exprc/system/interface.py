"""This module says what exprc needs of an operating system."""

import abc
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from exprc.system.abi import Abi


class LoadedCode(Protocol):
    """This is object code in memory, which stays there for as long as this object lives."""

    def __getitem__(self, symbol: str, /) -> int:
        """Return the address of a function or a global."""


class VulkanFacts(NamedTuple):
    """These facts say how a system gets what the GPU engine needs, and what is peculiar about its drivers."""

    how_to_get_a_driver: str  # It is made of whole sentences. The next two are clauses.
    how_to_get_glslang: str
    how_to_get_glslc: str
    easiest_compiler: str
    environment: Mapping[str, str] = {}  # The driver must find these variables, unless the user has set them.
    reserved_bindings: int = 0  # A device reports this many bindings more than a shader can use.


class System(abc.ABC):
    """A System is an operating system. Its methods for files raise `OSError`."""

    abi: Abi
    vulkan: VulkanFacts
    numpy_reuses_temporaries: bool  # NumPy writes `temporary + other` into the temporary, where it has `backtrace`.
    redirected_encoding: str | None  # Commands write this to files and pipes. None stands for Python's choice.

    # Processes

    @abc.abstractmethod
    def architecture(self) -> str:
        """Return the architecture of this process, in LLVM's spelling if exprc has a target for it."""

    @abc.abstractmethod
    def usable_cpus(self) -> int:
        """Return how many CPUs this process may keep busy."""

    def limit_memory(self, process: int, most_bytes: int) -> None:
        """Have the allocations of a child process fail beyond so many bytes, if the system can."""
        return

    def trim_heap(self) -> None:
        """Give back the memory that the C library keeps after it has been freed, if it can be asked to."""
        return

    def give_thread_own_cpu(self, number: int, threads: int) -> None:
        """Bind the calling thread to the CPU of this number, if the system can and has just one for each thread."""
        return

    @abc.abstractmethod
    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        """Do as `os.register_at_fork` does, where there is `fork`."""

    @abc.abstractmethod
    def skip_exit_handlers(self) -> None:
        """Make this process end without the exit handlers and destructors that C libraries have registered so far.

        Python still shuts down, and the exit status is kept. A system that has no way to do this does nothing.
        """

    @abc.abstractmethod
    def load_code(self, code: bytes) -> LoadedCode | None:
        """Load an object file into this process, or return None if LLVM's JITLink is there to do that."""

    @abc.abstractmethod
    def command_line(self, arguments: Sequence[str]) -> str:
        """Return a command as a user would type it into this system's shell."""

    @abc.abstractmethod
    def is_closed_pipe(self, error: OSError) -> bool:
        """Return whether this is the error of writing to a pipe whose reader has gone."""

    # Files

    @abc.abstractmethod
    def make_private_folder(self, folder: Path) -> None:
        """Make a folder that no other user may enter, and any missing parents. One that exists is left as it is."""

    @abc.abstractmethod
    def others_can_write(self, folder: Path) -> bool:
        """Return whether another user owns the folder or may change what is in it. Administrators always may."""

    @abc.abstractmethod
    def copy_permissions(self, source: Path, destination: Path) -> None:
        """Allow the same people the same access to `destination` as they have to `source`."""

    @abc.abstractmethod
    def open_to_read(self, path: Path) -> io.BufferedReader:
        """Open a file in such a way that others may still replace it or remove it, which does not disturb reading."""

    @abc.abstractmethod
    def replace(self, source: Path, destination: Path) -> None:
        """Rename a file over another in one step, so that a reader finds either the old one or the new one."""

    @abc.abstractmethod
    def flush_contents(self, file: BinaryIO) -> None:
        """Return once all that was written to the file would survive a loss of power."""

    @abc.abstractmethod
    def flush_name(self, path: Path) -> None:
        """Return once the renaming that has just given a file this path would survive a loss of power."""
