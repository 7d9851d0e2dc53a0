"""NumPy's rules for the dtype in which several operands meet, extended to the narrow floats that NumPy lacks."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from exprc.ir.graph.dtypes import DType, from_stand_in, numpy_stand_in
from exprc.ir.graph.tensor_types import TensorType

# A dtype rule takes the operands' types. It returns the dtypes that they are converted to, followed by the result's,
# and raises TypeError if the op is not defined for them.
DTypeRule: TypeAlias = Callable[[Sequence[TensorType]], tuple[DType, ...]]

_PYTHON_TYPE_OF_KIND = {"c": complex, "f": float, "i": int, "u": int}


def rule_of(ufunc: np.ufunc) -> DTypeRule:
    """Return the dtype rule that asks `ufunc` itself. A weak operand is shown to it as a Python number."""
    outputs = [None] * ufunc.nout

    def rule(operands: Sequence[TensorType]) -> tuple[DType, ...]:
        all_weak = all(operand.weak for operand in operands)
        shown = [
            _PYTHON_TYPE_OF_KIND[operand.dtype.kind] if operand.weak and not all_weak else numpy_stand_in(operand.dtype)
            for operand in operands
        ]
        given = [operand.dtype for operand in operands]
        return tuple([from_stand_in(resolved, given) for resolved in ufunc.resolve_dtypes((*shown, *outputs))])

    return rule


def promote(operands: Sequence[TensorType]) -> DType:
    """Return the dtype that NumPy would hold all of these in."""
    strong = {numpy_stand_in(operand.dtype) for operand in operands if not operand.weak}
    weak_kinds = {operand.dtype.kind for operand in operands if operand.weak}
    python_numbers = [_PYTHON_TYPE_OF_KIND[kind]() for kind in weak_kinds]
    return from_stand_in(np.result_type(*strong, *python_numbers), [operand.dtype for operand in operands])
