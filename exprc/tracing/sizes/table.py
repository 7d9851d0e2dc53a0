"""Gives a sized replay the executables for its call's sizes, and makes them when it first meets those."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from exprc.engines.backend import Executable
from exprc.engines.sized_plans import SizedPlan, Values
from exprc.errors import ExprcError
from exprc.tracing.replay.sources import comma_separated
from exprc.tracing.sizes.symbols import Symbols

MAX_SIZES = 256  # A table that holds the executables of so many sizes starts again.


class Step(NamedTuple):
    """This is one launch of a sized replay."""

    plan: SizedPlan
    # These convert the replay's values to an executable's arguments, and make an executable take the values.
    arguments: Callable[[Any], Any] | None
    adapted: Callable[[Executable], Executable] | None


class SizeTable(dict[tuple[Any, ...], list[Executable]]):
    """This holds an executable for each step, by the key that `Symbols` describes.

    A key that fails a guard raises KeyError, so the replay gives up.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.sizes_served = 0
        self.loads_left = math.inf  # It is finite where a plain call is quicker than a load.

    def complete(self, symbols: Symbols) -> None:
        """Take the guards, as they are by now, which must include all that the steps' plans rely on."""
        self._key_at = symbols.scope.function(tuple(symbols.key_formula), is_guarded=True)
        items = ["key" + "".join([f"[{index}]" for index in place]) for place in symbols.key_places]
        self._values_in: Callable[[Any], Values] = eval(f"lambda key: ({comma_separated(items)})")

    def __missing__(self, key: tuple[Any, ...]) -> list[Executable]:
        values = self._values_in(key)
        if self._key_at(*values) != key:
            raise KeyError(key)
        executables: list[Executable] = []
        for plan, _, adapted in self.steps:
            executable = plan.by_shortcut(values)
            if executable is None and self.loads_left <= 0:
                raise KeyError(key)
            if executable is None:
                executable = functools.partial(self._load_and_run, key, len(executables))
            elif adapted:
                executable = adapted(executable)
            executables.append(executable)
        if len(self) >= MAX_SIZES:
            self.clear()
        self[key] = executables
        self.sizes_served += 1
        return executables

    def _load_and_run(self, key: tuple[Any, ...], number: int, *values: Any) -> Any:
        """Stand in for a step's executable until its first call, since loading needs the arguments.

        Where it cannot be loaded, this refuses them as an executable would, and a trace of the call reports why.
        """
        plan, convert, adapted = self.steps[number]
        self.loads_left -= 1
        try:
            executable = plan.load(self._values_in(key), [*map(convert, values)] if convert else values)
        except ExprcError:
            return 0
        if executable is None:
            return 0
        executable = adapted(executable) if adapted else executable
        if executables := self.get(key):
            executables[number] = executable
        return executable(*values)
