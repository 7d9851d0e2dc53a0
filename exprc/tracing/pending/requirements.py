"""Errors that depend on an array's values, such as an index out of range. They must come where Python raises them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from exprc.array.constants import Varying
from exprc.array.expr import Expr
from exprc.array.protocol import Indices
from exprc.engines.records import Device
from exprc.errors import ExprcError
from exprc.ir.graph import operations as ir
from exprc.ir.graph.nodes import Node
from exprc.tracing.frames import SourceLine
from exprc.tracing.pending.inputs import InputArray
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.replay.steps import ReplayStep

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

FAULTS = ("index-out-of-range", "negative-power")  # the codes of the errors that kernels find


class Requirement(NamedTuple):
    holds: Callable[[], Expr]
    error: ExprcError
    checked_by: Node | None
    indices: Indices | None = None  # if it is that these are in range
    line: SourceLine | None = None
    effects: int = 0  # how many stores came before it
    first_lazy: int = 0  # no lazy array before the one of this number depends on it
    versions: Sequence[tuple[InputArray, Node]] = ()  # of the arrays that had been written by then


def hold(tracer: Tracer, requirements: Sequence[Requirement], only_plans: bool = False) -> bool:
    """Test them without writing anything. A replay gives up where they do not hold."""
    in_memory = on_host(requirements)
    if not all(_test_on_host(tracer, indices) for indices in in_memory):
        return False
    if not (requirements := [x for x in requirements if x.indices not in in_memory]):
        return True
    launch, name = (
        _test_of(tracer, requirements),
        tracer.recording.sources.new_variable("r") if tracer.recording else "",
    )
    if only_plans:
        launch.explain(may_fail=True)
        return True
    try:
        result = bool(launch.to_user(launch.run([name], may_fail=True)[0], name, as_tensor=False))
    except ExprcError as error:  # one requirement is about what a failing operation gives
        if error.code not in FAULTS:
            raise
        return False
    if recording := tracer.recording:
        recording.steps[-1] = recording.steps[-1]._replace(check=name)
    return result


def _test_of(tracer: Tracer, requirements: Sequence[Requirement]) -> GraphLaunch:
    every = functools.reduce(operator.and_, [requirement.holds().all() for requirement in requirements])
    return GraphLaunch(tracer, [every._node])


def show_to_scan(tracer: Tracer, requirements: Sequence[Requirement]) -> None:
    """Plan what `hold` may run, so that strict mode has it.

    That is a test of all, or of those that the host cannot test when given NumPy arrays, and after a failure of each.
    """
    computed = [x for x in requirements if not (x.indices and x.indices.node.typed.is_input)]
    for tested in filter(None, [requirements, computed, *([x] for x in requirements)]):
        _test_of(tracer, tested).look()


def on_host(requirements: Sequence[Requirement]) -> list[Indices]:
    """The indices that `hold` tests without a kernel."""
    return [x.indices for x in requirements if x.indices and _is_in_memory(x.indices.node)]


def _is_in_memory(indices: Node) -> bool:
    return type(indices) is Varying and type(indices.value) is np.ndarray


def _are_in_range(indices: Any, length: int) -> bool:
    return not indices.size or (indices.min() >= -length and indices.max() < length)


def _test_on_host(tracer: Tracer, indices: Indices) -> bool:
    """This costs less than a launch, and a GPU is not waited for."""
    with tracer.recorded() as recording:
        name, source = recording.sources.new_variable("r"), recording.sources.of(indices.node.value)
        recording.add_step(
            ReplayStep(f"{name} = {recording.sources.constant(_are_in_range)}({source}, {indices.length})", check=name)
        )
        recording.array_readers += 1
    return _are_in_range(indices.node.value, indices.length)


def need_own_test(
    tracer: Tracer, requirements: Sequence[Requirement], roots: Sequence[Node], written: Sequence[InputArray]
) -> bool:
    """Otherwise the kernels for the roots find the error themselves, before anything has changed."""
    if written:  # the plan then checks all the indices and exponents that it has, before it writes
        planned = [*roots, *(memory.expr._node for memory in written)]
        return len(on_host(requirements)) == len(requirements) or not _are_among(requirements, planned, _planned)
    if tracer.engine().device() is not Device.CPU:  # whose error would wait until a result is read
        return bool(tracer.effects.pending or not tracer.gives_tensors)
    return not _are_among(requirements, roots, _wholly_read)


def _are_among(
    requirements: Sequence[Requirement], roots: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]]
) -> bool:
    """Whether each operation that could fail is reached from the roots."""
    reached, pending = set(roots), list(roots)
    while pending:
        operands = [x for x in operands_of(pending.pop()) if x not in reached]
        reached.update(operands)
        pending += operands
    return all(x.checked_by in reached and 0 not in x.checked_by.shape for x in requirements)


def _planned(node: Node) -> Sequence[Node]:
    """The operands that are sure to be in the plan. A backward pass keeps only what it needs."""
    return () if isinstance(node.operation, ir.Gradient | ir.CustomGradient | ir.OnGrid) else node.operands


def _wholly_read(node: Node) -> Sequence[Node]:
    """The operands of which a kernel computes every element, and so tests every index."""
    match node.operation:
        case _ if 0 in node.shape:
            return ()
        case ir.Elementwise(op):
            return node.operands[:1] if op.name == "where" else node.operands
        case ir.Cast() | ir.Rearrange() | ir.Reshape() | ir.Broadcast() | ir.Reduce() | ir.ArgReduce():
            return node.operands
    return ()
