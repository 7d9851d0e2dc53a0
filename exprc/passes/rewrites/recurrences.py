"""Turns a loop whose carries change only by elementwise work into a `Recurrence`, which is one kernel.

The *chain* is the work that leads from the carries to their next values. What it reads and does not depend on a carry
is *lifted*: computed outside, as an array with a first axis for the steps, which fusion then brings into the kernel.
The stacked values are computed in the kernel too, if they are elementwise or sum over one short axis of the carries.
Any other is lifted as well, and reads stacked values of the chain.
"""

import functools
import math
from collections.abc import Collection, Iterable, Sequence

from exprc.ir.builders.control_flow import as_weak, may_fail, placeholder
from exprc.ir.builders.creation import full
from exprc.ir.builders.elementwise import apply, cast, scalar
from exprc.ir.builders.views import expand_dims, rearrange
from exprc.ir.graph import operations as ir
from exprc.ir.graph.bodies import Body, dependents, substituted
from exprc.ir.graph.dtypes import INT64
from exprc.ir.graph.nodes import Node, make, rewrite, topological, use_counts, with_operands
from exprc.ir.kernel.scan import MAX_STATE
from exprc.passes.axis_names import Names, name_axes
from exprc.passes.loops.lifting import lifted

MAX_NODES = 300  # A longer body would overfill a kernel.
# Ctrl-C does not end a kernel. So a loop whose arrays do not bound its time stays one beyond about a second's work.
MAX_UNBOUNDED_POINTS = 1 << 30
_FEWEST_LINES = 16  # Fewer lines take as long as this many.

_ELEMENTWISE = ir.Pointwise | ir.Rearrange | ir.Broadcast
_LIFTED = ir.Pointwise | ir.View | ir.Reduce
_ADD = ir.ELEMENTWISE["add"]


def recognise_recurrences(roots: Sequence[Node]) -> list[Node]:
    """Replace each loop that can be one kernel. The graph must have been differentiated, and is left unsimplified."""
    outputs: dict[Node, list[Node] | None] = {}

    def replace(node: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, ir.Output) and isinstance(loop := operands[0].operation, ir.Loop):
            if operands[0] not in outputs:
                is_counted = loop.length and loop.carried and not (loop.stops or loop.resumable)
                outputs[operands[0]] = _Step(loop, operands[0].operands).outputs() if is_counted else None
            if found := outputs[operands[0]]:
                return found[node.operation.number]
        return with_operands(node, operands)

    return rewrite(roots, replace)


class _Step:
    """A Step is the body of one loop, on its way to being a recurrence."""

    def __init__(self, loop: ir.Loop, operands: Sequence[Node]) -> None:
        self.loop, self.length = loop, loop.length or 0
        counter, *parameters = loop.body.parameters
        given = list(zip(parameters, operands, strict=True))
        results = rewrite(loop.body.results, _without_marks)
        self.initial = dict(given[: loop.carried])
        self.following = dict(zip(self.initial, results, strict=False))
        self.stacked = [cast(result, result.dtype) for result in results[loop.carried :]]
        self.rows = {
            counter: make(ir.Iota(self.length, True)),
            **dict(given[loop.carried : loop.carried + loop.sliced]),
        }
        self.invariants = dict(given[loop.carried + loop.sliced :])
        # The loop has an array with this many elements for each step. It is given no larger one.
        self.largest_row = max(map(_size, [*self.rows, *self.stacked]))

    def outputs(self) -> list[Node] | None:
        """Return what stands for each output of the loop, or None if it has to stay a loop."""
        original = list(self.initial)
        totals = {carry: found for carry in original if (found := self._accumulate_by_line(carry))}
        order = topological([*self.initial, *self.following.values(), *self.stacked])
        self.carried = dependents(order, self.initial)
        self.varying = dependents(order, [*self.initial, *self.rows])
        chain = self.carried.intersection(topological([*self.initial, *self.following.values()]))
        if len(order) > MAX_NODES or not all(self._is_possible(x, x in chain) for x in order if x in self.varying):
            return None
        read_later = [x for x in self.stacked if x in self.carried and not self._is_elementwise(x)]
        links = chain.intersection(x for node in topological(read_later, without=chain) for x in node.operands)
        direct = [value for value in self.stacked if value in self.carried and value not in read_later]
        values = self._recurrence([*direct, *read_later])
        if values is None and read_later and max(map(_size, links)) <= self.largest_row:
            values = self._recurrence([*direct, *(node for node in order if node in links)])
        if values is None:
            return None
        last, stacks = values
        for carry, (start, terms) in totals.items():
            last[carry] = cast(
                functools.reduce(functools.partial(apply, "add"), substituted(terms, last), start), carry.dtype
            )
        shapes = [(self.length, *value.shape) for value in self.stacked]
        arrays = zip(self._lifted(self.stacked, stacks), shapes, strict=True)
        whole = [node if node.shape == shape else make(ir.Broadcast(shape), node) for node, shape in arrays]
        return [cast(scalar(self.length), INT64), *(last[carry] for carry in original), *whole]

    def _is_possible(self, node: Node, is_in_chain: bool) -> bool:
        if node.value is not None:
            return True
        if isinstance(node.operation, ir.Reduce) and _size(node) > self.largest_row:
            return False
        return isinstance(node.operation, _ELEMENTWISE if is_in_chain else _LIFTED) and not may_fail(node)

    def _is_elementwise(self, value: Node) -> bool:
        nodes = self.carried.intersection(topological([value]))
        return all(node.value is not None or isinstance(node.operation, _ELEMENTWISE) for node in nodes)

    def _accumulate_by_line(self, carry: Node) -> tuple[Node, list[Node]] | None:
        """If a carry only adds up sums, as the gradient of an invariant does, carry the terms of those sums instead.

        Return the carry's initial value, and what to add to it in terms of the new carries' last values.
        """
        uses = use_counts(topological(roots := [*self.following.values(), *self.stacked]), roots)
        terms, rest = [], self.following[carry]
        while rest is not carry:
            if uses[rest] > 1 or rest.dtype is not carry.dtype or rest.dtype.is_narrow:
                return None
            if isinstance(rest.operation, ir.Cast):
                (rest,) = rest.operands
            elif rest.operation is _ADD:
                rest, term = rest.operands if carry in topological(rest.operands[:1]) else rest.operands[::-1]
                terms.append(term)
            else:
                return None
        cores = [_summed_value(term) for term in terms]
        if uses[carry] > 1 or cores == terms or any(term.dtype is not carry.dtype for term in terms):
            return None
        del self.following[carry]
        sums = []
        for term, core in zip(terms, cores, strict=True):
            total = placeholder(core.shape, core.dtype)
            self.initial[total], self.following[total] = (
                full(core.shape, scalar(0), core.dtype),
                apply("add", total, core),
            )
            sums += substituted([term], {core: total})
        return self.initial.pop(carry), sums

    def _recurrence(self, stacked: Sequence[Node]) -> tuple[dict[Node, Node], dict[Node, Node]] | None:
        """Return the last value of each carry and the array of each of `stacked`, if one kernel can compute them."""
        roots = [*self.following.values(), *stacked]
        inside = [node for node in topological([*self.initial, *roots]) if node in self.carried]
        read = [*(operand for node in inside for operand in node.operands), *roots]
        inputs = [node for node in dict.fromkeys(read) if node not in self.carried]
        names = self._names(inputs, inside)
        lengths = _line_lengths(names)
        sums = [node for node in inside if node.value is None and not isinstance(node.operation, _ELEMENTWISE)]
        if not lengths or not _can_sum(sums, inside, names, lengths):
            return None
        lines = math.prod(lengths.values())
        is_unbounded = lines > self.largest_row or not (self.loop.sliced or self.stacked)
        if not lines or (is_unbounded and self.length * max(lines, _FEWEST_LINES) > MAX_UNBOUNDED_POINTS):
            return None
        summed = [_summed_name(node, names) for node in sums[:1]]
        axes = [*(name for name in lengths if name is not None and name not in summed), *summed]

        def aligned(array: Node, like: Node) -> Node:
            """Return an array whose axes are the steps and then those of `like`, with the axes of the recurrence."""
            places = [1 + names[like].index(name) if name in names[like] else None for name in axes]
            return rearrange(array, [0, *places])

        operands = [aligned(expand_dims(start, 0), carry) for carry, start in self.initial.items()]
        operands += map(aligned, self._lifted(inputs, {}), inputs)
        shape = (self.length, *(lengths[name] for name in axes))
        body = _on_numbers([*self.initial, *inputs], inside, roots)
        recurrence = make(ir.Recurrence(body, shape, len(self.initial), self.loop.reverse, bool(sums)), *operands)

        def output(number: int, like: Node, *steps: int) -> Node:
            pairs = zip(names[like], like.shape, strict=True)
            places = [None if name is None or lengths[name] != size else 1 + axes.index(name) for name, size in pairs]
            return make(ir.RecurrenceOutput(number, (*steps, *places), like.dtype), recurrence)

        last = {carry: output(number, carry) for number, carry in enumerate(self.initial)}
        return last, {value: output(number, value, 0) for number, value in enumerate(stacked, len(last))}

    def _names(self, inputs: Sequence[Node], inside: Sequence[Node]) -> dict[Node, Names]:
        """Name the axes of the kernel's nodes. A carry lines up with its next value, and with carries of its shape."""
        leaves = {node: placeholder(node.shape, node.dtype) for node in inputs}
        copies = substituted([*inputs, *inside], leaves)
        copy = dict(zip([*inputs, *inside], copies, strict=True))
        by_shape = {carry.shape: carry for carry in self.initial}
        pairs = [*self.following.items(), *((carry, by_shape[carry.shape]) for carry in self.initial)]
        names = name_axes(topological([*copies, *(apply("where", True, copy[a], copy[b]) for a, b in pairs)]))
        return {node: names[twin] for node, twin in copy.items()}

    def _lifted(self, values: Sequence[Node], stacks: dict[Node, Node]) -> list[Node]:
        """Return the values at every step, along a new first axis. Its length is 1 for one that never changes."""
        return lifted(values, self.length, {**self.rows, **stacks}, self.invariants)


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _without_marks(node: Node, operands: tuple[Node, ...]) -> Node:
    """Drop what matters only to a gradient. A body that still takes one keeps its `Backward`, and so stays a loop."""
    return operands[0] if isinstance(node.operation, ir.Mark | ir.CustomGradient) else with_operands(node, operands)


def _is_sum(node: Node) -> bool:
    return isinstance(node.operation, ir.Reduce) and node.operation.op.name == "add"


def _summed_value(term: Node) -> Node:
    """Return the value that a term is a sum or a transposed sum of, or else the term itself."""
    core = term
    while _is_sum(core) or isinstance(core.operation, ir.Rearrange | ir.Reshape):
        (core,) = core.operands
    return core


def _line_lengths(names: dict[Node, Names]) -> dict[int | None, int] | None:
    """Return the length of each name, or None unless one node has an element for every line, and none has two."""
    lengths: dict[int | None, int] = {None: 1}
    for node in sorted(names, key=_size, reverse=True):
        named = [name for name in names[node] if name is not None]
        if len(set(named)) < len(named):
            return None
        for name, length in zip(names[node], node.shape, strict=True):
            if lengths.setdefault(name, length) == 1:
                lengths[name] = length
            elif length not in (1, lengths[name]):
                return None
    return lengths if math.prod(lengths.values()) == max(map(_size, names)) else None


def _summed_name(node: Node, names: dict[Node, Names]) -> int | None:
    """Return the name of the one axis that the node sums over, if it is such a sum."""
    if not (isinstance(node.operation, ir.Reduce) and _is_sum(node) and len(node.operation.axes) == 1):
        return None
    return names[node.operands[0]][node.operation.axes[0]]


def _can_sum(
    sums: Sequence[Node], inside: Sequence[Node], names: dict[Node, Names], lengths: dict[int | None, int]
) -> bool:
    """Tell whether these nodes all sum over one short axis, which nothing that reads them has, and leave some lines."""
    if not sums:
        return True
    name, *others = {_summed_name(node, names) for node in sums}
    if others or name is None or lengths[name] > MAX_STATE or len(lengths) <= 2:
        return False
    if any(_size(node.operands[0]) != _size(node) * lengths[name] for node in sums):
        return False
    after = dependents(inside, sums)
    read = [operand for node in after.difference(sums) for operand in node.operands]
    has_carry = any(operand in inside and operand not in after for operand in read)
    return not has_carry and not any(name in names[node] for node in (*after, *read))


def _on_numbers(leaves: Collection[Node], inside: Iterable[Node], results: Sequence[Node]) -> Body:
    """Return the kernel's nodes as a body on single numbers, which has a parameter for each of `leaves`."""
    parameters = [placeholder((), leaf.dtype) for leaf in leaves]
    new = {leaf: as_weak(x) if leaf.type.weak else x for leaf, x in zip(leaves, parameters, strict=True)}
    for node in inside:
        operands = [new[operand] for operand in node.operands]
        match node.operation:
            case ir.Reduce(op):
                new[node] = make(ir.Reduce(op, ()), *operands)
            case ir.Elementwise() | ir.Cast():
                new[node] = make(node.operation, *operands)
            case ir.Rearrange() | ir.Broadcast():
                new[node] = operands[0]
    return Body(parameters, [new[result] for result in results])
