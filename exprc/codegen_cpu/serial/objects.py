"""This module writes the part of the serial runtime that makes Python's objects from words, and takes them apart.

All of it runs under the GIL. `ir/serial/recipes.py` says what the words of each kind of object are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from exprc.codegen_cpu.llvm.builder import Function, Module, Variable
from exprc.codegen_cpu.llvm.values import BOOL, F64, I32, I64, POINTER, U8, Value, larger, smaller
from exprc.codegen_cpu.runtime.structs import Fields, Record
from exprc.codegen_cpu.serial.records import LIST, RECIPE, SERIAL_IMPORTS, SLOT, STATE
from exprc.ir.serial.recipes import ARRAY_HEADER_WORDS, Kind

_HEADER_BYTES = object.__basicsize__  # The value of a float, a complex or a NumPy scalar follows the object's header.
# These are NumPy's PyArrayObject_fields and the start of its PyArray_Descr, after the header. `nd` and `flags` are C
# ints, and the third byte of `letters` is the byte order.
_ARRAY = Record("data nd dimensions strides base descr flags")
_DESCRIPTOR = Record("scalar_type letters")
_WRITEABLE = 0x400
_CHARACTER_BITS = 4  # Copying 2**4 characters takes about 6 ns, and counts as copying one item of a list.
_ARRAY_WORDS = Record("slot is_view data", words=ARRAY_HEADER_WORDS)


def write_objects(module: Module) -> None:
    """Define `make`, `take_apart`, `overlaps` and `clear_slot`."""
    _write_clear_slot(module.function("clear_slot", None, POINTER))
    _write_overlaps(module.function("overlaps", I64, POINTER, POINTER, I64))
    _write_make_array(module.function("make_array", POINTER, POINTER, POINTER, POINTER))
    _write_find_array(module.function("find_array", POINTER, POINTER, POINTER, POINTER))
    _write_make_list(module.function("make_list", POINTER, POINTER, POINTER, POINTER))
    _write_make(module.function("make", POINTER, POINTER, POINTER))
    _write_take_array(module.function("take_array", I64, POINTER, POINTER, POINTER, POINTER))
    _write_take_list(module.function("take_list", POINTER, POINTER, POINTER, POINTER))
    _write_take_apart(module.function("take_apart", I64, POINTER, POINTER, POINTER, I64))


def imports_of(function: Function) -> Fields:
    return SERIAL_IMPORTS.at(function.symbol("imports"))


def _new_reference(value: Value) -> Value:
    value.function.call_void("Py_IncRef", value)
    return value


def _body(record: Record, python_object: Value) -> Fields:
    return record.at(python_object.offset(_HEADER_BYTES))


def _type_of(python_object: Value) -> Value:
    return python_object.function.load(I64, python_object.offset(_HEADER_BYTES - 8))


def _return_zero_if(condition: Value) -> None:
    with condition.function.when(condition):
        condition.function.ret(0)


def _write_clear_slot(function: Function) -> None:
    """Write `clear_slot(slot)`, which lets go of all that the slot holds."""
    slot = SLOT.at(function.parameters[0])
    with function.when(slot["capacity"] > 0):
        function.call_void(imports_of(function).pointer("release"), slot.pointer("block"))
    for name in ("object", "base"):
        function.call_void("Py_DecRef", slot.pointer(name))  # It takes a null pointer too.
    slot["object"] = slot["base"] = slot["low"] = slot["high"] = 0
    slot["capacity"] = -1


def _write_overlaps(function: Function) -> None:
    """Write `overlaps(slot, slots, count)`, which says whether another of the slots has memory in this one's range."""
    address, slots, count = function.parameters
    slot = SLOT.at(address)
    with function.for_range(0, count) as number:
        other = SLOT.at(slots, number)
        meets = larger(slot["low"], other["low"]) < smaller(slot["high"], other["high"])
        with function.when(meets & other.start.differs(address)):
            function.ret(1)
    function.ret(0)


def _write_make(function: Function) -> None:
    """Write `make(state, recipe)`, which returns a new reference, or null with an exception set."""
    state, recipe = STATE.at(function.parameters[0]), RECIPE.at(function.parameters[1])
    imports, kind, null = imports_of(function), recipe["kind"], function.constant(POINTER, 0)
    words = state.pointer("words").offset(recipe["place"], I64)

    def make_part(number: Value | int) -> Value:
        return function.call(POINTER, "make", state.start, _part(state, recipe, number))

    def make_tuple(first: int) -> Value:
        made = function.call(POINTER, "PyTuple_New", recipe["part_count"] - first)
        _return_zero_if(made.equals(0))
        with function.for_range(first, recipe["part_count"]) as number:
            item = make_part(number)
            with function.when(item.equals(0)):
                function.call_void("Py_DecRef", made)
                function.ret(0)
            function.call(I32, "PyTuple_SetItem", made, number - first, item)
        return made

    def make_call() -> Value:
        arguments = make_tuple(1)
        callee = make_part(0)  # This is a constant or an argument, which cannot fail.
        result = function.call(POINTER, "PyObject_Call", callee, arguments, null)
        function.call_void("Py_DecRef", callee)
        function.call_void("Py_DecRef", arguments)
        return result

    def make_scalar() -> Value:
        with function.when(recipe["is_complex"].differs(0) & recipe["size"].equals(8)):
            function.store(function.load(I32, words.offset(8)), words.offset(4))  # Its halves came in two words.
        return function.call(POINTER, imports.pointer("new_scalar"), words, recipe.pointer("subject"), null)

    makers: dict[Kind, Callable[[], Value]] = {
        Kind.INTEGER: lambda: function.call(POINTER, "PyLong_FromLongLong", function.load(I64, words)),
        Kind.BOOLEAN: lambda: function.call(POINTER, "PyBool_FromLong", function.load(U8, words).to(I64)),
        Kind.FLOAT: lambda: function.call(POINTER, "PyFloat_FromDouble", function.load(F64, words)),
        Kind.COMPLEX: lambda: function.call(
            POINTER, "PyComplex_FromDoubles", function.load(F64, words), function.load(F64, words.offset(8))
        ),
        Kind.SCALAR: make_scalar,
        Kind.ARRAY: lambda: function.call(POINTER, "find_array", state.start, recipe.start, words),
        Kind.TUPLE: lambda: make_tuple(0),
        Kind.CALL: make_call,
        Kind.CONSTANT: lambda: _new_reference(recipe.pointer("subject")),
        Kind.ARGUMENT: lambda: _new_reference(
            function.load(POINTER, state.pointer("objects").offset(recipe["place"], I64))
        ),
        Kind.LIST: lambda: function.call(
            POINTER, "make_list", state.start, recipe.start, function.load(POINTER, words)
        ),
        Kind.OBJECT: lambda: _new_reference(function.load(POINTER, words)),
        Kind.EITHER: lambda: make_part(function.load(I64, words)),
        Kind.ERROR: lambda: _new_reference(
            state["error"].equals(0).select(imports.pointer("none"), state.pointer("error"))
        ),
    }
    for each, make in makers.items():
        with function.when(kind.equals(each)):
            function.ret(make())


def _write_make_array(function: Function) -> None:
    """Write `make_array(state, recipe, words)`. An array that is no view is one object, however often it is made."""
    state, recipe = STATE.at(function.parameters[0]), RECIPE.at(function.parameters[1])
    words, imports, null = _ARRAY_WORDS.at(function.parameters[2]), imports_of(function), function.constant(POINTER, 0)
    slot, is_whole = SLOT.at(state.pointer("slots"), words["slot"]), words["is_view"].equals(0)
    with function.when(is_whole & slot["object"].differs(0)):
        function.ret(_new_reference(slot.pointer("object")))
    with function.when(slot["capacity"] > 0):
        capsule = function.call(
            POINTER, "PyCapsule_New", slot.pointer("block"), null, imports.pointer("release_capsule")
        )
        _return_zero_if(capsule.equals(0))
        slot["base"], slot["capacity"] = capsule, -1
    flags = Variable(function.constant(I32, _WRITEABLE))
    with function.when(slot["base"].equals(0), flags):  # A view of a read-only array is read-only.
        flags.value &= function.load(I32, _body(_ARRAY, slot.pointer("object")).address("flags"))
    lengths = words.start.offset(ARRAY_HEADER_WORDS, I64)
    array = function.call(
        POINTER,
        imports.pointer("new_array"),
        imports.pointer("array_type"),
        _new_reference(recipe.pointer("subject")),  # The call steals a reference.
        recipe["rank"].to(I32),
        lengths,
        lengths.offset(recipe["rank"], I64),
        words.pointer("data"),
        flags.value,
        null,
    )
    _return_zero_if(array.equals(0))
    base = (slot["object"].differs(0)).select(slot.pointer("object"), slot.pointer("base"))
    function.call(I32, imports.pointer("set_base"), array, _new_reference(base))
    with function.when(is_whole):
        slot["object"] = _new_reference(array)
    function.ret(array)


def _write_find_array(function: Function) -> None:
    """Write `find_array(state, recipe, words)`. It is `make_array`, but an exit makes each numbered view only once."""
    state, number = STATE.at(function.parameters[0]), _ARRAY_WORDS.at(function.parameters[2])["is_view"]
    with function.when((number <= 1) | state["has_ended"].equals(0)):
        function.ret(function.call(POINTER, "make_array", *function.parameters))
    with function.when(state["views"].equals(0)):
        state["views"] = function.call(POINTER, "PyDict_New")
        _return_zero_if(state["views"].equals(0))
    key = function.call(POINTER, "PyLong_FromLongLong", number)
    _return_zero_if(key.equals(0))
    made, first = function.call(POINTER, "make_array", *function.parameters), Variable(function.constant(POINTER, 0))
    with function.when(made.differs(0), first):
        first.value = _new_reference(function.call(POINTER, "PyDict_SetDefault", state.pointer("views"), key, made))
    function.call_void("Py_DecRef", made)
    function.call_void("Py_DecRef", key)
    function.ret(first.value)


def _part(state: Fields, recipe: Fields, number: Value | int = 0) -> Value:
    return RECIPE.at(state.pointer("program").offset(recipe["parts"], I64), number).start


@contextmanager
def _each_record(state: Fields, records: Fields, count: Value, *carry: Variable) -> Iterator[Value]:
    """Emit a loop over a list's records, each of which in turn stands in for the state's words."""
    words = state["words"]
    with state.function.for_range(0, count, carry=carry) as number:
        state["words"] = records.pointer("data").offset(number * records["item_bytes"])
        yield number
    state["words"] = words


def _write_make_list(function: Function) -> None:
    """Write `make_list(state, recipe, list)`. A copy gives the list that it was made of, with its changes so far."""
    state, recipe, source = (
        STATE.at(function.parameters[0]),
        RECIPE.at(function.parameters[1]),
        LIST.at(function.parameters[2]),
    )
    is_copy = source["recipe"].differs(0)
    with function.when((is_copy & recipe["is_written"].equals(0)) | source["epoch"].equals(state["epoch"])):
        function.ret(_new_reference(source.pointer("object")))
    made, has_failed = function.call(POINTER, "PyList_New", source["length"]), Variable(function.constant(BOOL, False))
    _return_zero_if(made.equals(0))
    with (
        _each_record(state, source, source["length"], has_failed) as number,
        function.when(~has_failed.value, has_failed),
    ):
        item = function.call(POINTER, "make", state.start, _part(state, recipe))
        has_failed.value = item.equals(0)
        function.call(I32, "PyList_SetItem", made, number, item)
    with function.when(has_failed.value):
        function.call_void("Py_DecRef", made)
        function.ret(0)
    with function.when(is_copy):
        original, source["epoch"] = source.pointer("object"), state["epoch"]
        length = function.call(I64, "PyList_Size", original)
        status = function.call(I32, "PyList_SetSlice", original, length.like(0), length, made)
        function.call_void("Py_DecRef", made)
        _return_zero_if(status.differs(0))
        function.ret(_new_reference(original))
    result = Variable(made)
    with function.when(recipe["subject"].differs(imports_of(function)["list_type"]), result):
        result.value = function.call(POINTER, "PyObject_CallOneArg", recipe.pointer("subject"), made)
        function.call_void("Py_DecRef", made)
        _return_zero_if(result.value.equals(0))
    function.call_void("Py_DecRef", source.pointer("object"))
    source["object"], source["epoch"] = _new_reference(result.value), state["epoch"]
    function.ret(result.value)


def _new_copy(state: Fields, recipe: Fields, original: Value, length: Value, item_bytes: Value) -> Fields:
    """Add a list that is to be filled with the items of the original, or return 0 from the function."""
    function = state.function
    copy = LIST.at(function.call(POINTER, "add_list", state.start, item_bytes, recipe["slot"]))
    _return_zero_if(copy.start.equals(0))
    _return_zero_if(function.call(I64, "grow_list", state.start, copy.start, length).equals(0))
    copy["length"], copy["object"], copy["recipe"] = length, _new_reference(original), recipe.start
    return copy


def _write_take_list(function: Function) -> None:
    """Write `take_list(state, recipe, object)`, which returns a copy of the list, or null unless all its items fit."""
    state, recipe, given = STATE.at(function.parameters[0]), RECIPE.at(function.parameters[1]), function.parameters[2]
    _return_zero_if(_type_of(given).differs(imports_of(function)["list_type"]))
    length = function.call(I64, "PyList_Size", given)
    copy = _new_copy(state, recipe, given, length, recipe["rank"] * 8)
    state["copied_items"] += length
    fits = Variable(function.constant(BOOL, True))
    with _each_record(state, copy, length, fits) as number, function.when(fits.value, fits):
        item = function.call(POINTER, "PyList_GetItem", given, number)
        fits.value = function.call(I64, "take_apart", state.start, _part(state, recipe), item, number.like(0)).differs(
            0
        )
    function.ret(fits.value.select(copy.start, 0))


def _write_take_apart(function: Function) -> None:
    """Write `take_apart(state, recipe, object, slot_number)`, which returns whether the object fits the recipe."""
    state, recipe = STATE.at(function.parameters[0]), RECIPE.at(function.parameters[1])
    given, number = function.parameters[2:]
    kind, words = recipe["kind"], state.pointer("words").offset(recipe["place"], I64)
    with function.when(kind >= Kind.TUPLE):
        _take_apart_other(state, recipe, given, words)
    with function.when(kind.equals(Kind.ARRAY)):
        _ARRAY_WORDS.at(words)["slot"] = number
        slot = SLOT.at(state.pointer("slots"), number)
        function.ret(function.call(I64, "take_array", recipe.start, given, words, slot.start))
    wanted_type = Variable(recipe["subject"])
    with function.when(kind.equals(Kind.SCALAR), wanted_type):
        wanted_type.value = _body(_DESCRIPTOR, recipe.pointer("subject"))["scalar_type"]
    _return_zero_if(_type_of(given).differs(wanted_type.value))
    with function.when(kind <= Kind.BOOLEAN):
        overflow = function.alloca(4)
        function.store(function.call(I64, "PyLong_AsLongLongAndOverflow", given, overflow), words)
        function.ret(function.load(I32, overflow).equals(0).to(I64))
    part_bytes = recipe["size"] >> recipe["is_complex"]
    with function.when(part_bytes.equals(8)):
        with function.for_range(0, recipe["is_complex"] + 1) as part:
            function.store(function.load(I64, given.offset(part * 8 + _HEADER_BYTES)), words.offset(part, I64))
        function.ret(1)
    with function.for_range(0, recipe["is_complex"] + 1) as part, function.for_range(0, part_bytes) as byte:
        source = given.offset(part * part_bytes + byte + _HEADER_BYTES)
        function.store(function.load(U8, source), words.offset(part * 8 + byte))
    function.ret(1)


def _take_apart_other(state: Fields, recipe: Fields, given: Value, words: Value) -> None:
    """Emit the rest of `take_apart`, for what is no number and no array."""
    function, kind = state.function, recipe["kind"]

    def part_fits(number: Value, item: Value) -> Value:
        return function.call(
            I64, "take_apart", state.start, _part(state, recipe, number), item, number.like(0)
        ).differs(0)

    with function.when(kind.equals(Kind.CONSTANT)):
        function.ret(given.equals(recipe.pointer("subject")).to(I64))
    with function.when(kind.equals(Kind.OBJECT)):
        function.store(_new_reference(given), words)
    with function.when(kind.equals(Kind.LIST)):
        function.store(copy := function.call(POINTER, "take_list", state.start, recipe.start, given), words)
        function.ret(copy.differs(0).to(I64))
    with function.when(kind.equals(Kind.TEXT)):
        _return_zero_if(_type_of(given).differs(recipe["subject"]))
        length = function.call(I64, "PyUnicode_GetLength", given)
        text = _new_copy(state, recipe, given, length, length.like(4))
        function.call(POINTER, "PyUnicode_AsUCS4", given, text.pointer("data"), length, function.constant(I32, 0))
        state["copied_items"] += length >> _CHARACTER_BITS
        function.store(text.start, words)
    _return_zero_if(kind.equals(Kind.CALL))
    with function.when(kind.equals(Kind.TUPLE)):
        _return_zero_if(_type_of(given).differs(imports_of(function)["tuple_type"]))
        _return_zero_if(function.call(I64, "PyTuple_Size", given).differs(recipe["part_count"]))
        with function.for_range(0, recipe["part_count"]) as number:
            _return_zero_if(~part_fits(number, function.call(POINTER, "PyTuple_GetItem", given, number)))
    with function.when(kind.equals(Kind.EITHER)):
        with function.for_range(0, recipe["part_count"]) as number, function.when(part_fits(number, given)):
            function.store(number, words)
            function.ret(1)
        function.ret(0)
    function.ret(1)


def _write_take_array(function: Function) -> None:
    """Write `take_array(recipe, object, words, slot)`, which also puts the array into the slot, an empty one."""
    recipe, given = RECIPE.at(function.parameters[0]), function.parameters[1]
    words, slot = _ARRAY_WORDS.at(function.parameters[2]), SLOT.at(function.parameters[3])
    _return_zero_if(_type_of(given).differs(imports_of(function)["array_type"]))
    array, rank = _body(_ARRAY, given), recipe["rank"]
    descriptor, wanted = _body(_DESCRIPTOR, array.pointer("descr")), _body(_DESCRIPTOR, recipe.pointer("subject"))
    given_rank, flags = (function.load(I32, array.address(name)).to(I64) for name in ("nd", "flags"))
    is_swapped = ((descriptor["letters"] >> 16) & 0xFF).equals(ord(">"))
    is_read_only = recipe["is_written"].differs(0) & (flags & _WRITEABLE).equals(0)
    has_other_dtype = descriptor["scalar_type"].differs(wanted["scalar_type"]) | is_swapped
    _return_zero_if(has_other_dtype | given_rank.differs(rank) | is_read_only)
    words["data"], words["is_view"] = array["data"], 0
    lengths = words.start.offset(ARRAY_HEADER_WORDS, I64)
    low, high, size = Variable(array["data"]), Variable(array["data"] + recipe["size"]), Variable(rank.like(1))
    with function.for_range(0, rank, carry=(low, high, size)) as axis:
        length, stride = (function.load(I64, array.pointer(x).offset(axis, I64)) for x in ("dimensions", "strides"))
        function.store(length, lengths.offset(axis, I64))
        function.store(stride, lengths.offset(rank + axis, I64))
        reach = (length - 1) * stride
        low.value += smaller(reach, 0)
        high.value += larger(reach, 0)
        size.value *= length
    # NumPy computes an update of an array that overlaps itself on a copy.
    overlaps_itself = size.value.differs(0) & (high.value - low.value < size.value * recipe["size"])
    _return_zero_if(recipe["is_written"].differs(0) & overlaps_itself)
    slot["object"] = _new_reference(given)
    slot["low"], slot["high"] = low.value, size.value.equals(0).select(low.value, high.value)
    function.ret((size.value <= recipe["most_elements"]).to(I64))
