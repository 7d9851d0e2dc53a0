"""This module emits the AVX2 and AVX-512 instructions that generic IR cannot express, for vectors of any length."""

from collections.abc import Callable, Sequence

from exprc.codegen_cpu.llvm.values import I32, Type, Value
from exprc.codegen_cpu.math.floats import bits_of

# These immediate operands of AVX-512 choose the rounding mode, and the result of `getmant`.
_CURRENT_ROUNDING = 4
_ONE_TO_TWO_OR_NAN_IF_NEGATIVE = 0b1100


def can_look_up(x: Value) -> bool:
    """Return whether `look_up` can index a table of one register with `x`."""
    target = x.function.target
    return target.has_avx512 or ("avx2" in target.host_features and x.type.bits == 32)


def look_up(table: Sequence[float], index: Value) -> Value:
    """Return the entries that the lowest bits of `index` choose. The table fills a register, or two with AVX-512."""
    function = index.function
    element = Type("f", index.type.bits)
    lanes = function.target.vector_bytes // element.bytes
    return permuted(
        [function.sequence(element, table[i : i + lanes]) for i in range(0, len(table), lanes)], bits_of(index)
    )


def permuted(registers: Sequence[Value], index: Value) -> Value:
    """Do what `look_up` does, for a table that is in registers and an index that is an integer."""
    (first, *second), function = registers, index.function
    element = first.type.vector(1)
    if not function.target.has_avx512:
        name = "avx2.permps"
    elif second:
        name = f"avx512.vpermi2var.{_suffix(element)}.512"
    else:
        name = f"avx512.permvar.{'sf' if element.bits == 32 else 'df'}.512"
    return _by_register(lambda part: function.call(first.type, f"llvm.x86.{name}", first, part, *second), index)


def scale(x: Value, exponent: Value) -> Value:
    """Return `x * 2**floor(exponent)`, rounded once. An exponent of +inf gives +inf even where `x` is NaN."""
    return _by_register(lambda *parts: _avx512("scalef", *parts), x, exponent)


def exponent_of(x: Value) -> Value:
    """Return `floor(log2(abs(x)))` as a float, for subnormals, zero and infinity too."""
    return _by_register(lambda part: _avx512("getexp", part), x)


def mantissa_of(x: Value) -> Value:
    """Return `x` scaled into [1, 2). Zeros and +inf give 1, and a negative number gives NaN."""
    mode = x.function.constant(I32, _ONE_TO_TWO_OR_NAN_IF_NEGATIVE)
    return _by_register(lambda part: _avx512("getmant", part, mode), x)


def _avx512(name: str, x: Value, *others: Value) -> Value:
    function = x.function
    every_lane = function.constant(Type("i", x.type.lanes), -1)
    rounding = function.constant(I32, _CURRENT_ROUNDING)
    callee = f"llvm.x86.avx512.mask.{name}.{_suffix(x.type)}.512"
    return function.call(x.type, callee, x, *others, x.like(0), every_lane, rounding)


def _suffix(type: Type) -> str:
    return "ps" if type.bits == 32 else "pd"


def _by_register(instruction: Callable[..., Value], *operands: Value) -> Value:
    """Apply an instruction that takes exactly one register of each operand, padding or cutting the vectors to fit."""
    lanes = operands[0].type.lanes
    width = operands[0].function.target.vector_bytes * 8 // operands[0].type.bits
    if lanes == width:
        return instruction(*operands)
    if lanes < width:
        padding = [min(lane, lanes) for lane in range(width)]
        return instruction(*(x.shuffle(padding, x.like(0)) for x in operands)).shuffle(range(lanes))
    parts = [
        instruction(*(x.shuffle(range(start, start + width)) for x in operands)) for start in range(0, lanes, width)
    ]
    while len(parts) > 1:
        both = range(2 * parts[0].type.lanes)
        parts = [low.shuffle(both, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
