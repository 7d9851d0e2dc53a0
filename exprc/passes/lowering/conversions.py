"""Emits the conversions between dtypes, so that they round as NumPy's do."""

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT64, DType
from exprc.ir.graph.nodes import Node
from exprc.passes.lowering.builder import KernelBuilder, Value

_FLOAT32_BITS = 24  # of the significand
# Each step keeps at least this many of an integer's leading bits, which is enough for bfloat16 to round by.
_KEPT_BITS = 12


def promoted(builder: KernelBuilder, node: Node, value: Value, dtype: DType) -> Value:
    """Return the node's value in the type that arithmetic on `dtype` is done in."""
    is_python_real = node.type.weak and not node.ndim and not node.dtype.is_complex
    if is_python_real and dtype.is_inexact:  # NumPy takes a Python int through a double
        value = builder.convert(value, FLOAT64)
    return builder.convert(value, dtype.arithmetic)


def converted(builder: KernelBuilder, cast: ir.Cast, node: Node, value: Value) -> Value:
    """Return the node's value after a cast. One that rounds to a narrow float still gives its arithmetic type."""
    target, arithmetic = cast.dtype, cast.dtype.arithmetic
    if not cast.rounds or target is arithmetic:
        return promoted(builder, node, value, target)
    if value.dtype.kind != "f":
        value = builder.convert(_rounded_to_odd(builder, value) if target is BFLOAT16 else value, arithmetic)
    return builder.emit("narrow", arithmetic, [value.number], target)


def _rounded_to_odd(builder: KernelBuilder, integer: Value) -> Value:
    """Return an integer that float32 holds exactly, and that rounds to bfloat16 as the given one does.

    The low bits of a large integer are cleared, and leave a 1 above them if any was set. Without that, the value
    would be rounded twice.
    """
    for bits in range(_FLOAT32_BITS, 8 * integer.dtype.size, _KEPT_BITS):
        last_kept = 1 << (bits - _KEPT_BITS)
        lost = builder("bitwise_and", integer, last_kept - 1)
        truncated = builder("subtract", integer, lost)
        sticky = builder("bitwise_and", builder("add", lost, last_kept - 1), last_kept)
        odd = builder("bitwise_or", truncated, sticky)
        is_large = builder("greater_equal", integer, 1 << bits)
        if integer.dtype.kind == "i":
            is_large = builder("bitwise_or", is_large, builder("less", integer, -1 << bits))
        integer = builder("where", is_large, odd, integer)
    return integer
