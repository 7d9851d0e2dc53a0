"""What a GPU runtime must supply. One thread calls it at a time, and its work takes effect in that order."""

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

# A program numbers the blocks of a call in slots. Every shader binds these two first.
PARAMETER_SLOT, FAULT_SLOT = 0, 1


class BoundDispatch(NamedTuple):
    """One dispatch."""

    shader: LoadedShader
    label: str
    pushed: NDArray[np.uint32]
    groups: tuple[int, int, int]
    slots: tuple[int, ...]  # for each binding
    written: tuple[int, ...]  # slots


@dataclass(slots=True)
class FaultReport:
    """The `Fault` of some work, or 0. It is None until that work has finished."""

    fault: int | None = None


# Gives a recording of some steps, from the block in each slot.
Recorder: TypeAlias = Callable[[Sequence[Block]], Any]


class Runtime(abc.ABC):
    name: str
    adapter: Adapter
    profile: Profile
    divides_slabs: bool  # a binding may be a part of a slab
    fault: Block  # its first word is where shaders write a `Fault`

    # Work is grouped in epochs, which finish in order. These are the latest that has work, and that has finished.
    epoch = finished_epoch = 0

    submissions = 0

    @abc.abstractmethod
    def new_slab(self, size: int) -> Slab: ...

    @abc.abstractmethod
    def write(self, block: Block, offset: int, data: Bytes) -> None:
        """`data` may change as soon as this returns."""

    @abc.abstractmethod
    def read(self, block: Block, offset: int, out: Bytes) -> None:
        """Waits for all work."""

    @abc.abstractmethod
    def prepare(self, steps: Sequence[BoundDispatch]) -> Recorder: ...

    @abc.abstractmethod
    def run(self, recording: Any) -> None:
        """It need not start before `submit`."""

    @abc.abstractmethod
    def time(self, step: BoundDispatch, blocks: Sequence[Block]) -> float:
        """Run one step alone, and give its seconds."""

    @abc.abstractmethod
    def submit(self) -> None: ...

    @abc.abstractmethod
    def wait(self) -> None:
        """Submit, and wait for all work."""

    @abc.abstractmethod
    def clear_fault(self) -> None:
        """It takes effect in order with the other work, as does the next."""

    @abc.abstractmethod
    def report_fault(self) -> FaultReport:
        """For the work since `clear_fault`. This does not wait, and the report is filled in by the end of a wait."""

    @abc.abstractmethod
    def trim(self) -> None:
        """After a wait: free the runtime's own idle memory."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free everything, slabs included."""


def out_of_memory(adapter: Adapter, what: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        "out-of-memory",
        f"{adapter.name}, with {adapter.memory_bytes >> 20:,} MB, has no room for {what}. "
        "Drop tensors that are no longer needed, store them as float16, or work in smaller batches.",
    )
