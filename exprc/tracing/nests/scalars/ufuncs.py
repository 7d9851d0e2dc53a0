"""Applies NumPy's ufuncs to numbers, which are NumPy's scalars or the elements of an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import FLOAT64, UINT64, DType
from exprc.ir.graph.elementwise import complex_functions
from exprc.ir.graph.elementwise.complex_parts import Pair, Real
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import LIBRARY, Literal, Operand
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import COMPLEX_KINDS, DTYPES, Number, Unsupported

# On a single number, these are the C library's, as they are in `math`. Inside a loop over elements they are our own.
LIBRARY_NAMES = {
    **{
        name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot", "fmod", "erf")
    },
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
}
_ON_COMPLEX = ("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "square", "conjugate")
# Of a single number, these take the formulas that array kernels have. Over an array, NumPy's loops are faster than a
# serial kernel's: a split-step solver took a quarter longer with them.
COMPLEX_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")
MAX_MULTIPLIED_POWER = 4  # Up to this exponent, repeated multiplication stays within 3 ULP.
MAX_COMPENSATED_POWER = 32


def resolve(ufunc: np.ufunc, kinds: Sequence[type], of_numbers: bool = False) -> tuple[list[type], type]:
    """Return the kinds that NumPy converts operands of these kinds to, and that of the result.

    `of_numbers` says that the operands are single numbers, and not the elements of arrays.
    """
    name = ufunc.__name__
    described: list[Any] = [kind if kind in (int, float, complex) else np.dtype(kind) for kind in kinds]
    if name in COMPARISONS and int in kinds and all(DTYPES[kind].is_integer for kind in kinds):
        # NumPy compares exactly with a Python integer of any size.
        return [np.uint64 if DTYPES[kind] is UINT64 else np.int64 for kind in kinds], np.bool_
    if all(isinstance(each, type) for each in described):
        described = [*map(np.dtype, kinds)]
    try:
        *operands, result = [dtype.type for dtype in ufunc.resolve_dtypes((*described, None))]
    except (TypeError, ValueError):
        raise Unsupported(f"np.{name} does not take these types") from None
    is_complex = any(kind in COMPLEX_KINDS for kind in operands)
    on_complex_kinds = (*_ON_COMPLEX, "equal", "not_equal", *(COMPLEX_FUNCTIONS if of_numbers else ()))
    is_native = name in (on_complex_kinds if is_complex else OPS)
    if not (is_native and getattr(np, name, None) is ufunc and all(kind in DTYPES for kind in (*operands, result))):
        raise Unsupported(f"a serial kernel has no {name} for these types")
    return operands, result


def apply(nest: Nest, name: str, operands: Sequence[Number], result: type) -> Number:
    """Apply a ufunc to operands of the kinds that `resolve` has given. This takes no exit."""
    if operands[0].is_complex:
        return Number(result, on_complex(nest, name, *[part for x in operands for part in x.parts]))
    parts = [operand.operand for operand in operands]
    return Number(result, (parts[0] if name == "conjugate" else on_reals(nest, name, *parts),))


def on_reals(nest: Nest, name: str, *operands: Operand) -> Operand:
    code, dtype = nest.code, operands[0].dtype
    if dtype.kind != "f":
        return _divide_by_power_of_two(nest, name, *operands) or code(name, *operands)
    if (
        name == "power"
        and isinstance(operands[1], Literal)
        and (power := _fixed_power(nest, operands[0], operands[1].value))
    ):
        return power
    if nest.is_elementwise or name not in LIBRARY_NAMES:
        return code(name, *operands)
    wide = [code.convert(operand, FLOAT64) for operand in operands]
    return code.convert(code.compute(LIBRARY + LIBRARY_NAMES[name], FLOAT64, *wide), dtype)


def _divide_by_power_of_two(nest: Nest, name: str, *operands: Operand) -> Operand | None:
    divisor = operands[-1]
    if name not in ("floor_divide", "remainder") or not isinstance(divisor, Literal):
        return None
    if divisor.value <= 0 or int(divisor.value).bit_count() != 1:
        return None
    if name == "remainder":
        return nest.code("bitwise_and", operands[0], divisor.value - 1)
    return nest.code("right_shift", operands[0], int(divisor.value).bit_length() - 1)


def _fixed_power(nest: Nest, base: Operand, exponent: float) -> Operand | None:
    """Return the power if it takes only a few cheap instructions."""
    code = nest.code
    if exponent == -1:
        return code("divide", 1, base)
    if exponent == 0.5 and nest.is_elementwise:  # NumPy does this for arrays, which differs from `pow` at -0 and -inf.
        return code("sqrt", base)
    if exponent == 0.5:
        return code("where", code("equal", base, -np.inf), np.inf, code("absolute", code("sqrt", base)))
    if exponent not in range(1, MAX_COMPENSATED_POWER + 1):
        return None
    high, low = base, literal(0, base.dtype)
    is_compensated = exponent > MAX_MULTIPLIED_POWER

    def times(factor: Operand, factor_low: Operand) -> tuple[Operand, Any]:
        """Multiply two numbers, each the sum of a high and a low part."""
        product = code("multiply", high, factor)
        if not is_compensated:
            return product, low
        error = code("fma", high, factor, code("negative", product))
        return product, code("fma", high, factor_low, code("fma", low, factor, error))

    for bit in bin(int(exponent))[3:]:
        high, low = times(high, low)
        if bit == "1":
            high, low = times(base, literal(0, base.dtype))
    if not is_compensated:
        return high
    is_ordinary = code.all(code("isfinite", high), code("not_equal", high, 0))
    return code("where", is_ordinary, code("add", high, low), high)


class _RealOps:
    """This is the `Make` that the formulas of complex functions are written out with."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest

    def __call__(self, op: str, *operands: Any) -> Operand:
        return on_reals(self._nest, op, *operands)

    def literal(self, number: float, dtype: DType) -> Operand:
        return literal(number, dtype)


def on_complex(nest: Nest, name: str, a: Operand, b: Operand, *second: Operand) -> tuple[Operand, ...]:
    """Apply a ufunc to `a + bj`, and perhaps to a second number."""
    code = nest.code
    if name in COMPLEX_FUNCTIONS:
        make: Any = _RealOps(nest)
        return tuple([part.term for part in getattr(complex_functions, name)(Pair(Real(make, a), Real(make, b)))])
    c, d = second or (a, b)
    match name:
        case "add" | "subtract":
            return code(name, a, c), code(name, b, d)
        case "negative" | "positive":
            return code(name, a), code(name, b)
        case "conjugate":
            return a, code("negative", b)
        case "multiply" | "square":
            products = [code("multiply", x, y) for x, y in ((a, c), (b, d), (a, d), (b, c))]
            return code("subtract", *products[:2]), code("add", *products[2:])
        case "absolute":
            return (on_reals(nest, "hypot", a, b),)
        case "equal" | "not_equal":
            return (code("bitwise_and" if name == "equal" else "bitwise_or", code(name, a, c), code(name, b, d)),)
    # This is Smith's division, which scales by the divisor's larger part so that no square overflows.
    is_real_larger = code("greater_equal", code("absolute", c), code("absolute", d))
    large, small, x, y = (code("where", is_real_larger, *pair) for pair in ((c, d), (d, c), (a, b), (b, a)))
    is_zero = code.all(code("equal", c, 0), code("equal", d, 0))
    ratio = code("divide", small, large)
    scale = code("add", large, code("multiply", small, ratio))
    real = code("add", x, code("multiply", y, ratio))
    crossed = code("multiply", x, ratio)
    imaginary = code("where", is_real_larger, code("subtract", y, crossed), code("subtract", crossed, y))
    return tuple(
        code("where", is_zero, code("divide", part, 0), code("divide", scaled, scale))
        for part, scaled in ((a, real), (b, imaginary))
    )
