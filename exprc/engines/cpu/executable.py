"""This module loads a plan or a program on the CPU, which turns it into an executable.

It schedules each launch, fetches the compiled kernels from the store, and describes the whole plan in an array of
words. The executable is the native launcher bound to that array, so a call to it runs no Python code.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.codegen_cpu.runtime import structs
from exprc.codegen_cpu.runtime.control_flow import Opcode
from exprc.codegen_cpu.runtime.native import Runtime
from exprc.codegen_cpu.runtime.structs import FIRST_ARGUMENT_WORD
from exprc.codegen_cpu.schedule import TASK_WORK, Schedule
from exprc.codegen_cpu.splitting import with_splits
from exprc.codegen_cpu.targets import Target, host_targets
from exprc.engines.backend import Executable
from exprc.engines.cpu.plan_tables import (
    ArenaLayout,
    FrameWords,
    PlanTables,
    argument_record,
    constant_record,
    overlap_fields,
    result_record,
)
from exprc.engines.host_arrays import start_of
from exprc.engines.profiling.stopwatch import Stopwatch
from exprc.ir.kernel.launch import Launch
from exprc.ir.program import Call, Host, Layout, Plan, Program
from exprc.store.cpu_jobs import LoadedKernel, RuntimeJob, cpu_job, cpu_jobs
from exprc.store.kernel_store import KernelStore
from exprc.support.caches import cached_property
from exprc.support.diagnostics import say
from exprc.support.sizes import round_up, size_class
from exprc.support.symbolic import Scope

# These amounts of work are counted in additions of one element.
WORK_PER_THREAD = TASK_WORK  # With this much work for it, one more thread earns back its cost.
GIL_RELEASE_WORK = 1 << 16  # From this much work on, releasing the GIL earns back its cost.
INTERRUPTIBLE_WORK = 1 << 28  # This takes some milliseconds. From here on a plan checks for Ctrl-C between its steps.


class _Steps:
    """This collects the steps of a plan or a program, and what they need."""

    def __init__(self, stopwatch: Stopwatch | None, has_instructions: bool = False, shared_end: int = 0) -> None:
        self.stopwatch = stopwatch
        self.has_instructions = has_instructions or stopwatch is not None
        self.tables = PlanTables()
        self.records: list[list[int]] = []
        self.kernels: list[LoadedKernel] = []
        self.work = self.scratch_bytes = 0
        self.shared_end = shared_end  # Up to this byte, the arena holds all but the threads' scratch.

    def add_lap(self, ended: Launch | Host | None, piece: int = 0) -> None:
        """If the steps are being timed, add one that counts the time since the last such for what has just ended."""
        if self.stopwatch:
            tally = start_of(self.stopwatch.tally(ended, piece))
            self.records.append(structs.INSTRUCTION.pack(opcode=Opcode.LAP, word=0, operand=tally, target=0, unused=0))


class Loader:
    """A Loader loads the plans of one engine, and holds the counters of that engine's launches and memory."""

    def __init__(self, store: KernelStore, target: Target, threads: int, timed: bool) -> None:
        self._store = store
        self.target = target
        self.threads = threads
        self.timed = timed
        self.counters = np.zeros(structs.COUNTERS.words, np.int64)

    @cached_property
    def runtime(self) -> Runtime:
        """This is the process's native runtime, which the store builds or loads on first use."""
        job = RuntimeJob(self.target.architecture)
        if (runtime := self._store.get(job, None)) is None:
            raise self._store.miss(None, job.target_name)
        return runtime

    def _find_kernel(self, asked: Launch) -> tuple[LoadedKernel, Launch, Schedule] | None:
        """Return the code for a launch, with the specialised launch and its schedule, or None if it has no tasks.

        In strict mode the store may lack the fast variant. A plainer one is then tried, and then the general one, first
        for this target and then for older ones.
        """
        older_targets = host_targets()[: host_targets().index(self.target)] if self._store.strict else ()
        general = (cpu_job(asked, target, self.threads, general=True) for target in (self.target, *older_targets))
        for job, launch, scheduled in itertools.chain(cpu_jobs(asked, self.target, self.threads), general):
            if not all(scheduled.phases):
                return None
            if kernel := self._store.get(job, asked.kernel.key):
                return kernel, launch, scheduled
        raise self._store.miss(asked.kernel, cpu_job(asked, self.target, 1, general=True)[0].target_name)

    def load(self, plan: Plan, arguments: Sequence[Any], stopwatch: Stopwatch | None = None) -> Executable:
        """Return an executable for the plan, which accepts any arguments that are laid out and overlap as these do."""
        if self.timed and stopwatch is None:
            stopwatch = Stopwatch()
            return _printing_times(self.load(plan, arguments, stopwatch), plan, stopwatch)
        return self._launcher(self._steps_of(plan, stopwatch), plan.call, arguments, plan.constants, plan.results)

    def shortcut(self, plan: Plan, scope: Scope) -> Callable[[Sequence[int]], Executable | None]:
        """Load a plan whose numbers are sizes of this scope, for arguments that lie apart.

        Return a function from the symbols' values to the executable, or to None if they need another schedule.
        """
        steps = self._steps_of(plan)
        words = self._words(steps, plan.call, None, plan.constants, plan.results)
        words_at, pack = scope.function(tuple(words), is_guarded=True), struct.Struct(f"{len(words)}q").pack
        launcher, counters, kernels = self.runtime.launcher, self.counters, steps.kernels

        def executable_at(values: Sequence[int]) -> Executable | None:
            numbers = words_at(*values)
            return None if numbers is None else launcher(np.frombuffer(pack(*numbers)), counters, kernels)

        return executable_at

    def _steps_of(self, plan: Plan, stopwatch: Stopwatch | None = None) -> _Steps:
        words, steps = FrameWords.of_whole(plan), _Steps(stopwatch)
        self._add_plan(steps, 8 * (FIRST_ARGUMENT_WORD + len(words.arguments) + len(words.results)), plan, words)
        return steps

    def load_program(
        self, program: Program, arguments: Sequence[Any], stopwatch: Stopwatch | None = None
    ) -> Executable:
        """Do what `load` does for a program. Its plans run one after another, so their temporaries share memory."""
        from exprc.engines.cpu.program_steps import ProgramEncoder, ProgramFrame  # Few programs need these.

        frame = ProgramFrame(program)
        steps = _Steps(stopwatch, has_instructions=True, shared_end=frame.size)
        add_plan = functools.partial(self._add_plan, steps, frame.size)
        encoder = ProgramEncoder(frame, steps.records, add_plan, steps.add_lap)
        encoder.encode()
        results = [*map(program.layout, program.results)]
        return self._launcher(steps, program.call, arguments, frame.constants, results, encoder.host_calls)

    def _add_plan(self, steps: _Steps, frame_bytes: int, whole: Plan, words: FrameWords) -> int:
        """Add a step for each phase of each launch, and return the number of kernels.

        Steps run one after another, so they all use the same shared memory and scratch.
        """
        plan, pieces = with_splits(whole, self._store.strict)
        arena, kernels_before = ArenaLayout(plan, words, frame_bytes), len(steps.kernels)
        steps.shared_end = max(steps.shared_end, arena.shared_start)
        steps.add_lap(None)
        remaining = iter(plan.launches)
        for launch, each in zip(whole.launches, pieces, strict=True):
            for piece in range(len(each)):
                self._add_launch(steps, arena, next(remaining))
                steps.add_lap(launch, piece)
        return len(steps.kernels) - kernels_before

    def _add_launch(self, steps: _Steps, arena: ArenaLayout, asked: Launch) -> None:
        found = self._find_kernel(asked)
        if found is None:
            return
        kernel, launch, scheduled = found
        steps.kernels.append(kernel)
        named, each_scratch = arena.launch_arguments(launch, scheduled), round_up(scheduled.scratch_bytes, 64)
        named["tables",] = len(kernel.argument_names)  # The tables of loops follow the arguments that it reads.
        for phase, tasks in enumerate(scheduled.phases):
            named |= scheduled.phase_arguments(phase)
            values = [named[name] for name in kernel.argument_names]
            start = steps.tables.add([*values, *scheduled.arguments.tables])
            threads = max(min(self.threads, tasks, scheduled.work // WORK_PER_THREAD), 1)
            steps.scratch_bytes = max(steps.scratch_bytes, threads * each_scratch)
            steps.records.append(
                structs.STEP.pack(
                    code=kernel.address, arguments=start, tasks=tasks, threads=threads, scratch_bytes=each_scratch
                )
            )
        steps.work += scheduled.work
        steps.shared_end = max(steps.shared_end, arena.shared_start + scheduled.shared_bytes)

    def _launcher(
        self,
        steps: _Steps,
        call: Call,
        arguments: Sequence[Any],
        constants: Sequence[float],
        results: Sequence[Layout],
        *kept_alive: object,
    ) -> Executable:
        """Bind the native launcher to the words that describe the steps."""
        words = np.array(self._words(steps, call, arguments, constants, results), np.int64)
        return self.runtime.launcher(words, self.counters, steps.kernels, steps.stopwatch, *kept_alive)

    def _words(
        self,
        steps: _Steps,
        call: Call,
        arguments: Sequence[Any] | None,
        constants: Sequence[float],
        results: Sequence[Layout],
    ) -> list[int]:
        """Return a header, followed by the steps and their tables."""
        tables, scratch_start = steps.tables, round_up(steps.shared_end, 64)
        arena_class, arena_capacity = size_class(scratch_start + steps.scratch_bytes)
        written = {number for number in call.destinations if number is not None}
        expected = [argument_record(tables, x, number in written) for number, x in enumerate(call.arguments)]
        header = structs.PLAN.pack(
            **tables.table("argument", expected),
            **overlap_fields(tables, call, arguments, written),
            **tables.table("constant", [constant_record(constant) for constant in constants]),
            **tables.table("result", [result_record(tables, layout) for layout in results]),
            **tables.table("step", steps.records),
            arena_class=arena_class,
            arena_capacity=arena_capacity,
            arena_bytes=scratch_start + steps.scratch_bytes,
            scratch_start=scratch_start,
            counters=id(self.counters),
            kernel_count=len(steps.kernels),
            releases_gil=steps.work >= GIL_RELEASE_WORK,
            interruptible=steps.work >= INTERRUPTIBLE_WORK and not written,  # An update is never left half done.
            has_instructions=steps.has_instructions,
        )
        return header + tables.words


def _printing_times(executable: Executable, plan: Plan, stopwatch: Stopwatch) -> Executable:
    """Wrap an executable that has the stopwatch, so that it prints each kernel's time after a call that succeeds."""

    def run(*arguments: Any) -> Any:
        stopwatch.reset()
        result = executable(*arguments)
        for launch in () if type(result) is int else plan.launches:
            for seconds in stopwatch.seconds_by_piece(launch):
                say("time", f"key={launch.kernel.key} {seconds * 1e6:.1f} µs")
        return result

    return run
