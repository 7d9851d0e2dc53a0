"""Adds an operation whose formula has been built to the pending work, with its requirements and its cost."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

from exprc.array import constants, mutation
from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.array.operands import SelectionBase
from exprc.errors import ExprcError
from exprc.support.symbolic import examples
from exprc.tracing import costs, limits
from exprc.tracing.array_calls import results
from exprc.tracing.array_calls.array_call import ArrayCall, OwnOperation
from exprc.tracing.array_calls.matrix_products import MATRIX_PRODUCTS
from exprc.tracing.pending import concretization, masks
from exprc.tracing.pending.eager import PendingOperation, with_placeholders
from exprc.tracing.pending.requirements import Requirement
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.proxies import LazyArray

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def enqueue(call: ArrayCall, result: Any) -> Any:
    """Add the call to the pending work, and return its result with a lazy array for each formula."""
    tracer, operands, work = call.tracer, call.operands, call.tracer.work
    bases = results.operand_bases(call)
    first_lazy = work.next_number()
    lazy_result = results.as_lazy(call, result, bases)
    items = result if type(result) in (tuple, list) else [result]
    formulas = [item for item in items if isinstance(item, Expr | SelectionBase)]
    if not (formulas or call.writes or call.requirements):  # The call has only asked for something like a shape.
        return lazy_result

    line = tracer.last_line = tracer.line()
    if tracer.profiler:  # The results have been noted as they became lazy arrays.
        tracer.profiler.note_nodes([base._node for base, _ in call.writes], line)
    stores_before = len(tracer.effects.pending)
    requirements = _requirements_to_test(call)
    args, kwargs = operands.converted(with_placeholders)
    error = requirements[0].error if requirements else None
    operation = PendingOperation(
        call.function, args, kwargs, with_placeholders(lazy_result), line, stores_before, error
    )
    work.operations.append(operation)
    if call.is_dense:
        work.can_run_eagerly = False
    if call.is_dense or any(map(_is_narrow, (*formulas, *operands.exprs))):
        tracer.needs_kernels = True
    _count_cost(call, formulas, bases)
    if requirements:
        _add_requirements(call, requirements, operation, first_lazy)
    limits.check_budget(tracer)

    if type(call.sample) in (bool, int) and not is_differentiating():  # NumPy gives one of Python's own numbers here.
        why = f"Python uses the number that {name_of(call.function)} gives"
        lazy_result._on_use = functools.partial(_compute_python_number, tracer, why)
    return lazy_result


def _is_narrow(expr: Any) -> bool:
    return isinstance(expr, Expr) and expr._node.dtype.is_narrow


def _compute_python_number(tracer: Tracer, why: str, number: LazyArray) -> None:
    tracer.stop_recording(why)
    concretization.check_has_values(tracer, [number], why)
    tracer.work.flush()


def _requirements_to_test(call: ArrayCall) -> list[Requirement]:
    """Return the requirements that may fail. The DSL leaves its own to the kernels, unless a handler could see them."""
    is_dsl = call.is_dsl and type(call.function) is not OwnOperation  # Such an operation's faults are not errors.
    if (is_dsl and (call.tracer.body_depth or not call.tracer.try_depth)) or call.stays_in_range():
        return []
    return [requirement for requirement in call.requirements if not _holds_for_constants(requirement)]


def _holds_for_constants(requirement: Requirement) -> bool:
    condition = requirement.holds()._node
    is_small = math.prod(examples(condition.shape)) <= constants.MAX_TABLE
    return is_small and constants.is_constant(condition) and bool(constants.value_of(condition).all())


def _add_requirements(
    call: ArrayCall, requirements: list[Requirement], operation: PendingOperation, first_lazy: int
) -> None:
    """Add the requirements, each with the state to go back to if it fails."""
    tracer, work = call.tracer, call.tracer.work
    nodes_before = {id(expr): node for expr, node in reversed(call.writes)}
    versions = [(target, nodes_before.get(id(target.expr), target.expr._node)) for target in work.inputs.written]
    work.requirements += [
        requirement._replace(
            line=operation.line, stores_before=operation.stores_before, first_lazy=first_lazy, versions=versions
        )
        for requirement in requirements
    ]
    # The test cannot wait if a handler may catch the error, or if the next lines may change a stored local object.
    if tracer.try_depth or tracer.effects.exposes_local_object:
        try:
            work.verify()
        except ExprcError:
            if not work.is_empty():  # The handler may go on with the arrays as they were.
                call.undo_writes()
            raise


def _count_cost(call: ArrayCall, formulas: list[Any], bases: set[int]) -> None:
    """Count what the operation would cost NumPy, by the largest array that it touches."""
    tracer, arrays = call.tracer, [*formulas, *call.operands.exprs]
    touched = [array for array in arrays if isinstance(array, Expr)]
    is_subscript = call.function in (operator.getitem, operator.setitem)
    if is_subscript:  # It touches only a part of its array.
        touched = [array for array in touched if array is not call.args[0]]
    elements = max([math.prod(examples(array._node.shape)) for array in touched], default=1)
    passes = _weight(call, formulas, bases) * max([costs.pass_over(array._node) for array in touched], default=0)
    if masked := masks.as_masked(call.function, arrays):
        tracer.work.masked.append(masked)
    is_one_element = is_subscript and elements == 1
    tracer.costs.add_operation(0 if is_one_element else max(elements, 1), passes)


def _weight(call: ArrayCall, formulas: list[Any], bases: set[int]) -> int:
    """Return how many passes over its largest array the operation is worth."""
    are_views = all(isinstance(formula, Expr) and id(mutation.base_of(formula)) in bases for formula in formulas)
    if (formulas and are_views and not call.writes) or call.function in MATRIX_PRODUCTS:
        return 0
    return costs.weight_of(formulas[0]._node) if formulas and isinstance(formulas[0], Expr) else 1
