"""What a device must supply. Everything that reaches it has been checked."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exprc.config import Settings
from exprc.engines import host_arrays
from exprc.engines.records import Device, PoolStats
from exprc.errors import ArgumentError, BoundsError, DeviceError, ExprcError, InternalError
from exprc.ir.graph.dtypes import DType, as_dtype
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Fault, Kernel
from exprc.ir.program import Layout, Plan
from exprc.store.kernel_store import KernelStore

# A backend's own handle to an array, with NumPy's `shape` and `dtype`.
Storage: TypeAlias = Any

# A loaded plan. It takes storages and Python numbers, and gives None, one new storage or a tuple of them.
# Or it gives an int: 0 if it was not made for such arguments and did nothing, else a code for `Backend.error`.
# After a `Fault`, the arguments are as they were.
Executable: TypeAlias = Callable[..., Any]


class Backend(abc.ABC):
    device: Device
    store: KernelStore
    has_data = True  # a scan's backend only plans

    @abc.abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> Storage: ...

    @abc.abstractmethod
    def adopt(self, array: NDArray[Any]) -> Storage:
        """The array as an argument: its own memory if the device can use that, else a copy."""

    @abc.abstractmethod
    def upload(self, storage: Storage, array: NDArray[Any], index: tuple[int, ...] = ()) -> None: ...

    @abc.abstractmethod
    def download(self, storage: Storage, index: tuple[int, ...] = ()) -> NDArray[Any]:
        """The elements on the host, which may be the storage's own memory."""

    def pieces(self, storage: Storage, length: int) -> Iterator[NDArray[Any]]:
        """The elements in C order, `length` at a time, for a reader that must not hold a copy of them all."""
        flat = self.download(storage).reshape(-1)
        for start in range(0, flat.size, length):
            yield flat[start : start + length]

    @abc.abstractmethod
    def layout(self, storage: Storage) -> Layout: ...

    @abc.abstractmethod
    def check_writable(self, storage: Storage) -> None: ...

    @abc.abstractmethod
    def distance(self, first: Storage, second: Storage) -> int | None:
        """Bytes from the first's start to the second's if they share an element, else None."""

    @abc.abstractmethod
    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        """A program for the plan, which accepts whatever is laid out and overlaps as `arguments` do."""

    @abc.abstractmethod
    def sources(self, plan: Plan) -> list[str]:
        """The generated code of each launch."""

    def lacks(self, kernel: Kernel) -> str | None:
        """What the device would need for a kernel on narrow floats, and does not have."""
        return "no float16 arithmetic" if kernel.native else None

    @abc.abstractmethod
    def is_registered(self, kernel: Kernel) -> bool:
        """Whether a registry has the kernel's general variant."""

    def error(self, code: int) -> Exception:
        return fault_error(code)

    def run_shader(
        self, name: str, source: str, groups: Any, constants: Any, arrays: list[tuple[Storage, bool]], result: Storage
    ) -> None:
        """A hand-written one. Each array comes with whether it is written. `result` is a new one, or None."""
        raise DeviceError(
            "needs-gpu", f"{name} is a shader, which only GpuEngine runs. Register it with backend='gpu'."
        )

    # A backend whose programs have finished when they return has no late errors, and needs no batches.

    def confirm(self, storage: Storage) -> None:
        """Raise what reading the array would, if the program that made it has failed."""
        return

    def begin_batch(self) -> None:
        return

    def flush_batch(self) -> None:
        return

    def end_batch(self) -> None:
        return

    @abc.abstractmethod
    def launches(self) -> int: ...

    @abc.abstractmethod
    def pool_stats(self) -> PoolStats: ...

    @abc.abstractmethod
    def release_idle(self) -> None: ...


def fault_error(code: int) -> ExprcError:
    match code:
        case Fault.INDEX_OUT_OF_RANGE:
            return BoundsError("index-out-of-range", "an array of indices holds one that is out of range.")
        case Fault.NEGATIVE_POWER:
            return ArgumentError("negative-power", "integers have no negative powers. Convert the base to a float.")
    return InternalError("plan-mismatch", "a plan refused the arguments that it was made for.")


class PlainBackend(Backend):
    """For dense arrays that never overlap, with no generated code and no pool."""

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

    def sources(self, plan: Plan) -> list[str]:
        return [""] * len(plan.launches)

    def is_registered(self, kernel: Kernel) -> bool:
        return False

    def launches(self) -> int:
        return 0

    def pool_stats(self) -> PoolStats:
        return PoolStats(0, 0)

    def release_idle(self) -> None:
        """There is no pool."""
