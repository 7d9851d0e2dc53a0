"""Runs a function once on expressions, and records what its plan needs."""

from __future__ import annotations

import functools
import itertools
import threading
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exprc.dsl import captures, constants, draws, mutation, trees
from exprc.dsl.expr import Expr, Partial, node_of
from exprc.dsl.mutation import Argument
from exprc.dsl.numpy_api.stand_ins import stand_in
from exprc.dsl.surroundings import Surroundings
from exprc.dsl.traced_float import Tape, TracedFloat
from exprc.engines.host import shares_memory, start_of
from exprc.engines.tensor import Tensor, leaf_node
from exprc.errors import ArgumentError, ExprcError
from exprc.ir import operations as ir
from exprc.ir.build import views
from exprc.ir.build.grid import fit, widened_shape
from exprc.ir.nodes import Node, leaf_identity, signature, topological

ATTEMPTS = 4  # to trace while no other thread draws from a generator that the function could reach


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


def is_float_number(value: Any) -> bool:
    return isinstance(value, float | np.floating)


class Returned(NamedTuple):
    """One leaf of what the function returns."""

    source: str  # "new", "transposed" for the transpose of a new one, "array", "float" or "constant"
    which: Any  # its number among the plan's new arrays, the arrays or the tape's values; or the constant


@dataclass(frozen=True)
class Trace:
    """A plan's arguments are the call's arrays, then `captured`, then the tape's values that are `used`."""

    captured: list[Any]
    tape: Tape
    used: list[int]
    structure: trees.Structure
    returned: list[Returned]
    destinations: list[int | None]
    written: list[int]
    watches: list[captures.Watch]
    draws: list[draws.Draw]  # numbered among `captured`
    placement: list[Any]  # of the arrays, if there are draws

    def may_draw_for(self, arrays: list[Any]) -> bool:
        """A plan refuses other layouts, but only once it is given the draws, which the generators would then skip."""
        return not self.draws or _placement([*arrays, *self.captured], self.written) == self.placement

    def afresh(self) -> list[Any]:
        """`captured`, with new random numbers."""
        arrays = list(self.captured)
        for repeat, number in self.draws:
            drawn = repeat()
            if number is not None:
                arrays[number] = drawn
        return arrays


class Graph(NamedTuple):
    roots: list[Node]
    leaves: list[Node]


class Tracer:
    def __init__(self, unseen: draws.Unseen) -> None:
        self.tape = Tape()
        self.watches: list[captures.Watch] = []
        self.arrays: list[Any] = []
        self.leaves: list[Node] = []
        self.arguments: list[Argument] = []
        self.draws: list[draws.Draw] = []
        self.unseen = unseen
        self.tables: dict[int, Any] = {}  # arrays of constants that only this trace holds
        self.made_by_numpy: set[Node] = set()
        self.has_copied = False  # a copy is in C order
        self.captured: dict[int, Argument] = {}  # by the array's identity
        # The arrays that have no stand-in, each with a digest from its first use.
        self.read: dict[int, tuple[Any, int]] = {}
        self._watched: set[tuple[int, str]] = set()
        self.called: set[types.FunctionType] = set()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (plain := captures.plain_function(function)) and plain not in self.called:
            self.called.add(plain)
            self.watches += [(captures.reader(plain, x), value) for x, value in captures.variables(plain).items()]
        is_ours = plain is not None and captures.is_library(plain.__module__)
        return captures.call_with(function, self.capture if is_ours else self.substitute, args, kwargs)

    def substitute(self, value: Any, is_only_called: bool = False) -> Any:
        """What the function sees for one of its variables."""
        if is_only_called and type(value) is types.FunctionType and not captures.is_library(value.__module__):
            return _helper(value)
        return stand_in(draws.stand_in(self, self.capture(value)))

    def watch(self, owner: object, name: str, value: Any) -> None:
        if (id(owner), name) not in self._watched:
            self._watched.add((id(owner), name))
            self.watches.append((functools.partial(getattr, owner, name), value))

    def given(self, value: Any) -> Any:
        """What it sees for an argument."""
        if is_array(value) or is_float_number(value):
            return self.argument(value) if is_array(value) else self.tape.argument(value)
        return draws.stand_in(self, value)

    def capture(self, value: Any, is_only_called: bool = False) -> Any:
        if not is_array(value):
            return value
        if id(value) not in self.captured:
            try:
                self.captured[id(value)] = self.argument(value)
            except ExprcError:  # such as an array of strings, which the function may use in its own way
                return value
        return self.captured[id(value)]

    def argument(self, array: Any) -> Argument:
        leaf = Node(leaf_node(array).step, (), object())
        memory = _host_memory(array)
        argument = Argument(len(self.arguments), leaf, () if memory is None else memory.strides)
        for other, earlier in zip(self.arguments, self.arrays, strict=True):
            if (relation := _relation(array, earlier)) is not None:
                getattr(argument, relation).append(other)
                getattr(other, relation).append(argument)
        # An inner jitted function's captures arrive late, perhaps after a write.
        for other in (*argument._same, *argument._sharing):
            if other._latest is not self.leaves[other._number]:
                other._node = other._latest
        self.arrays.append(array)
        self.leaves.append(leaf)
        self.arguments.append(argument)
        return argument


def _helper(function: types.FunctionType) -> Callable[..., Any]:
    """A function that the traced one calls. Its variables get the same treatment."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = active.get()
        return tracer.call(function, args, kwargs) if tracer else function(*args, **kwargs)

    call.__module__, call.__dict__ = __name__, function.__dict__
    return call


def _host_memory(array: Any) -> np.ndarray[Any, Any] | None:
    memory = array._storage if isinstance(array, Tensor) else array
    return memory if isinstance(memory, np.ndarray) else None


def _relation(first: Any, second: Any) -> str | None:
    a, b = _host_memory(first), _host_memory(second)
    if a is None or b is None:
        return "_same" if getattr(first, "_storage", first) is getattr(second, "_storage", second) else None
    if not shares_memory(a, b):
        return None
    described = [(start_of(x), x.shape, x.strides, x.dtype) for x in (a, b)]
    return "_same" if described[0] == described[1] else "_sharing"


def _placement(arrays: list[Any], written: list[int]) -> list[Any]:
    """The strides, and what shares memory with an array that is written, at what distance."""
    memories = [*map(_host_memory, arrays)]
    starts = [0 if x is None else start_of(x) for x in memories]
    pairs = itertools.product(written, range(len(arrays)))
    shared = [(a, b, starts[b] - starts[a]) for a, b in pairs if a != b and _relation(arrays[a], arrays[b])]
    return [*(None if x is None else (x.strides, x.flags.aligned) for x in memories), *shared]


active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def trace(function: Callable[..., Any], structure: trees.Structure, values: list[Any]) -> tuple[Trace, Graph]:
    """`values` are the leaves of (args, kwargs)."""
    outcomes = []
    for _ in range(ATTEMPTS if threading.active_count() > 1 else 1):
        around = Surroundings(function, values)
        unseen = draws.Unseen(around.found, around.names)
        traced = _trace(Tracer(unseen), around, function, structure, values)
        if unseen.may_make_generators and _numbers(*traced) != _numbers(
            *_trace(Tracer(unseen), around, function, structure, values)
        ):
            raise draws.replayed()
        if not unseen.has_drawn():
            return traced
        outcomes.append((signature(traced[1].roots)[0], _numbers(*traced)))
    if outcomes.count(outcomes[0]) == ATTEMPTS and unseen.are_drawn_elsewhere(*around.named()):
        return traced
    raise draws.replayed()


def _numbers(traced: Trace, graph: Graph) -> list[Any]:
    """All that a plan would reuse."""
    values = [*(leaf.value for leaf in signature(graph.roots)[1]), *(which for _, which in traced.returned)]
    values += [x for entry in traced.tape.entries for _, x in entry.operands]
    return [captures.digest(x) if isinstance(x, np.ndarray) else repr(x) for x in values if type(x) is not object]


def _trace(
    tracer: Tracer, around: Surroundings, function: Callable[..., Any], structure: trees.Structure, values: list[Any]
) -> tuple[Trace, Graph]:
    stand_ins = [tracer.given(value) for value in values]
    given, floats = len(tracer.arrays), len(tracer.tape.values)
    args, kwargs = trees.unflatten(structure, iter(stand_ins))
    token = active.set(tracer)
    try:
        with mutation.tracing():
            outputs: list[Any] = []
            output_structure = trees.flatten(tracer.call(function, args, kwargs), outputs)
            roots, returned = _results(tracer, outputs)
            destinations: list[int | None] = [None] * len(roots)
            for number, (argument, leaf) in enumerate(zip(tracer.arguments, tracer.leaves, strict=True)):
                if argument._latest is not leaf and (not argument._same or argument._same[0]._number > number):
                    roots.append(argument._latest)
                    destinations.append(number)
            if around.settle():
                tracer.watches.append((object, None))  # which never holds: each call must make its own changes
            roots = constants.with_tables(roots, tracer) if tracer.made_by_numpy else roots
    except constants.Escape as escape:
        raise escape.args[0].with_traceback(escape.__traceback__) from None
    finally:
        active.reset(token)
        tracer.tape.is_open = False
    _check_containers(structure, stand_ins, (args, kwargs))
    if any(captures.digest(array) != before for array, before in tracer.read.values()):
        raise ArgumentError(
            "untraced-output",
            "an array that is not traced changed after an expression used it. Write `a = a * 2` for `a *= 2`, "
            "or take np.array(a) of it first.",
        )

    used = sorted({*range(floats), *tracer.tape.leaves})
    scalars = [TracedFloat(tracer.tape, number).parameter() for number in used]
    known = set(map(leaf_identity, (*tracer.leaves, *scalars)))
    unknown = [x for x in signature(roots)[1] if leaf_identity(x) not in known]
    deeper = [x for x in unknown if type(x.value) not in (int, float)]
    captured = [*tracer.arrays[given:], *(leaf.value for leaf in deeper)]
    written = [number for number in destinations if number is not None]
    tracer.watches += around.watches(tracer.called, set(tracer.captured), [x.value for x in unknown if not x.type.weak])
    drawn = [x if x.number is None else x._replace(number=x.number - given) for x in tracer.draws]
    placement = _placement([*tracer.arrays[:given], *captured], written) if drawn else []
    recorded = Trace(
        captured, tracer.tape, used, output_structure, returned, destinations, written, tracer.watches, drawn, placement
    )
    return recorded, Graph(roots, [*tracer.leaves, *deeper, *scalars])


def _results(tracer: Tracer, outputs: list[Any]) -> tuple[list[Node], list[Returned]]:
    roots: list[Node] = []
    known = {id(argument): Returned("array", number) for number, argument in enumerate(tracer.arguments)}
    for output in outputs:
        if id(output) in known:
            continue
        if type(output) is TracedFloat:
            known[id(output)] = Returned("float", output._number)
        elif isinstance(output, Expr | Partial) or is_array(output):
            node = fit(node := node_of(output), widened_shape(node))
            is_fortran = _has_fortran_order(tracer, node)
            known[id(output)] = Returned("transposed" if is_fortran else "new", len(roots))
            roots.append(_turned(node) if is_fortran else node)
        elif output is None or isinstance(output, int | float | str | np.generic):
            known[id(output)] = Returned("constant", output)
        else:
            raise ArgumentError(
                "bad-result",
                f"cannot return a {type(output).__name__}. Return arrays and numbers, also in tuples, lists and dicts.",
            )
    return roots, [known[id(output)] for output in outputs]


def _turned(result: Node) -> Node:
    """A join stays outermost, where it can be written piece by piece."""
    if isinstance(result.operation, ir.Concat):
        return views.concat([*map(views.transpose, result.operands)], result.ndim - 1 - result.operation.axis)
    return views.transpose(result)


def _has_fortran_order(tracer: Tracer, result: Node) -> bool:
    """Whether it is a join or an elementwise formula of such arrays, whose order NumPy keeps. Turning it is slow."""
    are_arrays = all(isinstance(x, np.ndarray) for x in tracer.arrays)
    if tracer.has_copied or not are_arrays or all(x.flags.c_contiguous for x in tracer.arrays):
        return False
    arrays = dict(zip(tracer.leaves, tracer.arrays, strict=True))
    pieces = result.operands if isinstance(result.operation, ir.Concat) else (result,)
    whole = [node for piece in pieces for node in topological([piece]) if node.shape == piece.shape]
    flags = [arrays[node].flags for node in whole if node in arrays]
    keeps_order = all(node in arrays or isinstance(node.operation, ir.Pointwise) for node in whole)
    return keeps_order and bool(flags) and all(x.f_contiguous and not x.c_contiguous for x in flags)


def _check_containers(structure: trees.Structure, stand_ins: list[Any], arguments: Any) -> None:
    """The function had copies of the caller's lists and dicts, so a change to one would be lost."""
    after: list[Any] = []
    if trees.flatten(arguments, after) != structure or any(x is not y for x, y in zip(after, stand_ins, strict=True)):
        raise ArgumentError(
            "container-changed",
            "a jitted function cannot change a list or dict that it is given. "
            "Write into the array (`params[k][...] = value`), or return the new one.",
        )
