"""Calls one of NumPy's operations that has no formula but only computes, as a *host step* that a replay repeats.

Such a call needs its own operands computed, but no barrier. It gets read-only arrays, so a function that would write to
one raises instead. Any call that raises here is made again as unseen code, which gives the right exception or write.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.array.differentiating import is_differentiating
from exprc.array.expr import Expr
from exprc.errors import ExprcError
from exprc.tracing import costs
from exprc.tracing.error_codes import UNSUPPORTED_CODES
from exprc.tracing.host_calls import constant_folding, libraries, purity, unseen
from exprc.tracing.host_calls.step_recording import record_step
from exprc.tracing.pending import concretization
from exprc.tracing.pending.operands import Operands
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import LazyArray, is_immutable, to_real, tree_leaves

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def call(tracer: Tracer, function: Any, operands: Operands, refusal: ExprcError | None) -> Any:
    """Return the result of a host step, or MISSING if the call cannot be one. `refusal` says why it has no formula."""
    is_mistake = refusal is not None and refusal.code not in UNSUPPORTED_CODES
    if is_mistake or not purity.only_computes(function) or operands.kwargs.get("out") is not None:
        return MISSING
    gives_python_values = function in purity.TO_PYTHON
    if gives_python_values or function in purity.ABOUT_SHAPE or (tracer.has_no_data() and purity.selects(function)):
        why = f"it calls {name_of(function)}"
        concretization.check_has_values(tracer, operands.arrays, why, only_looks=not gives_python_values)
    if not _runs_only_numpy(tracer, operands):
        return MISSING
    if purity.generator_of(function) is not None:  # An error before the draw must leave the generator as it is.
        tracer.work.verify()

    is_deterministic = not (operands.long_lists or purity.is_draw(function) or _reads_the_clock(operands))
    if is_deterministic and not (operands.arrays or operands.others):
        return _on_numbers(tracer, function, operands)
    if is_deterministic and tracer.recording and constant_folding.are_constant(operands):
        result = _try_call(function, *operands.converted(constant_folding.value_of))
        if result is MISSING:
            return MISSING
        if constant_folding.can_hold(result):
            return constant_folding.hold(tracer, function, operands, result)
    if gives_python_values:
        return MISSING
    if not unseen.are_host_arrays(tracer, operands.arrays):
        return _on_copies(tracer, function, operands)
    if operands.arrays:
        concretization.make_readable(tracer, operands.arrays, f"it calls {name_of(function)}")
    return _on_arrays(tracer, function, operands)


def may_have_unsized(tracer: Tracer) -> bool:
    """Return whether a replay may go on with an array whose shape depends on the data, by leaving its work to NumPy."""
    return not (tracer.needs_kernels or is_differentiating() or tracer.body_depth)


def takes_unsized(tracer: Tracer, function: Any, operands: Operands) -> bool:
    """Return whether to make a host step of an operation because it has such an array, and so keep the replay.

    A formula would end the recording, which is worth it only for an operation on large arrays.
    """
    if not _why_unsized(tracer, operands):
        return False
    only_computes = purity.only_computes(function) and operands.kwargs.get("out") is None
    if not (only_computes and may_have_unsized(tracer) and unseen.are_host_arrays(tracer, operands.arrays)):
        return False
    is_gather = function is operator.getitem  # Its work follows its indices, and not its source.
    arrays = [array._expr if type(array) is LazyArray else array for array in operands.arrays[is_gather:]]
    return all(isinstance(array, np.ndarray | Expr) and array.size < costs.LARGE_ARRAY for array in arrays)


def _why_unsized(tracer: Tracer, operands: Operands) -> str:
    """Return why a replay would not know the shape of one of the operands, or "" if it would know them all."""
    reasons = map(tracer.recording.sources.why_unsized, operands.arrays) if tracer.recording else ()
    return next(filter(None, reasons), "")


def _runs_only_numpy(tracer: Tracer, operands: Operands) -> bool:
    """Return whether NumPy's own code is all that would work on the operands."""

    def is_numpys(array: Any) -> bool:
        if type(array) is np.ndarray:
            return not array.dtype.hasobject
        return libraries.template_of(array) is None and not tracer.stands_for_dask(array)

    return all(map(purity.is_index_maker, operands.others)) and all(map(is_numpys, operands.arrays))


def _reads_the_clock(operands: Operands) -> bool:
    """Return whether the call may give the present time, as `np.datetime64("now")` does."""
    leaves = tree_leaves((*operands.args, *operands.kwargs.values()))
    texts = [leaf for leaf in leaves if isinstance(leaf, str | bytes)]
    return any(text.strip().lower() in ("now", "today", b"now", b"today") for text in texts)


def _try_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function, and return MISSING if it raises."""
    try:
        return function(*args, **kwargs)
    except Exception:
        return MISSING


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def _on_numbers(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """Make a call without arrays. It gives a number, a constant table, or an array that depends on traced numbers."""
    result = _try_call(function, *operands.converted(to_real))
    if result is MISSING:
        return MISSING
    if is_immutable(result):
        return tracer.tape.compute(function, operands.args, operands.kwargs) if operands.has_traced_numbers else result
    if tracer.recording and not operands.has_traced_numbers and constant_folding.can_hold(result):
        return constant_folding.hold(tracer, function, operands, result)
    return _finish_step(tracer, function, operands, result)


def _on_arrays(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """Make a call on NumPy arrays that have been computed."""
    generator, present = purity.generator_of(function), tracer.work.present
    callee = function
    if generator is not None and tracer.is_dry_run:
        callee = getattr(tracer.copy_of_generator(generator), function.__name__)
    result = _try_call(callee, *operands.converted(lambda value: _read_only(present(value))))
    inputs = [array for array in map(present, operands.arrays) if isinstance(array, np.ndarray)]
    # A view must be one of the array itself, and `np.require` copies an array that cannot be written to.
    if (_may_be_view(result, inputs) and generator is None) or function is np.require:
        result = _try_call(function, *operands.converted(present))
    return MISSING if result is MISSING else _finish_step(tracer, function, operands, result)


def _may_be_view(result: Any, inputs: list[Any]) -> bool:
    if isinstance(result, np.void):  # This is one record of an array.
        return True
    arrays = constant_folding.arrays_in(result)
    return any(np.may_share_memory(array, other) or not array.size for array in arrays for other in inputs)


def _on_copies(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """Make a call on tensors or expressions, whose values must first be brought to the host."""
    if purity.generator_of(function) is not None:
        return MISSING
    why = f"it calls {name_of(function)}, which has no kernel, on a tensor or an expression"
    only_looks = function in purity.ABOUT_SHAPE

    def host_copy(operand: Any) -> Any:
        return _read_only(to_real(concretization.value_of(tracer, operand, why, only_looks, any_will_do=True)))

    args, kwargs = operands.converted(host_copy)
    result = _try_call(function, args, kwargs)
    if result is MISSING or not all(array.flags.writeable for array in constant_folding.arrays_in(result)):
        return MISSING  # A result that is read-only is a view of a copy.
    tracer.note_host_step(function)
    if tracer.profiler:
        tracer.profiler.add_host_step(function, args, kwargs, tracer.line())
    return unseen.from_host(tracer, result)


def _finish_step(tracer: Tracer, function: Any, operands: Operands, result: Any) -> Any:
    """Count and record a call that has been made, and return what the traced code is to see as its result."""
    why_unsized = _why_unsized(tracer, operands)
    if function in purity.ABOUT_LAYOUT and not (operands.long_lists or why_unsized):
        if tracer.sizes:
            tracer.sizes.pin_arrays([*map(to_real, operands.arrays)])
        return result
    tracer.note_host_step(function)
    if tracer.profiler:
        given = operands.converted(lambda value: _read_only(tracer.work.present(value)))
        tracer.profiler.add_host_step(function, *given, tracer.line())
    if purity.has_varying_shape(function, [*map(to_real, operands.arrays)], len(operands.args)):
        why_unsized = f"the shape of what {name_of(function)} gives depends on the data"
    if why_unsized and not may_have_unsized(tracer):
        tracer.stop_recording(why_unsized)
    with tracer.recorded() as recording:
        result = record_step(tracer, recording, function, operands, result, why_unsized)
    return unseen.from_host(tracer, result)
