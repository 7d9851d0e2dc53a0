"""This module writes the part of the serial runtime that allocates a kernel's lists, and collects those it has dropped.

The lists of a run are chained, and all are freed when it ends. Before then, whenever they have doubled in size, those
that the kernel's *roots* do not lead to are freed. The kernel hands its roots over each time that it makes a list.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import BOOL, I64, POINTER, Value, larger
from exprc.codegen_cpu.runtime.structs import Fields
from exprc.codegen_cpu.serial.records import LIST, STATE
from exprc.ir.serial.recipes import Holding

_FIRST_COLLECTION = 1 << 18  # Lists of up to this many bytes stay in the cache, so collecting sooner gains nothing.
# A new list of arrays counts as this many bytes, since the arrays that it will keep alive may be of any size.
_WEIGHT_OF_ARRAYS = _FIRST_COLLECTION // 4
_ALIGNMENT = 16
_MOST_BYTES = 1 << 60


def write_lists(module: Module) -> None:
    """Define `add_list`, `new_list`, `grow_list` and `sweep`."""
    _write_add_list(module.function("add_list", POINTER, POINTER, I64, I64))
    _write_grow_list(module.function("grow_list", I64, POINTER, POINTER, I64))
    _write_mark(module.function("mark", None, POINTER))
    _write_sweep(module.function("sweep", None, POINTER))
    _write_new_list(module.function("new_list", POINTER, POINTER, I64, I64, I64))


@contextmanager
def each_copy(state: Fields) -> Iterator[Fields]:
    """Emit a loop over the copies of the lists from outside."""
    function, link = state.function, Variable(state.pointer("lists"))
    with function.repeat(link) as proceed_if:
        each = LIST.at(link.value)
        proceed_if(each.start.differs(0))
        with function.when(each["recipe"].differs(0)):
            yield each
        link.value = each.pointer("next")


def _allocate(size: Value) -> Value:
    """Allocate memory, or return 0 from the function."""
    function = size.function
    memory = function.call(POINTER, "system_allocate", size, size.like(_ALIGNMENT))
    with function.when(memory.equals(0)):
        function.ret(0)
    return memory


def _write_add_list(function: Function) -> None:
    """Write `add_list(state, item_bytes, holding)`, which returns an empty list."""
    state = STATE.at(function.parameters[0])
    new = LIST.at(_allocate(function.constant(I64, 8 * LIST.words)))
    for name in LIST.fields:
        new[name] = 0
    new["item_bytes"], new["holding"] = function.parameters[1:]
    new["next"], state["lists"] = state["lists"], new.start
    holds_arrays = new["holding"].equals(Holding.OBJECTS)
    state["list_bytes"] += holds_arrays.select(function.constant(I64, _WEIGHT_OF_ARRAYS), 8 * LIST.words)
    function.ret(new.start)


def _write_new_list(function: Function) -> None:
    """Write `new_list(state, item_bytes, holding, root_count)`, which may first collect. The roots are in the words."""
    state = STATE.at(function.parameters[0])
    with function.when(state["list_bytes"] > state["kept_list_bytes"] * 2 + _FIRST_COLLECTION):
        with function.for_range(0, function.parameters[3]) as number:
            function.call_void("mark", function.load(POINTER, state.pointer("words").offset(number, I64)))
        with each_copy(state) as copy:
            function.call_void("mark", copy.start)
        function.call_void("sweep", state.start)
    function.ret(function.call(POINTER, "add_list", *function.parameters[:3]))


def _write_grow_list(function: Function) -> None:
    """Write `grow_list(state, list, length)`, which makes room for at least so many items."""
    state, grown, wanted = STATE.at(function.parameters[0]), LIST.at(function.parameters[1]), function.parameters[2]
    item_bytes = grown["item_bytes"]
    with function.when(wanted > function.constant(I64, _MOST_BYTES) / item_bytes):
        function.ret(0)
    capacity = larger(larger(wanted, grown["length"] * 2), 4)
    block, size = _allocate(capacity * item_bytes), grown["length"] * item_bytes
    function.call_void("llvm.memcpy.p0.p0.i64", block, grown.pointer("data"), size, function.constant(BOOL, False))
    function.call_void("system_free", grown.pointer("block"))
    state["list_bytes"] += (capacity - grown["capacity"]) * item_bytes
    grown["block"], grown["data"], grown["capacity"] = block, block, capacity
    function.ret(1)


def _write_mark(function: Function) -> None:
    """Write `mark(list)`, which keeps the list and those in it. It takes a null pointer too."""
    marked = LIST.at(function.parameters[0])
    with function.when(marked.start.differs(0)), function.when(marked["is_marked"].equals(0)):
        marked["is_marked"] = 1
        with function.when(marked["holding"].equals(Holding.LISTS)), function.for_range(0, marked["length"]) as number:
            function.call_void("mark", function.load(POINTER, marked.pointer("data").offset(number, I64)))


def _write_sweep(function: Function) -> None:
    """Write `sweep(state)`, which frees the lists that are not marked."""
    state = STATE.at(function.parameters[0])
    link, kept_bytes = Variable(state.address("lists")), Variable(function.constant(I64, 0))
    with function.repeat(link, kept_bytes) as proceed_if:
        each = LIST.at(function.load(POINTER, link.value))
        proceed_if(each.start.differs(0))
        with function.when(each["is_marked"].differs(0), link, kept_bytes) as otherwise:
            each["is_marked"] = 0
            link.value = each.address("next")
            kept_bytes.value += each["capacity"] * each["item_bytes"] + 8 * LIST.words
            otherwise()
            function.store(each["next"], link.value)
            holds_objects = each["holding"].equals(Holding.OBJECTS)
            with function.when(holds_objects | each["object"].differs(0)):
                function.call_void("hold", state.start)
                function.call_void("Py_DecRef", each.pointer("object"))
                with function.for_range(0, holds_objects.select(each["length"], 0)) as number:
                    function.call_void("Py_DecRef", function.load(POINTER, each.pointer("data").offset(number, I64)))
            function.call_void("system_free", each.pointer("block"))
            function.call_void("system_free", each.start)
    state["list_bytes"] = state["kept_list_bytes"] = kept_bytes.value
