"""Decides whether an operation on arrays of pandas, xarray, PyTorch or JAX may be fused, and guards the reasons.

`host_calls/libraries.py` knows what each of those libraries does.
"""

from __future__ import annotations

from typing import Any

from exprc.interop import foreign
from exprc.tracing.array_calls.array_call import ArrayCall, stands_for_expression
from exprc.tracing.host_calls import libraries
from exprc.tracing.values.proxies import LazyArray, ReplayConstant


def may_fuse(call: ArrayCall) -> bool:
    """Return whether a formula gives what the operands' own libraries would, and if so set `call.library`."""
    function, operands = call.function, call.operands
    templates = libraries.templates_of(operands.arrays)
    if not templates:
        return True
    if libraries.is_keeping(function) or _meets_expression(call):
        foreign.check_labels(templates)
        _guard_labels(call, templates)
        call.library = templates[0] if libraries.is_keeping(function) else None
        return True
    if not _are_readable(call):
        return False
    operands.expressions()
    if not libraries.means_the_same(function, operands.args, operands.kwargs, operands.exprs):
        return False
    _guard_labels(call, templates)
    call.library = libraries.result_template(function, operands.args)
    return True


def _meets_expression(call: ArrayCall) -> bool:
    """Return whether the DSL does the operation. It takes another library's array for one of NumPy's."""
    if call.is_builder:
        return True
    expressions = filter(stands_for_expression, call.operands.arrays)
    return any(type(array) is not LazyArray or array._library is None for array in expressions)


def _are_readable(call: ArrayCall) -> bool:
    """Return whether kernels can read the elements of each real foreign array, and guard the answer."""
    for array in call.operands.arrays:
        if type(array) is LazyArray or not libraries.library_of(array):
            continue
        is_readable = libraries.shared_array(array) is not None
        condition = "{}({}) is not None" if is_readable else "{}({}) is None"
        call.tracer.guard(condition, ReplayConstant(libraries.shared_array), array)
        if not is_readable:
            return False
    return True


def _guard_labels(call: ArrayCall, templates: list[Any]) -> None:
    """Guard that the labelled arrays keep having the same labels, since a formula matches elements by position."""
    labelled = [*filter(libraries.is_labelled, templates)]
    for other in labelled[1:]:
        first = labelled[0]
        if other is first:
            continue
        if libraries.have_same_labels(first, other):
            call.tracer.guard("{}({}, {})", ReplayConstant(libraries.have_same_labels), first, other)
        else:
            call.tracer.stop_recording("it matches labelled arrays of different kinds")
