"""Turns a group of nodes into a kernel and the numbers to launch it with.

Each output asks for its value at a *place*, which is an index for each axis. A node that the group computes asks in
turn for its operands, at the places that its axis map gives, and any other node is loaded. The match on operations
here says only which instructions each one emits.
"""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.axes import axis_map
from exprc.ir.graph.bodies import dependents
from exprc.ir.graph.dtypes import FLOAT32
from exprc.ir.graph.nodes import Node, recurse, topological
from exprc.ir.kernel.kernel import Fault, Form, Kernel, Store
from exprc.ir.kernel.launch import Buffer, Launch, Loop, Table
from exprc.ir.program import Layout
from exprc.passes.axis_names import Names, zero_unnamed
from exprc.passes.fusion.groups import Group, Output, Point
from exprc.passes.lowering import addressing
from exprc.passes.lowering.attention_masks import find_mask
from exprc.passes.lowering.builder import KernelBuilder, Value
from exprc.passes.lowering.conversions import converted, promoted
from exprc.passes.lowering.indices import ZERO, Index, Place, linear

# A request is for a node's value at a place. A visit yields requests, is sent their values, and returns its own.
_Request: TypeAlias = tuple[Node, Place]
_Visit: TypeAlias = Generator[_Request, Value, Value]


class Placement(NamedTuple):
    """A Placement says where a node's elements are."""

    buffer: Buffer
    layout: Layout


class NodeAccess(NamedTuple):
    """A NodeAccess is a load or a store of a node's memory. `element` counts from the node's first element."""

    node: Node
    element: Index


class Lowered(NamedTuple):
    """A launch with its accesses, from which the planner finds the writes that would spoil a read."""

    launch: Launch
    reads: list[NodeAccess]
    writes: list[NodeAccess]  # in the order of the kernel's stores


class _Softmax(NamedTuple):
    """The values that all the attention nodes of a kernel share."""

    score: Value
    peak: Value
    mass: Value


def lower(
    group: Group, names: dict[Node, Names], memory: dict[Node, Placement], scalar_number: Callable[[Node], int]
) -> Lowered:
    """Return the group's launch. Its kernel depends on no size, stride or value.

    `memory` must have every input and every stored node. `scalar_number` gives the argument that holds a scalar.
    """
    return _Lowering(group, names, memory, scalar_number).run()


class _Lowering:
    def __init__(
        self,
        group: Group,
        names: dict[Node, Names],
        memory: dict[Node, Placement],
        scalar_number: Callable[[Node], int],
    ) -> None:
        self.group = group
        self.names = names
        self.memory = memory
        self.scalar_number = scalar_number
        self.builder = KernelBuilder()
        self.loop_indices = [Index({loop: 1}, {}) for loop in range(len(group.loops))]
        self.values: dict[_Request, Value] = {}
        self.buffers: dict[Node, int] = {}  # each with its number in the kernel
        self.scalars: dict[Node, int] = {}  # likewise
        self.softmax: _Softmax | None = None
        self.carries: list[tuple[int, int]] = []
        self.reads: list[NodeAccess] = []
        self.writes: list[NodeAccess] = []

    def run(self) -> Lowered:
        group, builder = self.group, self.builder
        if group.form is Form.RECURRENCE:
            stores, swept_loops = tuple(self._recurrence()), list(group.trailing_loops)
        else:
            stores = tuple([store for output in group.outputs for store in self._stores(output)])
            swept_loops = [*group.swept, *(group.trailing_loops if group.form is Form.SCAN else ())]
        is_swept = tuple([any(loop in address.loops for loop in swept_loops) for address in builder.addresses])
        memories = [self.memory[node] for node in self.buffers]
        dtypes = tuple([memory.layout.dtype.part for memory in memories])
        pairs, carries = tuple(builder.pairs), tuple(self.carries)
        launch = Launch(
            Kernel(group.form, tuple(builder.instructions), stores, dtypes, is_swept, pairs=pairs, carries=carries),
            tuple([tuple(map(self._launch_loop, nest)) for nest in group.nests()]),
            tuple([address.offset for address in builder.addresses]),
            tuple(builder.sizes),
            tuple([memory.buffer if memory.layout.size else Buffer("nowhere", 0) for memory in memories]),
            tuple(map(self.scalar_number, self.scalars)),
            group.reason,
            self._table() if group.form is Form.SCATTER else Table(),
        )
        return Lowered(launch, self.reads, self.writes)

    def _table(self) -> Table:
        scatter = self.group.outputs[0].node
        assert isinstance(scatter.operation, ir.Scatter)
        layout = self.memory[scatter].layout
        reaches = [stride * (length - 1) for length, stride in zip(layout.shape, layout.strides, strict=True)]
        is_dense = min(reaches) >= 0 and sum(reaches) + 1 == layout.size
        return Table(layout.size if is_dense else 0, scatter.operation.in_any_order)

    def _launch_loop(self, loop: int) -> Loop:
        strides = tuple([address.loops.get(loop, 0) for address in self.builder.addresses])
        return Loop(self.group.loops[loop].length, strides)

    # Places and requests.

    def _place(self, point: Point) -> Place:
        return tuple([ZERO if loop is None else self.loop_indices[loop] for loop in point])

    def _with_reduced(self, node: Node, place: Place) -> Place:
        """Return an accumulation's place, followed by an index for each axis that it reduces."""
        return place + self._place(self.group.reduction_loops[node])

    def _request(self, node: Node, place: Place) -> _Request:
        return node, zero_unnamed(place, self.names[node], ZERO)

    def _operand(self, node: Node, number: int, indices: Place) -> _Request:
        """Return the request for an operand whose indices take no arithmetic."""
        operand = node.operands[number]
        return operand, zero_unnamed(axis_map(node).index_operand(number, indices, ZERO), self.names[operand], ZERO)

    def _evaluate(self, request: _Request) -> Value:
        return recurse(self._visit, request, self.values)

    # Memory.

    def _stores(self, output: Output) -> list[Store]:
        request = self._request(self._before_rounding(output), self._place(output.point))
        return self._stores_of(self._evaluate(request), output)

    def _stores_of(self, value: Value, output: Output, conditions: Sequence[int] = ()) -> list[Store]:
        """Follow the views of an output's target down to the element that the value is written to.

        There is a store for each part of the value, so a complex one has two.
        """
        builder, place, view = self.builder, self._place(output.point), output.target
        while view is not output.node:
            if isinstance(view.operation, ir.Gather):
                indices = [self._evaluate(self._operand(view, k, place)) for k in range(1, len(view.operands))]
                place, checks = addressing.gather_source(builder, view, place, indices)
                value = builder.after(value, checks)
            else:
                place = addressing.view_source(builder, view, place)
            view = view.operands[0]
        element = self._element(view, place)
        if isinstance(view.operation, ir.Scatter) and view.operation.accumulate:
            value = builder(view.operation.op, self._load(view, element), value)
        addresses, displacement = builder.part_addresses(element, view.dtype)
        self.writes += [NodeAccess(view, element)] * len(addresses)
        return [
            Store(
                self._buffer(view), address, part.number, displacement, builder.all([*element.conditions, *conditions])
            )
            for address, part in zip(addresses, builder.parts(value), strict=True)
        ]

    def _before_rounding(self, output: Output) -> Node:
        """Return the output's value without a last cast to a narrow float, since the store rounds by itself.

        The kernel's instructions are then those of the same formula in float32.
        """
        value, stored = output.value, self.memory[output.node].layout.dtype
        is_own_cast = isinstance(value.operation, ir.Cast) and value in self.group.members and value.dtype is stored
        rounds_float32 = is_own_cast and stored.is_narrow and value.operands[0].dtype.arithmetic is FLOAT32
        return value.operands[0] if rounds_float32 else value

    def _element(self, node: Node, place: Place) -> Index:
        layout = self.memory[node].layout
        element = addressing.flat_index(place, layout.shape, layout.strides)
        # No point of a launch reaches an empty array, but a load that moves with no loop may still be made.
        return element if layout.size else linear([(element, 0)])

    def _buffer(self, node: Node) -> int:
        if isinstance(node.operation, ir.Scatter) and any(output.node is node for output in self.group.outputs):
            node = self.group.outputs[0].node  # The scatters of one kernel are versions of one array.
        return self.buffers.setdefault(node, len(self.buffers))

    def _load(self, node: Node, element: Index) -> Value:
        builder, dtype = self.builder, node.dtype.arithmetic
        addresses, displacement = builder.part_addresses(element, dtype)
        operands = (displacement, builder.all(element.conditions))
        parts = [builder.emit("load", dtype.part, operands, (self._buffer(node), address)) for address in addresses]
        return builder.pair(*parts) if dtype.is_complex else parts[0]

    # The instructions of each operation.

    def _visit(self, request: _Request) -> _Visit:
        node, place = request
        builder, operation, dtype = self.builder, node.operation, node.dtype.arithmetic
        if isinstance(operation, ir.Scalar):
            number = self.scalars.setdefault(node, len(self.scalars))
            return builder.convert(builder.emit("scalar", node.dtype.widest, (), number), dtype)
        if node not in self.group.members:
            element = self._element(node, place)
            self.reads.append(NodeAccess(node, element))
            return self._load(node, element)
        match operation:
            case ir.Elementwise(op):
                operands = []
                for number, wanted in enumerate(node.typed.operand_dtypes):
                    value = yield self._operand(node, number, place)
                    operands.append(promoted(builder, node.operands[number], value, wanted))
                value = builder(op.name, *operands)
                if op.name == "power" and dtype.kind == "i":
                    is_natural = builder("greater_equal", operands[1], 0)
                    return builder.after(value, [builder.require(is_natural, Fault.NEGATIVE_POWER, place)])
                return value
            case ir.Cast():
                return converted(builder, operation, node.operands[0], (yield self._operand(node, 0, place)))
            case ir.Copy() | ir.Mark():
                return (yield self._operand(node, 0, place))
            case ir.Iota():
                return builder.value_of(addressing.flat_index(place, node.shape, (1,)))
            case ir.Reduce(op):
                value = yield self._operand(node, 0, self._with_reduced(node, place))
                return builder.on_each_part(lambda x: builder.emit("reduce", dtype.part, [x.number], op.name), value)
            case ir.Matmul():
                return (yield from self._product(node, place))
            case ir.Attention():
                return (yield from self._attention(node, operation, place))
            case ir.Scan(reverse, roles):
                indices, numbers = self._with_reduced(node, place), []
                for number in range(len(roles)):
                    numbers.append((yield self._operand(node, number, indices)).number)
                return builder.emit("scan", dtype, numbers, (reverse, roles))
            case ir.Concat(axis):
                return (yield from self._join(node, axis, place))
            case ir.Gather():
                return (yield from self._gather(node, place))
        return (yield self._request(node.operands[0], addressing.view_source(builder, node, place)))

    def _recurrence(self) -> list[Store]:
        """Emit the step of the group's recurrence, and return the stores of its outputs."""
        builder, group, node = self.builder, self.group, self.group.outputs[0].value.operands[0]
        recurrence = node.operation
        assert isinstance(recurrence, ir.Recurrence)
        body, carried = recurrence.body, recurrence.carried
        if recurrence.reverse:  # The kernel runs forwards, on addresses that move backwards.
            self.loop_indices[0] = linear([(self.loop_indices[0], -1)], node.shape[0] - 1)
        place, serial_numbers = tuple(self.loop_indices), itertools.count()

        def carry(start: Value) -> Value:
            return builder.emit("carry", start.dtype, [start.number], next(serial_numbers))

        def total(term: Value) -> Value:
            return builder.emit("reduce", term.dtype, [term.number], "add")

        values: dict[Node, Value] = {}
        for number, parameter in enumerate(body.parameters):
            value = self._evaluate(self._operand(node, number, place))
            values[parameter] = builder.on_each_part(carry, value) if number < carried else value
        for step in topological(body.results, without=body.parameters):
            operands = [values[operand] for operand in step.operands]
            match step.operation:
                case ir.Elementwise(op):
                    typed = zip(step.operands, operands, step.typed.operand_dtypes, strict=True)
                    values[step] = builder(op.name, *[promoted(builder, *operand) for operand in typed])
                case ir.Cast() as cast:
                    values[step] = converted(builder, cast, step.operands[0], operands[0])
                case _:
                    values[step] = builder.on_each_part(total, operands[0])
        for current, following in zip(body.parameters[:carried], body.results, strict=False):
            parts = zip(builder.parts(values[current]), builder.parts(values[following]), strict=True)
            self.carries += [(part.number, update.number) for part, update in parts]

        summed = dependents(body.nodes, [step for step in body.nodes if isinstance(step.operation, ir.Reduce)])
        stores, stored = [], [*body.parameters[:carried], *body.results[carried:]]
        for output in group.outputs:
            assert isinstance(output.value.operation, ir.RecurrenceOutput)
            result = stored[output.value.operation.number]
            # Of the lines that compute the same element, only the first stores it.
            others = group.other_loops({0, *output.point, *(group.swept if result in summed else ())})
            conditions = [builder("equal", builder.value_of(self.loop_indices[loop]), 0).number for loop in others]
            stores += self._stores_of(values[result], output, conditions)
        return stores

    def _product(self, node: Node, place: Place) -> _Visit:
        builder, group, indices = self.builder, self.group, self._with_reduced(node, place)
        left = yield self._operand(node, 0, indices)
        right = yield self._operand(node, 1, indices)
        if not group.scores:
            return builder.emit("product", node.dtype.arithmetic, [left.number, right.number])
        # An attention kernel takes the queries' factor first. It works in one type, which may be wider than the node's.
        dtype = group.scores.node.dtype.arithmetic
        queries, keys = (right, left) if node in group.transposed else (left, right)
        factors = [builder.convert(queries, dtype).number, builder.convert(keys, dtype).number]
        which_depth = 0 if group.reduction_loops[node] == (group.swept[1],) else 1
        return builder.convert(builder.emit("product", dtype, factors, which_depth), node.dtype.arithmetic)

    def _attention(self, node: Node, attention: ir.Attention, place: Place) -> _Visit:
        builder, indices = self.builder, self._with_reduced(node, place)
        if self.softmax is None:  # a group takes only attention nodes that have the same scores
            self.softmax = self._softmax_of((yield self._operand(node, 0, indices)))
        score, peak, mass = self.softmax
        match attention.part:
            case "log_mass":
                return builder("log", mass)
            case "mass":  # an infinite peak makes every weight NaN
                return builder("add", mass, builder("subtract", peak, peak))
            case "peak":  # the instruction may miss a NaN score, which shows in the mass
                has_nan = builder("bitwise_and", builder("not_equal", mass, mass), builder("less", peak, math.inf))
                return builder("where", has_nan, mass, peak)
        numbers = [score.number]
        for number in range(1, len(node.operands)):
            numbers.append((yield self._operand(node, number, indices)).number)
        weighted = builder.emit("weighted", score.dtype, numbers)
        if attention.part == "average":
            return builder("divide", weighted, mass)
        # An expectation does not read the mass, but that instruction carries the mask.
        return builder.after(builder("multiply", weighted, builder("exp", peak)), [mass])

    def _softmax_of(self, score: Value) -> _Softmax:
        builder = self.builder
        mask = find_mask(builder, score)
        if mask:
            score = builder("where", mask, -math.inf, score)
        mass = builder.emit("mass", score.dtype, [score.number, mask.number] if mask else [score.number])
        return _Softmax(score, builder.emit("peak", score.dtype, [score.number]), mass)

    def _join(self, node: Node, axis: int, place: Place) -> _Visit:
        """Evaluate every piece, and choose the one that the place lies in."""
        places, before_end = addressing.piece_places(self.builder, node, axis, place)
        pieces = []
        for piece, in_piece in zip(node.operands, places, strict=True):
            pieces.append((yield self._request(piece, in_piece)))
        value = pieces.pop()
        while pieces:
            value = self.builder("where", before_end.pop(), pieces.pop(), value)
        return value

    def _gather(self, node: Node, place: Place) -> _Visit:
        indices = []
        for number in range(1, len(node.operands)):
            indices.append((yield self._operand(node, number, place)))
        in_source, checks = addressing.gather_source(self.builder, node, place, indices)
        return self.builder.after((yield self._request(node.operands[0], in_source)), checks)
