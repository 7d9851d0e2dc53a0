"""Has the rules for the built-ins and the functions of `math` and `cmath` that take single numbers.

A *rule* takes the nest and a call's arguments, and returns its result. It raises `Unsupported` for what it cannot take.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

from exprc.ir.graph.dtypes import FLOAT64, INT64
from exprc.ir.serial.builder import literal
from exprc.ir.serial.kernel import LIBRARY, Block, Forever, If, Leave, Operand, Set
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.scalars import operators, ufuncs
from exprc.tracing.nests.scalars.conversions import as_index, as_number, cast, convert
from exprc.tracing.nests.values import DTYPES, Number, Tuple, Unsupported, Value, integer

Rule = Callable[..., Value]


def _float(nest: Nest, value: Value) -> Operand:
    return nest.code.convert(as_number(value).operand, FLOAT64)


def _real_function(op: str, arity: int = 1) -> Rule:
    def rule(nest: Nest, *arguments: Value) -> Value:
        if len(arguments) != arity:
            raise Unsupported(f"it calls {op} with {len(arguments)} arguments")
        operands = [_float(nest, argument) for argument in arguments]
        result = ufuncs.on_reals(nest, op, *operands)
        if op == "sqrt":
            nest.check(nest.code("invert", nest.code("less", operands[0], 0)))
        elif op not in ("fabs", "copysign", "arctan", "arctan2", "tanh", "erf", "cbrt"):  # These never raise.
            operators.check_no_math_error(nest, [result], operands)
        return Number(float, (result,))

    return rule


def _log(nest: Nest, x: Value, base: Value | None = None, /) -> Value:
    logs = [as_number(_real_function("log")(nest, each)) for each in (x, base) if each]
    return logs[0] if base is None else operators.operate(nest, "Div", logs)


def _rounding(op: str) -> Rule:
    def rule(nest: Nest, x: Value, /) -> Value:
        number = as_number(x)
        if number.kind in (int, bool):
            return cast(nest, number, int)
        if number.operand.dtype.kind != "f" or (op == "trunc" and not issubclass(number.kind, float)):
            raise Unsupported("it rounds one of NumPy's integers")
        return convert(nest, Number(float, (nest.code(op, _float(nest, x)),)), int)

    return rule


def _test(op: str) -> Rule:
    return lambda nest, x, /: Number(bool, (nest.code(op, _float(nest, x)),))


def _scaled(factor: float) -> Rule:
    return lambda nest, x, /: Number(float, (nest.code("multiply", _float(nest, x), factor),))


def _conversion(kind: type) -> Rule:
    def rule(nest: Nest, x: Value, /) -> Value:
        number = as_number(x)
        is_wrapping = kind is not int and number.kind is not int and number.is_integer  # NumPy's integers wrap.
        return cast(nest, number, kind) if is_wrapping else convert(nest, number, kind)

    return rule


def _complex(nest: Nest, real: Value, imaginary: Value | None = None, /) -> Value:
    if imaginary is None:
        return cast(nest, as_number(real), complex)
    return Number(complex, (_float(nest, real), _float(nest, imaginary)))


def _complex_function(op: str) -> Rule:
    """Return the rule for a function of `cmath`. Python resumes at infinities and NaNs, where it often raises."""

    def rule(nest: Nest, *arguments: Value) -> Value:
        if len(arguments) != 1:
            raise Unsupported(f"it calls cmath.{op} with {len(arguments)} arguments")
        parts = cast(nest, as_number(arguments[0]), complex).parts
        results = ufuncs.on_complex(nest, op, *parts)
        nest.check(nest.code.all(*[nest.code("isfinite", part) for part in (*parts, *results)]))
        return Number(complex, results)

    return rule


def _divmod(nest: Nest, a: Value, b: Value, /) -> Value:
    return Tuple(tuple([operators.operate(nest, name, [as_number(a), as_number(b)]) for name in ("FloorDiv", "Mod")]))


def _gcd(nest: Nest, a: Value, b: Value, /) -> Value:
    code = nest.code
    sizes = [operators.operate(nest, "abs", [integer(as_index(nest, each))]).operand for each in (a, b)]
    larger, smaller, done = *map(code.variable, sizes), code.number()
    with code.body() as step:
        dividend, divisor = code.get(larger), code.get(smaller)
        code.emit(If(code("equal", divisor, 0), (Leave(done),)))
        code.emit(Set(larger, divisor))
        code.emit(Set(smaller, code("fmod", dividend, divisor)))
    code.emit(Block(done, (Forever(tuple(step)),)))
    return integer(code.get(larger))


def _isqrt(nest: Nest, x: Value, /) -> Value:
    code, number = nest.code, as_index(nest, x)
    nest.check(code("below", number, literal(2**52)))  # Below this, a rounded root never reaches the next integer.
    return integer(code.compute("truncate", INT64, code("sqrt", code.convert(number, FLOAT64))))


def _erfc(nest: Nest, x: Value, /) -> Value:
    return Number(float, (nest.code.compute(f"{LIBRARY}erfc", FLOAT64, _float(nest, x)),))


RULES: dict[Any, Rule] = {
    **{
        getattr(math, name): _real_function(op, 2 if name in ("atan2", "pow", "fmod", "hypot") else 1)
        for op, name in ufuncs.LIBRARY_NAMES.items()
    },
    **{getattr(cmath, op): _complex_function(op) for op in ufuncs.COMPLEX_FUNCTIONS},
    math.sqrt: _real_function("sqrt"),
    math.fabs: _real_function("fabs"),
    math.copysign: _real_function("copysign", 2),
    math.log: _log,
    math.erfc: _erfc,
    math.floor: _rounding("floor"),
    math.ceil: _rounding("ceil"),
    math.trunc: _rounding("trunc"),
    math.isnan: _test("isnan"),
    math.isinf: _test("isinf"),
    math.isfinite: _test("isfinite"),
    math.radians: _scaled(math.pi / 180),
    math.degrees: _scaled(180 / math.pi),
    math.gcd: _gcd,
    math.isqrt: _isqrt,
    **{kind: _conversion(kind) for kind in DTYPES},
    complex: _complex,
    round: _rounding("rint"),
    divmod: _divmod,
}
