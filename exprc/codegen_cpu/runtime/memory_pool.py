"""This module writes the memory pool, from which all CPU engines of the process take their arenas and results.

Page faults on fresh memory cost more than most kernels, so freed blocks are kept for reuse. The pool's functions run
under the GIL, which is their only lock.
"""

from exprc.codegen_cpu.llvm.builder import Function, Module
from exprc.codegen_cpu.llvm.values import I64, POINTER, Value, larger
from exprc.codegen_cpu.runtime.structs import COUNTERS, Fields, Record

MAX_IDLE_BYTES = 512 << 20  # The pool never holds more than this in freed blocks.
# From this capacity on, data starts at a multiple of `ALIASING_PERIOD`, which keeps stores from falsely aliasing the
# loads of NumPy's arrays. That period belongs to the CPU's store buffer, so it does not follow the size of a page.
ALIGNED_FROM, ALIASING_PERIOD = 64 << 10, 4096

_CLASSES = 256  # Each class of `size_class` has a linked list of freed blocks.
POOL = Record("idle_blocks idle_bytes free_lists", words=2 + _CLASSES)
# This lies just before a block's data. `allocation` is what the system gave, `next` links a free list, and `owner` is
# the array of counters in which the block is counted.
_HEADER = Record("allocation size_class capacity bytes next owner", words=8)


def write_memory_pool(module: Module) -> None:
    """Define `acquire(class, capacity, bytes, counters)`, `release(data)` and `release_idle()`.

    `counters` is a NumPy array. A block keeps it alive, so that the block may outlive its engine.
    """
    POOL.declare(module, "pool")
    _write_release_idle(module.function("release_idle", None))
    _write_acquire(module.function("acquire", POINTER, I64, I64, I64, POINTER))
    _write_release(module.function("release", None, POINTER))


def array_data(array: Value) -> Value:
    """Load the data pointer of a NumPy array, which is its first field after the object header."""
    return array.function.load(POINTER, array.offset(object.__basicsize__))


def _header(data: Value) -> Fields:
    return _HEADER.at(data, -1)


def _free_list(function: Function, size_class: Value) -> Value:
    return POOL.at(function.symbol("pool")).address("free_lists").offset(size_class, I64)


def _write_release_idle(function: Function) -> None:
    """Write `release_idle`, which gives every freed block back to the system."""
    pool = POOL.at(function.symbol("pool"))
    with function.for_range(0, _CLASSES) as number, function.repeat() as proceed_if:
        data = function.load(POINTER, _free_list(function, number))
        proceed_if(data.differs(0))
        function.store(_header(data)["next"], _free_list(function, number))
        function.call_void("system_free", _header(data).pointer("allocation"))
    pool["idle_blocks"] = pool["idle_bytes"] = 0


def _write_acquire(function: Function) -> None:
    """Write `acquire`, which returns a freed block of the class, or else a new one, or null if memory has run out."""
    number, capacity, size, owner = function.parameters
    pool, free_list = POOL.at(function.symbol("pool")), _free_list(function, number)

    def hand_out(data: Value) -> None:
        _header(data)["bytes"], _header(data)["owner"] = size, owner
        function.call_void("Py_IncRef", owner)
        counters = COUNTERS.at(array_data(owner))
        counters["blocks"] += 1
        counters["total_blocks"] += 1
        counters["live_bytes"] += size
        counters["total_bytes"] += size
        counters["peak_bytes"] = larger(counters["peak_bytes"], counters["live_bytes"])
        function.ret(data)

    idle = function.load(POINTER, free_list)
    with function.when(idle.differs(0)):
        function.store(_header(idle)["next"], free_list)
        pool["idle_blocks"] -= 1
        pool["idle_bytes"] -= capacity
        hand_out(idle)
    lead = (capacity >= ALIGNED_FROM).select(capacity.like(ALIASING_PERIOD), 8 * _HEADER.words)
    with function.for_range(0, 2):  # The second try has the idle blocks' memory too.
        allocation = function.call(POINTER, "system_allocate", lead + capacity, lead)
        with function.when(allocation.differs(0)):
            header = _header(allocation.offset(lead))
            header["allocation"], header["size_class"], header["capacity"] = allocation, number, capacity
            hand_out(allocation.offset(lead))
        function.call_void("release_idle")
    function.ret(0)


def _write_release(function: Function) -> None:
    """Write `release`, which puts a block on its free list, unless it is too large to keep."""
    (data,), pool = function.parameters, POOL.at(function.symbol("pool"))
    header = _header(data)
    counters, capacity = COUNTERS.at(array_data(header.pointer("owner"))), header["capacity"]
    counters["blocks"] -= 1
    counters["live_bytes"] -= header["bytes"]
    function.call_void("Py_DecRef", header.pointer("owner"))
    with function.when(capacity > MAX_IDLE_BYTES):
        function.call_void("system_free", header.pointer("allocation"))
        function.ret()
    with function.when(pool["idle_bytes"] + capacity > MAX_IDLE_BYTES):
        function.call_void("release_idle")  # The sizes in use come back at once, and stale ones do not.
    free_list = _free_list(function, header["size_class"])
    header["next"] = function.load(I64, free_list)
    function.store(data, free_list)
    pool["idle_blocks"] += 1
    pool["idle_bytes"] += capacity
