"""NumPy's operations that have no formula. One that only computes is a host step, which a replay repeats."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from exprc.errors import ExprcError
from exprc.tracing import errstate
from exprc.tracing.error_codes import UNSUPPORTED_CODES
from exprc.tracing.host_calls import constant_folding, libraries, purity, unseen
from exprc.tracing.pending import concretization
from exprc.tracing.pending.operands import Operands
from exprc.tracing.replay.guards import layout_of
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.values.introspection import MISSING, name_of
from exprc.tracing.values.proxies import (
    Method,
    ReplayConstant,
    is_immutable,
    to_real,
    tree_leaves,
    tree_map,
    unwrap_computed,
)

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer


def call(tracer: Tracer, function: Any, operands: Operands, refusal: ExprcError | None) -> Any:
    """The result of a host step, or MISSING if the call has to be a real one. `refusal` says why it has no formula."""
    is_mistake = refusal is not None and refusal.code not in UNSUPPORTED_CODES
    if is_mistake or not purity.only_computes(function) or operands.kwargs.get("out") is not None:
        return MISSING
    if function in (*purity.TO_PYTHON, *purity.ABOUT_SHAPE) or (tracer.has_no_data() and purity.selects(function)):
        only_looks = function not in purity.TO_PYTHON
        concretization.check_has_values(tracer, operands.arrays, f"it calls {name_of(function)}", only_looks)
    if not all(map(purity.is_index_maker, operands.others)) or not all(_is_numpys(tracer, x) for x in operands.arrays):
        return MISSING
    if purity.generator_of(function) is not None:  # an error before the draw must leave the generator as it is
        tracer.work.verify()
    is_repeatable = not (operands.long_lists or purity.is_draw(function) or _reads_the_clock(operands))
    if is_repeatable and not (operands.arrays or operands.others):
        return _of_numbers(tracer, function, operands)
    if (
        is_repeatable
        and tracer.recording
        and not operands.has_numbers
        and all(map(constant_folding.is_constant, operands.arrays))
    ):
        result = _called(function, operands, constant_folding.value_of)
        if result is MISSING or constant_folding.can_hold(result):
            return result if result is MISSING else constant_folding.held(tracer, function, operands, result)
    if function in purity.TO_PYTHON:
        return MISSING
    if not unseen.are_host_arrays(tracer, operands.arrays):
        return _on_copies(tracer, function, operands)
    if operands.arrays:
        concretization.make_readable(tracer, operands.arrays, f"it calls {name_of(function)}")
    return _on_arrays(tracer, function, operands)


def _reads_the_clock(operands: Operands) -> bool:
    """As `np.datetime64("now")` does."""
    texts = [x for x in tree_leaves((*operands.args, *operands.kwargs.values())) if isinstance(x, str | bytes)]
    return any(text.strip().lower() in ("now", "today", b"now", b"today") for text in texts)


def _is_numpys(tracer: Tracer, array: Any) -> bool:
    """Whether NumPy's own code is all that would work on it."""
    if type(array) is np.ndarray:
        return not array.dtype.hasobject
    return libraries.template_of(array) is None and not tracer.stands_for_dask(array)


def _called(function: Any, operands: Operands, convert: Callable[[Any], Any]) -> Any:
    """MISSING if it raises. The real call then raises that again, or else writes where this one could not."""
    args, kwargs = operands.converted(convert)
    try:
        return function(*args, **kwargs)
    except Exception:
        return MISSING


def _of_numbers(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """An operation on no array gives a number, a constant table, or an array of traced numbers."""
    if (result := _called(function, operands, to_real)) is MISSING:
        return result
    if is_immutable(result):
        return tracer.tape.compute(function, operands.args, operands.kwargs) if operands.has_numbers else result
    if tracer.recording and not operands.has_numbers and constant_folding.can_hold(result):
        return constant_folding.held(tracer, function, operands, result)
    return _as_step(tracer, function, operands, result)


def _read_only(value: Any) -> Any:
    """So that a function which would write to its argument raises instead."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def _on_arrays(tracer: Tracer, function: Any, operands: Operands) -> Any:
    generator, present = purity.generator_of(function), tracer.work.present
    draws_from_copy = generator is not None and tracer.is_dry_run
    called = getattr(tracer.copy_of_generator(generator), function.__name__) if draws_from_copy else function
    result = _called(called, operands, lambda value: _read_only(present(value)))
    inputs = [array for array in map(present, operands.arrays) if isinstance(array, np.ndarray)]
    is_view = any(np.may_share_memory(x, y) or not x.size for x in constant_folding.arrays_in(result) for y in inputs)
    is_view |= isinstance(result, np.void)  # one record of an array
    # A view must be one of the array itself, and `np.require` copies an array that cannot be written to.
    if (is_view and generator is None) or function is np.require:
        result = _called(function, operands, present)
    return result if result is MISSING else _as_step(tracer, function, operands, result)


def _on_copies(tracer: Tracer, function: Any, operands: Operands) -> Any:
    """For tensors and the like, whose values must first be brought to the host."""
    if purity.generator_of(function) is not None:
        return MISSING
    why = f"it calls {name_of(function)}, which has no kernel, on a tensor or an expression"
    only_looks = function in purity.ABOUT_SHAPE
    result = _called(
        function,
        operands,
        lambda x: _read_only(to_real(concretization.value_of(tracer, x, why, only_looks, any_will_do=True))),
    )
    if result is MISSING or not all(array.flags.writeable for array in constant_folding.arrays_in(result)):
        return MISSING
    tracer.note_host_step(function)
    return unseen.from_host(tracer, result)


def _as_step(tracer: Tracer, function: Any, operands: Operands, result: Any) -> Any:
    if function in purity.ABOUT_LAYOUT and not operands.long_lists:
        return result
    tracer.note_host_step(function)
    arrays = [*map(to_real, operands.arrays)]
    if purity.has_varying_shape(function, arrays, len(operands.args)):
        tracer.stop_recording(f"the shape of what {name_of(function)} gives depends on the data")
    with tracer.recorded() as recording:
        result = _record(tracer, recording, function, operands, result)
    return unseen.from_host(tracer, result)


def _record(tracer: Tracer, recording: Recording, function: Any, operands: Operands, result: Any) -> Any:
    described = _Described(tracer, recording, function)
    name, generator = recording.sources.new_variable("r"), purity.generator_of(function)
    args = tree_map(lambda x: ReplayConstant(x) if purity.is_index_maker(x) else unwrap_computed(x), operands.args)
    source = ""
    if generator is None:
        text = recording.sources.call(function, args, operands.kwargs)
    elif source := recording.sources.variable_of(generator) or "":
        text = recording.sources.call(Method(function.__name__), (generator, *args), operands.kwargs)
    elif generator is purity.global_generator():
        text, source = recording.sources.call(function, args, operands.kwargs), recording.sources.constant(generator)
    else:
        raise Unrecordable("it draws from a generator that exprc cannot follow from call to call")
    if errstate.current() is not tracer.errstate_at_entry:
        text = f"{recording.sources.constant(np.errstate(**np.geterr()))}(lambda: {text})()"
    given = described.given(name, result)
    varies = operands.arrays or operands.has_numbers
    is_certain = not varies or purity.cannot_fail(function, [*map(to_real, operands.arrays)], operands.has_numbers)
    check = "" if is_certain and not operands.long_lists else " and ".join(described.conditions) or "True"
    risk = Risk.DRAWS if source else Risk.MAY_FAIL if check else Risk.NONE
    recording.add_step(ReplayStep(f"{name} = {text}", risk, check, generator=source))
    recording.steps += described.parts
    recording.array_readers += bool(operands.arrays)
    return given


class _Described:
    """The types and layouts in a step's result, which the rest of the replay relies on."""

    def __init__(self, tracer: Tracer, recording: Recording, function: Any) -> None:
        self._tracer, self._recording, self._function = tracer, recording, function
        self.conditions: list[str] = []
        self.parts: list[ReplayStep] = []  # which give each item a variable

    def given(self, source: str, value: Any) -> Any:
        """What the code sees for the value."""
        recording = self._recording
        if isinstance(value, tuple | list):
            self.conditions.append(f"len({source}) == {len(value)}")
            sources = (f"{source}[{number}]" for number in itertools.count())
            return self._tracer.local_objects.rebuilt(value, lambda item: self.given(next(sources), item))
        if value is None or recording.sources.variable_of(value):
            self.conditions.append(f"{source} is {recording.sources.of(value)}")
            return value
        is_number = isinstance(value, int | float | np.number | np.bool_) and type(value) is not bool
        is_array = type(value) is np.ndarray and not value.dtype.hasobject
        if not (is_number or is_array or purity.is_generator(value)):
            raise Unrecordable(f"Python needs the {type(value).__name__} that {name_of(self._function)} gives")
        self.conditions.append(f"type({source}) is {recording.sources.of(type(value))}")
        if is_array:
            self.conditions.append(
                f"{recording.sources.constant(layout_of)}({source}) == {recording.sources.constant(layout_of(value))}"
            )
        name = source if source.isidentifier() else recording.sources.new_variable("r")
        if name != source:
            self.parts.append(ReplayStep(f"{name} = {source}"))
        return recording.step_result(value, name)
