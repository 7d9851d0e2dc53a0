"""Gives operators on numbers their meaning. That is Python's on its own numbers, and NumPy's once one is NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import FLOAT64, INT64
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.serial.builder import ONE, ZERO, literal
from exprc.ir.serial.kernel import LIBRARY, If, Literal, Operand, Set
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import ufuncs
from exprc.tracing.nests.scalars.conversions import cast, convert, truth
from exprc.tracing.nests.values import DTYPES, PYTHON_KINDS, Number, Unsupported, constant_of
from exprc.tracing.python.operator_table import BINARY, UNARY

# These have NumPy's ufunc for each operator, under the names that `operator_table` gives them.
UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "FloorDiv": np.floor_divide,
    "Mod": np.remainder,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "BitAnd": np.bitwise_and,
    "BitOr": np.bitwise_or,
    "BitXor": np.bitwise_xor,
    "Lt": np.less,
    "LtE": np.less_equal,
    "Gt": np.greater,
    "GtE": np.greater_equal,
    "Eq": np.equal,
    "NotEq": np.not_equal,
    "USub": np.negative,
    "UAdd": np.positive,
    "Invert": np.invert,
    "abs": np.absolute,
}
_EXACT_IN_FLOAT = 2**53
_LEAST = INT64.limits[0]


def function_of(name: str) -> Callable[..., Any]:
    return UNARY[name] if name in UNARY else BINARY[name].function


@functools.cache
def _result_kind(name: str, *kinds: type) -> type | None:
    try:
        with np.errstate(all="ignore"):
            return type(function_of(name)(*[kind(1) for kind in kinds]))
    except TypeError:
        return None


def operate(nest: Nest, name: str, operands: Sequence[Number], may_wrap: bool = False) -> Number:
    """Apply an operator. With `may_wrap`, only the lowest 64 bits of a Python integer will be looked at."""
    result = _result_kind(name, *[operand.kind for operand in operands])
    if result not in DTYPES or result is None or name not in UFUNCS:
        raise Unsupported("it applies an operator to numbers that do not take it")
    ufunc = UFUNCS[name]
    if name == "Pow" and operands[0].is_complex and constant_of(operands[1]) == 2 and operands[1].kind is int:
        ufunc, operands = np.square, operands[:1]
    if result not in PYTHON_KINDS:
        number = apply_ufunc(nest, ufunc, operands)
        if DTYPES[number.kind] is not DTYPES[result]:
            raise Unsupported("NumPy's operator and its ufunc give different types here")
        return Number(result, number.parts)
    op = ufunc.__name__
    if any(operand.is_complex for operand in operands):
        return Number(result, _on_complex(nest, op, [cast(nest, operand, complex) for operand in operands]))
    if any(operand.operand.dtype.kind == "f" for operand in operands):
        return Number(result, (_on_floats(nest, op, operands),))
    if result is bool and op not in COMPARISONS:
        return Number(result, (nest.code(op, *[operand.operand for operand in operands]),))
    integers = [nest.code.convert(operand.operand, INT64) for operand in operands]
    if op == "power" and isinstance(integers[1], Literal) and integers[1].value < 0:
        return Number(float, (_on_floats(nest, op, operands),))
    return Number(result, (_on_integers(nest, op, integers, may_wrap),))


def apply_ufunc(nest: Nest, ufunc: np.ufunc, operands: Sequence[Number]) -> Number:
    kinds, result = ufuncs.resolve(ufunc, [operand.kind for operand in operands], of_numbers=True)
    converted = [as_operand(nest, operand, kind) for operand, kind in zip(operands, kinds, strict=True)]
    if ufunc is np.power and converted[1].operand.dtype.kind == "i":
        nest.check(nest.code("greater_equal", converted[1].operand, 0))
    return ufuncs.apply(nest, ufunc.__name__, converted, result)


def as_operand(nest: Nest, number: Number, kind: type) -> Number:
    """Convert a ufunc's operand. A Python integer must fit."""
    return convert(nest, number, kind) if number.kind is int else cast(nest, number, kind)


def _check_exact_in_float(nest: Nest, operand: Operand) -> None:
    if isinstance(operand, Literal) and float(operand.value) == operand.value:
        return
    nest.check(nest.code("below", nest.code("add", operand, _EXACT_IN_FLOAT), 2 * _EXACT_IN_FLOAT))


def _on_integers(nest: Nest, op: str, operands: list[Operand], may_wrap: bool) -> Operand:
    code, a, b = nest.code, operands[0], operands[-1]
    match op:
        case "add" | "subtract" | "multiply":
            return code(op, a, b) if may_wrap else nest.checked(op, a, b)
        case "negative" | "absolute":
            nest.check(code("not_equal", a, _LEAST))
        case "divide":
            nest.check(code("not_equal", b, 0))
            _check_exact_in_float(nest, a)
            _check_exact_in_float(nest, b)
            return code(op, code.convert(a, FLOAT64), code.convert(b, FLOAT64))
        case "floor_divide" | "remainder":
            nest.check(code("not_equal", b, 0))
            if op == "floor_divide":
                nest.check(code("bitwise_or", code("not_equal", b, -1), code("not_equal", a, _LEAST)))
        case "right_shift" | "left_shift":
            nest.check(code("greater_equal", b, 0))
            if op == "left_shift" and not may_wrap:
                nest.check(code("equal", code("right_shift", code(op, a, b), b), a))
        case "power":
            return _integer_power(nest, a, b)
    return ufuncs.on_reals(nest, op, *operands)


def product_modulo(nest: Nest, a: Operand, b: Operand, modulus: Operand) -> Operand:
    """Return `a * b % modulus` of Python's integers, even where the product passes 64 bits."""
    code, result = nest.code, nest.code.variable(ZERO)
    nest.check(code("not_equal", modulus, 0))
    with code.body() as narrow:
        code.emit(Set(result, ufuncs.on_reals(nest, "remainder", code("multiply", a, b), modulus)))
    with code.body() as wide:
        nest.check(code("greater", modulus, 0))
        code.emit(
            Set(
                result,
                code(
                    "multiply_modulo",
                    ufuncs.on_reals(nest, "remainder", a, modulus),
                    ufuncs.on_reals(nest, "remainder", b, modulus),
                    modulus,
                ),
            )
        )
    code.emit(If(code("invert", code("multiply_overflows", a, b)), tuple(narrow), tuple(wide), is_usual=True))
    return code.get(result)


def _integer_power(nest: Nest, base: Operand, exponent: Operand) -> Operand:
    code = nest.code
    if isinstance(exponent, Literal) and exponent.value <= ufuncs.MAX_MULTIPLIED_POWER:
        return functools.reduce(functools.partial(nest.checked, "multiply"), [base] * int(exponent.value), ONE)
    if base == literal(2):
        nest.check(code("below", exponent, 63))
        return code("left_shift", 1, exponent)
    nest.check(code("greater_equal", exponent, 0))
    if base == literal(-1):
        return code("subtract", 1, code("left_shift", code("bitwise_and", exponent, 1), 1))
    size = code.compute(f"{LIBRARY}pow", FLOAT64, code.convert(base, FLOAT64), code.convert(exponent, FLOAT64))
    nest.check(code("less", code("absolute", size), 2.0**62))
    return code("power", base, exponent)


def _on_floats(nest: Nest, op: str, operands: Sequence[Number]) -> Operand:
    code = nest.code
    if op in COMPARISONS:  # Python compares an integer with a float exactly.
        for operand in operands:
            if operand.is_integer:
                _check_exact_in_float(nest, operand.operand)
    floats = [code.convert(operand.operand, FLOAT64) for operand in operands]
    if op in ("divide", "floor_divide", "remainder"):
        divisor = floats[1]
        nest.check(
            literal(divisor.value != 0, DTYPES[bool]) if isinstance(divisor, Literal) else code("not_equal", divisor, 0)
        )
    result = ufuncs.on_reals(nest, op, *floats)
    if op == "power":  # Python raises on overflow and for `0 ** -1`, and gives a complex root of a negative number.
        check_no_math_error(nest, [result], floats)
    return result


def check_no_math_error(nest: Nest, results: Sequence[Operand], operands: Sequence[Operand]) -> None:
    """Have Python resume where it would raise: at a NaN that comes from no NaN, or an infinity from finite numbers."""
    code = nest.code
    is_finite = code.all(*[code("isfinite", result) for result in results])
    with code.body() as unusual:
        had_nan = code("invert", code.all(*[code("equal", x, x) for x in operands]))
        has_no_nan = code.all(*[code("equal", x, x) for x in results])
        were_finite = code.all(*[code("isfinite", x) for x in operands])
        nest.check(code("bitwise_or", had_nan, code.all(has_no_nan, code("invert", were_finite))))
    code.emit(If(is_finite, (), tuple(unusual), is_usual=True))


def _on_complex(nest: Nest, op: str, operands: Sequence[Number]) -> tuple[Operand, ...]:
    if op == "power":
        raise Unsupported("a serial kernel has no complex powers but squares")
    if op == "divide":
        nest.check(truth(nest, operands[1]))
    parts = [part for operand in operands for part in operand.parts]
    results = ufuncs.on_complex(nest, op, *parts)
    if op in ("square", "absolute"):  # Python raises on overflow.
        nest.check(nest.code.all(*[nest.code("isfinite", result) for result in results]))
    return results
