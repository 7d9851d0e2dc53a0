"""Offers a loop to `array_loops/`, which makes it a node of the graph, whose trips launch threaded kernels."""

from __future__ import annotations

import collections
import types
import weakref
from typing import TYPE_CHECKING, Any

from exprc.tracing.array_loops import rolling
from exprc.tracing.array_loops.outlines import BoundLoop, Ending, Outline
from exprc.tracing.array_loops.trips import CannotRoll
from exprc.tracing.frames import SourceLine
from exprc.tracing.loops.outcome import BetterUnrolled, LoopAddress, Rolled
from exprc.tracing.loops.sites import Site
from exprc.tracing.syntax import scopes
from exprc.tracing.syntax.trees import source_of
from exprc.tracing.values.introspection import MISSING

if TYPE_CHECKING:
    from exprc.tracing.tracer import Tracer

_outlines: weakref.WeakKeyDictionary[Site, Outline] = weakref.WeakKeyDictionary()

# An inner loop is offered on each trip of the one around it, and an attempt takes milliseconds. So one call makes only
# so many that fail.
MAX_FAILURES = 3
_failures: weakref.WeakKeyDictionary[Tracer, collections.Counter[Site]] = weakref.WeakKeyDictionary()


def roll_loop(
    tracer: Tracer,
    site: Site,
    address: LoopAddress,
    variables: dict[str, Any],
    closing: types.FunctionType,
    running: types.CodeType,
) -> Rolled | None:
    """Run the loop, or return None if it cannot be rolled. The arguments are those of `serial.roll_loop`."""
    failures = _failures.setdefault(tracer, collections.Counter())
    if failures[site] == MAX_FAILURES:
        return None
    if site not in _outlines:
        _outlines[site] = _outline(site, address, closing.__globals__)
    outline = _outlines[site]
    cells = dict(zip(closing.__code__.co_freevars, closing.__closure__ or (), strict=True))
    outcome = rolling.roll(tracer, BoundLoop(outline, closing.__globals__, cells), variables, running)
    if outcome is None:
        raise BetterUnrolled
    if isinstance(outcome, CannotRoll):
        failures[site] += tracer.trip is None
        line = outcome.line or SourceLine(outline.code, outline.loop.lineno)
        tracer.note_unrolled(running, outline.loop, outcome.why, line, replaces=outcome.line is not None)
        return None
    assigned = {name: outcome.variables[name] for name in outline.outputs if outcome.variables[name] is not MISSING}
    return Rolled(assigned, outcome.value if outcome.ending is Ending.RETURN else MISSING)


def _outline(site: Site, address: LoopAddress, namespace: dict[str, Any]) -> Outline:
    definition = site.definition
    source = source_of(definition.code, namespace)
    assert source is not None and site.loop is not None
    live = definition.live_at_head[site.loop], definition.live_after[site.loop]
    return Outline(scopes.own_loops(source.definition)[address.position], source, definition.code, address.hooks, live)
