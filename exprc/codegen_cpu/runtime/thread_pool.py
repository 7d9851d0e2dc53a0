"""This module writes the thread pool, which all CPU engines of the process share.

A job is the running of one step. Its tasks are dealt out in contiguous shares, so that a thread meets the same data on
every call, and a thread that runs out takes from the others. The caller works too, and never waits for a thread that
has not joined: a worker that is asleep, slow to start or missing costs only its help.
"""

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import I32, I64, POINTER, Value, smaller
from exprc.codegen_cpu.runtime.structs import STEP, Fields, Record

MAX_THREADS = 256
# An idle worker spins this often, for about half a millisecond, before it sleeps. That bridges the Python code between
# two plans, and waking a sleeper takes 10 to 30 µs.
SPINS_BEFORE_SLEEP = 1 << 14
# A spinning thread yields this often. Otherwise a worker that shares the caller's core costs over 100 µs a launch.
SPINS_BETWEEN_YIELDS = 64

# Padding keeps what different threads write in different cache lines.
_JOB = Record("gate code arguments frame scratch scratch_bytes threads", words=16)
_STATE = Record("busy workers sleepers", words=16)  # `busy` is set while a caller has the pool.
_SHARE = Record("next end", words=16)  # This is the range of one thread's tasks that no thread has claimed yet.
_LIMIT = Record("most", words=16)  # Python writes the limit on threads here.

# The gate holds the number of the latest job, whether it can still be joined, and how many workers are inside.
_NEXT_JOB, _OPEN = 1 << 32, 1 << 31


def write_thread_pool(module: Module) -> None:
    """Define `run_step(step, arguments, frame, scratch)`, and `reset_threads()` for the start and after a fork."""
    _JOB.declare(module, "job")
    _STATE.declare(module, "state")
    _LIMIT.declare(module, "thread_limit")
    _SHARE.declare(module, "shares", MAX_THREADS)
    _write_reset(module.function("reset_threads", None))
    _write_work(module.function("work", None, I64))
    _write_worker(module.function("worker", POINTER, POINTER))
    _write_run_step(module.function("run_step", None, POINTER, POINTER, POINTER, POINTER))


def _atomic_update(operation: str, fields: Fields, name: str, operand: int) -> Value:
    """Apply an `atomicrmw` operation to a field, and return the value that it had before."""
    return fields.function.emit(I64, f"atomicrmw {operation} {fields.address(name)}, i64 {operand} seq_cst")


def _atomic_load(fields: Fields, name: str) -> Value:
    return fields.function.emit(I64, f"load atomic i64, {fields.address(name)} seq_cst, align 8")


def _globals(function: Function) -> tuple[Fields, Fields]:
    return _JOB.at(function.symbol("job")), _STATE.at(function.symbol("state"))


def _limit(function: Function) -> Fields:
    return _LIMIT.at(function.symbol("thread_limit"))


def _spin(function: Function, spins: Variable) -> None:
    """Emit one turn of a waiting loop, which pauses the core and now and then yields it."""
    if function.target.is_x86:
        function.call_void("llvm.x86.sse2.pause")
    else:
        function.call_void("llvm.aarch64.hint", function.constant(I32, 1))
    spins.value += 1
    with function.when((spins.value & (SPINS_BETWEEN_YIELDS - 1)).equals(0)):
        function.call_void("system_yield")


def _write_reset(function: Function) -> None:
    job, state = _globals(function)
    job["gate"] = state["busy"] = state["workers"] = state["sleepers"] = 0
    function.call_void("system_reset_lock")


def _write_work(function: Function) -> None:
    """Write `work(thread)`, which runs the tasks of that thread's share, and then what is left of the others'."""
    (thread,) = function.parameters
    job, _ = _globals(function)
    code, arguments, frame = (job.pointer(name) for name in ("code", "arguments", "frame"))
    scratch, threads = job.pointer("scratch").offset(thread * job["scratch_bytes"]), job["threads"]
    with function.for_range(thread, thread + threads) as turn:
        share = _SHARE.at(function.symbol("shares"), (turn < threads).select(turn, turn - threads))
        with function.repeat() as proceed_if:
            task = _atomic_update("add", share, "next", 1)
            proceed_if(task < share["end"])
            function.call_void(code, arguments, frame, task, scratch)


def _write_worker(function: Function) -> None:
    """Write a worker's main loop. It spins and then sleeps until there is a new job, and joins that if it is open."""
    thread = function.parameters[0].to(I64)
    job, state = _globals(function)
    seen = Variable(thread.like(0))  # This is the number of the latest job that the worker has looked at.

    def nothing_new() -> Value:
        return (_atomic_load(job, "gate") >> 32).equals(seen.value)

    with function.repeat(seen) as forever:
        forever(thread > 0)  # This always holds, because thread 0 is the caller.
        spins = Variable(thread.like(0))
        is_wanted = thread < _atomic_load(_limit(function), "most")  # One that a limit leaves out must not spin.
        with function.repeat(spins) as proceed_if:
            proceed_if(is_wanted & nothing_new() & (spins.value < SPINS_BEFORE_SLEEP))
            _spin(function, spins)
        with function.when(nothing_new()):
            function.call_void("system_lock")
            _atomic_update("add", state, "sleepers", 1)
            with function.repeat() as proceed_if:
                proceed_if(nothing_new())
                function.call_void("system_sleep")
            _atomic_update("sub", state, "sleepers", 1)
            function.call_void("system_unlock")
        gate = _atomic_update("add", job, "gate", 1)
        seen.value = gate >> 32
        with function.when((gate & _OPEN).differs(0)), function.when(thread < job["threads"]):
            function.call_void("work", thread)
        _atomic_update("sub", job, "gate", 1)
    function.ret(0)


def _write_run_step(function: Function) -> None:
    """Write `run_step`, which returns when all of a step's tasks have run, in the pool or in the calling thread."""
    record, arguments, frame, scratch = function.parameters
    step = STEP.at(record)
    job, state = _globals(function)
    tasks, threads = step["tasks"], smaller(step["threads"], _limit(function)["most"])
    # A caller that finds the pool taken by another works alone.
    with function.when(threads > 1), function.when(_atomic_update("xchg", state, "busy", 1).equals(0)):
        _start_workers(function, state, threads - 1)
        for name, value in {"code": step["code"], "arguments": arguments, "frame": frame, "scratch": scratch}.items():
            job[name] = value
        job["scratch_bytes"], job["threads"] = step["scratch_bytes"], threads
        each, extra = tasks / threads, tasks % threads
        with function.for_range(0, threads) as thread:
            share = _SHARE.at(function.symbol("shares"), thread)
            share["next"], share["end"] = (number * each + smaller(number, extra) for number in (thread, thread + 1))
        _atomic_update("add", job, "gate", _NEXT_JOB + _OPEN)
        with function.when(_atomic_load(state, "sleepers") > 0):
            # Passing through the lock lets a worker that is about to sleep start waiting, so that it is woken.
            function.call_void("system_lock")
            function.call_void("system_unlock")
            function.call_void("system_wake_all")
        function.call_void("work", tasks.like(0))
        # Every task has been claimed. Close the gate, and wait for the workers that are still inside.
        _atomic_update("sub", job, "gate", _OPEN)
        spins = Variable(tasks.like(0))
        with function.repeat(spins) as proceed_if:
            proceed_if((_atomic_load(job, "gate") & (_OPEN - 1)).differs(0))
            _spin(function, spins)
        _atomic_update("xchg", state, "busy", 0)
        function.ret()
    with function.for_range(0, tasks) as task:
        function.call_void(step.pointer("code"), arguments, frame, task, scratch)


def _start_workers(function: Function, state: Fields, wanted: Value) -> None:
    """Start workers until there are `wanted` of them. They are numbered from 1, and never end."""
    with function.for_range(state["workers"], wanted) as number:
        function.call_void("system_start_thread", function.symbol("worker"), (number + 1).to(POINTER))
        state["workers"] = number + 1
