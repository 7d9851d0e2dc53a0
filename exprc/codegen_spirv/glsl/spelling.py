"""The GLSL for each type, literal, conversion and primitive op. Operands are names or other primary expressions."""

import math

from exprc.codegen_spirv.glsl.library import float_literal, has_function
from exprc.errors import DeviceError
from exprc.ir.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32, DType

# A float64 where the device has none. It can be moved, chosen, and converted to and from the smaller floats.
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
NATIVE_OPS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_ON_BOOL = {"bitwise_and": "&&", "bitwise_or": "||", "bitwise_xor": "!=", "equal": "=="}
_BUILT_IN = {"absolute": "abs", "maximum": "max", "minimum": "min"}
_CAN_OVERFLOW = ("add", "subtract", "multiply", "negative", "invert", "left_shift", "quotient", "power")


def glsl_type(dtype: DType) -> str:
    """Integers narrower than 32 bits are held in 32, and wider ones in two words."""
    if dtype.kind in "bf":
        return "bool" if dtype is BOOL else "double" if dtype is FLOAT64 else "float"
    return "uvec2" if dtype.size == 8 else "int" if dtype.kind == "i" else "uint"


def vector_type(scalar: str, length: int) -> str:
    return f"{'' if scalar == 'float' else scalar[0]}vec{length}"


def suffix(dtype: DType) -> str:
    return f"{dtype.kind}{8 * max(dtype.size, 4)}"


def literal(number: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if dtype is FLOAT64_BITS:
        raise _needs_float64()
    if dtype.kind == "f":
        if math.isinf(number):
            return f"{'-' * (number < 0)}infinity_{suffix(dtype)}()"
        return f"hidden_{suffix(dtype)}({float_literal(number, 8 * dtype.size)})"
    high, low = divmod(int(number) % 2**64, 2**32)
    if dtype.size == 8:
        return f"uvec2({low}u, {high}u)"
    return _wrapped(f"{glsl_type(dtype)}({low}u)", dtype)


def spell(op: str, dtype: DType, *operands: str) -> str:
    """`dtype` is that of the operands, or for `where` that of the last two."""
    if op == "where":
        return ("where_wide({}, {}, {})" if glsl_type(dtype) == "uvec2" else "{} ? {} : {}").format(*operands)
    if dtype is FLOAT64_BITS:
        raise _needs_float64()
    a, b, wide = operands[0], operands[-1], glsl_type(dtype) == "uvec2"
    if dtype.kind == "f" and op in ("equal", "not_equal") and a == b:
        return f"{'!' * (op == 'equal')}isnan({a})"
    match op:
        case "not_equal":  # some compilers spell `!=` as a comparison that NaN fails
            return f"!({spell('equal', dtype, a, b)})"
        case "greater" | "greater_equal":
            return spell(op.replace("greater", "less"), dtype, b, a)
        case "less" | "less_equal" if dtype is BOOL:
            return spell(op, UINT32, f"uint({a})", f"uint({b})")
        case "less_equal" if wide:
            return f"!{spell('less', dtype, b, a)}"
        case "maximum" | "minimum" if wide:
            return spell("where", dtype, spell("less", dtype, *((b, a) if op == "maximum" else (a, b))), a, b)
        case "subtract" | "divide" if dtype.kind == "f":
            b = f"hidden_{suffix(dtype)}({b})"
    if dtype is BOOL:
        return f"!{a}" if op == "invert" else f"{a} {_ON_BOOL[op]} {b}"
    arguments = a if len(operands) == 1 else f"{a}, {b}"
    if name := next(filter(has_function, [f"{op}_{suffix(dtype)}", *[f"{op}_wide"] * wide]), None):
        text = f"{name}({arguments})"
    elif op in _INFIX:
        text = f"{a} {_INFIX[op]} {b}"
    else:
        text = {"negative": f"-{a}", "invert": f"~{a}"}.get(op) or f"{_BUILT_IN.get(op, op)}({arguments})"
    return _wrapped(text, dtype) if op in _CAN_OVERFLOW else text


def in_float16(op: str, a: str, b: str) -> str:
    """Drivers drop the conversions between one such op and the next, which are exact."""
    second = f"hidden_f32({b})" if a == b and op in ("subtract", "divide") else b
    return f"float(float16_t({a}) {NATIVE_OPS[op]} float16_t({second}))"


def loop_steps(op: str, dtype: DType) -> int:
    """The most iterations that the op's own loops take."""
    if op in ("sin", "cos", "tan", "fmod"):
        return 12 if op != "fmod" else 30 if dtype is FLOAT32 else 90
    return 66 if (op == "power" and dtype.is_integer) or (op == "quotient" and dtype.size == 8) else 0


def _wrapped(text: str, dtype: DType) -> str:
    return f"bitfieldExtract({text}, 0, {8 * dtype.size})" if dtype.is_integer and dtype.size < 4 else text


def convert(x: str, source: DType, target: DType) -> str:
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
    if glsl_type(source) == "uvec2":
        if target.kind == "f":
            return f"from_{suffix(source)}_{suffix(target)}({x})"
        return x if target.size == 8 else _wrapped(f"{glsl_type(target)}({x}.x)", target)
    if glsl_type(target) == "uvec2":
        return f"widened({x})" if source.kind == "i" else f"uvec2({x}, 0u)"
    if source is FLOAT64:  # a device may round this conversion toward zero
        return f"from_float64(unpackDouble2x32({x}))"
    return _wrapped(f"{glsl_type(target)}({x})", target)


def narrowed(x: str, source: DType, storage: DType) -> str:
    """A float, rounded to a storage type and widened to float32."""
    if source is not FLOAT32:
        x = f"odd_from_float64({x if source is FLOAT64_BITS else f'unpackDouble2x32({x})'})"
    return from_memory(to_memory(x, storage), storage)


def memory_type(dtype: DType) -> str:
    """What loads give and stores take. For a narrow element that is its bits."""
    return "uint" if dtype.size < 4 else glsl_type(dtype)


def from_memory(stored: str, dtype: DType, native: bool = False) -> str:
    if native:
        return f"float(unpackFloat2x16({stored}).x)"
    if dtype.is_narrow:
        return f"from_{dtype}({stored})"
    if dtype is BOOL:
        return f"{stored} != 0u"
    return _wrapped(f"int({stored})", dtype) if dtype.kind == "i" and dtype.size < 4 else stored


def to_memory(value: str, dtype: DType, native: bool = False) -> str:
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
