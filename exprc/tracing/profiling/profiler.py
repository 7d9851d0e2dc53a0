"""Defines `Profiler`, which a dry run tells of each operation, plan, serial kernel and host step that it meets."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from exprc.engines.profiling.timing import StepProfile, check_can_profile, profile_plan, samples
from exprc.engines.runner import Runner
from exprc.ir.graph.nodes import Node
from exprc.ir.graph.origins import NO_LINES, Origins
from exprc.ir.program import Plan
from exprc.tracing.frames import SourceLine
from exprc.tracing.host_calls import purity
from exprc.tracing.values.introspection import name_of


class Profiler:
    """A Profiler times each piece of work by itself, on the values that it has at its place in the call."""

    def __init__(self) -> None:
        self.origins = Origins()
        self.steps: list[StepProfile] = []

    def note_nodes(self, nodes: Iterable[Node], line: SourceLine | None) -> None:
        """Note that this line has made the nodes, and those below them that no other line has."""
        self.origins.label(nodes, frozenset([(line.code.co_filename, line.number)]) if line else NO_LINES)

    def add_graph(
        self,
        runner: Runner,
        roots: Sequence[Node],
        leaves: Sequence[Node],
        arguments: Sequence[Any],
        destinations: Sequence[int | None],
    ) -> None:
        check_can_profile(runner.backend)
        self.origins.label(roots, NO_LINES)  # Otherwise a pass would give these nodes the lines of their readers.
        if call := runner.prepared_call(roots, leaves, arguments, destinations):
            _, roots, leaves, arguments, destinations = call
        plan = runner.plan(roots, leaves, arguments, destinations)
        plan = runner.in_best_tiers(plan) if isinstance(plan, Plan) else plan.with_plans(runner.in_best_tiers)
        self.steps += profile_plan(runner.backend, plan, arguments, self.origins)

    def add_host_step(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], line: SourceLine | None
    ) -> None:
        """Time a call that has just been made, and that changes nothing but the generator that it may draw from."""
        name = name_of(function)
        if (generator := purity.generator_of(function)) is not None:
            function = getattr(copy.deepcopy(generator), function.__name__)
        seconds = statistics.median(samples(lambda: seconds_of(function, *args, **kwargs)))
        self.steps.append(StepProfile("host", name, (str(line),) if line else (), seconds=seconds))

    def add_serial_kernel(self, key: str, what: str, line: SourceLine, seconds: float | None, note: str = "") -> None:
        self.steps.append(StepProfile("serial", what, (str(line),), key, seconds=seconds, note=note))


def seconds_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start
