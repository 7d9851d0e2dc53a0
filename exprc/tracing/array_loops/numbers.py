"""Gives Python's arithmetic on the numbers that change from trip to trip, such as a loop's counter, a formula.

Such a *symbolic* number is a traced number without a source, whose node is weak. Where Python would raise, or an
integer could outgrow 64 bits, the formula comes with a condition, and Python runs the trip on which that does not hold.
"""

from __future__ import annotations

import cmath
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.expr import Expr
from exprc.array.numbers import TracedNumber, imaginary_part, is_symbolic, real_part, revealed
from exprc.ir.builders.complex_numbers import on_each_part
from exprc.ir.builders.control_flow import as_weak
from exprc.ir.builders.elementwise import apply, cast, power, scalar
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BOOL, COMPLEX128, FLOAT64, INT64
from exprc.ir.graph.nodes import Node, topological
from exprc.tracing.array_calls import operations
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.proxies import LazyArray, to_real

if TYPE_CHECKING:
    from exprc.tracing.array_loops.trips import Trip
    from exprc.tracing.tracer import Tracer

LIMIT = 2**62 - 1  # No symbolic integer is larger, so that the sum of two fits 64 bits.
MAX_TRIPS = 2**52  # A loop would take years to make more.
# A carried integer starts within half of `MAX_CARRIED`. Steps of up to `MAX_STEP` then never take it past that.
MAX_CARRIED, MAX_STEP = 2**61, 2**8
_EXACT_IN_FLOAT = 2**53

_ARITHMETIC = {operator.add: "add", operator.sub: "subtract", operator.mul: "multiply"}
_DIVISIONS = {operator.truediv: "divide", operator.floordiv: "floor_divide", operator.mod: "remainder"}
_UNARY: dict[Any, str] = {operator.neg: "negative", operator.pos: "positive", abs: "absolute", operator.abs: "absolute"}
_BITWISE = {operator.and_: "bitwise_and", operator.or_: "bitwise_or", operator.xor: "bitwise_xor"}
_COMPARISONS = {
    operator.lt: "less",
    operator.le: "less_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
    operator.eq: "equal",
    operator.ne: "not_equal",
}
_TO_INTEGERS: dict[Any, str] = {
    int: "trunc",
    math.trunc: "trunc",
    math.floor: "floor",
    math.ceil: "ceil",
    round: "rint",
}
_TESTS: dict[Any, str] = {math.isnan: "isnan", math.isinf: "isinf", math.isfinite: "isfinite"}
_SAME_NAMES = (
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "erf",
)
_MATH = {getattr(math, name): name for name in _SAME_NAMES} | {math.atan: "arctan", math.fabs: "absolute"}


def symbolic(tracer: Tracer, node: Node) -> TracedNumber:
    """Return the number that has this formula, which is one int64, float64 or complex128."""
    number = TracedNumber(tracer.tape, "", {FLOAT64: 1.0, COMPLEX128: 1j}.get(node.dtype, 1), is_data=True)
    number._leaf = as_weak(node)
    return number


def node_of_number(number: Any) -> Node:
    """Return the weak node of one of Python's numbers, which may be traced."""
    if type(number) is not TracedNumber:
        return scalar(int(number) if type(number) is bool else number)
    return number.scalar()


class TripNumbers:
    """This does the arithmetic of one trip, and knows how large each of its integers can be."""

    def __init__(self, trip: Trip, outer: TripNumbers | None) -> None:
        self._trip: Trip = weakref.proxy(trip)  # A cycle would keep dead arrays alive, which would be computed.
        # Each counter has the number of Python's trips, or None, and how many of those it counts as one.
        self.counts: dict[Node, tuple[Any, int]] = dict(outer.counts) if outer else {}
        self.carried: set[Node] = set(outer.carried) if outer else set()

    # Ranges

    def stays_within(self, node: Node, least: int, greatest: int) -> bool:
        """Return whether an integer is sure to. If that follows only from this call's numbers, they get guards."""
        for is_exact in (False, True):
            low, high = self._bounds(node, is_exact)
            if least <= low and high <= greatest:
                return True
        return False

    def _bounds(self, root: Node, is_exact: bool) -> tuple[int, int]:
        known: dict[Node, tuple[int, int]] = {}
        for node in topological([root], without=self.carried):
            operands = [known.get(operand, (-MAX_CARRIED, MAX_CARRIED)) for operand in node.operands]
            known[node] = self._own_bounds(node, operands, is_exact) if node.type.weak else (-LIMIT, LIMIT)
        return known.get(root, (-MAX_CARRIED, MAX_CARRIED))

    def _own_bounds(self, node: Node, operands: Sequence[tuple[int, int]], is_exact: bool) -> tuple[int, int]:
        if node in self.counts:
            count, period = self.counts[node]
            if not is_exact or count is None:
                return 0, MAX_TRIPS
            return 0, (self._bounds(count.scalar(), True)[1] if is_symbolic(count) else revealed(count)) // period - 1
        if node.dtype is not INT64:
            return -LIMIT, LIMIT
        if type(node.value) is int or (is_exact and type(node.value) is TracedNumber and not node.value._is_data):
            return (revealed(node.value),) * 2
        low, high = _bounds_of(node.operation.op.name, operands) if type(node.operation) is ir.Elementwise else _ANY
        return max(low, -LIMIT), min(high, LIMIT)

    def _require_within(self, node: Node, limit: int) -> None:
        if not self.stays_within(node, -limit, limit):
            self._trip.require(apply("less_equal", apply("absolute", node), limit))

    def can_start_carry(self, number: Any, node: Node) -> bool:
        """Return whether a loop inside this trip can start to carry an integer, which has this node."""
        if not is_symbolic(number):
            return bool(-MAX_CARRIED // 2 <= number <= MAX_CARRIED // 2)
        return self.stays_within(node, -MAX_CARRIED - MAX_STEP, MAX_CARRIED + MAX_STEP)

    def require_carriable(self, node: Node) -> None:
        """Require that an integer is one that the next trip can start with."""
        self._require_within(node, MAX_CARRIED + MAX_STEP)

    def require_fit(self, nodes: Sequence[Node]) -> None:
        """Require that each Python integer among the nodes' operands fits the dtype that it takes, as NumPy does."""
        for node in nodes:
            for operand, dtype in zip(node.operands, node.typed.operand_dtypes, strict=False):
                is_narrowed = operand.type.weak and operand.dtype is INT64 and dtype.is_integer and dtype is not INT64
                if not is_narrowed or operand.ndim or type(operand.value) is int:
                    continue
                least, greatest = dtype.limits[0], min(dtype.limits[1], LIMIT)
                if not self.stays_within(operand, least, greatest):
                    self._trip.require(apply("greater_equal", operand, least))
                    self._trip.require(apply("less_equal", operand, greatest))

    # Operations

    def compute(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a pure function of numbers, of which some are symbolic."""
        tracer, kinds = self._trip.tracer, {type(to_real(argument)) for argument in args}
        if function in (min, max) and kinds == {list} and not kwargs:
            return functools.reduce(functools.partial(self._extreme, function), args[0])
        if any(issubclass(kind, np.number | np.bool_) for kind in kinds) and not kwargs:  # NumPy's scalars do it.
            return operations.apply(tracer, function, *map(self.as_array, args))
        formula = self._complex_formula if complex in kinds or function is complex else self._formula
        are_numbers = kinds <= {int, float, complex, bool} and not kwargs
        result = formula(function, [*map(self._node, args)]) if are_numbers else None
        if result is None:
            needs = "needs the value of" if function.__name__ == "_same" else f"calls {name_of(function)} on"
            self._trip.refuse(f"Python {needs} a number that changes from trip to trip")
        return self._trip.decide(result) if result.dtype is BOOL else symbolic(tracer, result)

    def convert(self, function: Any, array: LazyArray) -> Any:
        """Call a function of Python's numbers, such as `float`, on one of NumPy's scalars."""
        node = array._expr._node
        if node.dtype.kind == "f" or function not in _TO_INTEGERS | {operator.index: ""}:
            number = symbolic(self._trip.tracer, cast(cast(node, node.dtype), FLOAT64))
        else:
            number = symbolic(self._trip.tracer, cast(node, INT64))
            self._trip.require(apply("less_equal", node, LIMIT))
            self._trip.require(apply("greater_equal", node, -LIMIT))
        return self.compute(function, [number], {})

    def as_array(self, value: Any) -> Any:
        """Return a lazy array for a symbolic number, which is still weak, and anything else as it is."""
        if not is_symbolic(value):
            return value
        return self._trip.tracer.work.new_lazy(Expr(value.scalar()), is_dsl=False, is_dense=False)

    def _node(self, number: Any) -> Node:
        if type(to_real(number)) is int and not is_symbolic(number) and not -LIMIT <= number <= LIMIT:
            self._trip.refuse("it has an integer that does not fit 64 bits")
        return node_of_number(number)

    def _extreme(self, function: Any, best: Any, other: Any) -> Any:
        compare = operator.lt if function is min else operator.gt
        if {type(to_real(best)), type(to_real(other))} not in ({int}, {float}):
            return other if self._trip.tracer.truth(self._trip.tracer.tape.record(compare, other, best)) else best
        first, second = self._node(best), self._node(other)
        if first.dtype is INT64:
            return symbolic(self._trip.tracer, apply("minimum" if function is min else "maximum", first, second))
        return symbolic(self._trip.tracer, apply("where", apply(_COMPARISONS[compare], second, first), second, first))

    def _formula(self, function: Any, nodes: list[Node]) -> Node | None:
        """Return the result's node, which for a comparison or a test is a bool, or None if it has no formula."""
        are_integers = all(node.dtype is INT64 for node in nodes)
        match nodes:
            case [x] if function is bool:
                return apply("not_equal", x, 0)
            case [x] if function in _UNARY:
                return apply(_UNARY[function], x)
            case [x] if are_integers and (function in _TO_INTEGERS or function is operator.index):
                return x
            case [x] if function in _TO_INTEGERS:
                self._trip.require(apply("less", apply("absolute", x), float(MAX_CARRIED)))
                return cast(apply(_TO_INTEGERS[function], x), INT64)
            case [x] if function is float:
                return _as_float(x)
            case [x] if function in _TESTS:
                return apply(_TESTS[function], _as_float(x))
            case [x] if function in _MATH:
                return self._finite(apply(_MATH[function], _as_float(x)))
            case [a, b] if function in _COMPARISONS:
                return self._compare(_COMPARISONS[function], a, b)
            case [a, b] if function in _ARITHMETIC:
                return (
                    self._exactly(_ARITHMETIC[function], a, b) if are_integers else apply(_ARITHMETIC[function], a, b)
                )
            case [a, b] if function in _DIVISIONS:
                self._require_nonzero(b)
                if are_integers and function is operator.truediv:  # Python does not round them to floats first.
                    self._require_within(a, _EXACT_IN_FLOAT)
                    self._require_within(b, _EXACT_IN_FLOAT)
                return apply(_DIVISIONS[function], a, b)
            case [a, b] if function in _BITWISE and are_integers:
                return apply(_BITWISE[function], a, b)
            case [a, b] if function in (operator.pow, math.pow) and not are_integers:
                is_literal = type(b.value) in (int, float) and b.value in (2, 0.5)
                return self._finite(power(_as_float(a), b.value if is_literal else _as_float(b)))
            case [a, b] if function is operator.pow and type(b.value) is int and 1 <= b.value <= 4:
                return functools.reduce(functools.partial(self._exactly, "multiply"), [a] * b.value)
        return None

    def _complex_formula(self, function: Any, nodes: list[Node]) -> Node | None:
        """Do as `_formula` does, for a function that takes or gives a complex number."""
        match nodes:
            case [z] if function in (real_part, imaginary_part):
                return apply("real" if function is real_part else "imag", z)
            case [z] if function in _UNARY:
                return self._finite(apply(_UNARY[function], z))
            case [z] if function is cmath.exp:
                return self._finite(apply("exp", z))
            case [a, b] if function is complex and not (a.dtype.is_complex or b.dtype.is_complex):
                return apply("from_parts", _as_float(a), _as_float(b))
            case [a, b] if function in _ARITHMETIC:
                return apply(_ARITHMETIC[function], a, b)
            case [z, x] if function is operator.truediv and not x.dtype.is_complex:
                self._require_nonzero(x)  # Python divides each part, where NumPy multiplies by a reciprocal.
                return self._finite(on_each_part(lambda part: apply("divide", part, x), z))
        return None

    def _finite(self, result: Node) -> Node:
        """Python raises where most of these would be infinite or NaN, so it is left to say what all of them are."""
        self._trip.require(apply("isfinite", result))
        return result

    def _compare(self, name: str, a: Node, b: Node) -> Node:
        """Python compares an integer with a float exactly. That differs only where the integer rounds to the float."""
        rounded, (integer, real) = apply(name, a, b), (a, b) if a.dtype is INT64 else (b, a)
        is_small = type(real.value) is float and abs(real.value) < _EXACT_IN_FLOAT
        if a.dtype is b.dtype or is_small or max(map(abs, self._bounds(integer, is_exact=False))) <= _EXACT_IN_FLOAT:
            return rounded
        return apply("where", apply("equal", a, b), apply(name, cast(a, INT64), cast(b, INT64)), rounded)

    def _require_nonzero(self, divisor: Node) -> None:
        if type(divisor.value) in (int, float, TracedNumber):
            if divisor.value == 0:
                self._trip.refuse("it divides by zero")
        elif divisor.dtype is not INT64 or not self.stays_within(divisor, 1, LIMIT):
            self._trip.require(apply("not_equal", divisor, 0))

    def _exactly(self, name: str, a: Node, b: Node) -> Node:
        """Add, subtract or multiply integers, with the conditions under which the result stays within `LIMIT`."""
        result = apply(name, a, b)
        for is_exact in (False, True):
            bounds = [self._bounds(operand, is_exact) for operand in (a, b)]
            if max(map(abs, _bounds_of(name, bounds))) <= LIMIT:
                return result
        if name != "multiply":
            self._trip.require(apply("less_equal", apply("absolute", result), LIMIT))
            return result
        sizes = [max(*map(abs, pair), 1) for pair in bounds]
        smaller = min(*sizes, math.isqrt(LIMIT))
        for operand, limit in zip((a, b) if sizes[0] <= sizes[1] else (b, a), (smaller, LIMIT // smaller), strict=True):
            self._require_within(operand, limit)
        return result


_ANY = -LIMIT, LIMIT


def _as_float(node: Node) -> Node:
    return node if node.dtype is FLOAT64 else apply("multiply", node, 1.0)


def _bounds_of(name: str, operands: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the least and the greatest result of an op on integers within these bounds."""
    monotonic: dict[str, Any] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
    monotonic |= {"negative": operator.neg, "positive": operator.pos, "minimum": min, "maximum": max}
    has_positive_second = len(operands) == 2 and operands[1][0] > 0
    if name in monotonic or (name == "floor_divide" and has_positive_second):
        corners = [monotonic.get(name, operator.floordiv)(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    if name in ("remainder", "bitwise_and") and has_positive_second:
        return 0, operands[1][1] - (name == "remainder")
    return (0, max(map(abs, operands[0]))) if name == "absolute" else _ANY
