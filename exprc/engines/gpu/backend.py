"""The GPU's backend: one lock around a runtime and its memory, batches, and the errors that surface at a wait."""

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.compilers import Compiler
from exprc.codegen_spirv.dispatches import Dispatcher
from exprc.codegen_spirv.generate import generate
from exprc.engines import host
from exprc.engines.backend import Backend, Program
from exprc.engines.gpu.forking import Forked, when_forked
from exprc.engines.gpu.memory import GpuArray, GpuPoolStats, Memory
from exprc.engines.gpu.program import GpuProgram
from exprc.engines.gpu.runtime import Runtime
from exprc.engines.records import Device, Stats
from exprc.errors import ArgumentError
from exprc.ir.dtypes import DType, as_dtype
from exprc.ir.plan import Layout, Plan
from exprc.ir.types import Shape, dense_strides


class GpuBackend(Backend):
    device = Device.GPU

    def __init__(self, runtime: Runtime, compiler: Compiler, timed: bool) -> None:
        self.runtime = runtime
        self.compiler = compiler
        self.timed = timed
        self.profile = compiler.restrict(runtime.profile)
        self.limits = runtime.adapter.limits
        self.memory = Memory(runtime)
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.open_batches = 0
        self.launches = self.compiles = 0
        weakref.finalize(self, _close, runtime, os.getpid())
        when_forked(self, lambda backend: setattr(backend, "lock", Forked()))

    def allocate(self, shape: Shape, dtype: DType) -> GpuArray:
        with self.lock:
            self.memory.collect()
            size = Layout(dtype, shape, ()).size * dtype.size
            return self.memory.new_array(shape, dtype.numpy, self.memory.page_sizes(size))

    def adopt(self, array: NDArray[Any]) -> GpuArray:
        return self.memory.host_array(array, as_dtype(array.dtype).numpy)

    def upload(self, storage: GpuArray, array: NDArray[Any], index: tuple[int, ...] = ()) -> None:
        with self.lock:
            self.memory.write(storage, _element(storage, index), array)
            if not self.open_batches:
                self.runtime.submit()

    def download(self, storage: GpuArray, index: tuple[int, ...] = ()) -> NDArray[Any]:
        if not isinstance(storage, GpuArray):
            raise TypeError(f"not an array of this engine: {type(storage).__name__}")
        with self.lock:
            self.memory.pages_of(storage)
            values = self.memory.read(storage, _element(storage, index), storage.shape[len(index) :])
            self.wait()
            return values

    def layout(self, storage: GpuArray) -> Layout:
        return Layout(as_dtype(storage.dtype), storage.shape, dense_strides(storage.shape))

    def check_writable(self, storage: GpuArray | NDArray[Any]) -> None:
        if isinstance(storage, np.ndarray):
            host.check_writable(storage)

    def distance(self, first: GpuArray, second: GpuArray) -> int | None:
        """The copies of two NumPy arrays lie apart, but they are written back to where the arrays are."""
        if first.host is None or second.host is None:
            return 0 if first is second else None
        return host.distance(first.host, second.host)

    def load(self, plan: Plan, arguments: Sequence[Any]) -> Program:
        with self.lock:
            return GpuProgram(self, plan, arguments).run

    def sources(self, plan: Plan) -> list[str]:
        """A launch that takes several shaders has them one after another."""
        dispatcher = Dispatcher(plan, self.limits)
        shaders = [dict.fromkeys((x.launch.kernel, x.variant) for x in dispatcher.dispatches(y)) for y in plan.launches]
        return ["\n".join(generate(*shader, self.profile).text for shader in each) for each in shaders]

    def begin_batch(self) -> None:
        with self.lock:
            self.open_batches += 1

    def flush_batch(self) -> None:
        with self.lock:
            self.runtime.submit()

    def end_batch(self) -> None:
        with self.lock:
            if not self.open_batches:
                raise ArgumentError("no-batch", "end_batch has no begin_batch before it.")
            self.open_batches -= 1
            if not self.open_batches:
                self.wait()

    def wait(self) -> None:
        self.runtime.wait()
        if fault := self.runtime.take_fault():
            raise self.error(fault)

    def stats(self) -> Stats:
        return Stats(self.launches, self.compiles)

    def pool_stats(self) -> GpuPoolStats:
        with self.lock:
            return self.memory.stats()

    def release_idle(self) -> None:
        with self.lock:
            self.memory.release_idle()


def _element(array: GpuArray, index: tuple[int, ...]) -> int:
    return sum(number * stride for number, stride in zip(index, dense_strides(array.shape), strict=False))


def _close(runtime: Runtime, owner: int) -> None:
    if os.getpid() == owner:
        runtime.close()
