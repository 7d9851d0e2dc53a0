"""A plan is the list of launches that compute some results, with everything decided but the arguments' values.

A graph with loops, branches or calls to the host becomes a *program*, whose steps run several plans.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from exprc.ir.graph import operations as ir
from exprc.ir.graph.dtypes import DType
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.tensor_types import Shape
from exprc.ir.kernel.launch import Buffer, Launch


class Layout(NamedTuple):
    """A Layout says how an array lies in memory. Its strides are counted in elements."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Call(NamedTuple):
    """A Call holds what a plan may assume of its arguments."""

    # An array is described by its layout, and a scalar by its 64-bit dtype.
    arguments: tuple[Layout | DType, ...]
    # For each result, this is the number of the argument that receives it, or None for a new array.
    destinations: tuple[int | None, ...]
    # A key is a destination and another argument that shares its memory. The value is the distance in bytes from the
    # start of the first to the start of the second.
    overlaps: Mapping[tuple[int, int], int] = MappingProxyType({})

    @property
    def writes_in_place(self) -> bool:
        return any(destination is not None for destination in self.destinations)


class Bound(NamedTuple):
    """A Bound says what some integers must be: indices of an axis of this `length` or, with None, at least 0.

    The second kind is for the exponents of an integer power.
    """

    values: Node
    length: int | None


class Plan(NamedTuple):
    """A Plan is what the passes give to a backend. It holds no array, so it serves every call that fits `call`."""

    call: Call
    # These are the values of the scalars that the passes have made. They are numbered after the arguments.
    constants: tuple[float, ...]
    # These are the new arrays that it returns.
    results: tuple[Layout, ...]
    # All temporaries share one arena. These are the size and the offset of each, and the arena's size, in bytes.
    temporary_bytes: tuple[int, ...]
    temporaries: tuple[int, ...]
    arena_bytes: int
    launches: tuple[Launch, ...]
    # These are all that the plan can fail on, or None if only its kernels can tell. The value of a leaf in a bound
    # is the number of an argument, as in `Launch.scalars`.
    bounds: tuple[Bound, ...] | None = ()
    # If the plan writes in place, every fault has shown once these temporaries are stored, and no argument is
    # written before that.
    checks: frozenset[Buffer] = frozenset()
    # These are the destinations whose old elements the plan neither reads nor keeps.
    replaced: frozenset[int] = frozenset()


class Block(NamedTuple):
    """A Block runs a plan. This and the other steps name their values by the numbers of the program's slots."""

    plan: Plan
    arguments: tuple[int, ...]
    results: tuple[int, ...]  # These receive the plan's new arrays.
    # This is the graph that was planned, for an engine that compiles graphs. Its leaves hold no array.
    roots: tuple[Node, ...]
    leaves: tuple[Node, ...]


class Host(NamedTuple):
    """This step has NumPy compute some arrays."""

    call: ir.HostCall
    arguments: tuple[int, ...]
    results: tuple[int, ...]


class Swap(NamedTuple):
    """A Swap exchanges the memory of two slots, so that a trip's result becomes a carry without a copy."""

    first: int
    second: int


class Loop(NamedTuple):
    """A Loop repeats its steps. The last plan of a trip is the only one that changes a carry."""

    counter: int  # This slot is a scalar, which counts the trips from 0, and ends as their number.
    length: int | None
    limit: int | None  # Without a `length`, this slot holds it as one int64.
    stop: int | None  # This slot holds one byte, and no trip starts unless that is 0.
    resumable: bool  # `ir.Loop` explains these two.
    interruptible: bool
    steps: tuple[Step, ...]
    unset: tuple[int, ...]  # No step has filled these slots before, and the trips write all their rows.


class If(NamedTuple):
    """This step runs one of two lists of steps, as the bool in a slot says."""

    condition: int
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


Step: TypeAlias = Block | Host | Swap | Loop | If


class Program(NamedTuple):
    """A Program is to a graph with control flow what a plan is to any other.

    Its values lie in *slots*. The first are its arguments, and the others are dense arrays and loop counters. Only its
    last step writes to an argument, so a failure leaves them as they were.
    """

    call: Call
    slots: tuple[Layout | DType, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # These slots are the new arrays that it returns.

    def blocks(self) -> list[Block]:
        return [step for step in all_steps(self.steps) if isinstance(step, Block)]

    def layout(self, slot: int) -> Layout:
        layout = self.slots[slot]
        assert isinstance(layout, Layout)
        return layout

    def with_plans(self, change: Callable[[Plan], Plan]) -> Program:
        return self._replace(steps=_with_plans(self.steps, change))


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the steps in the order of their text, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from all_steps(step.steps)
        elif isinstance(step, If):
            yield from all_steps(step.if_true + step.if_false)


def _with_plans(steps: Sequence[Step], change: Callable[[Plan], Plan]) -> tuple[Step, ...]:
    def changed(step: Step) -> Step:
        match step:
            case Block():
                return step._replace(plan=change(step.plan))
            case Loop():
                return step._replace(steps=_with_plans(step.steps, change))
            case If(condition, if_true, if_false):
                return If(condition, _with_plans(if_true, change), _with_plans(if_false, change))
        return step

    return tuple(map(changed, steps))
