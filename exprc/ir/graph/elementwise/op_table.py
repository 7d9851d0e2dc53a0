"""The op table has every elementwise op by its name. The rows themselves are in the file of each family."""

import copyreg
import math

from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.elementwise import (
    arithmetic,
    complex_parts,
    division,
    exponential,
    logic,
    random_bits,
    special,
    trigonometric,
)
from exprc.ir.graph.elementwise.op import Op

_FAMILIES = (arithmetic, division, exponential, trigonometric, logic, random_bits, special, complex_parts)

OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.ROWS}


def identity(op: str, dtype: DType) -> float:
    """Return the value that a reduction by `op` starts from."""
    least, greatest = (-math.inf, math.inf) if dtype.kind == "f" else dtype.limits
    return {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[op]


def _named(name: str) -> Op:
    return OPS[name]


# Ops compare by identity and hold lambdas, so one is pickled and copied as its name.
copyreg.pickle(Op, lambda op: (_named, (op.name,)))
