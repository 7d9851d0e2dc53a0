"""The ops that compare, test and choose, and those on truth values and bits. `op.py` explains the columns of a row."""

import math
from collections.abc import Sequence

import numpy as np

from exprc.ir.graph.dtypes import BOOL, INT64, UINT64, DType
from exprc.ir.graph.elementwise.dtype_rules import promote, rule_of
from exprc.ir.graph.elementwise.op import Expansion, Make, Op, Term, numpy_op
from exprc.ir.graph.tensor_types import TensorType

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def _comparison_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    """A Python integer compares exactly whatever its size, and its value must not shape the code, so both widen."""
    if any(x.weak for x in operands) and all(x.dtype.is_integer for x in operands):
        return (*(UINT64 if x.dtype is UINT64 else INT64 for x in operands), BOOL)
    return rule_of(np.less)(operands)


def _comparison(name: str) -> Op:
    def expand_mixed_signs(make: Make, dtype: DType, a: Term, b: Term) -> Term | None:
        """NumPy compares int64 with uint64 exactly: a negative number is below every unsigned one."""
        if a.dtype is b.dtype:
            return None
        is_signed_first = a.dtype.kind == "i"
        holds_when_negative = name == "not_equal" or name.startswith("less" if is_signed_first else "greater")
        as_unsigned = make(name, make.convert(a, UINT64), make.convert(b, UINT64))
        return make("where", make("less", a if is_signed_first else b, 0), holds_when_negative, as_unsigned)

    return Op(name, 2, _comparison_rule, meaning=getattr(np, name), expansion=expand_mixed_signs, jumps=True)


def _isinf(make: Make, dtype: DType, x: Term) -> Term:
    return make("equal", make("absolute", x), math.inf) if dtype.kind == "f" else make("isnan", x)


def _isfinite(make: Make, dtype: DType, x: Term) -> Term:
    return make("less", make("absolute", x), math.inf) if dtype.kind == "f" else make("equal", x, x)


def _on_truth_values(op: str) -> Expansion:
    """Return the expansion that converts the operands to bool, and applies the bitwise `op` to them."""
    return lambda make, dtype, *operands: make(op, *(make.convert(operand, BOOL) for operand in operands))


def _where_rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
    dtype = promote(operands[1:])
    return BOOL, dtype, dtype, dtype


ROWS = (
    *map(_comparison, COMPARISONS),
    numpy_op("isnan", expansion=lambda make, dtype, x: make("not_equal", x, x), jumps=True),
    numpy_op("isinf", expansion=_isinf, jumps=True),
    numpy_op("isfinite", expansion=_isfinite, jumps=True),
    *map(numpy_op, ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")),
    numpy_op("logical_and", expansion=_on_truth_values("bitwise_and"), jumps=True),
    numpy_op("logical_or", expansion=_on_truth_values("bitwise_or"), jumps=True),
    numpy_op("logical_xor", expansion=_on_truth_values("bitwise_xor"), jumps=True),
    numpy_op("logical_not", expansion=_on_truth_values("invert"), jumps=True),
    Op(
        "where",
        arity=3,
        dtype_rule=_where_rule,
        meaning=np.where,
        derivative=lambda f, g, y, holds, a, b: (None, f.where(holds, g, 0.0), f.where(holds, 0.0, g)),
    ),
)
