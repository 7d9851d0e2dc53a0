"""Tests *requirements*: the conditions on arrays' values without which NumPy raises, such as that indices are in range.

A lazy operation cannot raise at its own line, but the error must leave the state that it would have left there. So the
requirements are tested before anything is written: on the host, by a kernel of their own, or by the flush's kernels.
"""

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
from exprc.support.symbolic import example
from exprc.tracing.frames import SourceLine
from exprc.tracing.pending.inputs import InputArray
from exprc.tracing.pending.launching import GraphLaunch
from exprc.tracing.replay.steps import ReplayStep

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

# These are the codes of the errors that kernels find as they run.
KERNEL_ERROR_CODES = ("index-out-of-range", "negative-power")
FEW_INDICES = 16  # Python goes through so many sooner than NumPy starts a reduction.


class Requirement(NamedTuple):
    """A requirement is a condition without which an operation raises. It holds the point of the call to go back to."""

    holds: Callable[[], Expr]  # builds an array of booleans, all of which must be true
    error: ExprcError
    checked_by: Node | None  # a kernel that computes all of this node finds the error itself
    indices: Indices | None = None  # given if the condition is that they are in range
    line: SourceLine | None = None
    stores_before: int = 0  # the number of deferred stores that came before the operation
    first_lazy: int = 0  # no lazy array with a lower number depends on the operation
    versions: Sequence[tuple[InputArray, Node]] = ()  # what each array with a pending write held before it


def all_hold(tracer: Tracer, requirements: Sequence[Requirement], only_plans: bool = False) -> bool:
    """Test the requirements without writing anything. A replay gives up where they do not hold."""
    on_host = indices_on_host(requirements)
    if not all(test_on_host(tracer, indices) for indices in on_host):
        return False
    for_kernel = [requirement for requirement in requirements if requirement.indices not in on_host]
    if not for_kernel:
        return True
    launch = _test_launch(tracer, for_kernel)
    variable = tracer.recording.sources.new_variable("r") if tracer.recording else ""
    if only_plans:
        launch.explain(may_fail=True)
        return True
    try:
        storage = launch.run([variable], may_fail=True)[0]
        outcome = bool(launch.user_array(storage, variable, as_tensor=False))
    except ExprcError as error:  # One requirement is about the result of an operation that fails another.
        if error.code not in KERNEL_ERROR_CODES:
            raise
        return False
    if recording := tracer.recording:
        recording.steps[-1] = recording.steps[-1]._replace(check=variable)
    return outcome


def _test_launch(tracer: Tracer, requirements: Sequence[Requirement]) -> GraphLaunch:
    """Return the launch that computes whether all of them hold."""
    return GraphLaunch(tracer, [conjunction(requirements)], purpose="it tests whether NumPy would raise an error here")


def conjunction(requirements: Sequence[Requirement]) -> Node:
    holds: Expr = functools.reduce(operator.and_, [requirement.holds().all() for requirement in requirements])
    return holds._node


def plan_every_test(tracer: Tracer, requirements: Sequence[Requirement]) -> None:
    """Show the precompiler each plan that `all_hold` may run, so that strict mode has it.

    That is a test of all, or of those that the host cannot test when given NumPy arrays, and after a failure of each.
    """
    never_on_host = [each for each in requirements if not (each.indices and each.indices.node.typed.is_input)]
    singles = [[requirement] for requirement in requirements]
    for tested in (requirements, never_on_host, *singles):
        if tested:
            _test_launch(tracer, tested).run_unrecorded()


# Testing on the host


def indices_on_host(requirements: Sequence[Requirement]) -> list[Indices]:
    """Return the indices that `all_hold` tests without a kernel, because they are a real NumPy array."""
    all_indices = [requirement.indices for requirement in requirements if requirement.indices]
    return [each for each in all_indices if type(each.node) is Varying and type(each.node.value) is np.ndarray]


def test_on_host(tracer: Tracer, indices: Indices) -> bool:
    """Test the indices with NumPy, which costs less than a launch and does not wait for a GPU."""
    with tracer.recorded() as recording:
        sources = recording.sources
        variable, source = sources.new_variable("r"), sources.of(indices.node.value)
        length = sources.of(tracer.sizes.traced(indices.length) if tracer.sizes else indices.length)
        test = f"{variable} = {sources.constant(_are_in_range)}({source}, {length})"
        recording.add_step(ReplayStep(test, check=variable))
        recording.array_readers += 1
    return _are_in_range(indices.node.value, example(indices.length))


def _are_in_range(indices: Any, length: int) -> bool:
    if 0 < indices.size <= FEW_INDICES:
        numbers: list[int] = indices.ravel().tolist()
        return min(numbers) >= -length and max(numbers) < length
    return not indices.size or (indices.min() >= -length and indices.max() < length)


# Leaving the test to the kernels of a flush


def need_own_test(
    tracer: Tracer, requirements: Sequence[Requirement], roots: Sequence[Node], written: Sequence[InputArray]
) -> bool:
    """Return whether to test before a flush. Otherwise its kernels find any error before anything has changed."""
    is_on_cpu = tracer.engine().device() is Device.CPU
    if written:  # Such a plan checks all the indices and exponents that it has before it writes.
        # On a CPU that is quicker than the host's test of all but a few, but a GPU would have to be waited for.
        on_host = indices_on_host(requirements)
        are_few = all(each.node.value.size <= FEW_INDICES for each in on_host)
        if len(on_host) == len(requirements) and (are_few or not is_on_cpu):
            return True
        all_roots = [*roots, *(target.expr._node for target in written)]
        return not _are_reached(requirements, all_roots, _planned_operands)
    if not is_on_cpu:  # A GPU's error would wait until a result is read.
        has_other_errors = any(each.error.code not in KERNEL_ERROR_CODES for each in requirements)
        return bool(tracer.effects.pending or not tracer.gives_tensors or has_other_errors)
    # A scatter's kernel tests every index, however little of its result is read.
    by_scatter = [each for each in requirements if each.checked_by and type(each.checked_by.operation) is ir.Scatter]
    others = [each for each in requirements if not any(each is scattered for scattered in by_scatter)]
    return not (
        _are_reached(by_scatter, roots, _planned_operands) and _are_reached(others, roots, _wholly_read_operands)
    )


def _are_reached(
    requirements: Sequence[Requirement], roots: Sequence[Node], operands_of: Callable[[Node], Sequence[Node]]
) -> bool:
    """Return whether each operation that could fail is reached from the roots, and has elements to compute."""
    reached, stack = set(roots), list(roots)
    while stack:
        operands = [operand for operand in operands_of(stack.pop()) if operand not in reached]
        reached.update(operands)
        stack += operands
    checking = [requirement.checked_by for requirement in requirements]
    return all(node in reached and 0 not in node.shape for node in checking)


def _planned_operands(node: Node) -> Sequence[Node]:
    """Return the operands that are sure to be in the plan. A backward pass keeps only what it needs."""
    return () if isinstance(node.operation, ir.Gradient | ir.CustomGradient | ir.OnGrid) else node.operands


def _wholly_read_operands(node: Node) -> Sequence[Node]:
    """Return the operands of which a kernel computes every element, and so tests every index."""
    if 0 in node.shape:
        return ()
    match node.operation:
        case ir.Elementwise(op):
            return node.operands[:1] if op.name == "where" else node.operands
        case ir.Cast() | ir.Rearrange() | ir.Reshape() | ir.Broadcast() | ir.Reduce() | ir.ArgReduce():
            return node.operands
        case ir.Scatter() if 0 not in node.operands[1].shape:
            return node.operands[1:]
    return ()
