"""This module writes the serial runtime: the built-in function that runs a serial kernel, and what that kernel calls.

A run starts with the GIL, so a short one pays nothing for it, and gives it up at its first poll. It takes the GIL back
to allocate, to call the host, and several times a second to run the handlers of signals.
"""

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import BOOL, I32, I64, POINTER, Value, larger
from exprc.codegen_cpu.runtime.memory_pool import array_data
from exprc.codegen_cpu.runtime.structs import COUNTERS, Fields
from exprc.codegen_cpu.serial.lists import each_copy, write_lists
from exprc.codegen_cpu.serial.objects import imports_of, write_objects
from exprc.codegen_cpu.serial.records import PROGRAM, RECIPE, SERIAL_IMPORTS, SLOT, STATE
from exprc.codegen_cpu.targets import Target
from exprc.system.abi import Abi

# Taking the GIL may mean waiting 5 ms for another thread. So signals are checked only once in 2**26 ns, and a run that
# has had to take the GIL back keeps it for 2**23 ns, which is about as long as Python's own threads do.
_CHECK_BITS, _RELEASE_BITS = 26, 23
_FEW_ITEMS = 1024  # Copying this many items of lists takes some microseconds, which nobody minds.


def serial_runtime_source(target: Target, abi: Abi) -> str:
    """Return the IR of `enter(self, arguments, count)` for METH_FASTCALL. `self` starts with a program."""
    module = Module(target)
    module.include(abi.system_functions)
    SERIAL_IMPORTS.declare(module, "imports")
    _write_hold(module.function("hold", None, POINTER))
    write_objects(module)
    write_lists(module)
    _write_lock(module.function("lock_generator", I64, POINTER, I64))
    _write_keep_error(module.function("keep_error", None, POINTER))
    _write_reserve(module.function("reserve", I64, POINTER, I64, I64))
    _write_call_host(module.function("call_host", I64, POINTER, I64, I64))
    _write_poll(module.function("poll_host", I64, POINTER))
    _write_take_exit(module.function("take_exit", POINTER, POINTER, I64))
    _write_enter(module.function("enter", POINTER, POINTER, POINTER, I64))
    return str(module)


def _recipe(state: Fields, table: str, number: Value | int = 0) -> Fields:
    return RECIPE.at(PROGRAM.at(state.pointer("program")).table_at(table), number)


def _overlaps(state: Fields, number: Value) -> Value:
    slots, count = state.pointer("slots"), PROGRAM.at(state.pointer("program"))["slot_count"]
    return state.function.call(I64, "overlaps", SLOT.at(slots, number).start, slots, count).differs(0)


def _write_enter(function: Function) -> None:
    holder, objects, count = function.parameters
    program = PROGRAM.at(array_data(function.call(POINTER, "PyTuple_GetItem", holder, count.like(0))))
    slot_count, state = program["slot_count"], STATE.at(function.alloca(8 * STATE.words))
    for name in STATE.fields:
        state[name] = 0
    state["reserve"], state["call_host"], state["poll"] = map(function.symbol, ("reserve", "call_host", "poll_host"))
    state["new_list"], state["grow_list"], state["lock"] = map(
        function.symbol, ("new_list", "grow_list", "lock_generator")
    )
    state["program"], state["objects"] = program.start, objects
    state["slots"] = slots = function.emit(POINTER, f"alloca i64, {slot_count * SLOT.words + program['word_count']}")
    state["words"] = words = SLOT.at(slots, slot_count).start
    with function.for_range(0, slot_count) as number:
        for name in SLOT.fields:
            SLOT.at(slots, number)[name] = -1 if name == "capacity" else 0

    fits = Variable(count.equals(program["argument_count"]) & program["is_losing"].equals(0))
    with function.when(fits.value, fits):
        with function.for_range(0, count, carry=[fits]) as number:
            given, recipe = function.load(POINTER, objects.offset(number, I64)), _recipe(state, "arguments", number)
            fits.value &= function.call(I64, "take_apart", state.start, recipe.start, given, recipe["slot"]).differs(0)
        with function.for_range(0, count, carry=[fits]) as number:
            recipe = _recipe(state, "arguments", number)
            with function.when(recipe["is_apart"].differs(0), fits):
                fits.value &= ~_overlaps(state, recipe["slot"])
    exit = Variable(count.like(0))
    with function.when(fits.value, exit):
        exit.value = function.call(I64, program.pointer("code"), state.start, words)
        function.call_void("hold", state.start)
        COUNTERS.at(array_data(program.pointer("counters")))["launches"] += exit.value.differs(0).to(I64)
        program["is_losing"] |= (state["copied_items"] > state["work"] + _FEW_ITEMS).to(I64)
    program["work"] = state["work"]
    state["epoch"] += 1
    state["has_ended"] = 1
    result = function.call(POINTER, "take_exit", state.start, exit.value)
    function.call_void("Py_DecRef", state.pointer("views"))
    function.call_void("Py_DecRef", state.pointer("error"))
    function.call_void("sweep", state.start)
    with function.for_range(0, slot_count) as number:
        function.call_void("clear_slot", SLOT.at(slots, number).start)
    function.ret(result)


def _write_take_exit(function: Function) -> None:
    """Write `take_exit(state, number)`, which writes the copies of lists back, and returns what the exit makes."""
    state, number = STATE.at(function.parameters[0]), function.parameters[1]
    with function.when(number.differs(0)), each_copy(state) as copy:
        original = function.call(POINTER, "make_list", state.start, copy.pointer("recipe"), copy.start)
        with function.when(original.equals(0)):
            function.ret(0)
        function.call_void("Py_DecRef", original)
    function.ret(function.call(POINTER, "make", state.start, _recipe(state, "exits", number).start))


def _write_hold(function: Function) -> None:
    """Write `hold(state)`, which readies the run for Python: it takes the GIL, and unlocks any generator."""
    state = STATE.at(function.parameters[0])
    with function.when(state["thread"].differs(0)):
        function.call_void("PyEval_RestoreThread", state.pointer("thread"))
        state["thread"], state["was_needed"] = 0, 1
        state["last_release"] = function.call(I64, "system_nanoseconds")
    with function.when(state["generator"].differs(0)):
        function.call_void("Py_DecRef", function.call(POINTER, "PyObject_CallNoArgs", state.pointer("unlock")))
        function.call_void("Py_DecRef", state.pointer("unlock"))
        state["generator"] = 0


def _write_lock(function: Function) -> None:
    """Write `lock_generator(state, number)`. That host call gives the lock's two methods, and the state's capsule."""
    state, number = STATE.at(function.parameters[0]), function.parameters[1]
    function.call_void("hold", state.start)
    parts = function.call(POINTER, "make", state.start, _recipe(state, "host_calls", number * 2).start)
    _fail_if_null(state, parts)
    acquire, release, capsule = (function.call(POINTER, "PyTuple_GetItem", parts, number.like(x)) for x in range(3))
    acquired = function.call(POINTER, "PyObject_CallNoArgs", acquire)
    with function.when(acquired.differs(0)):
        function.call_void("Py_DecRef", acquired)
        function.call_void("Py_IncRef", release)
        name = function.call(POINTER, "PyCapsule_GetName", capsule)
        state["bit_generator"] = function.call(POINTER, "PyCapsule_GetPointer", capsule, name)
        state["generator"], state["unlock"] = number + 1, release
    function.call_void("Py_DecRef", parts)
    _fail_if_null(state, acquired)
    function.ret(1)


def _write_keep_error(function: Function) -> None:
    """Write `keep_error(state)`, which moves the exception that is set into the state."""
    state, parts = STATE.at(function.parameters[0]), function.alloca(24)
    places = [parts.offset(number, I64) for number in range(3)]
    function.call_void("PyErr_Fetch", *places)
    function.call_void("PyErr_NormalizeException", *places)
    kind, state["error"], traceback = (function.load(POINTER, place) for place in places)
    with function.when(traceback.differs(0)):
        function.call(I32, "PyException_SetTraceback", state.pointer("error"), traceback)
    function.call_void("Py_DecRef", kind)
    function.call_void("Py_DecRef", traceback)


def _fail_if_null(state: Fields, result: Value) -> None:
    with state.function.when(result.equals(0)):
        state.function.call_void("keep_error", state.start)
        state.function.ret(0)


def _write_reserve(function: Function) -> None:
    """Write `reserve(state, slot_number, size)`, which puts a block of the memory pool into the slot."""
    state, (number, size) = STATE.at(function.parameters[0]), function.parameters[1:]
    slot = SLOT.at(state.pointer("slots"), number)
    with function.when(size > 1 << 60):
        function.ret(0)
    function.call_void("hold", state.start)
    function.call_void("clear_slot", slot.start)
    # This is `size_class` of `support/sizes.py`.
    size = larger(size, 1)
    shift = larger(61 - function.call(I64, "llvm.ctlz.i64", size - 1, function.constant(BOOL, False)), 6)
    steps = ((size - 1) >> shift) + 1
    counters = PROGRAM.at(state.pointer("program")).pointer("counters")
    acquire, capacity = imports_of(function).pointer("acquire"), steps << shift
    block = function.call(POINTER, acquire, (shift - 6) * 4 + steps, capacity, size, counters)
    with function.when(block.equals(0)):
        function.ret(0)
    slot["block"], slot["capacity"], slot["low"], slot["high"] = block, capacity, block, block.offset(capacity)
    function.ret(1)


def _write_call_host(function: Function) -> None:
    """Write `call_host(state, number, slot_number)`. It fails if the call raises, or its result does not fit."""
    state, (number, slot_number) = STATE.at(function.parameters[0]), function.parameters[1:]
    function.call_void("hold", state.start)
    state["epoch"] += 1
    result = function.call(POINTER, "make", state.start, _recipe(state, "host_calls", number * 2).start)
    _fail_if_null(state, result)
    expected = _recipe(state, "host_calls", number * 2 + 1)
    with function.when(expected["rank"] > 0):
        function.call_void("clear_slot", SLOT.at(state.pointer("slots"), slot_number).start)
    fits = function.call(I64, "take_apart", state.start, expected.start, result, slot_number)
    function.call_void("Py_DecRef", result)
    with function.when(expected["is_apart"].differs(0)), function.when(_overlaps(state, slot_number)):
        function.ret(0)
    function.ret(fits)


def _write_poll(function: Function) -> None:
    """Write `poll_host(state)`, which returns whether the run may go on."""
    state = STATE.at(function.parameters[0])
    now = function.call(I64, "system_nanoseconds")
    with function.when(state["last_check"].equals(0)):
        state["last_check"] = now
    with function.when(((now - state["last_check"]) >> _CHECK_BITS).differs(0)):
        was_needed, state["last_check"] = state["was_needed"], now
        function.call_void("hold", state.start)
        state["was_needed"] = was_needed
        _fail_if_null(state, function.call(I32, "PyErr_CheckSignals") + 1)  # It gives -1 for an exception.
        must_stop = function.call(POINTER, "make", state.start, _recipe(state, "must_stop").start)
        _fail_if_null(state, must_stop)
        function.call_void("Py_DecRef", must_stop)
        with function.when(must_stop.differs(imports_of(function).pointer("false"))):
            function.ret(0)
    has_had_its_turn = ((now - state["last_release"]) >> _RELEASE_BITS) > 0
    with function.when(state["thread"].equals(0) & (state["was_needed"].equals(0) | has_had_its_turn)):
        state["thread"], state["was_needed"] = function.call(POINTER, "PyEval_SaveThread"), 0
    function.ret(1)
