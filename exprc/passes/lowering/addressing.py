"""The index arithmetic of views, joins and gathers: from a place in the result to the place in the source.

The axis map says which of a source's axes take an index over as it is, and which need arithmetic. This file has only
that arithmetic, which is the one thing about these operations that the map leaves out.
"""

import math
from collections.abc import Iterable, Sequence

from exprc.errors import InternalError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import AxisKind, AxisMap, axis_map
from exprc.ir.graph.dtypes import INT64, UINT64
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Fault
from exprc.passes.lowering.builder import KernelBuilder, Value
from exprc.passes.lowering.indices import ZERO, Index, Place, linear

# Through a chain of reshapes, terms would pile up and their multiples would grow past 64 bits.
MAX_TERMS = 6


def flat_index(place: Place, shape: Shape, strides: tuple[int, ...]) -> Index:
    """Return the sum of each index times its stride. An axis of length 1 may be broadcast, so its index is ignored."""
    return linear(zip(place, map(_broadcast_stride, strides, shape), strict=True))


def view_source(builder: KernelBuilder, view: Node, place: Place) -> Place:
    """Return the place in a view's source that `place` in the view reads."""
    axes = axis_map(view)
    computed: Iterable[Index]
    match view.operation:
        case ir.Broadcast() | ir.Rearrange():
            computed = ()
        case ir.Slice(parts):
            computed = _sliced_indices(axes, parts, place)
        case ir.Reshape():
            computed = _reshaped(builder, place, view.shape, view.operands[0].shape)
        case ir.Window(axis, width, step, dilation):
            computed = [flat_index((place[axis], place[-1]), (view.shape[axis], width), (step, dilation))]
        case ir.Shear(axis, along, shift):
            lengths = view.shape[axis], view.shape[along]
            start = -shift * (lengths[1] - 1) if shift < 0 else 0
            sheared = linear([(flat_index((place[axis], place[along]), lengths, (1, shift)), 1)], start)
            computed = [sheared, place[along]] if axis < along else [place[along], sheared]
        case other:
            raise InternalError("unknown-operation", f"{other} is not a view.")
    return axes.index_operand(0, place, ZERO, computed)


def piece_places(builder: KernelBuilder, join: Node, axis: int, place: Place) -> tuple[list[Place], list[Value]]:
    """Return the place in each piece of a join and, for all but the last, whether `place` lies before its end.

    Each piece's place is meaningful only inside that piece, so nothing is read outside it.
    """
    axes, last = axis_map(join), len(join.operands) - 1
    along = flat_index((place[axis],), (join.shape[axis],), (1,))
    position, start = builder.value_of(along), 0
    places: list[Place] = []
    before_end: list[Value] = []
    for number, piece in enumerate(join.operands):
        inside = []
        if number > 0:
            inside.append(builder("invert", before_end[-1]).number)
        if number < last:
            before_end.append(builder("less", position, builder.size(start + piece.shape[axis])))
            inside.append(before_end[-1].number)
        in_piece = linear([(along, 1)], -start).only_where(*inside)
        places.append(axes.index_operand(number, place, ZERO, [in_piece]))
        start += piece.shape[axis]
    return places, before_end


def gather_source(
    builder: KernelBuilder, gather: Node, place: Place, indices: Sequence[Value]
) -> tuple[Place, list[Value]]:
    """Return the place in a gather's source, given the values of its indices at `place`, and a check of each.

    A negative index counts from the end. One that is out of range is a fault, and touches no memory.
    """
    axes, source = axis_map(gather), gather.operands[0]
    among_indices = tuple([place[axis] for axis in axes.axes_missing_from(0)])
    computed, checks = [], []
    for axis, value in zip(axes.axes_of_kind(0, AxisKind.GATHERED), indices, strict=True):
        length, index = builder.size(source.shape[axis]), builder.convert(value, INT64)
        if value.dtype.kind == "i":
            index = builder("where", builder("less", index, 0), builder("add", index, length), index)
        is_inside = builder("less", builder.convert(index, UINT64), builder.convert(length, UINT64))
        check = builder.require(is_inside, Fault.INDEX_OUT_OF_RANGE, among_indices)
        computed.append(_as_index(index).only_where(check.number))
        checks.append(check)
    return axes.index_operand(0, place, ZERO, computed), checks


def _broadcast_stride(stride: int, length: int) -> int:
    return 0 if length == 1 else stride


def _as_index(value: Value) -> Index:
    return Index({}, {value.number: 1})


def _either(first: Index, second: Index, takes_first: bool) -> Index:
    """Choose between two indices. Both keep their entries, so a choice made by sizes does not change the kernel."""
    return linear([(first, int(takes_first)), (second, int(not takes_first))])


def _sliced_indices(axes: AxisMap, parts: Sequence[tuple[int, int, int] | int | None], place: Place) -> list[Index]:
    """Return the source's index along each axis that a slice does not take whole."""
    indices = []
    for label, part in zip(axes.operands[0], parts, strict=True):
        if isinstance(part, int):
            indices.append(linear((), part))
        elif part is not None:
            assert label is not None
            start, step, count = part
            indices.append(linear([(place[label], _broadcast_stride(step, count))], start))
    return indices


def _reshaped(builder: KernelBuilder, place: Place, shape: Shape, source: Shape) -> Place:
    """Return the place in an array of shape `source` that has the same flat index as `place` has in `shape`.

    With `q[j]` the flat index divided by the source's j-th dense stride, index j is `q[j] - length * q[j-1]`. Where
    the memory behind two source axes is contiguous, their quotients then cancel in the address by themselves.
    """
    place = tuple([_collapsed(builder, index) if len(index.terms) > MAX_TERMS else index for index in place])
    quotients = [flat_index(place, shape, dense_strides(shape))]
    for axis in reversed(range(1, len(source))):
        quotient = _quotient(builder, place, shape, math.prod(source[axis:]))
        # Across an axis of length 1 the two quotients are equal, and must be the same terms in order to cancel.
        quotients.append(_either(quotient, quotients[-1], takes_first=source[axis] != 1))
    quotients = [ZERO, *reversed(quotients)]
    return tuple([linear([(quotients[j + 1], 1), (quotients[j], -length)]) for j, length in enumerate(source)])


def _collapsed(builder: KernelBuilder, index: Index) -> Index:
    """Return the same index with a single term, whose multiple is 0 if all the old ones are."""
    without_terms = Index(index.loops, {}, index.offset, index.conditions)
    return _either(without_terms, _as_index(builder.value_of(index)), takes_first=not any(index.terms.values()))


def _quotient(builder: KernelBuilder, place: Place, shape: Shape, divisor: int) -> Index:
    """Return the flat index of `place` divided by `divisor`. Only the axes that the divisor cuts through divide."""
    divisor = max(divisor, 1)
    exact_strides, divided_strides = [], []
    for length, stride in zip(shape, dense_strides(shape), strict=True):
        divides_exactly = stride % divisor == 0
        is_all_remainder = divisor % max(stride * length, 1) == 0
        exact_strides.append(stride // divisor if divides_exactly else 0)
        divided_strides.append(0 if divides_exactly or is_all_remainder or length == 1 else stride)
    dividend = builder.value_of(flat_index(place, shape, tuple(divided_strides)))
    divided = _as_index(builder("quotient", dividend, builder.size(divisor)))
    return linear([(flat_index(place, shape, tuple(exact_strides)), 1), (divided, int(any(divided_strides)))])
