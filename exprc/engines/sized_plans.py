"""A *sized plan* is a plan whose numbers are formulas of some symbols. This module makes its executable at any size.

The passes have run once, on sizes (`support/symbolic.py`). For new values of the symbols, only the launches' numbers
are worked out again, and are then scheduled and loaded as those of any plan are.

On the CPU, scheduling and loading a small plan takes hundreds of times as long as running it on small arrays. So that
is done on sizes too, which gives a *shortcut* straight from the symbols' values to the launcher's words. Its guards
hold over a range of sizes that have the same schedule, so a plan may collect several.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from exprc.engines.backend import Executable
from exprc.engines.cpu.engine import CpuBackend
from exprc.engines.frozen.binding import Binder
from exprc.engines.runner import Runner
from exprc.ir.program import Plan
from exprc.passes.memory.arena import with_launches
from exprc.support.symbolic import Scope, SizeHashed

Values = Sequence[int]  # These are the values of a scope's symbols.

LOADS_BEFORE_SHORTCUT = 4  # A shortcut costs about as much as this many loads.
MAX_SHORTCUT_LAUNCHES = 16  # A longer plan has so many guards that a shortcut would seldom hold twice.
MAX_SHORTCUTS = 24


class SizedPlan:
    """This makes a plan's executables, for values that pass the guards of the scope in which it was planned."""

    def __init__(self, runner: Runner, plan: Plan, scope: Scope, binder: Binder | None) -> None:
        self._runner = runner
        self.binder = binder  # It is there if the call has frozen arguments.
        self._plan_at = scope.function(plan, is_guarded=False)
        self._written = [number for number in plan.call.destinations if number is not None]
        self._may_have_shortcuts = type(runner.backend) is CpuBackend and len(plan.launches) <= MAX_SHORTCUT_LAUNCHES
        self._shortcuts: list[Callable[[Values], Executable | None]] = []  # The one that has held last comes first.
        self._loads_until_shortcut = LOADS_BEFORE_SHORTCUT
        self._shortcuts_made = self._shortcuts_taken = 0

    def _at(self, values: Values) -> Plan:
        plan = self._plan_at(*values)
        return with_launches(plan, plan.launches, plan.temporary_bytes)

    def by_shortcut(self, values: Values) -> Executable | None:
        """Return the executable if a shortcut holds for these values. It refuses arrays that a write could reach."""
        shortcuts = self._shortcuts
        for shortcut in shortcuts:
            if (executable := shortcut(values)) is not None:
                self._shortcuts_taken += 1
                if shortcut is not shortcuts[0]:
                    self._shortcuts = [shortcut, *[other for other in shortcuts if other is not shortcut]]
                return self._for_call(executable)
        return None

    def _for_call(self, executable: Executable) -> Executable:
        return self.binder.around(executable) if self.binder else executable

    def load(self, values: Values, arguments: Sequence[Any]) -> Executable | None:
        """Return the executable for these arguments, or None if a written one overlaps another.

        It is None too if a frozen one no longer lies as it did.
        """
        if self.binder:
            if (bound := self.binder.bound(arguments)) is None:
                return None
            arguments = bound
        plan = self._at(values)
        if self._runner.overlaps(plan.call.arguments, arguments, self._written):
            return None
        executable = self._runner.backend.load(self._runner.in_best_tiers(plan), arguments)
        self._loads_until_shortcut -= 1
        if self._may_have_shortcuts and self._loads_until_shortcut <= 0:
            self._add_shortcut(values)
        return self._for_call(executable)

    def _add_shortcut(self, values: Values) -> None:
        backend, scope = self._runner.backend, Scope()
        assert isinstance(backend, CpuBackend)
        with contextlib.suppress(SizeHashed):
            plan = self._runner.in_best_tiers(self._at([*map(scope.symbol, values)]))
            shortcut = backend.loader.shortcut(plan, scope)
            if not (scope.open_hashes or scope.is_all_pinned()):
                self._shortcuts = [shortcut, *self._shortcuts[: MAX_SHORTCUTS - 1]]
        # While shortcuts are taken less often than they are made, each waits longer than the last.
        self._shortcuts_made += 1
        self._loads_until_shortcut = max(self._shortcuts_made - self._shortcuts_taken, 0)
