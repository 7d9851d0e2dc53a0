"""Vector loads and stores, for each way that addresses run along the lanes. A lane that is off is never touched."""

from exprc.codegen_cpu.builder import Function, Variable
from exprc.codegen_cpu.values import BOOL, I32, I64, POINTER, U64, Type, Value, any_lane


def first_lanes(count: Value, lanes: int) -> Value:
    """The mask of the first `count` lanes, fewer than 64."""
    function = count.function
    if function.target.has_avx512:
        bits = (function.constant(U64, 1) << count.to(U64)) - 1
        return bits.to(Type("u", lanes)).bitcast(BOOL.vector(lanes))
    return function.sequence(I32, range(lanes)) < count.to(I32)


def both(first: Value | None, second: Value | None) -> Value | None:
    return second if first is None else first if second is None else first & second


def _masks_natively(function: Function, type: Type) -> bool:
    target = function.target
    return target.has_avx512 or (target.vector_bytes == 32 and type.bits >= 32)


def load_contiguous(type: Type, pointer: Value, mask: Value | None, often_full: bool) -> Value:
    function = pointer.function
    if mask is None or _masks_natively(function, type):
        return function.load(type, pointer, mask)
    # LLVM expands a masked access into a branch per lane. One copy out of line keeps kernels quick to compile.
    name, mask = f"load_some.{type.suffix}", mask.splat(type.lanes)
    if name not in function.module.functions:
        helper = function.module.function(name, type, POINTER, mask.type, helper=True)
        helper.give(helper.load(type, *helper.parameters))
    if not often_full:
        return function.call(type, name, pointer, mask)
    result = Variable(function.constant(type, 0))
    with function.when(any_lane(~mask), result) as otherwise:
        with function.when(any_lane(mask), result):
            result.value = function.call(type, name, pointer, mask)
        otherwise()
        result.value = function.load(type, pointer)
    return result.value


def store_contiguous(value: Value, pointer: Value, mask: Value | None) -> None:
    function = pointer.function
    if mask is None or _masks_natively(function, value.type):
        function.store(value, pointer, mask)
        return
    name, mask = f"store_some.{value.type.suffix}", mask.splat(value.type.lanes)
    if name not in function.module.functions:
        helper = function.module.function(name, None, value.type, POINTER, mask.type, helper=True)
        helper.store(*helper.parameters)
    function.call_void(name, value, pointer, mask)


def load_strided(type: Type, pointer: Value, stride: Value) -> Value:
    """Lane by lane, which beats the gather instructions on AMD's cores."""
    function, element = pointer.function, type.vector(1)
    result = function.constant(type, 0)
    for lane in range(type.lanes):
        result = function.emit(type, f"insertelement {result}, {function.load(element, pointer)}, i32 {lane}")
        pointer = pointer.offset(stride, element)
    return result


def store_strided(value: Value, pointer: Value, stride: Value) -> None:
    for lane in range(value.type.lanes):
        pointer.function.store(value.lane(lane), pointer)
        pointer = pointer.offset(stride, value.type.vector(1))


def lane_offsets(stride: Value, lanes: int) -> Value:
    return stride.function.sequence(I64, range(lanes)) * stride
