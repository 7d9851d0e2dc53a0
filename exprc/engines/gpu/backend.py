"""The GPU's backend: one lock around a runtime, its memory and the outcomes of its runs, and batches."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.compilers.selection import Compiler
from exprc.codegen_spirv.dispatches import Dispatch, Dispatcher, array_sizes
from exprc.codegen_spirv.generate import generate
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.config import Settings
from exprc.engines import host_arrays
from exprc.engines.backend import Backend, Executable
from exprc.engines.gpu import hand_written
from exprc.engines.gpu.executable import GpuExecutable
from exprc.engines.gpu.lifetime import Guard
from exprc.engines.gpu.memory.arrays import GpuArray, GpuPoolStats, Memory
from exprc.engines.gpu.outcomes import Outcomes
from exprc.engines.gpu.runtime import Runtime
from exprc.engines.records import Device
from exprc.errors import ArgumentError
from exprc.ir.graph.dtypes import FLOAT16, DType, as_dtype
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Layout, Plan
from exprc.store.kernel_store import KernelStore
from exprc.store.shader_jobs import LoadedShader, general_job, shader_job

LARGEST_KNOWN = 1 << 18  # elements of an upload that the host keeps a copy of, to check it as indices


class GpuBackend(Backend):
    device = Device.GPU

    def __init__(self, runtime: Runtime, compiler: Compiler, settings: Settings) -> None:
        self.runtime = runtime
        self.compiler = compiler
        self.store = KernelStore(settings)
        self.timed = "time" in settings.debug
        self.profile = compiler.restrict(runtime.profile)
        if settings.no_float16_arithmetic or settings.no_16_bit_storage:
            storage16 = self.profile.storage16 and not settings.no_16_bit_storage
            self.profile = dataclasses.replace(self.profile, storage16=storage16, float16=False, matrix=None)
        self.limits = runtime.adapter.limits
        self.memory = Memory(runtime)
        self.guard = Guard()
        self.guard.close_with(self, runtime)
        self.open_batches = 0
        self.launch_count = 0
        self.outcomes = Outcomes(runtime)

    def allocate(self, shape: Shape, dtype: DType) -> GpuArray:
        with self.guard.lock:
            self.memory.collect()
            size = Layout(dtype, shape, ()).size * dtype.size
            return self.memory.new_array(shape, dtype.numpy, self.memory.page_sizes(size))

    def adopt(self, array: NDArray[Any]) -> GpuArray:
        return self.memory.host_array(array, as_dtype(array.dtype).numpy)

    def upload(self, storage: GpuArray, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        with self.guard.lock:
            storage.known = None
            self.memory.write(storage, _element(storage, index), array)
            if array.size == math.prod(storage.shape):
                storage.outcome = None
                if _may_be_indices(storage.dtype) and array.size <= LARGEST_KNOWN:
                    storage.known = np.array(array, storage.dtype).reshape(storage.shape)
            if not self.open_batches:
                self.runtime.submit()

    def download(self, storage: GpuArray, index: tuple[int, ...] = ()) -> NDArray[Any]:
        if not isinstance(storage, GpuArray):
            raise TypeError(f"not an array of this engine: {type(storage).__name__}")
        with self.guard.lock:
            self.memory.pages_of(storage)
            values = self.memory.read(storage, _element(storage, index), storage.shape[len(index) :])
            self.runtime.wait()
            self.confirm(storage)
            return values

    def pieces(self, storage: GpuArray, length: int) -> Iterator[NDArray[Any]]:
        self.confirm(storage)
        for start in range(0, size := math.prod(storage.shape), length):
            with self.guard.lock:
                piece = self.memory.read(storage, start, (min(length, size - start),))
            yield piece

    def layout(self, storage: GpuArray) -> Layout:
        return Layout(as_dtype(storage.dtype), storage.shape, dense_strides(storage.shape))

    def check_writable(self, storage: GpuArray | NDArray[Any]) -> None:
        if isinstance(storage, np.ndarray):
            host_arrays.check_writable(storage)

    def distance(self, first: GpuArray, second: GpuArray) -> int | None:
        """The copies of two NumPy arrays lie apart, but they are written back to where the arrays are."""
        if first.host is None or second.host is None:
            return 0 if first is second else None
        return host_arrays.distance(first.host, second.host)

    def load(self, plan: Plan, arguments: Sequence[Any]) -> Executable:
        with self.guard.lock:
            return GpuExecutable(self, plan, arguments).run

    def run_shader(
        self, name: str, source: str, groups: Any, constants: Any, arrays: list[tuple[Any, bool]], result: Any
    ) -> None:
        hand_written.run_shader(self, name, source, groups, constants, arrays, result)

    def sources(self, plan: Plan) -> list[str]:
        """A launch that takes several shaders has them one after another."""
        dispatcher = Dispatcher(array_sizes(plan), self.limits, self.profile)
        jobs = [[shader_job(x, self.profile, "") for x in dispatcher.dispatches(launch)] for launch in plan.launches]
        return ["\n".join(generate(*job[:3]).text for job in dict.fromkeys(each)) for each in jobs]

    def shaders(self, launch: Launch, sizes: dict[Buffer, int]) -> list[tuple[Dispatch, LoadedShader]]:
        """In strict mode, what no registry has gives way to a lesser profile, an uncut sweep, or general variants."""
        ways = (False, False), (False, True), (True, False)
        for (general, whole), profile in itertools.product(ways, self._profiles(launch.kernel)):
            dispatches = Dispatcher(sizes, self.limits, profile, general, whole).dispatches(launch)
            jobs = [shader_job(dispatch, profile, self.compiler.name) for dispatch in dispatches]
            if not self.store.strict or all(map(self.store.is_registered, set(jobs))):
                shaders = [self.store.get(job, launch.kernel.key) for job in jobs]
                return list(zip(dispatches, filter(None, shaders), strict=True))
        raise self.store.miss(launch.kernel, "SPIR-V")

    def _profiles(self, kernel: Kernel) -> list[Profile]:
        """The device's own, and the lesser ones that registries are built for. Only float64 has no substitute."""
        own = self.profile
        lesser = [dataclasses.replace(own, matrix=None), Profile(float64=own.float64)]
        return list(dict.fromkeys([own, *lesser * (not kernel.native)]))

    def missing_feature(self, kernel: Kernel) -> str | None:
        if FLOAT16 in kernel.buffers and not self.profile.storage16:
            return "no 16-bit storage"
        return None if self.profile.float16 else super().missing_feature(kernel)

    def is_registered(self, kernel: Kernel) -> bool:
        return any(self.store.is_registered(general_job(kernel, x, self.compiler.name)) for x in self._profiles(kernel))

    def begin_batch(self) -> None:
        with self.guard.lock:
            self.open_batches += 1

    def flush_batch(self) -> None:
        with self.guard.lock:
            self.runtime.submit()

    def end_batch(self) -> None:
        with self.guard.lock:
            if not self.open_batches:
                raise ArgumentError("no-batch", "end_batch has no begin_batch before it.")
            self.open_batches -= 1
            if not self.open_batches:
                self.runtime.wait()

    def confirm(self, storage: GpuArray) -> None:
        if storage.outcome is not None:
            with self.guard.lock:
                self.outcomes.confirm([storage.outcome])

    def launches(self) -> int:
        return self.launch_count

    def pool_stats(self) -> GpuPoolStats:
        with self.guard.lock:
            return self.memory.stats()

    def release_idle(self) -> None:
        with self.guard.lock:
            self.memory.release_idle()


def _element(array: GpuArray, index: tuple[int, ...]) -> int:
    return sum(number * stride for number, stride in zip(index, dense_strides(array.shape), strict=False))


def _may_be_indices(dtype: np.dtype[Any]) -> bool:
    """Or a mask of them. Bytes are more often images, which would fill the host's memory for nothing."""
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 1)
