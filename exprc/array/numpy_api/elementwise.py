"""Holds the formulas of the ufuncs and other elementwise functions that are not rows of the op table themselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.builder import ExprBuilder, holds_floats
from exprc.array.mutation import write_output
from exprc.array.numbers import TracedNumber
from exprc.array.numpy_api.refusals import shape_depends_on_data, unsupported
from exprc.array.numpy_api.table import Decorated, FormulaTable
from exprc.array.operands import is_expr, node_of
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders.elementwise import check_fits, promote_to
from exprc.ir.graph.dtypes import INT32
from exprc.ir.graph.elementwise.dtype_rules import promote, rule_of

if TYPE_CHECKING:
    from exprc.array.expr import Expr

formulas = FormulaTable()

# Ufuncs


def _implements_ufunc(*ufuncs: np.ufunc) -> Callable[[Decorated], Decorated]:
    """Return a decorator like `implements`, whose formula gets its operands in the dtypes of NumPy's own loop."""

    def enter(formula: Decorated) -> Decorated:
        @formulas.implements(*ufuncs)
        def call_with_loop_dtypes(build: ExprBuilder, *operands: Any) -> Any:
            nodes = [node_of(operand) for operand in operands]
            try:
                dtypes = rule_of(ufuncs[0])([node.type for node in nodes])
            except TypeError:
                names = " and ".join(node.dtype.name for node in nodes)
                raise DTypeError("dtype-conflict", f"{ufuncs[0].__name__} is not defined for {names}.") from None
            conversions = list(zip(nodes, dtypes, strict=False))  # The dtypes end with the result's.
            for node, dtype in conversions:
                check_fits(node, dtype)
            return formula(build, *[build.from_node(promote_to(node, dtype)) for node, dtype in conversions])

        return formula

    return enter


_implements_ufunc(np.deg2rad, np.radians)(lambda build, x: x * (math.pi / 180))
_implements_ufunc(np.rad2deg, np.degrees)(lambda build, x: x * (180 / math.pi))
_implements_ufunc(np.divmod)(lambda build, a, b: divmod(a, b))
_implements_ufunc(np.float_power)(lambda build, base, exponent: build.power(base, exponent))


@_implements_ufunc(np.heaviside)
def _heaviside(build: ExprBuilder, x: Expr, at_zero: Expr) -> Expr:
    return build.select(x == 0, at_zero, build.select(x < 0, 0, build.sign(x)))


@_implements_ufunc(np.modf)
def _modf(build: ExprBuilder, x: Expr) -> tuple[Expr, Expr]:
    x = build.rounded(x)
    fraction = build.select(build.isinf(x), 0, x - build.trunc(x))
    return build.op("copysign", fraction, x), build.trunc(x)


def _negative_distance(build: ExprBuilder, a: Expr, b: Expr) -> Expr:
    """Return `-abs(a - b)`, but zero between equal infinities."""
    return build.select(a == b, 0, -abs(a - b))


@_implements_ufunc(np.logaddexp)
def _logaddexp(build: ExprBuilder, a: Expr, b: Expr) -> Expr:
    return build.maximum(a, b) + build.log1p(build.exp(_negative_distance(build, a, b)))


@_implements_ufunc(np.logaddexp2)
def _logaddexp2(build: ExprBuilder, a: Expr, b: Expr) -> Expr:
    return build.maximum(a, b) + build.log1p(build.exp2(_negative_distance(build, a, b))) * math.log2(math.e)


def _finfo(x: Expr) -> Any:
    import ml_dtypes  # Its `finfo` knows NumPy's types too.

    return ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]


@_implements_ufunc(np.ldexp)
def _ldexp(build: ExprBuilder, x: Expr, exponent: Expr) -> Expr:
    """Multiply by three powers of two, none of which overflows. The last is the largest, so that it alone rounds."""
    limit = 1022 if x.dtype == np.float64 else 126
    remaining = build.promote(exponent.clip(-3 * limit, 3 * limit), INT32)
    parts = []
    for _ in range(3):
        parts.append(remaining.clip(-limit, limit))
        remaining = remaining - parts[-1]
    for part in reversed(parts):
        x = x * build.exp2(build.promote(part, x.dtype))
    return x


@_implements_ufunc(np.frexp)
def _frexp(build: ExprBuilder, x: Expr) -> tuple[Expr, Expr]:
    """Guess the exponent from the logarithm, which may round across a power of two, and then correct the guess."""
    x = build.rounded(x)
    is_ordinary = build.isfinite(x) & (x != 0)
    guess = build.promote(build.floor(build.log2(build.select(is_ordinary, abs(x), 0.5))), INT32) + 1
    fraction = build.promote(abs(_ldexp(build, x, -guess)), x._node.dtype.arithmetic)
    exponent = build.select(is_ordinary, guess + (fraction >= 1) - (fraction < 0.5), 0)
    return _ldexp(build, x, -exponent), exponent


def _ulp(build: ExprBuilder, x: Expr, toward_zero: Any) -> Expr:
    """Return the distance to the next float away from zero, or toward it where `toward_zero` holds."""
    limits = _finfo(x)
    fraction, exponent = _frexp(build, x)
    exponent = build.select(x == 0, limits.minexp, exponent - (toward_zero & (abs(fraction) == 0.5)))
    last_bit = build.maximum(exponent - 1, limits.minexp) - limits.nmant
    return build.strong(_ldexp(build, build.promote(1, x.dtype), last_bit))


@_implements_ufunc(np.nextafter)
def _nextafter(build: ExprBuilder, x: Expr, goal: Expr) -> Expr:
    x = build.rounded(x)
    toward_zero = (x != 0) & ((x < goal) == (x < 0))
    moved = x + build.select(x < goal, _ulp(build, x, toward_zero), -_ulp(build, x, toward_zero))
    moved = build.select(build.isinf(x), float(_finfo(x).max), moved)
    zero = np.zeros((), x.dtype)
    if not np.signbit(np.nextafter(zero, -zero)):  # Before 2.5, NumPy gives `x` for equal operands of float16.
        goal = build.select(x == goal, x, goal)
    signed = build.op("copysign", moved, build.select(x == 0, goal, x))
    return build.select((x == goal) | build.isnan(goal), goal, signed)


@_implements_ufunc(np.spacing)
def _spacing(build: ExprBuilder, x: Expr) -> Expr:
    if x._node.dtype.is_narrow:
        raise unsupported(f"np.spacing of {x.dtype}")
    step = _ulp(build, x, False)
    return (x + build.select(x < 0, -step, step)) - x


@formulas.implements(np.bitwise_count)
def _bitwise_count(build: ExprBuilder, x: Any) -> Expr:
    """Add neighbouring fields of 1, 2, 4, … bits, until one field holds the count."""
    if holds_floats(x):
        bits = build.op("invert", x)  # This raises the error for a bitwise op on floats.
    else:
        bits = build.promote(abs(build.expr_of(x)), f"u{build.expr_of(x).dtype.itemsize}")
    width = 1
    while width < 8 * bits.dtype.itemsize:
        lower_fields = (256**bits.dtype.itemsize - 1) // (2**width + 1)  # 0x55…, 0x33…, 0x0f…
        bits = (bits & lower_fields) + ((bits >> width) & lower_fields)
        width *= 2
    return build.promote(bits, np.uint8)


# Other functions


@formulas.implements(np.where)
def _where(build: ExprBuilder, condition: Any, *choices: Any) -> Expr:
    if not choices:
        raise shape_depends_on_data("np.where with one argument")
    return build.as_array(build.strong(build.select(condition, *choices)))


@formulas.implements(np.select)
def _select(build: ExprBuilder, condlist: Any, choicelist: Any, default: Any = 0) -> Expr:
    if len(condlist) != len(choicelist):
        raise ArgumentError("count-mismatch", f"there are {len(condlist)} conditions and {len(choicelist)} choices.")
    dtype = promote([node_of(choice).type for choice in (*choicelist, default)])
    result = build.promote(default, dtype.name)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = build.select(condition, choice, result)
    return build.strong(result)


@formulas.implements(np.clip)
def _clip(
    build: ExprBuilder,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Expr:
    clipped = build.strong(a).clip(min if a_min is None else a_min, max if a_max is None else a_max)
    return clipped if out is None else write_output(out, clipped)


@formulas.implements(np.nan_to_num)
def _nan_to_num(
    build: ExprBuilder, x: Expr, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expr:
    if isinstance(copy, str):
        raise unsupported(f"np.nan_to_num with copy={copy!r}", "Write True or False.")
    result = x.copy()
    if x._node.dtype.is_complex:
        parts = [_nan_to_num(build, part, True, nan, posinf, neginf) for part in (x.real, x.imag)]
        result = build.op("from_parts", *parts)
    elif holds_floats(x):
        largest = float(_finfo(x).max)
        cases = ((build.isnan(x), nan, 0.0), (x == np.inf, posinf, largest), (x == -np.inf, neginf, -largest))
        for is_special, replacement, default in cases:
            value = build.promote(default if replacement is None else replacement, x.dtype)
            result = build.select(is_special, value, result)
        if result.shape != x.shape:
            raise ShapeError("shape-conflict", f"what replaces NaN and infinities does not broadcast to {x.shape}.")
    if copy:
        return result
    x[...] = result
    return x


@formulas.implements(np.isclose)
def _isclose(build: ExprBuilder, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    b = build.expr_of(b) if holds_floats(b) else build.expr_of(b) * 1.0
    is_within_tolerance = abs(a - b) <= atol + rtol * abs(b)
    is_close: Expr = (is_within_tolerance & build.isfinite(b)) | (b == a)
    return is_close | (build.isnan(a) & build.isnan(b)) if equal_nan else is_close


@formulas.implements(np.array_equal)
def _array_equal(build: ExprBuilder, a1: Any, a2: Any) -> Expr | bool:
    return build.strong(a1).shape == build.strong(a2).shape and (build.strong(a1) == a2).all()


@formulas.implements(np.sinc)
def _sinc(build: ExprBuilder, x: Expr) -> Expr:
    angle = build.select(x == 0, 1, x * math.pi)
    return build.select(x == 0, 1, build.sin(angle) / angle)


@formulas.implements(np.polyval)
def _polyval(build: ExprBuilder, p: Any, x: Any) -> Expr:
    x = build.strong(x)
    total = build.full(x.shape, 0, x.dtype)
    for coefficient in build.strong(p):
        total = total * x + coefficient
    return total


@formulas.implements(np.result_type)
def _result_type(build: ExprBuilder, *arrays_and_dtypes: Any) -> np.dtype[Any]:
    def stand_in(value: Any) -> Any:
        """Return something that NumPy promotes in the same way as `value`."""
        if type(value) is TracedNumber:
            return type(value._value)() if node_of(value).type.weak else build.expr_of(value).dtype
        return value.dtype if is_expr(value) else value

    return np.result_type(*map(stand_in, arrays_and_dtypes))


formulas.implements(np.allclose)(lambda build, *args, **kwargs: _isclose(build, *args, **kwargs).all())
formulas.implements(np.isposinf)(lambda build, x: x == np.inf)
formulas.implements(np.isneginf)(lambda build, x: x == -np.inf)
formulas.implements(np.round, np.around)(lambda build, a, decimals=0: a.round(decimals))
formulas.implements(np.fix)(lambda build, x: build.trunc(x))
formulas.implements(np.astype)(lambda build, x, dtype, *, copy=True: x.astype(dtype, copy=copy))
formulas.implements(np.copy)(lambda build, a, order="C": a.copy(order))
