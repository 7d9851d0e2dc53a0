"""Ufuncs and other elementwise functions that are short formulas of the op table's rows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from exprc.array import functions as f
from exprc.array import mutation
from exprc.array.expr import Expr, node_of, operand_of
from exprc.array.functions import expr_of
from exprc.array.numbers import TracedNumber
from exprc.array.numpy_api.dispatch import into
from exprc.array.numpy_api.table import implements, shape_depends_on_data, unsupported
from exprc.errors import ArgumentError, DTypeError, ShapeError
from exprc.ir.builders.elementwise import apply, check_fits, promote_to
from exprc.ir.graph.dtypes import FLOAT64, INT32, as_dtype
from exprc.ir.graph.elementwise.dtype_rules import promote, rule_of


def as_type(x: Any, dtype: Any) -> Expr:
    """Converts as NumPy does on its own, so a narrow float keeps the precision of its arithmetic."""
    return Expr(promote_to(node_of(x), as_dtype(dtype)))


def strong(x: Any) -> Expr:
    """What a NumPy function makes of an argument: even a Python number then has a dtype of its own."""
    return as_type(x, expr_of(x).dtype)


def inexact(x: Any) -> Expr:
    return as_type(x, expr_of(x).dtype if holds_floats(x) else FLOAT64)


def holds_floats(x: Any) -> bool:
    return node_of(x).dtype.kind == "f"


def op(name: str, *operands: Any) -> Expr:
    return Expr(apply(name, *map(operand_of, operands)))


def _ufunc(*ufuncs: np.ufunc) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The formula gets its operands in the dtypes of NumPy's own loop."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        def converting(*operands: Any) -> Any:
            nodes = [node_of(x) for x in operands]
            try:
                dtypes = rule_of(ufuncs[0])([node.type for node in nodes])
            except TypeError:
                names = " and ".join(node.dtype.name for node in nodes)
                raise DTypeError("dtype-conflict", f"{ufuncs[0].__name__} is not defined for {names}.") from None
            typed = list(zip(nodes, dtypes, strict=False))
            for node, dtype in typed:
                check_fits(node, dtype)
            return formula(*[Expr(promote_to(node, dtype)) for node, dtype in typed])

        implements(*ufuncs)(converting)
        return formula

    return register


_ufunc(np.deg2rad, np.radians)(lambda x: x * (math.pi / 180))
_ufunc(np.rad2deg, np.degrees)(lambda x: x * (180 / math.pi))
_ufunc(np.conjugate)(Expr.copy)
_ufunc(np.divmod)(divmod)
_ufunc(np.float_power)(f.pow)
_ufunc(np.heaviside)(lambda x, at_zero: f.select(x == 0, at_zero, f.select(x < 0, 0, f.sign(x))))
_ufunc(np.modf)(lambda x: (op("copysign", f.select(f.isinf(x), 0, x - f.trunc(x)), x), f.trunc(x)))


def _gap(a: Expr, b: Expr) -> Expr:
    """Zero also between equal infinities."""
    return f.select(a == b, 0, -abs(a - b))


_ufunc(np.logaddexp)(lambda a, b: f.max(a, b) + f.log1p(f.exp(_gap(a, b))))
_ufunc(np.logaddexp2)(lambda a, b: f.max(a, b) + f.log1p(f.exp2(_gap(a, b))) * math.log2(math.e))


def _limits(x: Expr) -> Any:
    import ml_dtypes  # its `finfo` knows NumPy's types too

    return ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]


@_ufunc(np.ldexp)
def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """In three steps, none of whose factors overflows. The last is the largest, so that it alone rounds."""
    most = 1022 if x.dtype == np.float64 else 126
    rest, factors = as_type(exponent.clip(-3 * most, 3 * most), INT32), []
    for _ in range(3):
        factors.append(rest.clip(-most, most))
        rest = rest - factors[-1]
    for factor in reversed(factors):
        x = x * f.exp2(as_type(factor, x.dtype))
    return x


@_ufunc(np.frexp)
def _frexp(x: Expr) -> tuple[Expr, Expr]:
    is_ordinary = f.isfinite(x) & (x != 0)
    guess = as_type(f.floor(f.log2(f.select(is_ordinary, abs(x), 0.5))), INT32) + 1  # the logarithm may round across
    size = as_type(abs(_ldexp(x, -guess)), x._node.dtype.arithmetic)
    exponent = f.select(is_ordinary, guess + (size >= 1) - (size < 0.5), 0)
    return _ldexp(x, -exponent), exponent


def _step(x: Expr, inward: Any) -> Expr:
    """The distance to the next float away from zero, or where `inward` holds toward it."""
    limits, (fraction, exponent) = _limits(x), _frexp(x)
    exponent = f.select(x == 0, limits.minexp, exponent - (inward & (abs(fraction) == 0.5)))
    return strong(_ldexp(as_type(1, x.dtype), f.max(exponent - 1, limits.minexp) - limits.nmant))


@_ufunc(np.nextafter)
def _nextafter(x: Expr, goal: Expr) -> Expr:
    inward = (x != 0) & ((x < goal) == (x < 0))
    moved = x + f.select(x < goal, _step(x, inward), -_step(x, inward))
    moved = f.select(f.isinf(x), float(_limits(x).max), moved)
    zero = np.zeros((), x.dtype)
    if not np.signbit(np.nextafter(zero, -zero)):  # as for float16 before NumPy 2.5
        goal = f.select(x == goal, x, goal)
    return f.select((x == goal) | f.isnan(goal), goal, op("copysign", moved, f.select(x == 0, goal, x)))


@_ufunc(np.spacing)
def _spacing(x: Expr) -> Expr:
    if x._node.dtype.is_narrow:
        raise unsupported(f"np.spacing of {x.dtype}")
    step = _step(x, False)
    return (x + f.select(x < 0, -step, step)) - x


@implements(np.bitwise_count)
def _bitwise_count(x: Any) -> Expr:
    bits = op("invert", x) if holds_floats(x) else as_type(abs(expr_of(x)), f"u{expr_of(x).dtype.itemsize}")
    width = 1
    while width < 8 * bits.dtype.itemsize:
        lower = (256**bits.dtype.itemsize - 1) // (2**width + 1)
        bits, width = (bits & lower) + (bits >> width & lower), 2 * width
    return as_type(bits, np.uint8)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Expr:
    if not choices:
        raise shape_depends_on_data("np.where with one argument")
    return mutation.Array(strong(f.select(condition, *choices))._node)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Expr:
    if len(condlist) != len(choicelist):
        raise ArgumentError("count-mismatch", f"there are {len(condlist)} conditions and {len(choicelist)} choices.")
    default = as_type(default, promote([node_of(x).type for x in (*choicelist, default)]).name)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = f.select(condition, choice, default)
    return strong(default)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Expr:
    clipped = strong(a).clip(min if a_min is None else a_min, max if a_max is None else a_max)
    return clipped if out is None else into(out, clipped)


@implements(np.nan_to_num)
def _nan_to_num(x: Expr, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if isinstance(copy, str):
        raise unsupported(f"np.nan_to_num with copy={copy!r}", "Write True or False.")
    result = x.copy()
    if holds_floats(x):
        largest = float(_limits(x).max)
        for special, filler, default in ((f.isnan(x), nan, 0), (x == np.inf, posinf, 1), (x == -np.inf, neginf, -1)):
            result = f.select(special, as_type(default * largest if filler is None else filler, x.dtype), result)
        if result.shape != x.shape:
            raise ShapeError("shape-conflict", f"what replaces NaN and infinities does not broadcast to {x.shape}.")
    if not copy:
        x[...] = result
    return result if copy else x


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    b = expr_of(b) * 1.0
    close: Expr = (abs(a - b) <= atol + rtol * abs(b)) & f.isfinite(b) | (b == a)
    return close | f.isnan(a) & f.isnan(b) if equal_nan else close


@implements(np.sinc)
def _sinc(x: Expr) -> Expr:
    angle = f.select(x == 0, 1, x * math.pi)
    return f.select(x == 0, 1, f.sin(angle) / angle)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Expr:
    x = strong(x)
    return functools.reduce(lambda total, term: total * x + term, strong(p), f.zeros(x.shape, x.dtype))


implements(np.allclose)(lambda *args, **kwargs: _isclose(*args, **kwargs).all())
implements(np.array_equal)(lambda a1, a2: strong(a1).shape == strong(a2).shape and (strong(a1) == a2).all())
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
implements(np.round, np.around)(Expr.round)
implements(np.fix)(f.trunc)
implements(np.real)(lambda val: val)
implements(np.imag)(lambda val: f.zeros(val.shape, val.dtype))
implements(np.astype)(Expr.astype)
implements(np.copy)(Expr.copy)
implements(np.iscomplexobj)(lambda x: False)
implements(np.isrealobj)(lambda x: True)


@implements(np.result_type)
def _result_type(*given: Any) -> np.dtype[Any]:
    def described(x: Any) -> Any:
        return 0.0 if type(x) is TracedNumber and node_of(x).type.weak else expr_of(x).dtype

    return np.result_type(*[described(x) if isinstance(x, Expr | TracedNumber) else x for x in given])
