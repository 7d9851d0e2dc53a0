"""A loaded plan. It is recorded once for each set of blocks that it meets, and replayed after that."""

from __future__ import annotations

import marshal
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exprc.aot.shader_jobs import LoadedShader
from exprc.caches import BoundedCache
from exprc.codegen_spirv.dispatches import Dispatch, array_sizes
from exprc.diagnostics import say
from exprc.engines.gpu.memory import GpuArray
from exprc.engines.gpu.parameters import Parameters
from exprc.engines.gpu.pool import Block
from exprc.engines.gpu.runtime import FAULT_SLOT, PARAMETER_SLOT, BoundDispatch
from exprc.engines.gpu.slots import assign_slots
from exprc.errors import LimitError
from exprc.ir.plan import Buffer, Launch, Layout, Plan

if TYPE_CHECKING:
    from exprc.engines.gpu.backend import GpuBackend

# A program keeps recordings of this many dispatches in all, and at least this many recordings.
RECORDED_DISPATCHES = 256
RECORDINGS = 8


class GpuProgram:
    def __init__(self, backend: GpuBackend, plan: Plan, arguments: Sequence[Any]) -> None:
        self._backend, memory = backend, backend.memory
        self._signatures = _signatures(arguments)
        self._arrays = [number for number, x in enumerate(plan.call.arguments) if isinstance(x, Layout)]
        self._scalars = [number for number, x in enumerate(plan.call.arguments) if not isinstance(x, Layout)]
        self._written = [number for number in plan.call.destinations if number is not None]
        self._sharing = self._sharing_among(arguments)
        self._results = [(x.shape, x.dtype.numpy, memory.page_sizes(x.nbytes)) for x in plan.results]

        sizes = array_sizes(plan)
        launches = [(x.kernel.key, backend.shaders(x, sizes)) for x in _without_aliases(plan, arguments)]
        self._launch_count = sum(bool(dispatches) for _, dispatches in launches)
        lasting = [Buffer("argument", number) for number in self._arrays]
        lasting += [Buffer("result", number) for number in range(len(plan.results))]
        slots, self._transient_sizes = assign_slots(
            lasting, [x for _, each in launches for x, _ in each], lambda x: memory.page_sizes(sizes[x])
        )
        self._parameters = Parameters(plan)
        self._steps = [self._step(key, *each, slots) for key, dispatches in launches for each in dispatches]
        self._may_fault = any(FAULT_SLOT in step.written for step in self._steps)
        self._writes_host = any(arguments[number].host is not None for number in self._written)
        self._record = backend.runtime.prepare(self._steps)
        self._recordings: BoundedCache[tuple[Block, ...], Any] = BoundedCache(
            max(RECORDINGS, RECORDED_DISPATCHES // max(len(self._steps), 1))
        )
        if (words := self._parameters.words) * 4 > memory.page_bytes:
            raise LimitError("device-limit", f"a plan's {words:,} words of parameters do not fit one binding.")
        self._table = memory.new_table(words)
        self._table_holds: bytes | None = None

    def _step(
        self, label: str, dispatch: Dispatch, shader: LoadedShader, slots: Mapping[Buffer, list[int]]
    ) -> BoundDispatch:
        kernel = dispatch.launch.kernel
        table = self._parameters.add(dispatch.launch, _words(dispatch.arguments, shader.spilled).tobytes())
        bound, written = [PARAMETER_SLOT, FAULT_SLOT], [FAULT_SLOT] * any(x.op == "require" for x in kernel.body)
        for window, binding in zip(dispatch.windows, dispatch.variant.bindings, strict=True):
            pages = [slots[window.buffer][page] for page in window.pages]
            bound += pages + pages[-1:] * (binding.pages - len(pages))
            written += pages * any(access.writes for access in window.accesses)
        pushed = _words(dispatch.arguments | {"table": table}, shader.pushed)
        return BoundDispatch(shader, label, pushed, (*dispatch.groups, 1), tuple(bound), tuple(written))

    def _sharing_among(self, arguments: Sequence[Any]) -> list[Any]:
        """How the arrays to write share memory with the others. Tensors do so only by being the same one."""
        firsts: dict[int, int] = {}
        same = [firsts.setdefault(id(arguments[number]), number) for number in self._arrays]
        copies = [arguments[number] for number in self._written if arguments[number].host is not None]
        return [same, *[self._backend.distance(x, arguments[number]) for x in copies for number in self._arrays]]

    def run(self, *arguments: Any) -> Any:
        if _signatures(arguments) != self._signatures or (
            self._written and self._sharing_among(arguments) != self._sharing
        ):
            return 0
        backend = self._backend
        memory, runtime = backend.memory, backend.runtime
        with backend.guard.lock:
            if self._writes_host and backend.suspects:
                backend.wait()  # an earlier plan's fault must not come between this one and its copying back
            if self._may_fault:
                backend.suspects.add(threading.current_thread())
            memory.collect()
            blocks = [self._table.pages[0], runtime.fault]
            for number in self._arrays:
                blocks += arguments[number].pages or memory.pages_of(arguments[number])
            results = []
            for result in self._results:
                results.append(array := memory.new_array(*result))
                blocks += array.pages
            # Unlike ==, these bytes tell -0.0 from 0.0.
            if (scalars := marshal.dumps([arguments[number] for number in self._scalars], 2)) != self._table_holds:
                self._table_holds = None
                memory.write(self._table, 0, self._parameters.pack(arguments))
                self._table_holds = scalars
            if self._transient_sizes:
                self._run_with_temporaries(blocks)
            else:
                self._run_on(tuple(blocks))
            backend.launch_count += self._launch_count
            if not backend.open_batches:
                runtime.submit()
        return results[0] if len(results) == 1 else tuple(results) or None

    def _run_with_temporaries(self, blocks: list[Block]) -> None:
        memory, temporaries = self._backend.memory, list[Block]()
        try:
            memory.acquire(memory.transient, self._transient_sizes, temporaries)
            self._run_on((*blocks, *temporaries))
        finally:
            memory.transient.release(reversed(temporaries), self._backend.runtime.epoch)

    def _run_on(self, blocks: tuple[Block, ...]) -> None:
        runtime = self._backend.runtime
        if self._backend.timed:
            for step in self._steps:
                say("time", f"key={step.label} {runtime.time(step, blocks) * 1e6:.1f} µs")
        elif self._steps:
            runtime.run(self._recordings.get(blocks) or self._recordings.keep(blocks, self._record(blocks)))


def _signatures(arguments: Sequence[Any]) -> list[Any]:
    return [x.signature if type(x) is GpuArray else type(x) for x in arguments]


def _words(arguments: Mapping[str, int], names: Iterable[str]) -> NDArray[np.uint32]:
    return np.array([arguments[name] & 0xFFFFFFFF for name in names], np.uint32)


def _without_aliases(plan: Plan, arguments: Sequence[Any]) -> list[Launch]:
    """A tensor that is written and passed twice gets one binding, because SPIR-V assumes that bindings lie apart."""
    same = {Buffer("argument", b): Buffer("argument", a) for a, b in plan.call.overlaps if arguments[a] is arguments[b]}
    return [launch._replace(buffers=tuple([same.get(x, x) for x in launch.buffers])) for launch in plan.launches]
