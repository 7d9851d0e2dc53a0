"""Records a host step, with a check that its result has the types and layouts that the rest of the replay relies on."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from exprc.tracing import errstate
from exprc.tracing.host_calls import purity
from exprc.tracing.pending.operands import Operands
from exprc.tracing.replay.guards import layout_of
from exprc.tracing.replay.recording import Recording
from exprc.tracing.replay.sources import Unrecordable
from exprc.tracing.replay.steps import ReplayStep, Risk
from exprc.tracing.values.introspection import name_of
from exprc.tracing.values.proxies import Method, ReplayConstant, to_real, tree_map, unwrap_computed

if TYPE_CHECKING:
    from exprc.tracing.sizes.symbols import Symbols
    from exprc.tracing.tracer import Tracer


def record_step(
    tracer: Tracer, recording: Recording, function: Any, operands: Operands, result: Any, why_unsized: str = ""
) -> Any:
    """Record a call that has given this result, and return what the traced code is to see in its place.

    `why_unsized` is given if the shapes of the result's arrays depend on the data.
    """
    variable = recording.sources.new_variable("r")
    text, generator_source = _call_text(recording, function, operands)
    if errstate.current() is not tracer.errstate_at_entry:  # The call is inside the function's own `np.errstate`.
        text = f"{recording.sources.constant(np.errstate(**np.geterr()))}(lambda: {text})()"
    description = ResultDescription(tracer, recording, name_of(function), why_unsized=why_unsized)
    if tracer.sizes and not why_unsized:
        reads_sizes = operands.has_traced_numbers or any(map(tracer.sizes.of_array, map(to_real, operands.arrays)))
        description.sizes = tracer.sizes if reads_sizes else None
    traced_result = description.add(variable, result)
    check = ""
    if why_unsized or description.sizes or _may_fail_or_differ(function, operands):
        check = " and ".join(description.conditions) or "True"
    risk = Risk.MAY_FAIL if check else Risk.NONE
    if generator_source:
        risk = Risk.DRAWS
    recording.add_step(ReplayStep(f"{variable} = {text}", risk, check, generator=generator_source))
    recording.steps += description.unpacking_steps
    for array, array_variable in description.sized_arrays:
        cast("Symbols", description.sizes).add_result(array, array_variable)
    if operands.arrays:
        recording.array_readers += 1
    return traced_result


def _call_text(recording: Recording, function: Any, operands: Operands) -> tuple[str, str]:
    """Return the text of the call, and the source of the random generator that it draws from, or ""."""
    sources, generator = recording.sources, purity.generator_of(function)
    args = tree_map(_replay_operand, operands.args)
    if generator is None:
        return sources.call(function, args, operands.kwargs, any_shape=True), ""
    if variable := sources.variable_of(generator):
        return sources.call(Method(function.__name__), (generator, *args), operands.kwargs), variable
    if generator is purity.global_generator():
        return sources.call(function, args, operands.kwargs), sources.constant(generator)
    raise Unrecordable("it draws from a generator that exprc cannot follow from call to call")


def _replay_operand(value: Any) -> Any:
    return ReplayConstant(value) if purity.is_index_maker(value) else unwrap_computed(value)


def _may_fail_or_differ(function: Any, operands: Operands) -> bool:
    """Return whether other values of the operands could make the call raise, or change its result's type or layout."""
    if operands.long_lists:
        return True
    if not (operands.arrays or operands.has_traced_numbers):
        return False
    return not purity.cannot_fail(function, [*map(to_real, operands.arrays)], operands.has_traced_numbers)


class ResultDescription:
    """The conditions that a step's result must meet, and the steps that give each of its items a variable."""

    def __init__(
        self, tracer: Tracer, recording: Recording, giver: str, constants: tuple[Any, ...] = (), why_unsized: str = ""
    ) -> None:
        """`giver` names what gives the result. If an item is None or one of the `constants`, it must always be that."""
        self._tracer = tracer
        self._recording = recording
        self._giver = giver
        self._constants = (None, *constants)
        self._why_unsized = why_unsized
        # In a sized trace this may be set, to leave the layouts of the result's arrays to the guards of their sizes.
        self.sizes: Symbols | None = None
        self.sized_arrays: list[tuple[Any, str]] = []  # Each comes with its variable.
        self.conditions: list[str] = []
        self.unpacking_steps: list[ReplayStep] = []
        self._item_sources: dict[int, str] = {}  # These are by identity. An item has no variable until all are checked.

    def add(self, source: str, value: Any) -> Any:
        """Describe the result or one of its items, and return what the traced code is to see in its place."""
        sources = self._recording.sources
        if isinstance(value, tuple | list):
            self.conditions.append(f"len({source}) == {len(value)}")
            item_sources = (f"{source}[{position}]" for position in itertools.count())
            return self._tracer.local_objects.rebuilt(value, lambda item: self.add(next(item_sources), item))
        if any(value is constant for constant in self._constants):
            self.conditions.append(f"{source} is {sources.constant(value)}")
            return value
        if id(value) in self._item_sources:
            self.conditions.append(f"{source} is {self._item_sources[id(value)]}")
            return value
        if sources.variable_of(value) or sources.why_unsized(value):
            self.conditions.append(f"{source} is {sources.of_any_shape(value)}")
            return value
        is_number = isinstance(value, int | float | complex | np.number | np.bool_) and type(value) is not bool
        is_array = type(value) is np.ndarray and not value.dtype.hasobject
        if not (is_number or is_array or purity.is_generator(value)):
            raise Unrecordable(f"Python needs the {type(value).__name__} that {self._giver} gives")
        self.conditions.append(f"type({source}) is {sources.of(type(value))}")
        is_sized = is_array and self.sizes is not None and self.sizes.can_take(value)
        if is_sized or (is_array and self._why_unsized):
            self.conditions += [f"{source}.ndim == {value.ndim}", f"{source}.dtype == {sources.constant(value.dtype)}"]
        elif is_array:
            self.conditions.append(f"{sources.constant(layout_of)}({source}) == {sources.constant(layout_of(value))}")
        if not is_number:
            self._item_sources[id(value)] = source
        variable = source
        if not source.isidentifier():
            variable = sources.new_variable("r")
            self.unpacking_steps.append(ReplayStep(f"{variable} = {source}"))
        if is_sized:
            self.sized_arrays.append((value, variable))
        if is_array and self._why_unsized:
            sources.remember_unsized(value, variable, self._why_unsized)
            return value
        return self._recording.step_result(value, variable)
