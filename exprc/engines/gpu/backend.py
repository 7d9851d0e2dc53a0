"""This is the GPU's backend. It holds a runtime, its memory and the outcomes of its runs, with one lock around them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.compilers.selection import Compiler
from exprc.codegen_spirv.dispatches import Dispatch, DispatchPlanner, array_sizes
from exprc.codegen_spirv.limits.profiles import Profile
from exprc.config import Settings
from exprc.engines import host_arrays
from exprc.engines.backend import Backend, Executable, KernelCode
from exprc.engines.gpu import hand_written
from exprc.engines.gpu.executable import GpuExecutable
from exprc.engines.gpu.lifetime import DriverAccess
from exprc.engines.gpu.memory.arrays import GpuArray, GpuPoolStats, Memory
from exprc.engines.gpu.outcomes import Outcomes
from exprc.engines.gpu.runtime import Runtime
from exprc.engines.profiling.stopwatch import Stopwatch
from exprc.engines.records import Device
from exprc.errors import ArgumentError
from exprc.ir.graph.dtypes import FLOAT16, DType, as_dtype
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Kernel
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Layout, Plan
from exprc.store.kernel_store import KernelStore
from exprc.store.shader_jobs import LoadedShader, general_job, shader_job

# The host keeps a copy of an upload with up to this many elements, so that it can check them as indices.
LARGEST_HOST_COPY = 1 << 18


class GpuBackend(Backend):
    """Its work runs on after the call that queued it. Outside a batch, each call submits what it has queued."""

    device = Device.GPU

    def __init__(self, runtime: Runtime, compiler: Compiler, settings: Settings) -> None:
        self.runtime = runtime
        self.compiler = compiler
        self.store = KernelStore(settings)
        self.timed = "time" in settings.debug
        self.profile = _allowed_by(settings, compiler.restrict(runtime.profile))
        self.has_float64 = self.profile.float64
        self.limits = runtime.adapter.limits
        self.memory = Memory(runtime)
        self.driver = DriverAccess()
        self.driver.close_with(self, runtime)
        self.open_batches = 0
        self.launch_count = 0
        self.outcomes = Outcomes(runtime)

    # Arrays

    def allocate(self, shape: Shape, dtype: DType) -> GpuArray:
        with self.driver.lock:
            self.memory.collect()
            size = math.prod(shape) * dtype.size
            return self.memory.new_array(shape, dtype.numpy, self.memory.page_sizes(size))

    def adopt(self, array: NDArray[Any]) -> GpuArray:
        return self.memory.adopt(array, as_dtype(array.dtype).numpy)

    def upload(self, storage: GpuArray, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        with self.driver.lock:
            storage.host_copy = None
            self.memory.write(storage, _flat_index(storage, index), array)
            if array.size == math.prod(storage.shape):
                storage.outcome = None  # A failed array is good again once all of it has been replaced.
                if _may_be_indices(storage.dtype) and array.size <= LARGEST_HOST_COPY:
                    storage.host_copy = np.array(array, storage.dtype).reshape(storage.shape)
            if not self.open_batches:
                self.runtime.submit()

    def download(self, storage: GpuArray, index: tuple[int, ...] = ()) -> NDArray[Any]:
        if not isinstance(storage, GpuArray):
            raise TypeError(f"not an array of this engine: {type(storage).__name__}")
        with self.driver.lock:
            self.memory.pages_of(storage)  # An adopted array may not have been uploaded yet.
            values = self.memory.read(storage, _flat_index(storage, index), storage.shape[len(index) :])
            self.runtime.wait()
            self.confirm(storage)
            return values

    def pieces(self, storage: GpuArray, length: int) -> Iterator[NDArray[Any]]:
        self.confirm(storage)
        size = math.prod(storage.shape)
        for start in range(0, size, length):
            with self.driver.lock:
                piece = self.memory.read(storage, start, (min(length, size - start),))
            yield piece

    def layout(self, storage: GpuArray) -> Layout:
        return Layout(as_dtype(storage.dtype), storage.shape, dense_strides(storage.shape))

    def check_writable(self, storage: GpuArray | NDArray[Any]) -> None:
        if isinstance(storage, np.ndarray):
            host_arrays.check_writable(storage)

    def distance(self, first: GpuArray, second: GpuArray) -> int | None:
        """The copies of two NumPy arrays lie apart, but they are written back, so the arrays' own overlap counts."""
        if first.adopted is None or second.adopted is None:
            return 0 if first is second else None
        return host_arrays.distance(first.adopted, second.adopted)

    # Code

    def load(self, plan: Plan, arguments: Sequence[Any], stopwatch: Stopwatch | None = None) -> Executable:
        with self.driver.lock:
            return GpuExecutable(self, plan, arguments, stopwatch).run

    def run_shader(
        self, name: str, source: str, groups: Any, constants: Any, arrays: list[tuple[Any, bool]], result: Any
    ) -> None:
        hand_written.run_shader(self, name, source, groups, constants, arrays, result)

    def code_of(self, plan: Plan) -> list[tuple[KernelCode, ...]]:
        """A launch may take several shaders."""
        dispatcher = DispatchPlanner(array_sizes(plan), self.limits, self.profile)
        return [
            tuple(dict.fromkeys(shader_job(dispatch, self.profile, "") for dispatch in dispatcher.dispatches(launch)))
            for launch in plan.launches
        ]

    def shaders(self, launch: Launch, sizes: dict[Buffer, int]) -> list[tuple[Dispatch, LoadedShader]]:
        """Return the dispatches of a launch, each with its shader. Scratch arrays are added to `sizes`.

        In strict mode the registries may lack the best shaders. A lesser profile is then tried, after that the fewest
        cuts of a serial loop, and last the general variants.
        """
        attempts = (False, False), (False, True), (True, False)
        for (general, fewest_cuts), profile in itertools.product(attempts, self._profiles(launch.kernel)):
            dispatches = DispatchPlanner(sizes, self.limits, profile, general, fewest_cuts).dispatches(launch)
            jobs = [shader_job(dispatch, profile, self.compiler.name) for dispatch in dispatches]
            if not self.store.strict or all(map(self.store.is_registered, set(jobs))):
                shaders = [shader for job in jobs if (shader := self.store.get(job, launch.kernel.key))]
                if self.runtime.adapter.kind == "software":
                    shaders = [shader.for_software for shader in shaders]
                return list(zip(dispatches, shaders, strict=True))
        note = f"\nA scan first needs a shader compiler: {self.compiler.how_to_get}."
        raise self.store.miss(launch.kernel, "SPIR-V", "" if self.compiler.is_available() else note)

    def _profiles(self, kernel: Kernel) -> list[Profile]:
        """Return the device's own profile, and then the lesser ones that registries are built for."""
        own = self.profile
        if kernel.native:
            return [own]
        baseline = Profile(float64=own.float64)  # Of all the features, only float64 has no substitute.
        return list(dict.fromkeys([own, dataclasses.replace(own, matrix=None), baseline]))

    def missing_feature(self, kernel: Kernel) -> str | None:
        if FLOAT16 in kernel.buffers and not self.profile.storage16:
            return "no 16-bit storage"
        return None if self.profile.float16 else super().missing_feature(kernel)

    def is_registered(self, kernel: Kernel) -> bool:
        jobs = (general_job(kernel, profile, self.compiler.name) for profile in self._profiles(kernel))
        return any(map(self.store.is_registered, jobs))

    # Batches and late errors

    def begin_batch(self) -> None:
        with self.driver.lock:
            self.open_batches += 1

    def flush_batch(self) -> None:
        with self.driver.lock:
            self.runtime.submit()

    def end_batch(self) -> None:
        with self.driver.lock:
            if not self.open_batches:
                raise ArgumentError("no-batch", "end_batch has no begin_batch before it.")
            self.open_batches -= 1
            if not self.open_batches:
                self.runtime.wait()

    def confirm(self, storage: GpuArray) -> None:
        if storage.outcome is not None:
            with self.driver.lock:
                self.outcomes.confirm([storage.outcome])

    # Statistics and the memory pool

    def launches(self) -> int:
        return self.launch_count

    def pool_stats(self) -> GpuPoolStats:
        with self.driver.lock:
            return self.memory.stats()

    def release_idle(self) -> None:
        with self.driver.lock:
            self.memory.release_idle()


def _allowed_by(settings: Settings, profile: Profile) -> Profile:
    """Return the profile without the 16-bit features that the environment turns off."""
    if not (settings.no_float16_arithmetic or settings.no_16_bit_storage):
        return profile
    storage16 = profile.storage16 and not settings.no_16_bit_storage
    return dataclasses.replace(profile, storage16=storage16, float16=False, matrix=None)


def _flat_index(array: GpuArray, index: tuple[int, ...]) -> int:
    """Return the number, in C order, of the first element of `array[index]`."""
    return sum(number * stride for number, stride in zip(index, dense_strides(array.shape), strict=False))


def _may_be_indices(dtype: np.dtype[Any]) -> bool:
    """Return whether an array of this dtype is likely to hold indices, or a mask of them.

    Bytes are more often images, whose copies would fill the host's memory for nothing.
    """
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 1)
