"""An engine that runs the real kernels under a launcher which makes their mistakes show.

The native launcher keeps temporaries, shared memory and scratch in one arena, where an overrun lands in a
neighbour. Here each ends at a guard page, scratch is spoilt before every task, and tasks run last to first.
"""

import ctypes
import struct

import numpy as np

from exprc import CpuEngine
from exprc.codegen_cpu.generate import schedule
from exprc.codegen_cpu.splitting import with_splits
from exprc.codegen_cpu.targets import TARGETS
from exprc.ir.kernel.loop_nests import specialised
from exprc.store.cpu_jobs import CpuJob
from exprc.support.sizes import round_up
from tests.random_expressions.memory import SENTINEL, guarded, guarded_bytes

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class GuardedEngine(CpuEngine):
    def __init__(self, target, threads=1):
        super().__init__(threads, target)
        self.schedules = []  # of the latest run
        self._cpu.load = self._load

    def _load(self, plan, arguments):
        native, (plan, _) = self._cpu.loader.load(plan, arguments), with_splits(plan, strict=False)

        def program(*given):
            if len(given) != len(arguments) or not all(map(_interchangeable, given, arguments)):
                return mismatch
            return self._run(plan, [*given, *plan.constants])

        mismatch = native(*arguments, None)
        return program

    def _run(self, plan, arguments):
        results = [guarded(layout.shape, layout.dtype.numpy) for layout in plan.results]
        arena = _block(plan.arena_bytes)
        self.schedules = []
        for launch in map(specialised, plan.launches):
            places = {
                "argument": lambda number: arguments[number].ctypes.data,
                "result": lambda number: results[number].array.ctypes.data,
                "temporary": lambda number: arena.ctypes.data + plan.temporaries[number],
                "nowhere": lambda number: self._nowhere.ctypes.data,
            }
            pointers = [places[space](number) for space, number in launch.buffers]
            if fault := self._launch(launch, pointers, [_bits(arguments[number]) for number in launch.scalars]):
                return fault
        for result in results:
            result.assert_gaps_untouched()
        arrays = tuple(result.array for result in results)
        return arrays[0] if len(arrays) == 1 else arrays or None

    _nowhere = np.zeros(1, np.int64)

    def _launch(self, launch, pointers, scalars):
        target = TARGETS[self.target]
        scheduled = schedule(launch, target, self.threads)
        if not all(scheduled.phases):
            return 0
        self.schedules.append(scheduled)
        launch = scheduled.launch or launch
        kernel = self._cpu.store.get(CpuJob(launch.kernel, scheduled.variant, target.name), launch.kernel.key)
        shared, scratch = _block(scheduled.shared_bytes), _block(scheduled.scratch_bytes)
        frame = np.array([0, shared.ctypes.data, *pointers, *scalars], np.int64)
        named = scheduled.arguments.named | {("word", "shared"): 1, ("start", "shared"): 0}
        for name, numbers in {
            "word": range(2, 2 + len(pointers)),
            "start": [0] * len(pointers),
            "scalar": range(2 + len(pointers), len(frame)),
            "offset": launch.offsets,
            "size": launch.sizes,
        }.items():
            named |= {(name, number): value for number, value in enumerate(numbers)}
        for phase, tasks in enumerate(scheduled.phases):
            chunks = named.get(("chunks",), 1) if tasks == scheduled.phases[0] else 1
            named |= {("phase",): phase, ("chunks_now",): chunks, ("tables",): len(kernel.argument_names)}
            words = np.array([*(named[name] for name in kernel.argument_names), *scheduled.arguments.tables], np.int64)
            for task in reversed(range(tasks)):
                scratch[:] = SENTINEL
                _Entry(kernel.address)(words.ctypes.data, frame.ctypes.data, task, scratch.ctypes.data)
        return int(frame[0])


def _block(size):
    memory, start = guarded_bytes(round_up(size, 64))
    return memory[start:]


def _bits(number):
    return struct.unpack("q", struct.pack("d", number) if type(number) is float else struct.pack("Q", number % 2**64))[
        0
    ]


def _interchangeable(given, planned):
    """Stricter than the native launcher, which costs only planning again."""
    return given is planned or (type(given) is not np.ndarray and type(given) is type(planned))
