"""Writes the statements of a serial kernel. It folds integer constants, and emits equal computations only once."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from exprc.ir.graph.dtypes import BOOL, FLOAT32, INT64, DType
from exprc.ir.graph.elementwise.logic import COMPARISONS
from exprc.ir.graph.elementwise.op_table import OPS
from exprc.ir.serial.kernel import Compute, Get, Literal, Operand, Set, Statement, Temporary, Variable

_GIVING_BOOL = frozenset((*COMPARISONS, "below", "add_overflows", "subtract_overflows", "multiply_overflows"))
# These ops on int64 and bool are folded, and estimated.
_MEANINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "exact_add"), operator.add),
    **dict.fromkeys(("subtract", "exact_subtract"), operator.sub),
    **dict.fromkeys(("multiply", "exact_multiply"), operator.mul),
    "negative": operator.neg,
    "quotient": lambda a, b: b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "right_shift": lambda a, b: a >> (b if 0 <= b < 64 else 63),
    "left_shift": lambda a, b: a << b if 0 <= b < 64 else 0,
    "maximum": max,
    "minimum": min,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "below": lambda a, b: a % 2**64 < b % 2**64,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "where": lambda condition, a, b: a if condition else b,
}


def literal(value: Any, dtype: DType = INT64) -> Literal:
    """Return the number as a constant of the dtype, to which it is rounded or wrapped."""
    if dtype is FLOAT32:
        with np.errstate(all="ignore"):
            value = float(np.float32(value))
    elif dtype.is_integer:
        least, greatest = dtype.limits
        value = (int(value) - least) % (greatest - least + 1) + least
    else:
        value = bool(value) if dtype is BOOL else float(value)
    return Literal(value, dtype, repr(value))


TRUE, FALSE = literal(True, BOOL), literal(False, BOOL)
ZERO: Operand = literal(0)
ONE: Operand = literal(1)


class SerialBuilder:
    """A SerialBuilder appends statements to the innermost open body. Calling it emits an op, as a `Make` does.

    It also keeps an *estimate* of some integers, worked out from those of the call that is being compiled. An estimate
    may decide what is quicker, and never what is right.
    """

    def __init__(self, first_number: int = 0) -> None:
        self.prologue: list[Statement] = []
        self.statements: list[Statement] = []
        self.estimates: dict[Operand, Any] = {}
        self._numbers = itertools.count(first_number)
        self._known: ChainMap[Any, Temporary] = ChainMap()

    def number(self) -> int:
        """Return a number that is above those of all temporaries, variables and labels so far."""
        return next(self._numbers)

    def temporary(self, dtype: DType) -> Temporary:
        return Temporary(self.number(), dtype)

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    @contextlib.contextmanager
    def body(self) -> Iterator[list[Statement]]:
        """Collect the statements of the `with` block in a new list, for the caller to put into a branch or a loop."""
        outer = self.statements, self._known
        self.statements, self._known = [], self._known.new_child()
        try:
            yield self.statements
        finally:
            self.statements, self._known = outer

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """Append the statements of the `with` block to the prologue, whose temporaries may be used anywhere."""
        outer = self.statements, self._known
        self.statements, self._known = self.prologue, ChainMap()
        try:
            yield
        finally:
            self.statements, self._known = outer

    def once(self, key: Any, dtype: DType, statement: Callable[[Temporary], Statement]) -> Temporary:
        """Emit the statement for a new target, unless one with the same key is sure to have run."""
        if key not in self._known:
            self._known[key] = self.temporary(dtype)
            self.emit(statement(self._known[key]))
        return self._known[key]

    def __call__(self, op: str, *operands: Any) -> Operand:
        """Emit an op, or its expansion. A Python number among the operands takes the dtype of the others."""
        typed = operands[1:] if op == "where" else operands
        dtype = next((x.dtype for x in typed if isinstance(x, Temporary | Literal)), INT64)
        values = tuple([x if isinstance(x, Temporary | Literal) else literal(x, dtype) for x in operands])
        expansion = OPS[op].expansion if op in OPS else None
        if expansion and isinstance(expanded := expansion(self, dtype, *values), Temporary | Literal):
            return expanded
        return self.compute(op, BOOL if op in _GIVING_BOOL else dtype, *values)

    def compute(self, op: str, dtype: DType, *operands: Operand) -> Operand:
        """Emit an op as it is."""
        if (simpler := _simplified(op, dtype, operands)) is not None:
            return simpler
        target = self.once((op, dtype, operands), dtype, lambda target: Compute(target, op, operands))
        self.estimate_from(target, op, operands)
        return target

    def convert(self, operand: Any, dtype: DType) -> Operand:
        value: Operand = operand
        if value.dtype is dtype:
            return value
        is_rounded_twice = value.dtype.is_integer and dtype is FLOAT32
        if isinstance(value, Literal) and not (value.dtype.kind == "f" and dtype.is_integer):
            return literal(
                np.array(value.value, value.dtype.numpy).astype("f4") if is_rounded_twice else value.value, dtype
            )
        target = self.compute("convert", dtype, value)
        if dtype.is_integer and value in self.estimates:
            self.estimates[target] = int(self.estimates[value])
        return target

    def all(self, *conditions: Operand) -> Operand:
        result: Operand = TRUE
        for condition in conditions:
            result = self("bitwise_and", result, condition)
        return result

    def variable(self, initial: Operand) -> Variable:
        """Return a new variable that is set to this value."""
        variable = Variable(self.number(), initial.dtype)
        self.emit(Set(variable, initial))
        return variable

    def get(self, variable: Variable) -> Temporary:
        self.emit(Get(target := self.temporary(variable.dtype), variable))
        return target

    def estimate(self, operand: Operand, default: Any = None) -> Any:
        return operand.value if isinstance(operand, Literal) else self.estimates.get(operand, default)

    def estimate_from(self, target: Temporary, op: str, operands: tuple[Operand, ...]) -> None:
        estimates = [*map(self.estimate, operands)]
        if op in _MEANINGS and None not in estimates and all(x.dtype.kind != "f" for x in operands):
            self.estimates[target] = _MEANINGS[op](*estimates)


def _simplified(op: str, dtype: DType, operands: tuple[Operand, ...]) -> Operand | None:
    """Return the op's result if it takes no instruction."""
    if op == "where" and (isinstance(operands[0], Literal) or operands[1] == operands[2]):
        return operands[1] if operands[0] == TRUE else operands[2]
    if op == "advance" and operands[1] == ZERO:
        return operands[0]
    if not all(x.dtype is INT64 or x.dtype is BOOL for x in operands):
        return None
    values = [x.value for x in operands if isinstance(x, Literal)]
    if len(values) == len(operands) and op in _MEANINGS:
        return literal(_MEANINGS[op](*values), dtype)
    if op == "invert" and values and dtype is BOOL:
        return literal(not values[0], BOOL)
    if len(operands) != 2:
        return None
    op = op.removeprefix("exact_")
    if operands[0] == operands[1] and op in ("equal", "not_equal", "subtract"):
        return literal(op == "equal", dtype)
    if op == "subtract" and operands[1] == ZERO:
        return operands[0]
    for first, second in (operands, operands[::-1]):
        if (op, first) in (("add", ZERO), ("multiply", ONE), ("bitwise_and", TRUE), ("bitwise_or", FALSE)):
            return second
        if (op, first) in (("multiply", ZERO), ("bitwise_and", FALSE), ("bitwise_or", TRUE)):
            return first
    return None
