"""Builds leaves, casts and the ops that work element by element.

A Python number is *weak*: as in NumPy, it takes the dtype of the other operand. `scalar` and `apply` run for nearly
every operation that a user writes, so they make as few calls as they can.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np

from exprc.errors import ArgumentError, DTypeError, ScalarOverflowError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, FLOAT8, FLOAT32, FLOAT64, INT64, UINT64, DType, as_dtype, numpy_stand_in
from exprc.ir.graph.elementwise.complex_table import LEAST_GENERAL_EXPONENT
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op import Op
from exprc.ir.graph.nodes import Node, TypedOperation, make, type_operation
from exprc.ir.graph.tensor_types import Shape
from exprc.support.symbolic import computed, example

Operand: TypeAlias = Node | float

_FLOAT, _INT, _LARGE_INT = (type_operation(ir.Scalar(dtype, True)) for dtype in (FLOAT64, INT64, UINT64))
_BOOL = type_operation(ir.Scalar(BOOL, False))

_GREATEST_FLOAT8 = 448.0
_GREATEST_POWER_OF_TEN = 308  # A float64 holds none above it.


@functools.lru_cache(maxsize=1 << 12)
def typed_input(shape: Shape, dtype: Any) -> TypedOperation:
    return type_operation(ir.Input(shape, as_dtype(dtype)))


def scalar(value: Any) -> Node:
    """Return a leaf whose value arrives at launch. A Python number is weak, and a NumPy scalar keeps its dtype.

    A complex number is made of two leaves, so every argument of a plan is an array or a real number.
    """
    if isinstance(value, np.generic):
        dtype = as_dtype(value.dtype)
        if dtype.is_complex:
            return _complex_scalar(value)
        return Node(type_operation(ir.Scalar(dtype, False)), (), float(value) if dtype.kind == "f" else int(value))
    if isinstance(value, float):
        return Node(_FLOAT, (), computed(float, value))
    if not isinstance(value, int):
        if isinstance(value, complex):
            return _complex_scalar(value)
        raise DTypeError("not-a-number", f"expected a number, not {type(value).__name__}.")
    if not -(2**63) <= value < 2**64:
        raise ScalarOverflowError("scalar-overflow", "a Python integer does not fit in 64 bits. Write it as a float.")
    if isinstance(value, bool):
        return Node(_BOOL, (), int(value))
    return Node(_INT if value < 2**63 else _LARGE_INT, (), computed(int, value))


def _complex_scalar(value: Any) -> Node:
    return apply("from_parts", scalar(value.real), scalar(value.imag))


def apply(name: str, *operands: Operand) -> Node:
    """Apply the op that has this name in the op table."""
    nodes = [x if isinstance(x, Node) else scalar(_within_64_bits(name, x, operands)) for x in operands]
    operation = ir.ELEMENTWISE[name]
    result = make(operation, *nodes)
    for node, dtype in zip(nodes, result.typed.operand_dtypes, strict=True):
        check_fits(node, dtype)
    if operation.op.jumps and (dtype := result.typed.operand_dtypes[0]).is_narrow:
        rounded = [_as_stored(x, dtype) if x.type.weak and not x.ndim else x for x in nodes]
        return make(operation, *rounded)
    return result


def _as_stored(number: Node, dtype: DType) -> Node:
    """Round a number as `dtype` would store it, so that `x == 0.1` finds the elements that were set to 0.1.

    A number that float8 would saturate is not rounded, and so stays beyond its range.
    """
    if dtype is not FLOAT8:
        return cast(number, dtype)
    is_beyond = apply("greater", apply("absolute", promote_to(number, FLOAT32)), _GREATEST_FLOAT8)
    return apply("where", is_beyond, promote_to(number, dtype), cast(number, dtype))


def _within_64_bits(name: str, number: float, operands: tuple[Operand, ...]) -> float:
    """Replace a huge Python integer with a float wherever NumPy does. Anywhere else, `scalar` will refuse it."""
    if not isinstance(number, int) or -(2**63) <= number < 2**64:
        return number
    if name == "divide" or any(isinstance(x, Node) and x.dtype.is_inexact for x in operands):
        return float(number) if number.bit_length() < 1024 else number
    if name in COMPARISONS:
        return math.inf if number > 0 else -math.inf
    return number


def check_fits(node: Node, dtype: DType) -> None:
    """Refuse, as NumPy does, a Python integer that `dtype` cannot hold."""
    if type(example(node.value)) is int and node.type.weak and dtype.is_integer:
        least, greatest = dtype.limits
        if not least <= node.value <= greatest:
            raise ScalarOverflowError(
                "scalar-overflow",
                f"the Python integer {node.value} does not fit {dtype}. Widen the array with astype.",
            )


def cast(node: Node, dtype: DType) -> Node:
    """Convert as `astype` does. The value is rounded to `dtype`, even if that is only a storage type."""
    is_rounded = node.dtype is dtype and (dtype.arithmetic is dtype or node.typed.is_input)
    return node if is_rounded and not node.type.weak else make(ir.Cast(dtype, True), node)


def promote_to(node: Node, dtype: DType) -> Node:
    """Convert implicitly. The value keeps the precision of arithmetic, even if `dtype` is only a storage type."""
    return node if node.dtype is dtype and not node.type.weak else make(ir.Cast(dtype, False), node)


def check_same_kind(source: Node, dtype: DType) -> None:
    """Refuse a result that NumPy would not write into an existing array of this dtype."""
    weak_integer = source.type.weak and source.dtype.is_integer and dtype is not BOOL
    check_fits(source, dtype)
    if not (weak_integer or np.can_cast(numpy_stand_in(source.dtype), numpy_stand_in(dtype), "same_kind")):
        raise DTypeError(
            "dtype-conflict", f"cannot write a {source.dtype} result into {dtype}. Convert it with astype first."
        )


def power(base: Operand, exponent: Operand) -> Node:
    """Raise to a power. A small literal exponent becomes multiplications or a root.

    That exponent is the one value which may shape the code.
    """
    general = apply("power", base, exponent)
    if isinstance(exponent, Node) or not isinstance(base, Node):
        return general
    if exponent < 0 and general.dtype.is_integer:
        raise ArgumentError("negative-power", "integers have no negative powers. Convert the base to a float.")
    x = base if general.type.weak else promote_to(base, general.dtype)
    if general.dtype.is_complex:
        is_small_and_whole = 0 < abs(exponent) < LEAST_GENERAL_EXPONENT and exponent == int(exponent)
        return _whole_complex_power(x, int(exponent)) if is_small_and_whole else general
    if x.dtype is not general.dtype:
        x = apply("multiply", x, 1.0)  # This makes a weak integer a float, and leaves it weak.
    match float(exponent):
        case 1:
            return apply("positive", x)
        case 2:
            return _square(x)
        case 3:
            return apply("multiply", apply("square", x), x)
        case 0.5:
            return apply("sqrt", x)
        case -1:
            return apply("reciprocal", x)
        case 1.5 | -0.5 | -1.5:
            # For these exponents, `pow` takes -inf as inf and -0.0 as 0.0.
            x = apply("where", apply("equal", x, -math.inf), math.inf, apply("add", x, 0.0))
            if exponent == 1.5:
                return apply("multiply", apply("sqrt", x), x)
            inverse_root = apply("rsqrt", x)
            return inverse_root if exponent == -0.5 else apply("divide", inverse_root, x)
    return general


def _square(x: Node) -> Node:
    """Return `x ** 2`. For the magnitude of a complex number that takes no root, and has a smooth gradient at zero."""
    match x:
        case Node(ir.Elementwise(Op("absolute")), [z]) if z.dtype.is_complex:
            return apply("where", apply("isinf", z), math.inf, squared_magnitude(z))
    return apply("square", x)


def squared_magnitude(node: Node) -> Node:
    """Return |x|² for real or complex numbers, without taking a root."""
    if not node.dtype.is_complex:
        return apply("square", node)
    return apply("add", *[apply("square", apply(part, node)) for part in ("real", "imag")])


def _whole_complex_power(z: Node, exponent: int) -> Node:
    """Multiply a power out in the order that NumPy does, which decides the signs of zeros and where NaNs arise."""
    one = promote_to(scalar(1.0), z.dtype) if not z.type.weak else scalar(1 + 0j)
    factors, square = [] if 0 < exponent <= 3 else [one], z
    for bit in range(abs(exponent).bit_length()):
        if abs(exponent) >> bit & 1:
            factors.append(square)
        square = apply("square", square)
    result = functools.reduce(functools.partial(apply, "multiply"), factors)
    if exponent < 0:
        return apply("where", apply("equal", z, 0.0), scalar(complex(math.nan, math.nan)), apply("divide", one, result))
    # A power of zero is +0 in both parts. Adding that keeps the slope, which a choice of a constant would lose.
    return apply("where", apply("equal", z, 0.0), apply("add", result, 0.0), result)


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    if x.dtype.is_integer:  # NumPy lets a Python integer bound lie outside the type.
        least, greatest = x.dtype.limits
        low = max(low, least) if isinstance(low, int) and type(low) is not bool else low
        high = min(high, greatest) if isinstance(high, int) and type(high) is not bool else high
    # Ties go to the second operand, so `x` keeps the sign of a zero.
    floored = x if low is None else apply("maximum", low, x)
    return floored if high is None else apply("minimum", high, floored)


def round_to_even(x: Node, decimals: int = 0) -> Node:
    """Round by NumPy's method, which is to scale, round to a whole number, and scale back."""
    if x.dtype.is_integer and decimals >= 0:
        return x
    if decimals == 0:
        return apply("rint", x)
    if x.dtype.is_complex:
        return apply("from_parts", *[round_to_even(apply(part, x), decimals) for part in ("real", "imag")])
    scale_op, unscale_op = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals) if abs(decimals) <= _GREATEST_POWER_OF_TEN else math.inf
    return promote_to(apply(unscale_op, apply("rint", apply(scale_op, x, scale)), scale), x.dtype)
