"""This module emits vector loads and stores, for each way that an address can move along the lanes.

The memory of an inactive lane is never touched. Where the target cannot mask an access, the module gets a helper
function that does it.
"""

from exprc.codegen_cpu.llvm.builder import Function, Variable
from exprc.codegen_cpu.llvm.values import BOOL, I32, I64, POINTER, U64, Type, Value, any_lane, intrinsic

# From this many lanes on, a helper copies a partial vector through the stack. With fewer, a branch a lane is as quick.
COPIED_FROM_LANES = 16


def first_lanes(count: Value, lanes: int) -> Value:
    """Return a mask in which the first `count` lanes are active. `count` must be below 64."""
    function = count.function
    if function.target.has_avx512:
        return _unpacked((function.constant(U64, 1) << count.to(U64)) - 1, lanes)
    return function.sequence(I32, range(lanes)) < count.to(I32)


def both(first: Value | None, second: Value | None) -> Value | None:
    """Return the lanes that are active in both masks. None stands for a mask in which all are."""
    if first is None:
        return second
    return first if second is None else first & second


def _is_prefix(packed_mask: Value) -> Value:
    """Return whether the active lanes are the first ones, as they are in a loop's tail."""
    return (packed_mask & (packed_mask + 1)).equals(0)


def _unpacked(bits: Value, lanes: int) -> Value:
    return bits.to(Type("u", lanes)).bitcast(BOOL.vector(lanes))


def _packed(mask: Value) -> Value:
    """Return the mask as a helper takes it, which for a long one is an integer with a bit for each lane.

    The reason is that x86's calling convention passes a long vector of flags one by one.
    """
    lanes = mask.type.lanes
    return mask.bitcast(Type("u", lanes)).to(U64) if lanes >= COPIED_FROM_LANES else mask


def _write_load_helper(helper: Function, type: Type) -> None:
    pointer, mask = helper.parameters
    if type.lanes >= COPIED_FROM_LANES:
        with helper.when(_is_prefix(mask)):
            padded = helper.alloca(type.bytes)
            helper.store(helper.constant(type, 0), padded)
            _copy_lanes(type, pointer, padded, intrinsic("ctpop", mask).to(I64))
            helper.ret(helper.load(type, padded))
        mask = _unpacked(mask, type.lanes)
    helper.ret(helper.load(type, pointer, mask))


def _write_store_helper(helper: Function) -> None:
    value, pointer, mask = helper.parameters
    if value.type.lanes >= COPIED_FROM_LANES:
        with helper.when(_is_prefix(mask)):
            padded = helper.alloca(value.type.bytes)
            helper.store(value, padded)
            _copy_lanes(value.type, padded, pointer, intrinsic("ctpop", mask).to(I64))
            helper.ret()
        mask = _unpacked(mask, value.type.lanes)
    helper.store(value, pointer, mask)


def _copy_lanes(type: Type, source: Value, destination: Value, count: Value) -> None:
    """Copy the first `count` lanes of a vector in memory, with one piece for each bit that is set in that number."""
    function, element = source.function, type.vector(1)
    for lanes in (1 << bit for bit in range(type.lanes.bit_length())):
        with function.when((count & lanes).differs(0)):
            start = count & (-2 * lanes)
            piece = function.load(type.vector(lanes), source.offset(start, element))
            function.store(piece, destination.offset(start, element))


def load_contiguous(type: Type, pointer: Value, mask: Value | None, often_full: bool) -> Value:
    """Load neighbouring elements. If the mask is `often_full`, the code tests for that before it calls a helper."""
    function = pointer.function
    if mask is None or function.target.has_masked_access(type.bits):
        return function.load(type, pointer, mask)
    mask = mask.splat(type.lanes)
    # LLVM expands a masked access into a branch per lane. One copy out of line keeps kernels quick to compile.
    name, packed = f"load_some.{type.suffix}", _packed(mask)
    if name not in function.module.functions:
        _write_load_helper(function.module.function(name, type, POINTER, packed.type, helper=True), type)
    if not often_full:
        return function.call(type, name, pointer, packed)
    result = Variable(function.constant(type, 0))
    with function.when(any_lane(~mask), result) as otherwise:
        with function.when(any_lane(mask), result):
            result.value = function.call(type, name, pointer, packed)
        otherwise()
        result.value = function.load(type, pointer)
    return result.value


def store_contiguous(value: Value, pointer: Value, mask: Value | None) -> None:
    function = pointer.function
    if mask is None or function.target.has_masked_access(value.type.bits):
        function.store(value, pointer, mask)
        return
    name, packed = f"store_some.{value.type.suffix}", _packed(mask.splat(value.type.lanes))
    if name not in function.module.functions:
        _write_store_helper(function.module.function(name, None, value.type, POINTER, packed.type, helper=True))
    function.call_void(name, value, pointer, packed)


def interleaved(first: Value, second: Value) -> Value:
    """Return a vector of twice the length, which takes its lanes from the two in turn."""
    lanes = first.type.lanes
    return first.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], second)


def mask_of_pairs(mask: Value | None, lanes: int) -> Value | None:
    """Return the mask for both parts of so many complex numbers, given the mask for the numbers."""
    return None if mask is None else interleaved(mask.splat(lanes), mask.splat(lanes))


def load_strided(type: Type, pointer: Value, stride: Value) -> Value:
    """Load elements that lie `stride` apart, lane by lane, which beats the gather instructions on AMD's cores."""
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


def load_strided_pairs(type: Type, pointer: Value, stride: Value) -> Value:
    """Load pairs of neighbouring elements whose starts lie `stride` apart, and return them end to end."""
    pieces = []
    for _ in range(type.lanes // 2):
        pieces.append(pointer.function.load(type.vector(2), pointer))
        pointer = pointer.offset(stride, type.vector(1))
    while len(pieces) > 1:
        pieces = [a.shuffle(range(2 * a.type.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def store_strided_pairs(value: Value, pointer: Value, stride: Value) -> None:
    for lane in range(0, value.type.lanes, 2):
        pointer.function.store(value.shuffle((lane, lane + 1)), pointer)
        pointer = pointer.offset(stride, value.type.vector(1))


def lane_offsets(stride: Value, lanes: int) -> Value:
    """Return each lane's distance from the first, which is 0, `stride`, 2 × `stride` and so on."""
    return stride.function.sequence(I64, range(lanes)) * stride
