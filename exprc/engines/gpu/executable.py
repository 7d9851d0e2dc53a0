"""A loaded plan. It is recorded once for each set of blocks that it meets, and replayed after that."""

from __future__ import annotations

import itertools
import marshal
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from exprc.codegen_spirv.dispatches import Dispatch, array_sizes
from exprc.engines.gpu.host_check import HostCheck
from exprc.engines.gpu.memory.arrays import GpuArray
from exprc.engines.gpu.memory.pool import Block
from exprc.engines.gpu.memory.slots import assign_slots
from exprc.engines.gpu.parameters import Parameters
from exprc.engines.gpu.runtime import FAULT_SLOT, PARAMETER_SLOT, BoundDispatch, FaultReport
from exprc.errors import LimitError
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Layout, Plan
from exprc.store.shader_jobs import LoadedShader
from exprc.support.caches import BoundedCache
from exprc.support.diagnostics import say

if TYPE_CHECKING:
    from exprc.engines.gpu.backend import GpuBackend

# A program keeps recordings of this many dispatches in all, and at least this many recordings.
RECORDED_DISPATCHES = 256
RECORDINGS = 8


class GpuExecutable:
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
        checking = max((n + 1 for n, x in enumerate(plan.launches) if not plan.checks.isdisjoint(x.buffers)), default=0)
        self._launch_count = sum(bool(dispatches) for _, dispatches in launches)
        lasting = [Buffer("argument", number) for number in self._arrays]
        lasting += [Buffer("result", number) for number in range(len(plan.results))]
        slots, self._transient_sizes = assign_slots(
            lasting, [x for _, each in launches for x, _ in each], lambda x: memory.page_sizes(sizes[x])
        )
        self._parameters = Parameters(plan)
        steps = [[self._step(key, *each, slots) for each in dispatches] for key, dispatches in launches]
        self._checks, self._work = (
            _Part(backend, [*itertools.chain(*x)]) for x in (steps[:checking], steps[checking:])
        )
        self._can_fail = plan.bounds != ()
        self._host_check, self._constants = HostCheck(plan.bounds) if plan.bounds else None, plan.constants
        self._read = [number for number in self._arrays if number not in plan.replaced]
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
        memory = backend.memory
        with backend.guard.lock:
            doubts = [outcome for number in self._read if (outcome := arguments[number].outcome) is not None]
            if doubts and self._written:
                backend.outcomes.confirm(doubts)
            memory.collect()
            blocks = [self._table.pages[0], backend.runtime.fault]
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
            may_fail = self._can_fail and not self._passes_on_host(arguments)
            report, temporaries = None, list[Block]()
            try:
                if self._transient_sizes:
                    memory.acquire(memory.transient, self._transient_sizes, temporaries)
                if not self._written:
                    report = self._work.run((*blocks, *temporaries), reports=may_fail)
                elif fault := self._run_in_place((*blocks, *temporaries), arguments, may_fail):
                    return fault
            finally:
                memory.transient.release(reversed(temporaries), backend.runtime.epoch)
            if report or doubts:
                outcome = backend.outcomes.of_run(doubts, report)
                for array in results:
                    array.outcome = outcome
            backend.launch_count += self._launch_count
            if not backend.open_batches:
                backend.runtime.submit()
        return results[0] if len(results) == 1 else tuple(results) or None

    def _passes_on_host(self, arguments: Sequence[Any]) -> bool:
        if self._host_check is None:
            return False
        return self._host_check.passes([*(x.known if type(x) is GpuArray else x for x in arguments), *self._constants])

    def _run_in_place(self, blocks: tuple[Block, ...], arguments: Sequence[Any], may_fail: bool) -> int:
        """Gives the fault, if there is one. A write leaves no result that could carry it, so the caller must hear."""
        if report := self._checks.run(blocks, reports=may_fail):
            self._backend.runtime.wait()
            if report.fault:
                return report.fault
        for number in self._written:
            arguments[number].known = None
        self._work.run(blocks)
        for number in self._written:
            arguments[number].outcome = None
        return 0


class _Part:
    """Steps that are submitted together."""

    def __init__(self, backend: GpuBackend, steps: Sequence[BoundDispatch]) -> None:
        self._runtime, self._timed, self._steps = backend.runtime, backend.timed, steps
        self._record = backend.runtime.prepare(steps) if steps else None
        self._recordings: BoundedCache[tuple[Block, ...], Any] = BoundedCache(
            max(RECORDINGS, RECORDED_DISPATCHES // max(len(steps), 1))
        )

    def run(self, blocks: tuple[Block, ...], reports: bool = False) -> FaultReport | None:
        runtime = self._runtime
        if self._record is None:
            return None
        if reports:
            runtime.clear_fault()
        if self._timed:
            for step in self._steps:
                say("time", f"key={step.label} {runtime.time(step, blocks) * 1e6:.1f} µs")
        else:
            runtime.run(self._recordings.get(blocks) or self._recordings.keep(blocks, self._record(blocks)))
        return runtime.report_fault() if reports else None


def _signatures(arguments: Sequence[Any]) -> list[Any]:
    return [x.signature if type(x) is GpuArray else type(x) for x in arguments]


def _words(arguments: Mapping[str, int], names: Iterable[str]) -> NDArray[np.uint32]:
    return np.array([arguments[name] & 0xFFFFFFFF for name in names], np.uint32)


def _without_aliases(plan: Plan, arguments: Sequence[Any]) -> list[Launch]:
    """A tensor that is written and passed twice gets one binding, because SPIR-V assumes that bindings lie apart."""
    same = {Buffer("argument", b): Buffer("argument", a) for a, b in plan.call.overlaps if arguments[a] is arguments[b]}
    return [launch._replace(buffers=tuple([same.get(x, x) for x in launch.buffers])) for launch in plan.launches]
