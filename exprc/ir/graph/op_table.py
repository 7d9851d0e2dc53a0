"""The op table: one row for each elementwise op. Everything else about an op is derived from its row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from exprc.ir.graph import composites
from exprc.ir.graph import expansions as expand
from exprc.ir.graph.derivatives import DERIVATIVES, Derivative
from exprc.ir.graph.dtypes import BOOL, FLOAT64, INT64, UINT32, UINT64, DType, from_stand_in, numpy_stand_in
from exprc.ir.graph.types import TensorType

# From the operands' types to the dtypes that they are converted to, followed by the result's.
# Raises TypeError if the op is not defined for them.
Rule: TypeAlias = Callable[[Sequence[TensorType]], tuple[DType, ...]]

COSTLY = 12  # the cost of a transcendental, in additions
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    arity: int
    rule: Rule
    meaning: Callable[..., Any]  # on NumPy arrays of the dtypes that `rule` gives
    expansion: expand.Expansion | None = None
    cost: int = 1
    exact: bool = True  # whether floats get NumPy's bits, and not just 3 ULP
    domain: tuple[float, float] = (-50, 50)  # where tests sample most

    @property
    def derivative(self) -> Derivative:
        """Every op that can give a float has one."""
        return DERIVATIVES[self.name]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Op:
    return OPS[name]


def rule_of(ufunc: np.ufunc) -> Rule:
    outs = [None] * ufunc.nout

    def rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
        python = {"f": float, "i": int, "u": int}
        only_weak = all(operand.weak for operand in operands)
        given = [
            python[operand.dtype.kind] if operand.weak and not only_weak else numpy_stand_in(operand.dtype)
            for operand in operands
        ]
        return tuple([from_stand_in(x, [y.dtype for y in operands]) for x in ufunc.resolve_dtypes((*given, *outs))])

    return rule


def promote(operands: Sequence[TensorType]) -> DType:
    """The dtype that NumPy would hold all of these in."""
    strong = {numpy_stand_in(x.dtype) for x in operands if not x.weak}
    weak = [0.0 if kind == "f" else 0 for kind in {x.dtype.kind for x in operands if x.weak}]
    return from_stand_in(np.result_type(*strong, *weak), [operand.dtype for operand in operands])


def _compare_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    # A Python integer compares exactly, whatever its size, and its value must not shape the code.
    if any(x.weak for x in operands) and all(x.dtype.is_integer for x in operands):
        return (*(UINT64 if x.dtype is UINT64 else INT64 for x in operands), BOOL)
    return rule_of(np.less)(operands)


def _where_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    dtype = promote(operands[1:])
    return BOOL, dtype, dtype, dtype


def _in_float64(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(function(x.astype(FLOAT64.numpy))).astype(x.dtype)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _reciprocal(x: Any) -> Any:
    """For an integer 0, NumPy's result depends on the CPU. Ours is 0, as for any zero divisor."""
    return np.reciprocal(x) if x.dtype.kind == "f" else np.where(x == 0, x, np.reciprocal(x))


def _random_bits(counter: Any, key: Any) -> Any:
    def words(wide: Any) -> list[Any]:
        return [np.atleast_1d(part).astype(np.uint32) for part in (wide, wide >> 32)]

    keys = words(key)
    keys.append(keys[0] ^ keys[1] ^ np.uint32(expand.THREEFRY_PARITY))
    x, y = (word + keys[number] for number, word in enumerate(words(counter)))
    for number in range(expand.THREEFRY_ROUNDS):
        turn, injection = expand.THREEFRY_ROTATIONS[number % 8], number // 4 + 1
        x = x + y
        y = x ^ (y << turn | y >> 32 - turn)
        if number % 4 == 3:
            x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + injection
    return y.reshape(np.broadcast_shapes(np.shape(counter), np.shape(key)))


def _ufunc(name: str, expansion: expand.Expansion | None = None, **details: Any) -> Op:
    ufunc = getattr(np, name)
    return Op(name, ufunc.nin, rule_of(ufunc), ufunc, expansion, **details)


def _transcendental(name: str, **details: Any) -> Op:
    return _ufunc(name, cost=COSTLY, exact=False, **details)


def _composite(name: str, **details: Any) -> Op:
    return _ufunc(name, getattr(composites, name), cost=2 * COSTLY, exact=False, **details)


def _comparison(name: str) -> Op:
    return Op(name, 2, _compare_rule, getattr(np, name), expand.comparison(name))


_ROWS = (
    _ufunc("add", expand.on_bool("bitwise_or")),
    _ufunc("subtract"),
    _ufunc("multiply", expand.on_bool("bitwise_and")),
    _ufunc("divide", cost=5),
    _ufunc("floor_divide", expand.floor_divide, cost=COSTLY),
    _ufunc("remainder", expand.remainder, cost=COSTLY),
    _ufunc("fmod", expand.fmod, cost=COSTLY),
    # C's integer division, except that a zero divisor gives 0 and overflow wraps.
    Op("quotient", 2, rule_of(np.left_shift), lambda a, b: (a - np.fmod(a, b)) // b, cost=5),
    _transcendental("power", domain=(-8, 8)),
    _ufunc("negative"),
    _ufunc("positive", lambda make, dtype, x: x),
    _ufunc("absolute", expand.absolute),
    _ufunc("fabs", lambda make, dtype, x: make("absolute", x)),
    _ufunc("sign", expand.sign),
    _ufunc("copysign"),
    _ufunc("signbit", lambda make, dtype, x: make("less", make("copysign", 1, x), 0)),
    _ufunc("square", lambda make, dtype, x: make("multiply", x, x)),
    Op("reciprocal", 1, rule_of(np.reciprocal), _reciprocal, expand.reciprocal, cost=5),
    _ufunc("sqrt", cost=5, domain=(0, 1e6)),
    # The square root that ends a norm. It differs only in its derivative, which is 0 at the norm's corner.
    Op("norm_root", 1, rule_of(np.sqrt), np.sqrt, lambda make, dtype, x: make("sqrt", x), cost=5, domain=(0, 1e6)),
    Op(
        "rsqrt",
        1,
        rule_of(np.sqrt),
        lambda x: 1 / np.sqrt(x),
        lambda make, dtype, x: make("divide", 1, make("sqrt", x)),
        cost=10,
        domain=(0, 1e6),
    ),
    *(_transcendental(name) for name in ("exp", "exp2", "expm1", "sin", "cos", "tan")),
    *(_transcendental(name, domain=(0, 1e3)) for name in ("log", "log2", "log10")),
    _transcendental("log1p", domain=(-1, 10)),
    _transcendental("tanh", domain=(-10, 10)),
    *(_composite(name, domain=(-1, 1)) for name in ("arcsin", "arccos", "arctanh")),
    *(_composite(name, domain=(-5, 5)) for name in ("arctan", "arctan2", "sinh", "cosh", "arcsinh", "hypot", "cbrt")),
    _composite("arccosh", domain=(1, 5)),
    Op("erf", 1, rule_of(np.exp), _in_float64(np.vectorize(math.erf, "d")), None, COSTLY, False, (-5, 5)),
    Op("sigmoid", 1, rule_of(np.exp), _in_float64(_sigmoid), None, COSTLY, False),
    *(_ufunc(name, expand.unless_float) for name in ("floor", "ceil", "trunc", "rint")),
    _ufunc("isnan", lambda make, dtype, x: make("not_equal", x, x)),
    _ufunc("isinf", expand.isinf),
    _ufunc("isfinite", expand.isfinite),
    _ufunc("maximum", expand.on_bool("bitwise_or")),
    _ufunc("minimum", expand.on_bool("bitwise_and")),
    _ufunc("fmax", expand.ignoring_nan("maximum")),
    _ufunc("fmin", expand.ignoring_nan("minimum")),
    *map(_comparison, COMPARISONS),
    *map(_ufunc, ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")),
    *(_ufunc(f"logical_{name}", expand.logical(f"bitwise_{name}")) for name in ("and", "or", "xor")),
    _ufunc("logical_not", expand.logical("invert")),
    Op("where", 3, _where_rule, np.where),
    Op("random_bits", 2, lambda operands: (UINT64, UINT64, UINT32), _random_bits, expand.random_bits, cost=60),
)

OPS = {op.name: op for op in _ROWS}


def identity(op: str, dtype: DType) -> float:
    """What a fold by `op` starts from."""
    least, greatest = (-math.inf, math.inf) if dtype.kind == "f" else dtype.limits
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[op]
