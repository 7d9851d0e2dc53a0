"""This module loads a plan on the GPU, and runs it.

Loading fetches the shaders, and numbers the blocks of memory that they bind in *slots*. A call puts a block in each
slot. The dispatches are recorded once for each set of blocks that they meet, and that recording is replayed after that.
"""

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
from exprc.engines.profiling.stopwatch import Stopwatch
from exprc.errors import LimitError
from exprc.ir.kernel.launch import Buffer, Launch
from exprc.ir.program import Layout, Plan
from exprc.store.shader_jobs import LoadedShader
from exprc.support.caches import BoundedCache
from exprc.support.diagnostics import say

if TYPE_CHECKING:
    from exprc.engines.gpu.backend import GpuBackend

# A list of dispatches keeps recordings that hold this many dispatches in all, but never fewer than MIN_RECORDINGS.
RECORDED_DISPATCHES = 256
MIN_RECORDINGS = 8


class GpuExecutable:
    """This is a loaded plan, whose method `run` is the `Executable`. Whoever makes one holds the driver's lock."""

    def __init__(self, backend: GpuBackend, plan: Plan, arguments: Sequence[Any], stopwatch: Stopwatch | None) -> None:
        """With a stopwatch, each dispatch runs alone and is timed."""
        self._backend = backend
        memory = backend.memory

        # These four lists hold numbers of arguments.
        self._arrays = [number for number, x in enumerate(plan.call.arguments) if isinstance(x, Layout)]
        self._scalars = [number for number, x in enumerate(plan.call.arguments) if not isinstance(x, Layout)]
        self._written = [number for number in plan.call.destinations if number is not None]
        self._read = [number for number in self._arrays if number not in plan.replaced]
        # A call's arguments must agree with these two.
        self._signatures = _signatures(arguments)
        self._sharing = self._sharing_among(arguments)
        self._results = [(x.shape, x.dtype.numpy, memory.page_sizes(x.nbytes)) for x in plan.results]

        self._parameters = Parameters(plan)
        launches, self._transient_sizes = self._bound_launches(plan, arguments)
        self._launch_count = sum(bool(dispatches) for dispatches in launches)
        checks_end = _launches_to_check(plan)
        by_launch = [*zip(plan.launches, launches, strict=True)]
        self._checks = _DispatchList(backend, by_launch[:checks_end], stopwatch)
        self._work = _DispatchList(backend, by_launch[checks_end:], stopwatch)

        self._can_fail = plan.bounds != ()
        self._host_check = HostCheck(plan.bounds) if plan.bounds else None
        self._constants = plan.constants

        words = self._parameters.words
        if words * 4 > memory.page_bytes:
            raise LimitError("device-limit", f"a plan's {words:,} words of parameters do not fit one binding.")
        self._table = memory.new_table(words)
        self._scalars_in_table: bytes | None = None  # A call with the same scalars as the last uploads nothing.

    def _bound_launches(self, plan: Plan, arguments: Sequence[Any]) -> tuple[list[list[BoundDispatch]], list[int]]:
        """Return the dispatches of each launch, and the size of each slot that the temporaries take."""
        backend = self._backend
        sizes = array_sizes(plan)
        launches = _without_aliases(plan, arguments)
        with_shaders = [backend.shaders(launch, sizes) for launch in launches]
        # `run` lists its blocks in this order.
        lasting = [Buffer("argument", number) for number in self._arrays]
        lasting += [Buffer("result", number) for number in range(len(plan.results))]
        dispatches = [dispatch for dispatch, _ in itertools.chain(*with_shaders)]
        slots, transient_sizes = assign_slots(lasting, dispatches, lambda x: backend.memory.page_sizes(sizes[x]))
        bound = []
        for launch, pairs in zip(launches, with_shaders, strict=True):
            bound.append([self._bind(launch.kernel.key, dispatch, shader, slots) for dispatch, shader in pairs])
        return bound, transient_sizes

    def _bind(
        self, label: str, dispatch: Dispatch, shader: LoadedShader, slots: Mapping[Buffer, list[int]]
    ) -> BoundDispatch:
        """Give each of a dispatch's bindings a slot, and each of its arguments a push constant or a parameter word."""
        table = self._parameters.add(dispatch.launch, _words(dispatch.arguments, shader.spilled).tobytes())
        pushed = _words(dispatch.arguments | {"table": table}, shader.pushed)
        can_fault = any(instruction.op == "require" for instruction in dispatch.launch.kernel.body)
        bound = [PARAMETER_SLOT, FAULT_SLOT]
        written = [FAULT_SLOT] if can_fault else []
        for window, binding in zip(dispatch.windows, dispatch.variant.bindings, strict=True):
            pages = [slots[window.buffer][page] for page in window.pages]
            # A shader may declare more pages than the window has. Those need some buffer too, so the last repeats.
            bound += pages + pages[-1:] * (binding.pages - len(pages))
            if any(access.writes for access in window.accesses):
                written += pages
        return BoundDispatch(shader, label, pushed, (*dispatch.groups, 1), tuple(bound), tuple(written))

    def _sharing_among(self, arguments: Sequence[Any]) -> list[Any]:
        """Describe how the arrays to write share memory with the others, in a form that can be compared.

        Tensors share memory only by being the same one. NumPy arrays may overlap in any way on the host.
        """
        firsts: dict[int, int] = {}
        same = [firsts.setdefault(id(arguments[number]), number) for number in self._arrays]
        copies = [arguments[number] for number in self._written if arguments[number].adopted is not None]
        return [same, *[self._backend.distance(x, arguments[number]) for x in copies for number in self._arrays]]

    def run(self, *arguments: Any) -> Any:
        """Queue the plan's work, and return without waiting for it unless a write depends on a check.

        Every warm call runs this, so its steps stay inline: each helper would add a Python call.
        """
        if _signatures(arguments) != self._signatures:
            return 0
        if self._written and self._sharing_among(arguments) != self._sharing:
            return 0
        backend = self._backend
        memory = backend.memory
        with backend.driver.lock:
            # The runs that made the arguments may yet turn out to have failed. Good data is never overwritten from one.
            earlier = [outcome for number in self._read if (outcome := arguments[number].outcome) is not None]
            if earlier and self._written:
                backend.outcomes.confirm(earlier)

            # Find a block for each slot, but for those of the temporaries.
            memory.collect()
            blocks = [self._table.pages[0], backend.runtime.fault]
            for number in self._arrays:
                blocks += arguments[number].pages or memory.pages_of(arguments[number])
            results = []
            for result in self._results:
                array = memory.new_array(*result)
                results.append(array)
                blocks += array.pages

            # Unlike ==, these bytes tell -0.0 from 0.0.
            scalars = marshal.dumps([arguments[number] for number in self._scalars], 2)
            if scalars != self._scalars_in_table:
                self._scalars_in_table = None  # Ctrl-C may cut the write short.
                memory.write(self._table, 0, self._parameters.pack(arguments))
                self._scalars_in_table = scalars

            may_fail = self._can_fail and not self._passes_on_host(arguments)
            report = None
            temporaries: list[Block] = []
            try:
                if self._transient_sizes:
                    memory.acquire(memory.transient, self._transient_sizes, temporaries)
                if not self._written:
                    report = self._work.run((*blocks, *temporaries), reports_fault=may_fail)
                elif fault := self._run_in_place((*blocks, *temporaries), arguments, may_fail):
                    return fault
            finally:
                # In reverse, so that the next call gets the same blocks in the same slots, and replays the recording.
                memory.transient.release(reversed(temporaries), backend.runtime.epoch)

            if report or earlier:
                outcome = backend.outcomes.of_run(earlier, report)
                for array in results:
                    array.outcome = outcome
            backend.launch_count += self._launch_count
            if not backend.open_batches:
                backend.runtime.submit()
        return results[0] if len(results) == 1 else tuple(results) or None

    def _passes_on_host(self, arguments: Sequence[Any]) -> bool:
        """Return whether the host can tell by itself that this call will not fail."""
        if self._host_check is None:
            return False
        on_host = [x.host_copy if type(x) is GpuArray else x for x in arguments]
        return self._host_check.passes([*on_host, *self._constants])

    def _run_in_place(self, blocks: tuple[Block, ...], arguments: Sequence[Any], may_fail: bool) -> int:
        """Run a plan that writes to its arguments, and return its fault or 0.

        A write leaves no result that could carry a fault, so this waits for the checks if they may fail.
        """
        if report := self._checks.run(blocks, reports_fault=may_fail):
            self._backend.runtime.wait()
            if report.fault:
                return report.fault
        for number in self._written:
            arguments[number].host_copy = None
        self._work.run(blocks)
        for number in self._written:
            arguments[number].outcome = None
        return 0


class _DispatchList:
    """These dispatches are queued together, as one recording for each set of blocks."""

    def __init__(
        self, backend: GpuBackend, by_launch: Sequence[tuple[Launch, list[BoundDispatch]]], stopwatch: Stopwatch | None
    ) -> None:
        dispatches = [dispatch for _, each in by_launch for dispatch in each]
        self._runtime = backend.runtime
        self._stopwatch = stopwatch
        self._timed_launches = by_launch if backend.timed or stopwatch else ()
        self._record = backend.runtime.prepare(dispatches) if dispatches else None
        self._recordings: BoundedCache[tuple[Block, ...], Any] = BoundedCache(
            max(MIN_RECORDINGS, RECORDED_DISPATCHES // max(len(dispatches), 1))
        )

    def run(self, blocks: tuple[Block, ...], reports_fault: bool = False) -> FaultReport | None:
        """Queue the dispatches with these blocks in their slots. Return a report only if one is asked for."""
        runtime = self._runtime
        if self._record is None:
            return None
        if reports_fault:
            runtime.clear_fault()
        if self._timed_launches:
            self._run_timed(blocks)
        else:
            runtime.run(self._recordings.get(blocks) or self._recordings.keep(blocks, self._record(blocks)))
        return runtime.report_fault() if reports_fault else None

    def _run_timed(self, blocks: tuple[Block, ...]) -> None:
        for launch, dispatches in self._timed_launches:
            times = [self._runtime.time(dispatch, blocks) for dispatch in dispatches]
            if self._stopwatch:
                self._stopwatch.add(launch, sum(times))
            else:
                for seconds in times:
                    say("time", f"key={launch.kernel.key} {seconds * 1e6:.1f} µs")


def _signatures(arguments: Sequence[Any]) -> list[Any]:
    return [x.signature if type(x) is GpuArray else type(x) for x in arguments]


def _words(arguments: Mapping[str, int], names: Iterable[str]) -> NDArray[np.uint32]:
    """Return the low 32 bits of each of the named arguments."""
    return np.array([arguments[name] & 0xFFFFFFFF for name in names], np.uint32)


def _launches_to_check(plan: Plan) -> int:
    """Return how many of the first launches must run before every fault has shown. A plan that never writes has 0."""
    checking = [number for number, launch in enumerate(plan.launches) if not plan.checks.isdisjoint(launch.buffers)]
    return checking[-1] + 1 if checking else 0


def _without_aliases(plan: Plan, arguments: Sequence[Any]) -> list[Launch]:
    """Give one binding to a tensor that is written and passed twice, because SPIR-V assumes that bindings lie apart."""
    aliases = {
        Buffer("argument", other): Buffer("argument", written)
        for written, other in plan.call.overlaps
        if arguments[written] is arguments[other]
    }
    return [launch._replace(buffers=tuple([aliases.get(x, x) for x in launch.buffers])) for launch in plan.launches]
