"""This module is the CPU engine. Its storage is a NumPy array, so tensors and arrays cross over without a copy.

`CpuEngine` is what users make. `CpuBackend` is the part that is particular to the device, which `Backend` describes.
"""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_cpu.register_tile import register_tile
from exprc.codegen_cpu.runtime.launcher import Status
from exprc.codegen_cpu.runtime.structs import COUNTERS
from exprc.codegen_cpu.runtime.thread_pool import MAX_THREADS
from exprc.codegen_cpu.splitting import with_splits
from exprc.codegen_cpu.targets import Target, choose_target
from exprc.config import Settings, read_settings
from exprc.engines import host_arrays
from exprc.engines.backend import Backend, Executable, KernelCode
from exprc.engines.cpu import thread_control
from exprc.engines.cpu.executable import Loader
from exprc.engines.cpu.slabs import in_slabs
from exprc.engines.engine import ComputeEngine, reopened
from exprc.engines.programs import LoadBlock
from exprc.engines.records import Device, PoolStats
from exprc.errors import ArgumentError, LimitError, OutOfMemoryError
from exprc.ir.builders.arguments import integer
from exprc.ir.graph.dtypes import UINT8, DType, as_dtype
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.loop_nests import one_point
from exprc.ir.program import Call, Layout, Plan, Program
from exprc.store.cpu_jobs import cpu_job
from exprc.store.kernel_store import KernelStore


class CpuEngine(ComputeEngine):
    """A CpuEngine runs expressions as vectorised, threaded machine code.

    `threads` defaults to EXPRC_NUM_THREADS, else OMP_NUM_THREADS, else the CPUs that this process may use. `target` is
    "x86-64-v2", "x86-64-v3", "x86-64-v4" or "aarch64", and defaults to EXPRC_CPU_TARGET, else the best that this CPU
    runs.

    A `strict` engine runs only kernels from registries; the default is NN_STRICT_CLOSED_WORLD. `precision="native"`
    allows float16 arithmetic, which no CPU target has.
    """

    def __init__(
        self,
        threads: int | None = None,
        target: str | None = None,
        *,
        strict: bool | None = None,
        precision: str | None = None,
    ) -> None:
        self._reopen = functools.partial(reopened, CpuEngine, threads, target, strict=strict, precision=precision)
        settings = read_settings(strict, precision)
        count = thread_control.default_threads(settings) if threads is None else integer(threads, "threads")
        if count < 1:
            raise ArgumentError("bad-thread-count", f"threads must be at least 1, not {count}.")
        if count > MAX_THREADS:
            raise LimitError("thread-limit", f"{count} threads are past the limit of {MAX_THREADS}.")
        self._cpu = CpuBackend(choose_target(settings.cpu_target if target is None else target), count, settings)
        super().__init__(self._cpu, settings)

    @property
    def threads(self) -> int:
        return self._cpu.loader.threads

    @property
    def target(self) -> str:
        return self._cpu.loader.target.name

    def __repr__(self) -> str:
        return f"CpuEngine(threads={self.threads}, target={self.target!r})"


thread_control.register()

# Precompiling sets this while it builds layers, so that their parameters have no data.
default_engine: ContextVar[ComputeEngine | None] = ContextVar("default_engine", default=None)
_shared: dict[Device, CpuEngine] = {}


def shared_engine() -> ComputeEngine:
    """Return the engine for code that names none, which is one CPU engine unless `default_engine` is set."""
    # Threads that ask at once may each make one. All get the first, so that their tensors go together.
    return default_engine.get() or _shared.get(Device.CPU) or _shared.setdefault(Device.CPU, CpuEngine())


@dataclass(frozen=True)
class CpuPoolStats(PoolStats):
    """These statistics count an engine's own blocks of memory, and the idle ones that all CPU engines share."""

    blocks: int
    total_blocks: int
    total_bytes: int
    idle_blocks: int
    idle_bytes: int

    def __str__(self) -> str:
        return (
            f"direct{{ blocks={self.blocks} live_bytes={self.live_bytes} peak_bytes={self.peak_bytes} "
            f"total_blocks={self.total_blocks} total_bytes={self.total_bytes} }} "
            f"idle{{ blocks={self.idle_blocks} bytes={self.idle_bytes} }}"
        )


class CpuBackend(Backend):
    device = Device.CPU

    def __init__(self, target: Target, threads: int, settings: Settings) -> None:
        self.store = KernelStore(settings)
        self.loader = Loader(self.store, target, threads, "time" in settings.debug)
        thread_control.track_loader(self.loader)

    def allocate(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        # A plan with one result and no launches takes an array from the memory pool.
        empty = Plan(Call((), (None,)), (), (Layout(dtype, shape, dense_strides(shape)),), (), (), 0, ())
        result: NDArray[Any] | int = self.load(empty, ())()
        if isinstance(result, int):
            raise self.error(result)
        return result

    def together(self, storages: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        return in_slabs(storages, lambda size: self.allocate((size,), UINT8))

    def adopt(self, array: NDArray[Any]) -> NDArray[Any]:
        native = as_dtype(array.dtype).numpy
        whole_strides = all(stride % native.itemsize == 0 for stride in array.strides)
        if not (array.dtype.isnative and whole_strides):
            return np.array(array, native, order="C").view(native)
        return array if array.dtype is native else array.view(native)  # The launcher compares dtypes by identity.

    def upload(self, storage: NDArray[Any], array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        self.download(storage, index)[...] = array

    def download(self, storage: NDArray[Any], index: tuple[int, ...] = ()) -> NDArray[Any]:
        key: Any = (*index, ...)  # With the ellipsis, even one element is a view.
        view: NDArray[Any] = storage[key]
        return view

    def layout(self, storage: NDArray[Any]) -> Layout:
        size = storage.itemsize
        return Layout(as_dtype(storage.dtype), storage.shape, tuple([stride // size for stride in storage.strides]))

    def check_writable(self, storage: NDArray[Any]) -> None:
        host_arrays.check_writable(storage)

    def distance(self, first: NDArray[Any], second: NDArray[Any]) -> int | None:
        return host_arrays.distance(first, second)

    def panel_width(self, columns: int, dtype: DType) -> int | None:
        if dtype.kind != "f" or dtype.is_narrow:
            return None
        tile = register_tile(self.loader.target, dtype.size)
        widths = range(tile.columns, 0, -tile.lanes)
        return columns if columns < tile.columns else next((x for x in widths if columns % x == 0), None)

    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        return self.loader.load(plan, arguments)

    def load_program(self, program: Program, arguments: Sequence[Any], load_block: LoadBlock) -> Executable:
        if self.loader.timed:  # Each block then prints its kernels' times whenever it runs.
            return super().load_program(program, arguments, load_block)
        return self.loader.load_program(program, arguments)

    def code_of(self, plan: Plan) -> list[tuple[KernelCode, ...]]:
        """A launch that is split has the kernels of all its pieces."""
        target, threads = self.loader.target, self.loader.threads
        _, pieces_of_launches = with_splits(plan, self.store.strict)
        return [
            tuple(dict.fromkeys(cpu_job(piece, target, threads, general=False)[0] for piece in pieces))
            for pieces in pieces_of_launches
        ]

    def is_registered(self, kernel: Kernel) -> bool:
        job, _, _ = cpu_job(one_point(kernel), self.loader.target, 1, general=True)
        return self.store.is_registered(job)

    def error(self, code: int) -> Exception:
        if code == Status.OUT_OF_MEMORY:
            return OutOfMemoryError("out-of-memory", "there is not enough memory for the results and temporaries.")
        return super().error(code)

    def _counters(self) -> dict[str, int]:
        return dict(zip(COUNTERS.fields, self.loader.counters.tolist(), strict=True))

    def launches(self) -> int:
        return self._counters()["launches"]

    def pool_stats(self) -> CpuPoolStats:
        counters = self._counters()
        del counters["launches"]
        idle_blocks, idle_bytes = self.loader.runtime.idle()
        return CpuPoolStats(**counters, idle_blocks=idle_blocks, idle_bytes=idle_bytes)

    def release_idle(self) -> None:
        self.loader.runtime.release_idle()
