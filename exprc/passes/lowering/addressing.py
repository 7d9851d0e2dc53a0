"""Views as index arithmetic: from a place in a view to the place in its source."""

import math
from typing import TypeAlias

from exprc.errors import InternalError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import INT64, UINT64
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape, dense_strides
from exprc.ir.kernel.kernel import Fault
from exprc.passes.lowering.body import ZERO, Body, Index, Term, linear

# An index for each axis. Broadcasting passes indices down unchanged, so whatever gives meaning to an
# axis of length 1 must ignore its index: see `unstretched`.
Place: TypeAlias = tuple[Index, ...]

# Through a chain of reshapes, terms would pile up and their multiples would grow past 64 bits.
MAX_TERMS = 6


def unstretched(stride: int, length: int) -> int:
    return 0 if length == 1 else stride


def element(place: Place, shape: Shape, strides: tuple[int, ...]) -> Index:
    return linear(zip(place, map(unstretched, strides, shape), strict=True))


def source_place(body: Body, view: Node, place: Place) -> Place:
    source = view.operands[0]
    match view.operation:
        case ir.Broadcast():
            return place
        case ir.Rearrange(axes):
            moved = dict(zip(axes, place, strict=True))
            return tuple([moved.get(axis, ZERO) for axis in range(source.ndim)])
        case ir.Slice(parts):
            given = iter(place)
            return tuple([linear((), part) if isinstance(part, int) else _run(next(given), part) for part in parts])
        case ir.Reshape():
            return _reshaped(body, place, view.shape, source.shape)
    raise InternalError("unknown-operation", f"{view.operation} is not a view.")


def _run(index: Index, part: tuple[int, int, int] | None) -> Index:
    return index if part is None else linear([(index, unstretched(part[1], part[2]))], part[0])


def _reshaped(body: Body, place: Place, shape: Shape, source: Shape) -> Place:
    """With `q[j]` the flat index divided by the source's j-th dense stride, index j is `q[j] - length * q[j-1]`.

    Where the memory behind two source axes is contiguous, their quotients then cancel in the address by themselves.
    """
    place = tuple([_folded(body, index) if len(index.terms) > MAX_TERMS else index for index in place])
    quotients = [element(place, shape, dense_strides(shape))]
    for axis in reversed(range(1, len(source))):
        quotient = _quotient(body, place, shape, math.prod(source[axis:]))
        # Across an axis of length 1 the two quotients are equal, and must be the same terms in order to cancel.
        reused = source[axis] == 1
        quotients.append(linear([(quotient, int(not reused)), (quotients[-1], int(reused))]))
    lower = [ZERO, *reversed(quotients)]
    return tuple([linear([(lower[axis + 1], 1), (lower[axis], -length)]) for axis, length in enumerate(source)])


def _folded(body: Body, index: Index) -> Index:
    """The same index with one term, which is 0 where all the old ones are."""
    computed = any(index.terms.values())
    affine = linear([(Index(index.loops, {}, index.offset, index.guards), int(not computed))])
    return linear([(affine, 1), (Index({}, {body.value_of(index).number: 1}), int(computed))])


def _quotient(body: Body, place: Place, shape: Shape, divisor: int) -> Index:
    """The flat index of `place` divided by `divisor`. Only the axes that the divisor cuts through are divided."""
    divisor = max(divisor, 1)
    whole, divided = [], []
    for length, stride in zip(shape, dense_strides(shape), strict=True):
        above, below = stride % divisor == 0, divisor % max(stride * length, 1) == 0
        whole.append(stride // divisor if above else 0)
        divided.append(0 if above or below or length == 1 else stride)
    rest = body("quotient", body.value_of(element(place, shape, tuple(divided))), body.size(divisor))
    return linear([(element(place, shape, tuple(whole)), 1), (Index({}, {rest.number: 1}), int(any(divided)))])


def piece_places(body: Body, join: Node, axis: int, place: Place) -> tuple[list[Place], list[Term]]:
    """The place in each piece of a concat and, for all but the last, whether the place lies before its end."""
    along = element(place[axis : axis + 1], join.shape[axis : axis + 1], (1,))
    position, start = body.value_of(along), 0
    places: list[Place] = []
    before_end: list[Term] = []
    for number, piece in enumerate(join.operands):
        inside = [body("invert", condition) for condition in before_end[-1:]]
        if number < len(join.operands) - 1:
            before_end.append(body("less", position, body.size(start + piece.shape[axis])))
            inside.append(before_end[-1])
        places.append((*place[:axis], linear([(along, 1)], -start).guarded(*inside), *place[axis + 1 :]))
        start += piece.shape[axis]
    return places, before_end


def window_place(window: Node, axis: int, place: Place) -> Place:
    return (*place[:axis], element(place[axis : axis + 2], window.operands[1].shape, (1, 1)), *place[axis + 2 :])


def picked_index(body: Body, value: Term, length: int, place: Place) -> tuple[Index, Term]:
    """The index that a gather's `value` means, and its check. One out of range is a fault, and touches no memory."""
    size, wide = body.size(length), body.convert(value, INT64)
    if value.dtype.kind == "i":
        wide = body("where", body("less", wide, 0), body("add", wide, size), wide)
    inside = body("less", body.convert(wide, UINT64), body.convert(size, UINT64))
    checked = require(body, inside, Fault.INDEX_OUT_OF_RANGE, place)
    return Index({}, {wide.number: 1}).guarded(checked), checked


def require(body: Body, condition: Term, fault: Fault, place: Place) -> Term:
    guards = dict.fromkeys([guard for index in place for guard in index.guards])
    return body.emit("require", condition.dtype, (condition.number, body.all(guards)), int(fault))
