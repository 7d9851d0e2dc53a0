"""A sweep has more cases of something that `make test` covers. `make test-sweeps` runs those, and CI calls both.

A case is marked `sweep` by hand, or through `in_turns`, which suits a table of cases that runs on several engines.
`make test` then runs every case on this machine's best CPU target, and the other engines take turns at them.
"""

from collections import defaultdict

import pytest

from exprc.codegen_cpu.targets import host_targets
from tests.stacks import STACKS

TURNS = 3  # Each other engine runs one case in this many.
WITH_EVERY_CASE = {"cpu", host_targets()[-1].name}

sweep = pytest.mark.sweep
sweep_on_gpus = pytest.mark.sweep_on(*STACKS)
in_turns = pytest.mark.in_turns


def mark_sweeps(items, engines_of):
    for item in items:
        if any(engines_of(item) & {*mark.args} for mark in item.iter_markers("sweep_on")):
            item.add_marker(sweep)
    _mark_turns(items, engines_of)


def _mark_turns(items, engines_of):
    """Mark as sweeps the cases that are another engine's turn. Each engine keeps at least one case of each test."""
    tables = defaultdict(lambda: defaultdict(list))
    for item in items:
        if item.get_closest_marker("in_turns") and not any(map(item.get_closest_marker, ("slow", "sweep"))):
            for engine in engines_of(item) - WITH_EVERY_CASE:
                tables[item.function][engine].append(item)
    for table in tables.values():
        for turn, cases in enumerate(table.values()):
            for number, case in enumerate(cases):
                if number % TURNS != turn % min(TURNS, len(cases)):
                    case.add_marker(sweep)
