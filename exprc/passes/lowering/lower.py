"""Turns a group of nodes into a kernel and the numbers to launch it with."""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from exprc.ir.graph.nodes import Node, recurse
from exprc.ir.kernel.kernel import Fault, Form, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop
from exprc.ir.program import Layout
from exprc.passes.axis_names import Names
from exprc.passes.fusion.groups import Group, Output, Point
from exprc.passes.fusion.windows import is_window
from exprc.passes.lowering import addressing
from exprc.passes.lowering.addressing import Place
from exprc.passes.lowering.body import ZERO, Body, Index, Term, linear
from exprc.passes.lowering.masks import hidden_where

_Key: TypeAlias = tuple[Node, Place]
_Visit: TypeAlias = Generator[_Key, Term, Term]


class Memory(NamedTuple):
    """Where a node's elements are."""

    buffer: Buffer
    layout: Layout


class Access(NamedTuple):
    node: Node
    element: Index


class Lowered(NamedTuple):
    launch: Launch
    reads: list[Access]
    writes: list[Access]


def lower(
    group: Group, names: dict[Node, Names], memory: dict[Node, Memory], scalar_number: Callable[[Node], int]
) -> Lowered:
    """Needs the memory of every input and stored node. The kernel depends on no size, stride or value."""
    return _Lowering(group, names, memory, scalar_number).run()


class _Lowering:
    def __init__(
        self, group: Group, names: dict[Node, Names], memory: dict[Node, Memory], scalar_number: Callable[[Node], int]
    ) -> None:
        self.group = group
        self.names = names
        self.memory = memory
        self.scalar_number = scalar_number
        self.body = Body()
        self.loops = [Index({loop: 1}, {}) for loop in range(len(group.loops))]
        self.values: dict[_Key, Term] = {}
        self.buffers: dict[Node, int] = {}
        self.scalars: dict[Node, int] = {}
        self.totals: tuple[Term, Term, Term] | None = None  # a fold's score, peak and mass
        self.reads: list[Access] = []
        self.writes: list[Access] = []

    def run(self) -> Lowered:
        group, body = self.group, self.body
        stores = tuple([self._store(output) for output in group.outputs])
        serial = [*group.swept, *group.matrix * (group.form is Form.SCAN)]
        swept = tuple([any(loop in address.loops for loop in serial) for address in body.addresses])
        memories = [self.memory[node] for node in self.buffers]
        kernel = Kernel(group.form, tuple(body.instructions), stores, tuple([m.layout.dtype for m in memories]), swept)
        nests = [
            tuple([Loop(group.loops[loop][1], tuple([a.loops.get(loop, 0) for a in body.addresses])) for loop in nest])
            for nest in group.nests()
        ]
        launch = Launch(
            kernel,
            tuple(nests),
            tuple([address.offset for address in body.addresses]),
            tuple(body.sizes),
            tuple([memory.buffer if memory.layout.size else Buffer("nowhere", 0) for memory in memories]),
            tuple(map(self.scalar_number, self.scalars)),
            group.reason,
        )
        return Lowered(launch, self.reads, self.writes)

    def _place(self, point: Point) -> Place:
        return tuple([ZERO if loop is None else self.loops[loop] for loop in point])

    def _key(self, node: Node, place: Place) -> _Key:
        """The node's axes line up with the last of the place's."""
        names = self.names[node]
        lined_up = zip(names, place[len(place) - len(names) :], strict=True)
        return node, tuple([ZERO if name is None else index for name, index in lined_up])

    def _value(self, node: Node, place: Place) -> Term:
        return recurse(self._visit, self._key(node, place), self.values)

    def _store(self, output: Output) -> Store:
        place, view = self._place(output.point), output.window
        value = self._value(self._before_rounding(output), place)
        while view is not output.node:
            if isinstance(view.operation, ir.Gather):
                picked = _picked(view, view.operation, place)
                indices = [self._value(index, picked) for index in view.operands[1:]]
                place, checks = self._gathered(view, view.operation, place, indices)
                value = self._after(value, checks)
            else:
                place = addressing.source_place(self.body, view, place)
            view = view.operands[0]
        element = self._element(view, place)
        if isinstance(view.operation, ir.Scatter) and view.operation.accumulate:
            value = self.body("add", self._load(view, element), value)
        self.writes.append(Access(view, element))
        address, displacement = self.body.address(element)
        return Store(self._buffer(view), address, value.number, displacement, self.body.all(element.guards))

    def _before_rounding(self, output: Output) -> Node:
        """A store rounds by itself. Without the cast, the body is that of the same formula in float32."""
        value, stored = output.value, self.memory[output.node].layout.dtype
        rounds = isinstance(value.operation, ir.Cast) and value in self.group.members and value.dtype is stored
        is_plain = rounds and stored.is_narrow and value.operands[0].dtype.arithmetic is FLOAT32
        return value.operands[0] if is_plain else value

    def _element(self, node: Node, place: Place) -> Index:
        layout = self.memory[node].layout
        element = addressing.element(place, layout.shape, layout.strides)
        # No point of a launch reaches an empty array, but a load that moves with no loop may still be made.
        return element if layout.size else linear([(element, 0)])

    def _buffer(self, node: Node) -> int:
        return self.buffers.setdefault(node, len(self.buffers))

    def _load(self, node: Node, element: Index) -> Term:
        address, displacement = self.body.address(element)
        operands = (displacement, self.body.all(element.guards))
        return self.body.emit("load", node.dtype.arithmetic, operands, (self._buffer(node), address))

    def _visit(self, key: _Key) -> _Visit:
        node, place = key
        body, operation, dtype = self.body, node.operation, node.dtype.arithmetic
        if isinstance(operation, ir.Scalar):
            number = self.scalars.setdefault(node, len(self.scalars))
            return body.convert(body.emit("scalar", node.dtype.widest, (), number), dtype)
        if node not in self.group.members:
            self.reads.append(Access(node, self._element(node, place)))
            return self._load(node, self.reads[-1].element)
        match operation:
            case ir.Elementwise(op):
                operands = []
                for operand, wanted in zip(node.operands, node.typed.operand_dtypes, strict=True):
                    operands.append(self._promote(operand, (yield self._key(operand, place)), wanted))
                value = body(op.name, *operands)
                if op.name == "power" and dtype.kind == "i":
                    positive = body("greater_equal", operands[1], 0)
                    return self._after(value, [addressing.require(body, positive, Fault.NEGATIVE_POWER, place)])
                return value
            case ir.Cast(target, rounds):
                value = yield self._key(node.operands[0], place)
                if rounds and target is not dtype:
                    wide = (
                        value if value.dtype.kind == "f" else body.convert(_fit_for_float32(body, value, target), dtype)
                    )
                    return body.emit("narrow", dtype, [wide.number], target)
                return self._promote(node.operands[0], value, target)
            case ir.Copy() | ir.Mark():
                return (yield self._key(node.operands[0], place))
            case ir.Iota():
                return body.value_of(addressing.element(place, node.shape, (1,)))
            case ir.Reduce(op, axes):
                outer, inner = iter(place), iter(self._place(self.group.inner_points[node]))
                (operand,) = node.operands
                whole = tuple([next(inner if axis in axes else outer) for axis in range(operand.ndim)])
                return body.emit("reduce", dtype, [(yield self._key(operand, whole)).number], op.name)
            case ir.Matmul():
                (swept,) = self._place(self.group.inner_points[node])
                left = yield self._key(node.operands[0], (*place[:-1], swept))
                right = yield self._key(node.operands[1], (*place[:-2], swept, place[-1]))
                if self.group.scores:
                    return self._score_product(node, left, right, self.group.scores[0].dtype.arithmetic)
                return body.emit("product", dtype, [left.number, right.number])
            case ir.Attention():
                return (yield from self._fold(node, operation, place))
            case ir.Scan(reverse, roles):
                state, numbers = (*place[:-1], *self._place(self.group.inner_points[node])), []
                for role, operand in zip(roles, node.operands, strict=True):
                    numbers.append((yield self._key(operand, (*state, ZERO if role == "start" else place[-1]))).number)
                return body.emit("scan", dtype, numbers, (reverse, roles))
            case ir.Concat(axis):
                return (yield from self._concat(node, axis, place))
            case ir.Gather(axis) if is_window(node):
                return (yield self._key(node.operands[0], addressing.window_place(node, axis, place)))
            case ir.Gather():
                indices = []
                for index in node.operands[1:]:
                    indices.append((yield self._key(index, _picked(node, operation, place))))
                source, checks = self._gathered(node, operation, place, indices)
                return self._after((yield self._key(node.operands[0], source)), checks)
        return (yield self._key(node.operands[0], addressing.source_place(body, node, place)))

    def _score_product(self, node: Node, left: Term, right: Term, dtype: DType) -> Term:
        """A fold works in one type, which may be wider than its product's."""
        body, group = self.body, self.group
        factors = [
            body.convert(x, dtype).number for x in ((right, left) if node in group.transposed else (left, right))
        ]
        depth = int(group.inner_points[node] != (group.swept[1],))
        return body.convert(body.emit("product", dtype, factors, depth), node.dtype.arithmetic)

    def _fold(self, node: Node, fold: ir.Attention, place: Place) -> _Visit:
        body, (key,) = self.body, self._place(self.group.inner_points[node])
        part, of_score = fold.part, (*place[: None if fold.is_per_row else -1], key)
        if self.totals is None:  # the partitioner has seen to it that all of a kernel's folds have the same scores
            score = yield self._key(node.operands[0], of_score)
            hidden = hidden_where(body, score)
            score = body("where", hidden, -math.inf, score) if hidden else score
            mass = body.emit("mass", score.dtype, [term.number for term in (score, hidden) if term])
            self.totals = score, body.emit("peak", score.dtype, [score.number]), mass
        score, peak, mass = self.totals
        if not fold.is_per_row:
            numbers = [score.number, (yield self._key(node.operands[1], (*place[:-2], key, place[-1]))).number]
            for factor in node.operands[2:]:
                numbers.append((yield self._key(factor, of_score)).number)
            weighted = body.emit("weighted", score.dtype, numbers)
            return (
                body("divide", weighted, mass)
                if part == "average"
                else self._after(body("multiply", weighted, body("exp", peak)), [mass])
            )
        if part == "log_mass":
            return body("log", mass)
        if part == "mass":  # an infinite peak makes every weight NaN
            return body("add", mass, body("subtract", peak, peak))
        return body(
            "where", body("bitwise_and", body("not_equal", mass, mass), body("less", peak, math.inf)), mass, peak
        )

    def _promote(self, node: Node, value: Term, dtype: DType) -> Term:
        if node.type.weak and not node.ndim and dtype.kind == "f":  # NumPy takes a Python int through a double
            value = self.body.convert(value, FLOAT64)
        return self.body.convert(value, dtype.arithmetic)

    def _concat(self, node: Node, axis: int, place: Place) -> _Visit:
        places, before_end = addressing.piece_places(self.body, node, axis, place)
        pieces = []
        for piece, inside in zip(node.operands, places, strict=True):
            pieces.append((yield self._key(piece, inside)))
        value = pieces.pop()
        while pieces:
            value = self.body("where", before_end.pop(), pieces.pop(), value)
        return value

    def _gathered(self, node: Node, gather: ir.Gather, place: Place, indices: list[Term]) -> tuple[Place, list[Term]]:
        picked, axis = _picked(node, gather, place), gather.axis
        lengths = node.operands[0].shape[axis:]
        found = [addressing.picked_index(self.body, x, n, picked) for x, n in zip(indices, lengths, strict=False)]
        source = (*place[:axis], *(index for index, _ in found), *place[axis + len(picked) :])
        return source, [check for _, check in found]

    def _after(self, value: Term, checks: list[Term]) -> Term:
        for check in checks:
            value = self.body.emit("after", value.dtype, (value.number, check.number))
        return value


def _fit_for_float32(body: Body, whole: Term, target: DType) -> Term:
    """An integer that float32 holds exactly, and that rounds to `target` as `whole` does: lost bits leave a 1."""
    for bits in range(24, 8 * whole.dtype.size, 12) if target is BFLOAT16 else ():
        last = 1 << bits - 12
        lost = body("bitwise_and", whole, last - 1)
        odd = body("bitwise_or", body("subtract", whole, lost), body("bitwise_and", body("add", lost, last - 1), last))
        is_large = body("greater_equal", whole, 1 << bits)
        if whole.dtype.kind == "i":
            is_large = body("bitwise_or", is_large, body("less", whole, -1 << bits))
        whole = body("where", is_large, odd, whole)
    return whole


def _picked(node: Node, gather: ir.Gather, place: Place) -> Place:
    """The part of a gather's place that indexes its indices."""
    return place[gather.axis :][: max(index.ndim for index in node.operands[1:])]
