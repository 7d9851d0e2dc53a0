"""A runtime is a way to reach a GPU: it allocates, copies and dispatches. To add one, subclass `Runtime`.

One thread calls a runtime at a time, and its work takes effect in the order of those calls.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.limits.profiles import Profile
from exprc.engines.gpu.adapters import Adapter
from exprc.engines.gpu.memory.pool import Block, Slab
from exprc.errors import OutOfMemoryError
from exprc.store.shader_jobs import LoadedShader

Bytes: TypeAlias = NDArray[np.uint8]

# A slot is an index into the list of blocks that one call uses. Every generated shader binds the first two.
PARAMETER_SLOT = 0
FAULT_SLOT = 1
FIRST_ARRAY_SLOT = 2


class BoundDispatch(NamedTuple):
    """A BoundDispatch is a run of a shader, with everything decided but which block is in each slot."""

    shader: LoadedShader
    label: str  # Timings and graphics debuggers show this.
    pushed: NDArray[np.uint32]  # These are the push constants.
    groups: tuple[int, int, int]
    slots: tuple[int, ...]  # There is one for each binding.
    written: tuple[int, ...]  # These are the slots that it writes.


@dataclass(slots=True)
class FaultReport:
    """This holds the `Fault` of some work, or 0 if it had none. Until that work has finished, it holds None."""

    fault: int | None = None


# A recorder takes the block in each slot, and returns a recording of its dispatches, which `Runtime.run` takes.
Recorder: TypeAlias = Callable[[Sequence[Block]], Any]


class Runtime(abc.ABC):
    """A runtime serves one engine on one device."""

    name: str
    adapter: Adapter
    profile: Profile  # It may have less than the adapter's.
    divides_slabs: bool  # This says whether a binding may be a part of a slab.
    fault: Block  # Shaders write a `Fault` to its first word.

    # Work is grouped in epochs, which finish in order. These are the latest that has work, and that has finished.
    epoch = 0
    finished_epoch = 0

    submissions = 0  # This counts how often work has been handed to the driver.

    @abc.abstractmethod
    def new_slab(self, size: int) -> Slab:
        """Allocate this many bytes of the device's memory."""

    @abc.abstractmethod
    def write(self, block: Block, offset: int, data: Bytes) -> None:
        """Copy bytes into a block. The caller may change `data` as soon as this returns."""

    @abc.abstractmethod
    def read(self, block: Block, offset: int, out: Bytes) -> None:
        """Wait for all work, and copy bytes out of a block."""

    @abc.abstractmethod
    def prepare(self, dispatches: Sequence[BoundDispatch]) -> Recorder:
        """Do as much of the work of recording these dispatches as depends on no block."""

    @abc.abstractmethod
    def run(self, recording: Any) -> None:
        """Queue a recording. It need not start before `submit`."""

    @abc.abstractmethod
    def time(self, dispatch: BoundDispatch, blocks: Sequence[Block]) -> float:
        """Run one dispatch alone, and return how many seconds it took."""

    @abc.abstractmethod
    def submit(self) -> None:
        """Start the queued work, without waiting for it."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Submit, and wait for all work."""

    @abc.abstractmethod
    def clear_fault(self) -> None:
        """Set the fault word to 0, in order with the other work."""

    @abc.abstractmethod
    def report_fault(self) -> FaultReport:
        """Return a report on the work since `clear_fault`, without waiting. The next wait fills it in at the latest."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Free the runtime's own idle memory. The caller has just waited."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free everything, slabs included."""


def out_of_memory(adapter: Adapter, what: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        "out-of-memory",
        f"{adapter.name}, with {adapter.memory_bytes >> 20:,} MB, has no room for {what}. "
        "Drop tensors that are no longer needed, store them as float16, or work in smaller batches.",
    )
