"""A backend is the part of an engine that is particular to its device. To add a device, subclass `Backend`.

The engine and its runner check whatever the user gives them, so a backend may trust its arguments.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exprc.config import Settings
from exprc.engines import host_arrays
from exprc.engines.programs import LoadBlock, SteppedProgram
from exprc.engines.records import Device, PoolStats
from exprc.errors import ArgumentError, BoundsError, DeviceError, ExprcError, InternalError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Fault, Kernel
from exprc.ir.program import Layout, Plan, Program
from exprc.store.kernel_store import KernelStore

# A storage is a backend's own handle to an array. It has `shape` and `dtype`, as a NumPy array does.
Storage: TypeAlias = Any

# An executable is a loaded plan. It takes storages and Python numbers, and returns one of these:
#
#   None, a storage, or a tuple of them    It has run, and these are its new arrays.
#   0                                      It was not made for such arguments, and has done nothing.
#   any other int                          It has failed, and `Backend.error` turns this code into an exception.
#
# After a failure whose code is a `Fault`, the arguments are as they were.
Executable: TypeAlias = Callable[..., Any]


class KernelCode(Protocol):
    """A report keeps these, so that it can generate a kernel's source when somebody asks for it."""

    def source(self) -> str:
        """Generate its LLVM IR or GLSL."""


class Backend(abc.ABC):
    """A backend holds arrays in its device's memory, and loads plans that run on them."""

    device: Device
    store: KernelStore
    has_data = True  # This is false for the backend of a dry run, which only plans.
    has_float64 = True  # Kernels can compute in float64.

    # Arrays

    @abc.abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> Storage:
        """Return a dense array whose elements may be anything."""

    def together(self, storages: Sequence[Storage]) -> Sequence[Storage]:
        """Return dense arrays like these, with any elements, in memory that is quick to read one after another."""
        return storages

    @abc.abstractmethod
    def adopt(self, array: NDArray[Any]) -> Storage:
        """Return a storage for a NumPy array, which is its own memory if the device can use that, and else a copy."""

    @abc.abstractmethod
    def upload(self, storage: Storage, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        """Do `storage[index] = array`."""

    @abc.abstractmethod
    def download(self, storage: Storage, index: tuple[int, ...] = ()) -> NDArray[Any]:
        """Return `storage[index]` on the host. The result may be a view of the storage's own memory."""

    def pieces(self, storage: Storage, length: int) -> Iterator[NDArray[Any]]:
        """Yield the elements in C order, `length` at a time, for a reader that must not hold a copy of them all."""
        flat = self.download(storage).reshape(-1)
        for start in range(0, flat.size, length):
            yield flat[start : start + length]

    @abc.abstractmethod
    def layout(self, storage: Storage) -> Layout: ...

    @abc.abstractmethod
    def check_writable(self, storage: Storage) -> None:
        """Raise an error unless the storage can be written. It may also be a NumPy array that is yet to be adopted."""

    @abc.abstractmethod
    def distance(self, first: Storage, second: Storage) -> int | None:
        """Return the bytes from the start of `first` to that of `second`, or None if they share no element."""

    def panel_width(self, columns: int, dtype: DType) -> int | None:
        """Return the width of the panels that a product reads in place, for a right operand of so many columns."""
        return None

    # Code

    @abc.abstractmethod
    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        """Return an executable for the plan, which accepts any arguments that are laid out and overlap as these do."""

    def load_program(self, program: Program, arguments: Sequence[Any], load_block: LoadBlock) -> Executable:
        """Do what `load` does for a program. `load_block` gives the executable of one of its blocks."""
        return SteppedProgram(self, program, arguments, load_block).run

    @abc.abstractmethod
    def code_of(self, plan: Plan) -> list[tuple[KernelCode, ...]]:
        """Return the code that each launch runs, without generating it."""

    def missing_feature(self, kernel: Kernel) -> str | None:
        """Return why the device cannot run this kernel on narrow floats, or None if it can."""
        return "no float16 arithmetic" if kernel.native else None

    @abc.abstractmethod
    def is_registered(self, kernel: Kernel) -> bool:
        """Return whether a registry has the kernel's general variant."""

    def error(self, code: int) -> Exception:
        """Return the exception for a code that an executable has returned."""
        return fault_error(code)

    def run_shader(
        self, name: str, source: str, groups: Any, constants: Any, arrays: list[tuple[Storage, bool]], result: Storage
    ) -> None:
        """Run a user's own shader, whose `groups` and `constants` are yet to be checked.

        Each array comes with whether the shader writes it. `result` is a new array for it to fill, or None.
        """
        raise DeviceError(
            "needs-gpu", f"{name} is a shader, which only GpuEngine runs. Register it with backend='gpu'."
        )

    # Work that runs on after its call has returned. A backend that has none needs none of these methods.

    def confirm(self, storage: Storage) -> None:
        """Raise the error that reading the array would raise, if the executable that made it has failed."""
        return

    def begin_batch(self) -> None:
        return

    def flush_batch(self) -> None:
        return

    def end_batch(self) -> None:
        return

    # Statistics and the memory pool

    @abc.abstractmethod
    def launches(self) -> int:
        """Return how many kernels this backend has run."""

    @abc.abstractmethod
    def pool_stats(self) -> PoolStats: ...

    @abc.abstractmethod
    def release_idle(self) -> None:
        """Give the pool's idle memory back to the system."""


def fault_error(code: int) -> ExprcError:
    """Return the exception for an executable's code, among the codes that all devices share."""
    match code:
        case Fault.INDEX_OUT_OF_RANGE:
            return BoundsError("index-out-of-range", "an array of indices holds one that is out of range.")
        case Fault.NEGATIVE_POWER:
            return ArgumentError("negative-power", "integers have no negative powers. Convert the base to a float.")
    return InternalError("plan-mismatch", "a plan refused the arguments that it was made for.")


class PlainBackend(Backend):
    """This is the base for a backend that has no generated code and no pool, and whose arrays are dense and apart."""

    def __init__(self, settings: Settings) -> None:
        self.store = KernelStore(settings)

    def layout(self, storage: Storage) -> Layout:
        return Layout(as_dtype(storage.dtype), storage.shape, dense_strides(storage.shape))

    def check_writable(self, storage: Storage) -> None:
        if isinstance(storage, np.ndarray):
            host_arrays.check_writable(storage)

    def distance(self, first: Storage, second: Storage) -> int | None:
        return 0 if first is second else None

    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        raise InternalError("no-plans", "this backend runs no plan.")

    def code_of(self, plan: Plan) -> list[tuple[KernelCode, ...]]:
        return [()] * len(plan.launches)

    def is_registered(self, kernel: Kernel) -> bool:
        return False

    def launches(self) -> int:
        return 0

    def pool_stats(self) -> PoolStats:
        return PoolStats(0, 0)

    def release_idle(self) -> None:
        """There is no pool."""
