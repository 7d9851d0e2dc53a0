"""Receives what the host has left in a kernel's words as the result of a call."""

from __future__ import annotations

from collections.abc import Sequence

from exprc.ir.graph.dtypes import INT64, DType
from exprc.ir.serial.builder import ZERO
from exprc.ir.serial.kernel import POINTER, Operand, Origins, Receive
from exprc.ir.serial.recipes import ARRAY_HEADER_WORDS
from exprc.tracing.nests.nest import Nest
from exprc.tracing.nests.values import COMPLEX_KINDS, DTYPES, Array, Number


def receive(nest: Nest, dtype: DType, place: int) -> Operand:
    nest.code.emit(Receive(target := nest.code.temporary(dtype), place))
    return target


def receive_number(nest: Nest, kind: type) -> Number:
    return Number(kind, tuple([receive(nest, DTYPES[kind], place) for place in range(1 + (kind in COMPLEX_KINDS))]))


def receive_array(
    nest: Nest, kind: type, estimates: Sequence[int], origins: Origins, slot: Operand, is_ordered: bool
) -> Array:
    """Return the array in the slot, which has an axis for each of these estimated lengths."""
    rank, pointer = len(estimates), receive(nest, POINTER, ARRAY_HEADER_WORDS - 1)
    axes = [receive(nest, INT64, ARRAY_HEADER_WORDS + place) for place in range(2 * rank)]
    nest.code.estimates.update(zip(axes, estimates, strict=False))
    return Array(kind, pointer, tuple(axes[:rank]), tuple(axes[rank:]), slot, ZERO, origins, is_ordered)
