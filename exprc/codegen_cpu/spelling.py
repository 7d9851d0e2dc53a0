"""This module emits the LLVM IR for each primitive op and conversion, on scalars and vectors alike.

None of this code can produce LLVM's poison value, whatever its operands. A new op gets an entry in `_SPELLINGS`, or in
`math/functions.py` if it needs an approximation.

The `math` package is imported late: a run that a registry serves generates no code, and starts sooner without it.
"""

import functools
import operator
from collections.abc import Callable

from exprc.codegen_cpu.llvm.builder import Variable
from exprc.codegen_cpu.llvm.values import (
    BOOL,
    F32,
    F64,
    I32,
    U8,
    Type,
    Value,
    any_lane,
    intrinsic,
    larger,
    smaller,
    unify,
)
from exprc.ir.graph.dtypes import DType


@functools.cache
def register_type(dtype: DType) -> Type:
    """Return the type in which values of a dtype are computed. Narrow floats are computed as float32."""
    return BOOL if dtype.kind == "b" else Type(dtype.kind, 8 * dtype.arithmetic.size)


def memory_type(dtype: DType) -> Type:
    """Return the type in which a dtype is stored. Booleans and narrow floats are stored as unsigned integers."""
    return Type("u", 8 * dtype.size) if dtype.kind == "b" or dtype.is_narrow else register_type(dtype)


def from_memory(stored: Value, dtype: DType) -> Value:
    """Convert a value from the dtype's `memory_type` to its `register_type`."""
    if dtype.is_narrow:
        from exprc.codegen_cpu.math.narrow import from_narrow

        return from_narrow(stored, dtype)
    return stored.differs(0) if dtype.kind == "b" else stored


def to_memory(value: Value, dtype: DType) -> Value:
    """Convert a value to the dtype's `memory_type`, which rounds it if the dtype is a narrow float."""
    if dtype.is_narrow:
        from exprc.codegen_cpu.math.narrow import to_narrow

        return to_narrow(value, dtype)
    return value.to(U8) if dtype.kind == "b" else value


def convert(x: Value, dtype: DType) -> Value:
    """Convert as `astype` does, except that a float saturates at an integer type's limits and NaN becomes 0."""
    result = register_type(dtype)
    if dtype.kind == "b":
        return x.differs(0)
    if x.type.kind == "b":
        return x.select(x.function.constant(result, 1), 0)
    if x.type.kind == "i" and x.type.bits == 64 and dtype.kind == "f" and x.type.lanes > 1:
        return _from_int64(x, result)
    if x.type.kind != "f" or dtype.kind == "f":
        return x.to(result)
    least, greatest = dtype.limits
    above = x >= float(greatest + 1)
    number = (above | x.is_nan()).select(0, larger(x, float(least)))
    return above.select(greatest, number.to(result))


def _from_int64(x: Value, result: Type) -> Value:
    """Convert a vector of int64 to floats, through int32 if every lane fits in that.

    Before AVX-512, x86 converts int64 one lane at a time. Most such values are indices, which fit in 32 bits.
    """
    target = x.function.target
    if target.has_avx512 or not target.is_x86:
        return x.to(result)
    converted = Variable(x.to(I32).to(result))
    exceeds_int32 = ((x + 2**31).bitcast(x.type.of_kind("u")) >> 32).differs(0)
    with x.function.when(any_lane(exceeds_int32), converted, rare=True):
        converted.value = x.to(result)
    return converted.value


def spell(op: str, operands: list[Value]) -> Value:
    """Emit a primitive op of the op table, and return its result."""
    from exprc.codegen_cpu.math.functions import FUNCTIONS

    if op == "where":
        return operands[0].select(*operands[1:])
    operands = unify(*operands)
    if op == "power" and operands[0].type.kind == "f":
        op = "pow"
    if op not in FUNCTIONS:
        return _SPELLINGS[op](*operands)
    function = FUNCTIONS[op]
    if operands[0].type.lanes > 1:
        return function(*operands)
    # A scalar takes one lane of the vector code, so that a value has the same bits wherever it is computed.
    return function(*(operand.splat(16 // operand.type.bytes) for operand in operands)).lane(0)


def _propagating_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Return a form of `larger` or `smaller` that gives NaN if either operand is NaN, as NumPy does."""
    return lambda a, b: a.is_nan().select(a, pick(a, b)) if a.type.kind == "f" else pick(a, b)


def _left_shift(a: Value, count: Value) -> Value:
    """Shift as NumPy does. A count that is negative or at least the width gives 0, where LLVM's would be poison."""
    return (count.bitcast(count.type.of_kind("u")) < a.type.bits).select(a << (count & (a.type.bits - 1)), 0)


def _right_shift(a: Value, count: Value) -> Value:
    """Shift as NumPy does. A count that is negative or at least the width leaves only copies of the sign."""
    unsigned = count.bitcast(count.type.of_kind("u"))
    shifted = a >> smaller(unsigned, a.type.bits - 1).bitcast(a.type)
    return shifted if a.type.kind == "i" else (unsigned < a.type.bits).select(shifted, 0)


def _quotient(a: Value, b: Value) -> Value:
    """Divide integers, rounding toward zero. Division by zero gives 0."""
    # The hardware traps on these two divisors, and has no vector division for integers.
    by_zero = b.equals(0)
    by_minus_one = b.equals(-1) if a.type.kind == "i" else b.differs(b)  # It never holds for an unsigned divisor.
    divisor = (by_zero | by_minus_one).select(1, b)
    if a.type.lanes == 1:
        result = a / divisor
    elif a.type.bits < 64:
        exact = F64 if a.type.bits == 32 else F32
        result = (a.to(exact) / divisor.to(exact)).to(a.type)
    else:
        result = _wide_quotient(a, divisor)
    return by_zero.select(0, by_minus_one.select(-a, result))


def _wide_quotient(a: Value, b: Value) -> Value:
    """Divide vectors of 64-bit integers, as doubles if every lane is from 0 to 2**52.

    Such numbers divide exactly as doubles, and convert by swapping an exponent in and out.
    """
    bias = 0x4330000000000000  # These are the bits of 2.0**52.
    result = Variable(a)
    with a.function.when(any_lane(((a | b) >> 52).differs(0)), result) as otherwise:
        result.value = a / b
        otherwise()
        x, y = ((number | bias).bitcast(F64) - 2.0**52 for number in (a, b))
        result.value = (intrinsic("floor", x / y) + 2.0**52).bitcast(a.type) ^ bias
    return result.value


def _integer_power(a: Value, b: Value) -> Value:
    """Raise integers to a power by repeated squaring, until no lane's exponent has a bit left."""
    result, square, rest = Variable(a.like(1)), Variable(a), Variable(b.bitcast(b.type.of_kind("u")))
    with a.function.repeat(result, square, rest) as proceed_if:
        proceed_if(any_lane(rest.value.differs(0)))
        result.value = (rest.value & 1).differs(0).select(result.value * square.value, result.value)
        square.value *= square.value
        rest.value >>= 1
    return result.value


_SPELLINGS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": _quotient,
    "power": _integer_power,
    "negative": operator.neg,
    "absolute": functools.partial(intrinsic, "fabs"),
    "rint": functools.partial(intrinsic, "roundeven"),
    **{name: functools.partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "maximum": _propagating_nan(larger),
    "minimum": _propagating_nan(smaller),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _left_shift,
    "right_shift": _right_shift,
}
