"""This module gives the GLSL for each type, literal, conversion and primitive op.

Operands must be names or other primary expressions, because no parentheses are put around them. An op is spelled as
a call if the library has a function `<op>_<suffix>` for it, and otherwise as GLSL's own operator or function.
"""

import math

from exprc.codegen_spirv.glsl.library import float_literal, has_function
from exprc.errors import DeviceError
from exprc.ir.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32, DType

# This holds a float64 on a device that has none. It can be moved, chosen, and converted to and from the smaller floats.
FLOAT64_BITS = DType("float64", "bits", 8)

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "equal": "==",
    "less": "<",
    "less_equal": "<=",
}
# A kernel that allows float16 arithmetic does these ops in it.
NATIVE_OPS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_ON_BOOL = {"bitwise_and": "&&", "bitwise_or": "||", "bitwise_xor": "!=", "equal": "=="}
_PREFIX = {"negative": "-", "invert": "~"}
_BUILT_IN = {"absolute": "abs", "maximum": "max", "minimum": "min"}
_CAN_OVERFLOW = ("add", "subtract", "multiply", "negative", "invert", "left_shift", "quotient", "power")


def glsl_type(dtype: DType) -> str:
    """Return the type that holds a value. An integer of under 32 bits is held in 32, and a wider one in two words."""
    if dtype is BOOL:
        return "bool"
    if dtype.kind == "f":
        return "double" if dtype is FLOAT64 else "float"
    if dtype.size == 8:
        return "uvec2"
    return "int" if dtype.kind == "i" else "uint"


def is_word_pair(dtype: DType) -> bool:
    """Return whether a value is held as two 32-bit words, on which GLSL's own arithmetic would be wrong."""
    return dtype.size == 8 and dtype.kind != "f"


def variable_type(dtype: DType) -> str:
    """Return the type to declare a variable with. A float is precise, so that a driver leaves its arithmetic alone."""
    return f"precise {glsl_type(dtype)}" if dtype.kind == "f" else glsl_type(dtype)


def vector_type(scalar: str, length: int) -> str:
    return f"{'' if scalar == 'float' else scalar[0]}vec{length}"


def suffix(dtype: DType) -> str:
    """Return the ending of the library's functions for this type, such as "f32" or "u64"."""
    return f"{dtype.kind}{8 * max(dtype.size, 4)}"


def literal(number: float, dtype: DType) -> str:
    """Return the expression for a constant. A float is hidden from the driver, which would simplify `x * 0`."""
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype is FLOAT64_BITS:
        raise _needs_float64()
    if dtype.kind == "f":
        if math.isnan(number):
            infinity = literal(math.inf, dtype)
            return f"({spell('subtract', dtype, infinity, infinity)})"
        if math.isinf(number):
            sign = "-" if number < 0 else ""
            return f"{sign}infinity_{suffix(dtype)}()"
        return f"hidden_{suffix(dtype)}({float_literal(number, 8 * dtype.size)})"
    high, low = divmod(int(number) % 2**64, 2**32)
    if dtype.size == 8:
        return f"uvec2({low}u, {high}u)"
    return _wrapped(f"{glsl_type(dtype)}({low}u)", dtype)


def spell(op: str, dtype: DType, *operands: str) -> str:
    """Return the expression for an op. `dtype` is that of the operands, or for `where` that of the last two."""
    wide = is_word_pair(dtype)
    if op == "where" and dtype in (FLOAT32, FLOAT64):  # A driver would make `a < b ? a : b` a minimum, and lose a NaN.
        return f"{operands[0]} ? hidden_{suffix(dtype)}({operands[1]}) : {operands[2]}"
    if op == "where":
        return ("where_wide({}, {}, {})" if wide else "{} ? {} : {}").format(*operands)
    if dtype is FLOAT64_BITS:
        raise _needs_float64()
    a, b = operands[0], operands[-1]
    if dtype.kind == "f" and op in ("equal", "not_equal") and a == b:
        return f"!isnan({a})" if op == "equal" else f"isnan({a})"
    match op:
        case "not_equal":  # Some compilers turn `!=` into a comparison that NaN fails.
            return f"!({spell('equal', dtype, a, b)})"
        case "greater" | "greater_equal":
            return spell(op.replace("greater", "less"), dtype, b, a)
        case "less" | "less_equal" if dtype is BOOL:
            return spell(op, UINT32, f"uint({a})", f"uint({b})")
        case "less_equal" if wide:
            return f"!{spell('less', dtype, b, a)}"
        case "maximum" | "minimum" if wide:
            takes_first = spell("less", dtype, b, a) if op == "maximum" else spell("less", dtype, a, b)
            return spell("where", dtype, takes_first, a, b)
        case "subtract" | "divide" if dtype.kind == "f":  # A driver would simplify `x - x` or `x / x`, and lose a NaN.
            b = f"hidden_{suffix(dtype)}({b})"
    if dtype is BOOL:
        return f"!{a}" if op == "invert" else f"{a} {_ON_BOOL[op]} {b}"
    arguments = a if len(operands) == 1 else f"{a}, {b}"
    if has_function(f"{op}_{suffix(dtype)}"):
        text = f"{op}_{suffix(dtype)}({arguments})"
    elif wide and has_function(f"{op}_wide"):  # Such a function serves both signed and unsigned integers.
        text = f"{op}_wide({arguments})"
    elif op in _INFIX:
        text = f"{a} {_INFIX[op]} {b}"
    elif op in _PREFIX:
        text = f"{_PREFIX[op]}{a}"
    else:
        text = f"{_BUILT_IN.get(op, op)}({arguments})"
    return _wrapped(text, dtype) if op in _CAN_OVERFLOW else text


def in_float16(op: str, a: str, b: str) -> str:
    """Return a float32 op that is done in float16. Drivers drop the exact conversions between two such ops."""
    second = f"hidden_f32({b})" if a == b and op in ("subtract", "divide") else b
    return f"float(float16_t({a}) {NATIVE_OPS[op]} float16_t({second}))"


def loop_steps(op: str, dtype: DType) -> int:
    """Return the most iterations that the loops in the op's library function take."""
    if op in ("sin", "cos", "tan"):
        return 12
    if op == "fmod":
        return 30 if dtype is FLOAT32 else 90
    loops_over_bits = (op == "power" and dtype.is_integer) or (op == "quotient" and dtype.size == 8)
    return 66 if loops_over_bits else 0


def _wrapped(text: str, dtype: DType) -> str:
    """Wrap an integer around to the range of its type, if that is narrower than the 32 bits that hold it."""
    return f"bitfieldExtract({text}, 0, {8 * dtype.size})" if dtype.is_integer and dtype.size < 4 else text


def convert(x: str, source: DType, target: DType) -> str:
    """Return the expression for `x` in another type. A float saturates when it becomes an integer."""
    if source is target:
        return x
    if FLOAT64_BITS in (source, target):
        if FLOAT32 not in (source, target):
            raise _needs_float64()
        return f"{'from' if target is FLOAT32 else 'to'}_float64({x})"
    if target is BOOL:
        return spell("not_equal", source, x, literal(0, source))
    if source is BOOL:
        return spell("where", target, x, literal(1, target), literal(0, target))
    if source.kind == "f" and target.is_integer:
        whole = f"to_{suffix(target)}_{suffix(source)}({x})"
        if target.size >= 4:
            return whole
        least, greatest = (literal(limit, INT32 if target.kind == "i" else UINT32) for limit in target.limits)
        return f"clamp({whole}, {least}, {greatest})"
    if is_word_pair(source):
        if target.kind == "f":
            return f"from_{suffix(source)}_{suffix(target)}({x})"
        return x if target.size == 8 else _wrapped(f"{glsl_type(target)}({x}.x)", target)
    if is_word_pair(target):
        return f"widened({x})" if source.kind == "i" else f"uvec2({x}, 0u)"
    if source is FLOAT64:  # A device's own conversion may round toward zero.
        return f"from_float64(unpackDouble2x32({x}))"
    if source.kind == "u" and target.kind == "f":
        return f"from_u32_{suffix(target)}({x})"
    return _wrapped(f"{glsl_type(target)}({x})", target)


def narrowed(x: str, source: DType, storage: DType) -> str:
    """Return the expression for a float that is rounded to a storage type and widened to float32."""
    if source is not FLOAT32:  # Rounding to odd on the way through float32 keeps the second rounding right.
        words = x if source is FLOAT64_BITS else f"unpackDouble2x32({x})"
        x = f"odd_from_float64({words})"
    return from_memory(to_memory(x, storage), storage)


def memory_type(dtype: DType) -> str:
    """Return the type that loads give and stores take. An element of under 32 bits travels as its bits."""
    return "uint" if dtype.size < 4 else glsl_type(dtype)


def from_memory(stored: str, dtype: DType, native: bool = False) -> str:
    """Return the value of what a load gave. With `native` it is a float16, which the device itself converts."""
    if native:
        return f"float(unpackFloat2x16({stored}).x)"
    if dtype.is_narrow:
        return f"from_{dtype}({stored})"
    if dtype is BOOL:
        return f"{stored} != 0u"
    return _wrapped(f"int({stored})", dtype) if dtype.kind == "i" and dtype.size < 4 else stored


def to_memory(value: str, dtype: DType, native: bool = False) -> str:
    """Return what a store takes for a value. This is the inverse of `from_memory`."""
    if native:
        return f"packFloat2x16(f16vec2({value}, 0.0))"
    if dtype.is_narrow:
        return f"to_{dtype}({value})"
    return f"uint({value}) & {256**dtype.size - 1:#x}u" if dtype.size < 4 else value


def _needs_float64() -> DeviceError:
    return DeviceError(
        "needs-float64",
        "float64 arithmetic needs the Vulkan feature shaderFloat64 and 32 KiB of shared memory. This device, runtime "
        "or compiler lacks one. Convert with astype(np.float32) first, or use CpuEngine.",
    )
